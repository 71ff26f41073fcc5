"""The environment in which chain tests run: a temporary Temporal server, store and worker, with fake services."""

import asyncio
import logging
import tempfile
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any, cast

from temporalio import activity, worker
from temporalio.client import Client, WorkflowFailureError
from temporalio.client import Interceptor as ClientInterceptor
from temporalio.exceptions import ApplicationError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError

from ...activities.definitions import Activities
from ...activities.services import Services
from ...activities.tools.registry import ToolRegistry
from ...activities.wrapper import application_error
from ...compiler.chain.mermaid import Exit
from ...compiler.source.positions import DataPath
from ...compiler.suites import Difference
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store import Store
from ...runtime.store.values import Values
from ...runtime.temporal.client import TemporalTarget, connect, count_workers, summary_of
from ...runtime.temporal.converter import activity_argument
from ...schemas.asks import AskDetail, AskRequest, approver_problem
from ...schemas.budget import Budget
from ...schemas.contracts import ATTEMPT_FAILED, RUN_FAILED, Failure, StepInput, StepResult
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.formats.chain_test import DEFAULT_TIMEOUT_SECONDS, Case, ScriptedVerdict
from ...schemas.plan import START_UNDOS, Plan, is_undo_id
from ...schemas.record import ErrorKind, RunRecord, Status
from ...schemas.run_state import StartInput, StartResult
from ...schemas.simulation_contracts import AcceptedRequest, SimulationStartResult, StageInput, StageResult
from ...schemas.stored import Caller, RunConfig
from ...schemas.text import approver_key
from ...schemas.values import ValueType
from ...worker import running_worker
from ..connection import Connection
from ..embedded import server
from ..embedded.binary import temporal_binary
from ..embedded.ports import Ports
from ..runs import asks
from ..runs.path import path_from_journal
from ..runs.start import CompiledDefinition, open_runs
from .events import ScriptedEvents
from .fakes import (
    CONTEXT,
    NO_ENTRY,
    Script,
    ScriptContext,
    ScriptedModels,
    ScriptedToolChains,
    ScriptedTools,
    as_text,
    branch_name,
    is_branch,
)

_DEFAULT_MODEL = "scripted/scripted"
"""The default model of a project that has none."""

_POLL_SECONDS = 0.03
_NO_WAIT = timedelta(milliseconds=1)

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class PendingAnswer:
    """An ask that is about to open, with the entry that answers it and that entry's path in the test."""

    ask: AskRequest
    path: DataPath
    verdict: ScriptedVerdict


@dataclass(frozen=True)
class ActiveTest:
    """A running test's script, and the function that answers its asks."""

    script: Script
    answer: Callable[[PendingAnswer], None]


class ScriptInterceptor(ClientInterceptor, worker.Interceptor):
    """Wraps each activity of the tests' worker: it sets `CONTEXT` for the fakes, answers asks and skips time.

    It is given to the client, from which the worker inherits it.
    """

    def __init__(self, values: Values) -> None:
        self.tests: dict[str, ActiveTest] = {}
        """The running tests by run id. That has no dot, and the ids of the run's children start with it."""
        self.values = values
        self.verdicts: dict[str, ScriptedVerdict | None] = {}
        """The verdict for each ask id."""
        self.events = ScriptedEvents(values.store)

    def intercept_activity(self, next: worker.ActivityInboundInterceptor) -> worker.ActivityInboundInterceptor:  # noqa: A002
        return _InboundInterceptor(next, self)


