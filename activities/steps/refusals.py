"""Where a refusal leads: where the author wrote, or else to the end of the run, as `BLOCKED`."""

from ...compiler.handlers import HANDLERS, TEXT_OPERATORS
from ...compiler.verdicts import is_verdict_read, tests_own_verdict
from .branches import next_task
from .errors import FatalError, StopError
from .scene import Done, Scene, Work


async def denied(work: Work, why: str) -> Done:
    """Lead a refused call to `on_denied`, or stop the run."""
    if (target := work.scene.task.on_denied) is None:
        raise StopError(why, "blocked")
    return Done(await work.scene.values.save_text(why), "denied", detour=target)


def is_routed(scene: Scene, verdict: str) -> bool:
    """Return whether the chain treats this eval differently from the one that lets it go ahead."""
    task, plan = scene.task, scene.pinned.plan
    if task.eval_template is not None:
        # The verdict is not kept under `<task id>_eval`, so this template is the last that can read it.
        return tests_own_verdict(task)
    go_ahead = HANDLERS[task.handler].go_ahead or ""
    try:
        target = next_task(task, verdict, scene.state.counters)
    except FatalError:
        return False
    named = any(
        matches(verdict, branch.when) and not matches(go_ahead, branch.when)
        for branch in task.branches
        if branch.goto == target and (matches := TEXT_OPERATORS.get(branch.operator))
    )
    try:
        return named or target != next_task(task, go_ahead, scene.state.counters) or is_verdict_read(plan, task, target)
    except FatalError:
        return True
