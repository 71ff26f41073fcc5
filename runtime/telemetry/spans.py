"""Spans around our own work. If the process does not trace, they do nothing and OpenTelemetry is not imported.

Prompts, replies, tool results and error texts go into a span only on request, masked and limited in size.
"""

import asyncio
import json
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...schemas.text import clip, valid_unicode
from ...schemas.values import Message, ToolCall
from ..secrets import mask_data, mask_secrets
from . import genai

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

TEXT_CHARS = 8_000
MESSAGES_CHARS = 32_000

current_run_id: ContextVar[str | None] = ContextVar("current_run_id", default=None)
"""The id of the run that the current activity works for."""


class SpanHandle:
    """Wraps a span. Without one, its methods do nothing."""

    def __init__(self, span: "Span | None" = None) -> None:
        self._span = span
        self.records_content = span is not None and span.is_recording() and captures_content()

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self._span is not None:
            self._span.set_attributes(attributes)

    def set_content(self, name: str, content: Any) -> None:
        """Set an attribute that holds the user's data, if the user has asked for that."""
        if self.records_content:
            self.set_attributes({name: span_text(content)})

    def fail(self, error_type: str, message: str) -> None:
        """Mark the span as failed. The message can quote a prompt or a result, so it counts as content."""
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute(genai.ERROR_TYPE, error_type)
            self._span.set_status(StatusCode.ERROR, span_text(message) if self.records_content else None)


def current_tracer() -> "Tracer | None":
    """Return our tracer, or `None` if the process has no tracer provider."""
    trace = sys.modules.get("opentelemetry.trace")
    # Another thread may be half-way through importing the module.
    if trace is None or not hasattr(trace, "use_span"):
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider.get_tracer("chainwright")


def metrics_enabled() -> bool:
    """Return whether the process has a meter provider."""
    sdk = getattr(sys.modules.get("opentelemetry.sdk.metrics"), "MeterProvider", None)
    return sdk is not None and isinstance(sys.modules["opentelemetry.metrics"].get_meter_provider(), sdk)


def trace_id() -> str:
    """Return the current trace's id as a UUID, or a random one if there is no trace."""
    current = current_tracer() and sys.modules["opentelemetry.trace"].get_current_span().get_span_context().trace_id
    return str(uuid.UUID(int=current) if current else uuid.uuid4())


@contextmanager
def open_span(
    tracer: "Tracer | None",
    name: str,
    attributes: Mapping[str, Any],
    kind: str = "INTERNAL",
    parent: "Context | None" = None,
) -> Iterator[SpanHandle]:
    """Run the block in a new span, which fails if the block raises. `kind` is the name of a `SpanKind`."""
    if tracer is None:
        yield SpanHandle()
        return
    from opentelemetry.trace import SpanKind

    with tracer.start_as_current_span(
        name, parent, SpanKind[kind], attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        handle = SpanHandle(span)
        try:
            yield handle
        except (Exception, asyncio.CancelledError) as error:
            handle.fail(span_error_type(error), str(error))
            raise


@contextmanager
def tool_span(tool: str, key: str | None, arguments: Any) -> Iterator[SpanHandle]:
    """Open the span of one tool call, whose idempotency key is `key`."""
    attributes = {genai.OPERATION_NAME: genai.EXECUTE_TOOL, genai.TOOL_NAME: tool, genai.TOOL_TYPE: "function"}
    attributes |= conversation_attributes() | ({genai.TOOL_CALL_ID: key} if key else {})
    with open_span(current_tracer(), f"{genai.EXECUTE_TOOL} {tool}", attributes) as span:
        span.set_content(genai.TOOL_CALL_ARGUMENTS, arguments)
        yield span


def span_error_type(error: BaseException) -> str:
    """Return the value of `error.type` for an exception."""
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    # A model's errors have a `kind`, and Temporal's have a `type`.
    name = getattr(error, "kind", None) or getattr(error, "type", None)
    return name if isinstance(name, str) else type(error).__name__


def conversation_attributes() -> dict[str, str]:
    """Return the attribute that ties a span to the run that the current activity works for."""
    run_id = current_run_id.get()
    return {genai.CONVERSATION_ID: run_id} if run_id else {}


def captures_content() -> bool:
    """Return whether the user has asked for prompts, replies and results in spans."""
    setting = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return setting.strip().lower() in ("true", "span_only", "span_and_event")


def span_text(data: Any) -> str:
    """Return text or JSON data as the value of an attribute: masked, clipped and valid as UTF-8."""
    text = data if isinstance(data, str) else _to_json(mask_data(data))
    # Mask first, or a secret that the clipping cuts in two would not be found.
    return valid_unicode(clip(mask_secrets(text), TEXT_CHARS))


def span_messages(messages: Sequence[Message], **fields: str) -> str:
    """Return as many of the latest messages as fit, in the JSON of the GenAI conventions, each with `fields`."""
    kept: list[dict[str, Any]] = []
    room = MESSAGES_CHARS
    for message in reversed(messages):
        entry = {"role": message.role, "parts": _message_parts(message), **fields}
        while not kept and len(_to_json([entry])) > room:
            entry["parts"].pop()
        if (room := room - len(_to_json([entry]))) < 0:
            break
        kept.append(entry)
    return valid_unicode(_to_json(kept[::-1]))


def _message_parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_call_id, "response": span_text(message.content)}]
    texts = (("reasoning", message.thinking), ("text", message.content))
    parts = [{"type": kind, "content": span_text(text)} for kind, text in texts if text]
    return parts + [_tool_call_part(call) for call in message.calls]


def _tool_call_part(call: ToolCall) -> dict[str, Any]:
    arguments: Any = span_text(call.function.arguments)
    with suppress(ValueError, RecursionError):
        arguments = mask_data(json.loads(arguments))
    return {"type": "tool_call", "id": call.id, "name": span_text(call.function.name), "arguments": arguments}


def _to_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)
