"""The provider for `tools/*.py`. Each file runs in its own child processes, so a broken file affects no other."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ....runtime.processes.child import ProcessStartError
from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..current_call import NO_RUN, RunInfo
from ..errors import NoAnswerError, ToolError, suggest
from ..provider import ProjectToolProvider, ProviderContext, ToolListing, ToolSession
from ..reload import FAILURE_SECONDS, START_SECONDS, Reloader, SourceFolder, SourceVersion, VersionedPool


class PythonTools(ProjectToolProvider):
    """Serves each file in `tools/` as a provider that is named after the file."""

    defined_in = "tools/"

    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._folder = SourceFolder(context.project.tools)
        self._pools = Reloader(self._open_pool)

    def names(self) -> list[str]:
        return self._folder.names()

    async def list_tools(self, provider: str) -> ToolListing:
        try:
            with self._use(provider) as pool:
                return await pool.list_tools()
        except ToolError as error:
            return ToolListing(unavailable={provider: str(error)})

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        with self._use(provider) as pool:
            async with pool.child() as child:
                yield _PythonSession(provider, child)

    async def aclose(self) -> None:
        await self._pools.aclose()

    @contextlib.contextmanager
    def _use(self, name: str) -> Iterator["_ToolFilePool"]:
        if self._pools.closed:
            raise ToolError("the worker is shutting down")
        if (pool := self._pools.refresh(name, self._folder.version(name))) is None:
            hint = suggest(name, self.names(), f"add tools/{name}.py to {self.context.project.root}")
            raise ToolError(f'no tool provider "{name}"; {hint}')
        with self._pools.using([pool]):
            yield pool

    def _open_pool(self, name: str, version: SourceVersion) -> "_ToolFilePool":
        project, load_seconds = self.context.project, self.context.load_seconds
        pool = ProcessPool(
            f"{__package__}.child:start",
            str(project.tools.absolute() / f"{name}.py"),
            str(load_seconds),
            cwd=project.root,
            start_seconds=load_seconds + START_SECONDS,
        )
        return _ToolFilePool(name, version, pool)


@dataclass(eq=False)
class _ToolFilePool(VersionedPool):
    """The processes for one version of a tools file, and its cached listing."""

    listing: ToolListing | None = None
    listed_at: float = 0

    async def list_tools(self) -> ToolListing:
        async with self.listing_lock:
            if not self.listing or (self.listing.unavailable and time.monotonic() > self.listed_at + FAILURE_SECONDS):
                self.listing = await self._request_listing()
                self.listed_at = time.monotonic()
            return self.listing

    async def _request_listing(self) -> ToolListing:
        try:
            async with self.pool.reserve() as child:
                return ToolListing(tuple(ToolSpec(provider=self.name, **tool) for tool in await child.request(None)))
        except (ProcessStartError, ProcessDiedError) as error:
            return ToolListing(unavailable={self.name: str(self.load_error(error))})

    def load_error(self, error: Exception) -> ToolError:
        file = f"tools/{self.name}.py"
        return ToolError(str(error) if str(error).startswith(f"{file}:") else f"{file}: while loading, {error}")


@dataclass(frozen=True)
class _PythonSession:
    """A reserved child process. Cancelling a call kills the tool and its subprocesses."""

    provider: str
    child: PooledProcess

    async def call(
        self,
        tool: str,
        value: Any,
        args: Mapping[str, str],
        /,
        *,
        key: str,
        policy: Mapping[str, str],
        run_info: RunInfo = NO_RUN,
        **_: Any,
    ) -> Value:
        try:
            error, result = await self.child.request((tool, value, dict(args), key, dict(policy), run_info))
        except ProcessDiedError as crash:
            name = f"{self.provider}.{tool}" if tool else self.provider
            raise NoAnswerError(f"{name} crashed: {crash}") from None
        if error is not None:
            raise error
        return Value.of(*result)
