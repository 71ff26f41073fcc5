"""Moves a folder of format version 1, which has one file for each value, claim and result, into the database.

A process of the earlier release holds nothing while it is idle, and reads the format version only as it starts. So it
has to be locked out. Each of the store's folders is swapped, in one atomic step, for a plain file of the same name.
Every path through it then fails with "Not a directory", which that release takes for a store that is down: it makes no
call, writes nothing, and lets the run wait for another worker. A missing folder would instead look like a lost value,
or like a call that was never made.

1. Swap `calls`, when no call is in flight. If one began meanwhile, swap it back so that its result can be stored.
2. Swap the other folders. The old files are now under `version-1/`, and cannot change.
3. Copy them into a new database, byte for byte, so no key is needed.
4. The caller writes the new version into `store.json`, and then deletes the old files.

A migration that is killed before step 4 starts again, and skips the folders that are swapped already.
"""

import ctypes
import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import OldWorkerError
from .backend import CLAIM_SUFFIX, KEYS_FILE, TRASH, value_path
from .database import Row, create_database
from .disk import sync_path

_OLD_FILES = "version-1"
_FOLDERS = ("calls", "values", TRASH, "asks", "ids", "ids-listed", "tenants", "live")
_PLACEHOLDER = "This file keeps earlier releases of Chainwright from using the store, which is now in store.db.\n"
_AT_FDCWD = -100
# Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP.
_RENAME_EXCHANGE = 2


def copy_into_database(root: Path) -> None:
    """Lock the earlier release out and create the database. Raise `OldWorkerError` if it has a call in flight."""
    old = root / _OLD_FILES
    if has_call_in_flight(root / "calls"):
        raise _old_worker_error(root)
    old.mkdir(exist_ok=True)
    _set_aside(root, "calls")
    # A process that locks a claim from now on fails when it looks for the result, before it starts the call.
    if has_call_in_flight(old / "calls"):
        _move_folder(old / "calls", root / "calls")
        raise _old_worker_error(root)
    for name in _FOLDERS:
        _set_aside(root, name)
    sync_path(old)
    sync_path(root)
    create_database(root, read_rows(root))


def has_leftovers(root: Path) -> bool:
    return (root / _OLD_FILES).exists()


def delete_leftovers(root: Path) -> None:
    if has_leftovers(root):
        (root / KEYS_FILE).unlink(missing_ok=True)
        # The store works without this, and the next process to open it tries again.
        shutil.rmtree(root / _OLD_FILES, ignore_errors=True)


def read_rows(root: Path) -> Generator[Row]:
    """Yield the content of a version 1 folder, whether or not a migration has set some of it aside."""
    with suppress(FileNotFoundError):
        yield _read_file(root / KEYS_FILE, KEYS_FILE)
    for folder in _FOLDERS:
        base = root if (root / folder).is_dir() else root / _OLD_FILES
        for file in _files_under(base / folder) if folder != "live" else ():
            name = file.relative_to(base).as_posix()
            if folder == TRASH:
                # An interrupted `gc` left the value here.
                yield _read_file(file, value_path(file.name))
            elif folder != "calls":
                yield _read_file(file, name)
            elif file.suffix != CLAIM_SUFFIX:
                yield _read_file(file, name)._replace(starts=_count_starts(file.with_suffix(CLAIM_SUFFIX)))
            elif not file.with_suffix("").exists():
                yield Row(name.removesuffix(CLAIM_SUFFIX), file.stat().st_mtime, _count_starts(file), None)


def _read_file(file: Path, name: str) -> Row:
    return Row(name, file.stat().st_mtime, 0, file.read_bytes())


def _count_starts(claim: Path) -> int:
    """A claim's file has one byte for each time that its call was started."""
    return claim.stat().st_size if claim.exists() else 0


def _files_under(folder: Path) -> Iterator[Path]:
    """Yield all but the temporary files. Unlike `rglob`, this raises if a folder cannot be read."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.is_dir():
            yield from _files_under(path)
        elif not path.name.startswith("."):
            yield path


def has_call_in_flight(calls: Path) -> bool:
    """Return whether a process holds the claim of a call that has no result yet."""
    try:
        for file in _files_under(calls):
            if file.suffix == CLAIM_SUFFIX and not file.with_suffix("").exists():
                with file.open("rb") as claim:
                    fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
    # If a file has just been deleted, a `gc` is running.
    except (BlockingIOError, FileNotFoundError):
        return True
    return False


def _set_aside(root: Path, name: str) -> None:
    """Put a plain file in the place of one of the store's folders, whether or not that folder exists."""
    with suppress(FileExistsError), (root / name).open("x") as placeholder:
        placeholder.write(_PLACEHOLDER)
    if (root / name).is_dir():
        _move_folder(root / name, root / _OLD_FILES / name)


def _move_folder(source: Path, target: Path) -> None:
    """Move a folder, and leave a plain file in its place."""
    target.write_text(_PLACEHOLDER)
    if not _exchange(source, target):
        # This is as safe against a kill, but for a moment it does not keep an old process out.
        target.unlink()
        source.rename(target)
        source.write_text(_PLACEHOLDER)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. Return `False` if the system cannot."""
    libc, one, other = ctypes.CDLL(None, use_errno=True), os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        failed = libc.renamex_np(one, other, _RENAME_EXCHANGE)
    elif hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code))
    return not failed


def _old_worker_error(root: Path) -> OldWorkerError:
    return OldWorkerError(
        f"a worker of an earlier release is making a call with the value store {root}, which must be migrated. "
        "Stop that worker, or let its calls finish"
    )
