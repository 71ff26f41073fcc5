"""What chains and simulation tasks share: the gate, what they publish, and how they end."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from temporalio import workflow
from temporalio.common import RawValue, SearchAttributeKey
from temporalio.exceptions import ApplicationError

from ..schemas.asks import ClosedAsk
from ..schemas.contracts import RECORD_ASK, Closing, Failure, Outcome, RunRef, Summary
from ..schemas.record import Status
from ..schemas.text import clip
from ..schemas.visibility import CHAIN_ATTRIBUTE, MEMO_SUMMARY, STATUS_ATTRIBUTE, WAITING_ATTRIBUTE
from . import page
from .gate import AskGate
from .scheduling import Job, RunFailedError, perform

# The SDK raises these for an input that it cannot decode at all, and would otherwise retry that for ever.
UNDECODABLE = (KeyError, RuntimeError)

_CHAIN = SearchAttributeKey.for_keyword(CHAIN_ATTRIBUTE)
_STATUS = SearchAttributeKey.for_keyword(STATUS_ATTRIBUTE)
_WAITING = SearchAttributeKey.for_keyword(WAITING_ATTRIBUTE)


class Run(ABC):
    def __init__(self) -> None:
        self._gate = AskGate(self._publish)
        self._searchable = _CHAIN in workflow.info().typed_search_attributes
        self._indexed: tuple[object, ...] = ()

    @workflow.signal(dynamic=True)
    def receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        # Dynamic and raw, because a typed handler fails the workflow task on a signal that does not fit it.
        self._gate.receive(name, payloads)

    @abstractmethod
    def _summary(self) -> Summary:
        """The run as it stands, apart from its asks."""

    def _ending(self, status: Status, failure: Failure | None) -> Summary:
        self._gate.refuse_unread()
        return self._summary().model_copy(update={"status": status, "failure": failure})

    async def _live(self, life: Awaitable[None]) -> Summary:
        """Whatever happens in `life`, the run ends with a published, typed result."""
        try:
            await life
        except asyncio.CancelledError:
            self._publish(self._ending(Status.CANCELLED, None))
            raise
        except RunFailedError as error:
            failure = error.failure
        except Exception as error:
            # Any other exception would fail the workflow task, which Temporal retries for ever.
            failure = Failure(kind="internal", message=clip(f"{type(error).__name__}: {error}", 1_000))
        else:
            return self._publish(self._ending(Status.COMPLETED, None))
        self._publish(self._ending(Status.BLOCKED if failure.kind == "blocked" else Status.FAILED, failure))
        raise ApplicationError(failure.message, type=failure.kind, non_retryable=True)

    async def _next_closed(
        self, run: RunRef, journal: str, *, webhook: bool, must_leave: Callable[[], bool] = lambda: False
    ) -> tuple[ClosedAsk, str] | None:
        """Wait for one of the open asks to close, and put it on record. With the journal's new head."""
        if webhook:
            self._gate.announce(self._summary().chain)
        if (closed := await self._gate.wait(run, must_leave)) is None:
            return None
        request = closed.ask.request
        job = Job(RECORD_ASK, f"{request.id} {closed.outcome}", request.task, local=True)
        recorded = await perform(job, Closing(run=run, journal=journal, ask=closed), Outcome)
        self._gate.forget(request.id)
        return closed, recorded.journal or journal

    def _with_asks(self, summary: Summary) -> Summary:
        return summary.model_copy(update={"waiting": self._gate.waiting, "refusals": self._gate.refusals})

    def _show(self) -> None:
        """In the web UI alone, which costs no event."""
        workflow.set_current_details(page.details(self._with_asks(self._summary())))

    def _publish(self, ending: Summary | None = None) -> Summary:
        """So that looking needs no worker. Doing this at each step of a chain would cost a third of the throughput."""
        summary = self._with_asks(ending or self._summary())
        workflow.upsert_memo({MEMO_SUMMARY: summary})
        workflow.set_current_details(page.details(summary))
        kind = summary.waiting[0].request.kind if summary.waiting and not summary.status.finished else None
        if self._searchable and self._indexed != (summary.status, kind):
            self._indexed = (summary.status, kind)
            waiting = _WAITING.value_set(kind) if kind else _WAITING.value_unset()
            workflow.upsert_search_attributes(
                [_CHAIN.value_set(summary.chain), _STATUS.value_set(summary.status.value), waiting]
            )
        return summary
