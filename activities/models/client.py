"""`ModelClient`, through which every model request goes: it picks the backend, and limits, traces and prices calls."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiolimiter import AsyncLimiter

from ...runtime.secrets import declare_password, declare_secret, mask_data
from ...runtime.settings import BackendSettings, Settings
from ...runtime.telemetry import current_tracer, genai, metrics_enabled
from ...runtime.telemetry.spans import conversation_attributes, open_span, span_error_type, span_messages
from ...schemas.budget import Usage
from ...schemas.files import Media
from . import prices
from .answers import AnswerFilter
from .backends import BACKENDS
from .backends.base import ModelBackend
from .errors import ModelError, sanitize
from .http_backend import HttpBackend
from .providers import env_value, is_user_defined, provider_config
from .types import ModelReply, ModelRequest, OnText, UsageDetails

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram

_log = logging.getLogger(__name__)


class ModelClient:
    """Sends requests to any provider that the worker can reach. Use it from one event loop."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], *, root: Path | None = None) -> None:
        self._settings = settings
        self._environ = environ
        self._root = root
        self._backends: dict[str, ModelBackend] = {}
        self._limits: dict[str, tuple[AbstractAsyncContextManager[None], AbstractAsyncContextManager[None]]] = {}
        self._logged_warnings: set[str] = set()
        self.answers = AnswerFilter()
        for table in settings.backends.values():
            declare_secret(env_value(table.api_key_env, environ))
            # A model with file tools can read the settings file, and repeat a password that it finds there.
            declare_password(table.base_url)

    def backend(self, provider: str) -> ModelBackend:
        """Return the provider's backend. An unknown provider has one too, whose `problem` says so."""
        if provider not in self._backends:
            is_http = provider not in BACKENDS or is_user_defined(provider, self._settings)
            backend_class = HttpBackend if is_http else BACKENDS[provider]
            self._backends[provider] = backend_class(provider, self._settings, self._environ, self._root)
        return self._backends[provider]

    def problem(self, provider: str) -> str | None:
        """Return why the provider cannot be used and how to fix that, or `None`. No request is sent."""
        return self.backend(provider).problem()

    def variables(self, provider: str) -> tuple[str, ...]:
        """Return the names of the environment variables that the provider reads and that are set."""
        config = provider_config(provider, self._settings)
        names = (config.url_variable, config.key_variable(self._environ)) if config else ()
        return tuple(name for name in names if name and env_value(name, self._environ))

    async def accepted_media(self, provider: str, model: str) -> Collection[Media]:
        """Return the kinds of file that the model reads: as the settings say, or else as its backend knows."""
        accepts = (self._settings.backends.get(provider) or BackendSettings()).accepts
        return await self.backend(provider).accepted_media(model) if accepts is None else accepts

    def cost(self, provider: str, model: str, input_tokens: int, output_tokens: int) -> float | None:
        """Return what these tokens would cost in US dollars, or `None` if a call's cost could not be counted."""
        cost = self._cost(provider, model, UsageDetails(input_tokens=input_tokens, output_tokens=output_tokens))
        return 0.0 if cost is None and not self.backend(provider).needs_price else cost

    @asynccontextmanager
    async def rate_limited(self, provider: str) -> AsyncGenerator[None]:
        """Wait until `max_concurrency` and `requests_per_minute` allow one more request, and hold its slot."""
        if provider not in self._limits:
            table = self._settings.backends.get(provider) or BackendSettings()
            concurrency = table.max_concurrency or self.backend(provider).max_concurrency
            self._limits[provider] = (
                asyncio.Semaphore(concurrency) if concurrency else nullcontext(),
                # A bucket of one spaces requests evenly. A full bucket would allow twice the limit in the first minute.
                AsyncLimiter(1, 60 / table.requests_per_minute) if table.requests_per_minute else nullcontext(),
            )
        slots, rate = self._limits[provider]
        # In the other order, requests that had passed the rate limit would start together when slots came free.
        async with slots, rate:
            yield

    async def complete(
        self, provider: str, request: ModelRequest, on_text: OnText | None = None, usage: UsageDetails | None = None
    ) -> ModelReply:
        """Return the model's reply, or raise `ModelError`.

        There is no timeout. Cancelling the call closes its connection or kills its program. Pass `usage` to learn what
        the request used even if it fails or is cancelled.
        """
        backend, usage = self.backend(provider), usage or UsageDetails()
        if problem := backend.problem():
            raise ModelError(problem, "no_model")
        # If the list were loaded after the request, a cancel during that wait would lose a reply that is paid for.
        await prices.preload_list(provider, backend.address, request.model)
        with _model_span(provider, request, backend) as record_reply:
            try:
                reply = await backend.complete(request, on_text, usage)
            finally:
                usage.cost = usage.cost if backend.reports_cost else None
            record_reply(reply, usage)
        if reply.dropped:
            self._warn_once(f"{provider}/{request.model} was asked without: {', '.join(reply.dropped)}")
        return _redact_secrets(reply, request).replace(usage=self.priced_usage(provider, request.model, usage))

    def priced_usage(self, provider: str, model: str, usage: UsageDetails) -> Usage:
        """Return the totals of one request, with its cost if that is known."""
        is_reported = usage.totals.tokens > 0 or usage.cost is not None
        cost = self._cost(provider, model, usage) if is_reported else None
        return usage.totals + (Usage(unpriced_calls=1) if cost is None else Usage(cost=cost))

    async def aclose(self) -> None:
        while self._backends:
            await self._backends.popitem()[1].aclose()

    def _cost(self, provider: str, model: str, usage: UsageDetails) -> float | None:
        if price := self._settings.prices.get(f"{provider}/{model}"):
            return prices.configured_cost(price, usage)
        if usage.cost is not None:
            return usage.cost
        return prices.listed_cost(provider, self.backend(provider).address, model, usage)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._logged_warnings:
            self._logged_warnings.add(warning)
            _log.warning("%s", sanitize(warning, ()))


