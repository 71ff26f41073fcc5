"""Packs a project into an archive that reveals nothing about the machine that made it."""

import getpass
import io
import json
import re
import socket
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from temporalio.api.history.v1 import History
from temporalio.client import WorkflowHistory

DATABASE = ".chainwright/server/database/temporal.db"
# Logs, locks and process files are left out.
KEPT = (
    "chainwright.toml",
    "policy.json",
    "tools/*.py",
    "workflows/*",
    "shown/*",
    ".chainwright/.gitignore",
    ".chainwright/embedded.json",
    ".chainwright/key.json",
    ".chainwright/store/**/*",
    DATABASE,
)


class MachineDetails:
    """This machine's folders, host name and login name."""

    def __init__(self, scratch):
        folders = (scratch, sys.prefix, sys.base_prefix, Path(__file__).parents[2], Path.home())
        paths = sorted({re.escape(str(folder)) for folder in folders if len(str(folder)) > 1}, key=len, reverse=True)
        host, user = re.escape(socket.gethostname()), re.escape(getpass.getuser())
        # A short name also occurs by chance, so it counts only where Temporal or JSON would put it.
        names = (rf"(?<=[\w-]@){host}", rf"{host}(?=:[0-9a-f]{{8}}-)", rf'(?<=: "){user}(?=")', rf'(?<=:"){user}(?=")')
        self._pattern = re.compile("|".join((*paths, *names)).encode())

    def masked(self, data):
        """Replace each detail with text of the same length, so that a protobuf message stays valid."""
        return self._pattern.sub(lambda found: b"x" * len(found[0]), data)

    def check(self, name, data):
        found = self._pattern.search(data)
        assert not found, f"{name} has a detail of this machine: {data[max(found.start() - 60, 0) : found.end() + 60]}"


def pack(root, archive, details):
    _mask_database(root / DATABASE, details)
    ports = root / ".chainwright" / "embedded.json"
    ports.write_bytes(details.masked(ports.read_bytes()))
    files = {file.relative_to(root).as_posix(): file for kept in KEPT for file in root.glob(kept) if file.is_file()}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=9) as tar:
        for name, file in sorted(files.items()):
            details.check(name, data := file.read_bytes())
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    archive.write_bytes(packed.getvalue())


def unpack(archive, root):
    with tarfile.open(archive) as tar:
        for member in tar:
            (root / member.name).parent.mkdir(parents=True, exist_ok=True)
            (root / member.name).write_bytes(tar.extractfile(member).read())


def history_text(history, details):
    masked = History.FromString(details.masked(History(events=history.events).SerializeToString()))
    events = WorkflowHistory(history.workflow_id, masked.events).to_json_dict()["events"]
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"events":[\n{lines}\n]}}\n'


def _mask_database(file, details):
    def masked(value):
        return details.masked(value.encode()).decode() if isinstance(value, str) else details.masked(value)

    # Value by value, since a page can end in the middle of a name.
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.create_function("masked", 1, masked)
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%_fts_%'")
        for (table,) in tables.fetchall():
            for _, column, *_ in database.execute(f'PRAGMA table_info("{table}")').fetchall():
                differs = (
                    f"""CASE WHEN typeof("{column}") IN ('text', 'blob') THEN masked("{column}") != "{column}" END"""
                )
                if database.execute(f'SELECT 1 FROM "{table}" WHERE {differs}').fetchone():
                    database.execute(f'UPDATE "{table}" SET "{column}" = masked("{column}") WHERE {differs}')
        # Free pages keep what was deleted. Closing then folds the write-ahead log into the file.
        database.execute("VACUUM")
