"""Getting spans and metrics to a collector, in a process whose program has not set that up itself."""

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
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter, SpanExportResult

from ...schemas.contracts import WORKER_NOT_READY
from ...schemas.errors import RefusedError
from ..secrets import mask_secrets
from . import genai
from .spans import captures_content, span_text

_EXIT_SECONDS = 3
_RETRYING_SECONDS = 10
_COMPLAIN_EVERY_SECONDS = 60
_DELAY_MILLIS = 1_000
# Collectors refuse large requests, some from 4 MB.
_BATCH_WITH_CONTENT = 32
_HELD_SPANS = 1_000

_log = logging.getLogger("chainwright")
_INSTANCE = str(uuid.uuid4())


def export_traces(names: Sequence[str]) -> None:
    trouble = _Trouble("traces", "")
    # Standard output is for a run's result alone.
    exporters = [
        ConsoleSpanExporter(out=sys.stderr) if name == "console" else _otlp("trace", trouble).OTLPSpanExporter()
        for name in names
    ]
    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(_Families(_Discreet(exporter, trouble)))
    trace.set_tracer_provider(provider)
    _send_at_exit(provider.shutdown, trouble)


def export_metrics(names: Sequence[str]) -> None:
    trouble = _Trouble("metrics", "; if it takes only traces, set OTEL_METRICS_EXPORTER=none")
    exporters = [
        ConsoleMetricExporter(out=sys.stderr) if name == "console" else _otlp("metric", trouble).OTLPMetricExporter()
        for name in names
    ]
    readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
    provider = MeterProvider(readers, _resource(), shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    _send_at_exit(provider.shutdown, trouble)


def _resource() -> Resource:
    # Without an instance id, the running totals of several workers would overwrite each other.
    ours = Resource.create({"service.name": "chainwright", "service.instance.id": _INSTANCE})
    return ours.merge(OTELResourceDetector().detect())


class _Trouble(logging.Filter):
    """Hears an exporter's complaints, which come with each retry, and passes on one a minute."""

    def __init__(self, signal: str, advice: str) -> None:
        super().__init__()
        self.at: float | None = None
        self._signal, self._advice = signal, advice
        self._told: float | None = None

    @property
    def is_fresh(self) -> bool:
        return self.at is not None and time.monotonic() - self.at < _RETRYING_SECONDS

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        self.at = time.monotonic()
        if self._told is None or self.at - self._told >= _COMPLAIN_EVERY_SECONDS:
            self._told = self.at
            said = mask_secrets(record.getMessage())
            # The HTTP library buries the cause in several lines of its own.
            said = cause[1] if (cause := re.search(r"\[Errno -?\d+\] ([\w ]+)", said)) else said
            _log.warning("the collector is not taking %s (%s)%s", self._signal, said, self._advice)
        return False


def _otlp(signal: str, trouble: _Trouble) -> ModuleType:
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
    logging.getLogger(name).addFilter(trouble)
    return module


def _send_at_exit(shutdown: Callable[[], object], trouble: _Trouble) -> None:
    """The SDK's own hook would wait up to 30 s for a collector that is down."""
    leaving = threading.Event()
    # Started now, since Python 3.12 starts no thread at exit.
    sender = threading.Thread(target=lambda: leaving.wait() and shutdown(), name="last telemetry", daemon=True)
    sender.start()

    def leave() -> None:
        leaving.set()
        began = time.monotonic()
        while sender.is_alive() and time.monotonic() - began < _EXIT_SECONDS and not trouble.is_fresh:
            sender.join(0.01)

    atexit.register(leave)


class _Families(SpanProcessor):
    """Batches spans so that a kill leaves none without its parent."""

    def __init__(self, exporter: SpanExporter) -> None:
        delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else _DELAY_MILLIS
        small = captures_content() and not any(name.startswith("OTEL_BSP_MAX_") for name in os.environ)
        self._batch = BatchSpanProcessor(
            exporter, schedule_delay_millis=delay, max_export_batch_size=_BATCH_WITH_CONTENT if small else None
        )
        self._lock = threading.Lock()
        self._step_of: dict[int, int] = {}
        """For each open span in a step, that step."""
        self._held: dict[int, list[ReadableSpan]] = {}
        """For each open step, the spans that have ended in it."""
        self._urgent = threading.Event()
        threading.Thread(target=self._hurry, name="urgent spans", daemon=True).start()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        own = _id_of(span)
        with self._lock:
            if genai.STEP_TRY in (span.attributes or ()):
                self._step_of[own], self._held[own] = own, []
            elif span.parent and span.parent.span_id in self._step_of:
                self._step_of[own] = self._step_of[span.parent.span_id]

    def on_end(self, span: ReadableSpan) -> None:
        own, attributes = _id_of(span), span.attributes or {}
        with self._lock:
            step = self._step_of.pop(own, 0)
            if step != own and step in self._held and len(self._held[step]) < _HELD_SPANS:
                self._held[step].append(span)
                return
            held = self._held.pop(own, [])
        # A run that waits for a fit worker is tried every two seconds, for days.
        if attributes.get(genai.ERROR_TYPE) == WORKER_NOT_READY and attributes.get(genai.STEP_TRY) != 1:
            return
        for each in (span, *reversed(held)):
            self._batch.on_end(each)
        # Other processes have sent, or soon will, the children of a run and of its start.
        if genai.WORKFLOW_NAME in attributes:
            self._urgent.set()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._batch.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._batch.shutdown()

    def _hurry(self) -> None:
        while self._urgent.wait():
            self._urgent.clear()
            self._batch.force_flush()


def _id_of(span: ReadableSpan) -> int:
    return span.context.span_id if span.context else 0


class _Discreet(SpanExporter):
    """Other libraries, such as the MCP SDK, put error texts in their spans, and those can quote anything."""

    def __init__(self, exporter: SpanExporter, trouble: _Trouble) -> None:
        self._exporter, self._trouble = exporter, trouble

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export([_without_error_text(span) for span in spans])
        if result is SpanExportResult.SUCCESS:
            self._trouble.at = None
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _without_error_text(span: ReadableSpan) -> ReadableSpan:
    if not span.events and not span.status.description:
        return span
    description = span_text(span.status.description) if span.status.description and captures_content() else None
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=span.attributes,
        events=[Event(event.name, _of_event(event.attributes or {}), event.timestamp) for event in span.events],
        links=span.links,
        kind=span.kind,
        status=trace.Status(span.status.status_code, description),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _of_event(attributes: Mapping[str, Any]) -> dict[str, Any]:
    texts = ("exception.message", "exception.stacktrace")
    kept = {name: value for name, value in attributes.items() if name not in texts}
    return kept | {
        name: span_text(str(attributes[name])) for name in texts if name in attributes and captures_content()
    }
