"""Spans around our own work. Where nothing traces they do nothing, and import nothing."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from . import genai
from .span_content import shown, wants_content
from .telemetry import current_tracer, tracing

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

current_run_id: ContextVar[str | None] = ContextVar("current_run_id", default=None)
"""The id of the run that the current activity works for."""


class Watch:
    """A span, or none."""

    def __init__(self, span: "Span | None" = None) -> None:
        self._span = span
        self.takes_content = span is not None and span.is_recording() and wants_content()

    def note(self, attributes: Mapping[str, Any]) -> None:
        if self._span is not None:
            self._span.set_attributes(attributes)

    def show(self, name: str, content: Any) -> None:
        if self.takes_content:
            self.note({name: shown(content)})

    def fail(self, kind: str, text: str) -> None:
        """An error's text can quote a prompt or a result, so it counts as content."""
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute(genai.ERROR_TYPE, kind)
            self._span.set_status(StatusCode.ERROR, shown(text) if self.takes_content else None)


_UNWATCHED = Watch()


@contextmanager
def watching(
    tracer: "Tracer | None",
    name: str,
    attributes: Mapping[str, Any],
    kind: str = "INTERNAL",
    parent: "Context | None" = None,
) -> Iterator[Watch]:
    if tracer is None:
        yield _UNWATCHED
        return
    from opentelemetry.trace import SpanKind

    with tracer.start_as_current_span(
        name, parent, SpanKind[kind], attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        watch = Watch(span)
        try:
            yield watch
        except (Exception, asyncio.CancelledError) as error:
            watch.fail(kind_of(error), str(error))
            raise


def kind_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    # A model's errors have a `kind`, and Temporal's a `type`.
    named = getattr(error, "kind", None) or getattr(error, "type", None)
    return named if isinstance(named, str) else type(error).__name__


def conversation() -> dict[str, str]:
    """The run that the current activity works for."""
    run_id = current_run_id.get()
    return {genai.CONVERSATION_ID: run_id} if run_id else {}


@contextmanager
def start_span(name: str, run_id: str) -> Iterator[None]:
    """The span in which a run is started, and which becomes the parent of the run's own."""
    tracing()
    with watching(current_tracer(), f"start {name}", {genai.WORKFLOW_NAME: name, genai.RUN_ID: run_id}, "PRODUCER"):
        yield


@contextmanager
def tool_span(tool: str, key: str | None, given: Any) -> Iterator[Watch]:
    if (tracer := current_tracer()) is None:
        yield _UNWATCHED
        return
    attributes = {genai.OPERATION_NAME: genai.EXECUTE_TOOL, genai.TOOL_NAME: tool, genai.TOOL_TYPE: "function"}
    attributes |= conversation() | ({genai.TOOL_CALL_ID: key} if key else {})
    with watching(tracer, f"{genai.EXECUTE_TOOL} {tool}", attributes) as watch:
        watch.show(genai.TOOL_CALL_ARGUMENTS, given)
        yield watch