class _InboundInterceptor(worker.ActivityInboundInterceptor):
    def __init__(self, inner: worker.ActivityInboundInterceptor, interceptor: ScriptInterceptor) -> None:
        super().__init__(inner)
        self._interceptor = interceptor

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:  # noqa: A002
        run_id, given = activity.info().workflow_id or "", activity_argument(input.args)
        test = self._interceptor.tests.get(run_id.partition(".")[0])
        if test is None or test.script.error:
            raise _no_entry_error()
        if isinstance(given, StartInput):
            test.script.chains[run_id] = given.request.chain
        context = ScriptContext(test.script, run_id, test.script.chains.setdefault(run_id, ""))
        if isinstance(given, StepInput):
            context.task, context.input_type = given.task, given.value.type
            if is_branch(run_id) and run_id not in test.script.branches:
                test.script.branches[run_id] = await branch_name(self._interceptor.values, given.run.pin)
        if isinstance(given, StageInput):
            await self._refuse_physical_adapter(given, context)
        CONTEXT.set(context)
        try:
            result = await super().execute_activity(input)
            if isinstance(given, StepInput) and isinstance(result, StepResult):
                if result.wait:
                    result = result.replace(
                        wait=await self._interceptor.events.answer(result.wait, given.journal, context)
                    )
                if result.orders and any(map(is_branch, given.running)):
                    # How far the other branches get before a cancel reaches them would depend on timing.
                    result = result.replace(orders=result.orders.replace(cancels=False))
            return await self._with_verdicts(result, context, test)
        except ApplicationError as error:
            if error.type == ATTEMPT_FAILED:
                outcome = await self._with_verdicts(error.details[0], context, test)
                raise application_error(ATTEMPT_FAILED, error.message, outcome) from None
            if error.next_retry_delay:
                # A backoff still counts against a `timeout`, at its planned length.
                raise application_error(error.type or "", error.message, final=False, delay=_NO_WAIT) from None
            raise

    async def _refuse_physical_adapter(self, stage: StageInput, context: ScriptContext) -> None:
        accepted = await self._interceptor.values.load_record(AcceptedRequest, stage.run.pin)
        if accepted.has_side_effects:
            context.script.stop((), f"the adapter for {accepted.request.domain} acts on the world, so no test runs it")
            raise _no_entry_error()

    async def _with_verdicts(self, result: Any, context: ScriptContext, test: ActiveTest) -> Any:
        if isinstance(result, StepResult | StageResult) and result.ask:
            result = result.replace(ask=await self._with_verdict(result.ask, context, test))
        if isinstance(result, SimulationStartResult):
            result = result.replace(asks=tuple([await self._with_verdict(ask, context, test) for ask in result.asks]))
        # Undos still run. So does the start of a further attempt, or what the branch has done would count as unknown.
        goes_on = isinstance(result, StartResult) or context.task == START_UNDOS or is_undo_id(context.task)
        if context.run_id in context.script.unscripted and not goes_on:
            raise _no_entry_error(context.no_entry_kind)
        return result

    async def _with_verdict(self, ask: AskRequest, context: ScriptContext, test: ActiveTest) -> AskRequest:
        """Return the ask, set to expire at once if its verdict is `expire`, and otherwise never."""
        verdicts = self._interceptor.verdicts
        # A local activity runs again if its workflow task is lost, and creates the same ask.
        if ask.id not in verdicts:
            verdicts[ask.id] = await self._verdict_for(ask, context, test)
        verdict = verdicts[ask.id]
        expires = _NO_WAIT.total_seconds() if verdict and verdict.action == "expire" else None
        return ask.replace(gate=ask.gate.replace(expires=expires))

    async def _verdict_for(self, ask: AskRequest, context: ScriptContext, test: ActiveTest) -> ScriptedVerdict | None:
        """Log an ask, take its verdict from the script, and arrange for the answer to be sent."""
        values, script = self._interceptor.values, context.script
        context.task = ask.task
        detail = await values.load_record(AskDetail, ask.detail)
        arguments = detail.arguments and (await values.load(detail.arguments)).as_json()
        about = {"task": ask.task, "kind": ask.kind, "tool": ask.tool, "question": detail.question}
        who = {"approvers": list(ask.gate.approvers), "quorum": ask.gate.quorum}
        script.asks.append({**about, "arguments": arguments, **who})
        text = f"{detail.question}\n{as_text(arguments)}"
        if not (taken := script.next_entry(("verdicts",), script.case.verdicts, context, f"an ask ({ask.kind})", text)):
            return None
        path, verdict = taken
        if verdict.action != "expire":
            test.answer(PendingAnswer(ask, path, verdict))
        elif ask.gate.expires is None:
            script.stop(path, f"the ask {context.location} never expires")
        return verdict


