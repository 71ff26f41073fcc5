"""The life of a run: `ChainWorkflow._execute` is its outline, and `_run_tasks` the loop.

The workflow schedules activities, waits for people, events and child workflows, and enforces the limits. Each step is
one activity, which makes at most one call, picks the branch and returns the next `Action` (see `activities/step.py`).

The workflow's commands depend only on its input and its history. A change that alters them needs `workflow.patched`,
and the histories in `tests/replay` must still replay.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ChildWorkflowError

from ..schemas import limits
from ..schemas.budget import Usage
from ..schemas.contracts import (
    BEGIN_RUN,
    CALL_TOOL,
    CHAIN_WORKFLOW,
    REPORT_CANCEL,
    REPORT_LOSSES,
    SIMULATION_WORKFLOW,
    Action,
    Fail,
    Failure,
    Finish,
    RunChildren,
    RunSimulation,
    SimulationStart,
    StepInput,
    StepResult,
    Wait,
    WaitForAnswer,
    WaitUntil,
)
from ..schemas.events import WaitState
from ..schemas.record import Status
from ..schemas.run_state import RunRequest, StartInput, StartResult, WorkflowState
from ..schemas.summary import MEMO_SUMMARY, RunSummary
from ..schemas.text import clip
from ..schemas.values import Handle
from .base import UNDECODABLE, BaseWorkflow
from .children import Children, inherited_attributes, inherited_memo
from .events import Events
from .request import parse_request
from .scheduling import (
    ActivityCall,
    Result,
    RunFailedError,
    TooManyLossesError,
    despite_cancel,
    has_change,
    is_cancelled,
    renew_cancel,
    run_activity,
    stop_if_cancelled,
    stored_result,
)
from .transitions import after_ask, after_step, allowance_of, check_limits, next_activity, with_own_budget
from .undo import after_undos, before_undos, needs_undos, undo_progress

# Local activities reach the server together when their workflow task ends, in one message of at most 4 MB.
_MAX_LOCAL_ACTIVITIES = 500
# A workflow task sees no signal and no cancel while its local activities run. After this long, the next tool call is an
# ordinary activity, which ends the task. On a busy worker that comes sooner, well before the task would time out.
_MAX_LOCAL_SECONDS = 1
# To continue as new, a map has to adopt its running children or let them end, so it allows a history this much longer.
_HISTORY_FACTOR_WITH_CHILDREN = 3
# A placeholder until the input is parsed, so that a bad input can be published like any other failure.
_UNPARSED = RunRequest.model_construct(chain="")


@workflow.defn(name=CHAIN_WORKFLOW, failure_exception_types=UNDECODABLE)
class ChainWorkflow(BaseWorkflow):
    """Runs one plan."""

    _state: WorkflowState

    def __init__(self) -> None:
        super().__init__()
        self._request = _UNPARSED
        self._started: StartResult | None = None
        self._simulation: str | None = None
        self._output: Handle | None = None
        self._interrupted: Failure | None = None
        self._local_activities = 0
        self._local_seconds = 0.0
        self._children = Children(self._publish)
        self._events = Events(self._refuse_events)
        self._wait: WaitState | None = None

    @workflow.run
    async def run(self, *arguments: Any) -> RunSummary:
        async def body() -> None:
            try:
                await self._execute(arguments)
            finally:
                # A retry may wait for the events that came last.
                await self._events.settle()

        return await self._run_to_completion(body())

    def _receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        if not self._events.receive(name):
            super()._receive(name, payloads)

    async def _execute(self, arguments: tuple[Any, ...]) -> None:
        await self._start(parse_request(arguments))
        if self._state.undoing is None:
            try:
                self._output = await self._run_tasks()
                return
            except RunFailedError as error:
                await self._stop_children(cancelled=False)
                if not needs_undos(self._state, failure := error.failure):
                    raise
            except asyncio.CancelledError:
                self._interrupted = await self._stop_children(cancelled=True) or await self._interrupted_side_effect()
                if not needs_undos(self._state, self._interrupted):
                    raise
                failure = None
            self._state = before_undos(self._state.replace(waiting=self._approvals.waiting), failure)
        failure = await despite_cancel(self._undo())
        if failure is None and not is_cancelled():
            await renew_cancel()
        raise RunFailedError(failure) if failure else asyncio.CancelledError

    async def _run_tasks(self) -> Handle | None:
        """Run steps until one ends the run, and return the output."""
        while True:
            if self._approvals.waiting:
                await (despite_cancel(self._wait_for_answer()) if self._is_unsettled() else self._wait_for_answer())
            else:
                match await self._run_step():
                    case Finish(output):
                        return output
                    case Fail(failure):
                        raise RunFailedError(with_own_budget(self._state, failure))
                    case WaitForAnswer(ask):
                        self._approvals.open(ask)
                        self._publish()
                    case WaitUntil(wait):
                        await self._wait_until(wait)
                    case RunChildren(commands):
                        await self._children.apply(commands, self._state.attempt.run.store)
                    case RunSimulation(start):
                        await self._run_simulation(start)
                    case _:
                        pass  # `Continue`, `Retry` and `GoTo` only change the state.
            if self._should_continue_as_new():
                await self._children.wait_until_started()
                # Signals that are still queued would not reach the next execution.
                if not (self._approvals.has_signals or self._events.has_signals):
                    self._continue_as_new()

    async def _undo(self) -> Failure | None:
        """Run the undos as ordinary tasks, and return the failure that had stopped the run."""
        undoing = self._state.undoing
        assert undoing is not None, "the run has stopped"
        self._approvals.waiting, self._wait = self._state.waiting, None
        self._end_workflow_task_before_a_call()
        self._publish()
        try:
            await self._run_tasks()
        except RunFailedError as error:
            await self._stop_children(cancelled=False)
            warning = clip(f"the undos were not finished: {error}", 1_000)
            self._state = self._state.replace(warnings=(warning, *self._state.warnings))
        self._state = after_undos(self._state, undoing)
        self._approvals.waiting = self._state.waiting
        return undoing.failure

    def _is_unsettled(self) -> bool:
        """Return whether the open ask is about a side effect whose outcome a cancel has to wait for."""
        kind, is_tool = self._approvals.waiting[0].request.kind, next_activity(self._state).activity == CALL_TOOL
        return self._state.attempt.run.settles and is_tool and kind in ("unknown_outcome", "lost_worker")

    async def _start(self, request: RunRequest) -> None:
        """Take over the state from continue-as-new, or else pin the run's plan, policy, models and tools."""
        self._request, state = request, request.position
        if state is None:
            info = workflow.info()
            start = StartInput(request=request, key=info.first_execution_run_id, started=info.workflow_start_time)
            call = ActivityCall(BEGIN_RUN, "pin the run", local=True)
            pinning = self._run_or_catch_up(call, start, StartResult)
            # A resumed run may have work to undo, so a cancel has to wait until it has its state.
            self._started = await (despite_cancel(pinning) if request.resume and has_change("resume") else pinning)
            self._searchable |= self._started.searchable
            if (state := self._started.position) is None:
                raise RunFailedError(self._started.failure or Failure(kind="internal", message="the run did not begin"))
        self._state, self._approvals.decided = state.replace(children=(), decided=()), state.decided
        if state.children:
            self._children.adopt(state.children)
        self._events.start(state.attempt.run)
        self._approvals.waiting, self._approvals.refusals = state.waiting, state.refusals
        if not (self._started and self._started.published):
            self._publish()

    async def _run_step(self) -> Action:
        """Run one activity, and advance the state by its result."""
        self._approvals.reject_unexpected()
        await self._events.settle()
        call = next_activity(self._state)
        check_limits(self._state, call)
        if call.quick and not (self._local_seconds < _MAX_LOCAL_SECONDS and has_change("quick-calls")):
            call = replace(call, quick=False)
        draining = self._children.hold_execution and self._history_is_long(_HISTORY_FACTOR_WITH_CHILDREN)
        step = self._step_input(draining=draining)
        # A quick call counts double, because its result also holds its input.
        self._local_activities += (2 if call.quick else call.local) + call.checked
        try:
            result = await self._run_or_catch_up(call, step, StepResult)
        except TooManyLossesError:
            report = run_activity(ActivityCall(REPORT_LOSSES, call.label, call.task, local=True), step, StepResult)
            # The undos wait until an operator has said what became of the call.
            result = await (despite_cancel(report) if step.run.settles and call.activity == CALL_TOOL else report)
        self._state = after_step(self._state, result)
        self._local_seconds = self._local_seconds + result.local_seconds if result.local_seconds else 0
        if isinstance(action := result.action, Wait):
            self._end_workflow_task_before_a_call()
        if self._wait and not isinstance(action, WaitUntil):
            self._wait = None
            self._publish()
        if not isinstance(action, RunChildren) and await self._children.stop():
            self._publish()
        return action

    async def _run_or_catch_up(self, call: ActivityCall, given: StartInput | StepInput, result: type[Result]) -> Result:
        """Run an activity. A cancel stops the run here, unless a lost workflow task has got further."""
        try:
            return await run_activity(call, given, result)
        except asyncio.CancelledError:
            if has_change("catch-up") and (stored := await stored_result(call, given, result)):
                return stored
            if isinstance(given, StepInput) and given.run.settles and (call.activity == CALL_TOOL or given.resolution):
                settling = run_activity(replace(call, quick=False, checked=False), given.replace(settling=True), result)
                if (settled := await despite_cancel(settling)) != StepResult(then="fail"):
                    return settled
            raise

    def _end_workflow_task_before_a_call(self) -> None:
        """Make the next tool call an ordinary activity, so that the end of a wait is in the history before it starts.

        A cancelled run can catch up with stored steps, but not with an answer or the end of a child workflow.
        """
        self._local_seconds = _MAX_LOCAL_SECONDS

    def _step_input(self, **flags: bool) -> StepInput:
        allowance = allowance_of(self._state)
        running, earlier = self._children.running_at_step(), workflow.info().continued_run_id
        return self._state.attempt.replace(allowance=allowance, running=running, continued_from=earlier, **flags)

    async def _wait_for_answer(self) -> None:
        self._end_workflow_task_before_a_call()
        attempt, webhook = self._state.attempt, self._state.rules.webhook
        closed = await self._wait_for_ask(attempt.run, attempt.journal, webhook, self._should_continue_as_new)
        if closed:
            self._state = after_ask(self._state, *closed)
            self._publish()

    async def _wait_until(self, wait: WaitState) -> None:
        is_new, self._wait = self._wait is None, wait
        self._approvals.note_refusals(wait.refusals)
        if is_new or wait.refusals:
            self._publish()
        woken = await self._events.wait(wait, next_activity(self._state).label, lambda: self._approvals.has_signals)
        self._state = self._state.replace(attempt=self._state.attempt.replace(wait=woken))

    def _refuse_events(self, reasons: Sequence[str]) -> None:
        self._approvals.note_refusals(reasons)
        self._publish()

    async def _run_simulation(self, start: SimulationStart) -> None:
        stop_if_cancelled()
        # The id is random, so that after a Reset it cannot collide with the child of the abandoned execution.
        stem = workflow.info().workflow_id.encode()[: limits.RUN_ID_BYTES - 9].decode(errors="ignore")
        self._simulation = f"{stem}.{workflow.uuid4().hex[:8]}"
        self._publish()
        # The next step reads the child's result or failure from its memo.
        with suppress(ChildWorkflowError):
            await workflow.execute_child_workflow(
                SIMULATION_WORKFLOW,
                start,
                id=self._simulation,
                task_timeout=workflow.info().task_timeout,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                memo=inherited_memo(),
                search_attributes=inherited_attributes(),
                static_summary=next_activity(self._state).label,
            )
        self._state = self._state.replace(attempt=self._state.attempt.replace(child=self._simulation))
        self._simulation = None
        self._publish()

    def _should_continue_as_new(self) -> bool:
        if self._children.running:
            return not self._children.hold_execution and self._history_is_long(_HISTORY_FACTOR_WITH_CHILDREN)
        is_due = self._history_is_long() or self._local_activities >= _MAX_LOCAL_ACTIVITIES
        # A cancelled run first catches up with its stored steps, and settles its side effect.
        return is_due and not (is_cancelled() and has_change("catch-up-first"))

    def _history_is_long(self, factor: int = 1) -> bool:
        info = workflow.info()
        events = info.get_current_history_length() + self._local_activities
        return info.is_continue_as_new_suggested() or events >= factor * self._state.rules.history_events

    def _continue_as_new(self) -> None:
        # A cancel request belongs to this execution, and would not reach the next.
        stop_if_cancelled()
        waiting, refusals, decided = self._approvals.waiting, self._approvals.refusals, self._approvals.decided
        state = self._state.replace(
            waiting=waiting, refusals=refusals, decided=decided, children=self._children.running
        )
        # The next execution may wait long for a worker, and its open ask must be visible meanwhile.
        memo = {**workflow.memo(), MEMO_SUMMARY: self._with_asks(self._summary().replace(adopted=state.children))}
        workflow.continue_as_new(RunRequest(chain=self._request.chain, position=state), memo=memo)

    async def _stop_children(self, *, cancelled: bool) -> Failure | None:
        """Cancel the children and record their usage and results. Return the side effects that this interrupted."""
        attempt = self._state.attempt
        # The map may have items that the cancel kept from starting, or that ended in the previous execution.
        unsettled = cancelled and attempt.ledger is not None and attempt.resolution is None
        if await self._children.stop() or unsettled:
            return await self._run_last_step(next_activity(self._state))
        return None

    async def _interrupted_side_effect(self) -> Failure | None:
        """Return a description of the side effect that a cancel has interrupted, if there is one."""
        call = next_activity(self._state)
        if call.activity == CALL_TOOL and has_change("report-cancel"):
            return await self._run_last_step(ActivityCall(REPORT_CANCEL, call.label, call.task, local=True))
        return None

    async def _run_last_step(self, call: ActivityCall) -> Failure | None:
        with suppress(RunFailedError, TooManyLossesError):
            result = await run_activity(replace(call, ignores_cancel=True), self._step_input(stopping=True), StepResult)
            self._state = after_step(self._state, result)
            return result.failure
        return None

    def _summary(self) -> RunSummary:
        state: WorkflowState | None = getattr(self, "_state", None)
        if state is None and self._request.resume:
            # The retry has not started, so the memo that the client wrote still holds.
            return workflow.memo_value(MEMO_SUMMARY, type_hint=RunSummary)
        parent, status = workflow.info().parent, Status.WAITING if self._wait else Status.EXECUTING
        return RunSummary(
            chain=self._request.chain,
            store=state.attempt.run.store if state else self._request.store or "",
            status=Status.WAITING_APPROVAL if self._approvals.waiting else status,
            wait=self._wait,
            started=self._start_time(state),
            journal=state.attempt.journal if state else self._started and self._started.journal,
            task=state.task.id if state else None,
            output=self._output,
            usage=state.usage if state else Usage(),
            child=self._simulation,
            pin=state.attempt.run.pin if state else None,
            parent=parent and parent.workflow_id,
            progress=self._children.progress or (state and state.undoing and undo_progress(state.undoing)),
            adopted=self._children.adopted,
            warnings=state.warnings if state else (),
            reported=state.reported if state else Usage(),
            calls=state.attempt.calls if state else None,
        )

    def _start_time(self, state: WorkflowState | None) -> datetime | None:
        """Return when this run began. A child's state has its root's time instead, which their templates share."""
        info = workflow.info()
        if state and not info.parent:
            return state.attempt.run.started
        if info.parent and info.continued_run_id:
            return workflow.memo_value(MEMO_SUMMARY, type_hint=RunSummary).started
        return info.workflow_start_time

    def _final_summary(self, status: Status, failure: Failure | None) -> RunSummary:
        summary = super()._final_summary(status, failure or self._interrupted)
        # A child's result goes into its parent's history, and a completed child resumes only after its work is undone.
        if status is Status.COMPLETED and summary.parent and not self._state.attempt.run.settles:
            return summary
        return summary.replace(position=getattr(self, "_state", None))
