"""Runs the steps of a `tool_chain`: in the worker if they are cheap and built in, and otherwise in a child process.

All of a project's tools files load into one process, because each may use or replace another's tools.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....runtime.project import Project
from ....schemas.formats.policy import Policy
from ....schemas.plan import ToolStep
from ..current_call import NO_RUN, RunInfo
from ..errors import NoAnswerError
from ..python import kerf_builtins
from ..python.manager import ToolManager
from ..reload import FAILURE_SECONDS, Reloader, SourceFolder, SourceVersion, VersionedPool
from .child import LoadReport, run_steps, serve_tool_chains

_CHEAP_STEPS = (kerf_builtins.TOOLS.keys() | kerf_builtins.CONDITIONS.keys()) - {"regex_replace"}
_MAX_INLINE_CHARS = 16_000
"""On a longer text, even a built-in tool could block the event loop long enough to delay heartbeats."""


@dataclass(eq=False)
class _ToolsVersion(VersionedPool):
    """The process pool for one version of the tools folder, and what loading that version reported."""

    report: LoadReport | None = None
    loaded_at: float = 0


class ToolChainProcess:
    """A reserved child process, which can run steps without waiting."""

    def __init__(self, child: PooledProcess) -> None:
        self._child = child

    async def run(
        self, value: Any, steps: Sequence[ToolStep], key: str, policy: Policy | None = None, run: RunInfo = NO_RUN
    ) -> Any:
        """Return the last step's result, or raise `ToolError`. Cancelling this kills the tool and its subprocesses."""
        try:
            error, result = await self._child.request((value, [step.model_dump() for step in steps], key, policy, run))
        except ProcessDiedError as crash:
            raise NoAnswerError(f"a tool crashed: {crash}") from None
        if error is not None:
            raise error
        return result


class ToolChains:
    """Runs the `tool_chain` steps of one project, and reloads its tools files when they change."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._sources = SourceFolder(project.tools)
        self._pools = Reloader(self._open_pool)

    def is_pure(self, steps: Sequence[ToolStep]) -> bool:
        """Return whether the steps are known to run neither the project's code nor a user's regular expression."""
        names = {name for step in steps for name in (step.tool, step.condition)}
        if not names <= _CHEAP_STEPS:
            return False
        if not names or not self._sources.names():
            return True
        with self._current_version() as tools:
            return tools.report is not None and names.isdisjoint(tools.report.replaced)

    async def load_warnings(self) -> tuple[str, ...]:
        """Load the tools files if necessary, and return warnings about skipped files and replaced names."""
        if not self._sources.names():
            return ()
        with self._current_version() as tools:
            async with tools.listing_lock:
                # A file that failed may load later without changing, for example once a package is installed.
                expired = time.monotonic() > tools.loaded_at + FAILURE_SECONDS
                if tools.report is None or (tools.report.warnings and expired):
                    tools.report, tools.loaded_at = await _load_report(tools.pool), time.monotonic()
                return tools.report.warnings

    async def side_effects(self) -> frozenset[str]:
        """Return the names of the project's tools that are not declared idempotent."""
        await self.load_warnings()
        with self._current_version() as tools:
            return tools.report.side_effects if tools.report else frozenset()

    async def read_only(self) -> frozenset[str]:
        """Return the names of the tools that change nothing."""
        await self.load_warnings()
        with self._current_version() as tools:
            return tools.report.read_only if tools.report else frozenset(kerf_builtins.TOOLS)

    async def run_pure(self, value: Any, steps: Sequence[ToolStep]) -> Any:
        """Run steps for which `is_pure` is true. Raises `ToolError`."""
        if not steps:
            return value
        if isinstance(value, str) and len(value) <= _MAX_INLINE_CHARS:
            return run_steps(ToolManager(), value, [step.model_dump() for step in steps])
        async with self.reserve() as process:
            return await process.run(value, steps, "")

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[ToolChainProcess]:
        """Wait for a free process, and hold it for the block."""
        with self._current_version() as tools:
            async with tools.child() as child:
                yield ToolChainProcess(child)

    async def aclose(self) -> None:
        await self._pools.aclose()

    @contextlib.contextmanager
    def _current_version(self) -> Iterator[_ToolsVersion]:
        tools = self._pools.refresh("tools", self._sources.folder_version())
        assert tools is not None, "an empty folder has a version too"
        with self._pools.using([tools]):
            yield tools

    def _open_pool(self, name: str, version: SourceVersion) -> _ToolsVersion:
        entry = f"{serve_tool_chains.__module__}:{serve_tool_chains.__name__}"
        pool = ProcessPool(entry, str(self._project.tools.absolute()), cwd=self._project.root)
        return _ToolsVersion(name, version, pool)


async def _load_report(pool: ProcessPool) -> LoadReport:
    async with pool.reserve() as child:
        try:
            return await child.request(None)
        except ProcessDiedError as error:
            return LoadReport(frozenset(_CHEAP_STEPS), (f"a file in tools/ crashes while it loads: {error}",))
