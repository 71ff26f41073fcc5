"""The id of each line's run.

It follows from what the line says and not from where it stands. So lines can be added, removed and sorted between two
tries of a batch, and one that was edited is a new line.
"""

import re
import sqlite3
from typing import Any

from ...schemas import limits
from ...schemas.errors import RefusedError
from ..runs.checks import request_digest
from ..runs.history import rerun_id

_DIGEST_CHARS = 20


class RunNames:
    def __init__(self, batch_id: str, shared: Any) -> None:
        """`shared` is what all the lines are run with, as JSON data."""
        if not batch_id.strip() or not batch_id.isprintable() or len(batch_id.encode()) > limits.BATCH_ID_BYTES:
            raise RefusedError(f"a batch's id is printable text of 1 to {limits.BATCH_ID_BYTES} bytes")
        self.batch_id, self._shared = batch_id, request_digest(shared)
        # A database with no name moves to a temporary file as it grows, so memory does not.
        self._counts = sqlite3.connect("")
        self._counts.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def next(self, given: Any) -> str:
        """Equal lines each have a run of their own."""
        digest = request_digest(self._shared, given)[:_DIGEST_CHARS]
        times = 1 + sum(n for (n,) in self._counts.execute("SELECT times FROM seen WHERE digest = ?", (digest,)))
        self._counts.execute("REPLACE INTO seen VALUES (?, ?)", (digest, times))
        return f"{self.batch_id}.{digest}" + (f"-{times}" if times > 1 else "")

    def close(self) -> None:
        self._counts.close()


def is_of_batch(run_id: str, batch_id: str) -> bool:
    """Whether it is the id of a line's run, and not of a callee or of another batch whose id begins alike."""
    return bool(re.fullmatch(rf"{re.escape(batch_id)}\.[0-9a-f]{{{_DIGEST_CHARS}}}(-[0-9]+)?(\.try[0-9]+)?", run_id))


def successor(run_id: str, *, gave_up: bool) -> str:
    """For a line whose run cannot go on. After a fallback, it is the run that `flagged --rerun` would start too."""
    if gave_up or re.fullmatch(r"rerun-[0-9a-f]+", run_id):
        return rerun_id(run_id)
    stem, _, tries = run_id.rpartition(".try")
    return f"{stem}.try{int(tries) + 1}" if stem and re.fullmatch("[0-9]+", tries) else f"{run_id}.try2"
