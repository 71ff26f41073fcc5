"""Records the OpenTelemetry span and metrics of one model request."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from ...runtime.secrets import mask_data
from ...runtime.telemetry import current_tracer, genai, metrics_enabled
from ...runtime.telemetry.spans import conversation_attributes, open_span, span_error_type, span_messages
from .backends.base import ModelBackend
from .types import ModelReply, ModelRequest, UsageDetails

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram

# Each distinct value of a dimension adds a time series, so the run's id and the request's settings are left out.
_DIMENSIONS = (
    *(genai.OPERATION_NAME, genai.PROVIDER_NAME, genai.REQUEST_MODEL, genai.RESPONSE_MODEL),
    *(genai.SERVER_ADDRESS, genai.SERVER_PORT, genai.ERROR_TYPE),
)


@contextmanager
def model_span(
    provider: str, request: ModelRequest, backend: ModelBackend
) -> Iterator[Callable[[ModelReply, UsageDetails], None]]:
    """Trace and time a request. Call the yielded function with the reply."""
    tracer = current_tracer()
    if tracer is None and not metrics_enabled():
        yield lambda *_: None
        return
    attributes, started = (
        {**_request_attributes(provider, request), **backend.span_attributes(), **conversation_attributes()},
        time.monotonic(),
    )
    with open_span(tracer, f"{genai.CHAT} {request.model}", attributes, "CLIENT") as span:

        def record_reply(reply: ModelReply, usage: UsageDetails) -> None:
            attributes.update(_reply_attributes(reply, usage))
            span.set_attributes(attributes)
            if span.records_content:
                messages = span_messages([reply.message], finish_reason=reply.finish_reason[:100])
                span.set_attributes({genai.OUTPUT_MESSAGES: messages})

        if span.records_content:
            span.set_attributes({genai.INPUT_MESSAGES: span_messages(request.messages)})
        try:
            yield record_reply
        except BaseException as error:
            attributes[genai.ERROR_TYPE] = span_error_type(error)
            raise
        finally:
            if metrics_enabled():
                _record_metrics(attributes, time.monotonic() - started)


def _record_metrics(attributes: Mapping[str, Any], seconds: float) -> None:
    durations, tokens = _histograms()
    dimensions = {name: attributes[name] for name in _DIMENSIONS if name in attributes}
    durations.record(seconds, dimensions)
    for kind, name in (("input", genai.USAGE_INPUT_TOKENS), ("output", genai.USAGE_OUTPUT_TOKENS)):
        if name in attributes:
            tokens.record(attributes[name], dimensions | {genai.TOKEN_TYPE: kind})


@cache
def _histograms() -> tuple["Histogram", "Histogram"]:
    # Imported here so that a worker with metrics turned off starts without OpenTelemetry.
    from opentelemetry.metrics import get_meter

    histogram = get_meter("chainwright").create_histogram
    return (
        histogram(genai.OPERATION_DURATION, "s", explicit_bucket_boundaries_advisory=genai.DURATION_BUCKETS),
        histogram(genai.TOKEN_USAGE, "{token}", explicit_bucket_boundaries_advisory=genai.TOKEN_BUCKETS),
    )


def _request_attributes(provider: str, request: ModelRequest) -> dict[str, Any]:
    attributes = {
        genai.OPERATION_NAME: genai.CHAT,
        genai.PROVIDER_NAME: genai.provider_name(provider),
        genai.REQUEST_MODEL: request.model,
        genai.REQUEST_MAX_TOKENS: request.max_tokens,
        genai.REQUEST_TEMPERATURE: request.temperature,
        genai.OUTPUT_TYPE: "json" if request.schema else None,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _reply_attributes(reply: ModelReply, usage: UsageDetails) -> dict[str, Any]:
    response_id, model = mask_data([usage.response_id, reply.model])
    attributes = {
        genai.RESPONSE_ID: response_id,
        genai.RESPONSE_MODEL: model,
        genai.RESPONSE_FINISH_REASONS: reply.finish_reason and [reply.finish_reason],
        genai.USAGE_INPUT_TOKENS: reply.usage.input_tokens,
        genai.USAGE_OUTPUT_TOKENS: reply.usage.output_tokens,
        genai.USAGE_CACHE_READ_TOKENS: usage.cached_tokens,
        genai.USAGE_CACHE_WRITE_TOKENS: usage.cache_write_tokens,
        genai.USAGE_REASONING_TOKENS: usage.reasoning_tokens,
        genai.DROPPED_SETTINGS: reply.dropped,
    }
    return {name: value for name, value in attributes.items() if value}
