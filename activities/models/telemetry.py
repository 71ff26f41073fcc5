"""The span and the metrics of one request to a model."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from ...runtime import genai
from ...runtime.secrets import mask_data
from ...runtime.telemetry import current_tracer, metrics_enabled
from ...runtime.telemetry.spans import conversation_attributes, open_span, span_error_type, span_messages
from .types import ModelReply, ModelRequest, UsageDetails

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram
    from opentelemetry.trace import TracerProvider

# Each further value of one of these is a further time series, so the run and the settings are not among them.
_DIMENSIONS = (
    *(genai.OPERATION_NAME, genai.PROVIDER_NAME, genai.REQUEST_MODEL, genai.RESPONSE_MODEL),
    *(genai.SERVER_ADDRESS, genai.SERVER_PORT, genai.ERROR_TYPE),
)


@contextmanager
def observed(
    provider: str, request: ModelRequest, server: Callable[[], Mapping[str, Any]], tracers: "TracerProvider | None"
) -> Iterator[Callable[[ModelReply, UsageDetails], None]]:
    """Gives the function to call with the reply."""
    tracer = tracers.get_tracer("chainwright") if tracers else current_tracer()
    if tracer is None and not metrics_enabled():
        yield lambda *_: None
        return
    attributes, began = {**_of_request(provider, request), **server(), **conversation_attributes()}, time.monotonic()
    with open_span(tracer, f"{genai.CHAT} {request.model}", attributes, "CLIENT") as watch:

        def replied(reply: ModelReply, metering: UsageDetails) -> None:
            attributes.update(_of_reply(reply, metering))
            watch.set_attributes(attributes)
            if watch.records_content:
                said = span_messages([reply.message], finish_reason=reply.finish_reason[:100])
                watch.set_attributes({genai.OUTPUT_MESSAGES: said})

        if watch.records_content:
            watch.set_attributes({genai.INPUT_MESSAGES: span_messages(request.messages)})
        try:
            yield replied
        except BaseException as error:
            attributes[genai.ERROR_TYPE] = span_error_type(error)
            raise
        finally:
            if metrics_enabled():
                _measure(attributes, time.monotonic() - began)


def _measure(attributes: Mapping[str, Any], seconds: float) -> None:
    durations, tokens = _histograms()
    dimensions = {name: attributes[name] for name in _DIMENSIONS if name in attributes}
    durations.record(seconds, dimensions)
    for kind, name in (("input", genai.USAGE_INPUT_TOKENS), ("output", genai.USAGE_OUTPUT_TOKENS)):
        if name in attributes:
            tokens.record(attributes[name], dimensions | {genai.TOKEN_TYPE: kind})


@cache
def _histograms() -> tuple["Histogram", "Histogram"]:
    from opentelemetry.metrics import get_meter

    histogram = get_meter("chainwright").create_histogram
    return (
        histogram(genai.OPERATION_DURATION, "s", explicit_bucket_boundaries_advisory=genai.DURATION_BUCKETS),
        histogram(genai.TOKEN_USAGE, "{token}", explicit_bucket_boundaries_advisory=genai.TOKEN_BUCKETS),
    )


def _of_request(provider: str, request: ModelRequest) -> dict[str, Any]:
    attributes = {
        genai.OPERATION_NAME: genai.CHAT,
        genai.PROVIDER_NAME: genai.provider_name(provider),
        genai.REQUEST_MODEL: request.model,
        genai.REQUEST_MAX_TOKENS: request.max_tokens,
        genai.REQUEST_TEMPERATURE: request.temperature,
        genai.OUTPUT_TYPE: "json" if request.schema else None,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _of_reply(reply: ModelReply, metering: UsageDetails) -> dict[str, Any]:
    response_id, model = mask_data([metering.response_id, reply.model])
    attributes = {
        genai.RESPONSE_ID: response_id,
        genai.RESPONSE_MODEL: model,
        genai.RESPONSE_FINISH_REASONS: reply.finish_reason and [reply.finish_reason],
        genai.USAGE_INPUT_TOKENS: reply.usage.input_tokens,
        genai.USAGE_OUTPUT_TOKENS: reply.usage.output_tokens,
        genai.USAGE_CACHE_READ_TOKENS: metering.cached_tokens,
        genai.USAGE_CACHE_WRITE_TOKENS: metering.cache_write_tokens,
        genai.USAGE_REASONING_TOKENS: metering.reasoning_tokens,
        genai.DROPPED_SETTINGS: reply.dropped,
    }
    return {name: value for name, value in attributes.items() if value}
