"""A model server, asked over HTTP."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx
from cachetools import LRUCache

from ...runtime import genai
from ...schemas import limits
from ...schemas.values import Message, NativeTurn
from .capabilities import Dialect
from .concessions import LASTING, UNSUPPORTED, Concession, conceding, next_concession
from .connections import Connections
from .errors import ModelError, broken_reply, no_connection, presentable, response_error
from .json_fields import as_object, as_text, decoded
from .parameters import ParameterNames
from .protocols import OLLAMA, RESPONSES
from .protocols.base import Decoder
from .protocols.ollama import wider_window
from .providers import Endpoint, table_of
from .quirks import dialect_after
from .types import ModelReply, ModelRequest, UsageDetails

_log = logging.getLogger(__name__)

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


class _OnlyChatError(ModelError):
    """The server does not offer the model by this protocol, and may do so by Chat Completions."""


class Server:
    def __init__(self, provider: str, endpoint: Endpoint, tls: ssl.SSLContext) -> None:
        self._provider = provider
        self._endpoint = endpoint
        self._connections = Connections(tls, endpoint.proxy)
        self._conceded: LRUCache[tuple[object, ...], list[Concession]] = LRUCache(256)
        self._dialects: LRUCache[tuple[str, str], Dialect] = LRUCache(256)
        self._only_chat: set[str] = set()

    @property
    def states_cost(self) -> bool:
        """Whether the cost that this server reports is in US dollars, and all that the request costs."""
        return self._endpoint.dialect.states_cost

    def attributes(self) -> dict[str, Any]:
        base = self._endpoint.base
        port = base.port or (443 if base.scheme == "https" else 80)
        return {genai.REQUEST_STREAM: True, genai.SERVER_ADDRESS: base.host, genai.SERVER_PORT: port}

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None] | None, metering: UsageDetails
    ) -> ModelReply:
        endpoint, names = self._endpoint, ParameterNames(request.tools)
        request = names.in_request(request)
        has_audio = endpoint.protocol is RESPONSES and any(each.audio for each in request.messages)
        if endpoint.compatible and (has_audio or request.model in self._only_chat):
            endpoint = endpoint.compatible
        try:
            try:
                return names.in_reply(await self._negotiate(endpoint, request, on_text, metering))
            except _OnlyChatError:
                if endpoint.compatible is None:
                    raise
            endpoint = endpoint.compatible
            reply = await self._negotiate(endpoint, request, on_text, metering)
        except ModelError as error:
            failure = self._explained(error, request.model, endpoint)
        else:
            if self._endpoint.protocol is OLLAMA:
                _log.warning("%s has only Ollama's compatible API, which cuts a long prompt silently", endpoint.address)
            self._only_chat.add(request.model)
            return names.in_reply(reply)
        # Raised out here so that the original, which may hold a secret, is not its context.
        raise failure

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def _negotiate(
        self, endpoint: Endpoint, request: ModelRequest, on_text: Callable[[str], None] | None, metering: UsageDetails
    ) -> ModelReply:
        protocol = endpoint.protocol
        author = NativeTurn(provider=self._provider, model=request.model, protocol=protocol.name)
        own = replace(request, messages=[_as_seen_by(author, message) for message in request.messages])
        settings = (request.model, request.temperature, request.think, bool(request.tools))
        made = list(self._conceded.get(settings, ()))
        if learned := self._dialects.get((protocol.name, request.model)):
            endpoint = replace(endpoint, dialect=learned)
        may_widen = protocol is OLLAMA and not endpoint.dialect.context_window
        while True:
            sent = protocol.fit(conceding(own, made), endpoint.dialect)
            decoder = protocol.decoder(sent, on_text, metering)
            outcome = await self._exchange(endpoint, sent, decoder)
            if isinstance(outcome, ModelReply):
                break
            overflowed = may_widen and outcome.kind == "capacity" and outcome.status == 400
            if overflowed and (window := wider_window(sent, endpoint.dialect.context_window)):
                endpoint = replace(endpoint, dialect=replace(endpoint.dialect, context_window=window))
                continue
            if concession := next_concession(outcome, sent, made):
                made.append(concession)
            elif outcome.is_invalid_request and (other := dialect_after(str(outcome), endpoint.dialect, protocol.name)):
                endpoint, learned = replace(endpoint, dialect=other), other
            elif endpoint.dialect.chat_for_some_models and _is_not_offered(outcome):
                raise _OnlyChatError(str(outcome), outcome.kind, status=outcome.status)
            else:
                raise outcome
        if learned:
            self._dialects[protocol.name, request.model] = learned
        if made:
            self._conceded[settings] = [name for name in made if name in LASTING]

        lost = [name for name in LASTING if getattr(sent, name) is None and getattr(request, name) not in (None, "off")]
        native = author.model_copy(update={"blocks": decoder.blocks}) if decoder.blocks else None
        return outcome.model_copy(update={"native": native, "dropped": tuple(dict.fromkeys([*lost, *made]))})

    async def _exchange(self, endpoint: Endpoint, request: ModelRequest, decoder: Decoder) -> ModelReply | ModelError:
        """The reply, or the server's refusal to begin one. Any other failure is raised."""
        protocol, dialect = endpoint.protocol, endpoint.dialect
        headers = {**_HEADERS, **protocol.headers(request, dialect), **endpoint.credentials}
        try:
            url, sent = endpoint.url(request.model), protocol.encode(request, dialect)
            async with self._connections.post(url, headers, sent) as response:
                pieces = response.aiter_bytes()
                if response.is_success:
                    return await _read_reply(pieces, decoder)
                body = await _read_error_body(pieces)
        except (httpx.RequestError, ssl.SSLError) as error:
            raise _network_error(error, endpoint) from None
        except httpx.InvalidURL:
            raise ModelError("the model's name is too long for a URL", "no_model") from None
        except ImportError:
            raise ModelError('a SOCKS proxy needs one more package: pip install "httpx[socks]"') from None
        refusal = response_error(response.status_code, response.headers, body)
        if protocol is OLLAMA and refusal.status in (404, 405) and not _is_ollamas(body):
            raise _OnlyChatError(str(refusal), refusal.kind, status=refusal.status)
        return refusal

    def _explained(self, error: ModelError, model: str, endpoint: Endpoint) -> ModelError:
        message = f"{presentable(f'{self._provider}/{model}', ())} at {endpoint.address}: "
        message += presentable(str(error), endpoint.secrets)
        status = 401 if error.kind == "auth" and error.status == 400 else error.status
        fix = _FIXES.get(status or 0, "").format(key=endpoint.key_setting, url=endpoint.url_setting)
        if endpoint.protocol is OLLAMA and error.kind == "capacity" and error.status:
            fix = f"set token_limit in the chain, or a larger context_window {table_of(self._provider)}"
        return error.with_message(f"{message.rstrip('.')}; {fix}" if fix else message)


