"""The one way to ask a model: a provider's name and a request in, a reply or a `ModelError` out."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
from opentelemetry import trace

from ...runtime import genai
from ...runtime.settings import Settings
from ...schemas import limits
from ...schemas.usage import Usage
from .chat_reply import ReplyDecoder
from .chat_request import encode_request
from .connections import Connections
from .endpoints import Endpoint, UnusableProviderError, find_endpoint, source_of, value_of
from .errors import ModelError, broken_reply, network_timeout, presentable, response_error
from .exchange import ModelReply, ModelRequest

_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream, application/json",
    "User-Agent": "chainwright",
}
_ERROR_BODY_BYTES = 256 * limits.KIB
_DRAIN_SECONDS = 1.0
_FIXES = {
    401: "check {key}",
    404: "check the model's name, and {url}",
    405: "check {url}",
    **dict.fromkeys((301, 302, 303, 307, 308), "redirects are not followed, so put the final address in {url}"),
}


class Backends:
    """Every provider that a worker can reach. Use it from one event loop."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        *,
        root: Path | None = None,
        tracer_provider: trace.TracerProvider | None = None,
    ) -> None:
        self._root = root
        self._settings = settings
        self._environ = environ
        self._open: dict[str, tuple[Endpoint, Connections]] = {}
        self._tracer = trace.get_tracer("chainwright", tracer_provider=tracer_provider)

    def problem(self, provider: str) -> str | None:
        """Why this provider cannot be used, with the fix. Nothing is sent."""
        try:
            find_endpoint(provider, self._settings, self._environ)
        except UnusableProviderError as error:
            return str(error)
        return None

    def variables(self, provider: str) -> tuple[str, ...]:
        """The names of the environment variables that this provider reads and that are set."""
        source = source_of(provider, self._settings)
        names = (source.url_variable, source.key_variable) if source else ()
        return tuple(name for name in names if name and value_of(name, self._environ))

    def cost(self, provider: str, model: str, input_tokens: int, output_tokens: int) -> float | None:
        """US dollars, or None where no price is known."""
        price = getattr(self._settings, "prices", {}).get(f"{provider}/{model}")
        return price and (input_tokens * price.input + output_tokens * price.output) / 1e6

    @asynccontextmanager
    async def turn(self, provider: str) -> AsyncGenerator[None]:
        """Wait until the backend's limits allow one more request."""
        yield

    async def complete(
        self, provider: str, request: ModelRequest, on_text: Callable[[str], None] | None = None
    ) -> ModelReply:
        """Make one request. It has no deadline; cancelling it closes the connection."""
        endpoint, connections = self._connect(provider)
        decoder = ReplyDecoder(request, on_text)
        with self._tracer.start_as_current_span(
            f"{genai.CHAT} {request.model}",
            kind=trace.SpanKind.CLIENT,
            attributes=_request_attributes(provider, endpoint, request),
            # A provider's error text can quote the prompt.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                reply = await _exchange(endpoint, connections, request, decoder)
            except ModelError as error:
                failure = _explained(error, provider, request.model, endpoint)
            except asyncio.CancelledError:
                _record_failure(span, "cancelled")
                raise
            else:
                span.set_attributes(_reply_attributes(reply, decoder))
                cost = self.cost(provider, request.model, reply.usage.input_tokens, reply.usage.output_tokens)
                priced = Usage(unpriced_calls=1) if cost is None else Usage(cost=cost)
                return reply.model_copy(update={"usage": reply.usage + priced})
            _record_failure(span, failure.kind)
        # Raised out here so that the original, which may hold a secret, is not its context.
        raise failure

    async def aclose(self) -> None:
        while self._open:
            _, (_, connections) = self._open.popitem()
            await connections.aclose()

    def _connect(self, provider: str) -> tuple[Endpoint, Connections]:
        if provider not in self._open:
            try:
                endpoint = find_endpoint(provider, self._settings, self._environ)
            except UnusableProviderError as error:
                raise ModelError(str(error), "no_model") from None
            # Loading the certificates is slow, and plain HTTP never looks at them.
            tls = self._tls if endpoint.url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._open[provider] = endpoint, Connections(tls, endpoint.proxy)
        return self._open[provider]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        file, folder = value_of("SSL_CERT_FILE", self._environ), value_of("SSL_CERT_DIR", self._environ)
        if not file and not folder:
            return httpx.create_ssl_context(trust_env=False)
        try:
            return ssl.create_default_context(cafile=file or None, capath=folder or None)
        except OSError as error:
            raise ModelError(f"SSL_CERT_FILE must name a file of PEM certificates: {error}") from None


async def _exchange(
    endpoint: Endpoint, connections: Connections, request: ModelRequest, decoder: ReplyDecoder
) -> ModelReply:
    headers = dict(_HEADERS)
    if endpoint.authorization:
        headers["Authorization"] = endpoint.authorization
    try:
        async with connections.post(endpoint.url, headers, encode_request(request, endpoint.dialect)) as response:
            pieces = response.aiter_bytes()
            if response.is_success:
                return await _read_reply(pieces, decoder)
            body = await _read_error_body(pieces)
    except (httpx.RequestError, ssl.SSLError) as error:
        raise _network_error(error, endpoint) from None
    except ImportError:
        raise ModelError('a SOCKS proxy needs one more package: pip install "httpx[socks]"') from None
    raise response_error(response.status_code, response.headers, body)


async def _read_reply(pieces: AsyncIterator[bytes], decoder: ReplyDecoder) -> ModelReply:
    async for piece in pieces:
        decoder.feed(piece)
        if decoder.done:
            # Only a response that was read to its end frees its connection. The reply stands either way.
            with suppress(TimeoutError, httpx.RequestError, ssl.SSLError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in pieces:
                        pass
            break
    return decoder.finish()


async def _read_error_body(pieces: AsyncIterator[bytes]) -> bytes:
    body = bytearray()
    # The status is known, and it still decides if the body breaks off.
    with suppress(httpx.RequestError, ssl.SSLError):
        async for piece in pieces:
            body += piece
            if len(body) >= _ERROR_BODY_BYTES:
                break
    return bytes(body[:_ERROR_BODY_BYTES])


def _network_error(error: Exception, endpoint: Endpoint) -> ModelError:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    reason = next((str(cause) for cause in causes if str(cause)), type(error).__name__).rstrip(".")
    fix = f"check that the server is running, and {endpoint.url_setting}"
    if endpoint.proxy:
        fix += ", and the proxy variables"
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        fix = "to trust a private certificate authority, set SSL_CERT_FILE"
    if isinstance(error, httpx.TimeoutException):
        return network_timeout(f"the connection timed out; {fix}")
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return broken_reply(f"cannot connect ({reason}); {fix}")
    return broken_reply(f"the connection broke before the reply was complete ({reason})")


def _explained(error: ModelError, provider: str, model: str, endpoint: Endpoint) -> ModelError:
    message = f"{presentable(f'{provider}/{model}', ())} at {endpoint.address}: "
    message += presentable(str(error), endpoint.secrets)
    if fix := _FIXES.get(error.status or 0):
        message = f"{message.rstrip('.')}; {fix.format(key=endpoint.key_setting, url=endpoint.url_setting)}"
    return error.reworded(message)


def _record_failure(span: trace.Span, kind: str) -> None:
    span.set_attribute(genai.ERROR_TYPE, kind)
    span.set_status(trace.StatusCode.ERROR)


def _request_attributes(provider: str, endpoint: Endpoint, request: ModelRequest) -> dict[str, str | float]:
    attributes = {
        genai.OPERATION_NAME: genai.CHAT,
        genai.PROVIDER_NAME: genai.provider_name(provider),
        genai.REQUEST_MODEL: request.model,
        genai.REQUEST_MAX_TOKENS: request.max_tokens,
        genai.REQUEST_TEMPERATURE: request.temperature,
        genai.REQUEST_STREAM: True,
        genai.SERVER_ADDRESS: endpoint.url.host,
        genai.SERVER_PORT: endpoint.url.port or (443 if endpoint.url.scheme == "https" else 80),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _reply_attributes(reply: ModelReply, decoder: ReplyDecoder) -> dict[str, str | int | list[str]]:
    attributes = {
        genai.RESPONSE_ID: decoder.response_id,
        genai.RESPONSE_MODEL: reply.model,
        genai.RESPONSE_FINISH_REASONS: reply.finish_reason and [reply.finish_reason],
        genai.USAGE_INPUT_TOKENS: reply.usage.input_tokens,
        genai.USAGE_OUTPUT_TOKENS: reply.usage.output_tokens,
        genai.USAGE_CACHE_READ_TOKENS: decoder.cached_tokens,
        genai.USAGE_REASONING_TOKENS: decoder.reasoning_tokens,
    }
    return {name: value for name, value in attributes.items() if value}
