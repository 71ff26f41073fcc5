"""Scheduling one activity to its end: through retries, lost workers, and workers that cannot do the step."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from ..schemas import limits
from ..schemas.base import Frozen
from ..schemas.contracts import ATTEMPT_FAILED, PROCESS_LOST, RUN_FAILED, WORKER_UNFIT, Failure

HEARTBEAT_TIMEOUT = timedelta(seconds=3)

# Activities enforce the real deadlines, in working time. Temporal's only catches a worker that beats but is stuck.
_MARGIN = timedelta(minutes=15)
_LONGEST = timedelta(days=365)
# Temporal would spend one of the author's attempts on a timeout, so these come back to the workflow instead.
_LOST = ("TemporalTimeout:Heartbeat", "TemporalTimeout:StartToClose")
_ONCE = RetryPolicy(maximum_attempts=1)
_PATIENT_SECONDS = 2
_PATIENT = RetryPolicy(
    initial_interval=timedelta(seconds=_PATIENT_SECONDS),
    backoff_coefficient=1,
    maximum_attempts=limits.WAIT_FOR_WORKER_SECONDS // _PATIENT_SECONDS,
    non_retryable_error_types=_LOST,
)

Result = TypeVar("Result", bound=Frozen)


class RunFailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class LostTooOftenError(Exception):
    """One call has lost its worker so often that it may be the cause."""


@dataclass(frozen=True)
class Job:
    activity: str
    label: str
    """What the Temporal UI shows beside the activity."""
    task: str | None = None
    local: bool = False
    """It makes no call, so running it again after a crash is harmless and it needs no events of its own."""
    seconds: float = 0
    requests: int = 1
    outlives_cancel: bool = False
    """It is part of winding up, so it runs although the run has been cancelled."""


async def perform(job: Job, argument: Frozen, result: type[Result]) -> Result:
    losses = 0
    patient = False
    stop = (lambda: None) if job.outlives_cancel else stop_if_cancelled
    while True:
        stop()
        try:
            return await _schedule(job, argument, result, patient=patient, lost=losses > 0)
        except (ActivityError, ApplicationError, TemporalTimeoutError) as error:
            cause = error.cause if isinstance(error, ActivityError) else error
        if isinstance(cause, ApplicationError) and cause.type == ATTEMPT_FAILED:
            return result.model_validate(cause.details[0])
        stop()
        if isinstance(cause, TemporalTimeoutError) or (
            isinstance(cause, ApplicationError) and cause.type == PROCESS_LOST
        ):
            losses += 1
            if losses >= limits.LOSSES:
                raise LostTooOftenError(f"{job.activity} lost its worker {losses} times; see the worker's log")
        elif isinstance(cause, ApplicationError) and cause.type == WORKER_UNFIT and not patient:
            patient = True
        else:
            raise RunFailedError(_failure(job, cause))


def stop_if_cancelled() -> None:
    # An activity that finishes in spite of a cancel swallows it, so the request is looked up rather than caught.
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


async def _schedule(job: Job, argument: Frozen, result: type[Result], *, patient: bool, lost: bool) -> Result:
    if job.local and not patient and not lost:
        return await workflow.execute_local_activity(
            job.activity,
            argument,
            result_type=result,
            summary=job.label,
            start_to_close_timeout=_MARGIN,
            retry_policy=_ONCE,
        )
    # The store has every earlier request of the call, so the activity knows how many are left after a lost worker, and
    # it gives each backoff as `next_retry_delay`. This policy is the upper bound.
    policy = RetryPolicy(maximum_attempts=job.requests, non_retryable_error_types=(*_LOST, WORKER_UNFIT))
    return await workflow.execute_activity(
        job.activity,
        argument,
        result_type=result,
        summary=job.label,
        start_to_close_timeout=min(timedelta(seconds=max(job.seconds, 0)), _LONGEST) + _MARGIN,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=_PATIENT if patient else policy,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


def _failure(job: Job, cause: BaseException | None) -> Failure:
    if not isinstance(cause, ApplicationError):
        return Failure(kind="internal", task=job.task, message=f"{job.activity} ended unexpectedly: {cause}")
    if cause.type == RUN_FAILED:
        return Failure.model_validate(cause.details[0])
    return Failure(kind="setup" if cause.type == WORKER_UNFIT else "internal", task=job.task, message=cause.message)
