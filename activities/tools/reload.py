"""Picks up edits to a project's tools, adapters and `mcp.json` without restarting the worker.

Each version of a file gets its own processes or connection. An old version is closed when its last call has finished.
"""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ...runtime.processes.child import ProcessStartError
from ...runtime.processes.pool import PooledProcess, ProcessPool

START_SECONDS = 15
"""The time that a child process gets to start, in addition to the time for loading its file."""
FAILURE_SECONDS = 10
"""How long a load failure is cached. Its cause may be outside the files, such as a missing package."""
_TIMESTAMP_RESOLUTION_NS = 3_000_000_000
"""Some file systems round timestamps to 2 s, so a file this recent can change again without a new timestamp."""

SourceVersion = frozenset[tuple[str, bytes]]
"""The path and content digest of each of a set of files."""


class Versioned(Protocol):
    """A resource that was opened for one version of its definition."""

    version: Any
    users: int

    async def aclose(self) -> None: ...


_Resource = TypeVar("_Resource", bound=Versioned)


class Reloader(Generic[_Resource]):
    """Holds the current resource for each name, and closes outdated ones once they are no longer in use."""

    def __init__(self, open_resource: Callable[[str, Any], _Resource]) -> None:
        self.closed = False
        self.current: dict[str, _Resource] = {}
        self._open = open_resource
        self._outdated: set[_Resource] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def refresh(self, name: str, version: object | None) -> _Resource | None:
        """Return the resource for this version, replacing an older one. `None` means that the definition is gone."""
        if name in self.current and self.current[name].version != version:
            self._outdated.add(self.current.pop(name))
            self._close_outdated()
        if version is not None and name not in self.current:
            self.current[name] = self._open(name, version)
        return self.current.get(name)

    @contextmanager
    def using(self, resources: Sequence[_Resource]) -> Iterator[None]:
        """Keep the resources open during this block, even if they become outdated."""
        for resource in resources:
            resource.users += 1
        try:
            yield
        finally:
            for resource in resources:
                resource.users -= 1
            self._close_outdated()

    async def aclose(self) -> None:
        """Close every resource, in use or not."""
        self.closed = True
        await asyncio.gather(*self._closing, *(each.aclose() for each in (*self.current.values(), *self._outdated)))

    def _close_outdated(self) -> None:
        for resource in [each for each in self._outdated if not each.users]:
            self._outdated.remove(resource)
            task = asyncio.create_task(resource.aclose())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


@dataclass(eq=False)
class VersionedPool:
    """The child processes that run one version of a Python file."""

    name: str
    version: SourceVersion | None
    pool: ProcessPool
    users: int = 0
    listing_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @asynccontextmanager
    async def child(self) -> AsyncIterator[PooledProcess]:
        """Reserve a child process, or raise the `load_error`."""
        async with AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(self.pool.reserve())
            except ProcessStartError as error:
                raise self.load_error(error) from None
            yield child

    def load_error(self, error: Exception) -> Exception:
        """Return the error to raise when the file fails to load. Subclasses substitute their own type."""
        return error

    async def aclose(self) -> None:
        await self.pool.aclose()


class SourceFolder:
    """The Python files in a project's `tools/` or `adapters/`. Names that start with `_` are shared code."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[str, tuple[tuple[int, ...] | None, bytes]] = {}

    def names(self) -> list[str]:
        """Return the names of the files, without `.py` and without the shared code."""
        entries = _scan(self._folder)
        return sorted(entry.name[:-3] for entry in entries if not entry.name.startswith("_") and _is_python(entry))

    def version(self, name: str) -> SourceVersion | None:
        """Return the version of one file together with the shared code, or `None` if there is no such file."""
        entries = _scan(self._folder)
        own = [entry for entry in entries if entry.name == f"{name}.py" and _is_python(entry)]
        if not own or name.startswith("_"):
            return None
        return self._version_of([*own, *(entry for entry in entries if entry.name.startswith("_"))])

    def folder_version(self) -> SourceVersion:
        """Return the version of all of the files together with the shared code."""
        return self._version_of([each for each in _scan(self._folder) if each.name.startswith("_") or _is_python(each)])

    def _version_of(self, entries: list[os.DirEntry[str]]) -> SourceVersion:
        return frozenset((path, self._digest(path)) for path in _python_files(entries))

    def _digest(self, path: str) -> bytes:
        stamp, cached = file_stamp(path), self._digests.get(path)
        if stamp and cached and cached[0] == stamp:
            return cached[1]
        try:
            digest = hashlib.sha256(Path(path).read_bytes()).digest()
        except OSError:
            return b""  # Loading the file will report what is wrong with it.
        self._digests[path] = stamp, digest
        return digest


def file_stamp(path: Path | str) -> tuple[int, ...] | None:
    """Return a cache key that changes when the file does, or `None` if the file is missing or too recent to cache."""
    try:
        now, status = time.time_ns(), os.stat(path)  # noqa: PTH116 - runs for every call, and pathlib is slower
    except OSError:
        return None
    if now - status.st_ctime_ns <= _TIMESTAMP_RESOLUTION_NS:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _scan(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError:
        return []


def _is_python(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".py") and os.path.isfile(entry)  # noqa: PTH113 - unlike DirEntry.is_file, never raises


def _python_files(entries: list[os.DirEntry[str]]) -> Iterator[str]:
    for entry in entries:
        if _is_python(entry):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            yield from _python_files(_scan(entry.path))
