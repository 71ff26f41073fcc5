"""The backend for every provider that is reached over HTTP, whatever its wire protocol."""

import asyncio
import logging
import re
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import httpx
from cachetools import LRUCache

from ...runtime.telemetry import genai
from ...schemas import limits
from ...schemas.files import Media
from ...schemas.values import Message, NativeTurn
from ..network import NetworkSettingError, tls_for
from .backends.base import ModelBackend
from .capabilities import (
    LASTING_DOWNGRADES,
    UNSUPPORTED,
    Downgrade,
    ServerProfile,
    apply_downgrades,
    learn_quirk,
    next_downgrade,
)
from .errors import ModelError, broken_reply, no_connection, response_error, sanitize
from .json_fields import as_object, decode_json, encode_json
from .protocols.base import ReplyDecoder
from .protocols.names import ParameterRenamer
from .protocols.ollama import OLLAMA, is_missing_model_error, wider_window
from .protocols.openai_responses import RESPONSES
from .providers import ModelEndpoint, ProviderConfigError, find_endpoint, settings_location
from .types import ModelReply, ModelRequest, OnText, UsageDetails

_log = logging.getLogger(__name__)

DRAIN_SECONDS = 1.0
"""How long to wait for a response to end after its last event. Only a response that has ended frees its connection."""

_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream, application/json",
    "User-Agent": "chainwright",
}
_SHOW_SECONDS = 30
_MAX_ERROR_BODY_BYTES = 256 * limits.KIB
_FIXES = {
    401: "check {key}",
    404: "check the model's name, and {url}",
    405: "check {url}",
    **dict.fromkeys((301, 302, 303, 307, 308), "redirects are not followed, so put the final address in {url}"),
}
# gunicorn closes an idle connection after 2 s; uvicorn, llama.cpp and Node after 5 s. A request that races with the
# close fails, and only the chain's retry policy may resend it, so we drop idle connections well before then.
_IDLE_SECONDS = 1.5
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
# A model may reason for minutes before its first byte, so reads have no timeout. The caller sets the deadline.
_TIMEOUT = httpx.Timeout(None, connect=10).as_dict()


class _ChatOnlyError(Exception):
    """The server does not offer the model through this protocol, so the endpoint's `chat_fallback` is worth a try."""


