"""The child processes of a project's files. An edit brings new ones, and the old ones end with their last user."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ....runtime.processes.child import ProcessStartError
from ....runtime.processes.pool import PooledProcess, ProcessPool

SourceVersion = frozenset[tuple[str, bytes]]

START_SECONDS = 15
"""Allowed to a child beyond the time for loading its file."""
FAILURE_SECONDS = 10
"""How long a failure to load is remembered. Its cause may lie outside the files: a missing package, a service down."""


@dataclass(eq=False)
class VersionedPool:
    """One version of a file."""

    name: str
    version: SourceVersion | None
    pool: ProcessPool
    users: int = 0
    listing_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @asynccontextmanager
    async def child(self) -> AsyncIterator[PooledProcess]:
        async with AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(self.pool.reserve())
            except ProcessStartError as error:
                raise self.load_error(error) from None
            yield child

    def load_error(self, error: Exception) -> Exception:
        """What to raise for a file that does not load."""
        return error


E = TypeVar("E", bound=VersionedPool)


class ReloadingPools(Generic[E]):
    def __init__(self, open_edition: Callable[[str, SourceVersion], E]) -> None:
        self.closed = False
        self.current: dict[str, E] = {}
        self._open = open_edition
        self._outdated: set[E] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def refresh(self, name: str, version: SourceVersion | None) -> E | None:
        """The edition for the file as it is now; none if the file is gone."""
        if name in self.current and self.current[name].version != version:
            self._outdated.add(self.current.pop(name))
            self._close_outdated()
        if version is not None and name not in self.current:
            self.current[name] = self._open(name, version)
        return self.current.get(name)

    @contextmanager
    def using(self, editions: Sequence[E]) -> Iterator[None]:
        for edition in editions:
            edition.users += 1
        try:
            yield
        finally:
            for edition in editions:
                edition.users -= 1
            self._close_outdated()

    async def aclose(self) -> None:
        """End every process, busy or not."""
        self.closed = True
        editions = (*self.current.values(), *self._outdated)
        await asyncio.gather(*self._closing, *(edition.pool.aclose() for edition in editions))

    def _close_outdated(self) -> None:
        for edition in [edition for edition in self._outdated if not edition.users]:
            self._outdated.remove(edition)
            task = asyncio.create_task(edition.pool.aclose())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


_CLOCK_TICK_NS = 3_000_000_000
"""Some file systems keep times to 2 s, so a file this fresh can change again without its times changing."""


class SourceFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[str, tuple[tuple[int, ...], bytes]] = {}

    def names(self) -> list[str]:
        entries = _entries(self._folder)
        return sorted(entry.name[:-3] for entry in entries if not entry.name.startswith("_") and _is_source(entry))

    def version(self, provider: str) -> SourceVersion | None:
        """The contents of a provider's file and of all that it may import, or None if there is no such provider."""
        entries = _entries(self._folder)
        own = [entry.path for entry in entries if entry.name == f"{provider}.py" and _is_source(entry)]
        if not own or provider.startswith("_"):
            return None
        shared = _sources([entry for entry in entries if entry.name.startswith("_")])
        return frozenset((path, self._digest(path)) for path in (*own, *shared))

    def folder_version(self) -> SourceVersion:
        """The contents of every provider's file and of all that they may import."""
        entries = [entry for entry in _entries(self._folder) if entry.name.startswith("_") or _is_source(entry)]
        return frozenset((path, self._digest(path)) for path in _sources(entries))

    def _digest(self, path: str) -> bytes:
        try:
            now, status = time.time_ns(), os.stat(path)  # noqa: PTH116 - on the path of every call
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if (known := self._digests.get(path)) and known[0] == stamp:
                return known[1]
            digest = hashlib.sha256(Path(path).read_bytes()).digest()
        except OSError:
            return b""  # Loading the file will say what is wrong with it.
        if now - status.st_ctime_ns > _CLOCK_TICK_NS:
            self._digests[path] = stamp, digest
        return digest


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError:
        return []


def _is_source(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".py") and os.path.isfile(entry)  # noqa: PTH113 - unlike the entry's own, never raises


def _sources(entries: list[os.DirEntry[str]]) -> Iterator[str]:
    for entry in entries:
        if _is_source(entry):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            yield from _sources(_entries(entry.path))
