"""Sends spans and metrics to a collector, in a process whose program has not set that up itself.

The SDK's `BatchSpanProcessor` and OTLP exporters do the sending. This module adds what they lack: error texts are
removed, a killed worker leaves no span without its parent, and a collector that is down neither floods the log nor
delays the exit.
"""

import atexit
import logging
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter, SpanExportResult

from ...schemas.contracts import WORKER_NOT_READY
from ...schemas.errors import RefusedError
from ..secrets import mask_secrets
from . import genai
from .spans import captures_content, span_text

_EXIT_SECONDS = 3
_RECENT_FAILURE_SECONDS = 10
_WARNING_INTERVAL_SECONDS = 60
_SCHEDULE_DELAY_MILLIS = 1_000
# Collectors refuse large requests, some from 4 MB.
_BATCH_SIZE_WITH_CONTENT = 32
_MAX_HELD_SPANS = 1_000
_INSTANCE_ID = str(uuid.uuid4())

_log = logging.getLogger("chainwright")


def export_traces(names: Sequence[str]) -> None:
    """Install a tracer provider with these exporters."""
    failures = _ExportFailures("traces")
    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    for name in names:
        # The console exporter writes to stderr, because stdout is for a run's result alone.
        exporter = (
            _otlp("trace", failures).OTLPSpanExporter() if name == "otlp" else ConsoleSpanExporter(out=sys.stderr)
        )
        provider.add_span_processor(_StepSpanProcessor(_RedactingExporter(exporter, failures)))
    trace.set_tracer_provider(provider)
    _shut_down_at_exit(provider.shutdown, failures)


