"""The tools of `native-web`.

Each request goes to an address that was checked, never to a name that could be looked up again, and through no proxy.
"""

import asyncio
import base64
import json
import random
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any
from urllib.parse import quote

import httpx

from ....compiler.policy.patterns import canonical_host, host_of
from ....schemas import limits
from ....schemas.text import clip
from ...network import NetworkSettingError, tls_for
from ..errors import NO_ANSWER_STATUSES, NoAnswerError, ToolError, redirect_note
from .options import ToolOptions
from .replies import Reply
from .url_guard import Origin, RefusedUrlError, UrlGuard

Resolver = Callable[[str], Awaitable[list[str]]]

READS = ("GET", "HEAD")
METHODS = (*READS, "POST", "PUT", "PATCH", "DELETE")

_PORTS = {"http": 80, "https": 443}
_OUR_HEADERS = {"user-agent": "chainwright", "accept": "*/*", "accept-encoding": "gzip"}
# With these, one request could reach another site on the same address, be read as two, or be more than a read.
_NOT_THE_CALLERS = re.compile(
    r"host|content-length|transfer-encoding|connection|upgrade|te|expect|proxy-.*|x-(http-)?method(-override)?"
)
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONNECT_SECONDS = 10


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(each[4][0]) for each in found))


@dataclass(frozen=True)
class Web:
    """What one call runs under."""

    environ: Mapping[str, str]
    resolve: Resolver
    method: str
    keys: ToolOptions


@dataclass(frozen=True)
class _Request:
    method: str
    url: httpx.URL
    headers: dict[str, str]
    body: bytes | None

    @property
    def origin(self) -> Origin:
        host = canonical_host(self.url.raw_host.decode()) or ""
        return Origin(self.url.scheme, host, self.url.port or _PORTS[self.url.scheme])


class _NoReplyError(ToolError):
    """Trying again may help."""


def tool_name(method: str) -> str:
    return f"web_{method.lower()}"


def description_of(method: str) -> str:
    gives = "the status and the headers" if method == "HEAD" else "the body of the response"
    body = "" if method in READS else " A body that is text is sent as it is, and any other as JSON."
    return f"Send an HTTP {method} request, and get {gives}. query is added to that of the url.{body}"


async def fetch(web: Web, url: str, headers: dict[str, str] | None = None, query: dict[str, str] | str = "") -> Any:
    return await send(web, url, headers, query)


async def send(
    web: Web, url: str, headers: dict[str, str] | None = None, query: dict[str, str] | str = "", body: Any = None
) -> Any:
    destinations = UrlGuard(web.keys, tool_name(web.method))
    refusal = f"the request to {clip(url, 200)} was not made"
    doubt = ""
    try:
        request = _request(web, _with_query(_parsed(url), query), headers or {}, body)
        for _ in range(limits.REDIRECTS + 1):
            reply = await _persist(web, destinations, request)
            status, redirects = reply.response.status_code, reply.response.has_redirect_location
            if request.method not in READS:
                if status in NO_ANSWER_STATUSES:
                    raise NoAnswerError(str(reply.failure()))
                doubt = redirect_note(request.method, status)
            if not redirects or web.keys.flag("_disallow_redirects", False):
                return await reply.result(web.method)
            location = reply.response.headers["location"]
            refusal = f"the redirect to {clip(location, 200)} was not followed"
            following = _redirected(request, status, location)
            arguments = {"url": str(following.url), "body": None if following.body is None else body}
            tool = tool_name(following.method)
            destinations.check_redirect(tool, arguments, same_origin=following.origin == request.origin)
            request = following
        raise ToolError(f"gave up after {limits.REDIRECTS} redirects")
    except RefusedUrlError as why:
        failure = ToolError(f"{refusal}: {why}")
    except ToolError as error:
        failure = error
    raise NoAnswerError(f"{doubt}: {failure}") if doubt else failure


def _parsed(text: str) -> httpx.URL:
    """Only a URL whose host we and a policy's `host` condition read alike."""
    scheme = re.match(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,30})://", text)
    if scheme and scheme[1].lower() not in _PORTS:
        raise RefusedUrlError(f"its scheme is {scheme[1]}, and only http and https can be used")
    with suppress(httpx.InvalidURL, ValueError):
        url, host = httpx.URL(text.strip()), host_of(text)
        if host and host == canonical_host(url.raw_host.decode()) and (url.port is None or 0 < url.port < 2**16):
            return url
    raise RefusedUrlError("it is not a whole URL with a clear host, such as https://example.com/page")


def _with_query(url: httpx.URL, query: dict[str, str] | str) -> httpx.URL:
    if isinstance(query, str) and query.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            query = json.loads(query)
    try:
        added = quote(query.lstrip("?"), "%&=+/:,;@") if isinstance(query, str) else str(httpx.QueryParams(query))
        return url.copy_with(query=b"&".join(filter(None, (url.query, added.encode())))) if added else url
    except (httpx.InvalidURL, ValueError) as error:
        raise ToolError(f"query cannot be used: {error}") from None


