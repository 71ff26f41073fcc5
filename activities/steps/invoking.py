"""One tool call. The engine repeats it only if the tool says that doing so is harmless, or an operator does."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from ...compiler.policy_arguments import keys_of
from ...runtime import genai
from ...runtime.secrets import given_to_call, masking_note
from ...runtime.spans import Watch, tool_span
from ...runtime.stopwatch import Stopwatch
from ...schemas.asks import NoAnswer, Settlement
from ...schemas.plan import ToolName
from ...schemas.usage import Usage
from ...schemas.values import Value
from ..calls import Call, claimed, name_of
from ..tools.errors import ConnectionLostError, MissingVariableError, NoAnswerError, ToolError
from ..tools.provider import Remembering, Session
from . import simulating
from .clearance import Cleared, Denied, about_call, clear
from .errors import MustAskError, UnfitError
from .masking import masked_result
from .memories import has_forgotten, loss_of
from .scene import Work
from .side_effects import (
    WORKER_DIED,
    CallId,
    ToolResult,
    ask_operator,
    declared_failed,
    earlier_outcome,
    operator_decision,
)

_REPEATS_WITHOUT_ANSWER = 2
_OTHER_ARGUMENTS = NoAnswer(
    message="this run has made a call with other arguments at the same place, as before a Reset"
)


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
    call_id = CallId.of(work, invocation.position, repeatable=repeatable)
    name = call_id.claim(request if repeatable else None)

    async with claimed(store, run, name, ToolResult) as call:
        result, doubt = call.result, None
        if result is None and not repeatable:
            earlier = WORKER_DIED if call.earlier_starts else await earlier_outcome(work, call_id)
            result, doubt = (earlier, None) if isinstance(earlier, ToolResult) else (None, earlier)
        result = result or await _make(work, invocation, call, call_id.key, doubt)
    if result.request != request:
        async with claimed(store, run, name_of(name, request), ToolResult) as call:
            result = call.result or await _make(work, invocation, call, name_of(call_id.key, request), _OTHER_ARGUMENTS)
    if result.warning:
        work.warn(result.warning)
    work.seconds += result.seconds
    work.usage += result.usage
    return result


async def _make(
    work: Work, invocation: Invocation, call: Call[ToolResult], key: str, doubt: NoAnswer | None
) -> ToolResult:
    record = partial(_record, invocation)
    try:
        cleared = await clear(work, invocation.tool, invocation.input)
    except MustAskError:
        # Nobody is asked to approve a call that cannot be made.
        if doubt or not (why := await _why_missing(work, invocation.tool)):
            raise
        return await call.finish(lambda: record(Returned(ToolError(why))))
    if isinstance(cleared, Denied):
        # A model is told, and goes on. Whatever it then says, the run's record shows that the call was not made.
        warning = None if invocation.position is None else cleared.explanation
        return await record(Returned(Value("string", cleared.explanation)), warning, usage=Usage(denied_calls=1))
    if doubt:
        if (decision := operator_decision(work, call.earlier_starts)) is None:
            raise await _question(work, invocation.tool, cleared, key, doubt, call.earlier_starts)
        if decision.outcome != "retried":
            returned = await _as_decided(work, decision, cleared)
            settled = Usage(tool_calls=1, repeated_calls=max(call.earlier_starts - 1, 0))
            return await call.finish(lambda: record(returned, usage=settled))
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
        return await record(returned, warning, seconds=round(made.stopwatch.used, 3), usage=usage)

    return await call.finish(keep)


async def _record(
    invocation: Invocation, returned: Returned | None, warning: str | None = None, **fields: Any
) -> ToolResult:
    kept: dict[str, Any] = {"timed_out": True} if returned is None else await invocation.keep(returned)
    if returned and isinstance(returned.result, ToolError):
        kept["error"] = str(returned.result)
    kept["warning"] = "; ".join(filter(None, (warning, kept.get("warning")))) or None
    return ToolResult.model_validate({"request": invocation.request, **kept, **fields})


async def _why_missing(work: Work, tool: ToolName) -> str | None:
    """Say why a tool that the run did not list is not there now either. It may have been added since."""
    pinned = work.scene.pinned
    if pinned.catalogue.gated(tool) is not None or (pinned.pin.simulates and tool.provider == simulating.PROVIDER):
        return None
    return await work.scene.services.toolbox.why_missing(tool.provider, tool.name)


@dataclass
class _Made:
    stopwatch: Stopwatch
    result: Value | ToolError | None = None
    """None if it ran out of time."""
    repeats: int = 0
    masked: bool = False
    memory: str | None = None
    warning: str | None = None


async def _make_with_provider(work: Work, tool: ToolName, cleared: Cleared, call: Call[ToolResult], key: str) -> _Made:
    """Raises `ToolError` if the provider is not there to be called."""
    catalogue, made = work.scene.pinned.catalogue, _Made(Stopwatch(work.call_seconds))
    while True:
        try:
            async with work.scene.services.toolbox.reserve(tool.provider) as session:
                await call.start(repeatable=work.scene.pinned.catalogue.repeatable(tool))
                made.result = await _call(work, session, tool, cleared.input, key, made)
                made.memory = session.memory if isinstance(session, Remembering) else None
        except MissingVariableError as error:
            if catalogue.lists(tool.provider):
                # The run began on a worker that had it.
                raise UnfitError(str(error)) from None
            raise
        timed_out = made.result is None
        if not (timed_out or isinstance(made.result, NoAnswerError)):
            return made
        if not catalogue.repeatable(tool):
            cause = NoAnswer(message=work.out_of_time if timed_out else str(made.result), timed_out=timed_out)
            raise await _question(work, tool, cleared, key, cause, call.earlier_starts + 1)
        if not isinstance(made.result, ConnectionLostError) or made.repeats == _REPEATS_WITHOUT_ANSWER:
            return made
        made.repeats += 1


async def _question(
    work: Work, tool: ToolName, cleared: Cleared, key: str, cause: NoAnswer, starts: int
) -> MustAskError:
    return await ask_operator(work, tool, await about_call(work, tool, cleared.input, ""), key, cause, starts)


async def _as_decided(work: Work, decision: Settlement, cleared: Cleared) -> Returned | None:
    """Return what an operator says that the call came to. None means that it fails as having run out of time."""
    at = decision.vote and decision.vote.at
    if decision.outcome == "done":
        return Returned(await work.scene.values.load(decision.value) if decision.value else Value.of(None), at, cleared)
    if decision.cause and decision.cause.timed_out:
        return None
    return Returned(ToolError(declared_failed(decision)), at, cleared)


async def _call(
    work: Work, session: Session, tool: ToolName, given: Any, key: str, made: _Made
) -> Value | ToolError | None:
    """The tool's result or error; none if it ran out of time."""
    scope = work.scene.task.scope
    with tool_span(str(tool), key, given) as watch, given_to_call(given, scope.args):
        try:
            async with made.stopwatch.running():
                policy = keys_of(work.scene.policies, tool.provider, work.scene.pinned.pin.policy)
                value = await session.call(tool.name, given, scope.args, key=key, policy=policy, run=work.scene.run.key)
        except (ToolError, TimeoutError) as error:
            return _noted(watch, error if isinstance(error, ToolError) else None)
        if value.type in ("string", "json"):
            data, made.masked = await masked_result(work.scene, value.data, [given, scope.args, policy])
            value = Value(value.type, data)
        return _noted(watch, value)


def _noted(watch: Watch, result: Value | ToolError | None) -> Value | ToolError | None:
    if result is None:
        watch.fail("TimeoutError", "it ran out of time")
    elif isinstance(result, ToolError):
        watch.fail(type(result).__name__, str(result))
    elif watch.takes_content:
        watch.show(genai.TOOL_CALL_RESULT, result.as_json())
    return result
