"""The Python client."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from ..compiler.pinning import project_policy
from ..runtime.inputs import checked_vars, typed_input
from ..runtime.project import Project
from ..runtime.settings import load_settings
from ..runtime.telemetry import run_span
from ..runtime.temporal import RPC_TIMEOUT, count_workers
from ..schemas import limits
from ..schemas.asks import Action
from ..schemas.contracts import RunRequest, Summary, TaskProgress, TaskStart
from ..schemas.errors import RefusedError
from ..schemas.evidence import Evidence
from ..schemas.pin import Caller, Launch
from ..schemas.plan import Plan
from ..schemas.policy import Policy
from ..schemas.record import Ask, Receipt, RunListing, RunRecord, Status, StatusChange
from ..schemas.task import TaskRequest
from ..schemas.task_contracts import RECEIVED_REASON
from ..schemas.text import as_markdown
from ..schemas.values import Value, ValueType
from ..schemas.visibility import CHAIN_WORKFLOW, MEMO_REQUEST, MEMO_SUMMARY, TASK_WORKFLOW
from . import inbox, launching
from .chains import ChainSource, check
from .evidence import evidence_of
from .link import Link
from .lookout import Lookout
from .records import RecordReader

# A worker that dies while it decides costs this long. The default is 10 s.
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=3)
_WATCH_SECONDS = 0.25
_WAIT_SECONDS = 3
_ASKS_AT_ONCE = 12

_log = logging.getLogger("chainwright")


class Client:
    """Starts, follows, answers and stops a project's runs.

    `project` is a folder in the project, by default the working directory. The client uses the cluster in
    `TEMPORAL_ADDRESS`, or else starts the project's embedded server. It connects on first use, needs no closing, and
    belongs to one event loop. Warnings go to the `chainwright` logger.
    """

    def __init__(self, project: str | os.PathLike[str] | None = None) -> None:
        if project is not None and not Path(project).is_dir():
            raise RefusedError(f"the project folder {project} does not exist")
        self._project = Project.find(None if project is None else Path(project))
        self._settings = load_settings(self._project)
        self._link = Link(self._project, self._settings, _log.info)
        self._lookout = Lookout(self._project, self._settings, self._link)
        self._saw_worker = False

    async def start(
        self,
        chain: ChainSource,
        input: Any = "",  # noqa: A002 - the chain format's own word
        *,
        input_type: ValueType | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        strict: bool = False,
        continues: str | None = None,
        measurements: str | os.PathLike[str] | None = None,
    ) -> str:
        """Start a run and return its id.

        `chain` is a name in `workflows/`, a file, or the definition itself. The input's type follows its value unless
        `input_type` is given. With `continues`, the id of a run whose result is a conversation, the input is the user's
        next message in it. Starting again with the same `id` and input returns the same run; with other input it raises
        `RefusedError`. Mistakes in the chain or the policy raise `InvalidChainError`, as do warnings under `strict`.

        For a simulation task, the input is an object that overrides its `inputs`, and `measurements` is a CSV file.
        """
        policy = await asyncio.to_thread(project_policy, self._project.policy_file)
        compiled = await asyncio.to_thread(check, self._project, chain, strict=strict, policy=policy)
        definition = compiled.require()
        for finding in compiled.findings:
            _log.warning("%s", finding)
        name = definition.id[: limits.CHAIN_NAME_CHARS] if isinstance(definition, Plan) else definition.domain
        run_id = (
            launching.new_id(name if isinstance(definition, Plan) else name.lower())
            if id is None
            else launching.checked_id(id)
        )
        with run_span(name), self._link.reporting():
            if isinstance(definition, TaskRequest):
                if continues is not None or vars:
                    raise RefusedError("a simulation task takes no vars, and continues no conversation")
                await self._start_task(run_id, definition, input, measurements)
                return run_id
            if measurements is not None:
                raise RefusedError("measurements are for a simulation task, and this is a chain")
            value = typed_input(input, input_type)
            if continues is not None:
                value = launching.next_turn(await self.status(continues), value)
            await self._start_chain(run_id, definition, value, checked_vars(vars or {}), policy)
        return run_id

    async def status(self, run_id: str) -> RunRecord:
        """The run as it is now. This needs no worker."""
        with self._link.reporting():
            return (await self._lookout.look(run_id, RecordReader()))[1]

    async def result(self, run_id: str) -> RunRecord:
        """Wait for the run to end, however it ends: look at the record's `status`."""
        async for record in self._changes(run_id, _WAIT_SECONDS):
            if record.status.finished:
                return record
            if record.notice:
                _log.warning("run %s: %s", run_id, record.notice)
        raise AssertionError("unreachable")

    def watch(self, run_id: str) -> AsyncIterator[RunRecord]:
        """The run's record now and whenever it changes, ending with the finished one."""
        return self._changes(run_id, _WATCH_SECONDS)

    async def cancel(self, run_id: str) -> None:
        """Ask an unfinished run to stop, and to kill its call in flight. `result` waits until it has."""
        with self._link.reporting():
            await self._lookout.describe(run_id)
            try:
                await (await self._link.client()).get_workflow_handle(run_id).cancel(rpc_timeout=RPC_TIMEOUT)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise

    async def runs(self, *, limit: int = 20) -> list[RunListing]:
        """Unfinished runs, then those that ended most recently."""
        found: list[RunListing] = []
        async with aclosing(
            self._lookout.list("ExecutionStatus != 'ContinuedAsNew'", min(max(limit, 1), 1_000))
        ) as runs:
            async for run, _ in runs:
                if len(found) >= limit:
                    break
                found.append(run)
        return found

    async def approvals(self) -> list[Ask]:
        """The open asks of all runs, oldest first. This needs no worker."""
        return await inbox.open_asks(self._lookout)

    async def ask(self, ask_id: str) -> Ask:
        """One ask, open or closed."""
        return await inbox.find_ask(self._lookout, ask_id, RecordReader())

    async def answer(
        self, ask_id: str, action: Action, *, by: str = "", reason: str = "", value: Any = None, digest: str = ""
    ) -> Receipt:
        """Answer an ask, and say what really became of the answer.

        `value` is the edit for `approve`, the answer for `answer`, or the result for `done`. With `digest`, the answer
        counts only if the ask is about exactly what that digest was shown with.
        """
        fields = {"action": action, "by": by, "reason": reason, "value": value, "digest": digest}
        return await inbox.answer(self._lookout, ask_id, fields)

    async def evidence(self, run_id: str) -> Evidence:
        """A simulation task's rounds, checks and approvals so far. For a chain, those of the last task that it ran."""
        with self._link.reporting():
            sighting, record = await self._lookout.look(run_id, RecordReader())
        if progress := sighting.summary.simulation:
            return await evidence_of(self._lookout.values, record, progress)
        if child := sighting.summary.child or next((step.child for step in reversed(record.steps) if step.child), None):
            return await self.evidence(child)
        raise RefusedError(f'"{run_id}" is not a simulation task and has run none; `chainwright status` shows it')

    @property
    def _caller(self) -> Caller:
        return Caller(principal=launching.own_name(), scope=self._settings.network_scope)

    async def _start_chain(
        self, run_id: str, plan: Plan, value: Value, given: dict[str, str], policy: Policy | None
    ) -> None:
        settings = self._settings
        # On a cluster, the workers may have a default model that this process does not know.
        if self._link.embedded:
            launching.require_model(plan, given, settings.model)
        values = self._lookout.values
        launch = Launch(
            plan=await values.save_record(plan),
            input=await values.save(value),
            caller=self._caller,
            vars=given,
            model=settings.model,
            max_steps=settings.max_steps if "max_steps" in settings.model_fields_set else None,
            policy=policy,
        )
        name, store = plan.id[: limits.CHAIN_NAME_CHARS], values.store.id
        request = RunRequest(chain=name, launch=await values.save_record(launch), store=store)
        # The chain counts by its id, since an edit does not reach a run that has started.
        digest = launching.request_digest(plan.id, value.type, value.as_json(), given)
        await self._submit(
            run_id, CHAIN_WORKFLOW, request, Summary(chain=name, store=store, status=Status.EXECUTING), digest
        )

    async def _start_task(
        self, run_id: str, request: TaskRequest, given: Any, csv: str | os.PathLike[str] | None
    ) -> None:
        request, notes = await asyncio.to_thread(
            launching.with_inputs, request, given, None if csv is None else Path(csv)
        )
        for note in notes:
            _log.warning("%s", note)
        order = await launching.order_for(self._project, request, self._caller)
        values = self._lookout.values
        start = TaskStart(name=request.domain, order=await values.save_record(order), store=values.store.id)
        received = StatusChange(status=Status.RECEIVED, at=order.created_at, reason=RECEIVED_REASON)
        progress = TaskProgress(order=start.order, timeline=(received,))
        summary = Summary(chain=start.name, store=start.store, status=Status.RECEIVED, simulation=progress)
        await self._submit(
            run_id, TASK_WORKFLOW, start, summary, launching.request_digest(request.model_dump(mode="json"))
        )

    async def _submit(
        self, run_id: str, workflow: str, request: RunRequest | TaskStart, summary: Summary, digest: str
    ) -> None:
        client = await self._link.client(starting=True)
        try:
            await client.start_workflow(
                workflow,
                request,
                id=run_id,
                task_queue=self._settings.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                task_timeout=_WORKFLOW_TASK_TIMEOUT,
                memo={MEMO_SUMMARY: summary, MEMO_REQUEST: digest},
                static_summary=as_markdown(summary.chain),
            )
        except WorkflowAlreadyStartedError:
            existing = await client.get_workflow_handle(run_id).describe(rpc_timeout=RPC_TIMEOUT)
            if await existing.memo_value(MEMO_REQUEST, None) != digest:
                raise RefusedError(
                    f'the id "{run_id}" belongs to a run with another chain, input or vars; choose a new id'
                ) from None
            _log.info('run "%s" was started before, so it is not started again', run_id)
            return
        if self._link.embedded is None and not self._saw_worker:
            with suppress(RPCError):
                self._saw_worker = await count_workers(client, self._settings.task_queue) > 0
                if not self._saw_worker:
                    _log.warning("%s", self._lookout.no_worker)

    async def _changes(self, run_id: str, interval: float) -> AsyncIterator[RunRecord]:
        shown = None
        async for _, record in self._lookout.follow(run_id, RecordReader(), interval):
            asks = [(ask.id, len(ask.answers), ask.outcome) for ask in record.approvals[-_ASKS_AT_ONCE:]]
            progress = (
                record.status,
                record.task,
                record.notice,
                len(record.steps),
                record.warnings,
                asks,
                record.refusals,
            )
            if progress != shown:
                shown = progress
                yield record
