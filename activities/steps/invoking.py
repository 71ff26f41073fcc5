"""One tool call. The engine repeats it only if the tool says that doing so is harmless."""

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
from ..calls import claimed, name_of
from ..tools.toolbox import ToolError, ToolSession
from .errors import FatalError
from .scene import Work

_tracer = trace.get_tracer("chainwright")


class ToolResult(Frozen):
    request: str
    """What was asked for, as a digest."""
    value: Handle | None = None
    message: str | None = None
    """In place of `value` for a model's call: the digest of the tool message, so that the result is stored once."""
    error: str | None = None
    timed_out: bool = False
    seconds: float = 0
    usage: Usage = Usage()


@dataclass(frozen=True)
class Invocation:
    tool: ToolName
    input: Any
    fingerprint: str
    """Text that differs when the input does."""
    position: int | None = None
    """Among the calls of a model's reply."""


Keep = Callable[[Value | ToolError, datetime], Awaitable[dict[str, Any]]]
"""Stores what the tool gave, and returns the fields of `ToolResult` that point to it."""


async def invoke(work: Work, invocation: Invocation, keep: Keep) -> ToolResult:
    scene, tool = work.scene, invocation.tool
    repeatable = scene.pinned.catalogue.repeatable(tool)
    request = name_of(str(tool), invocation.fingerprint)[:16]
    key = name_of(scene.run.key, *work.place, invocation.position)
    # A side effect is claimed by its place alone, so that a Reset which changes its arguments cannot slip past it.
    name = name_of(key, work.attempt.number, request if repeatable else None)

    async with claimed(scene.values.store, scene.run.key, name, ToolResult) as call:
        result = call.result
        if result is not None and result.request != request:
            raise _unknown(work, f"{tool} is due at a place where this run has already made a different call", key)
        if result is None and call.earlier_starts and not repeatable:
            raise _unknown(work, f"a worker died while {tool} was running, so it may or may not have taken effect", key)
        if result is None and work.call_seconds <= 0:
            return ToolResult(request=request, timed_out=True)
        if result is None:
            try:
                async with scene.services.toolbox.reserve(tool.provider) as session:
                    await call.start()
                    began = time.monotonic()
                    given = await _call(work, session, invocation, key)
                    seconds = round(time.monotonic() - began, 3)
            except ToolError as error:
                # The provider did not load, so nothing was called.
                return ToolResult(request=request, **await keep(error, datetime.now(UTC)))
            now, usage = datetime.now(UTC), Usage(tool_calls=1, repeated_calls=call.earlier_starts)

            async def record() -> ToolResult:
                fields = {"timed_out": True} if given is None else await keep(given, now)
                return ToolResult.model_validate({"request": request, "seconds": seconds, "usage": usage, **fields})

            result = await call.finish(record)
    work.seconds += result.seconds
    work.usage += result.usage
    return result


async def _call(work: Work, session: ToolSession, invocation: Invocation, key: str) -> Value | ToolError | None:
    """The tool's result or error; none if it ran out of time."""
    scope, tool = work.scene.task.scope, invocation.tool
    attributes = {genai.OPERATION_NAME: genai.EXECUTE_TOOL, genai.TOOL_NAME: str(tool), genai.TOOL_CALL_ID: key}
    with _tracer.start_as_current_span(f"{genai.EXECUTE_TOOL} {tool}", attributes=attributes) as span:
        try:
            async with asyncio.timeout(work.call_seconds):
                policy = scope.policies.get(tool.provider, {})
                return await session.call(tool.name, invocation.input, scope.args, key=key, policy=policy)
        except (ToolError, TimeoutError) as error:
            # Only the kind: the text may quote the tool's input.
            span.set_attribute(genai.ERROR_TYPE, type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            return ToolError(clip(str(error), limits.ERROR_CHARS)) if isinstance(error, ToolError) else None


def _unknown(work: Work, what: str, key: str) -> FatalError:
    advice = (
        f"It was not called again. Check what it did (idempotency key {key}). "
        "If repeating this tool is harmless, register it with idempotent=True"
    )
    return FatalError(work.attempt.task, f"{what}. {advice}", "outcome_unknown")
