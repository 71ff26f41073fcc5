"""The rules that keep a side effect from being made twice.

A side effect that has succeeded is reused in every later attempt at its task. One that started and gave no answer has
an unknown outcome, and is not made again until an operator has decided.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from ...schemas.asks import AskDetail, AskResult, NoAnswer
from ...schemas.base import Frozen
from ...schemas.budget import Usage
from ...schemas.contracts import Failure, WaitForAnswer
from ...schemas.plan import ToolName
from ...schemas.text import clip
from ...schemas.values import Handle
from ..asks.create import NEVER_EXPIRES, create_ask, who_and_why
from ..context import StepContext
from ..once import claimed, stable_id

INTERRUPTED = NoAnswer(message="it was interrupted while it was running, as by a lost worker or a cancel")

_CLAIM_WAIT_SECONDS = 2
_CAUSE_CHARS = 500


class ToolCallResult(Frozen):
    """The stored result of a tool call."""

    request: str
    """A digest of what the chain or the model asked for, before any edit."""
    value: Handle | None = None
    message: str | None = None
    """For a model's call, the digest of the tool message. It replaces `value`, so that the result is stored once."""
    error: str | None = None
    timed_out: bool = False
    seconds: float = 0
    usage: Usage = Usage()
    warning: str | None = None

    @property
    def succeeded(self) -> bool:
        return self.error is None and not self.timed_out


@dataclass(frozen=True)
class CallId:
    """Identifies a tool call by its place in a run."""

    key: str
    """The idempotency key, which is the same in every attempt."""
    attempt: int

    @classmethod
    def of(cls, ctx: StepContext, position: int | None, *, repeatable: bool) -> "CallId":
        """Return the id of the step's call. `position` is its index in a model's reply, if a model asked for it."""
        visit, attempt = ctx.visit, ctx.step.number
        failed = None if repeatable or position is None else ctx.state.first_failed
        # A failed chat passes on its input, whose calls it may have made. Reuse its call ids, so that the task that
        # handles the failure does not repeat them.
        chat = failed and ctx.services.handlers[ctx.loaded.tasks[failed.task].handler]
        if failed and chat and chat.activity == "chat" and not (chat.loops or ctx.handler.loops):
            visit, attempt = (failed.task, failed.visit), failed.attempt + attempt
        return cls(stable_id(ctx.run.lineage or ctx.run.key, *visit, position), attempt)

    def claim(self, request: str | None = None) -> str:
        """Return the claim's name. A side effect's has no `request`, so that changed arguments are noticed."""
        return stable_id(self.key, self.attempt, request)


async def earlier_outcome(ctx: StepContext, call_id: CallId) -> ToolCallResult | NoAnswer | None:
    """Return this side effect's outcome in the last earlier attempt that reached it, unless it failed there."""
    for attempt in reversed(range(call_id.attempt)):
        async with claimed(ctx.values.store, ctx.run.key, CallId(call_id.key, attempt).claim(), ToolCallResult) as call:
            if call.result is None and call.earlier_starts:
                return INTERRUPTED
            if call.result and _got_no_answer(call.result):
                return NoAnswer(message="an earlier attempt timed out or crashed")
            if call.result is not None:
                # That attempt has counted the call's time and usage.
                return call.result.replace(seconds=0, usage=Usage()) if call.result.succeeded else None
    return None


def _got_no_answer(result: ToolCallResult) -> bool:
    """Recognise an unknown outcome that is stored as a failure, as in results from store format 1.

    A failure that an operator declared is told apart by having no time of its own.
    """
    return result.seconds > 0 and (result.timed_out or " crashed: " in (result.error or ""))


def operator_decision(ctx: StepContext, starts: int) -> AskResult | None:
    """Return the operator's decision on the current call. It holds only until the call is started once more."""
    decision = ctx.step.resolution
    return decision if decision and decision.starts == starts else None


def declared_failed(decision: AskResult) -> str:
    """Return the error of a call that an operator has declared failed."""
    cause = f"{decision.cause.message}; " if decision.cause else ""
    return f"{cause}its outcome is unknown, and it was declared failed{who_and_why(decision)}"


async def ask_about_outcome(
    ctx: StepContext, what: ToolName | str, detail: AskDetail, key: str, cause: NoAnswer, starts: int
) -> WaitForAnswer:
    """Ask an operator whether a side effect that gave no answer took effect."""
    why, newline, evidence = cause.message.partition("\n")
    question = (
        f"Did {what} take effect? The engine cannot tell: {why}. Its idempotency key is {key}.\n"
        f"{evidence}{newline}Run it again, take it as done with a result, or fail it?"
    )
    cause, detail = cause.replace(message=clip(why, _CAUSE_CHARS)), detail.replace(question=question)
    return await create_ask(ctx, "unknown_outcome", NEVER_EXPIRES, detail, starts=starts, cause=cause)


async def interrupted_call(ctx: StepContext, what: ToolName | str, key: str, claim: str) -> Failure | None:
    """Describe this side effect for a cancelled run's record, if it was started and has no result."""
    task = ctx.task.id
    # A worker that Temporal has timed out can still hold the claim, and so be making the call.
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(_CLAIM_WAIT_SECONDS),
            claimed(ctx.values.store, ctx.run.key, claim, ToolCallResult) as call,
        ):
            if call.result and call.result.succeeded:
                ctx.warn(f'{what} in task "{task}" had finished when the run was cancelled')
            if call.result or not call.earlier_starts:
                return None
    message = f'{what} in task "{task}" gave no answer and may have taken effect; its idempotency key is {key}'
    return Failure(kind="outcome_unknown", task=task, message=message)
