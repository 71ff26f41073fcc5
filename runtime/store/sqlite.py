"""The store in a folder on a local disk.

store.json      the format version and the store's id
store.db        a SQLite database with one row for each of the store's files; `-wal` and `-shm` belong to it
claims.lock     locked, one byte for each claim that is held
"""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import AsyncGenerator, Collection, Generator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

from ..encryption import Keyring
from ..errors import StoreUnavailableError
from . import migration
from .backend import CLAIM_SUFFIX, HEADER, ClaimLock, Header, StoreBackend, StoredFile, digest_of, value_path
from .database import DATABASE, Database, Row, WouldBlockError, create_database
from .disk import check_disk_space, require_local_disk, sync_path, translate_errors
from .locks import acquire_lock

LOCK_FILE = "claims.lock"
# More than this is hashed, encrypted, read and written in a thread.
_SMALL_BYTES = 128 * 1024
_FEW_VALUES = 32
_DELETIONS_AT_ONCE = 200


class SqliteBackend(StoreBackend):
    """A write is committed when its method returns, and durable after `sync`."""

    format_version = 2

    def __init__(self, root: Path, keys: Keyring) -> None:
        super().__init__(str(root), keys)
        self.root = root
        self._lock_file = root / LOCK_FILE

    def open(self, new: Header) -> Header:
        require_local_disk(self.root)
        with translate_errors(self.root):
            header = self.read_header()
            if header is None or header.version < self.format_version or migration.has_leftovers(self.root):
                header = self._set_up(new)
        self._database = Database(self.root, partial(_require_store, self.root, header))
        return header

    def read_header(self) -> Header | None:
        return read_header(self.root)

    def read_blocking(self, name: str) -> bytes | None:
        row = self._database.run_blocking(lambda connection: _select(connection, name))
        return row and row.content

    def check(self) -> None:
        if not all(os.access(path, os.W_OK) for path in (self.root, self.root / DATABASE)):
            raise StoreUnavailableError(f"{self.root} is not writable")
        with translate_errors(self.root):
            check_disk_space(self.root)

    async def read(self, name: str, *, max_age: float | None = None) -> bytes | None:
        row = await self._read_row(name)
        return row.content if row and (max_age is None or time.time() - row.modified < max_age) else None

    async def read_prefix(self, name: str, size: int) -> bytes | None:
        def read(connection: sqlite3.Connection) -> bytes | None:
            # The statement is left unfinished, so that its snapshot lasts while the blob is read.
            for (rowid,) in connection.execute("SELECT rowid FROM files WHERE name = ?", (name,)):
                with suppress(sqlite3.OperationalError), connection.blobopen("files", "content", rowid) as blob:
                    return blob.read(size)
            return None

        return await self._database.run(read)

    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        await self._database.run(
            lambda connection: _replace(connection, name, content), write=True, on_loop=_are_small([content])
        )
        if durable:
            await self.sync()

    async def sync(self) -> None:
        await self._database.sync()

    async def delete(self, names: Collection[str]) -> None:
        await self._delete_older([name.removesuffix(CLAIM_SUFFIX) for name in names], float("inf"))

    async def list_files(self, folder: str) -> list[StoredFile]:
        def list_files(connection: sqlite3.Connection) -> list[StoredFile]:
            # "0" is the character after "/".
            query = "SELECT name, length(content), modified FROM files WHERE name > ? AND name < ?"
            return [
                StoredFile(name + CLAIM_SUFFIX if size is None else name, size or 0, modified)
                for name, size, modified in connection.execute(query, (f"{folder}/", f"{folder}0"))
            ]

        return await self._database.run(list_files, on_loop=False)

    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        # Hashing comes first, so that other writers do not wait for it.
        small = _are_small(blobs)
        digests = _digests(blobs) if small else await asyncio.to_thread(_digests, blobs)
        values = dict(zip(digests, blobs, strict=True))
        await self._database.run(lambda connection: self._insert_values(connection, values), write=True, on_loop=small)
        return digests

    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        def read(connection: sqlite3.Connection, limit: float = float("inf")) -> list[bytes]:
            values = []
            for digest in digests:
                row = _select(connection, value_path(digest), limit)
                values.append(self.decode_value(row and row.content, digest))
                limit -= len(values[-1])
            return values

        return await self._database.run(read, on_loop=len(digests) <= _FEW_VALUES and partial(read, limit=_SMALL_BYTES))

    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        deleted = await self._delete_older(list(map(value_path, digests)), unused_since)
        await self._database.shrink()
        return {name.rpartition("/")[2] for name in deleted}

    @asynccontextmanager
    async def claim(self, name: str) -> AsyncGenerator[ClaimLock]:
        with translate_errors(self.root):
            try:
                release = await acquire_lock(self._lock_file, name)
            except FileNotFoundError:
                # Nothing may be created in the empty folder that an unmounted disk leaves.
                if not (self.root / DATABASE).exists():
                    raise _gone_error(self.root) from None
                # Unlike `touch`, this opens no existing file. Closing that would release this process's locks.
                with suppress(FileExistsError):
                    os.close(os.open(self._lock_file, os.O_CREAT | os.O_EXCL, 0o666))
                release = await acquire_lock(self._lock_file, name)
        try:
            yield _HeldClaim(self, await self._read_row(name) or Row(name, 0, 0, None))
        finally:
            release()

    async def write_starts(self, name: str, starts: int) -> None:
        """Record how often a call has been started."""
        statement = (
            "INSERT INTO files (name, modified, starts) VALUES (?, ?, ?) "
            "ON CONFLICT (name) DO UPDATE SET modified = excluded.modified, starts = excluded.starts"
        )
        await self._database.run(
            lambda connection: connection.execute(statement, (name, time.time(), starts)).rowcount, write=True
        )

    async def write_result(self, name: str, content: bytes, values: Sequence[bytes]) -> bytes | None:
        """Commit a call's result together with its values. If it has a result already, keep that and return it."""
        statement = (
            "INSERT INTO files (name, modified, content) VALUES (?, ?, ?) ON CONFLICT (name) "
            "DO UPDATE SET modified = excluded.modified, content = excluded.content WHERE content IS NULL"
        )

        def write(connection: sqlite3.Connection) -> bytes | None:
            self._insert_values(connection, {digest_of(blob): blob for blob in values})
            if connection.execute(statement, (name, time.time(), content)).rowcount:
                return None
            earlier = _select(connection, name)
            return earlier and earlier.content

        return await self._database.run(write, write=True, on_loop=_are_small([content, *values]))

    def _set_up(self, new: Header) -> Header:
        """Create the store or migrate it, unless another process has done so meanwhile."""
        self.root.mkdir(parents=True, exist_ok=True)
        with _locked_folder(self.root):
            header = self.read_header()
            if header is None:
                if not (self.root / DATABASE).exists():
                    create_database(self.root)
                _write_header(self.root, header := new)
                sync_path(self.root.parent)
            elif header.version < self.format_version:
                migration.copy_into_database(self.root)
                _write_header(self.root, header := Header(self.format_version, header.id))
            migration.delete_leftovers(self.root)
        return header

    async def _read_row(self, name: str) -> Row | None:
        select = partial(_select, name=name)
        return await self._database.run(select, on_loop=partial(select, limit=_SMALL_BYTES))

    def _insert_values(self, connection: sqlite3.Connection, values: dict[str, bytes]) -> None:
        for digest, blob in values.items():
            name = value_path(digest)
            content, now = self.keys.encrypt(blob, name), time.time()
            if connection.execute("INSERT OR IGNORE INTO files VALUES (?, ?, 0, ?)", (name, now, content)).rowcount:
                continue
            if (row := _select(connection, name)) and self.is_stored_as(row.content, digest, blob):
                connection.execute("UPDATE files SET modified = ? WHERE name = ?", (now, name))
            else:
                _replace(connection, name, content)

    async def _delete_older(self, names: list[str], before: float) -> list[str]:
        """Delete the files that were last written before this time, and return their names."""

        def delete(some: list[str], connection: sqlite3.Connection) -> list[str]:
            statement = "DELETE FROM files WHERE name = ? AND modified < ?"
            return [name for name in some if connection.execute(statement, (name, before)).rowcount]

        deleted = []
        for start in range(0, len(names), _DELETIONS_AT_ONCE):
            some = names[start : start + _DELETIONS_AT_ONCE]
            deleted += await self._database.run(partial(delete, some), write=True, on_loop=False)
        return deleted


