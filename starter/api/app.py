"""The API's ASGI application, and the server that runs it."""

import json
import logging
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route

from ...runtime.project import Project
from ...runtime.telemetry import setup_telemetry
from ...schemas.errors import ChainwrightError, RefusedError
from ...schemas.formats.simulation_task import json_schema
from .attachments import attachment_routes
from .auth import DOCS, INBOX, AppState, AuthMiddleware, is_loopback
from .docs import for_project
from .errors import Problem, documented_errors, handle_error
from .events import event_routes
from .inbox import asks, runs, sign_in
from .routes import ask_routes, run_routes, task_routes
from .tokens import TokenFile

_MCP = "/mcp"
_STOP_SECONDS = 15
_HEALTH_TIMEOUT = timedelta(seconds=3)
_DESCRIPTION = "Start a project's workflows and simulation tasks, follow them, and answer what they ask."
_TASK_EXAMPLE = {"objective": "Find the temperature after 100 s", "domain": "SCIENTIFIC_DISCOVERY"}

_log = logging.getLogger("chainwright")


def create_app(state: AppState) -> FastAPI:
    # This serves Swagger UI's own files, so the docs need no network and run no third-party script on this origin.
    app = FastAPIOffline(
        title="Chainwright",
        version=version("chainwright"),
        description=_DESCRIPTION,
        docs_url=DOCS,
        redoc_url=None,
        static_url=f"{DOCS}/static",
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        telemetry={"operation_spans": False, "exclude": lambda scope: scope["path"] == "/health"},
    )
    app.state.shared = state
    app.add_middleware(AuthMiddleware, state=state)
    for kind in (HTTPException, RequestValidationError, ChainwrightError, Exception):
        app.add_exception_handler(kind, handle_error)
    for router in (run_routes, attachment_routes, task_routes, ask_routes, event_routes):
        app.include_router(router, responses=documented_errors(401, 403, 404, 422, 503))
    # `sign_in` is last, because it has the page for every other path.
    for pages in (asks, runs, sign_in):
        app.include_router(pages.routes, prefix=INBOX, include_in_schema=False)
    app.get("/health", tags=["server"], responses=documented_errors(403, 503))(health)
    # The document takes longer to build than the rest of the app, so it waits for its first request.
    build_document = app.openapi
    document = cache(lambda: _with_task_schemas(build_document()))
    app.openapi = lambda: for_project(document(), state)
    return app


async def health(request: Request) -> dict[Literal["status"], Literal["ok"]]:
    """Check that Temporal responds. This needs no token."""
    connection = request.app.state.shared.connection
    with connection.translate_errors():
        await (await connection.client()).service_client.check_health(timeout=_HEALTH_TIMEOUT)
    return {"status": "ok"}


def _with_task_schemas(document: dict[str, Any]) -> dict[str, Any]:
    """Add the schemas that FastAPI cannot derive from the routes.

    The task routes take plain JSON and leave validation to the compiler, whose messages are better.
    """
    task = json.loads(json.dumps(json_schema()).replace("#/$defs/", "#/components/schemas/Task"))
    del task["$schema"]
    sections = task.pop("$defs")
    document["components"]["schemas"] |= {
        "Problem": Problem.model_json_schema(),
        "TaskRequest": {**task, "examples": [_TASK_EXAMPLE]},
        "Envelope": sections.pop("envelope"),
        **{f"Task{name}": section for name, section in sections.items()},
    }
    paths = document["paths"]
    for part, name in (
        (paths["/tasks"]["post"]["requestBody"], "TaskRequest"),
        (paths["/tasks/{run_id}"]["get"]["responses"]["200"], "Envelope"),
    ):
        part["content"]["application/json"]["schema"] = {"$ref": f"#/components/schemas/{name}"}
    return document


class ApiServer(uvicorn.Server):
    """A Uvicorn server for a project. It binds its port when it is created, so `url` is known before it serves.

    `mcp` names the workflows to offer as MCP tools, whose runs get `mcp_vars`.
    """

    def __init__(
        self, project: Project, host: str, port: int, mcp: Sequence[str] = (), mcp_vars: Mapping[str, str] | None = None
    ) -> None:
        family, address = _resolve(host, port)
        public = not is_loopback(address[0])
        if public and not TokenFile(project).read():
            raise RefusedError(
                f"other machines can reach {host}, so serving there needs a token; add one with "
                "`chainwright token add NAME --role submit`, or serve on loopback with `--host 127.0.0.1`"
            )
        # Set up tracing now, or the first request would not be traced.
        setup_telemetry()
        self.state = AppState(project, public=public)
        app, self._mcp = create_app(self.state), None
        if mcp:
            from .mcp_server import McpServer  # The SDK is slow to load.

            self._mcp = McpServer(self.state, mcp, mcp_vars or {})
            app.router.routes.append(Route(_MCP, self._mcp))
        # Proxy headers are left alone, because `AuthMiddleware` checks for them and nothing uses the caller's address.
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                proxy_headers=False,
                server_header=False,
                ws="none",
                lifespan="off",
                timeout_graceful_shutdown=_STOP_SECONDS,
            )
        )
        try:
            self._socket = socket.create_server(address, family=family)
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (")[0]
            raise RefusedError(f"cannot listen on {host}, port {port}: {reason}; change --host or --port") from None
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._mcp:
            await self._mcp.check()
        # Only the embedded server is needed at once. A cluster that is down gives 503s until it is back.
        if self.state.connection.embedded:
            await self.state.connection.client(refresh_worker=True)
        await super().startup([self._socket])
        needs = "no token is needed, from this machine only" if self.state.tokens() is None else "callers need a token"
        _log.info(
            "serving on %s (%s); the inbox is at %s, and the docs at %s",
            self.url,
            needs,
            self.url + INBOX,
            self.url + DOCS,
        )
        if self._mcp:
            _log.info("MCP clients find %s at %s", ", ".join(self._mcp.workflows), self.url + _MCP)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Interrupt long polls and streams first, so that their callers get a response."""
        self.state.closing.set()
        await super().shutdown([self._socket])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    """Return the address to bind, preferring IPv4."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise RefusedError(f'"{host}" is no address of this machine; give one such as 127.0.0.1') from None
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address
