"""Turns what a chain's tasks hold into parts that the engine can run: branches into plans, and undos into tasks."""

import json
from collections.abc import Callable, Iterator

from ...schemas.plan import START_UNDOS, Plan, Task, path_in_branch, undo_id
from ..findings import Findings, quoted
from ..source.positions import DataPath

_Place = Callable[[int], DataPath]
"""Returns the path in the document of a plan's task, given its index."""


def flatten(
    plan: Plan, key: str, findings: Findings, place: _Place = lambda index: ("tasks", index)
) -> dict[str, Plan]:
    """Return the plan under `key`, and the plans of its branches at any depth under keys that start with that."""
    plans: dict[str, Plan] = {}
    tasks: list[Task] = []
    undos: list[Task] = []
    for index, task in enumerate(plan.tasks):
        keys = {}
        for name, branch in task.callee.unlinked.items() if task.callee else ():
            keys[name] = f"{key}#{json.dumps([task.id, name])}"
            named = branch.replace(
                id=f"{plan.id}/{task.id}/{name}",
                branch_of=plan.branch_of or plan.id,
                debug=plan.debug,
                token_limit=plan.token_limit,
            )
            plans |= flatten(named, keys[name], findings, _within(place(index), name))
            # The run that fails undoes the tasks of its branches too, so it needs their undos in its own plan.
            inner = (each for each in plans[keys[name]].tasks if each.undoes)
            undos += [_undo_task(each, path_in_branch(task.id, name, each.undoes or "")) for each in inner]
        undos += [_undo_task(task.undo, task.id)] if task.undo else []
        tasks.append(task.replace(callee=task.callee.replace(branches=keys, unlinked={})) if task.callee else task)
    if undos:
        tasks += [Task(id=START_UNDOS, handler="undo"), *undos]
        _check_ids(tasks, findings, place)
    return {key: plan.replace(tasks=tuple(tasks)), **plans}


def called_workflows(plan: Plan, place: _Place = lambda index: ("tasks", index)) -> Iterator[tuple[str, str, DataPath]]:
    """Yield each workflow that a plan names before it is flattened, with the task's id and the name's path."""
    for index, task in enumerate(plan.tasks):
        if task.callee and task.callee.workflow:
            yield task.callee.workflow, task.id, (*place(index), task.handler, "workflow")
        for name, branch in task.callee.unlinked.items() if task.callee else ():
            yield from called_workflows(branch, _within(place(index), name))
        if task.undo and task.undo.callee:
            yield task.undo.callee.workflow, task.id, (*place(index), "undo", "call")


def _within(task: DataPath, branch: str) -> _Place:
    return lambda index: (*task, "parallel", branch, index)


def _undo_task(undo: Task, path: str) -> Task:
    # Its input is rendered when the visit succeeds, and is in the journal.
    return undo.replace(id=undo_id(path), undoes=path, input_template=None, pauses=True)


def _check_ids(tasks: list[Task], findings: Findings, place: _Place) -> None:
    first: dict[str, int] = {}
    for index, task in enumerate(tasks):
        if first.setdefault(task.id, index) != index:
            message = f"an undo is called {quoted(task.id)} too; rename one of the tasks"
            findings.error("reserved_id", (*place(first[task.id]), "id"), message)
