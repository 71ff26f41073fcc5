"""What the store needs to know about a local disk: whether it is local, whether it is full, and how to sync it."""

import errno
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import StoreUnavailableError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_PROBE_BYTES = 256 * 1024
_MOUNTS_FILE = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|afs|ceph|lustre|gpfs|gfs2|ocfs2|beegfs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|s3fs|gcsfuse|juicefs|rclone)"
)


def check_disk_space(folder: Path) -> None:
    """Raise `OSError` unless a small file can be written in the folder. The free space would not reveal a quota."""
    with tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".tmp") as probe:
        # Random bytes, because a file system that compresses would find room for zeros.
        probe.write(os.urandom(_PROBE_BYTES))


def require_local_disk(folder: Path) -> None:
    """Refuse a network file system. SQLite's log needs shared memory, so two hosts would corrupt the database."""
    path = folder.resolve()
    types = _mount_types()
    kind = next((types[str(each)] for each in (path, *path.parents) if str(each) in types), "")
    if _NETWORK_FILE_SYSTEM.fullmatch(kind):
        raise StoreUnavailableError(
            f"the value store {folder} is on a network file system ({kind}), where SQLite is not safe. Stop the "
            "workers, move the folder to a local disk or copy it with `chainwright copy-store s3://BUCKET/PREFIX`, "
            "and set `store` to the new place"
        )


def sync_path(path: Path) -> None:
    """Make a file's content, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def translate_errors(folder: Path) -> Generator[None]:
    """Raise `StoreUnavailableError` in place of the errors of the file system and of SQLite."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise StoreUnavailableError(f"cannot use the value store {folder}: {_describe(error, folder)}") from error


def _describe(error: OSError | sqlite3.DatabaseError, folder: Path) -> str:
    full = "; its disk is full, so free some space"
    if isinstance(error, OSError):
        return f"{error.strerror or error}{full if error.errno in DISK_FULL_ERRNOS else ''}"
    # The low byte of an extended code is its primary code.
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_FULL:
            return f"{error}{full}"
        # Our statements are fixed, so SQLITE_ERROR means that the table is missing.
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
            return f"its database is damaged ({error}); restore it from a backup"
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
            # SQLite does not pass on the cause, such as a quota or a read-only mount.
            try:
                check_disk_space(folder)
            except OSError as cause:
                return _describe(cause, folder)
    return str(error)


def _mount_types() -> dict[str, str]:
    """Return the type of the file system at each mount point, or nothing if the system does not tell."""
    with suppress(OSError):
        if sys.platform != "linux":
            listing = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
            return dict(re.findall(r" on (/.*) \((\w+)", os.fsdecode(listing)))
        mounts = (line.split(" ") for line in os.fsdecode(_MOUNTS_FILE.read_bytes()).split("\n") if line)
        return {point.replace(r"\040", " "): kind for _, point, kind, *_ in mounts}
    return {}
