"""Runs statements on the store's SQLite database without blocking the event loop.

A small statement takes less time than switching threads, so it is first tried on the loop. It moves to a thread if it
would have to wait for a lock or to handle a large value.

A commit only appends to the write-ahead log (`synchronous=NORMAL`), which is enough to survive a kill. `sync` then
makes every commit so far survive a power cut, whichever process made it, by syncing that log. Syncs and checkpoints
have a thread of their own. Only while syncs take less time than switching threads are they made on the loop.
"""

import asyncio
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import StoreUnavailableError
from .disk import sync_path, translate_errors

DATABASE = "store.db"

_LOG_BYTES = 4 * 1024 * 1024
_QUICK_SYNC_SECONDS = 0.001
_QUICK_SYNCS = 8
_BUSY_SECONDS = 60
_BUSY_POLL_SECONDS = 0.002
# The content comes last, so that reading the other columns does not read it.
_SCHEMA = "CREATE TABLE files (name TEXT PRIMARY KEY, modified REAL NOT NULL, starts INTEGER DEFAULT 0, content BLOB)"

_log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]


class Row(NamedTuple):
    """A stored file. For a call, one row has both the number of its starts and, once it has one, its result."""

    name: str
    modified: float
    starts: int
    content: bytes | None


class WouldBlockError(Exception):
    """The work cannot be done on the event loop."""


def create_database(folder: Path, rows: Iterable[Row] = ()) -> None:
    """Write a database with these rows. It appears whole or not at all. The caller must keep other creators out."""
    temporary = folder / f".{DATABASE}.tmp"
    temporary.unlink(missing_ok=True)
    # SQLite would not let the group write, whatever the umask. Its other files get this one's permissions.
    temporary.touch(0o666)
    try:
        with closing(sqlite3.connect(temporary, isolation_level=None)) as connection:
            connection.executescript(
                f"PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; {_SCHEMA}; BEGIN"
            )
            connection.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)", rows)
            connection.executescript("PRAGMA journal_mode=WAL")
        sync_path(temporary)
        temporary.replace(folder / DATABASE)
        sync_path(folder)
    finally:
        temporary.unlink(missing_ok=True)


