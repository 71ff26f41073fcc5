"""The tools in `tools/*.py`. Each file has child processes of its own, so a broken one harms only itself."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ....runtime.processes.child import ProcessStartError
from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....runtime.project import Project
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..errors import NoAnswerError, ToolError, suggest
from ..provider import ToolListing
from .reload import FAILURE_SECONDS, START_SECONDS, ReloadingPools, SourceFolder, SourceVersion, VersionedPool

_HOST = f"{__package__}.child:start"


class _Session:
    """A provider that is ready to work at once."""

    def __init__(self, provider: str, child: PooledProcess) -> None:
        self._provider = provider
        self._child = child

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        """Run a tool, or raise `ToolError`. Cancelling this kills the tool and its subprocesses."""
        try:
            error, result = await self._child.request((tool, given, dict(args), key, dict(policy)))
        except ProcessDiedError as death:
            name = f"{self._provider}.{tool}" if tool else self._provider
            raise NoAnswerError(f"{name} crashed: {death}") from None
        if error is not None:
            raise error
        return Value.of(result)


@dataclass(eq=False)
class _Provider(VersionedPool):
    listing: ToolListing | None = None
    listed_at: float = 0

    async def list(self) -> ToolListing:
        async with self.listing_lock:
            if not self.listing or (self.listing.unavailable and time.monotonic() > self.listed_at + FAILURE_SECONDS):
                self.listing = await self._ask_for_list()
                self.listed_at = time.monotonic()
            return self.listing

    async def _ask_for_list(self) -> ToolListing:
        try:
            async with self.pool.reserve() as child:
                return ToolListing(
                    tuple(ToolSpec(provider=self.name, **tool) for tool in await child.request(None)), {}
                )
        except (ProcessStartError, ProcessDiedError) as error:
            return ToolListing((), {self.name: str(self.load_error(error))})

    def load_error(self, error: Exception) -> ToolError:
        file = f"tools/{self.name}.py"
        return ToolError(str(error) if str(error).startswith(f"{file}:") else f"{file}: while loading, {error}")


class PythonTools:
    def __init__(self, project: Project, *, load_seconds: float = 60) -> None:
        self._project = project
        self._load_seconds = load_seconds
        self._sources = SourceFolder(project.tools)
        self._shelf = ReloadingPools(self._open)

    def names(self) -> list[str]:
        return self._sources.names()

    async def list_tools(self, provider: str) -> ToolListing:
        listings = await asyncio.gather(*map(self._list, [provider]))
        tools = sorted((tool for listing in listings for tool in listing.tools), key=lambda t: (t.provider, t.name))
        return ToolListing(tuple(tools), {name: why for one in listings for name, why in one.unavailable.items()})

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[_Session]:
        """Wait until the provider can take a call, so that a deadline set inside counts working time alone."""
        with self._use(provider) as loaded:
            async with loaded.child() as child:
                yield _Session(provider, child)

    async def aclose(self) -> None:
        """End every tool process, busy or not."""
        await self._shelf.aclose()

    async def _list(self, name: str) -> ToolListing:
        try:
            with self._use(name) as provider:
                return await provider.list()
        except ToolError as error:
            return ToolListing((), {name: str(error)})

    @contextlib.contextmanager
    def _use(self, name: str) -> Iterator[_Provider]:
        if self._shelf.closed:
            raise ToolError("the worker is shutting down")
        if (provider := self._shelf.refresh(name, self._sources.version(name))) is None:
            advice = suggest(name, self.names(), f"add tools/{name}.py to {self._project.root}")
            raise ToolError(f'no tool provider "{name}"; {advice}')
        with self._shelf.using([provider]):
            yield provider

    def _open(self, name: str, version: SourceVersion) -> _Provider:
        pool = ProcessPool(
            _HOST,
            str(self._project.tools.absolute() / f"{name}.py"),
            str(self._load_seconds),
            cwd=self._project.root,
            start_seconds=self._load_seconds + START_SECONDS,
        )
        return _Provider(name, version, pool)
