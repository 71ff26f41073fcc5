"""What the Temporal server knows about a run: its memo, its pending tasks and its newest history events."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError
from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState, WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.api.workflowservice.v1 import (
    DescribeWorkflowExecutionResponse,
    GetWorkflowExecutionHistoryReverseRequest,
)
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription

from ...runtime.temporal.client import RPC_TIMEOUT, summary_of
from ...runtime.temporal.converter import failure_message, payload_data
from ...schemas.contracts import (
    ANNOUNCE_ASK,
    CALL_TOOL,
    MEMO_SUMMARY,
    WORKER_NOT_READY,
    RunRequest,
    RunSummary,
    StepInput,
)
from ...schemas.record import RunListing
from ...schemas.simulation_contracts import STAGE_ACTIVITIES, StageInput
from ...schemas.text import clip

_UNATTENDED_AFTER = timedelta(seconds=2)
_FAILED_TASKS_UNTIL_STUCK = 2
_EVENTS_PER_PAGE = 20
_TRANSIENT_CAUSES = (
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW,
)


@dataclass(frozen=True)
class RunSnapshot:
    """A run's state at one moment, without anything from the store."""

    listing: RunListing
    summary: RunSummary
    task: str | None = None
    waiting: str | None = None
    """Why an activity is waiting for its next attempt."""
    unattended: bool = False
    """Whether a task has been ready for a while without any worker taking it."""
    stuck: str | None = None
    """Why the workflow task keeps failing."""


def listing_of(execution: WorkflowExecution, summary: RunSummary) -> RunListing:
    return RunListing(
        id=execution.id,
        chain=summary.chain,
        status=summary.status,
        started_at=summary.started or execution.start_time,
        ended_at=execution.close_time if summary.status.finished else None,
    )


async def take_snapshot(client: Client, execution: WorkflowExecutionDescription) -> RunSnapshot:
    """Return the run's snapshot. A run that ended normally needs no further request."""
    summary, pending = summary_of(execution), execution.raw_description
    listing = listing_of(execution, summary)
    if summary.status.finished and not (summary.failure and summary.failure.kind == "stopped"):
        return RunSnapshot(listing, summary, task=summary.failure and summary.failure.task)

    # The memo is not updated at each step, which would cost a third of the throughput, so the journal's head is read
    # from the input of the newest activity.
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution.raw_info.execution, maximum_page_size=_EVENTS_PER_PAGE
    )
    events: list[HistoryEvent] = []
    position = None
    while position is None:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=RPC_TIMEOUT
        )
        events.extend(page.history.events)
        position = next(filter(None, map(_position_in, page.history.events)), None)
        if not page.next_page_token:
            break
        request.next_page_token = page.next_page_token
    journal, task, pin = position or (summary.journal, None, None)
    # The history may be newer than the memo. An open ask must be shown with the journal from the same memo.
    if not summary.waiting:
        summary = summary.replace(journal=journal, pin=summary.pin or pin)
    if summary.failure and not summary.simulation and (during := _interrupted_work(events, task)):
        summary = summary.replace(failure=summary.failure.replace(message=f"{summary.failure.message}, {during}"))
    return RunSnapshot(
        listing, summary, task, why_waiting(pending), is_unattended(pending), _why_stuck(pending, events)
    )


def _position_in(event: HistoryEvent) -> tuple[str | None, str | None, str | None] | None:
    """Return the journal's head, the current task and a chain's pin, if this event holds them."""
    try:
        if event.HasField("activity_task_scheduled_event_attributes"):
            scheduled = event.activity_task_scheduled_event_attributes
            if scheduled.activity_type.name in STAGE_ACTIVITIES.values():
                stage = StageInput.model_validate_json(_first_payload(scheduled.input))
                return stage.journal, stage.label, None
            attempt = StepInput.model_validate_json(_first_payload(scheduled.input))
            return attempt.journal, attempt.task, attempt.run.pin
        if event.HasField("workflow_properties_modified_event_attributes"):
            memo = event.workflow_properties_modified_event_attributes.upserted_memo
            summary = RunSummary.model_validate_json(payload_data(memo.fields[MEMO_SUMMARY]))
            return summary.journal, summary.task, summary.pin
        if event.HasField("workflow_execution_started_event_attributes"):
            request = RunRequest.model_validate_json(
                _first_payload(event.workflow_execution_started_event_attributes.input)
            )
            attempt = request.position and request.position.attempt
            return attempt and (attempt.journal, attempt.task, attempt.run.pin)
    except ValidationError:
        return None
    return None


def _interrupted_work(newest_first: list[HistoryEvent], task: str | None) -> str | None:
    """Describe the tool calls that a terminated run may have made and not recorded."""
    for event in newest_first:
        if event.HasField("workflow_task_started_event_attributes"):
            return "during a workflow task, whose quick tool calls are not in its record and may have taken effect"
        if event.activity_task_scheduled_event_attributes.activity_type.name == CALL_TOOL:
            return f'during a tool call of task "{task}", which may have taken effect'
        if event.HasField("workflow_task_completed_event_attributes") or _position_in(event):
            break
    return None


def _first_payload(payloads: Payloads) -> bytes:
    return payload_data(payloads.payloads[0]) if payloads.payloads else b""


def _step_activities(pending: DescribeWorkflowExecutionResponse) -> list[PendingActivityInfo]:
    """Return the pending activities that the run waits for, which excludes webhook deliveries."""
    return [each for each in pending.pending_activities if each.activity_type.name != ANNOUNCE_ASK]


def why_waiting(pending: DescribeWorkflowExecutionResponse) -> str | None:
    """Return the last error of an activity that is waiting for its next attempt, if there is one."""
    for activity in _step_activities(pending):
        failure = activity.last_failure
        if failure.message and activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED:
            not_ready = failure.application_failure_info.type == WORKER_NOT_READY
            return f"{'waiting' if not_ready else 'trying again after a pause'}: {failure_message(failure)}"
    return None


def is_unattended(pending: DescribeWorkflowExecutionResponse) -> bool:
    """Return whether an activity or workflow task is overdue because no worker has taken it."""
    due = [
        each.next_attempt_schedule_time if each.HasField("next_attempt_schedule_time") else each.scheduled_time
        for each in _step_activities(pending)
        if each.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    ]
    if pending.pending_workflow_task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED:
        due.append(pending.pending_workflow_task.scheduled_time)
    return any(datetime.now(UTC) - moment.ToDatetime(UTC) > _UNATTENDED_AFTER for moment in due)


def _why_stuck(pending: DescribeWorkflowExecutionResponse, newest_first: list[HistoryEvent]) -> str | None:
    """Return the error of a workflow task that keeps failing, if there is one."""
    if pending.pending_workflow_task.attempt <= _FAILED_TASKS_UNTIL_STUCK:
        return None
    for event in newest_first:
        if event.HasField("workflow_task_completed_event_attributes"):
            break
        failed = event.workflow_task_failed_event_attributes
        if event.HasField("workflow_task_failed_event_attributes") and failed.cause not in _TRANSIENT_CAUSES:
            return clip(failure_message(failed.failure) or WorkflowTaskFailedCause.Name(failed.cause), 1_000)
    return None