def _as_seen_by(author: NativeTurn, message: Message) -> Message:
    """Signed reasoning is for the model that made it. Any other would refuse it, or must not read it."""
    made = message.native
    if made is None or (made.provider, made.model, made.protocol) == (author.provider, author.model, author.protocol):
        return message
    return message.model_copy(update={"native": None})


def _is_not_offered(refusal: ModelError) -> bool:
    return refusal.status == 404 or (refusal.is_invalid_request and bool(UNSUPPORTED.search(str(refusal))))


def _is_ollamas(error_body: bytes) -> bool:
    return "model" in as_text(as_object(decoded(error_body.decode("utf-8", "replace"))).get("error"))


async def _read_reply(pieces: AsyncIterator[bytes], decoder: Decoder) -> ModelReply:
    try:
        async for piece in pieces:
            decoder.feed(piece)
            if decoder.done:
                # Only a response that was read to its end frees its connection.
                async with asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in pieces:
                        pass
    except (TimeoutError, httpx.RequestError, ssl.SSLError):
        # A whole reply stands, whatever becomes of the connection after it.
        if not (decoder.done or decoder.complete):
            raise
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
        return no_connection(f"the connection timed out; {fix}", timed_out=True)
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return no_connection(f"cannot connect ({reason}); {fix}")
    return broken_reply(f"the connection broke before the reply was complete ({reason})")
