"""The tools of `native-web`.

Each request connects directly to an IP address that `UrlGuard` has checked. It uses no proxy and no second DNS look-up,
whose answer could differ.
"""

import asyncio
import base64
import json
import random
import re
import socket
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any
from urllib.parse import quote

import httpx

from ....compiler.policy.patterns import canonical_host, host_of
from ....runtime.json_data import to_jsonable
from ....schemas import limits
from ....schemas.files import ReturnedFile, media_type_of
from ....schemas.text import clip
from ...network import NetworkSettingError, body_text, tls_for
from ..errors import NO_ANSWER_STATUSES, NoAnswerError, ToolError, redirect_note
from .options import ToolOptions
from .url_guard import RefusedUrlError, UrlGuard, UrlOrigin

Resolver = Callable[[str], Awaitable[list[str]]]

READ_METHODS = ("GET", "HEAD")
METHODS = (*READ_METHODS, "POST", "PUT", "PATCH", "DELETE")

_DEFAULT_PORTS = {"http": 80, "https": 443}
_DEFAULT_HEADERS = {"user-agent": "chainwright", "accept": "*/*", "accept-encoding": "gzip"}
# These could route a request to another site at the same address, smuggle a second one, or make a read a write.
_FORBIDDEN_HEADERS = re.compile(
    r"host|content-length|transfer-encoding|connection|upgrade|te|expect|proxy-.*|x-(http-)?method(-override)?"
)
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONNECT_SECONDS = 10
_ERROR_BODY_CHARS = 2_000
_TRAILING_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")


async def resolve(host: str) -> list[str]:
    """Return the IP addresses of a host."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(each[4][0]) for each in found))


@dataclass(frozen=True)
class WebContext:
    """The environment, HTTP method and options of one call."""

    environ: Mapping[str, str]
    resolve: Resolver
    method: str
    options: ToolOptions


@dataclass(frozen=True)
class _WebRequest:
    """A validated request. Header names are in lower case."""

    method: str
    url: httpx.URL
    headers: dict[str, str]
    body: bytes | None

    @property
    def origin(self) -> UrlOrigin:
        host = canonical_host(self.url.raw_host.decode()) or ""
        return UrlOrigin(self.url.scheme, host, self.url.port or _DEFAULT_PORTS[self.url.scheme])


@dataclass(frozen=True)
class _WebResponse:
    """A response whose body has been read, up to a limit."""

    response: httpx.Response
    body: bytes
    truncated: bool

    @classmethod
    async def read(cls, response: httpx.Response, limit: int) -> "_WebResponse":
        """Read at most `limit` bytes of the body.

        This decompresses by itself, because httpx would expand each chunk in full and a small one can hold gigabytes.
        """
        encoding = response.headers.get("content-encoding", "identity").strip().lower()
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ("gzip", "x-gzip", "deflate") else None
        body = bytearray()
        async for chunk in response.aiter_raw():
            try:
                body += decompressor.decompress(chunk, limit + 1 - len(body)) if decompressor else chunk
            except zlib.error:
                raise httpx.DecodingError(f"the response is not the {encoding} data that it claims to be") from None
            if len(body) > limit or (decompressor and decompressor.eof):
                break
        else:
            if decompressor and response.num_bytes_downloaded:
                raise httpx.DecodingError(f"the response ends in the middle of its {encoding} data")
        if len(body) <= limit:
            return cls(response, bytes(body), truncated=False)
        # Drop the last character, since UTF-8 that ends in half of one would be detected as another encoding.
        last = _TRAILING_CHARACTER.search(body, max(limit - 3, 0), limit)
        return cls(response, bytes(body[: last.start() if last else limit]), truncated=True)

    def failure(self) -> ToolError:
        """Return the error that describes this response."""
        response = self.response
        detail = response.headers.get("location") if response.is_redirect else body_text(self.response, self.body)
        status = f"HTTP {response.status_code} {response.reason_phrase}".strip()
        return ToolError(f"{status}: {clip(detail, _ERROR_BODY_CHARS)}" if detail else status)

    async def result(self, method: str) -> Any:
        """Return the tool's result: JSON if the body parses, and otherwise text. Raise unless the status is 2xx."""
        response = self.response
        if not response.is_success:
            raise self.failure()
        if method == "HEAD" or response.status_code == httpx.codes.NO_CONTENT:
            return {"status": response.status_code, "headers": {k.title(): v for k, v in response.headers.items()}}
        return await asyncio.to_thread(self._content)

    def _content(self) -> Any:
        if media_type := media_type_of(self.body):
            if self.truncated:
                return f"[content left out: {media_type}, larger than _max_response_bytes]"
            return ReturnedFile(self.body)
        text = body_text(self.response, self.body)
        if self.truncated:
            return f"{text}\n[Cut at {len(self.body):,} bytes, by _max_response_bytes.]"
        with suppress(ValueError, RecursionError):
            return to_jsonable(json.loads(text, parse_constant=int))
        return text


