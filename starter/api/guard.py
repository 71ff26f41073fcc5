"""What every request passes before a route sees it. A path needs a caller unless it is listed here."""

import ipaddress
import re
from urllib.parse import unquote

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...schemas import limits
from .office import Office
from .problems import respond

DOCS = "/docs"
PUBLIC = ("/health", "/openapi.json", DOCS)

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::\d{1,5})?")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_HOW_TO_OPEN = "to let others in, add a token with `chainwright token add`"
_RESPONSE_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    # In a frame, the docs page could be clicked through by the page around it.
    "Content-Security-Policy": "frame-ancestors 'none'",
}


class Guard:
    def __init__(self, app: ASGIApp, office: Office) -> None:
        self._app = app
        self._office = office

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_RESPONSE_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        scope["path"] = _routable(scope["raw_path"])
        request = Request(scope, receive)
        try:
            self._admit(request)
            unread: list[Message] = [{"type": "http.request", "body": await _body(request)}]
        except HTTPException as refusal:
            return await respond(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send_marked)
        except ClientDisconnect:
            return None

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send_marked)

    def _admit(self, request: Request) -> None:
        path, headers = request.scope["path"], request.headers
        public = request.method in ("GET", "HEAD") and (path in PUBLIC or path.startswith(f"{DOCS}/"))
        # A browser adds no token by itself, so these checks matter only where none is needed.
        if self._office.tokens() is None:
            _require_local(headers)
            if not public:
                _require_no_page(headers)
        if not public:
            request.state.identity = self._office.identify(headers.get("authorization"))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _routable(raw_path: bytes) -> str:
    """The path, decoded but for `%` and the slashes inside a segment. A run's id may have both."""
    segments = raw_path.decode("latin-1").split("/")
    return "/".join(unquote(segment).replace("%", "%25").replace("/", "%2F") for segment in segments)


def _require_local(headers: Headers) -> None:
    """A site can point its own name at loopback, and the browser then takes this server for that site's."""
    host = _HOST.fullmatch(headers.get("host", "").lower())
    if host is None or not (host["name"] == "localhost" or is_loopback(host["six"] or host["name"])):
        raise HTTPException(403, f"without tokens, the Host must be localhost or a loopback address; {_HOW_TO_OPEN}")
    if any(name in headers for name in _PROXY_HEADERS):
        raise HTTPException(403, f"without tokens, a request cannot come through a proxy; {_HOW_TO_OPEN}")


def _require_no_page(headers: Headers) -> None:
    """Of web pages, only the server's own docs may call it."""
    own = f"http://{headers['host']}".lower()
    foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign or headers.get("origin", own).lower() != own:
        raise HTTPException(403, "a web page of another origin cannot use this API")


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"a request's body may take up to {limits.REQUEST_BYTES // limits.MIB} MiB")
    if int(request.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limits.REQUEST_BYTES:
            raise too_large
    # A page can send a form or plain text anywhere, but JSON only with the server's leave.
    if body and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, 'send the body as JSON, with the header "Content-Type: application/json"')
    return bytes(body)
