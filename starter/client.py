"""The Python client."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.client import WorkflowExecutionDescription
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from ..runtime.project import Project
from ..runtime.settings import load_settings
from ..runtime.store import Store
from ..runtime.temporal import RPC_TIMEOUT, count_workers, unreachable
from ..runtime.values import Values
from ..schemas.contracts import RunRequest, Summary
from ..schemas.errors import RefusedError, RunNotFoundError, UnavailableError
from ..schemas.pin import Launch
from ..schemas.record import RunListing, RunRecord, Status
from ..schemas.text import as_markdown
from ..schemas.values import ValueType
from ..schemas.visibility import MEMO_REQUEST, MEMO_SUMMARY, WORKFLOW_TYPE
from . import launching
from .chains import ChainSource, check
from .link import Link
from .records import RecordReader
from .sightings import Sighting, listing_of, sight, summary_of

# A worker that dies while it decides costs this long. The default is 10 s.
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=4)
_WATCH_SECONDS = 0.25
_WAIT_SECONDS = 3
_CHAIN_NAME_CHARS = 200
_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
)

_log = logging.getLogger("chainwright")


class Client:
    """Starts, follows and stops a project's runs.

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
    ) -> str:
        """Start a run and return its id.

        `chain` is a name in `workflows/`, a file, or the definition itself. The input's type follows its value unless
        `input_type` is given. Starting again with the same `id` and input returns the same run; with other input it
        raises `RefusedError`. Mistakes in the chain raise `InvalidChainError`, and so do warnings under `strict`.
        """
        compiled = await asyncio.to_thread(check, self._project, chain, strict=strict)
        plan = compiled.require()
        for finding in compiled.findings:
            _log.warning("%s", finding)
        value, given = launching.typed_input(input, input_type), launching.checked_vars(vars or {})
        run_id = launching.new_id(plan) if id is None else launching.checked_id(id)
        # On a cluster, the workers may have a default model that this process does not know.
        if self._link.embedded:
            launching.require_model(plan, given, self._settings.model)

        launch = Launch(
            plan=await self._values.save_record(plan),
            input=await self._values.save(value),
            vars=given,
            model=self._settings.model,
            max_steps=self._settings.max_steps if "max_steps" in self._settings.model_fields_set else None,
        )
        request = RunRequest(
            chain=plan.id[:_CHAIN_NAME_CHARS],
            launch=await self._values.save_record(launch),
            store=self._values.store.id,
        )
        await self._submit(run_id, request, launching.request_digest(plan, value, given))
        return run_id

    async def status(self, run_id: str) -> RunRecord:
        """The run as it is now. This needs no worker."""
        try:
            sighting = await self._sight(run_id)
        except RPCError as error:
            raise unreachable(self._link.target, error) from None
        return await self._record(sighting, RecordReader(self._values))

    async def result(self, run_id: str) -> RunRecord:
        """Wait for the run to end, however it ends: look at the record's `status`."""
        async for record in self._follow(run_id, _WAIT_SECONDS):
            if record.status.finished:
                return record
            if record.notice:
                _log.warning("run %s: %s", run_id, record.notice)
        raise AssertionError("unreachable")

    def watch(self, run_id: str) -> AsyncIterator[RunRecord]:
        """The run's record now and whenever it changes, ending with the finished one."""
        return self._follow(run_id, _WATCH_SECONDS)

    async def cancel(self, run_id: str) -> None:
        """Ask an unfinished run to stop, and to kill its call in flight. `result` waits until it has."""
        try:
            await self._describe(run_id)
            await (await self._link.client()).get_workflow_handle(run_id).cancel(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise unreachable(self._link.target, error) from None

    async def runs(self, *, limit: int = 20) -> list[RunListing]:
        """Unfinished runs, then those that ended most recently."""
        if self._link.never_ran or limit < 1:
            return []
        query = f"WorkflowType = '{WORKFLOW_TYPE}' AND ExecutionStatus != 'ContinuedAsNew'"
        found: dict[str, RunListing] = {}
        try:
            async for execution in (await self._link.client()).list_workflows(query, page_size=min(limit, 1_000)):
                # A Reset leaves an older execution with the same id.
                found.setdefault(execution.id, listing_of(execution, summary_of(execution)))
                if len(found) == limit:
                    break
        except RPCError as error:
            raise unreachable(self._link.target, error) from None
        return list(found.values())

    @cached_property
    def _values(self) -> Values:
        return Values(Store.of(self._project, self._settings))

    async def _submit(self, run_id: str, request: RunRequest, digest: str) -> None:
        client = await self._link.client(starting=True)
        summary = Summary(chain=request.chain, store=request.store, status=Status.EXECUTING)
        try:
            try:
                await client.start_workflow(
                    WORKFLOW_TYPE,
                    request,
                    id=run_id,
                    task_queue=self._settings.task_queue,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    task_timeout=_WORKFLOW_TASK_TIMEOUT,
                    memo={MEMO_SUMMARY: summary, MEMO_REQUEST: digest},
                    static_summary=as_markdown(request.chain),
                )
            except WorkflowAlreadyStartedError:
                existing = await client.get_workflow_handle(run_id).describe(rpc_timeout=RPC_TIMEOUT)
                if await existing.memo_value(MEMO_REQUEST, None) != digest:
                    raise RefusedError(
                        f'the id "{run_id}" belongs to a run with another chain, input or vars; choose a new id'
                    ) from None
                _log.info('run "%s" was started before, so it is not started again', run_id)
            else:
                await self._warn_if_unattended()
        except RPCError as error:
            raise unreachable(self._link.target, error) from None

    async def _warn_if_unattended(self) -> None:
        if self._link.embedded is None and not self._saw_worker:
            with suppress(RPCError):
                self._saw_worker = await count_workers(await self._link.client(), self._settings.task_queue) > 0
                if not self._saw_worker:
                    _log.warning("%s", no_worker(self._settings.task_queue))

    async def _describe(self, run_id: str) -> WorkflowExecutionDescription:
        missing = RunNotFoundError(f'there is no run "{run_id}"; `chainwright runs` lists them')
        if self._link.never_ran:
            raise missing
        handle = (await self._link.client()).get_workflow_handle(launching.checked_id(run_id))
        try:
            description = await handle.describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace"):
                raise missing from None
            raise
        if description.workflow_type != WORKFLOW_TYPE:
            raise missing
        return description

    async def _sight(self, run_id: str) -> Sighting:
        description = await self._describe(run_id)
        return await sight(await self._link.client(), description, description.raw_description)

    async def _record(self, sighting: Sighting, reader: RecordReader) -> RunRecord:
        notice = sighting.waiting
        if sighting.stuck:
            notice = f"its workflow task keeps failing: {sighting.stuck}"
        elif sighting.unattended and self._link.embedded is None:
            notice = no_worker(self._settings.task_queue)
        return await reader.record(sighting, self._link.url(sighting.listing.id), notice)

    async def _follow(self, run_id: str, interval: float) -> AsyncIterator[RunRecord]:
        reader: RecordReader | None = None
        shown: RunRecord | None = None
        while True:
            try:
                sighting = await self._sight(run_id)
            except RPCError as error:
                problem = unreachable(self._link.target, error)
                if error.status not in _PASSING:
                    raise problem from None
                await self._link.revive()
                if shown and shown.notice != str(problem) and self._link.embedded is None:
                    yield (shown := shown.model_copy(update={"notice": str(problem)}))
                await asyncio.sleep(interval)
                continue
            reader = reader or RecordReader(self._values)
            record = await self._record(sighting, reader)
            if shown is None or _progress(record) != _progress(shown):
                yield (shown := record)
            if record.status.finished:
                return
            if sighting.stuck:
                raise UnavailableError(
                    f'run "{run_id}" cannot go on, because {record.notice}. Nothing is lost: it continues once a '
                    "worker with the release that started it, or a later one, polls the queue"
                )
            if sighting.unattended:
                await self._link.revive()
            await self._pause(run_id, interval)

    async def _pause(self, run_id: str, seconds: float) -> None:
        """Wait, but only until the run's current execution closes."""
        client = await self._link.client()
        request = GetWorkflowExecutionHistoryRequest(
            namespace=client.namespace,
            execution=WorkflowExecution(workflow_id=run_id),
            wait_new_event=True,
            history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
        )
        with suppress(TimeoutError, RPCError):
            async with asyncio.timeout(seconds):
                await client.workflow_service.get_workflow_execution_history(request)


def no_worker(task_queue: str) -> str:
    return f'no worker is polling the task queue "{task_queue}", or all are busy; start one with `chainwright worker`'


def _progress(record: RunRecord) -> tuple[object, ...]:
    return record.status, record.task, record.notice, len(record.steps), record.warnings