class _RetryableWebError(ToolError):
    """A request got no response, and it is safe to send again."""


def tool_name(method: str) -> str:
    return f"web_{method.lower()}"


def tool_description(method: str) -> str:
    """Return the description that a model reads for this method's tool."""
    gives = "the status and the headers" if method == "HEAD" else "the body of the response"
    body = "" if method in READ_METHODS else " A body that is text is sent as it is, and any other as JSON."
    return f"Send an HTTP {method} request, and get {gives}. query is added to that of the url.{body}"


async def fetch(
    ctx: WebContext, url: str, headers: dict[str, str] | None = None, query: dict[str, str] | str = ""
) -> Any:
    """Send a GET or HEAD request. This is `send` without the `body` parameter."""
    return await send(ctx, url, headers, query)


async def send(
    ctx: WebContext, url: str, headers: dict[str, str] | None = None, query: dict[str, str] | str = "", body: Any = None
) -> Any:
    """Send a request and follow its redirects.

    A failure raises `NoAnswerError` if a write may have taken effect, and otherwise `ToolError`.
    """
    guard = UrlGuard(ctx.options, tool_name(ctx.method))
    refusal = f"the request to {clip(url, 200)} was not made"
    # Set once a redirect suggests that a write took effect. Any later failure then leaves the outcome unknown.
    outcome_note = ""
    try:
        request = _build_request(ctx, _with_query(_parse_url(url), query), headers or {}, body)
        for _ in range(limits.REDIRECTS + 1):
            reply = await _send_with_retries(ctx, guard, request)
            status, redirects = reply.response.status_code, reply.response.has_redirect_location
            if request.method not in READ_METHODS:
                if status in NO_ANSWER_STATUSES:
                    raise NoAnswerError(str(reply.failure()))
                outcome_note = redirect_note(request.method, status)
            if not redirects or ctx.options.flag("_disallow_redirects", False):
                return await reply.result(ctx.method)
            location = reply.response.headers["location"]
            refusal = f"the redirect to {clip(location, 200)} was not followed"
            redirected = _redirect_request(request, status, location)
            arguments = {"url": str(redirected.url), "body": None if redirected.body is None else body}
            tool = tool_name(redirected.method)
            guard.check_redirect(tool, arguments, same_origin=redirected.origin == request.origin)
            request = redirected
        raise ToolError(f"gave up after {limits.REDIRECTS} redirects")
    except RefusedUrlError as reason:
        failure = ToolError(f"{refusal}: {reason}")
    except ToolError as error:
        failure = error
    raise NoAnswerError(f"{outcome_note}: {failure}") if outcome_note else failure


def _parse_url(text: str) -> httpx.URL:
    """Parse a URL, and refuse it unless httpx and the policy's `host` condition agree on its host."""
    scheme = re.match(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,30})://", text)
    if scheme and scheme[1].lower() not in _DEFAULT_PORTS:
        raise RefusedUrlError(f"its scheme is {scheme[1]}, and only http and https can be used")
    with suppress(httpx.InvalidURL, ValueError):
        url, host = httpx.URL(text.strip()), host_of(text)
        if host and host == canonical_host(url.raw_host.decode()) and (url.port is None or 0 < url.port < 2**16):
            return url
    raise RefusedUrlError("it is not a whole URL with a clear host, such as https://example.com/page")


def _with_query(url: httpx.URL, query: dict[str, str] | str) -> httpx.URL:
    """Append query parameters, given as a dict, as JSON text or as a query string."""
    if isinstance(query, str) and query.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            query = json.loads(query)
    try:
        added = quote(query.lstrip("?"), "%&=+/:,;@") if isinstance(query, str) else str(httpx.QueryParams(query))
        return url.copy_with(query=b"&".join(filter(None, (url.query, added.encode())))) if added else url
    except (httpx.InvalidURL, ValueError) as error:
        raise ToolError(f"query cannot be used: {error}") from None


def _build_request(ctx: WebContext, url: httpx.URL, given: dict[str, str], body: Any) -> _WebRequest:
    headers: dict[str, str] = {}
    if url.userinfo:
        headers["authorization"] = f"Basic {base64.b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
    if body is not None and not isinstance(body, str):
        headers["content-type"], body = "application/json", json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    for name, value in given.items():
        if not _HEADER_NAME.fullmatch(name) or not value.replace("\t", " ").isprintable():
            raise ToolError(f'the header "{clip(name, 100)}" has a character that a header cannot hold')
        if _FORBIDDEN_HEADERS.fullmatch(name.lower()):
            raise ToolError(f'the header "{clip(name, 100)}" cannot be set; leave it out')
        if name.lower() != "accept-encoding":
            headers[name.lower()] = value.strip()
    content = None if body is None else body.encode()
    if content and len(content) > (limit := ctx.options.limit("_max_request_body_bytes", limits.REQUEST_BODY_BYTES)):
        raise RefusedUrlError(f"its body has {len(content):,} bytes, and _max_request_body_bytes is {limit:,}")
    return _WebRequest(ctx.method, url, headers, content)


