"""Authentication: the state that all requests share, and the middleware that every request passes first.

A project without tokens serves only the user who runs the server. Once it has one, every path outside `PUBLIC_PATHS`
needs one. The inbox's pages make these checks themselves, because they show a refusal as a page.
"""

import asyncio
import ipaddress
import logging
import re
from dataclasses import dataclass
from urllib.parse import unquote

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...runtime.peers import is_owner
from ...runtime.project import Project
from ...runtime.settings import Settings, load_settings
from ...schemas import limits
from ...schemas.errors import RefusedError, UnavailableError
from ...schemas.stored import Caller
from ..connection import Connection
from ..runs.checks import os_user_name
from .errors import Redactor, error_response
from .tokens import ROLES, Role, Token, TokenFile, find_token

DOCS = "/docs"
INBOX = "/inbox"
UPLOADS = "/attachments"
UPLOAD_TYPE = "application/octet-stream"
PUBLIC_PATHS = ("/health", "/openapi.json", DOCS)

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::(?P<port>[0-9]{1,5}))?")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_HOW_TO_OPEN = "to let others in, add a token with `chainwright token add`"
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    # This prevents clickjacking of the docs page.
    "Content-Security-Policy": "frame-ancestors 'none'",
}
_MAX_SIMULATION_CHECKS = 4

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class Identity:
    """Who sent a request, and what they may do."""

    caller: Caller
    roles: tuple[Role, ...]

    @property
    def authenticated(self) -> bool:
        """False for the local user of a project that has no tokens."""
        return self.caller.authenticated

    def require(self, role: Role) -> None:
        """Raise a 403 unless the sender has this role."""
        if role not in self.roles:
            raise HTTPException(403, f'this needs a token with the role "{role}"')


class AppState:
    """What all requests share. `public` says that the server listens beyond loopback, so it always needs tokens."""

    def __init__(self, project: Project, *, public: bool) -> None:
        self.project = project
        settings = load_settings(project)
        self.connection = Connection(project, settings)
        self.redact = Redactor(project, settings)
        self.closing = asyncio.Event()
        self.simulation_checks = asyncio.Semaphore(_MAX_SIMULATION_CHECKS)
        """Limits concurrent starts of simulation tasks, because checking one's inputs takes a process."""
        self.upload_checks = asyncio.Semaphore(limits.PDF_READERS)
        self._tokens = TokenFile(project)
        self._requires_token = public or self._tokens.read() is not None

    def settings(self) -> Settings:
        """Load the settings anew, so that an edit needs no restart."""
        try:
            return load_settings(self.project)
        except RefusedError as error:
            raise _misconfigured("settings", error) from None

    def tokens(self) -> tuple[Token, ...] | None:
        """Return the valid tokens, or None if none is needed. Once one is needed, deleting the file lets nobody in."""
        try:
            tokens = self._tokens.read()
        except UnavailableError as error:
            raise _misconfigured("tokens", error) from None
        self._requires_token |= tokens is not None
        return (tokens or ()) if self._requires_token else None

    def local_caller(self) -> Caller:
        """Return the user who runs the server."""
        return Caller(principal=os_user_name(), scope=self.settings().network_scope)

    def identify(self, request: Request) -> Identity:
        """Return the identity in a request's `Authorization` header or, on a page, in its cookie. Else raise a 401."""
        authorization = request.headers.get("authorization")
        if self.tokens() is None and authorization is None:
            return Identity(self.local_caller(), ROLES)
        scheme, _, text = (authorization or "").partition(" ")
        if _is_page(request) and (cookie := request.cookies.get(cookie_name(request))):
            text = cookie
        elif scheme.lower() != "bearer":
            raise _unauthorized('this needs a token, sent as "Authorization: Bearer TOKEN"')
        token = self.valid_token(text.strip())
        if token.link and not _is_page(request):
            raise _unauthorized("the token of a personal link opens only the inbox")
        return Identity(Caller(principal=token.principal, scope=token.scope, authenticated=True), token.roles)

    def valid_token(self, text: str) -> Token:
        """Return the entry for a token's text, or raise a 401."""
        if (token := find_token(self.tokens() or (), text)) is None:
            raise _unauthorized("the token is unknown, or was removed")
        if token.expired:
            raise _unauthorized(f"the token expired at {token.expires_at:%Y-%m-%d %H:%M} UTC")
        return token


