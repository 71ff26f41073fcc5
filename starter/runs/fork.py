"""`fork`: a new run that begins with what another had before one of its visits."""

import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from temporalio.client import WorkflowExecutionDescription

from ...activities.handlers import HANDLERS
from ...activities.resume import ResumeRules
from ...runtime.project import Project
from ...runtime.store.journal import Journal
from ...schemas.budget import Budget, Usage
from ...schemas.contracts import CHAIN_WORKFLOW, RunRequest, RunSummary
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan, Task
from ...schemas.record import Status
from ...schemas.stored import ForkOrigin, JournalEntry, RunConfig, StartRequest
from ..definitions import ChainSource
from .reader import RunReader
from .record import RecordBuilder
from .snapshot import RunSnapshot
from .start import RunStarter

_MOST_NAMED = 20

_log = logging.getLogger("chainwright")


async def fork(
    project: Project,
    lookout: RunReader,
    launcher: RunStarter,
    run_id: str,
    start: str,
    *,
    chain: ChainSource | None,
    given: Mapping[str, str],
    new_id: str | None,
    budget: Budget | None,
) -> str:
    description, values = await lookout.describe(run_id), lookout.values
    if description.workflow_type != CHAIN_WORKFLOW:
        raise RefusedError(f'"{run_id}" is a simulation task, which has no tasks to fork from; run it again')
    sighting = (await lookout.look(run_id, RecordBuilder()))[0]
    summary = sighting.summary
    if not summary.status.finished:
        raise RefusedError(f'"{run_id}" has not ended; wait for it, or cancel it first')
    if summary.journal is None or (pin := await _pin_of(lookout, description, summary)) is None:
        raise RefusedError(f'"{run_id}" never began, so there is nothing to keep; run it again')
    old = await values.load_record(Plan, pin.plan)
    course = await Journal(values).effective_entries(summary.journal, inherited=True)
    task, index = _visit(run_id, start, old, [entry for _, entry in course])

    prepared = await launcher.prepare(chain or _source(project, pin, summary))
    if not isinstance(plan := prepared.definition, Plan) or all(each.id != task for each in plan.tasks):
        raise RefusedError(f'the chain as it is now has no task "{task}"; fork from one that it still has')
    if edited := _edited(old, plan, [entry for _, entry in course[: index + 1]]):
        _log.warning("the fork keeps the old results of these, which have been edited since: %s", edited)
    # Also those that a retry went back over: their side effects have been made all the same.
    since = dict(course[index + 1 :]) | dict(await Journal(values).entries(summary.journal, after=course[index][0]))
    if repeated := await ResumeRules(values, HANDLERS).side_effects(pin, [*since.values(), *_cut_short(sighting)]):
        _log.warning('from "%s" on, the run made side effects that the fork can make again: %s', task, repeated)

    # Those that only came from the default model follow the default as it is now.
    kept = {name: value for name, value in pin.vars.items() if name not in pin.defaulted_vars}
    origin = ForkOrigin(journal=course[index][0], task=task)
    return await launcher.start(prepared, vars=kept | dict(given), id=new_id, budget=budget, fork=origin)


def _cut_short(sighting: RunSnapshot) -> list[JournalEntry]:
    """An entry for the attempt that the run ended in, which the journal does not have."""
    summary = sighting.summary
    attempt = summary.position and summary.position.attempt
    usage = attempt.usage if attempt else Usage()
    if summary.status is Status.CANCELLED and not any(ask.request.kind == "approval" for ask in summary.waiting):
        # A call may have been in flight.
        usage += Usage(tool_calls=not (summary.position and summary.position.task.uses_model))
    elif not (usage.tool_calls or (attempt and attempt.ledger)):
        return []
    task, value = (attempt.task, attempt.value) if attempt else (sighting.task, None)
    return [JournalEntry(task=task, output=value, error="", usage=usage, at=datetime.now(UTC))]


async def _pin_of(
    lookout: RunReader, description: WorkflowExecutionDescription, summary: RunSummary
) -> RunConfig | None:
    values = lookout.values
    if summary.pin:
        return await values.load_record(RunConfig, summary.pin)
    # Earlier releases did not publish the pin, and what the run was started with has to do.
    client = await lookout.link.client()
    first = await anext(client.get_workflow_handle(description.id).fetch_history_events(page_size=1))
    inputs = first.workflow_execution_started_event_attributes.input.payloads
    (request,) = await client.data_converter.decode(inputs[:1], [RunRequest])
    if request.position:
        return await values.load_record(RunConfig, request.position.attempt.run.pin)
    if request.launch is None or (summary.failure and summary.failure.kind == "setup"):
        return None
    launch = await values.load_record(StartRequest, request.launch)
    return RunConfig(plan=launch.plan, caller=launch.caller, vars=launch.vars, os="", arch="", call_timeout=0)


def _visit(run_id: str, start: str, plan: Plan, course: list[JournalEntry]) -> tuple[str, int]:
    """The task, and the index of the entry that led to the chosen visit."""
    visits: dict[str, list[int]] = {plan.tasks[0].id: [0]}
    for index, entry in enumerate(course):
        if entry.output is not None and entry.next is not None:
            visits.setdefault(entry.next, []).append(index)
    numbered = None if start in visits else re.fullmatch(r"(.+):([0-9]{1,9})", start, re.DOTALL)
    task = numbered[1] if numbered else start
    if task not in visits:
        raise RefusedError(f'"{run_id}" never came to a task "{task}"; it came to {_listed(list(visits))}')
    number = int(numbered[2]) if numbered else len(visits[task])
    if not 1 <= number <= len(visits[task]):
        raise RefusedError(f'the visits of "{run_id}" to "{task}" are numbered 1 to {len(visits[task])}, not {number}')
    return task, visits[task][number - 1]


def _source(project: Project, pin: RunConfig, summary: RunSummary) -> Path:
    found = project.root / pin.source if pin.source else project.definition(summary.chain)
    if found is None or not found.is_file():
        lost = f"{pin.source} is gone" if pin.source else f'workflows/ has no chain "{summary.chain}"'
        raise RefusedError(f"{lost}; name the chain to go on with in --chain")
    return found


def _edited(old: Plan, new: Plan, before: list[JournalEntry]) -> str:
    """The tasks whose results the fork keeps, and which would not run as they did."""

    def meaning(plan: Plan, task: Task) -> object:
        # The plan of a callee does not hold the workflows that it calls.
        called = [task.callee.workflow] if task.callee and plan.callees else []
        for name in called:
            called += sorted({each.callee.workflow for each in plan.callees[name].tasks if each.callee} - set(called))
        return task.model_copy(update={"description": ""}), [plan.callees[name] for name in called]

    now = {task.id: meaning(new, task) for task in new.tasks}
    ran = {entry.task for entry in before}
    return _listed([task.id for task in old.tasks if task.id in ran and meaning(old, task) != now.get(task.id)])


def _listed(tasks: list[str]) -> str:
    return ", ".join([*(f'"{task}"' for task in tasks[:_MOST_NAMED]), *(["…"] if len(tasks) > _MOST_NAMED else [])])