def _no_entry_error(kind: ErrorKind = "stopped") -> ApplicationError:
    return application_error(RUN_FAILED, NO_ENTRY, Failure(kind=kind, message=NO_ENTRY))


@dataclass
class ScriptedRun:
    """The result of running one test case."""

    script: Script
    record: RunRecord | None = None
    """The run's record, or `None` if the run was refused."""
    exits: Counter[tuple[str, str, Exit]] = field(default_factory=Counter)
    """The branches that the run and its child workflows took, by plan id and task id."""


class ScriptedEnvironment:
    """Runs test cases, any number at once. `open_environment` creates one."""

    def __init__(self, project: Project, settings: Settings, client: Client, interceptor: ScriptInterceptor) -> None:
        self._client = client
        self._scope = settings.network_scope
        self._interceptor = interceptor
        self._reader, self.starter = open_runs(project, settings, Connection(project, settings, client=client))

    async def run_case(
        self, compiled: CompiledDefinition, case: Case, seconds: float = DEFAULT_TIMEOUT_SECONDS
    ) -> ScriptedRun:
        """Run a case until its run ends, the script stops it, or `seconds` have passed."""
        run_id, script = f"test-{uuid.uuid4().hex[:12]}", Script(case)
        answering: list[asyncio.Task[None]] = []
        self._interceptor.tests[run_id] = ActiveTest(
            script, lambda pending: answering.append(asyncio.create_task(self._answer(script, pending)))
        )
        try:
            kind = cast("ValueType | None", case.input_type or None)
            budget = Budget(**dict(case.budget))
            files = [self.starter.project.root / path for path in case.attach]
            caller = Caller(principal=case.caller, scope=self._scope, authenticated=True) if case.caller else None
            await self.starter.start(
                compiled,
                case.input,
                input_type=kind,
                vars=case.vars,
                id=run_id,
                budget=budget,
                caller=caller,
                attach=files,
            )
        except RefusedError as error:
            script.stop((), f"the run was refused: {error}")
            return ScriptedRun(script)
        else:
            await self._wait_for_end(run_id, script, seconds)
            if answering and not script.error:
                await asyncio.wait(answering, timeout=seconds)
            _, record = await self._reader.read(run_id)
            script.error = await self._unexcused_call(script) or script.error
            return ScriptedRun(script, record, await self._taken_branches(script))
        finally:
            del self._interceptor.tests[run_id]
            script.stopped.set()
            for each in answering:
                each.cancel()

    async def _unexcused_call(self, script: Script) -> Difference | None:
        """Return a call of a branch that had no entry, unless another branch failed, which could have stopped it."""
        stopped = []
        for run_id in filter(is_branch, script.chains) if script.unscripted else ():
            has_failed = summary_of(await self._reader.describe(run_id)).status in (Status.FAILED, Status.BLOCKED)
            if has_failed and not any(each.startswith(run_id) for each in script.unscripted):
                stopped.append(run_id.rpartition(".")[0] + ".")
        return next((why for run_id, why in script.unscripted.items() if not run_id.startswith(tuple(stopped))), None)

    async def _wait_for_end(self, run_id: str, script: Script, seconds: float) -> None:
        """Wait for the run to end. If the test is stopped first, terminate the run and its children."""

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
        for each in dict.fromkeys((run_id, *script.chains)) if script.error else ():
            with suppress(RPCError):
                await self._client.get_workflow_handle(each).terminate()

    async def _answer(self, script: Script, pending: PendingAnswer) -> None:
        """Send a verdict once its ask is open, as each of its people, until the ask closes."""
        ask, verdict = pending.ask, pending.verdict
        while not await self._is_open(ask.id):  # noqa: ASYNC110 - only the server knows
            await asyncio.sleep(_POLL_SECONDS)
        for number, name in enumerate(people := verdict.by or _approvers(pending), 1):
            # Only the first person edits. The others approve that edit, and sending it again would reopen the ask.
            value = verdict.value if number == 1 else None
            fields = {"action": verdict.action, "by": name, "reason": verdict.reason, "value": value}
            try:
                receipt = await asks.answer(
                    self._reader, ask.id, fields, authenticated=ask.gate.authenticated, wait_for_worker=True
                )
            except RefusedError as error:
                return script.stop(pending.path, str(error))
            # An edit that the policy denies is a valid outcome, and the run continues.
            if receipt.state == "refused" and receipt.ask.outcome != "denied":
                return script.stop(pending.path, f"it was refused: {receipt.message}")
            if receipt.ask.id != ask.id or receipt.ask.outcome is not None:
                return None
            if number == len(people) and receipt.state == "counted":
                return script.stop(pending.path, f'it leaves the ask open, with {receipt.message}; add to "by"')
        return None

    async def _is_open(self, ask_id: str) -> bool:
        with suppress(RunNotFoundError):
            run_id = await self._reader.values.store.run_of_ask(ask_id) or ""
            return any(each.request.id == ask_id for each in summary_of(await self._reader.describe(run_id)).waiting)
        return False

    async def _taken_branches(self, script: Script) -> Counter[tuple[str, str, Exit]]:
        values, exits = self._reader.values, Counter[tuple[str, str, Exit]]()
        for run_id in list(script.chains):
            summary = summary_of(await self._reader.describe(run_id))
            if summary.pin and not summary.simulation:
                plan = await values.load_record(Plan, (await values.load_record(RunConfig, summary.pin)).plan)
                path = await path_from_journal(values, plan, summary.journal)
                exits.update({(plan.id, *branch): count for branch, count in path.exits.items()})
        return exits


