"""The Temporal worker, which joins the workflows to the activities. `python worker.py` runs one for this project."""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkflowInstance, WorkflowInstanceDetails

from chainwright.activities.definitions import Activities
from chainwright.activities.fairness import FairnessInterceptor
from chainwright.activities.run_ids import RunIdInterceptor, backfill_run_ids
from chainwright.activities.services import Services
from chainwright.runtime.encryption import Keyring, encrypted_parts
from chainwright.runtime.project import Project
from chainwright.runtime.secrets import mask_logs
from chainwright.runtime.settings import Settings, load_settings
from chainwright.runtime.store import migrate_store, record_last_store
from chainwright.runtime.telemetry import setup_telemetry
from chainwright.runtime.temporal.client import TemporalTarget, connect, register_tenant, route_sdk_log
from chainwright.runtime.temporal.converter import seal_of
from chainwright.runtime.temporal.details_query import DetailsInterceptor
from chainwright.runtime.temporal.guard import SealedInterceptor, SealedRunner, with_earlier_schedules
from chainwright.schemas.errors import ChainwrightError, RefusedError, UnavailableError
from chainwright.schemas.limits import HEARTBEAT_TIMEOUT_SECONDS
from chainwright.workflows.chain import ChainWorkflow
from chainwright.workflows.simulation import SimulationWorkflow

__all__ = ["open_worker"]

WORKFLOWS = (ChainWorkflow, SimulationWorkflow)
BUILD_ID = f"chainwright-{version('chainwright')}"

_MAX_ACTIVITIES = 200
_MAX_WORKFLOW_TASKS = 12
_SERVER_START_SECONDS = 60

_log = logging.getLogger("chainwright.worker")
_sdk_log = logging.getLogger("temporalio.core")


@asynccontextmanager
async def open_worker(project: str | Path | None = None) -> AsyncIterator[None]:
    """Run a worker for the cluster in `TEMPORAL_ADDRESS` while the block runs. Leaving it finishes the calls in flight.

    `project` is a folder in the project, by default the working directory.
    """
    found = Project.find(Path(project) if project else None)
    route_sdk_log(_sdk_log)
    async with running_worker(
        await connect(_require_cluster(), setup_telemetry(), found), found, load_settings(found), os.environ
    ):
        yield


@asynccontextmanager
async def running_worker(
    client: Client,
    project: Project,
    settings: Settings,
    environ: Mapping[str, str],
    *,
    activities: Activities | None = None,
) -> AsyncIterator[Worker]:
    """Run a worker on this client while the block runs. `chainwright test` passes its own `activities`."""
    if activities is None:
        activities = Activities(Services(project, settings, environ))
        record_last_store(project, settings)
    store = activities.services.values.store
    await asyncio.to_thread(store.check)
    tenant = await register_tenant(store, client, settings.task_queue)
    runner, guards = UnsandboxedWorkflowRunner() if client.data_converter.payload_codec else _KeylessRunner(), []
    if seal := seal_of(client.data_converter):
        runner, guards = SealedRunner(await with_earlier_schedules(seal, project, client)), [SealedInterceptor(seal)]
        activities.services.ask_secret = (seal.key,)
    worker = Worker(
        client,
        task_queue=settings.task_queue,
        # By default the SDK hashes the code of every loaded module, which delays each start.
        build_id=BUILD_ID,
        workflows=WORKFLOWS,
        activities=activities.all,
        interceptors=[
            FairnessInterceptor(),
            *guards,
            RunIdInterceptor(store, tenant.namespace_id),
            DetailsInterceptor(client, settings.serve_url),
        ],
        # The sandbox would cost more than the workflows' own code. The replay tests run them in it instead.
        workflow_runner=runner,
        max_concurrent_activities=_MAX_ACTIVITIES,
        # More tasks would only slow each other's local activities while their short timeout runs.
        max_concurrent_workflow_tasks=_MAX_WORKFLOW_TASKS,
        # This is how long a run stays tied to a worker that may be dead.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        # A cancel reaches a running call only in the response to a heartbeat, and our own pace is slow enough.
        max_heartbeat_throttle_interval=timedelta(milliseconds=100),
        # Every call has a deadline of its own, and whoever stops the worker can kill it.
        graceful_shutdown_timeout=timedelta(days=365),
    )
    # This runs in the background, because a namespace may have very many runs.
    backfill = asyncio.create_task(backfill_run_ids(store, client, tenant))
    try:
        async with worker:
            yield worker
        await activities.wrapper.drain()
    finally:
        backfill.cancel()
        await asyncio.wait([backfill])
        await activities.services.aclose()


