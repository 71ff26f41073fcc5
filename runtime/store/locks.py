"""Named locks that die with their process. Each is a POSIX record lock on one byte of a shared file.

The kernel releases such a lock when its holder dies and gives it to no child, so a suspended owner is never mistaken
for a dead one. But the lock belongs to the whole process, and closing any descriptor of the file releases all of them.
So a process opens the file once, whichever stores and event loops use it, and keeps its own table of who holds what.
"""

import asyncio
import errno
import fcntl
import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

_POLL_SECONDS = 0.05


@dataclass
class _LockFile:
    """A lock file that is open, because this process holds a lock in it."""

    identity: tuple[int, int]
    descriptor: int
    held: dict[int, Future[None]] = field(default_factory=dict)
    """For each locked byte, a future that is done once it is released."""


# Reentrant, because the garbage collector may release the lock of an abandoned task at any moment.
_mutex = threading.RLock()
_open_files: dict[tuple[int, int], _LockFile] = {}


async def acquire_lock(path: Path, name: str) -> Callable[[], None]:
    """Wait for the lock of this name in a file that exists, and return the function that releases it."""
    # With 62 bits, two names that are in use together do not share a byte in practice.
    offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 2
    while True:
        with _mutex:
            file = _open(path)
            if (released := file.held.get(offset)) is None and _try_lock(file, offset):
                return partial(_release, file, offset)
        await (asyncio.wrap_future(released) if released else asyncio.sleep(_POLL_SECONDS))


def is_any_held(path: Path) -> bool:
    """Return whether any process holds one of the file's locks."""
    if not path.exists():
        return False
    with _mutex:
        if (file := _open(path)).held:
            return True
        try:
            fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        finally:
            _close_if_unused(file)
    return False


def _open(path: Path) -> _LockFile:
    with suppress(FileNotFoundError, KeyError):
        return _open_files[_identity(path.stat())]
    descriptor = os.open(path, os.O_RDWR)
    identity = _identity(os.fstat(descriptor))
    return _open_files.setdefault(identity, _LockFile(identity, descriptor))


def _try_lock(file: _LockFile, offset: int) -> bool:
    try:
        fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError as error:
        _close_if_unused(file)
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    released = file.held[offset] = Future()
    # A running future cannot be cancelled, so a waiter that is cancelled does not cancel the others.
    released.set_running_or_notify_cancel()
    return True


def _release(file: _LockFile, offset: int) -> None:
    with _mutex:
        released = file.held.pop(offset)
        fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, offset)
        _close_if_unused(file)
    released.set_result(None)


def _close_if_unused(file: _LockFile) -> None:
    if not file.held:
        del _open_files[file.identity]
        os.close(file.descriptor)


def _identity(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino
