"""The wrapper around every activity: it sends heartbeats, and turns our errors into Temporal failures.

It also lets work outlive its activity. A call may be paid for or have its side effect already, so it continues in the
background when a local activity stops waiting for it or Temporal times an activity out. The step's next activity then
takes that work over, or on another worker waits for its claim.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from cachetools import TTLCache
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from ..runtime.errors import DamagedValueError, StoreUnavailableError
from ..runtime.processes.child import ProcessStartError
from ..runtime.processes.pool import ProcessKilledError
from ..runtime.secrets import mask_secrets
from ..runtime.store import Store
from ..runtime.telemetry.spans import current_run_id
from ..runtime.temporal.client import OPEN_STATUSES, RPC_TIMEOUT, has_search_attributes, is_not_found
from ..schemas.contracts import PROCESS_LOST, RUN_FAILED, WORKER_NOT_READY, Failure
from ..schemas.text import clip, valid_unicode
from .errors import BackOffError, FatalError, WorkerNotReadyError
from .once import uninterruptible

QUICK_SECONDS = 0.5
"""How long a local activity waits for a tool call."""

_BUSY_AFTER_CALLS = 8
_BUSY_SECONDS = 5
_HEARTBEATS_PER_TIMEOUT = 4
_BACKGROUND_POLL_SECONDS = 0.75
_MESSAGE_CHARS = 600
_SHORTEST_DELAY_SECONDS = 0.001

_log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class ActivityWrapper:
    """Runs the work of one worker's activities."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._searchable: bool | None = None
        self._background: dict[str, asyncio.Task[Any]] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._too_slow: TTLCache[str, None] = TTLCache(_BUSY_AFTER_CALLS, _BUSY_SECONDS)

    async def searchable(self) -> bool:
        """Return whether the namespace has our search attributes."""
        if self._searchable is None:
            self._searchable = await has_search_attributes(activity.client())
        return self._searchable

    async def run(self, work: Work[T], store: str | None, task: str | None, name: str | None = None) -> T:
        """Do the work of a run whose values are in `store`, or take over the background work that has this `name`."""
        with self._translating_errors(store, task):
            if activity.info().is_local:
                return await work()
            return await self._with_heartbeats(*self._start(work, name))

    @property
    def is_busy(self) -> bool:
        """Whether so many calls have lately been too slow that waiting for more would hold up other workflow tasks."""
        return len(self._too_slow) >= _BUSY_AFTER_CALLS

    async def run_if_quick(self, work: Work[T], store: str, task: str | None, name: str) -> T | None:
        """Return the work's result, or `None` if it takes too long for a local activity and so continues alone."""
        with self._translating_errors(store, task):
            running, name = self._start(work, name)
            try:
                await asyncio.wait([running], timeout=QUICK_SECONDS)
            finally:
                # Temporal also cancels a local activity whose workflow task has timed out, and the run continues.
                if not running.done():
                    self._too_slow[name] = None
                    self._leave_running(running, name)
            return running.result() if running.done() else None

    async def cancel(self, name: str) -> None:
        """Stop the background work that has this name, if this worker has it and it may be stopped."""
        if (running := self._background.get(name)) and running not in uninterruptible:
            await _cancel(self._background.pop(name))

    async def drain(self) -> None:
        """Wait for the work that is running in the background."""
        while self._watchers:
            await asyncio.wait(self._watchers)

    @contextmanager
    def _translating_errors(self, store: str | None, task: str | None) -> Iterator[None]:
        """Give every error a failure type that the workflow knows, so that none is retried by accident."""
        current_run_id.set(activity.info().workflow_id)
        try:
            self._check_store(store)
            yield
        except ApplicationError:
            raise
        except Exception as error:
            raise _translate(error, task) from None

    def _check_store(self, wanted: str | None) -> None:
        if wanted not in (None, self._store.id):
            raise WorkerNotReadyError(
                f"this worker sees another value store ({self._store.location}, id {self._store.id}) than the run (id "
                f"{wanted}); give workers and clients one store with CHAINWRIGHT_STORE, or each project a task_queue"
            )

    def _start(self, work: Work[T], name: str | None) -> tuple[asyncio.Task[T], str]:
        name = name or uuid.uuid4().hex
        return self._background.pop(name, None) or asyncio.create_task(work()), name

    async def _with_heartbeats(self, running: asyncio.Task[T], name: str) -> T:
        timeout = activity.info().heartbeat_timeout
        interval = timeout.total_seconds() / _HEARTBEATS_PER_TIMEOUT if timeout else None
        try:
            while not (await asyncio.wait([running], timeout=interval))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why is None or why.worker_shutdown or (why.cancel_requested and running not in uninterruptible):
                await _cancel(running)
            else:
                self._leave_running(running, name)
            raise
        return running.result()

    def _leave_running(self, running: asyncio.Task[Any], name: str) -> None:
        # Two tries of one step can overlap, and both must be watched.
        name = uuid.uuid4().hex if name in self._background else name
        self._background[name] = running
        watcher = asyncio.create_task(self._watch(running, name))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, running: asyncio.Task[Any], name: str) -> None:
        """Stop background work if its run ends first. No heartbeat reports that, so this polls for it."""
        client, workflow_id = activity.client(), activity.info().workflow_id or ""
        while True:
            await asyncio.wait([running], timeout=_BACKGROUND_POLL_SECONDS)
            if self._background.get(name) is not running:
                return
            if running.done() or not await _is_open(client, workflow_id):
                if self._background.get(name) is running:
                    await _cancel(self._background.pop(name))
                return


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


async def _is_open(client: Client, workflow_id: str) -> bool:
    try:
        description = await client.get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        return not is_not_found(error)
    return description.status in OPEN_STATUSES


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled() and (error := task.exception()):
        _log.debug("work that nobody waits for ended with: %s", error)
