"""Sets up OpenTelemetry from the standard `OTEL_*` variables, unless the program has set its own providers.

OpenTelemetry is slow to import, so this module and `spans` import it only when something is traced or measured.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from ...schemas.errors import RefusedError
from . import genai
from .spans import current_tracer, metrics_enabled, open_span

if TYPE_CHECKING:
    from temporalio.client import Interceptor

_SUPPORTED_EXPORTERS = ("otlp", "console")

_log = logging.getLogger("chainwright")


def configured_exporters(signal: str = "TRACES") -> list[str]:
    """Return the names of the exporters that the environment asks for.

    The standard's default is OTLP to localhost. We send nothing without an endpoint or a named exporter, or else every
    command would warn about a collector that the user never asked for.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    named = [name.strip() for name in os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().split(",") if name.strip()]
    endpoint = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return [name for name in dict.fromkeys(named or (["otlp"] if endpoint else [])) if name != "none"]


def setup_telemetry() -> list["Interceptor"]:
    """Start the configured exporters once, and return the interceptors that carry a trace through Temporal."""
    if (names := configured_exporters()) and current_tracer() is None:
        if unknown := [name for name in names if name not in _SUPPORTED_EXPORTERS]:
            raise RefusedError(f'OTEL_TRACES_EXPORTER: "{unknown[0]}" is not supported; use otlp, console or none')
        from .export import export_traces

        export_traces(names)
    if (names := configured_exporters("METRICS")) and not metrics_enabled():
        _setup_metrics(tuple(names))
    if (tracer := current_tracer()) is None:
        return []
    from .interceptor import TracingInterceptor

    return [TracingInterceptor(tracer)]


@contextmanager
def run_start_span(name: str, run_id: str) -> Iterator[None]:
    """Open the span in which a client starts a run. It becomes the parent of the run's own span."""
    setup_telemetry()
    with open_span(current_tracer(), f"start {name}", {genai.WORKFLOW_NAME: name, genai.RUN_ID: run_id}, "PRODUCER"):
        yield


@cache
def _setup_metrics(names: tuple[str, ...]) -> None:
    for name in names:
        if name not in _SUPPORTED_EXPORTERS:
            # Only a warning, because the variable may be meant for other programs on the machine.
            _log.warning('OTEL_METRICS_EXPORTER: "%s" is not supported; use otlp, console or none', name)
    if supported := [name for name in names if name in _SUPPORTED_EXPORTERS]:
        from .export import export_metrics

        export_metrics(supported)
