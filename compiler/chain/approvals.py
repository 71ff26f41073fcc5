"""Checks that a person's answer has its effect: that later tasks read the verdict, and that an edit is what runs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...schemas.plan import Task
from .. import macros, templates
from ..handlers import COUNTER_OPERATOR, TEXT_OPERATORS
from ..source.positions import strings_in
from .graph import TaskGraph

VariablePath = tuple[str, ...]
"""A variable's name and the fields below it. The empty path stands for all variables."""

_PREVIOUS = "previous_output"
_ACTION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_FIELDS = re.compile(r"(?<![\w)])((?:\.\w+)+)")


def branches_on_verdict(graph: TaskGraph, task: Task, source: Task) -> bool:
    """Return whether the task's branches test the verdict of `source`, through the task's `eval`."""
    tests_eval = any(branch.operator not in ("default", COUNTER_OPERATOR) for branch in task.branches)
    return tests_eval and _includes_verdict(graph, source, _paths_in(task.eval_template))


def verdict_readers(graph: TaskGraph, source: Task, start: str | None) -> list[Task] | None:
    """Return the tasks that branch on the verdict, or `None` if some path acts or ends without having read it."""
    deciding, holders = [], set[str]()
    # Each item is a task, and whether its incoming value was made from the verdict.
    reached = [(start, False)]
    for name, handed in reached:
        if name is None:
            if handed:
                continue
            return None
        task = graph.tasks[name]
        paths, carriers = _input_paths(task), holders | {_PREVIOUS} if handed else holders
        reads = _includes_verdict(graph, source, paths) or any(carriers.intersection(path[:1]) for path in paths)
        # A noop does nothing with what it reads, so only the tasks after it count.
        if reads and task.handler != "noop":
            continue
        if graph.can_have_side_effects(task):
            return None
        if branches_on_verdict(graph, task, source):
            deciding.append(task)
        elif not (reads and task.eval_template):
            holders |= {name} if reads else set()
            reached += {(target, reads) for target in graph.targets(task)} - set(reached)
    return deciding


def _includes_verdict(graph: TaskGraph, source: Task, paths: Iterable[VariablePath]) -> bool:
    in_output = (source.id, graph.handler(source).eval_field)
    return any(path[:1] == (f"{source.id}_eval",) or path == in_output for path in paths)


def why_edit_is_lost(
    graph: TaskGraph, approval: Task, keys: Sequence[str] | None, parent: tuple[TaskGraph, Task] | None = None
) -> str | None:
    """Return the reason why an edit of these keys, or with `None` of the whole input, would not be what runs.

    `parent` is the `call` or `map` task that started the run, with its own graph.
    """
    for field in [()] if keys is None else [(key,) for key in keys]:
        originals = list(_originals(graph, approval, field, set()))
        why, is_result = _follow(graph, approval, field, originals)
        if why is None and is_result and parent:
            why = _why_parent_loses(*parent, field, [path[1:] for path in originals if path[0] == "input"])
        if why:
            return why
    return None


def _why_parent_loses(
    graph: TaskGraph, call: Task, field: VariablePath, input_fields: list[VariablePath]
) -> str | None:
    if call.handler == "map":
        # The item's index in the input and output lists is not tracked, so each list counts as a whole.
        field, input_fields = (), [()] if input_fields else []
    originals = [path for each in input_fields for path in _originals(graph, call, each, set())]
    why, _ = _follow(graph, call, field, originals)
    return why and f'in the calling workflow "{graph.plan.id}", {why}'


def _follow(
    graph: TaskGraph, source: Task, field: VariablePath, originals: list[VariablePath]
) -> tuple[str | None, bool]:
    """Follow a field of the task's output along every path. Return why it is lost, and whether it is the result."""
    holders = {source.id}
    what = f'the edited "{field[0]}"' if field else "the edit"
    is_read = is_result = False
    # Each item is a task, whether its incoming value is the edit, and whether an earlier task has used the edit.
    reached = [(target, True, False) for target in _targets_if_approved(graph, source)]
    for name, handed, used in reached:
        if name is None or name == source.id or any(name == path[0] for path in originals):
            # The run ends, or the edit is asked about again, or the value that it replaced is computed again.
            is_read, is_result = is_read or handed, is_result or (handed and name is None)
            continue
        task = graph.tasks[name]
        edits = [(holder, *field) for holder in (*holders, *([_PREVIOUS] if handed else []))]
        if stale := _stale_read(task, originals, edits, input_matters=graph.can_have_side_effects(task) or not used):
            return f'task "{name}" reads .{".".join(stale)}, so it would get the earlier value and not {what}', False
        reads = any(_overlaps(path, edits) for path in _input_paths(task))
        passes_on = reads and graph.passes_input_on(task) and _input_shape(task) is None
        holders |= {name} if passes_on else set()
        consumes = reads and not passes_on
        is_read |= consumes
        reached += {(target, passes_on, used or consumes) for target in graph.targets(task)} - set(reached)
    unread = f'no later task reads {what}, which is in the output of "{source.id}"'
    return None if is_read else unread, is_result


