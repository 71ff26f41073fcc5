"""Models that answer from a test's script."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from ...activities.errors import FatalError
from ...activities.models.backends import Backends
from ...activities.models.errors import response_error
from ...activities.models.exchange import Metering, ModelReply, ModelRequest
from ...compiler.durations import parse_duration
from ...schemas.budget import Usage
from ...schemas.formats.chain_test import Delayed, Reply
from ...schemas.values import Conversation, FunctionCall, Message, ToolCall
from .script import CUE, as_text

OFF_SCRIPT = "the test's script has no answer"


class ScriptedBackends(Backends):
    """Every provider is there, needs no key, and is sent nothing."""

    def problem(self, provider: str) -> str | None:
        return None

    def variables(self, provider: str) -> tuple[str, ...]:
        return ()

    def cost(self, provider: str, model: str, input_tokens: int, output_tokens: int) -> float | None:
        # A chain is tested under its cost limit even where no model is set.
        return super().cost(provider, model, input_tokens, output_tokens) or 0

    @asynccontextmanager
    async def turn(self, provider: str) -> AsyncGenerator[None]:
        yield

    async def complete(
        self,
        provider: str,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        metering: Metering | None = None,
    ) -> ModelReply:
        cue = CUE.get()
        if (entry := cue.refusal) is None:
            cue.model, script = request.model, cue.script
            script.requests.append(seen := {"task": cue.task, **request_view(provider, request)})
            if not (taken := script.take(("replies",), script.case.replies, cue, "a model request", seen["text"])):
                raise FatalError(cue.task, OFF_SCRIPT)
            entry = taken[1]
            if metering and (entry.error or entry.timeout):
                metering.count(entry.usage.input_tokens, entry.usage.output_tokens)
                metering.cost = entry.usage.cost
        if entry.error and not entry.model:
            cue.refusal = entry
        return await self.deliver(entry, provider, request)

    async def deliver(self, entry: Reply, provider: str, request: ModelRequest) -> ModelReply:
        await delay(entry)
        if entry.error:
            error = response_error(entry.error.status, {}, b"")
            raise error.reworded(entry.error.message or f"{provider}/{request.model}: {error}")
        calls = tuple(
            ToolCall(
                function=FunctionCall(
                    name=call.name, arguments="{}" if call.arguments is None else as_text(call.arguments)
                )
            )
            for call in entry.tool_calls
        )
        return ModelReply(
            content="" if entry.content is None else as_text(entry.content),
            thinking=entry.thinking,
            calls=calls,
            finish_reason=entry.finish_reason or ("tool_calls" if calls else "stop"),
            model=request.model,
            usage=self._usage(entry, provider, request),
        )

    def _usage(self, entry: Reply, provider: str, request: ModelRequest) -> Usage:
        sent, written, cost = entry.usage.input_tokens, entry.usage.output_tokens, entry.usage.cost
        if cost is None:
            cost = self.cost(provider, request.model, sent, written) if sent or written else 0
        return Usage(model_calls=1, input_tokens=sent, output_tokens=written, cost=cost or 0)


async def delay(entry: Delayed) -> None:
    if entry.sleep:
        # A worker finishes its calls before it stops, so one that outlasted its test would hold up Ctrl-C.
        with suppress(TimeoutError):
            await asyncio.wait_for(CUE.get().script.stopped.wait(), parse_duration(entry.sleep) / 1e9)
    if entry.timeout:
        # As the deadline around the call would.
        raise TimeoutError


def request_view(provider: str, request: ModelRequest) -> dict[str, Any]:
    return {
        "model": request.model,
        "provider": provider,
        "temperature": request.temperature,
        "max_tokens": request.max_tokens,
        "think": request.think,
        "tools": sorted(tool.qualified for tool in request.tools),
        "messages": [_message_view(message) for message in request.messages],
        "text": "\n".join(message.content for message in request.messages),
    }


def conversation_view(data: Any) -> dict[str, Any]:
    return {"messages": [_message_view(message) for message in Conversation.model_validate(data).messages]}


def _message_view(message: Message) -> dict[str, Any]:
    """Without what differs from run to run, such as ids and times."""
    calls = [{"name": call.function.name, "arguments": call.function.arguments} for call in message.calls]
    return {"role": message.role, "content": message.content, **({"tool_calls": calls} if calls else {})}
