"""The provider for the servers in `mcp.json`.

A worker keeps one connection to each server, from its first use until its entry changes. The `connection` module is
imported on first use, because the MCP SDK takes about a second to load.
"""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ....runtime.variables import UnsetVariableError
from ....schemas.errors import Finding
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..arguments import coerce_arguments, merge_arguments
from ..errors import ConnectionLostError, MissingVariableError, ToolError
from ..provider import ProjectToolProvider, ProviderContext, ToolListing, ToolSession
from ..reload import Reloader, file_stamp
from .config import MCP_FILE, McpConfig, McpServerConfig, read_mcp_config

if TYPE_CHECKING:
    from .connection import McpConnection


class McpServers(ProjectToolProvider):
    """Serves each entry of `mcp.json` as a provider."""

    defined_in = MCP_FILE

    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._servers = Reloader(lambda name, config: _McpServer(name, config, context))
        self._cached: tuple[object, McpConfig] | None = None
        self._config()

    def names(self) -> list[str]:
        return sorted(self._config().servers)

    def config_error(self) -> str | None:
        return (error := self._config().error) and _format_finding(error)

    async def list_tools(self, provider: str) -> ToolListing:
        try:
            with self._use(provider) as server:
                # Sorted, so that a server that shuffles its list does not defeat a model's prompt cache.
                return ToolListing(tuple(tool for _, tool in sorted((await server.list_tools()).items())))
        except ToolError as error:
            return ToolListing(unavailable={provider: str(error)})

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        with self._use(provider) as server:
            yield _McpSession(server, await server.connection())

    async def aclose(self) -> None:
        await self._servers.aclose()

    @contextlib.contextmanager
    def _use(self, name: str) -> Iterator["_McpServer"]:
        if self._servers.closed:
            raise ToolError("the worker is shutting down")
        entry = self._config().servers.get(name)
        if isinstance(entry, Finding):
            raise ToolError(_format_finding(entry))
        if entry is None or (server := self._servers.refresh(name, entry)) is None:
            raise ToolError(self.config_error() or f'{MCP_FILE} has no server "{name}"')
        with self._servers.using([server]):
            yield server

    def _config(self) -> McpConfig:
        """Return the current contents of `mcp.json`, and retire the servers whose entries have changed."""
        root = self.context.project.root
        stamp = file_stamp(root / MCP_FILE)
        if stamp and self._cached and self._cached[0] == stamp:
            return self._cached[1]
        config = read_mcp_config(root)
        self._cached = stamp, config
        for entry in config.servers.values():
            # Resolving declares the credentials for masking. Another tool may echo them before this server is used.
            with contextlib.suppress(UnsetVariableError):
                if isinstance(entry, McpServerConfig):
                    entry.resolved(root, self.context.environ)
        # An invalid file or entry may be half edited, and must not cost a running server its state.
        for name in () if config.error else [*self._servers.current]:
            if not isinstance(entry := config.servers.get(name), Finding):
                self._servers.refresh(name, entry)
        return config


class _McpServer:
    """One version of an entry. Its users share one connection, or one attempt to connect."""

    def __init__(self, name: str, config: McpServerConfig, context: ProviderContext) -> None:
        self.version = config
        self.users = 0
        self._name = name
        self._context = context
        self._connection: McpConnection | None = None
        self._connecting: asyncio.Task[McpConnection | ToolError] | None = None
        self._closed = False

    async def connection(self) -> "McpConnection":
        """Return a usable connection, reconnecting if necessary. Raises `ToolError`."""
        if self._closed:
            raise ToolError("the worker is shutting down")
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        # Unlike awaiting the task, this leaves it running for the other callers if this one is cancelled.
        await asyncio.wait([task := self._connecting])
        result = ToolError("the worker is shutting down") if task.cancelled() else task.result()
        if isinstance(result, ToolError):
            raise type(result)(str(result))
        return result

    async def list_tools(self) -> dict[str, ToolSpec]:
        """List the server's tools, and retry once if the connection turns out to be lost."""
        seconds = self._context.load_seconds
        for is_retry in (False, True):
            connection = await self.connection()
            try:
                return await asyncio.wait_for(connection.list_tools(), seconds)
            except TimeoutError:
                break
            except ToolError as error:
                if is_retry or (await connection.is_usable() and not isinstance(error, ConnectionLostError)):
                    raise
        raise ToolError(f'MCP server "{self._name}" did not list its tools within {seconds:g} s')

    async def aclose(self) -> None:
        self._closed = True
        if self._connecting:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        if self._connection:
            await self._connection.aclose()

    async def _connect(self) -> "McpConnection | ToolError":
        if self._connection:
            if await self._connection.is_usable():
                return self._connection
            await self._connection.aclose()
        root, environ = self._context.project.root, self._context.environ
        try:
            config = self.version.resolved(root, environ)
        except UnsetVariableError as unset:
            return MissingVariableError(f'set {unset} for the worker: MCP server "{self._name}" names it in {MCP_FILE}')
        # Import in a thread first, so that loading the SDK does not delay the worker's heartbeats.
        await asyncio.to_thread(importlib.import_module, f"{__package__}.connection")
        from .connection import McpConnection

        self._connection = McpConnection(self._name, config, root, environ)
        try:
            await self._connection.open(self._context.load_seconds)
        except ToolError as error:
            return error
        return self._connection


class _McpSession:
    """Makes calls on a server's shared connection. It is a `StatefulSession`."""

    def __init__(self, server: _McpServer, connection: "McpConnection") -> None:
        self._server = server
        self._connection = connection
        self.state_id = connection.state_id

    async def call(self, tool: str, value: Any, args: Mapping[str, str], /, *, key: str, **_: Any) -> Value:
        from .connection import SessionExpiredError

        tools = self._connection.tools
        if (args or value) and tools is None:
            # Coercing the arguments needs the tool's schema, and this connection has not listed its tools yet.
            try:
                tools = await self._server.list_tools()
            except ToolError as error:
                # The tool has not been called, so this must not surface as a `NoAnswerError`.
                raise ToolError(str(error)) from None
        schema = spec.parameters if (spec := (tools or {}).get(tool)) else None
        arguments = coerce_arguments(merge_arguments(tool, value, args, schema), schema)
        with contextlib.suppress(SessionExpiredError):
            return await self._connection.call(tool, arguments, key)
        # The server did nothing, so it is safe to send the call again in a new session.
        self._connection = await self._server.connection()
        self.state_id = self._connection.state_id
        return await self._connection.call(tool, arguments, key)


def _format_finding(finding: Finding) -> str:
    location = ":".join(str(part) for part in (finding.file, finding.line, finding.column) if part is not None)
    return f"{location}: {finding.message}"
