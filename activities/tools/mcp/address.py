"""The streamable HTTP transport: the SDK's, with bounded responses and the status of a refusal."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from ....runtime.variables import is_valid_header
from ....schemas import limits
from ...network import client_options, parse_http_url
from ..errors import NO_ANSWER_STATUSES, ToolError
from .config import MCP_FILE, McpServerConfig

_CONNECT_SECONDS = 15
_REFUSALS = (401, 403, 407, 413, 429, 503)
_REJECTIONS = (400, 410)
_ANSWER_TYPES = ("application/json", "text/event-stream")


class RefusedRequestError(httpx2.RequestError):
    """The server answered without taking the request."""


class RejectedInSessionError(httpx2.RequestError):
    """The server did nothing, either because it has forgotten the session or because the request was wrong."""


class Address:
    lost = False
    """Only a request can find out."""

    def __init__(self, entry: McpServerConfig, environ: Mapping[str, str]) -> None:
        self._entry, self._environ = entry, environ
        self._status = ""
        self.keeps_state = False

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        url, headers = self._entry.url, dict(self._entry.headers)
        if (address := parse_http_url(url)) is None:
            raise ToolError(f'its "url" in {MCP_FILE} is not an address such as https://example.com/mcp')
        if odd := [name for name, value in headers.items() if not is_valid_header(name, value)]:
            raise ToolError(
                f'its header "{odd[0]}" in {MCP_FILE} has a line break or a character that HTTP does not allow'
            )
        async with (
            httpx2.AsyncClient(
                # Uncompressed, so that the bytes that are counted are the bytes that are kept.
                headers={**headers, "Accept-Encoding": "identity"},
                # Each call has a deadline of its own.
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                event_hooks={"response": [self._inspect]},
                **await asyncio.to_thread(client_options, address, self._environ),
            ) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=limits.VALUE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def why_ended(self) -> str:
        return "the connection was closed"

    def recent_output(self) -> str:
        return self._status and f'; {self._status}; check the path in its "url" in {MCP_FILE}'

    async def _inspect(self, response: httpx2.Response) -> None:
        self.keeps_state |= "mcp-session-id" in response.headers
        if response.request.method != "POST":
            return
        # The SDK reports all of these as "Server returned an error response".
        status = f"it answered HTTP {response.status_code} {response.reason_phrase}".rstrip()
        self._status = status if response.status_code in (404, 405) else ""
        if response.status_code in _REFUSALS:
            fix = (
                f'; check the credentials in its "headers" in {MCP_FILE}' if response.status_code in (401, 403) else ""
            )
            raise RefusedRequestError(status + fix)
        if response.status_code in NO_ANSWER_STATUSES:
            raise httpx2.ReadError(status)
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            raise httpx2.ReadError("it compressed its answer, though it was asked not to")
        if isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _Bounded(response.stream)
        if response.status_code in _REJECTIONS and "mcp-session-id" in response.request.headers:
            raise RejectedInSessionError(await _error_in(response) or status)
        readable = response.headers.get("content-type", "").lower().startswith(_ANSWER_TYPES)
        empty = response.status_code in (202, 302, 303) or (response.is_success and not readable)
        # The SDK would report these as if the server had refused the call.
        if empty and json.loads(await response.request.aread()).get("method") == "tools/call":
            raise httpx2.ReadError(f"{status}, with no result")


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > limits.VALUE_BYTES:
                raise httpx2.ReadError(f"it sent a message of more than {limits.VALUE_BYTES // limits.MIB} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _error_in(response: httpx2.Response) -> str | None:
    try:
        return str(json.loads(await response.aread())["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
