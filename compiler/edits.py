"""Whether an approver's edit of an `approval` task's input would be what runs."""

from collections.abc import Iterator, Sequence

from ..schemas.plan import Plan, Task
from .flow import moves_of
from .handlers import HANDLERS, TEXT_OPERATORS
from .reads import (
    PREVIOUS,
    Path,
    can_call_tools,
    input_paths,
    input_shape,
    overlaps,
    passes_input_on,
    paths_in,
    targets,
)


def why_edit_is_lost(
    plan: Plan, approval: Task, keys: Sequence[str] | None, caller: tuple[Plan, Task] | None = None
) -> str | None:
    """Say why an edit of these keys, or with None of the whole input, would not be what runs.

    `caller` is the `call` or `map` that started the run, with its own plan.
    """
    for field in [()] if keys is None else [(key,) for key in keys]:
        originals = list(_originals(plan, approval, field, set()))
        why, is_result = _follow(plan, approval, field, originals)
        if why is None and is_result and caller:
            why = _why_caller_loses(*caller, field, [path[1:] for path in originals if path[0] == "input"])
        if why:
            return why
    return None


def _why_caller_loses(plan: Plan, call: Task, field: Path, input_fields: list[Path]) -> str | None:
    if call.handler == "map":
        # The item's place in the two lists is not followed, so each counts as a whole.
        field, input_fields = (), [()] if input_fields else []
    originals = [path for each in input_fields for path in _originals(plan, call, each, set())]
    why, _ = _follow(plan, call, field, originals)
    return why and f'in the calling workflow "{plan.id}", {why}'


def _follow(plan: Plan, source: Task, field: Path, originals: list[Path]) -> tuple[str | None, bool]:
    """Follow a field of the task's output along every path. Return why it is lost, and whether it is the result."""
    tasks, holders = {task.id: task for task in plan.tasks}, {source.id}
    what = f'the edited "{field[0]}"' if field else "the edit"
    is_read = is_result = False
    # Each item is a task, whether it is handed the edit, and whether an earlier task has used the edit.
    reached = [(target, True, False) for target in _targets_if_approved(source)]
    for name, handed, used in reached:
        if name is None or name == source.id or any(name == path[0] for path in originals):
            # The run ends, or the edit is asked about again, or what it replaced is computed anew.
            is_read, is_result = is_read or handed, is_result or (handed and name is None)
            continue
        task = tasks[name]
        edits = [(holder, *field) for holder in (*holders, *([PREVIOUS] if handed else []))]
        if stale := _stale_read(task, originals, edits, used=used):
            return f'task "{name}" reads .{".".join(stale)}, so it would get the earlier value and not {what}', False
        reads = any(overlaps(path, edits) for path in input_paths(task))
        passes_on = reads and passes_input_on(task) and input_shape(task) is None
        holders |= {name} if passes_on else set()
        is_read |= reads and not passes_on
        reached += {(target, passes_on, used or (reads and not passes_on)) for target in targets(task)} - set(reached)
    unread = f'no later task reads {what}, which is in the output of "{source.id}"'
    return None if is_read else unread, is_result


def _stale_read(task: Task, originals: list[Path], edits: list[Path], *, used: bool) -> Path | None:
    """Return the earlier value that the task would act on, branch on or ask about. Beside the edit, it may be read."""
    matters = can_call_tools(task) or not used
    for paths in (input_paths(task) if matters else [], paths_in(task.eval_template), paths_in(task.question.text)):
        names_edit = any(path[: len(edit)] == edit for path in paths for edit in edits)
        if not names_edit and (stale := next((old for old in originals if overlaps(old, filter(None, paths))), None)):
            return stale
    return None


def _originals(plan: Plan, task: Task, field: Path, seen: set[str]) -> Iterator[Path]:
    """Yield the variables that a field of the task's input was copied from, as far back as that goes."""
    shape, seen = input_shape(task), seen | {task.id}
    while field and isinstance(shape, dict) and field[0] in shape:
        shape, field = shape[field[0]], field[1:]
    # A value that is built from several variables is none of them.
    paths = {(task.input_var or PREVIOUS,)} if input_shape(task) is None else set(filter(None, paths_in(shape)))
    if len(paths) != 1 or (field and isinstance(shape, dict)):
        return
    variable, *below = (*paths.pop(), *field)
    before = [move.source for each in plan.tasks for move in moves_of(each) if move.target == task.id]
    names = [*before, *(["input"] if plan.tasks[0] is task else [])] if variable == PREVIOUS else [variable]
    for name in set(names) - seen:
        yield (name, *below)
        if (earlier := next((each for each in plan.tasks if each.id == name), None)) and passes_input_on(earlier):
            yield from _originals(plan, earlier, tuple(below), seen)
            seen.add(name)


def _targets_if_approved(task: Task) -> set[str | None]:
    branches, go_ahead = task.branches, HANDLERS[task.handler].go_ahead
    if go_ahead and not task.eval_template:
        texts = [each for each in branches if each.operator in TEXT_OPERATORS]
        matching = [each for each in texts if TEXT_OPERATORS[each.operator](go_ahead, each.when)]
        others = [each for each in branches if each not in texts and not (matching and each.operator == "default")]
        branches = (*matching, *others)
    return {branch.goto for branch in branches} or {None}