class _OpenFiles:
    """The connections to one database file, and a descriptor of its log."""

    def __init__(self, folder: Path) -> None:
        self._file = folder.absolute() / DATABASE
        self._paths = str(self._file), f"{self._file}-wal"
        # The last connection to close deletes the log, so one always stays open.
        self.idle = deque([self.connect()])
        self._identities = [os.stat(path) for path in self._paths]  # noqa: PTH116
        # SQLite holds no lock on the log, so closing this descriptor releases none.
        self.log = os.open(self._paths[1], os.O_RDONLY)
        weakref.finalize(self, os.close, self.log)
        self.is_folder_synced = False

    def connect(self) -> sqlite3.Connection:
        # With no timeout SQLite reports a lock at once, so the caller decides where to wait.
        connection = sqlite3.connect(
            f"{self._file.as_uri()}?mode=rw", uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(
                "PRAGMA synchronous=NORMAL; PRAGMA wal_autocheckpoint=0; PRAGMA secure_delete=OFF; "
                f"PRAGMA journal_size_limit={_LOG_BYTES}; SELECT 1 FROM files LIMIT 1"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def are_in_place(self) -> bool:
        """Return whether these are still the store's files. SQLite would keep writing to deleted ones."""
        try:
            return all(map(os.path.samestat, map(os.stat, self._paths), self._identities))
        except (FileNotFoundError, NotADirectoryError):
            return False


class Database:
    """One store's database. Any thread and any event loop may use it.

    `require_store` is called before the file is opened again, and raises unless the folder holds the same store.
    """

    def __init__(self, folder: Path, require_store: Callable[[], None]) -> None:
        self._folder = folder
        self._require_store = require_store
        self._files: _OpenFiles | None = None
        self._opening = threading.Lock()
        # The threads of one process queue here, which is quicker than polling SQLite's lock.
        self._writing = threading.Lock()
        self._disk_thread = ThreadPoolExecutor(1, "store-sync")
        self._scheduling = threading.Lock()
        self._next_sync: Future[None] | None = None
        self._quick_syncs = 0
        """How many syncs in a row have been quick."""
        self._checkpoint_is_due = False

    async def run(self, work: Work[T], *, write: bool = False, on_loop: Work[T] | bool = True) -> T:
        """Do the work, in one transaction if it writes. It may be rolled back and done again.

        `on_loop` says whether to try it on the event loop first. It may be a variant of the work to try there, which
        raises `WouldBlockError` if it finds too much to do.
        """
        if on_loop:
            with suppress(WouldBlockError), translate_errors(self._folder):
                return self._attempt(work if on_loop is True else on_loop, write, wait=False)
        return await asyncio.to_thread(self.run_blocking, work, write=write)

    def run_blocking(self, work: Work[T], *, write: bool = False) -> T:
        deadline = time.monotonic() + _BUSY_SECONDS
        while time.monotonic() < deadline:
            with suppress(WouldBlockError), translate_errors(self._folder):
                return self._attempt(work, write, wait=True)
            time.sleep(_BUSY_POLL_SECONDS)
        raise StoreUnavailableError(
            f"another process has kept the value store {self._folder} locked for {_BUSY_SECONDS} s; is one suspended?"
        )

    async def sync(self) -> None:
        """Make all that has been committed durable. Callers that arrive during one sync share the next."""
        if self._quick_syncs >= _QUICK_SYNCS and not self._checkpoint_is_due:
            self._sync()
            return
        with self._scheduling:
            if (shared := self._next_sync) is None:
                shared = self._next_sync = Future()
                # A running future cannot be cancelled, so a caller that is cancelled does not cancel the others.
                shared.set_running_or_notify_cancel()
                self._disk_thread.submit(self._sync_for_all, shared)
        await asyncio.wrap_future(shared)

    async def shrink(self) -> None:
        """Give the free pages back to the file system, a few at a time so that other writers get their turns."""

        def release_pages(connection: sqlite3.Connection) -> bool:
            (before,) = connection.execute("PRAGMA freelist_count").fetchone()
            with self._writing:
                connection.executescript("PRAGMA incremental_vacuum(500); PRAGMA wal_checkpoint(TRUNCATE)")
                _mark_written(connection)
            return 0 < connection.execute("PRAGMA freelist_count").fetchone()[0] < before

        while await self.run(release_pages, on_loop=False):  # noqa: ASYNC110 - the pause is for the other writers
            await asyncio.sleep(2 * _BUSY_POLL_SECONDS)

    def _attempt(self, work: Work[T], write: bool, *, wait: bool) -> T:
        try:
            files = self._current_files(wait)
            if not write:
                return _with_connection(files, work, wait)
            if not self._writing.acquire(wait):
                raise WouldBlockError
            try:
                result = _with_connection(files, lambda connection: _in_transaction(connection, work), wait)
            finally:
                self._writing.release()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                raise WouldBlockError from error
            raise
        if not self._checkpoint_is_due and os.fstat(files.log).st_size > _LOG_BYTES:
            self._checkpoint_is_due = True
            self._disk_thread.submit(self._checkpoint)
        return result

    def _current_files(self, wait: bool) -> _OpenFiles:
        """Return the open files. If the store has been restored since they were opened, open the new ones."""
        if (files := self._files) and files.are_in_place():
            return files
        if not wait:
            raise WouldBlockError
        with self._opening:
            if not (self._files and self._files.are_in_place()):
                self._require_store()
                # The old connections must close first, or the new ones would share their index of the log.
                self._files = files = None
                self._files = _OpenFiles(self._folder)
            return self._files

    def _sync_for_all(self, shared: Future[None]) -> None:
        with self._scheduling:
            self._next_sync = None
        try:
            self._sync()
        except Exception as error:
            shared.set_exception(error)
        else:
            shared.set_result(None)

    def _sync(self) -> None:
        with translate_errors(self._folder):
            if files := self._files:
                started = time.monotonic()
                _sync_data(files.log)
                self._quick_syncs = self._quick_syncs + 1 if time.monotonic() - started < _QUICK_SYNC_SECONDS else 0
            if not (files and files.are_in_place()):
                self._require_store()
                raise StoreUnavailableError(f"the value store {self._folder} was replaced during a write")
            if not files.is_folder_synced:
                sync_path(self._folder)
                files.is_folder_synced = True

    def _checkpoint(self) -> None:
        """Copy the log into the database, so that the log can start again from its beginning."""

        def checkpoint(connection: sqlite3.Connection) -> None:
            # Most is copied while writers continue, and only the rest while they wait.
            connection.executescript("PRAGMA wal_checkpoint(PASSIVE)")
            with self._writing:
                connection.executescript("PRAGMA wal_checkpoint(RESTART)")
                _mark_written(connection)

        try:
            self.run_blocking(checkpoint)
        except StoreUnavailableError as error:
            _log.debug("the checkpoint is put off: %s", error)
        finally:
            self._checkpoint_is_due = False


def _with_connection(files: _OpenFiles, work: Work[T], wait: bool) -> T:
    try:
        connection = files.idle.pop()
    except IndexError:
        if not wait:
            raise WouldBlockError from None
        connection = files.connect()
    try:
        return work(connection)
    finally:
        files.idle.append(connection)


def _in_transaction(connection: sqlite3.Connection, work: Work[T]) -> T:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        return work(connection)


def _mark_written(connection: sqlite3.Connection) -> None:
    """Write one page. The first write to an empty log syncs its header, which must not fall to the event loop."""
    connection.execute("PRAGMA user_version=0")


def _sync_data(descriptor: int) -> None:
    # macOS has no `fdatasync`.
    getattr(os, "fdatasync", os.fsync)(descriptor)
