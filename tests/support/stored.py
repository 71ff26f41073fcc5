"""Reads and changes the database of a store in a folder, with none of the engine's code."""

import sqlite3
from contextlib import closing


def query(folder, statement, *parameters):
    uri = f"{(folder / 'store.db').as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def stored_files(folder, pattern="*"):
    """Return the content of the files whose names match. A call that has no result is left out."""
    if not (folder / "store.db").exists():
        return {}
    return dict(query(folder, "SELECT name, content FROM files WHERE name GLOB ? AND content NOT NULL", pattern))


def call_results(folder, run_key="*"):
    """Return the results of calls by their names. The checkpoints of steps are left out."""
    files = stored_files(folder, f"calls/{run_key}/*")
    return {name.rpartition("/")[2]: content for name, content in files.items() if "/step-" not in name}


def stored_bytes(folder, pattern="*"):
    return sum(map(len, stored_files(folder, pattern).values()))


def write_stored(folder, name, content):
    query(folder, "REPLACE INTO files VALUES (?, (julianday() - 2440587.5) * 86400, 0, ?)", name, content)


def delete_stored(folder, pattern):
    query(folder, "DELETE FROM files WHERE name GLOB ?", pattern)


def set_modified(folder, pattern, time):
    query(folder, "UPDATE files SET modified = ? WHERE name GLOB ?", time, pattern)