def _redirect_request(request: _WebRequest, status: int, location: str) -> _WebRequest:
    """Return the request that follows a redirect, or raise if following it is not safe."""
    try:
        redirected = replace(request, url=_parse_url(str(request.url.join(location))))
    except (httpx.InvalidURL, ValueError):
        raise RefusedUrlError("it is not a URL") from None
    if request.method not in READ_METHODS and status in (301, 302, 303):
        # A 302 can mean that a form's POST succeeded, but also that the site has moved, for example to https.
        moved = redirected.origin != request.origin and redirected.url.path == request.url.path
        if status != 303 and (status == 301 or moved or request.method != "POST"):
            raise RefusedUrlError(f"it is no result of the {request.method}; if the address has changed, use that one")
        headers = {name: value for name, value in request.headers.items() if name != "content-type"}
        redirected = replace(redirected, method="GET", headers=headers, body=None)
    if redirected.origin == request.origin:
        return redirected
    if redirected.method not in READ_METHODS:
        raise RefusedUrlError(f"a {request.method} is not passed on to another server, so make a call of its own")
    # Any other header may hold a credential, which another origin must not get.
    kept = {name: value for name, value in redirected.headers.items() if name in ("accept", "user-agent", "range")}
    return replace(redirected, headers=kept)


async def _send_with_retries(ctx: WebContext, guard: UrlGuard, request: _WebRequest) -> _WebResponse:
    """Send the request. Only a read is retried, after a network error or a 5xx status."""
    options = ctx.options
    is_read = request.method in READ_METHODS
    attempts = min(int(options.number("_max_attempts", 3)), limits.WEB_ATTEMPTS) if is_read else 1
    backoff_ms, max_backoff_ms = options.number("_initial_backoff_ms", 250), options.number("_max_backoff_ms", 5000)
    for _ in range(attempts - 1):
        with suppress(_RetryableWebError):
            if not (reply := await _send_once(ctx, guard, request)).response.is_server_error:
                return reply
        await asyncio.sleep(min(backoff_ms, max_backoff_ms) * random.uniform(0.5, 1) / 1000)
        backoff_ms *= 2
    return await _send_once(ctx, guard, request)


async def _send_once(ctx: WebContext, guard: UrlGuard, request: _WebRequest) -> _WebResponse:
    """Resolve and check the host, and try its addresses in turn until one accepts the connection."""
    origin, seconds = request.origin, ctx.options.number("_request_timeout_seconds", 30)
    guard.check_origin(origin)
    sent = asyncio.Event()
    try:
        async with asyncio.timeout(seconds if seconds > 0 else None):
            addresses = await _resolve_host(ctx, origin.host)
            guard.check_addresses(origin, addresses)
            for address in addresses[:-1]:
                with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    return await _send_to_address(ctx, request, address, sent)
            return await _send_to_address(ctx, request, addresses[-1], sent)
    except NetworkSettingError as error:
        raise ToolError(str(error)) from None
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        problem = f"cannot connect to {origin.host}: {str(error) or 'it did not answer'}"
    except TimeoutError:
        problem = f"{origin.host} did not reply within {seconds:g} s"
    except (httpx.HTTPError, OSError) as error:
        problem = f"the connection to {origin.host} failed: {str(error).rstrip('.') or 'it broke'}"
    if sent.is_set() and request.method not in READ_METHODS:
        raise NoAnswerError(problem)
    raise _RetryableWebError(problem)


async def _resolve_host(ctx: WebContext, host: str) -> list[str]:
    with suppress(ValueError):
        return [str(ip_address(host))]
    with suppress(OSError):
        if addresses := await ctx.resolve(host):
            return addresses
    raise _RetryableWebError(f"cannot find the host {host}")


async def _send_to_address(ctx: WebContext, request: _WebRequest, address: str, sent: asyncio.Event) -> _WebResponse:
    """Send the request to one IP address. Set `sent` once any of it may have reached the server."""

    async def trace(event: str, _: object) -> None:
        if event == "http11.send_request_headers.started":
            sent.set()

    url, limit = request.url, ctx.options.limit("_max_response_bytes", limits.RESPONSE_BYTES, limits.VALUE_BYTES // 4)
    tls = await asyncio.to_thread(tls_for, url, ctx.environ)
    headers = {"host": url.netloc.decode(), **_DEFAULT_HEADERS, **request.headers}
    outgoing = httpx.Request(
        request.method,
        url.copy_with(host=address),
        headers={name.title(): value.encode() for name, value in headers.items()},  # pyright: ignore[reportArgumentType]
        content=request.body,
        # The URL holds the address, so name the host for the certificate check.
        extensions={"sni_hostname": request.origin.host, "timeout": {"connect": _CONNECT_SECONDS}, "trace": trace},
    )
    async with httpx.AsyncHTTPTransport(verify=tls, trust_env=False) as transport:
        response = await transport.handle_async_request(outgoing)
        try:
            return await _WebResponse.read(response, limit)
        finally:
            await response.aclose()