@dataclass(repr=False)
class HttpBackend(ModelBackend):
    """Sends requests to one server, and remembers what each of its models has rejected."""

    _pool: "_TransportPool | None" = None
    _downgrades: LRUCache[tuple[object, ...], list[Downgrade]] = field(default_factory=lambda: LRUCache(256))
    _learned_profiles: LRUCache[tuple[str, str], ServerProfile] = field(default_factory=lambda: LRUCache(256))
    _chat_only_models: set[str] = field(default_factory=set)

    @cached_property
    def _endpoint(self) -> ModelEndpoint:
        return find_endpoint(self.provider, self.settings, self.environ)

    def problem(self) -> str | None:
        try:
            _ = self._endpoint
        except ProviderConfigError as error:
            return str(error)
        return None

    @property
    def address(self) -> str:
        return "" if self.problem() else self._endpoint.address

    @property
    def reports_cost(self) -> bool:
        return self._endpoint.profile.reports_cost

    def span_attributes(self) -> dict[str, Any]:
        base = self._endpoint.base
        port = base.port or (443 if base.scheme == "https" else 80)
        return {genai.REQUEST_STREAM: True, genai.SERVER_ADDRESS: base.host, genai.SERVER_PORT: port}

    async def accepted_media(self, model: str) -> Collection[Media]:
        if self._endpoint.protocol is OLLAMA and await self._lacks_vision(model):
            return ()
        return [media for media, models in self._endpoint.protocol.media.items() if re.match(models, model)]

    async def _lacks_vision(self, model: str) -> bool:
        """Ask Ollama, since some of its versions answer without an image that the model cannot read."""
        endpoint = self._endpoint
        url = (chat := endpoint.url(model)).copy_with(path=f"{chat.path.removesuffix('chat')}show")
        headers, body = {**_HEADERS, **endpoint.auth_headers}, encode_json({"model": model})
        try:
            async with asyncio.timeout(_SHOW_SECONDS), self._open_pool().post(url, headers, body) as response:
                shown = await response.aread()
        except (httpx.RequestError, ssl.SSLError, TimeoutError) as error:
            raise self._explain(_network_error(error, endpoint), model, endpoint) from None
        if response.is_server_error:
            raise self._explain(response_error(response.status_code, response.headers, shown), model, endpoint)
        # A gateway may not offer this path, and the request itself reports any other refusal.
        capabilities = as_object(decode_json(shown.decode(errors="replace"))).get("capabilities")
        return isinstance(capabilities, list) and "vision" not in capabilities

    async def complete(self, request: ModelRequest, on_text: OnText | None, usage: UsageDetails) -> ModelReply:
        pool, endpoint, renamer = self._open_pool(), self._endpoint_for(request), ParameterRenamer(request.tools)
        request = renamer.to_wire(request)
        try:
            with suppress(_ChatOnlyError):
                return renamer.from_wire(await self._negotiate(pool, endpoint, request, on_text, usage))
            endpoint = endpoint.chat_fallback or endpoint
            reply = await self._negotiate(pool, endpoint, request, on_text, usage)
        except ModelError as error:
            failure = self._explain(error, request.model, endpoint)
        else:
            if self._endpoint.protocol is OLLAMA:
                _log.warning("%s has only Ollama's compatible API, which cuts a long prompt silently", endpoint.address)
            self._chat_only_models.add(request.model)
            return renamer.from_wire(reply)
        # Raise outside the `except` block, so that the original error, which may hold a secret, is not the context.
        raise failure

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.aclose()

    def _open_pool(self) -> "_TransportPool":
        try:
            self._pool = self._pool or _TransportPool(tls_for(self._endpoint.base, self.environ), self._endpoint.proxy)
        except NetworkSettingError as error:
            raise ModelError(str(error)) from None
        return self._pool

    def _endpoint_for(self, request: ModelRequest) -> ModelEndpoint:
        endpoint = self._endpoint
        needs_chat_audio = endpoint.protocol is RESPONSES and any(each.audio for each in request.messages)
        if endpoint.chat_fallback and (needs_chat_audio or request.model in self._chat_only_models):
            return endpoint.chat_fallback
        return endpoint

    async def _negotiate(
        self,
        pool: "_TransportPool",
        endpoint: ModelEndpoint,
        request: ModelRequest,
        on_text: OnText | None,
        usage: UsageDetails,
    ) -> ModelReply:
        """Send the request, and send it again each time that the server rejects it for something we can change."""
        protocol = endpoint.protocol
        author = NativeTurn(provider=self.provider, model=request.model, protocol=protocol.name)
        request = replace(request, messages=[_without_foreign_reasoning(each, author) for each in request.messages])
        downgrades_key = (request.model, request.temperature, request.think, bool(request.tools))
        downgrades = list(self._downgrades.get(downgrades_key, ()))
        learned = self._learned_profiles.get((protocol.name, request.model))
        profile = learned or endpoint.profile
        may_widen_window = protocol is OLLAMA and not profile.context_window
        while True:
            sent = protocol.adapt(apply_downgrades(request, downgrades), profile)
            decoder = protocol.decoder(sent, on_text, usage)
            result = await _send(pool, endpoint, profile, decoder)
            if isinstance(result, ModelReply):
                break
            overflowed = may_widen_window and result.kind == "capacity" and result.status == 400
            if overflowed and (window := wider_window(sent, profile.context_window)):
                profile = replace(profile, context_window=window)
            elif downgrade := next_downgrade(result, sent, downgrades):
                downgrades.append(downgrade)
            elif corrected := learn_quirk(result, profile, protocol.name):
                profile = learned = corrected
            elif endpoint.chat_fallback and profile.has_chat_only_models and _is_not_offered(result):
                raise _ChatOnlyError
            else:
                raise result

        if learned:
            self._learned_profiles[protocol.name, request.model] = learned
        if downgrades:
            self._downgrades[downgrades_key] = [name for name in downgrades if name in LASTING_DOWNGRADES]
        omitted = [
            name
            for name in LASTING_DOWNGRADES
            if getattr(sent, name) is None and getattr(request, name) not in (None, "off")
        ]
        native = author.replace(blocks=decoder.native_blocks) if decoder.native_blocks else None
        return result.replace(native=native, dropped=tuple(dict.fromkeys([*omitted, *downgrades])))

    def _explain(self, error: ModelError, model: str, endpoint: ModelEndpoint) -> ModelError:
        """Return the error with its secrets redacted, and with the model, the address and the likely fix added."""
        message = f"{sanitize(f'{self.provider}/{model}', ())} at {endpoint.address}: "
        message += sanitize(str(error), endpoint.secrets)
        status = 401 if error.kind == "auth" and error.status == 400 else error.status
        fix = _FIXES.get(status or 0, "").format(key=endpoint.key_setting, url=endpoint.url_setting)
        if endpoint.protocol is OLLAMA and error.kind == "capacity" and error.status:
            fix = f"set token_limit in the chain, or a larger context_window {settings_location(self.provider)}"
        return error.with_message(f"{message.rstrip('.')}; {fix}" if fix else message)


