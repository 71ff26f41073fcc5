"""The life of a run.

The workflow decides what is scheduled, asks people, and enforces the limits. It never sees a value or a template: each
activity does one call, then evaluates the task's branches and prepares the next task's input, and says where the run
goes.

Its commands depend on its input and history alone. A change that alters them needs `workflow.patched`, and the
histories in `tests/replay` must still replay.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

from ..schemas import limits
from ..schemas.budget import left_of
from ..schemas.contracts import (
    BEGIN_RUN,
    CALL_TOOL,
    REPORT_CANCEL,
    REPORT_LOSSES,
    Attempt,
    Beginning,
    Begun,
    Failure,
    Outcome,
    Position,
    RunRequest,
    Summary,
    TaskStart,
)
from ..schemas.record import Status
from ..schemas.text import clip
from ..schemas.usage import Usage
from ..schemas.values import Handle
from ..schemas.visibility import CHAIN_WORKFLOW, MEMO_SUMMARY, TASK_WORKFLOW
from . import bounds, moves
from .callees import Callees, inherited_memo
from .run import UNDECODABLE, Run
from .scheduling import Job, LostTooOftenError, RunFailedError, perform, stop_if_cancelled

# Local activities reach the server together when their workflow task ends, in one message of at most 4 MB.
_LOCAL_ACTIVITIES = 500
# To continue as new, a map has to let its running items end first, so it does that less often.
_LONGER_WITH_CALLEES = 3
_BY_NAME = {"chain", "input", "input_type", "vars", "budget"}


@workflow.defn(name=CHAIN_WORKFLOW, failure_exception_types=UNDECODABLE)
class ChainWorkflow(Run):
    _position: Position

    def __init__(self) -> None:
        super().__init__()
        # Nameless until the input is read, so that a bad input can be published like any other failure.
        self._request = RunRequest.model_construct(chain="")
        self._begun: Begun | None = None
        self._child: str | None = None
        self._output: Handle | None = None
        self._interrupted: Failure | None = None
        self._local_activities = 0
        self._callees = Callees(self._publish)

    @workflow.run
    async def run(self, *arguments: Any) -> Summary:
        return await self._live(self._interpret(arguments))

    async def _interpret(self, arguments: tuple[Any, ...]) -> None:
        self._request = _read_request(arguments)
        self._position = self._request.position or await self._begin()
        self._gate.waiting, self._gate.refusals = self._position.waiting, self._position.refusals
        if not (self._begun and self._begun.published):
            self._publish()
        try:
            await self._go_on()
        except RunFailedError:
            await self._stop_callees(cancelled=False)
            raise
        except asyncio.CancelledError:
            self._interrupted = await self._stop_callees(cancelled=True) or await self._open_side_effect()
            raise

    async def _go_on(self) -> None:
        while True:
            if self._gate.waiting:
                await self._wait_for_people()
            elif (outcome := await self._take_step()).then == "end":
                self._output = outcome.value
                return
            # Unread answers would not reach the next execution.
            if self._can_leave() and not self._gate.has_mail:
                self._continue_as_new()

    async def _begin(self) -> Position:
        info = workflow.info()
        beginning = Beginning(request=self._request, key=info.first_execution_run_id, started=info.workflow_start_time)
        self._begun = begun = await perform(Job(BEGIN_RUN, "pin the run", local=True), beginning, Begun)
        self._searchable |= begun.searchable
        if begun.position is None:
            raise RunFailedError(begun.failure or Failure(kind="internal", message="the run did not begin"))
        return begun.position

    async def _take_step(self) -> Outcome:
        self._gate.refuse_strays()
        job = moves.next_job(self._position)
        bounds.check(self._position, job)
        self._show()
        attempt = self._attempt(draining=bool(self._callees.running) and self._history_is_long(_LONGER_WITH_CALLEES))
        self._local_activities += job.local
        try:
            outcome = await perform(job, attempt, Outcome)
        except LostTooOftenError:
            outcome = await perform(Job(REPORT_LOSSES, job.label, job.task, local=True), attempt, Outcome)
        self._position = moves.after_activity(self._position, outcome)
        if outcome.orders:
            await self._callees.follow(outcome.orders, attempt.running, attempt.run.store)
        elif await self._callees.stop():
            self._publish()
        if failure := outcome.failure:
            raise RunFailedError(bounds.explained(self._position, failure))
        if outcome.ask:
            self._gate.open(outcome.ask)
            self._publish()
        if outcome.child:
            await self._simulate(outcome.child, job.label)
        return outcome

    def _attempt(self, **more: bool) -> Attempt:
        """With what only the workflow knows."""
        allowance = left_of(self._position.rules.budget, self._position.usage)
        known = {"allowance": allowance, "running": self._callees.running}
        return self._position.attempt.model_copy(update=known | more)

    async def _stop_callees(self, *, cancelled: bool) -> Failure | None:
        """Put what the children have used and finished on record, and name a side effect that one was stopped in."""
        attempt = self._position.attempt
        # The ledger may have callees that the cancel kept from starting, or that ended in the execution before this.
        unsettled = cancelled and attempt.ledger is not None and attempt.resolution is None
        if await self._callees.stop() or unsettled:
            return await self._wind_up(moves.next_job(self._position))
        return None

    async def _open_side_effect(self) -> Failure | None:
        """Name the side effect that a cancel has interrupted, if there is one."""
        call = moves.next_job(self._position)
        if call.activity == CALL_TOOL and workflow.patched("report-cancel"):
            return await self._wind_up(Job(REPORT_CANCEL, call.label, call.task, local=True))
        return None

    async def _wind_up(self, job: Job) -> Failure | None:
        with suppress(RunFailedError, LostTooOftenError):
            outcome = await perform(replace(job, outlives_cancel=True), self._attempt(stopping=True), Outcome)
            self._position = moves.after_activity(self._position, outcome)
            return outcome.failure
        return None

    async def _wait_for_people(self) -> None:
        attempt, webhook = self._position.attempt, self._position.rules.webhook
        if ending := await self._next_closed(attempt.run, attempt.journal, webhook=webhook, must_leave=self._can_leave):
            self._position = moves.after_ask(self._position, *ending)
            self._publish()

    async def _simulate(self, start: TaskStart, label: str) -> None:
        stop_if_cancelled()
        # Random, so that after a Reset it cannot collide with the child of the abandoned execution.
        stem = workflow.info().workflow_id.encode()[: limits.RUN_ID_BYTES - 9].decode(errors="ignore")
        self._child = f"{stem}.{workflow.uuid4().hex[:8]}"
        self._publish()
        # However the child ends, the next activity reads that from its memo.
        with suppress(ChildWorkflowError):
            await workflow.execute_child_workflow(
                TASK_WORKFLOW,
                start,
                id=self._child,
                task_timeout=workflow.info().task_timeout,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                memo=inherited_memo(),
                static_summary=label,
            )
        attempt = self._position.attempt.model_copy(update={"child": self._child})
        self._position, self._child = self._position.model_copy(update={"attempt": attempt}), None
        self._publish()

    def _can_leave(self) -> bool:
        """Whether to continue as new. A child's ending would not reach the next execution."""
        return not self._callees.running and (self._history_is_long() or self._local_activities >= _LOCAL_ACTIVITIES)

    def _history_is_long(self, times: int = 1) -> bool:
        info = workflow.info()
        events = info.get_current_history_length() + self._local_activities
        return info.is_continue_as_new_suggested() or events >= times * self._position.rules.history_events

    def _continue_as_new(self) -> None:
        # A cancel request belongs to this execution, and would not reach the next.
        stop_if_cancelled()
        position = self._position.model_copy(update={"waiting": self._gate.waiting, "refusals": self._gate.refusals})
        # The next execution may wait long for a worker, and its open ask must be visible meanwhile.
        memo = {**workflow.memo(), MEMO_SUMMARY: self._with_asks(self._summary())}
        workflow.continue_as_new(RunRequest(chain=self._request.chain, position=position), memo=memo)

    def _summary(self) -> Summary:
        position: Position | None = getattr(self, "_position", None)
        if position is None and self._request.resume:
            # The retry has not begun, so the run is as its starter described it.
            return workflow.memo_value(MEMO_SUMMARY, type_hint=Summary)
        parent = workflow.info().parent
        return Summary(
            chain=self._request.chain,
            store=position.attempt.run.store if position else self._request.store or "",
            status=Status.WAITING_APPROVAL if self._gate.waiting else Status.EXECUTING,
            started=position.attempt.run.started if position else workflow.info().workflow_start_time,
            journal=position.attempt.journal if position else self._begun and self._begun.journal,
            task=position.task.id if position else None,
            output=self._output,
            usage=position.usage if position else Usage(),
            child=self._child,
            pin=position.attempt.run.pin if position else None,
            parent=parent and parent.workflow_id,
            progress=self._callees.progress,
            warnings=position.warnings if position else (),
            reported=position.reported if position else Usage(),
        )

    def _ending(self, status: Status, failure: Failure | None) -> Summary:
        summary = super()._ending(status, failure or self._interrupted)
        # A callee's result is in its caller's history, and one that has completed is never taken up again.
        if status is Status.COMPLETED and summary.parent:
            return summary
        return summary.model_copy(update={"position": getattr(self, "_position", None)})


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
            if request.launch or request.position or request.resume or given.keys() <= _BY_NAME:
                return request
        if unknown := sorted(given.keys() - _BY_NAME):
            fault = f'; it cannot have "{clip(unknown[0], 50)}"'
    shape = 'one JSON object like {"chain": "NAME", "input": "…"}, with "vars", "input_type" and "budget" if needed'
    raise RunFailedError(Failure(kind="setup", message=f"the input must be {shape}{fault}"))
