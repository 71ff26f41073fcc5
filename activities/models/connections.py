"""Kept-alive HTTP connections to one server."""

import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

import httpx

# gunicorn closes an idle connection after 2 s; uvicorn, llama.cpp and Node after 5 s. A request that meets the closing
# fails, and only the chain's retry policy may send it again, so a connection is given up well before then.
_IDLE_SECONDS = 1.5
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
# A model may think for minutes before its first byte, and the caller has the deadline.
_TIMEOUT = httpx.Timeout(None, connect=10).as_dict()


class Connections:
    """As many connections as there are calls at once.

    Each has a transport to itself, because httpx's pool does work quadratic in its size on every request.
    """

    def __init__(self, tls: ssl.SSLContext, proxy: httpx.URL | None) -> None:
        self._tls = tls
        self._proxy = proxy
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
            request = httpx.Request("POST", url, headers=headers, content=body, extensions={"timeout": _TIMEOUT})
            response = await transport.handle_async_request(request)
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