class _HeldClaim:
    """A locked claim. Only its holder changes its row, so the row is read once."""

    def __init__(self, backend: SqliteBackend, row: Row) -> None:
        self._backend = backend
        self._name = row.name
        self._result = row.content
        self.starts = row.starts

    async def result(self) -> bytes | None:
        return self._result

    async def start(self, *, durable: bool) -> None:
        await self._backend.write_starts(self._name, self.starts + 1)
        if durable:
            try:
                await self._backend.sync()
            except StoreUnavailableError:
                # The call will not be made, so it must not look started.
                with suppress(StoreUnavailableError):
                    await self._backend.write_starts(self._name, self.starts)
                raise
        self.starts += 1

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        earlier = await self._backend.write_result(self._name, content, values)
        self._result = content if earlier is None else earlier
        return earlier


def read_header(root: Path) -> Header | None:
    """Return the header of the store in a folder, or `None` if there is none. This changes nothing."""
    with translate_errors(root), suppress(FileNotFoundError, NotADirectoryError):
        return Header.parse((root / HEADER).read_bytes(), str(root), SqliteBackend.format_version)
    return None


def _write_header(root: Path, header: Header) -> None:
    temporary = root / f".{HEADER}.tmp"
    temporary.write_bytes(header.encode())
    sync_path(temporary)
    temporary.replace(root / HEADER)
    sync_path(root)


