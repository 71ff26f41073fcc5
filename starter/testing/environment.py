"""Where tests run: a Temporal server, a worker and a store of their own, all gone afterwards."""

import asyncio
import logging
import tempfile
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, cast

from temporalio.client import Client, WorkflowFailureError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError

from ...activities.definitions import Activities
from ...activities.services import Services
from ...activities.tools.registry import ToolRegistry
from ...compiler.chain.mermaid import Exit
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store import Store
from ...runtime.store.values import Values
from ...runtime.temporal.client import TemporalTarget, connect, count_workers, summary_of
from ...schemas.asks import approver_problem
from ...schemas.budget import Budget
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.formats.chain_test import DEFAULT_TIMEOUT_SECONDS, Case
from ...schemas.plan import Plan
from ...schemas.record import RunRecord
from ...schemas.stored import RunConfig
from ...schemas.text import approver_key
from ...schemas.values import ValueType
from ...worker import running_worker
from ..connection import Connection
from ..embedded import server
from ..embedded.binary import temporal_binary
from ..runs import asks
from ..runs.path import path_from_journal
from ..runs.start import CompiledDefinition, open_runs
from .fakes import ScriptedModels, ScriptedToolChains, ScriptedTools
from .interceptor import ActiveTest, PendingAnswer, ScriptInterceptor
from .script import Script

MODEL = "scripted/scripted"
"""The default model of a project that has none."""

_POLL_SECONDS = 0.03

_log = logging.getLogger("chainwright")


@dataclass
class ScriptedRun:
    script: Script
    record: RunRecord | None = None
    """None if the run was refused."""
    exits: Counter[tuple[str, str, Exit]] = field(default_factory=Counter)
    """By plan id and task id: the branches that the run and its callees took."""


class ScriptedEnvironment:
    def __init__(self, project: Project, settings: Settings, client: Client, prompter: ScriptInterceptor) -> None:
        self._client = client
        self._prompter = prompter
        self._lookout, self.launcher = open_runs(project, settings, Connection(project, settings, client=client))

    async def perform(
        self, prepared: CompiledDefinition, case: Case, seconds: float = DEFAULT_TIMEOUT_SECONDS
    ) -> ScriptedRun:
        run_id, script = f"test-{uuid.uuid4().hex[:12]}", Script(case)
        answering: list[asyncio.Task[None]] = []
        self._prompter.parts[run_id] = ActiveTest(
            script, lambda pending: answering.append(asyncio.create_task(self._answer(script, pending)))
        )
        try:
            kind = cast("ValueType | None", case.input_type or None)
            budget = Budget(**dict(case.budget))
            await self.launcher.start(prepared, case.input, input_type=kind, vars=case.vars, id=run_id, budget=budget)
        except RefusedError as error:
            script.stop((), f"the run was refused: {error}")
            return ScriptedRun(script)
        else:
            await self._see_out(run_id, script, seconds)
            if answering and not script.fault:
                await asyncio.wait(answering, timeout=seconds)
            _, record = await self._lookout.read(run_id)
            return ScriptedRun(script, record, await self._exits(script))
        finally:
            del self._prompter.parts[run_id]
            script.stopped.set()
            for each in answering:
                each.cancel()

    async def _see_out(self, run_id: str, script: Script, seconds: float) -> None:
        async def ended() -> None:
            with suppress(WorkflowFailureError):
                await self._client.get_workflow_handle(run_id).result()

        waits = [asyncio.create_task(ended()), asyncio.create_task(script.stopped.wait())]
        try:
            done, _ = await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()
        if not done:
            script.stop((), f"the run had not ended after {seconds:g} s; --timeout allows more")
        for each in done:
            each.result()
        for each in dict.fromkeys((run_id, *script.runs)) if script.fault else ():
            with suppress(RPCError):
                await self._client.get_workflow_handle(each).terminate()

    async def _answer(self, script: Script, pending: PendingAnswer) -> None:
        ask, verdict = pending.ask, pending.verdict
        while not await self._is_open(ask.id):  # noqa: ASYNC110 - only the server knows
            await asyncio.sleep(_POLL_SECONDS)
        for number, name in enumerate(people := verdict.by or _approvers(pending), 1):
            # A second edit would be one more change, and the others approve the first.
            value = verdict.value if number == 1 else None
            fields = {"action": verdict.action, "by": name, "reason": verdict.reason, "value": value}
            try:
                receipt = await asks.answer(
                    self._lookout, ask.id, fields, authenticated=ask.gate.authenticated, wait_for_worker=True
                )
            except RefusedError as error:
                return script.stop(pending.place, str(error))
            # That a policy denies an edit is an outcome, and the run goes on from it.
            if receipt.state == "refused" and receipt.ask.outcome != "denied":
                return script.stop(pending.place, f"it was refused: {receipt.message}")
            if receipt.ask.id != ask.id or receipt.ask.outcome is not None:
                return None
            if number == len(people) and receipt.state == "counted":
                return script.stop(pending.place, f'it leaves the ask open, with {receipt.message}; add to "by"')
        return None

    async def _is_open(self, ask_id: str) -> bool:
        with suppress(RunNotFoundError):
            run_id = await self._lookout.values.store.run_of_ask(ask_id) or ""
            return any(each.request.id == ask_id for each in summary_of(await self._lookout.describe(run_id)).waiting)
        return False

    async def _exits(self, script: Script) -> Counter[tuple[str, str, Exit]]:
        values, exits = self._lookout.values, Counter[tuple[str, str, Exit]]()
        for run_id in list(script.runs):
            summary = summary_of(await self._lookout.describe(run_id))
            if summary.pin and not summary.simulation:
                plan = await values.load_record(Plan, (await values.load_record(RunConfig, summary.pin)).plan)
                trail = await path_from_journal(values, plan, summary.journal)
                exits.update({(plan.id, *way): count for way, count in trail.exits.items()})
        return exits


