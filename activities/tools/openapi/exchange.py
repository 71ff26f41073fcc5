"""One HTTP exchange with a service: it stays on its origin, and its answer has a size limit."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from ....runtime.json_data import NotJsonError, to_jsonable
from ....schemas import limits
from ....schemas.values import Value
from ...network import NetworkSettingError, client_options
from ..bodies import body_text
from ..errors import NO_ANSWER_STATUSES, ConnectionLostError, NoAnswerError, ToolError, redirect_note
from .operations import READS, is_json

_CONNECT_SECONDS = 15
_REDIRECTS = 5
_SMALL_BYTES = 256 * limits.KIB
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


@dataclass(frozen=True)
class Answer:
    response: httpx.Response
    content: bytes

    @property
    def status(self) -> str:
        return f"HTTP {self.response.status_code} {self.response.reason_phrase}".rstrip()

    def failure(self) -> str:
        return f"{self.status}: {body_text(self.response, self.content).strip()}".removesuffix(": ")

    async def value(self) -> Value:
        """Raises `ToolError` unless the status is 2xx."""
        return self._value() if len(self.content) <= _SMALL_BYTES else await asyncio.to_thread(self._value)

    def _value(self) -> Value:
        if not self.response.is_success:
            raise ToolError(self.failure())
        if not self.content:
            return Value.of(None)
        text = body_text(self.response, self.content)
        try:
            if not is_json(self.response.headers.get("content-type", "")):
                return Value("string", to_jsonable(text))
            return Value.of(None) if (data := to_jsonable(json.loads(text))) is None else Value("json", data)
        except (NotJsonError, RecursionError) as error:
            raise NoAnswerError(f"{self.status}, but the answer cannot be used: {error}") from None
        except ValueError:
            return Value("string", text)


class Clients:
    """An HTTP client for each origin, since the proxy depends on it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._by_origin: dict[str, httpx.AsyncClient] = {}

    async def of(self, url: httpx.URL) -> httpx.AsyncClient:
        if (origin := origin_of(url)) not in self._by_origin:
            try:
                self._by_origin.setdefault(origin, await asyncio.to_thread(self._new, url))
            except (NetworkSettingError, ImportError) as error:
                raise ToolError(str(error)) from None
        return self._by_origin[origin]

    async def aclose(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._by_origin.values()))

    def _new(self, url: httpx.URL) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            # Each call has a deadline of its own.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # A request on a connection that the server is just closing would have an unknown outcome.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            # Runs share the client, and must not share a login.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            headers={"User-Agent": "chainwright", "Accept": "application/json, */*;q=0.8", "Accept-Encoding": "gzip"},
            **client_options(url, self._environ),
        )


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


async def exchange(
    clients: Clients, request: httpx.Request, fixed: dict[str, str], most: int, *, may_leave: bool = False
) -> Answer:
    """`fixed` goes into the query of each request. Only one that carries no credentials `may_leave` its origin."""
    origin, doubt = origin_of(request.url), ""
    try:
        for _ in range(_REDIRECTS + 1):
            if fixed:
                request.url = request.url.copy_merge_params(fixed)
            answer = await _send(await clients.of(request.url), request, most)
            status = answer.response.status_code
            if request.method not in READS:
                if status in NO_ANSWER_STATUSES:
                    raise NoAnswerError(answer.failure())
                doubt = redirect_note(request.method, status)
            if (following := answer.response.next_request) is None:
                if doubt and not answer.response.is_success:
                    raise ToolError(answer.failure())
                return answer
            if (there := origin_of(following.url)) != origin and not may_leave:
                raise ToolError(f"{answer.status}, to {there}; no redirect is followed to another origin")
            if following.method != request.method and status != httpx.codes.SEE_OTHER:
                # Followed as a GET, a write that never happened would look like a success.
                raise ToolError(f'{answer.status}, to {following.url.path}; check the path and "base_url"')
            request = following
        raise ToolError(f"{origin} redirected more than {_REDIRECTS} times")
    except ToolError as error:
        raise (NoAnswerError(f"{doubt}: {error}") if doubt else error) from None


async def _send(client: httpx.AsyncClient, request: httpx.Request, most: int) -> Answer:
    origin = origin_of(request.url)
    try:
        async with aclosing(await client.send(request, stream=True)) as response:
            return Answer(response, await _read(response, most))
    except _NOT_SENT as error:
        why = str(error) or type(error).__name__
        raise ToolError(f"{origin} cannot be reached ({why}); check that it runs, and its address") from None
    except (httpx.RequestError, httpx.InvalidURL, OSError) as error:
        why = str(error) or type(error).__name__
        raise ConnectionLostError(f"{origin} gave no answer that can be read: {why}") from None


async def _read(response: httpx.Response, most: int) -> bytes:
    too_large = NoAnswerError(f"HTTP {response.status_code}, with an answer of more than {most // limits.MIB} MiB")
    declared = response.headers.get("content-length", "")
    if response.request.method != "HEAD" and declared.isdecimal() and int(declared) > most:
        raise too_large
    if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip"):
        # One round of gzip grows a piece a thousandfold at most, and other codings have no such bound.
        raise NoAnswerError(f"HTTP {response.status_code}, with a Content-Encoding that was not asked for")
    content = bytearray()
    async for piece in response.aiter_bytes():
        content += piece
        if len(content) > most:
            raise too_large
    return bytes(content)
