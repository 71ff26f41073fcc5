"""The life of a run.

The workflow decides what is scheduled, asks people, and enforces the limits. It never sees a value or a template: each
activity does one call, then evaluates the task's branches and prepares the next task's input, and says where the run
goes.

Its commands depend on its input and history alone. A change that alters them needs `workflow.patched`, and the
histories in `tests/replay` must still replay.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, SearchAttributeKey
from temporalio.exceptions import ApplicationError

from ..schemas.contracts import (
    BEGIN_RUN,
    RECORD_ASK,
    REPORT_LOSSES,
    Beginning,
    Begun,
    Closing,
    Failure,
    Outcome,
    Position,
    RunRequest,
    Summary,
)
from ..schemas.record import Status
from ..schemas.text import clip
from ..schemas.usage import Usage
from ..schemas.values import Handle
from ..schemas.visibility import CHAIN_ATTRIBUTE, MEMO_SUMMARY, STATUS_ATTRIBUTE, WAITING_ATTRIBUTE, WORKFLOW_TYPE
from . import moves, page
from .gate import AskGate
from .scheduling import Job, LostTooOftenError, RunFailedError, perform, stop_if_cancelled

_CHAIN = SearchAttributeKey.for_keyword(CHAIN_ATTRIBUTE)
_STATUS = SearchAttributeKey.for_keyword(STATUS_ATTRIBUTE)
_WAITING = SearchAttributeKey.for_keyword(WAITING_ATTRIBUTE)
# Local activities reach the server together when their workflow task ends, in one message of at most 4 MB.
_LOCAL_ACTIVITIES = 500
_BY_NAME = {"chain", "input", "input_type", "vars"}


# The SDK raises these two for an input that it cannot decode at all.
@workflow.defn(name=WORKFLOW_TYPE, failure_exception_types=[KeyError, RuntimeError])
class ChainWorkflow:
    _position: Position

    def __init__(self) -> None:
        # Nameless until the input is read, so that a bad input can be published like any other failure.
        self._request = RunRequest.model_construct(chain="")
        self._gate = AskGate(self._publish)
        self._begun: Begun | None = None
        self._searchable = _CHAIN in workflow.info().typed_search_attributes
        self._indexed: tuple[object, ...] = ()
        self._local_activities = 0

    @workflow.signal(dynamic=True)
    def receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        # Dynamic and raw, because a typed handler fails the workflow task on a signal that does not fit it.
        self._gate.receive(name, payloads)

    @workflow.run
    async def run(self, *arguments: Any) -> Summary:
        try:
            self._request = _read_request(arguments)
            output = await self._interpret()
        except asyncio.CancelledError:
            self._publish(Status.CANCELLED)
            raise
        except RunFailedError as error:
            failure = error.failure
        except Exception as error:
            # Any other exception would fail the workflow task, which Temporal retries for ever.
            failure = Failure(kind="internal", message=clip(f"{type(error).__name__}: {error}", 1_000))
        else:
            return self._publish(Status.COMPLETED, output=output)
        self._publish(Status.FAILED, failure=failure)
        raise ApplicationError(failure.message, type=failure.kind, non_retryable=True)

    async def _interpret(self) -> Handle | None:
        self._position = self._request.position or await self._begin()
        self._gate.waiting, self._gate.refusals = self._position.waiting, self._position.refusals
        self._publish()
        while True:
            if self._gate.waiting:
                await self._wait_for_people()
            elif (outcome := await self._take_step()).then == "end":
                return outcome.value
            # Unread answers would not reach the next execution.
            if self._history_is_long() and not self._gate.has_mail:
                self._continue_as_new()

    async def _begin(self) -> Position:
        info = workflow.info()
        beginning = Beginning(request=self._request, key=info.first_execution_run_id, started=info.workflow_start_time)
        self._begun = begun = await perform(Job(BEGIN_RUN, "pin the run", local=True), beginning, Begun)
        self._searchable = begun.searchable
        if begun.position is None:
            raise RunFailedError(begun.failure or Failure(kind="internal", message="the run did not begin"))
        return begun.position

    async def _take_step(self) -> Outcome:
        self._gate.refuse_strays()
        _check_step_limit(self._position)
        workflow.set_current_details(page.details(self._summary()))
        job, attempt = moves.next_job(self._position), self._position.attempt
        self._local_activities += job.local
        try:
            outcome = await perform(job, attempt, Outcome)
        except LostTooOftenError:
            outcome = await perform(Job(REPORT_LOSSES, job.label, job.task, local=True), attempt, Outcome)
        self._position = moves.after_activity(self._position, outcome)
        if outcome.failure:
            raise RunFailedError(outcome.failure)
        if outcome.ask:
            self._gate.open(outcome.ask)
            self._publish()
        return outcome

    async def _wait_for_people(self) -> None:
        attempt = self._position.attempt
        if self._position.rules.webhook:
            self._gate.announce(self._request.chain)
        if closed := await self._gate.wait(attempt.run, must_leave=self._history_is_long):
            job = Job(RECORD_ASK, f"{closed.ask.request.id} {closed.outcome}", attempt.task, local=True)
            recorded = await perform(job, Closing(run=attempt.run, journal=attempt.journal, ask=closed), Outcome)
            self._position = moves.after_ask(self._position, closed, recorded.journal or attempt.journal)
            self._gate.waiting = None
            self._publish()

    def _history_is_long(self) -> bool:
        info = workflow.info()
        return (
            info.is_continue_as_new_suggested()
            or info.get_current_history_length() + self._local_activities >= self._position.rules.history_events
            or self._local_activities >= _LOCAL_ACTIVITIES
        )

    def _continue_as_new(self) -> None:
        # A cancel request belongs to this execution, and would not reach the next.
        stop_if_cancelled()
        position = self._position.model_copy(update={"waiting": self._gate.waiting, "refusals": self._gate.refusals})
        workflow.continue_as_new(RunRequest(chain=self._request.chain, position=position))

    def _summary(self, status: Status | None = None, **ending: Any) -> Summary:
        position: Position | None = getattr(self, "_position", None)
        return Summary(
            chain=self._request.chain,
            store=position.attempt.run.store if position else self._request.store or "",
            status=status or (Status.WAITING_APPROVAL if self._gate.waiting else Status.EXECUTING),
            started=position.attempt.run.started if position else workflow.info().workflow_start_time,
            journal=position.attempt.journal if position else self._begun and self._begun.journal,
            task=position.task.id if position else None,
            usage=position.usage if position else Usage(),
            waiting=self._gate.waiting,
            refusals=self._gate.refusals,
            **ending,
        )

    def _publish(self, status: Status | None = None, **ending: Any) -> Summary:
        """At the start, on asks and at the end. Doing so at each step would cost a third of the throughput."""
        summary = self._summary(status, **ending)
        workflow.upsert_memo({MEMO_SUMMARY: summary})
        workflow.set_current_details(page.details(summary))
        kind = summary.waiting.request.kind if summary.waiting and not summary.status.finished else None
        if self._searchable and self._indexed != (summary.status, kind):
            self._indexed = (summary.status, kind)
            waiting = _WAITING.value_set(kind) if kind else _WAITING.value_unset()
            workflow.upsert_search_attributes(
                [_CHAIN.value_set(summary.chain), _STATUS.value_set(summary.status.value), waiting]
            )
        return summary


def _read_request(arguments: tuple[Any, ...]) -> RunRequest:
    # Untyped, because arguments that do not fit a signature would leave the run hanging instead of failing it.
    fault = ""
    if len(arguments) == 1 and isinstance(given := arguments[0], dict):
        try:
            request = RunRequest.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            fault = f'; its "{problem["loc"][0]}" is wrong: {problem["msg"]}'
        else:
            if request.launch or request.position or given.keys() <= _BY_NAME:
                return request
        if unknown := sorted(given.keys() - _BY_NAME):
            fault = f'; it cannot have "{clip(unknown[0], 50)}"'
    shape = 'one JSON object like {"chain": "NAME", "input": "…"}, with "vars" and "input_type" if needed'
    raise RunFailedError(Failure(kind="setup", message=f"the input must be {shape}{fault}"))


def _check_step_limit(position: Position) -> None:
    # What an operator has just decided is applied even at the limit.
    if position.steps >= position.rules.max_steps and position.attempt.resolution is None:
        task = position.task.id
        message = (
            f'the run reached its limit of {position.rules.max_steps:,} steps before task "{task}"; bound the loop '
            "with an edge_traversed_at_least branch, or raise the max_steps setting"
        )
        raise RunFailedError(Failure(kind="step_limit", task=task, message=message))