def export_metrics(names: Sequence[str]) -> None:
    """Install a meter provider with these exporters."""
    failures = _ExportFailures("metrics", "; if it takes only traces, set OTEL_METRICS_EXPORTER=none")
    exporters = [
        _otlp("metric", failures).OTLPMetricExporter() if name == "otlp" else ConsoleMetricExporter(out=sys.stderr)
        for name in names
    ]
    provider = MeterProvider([*map(PeriodicExportingMetricReader, exporters)], _resource(), shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    _shut_down_at_exit(provider.shutdown, failures)


class _ExportFailures(logging.Filter):
    """Replaces the warnings that an OTLP exporter logs on every retry with one short warning a minute."""

    def __init__(self, signal: str, advice: str = "") -> None:
        super().__init__()
        self._signal, self._advice = signal, advice
        self._failed_at = self._warned_at = float("-inf")

    def is_failing(self) -> bool:
        return time.monotonic() - self._failed_at < _RECENT_FAILURE_SECONDS

    def clear(self) -> None:
        self._failed_at = float("-inf")

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        self._failed_at = time.monotonic()
        if self._failed_at - self._warned_at >= _WARNING_INTERVAL_SECONDS:
            self._warned_at = self._failed_at
            message = mask_secrets(record.getMessage())
            # The HTTP library buries the cause in several lines of its own.
            cause = found[1] if (found := re.search(r"\[Errno -?\d+\] ([\w ]+)", message)) else message
            _log.warning("the collector is not taking %s (%s)%s", self._signal, cause, self._advice)
        return False


class _StepSpanProcessor(BatchSpanProcessor):
    """Holds back the spans inside a step until the step ends, so that a kill leaves none without its parent."""

    def __init__(self, exporter: SpanExporter) -> None:
        delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else _SCHEDULE_DELAY_MILLIS
        small = captures_content() and not any(name.startswith("OTEL_BSP_MAX_") for name in os.environ)
        size = _BATCH_SIZE_WITH_CONTENT if small else None
        super().__init__(exporter, schedule_delay_millis=delay, max_export_batch_size=size)
        self._steps_lock = threading.Lock()
        self._step_of: dict[int, int] = {}
        """For each open span in a step, the id of the step's span."""
        self._held: dict[int, list[ReadableSpan]] = {}
        """For each open step, the spans that have ended in it."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        span_id = span.get_span_context().span_id
        with self._steps_lock:
            if genai.STEP_TRY in (span.attributes or ()):
                self._step_of[span_id], self._held[span_id] = span_id, []
            elif span.parent and span.parent.span_id in self._step_of:
                self._step_of[span_id] = self._step_of[span.parent.span_id]

    def on_end(self, span: ReadableSpan) -> None:
        span_id, attributes = span.context.span_id if span.context else 0, span.attributes or {}
        with self._steps_lock:
            step = self._step_of.pop(span_id, 0)
            if step != span_id and step in self._held and len(self._held[step]) < _MAX_HELD_SPANS:
                self._held[step].append(span)
                return
            held = self._held.pop(span_id, [])
        # A step that waits for a ready worker is retried every two seconds, possibly for days. One span is enough.
        if attributes.get(genai.ERROR_TYPE) == WORKER_NOT_READY and attributes.get(genai.STEP_TRY) != 1:
            return
        for each in (span, *reversed(held)):
            super().on_end(each)


class _RedactingExporter(SpanExporter):
    """Removes or masks the error texts that other libraries, such as the MCP SDK, put in their spans."""

    def __init__(self, exporter: SpanExporter, failures: _ExportFailures) -> None:
        self._exporter, self._failures = exporter, failures

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export([_redact_span(span) for span in spans])
        if result is SpanExportResult.SUCCESS:
            self._failures.clear()
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _redact_span(span: ReadableSpan) -> ReadableSpan:
    if not span.events and not span.status.description:
        return span
    description = span_text(span.status.description) if span.status.description and captures_content() else None
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=span.attributes,
        events=[Event(event.name, _redact_event(event.attributes or {}), event.timestamp) for event in span.events],
        links=span.links,
        kind=span.kind,
        status=trace.Status(span.status.status_code, description),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _redact_event(attributes: Mapping[str, Any]) -> dict[str, Any]:
    texts = attributes.keys() & {"exception.message", "exception.stacktrace"}
    kept = {name: value for name, value in attributes.items() if name not in texts}
    return kept | {name: span_text(str(attributes[name])) for name in texts if captures_content()}


def _resource() -> Resource:
    # Without an instance id, the running totals of several workers would overwrite each other.
    defaults = Resource.create({"service.name": "chainwright", "service.instance.id": _INSTANCE_ID})
    return defaults.merge(OTELResourceDetector().detect())


def _otlp(signal: str, failures: _ExportFailures) -> ModuleType:
    """Import the OTLP exporter's module for a signal and the configured protocol, and filter its log."""
    variable = f"OTEL_EXPORTER_OTLP_{signal.upper()}S_PROTOCOL"
    protocol = os.environ.get(variable) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    name = f"opentelemetry.exporter.otlp.proto.{'grpc' if protocol == 'grpc' else 'http'}.{signal}_exporter"
    try:
        module = import_module(name)
    except ImportError:
        raise RefusedError(
            "OTEL_EXPORTER_OTLP_PROTOCOL=grpc needs `pip install opentelemetry-exporter-otlp-proto-grpc`; "
            "or use http/protobuf"
        ) from None
    logging.getLogger(name).addFilter(failures)
    return module


def _shut_down_at_exit(shutdown: Callable[[], object], failures: _ExportFailures) -> None:
    """Flush at exit, with a short limit. The SDK's own hook waits up to 30 s for a collector that is down."""
    exiting = threading.Event()
    # The thread starts now, because Python 3.12 starts no thread at exit.
    sender = threading.Thread(target=lambda: exiting.wait() and shutdown(), name="telemetry shutdown", daemon=True)
    sender.start()

    def wait_for_sender() -> None:
        exiting.set()
        deadline = time.monotonic() + _EXIT_SECONDS
        while sender.is_alive() and time.monotonic() < deadline and not failures.is_failing():
            sender.join(0.01)

    atexit.register(wait_for_sender)
