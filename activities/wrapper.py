"""The wrapper around every activity: it sends heartbeats, and turns our errors into Temporal failures."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from ..runtime.errors import DamagedValueError, StoreUnavailableError
from ..runtime.processes.child import ProcessStartError
from ..runtime.processes.pool import ProcessKilledError
from ..runtime.secrets import mask_secrets
from ..runtime.store import Store
from ..runtime.telemetry.spans import current_run_id
from ..runtime.temporal.client import OPEN_STATUSES, RPC_TIMEOUT, has_search_attributes
from ..schemas.contracts import PROCESS_LOST, RUN_FAILED, WORKER_NOT_READY, Failure
from ..schemas.text import clip, valid_unicode
from .errors import BackOffError, FatalError, WorkerNotReadyError

HEARTBEAT_SECONDS = 0.75
"""How often a running call sends a heartbeat, and so how soon a cancel reaches it. Tests shorten it."""

_MESSAGE_CHARS = 600
_SHORTEST_DELAY_SECONDS = 0.001

_log = logging.getLogger(__name__)

T = TypeVar("T")


class ActivityWrapper:
    """Runs the work of one worker's activities."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._searchable: bool | None = None
        self._orphans: set[asyncio.Task[None]] = set()

    async def searchable(self) -> bool:
        """Return whether the namespace has our search attributes."""
        if self._searchable is None:
            self._searchable = await has_search_attributes(activity.client())
        return self._searchable

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]], store: str | None, task: str | None) -> T:
        """Do the work of a run whose values are in `store`.

        Every error gets a failure type that the workflow knows, so that none is retried by accident.
        """
        current_run_id.set(activity.info().workflow_id)
        try:
            self._check_store(store)
            return await (work() if activity.info().is_local else self._with_heartbeats(work()))
        except ApplicationError:
            raise
        except Exception as error:
            translated = _translate(error, task)
        raise translated

    async def drain(self) -> None:
        """Wait for the calls that are still running although Temporal has timed their activities out."""
        while self._orphans:
            await asyncio.wait(self._orphans)

    def _check_store(self, wanted: str | None) -> None:
        if wanted not in (None, self._store.id):
            raise WorkerNotReadyError(
                f"this worker sees another value store ({self._store.location}, id {self._store.id}) than the run (id "
                f"{wanted}); give workers and clients one store with CHAINWRIGHT_STORE, or each project a task_queue"
            )

    async def _with_heartbeats(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why is None or why.cancel_requested or why.worker_shutdown:
                await _cancel(task)
            else:
                # Temporal has timed this try out. The call may be paid for already, so it continues and stores its
                # result, and the next try waits for that.
                orphan = asyncio.create_task(_finish_orphan(task, activity.client(), activity.info().workflow_id or ""))
                self._orphans.add(orphan)
                orphan.add_done_callback(self._orphans.discard)
            raise
        return task.result()


def application_error(
    kind: str, message: str, *details: Any, final: bool = True, delay: timedelta | None = None
) -> ApplicationError:
    """Return a Temporal failure of this type, with a short message in which secrets are masked."""
    # Without the benign category, the SDK logs a traceback for what is an ordinary event in a run.
    return ApplicationError(
        _short(message),
        *details,
        type=kind,
        non_retryable=final,
        next_retry_delay=delay,
        category=ApplicationErrorCategory.BENIGN,
    )


def _translate(error: Exception, task: str | None) -> ApplicationError:
    match error:
        case BackOffError():
            delay = timedelta(seconds=max(error.seconds, _SHORTEST_DELAY_SECONDS))
            return application_error("CallFailed", str(error), final=False, delay=delay)
        case WorkerNotReadyError() | StoreUnavailableError() | ProcessStartError():
            _log.warning("a run is waiting: %s", error)
            return application_error(WORKER_NOT_READY, str(error), final=False)
        case ProcessKilledError():
            _log.warning("a call lost its process: %s", error)
            return application_error(PROCESS_LOST, str(error))
        case FatalError():
            return application_error(RUN_FAILED, str(error), error.failure)
        case DamagedValueError():
            return application_error(RUN_FAILED, str(error), Failure(kind="store", task=task, message=str(error)))
    _log.error("unexpected error in %s", activity.info().activity_type, exc_info=error)
    message = _short(f"unexpected {type(error).__name__} in Chainwright (see the worker's log): {error}")
    return application_error(RUN_FAILED, message, Failure(kind="internal", task=task, message=message))


def _short(message: str) -> str:
    return valid_unicode(clip(mask_secrets(message), _MESSAGE_CHARS))


async def _finish_orphan(task: asyncio.Task[Any], client: Client, workflow_id: str) -> None:
    """Let the work finish unless its run ends first. Heartbeats no longer report that, so this polls for it."""
    try:
        while not task.done() and await _is_open(client, workflow_id):
            await asyncio.wait([task], timeout=HEARTBEAT_SECONDS)
    finally:
        await _cancel(task)


async def _is_open(client: Client, workflow_id: str) -> bool:
    try:
        description = await client.get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        return error.status != RPCStatusCode.NOT_FOUND
    return description.status in OPEN_STATUSES


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled() and (error := task.exception()):
        _log.debug("work that nobody waits for ended with: %s", error)