async def serve(
    project: Project, target: TemporalTarget, *, embedded: str | None = None, ready_file: Path | None = None
) -> None:
    """Work until SIGTERM or SIGINT, then finish the calls in flight. A second signal ends the process at once.

    `embedded` is the address of the embedded server's pages. `ready_file` exists for as long as the worker polls.
    """
    settings = load_settings(project)
    if embedded:
        defaults = {"heartbeat_timeout_seconds": HEARTBEAT_TIMEOUT_SECONDS, "serve_url": embedded}
        settings = settings.model_copy(
            update={key: defaults[key] for key in defaults.keys() - settings.model_fields_set}
        )
    client = await _connect_within(target, project, _SERVER_START_SECONDS if embedded else 0)
    stop = _stop_on_signal()
    async with running_worker(client, project, settings, os.environ) as worker:
        _log.info('polling "%s" at %s for %s', settings.task_queue, target.address, project.root)
        if ready_file:
            await asyncio.to_thread(ready_file.touch)
        await stop.wait()
        _log.info("finishing the calls in flight; signal again to stop at once")
        shutdown = asyncio.create_task(worker.shutdown())
        # The SDK stops polling as soon as the task runs, but offers no way to find out when it has.
        await asyncio.wait([shutdown], timeout=0.25)
        if ready_file:
            await asyncio.to_thread(ready_file.unlink, missing_ok=True)
        await shutdown


class _KeylessRunner(UnsandboxedWorkflowRunner):
    """For a worker with no key: fails each workflow task that holds encrypted data, so that another worker gets it.

    A payload codec could do the same, but would slow down every other task.
    """

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        activate = instance.activate

        def activate_if_plain(act: Any) -> Any:
            for part in encrypted_parts(act.SerializeToString()):
                Keyring().decrypt(part)  # Raises `MissingKeyError`.
            return activate(act)

        instance.activate = activate_if_plain
        return instance


def _stop_on_signal() -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def handle(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, handle, number)
    return stop


async def _connect_within(target: TemporalTarget, project: Project, seconds: float) -> Client:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await connect(target, setup_telemetry(), project)
        except UnavailableError:
            if time.monotonic() >= deadline:
                raise
            await asyncio.sleep(0.05)


def _require_cluster() -> TemporalTarget:
    if (target := TemporalTarget.configured()) is None:
        raise RefusedError(
            "set TEMPORAL_ADDRESS to the cluster to work for; without one, `chainwright up` runs a worker"
        )
    return target


def _log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    mask_logs(logging.getLogger())
    # Only our own logger is raised, because httpx logs each request's URL at INFO, and that may hold a credential.
    _log.setLevel(logging.INFO)
    route_sdk_log(_sdk_log)


def run() -> None:
    """Run a worker in the foreground, for the project of the working directory."""
    # Imported objects live as long as the worker, so the garbage collector need not scan them again.
    gc.freeze()
    gc.set_threshold(20_000)
    _log_to_stderr()
    # The embedded server's supervisor sets these. They are removed so that a tool's own commands do not see them.
    embedded = os.environ.pop("CHAINWRIGHT_EMBEDDED_ADDRESS", None)
    pages_url = os.environ.pop("CHAINWRIGHT_EMBEDDED_PAGES", None)
    ready_file = os.environ.pop("CHAINWRIGHT_READY_FILE", None)
    project, target = Project.find(), TemporalTarget(embedded) if embedded else _require_cluster()
    # This can wait long, so it runs while a signal still ends the process.
    migrate_store(project, load_settings(project), _log.info)
    asyncio.run(
        serve(
            project,
            target,
            embedded=pages_url,
            ready_file=Path(ready_file) if ready_file else None,
        )
    )


if __name__ == "__main__":
    try:
        run()
    except ChainwrightError as error:
        sys.exit(f"error: {error}")
