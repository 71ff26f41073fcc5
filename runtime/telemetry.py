"""OpenTelemetry tracing, switched on by the standard `OTEL_*` variables."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from temporalio.client import Interceptor

from ..schemas.errors import RefusedError
from . import genai

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter


def exporters() -> list[str]:
    """The exporters that the environment asks for.

    The standard's default is OTLP to localhost. Without an endpoint or a named exporter we trace nothing, so that
    someone who never heard of it does not wait for a collector at the end of each command.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    named = [name.strip() for name in os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",") if name.strip()]
    endpoint = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return [name for name in named or (["otlp"] if endpoint else []) if name != "none"]


def tracing() -> list[Interceptor]:
    """The interceptors that carry a trace through Temporal; none if this process does not trace."""
    if exporters():
        _install_provider()
    elif not _has_provider():
        return []
    from temporalio.contrib.opentelemetry import TracingInterceptor

    return [TracingInterceptor()]


@contextmanager
def run_span(name: str) -> Iterator[None]:
    """The span in which a run is started, if this process traces."""
    if not tracing():
        yield
        return
    from opentelemetry import trace

    attributes = {genai.OPERATION_NAME: genai.INVOKE_WORKFLOW, genai.WORKFLOW_NAME: name}
    tracer, span = trace.get_tracer("chainwright"), f"{genai.INVOKE_WORKFLOW} {name}"
    # A refusal can quote the input.
    with tracer.start_as_current_span(
        span, attributes=attributes, record_exception=False, set_status_on_exception=False
    ):
        yield


def trace_id() -> str:
    """The current trace's id as a UUID, or a random one where nothing traces."""
    trace = sys.modules.get("opentelemetry.trace")
    current = trace.get_current_span().get_span_context().trace_id if trace else 0
    return str(uuid.UUID(int=current) if current else uuid.uuid4())


def _has_provider() -> bool:
    """Whether tracing is set up already, as by a program that uses the client."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@cache
def _install_provider() -> None:
    if _has_provider():
        return
    from opentelemetry import trace
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "chainwright"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    for name in exporters():
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    trace.set_tracer_provider(provider)


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        # Standard output is for a run's result alone.
        return ConsoleSpanExporter(out=sys.stderr)
    if name != "otlp":
        raise RefusedError(f'OTEL_TRACES_EXPORTER: "{name}" is not supported; use otlp, console or none')
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    try:
        module = import_module(
            f"opentelemetry.exporter.otlp.proto.{'grpc' if protocol == 'grpc' else 'http'}.trace_exporter"
        )
    except ImportError:
        raise RefusedError(
            "OTEL_EXPORTER_OTLP_PROTOCOL=grpc needs `pip install opentelemetry-exporter-otlp-proto-grpc`; "
            "or use http/protobuf"
        ) from None
    return module.OTLPSpanExporter()