def cookie_name(request: Request) -> str:
    # A browser shares cookies among a host's ports, where two projects would sign each other out.
    host = _HOST.fullmatch(request.headers.get("host", "").lower())
    return f"chainwright{(host and host['port']) or ''}"


def _is_page(request: Request) -> bool:
    return f"{request.scope['path']}/".startswith(f"{INBOX}/")


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _misconfigured(what: str, error: Exception) -> HTTPException:
    _log.error("%s", error)
    return HTTPException(503, f"the server cannot read its {what}, and its log says why")


class AuthMiddleware:
    """Authenticates each request, checks its body's size and type, and adds security headers to the response."""

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope["path"] = _routing_path(scope["raw_path"])
        request = Request(scope, receive)
        try:
            if not _is_page(request):
                self._authenticate(request)
            unread: list[Message] = [{"type": "http.request", "body": await _read_body(request)}]
        except HTTPException as refusal:
            return await error_response(refusal.status_code, refusal.detail, refusal.headers)(
                scope, receive, send_with_headers
            )
        except ClientDisconnect:
            return None

        async def replay_body() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay_body, send_with_headers)

    def _authenticate(self, request: Request) -> None:
        path, headers = request.scope["path"], request.headers
        public = request.method in ("GET", "HEAD") and (path in PUBLIC_PATHS or path.startswith(f"{DOCS}/"))
        # A browser never adds a token by itself, so the checks against web pages matter only without tokens.
        if self._state.tokens() is None:
            require_local(headers)
            if not public:
                require_owner(request)
                _require_same_origin(headers)
        if not public:
            request.state.identity = self._state.identify(request)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _routing_path(raw_path: bytes) -> str:
    """Decode the path, except for `%` and slashes inside a segment, which a run's id may contain."""
    segments = raw_path.decode("latin-1").split("/")
    return "/".join(unquote(segment).replace("%", "%25").replace("/", "%2F") for segment in segments)


def require_local(headers: Headers) -> None:
    """Refuse proxies, and DNS rebinding, in which a web site points its own host name at loopback."""
    host = _HOST.fullmatch(headers.get("host", "").lower())
    if host is None or not (host["name"] == "localhost" or is_loopback(host["six"] or host["name"])):
        raise HTTPException(403, f"without tokens, the Host must be localhost or a loopback address; {_HOW_TO_OPEN}")
    if any(name in headers for name in _PROXY_HEADERS):
        raise HTTPException(403, f"without tokens, a request cannot come through a proxy; {_HOW_TO_OPEN}")


def require_owner(request: Request) -> None:
    """Refuse the processes of the machine's other users."""
    if not is_owner(request.client, request.scope.get("server")):
        raise HTTPException(403, f"without tokens, only the user who runs this server can use it; {_HOW_TO_OPEN}")


def _require_same_origin(headers: Headers) -> None:
    """Refuse requests from any web page but the server's own docs."""
    own = f"http://{headers['host']}".lower()
    foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign or headers.get("origin", own).lower() != own:
        raise HTTPException(403, "a web page of another origin cannot use this API")


async def _read_body(request: Request) -> bytes:
    is_upload = request.scope["path"] == UPLOADS
    limit = limits.ATTACHMENT_BYTES if is_upload else limits.REQUEST_BYTES
    too_large = HTTPException(413, f"a request's body may take up to {limit // limits.MIB} MiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    # A web page can post a form or plain text to any origin, but these need a CORS preflight, which we never allow.
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    form, wanted = ("the file's bytes", UPLOAD_TYPE) if is_upload else ("JSON", "application/json")
    if body and content_type != wanted and not _is_page(request):
        raise HTTPException(415, f'send the body as {form}, with the header "Content-Type: {wanted}"')
    return bytes(body)
