"""Starting runs: from what a caller names to a workflow in Temporal."""

import asyncio
import logging
import os
from collections.abc import Mapping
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
from ...runtime.inputs import checked_vars, typed_input
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store.metadata import ForgottenRunError, IdTakenError, is_run_id_used
from ...runtime.telemetry.spans import run_start_span
from ...runtime.temporal.client import RPC_TIMEOUT, count_workers, is_not_found, load_tenants, register_tenant
from ...schemas import limits
from ...schemas.budget import Budget, limits_of, with_overrides
from ...schemas.contracts import (
    CHAIN_ATTRIBUTE,
    CHAIN_WORKFLOW,
    MEMO_REQUEST,
    MEMO_SCOPE,
    MEMO_SUMMARY,
    SIMULATION_WORKFLOW,
    STATUS_ATTRIBUTE,
    RunRequest,
    RunSummary,
    SimulationProgress,
    SimulationStart,
)
from ...schemas.errors import RefusedError
from ...schemas.formats.policy import Policy
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import Plan
from ...schemas.record import Status, StatusChange
from ...schemas.simulation import MeasurementSource
from ...schemas.simulation_contracts import RECEIVED_REASON
from ...schemas.stored import Caller, ForkOrigin, StartRequest
from ...schemas.text import as_markdown, valid_unicode
from ...schemas.values import Value, ValueType
from ..definitions import ChainSource, compile_source, find_definition
from . import checks
from .reader import RunReader
from .record import RecordBuilder

WORKFLOW_TASK_TIMEOUT = timedelta(seconds=3)
"""A worker that dies while it decides costs this long. Temporal's default is 10 s."""

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class CompiledDefinition:
    """A checked definition, for as many runs as are wanted."""

    definition: Plan | SimulationRequest
    policy: Policy | None
    source: str | None = None
    """Its file, from the project's root."""

    @property
    def name(self) -> str:
        definition = self.definition
        return definition.id[: limits.CHAIN_NAME_CHARS] if isinstance(definition, Plan) else definition.domain

    def check_budget(self, budget: Budget | None) -> None:
        if budget and limits_of(budget) and isinstance(self.definition, SimulationRequest):
            raise RefusedError("a simulation task calls no model and no tool; its limits are in its resource_budget")


