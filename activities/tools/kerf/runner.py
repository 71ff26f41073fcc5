"""Where the steps of a `tool_chain` run. All tools files share a process, since each may use or replace another's."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....runtime.project import Project
from ....schemas.formats.policy import Policy
from ....schemas.plan import ToolStep
from ..errors import NoAnswerError
from ..python.manager import ToolManager
from ..python.reload import FAILURE_SECONDS, ReloadingPools, SourceFolder, SourceVersion, VersionedPool
from . import builtin_tools
from . import child as host
from .child import Survey

_CHEAP = (builtin_tools.TOOLS.keys() | builtin_tools.CONDITIONS.keys()) - {"regex_replace"}
_SHORT_CHARS = 16_000
"""On a longer text even a built-in tool could keep the worker from its heartbeats."""


@dataclass(eq=False)
class _Tools(VersionedPool):
    survey: Survey | None = None
    surveyed_at: float = 0


class ToolChainProcess:
    """A process that is ready to work at once."""

    def __init__(self, child: PooledProcess) -> None:
        self._child = child

    async def run(self, value: Any, steps: Sequence[ToolStep], key: str, policy: Policy | None = None) -> Any:
        """The final value. Raises `ToolError`. Cancelling this kills the tool and its subprocesses."""
        try:
            error, result = await self._child.request((value, [step.model_dump() for step in steps], key, policy))
        except ProcessDiedError as death:
            raise NoAnswerError(f"a tool crashed: {death}") from None
        if error is not None:
            raise error
        return result


class ToolChains:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._sources = SourceFolder(project.tools)
        self._shelf = ReloadingPools(self._open)

    def is_pure(self, steps: Sequence[ToolStep]) -> bool:
        """Whether the steps are known to run none of the project's code and no regular expression of an author's."""
        names = {name for step in steps for name in (step.tool, step.condition)}
        if not names <= _CHEAP:
            return False
        if not names or not self._sources.names():
            return True
        with self._current() as tools:
            return tools.survey is not None and names.isdisjoint(tools.survey.replaced)

    async def survey(self) -> tuple[str, ...]:
        """Warnings of files that are skipped and of names that are replaced."""
        if not self._sources.names():
            return ()
        with self._current() as tools:
            async with tools.listing_lock:
                overdue = time.monotonic() > tools.surveyed_at + FAILURE_SECONDS
                if tools.survey is None or (tools.survey.warnings and overdue):
                    tools.survey, tools.surveyed_at = await _survey(tools.pool), time.monotonic()
                return tools.survey.warnings

    async def side_effects(self) -> frozenset[str]:
        """Return the names of the project's tools that are not declared idempotent."""
        await self.survey()
        with self._current() as tools:
            return tools.survey.side_effects if tools.survey else frozenset()

    async def run_pure(self, value: Any, steps: Sequence[ToolStep]) -> Any:
        """For steps that are pure. Raises `ToolError`."""
        if not steps:
            return value
        if isinstance(value, str) and len(value) <= _SHORT_CHARS:
            return host.run_steps(ToolManager(), value, [step.model_dump() for step in steps])
        async with self.reserve() as runner:
            return await runner.run(value, steps, "")

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[ToolChainProcess]:
        with self._current() as tools:
            async with tools.child() as child:
                yield ToolChainProcess(child)

    async def aclose(self) -> None:
        await self._shelf.aclose()

    @contextlib.contextmanager
    def _current(self) -> Iterator[_Tools]:
        tools = self._shelf.refresh("tools", self._sources.folder_version())
        assert tools is not None, "an empty folder has a version too"
        with self._shelf.using([tools]):
            yield tools

    def _open(self, name: str, version: SourceVersion) -> _Tools:
        pool = ProcessPool(f"{host.__name__}:start", str(self._project.tools.absolute()), cwd=self._project.root)
        return _Tools(name, version, pool)


async def _survey(pool: ProcessPool) -> Survey:
    async with pool.reserve() as child:
        try:
            return await child.request(None)
        except ProcessDiedError as death:
            return Survey(frozenset(_CHEAP), (f"a file in tools/ crashes while it loads: {death}",))
