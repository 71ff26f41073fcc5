"""`fork`: starting a new run from the state that another had just before it visited a task."""

import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from ...activities.handlers import HANDLERS
from ...activities.resume import ResumeRules
from ...runtime.project import Project
from ...runtime.store.journal import Journal
from ...schemas.budget import Budget, Usage
from ...schemas.contracts import CHAIN_WORKFLOW
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan, Task
from ...schemas.record import Status
from ...schemas.stored import ForkOrigin, JournalEntry, RunConfig
from ...schemas.summary import RunSummary
from ..definitions import ChainSource
from .reader import RunReader
from .snapshot import RunSnapshot
from .start import RunStarter

_MAX_TASKS_NAMED = 20

_log = logging.getLogger("chainwright")


async def fork(
    reader: RunReader,
    starter: RunStarter,
    run_id: str,
    start: str,
    *,
    chain: ChainSource | None,
    variables: Mapping[str, str],
    new_id: str | None,
    budget: Budget | None,
) -> str:
    """Start the new run and return its id. `Client.fork` describes the arguments."""
    with reader.connection.translate_errors():
        if (await reader.describe(run_id)).workflow_type != CHAIN_WORKFLOW:
            raise RefusedError(f'"{run_id}" is a simulation task, which has no tasks to fork from; run it again')
        snapshot, _ = await reader.read(run_id)
    summary, values = snapshot.summary, reader.values
    if not summary.status.finished:
        raise RefusedError(f'"{run_id}" has not ended; wait for it, or cancel it first')
    if summary.journal is None or summary.pin is None:
        raise RefusedError(f'"{run_id}" never started, so there is nothing to keep; run it again')
    config = await values.load_record(RunConfig, summary.pin)
    old_plan = await values.load_record(Plan, config.plan)
    if old_plan.branch_of:
        raise RefusedError(f'"{run_id}" is a branch; fork its parent, "{summary.parent}", from the parallel task')
    entries = await Journal(values).effective_entries(summary.journal, inherited=True)
    task, index = _find_visit(run_id, start, old_plan, [entry for _, entry in entries])
    origin = ForkOrigin(journal=entries[index][0], task=task)
    undone = {entry.undone for _, entry in await Journal(values).entries(summary.journal)}
    for position, (_, entry) in enumerate(entries[: index + 1]):
        if not entry.undoing and any(undo.id in undone for undo in entry.undos):
            visit = 1 + sum(each.task == entry.task and each.output is not None for _, each in entries[:position])
            raise RefusedError(
                f'"{run_id}" has undone "{entry.task}", whose result a fork from "{task}" would keep; fork from '
                f'"{entry.task}:{visit}" or earlier'
            )

    compiled = await starter.compile(chain or _source_file(starter.project, config, summary))
    if not isinstance(plan := compiled.definition, Plan) or all(
        each.id != task or each.is_undoing for each in plan.tasks
    ):
        raise RefusedError(f'the chain as it is now has no task "{task}"; fork from one that it still has')
    if edited := _edited_tasks(old_plan, plan, [entry for _, entry in entries[: index + 1]]):
        _log.warning("the fork keeps the old results of these, which have been edited since: %s", edited)
    # Include the entries that a retry superseded, because their side effects still happened.
    later = dict(entries[index + 1 :]) | dict(await Journal(values).entries(summary.journal, after=origin.journal))
    standing = [entry for entry in later.values() if not any(undo.id in undone for undo in entry.undos) or entry.ledger]
    if repeated := await ResumeRules(values, HANDLERS).side_effects(config, [*standing, *_unrecorded(snapshot)]):
        _log.warning('from "%s" on, the run made side effects that the fork can make again: %s', task, repeated)

    return await starter.start(
        compiled, vars=variables, inherits=config, id=new_id, budget=budget, fork=origin, labels=snapshot.listing.labels
    )


def _unrecorded(snapshot: RunSnapshot) -> list[JournalEntry]:
    """Return a journal entry for the attempt in which the run ended, if that may have had side effects."""
    summary = snapshot.summary
    attempt = summary.position and summary.position.attempt
    usage = attempt.usage if attempt else Usage()
    if summary.status is Status.CANCELLED and not any(ask.request.kind == "approval" for ask in summary.waiting):
        # A call may have been in flight.
        usage += Usage(tool_calls=not (summary.position and summary.position.task.uses_model))
    elif not (usage.tool_calls or (attempt and attempt.ledger)):
        return []
    task, value = (attempt.task, attempt.value) if attempt else (snapshot.task, None)
    return [JournalEntry(task=task, output=value, error="", usage=usage, at=datetime.now(UTC))]


def _find_visit(run_id: str, start: str, plan: Plan, entries: list[JournalEntry]) -> tuple[str, int]:
    """Parse `TASK[:VISIT]`. Return the task, and the index of the entry that led to that visit."""
    visits: dict[str, list[int]] = {plan.tasks[0].id: [0]}
    for index, entry in enumerate(entries):
        if entry.output is not None and entry.next is not None:
            visits.setdefault(entry.next, []).append(index)
    numbered = None if start in visits else re.fullmatch(r"(.+):([0-9]{1,9})", start, re.DOTALL)
    task = numbered[1] if numbered else start
    if task not in visits:
        raise RefusedError(f'"{run_id}" never came to a task "{task}"; it came to {_quoted_list(list(visits))}')
    number = int(numbered[2]) if numbered else len(visits[task])
    if not 1 <= number <= len(visits[task]):
        raise RefusedError(f'the visits of "{run_id}" to "{task}" are numbered 1 to {len(visits[task])}, not {number}')
    return task, visits[task][number - 1]


def _source_file(project: Project, config: RunConfig, summary: RunSummary) -> Path:
    found = project.root / config.source if config.source else project.definition(summary.chain)
    if found is None or not found.is_file():
        lost = f"{config.source} is gone" if config.source else f'workflows/ has no chain "{summary.chain}"'
        raise RefusedError(f"{lost}; name the chain to continue with in --chain")
    return found


def _edited_tasks(old: Plan, new: Plan, before: list[JournalEntry]) -> str:
    """Name the tasks whose results the fork keeps although their definition has changed."""

    def behaviour(plan: Plan, task: Task) -> object:
        # Only the top-level plan holds child plans, so collect the ones that this task calls at any depth.
        called = [*task.callee.workflows] if task.callee and plan.callees else []
        for name in called:
            called += sorted(plan.callees[name].workflows - set(called))
        return task.replace(description=""), [plan.callees[name] for name in called]

    now = {task.id: behaviour(new, task) for task in new.tasks}
    ran = {entry.task for entry in before}
    return _quoted_list([task.id for task in old.tasks if task.id in ran and behaviour(old, task) != now.get(task.id)])


def _quoted_list(tasks: list[str]) -> str:
    return ", ".join(
        [*(f'"{task}"' for task in tasks[:_MAX_TASKS_NAMED]), *(["…"] if len(tasks) > _MAX_TASKS_NAMED else [])]
    )
