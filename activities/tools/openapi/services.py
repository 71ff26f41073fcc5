"""The `[openapi.NAME]` tables of the settings."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from ....runtime.settings import ServiceSettings
from ..errors import ToolError
from ..provider import ToolListing
from .service import Edition, Service

_OMISSIONS_SHOWN = 10


class OpenApiServices:
    def __init__(
        self, root: Path, settings: Mapping[str, ServiceSettings], environ: Mapping[str, str], load_seconds: float = 60
    ) -> None:
        self._services = {name: Service(name, each, root, environ) for name, each in settings.items()}
        self._load_seconds = load_seconds

    def names(self) -> list[str]:
        return sorted(self._services)

    async def list_tools(self, provider: str) -> ToolListing:
        return ToolListing.joined(await asyncio.gather(*map(self._list, [provider])))

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[Edition]:
        yield await self._services[provider].edition(self._load_seconds, fresh=False)

    async def aclose(self) -> None:
        await asyncio.gather(*(service.aclose() for service in self._services.values()))

    async def _list(self, name: str) -> ToolListing:
        try:
            operations = (await self._services[name].edition(self._load_seconds, fresh=True)).operations
        except ToolError as error:
            return ToolListing((), {name: str(error)})
        omitted = [(f"{name}.{tool}", why) for tool, why in operations.left_out.items()]
        if (more := len(omitted) - _OMISSIONS_SHOWN) > 0:
            omitted[_OMISSIONS_SHOWN:] = [(f"{name}.…", f'{more} more cannot be used; choose some with "operations"')]
        return ToolListing(tuple(each.spec for each in operations.by_name.values()), dict(omitted))
