"""One tool call. The engine repeats it only if the tool says that doing so is harmless, or an operator does."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ...compiler.policy_arguments import keys_of
from ...runtime import genai
from ...runtime.secrets import mask_data, masking_note
from ...runtime.spans import Watch, tool_span
from ...schemas.base import Frozen
from ...schemas.plan import ToolName
from ...schemas.usage import Usage
from ...schemas.values import Handle, Value
from ..calls import Call, claimed, name_of
from ..tools.errors import MissingVariableError, NoAnswerError, ToolError
from ..tools.provider import Remembering, Session
from . import simulating
from .asks import UNTIL_ANSWERED, draw_up, who_and_why
from .clearance import Cleared, Denied, about_call, clear
from .errors import MustAskError, UnfitError
from .memories import has_forgotten, loss_of
from .scene import Work

_REPEATS_WITHOUT_ANSWER = 2
_SMALL_RESULT_CHARS = 64 * 1024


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


@dataclass(frozen=True)
class Returned:
    """What a call came to."""

    result: Value | ToolError
    at: datetime | None = None
    """None if no tool ran."""
    cleared: Cleared | None = None
    warning: str | None = None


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
    if result.warning:
        work.warn(result.warning)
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
        # The task has run by now, in a span of its own.
        with tool_span(str(invocation.tool), key, cleared.input) as watch:
            _noted(watch, ending)
        return await call.finish(
            lambda: record(Returned(ending, datetime.now(UTC), cleared), usage=Usage(tool_calls=1))
        )
    try:
        made = await _make_with_provider(work, invocation.tool, cleared, call, key)
    except ToolError as error:
        # The provider did not load, so nothing was called. It is stored all the same: a later attempt may make the
        # call, and after a Reset this one must not make it too.
        failed = Returned(error)
        return await call.finish(lambda: record(failed))
    usage = Usage(tool_calls=1, repeated_calls=call.earlier_starts + made.repeats)
    now = datetime.now(UTC)

    async def keep() -> ToolResult:
        if made.memory and not made.warning:
            store, provider = work.scene.values.store, invocation.tool.provider
            forgotten = await has_forgotten(store, work.scene.run.key, provider, made.memory)
            made.warning = loss_of(provider) if forgotten else None
        returned = None if made.result is None else Returned(made.result, now, cleared, made.warning)
        notes = (made.warning, masking_note(f"a result of {invocation.tool}") if made.masked else None)
        warning = "; ".join(filter(None, notes)) or None
        return await record(returned, seconds=round(made.seconds, 3), usage=usage, warning=warning)

    return await call.finish(keep)


@dataclass
class _Made:
    result: Value | ToolError | None = None
    """None if it ran out of time."""
    seconds: float = 0
    repeats: int = 0
    masked: bool = False
    memory: str | None = None
    warning: str | None = None


async def _make_with_provider(work: Work, tool: ToolName, cleared: Cleared, call: Call[ToolResult], key: str) -> _Made:
    """Raises `ToolError` if the provider is not there to be called."""
    catalogue, made = work.scene.pinned.catalogue, _Made()
    while True:
        try:
            async with work.scene.services.toolbox.reserve(tool.provider) as session:
                await call.start(repeatable=work.scene.pinned.catalogue.repeatable(tool))
                began = time.monotonic()
                made.result = await _call(work, session, tool, cleared.input, key, made)
                made.seconds += time.monotonic() - began
                made.memory = session.memory if isinstance(session, Remembering) else None
        except MissingVariableError as error:
            if catalogue.lists(tool.provider):
                # The run began on a worker that had it.
                raise UnfitError(str(error)) from None
            raise
        if not isinstance(made.result, NoAnswerError):
            return made
        if not catalogue.repeatable(tool):
            raise await _question(work, tool, cleared, key, str(made.result), call.earlier_starts + 1)
        if made.repeats == _REPEATS_WITHOUT_ANSWER:
            return made
        made.repeats += 1


async def _question(work: Work, tool: ToolName, cleared: Cleared, key: str, doubt: str, starts: int) -> MustAskError:
    why, newline, evidence = doubt.partition("\n")
    question = (
        f"Did {tool} take effect? The engine cannot tell: {why}. Its idempotency key is {key}.\n"
        f"{evidence}{newline}Run it again, take it as done with a result, or fail it?"
    )
    detail = await about_call(work, tool, cleared.input, question)
    return MustAskError(await draw_up(work, "unknown_outcome", UNTIL_ANSWERED, detail, starts=starts))


async def _operators_word(
    work: Work, tool: ToolName, cleared: Cleared, call: Call[ToolResult], key: str, doubt: str
) -> Returned | None:
    """What an operator says the call returned; none if they say to make it again."""
    word = work.attempt.resolution
    # An order to run it again is good for one start. If that worker dies too, the question is a new one.
    if word is None or word.starts != call.earlier_starts:
        raise await _question(work, tool, cleared, key, doubt, call.earlier_starts)
    if word.outcome == "retried":
        return None
    at = word.vote and word.vote.at
    if word.outcome == "failed":
        return Returned(
            ToolError(f"its outcome is unknown, and it was declared failed{who_and_why(word)}"), at, cleared
        )
    return Returned(await work.scene.values.load(word.value) if word.value else Value.of(None), at, cleared)


async def _call(
    work: Work, session: Session, tool: ToolName, given: Any, key: str, made: _Made
) -> Value | ToolError | None:
    """The tool's result or error; none if it ran out of time."""
    scope = work.scene.task.scope
    with tool_span(str(tool), key, given) as watch:
        try:
            async with asyncio.timeout(work.call_seconds - made.seconds):
                policy = keys_of(scope.policies, tool.provider, work.scene.pinned.pin.policy)
                value = await session.call(tool.name, given, scope.args, key=key, policy=policy, run=work.scene.run.key)
        except (ToolError, TimeoutError) as error:
            return _noted(watch, error if isinstance(error, ToolError) else None)
        masked = await _masked(value)
        made.masked = masked.data is not value.data and masked.data != value.data
        return _noted(watch, masked)


async def _masked(value: Value) -> Value:
    if value.type not in ("string", "json"):
        return value
    small = isinstance(value.data, str) and len(value.data) <= _SMALL_RESULT_CHARS
    return Value(value.type, mask_data(value.data) if small else await asyncio.to_thread(mask_data, value.data))


def _noted(watch: Watch, result: Value | ToolError | None) -> Value | ToolError | None:
    if result is None:
        watch.fail("TimeoutError", "it ran out of time")
    elif isinstance(result, ToolError):
        watch.fail(type(result).__name__, str(result))
    elif watch.takes_content:
        watch.show(genai.TOOL_CALL_RESULT, result.as_json())
    return result
