"""Starting and cancelling runs: compile a definition, store its input, and start the workflow once for each id."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio.client import Client
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from ...compiler.chain.resolve import project_policy
from ...compiler.json_schema import find_violation
from ...runtime.inputs import checked_vars, typed_input, unfit_input
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store.metadata import ForgottenRunError, IdTakenError, is_run_id_used, load_tenants
from ...runtime.telemetry import run_start_span
from ...runtime.temporal.client import RPC_TIMEOUT, count_workers, is_not_found, register_tenant
from ...schemas import limits
from ...schemas.budget import Budget, limits_of, with_overrides
from ...schemas.contracts import CHAIN_WORKFLOW, SIMULATION_WORKFLOW, SimulationStart
from ...schemas.errors import RefusedError
from ...schemas.formats.policy import Policy
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import Plan
from ...schemas.record import Status, StatusChange
from ...schemas.run_state import RunRequest
from ...schemas.simulation import MeasurementSource
from ...schemas.simulation_contracts import RECEIVED_REASON
from ...schemas.stored import Caller, EvaluationRules, ForkOrigin, RunConfig, StartRequest
from ...schemas.study import ProposerConfig
from ...schemas.summary import (
    CHAIN_ATTRIBUTE,
    MEMO_CURRENT,
    MEMO_HOLDER,
    MEMO_LABELS,
    MEMO_REQUEST,
    MEMO_SCOPE,
    MEMO_SUMMARY,
    STATUS_ATTRIBUTE,
    RunSummary,
    SimulationProgress,
)
from ...schemas.text import as_markdown, valid_unicode
from ...schemas.values import Value, ValueType
from ..connection import Connection, LazyStore
from ..definitions import ChainSource, compile_source, find_definition
from . import checks
from .attachments import FileSource, attach_to_run
from .labels import label_attributes, labels_memo
from .reader import RunReader, no_worker_message

WORKFLOW_TASK_TIMEOUT = timedelta(seconds=3)
"""How long a run is delayed if its worker dies during a workflow task. Temporal's default is 10 s."""

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class CompiledDefinition:
    """A compiled chain or simulation task with the project's policy. It can start any number of runs."""

    definition: Plan | SimulationRequest
    policy: Policy | None
    source: str | None = None
    """The definition's file, relative to the project's root."""
    evaluation: EvaluationRules | None = None

    @property
    def name(self) -> str:
        definition = self.definition
        return definition.id[: limits.CHAIN_NAME_CHARS] if isinstance(definition, Plan) else definition.domain

    def check_budget(self, budget: Budget | None) -> None:
        """Refuse a budget for a simulation task, which has limits of its own."""
        if budget and limits_of(budget) and isinstance(self.definition, SimulationRequest):
            raise RefusedError("a simulation task calls no model and no tool; its limits are in its resource_budget")

    def check_input(self, value: Value) -> None:
        """Refuse an input that does not fit the chain's `input` schema."""
        schema = self.definition.input_schema if isinstance(self.definition, Plan) else None
        if schema and (problem := find_violation(value.as_json(), schema)):
            raise RefusedError(unfit_input(self.name, problem))


