"""One tool call. The engine repeats it only if the tool says that doing so is harmless, or an operator does."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from ...runtime import genai
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.plan import ToolName
from ...schemas.text import clip
from ...schemas.usage import Usage
from ...schemas.values import Handle, Value
from ..calls import Call, claimed, name_of
from ..tools.provider import Session
from ..tools.toolbox import ToolError
from . import simulating
from .asks import UNTIL_ANSWERED, draw_up, who_and_why
from .clearance import Cleared, Denied, about_call, clear
from .errors import MustAskError
from .scene import Work

_tracer = trace.get_tracer("chainwright")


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


@dataclass(frozen=True)
class Returned:
    """What a call came to."""

    result: Value | ToolError
    at: datetime | None = None
    """None if no tool ran."""
    cleared: Cleared | None = None


@dataclass(frozen=True)
class Invocation:
    tool: ToolName
    input: Any
    fingerprint: str
    """Text that differs when the input does."""
    keep: Callable[[Returned], Awaitable[dict[str, Any]]]
    """Stores what was returned, and gives the fields of `ToolResult` that point to it."""
    position: int | None = None
    """Among the calls of a model's reply."""

    @property
    def request(self) -> str:
        return name_of(str(self.tool), self.fingerprint)[:16]


async def invoke(work: Work, invocation: Invocation) -> ToolResult:
    store, run, request = work.scene.values.store, work.scene.run.key, invocation.request
    repeatable = work.scene.pinned.catalogue.repeatable(invocation.tool)
    place = work.place if repeatable else _first_place(work, invocation)
    key = name_of(work.scene.run.lineage or run, *place, invocation.position)
    # A side effect is claimed by its place alone, so that a Reset which changes its arguments cannot slip past it.
    name = name_of(key, work.attempt.number, request if repeatable else None)

    async with claimed(store, run, name, ToolResult) as call:
        doubt = None if repeatable or not call.earlier_starts else "a worker died while it was running"
        result = call.result or await _make(work, invocation, call, key, doubt)
    if result.request != request:
        async with claimed(store, run, name_of(name, request), ToolResult) as call:
            doubt = "this run has made a call with other arguments at the same place, as before a Reset"
            result = call.result or await _make(work, invocation, call, name_of(key, request), doubt)
    work.seconds += result.seconds
    work.usage += result.usage
    return result


def _first_place(work: Work, invocation: Invocation) -> tuple[str, int]:
    """A chat that fails hands on its input, whose calls it may have made. To its handler they are the same calls."""
    failed = work.scene.state.first_failed
    if failed and invocation.position is not None and work.scene.pinned.tasks[failed[0]].handler == "chat_completion":
        return failed
    return work.place


async def _make(work: Work, invocation: Invocation, call: Call[ToolResult], key: str, doubt: str | None) -> ToolResult:
    async def record(returned: Returned | None, **fields: Any) -> ToolResult:
        kept = {"timed_out": True} if returned is None else await invocation.keep(returned)
        return ToolResult.model_validate({"request": invocation.request, **kept, **fields})

    cleared = await clear(work, invocation.tool, invocation.input)
    if isinstance(cleared, Denied):
        return await record(Returned(Value("string", cleared.explanation)), usage=Usage(denied_calls=1))
    if doubt and (word := await _operators_word(work, invocation.tool, cleared, call, key, doubt)):
        settled = Usage(tool_calls=1, repeated_calls=max(call.earlier_starts - 1, 0))
        return await call.finish(lambda: record(word, usage=settled))
    if work.call_seconds <= 0:
        return await record(None)
    if work.scene.pinned.pin.simulates and invocation.tool.provider == simulating.PROVIDER:
        ending = await simulating.call_simulation(work, invocation.tool, cleared.input, key)
        return await call.finish(
            lambda: record(Returned(ending, datetime.now(UTC), cleared), usage=Usage(tool_calls=1))
        )
    try:
        async with work.scene.services.toolbox.reserve(invocation.tool.provider) as session:
            await call.start()
            began = time.monotonic()
            given = await _call(work, session, invocation.tool, cleared.input, key)
            seconds = round(time.monotonic() - began, 3)
    except ToolError as error:
        # The provider did not load, so nothing was called. It is stored all the same: a later attempt may make the
        # call, and after a Reset this one must not make it too.
        failed = Returned(error)
        return await call.finish(lambda: record(failed))
    returned = None if given is None else Returned(given, datetime.now(UTC), cleared)
    usage = Usage(tool_calls=1, repeated_calls=call.earlier_starts)
    return await call.finish(lambda: record(returned, seconds=seconds, usage=usage))


async def _operators_word(
    work: Work, tool: ToolName, cleared: Cleared, call: Call[ToolResult], key: str, doubt: str
) -> Returned | None:
    """What an operator says the call returned; none if they say to make it again."""
    word = work.attempt.resolution
    # An order to run it again is good for one start. If that worker dies too, the question is a new one.
    if word is None or word.starts != call.earlier_starts:
        question = (
            f"Did {tool} take effect? The engine cannot tell: {doubt}. Its idempotency key is {key}.\n"
            "Run it again, take it as done with a result, or fail it?"
        )
        detail = await about_call(work, tool, cleared.input, question)
        raise MustAskError(await draw_up(work, "unknown_outcome", UNTIL_ANSWERED, detail, starts=call.earlier_starts))
    if word.outcome == "retried":
        return None
    at = word.vote and word.vote.at
    if word.outcome == "failed":
        return Returned(
            ToolError(f"its outcome is unknown, and it was declared failed{who_and_why(word)}"), at, cleared
        )
    return Returned(await work.scene.values.load(word.value) if word.value else Value.of(None), at, cleared)


async def _call(work: Work, session: Session, tool: ToolName, given: Any, key: str) -> Value | ToolError | None:
    """The tool's result or error; none if it ran out of time."""
    scope = work.scene.task.scope
    attributes = {genai.OPERATION_NAME: genai.EXECUTE_TOOL, genai.TOOL_NAME: str(tool), genai.TOOL_CALL_ID: key}
    with _tracer.start_as_current_span(f"{genai.EXECUTE_TOOL} {tool}", attributes=attributes) as span:
        try:
            async with asyncio.timeout(work.call_seconds):
                policy = scope.policies.get(tool.provider, {})
                return await session.call(tool.name, given, scope.args, key=key, policy=policy, run=work.scene.run.key)
        except (ToolError, TimeoutError) as error:
            # Only the kind: the text may quote the tool's input.
            span.set_attribute(genai.ERROR_TYPE, type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            return ToolError(clip(str(error), limits.ERROR_CHARS)) if isinstance(error, ToolError) else None
