"""What the chain and simulation workflows share: asks, the published summary, and how a run ends."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from temporalio import workflow
from temporalio.common import RawValue, SearchAttributeKey
from temporalio.exceptions import ApplicationError

from ..schemas.asks import ClosedAsk
from ..schemas.contracts import RECORD_ASK, Failure, RunRef, StepResult
from ..schemas.details import LiveState
from ..schemas.record import Status
from ..schemas.summary import CHAIN_ATTRIBUTE, MEMO_SUMMARY, STATUS_ATTRIBUTE, WAITING_ATTRIBUTE, RunSummary
from ..schemas.text import clip
from ..schemas.wait_contracts import RecordAskInput
from . import ui_details
from .approvals import Approvals
from .scheduling import ActivityCall, RunFailedError, run_activity

# The SDK raises these for an input that it cannot decode at all, and would otherwise retry that forever.
UNDECODABLE = (KeyError, RuntimeError)

_CHAIN = SearchAttributeKey.for_keyword(CHAIN_ATTRIBUTE)
_STATUS = SearchAttributeKey.for_keyword(STATUS_ATTRIBUTE)
_WAITING = SearchAttributeKey.for_keyword(WAITING_ATTRIBUTE)


class BaseWorkflow(ABC):
    """Keeps a summary of the run in its memo and search attributes, so that reading a run needs no worker."""

    def __init__(self) -> None:
        self._approvals = Approvals(self._publish)
        self._searchable = _CHAIN in workflow.info().typed_search_attributes
        self._indexed: tuple[object, ...] = ()
        self._final: RunSummary | None = None

    @workflow.signal(dynamic=True)
    def receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        # This takes raw payloads, because a typed handler fails the workflow task on a signal that does not fit it.
        self._receive(name, payloads)

    def _receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        self._approvals.receive(name, payloads)

    @abstractmethod
    def _summary(self) -> RunSummary:
        """Return the run's current summary, without its asks."""

    def _final_summary(self, status: Status, failure: Failure | None) -> RunSummary:
        self._approvals.reject_queued()
        return self._summary().replace(status=status, failure=failure)

    async def _run_to_completion(self, body: Awaitable[None]) -> RunSummary:
        """Await the workflow's body, and publish a final summary however it ends."""
        try:
            await body
        except asyncio.CancelledError:
            self._publish(self._final_summary(Status.CANCELLED, None))
            raise
        except RunFailedError as error:
            failure = error.failure
        except Exception as error:
            # Any other exception would fail the workflow task, which Temporal retries forever.
            failure = Failure(kind="internal", message=clip(f"{type(error).__name__}: {error}", 1_000))
        else:
            return self._publish(self._final_summary(Status.COMPLETED, None))
        final = self._publish(
            self._final_summary(Status.BLOCKED if failure.kind in ("blocked", "evaluation") else Status.FAILED, failure)
        )
        raise ApplicationError(
            ui_details.failure_message(final, workflow.info().workflow_id), type=failure.kind, non_retryable=True
        )

    async def _wait_for_ask(
        self, run: RunRef, journal: str, webhook: bool, should_return: Callable[[], bool] = lambda: False
    ) -> tuple[ClosedAsk, str] | None:
        """Wait for an open ask to close, record it, and return it with the journal's new head."""
        self._approvals.announce(self._summary().chain, run, new_asks=webhook)
        if (closed := await self._approvals.wait(run, should_return)) is None:
            return None
        request = closed.ask.request
        name = f"{request.task}: {closed.outcome}" if request.labels_types else None
        call = ActivityCall(RECORD_ASK, f"{request.id} {closed.outcome}", request.task, local=True, type_label=name)
        recorded = await run_activity(call, RecordAskInput(run=run, journal=journal, ask=closed), StepResult)
        self._approvals.forget(closed)
        return closed, recorded.journal or journal

    def _with_asks(self, summary: RunSummary) -> RunSummary:
        return summary.replace(waiting=self._approvals.waiting, refusals=self._approvals.refusals)

    def details(self, live: LiveState) -> str:
        """Return the run's page in the Temporal UI. `runtime/temporal/details_query.py` calls this."""
        return ui_details.details(self._with_asks(self._final or self._summary()), self._approvals.decided, live)

    def _publish(self, final: RunSummary | None = None) -> RunSummary:
        """Write the summary to the memo. Doing this at each step of a chain would cost a third of the throughput."""
        self._final, summary = final, self._with_asks(final or self._summary())
        workflow.upsert_memo({MEMO_SUMMARY: summary})
        kind = summary.waiting[0].request.kind if summary.waiting and not summary.status.finished else None
        if summary.status is Status.WAITING and summary.wait:
            kind = "event" if summary.wait.event else "sleep"
        if self._searchable and self._indexed != (summary.status, kind):
            self._indexed = (summary.status, kind)
            waiting = _WAITING.value_set(kind) if kind else _WAITING.value_unset()
            workflow.upsert_search_attributes(
                [_CHAIN.value_set(summary.chain), _STATUS.value_set(summary.status.value), waiting]
            )
        return summary
