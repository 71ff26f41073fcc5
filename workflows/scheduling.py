"""Runs one activity to its end, through retries, lost workers and workers that are not ready for it."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from ..schemas import limits
from ..schemas.base import Frozen
from ..schemas.contracts import (
    ATTEMPT_FAILED,
    CHECK_CALL,
    PROCESS_LOST,
    RENEW_CANCEL,
    RUN_FAILED,
    WORKER_NOT_READY,
    Failure,
    StepInput,
)
from ..schemas.run_state import StartInput
from ..schemas.summary import MEMO_CURRENT
from ..schemas.text import escape_controls

TIMELINE = "timeline"
"""The change that added `check_call`, the labels of local activities, a timer for every ask, and failed notices."""

# Activities enforce the real deadlines, in working time. Temporal's only catches a stuck worker that heartbeats.
_MARGIN = timedelta(minutes=15)
_LONGEST = timedelta(days=365)
# Temporal would spend one of the author's attempts on a timeout, so these come back to the workflow instead.
_LOST = ("TemporalTimeout:Heartbeat", "TemporalTimeout:StartToClose")
_ONCE = RetryPolicy(maximum_attempts=1)
_RENEWAL_TIMEOUT = timedelta(seconds=30)
_WORKER_POLL_SECONDS = 2
_WAIT_FOR_WORKER = RetryPolicy(
    initial_interval=timedelta(seconds=_WORKER_POLL_SECONDS),
    backoff_coefficient=1,
    maximum_attempts=limits.WAIT_FOR_WORKER_SECONDS // _WORKER_POLL_SECONDS,
    non_retryable_error_types=_LOST,
)

Result = TypeVar("Result", bound=Frozen)
T = TypeVar("T")

_IGNORES_CANCEL = ContextVar("ignores_cancel", default=False)


class RunFailedError(Exception):
    """Ends the run with this failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class TooManyLossesError(Exception):
    """One call has lost its worker so often that it may be the cause."""


@dataclass(frozen=True)
class ActivityCall:
    """An activity's name and options."""

    activity: str
    label: str
    """The text that the Temporal UI shows beside the activity."""
    task: str | None = None
    local: bool = False
    """The step calls nothing, so it can be a local activity, which is repeated after a crash."""
    quick: bool = False
    """A local activity starts this tool call. An ordinary one follows if the call is slow."""
    type_label: str | None = None
    """The text after the name in a local activity's type. It is not encrypted, so it names only tasks or tools."""
    checked: bool = False
    """The tool call may not be made, so `check_call` runs first."""
    heartbeat_timeout: float = limits.HEARTBEAT_TIMEOUT_SECONDS
    seconds: float = 0
    requests: int = 1
    ignores_cancel: bool = False
    """The activity cleans up, so it runs although the run has been cancelled."""


def has_change(name: str) -> bool:
    """Return `workflow.patched(name)` for a change of this release, without its marker in new runs' Timelines.

    Clients are upgraded after all workers, so no earlier release's worker can see a run that has `MEMO_CURRENT`.
    """
    return MEMO_CURRENT in workflow.info().raw_memo or workflow.patched(name)


async def run_activity(call: ActivityCall, argument: Frozen, result: type[Result]) -> Result:
    """Return the activity's result, scheduling it again whenever its worker is lost."""
    losses = 0
    wait_for_worker = False
    local_types = _local_types(call)
    stop = (lambda: None) if call.ignores_cancel else stop_if_cancelled
    while True:
        stop()
        try:
            if not local_types:
                return await _schedule(call, argument, result, wait_for_worker=wait_for_worker)
            if finished := await _run_locally(local_types.pop(0), call, argument, result):
                return finished
            continue
        except (ActivityError, ApplicationError, TemporalTimeoutError) as error:
            cause = _cause_of(error)
        if failed := _failed_attempt(cause, result):
            return failed
        stop()
        local_types.clear()
        if isinstance(cause, TemporalTimeoutError) or (
            isinstance(cause, ApplicationError) and cause.type == PROCESS_LOST
        ):
            losses += 1
            if losses >= limits.LOSSES:
                raise TooManyLossesError(f"{call.activity} lost its worker {losses} times; see the worker's log")
        elif isinstance(cause, ApplicationError) and cause.type == WORKER_NOT_READY and not wait_for_worker:
            wait_for_worker = True
        else:
            raise RunFailedError(_failure(call, cause))


