"""Checks the embedded server's SQLite files. The server would start silently on damaged ones, and show no runs."""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from .process import file_size

_SQLITE_HEADER = b"SQLite format 3\0"
_PAGE_BYTES = 4096


class Database:
    """The database in a server's folder, with its write-ahead log."""

    def __init__(self, server_folder: Path) -> None:
        self.folder = server_folder / "database"
        self.file = self.folder / "temporal.db"
        self._wal = self.folder / "temporal.db-wal"
        self._wal_index = self.folder / "temporal.db-shm"

    def describe_loss(self, *, left_open: bool) -> str | None:
        """Return what has happened to a database that once existed, as in "is gone", or `None` if it is intact.

        `left_open` says that no `checkpoint` has followed the server's last run.
        """
        if damage := self._describe_damage():
            return damage
        # The server never closes the database, and a program that does close it removes the index before the log.
        if (self._wal_index.exists() and not self._wal.exists()) or (left_open and not file_size(self._wal)):
            return f"has lost its write-ahead log {self._wal.name}, and with it the latest steps of its runs"
        return None

    def accept_loss(self) -> None:
        """Keep the database if it can still be opened. Otherwise rename its folder, so that a new one is created."""
        if not self._describe_damage():
            self._wal_index.unlink(missing_ok=True)
        elif self.folder.exists():
            self.folder.rename(self.folder.with_name(f"database-damaged-{time.time_ns()}"))

    def checkpoint(self) -> None:
        """Move the log into `temporal.db`, which is the one file that people back up. No server may be running."""
        # If this fails, as on a full disk, the log stays and nothing is lost.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self.file)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _describe_damage(self) -> str | None:
        if not self.file.exists():
            return "is gone"
        if not file_size(self.file) or (file_size(self.file) <= _PAGE_BYTES and not file_size(self._wal)):
            return "has been emptied"
        with self.file.open("rb") as file:
            return None if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER else "is damaged"
