"""The worker: wires the workflows and the activities together. `python worker.py` runs one for the current project."""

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
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from chainwright.activities.definitions import Activities
from chainwright.activities.run_ids import RunIdInterceptor, backfill_run_ids
from chainwright.activities.services import Services
from chainwright.activities.wrapper import HEARTBEAT_SECONDS
from chainwright.runtime.encryption_runner import KeylessRunner
from chainwright.runtime.project import Project
from chainwright.runtime.secrets import mask_logs
from chainwright.runtime.settings import Settings, load_settings
from chainwright.runtime.store import record_last_store
from chainwright.runtime.telemetry import setup_telemetry
from chainwright.runtime.temporal.client import TemporalTarget, connect, register_tenant, route_sdk_log
from chainwright.schemas.errors import ChainwrightError, RefusedError, UnavailableError
from chainwright.workflows.chain import ChainWorkflow
from chainwright.workflows.simulation import SimulationWorkflow

__all__ = ["open_worker"]

WORKFLOWS = (ChainWorkflow, SimulationWorkflow)
# The sandbox would cost more than the workflows' own code. The replay tests run them in it, fully restricted.
_WORKFLOW_RUNNER = UnsandboxedWorkflowRunner()

_CALLS_AT_ONCE = 200
_DECISIONS_AT_ONCE = 32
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
    async with running_worker(await connect(_cluster(), setup_telemetry()), found, load_settings(found), os.environ):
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
    if activities is None:
        activities = Activities(Services(project, settings, environ))
        record_last_store(project, settings)
    store = activities.services.values.store
    await asyncio.to_thread(store.check)
    tenant = await register_tenant(store, client, settings.task_queue)
    worker = Worker(
        client,
        task_queue=settings.task_queue,
        workflows=WORKFLOWS,
        activities=activities.all,
        interceptors=[RunIdInterceptor(store, tenant.namespace_id)],
        workflow_runner=_WORKFLOW_RUNNER if client.data_converter.payload_codec else KeylessRunner(_WORKFLOW_RUNNER),
        max_concurrent_activities=_CALLS_AT_ONCE,
        # More would only wait here, with their short timeout running.
        max_concurrent_workflow_tasks=_DECISIONS_AT_ONCE,
        # How long a run stays tied to a worker that may be dead.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        # A cancel reaches a call with the answer to a heartbeat.
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        # Every call has a deadline of its own, and whoever stops the worker can kill it.
        graceful_shutdown_timeout=timedelta(days=365),
    )
    # In the background, since a namespace may have very many runs.
    listing = asyncio.create_task(backfill_run_ids(store, client, tenant))
    try:
        async with worker:
            yield worker
        await activities.wrapper.drain()
    finally:
        listing.cancel()
        await asyncio.wait([listing])
        await activities.services.aclose()


async def serve(
    project: Project, target: TemporalTarget, *, patience: float = 0, ready_file: Path | None = None
) -> None:
    """Work until SIGTERM or SIGINT, then finish the calls in flight. A second signal ends the process at once."""
    settings = load_settings(project)
    client = await _connect_within(target, patience)
    stop = _stop_request()
    async with running_worker(client, project, settings, os.environ) as worker:
        _log.info('polling "%s" at %s for %s', settings.task_queue, target.address, project.root)
        if ready_file:
            await asyncio.to_thread(ready_file.touch)
        await stop.wait()
        _log.info("finishing the calls in flight; signal again to stop at once")
        shutdown = asyncio.create_task(worker.shutdown())
        # The SDK cancels its polls as soon as it gets a turn, and has no way to say that it has.
        await asyncio.wait([shutdown], timeout=0.25)
        if ready_file:
            await asyncio.to_thread(ready_file.unlink, missing_ok=True)
        await shutdown


def _stop_request() -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def request(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, request, number)
    return stop


async def _connect_within(target: TemporalTarget, seconds: float) -> Client:
    give_up = time.monotonic() + seconds
    while True:
        try:
            return await connect(target, setup_telemetry())
        except UnavailableError:
            if time.monotonic() >= give_up:
                raise
            await asyncio.sleep(0.05)


def _cluster() -> TemporalTarget:
    if (target := TemporalTarget.configured()) is None:
        raise RefusedError(
            "set TEMPORAL_ADDRESS to the cluster to work for; without one, `chainwright up` runs a worker"
        )
    return target


def _log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    mask_logs(logging.getLogger())
    # Ours alone, since httpx's INFO has each request's URL, which may hold a credential.
    _log.setLevel(logging.INFO)
    route_sdk_log(_sdk_log)


def run() -> None:
    # What has been imported lives as long as the worker, and need not be searched for garbage again.
    gc.freeze()
    gc.set_threshold(20_000)
    _log_to_stderr()
    # The embedded server's supervisor sets these two. They are removed so that a tool's own commands do not see them.
    embedded = os.environ.pop("CHAINWRIGHT_EMBEDDED_ADDRESS", None)
    ready_file = os.environ.pop("CHAINWRIGHT_READY_FILE", None)
    asyncio.run(
        serve(
            Project.find(),
            TemporalTarget(embedded) if embedded else _cluster(),
            patience=_SERVER_START_SECONDS if embedded else 0,
            ready_file=Path(ready_file) if ready_file else None,
        )
    )


if __name__ == "__main__":
    try:
        run()
    except ChainwrightError as error:
        sys.exit(f"error: {error}")
