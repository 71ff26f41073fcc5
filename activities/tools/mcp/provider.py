"""The servers in `mcp.json`. A worker keeps one session with each, from its first use until its entry changes."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ....runtime.project import Project
from ....runtime.variables import UnsetVariableError
from ....schemas.errors import Finding
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..arguments import coerce_arguments, merge_arguments
from ..errors import ConnectionLostError, MissingVariableError, ToolError
from ..provider import ToolListing
from .config import MCP_FILE, McpConfig, McpServerConfig, read_mcp_config

if TYPE_CHECKING:
    from .connection import Connection

_CLOCK_TICK_NS = 3_000_000_000
"""A file this fresh can change again without its times changing."""


class _Server:
    """One version of an entry. Those who use it share its connection, or the attempt to make one."""

    def __init__(self, name: str, entry: McpServerConfig, owner: "McpServers") -> None:
        self.name, self.entry, self.users = name, entry, 0
        self._owner = owner
        self._connection: Connection | None = None
        self._attempt: asyncio.Task[Connection | ToolError] | None = None
        self._closed = False

    async def connection(self) -> "Connection":
        if self._closed:
            raise ToolError("the worker is shutting down")
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._connect())
        # A caller that is cancelled leaves the attempt to the others.
        await asyncio.wait([attempt := self._attempt])
        found = ToolError("the worker is shutting down") if attempt.cancelled() else attempt.result()
        if isinstance(found, ToolError):
            raise type(found)(str(found))
        return found

    async def tools(self) -> dict[str, ToolSpec]:
        seconds = self._owner.start_seconds
        for last in (False, True):
            connection = await self.connection()
            try:
                return await asyncio.wait_for(connection.list(), seconds)
            except TimeoutError:
                break
            except ToolError as error:
                if last or (await connection.usable() and not isinstance(error, ConnectionLostError)):
                    raise
        raise ToolError(f'MCP server "{self.name}" did not list its tools within {seconds:g} s')

    async def aclose(self) -> None:
        self._closed = True
        if self._attempt:
            self._attempt.cancel()
            await asyncio.wait([self._attempt])
        if self._connection:
            await self._connection.aclose()

    async def _connect(self) -> "Connection | ToolError":
        if self._connection:
            if await self._connection.usable():
                return self._connection
            await self._connection.aclose()
        try:
            entry = self.entry.resolved(self._owner.root, self._owner.environ)
        except UnsetVariableError as unset:
            return MissingVariableError(f'set {unset} for the worker: MCP server "{self.name}" names it in {MCP_FILE}')
        # The SDK takes a second to import, which the worker's heartbeats cannot spare.
        await asyncio.to_thread(importlib.import_module, f"{__package__}.connection")
        from .connection import Connection

        self._connection = Connection(self.name, entry, self._owner.root, self._owner.environ)
        try:
            await self._connection.open(self._owner.start_seconds)
        except ToolError as error:
            return error
        return self._connection


class _Session:
    def __init__(self, server: _Server, connection: "Connection") -> None:
        self._server = server
        self._connection = connection
        self.state_id = connection.state_id

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        from .connection import ExpiredError

        tools = self._connection.tools
        if (args or given) and tools is None:
            # The types of the arguments are in the listing, and this session is not the one that gave it.
            try:
                tools = await self._server.tools()
            except ToolError as error:
                raise ToolError(str(error)) from None
        schema = spec.parameters if (spec := (tools or {}).get(tool)) else None
        arguments = coerce_arguments(merge_arguments(tool, given, args, schema), schema)
        with contextlib.suppress(ExpiredError):
            return await self._connection.call(tool, arguments, key)
        self._connection = await self._server.connection()
        self.state_id = self._connection.state_id
        return await self._connection.call(tool, arguments, key)


class McpServers:
    def __init__(self, project: Project, environ: Mapping[str, str], *, start_seconds: float = 60) -> None:
        self.root, self.environ, self.start_seconds = project.root, environ, start_seconds
        self._read: tuple[object, McpConfig] | None = None
        self._current: dict[str, _Server] = {}
        self._outdated: set[_Server] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False
        self._entries()

    def names(self) -> list[str]:
        return sorted(self._entries().servers)

    def fault(self) -> str | None:
        """Why the file cannot be read, so that nobody can say which providers it has."""
        return (fault := self._entries().fault) and _said(fault)

    async def list_tools(self, provider: str) -> ToolListing:
        return ToolListing.joined(await asyncio.gather(*map(self._list, [provider])))

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[_Session]:
        with self._use(provider) as server:
            yield _Session(server, await server.connection())

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.gather(*self._closing, *(each.aclose() for each in (*self._current.values(), *self._outdated)))

    async def _list(self, name: str) -> ToolListing:
        try:
            with self._use(name) as server:
                # Sorted, so that a provider's prompt cache survives a server that shuffles its list.
                return ToolListing(tuple(tool for _, tool in sorted((await server.tools()).items())), {})
        except ToolError as error:
            return ToolListing((), {name: str(error)})

    @contextlib.contextmanager
    def _use(self, name: str) -> Iterator[_Server]:
        if self._closed:
            raise ToolError("the worker is shutting down")
        entry = self._entries().servers.get(name)
        if not isinstance(entry, McpServerConfig):
            raise ToolError(_said(entry) if entry else self.fault() or f'{MCP_FILE} has no server "{name}"')
        if (server := self._current.get(name)) is None:
            server = self._current[name] = _Server(name, entry, self)
        server.users += 1
        try:
            yield server
        finally:
            server.users -= 1
            self._close_outdated()

    def _entries(self) -> McpConfig:
        try:
            status = (self.root / MCP_FILE).stat()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
        except OSError:
            stamp, settled = None, False
        if self._read and self._read[0] == stamp:
            return self._read[1]
        entries = read_mcp_config(self.root)
        self._read = (stamp, entries) if settled else None
        for entry in entries.servers.values():
            # This declares its credentials, which another tool may echo before the server is ever used.
            with contextlib.suppress(UnsetVariableError):
                if isinstance(entry, McpServerConfig):
                    entry.resolved(self.root, self.environ)
        # A file that is half edited must not cost the servers their state.
        if not entries.fault:
            for name, server in [*self._current.items()]:
                if not isinstance(entry := entries.servers.get(name), Finding) and entry != server.entry:
                    self._outdated.add(self._current.pop(name))
            self._close_outdated()
        return entries

    def _close_outdated(self) -> None:
        for server in [server for server in self._outdated if not server.users]:
            self._outdated.remove(server)
            self._in_background(server.aclose())

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


def _said(finding: Finding) -> str:
    place = ":".join(str(part) for part in (finding.file, finding.line, finding.column) if part is not None)
    return f"{place}: {finding.message}"
