"""The provider for the `[openapi.NAME]` tables of the settings."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ....runtime.project import SETTINGS_FILE
from ..errors import ToolError
from ..provider import ProjectToolProvider, ProviderContext, ToolListing, ToolSession

_MAX_SKIPPED_SHOWN = 10


class OpenApiServices(ProjectToolProvider):
    """Serves each configured service as a provider, with one tool for each operation."""

    defined_in = SETTINGS_FILE

    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._services = {}
        for name, settings in context.settings.openapi.items() if context.settings else ():
            # Imported here so that a project without services does not wait for httpx to load.
            from .service import OpenApiService

            self._services[name] = OpenApiService(name, settings, context.project.root, context.environ)

    def names(self) -> list[str]:
        return sorted(self._services)

    async def list_tools(self, provider: str) -> ToolListing:
        try:
            operations = (await self._services[provider].session(self.context.load_seconds, reload=True)).operations
        except ToolError as error:
            return ToolListing(unavailable={provider: str(error)})
        skipped = [(f"{provider}.{tool}", reason) for tool, reason in operations.skipped.items()]
        if (more := len(skipped) - _MAX_SKIPPED_SHOWN) > 0:
            summary = f'{more} more cannot be used; choose some with "operations"'
            skipped[_MAX_SKIPPED_SHOWN:] = [(f"{provider}.…", summary)]
        return ToolListing(tuple(each.spec for each in operations.by_name.values()), dict(skipped))

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        yield await self._services[provider].session(self.context.load_seconds, reload=False)

    async def aclose(self) -> None:
        await asyncio.gather(*(service.aclose() for service in self._services.values()))
