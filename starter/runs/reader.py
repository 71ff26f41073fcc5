"""Looking at runs and following them. None of it needs a worker."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store import Store
from ...runtime.store.values import Values
from ...runtime.temporal.client import RPC_TIMEOUT, connection_error, is_not_found, is_private, summary_of
from ...schemas.contracts import CHAIN_WORKFLOW, SIMULATION_WORKFLOW, RunSummary
from ...schemas.errors import RunNotFoundError, UnavailableError
from ...schemas.record import Ask, RunListing, RunRecord, Status
from ..connection import Connection
from .checks import checked_id
from .record import RecordBuilder, describe_ask
from .snapshot import RunSnapshot, is_unattended, listing_of, take_snapshot, why_waiting

_CALLEES_SEEN = 32
"""How many callees a look at their caller takes in. The inbox has the asks of all."""
_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
)


class RunReader:
    def __init__(self, project: Project, settings: Settings, link: Connection) -> None:
        self._project = project
        self._settings = settings
        self.link = link

    @cached_property
    def values(self) -> Values:
        return Values(Store.of(self._project, self._settings))

    @property
    def no_worker(self) -> str:
        return no_worker_message(self._settings.task_queue)

    async def list(self, condition: str, page_size: int) -> AsyncGenerator[tuple[RunListing, RunSummary], None]:
        if self.link.never_ran:
            return
        seen: set[str] = set()
        with self.link.reporting():
            query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}') AND {condition}"
            async for execution in (await self.link.client()).list_workflows(query, page_size=page_size):
                # A Reset leaves an older execution with the same id.
                if execution.id not in seen and not is_private(execution, self._settings.task_queue):
                    seen.add(execution.id)
                    summary = summary_of(execution)
                    yield listing_of(execution, summary), summary

    async def stranded(self) -> str | None:
        """Names the project's unfinished runs whose values are in another store than the present one, if any."""
        ours = (
            f"ExecutionStatus = 'Running' AND TaskQueue = {json.dumps(self._settings.task_queue, ensure_ascii=False)}"
        )
        runs = [run.id async for run, each in self.list(ours, 1_000) if each.store not in ("", self.values.store.id)]
        if not runs:
            return None
        more = f" and {len(runs) - 1:,} more" if len(runs) > 1 else ""
        return (
            f'the unfinished run "{runs[0]}"{more} cannot go on or be answered, since the value store '
            f"{self.values.store.location} is not the one that they began with. Restore that store or point "
            "CHAINWRIGHT_STORE at it; if it is lost, cancel them"
        )

    async def describe(self, run_id: str) -> WorkflowExecutionDescription:
        missing = RunNotFoundError(f'there is no run "{run_id}"; `chainwright runs` lists them')
        if self.link.never_ran:
            raise missing
        handle = (await self.link.client()).get_workflow_handle(checked_id(run_id))
        try:
            description = await handle.describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if is_not_found(error):
                raise missing from None
            raise
        if description.workflow_type not in (CHAIN_WORKFLOW, SIMULATION_WORKFLOW):
            raise missing
        return description

    async def look(self, run_id: str, reader: RecordBuilder) -> tuple[RunSnapshot, RunRecord]:
        description = await self.describe(run_id)
        sighting = await take_snapshot(await self.link.client(), description, description.raw_description)
        notice = sighting.waiting
        if self.link.on_hold and not sighting.summary.status.finished:
            notice = self.link.on_hold
        elif sighting.stuck:
            notice = f"its workflow task keeps failing: {sighting.stuck}"
        elif sighting.unattended and self.link.embedded is None:
            notice = self.no_worker
        record = await reader.record(self.values, sighting, self.link.url(run_id), notice)
        if sighting.summary.child and not record.status.finished:
            # It may be just about to start.
            with suppress(RunNotFoundError):
                child_sighting, child = await self.look(sighting.summary.child, RecordBuilder())
                return replace(sighting, unattended=child_sighting.unattended), _held_up_by(record, child)
        if not record.status.finished and (callees := await self._callees(description)):
            return await self._held_up_by_callees(sighting, record, callees)
        return sighting, record

    async def _callees(self, caller: WorkflowExecutionDescription) -> Sequence[WorkflowExecutionDescription]:
        """Running ones at any depth, the longest running first: those are the ones that wait for something."""
        found: list[WorkflowExecutionDescription] = []
        level = [caller]
        while level:
            pending = (child for each in level for child in each.raw_description.pending_children if child.run_id)
            oldest = sorted(pending, key=lambda child: child.initiated_id)[: _CALLEES_SEEN - len(found)]
            level = [each for each in await asyncio.gather(*(self._callee(one.workflow_id) for one in oldest)) if each]
            found += level
        return found

    async def _callee(self, run_id: str) -> WorkflowExecutionDescription | None:
        with suppress(RunNotFoundError):
            return await self.describe(run_id)

    async def _held_up_by_callees(
        self, sighting: RunSnapshot, record: RunRecord, callees: Sequence[WorkflowExecutionDescription]
    ) -> tuple[RunSnapshot, RunRecord]:
        asks = [
            await describe_ask(self.values, listing_of(callee, summary), ask)
            for callee in callees
            if not (summary := summary_of(callee)).status.finished
            for ask in summary.waiting
        ]
        pending = [callee.raw_description for callee in callees]
        alone = sighting.unattended or all(map(is_unattended, pending))
        notice = record.notice or next(filter(None, map(why_waiting, pending)), None)
        if alone and self.link.embedded is None:
            notice = self.no_worker
        return replace(sighting, unattended=alone), _waiting_for(record, asks, notice)

    async def follow(
        self, run_id: str, reader: RecordBuilder, interval: float, *, longest: float = 0
    ) -> AsyncGenerator[tuple[RunSnapshot, RunRecord], None]:
        """Look again and again, through restarts of the server, until the run has ended.

        The end is seen at once. The pauses double up to `longest`, since looking at runs that are slow because there
        are many makes them slower still.
        """
        last: tuple[RunSnapshot, RunRecord] | None = None
        while True:
            try:
                last = sighting, record = await self.look(run_id, reader)
            except RPCError as error:
                problem = connection_error(self.link.target, error)
                if error.status not in _PASSING:
                    raise problem from None
                await self.link.revive()
                if last and self.link.embedded is None:
                    yield last[0], last[1].model_copy(update={"notice": str(problem)})
                await asyncio.sleep(interval)
                continue
            if not record.status.finished:
                # In a copy it would never end.
                await self.link.active_client()
            yield last
            if record.status.finished:
                return
            if sighting.stuck:
                raise UnavailableError(
                    f'run "{run_id}" cannot go on, because {record.notice}. Nothing is lost: it continues once a '
                    "worker with the release that started it, or a later one, polls the queue"
                )
            if sighting.unattended:
                await self.link.revive()
            await self._pause(run_id, interval)
            interval = max(min(2 * interval, longest), interval)

    async def _pause(self, run_id: str, seconds: float) -> None:
        """Wait, but only until the run's current execution closes."""
        client = await self.link.client()
        request = GetWorkflowExecutionHistoryRequest(
            namespace=client.namespace,
            execution=WorkflowExecution(workflow_id=run_id),
            wait_new_event=True,
            history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                try:
                    await client.workflow_service.get_workflow_execution_history(request)
                except RPCError:
                    await asyncio.sleep(seconds)


def _held_up_by(record: RunRecord, child: RunRecord) -> RunRecord:
    """A chain is waiting for whatever its simulation task is waiting for."""
    return _waiting_for(record, [ask for ask in child.approvals if ask.outcome is None], child.notice)


def _waiting_for(record: RunRecord, asks: Sequence[Ask], notice: str | None) -> RunRecord:
    status = Status.WAITING_APPROVAL if asks else record.status
    return record.model_copy(update={"status": status, "approvals": (*record.approvals, *asks), "notice": notice})


def no_worker_message(task_queue: str) -> str:
    return f'no worker is polling the task queue "{task_queue}", or all are busy; start one with `chainwright worker`'