class RunStarter:
    """Compiles definitions and starts their workflows."""

    def __init__(self, connection: Connection, store: LazyStore, project: Project, settings: Settings) -> None:
        self.project = project
        self._connection = connection
        self._store = store
        self._settings = settings
        self._saw_worker = False
        self._namespaces: set[str] | None = None

    async def compile(self, chain: ChainSource, *, strict: bool = False, debug: bool = False) -> CompiledDefinition:
        """Compile a definition and the project's policy. Raise on errors, and log warnings.

        With `debug`, the runs of a chain record each step's input and output.
        """
        policy = await asyncio.to_thread(project_policy, self.project.policy_file)
        found = chain if isinstance(chain, Mapping) else await asyncio.to_thread(find_definition, self.project, chain)
        compiled = await asyncio.to_thread(compile_source, self.project, found, strict=strict)
        definition = compiled.require()
        for finding in compiled.findings:
            _log.warning("%s", finding)
        if debug and isinstance(definition, Plan):
            definition = definition.replace(debug=True)
        source = os.path.relpath(found, self.project.root) if isinstance(found, Path) else None  # noqa: ASYNC240
        return CompiledDefinition(definition, policy, source and valid_unicode(source))

    async def start(
        self,
        compiled: CompiledDefinition,
        input: Any = "",  # noqa: A002 - as in `Client.start`
        *,
        input_type: ValueType | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        budget: Budget | None = None,
        measurements: MeasurementSource | None = None,
        caller: Caller | None = None,
        fork: ForkOrigin | None = None,
        inherits: RunConfig | None = None,
        continues: str | None = None,
        labels: Mapping[str, str] | None = None,
        attach: Sequence[FileSource] = (),
    ) -> str:
        """Start a run and return its id. `Client.start` describes the arguments.

        `caller` defaults to this user. `inherits` is the pin of an earlier run, whose vars are kept.
        """
        definition, name = compiled.definition, compiled.name
        stem = name if isinstance(definition, Plan) else name.lower()
        run_id = checks.new_id(stem) if id is None else checks.checked_id(id)
        # The operator may continue any run, and the API's callers only those of their scope.
        reader = RunReader(self._connection, self._store, self._settings, caller and caller.scope)
        caller = caller or Caller(principal=checks.os_user_name(), scope=self._settings.network_scope)
        memo: dict[str, Any] = {MEMO_SCOPE: caller.scope, MEMO_CURRENT: True, **labels_memo(labels)}
        memo[MEMO_HOLDER] = caller.principal if caller.authenticated else ""
        with run_start_span(name, run_id), self._connection.translate_errors():
            if isinstance(definition, SimulationRequest):
                if (vars and not definition.proposer) or continues is not None:
                    raise RefusedError("a simulation task takes no vars, and continues no conversation")
                if attach:
                    raise RefusedError("a simulation task takes no attachments; give it data as measurements")
                compiled.check_budget(None if definition.proposer else budget)
                proposer = await self._proposer(definition, compiled.policy, checked_vars(vars or {}), budget)
                file = Path(os.path.relpath(self.project.root / compiled.source)) if compiled.source else None  # noqa: ASYNC240
                await self._start_simulation(run_id, definition, file, input, measurements, caller, proposer, memo)
            elif measurements is not None:
                raise RefusedError("measurements are for a simulation task, and this is a chain")
            else:
                value, variables = typed_input(input, input_type), checked_vars(vars or {})
                asked = None if continues is None else variables
                if continues is not None:
                    from .turns import next_turn

                    value, inherits = await next_turn(reader, continues, value, definition)
                variables, origin = checks.inherit_vars(inherits, variables)
                if definition.input_schema and fork is None:
                    await asyncio.to_thread(compiled.check_input, value)
                fields = {"caller": caller, "policy": compiled.policy, "fork": fork, "source": compiled.source}
                scopes = {*inherits.file_scopes} - {caller.scope} if inherits else ()
                fields |= {
                    "origin": origin,
                    # A fork or a continuation of an evaluation's run has no more side effects than that run.
                    "evaluation": inherits.evaluation if inherits else compiled.evaluation,
                    "inherited_scopes": tuple(sorted(scopes)),
                    "conversations": inherits.conversations if inherits else {},
                }
                if attach:
                    value, fields["attachments"] = await attach_to_run(
                        self._store.values, definition, value, attach, caller.scope
                    )
                elif continues is not None and fields["conversations"]:
                    # The earlier turns' files are in the conversations, so a task's `attach` needs no new ones.
                    fields["attachments"] = await self._store.values.save(Value.of([]))
                await self._start_chain(run_id, definition, value, variables, budget, fields, memo, asked)
        return run_id

    async def resume(self, run_id: str, request: RunRequest | SimulationStart, memo: Mapping[str, Any]) -> None:
        """Start a new execution of a run that has ended, under the same workflow id."""
        workflow = CHAIN_WORKFLOW if isinstance(request, RunRequest) else SIMULATION_WORKFLOW
        with run_start_span(memo[MEMO_SUMMARY].chain, run_id), self._connection.translate_errors():
            await self._connection.client(refresh_worker=True)
            try:
                await self._submit(run_id, workflow, request, memo, WorkflowIDReusePolicy.ALLOW_DUPLICATE)
            except WorkflowAlreadyStartedError:
                _log.info('run "%s" is being retried already', run_id)

    async def _start_chain(
        self,
        run_id: str,
        plan: Plan,
        value: Value,
        variables: dict[str, str],
        budget: Budget | None,
        request_fields: dict[str, Any],
        memo: Mapping[str, Any],
        own_vars: dict[str, str] | None,
    ) -> None:
        """Start a chain. For a run that continues another, `own_vars` are those that identify the request."""
        settings = self._settings
        budget = with_overrides(settings.budget, budget)
        # On a cluster, the workers may have a default model that this process does not know.
        if self._connection.embedded:
            checks.require_model(plan, variables, settings, budget)
        values = self._store.values
        name, store = plan.id[: limits.CHAIN_NAME_CHARS], values.store.id
        async with values.store.batch():
            start = StartRequest(
                plan=await values.save_record(plan),
                input=await values.save(value),
                vars=variables,
                model=settings.model if "model" in settings.model_fields_set else None,
                max_steps=settings.max_steps if "max_steps" in settings.model_fields_set else None,
                budget=budget,
                **request_fields,
            )
            request = RunRequest(chain=name, launch=await values.save_record(start), store=store, published=True)
        # The digest covers the chain's id and not its content, because an edit does not affect a started run.
        origin = (start.fork.journal, start.fork.task) if start.fork else ()
        attached = [start.attachments.encode().decode()] if start.attachments else []
        earlier = [each.digest for each in start.conversations.values()]
        variables = variables if own_vars is None else own_vars
        digest = checks.request_digest(plan.id, value.type, value.as_json(), variables, *origin, *attached, *earlier)
        summary = RunSummary(chain=name, store=store, status=Status.EXECUTING)
        await self._submit_once(run_id, CHAIN_WORKFLOW, request, summary, digest, memo)

    async def _proposer(
        self, request: SimulationRequest, policy: Policy | None, variables: dict[str, str], budget: Budget | None
    ) -> ProposerConfig:
        """Return what a study's proposer inherits from this client, as a chain would."""
        if (plan := await asyncio.to_thread(checks.proposer_plan, self.project, request)) is None:
            return ProposerConfig()
        settings, budget = self._settings, with_overrides(self._settings.budget, budget)
        if self._connection.embedded:
            checks.require_model(plan, variables, settings, budget)
        model = settings.model if "model" in settings.model_fields_set else None
        return ProposerConfig(vars=variables, model=model, policy=policy, budget=budget)

    async def _start_simulation(
        self,
        run_id: str,
        request: SimulationRequest,
        file: Path | None,
        inputs: Any,
        measurements: MeasurementSource | None,
        caller: Caller,
        proposer: ProposerConfig,
        memo: Mapping[str, Any],
    ) -> None:
        request, notes = await asyncio.to_thread(checks.with_inputs, request, inputs, measurements)
        for note in notes:
            _log.warning("%s", note)
        accepted = (await checks.accept_simulation(self.project, request, caller, file)).replace(proposer=proposer)
        values = self._store.values
        start = SimulationStart(name=request.domain, order=await values.save_record(accepted), store=values.store.id)
        received = StatusChange(status=Status.RECEIVED, at=accepted.created_at, reason=RECEIVED_REASON)
        progress = SimulationProgress(order=start.order, timeline=(received,))
        summary = RunSummary(chain=start.name, store=start.store, status=Status.RECEIVED, simulation=progress)
        digest = checks.request_digest(request.model_dump(mode="json"), *filter(None, [proposer.vars]))
        await self._submit_once(run_id, SIMULATION_WORKFLOW, start, summary, digest, memo)

    async def _submit_once(
        self,
        run_id: str,
        workflow: str,
        request: RunRequest | SimulationStart,
        summary: RunSummary,
        digest: str,
        memo: Mapping[str, Any],
    ) -> None:
        """Start the workflow unless its id was used. The same request again does nothing, and another is refused."""
        memo = {MEMO_SUMMARY: summary, MEMO_REQUEST: digest, **memo}
        client = await self._connection.client(refresh_worker=True)
        if not await self._id_was_used(run_id):
            with suppress(WorkflowAlreadyStartedError):
                await self._submit(run_id, workflow, request, memo, WorkflowIDReusePolicy.REJECT_DUPLICATE)
                return
        try:
            existing = await client.get_workflow_handle(run_id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if not is_not_found(error):
                raise
            raise ForgottenRunError(
                f'the id "{run_id}" has had its run, which Temporal no longer has, as after its retention. '
                "It is not run a second time; to repeat it, choose a new id"
            ) from None
        if await existing.memo_value(MEMO_REQUEST, None) != digest:
            raise IdTakenError(f'the id "{run_id}" belongs to a run with another chain, input or vars; choose a new id')
        # Tools can tell token holders apart, so the same request from another one may have another answer.
        if await existing.memo_value(MEMO_HOLDER, memo[MEMO_HOLDER]) != memo[MEMO_HOLDER]:
            raise IdTakenError(f'the id "{run_id}" belongs to a run of another caller; choose a new id')
        _log.info('run "%s" was started before, so it is not started again', run_id)

    async def _id_was_used(self, run_id: str) -> bool:
        """Return whether the store records a run with this id. It outlasts Temporal's retention."""
        store = self._store.values.store
        if self._namespaces is None:
            # The default store holds only this project's runs, so ids from an earlier server or database count too.
            earlier = await load_tenants(store) if self._settings.store is None else ()
            self._namespaces = {await self._connection.namespace_id(), *(each.namespace_id for each in earlier)}
        return await is_run_id_used(store, self._namespaces, run_id)

    async def _submit(
        self,
        run_id: str,
        workflow: str,
        request: RunRequest | SimulationStart,
        memo: Mapping[str, Any],
        reuse: WorkflowIDReusePolicy,
    ) -> None:
        client = await self._connection.writable_client()
        # Workers register the namespace when they start, but a cluster may not have had a worker yet.
        if self._connection.embedded is None and not self._saw_worker:
            await register_tenant(self._store.values.store, client, self._settings.task_queue)
        await client.start_workflow(
            workflow,
            request,
            id=run_id,
            task_queue=self._settings.task_queue,
            id_reuse_policy=reuse,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            memo=memo,
            search_attributes=await self._search_attributes(client, memo),
            static_summary=as_markdown(memo[MEMO_SUMMARY].chain),
        )
        if self._connection.embedded is None and not self._saw_worker:
            with suppress(RPCError):
                self._saw_worker = await count_workers(client, self._settings.task_queue) > 0
                if not self._saw_worker:
                    _log.warning("%s", no_worker_message(self._settings.task_queue))

    async def _search_attributes(self, client: Client, memo: Mapping[str, Any]) -> TypedSearchAttributes | None:
        pairs, summary = await label_attributes(self._connection, memo.get(MEMO_LABELS, {})), memo[MEMO_SUMMARY]
        if await self._connection.is_searchable(client):
            keywords = {CHAIN_ATTRIBUTE: summary.chain, STATUS_ATTRIBUTE: summary.status.value}
            pairs += [
                SearchAttributePair(SearchAttributeKey.for_keyword(name), text) for name, text in keywords.items()
            ]
        return TypedSearchAttributes(pairs) if pairs else None


def open_runs(
    project: Project, settings: Settings, connection: Connection | None = None, *, scope: str | None = None
) -> tuple[RunReader, RunStarter]:
    """Return a reader and a starter that share one connection and one store. Neither is opened yet."""
    connection, store = connection or Connection(project, settings), LazyStore(project, settings)
    return RunReader(connection, store, settings, scope), RunStarter(connection, store, project, settings)


async def cancel(reader: RunReader, run_id: str) -> None:
    """Request the cancellation of a run. This does nothing if the run has ended."""
    with reader.connection.translate_errors():
        await reader.describe(run_id)
        client = await reader.connection.writable_client()
        try:
            await client.get_workflow_handle(run_id).cancel(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if not is_not_found(error):
                raise
