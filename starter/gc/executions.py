"""Lists, reads and deletes the Temporal executions of the runs that use one store."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType, PendingWorkflowTaskState
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError

from ...runtime.temporal.client import OPEN_STATUSES, RPC_TIMEOUT, is_not_found, is_private, summary_of
from ...schemas.contracts import CHAIN_WORKFLOW, RUN_CHAIN_WORKFLOW, SIMULATION_WORKFLOW, WATCH_CHILDREN


@dataclass(frozen=True)
class Execution:
    """One workflow execution. A run has several after continue-as-new, a retry or a Reset."""

    run: str
    id: str
    parent: str | None
    started: float
    closed: float | None
    deletable: bool
    """False if `run_chain` has yet to read its outcome, or if it is on another task queue and has not said which store
    it uses. Its values are kept all the same."""


RunTree = list[Execution]
"""The executions of a run and of its child workflows at any depth: parents first, and each run's oldest first."""


class RunCatalog:
    """Temporal's view of the runs that use one store."""

    def __init__(self, client: Client, store_id: str, queues: Collection[str]) -> None:
        self._client = client
        self._store_id = store_id
        self._queues = queues
        self.busy_since = float("inf")
        """Data stored after this time may belong to a step that is still running, and so be in no history yet."""

    async def run_trees(self) -> list[RunTree]:
        runs: defaultdict[str, list[Execution]] = defaultdict(list)
        callers = f"WorkflowType = '{RUN_CHAIN_WORKFLOW}' AND ExecutionStatus = 'Running'"
        waiting = self._client.list_workflows(callers, rpc_timeout=RPC_TIMEOUT)
        awaited = {each.id.rpartition("/")[0] async for each in waiting}
        query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}')"
        async for listed in self._client.list_workflows(query, rpc_timeout=RPC_TIMEOUT):
            if is_private(listed, *self._queues) or (store := summary_of(listed).store) not in ("", self._store_id):
                continue
            started, closed = listed.start_time.timestamp(), listed.close_time and listed.close_time.timestamp()
            deletable = (bool(store) or listed.task_queue in self._queues) and listed.id not in awaited
            runs[listed.id].append(Execution(listed.id, listed.run_id, listed.parent_id, started, closed, deletable))
        # An execution that comes from a retry or a Reset may not name the parent again.
        parents = {run: next((each.parent for each in found if each.parent), None) for run, found in runs.items()}
        ancestries = {run: _ancestry(run, parents) for run in runs}
        trees: defaultdict[str, RunTree] = defaultdict(list)
        for run in sorted(runs, key=lambda run: len(ancestries[run])):
            trees[ancestries[run][-1]] += sorted(runs[run], key=lambda each: each.started)
        return list(trees.values())

    async def has_ended(self, tree: RunTree) -> bool:
        """Return whether the tree is really over. The listing lags, so it may omit a parent or a newer execution."""
        known = {each.id for each in tree}
        for run in {each.run for each in tree} | {each.parent for each in tree if each.parent}:
            if (latest := await self.describe(run)) and (latest.run_id not in known or latest.status in OPEN_STATUSES):
                return False
        return True

    async def delete(self, tree: RunTree) -> None:
        for each in tree:
            execution = WorkflowExecution(workflow_id=each.run, run_id=each.id)
            request = DeleteWorkflowExecutionRequest(namespace=self._client.namespace, workflow_execution=execution)
            with _ignore_not_found():
                await self._client.workflow_service.delete_workflow_execution(request, retry=True, timeout=RPC_TIMEOUT)

    async def describe(self, run: str, execution: str | None = None) -> WorkflowExecutionDescription | None:
        """Return one execution of a run, by default the latest, or `None` if Temporal does not have it."""
        with _ignore_not_found():
            return await self._client.get_workflow_handle(run, run_id=execution).describe(rpc_timeout=RPC_TIMEOUT)
        return None

    async def raw_history(self, run: str, execution: str, listed: Collection[str]) -> AsyncIterator[bytes]:
        """Yield the serialised description and events of an execution, and of its successors that are not `listed`.

        If the execution has a step running, this lowers `busy_since` to the time of its last known progress.
        """
        # The description comes first. If the run is idle now, all that it has stored is in the history read next.
        if (found := await self.describe(run, execution)) is None:
            return
        raw = found.raw_description
        yield raw.SerializeToString()
        successor, last_progress, scheduled_at = "", found.start_time.timestamp(), {}
        with _ignore_not_found():
            handle = self._client.get_workflow_handle(run, run_id=found.run_id)
            async for event in handle.fetch_history_events(rpc_timeout=6 * RPC_TIMEOUT):
                yield event.SerializeToString()
                successor = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                is_described = event.event_id <= raw.workflow_execution_info.history_length
                if event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED:
                    scheduled_at[event.event_id] = event.event_time.seconds
                elif event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED and is_described:
                    # An activity that timed out may still be running, but not once a later one has completed.
                    last_progress = scheduled_at[event.activity_task_completed_event_attributes.scheduled_event_id]
        in_task = raw.pending_workflow_task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED
        in_step = any(each.activity_type.name != WATCH_CHILDREN for each in raw.pending_activities)
        if found.status == WorkflowExecutionStatus.RUNNING and (in_task or in_step):
            self.busy_since = min(self.busy_since, last_progress)
        if successor and successor not in listed:
            async for message in self.raw_history(run, successor, listed):
                yield message

    async def raw_schedules(self) -> AsyncIterator[bytes]:
        """Yield the serialised description of each schedule on the store's task queues."""
        async for listed in await self._client.list_schedules(rpc_timeout=RPC_TIMEOUT):
            with _ignore_not_found():
                found = await self._client.get_schedule_handle(listed.id).describe(rpc_timeout=RPC_TIMEOUT)
                if found.raw_description.schedule.action.start_workflow.task_queue.name in self._queues:
                    yield found.raw_description.SerializeToString()


def _ancestry(run: str, parents: dict[str, str | None]) -> list[str]:
    """Return the run and those of its ancestors that Temporal still has, the root last."""
    ancestry = [run]
    while (parent := parents[ancestry[-1]]) and parent in parents and parent not in ancestry:
        ancestry.append(parent)
    return ancestry


@contextmanager
def _ignore_not_found() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if not is_not_found(error):
            raise
