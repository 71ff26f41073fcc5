"""Where a refusal leads: where the author wrote, or else to the end of the run, as `BLOCKED`."""

from ...compiler.handlers import HANDLERS, TEXT_OPERATORS
from ...compiler.templates import TemplateError
from ...compiler.verdicts import branches_on_verdict, verdict_readers
from ...schemas.plan import Task
from ...schemas.record import Status
from ...schemas.values import Handle, Value
from .branches import next_task
from .errors import FatalError, StopError
from .scene import Done, Scene, Work


async def denied(work: Work, why: str) -> Done:
    """Lead a refused call to `on_denied`, or stop the run."""
    if (target := work.scene.task.on_denied) is None:
        raise StopError(why, "blocked")
    return Done(await work.scene.values.save_text(why), "denied", detour=target)


async def is_routed(scene: Scene, done: Done) -> bool:
    """Return whether the chain treats this verdict differently from the one that lets it go ahead."""
    task = scene.task
    if task.eval_template is not None:
        # The verdict is not kept under `<task id>_eval`, so this template is the last that can read it.
        return branches_on_verdict(task, task) and await _tells_apart(scene, done, task)
    if await _tells_apart(scene, done, task):
        return True
    try:
        target = next_task(task, done.eval, scene.state.counters)
    except FatalError:
        return False
    readers = verdict_readers(scene.pinned.plan, task, target)
    return readers is not None and all([await _tells_apart(scene, done, reader) for reader in readers])


async def _tells_apart(scene: Scene, done: Done, reader: Task) -> bool:
    """Return whether the reader's branches name the verdict, or lead it elsewhere than they would the go-ahead."""
    counters, go_ahead = scene.state.counters, HANDLERS[scene.task.handler].go_ahead or ""
    try:
        refused = await _eval_of(scene, reader, done.output, done.eval)
        accepted = await _eval_of(scene, reader, await _as_completed(scene, done.output), go_ahead)
    except TemplateError:
        # It reads what only a later step or a good result sets, so the two cannot be compared here.
        return True
    try:
        target = next_task(reader, refused, counters)
    except FatalError:
        return False
    named = any(
        matches(refused, branch.when) and not matches(accepted, branch.when)
        for branch in reader.branches
        if branch.goto == target and (matches := TEXT_OPERATORS.get(branch.operator))
    )
    try:
        return named or target != next_task(reader, accepted, counters)
    except FatalError:
        return True


async def _eval_of(scene: Scene, reader: Task, output: Handle, verdict: str) -> str:
    if reader.eval_template is None:
        return verdict
    state = scene.state.with_result(scene.task.id, output, Handle(type="string", inline=verdict))
    return (await scene.at(state).render_data_text(reader.eval_template)).strip()


async def _as_completed(scene: Scene, output: Handle) -> Handle:
    """Return the output as it would be with the go-ahead. Only a simulation's has the verdict in it."""
    if scene.task.handler != "simulate":
        return output
    ending = (await scene.values.load(output)).data
    return await scene.values.save(Value("json", ending | {"status": Status.COMPLETED.value}))
