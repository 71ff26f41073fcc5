"""Whether the tasks after an approval, an ask or a simulation read its verdict."""

from collections.abc import Iterable

from ..schemas.plan import Plan, Task
from .handlers import COUNTER_OPERATOR
from .reads import PREVIOUS, Path, can_call_tools, input_paths, paths_in, targets


def branches_on_verdict(task: Task, source: Task) -> bool:
    """Return whether the task's branches test the verdict of `source`, by way of its `eval`."""
    tests_eval = any(branch.operator not in ("default", COUNTER_OPERATOR) for branch in task.branches)
    return tests_eval and _has_verdict(source, paths_in(task.eval_template))


def verdict_readers(plan: Plan, source: Task, start: str | None) -> list[Task] | None:
    """Return the tasks that branch on the verdict. None if some path calls a tool or ends without having read it."""
    tasks, deciding, holders = {task.id: task for task in plan.tasks}, [], set[str]()
    # Each item is a task, and whether the output that it is handed was made from the verdict.
    reached = [(start, False)]
    for name, handed in reached:
        if name is None:
            if handed:
                continue
            return None
        task, paths = tasks[name], input_paths(tasks[name])
        carriers = holders | {PREVIOUS} if handed else holders
        reads = _has_verdict(source, paths) or any(carriers.intersection(path[:1]) for path in paths)
        # A noop does nothing with what it reads, so it is the tasks after it that count.
        if reads and task.handler != "noop":
            continue
        if can_call_tools(task):
            return None
        if branches_on_verdict(task, source):
            deciding.append(task)
        elif not (reads and task.eval_template):
            holders |= {name} if reads else set()
            reached += {(target, reads) for target in targets(task)} - set(reached)
    return deciding


def _has_verdict(source: Task, paths: Iterable[Path]) -> bool:
    """A simulation's verdict is in its output too, as `status`."""
    in_output = (source.id, "status") if source.handler == "simulate" else None
    return any(path[:1] == (f"{source.id}_eval",) or path == in_output for path in paths)