def _without_foreign_reasoning(message: Message, author: NativeTurn) -> Message:
    """Drop signed reasoning that another model made, which this one would reject or should not see."""
    if message.native is None or message.native.replace(blocks=()) == author:
        return message
    return message.replace(native=None)


def _is_not_offered(error: ModelError) -> bool:
    return error.status == 404 or (error.is_invalid_request and bool(UNSUPPORTED.search(str(error))))


async def _send(
    pool: "_TransportPool", endpoint: ModelEndpoint, profile: ServerProfile, decoder: ReplyDecoder
) -> ModelReply | ModelError:
    """Send the decoder's request once. Return the reply or the error for a bad status, and raise any other error."""
    protocol, request = endpoint.protocol, decoder.request
    headers = {**_HEADERS, **protocol.headers(request, profile), **endpoint.auth_headers}
    try:
        url, content = endpoint.url(request.model), encode_json(protocol.encode(request, profile))
        async with pool.post(url, headers, content) as response:
            if response.is_success:
                return await _read_reply(response.aiter_bytes(), decoder)
            body = await _read_error_body(response.aiter_bytes())
    except (httpx.RequestError, ssl.SSLError) as error:
        raise _network_error(error, endpoint) from None
    except httpx.InvalidURL:
        raise ModelError("the model's name is too long for a URL", "no_model") from None
    except ImportError:
        raise ModelError('a SOCKS proxy needs one more package: pip install "httpx[socks]"') from None
    # A gateway in front of Ollama may expose only the OpenAI-compatible API.
    lacks_path = protocol is OLLAMA and response.status_code in (404, 405) and not is_missing_model_error(body)
    if lacks_path and endpoint.chat_fallback:
        raise _ChatOnlyError
    return response_error(response.status_code, response.headers, body)


async def _read_reply(pieces: AsyncIterator[bytes], decoder: ReplyDecoder) -> ModelReply:
    try:
        async for piece in pieces:
            decoder.feed(piece)
            if decoder.done:
                async with asyncio.timeout(DRAIN_SECONDS):
                    async for _ in pieces:
                        pass
    except (TimeoutError, httpx.RequestError, ssl.SSLError):
        # A complete reply is kept, whatever happens to the connection afterwards.
        if not (decoder.done or decoder.complete):
            raise
    return decoder.finish()


async def _read_error_body(pieces: AsyncIterator[bytes]) -> bytes:
    body = bytearray()
    # The status is enough to classify the error if the body is cut short.
    with suppress(httpx.RequestError, ssl.SSLError):
        async for piece in pieces:
            body += piece
            if len(body) >= _MAX_ERROR_BODY_BYTES:
                break
    return bytes(body[:_MAX_ERROR_BODY_BYTES])


def _network_error(error: Exception, endpoint: ModelEndpoint) -> ModelError:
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
        return no_connection(f"the connection timed out; {fix}", timed_out=True)
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return no_connection(f"cannot connect ({reason}); {fix}")
    return broken_reply(f"the connection broke before the reply was complete ({reason})")


class _TransportPool:
    """Keeps one connection alive for each concurrent request to a server.

    Each connection has its own transport, because httpx's pool does work quadratic in its size on every request.
    """

    def __init__(self, tls: ssl.SSLContext, proxy: httpx.URL | None) -> None:
        self._tls = tls
        self._proxy = proxy
        self._idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = deque()
        self._closed = False

    @asynccontextmanager
    async def post(self, url: httpx.URL, headers: dict[str, str], body: bytes) -> AsyncGenerator[httpx.Response]:
        """Yield the response with its body unread. Leaving before the body ends closes the connection."""
        while self._idle and time.monotonic() - self._idle[0][0] > _IDLE_SECONDS:
            await self._idle.popleft()[1].aclose()
        if self._idle:
            _, transport = self._idle.pop()
        else:
            transport = httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=_ONE_CONNECTION)
        try:
            request = httpx.Request("POST", url, headers=headers, content=body, extensions={"timeout": _TIMEOUT})
            async with aclosing(await transport.handle_async_request(request)) as response:
                yield response
        except BaseException:
            await transport.aclose()
            raise
        if self._closed:
            await transport.aclose()
        else:
            self._idle.append((time.monotonic(), transport))

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            await self._idle.pop()[1].aclose()
