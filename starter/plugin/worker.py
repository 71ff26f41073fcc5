"""The plugin, which runs the engine's worker and the bridge's for as long as a user's own worker runs."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from importlib.metadata import version
from typing import Any

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import ReplayerConfig, Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from ...activities.definitions import Activities
from ...activities.services import Services
from ...activities.tools.provider import ProviderContext
from ...runtime.encryption import keyring
from ...runtime.settings import load_settings
from ...runtime.store import record_last_store
from ...runtime.telemetry import setup_telemetry
from ...runtime.temporal.converter import data_converter
from ...runtime.temporal.seal import seal_for
from ...schemas.errors import RefusedError
from ...worker import BUILD_ID, running_worker
from ..client import find_project
from ..connection import Connection
from ..runs.start import open_runs
from .bridge import MAX_ACTIVITIES, RunActivities, RunChainWorkflow, bridge_queue
from .tools import ActivityTool, ActivityTools, ActivityToolWorkflow

_WORKFLOWS = (RunChainWorkflow, ActivityToolWorkflow)


class ChainwrightPlugin(SimplePlugin):
    """Adds Chainwright to a Temporal worker. Give it to the client or to the worker, and to a `Replayer`.

    `project` is a folder in the project, by default the working directory. `tools` are the worker's activities that
    chains may call. A payload codec does not cover the runs themselves, so a client that has one needs Chainwright's
    own encryption key too, or `allow_unencrypted`.
    """

    def __init__(
        self,
        project: str | os.PathLike[str] | None = None,
        *,
        tools: Sequence[Callable[..., Any] | ActivityTool] = (),
        allow_unencrypted: bool = False,
    ) -> None:
        super().__init__("chainwright", version=version("chainwright"), workflow_runner=_passing_through)
        self._project = find_project(project)
        self._settings = load_settings(self._project)
        self._allow_unencrypted = allow_unencrypted
        described = [each if isinstance(each, ActivityTool) else ActivityTool(each) for each in tools]
        self._tools = ActivityTools(ProviderContext(self._project), described)
        # A client gives its plugins to all of its workers. They share one engine, and one bridge for each task queue.
        self._lock = asyncio.Lock()
        self._workers = 0
        self._bridged: set[str] = set()
        self._engine, self._bridges = AsyncExitStack(), AsyncExitStack()

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        assert "client" in config
        client, queue = config["client"], config.get("task_queue", "")
        self._check(client, queue)
        self._tools.add_worker(client, queue, config.get("activities", ()))
        # It goes first, so that the user's interceptors see an activity's own exception.
        config["interceptors"] = [self._tools, *config.get("interceptors", ())]
        return super().configure_worker(config)

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        config["workflows"] = [*config.get("workflows", ()), *_WORKFLOWS]
        config["interceptors"] = [self._tools, *config.get("interceptors", ())]
        return super().configure_replayer(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:  # noqa: A002
        async with AsyncExitStack() as stack:
            self._workers += 1
            stack.push_async_exit(self._stop_after_last_worker)
            try:
                await self._start_beside(worker)
            except BaseException:
                # `async with worker` would wait forever for the shutdown of a worker that has never run.
                await asyncio.gather(worker.shutdown(), next(worker))
                raise
            await next(worker)

    def _check(self, client: Client, task_queue: str) -> None:
        if task_queue == self._settings.task_queue:
            raise RefusedError(
                f'chains run on a task queue of their own, and "{task_queue}" is this worker\'s; set another '
                f"task_queue in {self._project.settings_file}"
            )
        if seal_for(self._project, client.service_client.config.target_host):
            raise RefusedError("the embedded server has its own worker; use a cluster, or `temporal server start-dev`")
        if client.data_converter.payload_codec and not (keyring().current or self._allow_unencrypted):
            raise RefusedError(
                "this client has a payload codec, but runs would keep their inputs and outputs in plain text; set "
                "CHAINWRIGHT_ENCRYPTION_KEYS, or give ChainwrightPlugin allow_unencrypted=True"
            )

    async def _start_beside(self, worker: Worker) -> None:
        project, settings, theirs = self._project, self._settings, worker.client
        ours = Client(
            theirs.service_client,
            namespace=theirs.namespace,
            data_converter=data_converter(),
            interceptors=setup_telemetry(),
        )
        async with self._lock:
            if not self._bridged:
                self._tools.stopping = False
                services = Services(project, settings, os.environ)
                services.tools.add(self._tools)
                record_last_store(project, settings)
                # worker.py imports absolutely, to run as a script, so the type checker sees two of each of our classes.
                engine = running_worker(ours, project, settings, os.environ, activities=Activities(services))  # pyright: ignore[reportArgumentType]
                await self._engine.enter_async_context(engine)
            if worker.task_queue not in self._bridged:
                runs = RunActivities(*open_runs(project, settings, Connection(project, settings, client=ours)))
                await self._bridges.enter_async_context(self._bridge(worker, runs))
                self._bridged.add(worker.task_queue)

    def _bridge(self, worker: Worker, runs: RunActivities) -> Worker:
        # The client's plugins have configured it already, and would add their workflows and this plugin again.
        client = worker.client.config(active_config=True)
        client["plugins"] = []
        return Worker(
            Client(**client),
            task_queue=bridge_queue(worker.task_queue),
            build_id=BUILD_ID,
            workflows=_WORKFLOWS,
            activities=runs.all,
            interceptors=[self._tools],
            max_concurrent_activities=MAX_ACTIVITIES,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )

    async def _stop_after_last_worker(self, *exception: Any) -> None:
        self._workers -= 1
        async with self._lock:
            if not self._workers:
                self._tools.stopping = True
                self._bridged.clear()
                # The engine stops first, because the calls that it finishes may need a bridge.
                self._bridges.push_async_exit(self._engine)
                await self._bridges.__aexit__(*exception)


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Keep the sandbox from importing Chainwright anew for each workflow."""
    assert runner is not None
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("chainwright"))
