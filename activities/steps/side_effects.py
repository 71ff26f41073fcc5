"""The rules that keep a side effect from being made twice.

One that has succeeded stands in every further attempt at its task. One that has started and given no answer has an
unknown outcome, and nothing happens to it until an operator has said what became of it.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from ...schemas.asks import AskDetail, NoAnswer, Settlement
from ...schemas.base import Frozen
from ...schemas.contracts import Failure
from ...schemas.plan import ToolName
from ...schemas.text import clip
from ...schemas.usage import Usage
from ...schemas.values import Handle
from ..calls import claimed, name_of
from .asks import UNTIL_ANSWERED, draw_up, who_and_why
from .errors import MustAskError
from .scene import Work

WORKER_DIED = NoAnswer(message="it was interrupted while it was running, as by a lost worker or a cancel")
_CLAIM_WAIT_SECONDS = 2
_CAUSE_CHARS = 500


class ToolResult(Frozen):
    request: str
    """A digest of what the chain or the model asked for, before any edit."""
    value: Handle | None = None
    message: str | None = None
    """In place of `value` for a model's call: the digest of the tool message, so that the result is stored once."""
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
    def of(cls, work: Work, position: int | None, *, repeatable: bool) -> "CallId":
        """`position` is the call's among those of a model's reply."""
        scene, place, attempt = work.scene, work.place, work.attempt.number
        failed = None if repeatable or position is None else scene.state.first_failed
        # A chat that fails hands on its input, whose calls it may have made. To its handler they are the same calls.
        if failed and scene.pinned.tasks[failed.task].handler == "chat_completion":
            place, attempt = (failed.task, failed.visit), failed.attempt + attempt
        return cls(name_of(scene.run.lineage or scene.run.key, *place, position), attempt)

    def claim(self, request: str | None = None) -> str:
        """Name the claim. A side effect's has no `request`, so that a Reset cannot change its arguments unnoticed."""
        return name_of(self.key, self.attempt, request)


async def earlier_outcome(work: Work, call_id: CallId) -> ToolResult | NoAnswer | None:
    """Return what became of this side effect in the latest earlier attempt that reached it, unless it failed there."""
    for attempt in reversed(range(call_id.attempt)):
        name = CallId(call_id.key, attempt).claim()
        async with claimed(work.scene.values.store, work.scene.run.key, name, ToolResult) as call:
            if call.result is None and call.earlier_starts:
                return WORKER_DIED
            if call.result and _went_unanswered(call.result):
                return NoAnswer(message="an earlier attempt timed out or crashed")
            if call.result is not None:
                # That attempt has counted its time and usage.
                spent = {"seconds": 0, "usage": Usage()}
                return call.result.model_copy(update=spent) if call.result.succeeded else None
    return None


def _went_unanswered(result: ToolResult) -> bool:
    """An earlier release stored these as failures. One that an operator has declared failed has no time of its own."""
    return result.seconds > 0 and (result.timed_out or " crashed: " in (result.error or ""))


def operator_decision(work: Work, starts: int) -> Settlement | None:
    """Return the operator's decision on the present call. It holds only until the call is started once more."""
    decision = work.attempt.resolution
    return decision if decision and decision.starts == starts else None


def declared_failed(decision: Settlement) -> str:
    """Return the error of a call that an operator has declared failed."""
    cause = f"{decision.cause.message}; " if decision.cause else ""
    return f"{cause}its outcome is unknown, and it was declared failed{who_and_why(decision)}"


async def ask_operator(
    work: Work, what: ToolName | str, detail: AskDetail, key: str, cause: NoAnswer, starts: int
) -> MustAskError:
    """Create the ask on an unknown outcome, for the caller to raise."""
    why, newline, evidence = cause.message.partition("\n")
    question = (
        f"Did {what} take effect? The engine cannot tell: {why}. Its idempotency key is {key}.\n"
        f"{evidence}{newline}Run it again, take it as done with a result, or fail it?"
    )
    detail = detail.model_copy(update={"question": question})
    request = await draw_up(work, "unknown_outcome", UNTIL_ANSWERED, detail, starts=starts)
    return MustAskError(
        request.model_copy(update={"cause": cause.model_copy(update={"message": clip(why, _CAUSE_CHARS)})})
    )


async def cancelled_call(work: Work, what: ToolName | str, key: str, claim: str) -> Failure | None:
    """Describe this side effect for a cancelled run's record, if it was started and has no result."""
    store, task = work.scene.values.store, work.attempt.task
    # A worker that Temporal has given up on can still hold the claim, and so be making the call.
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(_CLAIM_WAIT_SECONDS),
            claimed(store, work.scene.run.key, claim, ToolResult) as call,
        ):
            if call.result and call.result.succeeded:
                work.warn(f'{what} in task "{task}" had finished when the run was cancelled')
            if call.result or not call.earlier_starts:
                return None
    message = f'{what} in task "{task}" gave no answer and may have taken effect; its idempotency key is {key}'
    return Failure(kind="outcome_unknown", task=task, message=message)
