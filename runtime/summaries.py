"""Reading what a run has published."""

from pydantic import ValidationError
from temporalio.client import WorkflowExecution, WorkflowExecutionStatus

from ..schemas.contracts import MEMO_SUMMARY, Failure, RunSummary
from ..schemas.record import Status
from .encryption import key_of, keyring
from .encryption_payloads import data_of


def is_private(execution: WorkflowExecution, *own_queues: str) -> bool:
    """Whether it belongs to another project in the namespace, which has a key of its own."""
    if execution.task_queue in own_queues:
        return False
    return key_of(execution.raw_info.memo.fields[MEMO_SUMMARY].data) not in (None, *keyring().ids)


def summary_of(execution: WorkflowExecution) -> RunSummary:
    """The run's own summary, corrected where it ended without the chance to publish one."""
    try:
        summary = RunSummary.model_validate_json(data_of(execution.raw_info.memo.fields[MEMO_SUMMARY]))
    except ValidationError:
        summary = RunSummary(chain="", store="", status=Status.EXECUTING)
    if execution.status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
        return summary
    if summary.status.finished:
        return summary
    if execution.status == WorkflowExecutionStatus.FAILED:
        message = "the workflow's input could not be read: it must be valid JSON, with no lone surrogate in its text"
        status, failure = Status.FAILED, Failure(kind="setup", message=message)
    else:
        how = "timed out" if execution.status == WorkflowExecutionStatus.TIMED_OUT else "was terminated"
        status, failure = Status.CANCELLED, Failure(kind="stopped", message=f"the workflow {how} in Temporal")
    return summary.model_copy(update={"status": status, "failure": failure})
