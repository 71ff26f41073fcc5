"""The store's runs as Temporal has them, in families: a run, all its executions, and its callees at any depth."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from temporalio.api.common.v1 import WorkflowExecution as ExecutionKey
from temporalio.api.enums.v1 import EventType, PendingWorkflowTaskState
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError

from ...runtime.temporal.client import RPC_TIMEOUT, is_not_found, is_private, summary_of
from ...schemas.contracts import CHAIN_WORKFLOW, SIMULATION_WORKFLOW

_AT_ONCE = 8
_OPEN = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Execution:
    run: str
    id: str
    caller: str | None
    started: float
    closed: float | None
    ours: bool
    """If not, it has not said which store it uses. It is read, but never deleted."""


Family = list[Execution]
"""Callers before their callees, and a run's executions oldest first."""


class RunCatalog:
    def __init__(self, client: Client, store_id: str, queues: Collection[str]) -> None:
        self._client = client
        self._store_id = store_id
        self._queues = queues
        self.busy_since = float("inf")
        """What has been stored since may belong to a run whose history does not show it yet."""

    async def families(self) -> list[Family]:
        runs: defaultdict[str, list[Execution]] = defaultdict(list)
        query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}')"
        async for listed in self._client.list_workflows(query, rpc_timeout=RPC_TIMEOUT):
            if is_private(listed, *self._queues) or (store := summary_of(listed).store) not in ("", self._store_id):
                continue
            closed = listed.close_time and listed.close_time.timestamp()
            ours = bool(store) or listed.task_queue in self._queues
            runs[listed.id].append(
                Execution(listed.id, listed.run_id, listed.parent_id, listed.start_time.timestamp(), closed, ours)
            )
        # A retry or a Reset may not name the caller again.
        callers = {run: next((each.caller for each in found if each.caller), None) for run, found in runs.items()}
        lines = {run: _line(run, callers) for run in runs}
        families: defaultdict[str, Family] = defaultdict(list)
        for run in sorted(runs, key=lambda run: len(lines[run])):
            families[lines[run][-1]] += sorted(runs[run], key=lambda each: each.started)
        return list(families.values())

    async def is_over(self, family: Family) -> bool:
        """The listing lags, so this asks whether a run has gone on since, or has a caller that it left out."""
        known = {each.id for each in family}
        for run in {each.run for each in family} | {each.caller for each in family if each.caller}:
            if (latest := await self._describe(run)) and (latest.run_id not in known or latest.status in _OPEN):
                return False
        return True

    async def delete(self, family: Family) -> None:
        for each in family:
            key = ExecutionKey(workflow_id=each.run, run_id=each.id)
            request = DeleteWorkflowExecutionRequest(namespace=self._client.namespace, workflow_execution=key)
            try:
                await self._client.workflow_service.delete_workflow_execution(request, retry=True, timeout=RPC_TIMEOUT)
            except RPCError as error:
                _unless_gone(error)

    async def exists(self, execution: Execution) -> bool:
        return await self._describe(execution.run, execution.id) is not None

    async def knows(self, run: str) -> bool:
        return await self._describe(run) is not None

    async def testimony(self, run: str, execution: str, listed: Collection[str]) -> AsyncIterator[bytes]:
        """All that Temporal has of an execution, as it is on the wire, and of its successors that are not listed."""
        # Described first: if it is idle now, all that it has stored so far is in the history that is read next.
        if (found := await self._describe(run, execution)) is None:
            return
        successor = ""
        raw = found.raw_description
        yield raw.SerializeToString()
        progress = found.start_time.timestamp()
        scheduled = {}
        try:
            handle = self._client.get_workflow_handle(run, run_id=found.run_id)
            async for event in handle.fetch_history_events(rpc_timeout=6 * RPC_TIMEOUT):
                yield event.SerializeToString()
                successor = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                if event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED:
                    scheduled[event.event_id] = event.event_time.seconds
                elif event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED:
                    # A try that timed out may still be at work, but not once a later one has had its result.
                    since = scheduled[event.activity_task_completed_event_attributes.scheduled_event_id]
                    progress = since if event.event_id <= raw.workflow_execution_info.history_length else progress
        except RPCError as error:
            _unless_gone(error)
        deciding = raw.pending_workflow_task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED
        if found.status == WorkflowExecutionStatus.RUNNING and (deciding or raw.pending_activities):
            self.busy_since = min(self.busy_since, progress)
        if successor and successor not in listed:
            async for message in self.testimony(run, successor, listed):
                yield message

    async def schedules(self) -> AsyncIterator[bytes]:
        async for listed in await self._client.list_schedules(rpc_timeout=RPC_TIMEOUT):
            try:
                found = await self._client.get_schedule_handle(listed.id).describe(rpc_timeout=RPC_TIMEOUT)
            except RPCError as error:
                _unless_gone(error)
                continue
            if found.raw_description.schedule.action.start_workflow.task_queue.name in self._queues:
                yield found.raw_description.SerializeToString()

    async def _describe(self, run: str, execution: str | None = None) -> WorkflowExecutionDescription | None:
        try:
            return await self._client.get_workflow_handle(run, run_id=execution).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            return _unless_gone(error)


async def for_each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """A few at a time. An error ends it once those have ended."""
    due, results = list(items), []
    for start in range(0, len(due), _AT_ONCE):
        for result in await asyncio.gather(*map(work, due[start : start + _AT_ONCE]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


async def those(test: Callable[[T], Awaitable[bool]], items: list[T]) -> list[T]:
    return [item for item, passes in zip(items, await for_each(test, items), strict=True) if passes]


def _line(run: str, callers: dict[str, str | None]) -> list[str]:
    """The run and its callers, as far up as they remain."""
    line = [run]
    while (caller := callers[line[-1]]) in callers and caller not in line:
        line.append(caller or "")
    return line


def _unless_gone(error: RPCError) -> None:
    if not is_not_found(error):
        raise error
