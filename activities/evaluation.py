"""Stops a run of `chainwright eval` where it would have a side effect, ask a person or wait for an event.

The run does not go on with a denial or a made-up result, because its output would then say nothing about the chain.
"""

from fnmatch import fnmatchcase

from ..schemas.contracts import Fail, Failure, WaitForAnswer
from .context import StepContext
from .errors import StopError


def is_allowed(ctx: StepContext, tool: str) -> bool:
    """Return whether the run is part of an evaluation whose `--allow-tool` names this tool."""
    rules = ctx.pin.evaluation
    return rules is not None and any(fnmatchcase(tool, pattern) for pattern in rules.allowed_tools)


def refuse(ctx: StepContext, what: str) -> None:
    """Stop the run if it is part of an evaluation. `what` is the thing that an evaluation does not do."""
    if ctx.pin.evaluation:
        raise StopError(f"an evaluation does not {what}", "evaluation")


def refuse_unless_allowed(ctx: StepContext, tool: str) -> None:
    """Stop an evaluation's run before it calls a tool that may have side effects."""
    if not is_allowed(ctx, tool):
        refuse(ctx, f"call {tool}, which is not marked as read-only; `--allow-tool {tool}` allows it")


def instead_of_asking(wait: WaitForAnswer) -> Fail:
    """Return the failure that ends an evaluation's run before its ask opens, so that nobody is notified."""
    message = f'task "{wait.ask.task}": an evaluation does not ask a person: {wait.ask.question}'
    return Fail(Failure(kind="evaluation", task=wait.ask.task, message=message))
