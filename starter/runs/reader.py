"""Listing, reading and following runs. This uses only the Temporal server and the store, so it needs no worker."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from temporalio.api.common.v1 import WorkflowExecution as ExecutionId
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.client import WorkflowExecution, WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from ...runtime.settings import Settings
from ...runtime.store.values import Values
from ...runtime.temporal.client import (
    RPC_TIMEOUT,
    connection_error,
    is_not_found,
    is_private,
    running_children,
    summary_of,
)
from ...schemas import limits
from ...schemas.budget import Usage
from ...schemas.contracts import CHAIN_WORKFLOW, SIMULATION_WORKFLOW
from ...schemas.errors import RunNotFoundError, UnavailableError
from ...schemas.record import Ask, RunListing, RunRecord, Status
from ...schemas.summary import MEMO_SCOPE, RunSummary
from ..connection import Connection, LazyStore
from .checks import checked_id
from .record import RecordBuilder, check_store, describe_ask
from .reply import find_reply
from .search import RunFilter
from .snapshot import RunSnapshot, is_unattended, listing_of, take_snapshot, why_waiting
from .waits import by_ancestor, with_waits

MAX_PAGE_SIZE = 1_000
_FILTERED_PAGE_SIZE = 200
_ALL_RUNS = RunFilter()
_CHILDREN = "ExecutionStatus = 'Running' AND ParentWorkflowId IS NOT NULL"
_WATCH_SECONDS = 0.25
_RESULT_SECONDS = 3
_MAX_RESULT_SECONDS = 12
# However many results are awaited at once, their runs are first read at about this rate.
_READS_A_SECOND = 10
_WATCHED_ASKS = 12
_MAX_CHILDREN_READ = 32
"""How many child workflows are read with their parent. `open_asks` finds the asks of all of them."""
_TRANSIENT_ERRORS = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
)

_log = logging.getLogger("chainwright")


class RunReader:
    """Reads a project's runs.

    With `scope`, the runs of other scopes do not exist for this reader. Every read, cancel and answer starts with
    `describe` or `list`, so those two methods are the only places that check it.
    """

    def __init__(self, connection: Connection, store: LazyStore, settings: Settings, scope: str | None = None) -> None:
        self.connection = connection
        self._store = store
        self._settings = settings
        self._scope = scope
        self._awaited = 0

    @property
    def values(self) -> Values:
        return self._store.values

    @property
    def address(self) -> tuple[str, str]:
        """The task queue and the scope of the runs that this reader's user starts."""
        return self._settings.task_queue, self._scope or self._settings.network_scope

    @property
    def no_worker_notice(self) -> str:
        return no_worker_message(self._settings.task_queue)

    async def list(self, condition: str, page_size: int) -> AsyncGenerator[tuple[RunListing, RunSummary], None]:
        """Yield the runs that match a Temporal list filter: unfinished ones first, then the most recently ended."""
        if self.connection.never_ran:
            return
        query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}') AND {condition}"
        scoped = self._scope is not None
        page_size = max(page_size, _FILTERED_PAGE_SIZE) if scoped else page_size
        seen: set[str] = set()
        closed = 0
        with self.connection.translate_errors():
            async for execution in (await self.connection.client()).list_workflows(query, page_size=page_size):
                closed += execution.close_time is not None
                # Temporal cannot filter by memo, so a scope with few runs would otherwise read through everyone's.
                if scoped and closed > limits.RUNS_SEARCHED:
                    return
                # A workflow reset leaves an older execution with the same id.
                if execution.id in seen or is_private(execution, self._settings.task_queue):
                    continue
                seen.add(execution.id)
                if await self._in_scope(execution):
                    summary = summary_of(execution)
                    yield listing_of(execution, summary), summary

    async def recent(self, limit: int, wanted: RunFilter = _ALL_RUNS) -> Sequence[RunListing]:
        """Return up to `limit` runs that match the filter: unfinished ones first, then the most recently ended."""
        if self.connection.never_ran:
            return []
        page_size = min(max(limit, 1 if wanted == _ALL_RUNS else _FILTERED_PAGE_SIZE), MAX_PAGE_SIZE)
        found, below = [], None
        with self.connection.translate_errors():
            async with aclosing(self.list(await wanted.query(self.connection), page_size)) as runs:
                while len(found) < limit and (run := await anext(runs, None)):
                    if (listing := run[0]).status is Status.EXECUTING:
                        # A parent's memo does not say that its children wait.
                        if below is None:
                            below = by_ancestor([each async for each in self.list(_CHILDREN, MAX_PAGE_SIZE)])
                        listing = with_waits(listing, below.get(listing.id, ()))
                    if wanted.matches(listing) and not (wanted.status and await self._was_retried(listing)):
                        found.append(listing)
        return found

    async def _was_retried(self, run: RunListing) -> bool:
        """Return whether a later execution has replaced this ended one. A filter by status may not list that one."""
        latest = await self._find(run.id) if run.status.finished else None
        return latest is not None and summary_of(latest).status is not run.status

    async def stranded_runs_error(self) -> str | None:
        """Return an error message if unfinished runs of this project have their values in another store."""
        queue = json.dumps(self._settings.task_queue, ensure_ascii=False)
        running = self.list(f"ExecutionStatus = 'Running' AND TaskQueue = {queue}", MAX_PAGE_SIZE)
        runs = [run.id async for run, summary in running if summary.store not in ("", self.values.store.id)]
        if not runs:
            return None
        more = f" and {len(runs) - 1:,} more" if len(runs) > 1 else ""
        return (
            f'the unfinished run "{runs[0]}"{more} cannot continue or be answered, since the value store '
            f"{self.values.store.location} is not the one that they started with. Restore that store or point "
            "CHAINWRIGHT_STORE at it; if it is lost, cancel them"
        )

    async def describe(self, run_id: str) -> WorkflowExecutionDescription:
        """Return Temporal's description of the run's latest execution, or raise `RunNotFoundError`."""
        description = await self._find(run_id)
        if description is None or not await self._in_scope(description):
            advice = "; `chainwright runs` lists them" if self._scope is None else ""
            raise RunNotFoundError(f'there is no run "{run_id}"{advice}')
        return description

    async def snapshot(self, description: WorkflowExecutionDescription) -> RunSnapshot:
        """Return where a run stands. For a terminated chain, that includes the steps that its history lacks."""
        client = await self.connection.client()
        snapshot = await take_snapshot(client, description)
        if not snapshot.summary.was_terminated or snapshot.summary.simulation:
            return snapshot
        # This loads the engine's code, which other reads do not need.
        from .terminated import with_unrecorded_steps

        check_store(self.values, description.id, snapshot.summary)
        return await with_unrecorded_steps(client, self.values.store, description, snapshot)

    async def read(self, run_id: str, builder: RecordBuilder | None = None) -> tuple[RunSnapshot, RunRecord]:
        """Return the run's snapshot and record. Reuse a `builder` to load only the journal entries that are new."""
        description = await self.describe(run_id)
        snapshot = await self.snapshot(description)
        builder = builder or RecordBuilder()
        record = await builder.build(self.values, snapshot, self.connection.url(run_id), self._notice(snapshot))
        if record.status.finished:
            reply = await find_reply(self.values, record, snapshot.summary.pin, builder.last_visits, self.status)
            return snapshot, record.replace(reply=reply)
        if simulation := snapshot.summary.child:
            # The chain waits for whatever its simulation waits for. The simulation may not have started yet.
            with suppress(RunNotFoundError):
                child_snapshot, child = await self.read(simulation)
                asks = [ask for ask in child.approvals if ask.outcome is None]
                record = record.replace(progress=child.progress or record.progress)
                return replace(snapshot, unattended=child_snapshot.unattended), _with_asks(record, asks, child.notice)
        if children := await self._running_children(description):
            return await self._with_children(snapshot, record, children)
        return snapshot, record

    async def status(self, run_id: str) -> RunRecord:
        """Return the run's record, with the usage of its running child workflows added."""
        with self.connection.translate_errors():
            return await self.with_usage_of_children(*await self.read(run_id))

    async def with_usage_of_children(self, snapshot: RunSnapshot, record: RunRecord) -> RunRecord:
        """Return the record with the usage of the run's running child workflows added."""
        usage, level = record.usage, () if record.status.finished else snapshot.children
        while level:
            found = await asyncio.gather(*map(self._unreported_usage, level))
            usage = sum((used for used, _ in found), usage)
            level = [child for _, children in found for child in children]
        return record.replace(usage=usage)

    async def result(self, run_id: str) -> RunRecord:
        """Wait for the run to end and return its record. Log the reason whenever the run is delayed."""
        # Most runs end soon. Waiting for that first spares the server a read of each unfinished run.
        if self._scope is None and not self.connection.never_ran:
            self._awaited += 1
            try:
                seconds = max(_RESULT_SECONDS, self._awaited / _READS_A_SECOND)
                await self._wait_for_close(checked_id(run_id), seconds, pause_on_error=False)
            finally:
                self._awaited -= 1
        async for record in self.watch(run_id, _RESULT_SECONDS, _MAX_RESULT_SECONDS):
            if record.status.finished:
                return record
            if record.notice:
                _log.warning("run %s: %s", run_id, record.notice)
        raise AssertionError("unreachable")

    async def result_within(self, run_id: str, seconds: float) -> RunRecord | None:
        """Return the run's record if it has ended or does so in time. An unfinished run's history is not read."""
        if seconds:
            await self._wait_for_close(run_id, seconds, pause_on_error=False)
        return await self.status(run_id) if summary_of(await self.describe(run_id)).status.finished else None

    async def watch(
        self, run_id: str, interval: float = _WATCH_SECONDS, max_interval: float = 0
    ) -> AsyncGenerator[RunRecord, None]:
        """Yield the run's record now and after each change, ending with the final one."""
        previous = None
        async for _, record in self.follow(run_id, interval, max_interval=max_interval):
            if (current := _visible_state(record)) != previous:
                previous = current
                yield record

    async def follow(
        self, run_id: str, interval: float, *, max_interval: float = 0, builder: RecordBuilder | None = None
    ) -> AsyncGenerator[tuple[RunSnapshot, RunRecord], None]:
        """Poll the run until it has ended, also across restarts of the server. The end is noticed at once.

        The interval doubles up to `max_interval`, because polling adds load to a server that may be slow from load.
        """
        builder = builder or RecordBuilder()
        last: tuple[RunSnapshot, RunRecord] | None = None
        while True:
            try:
                last = snapshot, record = await self.read(run_id, builder)
            except RPCError as error:
                problem = connection_error(self.connection.target, error)
                if error.status not in _TRANSIENT_ERRORS:
                    raise problem from None
                await self.connection.restart_embedded()
                if last and self.connection.embedded is None:
                    yield last[0], last[1].replace(notice=str(problem))
                await asyncio.sleep(interval)
                continue
            if not record.status.finished:
                # This raises in a copied project, where the run would never end.
                await self.connection.writable_client()
            yield last
            if record.status.finished:
                return
            if snapshot.stuck:
                raise UnavailableError(
                    f'run "{run_id}" cannot continue, because {record.notice}. Nothing is lost: it continues once a '
                    "worker with the release that started it, or a later one, polls the queue"
                )
            if snapshot.unattended:
                await self.connection.restart_embedded()
            await self._wait_for_close(run_id, interval)
            interval = max(min(2 * interval, max_interval), interval)

    async def _find(self, run_id: str) -> WorkflowExecutionDescription | None:
        """Return the description of a run in any scope, or None if there is no such run."""
        if self.connection.never_ran:
            return None
        handle = (await self.connection.client()).get_workflow_handle(checked_id(run_id))
        try:
            description = await handle.describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if is_not_found(error):
                return None
            raise
        return description if description.workflow_type in (CHAIN_WORKFLOW, SIMULATION_WORKFLOW) else None

    async def _in_scope(self, execution: WorkflowExecution) -> bool:
        if self._scope is None:
            return True
        # Another project may share the namespace and use the same scope names. A run that no client started has no
        # store until it has begun, and never gets one if it cannot begin.
        store = summary_of(execution).store
        if store != self.values.store.id and (store or execution.task_queue != self._settings.task_queue):
            return False
        if (scope := await execution.memo_value(MEMO_SCOPE, None)) is not None:
            return scope == self._scope
        if execution.parent_id is None:
            return self._settings.network_scope == self._scope
        parent = await self._find(execution.parent_id)
        return parent is not None and await self._in_scope(parent)

    def _notice(self, snapshot: RunSnapshot) -> str | None:
        """Return the reason why the run is not making progress, if there is one."""
        if self.connection.on_hold and not snapshot.summary.status.finished:
            return self.connection.on_hold
        if snapshot.stuck:
            return f"its workflow task keeps failing: {snapshot.stuck}"
        if snapshot.unattended and self.connection.embedded is None:
            return self.no_worker_notice
        return snapshot.waiting

    async def _describe_child(self, run_id: str) -> WorkflowExecutionDescription | None:
        with suppress(RunNotFoundError):
            return await self.describe(run_id)

    async def _running_children(self, parent: WorkflowExecutionDescription) -> Sequence[WorkflowExecutionDescription]:
        """Return running child workflows at any depth. The oldest come first, as the likeliest to be waiting."""
        found: list[WorkflowExecutionDescription] = []
        level = [parent]
        while level:
            oldest = [child for each in level for child in running_children(each)][: _MAX_CHILDREN_READ - len(found)]
            described = await asyncio.gather(*map(self._describe_child, oldest))
            level = [each for each in described if each]
            found += level
        return found

    async def _with_children(
        self, snapshot: RunSnapshot, record: RunRecord, children: Sequence[WorkflowExecutionDescription]
    ) -> tuple[RunSnapshot, RunRecord]:
        """Add the open asks and the delays of child workflows to their parent's snapshot and record."""
        asks = [
            await describe_ask(self.values, listing_of(child, summary), ask)
            for child in children
            if not (summary := summary_of(child)).status.finished
            for ask in summary.waiting
        ]
        record = with_waits(record, [listing_of(child, summary_of(child)) for child in children])
        pending = [child.raw_description for child in children]
        unattended = snapshot.unattended or all(map(is_unattended, pending))
        notice = record.notice or next(filter(None, map(why_waiting, pending)), None)
        if unattended and self.connection.embedded is None:
            notice = self.no_worker_notice
        return replace(snapshot, unattended=unattended), _with_asks(record, asks, notice)

    async def _unreported_usage(self, run_id: str) -> tuple[Usage, Sequence[str]]:
        """Return the usage that a child's parent has yet to count, and the ids of the child's own running children."""
        if (description := await self._describe_child(run_id)) is None:
            return Usage(), []
        snapshot = await take_snapshot(await self.connection.client(), description)
        summary = snapshot.summary
        # A resumed child that has not started has used nothing new, and a simulation calls no model or tool.
        if summary.resume or summary.simulation:
            return Usage(), []
        record = await RecordBuilder().build(self.values, snapshot, None, None)
        return record.usage - summary.reported, snapshot.children

    async def _wait_for_close(self, run_id: str, seconds: float, *, pause_on_error: bool = True) -> None:
        """Wait until the run's current execution closes, for at most `seconds`."""
        client = await self.connection.client()
        request = GetWorkflowExecutionHistoryRequest(
            namespace=client.namespace,
            execution=ExecutionId(workflow_id=run_id),
            wait_new_event=True,
            history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                try:
                    await client.workflow_service.get_workflow_execution_history(request)
                except RPCError:
                    await asyncio.sleep(seconds if pause_on_error else 0)


def no_worker_message(task_queue: str) -> str:
    return f'no worker is polling the task queue "{task_queue}", or all are busy; start one with `chainwright worker`'


def _with_asks(record: RunRecord, asks: Sequence[Ask], notice: str | None) -> RunRecord:
    status = Status.WAITING_APPROVAL if asks else record.status
    return record.replace(status=status, approvals=(*record.approvals, *asks), notice=notice)


def _visible_state(record: RunRecord) -> tuple[object, ...]:
    """Return the parts of a record whose change `watch` reports."""
    asks = [(ask.id, len(ask.answers), ask.outcome) for ask in record.approvals[-_WATCHED_ASKS:]]
    position = record.status, record.task, len(record.steps), record.progress, record.waits
    return position, asks, record.notice, record.warnings, record.refusals
