"""The handlers that call nothing: `noop` passes its input on, and `raise_error` fails with it."""

from ...compiler.handlers import TEXTUAL
from ...schemas.plan import END
from ...schemas.values import Handle
from ..context import Done, StepContext
from ..errors import AttemptError
from .base import Handler


async def noop(ctx: StepContext) -> Done:
    return Done(ctx.step.input, "noop")


async def raise_error(ctx: StepContext) -> Done:
    value = await ctx.input("string", "int", "chat_history")
    if value.type != "chat_history":
        raise AttemptError(str(value.data))
    raise AttemptError(value.data.messages[-1].content if value.data.messages else "the conversation is empty")


async def _end_with_result(ctx: StepContext, result: Handle) -> Done:
    # The branches of a `raise_error` task are never followed otherwise, so lint has not checked them.
    return Done(result, "", goto=END)


NOOP = Handler(name="noop", run=noop, evals=("noop",))
RAISE_ERROR = Handler(
    name="raise_error",
    run=raise_error,
    accepts=TEXTUAL,
    output=frozenset(),
    evals=(),
    rejects_dead_branches=False,
    succeeds=False,
    use_result=_end_with_result,
)
