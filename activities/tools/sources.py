"""The files in a project's tools or adapters folder, and whether they have changed."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

Version = frozenset[tuple[str, bytes]]

_CLOCK_TICK_NS = 3_000_000_000
"""Some file systems keep times to 2 s, so a file this fresh can change again without its times changing."""


class Sources:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[str, tuple[tuple[int, ...], bytes]] = {}

    def providers(self) -> list[str]:
        entries = _entries(self._folder)
        return sorted(entry.name[:-3] for entry in entries if not entry.name.startswith("_") and _is_source(entry))

    def version(self, provider: str) -> Version | None:
        """The contents of a provider's file and of all that it may import, or None if there is no such provider."""
        entries = _entries(self._folder)
        own = [entry.path for entry in entries if entry.name == f"{provider}.py" and _is_source(entry)]
        if not own or provider.startswith("_"):
            return None
        shared = _sources([entry for entry in entries if entry.name.startswith("_")])
        return frozenset((path, self._digest(path)) for path in (*own, *shared))

    def whole_version(self) -> Version:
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
