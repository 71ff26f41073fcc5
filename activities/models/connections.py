"""Kept-alive HTTP connections to one server."""

import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any

import httpx

# uvicorn, llama.cpp and Node close an idle connection after 5 s. Giving it up sooner avoids a race with them.
_IDLE_SECONDS = 4.0
_STALE_SECONDS = 2.0
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
# A model may think for minutes before its first byte, and the caller has the deadline.
_TIMEOUT = httpx.Timeout(None, connect=10).as_dict()


class Connections:
    """As many connections as there are calls at once.

    Each has a transport to itself, because httpx's pool does work quadratic in its size on every request.
    """

    def __init__(self, tls: ssl.SSLContext, proxy: httpx.URL | None, stale_seconds: float = _STALE_SECONDS) -> None:
        self._tls = tls
        self._proxy = proxy
        self._stale_seconds = stale_seconds
        self._idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = deque()
        self._closed = False

    @asynccontextmanager
    async def post(self, url: httpx.URL, headers: dict[str, str], body: bytes) -> AsyncGenerator[httpx.Response]:
        """The response, unread. Leaving before its end closes the connection."""
        while self._idle and time.monotonic() - self._idle[0][0] > _IDLE_SECONDS:
            await self._idle.popleft()[1].aclose()
        transport = (
            self._idle.pop()[1]
            if self._idle
            else httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=_ONE)
        )
        try:
            response = await self._send(transport, httpx.Request("POST", url, headers=headers, content=body))
            try:
                yield response
            finally:
                await response.aclose()
        except BaseException:
            await transport.aclose()
            raise
        if self._closed:
            await transport.aclose()
        else:
            self._idle.append((time.monotonic(), transport))

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            await self._idle.pop()[1].aclose()

    async def _send(self, transport: httpx.AsyncHTTPTransport, request: httpx.Request) -> httpx.Response:
        reused = True

        async def watch(event: str, _: dict[str, Any]) -> None:
            nonlocal reused
            reused = reused and not event.endswith(".connect_tcp.started")

        request.extensions = {"timeout": _TIMEOUT, "trace": watch}
        started = time.monotonic()
        try:
            return await transport.handle_async_request(request)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            # A used connection that ends at once with no response was being closed as idle while we wrote to it.
            # After longer, the server may have worked on the request, and only the retry policy may repeat it.
            if not reused or time.monotonic() - started > self._stale_seconds:
                raise
        return await transport.handle_async_request(request)