class RunStarter:
    def __init__(self, project: Project, settings: Settings, lookout: RunReader) -> None:
        self._project = project
        self._settings = settings
        self._lookout = lookout
        self._link = lookout.link
        self._saw_worker = False
        self._namespaces: set[str] | None = None

    async def prepare(self, chain: ChainSource, *, strict: bool = False) -> CompiledDefinition:
        policy = await asyncio.to_thread(project_policy, self._project.policy_file)
        found = chain if isinstance(chain, Mapping) else await asyncio.to_thread(find_definition, self._project, chain)
        compiled = await asyncio.to_thread(compile_source, self._project, found, strict=strict)
        definition = compiled.require()
        for finding in compiled.findings:
            _log.warning("%s", finding)
        source = os.path.relpath(found, self._project.root) if isinstance(found, Path) else None  # noqa: ASYNC240
        return CompiledDefinition(definition, policy, source and valid_unicode(source))

    async def start(
        self,
        prepared: CompiledDefinition,
        input: Any = "",  # noqa: A002 - as in `Client.start`
        *,
        input_type: ValueType | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        budget: Budget | None = None,
        measurements: MeasurementSource | None = None,
        caller: Caller | None = None,
        fork: ForkOrigin | None = None,
        continues: str | None = None,
    ) -> str:
        definition, name = prepared.definition, prepared.name
        stem = name if isinstance(definition, Plan) else name.lower()
        run_id = checks.new_id(stem) if id is None else checks.checked_id(id)
        caller = caller or Caller(principal=checks.os_user_name(), scope=self._settings.network_scope)
        with run_start_span(name, run_id), self._link.reporting():
            if isinstance(definition, SimulationRequest):
                if vars or continues is not None:
                    raise RefusedError("a simulation task takes no vars, and continues no conversation")
                prepared.check_budget(budget)
                await self._start_task(run_id, definition, input, measurements, caller)
            elif measurements is not None:
                raise RefusedError("measurements are for a simulation task, and this is a chain")
            else:
                value, given = typed_input(input, input_type), checked_vars(vars or {})
                if continues is not None:
                    value = checks.next_turn((await self._lookout.look(continues, RecordBuilder()))[1], value)
                extras = {"caller": caller, "policy": prepared.policy, "fork": fork, "source": prepared.source}
                await self._start_chain(run_id, definition, value, given, budget, extras)
        return run_id

    async def resume(self, run_id: str, request: RunRequest, memo: Mapping[str, Any]) -> None:
        """Start a further execution of a run that has ended."""
        with run_start_span(request.chain, run_id), self._link.reporting():
            await self._link.client(starting=True)
            try:
                await self._submit(run_id, CHAIN_WORKFLOW, request, memo, WorkflowIDReusePolicy.ALLOW_DUPLICATE)
            except WorkflowAlreadyStartedError:
                _log.info('run "%s" is being retried already', run_id)

    async def _start_chain(
        self,
        run_id: str,
        plan: Plan,
        value: Value,
        given: dict[str, str],
        budget: Budget | None,
        extras: dict[str, Any],
    ) -> None:
        settings = self._settings
        budget = with_overrides(settings.budget, budget)
        # On a cluster, the workers may have a default model that this process does not know.
        if self._link.embedded:
            checks.require_model(plan, given, settings, budget)
        values = self._lookout.values
        name, store = plan.id[: limits.CHAIN_NAME_CHARS], values.store.id
        async with values.store.batch():
            launch = StartRequest(
                plan=await values.save_record(plan),
                input=await values.save(value),
                vars=given,
                model=settings.model if "model" in settings.model_fields_set else None,
                max_steps=settings.max_steps if "max_steps" in settings.model_fields_set else None,
                budget=budget,
                **extras,
            )
            request = RunRequest(chain=name, launch=await values.save_record(launch), store=store, published=True)
        # The chain counts by its id, since an edit does not reach a run that has started.
        origin = (launch.fork.journal, launch.fork.task) if launch.fork else ()
        digest = checks.request_digest(plan.id, value.type, value.as_json(), given, *origin)
        summary = RunSummary(chain=name, store=store, status=Status.EXECUTING)
        await self._submit_once(run_id, CHAIN_WORKFLOW, request, summary, digest, launch.caller)

    async def _start_task(
        self, run_id: str, request: SimulationRequest, given: Any, csv: MeasurementSource | None, caller: Caller
    ) -> None:
        request, notes = await asyncio.to_thread(checks.with_inputs, request, given, csv)
        for note in notes:
            _log.warning("%s", note)
        order = await checks.order_for(self._project, request, caller)
        values = self._lookout.values
        start = SimulationStart(name=request.domain, order=await values.save_record(order), store=values.store.id)
        received = StatusChange(status=Status.RECEIVED, at=order.created_at, reason=RECEIVED_REASON)
        progress = SimulationProgress(order=start.order, timeline=(received,))
        summary = RunSummary(chain=start.name, store=start.store, status=Status.RECEIVED, simulation=progress)
        digest = checks.request_digest(request.model_dump(mode="json"))
        await self._submit_once(run_id, SIMULATION_WORKFLOW, start, summary, digest, caller)

    async def _submit_once(
        self,
        run_id: str,
        workflow: str,
        request: RunRequest | SimulationStart,
        summary: RunSummary,
        digest: str,
        caller: Caller,
    ) -> None:
        memo = {MEMO_SUMMARY: summary, MEMO_REQUEST: digest, MEMO_SCOPE: caller.scope}
        client = await self._link.client(starting=True)
        if not await self._has_begun(run_id):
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
        _log.info('run "%s" was started before, so it is not started again', run_id)

    async def _has_begun(self, run_id: str) -> bool:
        store = self._lookout.values.store
        if self._namespaces is None:
            # A project's own store has no other project's runs, so those of an earlier server or database count too.
            earlier = (await load_tenants(store)).values() if self._settings.store is None else ()
            self._namespaces = {await self._link.namespace_id(), *(each.namespace_id for each in earlier)}
        return await is_run_id_used(store, self._namespaces, run_id)

    async def _submit(
        self,
        run_id: str,
        workflow: str,
        request: RunRequest | SimulationStart,
        memo: Mapping[str, Any],
        reuse: WorkflowIDReusePolicy,
    ) -> None:
        client = await self._link.active_client()
        # A worker does this as it starts, and a cluster may not have had one yet.
        if self._link.embedded is None and not self._saw_worker:
            await register_tenant(self._lookout.values.store, client, self._settings.task_queue)
        await client.start_workflow(
            workflow,
            request,
            id=run_id,
            task_queue=self._settings.task_queue,
            id_reuse_policy=reuse,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            memo=memo,
            search_attributes=await self._attributes(client, memo[MEMO_SUMMARY]),
            static_summary=as_markdown(memo[MEMO_SUMMARY].chain),
        )
        if self._link.embedded is None and not self._saw_worker:
            with suppress(RPCError):
                self._saw_worker = await count_workers(client, self._settings.task_queue) > 0
                if not self._saw_worker:
                    _log.warning("%s", self._lookout.no_worker)

    async def _attributes(self, client: Client, summary: RunSummary) -> TypedSearchAttributes | None:
        if not await self._link.is_searchable(client):
            return None
        given = {CHAIN_ATTRIBUTE: summary.chain, STATUS_ATTRIBUTE: summary.status.value}
        return TypedSearchAttributes(
            [SearchAttributePair(SearchAttributeKey.for_keyword(name), value) for name, value in given.items()]
        )
