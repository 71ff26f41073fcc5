"""Every tool that a worker can call, of whatever kind."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store import Store
from ..kerf.text_tools import TextTools
from .errors import ToolError
from .mcp.entries import FILE as MCP_FILE
from .mcp.servers import McpServers
from .project_tools import ProjectTools
from .provider import Session, Source, ToolListing

__all__ = ["ToolError", "Toolbox"]


class Toolbox:
    def __init__(
        self,
        project: Project,
        settings: Settings | None = None,
        environ: Mapping[str, str] | None = None,
        store: Store | None = None,
        *,
        sources: Sequence[Source] | None = None,
        load_seconds: float = 60,
    ) -> None:
        """`sources` replaces every real one."""
        environ = os.environ if environ is None else environ
        self._mcp = McpServers(project, environ, start_seconds=load_seconds) if sources is None else None
        self._own: list[Source] = (
            [ProjectTools(project, load_seconds=load_seconds), self._mcp] if self._mcp else list(sources or ())
        )
        self._built_in: list[Source] = [TextTools()]

    def providers(self) -> list[str]:
        """The project's own, which `*` selects."""
        return sorted({name for source in self._own for name in source.providers()})

    def built_in(self) -> list[str]:
        """Those that are there only for a chain that names them."""
        return sorted({name for source in self._built_in for name in source.providers()} - {*self.providers()})

    def guards(self, provider: str) -> bool:
        """Whether a tool of this provider that the run did not list needs approval where there is no policy."""
        return self._source(provider) is not self._own[0]

    async def list(self, providers: Iterable[str]) -> ToolListing:
        listings = await asyncio.gather(*(self._source(name).list([name]) for name in sorted(set(providers))))
        tools = tuple(tool for listing in listings for tool in listing.tools)
        unavailable = {name: why for one in listings for name, why in one.unavailable.items()}
        if fault := self._mcp and self._mcp.fault():
            unavailable[MCP_FILE] = fault
        return ToolListing(tools, unavailable)

    def reserve(self, provider: str) -> AbstractAsyncContextManager[Session]:
        return self._source(provider).reserve(provider)

    async def aclose(self) -> None:
        await asyncio.gather(*(source.aclose() for source in (*self._own, *self._built_in)))

    def _source(self, provider: str) -> Source:
        # The first explains what is wrong with a name that none has.
        return next((each for each in (*self._own, *self._built_in) if provider in each.providers()), self._own[0])
