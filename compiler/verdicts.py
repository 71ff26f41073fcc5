"""Whether the tasks after an approval make use of what a person decided: the verdict, and any edit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..schemas.plan import Plan, Task
from . import macros, templates
from .flow import moves_of
from .handlers import COUNTER_OPERATOR, HANDLERS, TEXT_OPERATORS

Path = tuple[str, ...]
"""A variable's name and the fields below it. The empty path stands for all variables."""

_ACTION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_FIELDS = re.compile(r"(?<![\w)])((?:\.\w+)+)")
_PREVIOUS = "previous_output"


def tests_own_verdict(task: Task) -> bool:
    """Return whether the task's branches test its verdict by way of its `eval`."""
    return _tests_eval(task) and _reads_verdict(task, [task.eval_template])


def is_verdict_read(plan: Plan, source: Task, start: str | None) -> bool:
    """Return whether every path from `start` reads the verdict of `source` before it calls a tool or ends the run."""
    tasks, reached = {task.id: task for task in plan.tasks}, [start]
    for name in reached:
        if name is None:
            return False
        task = tasks[name]
        if task.input_var == f"{source.id}_eval" or _reads_verdict(source, _input_templates(task)):
            continue
        if _acts(task):
            return False
        if not (_tests_eval(task) and _reads_verdict(source, [task.eval_template])):
            reached += _targets(task) - set(reached)
    return True


def why_edit_is_lost(plan: Plan, approval: Task, keys: Sequence[str] | None) -> str | None:
    """Say why an edit of these keys of an approval's input, or with None of all of it, would not be what runs."""
    for field in [()] if keys is None else [(key,) for key in keys]:
        if why := _why_lost(plan, approval, field):
            return why
    return None


def _why_lost(plan: Plan, approval: Task, field: Path) -> str | None:
    """Follow the edited field along every path that an approval can take."""
    tasks, originals = {task.id: task for task in plan.tasks}, _originals(plan, approval, field)
    what = f'the edited "{field[0]}"' if field else "the edit"
    holders, is_read = {approval.id}, False
    # Each item is a task, whether it is handed the edit, and whether an earlier task has used the edit.
    reached = [(target, True, False) for target in _approved_targets(approval)]
    for name, handed, used in reached:
        if name is None or name == approval.id or any(name == path[0] for path in originals):
            # The edit is the run's result, or is asked about again, or what it replaced is computed anew.
            is_read |= handed
            continue
        task, paths = tasks[name], list(_paths(_input_templates(tasks[name]), tasks[name].input_var))
        if task.prompt_template is None and task.input_template is None and task.input_var is None:
            paths.append((_PREVIOUS,))
        reads = any(
            _overlap(path, (holder, *field))
            for holder in holders | ({_PREVIOUS} if handed else set())
            for path in paths
        )
        stale = next((old for old in originals if any(_overlap(old, path) for path in paths)), None)
        if stale and not reads and (_acts(task) or not used):
            return f'task "{name}" reads .{".".join(stale)}, so it would get the earlier value and not {what}'
        passes_on = reads and HANDLERS[task.handler].output is None and not _input_templates(task)
        holders |= {name} if passes_on else set()
        is_read |= reads and not passes_on
        following = [(target, passes_on, used or (reads and not passes_on)) for target in _targets(task)]
        reached += [each for each in following if each not in reached]
    return None if is_read else f'no later task reads {what}, which is in the output of "{approval.id}"'


def _originals(plan: Plan, approval: Task, field: Path) -> list[Path]:
    """Return the variables that go on holding the value which an edit of this field replaces."""
    shape = approval.prompt_template or (approval.input_template and approval.input_template.shape)
    if approval.input_var is not None:
        return [(approval.input_var, *field)]
    if shape is None:
        before = [move.source for task in plan.tasks for move in moves_of(task) if move.target == approval.id]
        return [(name, *field) for name in [*before, *(["input"] if plan.tasks[0] is approval else [])]]
    if field and isinstance(shape, dict):
        shape, field = shape.get(field[0]), ()
    # A value that is built from several variables is none of them.
    paths = {path for path in _paths(_strings(shape)) if path}
    return [(*path, *field) for path in paths if path[0] != _PREVIOUS] if len(paths) == 1 else []


def _approved_targets(approval: Task) -> set[str | None]:
    def may_match(operator: Any, when: str) -> bool:
        return (
            bool(approval.eval_template)
            or operator == COUNTER_OPERATOR
            or operator not in TEXT_OPERATORS
            or TEXT_OPERATORS[operator]("approved", when)
        )

    branches = [branch for branch in approval.branches if may_match(branch.operator, branch.when)]
    if not approval.eval_template and any(branch.operator in TEXT_OPERATORS for branch in branches):
        branches = [branch for branch in branches if branch.operator != "default"]
    return {branch.goto for branch in branches} or {None}


def _targets(task: Task) -> set[str | None]:
    """Return where the task can lead. None is the end of a run that completes."""
    ends = HANDLERS[task.handler].succeeds and (not task.branches or any(not each.goto for each in task.branches))
    return {*(move.target for move in moves_of(task)), *([None] if ends else [])}


def _acts(task: Task) -> bool:
    """Return whether the task can call a tool."""
    return bool(task.tool or task.callee or task.scope.selection) or task.handler in ("execute_tool_calls", "simulate")


def _tests_eval(task: Task) -> bool:
    return any(branch.operator not in ("default", COUNTER_OPERATOR) for branch in task.branches)


def _reads_verdict(source: Task, sources: Iterable[str | None]) -> bool:
    """A simulation's verdict is in its output too, as `status`."""
    in_output = (source.id, "status") if source.handler == "simulate" else None
    return any(path[:1] == (f"{source.id}_eval",) or path == in_output for path in _paths(sources))


def _input_templates(task: Task) -> list[str]:
    shape = task.input_template and task.input_template.shape
    return [*_strings([task.prompt_template, shape, task.callee and task.callee.vars])]


def _strings(shape: Any) -> Iterator[str]:
    if isinstance(shape, str):
        yield shape
    elif isinstance(shape, dict | list):
        for item in shape.values() if isinstance(shape, dict) else shape:
            yield from _strings(item)


def _paths(sources: Iterable[str | None], variable: str | None = None) -> Iterator[Path]:
    """Yield what the templates read. Where the fields are not spelt out, as with `index`, that is a whole variable."""
    if variable:
        yield (variable,)
    for source in filter(None, sources):
        found = templates.references(macros.placeholders(source))
        spelt = {tuple(each.split(".")[1:]) for action in _ACTION.findall(source) for each in _FIELDS.findall(action)}
        yield from (path for path in spelt if path[0] in found.names)
        yield from ((name,) for name in found.names - {path[0] for path in spelt})
        if found.whole:
            yield ()


def _overlap(one: Path, other: Path) -> bool:
    return all(mine == theirs for mine, theirs in zip(one, other, strict=False))
