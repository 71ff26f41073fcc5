"""The handlers that call nothing: `noop` passes its input on, and `raise_error` fails with it."""

from typing import Any

from pydantic import Field

from ...compiler.handlers import TEXTUAL
from ...compiler.verbs import Expansion, Verb
from ...schemas.formats.short_task import ShortTask
from ...schemas.plan import END, DataTemplate
from ...schemas.values import Handle
from ..context import Done, StepContext
from ..errors import AttemptError
from .base import Handler


class SetTask(ShortTask):
    """Computes a value."""

    set: Any = Field(None, description="Computes a value: any JSON with templates. It is the task's output.")


class FailTask(ShortTask):
    """Fails the run."""

    fail: str = Field("", description="Fails the run with this message, or goes to `on_failure`.")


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


def _expand_set(task: SetTask, full: Expansion) -> None:
    full.give("with", task.set, "set")
    # A full task's `with` cannot be null or empty.
    full.fields["input_template"] = DataTemplate(shape=task.set)
    if isinstance(task.set, dict):
        full.output = {"properties": {key: {} for key in task.set}, "additionalProperties": False}


def _expand_fail(task: FailTask, full: Expansion) -> None:
    if not task.fail.strip():
        full.error("missing_message", ("fail",), "fail has no message; say why the run fails")
    full.give("prompt_template", task.fail, "fail")


NOOP = Handler(name="noop", run=noop, evals=("noop",), verb=Verb("set", SetTask, _expand_set))
RAISE_ERROR = Handler(
    name="raise_error",
    run=raise_error,
    accepts=TEXTUAL,
    output=frozenset(),
    evals=(),
    rejects_dead_branches=False,
    succeeds=False,
    use_result=_end_with_result,
    verb=Verb("fail", FailTask, _expand_fail),
)
