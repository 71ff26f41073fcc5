"""The two MCP transports, stdio and streamable HTTP. Both provide the pair of streams that the SDK's client needs."""

import asyncio
import contextlib
import json
import logging
import math
import os
import signal
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from ....runtime.json_data import to_jsonable
from ....runtime.processes.group import kill_group, process_group, signal_name
from ....runtime.processes.log_relay import LogRelay
from ....runtime.secrets import mask_secrets
from ....runtime.variables import is_valid_header
from ....schemas import limits
from ....schemas.text import clip
from ...network import client_options, parse_http_url
from ..errors import NO_ANSWER_STATUSES, ToolError
from .config import MCP_FILE, McpServerConfig

_INHERITED_VARIABLES = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_GRACE_SECONDS = 1
_EXIT_SECONDS = 5
_STDOUT = 1
_CONNECT_SECONDS = 15
_REFUSED_STATUSES = (401, 403, 407, 413, 429, 503)
_SESSION_REJECTED_STATUSES = (400, 410)
_RESULT_MEDIA_TYPES = ("application/json", "text/event-stream")

_log = logging.getLogger(__name__)


class StdioTransport(asyncio.SubprocessProtocol):
    """Runs a server as a child process that cannot outlive the worker.

    The SDK's own transport leaves the server running when its client is killed, and reads lines of any length.
    """

    keeps_state = True

    def __init__(self, name: str, config: McpServerConfig, root: Path, environ: Mapping[str, str]) -> None:
        self._name, self._config = name, config
        self._folder = root / os.path.expanduser(config.cwd)  # noqa: PTH111 - unlike Path.expanduser, never raises
        self._environment = {**{name: environ[name] for name in _INHERITED_VARIABLES if name in environ}, **config.env}
        self._incoming, self._messages = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
        self._line = bytearray()
        self._exited = asyncio.Event()
        self._error = ""
        self._process: asyncio.SubprocessTransport | None = None
        self._log: LogRelay | None = None
        self._ended = False

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        outgoing, requests = anyio.create_memory_object_stream[SessionMessage](0)
        async with contextlib.AsyncExitStack() as stack:
            for stream in (self._incoming, self._messages, outgoing, requests):
                stack.enter_context(stream)
            self._log = LogRelay(f"[mcp {self._name}] ")
            stack.callback(self._log.close)
            # These unwind in reverse: ask the server to stop, kill its whole group, then collect its exit.
            stack.push_async_callback(self._reap)
            group = stack.enter_context(process_group(grace_seconds=_GRACE_SECONDS))
            stack.push_async_callback(self._stop, group)
            self._process = await self._start(group, self._log)
            stack.callback(asyncio.create_task(self._write(self._process, requests)).cancel)
            yield self._messages, outgoing

    async def close_reason(self) -> str:
        """Return why the connection closed, for an error message."""
        if self._error:
            return self._error + self.error_details()
        await self._exits_within(_GRACE_SECONDS)
        if (code := self._process and self._process.get_returncode()) is None:
            reason = "it closed its output"
        else:
            reason = f"it exited with code {code}" if code >= 0 else f"it was killed by {signal_name(-code)}"
        return reason + self.error_details()

    def error_details(self) -> str:
        """Return text to append to an error message, or "" if there is none."""
        return f"\nIts last output:\n{output}" if (output := self._log and self._log.recent_output()) else ""

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        *line_ends, rest = data.split(b"\n")
        for end in line_ends:
            self._append_to_line(end)
            line, self._line = self._line, bytearray()
            if line.strip() and not self._ended and (message := self._parse(line)):
                with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    self._incoming.send_nowait(message)
        self._append_to_line(rest)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._end()

    def process_exited(self) -> None:
        self._exited.set()
        # The last answer may still be in the pipe, but a process that the server started may keep it open for ever.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end)

    @property
    def lost(self) -> bool:
        return self._ended or self._exited.is_set()

    def _end(self) -> None:
        self._ended = True
        self._incoming.close()

    def _append_to_line(self, data: bytes) -> None:
        if self._ended:
            return
        self._line += data
        if len(self._line) > limits.VALUE_BYTES:
            self._error = f"it sent a message of more than {limits.VALUE_BYTES // limits.MIB} MiB, and was stopped"
            self._line = bytearray()
            self._end()

    def _parse(self, line: bytearray) -> SessionMessage | None:
        with contextlib.suppress(ValueError):
            return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
        # JavaScript writes half a surrogate pair when it truncates text. Dropping that line would leave a call waiting.
        text = line.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            return SessionMessage(jsonrpc_message_adapter.validate_python(to_jsonable(json.loads(text)), by_name=False))
        _log.warning(
            'MCP server "%s" wrote a line that is not a message: %r', self._name, clip(mask_secrets(text), 200)
        )
        return None

    async def _start(self, group: int, log: LogRelay) -> asyncio.SubprocessTransport:
        command = self._config.command
        if not self._folder.is_dir():
            raise ToolError(f'there is no folder {self._folder}; correct its "cwd" in {MCP_FILE}')
        try:
            process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                os.path.expanduser(command),  # noqa: PTH111, ASYNC240 - Path would drop a leading ./
                *self._config.args,
                stderr=log.descriptor,
                cwd=self._folder,
                env=self._environment,
                process_group=group,
            )
        except FileNotFoundError:
            fix = 'put its arguments in "args"' if " " in command else 'install it, or give its path as "command"'
            raise ToolError(f'there is no program "{command}"; {fix} in {MCP_FILE}') from None
        except OSError as error:
            raise ToolError(f'"{command}" cannot be run: {error.strerror}') from None
        return process

    async def _write(self, process: asyncio.SubprocessTransport, requests: Any) -> None:
        stdin: Any = process.get_pipe_transport(0)
        with contextlib.suppress(anyio.ClosedResourceError):
            async for request in requests:
                if stdin.is_closing():
                    self._end()
                else:
                    stdin.write(request.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def _stop(self, group: int) -> None:
        """Close the server's input, and send SIGTERM if it does not exit, as the MCP specification asks."""
        self._end()
        if self._process and (stdin := self._process.get_pipe_transport(0)):
            stdin.close()
            if not await self._exits_within(_GRACE_SECONDS):
                kill_group(group, signal.SIGTERM)
                await self._exits_within(_GRACE_SECONDS)

    async def _reap(self) -> None:
        if self._process:
            await self._exits_within(_EXIT_SECONDS)
            self._process.close()

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
        return self._exited.is_set()


class RequestRefusedError(httpx2.RequestError):
    """The server answered with an HTTP status that means it did not process the request."""


class RejectedInSessionError(httpx2.RequestError):
    """The server did nothing, either because it has forgotten the session or because the request was wrong."""


class HttpTransport:
    """Wraps the SDK's streamable HTTP transport, to limit response sizes and to classify HTTP failures."""

    lost = False
    """Only a request can reveal that an HTTP server is gone."""

    def __init__(self, config: McpServerConfig, environ: Mapping[str, str]) -> None:
        self._config, self._environ = config, environ
        self._not_found_status = ""
        self.keeps_state = False

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        url, headers = self._config.url, dict(self._config.headers)
        if (address := parse_http_url(url)) is None:
            raise ToolError(f'its "url" in {MCP_FILE} is not an address such as https://example.com/mcp')
        if invalid := [name for name, value in headers.items() if not is_valid_header(name, value)]:
            raise ToolError(
                f'its header "{invalid[0]}" in {MCP_FILE} has a line break or a character that HTTP does not allow'
            )
        async with (
            httpx2.AsyncClient(
                # Ask for no compression, so that the size limit applies to the decoded bytes.
                headers={**headers, "Accept-Encoding": "identity"},
                # The engine applies each call's timeout.
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                event_hooks={"response": [self._check_response]},
                **await asyncio.to_thread(client_options, address, self._environ),
            ) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=limits.VALUE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def close_reason(self) -> str:
        return "the connection was closed"

    def error_details(self) -> str:
        return self._not_found_status and f'; {self._not_found_status}; check the path in its "url" in {MCP_FILE}'

    async def _check_response(self, response: httpx2.Response) -> None:
        """Raise errors that tell `McpConnection` whether a failed request may have taken effect."""
        self.keeps_state |= "mcp-session-id" in response.headers
        if response.request.method != "POST":
            return
        # The SDK reports all of these as "Server returned an error response".
        status = f"it answered HTTP {response.status_code} {response.reason_phrase}".rstrip()
        self._not_found_status = status if response.status_code in (404, 405) else ""
        if response.status_code in _REFUSED_STATUSES:
            fix = (
                f'; check the credentials in its "headers" in {MCP_FILE}' if response.status_code in (401, 403) else ""
            )
            raise RequestRefusedError(status + fix)
        if response.status_code in NO_ANSWER_STATUSES:
            raise httpx2.ReadError(status)
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            raise httpx2.ReadError("it compressed its answer, though it was asked not to")
        if isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _LimitedStream(response.stream)
        if response.status_code in _SESSION_REJECTED_STATUSES and "mcp-session-id" in response.request.headers:
            raise RejectedInSessionError(await _error_message(response) or status)
        readable = response.headers.get("content-type", "").lower().startswith(_RESULT_MEDIA_TYPES)
        empty = response.status_code in (202, 302, 303) or (response.is_success and not readable)
        # The SDK would report these as if the server had refused the call.
        if empty and json.loads(await response.request.aread()).get("method") == "tools/call":
            raise httpx2.ReadError(f"{status}, with no result")


class _LimitedStream(httpx2.AsyncByteStream):
    """A response body that fails once it exceeds the size limit for values."""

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


async def _error_message(response: httpx2.Response) -> str | None:
    try:
        return str(json.loads(await response.aread())["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
