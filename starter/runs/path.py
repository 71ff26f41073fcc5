"""Working out from a run's journal which branches it took, for `graph --run` and for test coverage."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from ...activities.branches import next_task
from ...activities.errors import FatalError
from ...compiler.chain.mermaid import Exit, RunPath
from ...runtime.store.journal import Journal, RunState
from ...runtime.store.values import Values
from ...runtime.temporal.converter import payload_data
from ...schemas.errors import RefusedError
from ...schemas.plan import END, Plan, Task
from ...schemas.record import Status
from ...schemas.run_state import RunRequest
from ...schemas.stored import JournalEntry, RunConfig, StartRequest
from ...schemas.summary import RunSummary
from .reader import RunReader


async def path_taken(reader: RunReader, run_id: str) -> tuple[Plan, RunPath]:
    """Return the plan that the run was pinned to, whatever its file says now, and the run's path through it."""
    with reader.connection.translate_errors():
        snapshot, record = await reader.read(run_id)
        if snapshot.summary.simulation:
            raise RefusedError(f'"{run_id}" is a simulation task, which has no graph')
        plan = await _pinned_plan(reader, run_id, snapshot.summary)
    path = await path_from_journal(reader.values, plan, snapshot.summary.journal)
    if record.status is Status.COMPLETED or (task := record.task or snapshot.summary.task) is None:
        return plan, path
    stop = (task, "failed" if record.status is Status.FAILED else "current")
    return plan, replace(path, tasks=tuple(dict.fromkeys((*path.tasks, task))), stop=stop)


async def path_from_journal(values: Values, plan: Plan, head: str | None) -> RunPath:
    """Return the tasks that a journal visits, and how often it leaves each by each exit."""
    journal, tasks = Journal(values), {task.id: task for task in plan.tasks}
    exits: Counter[tuple[str, Exit]] = Counter()
    visited: dict[str, None] = {}
    state = RunState()
    for digest, entry in await journal.effective_entries(head, inherited=False) if head else ():
        if entry.task is not None:
            visited |= {} if entry.skipped else {entry.task: None}
            if (taken := await exit_taken(values, tasks[entry.task], entry, state)) is not None:
                exits[entry.task, taken] += 1
        state = state.after(entry) if entry.parent else await journal.state(digest)
    return RunPath(exits, tuple(visited))


async def exit_taken(values: Values, task: Task, entry: JournalEntry, before: RunState) -> Exit | None:
    """Return the exit by which an attempt left its task, if it did."""
    if entry.output is None:
        return None
    if entry.skipped:
        return "if"
    if entry.error is not None:
        return "on_failure"
    verdict, target = entry.eval and entry.eval.inline, entry.next or END
    if verdict == "expired" and task.on_expired == target:
        return "on_expired"
    if verdict == "rejected" and task.short and task.on_denied == target:
        return "on_denied"
    if task.on_denied and verdict == "denied" and (task.callee or entry.usage.denied_calls):
        return "on_denied"
    # The journal names only the next task, and several branches may lead to it, so evaluate the branches again.
    numbered = tuple(branch.replace(goto=str(index)) for index, branch in enumerate(task.branches))
    evaluated = (await values.load(entry.eval)).data if entry.eval else ""
    with suppress(FatalError):
        index = int(next_task(task.replace(branches=numbered), evaluated, before.counters) or 0)
        if not task.branches or task.branches[index].goto == entry.next:
            return index
    return None


async def _pinned_plan(reader: RunReader, run_id: str, summary: RunSummary) -> Plan:
    values = reader.values
    if summary.pin is not None:
        return await values.load_record(Plan, (await values.load_record(RunConfig, summary.pin)).plan)
    # The run has not been pinned yet, so use the plan from its start request.
    events = (await reader.connection.client()).get_workflow_handle(run_id).fetch_history_events(page_size=1)
    payloads = (await anext(events)).workflow_execution_started_event_attributes.input.payloads
    start = None
    with suppress(ValueError, IndexError):
        start = RunRequest.model_validate_json(payload_data(payloads[0])).launch
    if start is None:
        raise RefusedError(f'run "{run_id}" has no plan to draw; `chainwright status` shows how far it has come')
    return await values.load_record(Plan, (await values.load_record(StartRequest, start)).plan)
