"""Every tool that a worker can call, of whatever kind."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from ...runtime.project import SETTINGS_FILE, Project
from ...runtime.settings import Settings
from ...runtime.store import Store
from .builtin.provider import BuiltInTools
from .errors import ToolError, suggest
from .kerf.text_provider import TextTools
from .mcp.config import MCP_FILE
from .mcp.provider import McpServers
from .provider import ToolListing, ToolProvider, ToolSession
from .python.provider import PythonTools


class ToolRegistry:
    def __init__(
        self,
        project: Project,
        settings: Settings | None = None,
        environ: Mapping[str, str] | None = None,
        store: Store | None = None,
        *,
        sources: Sequence[ToolProvider] | None = None,
        load_seconds: float = 60,
    ) -> None:
        """`sources` replaces every real one."""
        environ = os.environ if environ is None else environ
        self._mcp: McpServers | None = None
        self._own: list[ToolProvider] = list(sources or ())
        self._homes: dict[ToolProvider, str] = {}
        if sources is None:
            self._mcp = McpServers(project, environ, start_seconds=load_seconds)
            self._homes = {PythonTools(project, load_seconds=load_seconds): "tools/", self._mcp: MCP_FILE}
            if settings and settings.openapi:
                # It imports httpx, which a command that only asks for names can do without.
                from .openapi.services import OpenApiServices

                self._homes[OpenApiServices(project.root, settings.openapi, environ, load_seconds)] = SETTINGS_FILE
            self._own = [*self._homes]
        self._built_in: list[ToolProvider] = [TextTools(), BuiltInTools(project, settings, environ, store)]

    def providers(self) -> list[str]:
        """The project's own, which `*` selects."""
        return sorted({name for source in self._own for name in source.names()})

    def built_in(self) -> list[str]:
        """Those that are there only for a chain that names them."""
        return sorted({name for source in self._built_in for name in source.names()} - {*self.providers()})

    def guards(self, provider: str) -> bool:
        """Whether a tool of this provider that the run did not list needs approval where there is no policy."""
        return self._source(provider) is not self._own[0]

    async def list(self, providers: Iterable[str]) -> ToolListing:
        names = sorted(set(providers))
        listings = await asyncio.gather(*(self._source(name).list_tools(name) for name in names))
        fault = self._mcp and self._mcp.fault()
        return ToolListing.joined(
            [*listings, ToolListing((), self._hidden(names) | ({MCP_FILE: fault} if fault else {}))]
        )

    async def why_missing(self, provider: str, tool: str) -> str | None:
        """Why this tool cannot be called now, or None if its provider lists it."""
        listing = await self.list([provider])
        if tool in (names := [each.name for each in listing.tools]):
            return None
        why = listing.unavailable.get(provider) or listing.unavailable.get(f"{provider}.{tool}")
        return why or f'provider "{provider}" has no tool "{tool}"; {suggest(tool, names, "it has none")}'

    def reserve(self, provider: str) -> AbstractAsyncContextManager[ToolSession]:
        source = self._source(provider)
        if self._mcp and provider not in source.names():
            homes = f"add tools/{provider}.py, a server in {MCP_FILE} or [openapi.{provider}] in {SETTINGS_FILE}"
            raise ToolError(
                f'no tool provider "{provider}"; {self._mcp.fault() or suggest(provider, self.providers(), homes)}'
            )
        return source.reserve(provider)

    async def aclose(self) -> None:
        await asyncio.gather(*(source.aclose() for source in (*self._own, *self._built_in)))

    def _hidden(self, names: Sequence[str]) -> dict[str, str]:
        hidden: dict[str, str] = {}
        for name in names:
            homes = [home for source, home in self._homes.items() if name in source.names()]
            hidden |= {f"{name} in {home}": f"{homes[0]} has that name too; rename one" for home in homes[1:]}
        return hidden

    def _source(self, provider: str) -> ToolProvider:
        # The first explains what is wrong with a name that none has.
        return next((each for each in (*self._own, *self._built_in) if provider in each.names()), self._own[0])
