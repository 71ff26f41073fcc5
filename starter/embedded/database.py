"""The embedded server's SQLite files. The server would start on damaged ones without a word, and show no runs."""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from .process import file_size

_HEADER = b"SQLite format 3\0"
_PAGE_BYTES = 4096


class Database:
    def __init__(self, server_folder: Path) -> None:
        self.file = server_folder / "database" / "temporal.db"
        self._log = self.file.with_name("temporal.db-wal")
        self._log_index = self.file.with_name("temporal.db-shm")

    def loss(self, *, left_open: bool) -> str | None:
        """What has become of a database that was once made, as the rest of a sentence about it."""
        if ruin := self._ruin():
            return ruin
        # The server never closes it, and a program that does removes the index before the log.
        if (self._log_index.exists() and not self._log.exists()) or (left_open and not file_size(self._log)):
            return f"has lost its write-ahead log {self._log.name}, and with it the latest steps of its runs"
        return None

    def accept_loss(self) -> None:
        """Keep what can still be opened. Anything else is set aside, for a new database to take its place."""
        folder = self.file.parent
        if not self._ruin():
            self._log_index.unlink(missing_ok=True)
        elif folder.exists():
            folder.rename(folder.with_name(f"database-damaged-{time.time_ns()}"))

    def checkpoint(self) -> None:
        """Move the log's contents into the one file that people take for the database. No server may be running."""
        # If this fails, as on a full disk, the log stays and nothing is lost.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self.file)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _ruin(self) -> str | None:
        if not self.file.exists():
            return "is gone"
        if not file_size(self.file) or (file_size(self.file) <= _PAGE_BYTES and not file_size(self._log)):
            return "has been emptied"
        with self.file.open("rb") as file:
            return None if file.read(len(_HEADER)) == _HEADER else "is damaged"
