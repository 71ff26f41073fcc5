"""`Handler`: everything that the compiler and the engine know about one kind of task."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ...compiler.handlers import HandlerSpec
from ...schemas.contracts import Continue, Fail, Failure, Finish, Wait
from ...schemas.plan import Task
from ...schemas.values import Handle
from ..context import Done, StepContext, TaskContext

HandlerResult = Done | Continue | Wait | Fail | Finish
"""What a handler returns. After `Continue` or a wait, the handler runs again. It fails by raising `AttemptError`."""


async def _use_as_output(ctx: StepContext, result: Handle) -> Done:
    # An operator's result must not pass for the approval or the answer that the task was waiting for.
    evals = None if ctx.handler.success_eval else ctx.handler.evals
    return Done(result, evals[0] if evals else "noop")


@dataclass(frozen=True, kw_only=True)
class Handler(HandlerSpec):
    """Adds to a `HandlerSpec` the code that runs in a step."""

    run: Callable[[StepContext], Awaitable[HandlerResult]]
    tool_label: Callable[[TaskContext], str | None] = lambda ctx: ctx.task.handler
    """For the activity `tool`: returns the label that the Temporal UI shows, or `None` to run as a local activity."""
    on_cancel: Callable[[StepContext], Awaitable[Failure | None]] | None = None
    """Describes the side effect that a cancel interrupted in a `call_tool` activity."""
    use_result: Callable[[StepContext, Handle], Awaitable[Done]] = _use_as_output
    """Finishes a task that failed, with the result that an operator gave for it."""
    result_schema: Callable[[Task], dict[str, Any] | None] | None = None
    """Returns the JSON Schema that an operator's result must fit."""