def _approvers(pending: PendingAnswer) -> list[str]:
    """Return enough people who may answer the ask and have not yet."""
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
    models: type[ScriptedModels] = ScriptedModels,
    tools: type[ScriptedTools] = ScriptedTools,
) -> AsyncIterator[ScriptedEnvironment]:
    """Start a worker with fake models and tools.

    Without a `target`, this also starts a server, so that no test appears among a project's or a cluster's runs.
    """
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chainwright-test-")))
        overrides: dict[str, Any] = {"store": folder / "store", "task_queue": folder.name, "webhook_url": None}
        settings = settings.model_copy(update=overrides | {"model": settings.model or _DEFAULT_MODEL})
        target = target or await _start_server(stack, project, settings, folder)
        store = Store.of(project, settings)
        interceptor = ScriptInterceptor(Values(store))
        client = await connect(target, [interceptor])
        services = Services(
            project,
            settings,
            {},
            models=models(settings, {}, root=project.root),
            tools=tools(project, ToolRegistry(project, settings, {}, store)),
            tool_chains=ScriptedToolChains(folder),
        )
        # worker.py imports absolutely, to run as a script, so the type checker sees two of each of our classes.
        running = running_worker(client, project, settings, {}, activities=Activities(services))  # pyright: ignore[reportArgumentType]
        await stack.enter_async_context(running)
        # Wait for its first poll, or the first run would warn that there is no worker.
        async with asyncio.timeout(server.START_SECONDS):
            while not await count_workers(client, settings.task_queue):  # noqa: ASYNC110 - only the server knows
                await asyncio.sleep(_POLL_SECONDS)
        yield ScriptedEnvironment(project, settings, client, interceptor)


async def _start_server(stack: AsyncExitStack, project: Project, settings: Settings, folder: Path) -> TemporalTarget:
    if configured := settings.temporal_binary:
        settings = settings.model_copy(update={"temporal_binary": project.root / configured.expanduser()})
    binary, ports = await asyncio.to_thread(temporal_binary, settings, _log.info), Ports.choose()
    (folder / "database").mkdir()
    process = await asyncio.to_thread(
        stack.enter_context, server.temporary_server(binary, ports, folder, folder / "server.log")
    )
    stack.callback(process.kill)
    # The SDK's core would write to stdout about each run that a test has stopped.
    return TemporalTarget(ports.address, options={"runtime": Runtime(telemetry=TelemetryConfig(logging=None))})