def is_cancelled() -> bool:
    # An activity that finishes in spite of a cancel swallows it, so the request is looked up rather than caught.
    return workflow.cancellation_reason() is not None and not _IGNORES_CANCEL.get()


def _local_types(call: ActivityCall) -> list[str]:
    """Return the types of the local activities to try, each once, before an ordinary activity."""
    label = call.type_label and escape_controls(call.type_label)
    if call.local:
        return [f"{call.activity} {label}" if label and has_change(TIMELINE) else call.activity]
    names = [CHECK_CALL] * (call.checked and has_change(TIMELINE)) + [call.activity] * call.quick
    return [f"{name} {label or '(local)'}" for name in names]


def stop_if_cancelled() -> None:
    if is_cancelled():
        raise asyncio.CancelledError


async def renew_cancel() -> None:
    """Cancel this execution, which continues one that was cancelled. Temporal would otherwise record it as failed."""
    with suppress(FailureError, TimeoutError):
        await workflow.execute_local_activity(
            RENEW_CANCEL, workflow.info().run_id, schedule_to_close_timeout=_RENEWAL_TIMEOUT
        )
        await workflow.wait_condition(is_cancelled, timeout=_RENEWAL_TIMEOUT)


async def despite_cancel(work: Awaitable[T]) -> T:
    """Await work that neither an earlier cancel of the run nor a later one stops."""

    async def ignoring() -> T:
        _IGNORES_CANCEL.set(True)
        return await work

    task = asyncio.create_task(ignoring())
    while not task.done():
        with suppress(asyncio.CancelledError):
            await workflow.wait_condition(task.done)
    return task.result()


async def stored_result(call: ActivityCall, argument: StartInput | StepInput, result: type[Result]) -> Result | None:
    """Return the result of a step that a lost workflow task has already run, without running it.

    A cancelled run uses this to catch up, so that its record has every side effect that it has made.
    """
    # The SDK may not have delivered the cancel yet, and it must not hit this activity.
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(0)
    try:
        return await _run_locally(call.activity, call, argument.replace(stored_only=True), result)
    except (ActivityError, ApplicationError) as error:
        return _failed_attempt(_cause_of(error), result)


async def _run_locally(activity: str, call: ActivityCall, argument: Frozen, result: type[Result]) -> Result | None:
    return await workflow.execute_local_activity(
        activity,
        argument,
        result_type=result | None,  # pyright: ignore[reportArgumentType]
        summary=call.label,
        start_to_close_timeout=_MARGIN,
        retry_policy=_ONCE,
    )


async def _schedule(call: ActivityCall, argument: Frozen, result: type[Result], *, wait_for_worker: bool) -> Result:
    # The store has every earlier request of the call, so the activity knows how many are left after a lost worker, and
    # it gives each backoff as `next_retry_delay`. This policy is the upper bound.
    policy = RetryPolicy(maximum_attempts=call.requests, non_retryable_error_types=(*_LOST, WORKER_NOT_READY))
    return await workflow.execute_activity(
        call.activity,
        argument,
        result_type=result,
        summary=call.label,
        start_to_close_timeout=min(timedelta(seconds=max(call.seconds, 0)), _LONGEST) + _MARGIN,
        heartbeat_timeout=timedelta(seconds=call.heartbeat_timeout),
        retry_policy=_WAIT_FOR_WORKER if wait_for_worker else policy,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


def _cause_of(error: Exception) -> BaseException | None:
    """Return the error that an activity raised. Only an ordinary activity's is always wrapped."""
    return error.cause if isinstance(error, ActivityError) else error


def _failed_attempt(cause: BaseException | None, result: type[Result]) -> Result | None:
    """Return the result that a step raised because its attempt has failed, or `None` for any other error."""
    if isinstance(cause, ApplicationError) and cause.type == ATTEMPT_FAILED and cause.details:
        return result.model_validate(cause.details[0])
    return None


def _failure(call: ActivityCall, cause: BaseException | None) -> Failure:
    if not isinstance(cause, ApplicationError):
        return Failure(kind="internal", task=call.task, message=f"{call.activity} ended unexpectedly: {cause}")
    if cause.type == RUN_FAILED:
        return Failure.model_validate(cause.details[0])
    return Failure(
        kind="setup" if cause.type == WORKER_NOT_READY else "internal", task=call.task, message=cause.message
    )
