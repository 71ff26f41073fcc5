"""Temporal's codec protocol over HTTP: `POST /decode` and `POST /encode` each take and return a list of payloads."""

import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import uvicorn
from google.protobuf import json_format
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.converter import PayloadCodec

from ...runtime.errors import MissingKeyError
from ...runtime.peers import is_owner
from ...runtime.project import Project
from ...runtime.settings import load_settings
from ...runtime.temporal.converter import data_converter
from ...schemas import limits
from ...schemas.errors import RefusedError
from ..connection import LazyStore
from .expand import Expander

PATHS = ("/decode", "/encode")

_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_JSON = b"json/plain"


def create_codec_app(store: LazyStore, codec: PayloadCodec | None, ui_url: str, *, owner_only: bool) -> Starlette:
    """Return the endpoint for the web UI at `ui_url`. `codec` encrypts and decrypts, in a project that has a key."""
    origins, expander = _origins(ui_url), Expander(lambda: store.values)

    async def encode(payload: Payload) -> Payload:
        return (await codec.encode([payload]))[0] if codec else payload

    async def decode(payload: Payload) -> Payload:
        try:
            plain = (await codec.decode([payload]))[0] if codec else payload
        except MissingKeyError as error:
            return _json_payload(str(error))
        if plain.metadata.get("encoding") == _JSON:
            with suppress(ValueError, RecursionError):
                data = json.loads(plain.data)
                if (expanded := await expander.expand(data)) != data:
                    return _json_payload(expanded)
        return plain

    async def respond(convert: Callable[[Payload], Awaitable[Payload]], request: Request) -> Response:
        if owner_only and not is_owner(request.client, request.scope.get("server")):
            raise HTTPException(403, "the codec answers only the user who runs it")
        # A browser names the origin of each POST, also after DNS rebinding. A program such as `temporal` names none.
        if request.headers.get("origin") not in (None, *origins):
            raise HTTPException(403, "the codec answers no web page but Temporal's UI")
        converted = Payloads(payloads=[await convert(each) for each in await _read_payloads(request)])
        return Response(json_format.MessageToJson(converted, indent=None), media_type="application/json")

    routes = [
        Route(path, partial(respond, convert), methods=["POST"])
        for path, convert in zip(PATHS, (decode, encode), strict=True)
    ]
    cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["POST"], allow_headers=["X-Namespace"])
    return Starlette(routes=routes, middleware=[cors])


def serve_codec(project: Project, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve the endpoint for a cluster, until a signal ends it."""
    settings = load_settings(project)
    if not settings.ui_url:
        raise RefusedError("set ui_url or CHAINWRIGHT_UI_URL to the address of the cluster's web UI")
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise RefusedError(f"cannot listen on {host}, port {port}: {error.strerror}; change --host or --port") from None
    owner_only = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    store, codec = LazyStore(project, settings), data_converter().payload_codec
    announce(f"serving http://{host}:{port} to {settings.ui_url}, for {'you' if owner_only else 'whoever reaches it'}")
    run_server(create_codec_app(store, codec, settings.ui_url, owner_only=owner_only), listener)


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    # With proxy headers, a caller could choose the address by which its user is looked up.
    config = uvicorn.Config(app, log_config=None, proxy_headers=False, server_header=False, ws="none", lifespan="off")
    uvicorn.Server(config).run([listener])


def _origins(ui_url: str) -> list[str]:
    """Return the web UI's origin, under both of its names if it is on loopback."""
    url = urlsplit(ui_url)
    if url.hostname not in _LOOPBACK_NAMES:
        return [f"{url.scheme}://{url.netloc}"]
    return [f"{url.scheme}://{url.netloc.replace(url.hostname, name)}" for name in _LOOPBACK_NAMES]


async def _read_payloads(request: Request) -> Collection[Payload]:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limits.REQUEST_BYTES:
            raise HTTPException(413, f"a request's body may take up to {limits.REQUEST_BYTES // limits.MIB} MiB")
    try:
        return json_format.Parse(bytes(body), Payloads(), ignore_unknown_fields=True).payloads
    except (json_format.ParseError, ValueError):
        raise HTTPException(400, 'the body must be JSON such as {"payloads": [{"metadata": …, "data": …}]}') from None


def _json_payload(data: object) -> Payload:
    return Payload(metadata={"encoding": _JSON}, data=json.dumps(data).encode())