def _require_store(root: Path, expected: Header) -> None:
    # In the empty folder that an unmounted disk leaves, every call would look as if it had never been made.
    if (found := read_header(root)) is None or not (root / DATABASE).exists():
        raise _gone_error(root)
    if found != expected:
        raise StoreUnavailableError(
            f"the value store {root} has been replaced by another (id {found.id}, format {found.version}); "
            "put it back, or restart this process"
        )


def _gone_error(root: Path) -> StoreUnavailableError:
    return StoreUnavailableError(f"the value store {root} is gone; is its disk mounted?")


@contextmanager
def _locked_folder(folder: Path) -> Generator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _select(connection: sqlite3.Connection, name: str, limit: float = float("inf")) -> Row | None:
    """Return a file's row. Raise `WouldBlockError`, without reading its content, if that is longer than `limit`."""
    query = (
        "SELECT modified, starts, length(content), CASE WHEN length(content) <= ? THEN CAST(content AS BLOB) END "
        "FROM files WHERE name = ?"
    )
    for modified, starts, size, content in connection.execute(query, (limit, name)).fetchall():
        if size is not None and content is None:
            raise WouldBlockError
        return Row(name, modified, starts, content)
    return None


def _replace(connection: sqlite3.Connection, name: str, content: bytes) -> None:
    connection.execute("REPLACE INTO files VALUES (?, ?, 0, ?)", (name, time.time(), content))


def _are_small(blobs: Sequence[bytes]) -> bool:
    return len(blobs) <= _FEW_VALUES and sum(map(len, blobs)) <= _SMALL_BYTES


def _digests(blobs: Sequence[bytes]) -> list[str]:
    return [digest_of(blob) for blob in blobs]
