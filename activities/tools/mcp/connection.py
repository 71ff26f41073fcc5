"""A connection to one MCP server, and the conversion of its tools, results and errors to the engine's types."""

import asyncio
import contextlib
import contextvars
import importlib.metadata
import json
import logging
import uuid
from base64 import b64decode
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import httpx2
from anyio.abc import ObjectReceiveStream
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from ....runtime.json_data import NotJsonError, to_jsonable
from ....runtime.secrets import mask_data, mask_secrets
from ....schemas import limits
from ....schemas.files import ReturnedFile, media_type_of
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..errors import ConnectionLostError, NoAnswerError, ToolError, describe
from .config import McpServerConfig
from .transports import HttpTransport, RejectedInSessionError, RequestRefusedError, StdioTransport

_IDEMPOTENCY_KEY = "chainwright/idempotency-key"
_TEXT_KEY = "_text"
_PING_SECONDS = 5
_CLOSE_SECONDS = 10
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, RequestRefusedError)
_CLIENT_INFO = types.Implementation(name="chainwright", version=importlib.metadata.version("chainwright"))

_log = logging.getLogger(__name__)


class SessionExpiredError(ToolError):
    """The server no longer knows the session, and did nothing."""


class McpConnection:
    """One MCP session, which any number of concurrent calls share."""

    def __init__(self, name: str, config: McpServerConfig, root: Path, environ: Mapping[str, str]) -> None:
        self._name = name
        self._new_transport = lambda: (
            StdioTransport(name, config, root, environ) if config.command else HttpTransport(config, environ)
        )
        self._transport = self._new_transport()
        self._id = uuid.uuid4().hex
        self._client: Client | None = None
        self._stop = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._expired = False
        self._in_flight = 0
        self._needs_ping = False
        """Set when a request was cancelled, which may mean that the server is stuck."""
        self.tools: dict[str, ToolSpec] | None = None

    @property
    def state_id(self) -> str | None:
        return self._id if self._transport.keeps_state else None

    async def open(self, seconds: float) -> None:
        """Connect, or raise `ToolError`. Call `aclose` afterwards in either case."""
        opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        # The SDK's client must exit in the task that entered it, and the session outlives the activity that opens it.
        self._task = asyncio.create_task(self._run_session(opened, seconds), context=contextvars.Context())
        if reason := await asyncio.shield(opened):
            raise ToolError(f'MCP server "{self._name}" is not available: {reason}')

    async def aclose(self) -> None:
        self._stop.set()
        if self._task and not self._task.done():
            if self._client is None or not (await asyncio.wait([self._task], timeout=_CLOSE_SECONDS))[0]:
                self._task.cancel()
            await asyncio.wait([self._task])

    async def is_usable(self) -> bool:
        """Return whether the session can take calls. This pings a stdio server that may be stuck."""
        if self._client is None or self._expired or self._transport.lost:
            return False
        # Do not ping during another call: a server that handles one request at a time could not answer.
        if not self._needs_ping or self._in_flight or isinstance(self._transport, HttpTransport):
            return True
        try:
            # Even an error response shows that the server is alive.
            with contextlib.suppress(MCPError, ValidationError):
                await asyncio.wait_for(self._client.session.send_ping(), _PING_SECONDS)
        except TimeoutError:
            _log.warning('MCP server "%s" has stopped answering, and is started again', self._name)
            return False
        self._needs_ping = False
        return not self._transport.lost

    async def list_tools(self) -> dict[str, ToolSpec]:
        """Fetch every page of the server's tools, and keep the result in `tools`."""
        tools: dict[str, ToolSpec] = {}
        cursor, size, too_large = None, 0, False
        async with self._request() as client:
            for _ in range(limits.PROVIDER_TOOLS if client.server_capabilities.tools is not None else 0):
                page = await client.list_tools(cursor=cursor)
                specs = [_tool_spec(self._name, tool) for tool in page.tools]
                tools |= {spec.name: spec for spec in specs}
                size += sum(len(spec.encode()) for spec in specs)
                too_large = len(tools) > limits.PROVIDER_TOOLS or size > limits.LISTING_BYTES
                if too_large or not (cursor := page.next_cursor):
                    break
        if too_large or cursor:
            limit = f"{limits.PROVIDER_TOOLS:,} tools or {limits.LISTING_BYTES // limits.MIB} MiB"
            raise ToolError(f'MCP server "{self._name}" lists more than {limit}; set it up to offer fewer')
        self.tools = tools
        return tools

    async def call(self, tool: str, arguments: dict[str, Any], key: str) -> Value:
        meta: Any = {_IDEMPOTENCY_KEY: key}
        async with self._request() as client:
            result = await client.call_tool(tool, arguments, meta=meta)
        return _result_value(result)

    @contextlib.asynccontextmanager
    async def _request(self) -> AsyncIterator[Client]:
        """Yield the client, and translate its errors according to whether the request may have taken effect."""
        server = f'MCP server "{self._name}"'
        if self._client is None or self._transport.lost:
            raise SessionExpiredError(f"{server} has ended")
        self._in_flight += 1
        try:
            yield self._client
        except asyncio.CancelledError:
            self._needs_ping = True
            raise
        except SessionNotFoundError:
            self._expired = True
            raise SessionExpiredError(f"{server} does not know the session that it has just opened") from None
        except ConnectionClosedError as error:
            if isinstance(error.__cause__, RejectedInSessionError):
                if await self._server_forgot_session():
                    self._expired = True
                    raise SessionExpiredError(f"{server} rejects its own session: {error.__cause__}") from None
                raise ToolError(str(error.__cause__)) from None
            # Check the message too: the same causes can end a resumed response, after the request was accepted.
            if isinstance(error.__cause__, _NOT_SENT) and error.message.startswith("HTTP request failed"):
                raise ToolError(f"{server} is not available: {await self._explain(error)}") from None
            raise ConnectionLostError(f"{server} gave no answer: {await self._explain(error)}") from None
        except MCPError as error:
            if _is_no_answer(error):
                raise NoAnswerError(f"{server} gave no answer that can be read: {error.message}") from None
            raise ToolError(error.message or f"error {error.code}") from None
        except Exception as error:
            raise NoAnswerError(f"{server} gave an answer that cannot be used: {await self._explain(error)}") from None
        finally:
            self._in_flight -= 1

    async def _server_forgot_session(self) -> bool:
        """Tell a lost session from a bad request. Many servers answer 400 instead of 404, and then fail a ping too."""
        try:
            if self._client:
                await asyncio.wait_for(self._client.session.send_ping(), _PING_SECONDS)
        except (MCPError, ValidationError, TimeoutError) as error:
            return isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, RejectedInSessionError)
        return self._client is None

    async def _run_session(self, opened: "asyncio.Future[str | None]", seconds: float) -> None:
        """Hold the session open until `aclose`. `opened` receives `None` once connected, or else the error text."""
        reason = "the worker is shutting down"
        try:
            async with asyncio.timeout(seconds) as deadline, contextlib.AsyncExitStack() as stack:
                self._client = await self._handshake(stack)
                deadline.reschedule(None)
                opened.set_result(None)
                await self._stop.wait()
        except TimeoutError:
            reason = f"it did not answer within {seconds:g} s{self._transport.error_details()}"
        except Exception as error:
            reason = await self._explain(error)
        finally:
            self._client = None
            if not opened.done():
                opened.set_result(reason)

    async def _handshake(self, stack: contextlib.AsyncExitStack) -> Client:
        # Try `initialize` first: some servers exit on any other first message, and only it gives a session over HTTP.
        try:
            return await stack.enter_async_context(self._new_client("legacy"))
        except Exception as error:
            if type(_innermost(error)) is not MCPError:
                raise
        self._transport = self._new_transport()
        return await stack.enter_async_context(self._new_client("auto"))

    def _new_client(self, mode: str) -> Client:
        # A result that violates its schema is still the call's outcome, and validating it would list the tools again.
        return Client(self._streams(), mode=mode, client_info=_CLIENT_INFO, cache=None, validate_tool_results=False)

    @contextlib.asynccontextmanager
    async def _streams(self) -> AsyncIterator[tuple[Any, Any]]:
        async with self._transport.streams() as (incoming, outgoing):
            yield _MaskedStream(incoming), outgoing

    async def _explain(self, error: BaseException) -> str:
        error = _innermost(error)
        if isinstance(error, ValidationError):
            # Pydantic's own text quotes part of the input, and part of a secret would escape masking.
            first = error.errors()[0]
            return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        if not isinstance(error, ConnectionClosedError):
            return f"{error}{self._transport.error_details()}" if isinstance(error, MCPError) else describe(error)
        if isinstance(cause := error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return f"it cannot be reached ({str(cause) or 'timed out'}); check that it runs, and its url"
        return (str(cause) or type(cause).__name__) if cause else await self._transport.close_reason()


def _is_no_answer(error: MCPError) -> bool:
    """Return whether the SDK or a gateway generated this error because the server did not answer."""
    if error.code == types.CONNECTION_CLOSED:
        # Servers use the same code for errors of their own.
        return any(words in error.message.lower() for words in ("sse stream", "connection closed"))
    return error.code in (types.PARSE_ERROR, types.REQUEST_TIMEOUT)


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class _MaskedStream(ObjectReceiveStream[Any]):
    """Masks secrets in a server's error messages before the SDK copies them into its spans."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def receive(self) -> Any:
        item = await self._stream.receive()
        if isinstance(item, SessionMessage) and isinstance(item.message, types.JSONRPCError):
            error = item.message.error
            item.message.error = types.ErrorData(code=error.code, message=mask_secrets(error.message), data=error.data)
        return item

    async def aclose(self) -> None:
        await self._stream.aclose()


def _tool_spec(provider: str, tool: types.Tool) -> ToolSpec:
    hints = tool.annotations or types.ToolAnnotations()
    return ToolSpec(
        provider=provider,
        name=tool.name,
        description=mask_data(tool.description or tool.title or ""),
        parameters=mask_data(to_jsonable(tool.input_schema)),
        repeatable=bool(hints.read_only_hint or hints.idempotent_hint),
        read_only=bool(hints.read_only_hint),
        gated=not hints.read_only_hint,
    )


def _result_value(result: types.CallToolResult) -> Value:
    """Convert a result to text: its parts, one per line, or its structured content plus the parts that add to it."""
    try:
        data = to_jsonable(result.structured_content)
        files = [_part_file(part) for part in result.content]
        parts = [
            f"[file {file.placeholder}]" if file else _part_text(part)
            for part, file in zip(result.content, files, strict=True)
        ]
        if data is None:
            text = "\n".join(parts)
        else:
            repeated = {*map(_canonical, _repeated_values(data))}
            text = _json_with_text(data, "\n".join(part for part in parts if not _is_repeated(part, repeated)))
        if result.is_error:
            raise ToolError(text or "the server reported an error and gave no reason")
        return Value.of(to_jsonable(text), filter(None, files))
    except NotJsonError as error:
        raise NoAnswerError(f"it ran, but its result cannot be used: {error}") from None


def _repeated_values(data: Any) -> list[Any]:
    """Return the values that servers often repeat in text parts, for clients that ignore structured content."""
    members = [*data.values()] if isinstance(data, dict) else []
    return [data, *members, *(item for each in (data, *members) if isinstance(each, list) for item in each)]


def _is_repeated(part: str, repeated: set[str]) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return _canonical(part) in repeated or _canonical(json.loads(part)) in repeated
    return False


def _canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True)


def _json_with_text(data: Any, text: str) -> str:
    # Put the text under a key if possible, so that a template can still parse the result as JSON.
    if text and isinstance(data, dict) and _TEXT_KEY not in data:
        data, text = data | {_TEXT_KEY: text}, ""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")) + (text and f"\n{text}")


def _part_file(part: types.ContentBlock) -> ReturnedFile | None:
    """Return the image or the PDF that a part holds, if it holds one."""
    match part:
        case types.ImageContent(data=data):
            name = ""
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=data, uri=uri)):
            name = str(uri).partition("?")[0]
        case _:
            return None
    with contextlib.suppress(ValueError):
        if media_type_of(content := b64decode(data)):
            return ReturnedFile(content, name)
    return None


def _part_text(part: types.ContentBlock) -> str:
    match part:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ImageContent() | types.AudioContent():
            return f"[{part.type} left out: {part.mime_type}, {_decoded_size(part.data)}]"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return f"[resource left out: {blob.uri}, {blob.mime_type or 'unknown type'}, {_decoded_size(blob.blob)}]"
        case types.ResourceLink():
            return f"[resource {part.name}: {part.uri}]" + (f" {part.description}" if part.description else "")
        case _:
            return f"[{part.type} left out]"


def _decoded_size(base64: str) -> str:
    return f"{len(base64.rstrip('=')) * 3 // 4:,} bytes"
