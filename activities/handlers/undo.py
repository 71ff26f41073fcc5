"""The `undo` handler, which starts the undos of a run that has failed, is blocked or is cancelled.

A visit that succeeds puts an `Undo` in its journal entry. This handler lists those that have not run. Each is then an
ordinary `tools` or `call` task, which the compiler has added to the plan, and `activities/step.py` goes from one to the
next.
"""

from datetime import UTC, datetime

from ...schemas.contracts import Finish
from ...schemas.stored import Undo
from ...schemas.values import Handle
from ..context import Done, StepContext
from ..errors import FatalError
from ..inputs import prepare_task
from ..once import stable_id
from ..repeats import lasting_visit
from ..resume import pending_undos
from .base import Handler


async def start_undos(ctx: StepContext) -> Done | Finish:
    ctx.undos = await pending_undos(ctx.values, ctx.step)
    return Done(ctx.step.input, f"{len(ctx.undos):,} to undo") if ctx.undos else Finish(None)


async def undo_of_visit(ctx: StepContext, output: Handle) -> tuple[Undo, ...]:
    """Return the undo of the visit that has succeeded with this output, if its task has one.

    The input is rendered now, because a later visit in a loop replaces the variables.
    """
    task = ctx.task
    if task.undo is None:
        return ()
    undo = Undo(id=stable_id(ctx.run.key, *ctx.visit), task=task.id, input=output, at=datetime.now(UTC))
    if ctx.step.resolution and ctx.step.resolution.kind == "repeat" and (earlier := await lasting_visit(ctx)):
        # The visit stands for an earlier one, whose undo is still due and must not run twice.
        undo = undo.replace(id=earlier.undo or undo.id)
    try:
        prepared = await prepare_task(ctx.at(ctx.state.with_result(task.id, output, None), task.undo), output)
    except FatalError as error:
        ctx.warn(f"{error}; if it is needed, an operator is asked")
        return (undo.replace(problem=f"its input could not be built: {error}"),)
    return (undo.replace(input=prepared.input),)


UNDO = Handler(name="undo", run=start_undos, in_chains=False)