def _approvers(pending: PendingAnswer) -> list[str]:
    gate, voted = pending.ask.gate, {approver_key(vote.by) for vote in pending.ask.votes}
    names = gate.approvers or chain(["tester"], (f"tester {number}" for number in range(2, gate.quorum + 2)))
    return [
        name
        for name in names
        if approver_key(name) not in voted and not approver_problem(gate, name, authenticated=True)
    ]


@asynccontextmanager
async def open_environment(
    project: Project,
    settings: Settings,
    *,
    target: TemporalTarget | None = None,
    backends: type[ScriptedModels] = ScriptedModels,
    toolbox: type[ScriptedTools] = ScriptedTools,
) -> AsyncIterator[ScriptedEnvironment]:
    """Without a `target` it starts a server, so that no test shows among a project's or a cluster's runs."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chainwright-test-")))
        own: dict[str, Any] = {"store": folder / "store", "task_queue": folder.name, "webhook_url": None}
        settings = settings.model_copy(update=own | {"model": settings.model or MODEL})
        target = target or await _start_server(stack, project, settings, folder)
        store = Store.of(project, settings)
        prompter = ScriptInterceptor(Values(store))
        client = await connect(target, [prompter])
        services = Services(
            project,
            settings,
            {},
            models=backends(settings, {}, root=project.root),
            tools=toolbox(project, ToolRegistry(project, settings, {}, store)),
            tool_chains=ScriptedToolChains(folder),
        )
        # worker.py imports absolutely, to run as a script, so the type checker sees two of each of our classes.
        worker = running_worker(client, project, settings, {}, activities=Activities(services))  # pyright: ignore[reportArgumentType]
        await stack.enter_async_context(worker)
        # Or the first start would warn that no worker polls.
        async with asyncio.timeout(server.START_SECONDS):
            while not await count_workers(client, settings.task_queue):  # noqa: ASYNC110 - only the server knows
                await asyncio.sleep(_POLL_SECONDS)
        yield ScriptedEnvironment(project, settings, client, prompter)


async def _start_server(stack: AsyncExitStack, project: Project, settings: Settings, folder: Path) -> TemporalTarget:
    if configured := settings.temporal_binary:
        settings = settings.model_copy(update={"temporal_binary": project.root / configured.expanduser()})
    binary, ports = await asyncio.to_thread(temporal_binary, settings, _log.info), server.Ports.choose()
    (folder / "database").mkdir()
    process = await asyncio.to_thread(
        stack.enter_context, server.temporary_server(binary, ports, folder, folder / "server.log")
    )
    stack.callback(process.kill)
    # The SDK's core would write to stdout about each run that a test has stopped.
    return TemporalTarget(ports.address, options={"runtime": Runtime(telemetry=TelemetryConfig(logging=None))})