def _redact_secrets(reply: ModelReply, request: ModelRequest) -> ModelReply:
    """Mask any key that a server or gateway echoed in the reply. Text that the request already held is left alone."""
    signed = [block.fields for block in reply.native.blocks] if reply.native else []
    original = [reply.content, reply.thinking, reply.model, [call.function.arguments for call in reply.calls], signed]
    sent = [[each.content, [call.function.arguments for call in each.calls]] for each in request.messages]
    if (masked := mask_data(original, sent)) == original:
        return reply
    content, thinking, model, arguments, masked_signed = masked
    calls = tuple(
        call.replace(function=call.function.replace(arguments=text))
        for call, text in zip(reply.calls, arguments, strict=True)
    )
    # A provider rejects signed reasoning that has been changed.
    native = reply.native if masked_signed == signed else None
    return reply.replace(content=content, thinking=thinking, model=model, calls=calls, native=native, masked=True)


# Each distinct value of a dimension adds a time series, so the run's id and the request's settings are left out.
_DIMENSIONS = (
    *(genai.OPERATION_NAME, genai.PROVIDER_NAME, genai.REQUEST_MODEL, genai.RESPONSE_MODEL),
    *(genai.SERVER_ADDRESS, genai.SERVER_PORT, genai.ERROR_TYPE),
)


@contextmanager
def _model_span(
    provider: str, request: ModelRequest, backend: ModelBackend
) -> Iterator[Callable[[ModelReply, UsageDetails], None]]:
    """Trace and time a request. Call the yielded function with the reply."""
    tracer = current_tracer()
    if tracer is None and not metrics_enabled():
        yield lambda *_: None
        return
    attributes = {**_request_attributes(provider, request), **backend.span_attributes(), **conversation_attributes()}
    started = time.monotonic()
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
