"""Finds the steps that a terminated run made after the last one that its history has.

Temporal records local activities only when their workflow task ends, so a termination drops that task's from the
history. Each has stored its result under a name that derives from its input, and each result gives the next input.
"""

from dataclasses import replace

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionDescription

from ...activities.checkpoints import checkpoint_name
from ...activities.step import StepOutcome
from ...runtime.store import Store
from ...schemas.contracts import CALL_MODEL, CALL_TOOL, Continue, GoTo, Retry, StepInput, TaskOptions
from ...schemas.run_state import RunLimits, RunRequest, StartInput, StartResult, WorkflowState
from ...workflows.transitions import after_step, allowance_of, next_activity
from .snapshot import RunSnapshot, argument_of, newest_events


async def with_unrecorded_steps(
    client: Client, store: Store, execution: WorkflowExecutionDescription, snapshot: RunSnapshot
) -> RunSnapshot:
    """Return the snapshot of a terminated chain, moved on to the last step that is in the store."""
    state = None
    async for event in newest_events(client, execution):
        if state := _scheduled_state(event) or await _initial_state(store, execution, event):
            break
    if state is None:
        return snapshot
    executions = [execution.run_id, *filter(None, [state.attempt.continued_from])]
    heads, has_next = {None, state.attempt.journal}, True
    while has_next and (outcome := await _stored_outcome(store, state, executions)):
        state = after_step(state, outcome.result)
        heads.add(state.attempt.journal)
        # No side effect follows a wait until the history has recorded the wait's end.
        has_next = isinstance(outcome.result.action, Continue | Retry | GoTo)
    summary, attempt = snapshot.summary, state.attempt
    if summary.waiting or not (summary.resume or summary.journal in heads):
        # The run has passed a wait since that activity.
        return snapshot
    failure = summary.failure
    if failure and has_next and next_activity(state).activity == CALL_TOOL:
        during = f'during a tool call of task "{attempt.task}", which may have taken effect'
        failure = failure.replace(message=f"{failure.message}, {during}")
    # A retry's own resume point is behind the steps that it has made since.
    summary = summary.replace(
        journal=attempt.journal, pin=attempt.run.pin, calls=attempt.calls, failure=failure, resume=None
    )
    return replace(snapshot, summary=summary, task=attempt.task, attempt=attempt)


def _scheduled_state(event: HistoryEvent) -> WorkflowState | None:
    """Return enough of the state at an ordinary activity to work out the inputs of the steps after it."""
    scheduled = event.activity_task_scheduled_event_attributes
    if (name := scheduled.activity_type.name) not in (CALL_MODEL, CALL_TOOL):
        return None
    if (step := argument_of(scheduled.input, StepInput)) is None:
        return None
    return WorkflowState(
        rules=RunLimits(max_steps=0, call_timeout=0, history_events=0, budget=step.allowance),
        task=TaskOptions(id=step.task, handler="", tool=name if name == CALL_TOOL else None, activity="chat"),
        attempt=step,
    )


async def _initial_state(
    store: Store, execution: WorkflowExecutionDescription, event: HistoryEvent
) -> WorkflowState | None:
    """Return the state in which the execution began, if this is its first event and a worker has taken it up."""
    started = event.workflow_execution_started_event_attributes
    if (request := argument_of(started.input, RunRequest)) is None:
        return None
    if state := request.position:
        return state.replace(attempt=state.attempt.replace(continued_from=started.continued_execution_run_id))
    start = StartInput(request=request, key=started.first_execution_run_id, started=execution.start_time)
    stored = await store.result(start.key, checkpoint_name(start, execution.run_id))
    return StartResult.model_validate_json(stored).position if stored else None


async def _stored_outcome(store: Store, state: WorkflowState, executions: list[str]) -> StepOutcome | None:
    step = state.attempt.replace(allowance=allowance_of(state))
    for execution in executions:
        if stored := await store.result(step.run.key, checkpoint_name(step, execution)):
            return StepOutcome.model_validate_json(stored)
    return None
