"""The registry of tool providers. To add a kind, write its module and add one line to `_REGISTERED`."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from pkgutil import resolve_name

from ...runtime.project import SETTINGS_FILE, Project
from ...runtime.settings import Settings
from ...runtime.store import Store
from .builtin.provider import BuiltInTools
from .errors import ToolError, suggest
from .kerf.text_provider import TextTools
from .mcp.config import MCP_FILE
from .provider import ProjectToolProvider, ProviderContext, ToolListing, ToolProvider, ToolSession

# If two kinds define the same name, the earlier one wins. Python tools must stay first.
_REGISTERED = (
    "python.provider:PythonTools",
    "mcp.provider:McpServers",
    "openapi.provider:OpenApiServices",
)


class ToolRegistry:
    """Every tool that a worker can call. It routes each provider name to the `ToolProvider` that serves it."""

    def __init__(
        self,
        project: Project,
        settings: Settings | None = None,
        environ: Mapping[str, str] | None = None,
        store: Store | None = None,
        *,
        load_seconds: float = 60,
    ) -> None:
        context = ProviderContext(project, settings, os.environ if environ is None else environ, load_seconds)
        self._project_kinds: list[ProjectToolProvider] = [
            resolve_name(f"{__package__}.{entry}")(context) for entry in _REGISTERED
        ]
        self._built_in_kinds: list[ToolProvider] = [
            TextTools(),
            BuiltInTools(project, settings, context.environ, store),
        ]
        self._python = self._project_kinds[0]

    def add(self, kind: ProjectToolProvider) -> None:
        """Add a kind of provider that only this worker's program defines."""
        self._project_kinds.append(kind)

    def providers(self) -> list[str]:
        """Return the names of the project's own providers, which `*` selects."""
        return sorted({name for kind in self._project_kinds for name in kind.names()})

    def built_in(self) -> list[str]:
        """Return the names of the built-in providers, which a chain has to select by name."""
        return sorted({name for kind in self._built_in_kinds for name in kind.names()} - {*self.providers()})

    def guards(self, provider: str) -> bool:
        """Return whether, without a policy, a tool of this provider needs approval if the run did not list it."""
        return self._kind_of(provider) is not self._python

    async def list(self, providers: Iterable[str]) -> ToolListing:
        """List the tools of these providers. Name clashes and unreadable configuration are reported as unavailable."""
        names = sorted(set(providers))
        listings = await asyncio.gather(*(self._kind_of(name).list_tools(name) for name in names))
        unavailable = {name: reason for listing in listings for name, reason in listing.unavailable.items()}
        for name in names:
            files = [kind.defined_in for kind in self._project_kinds if name in kind.names()]
            unavailable |= {f"{name} in {file}": f"{files[0]} has that name too; rename one" for file in files[1:]}
        tools = tuple(tool for listing in listings for tool in listing.tools)
        return ToolListing(tools, unavailable | self._config_errors())

    async def why_missing(self, provider: str, tool: str) -> str | None:
        """Return why the tool cannot be called now, or `None` if its provider lists it."""
        listing = await self.list([provider])
        if tool in (names := [spec.name for spec in listing.tools]):
            return None
        reason = listing.unavailable.get(provider) or listing.unavailable.get(f"{provider}.{tool}")
        return reason or f'provider "{provider}" has no tool "{tool}"; {suggest(tool, names, "it has none")}'

    def reserve(self, provider: str) -> AbstractAsyncContextManager[ToolSession]:
        """Wait until the provider can take a call. See `ToolProvider.reserve`."""
        kind = self._kind_of(provider)
        if provider not in kind.names():
            fix = f"add tools/{provider}.py, a server in {MCP_FILE} or [openapi.{provider}] in {SETTINGS_FILE}"
            hint = "; ".join(self._config_errors().values()) or suggest(provider, self.providers(), fix)
            raise ToolError(f'no tool provider "{provider}"; {hint}')
        return kind.reserve(provider)

    async def withdraw(self, provider: str, key: str) -> str | None:
        """Keep a call that gave no answer from starting later. See `ProjectToolProvider.withdraw`."""
        kind = self._kind_of(provider)
        return await kind.withdraw(key) if isinstance(kind, ProjectToolProvider) else None

    async def aclose(self) -> None:
        await asyncio.gather(*(kind.aclose() for kind in (*self._project_kinds, *self._built_in_kinds)))

    def _config_errors(self) -> dict[str, str]:
        return {kind.defined_in: error for kind in self._project_kinds if (error := kind.config_error())}

    def _kind_of(self, provider: str) -> ToolProvider:
        # An unknown name goes to the Python tools, whose listing then explains that there is no such provider.
        kinds = (*self._project_kinds, *self._built_in_kinds)
        return next((kind for kind in kinds if provider in kind.names()), self._python)
