"""One session with one MCP server, which any number of calls share."""

import asyncio
import contextlib
import contextvars
import importlib.metadata
import logging
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Self

import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from ....runtime.secrets import mask_secrets
from ....schemas import limits
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..errors import ConnectionLostError, NoAnswerError, ToolError, describe
from .address import Address, RefusedRequestError, RejectedInSessionError
from .config import McpServerConfig
from .program import Program
from .results import spec_of, value_of

_KEY = "chainwright/idempotency-key"
_PING_SECONDS = 5
_CLOSE_SECONDS = 10
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, RefusedRequestError)
_CLIENT = types.Implementation(name="chainwright", version=importlib.metadata.version("chainwright"))

_log = logging.getLogger(__name__)


class ExpiredError(ToolError):
    """The server no longer knows the session, and did nothing."""


class Connection:
    def __init__(self, name: str, entry: McpServerConfig, root: Path, environ: Mapping[str, str]) -> None:
        self._name = name
        self._new_transport = lambda: Program(name, entry, root, environ) if entry.command else Address(entry, environ)
        self._transport = self._new_transport()
        self._identity = uuid.uuid4().hex
        self._client: Client | None = None
        self._stop = asyncio.Event()
        self._holder: asyncio.Task[None] | None = None
        self._expired = False
        self._in_flight = 0
        self._in_doubt = False
        """A request was abandoned, perhaps because the server is stuck."""
        self.tools: dict[str, ToolSpec] | None = None

    @property
    def state_id(self) -> str | None:
        return self._identity if self._transport.keeps_state else None

    async def open(self, seconds: float) -> None:
        """Raises `ToolError`. Whatever happens, `aclose` must follow."""
        opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        # The SDK must be left in the task that entered it, and the session outlives the activity that needs it first.
        self._holder = asyncio.create_task(self._hold(opened, seconds), context=contextvars.Context())
        if problem := await asyncio.shield(opened):
            raise ToolError(f'MCP server "{self._name}" is not available: {problem}')

    async def aclose(self) -> None:
        self._stop.set()
        if self._holder and not self._holder.done():
            if self._client is None or not (await asyncio.wait([self._holder], timeout=_CLOSE_SECONDS))[0]:
                self._holder.cancel()
            await asyncio.wait([self._holder])

    async def usable(self) -> bool:
        if self._client is None or self._expired or self._transport.lost:
            return False
        # A server that takes one request at a time cannot answer while it serves another caller.
        if not self._in_doubt or self._in_flight or isinstance(self._transport, Address):
            return True
        try:
            # Even a refusal shows that it is listening.
            with contextlib.suppress(MCPError, ValidationError):
                await asyncio.wait_for(self._client.session.send_ping(), _PING_SECONDS)
        except TimeoutError:
            _log.warning('MCP server "%s" has stopped answering, and is started again', self._name)
            return False
        self._in_doubt = False
        return not self._transport.lost

    async def list(self) -> dict[str, ToolSpec]:
        tools: dict[str, ToolSpec] = {}
        cursor, size = None, 0
        async with self._request() as client:
            for _ in range(limits.PROVIDER_TOOLS if client.server_capabilities.tools is not None else 0):
                page = await client.list_tools(cursor=cursor)
                specs = [spec_of(self._name, tool) for tool in page.tools]
                tools |= {spec.name: spec for spec in specs}
                size += sum(len(spec.encode()) for spec in specs)
                if (
                    not (cursor := page.next_cursor)
                    or len(tools) > limits.PROVIDER_TOOLS
                    or size > limits.LISTING_BYTES
                ):
                    break
        if cursor or len(tools) > limits.PROVIDER_TOOLS or size > limits.LISTING_BYTES:
            most = f"{limits.PROVIDER_TOOLS:,} tools or {limits.LISTING_BYTES // limits.MIB} MiB"
            raise ToolError(f'MCP server "{self._name}" lists more than {most}; set it up to offer fewer')
        self.tools = tools
        return tools

    async def call(self, tool: str, arguments: dict[str, Any], key: str) -> Value:
        meta: Any = {_KEY: key}
        async with self._request() as client:
            result = await client.call_tool(tool, arguments, meta=meta)
        return value_of(result)

    @contextlib.asynccontextmanager
    async def _request(self) -> AsyncIterator[Client]:
        server = f'MCP server "{self._name}"'
        if self._client is None or self._transport.lost:
            raise ExpiredError(f"{server} has ended")
        self._in_flight += 1
        try:
            yield self._client
        except asyncio.CancelledError:
            self._in_doubt = True
            raise
        except SessionNotFoundError:
            self._expired = True
            raise ExpiredError(f"{server} does not know the session that it has just opened") from None
        except ConnectionClosedError as error:
            if isinstance(error.__cause__, RejectedInSessionError):
                if await self._is_forgotten():
                    self._expired = True
                    raise ExpiredError(f"{server} rejects its own session: {error.__cause__}") from None
                raise ToolError(str(error.__cause__)) from None
            # The same causes also end an attempt to resume an answer, and by then the request was taken.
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

    async def _is_forgotten(self) -> bool:
        """The protocol asks for a 404 to an unknown session, but many servers answer 400, and then to a ping too."""
        try:
            if self._client:
                await asyncio.wait_for(self._client.session.send_ping(), _PING_SECONDS)
        except (MCPError, ValidationError, TimeoutError) as error:
            return isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, RejectedInSessionError)
        return self._client is None

    async def _hold(self, opened: "asyncio.Future[str | None]", seconds: float) -> None:
        problem = "the worker is shutting down"
        try:
            async with asyncio.timeout(seconds) as deadline, contextlib.AsyncExitStack() as stack:
                self._client = await self._enter(stack)
                deadline.reschedule(None)
                opened.set_result(None)
                await self._stop.wait()
        except TimeoutError:
            problem = f"it did not answer within {seconds:g} s{self._transport.recent_output()}"
        except Exception as error:
            problem = await self._explain(error)
        finally:
            self._client = None
            if not opened.done():
                opened.set_result(problem)

    async def _enter(self, stack: contextlib.AsyncExitStack) -> Client:
        # The handshake comes first: some servers exit on any other opening, and only it gives a session over HTTP.
        try:
            return await stack.enter_async_context(self._new_client("legacy"))
        except Exception as error:
            if type(_innermost(error)) is not MCPError:
                raise
        self._transport = self._new_transport()
        return await stack.enter_async_context(self._new_client("auto"))

    def _new_client(self, mode: str) -> Client:
        # A result that misses its schema is still what happened, and checking it would list the tools again.
        return Client(self._streams(), mode=mode, client_info=_CLIENT, cache=None, validate_tool_results=False)

    @contextlib.asynccontextmanager
    async def _streams(self) -> AsyncIterator[tuple[Any, Any]]:
        async with self._transport.streams() as (incoming, outgoing):
            yield _Masked(incoming), outgoing

    async def _explain(self, error: BaseException) -> str:
        error = _innermost(error)
        if isinstance(error, ValidationError):
            # Pydantic's own text quotes part of the input, and part of a secret would escape masking.
            first = error.errors()[0]
            return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        if not isinstance(error, ConnectionClosedError):
            return f"{error}{self._transport.recent_output()}" if isinstance(error, MCPError) else describe(error)
        if isinstance(cause := error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return f"it cannot be reached ({str(cause) or 'timed out'}); check that it runs, and its url"
        return (str(cause) or type(cause).__name__) if cause else await self._transport.why_ended()


def _is_no_answer(error: MCPError) -> bool:
    """Whether the SDK, or a gateway in front of the server, made this error up for want of an answer."""
    if error.code == types.CONNECTION_CLOSED:
        # Servers use the same code for errors of their own.
        return any(words in error.message.lower() for words in ("sse stream", "connection closed"))
    return error.code in (types.PARSE_ERROR, types.REQUEST_TIMEOUT)


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class _Masked:
    """A server's messages with no secret in their errors, which the SDK copies into its spans."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def receive(self) -> Any:
        return _masked(await self._stream.receive())

    async def aclose(self) -> None:
        await self._stream.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return _masked(await anext(self._stream))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _masked(item: Any) -> Any:
    if isinstance(item, SessionMessage) and isinstance(item.message, types.JSONRPCError):
        item.message.error = types.ErrorData(
            code=item.message.error.code, message=mask_secrets(item.message.error.message), data=item.message.error.data
        )
    return item
