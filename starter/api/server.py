"""Listening, and stopping without leaving a caller in the dark."""

import logging
import socket

import uvicorn

from ...runtime.project import Project
from ...runtime.telemetry import setup_telemetry
from ...schemas.errors import RefusedError
from .app import create_app
from .guard import DOCS, is_loopback
from .office import Office
from .tokens import Tokens

_STOP_SECONDS = 15

_log = logging.getLogger("chainwright")


class Server(uvicorn.Server):
    """It holds its port from the moment it is made."""

    def __init__(self, project: Project, host: str, port: int) -> None:
        family, address = _resolve(host, port)
        public = not is_loopback(address[0])
        if public and not Tokens(project).read():
            raise RefusedError(
                f"other machines can reach {host}, so serving there needs a token; add one with "
                "`chainwright token add NAME --role submit`, or serve on loopback with `--host 127.0.0.1`"
            )
        # Now, or the first request would come before the tracer.
        setup_telemetry()
        self.office = Office(project, public=public)
        # The guard must see a proxy's headers for what they are, and nothing here uses the caller's address.
        super().__init__(
            uvicorn.Config(
                create_app(self.office),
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
        # A cluster that is down may come back, and is a 503 until then.
        if self.office.link.embedded:
            await self.office.link.client(starting=True)
        await super().startup([self._socket])
        needs = "no token is needed, from this machine only" if self.office.tokens() is None else "callers need a token"
        _log.info("serving on %s (%s); the docs are at %s%s", self.url, needs, self.url, DOCS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.office.closing.set()
        await super().shutdown([self._socket])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise RefusedError(f'"{host}" is no address of this machine; give one such as 127.0.0.1') from None
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address
