"""Which branches a run took, read from its journal."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from ...activities.branches import next_task
from ...activities.errors import FatalError
from ...compiler.chain.mermaid import Exit, RunPath
from ...runtime.store.journal import Journal, RunState
from ...runtime.store.values import Values
from ...runtime.temporal.converter import payload_data
from ...schemas.contracts import RunRequest, RunSummary
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan, Task
from ...schemas.record import Status
from ...schemas.stored import JournalEntry, RunConfig, StartRequest
from .reader import RunReader
from .record import RecordBuilder


async def path_taken(lookout: RunReader, run_id: str) -> tuple[Plan, RunPath]:
    """On the plan that the run was pinned to, whatever its file says now."""
    with lookout.link.reporting():
        sighting, record = await lookout.look(run_id, RecordBuilder())
        if sighting.summary.simulation:
            raise RefusedError(f'"{run_id}" is a simulation task, which has no graph')
        plan = await _pinned_plan(lookout, run_id, sighting.summary)
    trail = await path_from_journal(lookout.values, plan, sighting.summary.journal)
    if record.status is Status.COMPLETED or (task := record.task or sighting.summary.task) is None:
        return plan, trail
    stop = (task, "failed" if record.status is Status.FAILED else "current")
    return plan, replace(trail, tasks=tuple(dict.fromkeys((*trail.tasks, task))), stop=stop)


async def path_from_journal(values: Values, plan: Plan, head: str | None) -> RunPath:
    journal, tasks = Journal(values), {task.id: task for task in plan.tasks}
    exits: Counter[tuple[str, Exit]] = Counter()
    visited: dict[str, None] = {}
    state = RunState()
    for digest, entry in await journal.effective_entries(head, inherited=False) if head else ():
        if entry.task is not None:
            visited[entry.task] = None
            if (way := await _exit(values, tasks[entry.task], entry, state)) is not None:
                exits[entry.task, way] += 1
        state = state.after(entry) if entry.parent else await journal.state(digest)
    return RunPath(exits, tuple(visited))


async def _exit(values: Values, task: Task, entry: JournalEntry, before: RunState) -> Exit | None:
    if entry.output is None:
        return None
    if entry.error is not None:
        return "on failure"
    if task.on_denied and entry.eval and entry.eval.inline == "denied" and (task.callee or entry.usage.denied_calls):
        return "on denied"
    # The journal names only the next task, and several branches may lead to one. So the choice is made again.
    numbered = tuple(branch.model_copy(update={"goto": str(index)}) for index, branch in enumerate(task.branches))
    evaluated = (await values.load(entry.eval)).data if entry.eval else ""
    with suppress(FatalError):
        index = int(next_task(task.model_copy(update={"branches": numbered}), evaluated, before.counters) or 0)
        if not task.branches or task.branches[index].goto == entry.next:
            return index
    return None


async def _pinned_plan(lookout: RunReader, run_id: str, summary: RunSummary) -> Plan:
    values, pin, launch = lookout.values, summary.pin, None
    if pin is None:
        # It has not begun, or an earlier release published its summary.
        events = (await lookout.link.client()).get_workflow_handle(run_id).fetch_history_events(page_size=1)
        given = (await anext(events)).workflow_execution_started_event_attributes.input.payloads
        with suppress(ValueError, IndexError):
            request = RunRequest.model_validate_json(payload_data(given[0]))
            pin, launch = request.position and request.position.attempt.run.pin, request.launch
    if pin is not None:
        return await values.load_record(Plan, (await values.load_record(RunConfig, pin)).plan)
    if launch is not None:
        return await values.load_record(Plan, (await values.load_record(StartRequest, launch)).plan)
    raise RefusedError(f'run "{run_id}" has no plan to draw; `chainwright status` shows how far it has come')
