"""Sends requests to an OpenAPI service, with a limit on the response size and no redirects to other origins."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from ....runtime.json_data import NotJsonError, to_jsonable
from ....schemas import limits
from ....schemas.files import ReturnedFile, media_type_of
from ....schemas.values import Value
from ...network import NetworkSettingError, body_text, client_options
from ..errors import NO_ANSWER_STATUSES, ConnectionLostError, NoAnswerError, ToolError, redirect_note
from .operations import READ_METHODS, is_json

_CONNECT_SECONDS = 15
_MAX_REDIRECTS = 5
_SMALL_BYTES = 256 * limits.KIB
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


@dataclass(frozen=True)
class ServiceResponse:
    """A response whose body has been read."""

    response: httpx.Response
    content: bytes

    @property
    def status(self) -> str:
        return f"HTTP {self.response.status_code} {self.response.reason_phrase}".rstrip()

    def error_message(self) -> str:
        return f"{self.status}: {body_text(self.response, self.content).strip()}".removesuffix(": ")

    async def value(self) -> Value:
        """Return the body as a tool's result. Raises `ToolError` unless the status is 2xx."""
        return self._value() if len(self.content) <= _SMALL_BYTES else await asyncio.to_thread(self._value)

    def _value(self) -> Value:
        if not self.response.is_success:
            raise ToolError(self.error_message())
        if not self.content:
            return Value.of(None)
        if media_type_of(self.content):
            return Value.of((file := ReturnedFile(self.content)).reference, [file])
        text = body_text(self.response, self.content)
        try:
            if not is_json(self.response.headers.get("content-type", "")):
                return Value("string", to_jsonable(text))
            return Value.of(None) if (data := to_jsonable(json.loads(text))) is None else Value("json", data)
        except (NotJsonError, RecursionError) as error:
            raise NoAnswerError(f"{self.status}, but the answer cannot be used: {error}") from None
        except ValueError:
            return Value("string", text)


class OriginClients:
    """Keeps one HTTP client for each origin, because the choice of proxy depends on the origin."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._by_origin: dict[str, httpx.AsyncClient] = {}

    async def get(self, url: httpx.URL) -> httpx.AsyncClient:
        if (origin := origin_of(url)) not in self._by_origin:
            try:
                self._by_origin.setdefault(origin, await asyncio.to_thread(self._create, url))
            except (NetworkSettingError, ImportError) as error:
                raise ToolError(str(error)) from None
        return self._by_origin[origin]

    async def aclose(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._by_origin.values()))

    def _create(self, url: httpx.URL) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            # The engine applies each call's timeout.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # Drop idle connections early: a request on one that the server is closing would have an unknown outcome.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            # Runs share this client, so it must not keep one run's login cookie.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            headers={"User-Agent": "chainwright", "Accept": "application/json, */*;q=0.8", "Accept-Encoding": "gzip"},
            **client_options(url, self._environ),
        )


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


async def send_request(
    clients: OriginClients,
    request: httpx.Request,
    fixed_query: dict[str, str],
    max_bytes: int,
    *,
    cross_origin: bool = False,
) -> ServiceResponse:
    """Send a request and follow its redirects, adding `fixed_query` to each. Raises `ToolError`.

    Set `cross_origin` only for a request without credentials.
    """
    origin, unknown_outcome = origin_of(request.url), ""
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            if fixed_query:
                request.url = request.url.copy_merge_params(fixed_query)
            answer = await _send_once(await clients.get(request.url), request, max_bytes)
            status = answer.response.status_code
            if request.method not in READ_METHODS:
                if status in NO_ANSWER_STATUSES:
                    raise NoAnswerError(answer.error_message())
                unknown_outcome = redirect_note(request.method, status)
            if (redirect := answer.response.next_request) is None:
                if unknown_outcome and not answer.response.is_success:
                    raise ToolError(answer.error_message())
                return answer
            if (target := origin_of(redirect.url)) != origin and not cross_origin:
                raise ToolError(f"{answer.status}, to {target}; no redirect is followed to another origin")
            if redirect.method != request.method and status != httpx.codes.SEE_OTHER:
                # If we followed this as a GET, a write that never happened would look like a success.
                raise ToolError(f'{answer.status}, to {redirect.url.path}; check the path and "base_url"')
            request = redirect
        raise ToolError(f"{origin} redirected more than {_MAX_REDIRECTS} times")
    except ToolError as error:
        raise (NoAnswerError(f"{unknown_outcome}: {error}") if unknown_outcome else error) from None


async def _send_once(client: httpx.AsyncClient, request: httpx.Request, max_bytes: int) -> ServiceResponse:
    origin = origin_of(request.url)
    try:
        async with aclosing(await client.send(request, stream=True)) as response:
            return ServiceResponse(response, await _read_body(response, max_bytes))
    except _NOT_SENT as error:
        reason = str(error) or type(error).__name__
        raise ToolError(f"{origin} cannot be reached ({reason}); check that it runs, and its address") from None
    except (httpx.RequestError, httpx.InvalidURL, OSError) as error:
        reason = str(error) or type(error).__name__
        raise ConnectionLostError(f"{origin} gave no answer that can be read: {reason}") from None


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    too_large = NoAnswerError(f"HTTP {response.status_code}, with an answer of more than {max_bytes // limits.MIB} MiB")
    declared = response.headers.get("content-length", "")
    if response.request.method != "HEAD" and declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip"):
        # Gzip expands a chunk about a thousandfold at most, while other encodings have no such bound.
        raise NoAnswerError(f"HTTP {response.status_code}, with a Content-Encoding that was not asked for")
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > max_bytes:
            raise too_large
    return bytes(content)
