"""One HTTP exchange with a service: it stays on its origin, and its answer has a size limit."""

import asyncio
import json
from dataclasses import dataclass, replace
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from ....runtime.plain_json import NotJsonError, plain, plain_text
from ....schemas import limits
from ....schemas.values import Value
from ..errors import NoAnswerError, ToolError
from .operations import is_json

_CONNECT_SECONDS = 15
_REDIRECTS = 5
_SMALL_BYTES = 256 * limits.KIB
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


@dataclass(frozen=True)
class Answer:
    response: httpx.Response
    content: bytes
    write: str | None = None
    """The method of a write that was made, and that pointed here for its result."""

    @property
    def status(self) -> str:
        status = f"HTTP {self.response.status_code} {self.response.reason_phrase}".rstrip()
        # Whoever took this for the failure of the write would make it again.
        return f"the {self.write} was made, and the page that it led to gave {status}" if self.write else status

    async def value(self) -> Value:
        """Raises `ToolError` unless the status is 2xx."""
        return self._value() if len(self.content) <= _SMALL_BYTES else await asyncio.to_thread(self._value)

    def _value(self) -> Value:
        text = self._text()
        if not self.response.is_success:
            raise ToolError(f"{self.status}: {text.strip()}".removesuffix(": "))
        if not self.content:
            return Value.of(None)
        try:
            if not is_json(self.response.headers.get("content-type", "")):
                return Value("string", text)
            return Value.of(None) if (data := plain(json.loads(text))) is None else Value("json", data)
        except (NotJsonError, RecursionError) as error:
            raise ToolError(f"{self.status}, but the answer cannot be used: {error}") from None
        except ValueError:
            return Value("string", text)

    def _text(self) -> str:
        try:
            if charset := self.response.charset_encoding:
                return plain_text(self.content.decode(charset, "replace").removeprefix("\ufeff"))
        except (LookupError, ValueError):
            pass
        media_type = self.response.headers.get("content-type", "unknown type").partition(";")[0]
        try:
            return self.content.decode("utf-8-sig", "replace" if _is_text(media_type) else "strict")
        except UnicodeDecodeError:
            return f"[content left out: {media_type}, {len(self.content):,} bytes]"


def new_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(
        # Each call has a deadline of its own.
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        # A request on a connection that the server is just closing would have an unknown outcome.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
        # Runs share the client, and must not share a login.
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        headers={"User-Agent": "chainwright", "Accept": "application/json, */*;q=0.8", "Accept-Encoding": "gzip"},
    )


def web_address(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 else None


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


async def exchange(
    client: httpx.AsyncClient, request: httpx.Request, fixed: dict[str, str], most: int, *, may_leave: bool = False
) -> Answer:
    """`fixed` goes into the query of each request. Only one that carries no credentials `may_leave` its origin."""
    origin, method, taken = origin_of(request.url), request.method, False
    for _ in range(_REDIRECTS + 1):
        if fixed:
            request.url = request.url.copy_merge_params(fixed)
        try:
            answer = await _send(client, request, most)
        except (httpx.RequestError, httpx.InvalidURL) as error:
            why = str(error) or type(error).__name__
            if isinstance(error, _NOT_SENT) and not taken:
                raise ToolError(f"{origin} cannot be reached ({why}); check that it runs, and its address") from None
            raise NoAnswerError(f"{origin} gave no answer that can be read: {why}") from None
        answer = replace(answer, write=method if request.method != method else None)
        if (following := answer.response.next_request) is None:
            return answer
        if origin_of(following.url) != origin and not may_leave:
            raise ToolError(
                f"{answer.status}, to {origin_of(following.url)}; no redirect is followed to another origin"
            )
        if following.method != request.method and answer.response.status_code != httpx.codes.SEE_OTHER:
            # Followed as a GET, a write that never happened would look like a success.
            raise ToolError(f'{answer.status}, to {following.url.path}; correct the path or "base_url"')
        request, taken = following, True
    raise ToolError(f"{origin} redirected more than {_REDIRECTS} times")


async def _send(client: httpx.AsyncClient, request: httpx.Request, most: int) -> Answer:
    response = await client.send(request, stream=True)
    try:
        too_large = ToolError(f"HTTP {response.status_code}, with an answer of more than {most // limits.MIB} MiB")
        declared = response.headers.get("content-length", "")
        if request.method != "HEAD" and declared.isdecimal() and int(declared) > most:
            raise too_large
        if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip"):
            # One round of gzip grows a piece a thousandfold at most, and other codings have no such bound.
            raise ToolError(f"HTTP {response.status_code}, with a Content-Encoding that was not asked for")
        content = bytearray()
        async for piece in response.aiter_bytes():
            content += piece
            if len(content) > most:
                raise too_large
        return Answer(response, bytes(content))
    finally:
        await response.aclose()


def _is_text(media_type: str) -> bool:
    return media_type.startswith("text/") or is_json(media_type)
