"""The id of each line's run.

It follows from what the line says and not from where it stands. So lines can be added, removed and sorted between two
tries of a batch, and one that was edited is a new line.
"""

import sqlite3
from typing import Any

from ...schemas import limits
from ...schemas.errors import RefusedError
from ..launching import request_digest

_DIGEST_CHARS = 20


class RunNames:
    def __init__(self, batch_id: str, shared: Any) -> None:
        """`shared` is what all the lines are run with, as JSON data."""
        if not batch_id.strip() or not batch_id.isprintable() or len(batch_id.encode()) > limits.BATCH_ID_BYTES:
            raise RefusedError(f"a batch's id is printable text of 1 to {limits.BATCH_ID_BYTES} bytes")
        self._batch_id, self._shared = batch_id, request_digest(shared)
        # A database with no name moves to a temporary file as it grows, so memory does not.
        self._counts = sqlite3.connect("")
        self._counts.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def next(self, given: Any) -> str:
        """Equal lines each have a run of their own."""
        digest = request_digest(self._shared, given)[:_DIGEST_CHARS]
        times = 1 + sum(n for (n,) in self._counts.execute("SELECT times FROM seen WHERE digest = ?", (digest,)))
        self._counts.execute("REPLACE INTO seen VALUES (?, ?)", (digest, times))
        return f"{self._batch_id}.{digest}" + (f"-{times}" if times > 1 else "")

    def close(self) -> None:
        self._counts.close()


def successor(run_id: str, tries: int) -> str:
    """For a line whose run failed and cannot go on."""
    return run_id if tries == 1 else f"{run_id}.try{tries}"
