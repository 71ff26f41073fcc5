"""Whether this process traces and measures: by the standard `OTEL_*` variables, or because its program does."""

import logging
import os
import sys
import uuid
from functools import cache
from typing import TYPE_CHECKING

from ...schemas.errors import RefusedError

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer
    from temporalio.client import Interceptor

_EXPORTERS = ("otlp", "console")

_log = logging.getLogger("chainwright")


def configured_exporters(signal: str = "TRACES") -> list[str]:
    """The exporters that the environment asks for.

    The standard's default is OTLP to localhost. Without an endpoint or a named exporter we send nothing, so that
    someone who never heard of it is not warned of a missing collector by each command.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    named = [name.strip() for name in os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().split(",") if name.strip()]
    endpoint = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return [name for name in dict.fromkeys(named or (["otlp"] if endpoint else [])) if name != "none"]


def setup_telemetry() -> list["Interceptor"]:
    """Set up what the environment asks for. Gives the interceptors that carry a trace through Temporal, if any."""
    if (names := configured_exporters()) and current_tracer() is None:
        if unknown := [name for name in names if name not in _EXPORTERS]:
            raise RefusedError(f'OTEL_TRACES_EXPORTER: "{unknown[0]}" is not supported; use otlp, console or none')
        from .export import export_traces

        export_traces(names)
    if (names := configured_exporters("METRICS")) and not metrics_enabled():
        _export_metrics(tuple(names))
    if (tracer := current_tracer()) is None:
        return []
    from .interceptor import TracingInterceptor

    return [TracingInterceptor(tracer)]


def current_tracer() -> "Tracer | None":
    trace = sys.modules.get("opentelemetry.trace")
    # Another thread may be half-way through importing it.
    if trace is None or not hasattr(trace, "use_span"):
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider.get_tracer("chainwright")


def metrics_enabled() -> bool:
    """Whether metrics go anywhere."""
    sdk = getattr(sys.modules.get("opentelemetry.sdk.metrics"), "MeterProvider", None)
    return sdk is not None and isinstance(sys.modules["opentelemetry.metrics"].get_meter_provider(), sdk)


def trace_id() -> str:
    """The current trace's id as a UUID, or a random one where nothing traces."""
    traces = current_tracer() is not None
    current = sys.modules["opentelemetry.trace"].get_current_span().get_span_context().trace_id if traces else 0
    return str(uuid.UUID(int=current) if current else uuid.uuid4())


@cache
def _export_metrics(names: tuple[str, ...]) -> None:
    # Only a warning: the variable may be meant for other programs on the machine.
    for name in (name for name in names if name not in _EXPORTERS):
        _log.warning('OTEL_METRICS_EXPORTER: "%s" is not supported; use otlp, console or none', name)
    if known := [name for name in names if name in _EXPORTERS]:
        from .export import export_metrics

        export_metrics(known)