def _stale_read(
    task: Task, originals: list[VariablePath], edits: list[VariablePath], *, input_matters: bool
) -> VariablePath | None:
    """Return the unedited value that the task would act on, branch on or ask about, unless it reads the edit too."""
    inputs = _input_paths(task) if input_matters else []
    for paths in (inputs, _paths_in(task.condition), _paths_in(task.eval_template), _paths_in(task.question.text)):
        names_edit = any(path[: len(edit)] == edit for path in paths for edit in edits)
        if not names_edit and (stale := next((old for old in originals if _overlaps(old, filter(None, paths))), None)):
            return stale
    return None


def _originals(graph: TaskGraph, task: Task, field: VariablePath, seen: set[str]) -> Iterator[VariablePath]:
    """Yield the variables that a field of the task's input was copied from, as far back as the copying goes."""
    shape, seen = _input_shape(task), seen | {task.id}
    while field and isinstance(shape, dict) and field[0] in shape:
        shape, field = shape[field[0]], field[1:]
    # A value that is built from several variables is a copy of none of them.
    paths = {(task.input_var or _PREVIOUS,)} if _input_shape(task) is None else set(filter(None, _paths_in(shape)))
    if len(paths) != 1 or (field and isinstance(shape, dict)):
        return
    variable, *below = (*paths.pop(), *field)
    before = [edge.source for edge in graph.edges() if edge.target == task.id]
    names = [*before, *(["input"] if graph.plan.tasks[0] is task else [])] if variable == _PREVIOUS else [variable]
    for name in set(names) - seen:
        yield (name, *below)
        if (earlier := graph.tasks.get(name)) and graph.passes_input_on(earlier):
            yield from _originals(graph, earlier, tuple(below), seen)
            seen.add(name)


def _targets_if_approved(graph: TaskGraph, task: Task) -> set[str | None]:
    branches, success = task.branches, graph.handler(task).success_eval
    if success and not task.eval_template:
        texts = [each for each in branches if each.operator in TEXT_OPERATORS]
        matching = [each for each in texts if TEXT_OPERATORS[each.operator](success, each.when)]
        others = [each for each in branches if each not in texts and not (matching and each.operator == "default")]
        branches = (*matching, *others)
    return {branch.goto for branch in branches} or {None}


def _input_paths(task: Task) -> list[VariablePath]:
    """Return what a task's input is made from, with its `system` and the vars that it gives a child workflow."""
    shape = _input_shape(task)
    whole = [(task.input_var or _PREVIOUS,)] if shape is None else []
    return [*whole, *_paths_in([shape, task.callee and task.callee.vars, task.short and task.instruction])]


def _input_shape(task: Task) -> Any:
    """Return the task's `prompt_template` or `with`, if it has one."""
    return task.prompt_template or (task.input_template and task.input_template.shape)


def _paths_in(shape: Any) -> list[VariablePath]:
    """Return what the templates in this JSON read. Where `index` hides the fields, that is a whole variable."""
    paths: list[VariablePath] = []
    for _, source in strings_in(shape):
        found = templates.references(macros.placeholders(source))
        written = {tuple(each.split(".")[1:]) for action in _ACTION.findall(source) for each in _FIELDS.findall(action)}
        paths += [path for path in written if path[0] in found.names]
        paths += [(name,) for name in found.names - {path[0] for path in written}]
        paths += [()] if found.whole else []
    return paths


def _overlaps(path: VariablePath, others: Iterable[VariablePath]) -> bool:
    """Return whether the path holds one of the others, or is part of one."""
    return any(all(mine == theirs for mine, theirs in zip(path, other, strict=False)) for other in others)