def _request(web: Web, url: httpx.URL, given: dict[str, str], body: Any) -> _Request:
    headers: dict[str, str] = {}
    if url.userinfo:
        headers["authorization"] = f"Basic {base64.b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
    if body is not None and not isinstance(body, str):
        headers["content-type"], body = "application/json", json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    for name, value in given.items():
        if not _HEADER_NAME.fullmatch(name) or not value.replace("\t", " ").isprintable():
            raise ToolError(f'the header "{clip(name, 100)}" has a character that a header cannot hold')
        if _NOT_THE_CALLERS.fullmatch(name.lower()):
            raise ToolError(f'the header "{clip(name, 100)}" cannot be set; leave it out')
        if name.lower() != "accept-encoding":
            headers[name.lower()] = value.strip()
    content = None if body is None else body.encode()
    if content and len(content) > (most := web.keys.limit("_max_request_body_bytes", limits.REQUEST_BODY_BYTES)):
        raise RefusedUrlError(f"its body has {len(content):,} bytes, and _max_request_body_bytes is {most:,}")
    return _Request(web.method, url, headers, content)


def _redirected(request: _Request, status: int, location: str) -> _Request:
    try:
        following = replace(request, url=_parsed(str(request.url.join(location))))
    except (httpx.InvalidURL, ValueError):
        raise RefusedUrlError("it is not a URL") from None
    if request.method not in READS and status in (301, 302, 303):
        # A form's POST is answered with 302 once it is done, but so is one to a site that has moved, as to https.
        moved = following.origin != request.origin and following.url.path == request.url.path
        if status != 303 and (status == 301 or moved or request.method != "POST"):
            raise RefusedUrlError(f"it is no result of the {request.method}; if the address has changed, use that one")
        headers = {name: value for name, value in request.headers.items() if name != "content-type"}
        following = replace(following, method="GET", headers=headers, body=None)
    if following.origin == request.origin:
        return following
    if following.method not in READS:
        raise RefusedUrlError(f"a {request.method} is not passed on to another server, so make a call of its own")
    # Any header may be a credential.
    kept = {name: value for name, value in following.headers.items() if name in ("accept", "user-agent", "range")}
    return replace(following, headers=kept)


async def _persist(web: Web, destinations: UrlGuard, request: _Request) -> Reply:
    """Only a read is tried again."""
    keys = web.keys
    attempts = min(int(keys.number("_max_attempts", 3)), limits.WEB_ATTEMPTS) if request.method in READS else 1
    pause, longest = keys.number("_initial_backoff_ms", 250), keys.number("_max_backoff_ms", 5000)
    for _ in range(attempts - 1):
        with suppress(_NoReplyError):
            if not (reply := await _attempt(web, destinations, request)).response.is_server_error:
                return reply
        await asyncio.sleep(min(pause, longest) * random.uniform(0.5, 1) / 1000)
        pause *= 2
    return await _attempt(web, destinations, request)


async def _attempt(web: Web, destinations: UrlGuard, request: _Request) -> Reply:
    origin, seconds = request.origin, web.keys.number("_request_timeout_seconds", 30)
    destinations.check_origin(origin)
    sent = asyncio.Event()
    try:
        async with asyncio.timeout(seconds if seconds > 0 else None):
            addresses = await _addresses(web, origin.host)
            destinations.check_addresses(origin, addresses)
            for address in addresses[:-1]:
                with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    return await _exchange(web, request, address, sent)
            return await _exchange(web, request, addresses[-1], sent)
    except NetworkSettingError as error:
        raise ToolError(str(error)) from None
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        problem = f"cannot connect to {origin.host}: {str(error) or 'it did not answer'}"
    except TimeoutError:
        problem = f"{origin.host} did not reply within {seconds:g} s"
    except (httpx.HTTPError, OSError) as error:
        problem = f"the connection to {origin.host} failed: {str(error).rstrip('.') or 'it broke'}"
    raise NoAnswerError(problem) if sent.is_set() and request.method not in READS else _NoReplyError(problem)


async def _addresses(web: Web, host: str) -> list[str]:
    with suppress(ValueError):
        return [str(ip_address(host))]
    with suppress(OSError):
        if addresses := await web.resolve(host):
            return addresses
    raise _NoReplyError(f"cannot find the host {host}")


async def _exchange(web: Web, request: _Request, address: str, sent: asyncio.Event) -> Reply:
    async def trace(event: str, _: object) -> None:
        if event == "http11.send_request_headers.started":
            sent.set()

    url, most = request.url, web.keys.limit("_max_response_bytes", limits.RESPONSE_BYTES, limits.VALUE_BYTES // 4)
    tls = await asyncio.to_thread(tls_for, url, web.environ)
    headers = {"host": url.netloc.decode(), **_OUR_HEADERS, **request.headers}
    outgoing = httpx.Request(
        request.method,
        url.copy_with(host=address),
        headers={name.title(): value.encode() for name, value in headers.items()},  # pyright: ignore[reportArgumentType]
        content=request.body,
        # The certificate is checked against the name.
        extensions={"sni_hostname": request.origin.host, "timeout": {"connect": _CONNECT_SECONDS}, "trace": trace},
    )
    async with httpx.AsyncHTTPTransport(verify=tls, trust_env=False) as transport:
        response = await transport.handle_async_request(outgoing)
        try:
            return await Reply.read(response, most)
        finally:
            await response.aclose()
