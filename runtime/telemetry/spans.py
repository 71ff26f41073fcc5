"""Prompts, replies and tool results as a span may hold them: on request only, masked, and bounded."""

import asyncio
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...schemas.text import clip, valid_unicode
from ...schemas.values import Message, ToolCall
from ..secrets import mask_data, mask_secrets
from . import current_tracer, genai, setup_telemetry

TEXT_CHARS = 8_000
MESSAGES_CHARS = 32_000


def captures_content() -> bool:
    asked = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return asked.strip().lower() in ("true", "span_only", "span_and_event")


def span_text(data: Any) -> str:
    text = data if isinstance(data, str) else _json(mask_data(data))
    # Masked first, or a secret that the cut divides would not be found.
    return valid_unicode(clip(mask_secrets(text), TEXT_CHARS))


def span_messages(messages: Sequence[Message], **more: str) -> str:
    """The conventions' JSON for as many of the latest messages as fit."""
    kept: list[dict[str, Any]] = []
    room = MESSAGES_CHARS
    for message in reversed(messages):
        entry = {"role": message.role, "parts": _parts(message), **more}
        while not kept and len(_json([entry])) > room:
            entry["parts"].pop()
        if (room := room - len(_json([entry]))) < 0:
            break
        kept.append(entry)
    return valid_unicode(_json(kept[::-1]))


def _parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_call_id, "response": span_text(message.content)}]
    texts = (("reasoning", message.thinking), ("text", message.content))
    return [*({"type": kind, "content": span_text(text)} for kind, text in texts if text), *map(_call, message.calls)]


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: Any = span_text(call.function.arguments)
    with suppress(ValueError, RecursionError):
        arguments = mask_data(json.loads(arguments))
    return {"type": "tool_call", "id": call.id, "name": span_text(call.function.name), "arguments": arguments}


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

current_run_id: ContextVar[str | None] = ContextVar("current_run_id", default=None)
"""The id of the run that the current activity works for."""


class SpanHandle:
    """A span, or none."""

    def __init__(self, span: "Span | None" = None) -> None:
        self._span = span
        self.records_content = span is not None and span.is_recording() and captures_content()

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self._span is not None:
            self._span.set_attributes(attributes)

    def set_content(self, name: str, content: Any) -> None:
        if self.records_content:
            self.set_attributes({name: span_text(content)})

    def fail(self, kind: str, text: str) -> None:
        """An error's text can quote a prompt or a result, so it counts as content."""
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute(genai.ERROR_TYPE, kind)
            self._span.set_status(StatusCode.ERROR, span_text(text) if self.records_content else None)


_UNWATCHED = SpanHandle()


@contextmanager
def open_span(
    tracer: "Tracer | None",
    name: str,
    attributes: Mapping[str, Any],
    kind: str = "INTERNAL",
    parent: "Context | None" = None,
) -> Iterator[SpanHandle]:
    if tracer is None:
        yield _UNWATCHED
        return
    from opentelemetry.trace import SpanKind

    with tracer.start_as_current_span(
        name, parent, SpanKind[kind], attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        watch = SpanHandle(span)
        try:
            yield watch
        except (Exception, asyncio.CancelledError) as error:
            watch.fail(span_error_type(error), str(error))
            raise


def span_error_type(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    # A model's errors have a `kind`, and Temporal's a `type`.
    named = getattr(error, "kind", None) or getattr(error, "type", None)
    return named if isinstance(named, str) else type(error).__name__


def conversation_attributes() -> dict[str, str]:
    """The run that the current activity works for."""
    run_id = current_run_id.get()
    return {genai.CONVERSATION_ID: run_id} if run_id else {}


@contextmanager
def run_start_span(name: str, run_id: str) -> Iterator[None]:
    """The span in which a run is started, and which becomes the parent of the run's own."""
    setup_telemetry()
    with open_span(current_tracer(), f"start {name}", {genai.WORKFLOW_NAME: name, genai.RUN_ID: run_id}, "PRODUCER"):
        yield


@contextmanager
def tool_span(tool: str, key: str | None, given: Any) -> Iterator[SpanHandle]:
    if (tracer := current_tracer()) is None:
        yield _UNWATCHED
        return
    attributes = {genai.OPERATION_NAME: genai.EXECUTE_TOOL, genai.TOOL_NAME: tool, genai.TOOL_TYPE: "function"}
    attributes |= conversation_attributes() | ({genai.TOOL_CALL_ID: key} if key else {})
    with open_span(tracer, f"{genai.EXECUTE_TOOL} {tool}", attributes) as watch:
        watch.set_content(genai.TOOL_CALL_ARGUMENTS, given)
        yield watch
