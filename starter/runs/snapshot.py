"""What the Temporal server knows about a run: its memo, its pending tasks and its newest history events."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeVar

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

from ...runtime.temporal.client import RPC_TIMEOUT, memo_data, running_children, summary_of
from ...runtime.temporal.converter import failure_message, payload_data
from ...schemas.base import Frozen
from ...schemas.contracts import ANNOUNCE_ASK, WATCH_CHILDREN, WORKER_NOT_READY, StepInput
from ...schemas.record import RunListing, Status
from ...schemas.run_state import RunRequest
from ...schemas.simulation_contracts import STAGE_ACTIVITIES, StageInput
from ...schemas.summary import MEMO_LABELS, MEMO_SUMMARY, RunSummary
from ...schemas.text import clip
from .waits import waits_of

_UNATTENDED_AFTER = timedelta(seconds=2)
_FAILED_TASKS_UNTIL_STUCK = 2
_EVENTS_PER_PAGE = 20
_TRANSIENT_CAUSES = (
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW,
)

Argument = TypeVar("Argument", bound=Frozen)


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
    attempt: StepInput | None = None
    """The attempt that is under way or in which the run ended, if Temporal has it."""
    children: tuple[str, ...] = ()
    """The ids of the running child workflows."""


def listing_of(execution: WorkflowExecution, summary: RunSummary) -> RunListing:
    return RunListing(
        id=execution.id,
        chain=summary.chain,
        status=summary.status,
        started_at=summary.started or execution.start_time,
        ended_at=execution.close_time if summary.status.finished else None,
        waits=waits_of(execution.id, summary),
        labels=json.loads(memo_data(execution, MEMO_LABELS) or "{}"),
    )


async def take_snapshot(client: Client, execution: WorkflowExecutionDescription) -> RunSnapshot:
    """Return the run's snapshot. A run that ended normally needs no further request."""
    summary, pending = summary_of(execution), execution.raw_description
    listing = listing_of(execution, summary)
    if summary.status.finished and not summary.was_terminated:
        attempt = summary.position and summary.position.attempt
        return RunSnapshot(listing, summary, task=summary.failure and summary.failure.task, attempt=attempt)

    # The memo is not updated at each step, which would cost a third of the throughput, so the journal's head is read
    # from the input of the newest activity.
    events: list[HistoryEvent] = []
    position = None
    async for event in newest_events(client, execution):
        events.append(event)
        if position := _position_in(event):
            break
    attempt = position if isinstance(position, StepInput) else None
    # The history may be newer than the memo. An open ask must be shown with the journal from the same memo.
    if position and not summary.waiting:
        pin = summary.pin or (position.run.pin if isinstance(position, StepInput) else position.pin)
        summary = summary.replace(journal=position.journal, calls=position.calls, pin=pin)
    return RunSnapshot(
        listing,
        summary,
        task=position and position.task,
        waiting=why_waiting(pending),
        unattended=is_unattended(pending),
        stuck=_why_stuck(pending, events),
        attempt=attempt if attempt and attempt.journal == summary.journal else None,
        children=running_children(execution),
    )


async def newest_events(client: Client, execution: WorkflowExecution) -> AsyncIterator[HistoryEvent]:
    """Yield an execution's events, newest first."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution.raw_info.execution, maximum_page_size=_EVENTS_PER_PAGE
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=RPC_TIMEOUT
        )
        for event in page.history.events:
            yield event
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


def argument_of(payloads: Payloads, model: type[Argument]) -> Argument | None:
    """Return the argument of a workflow or an activity, or None if it is not of this type."""
    with suppress(ValidationError, IndexError):
        return model.model_validate_json(payload_data(payloads.payloads[0]))
    return None


def _position_in(event: HistoryEvent) -> StepInput | RunSummary | None:
    """Return a record with the journal's head and the current task, if this event holds one."""
    if event.HasField("activity_task_scheduled_event_attributes"):
        scheduled = event.activity_task_scheduled_event_attributes
        if scheduled.activity_type.name not in STAGE_ACTIVITIES.values():
            return argument_of(scheduled.input, StepInput)
        stage = argument_of(scheduled.input, StageInput)
        return stage and RunSummary(
            chain="", store="", status=Status.EXECUTING, journal=stage.journal, task=stage.label
        )
    if event.HasField("workflow_properties_modified_event_attributes"):
        memo = event.workflow_properties_modified_event_attributes.upserted_memo
        return argument_of(Payloads(payloads=[memo.fields[MEMO_SUMMARY]]), RunSummary)
    request = argument_of(event.workflow_execution_started_event_attributes.input, RunRequest)
    return request and request.position and request.position.attempt


def _step_activities(pending: DescribeWorkflowExecutionResponse) -> list[PendingActivityInfo]:
    """Return the pending activities that the run waits for, which excludes webhooks and the polling of children."""
    return [
        each for each in pending.pending_activities if each.activity_type.name not in (ANNOUNCE_ASK, WATCH_CHILDREN)
    ]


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
