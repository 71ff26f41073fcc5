"""Stores of format version 1: writes one as its release did, reads one, and kills its migration."""

import hashlib
import os
import signal
import subprocess
import sys

from chainwright.runtime.encryption import keyring

STORE_ID = "0123456789ab"
STAGES = (
    "_exchange:1",
    "has_call_in_flight:2",
    "_set_aside:4",
    "create_database:1",
    "_read_file:30",
    "sync_path:3",
    "_write_header:1",
    "delete_leftovers:1",
    "_rmtree_safe_fd:4",
)
"""In the migration's order, the functions on whose nth call it is killed."""

_KILLED = """
import os, signal, sys
from pathlib import Path
from chainwright.runtime.store import Store

function, count = sys.argv[2].split(":")
calls = []

def trace(frame, *_):
    # Python 3.13 has renamed a function of `shutil` by adding to its name.
    if frame.f_code.co_name.startswith(function):
        calls.append(frame)
        if len(calls) == int(count):
            os.kill(os.getpid(), signal.SIGKILL)

sys.settrace(trace)
Store(Path(sys.argv[1]))
"""


def kill_migration(folder, stage):
    assert subprocess.run([sys.executable, "-P", "-c", _KILLED, folder, stage]).returncode == -signal.SIGKILL, stage


def write_store(folder):
    """Write a store with one file of each kind, encrypted if the environment has a key. Return its values' digests."""
    keys, digests = keyring(), [hashlib.sha256(blob).hexdigest() for blob in (b"value", b"in the trash")]
    names = [f"values/{digest[:2]}/{digest}" for digest in digests]
    result = hashlib.sha256(b"paid").hexdigest()[:16].encode() + b"\npaid"
    files = {
        "store.json": f'{{"version": 1, "id": "{STORE_ID}"}}'.encode(),
        names[0]: keys.encrypt(b"value", names[0]),
        f"aside/{digests[1]}": keys.encrypt(b"in the trash", names[1]),
        f"values/{digests[0][:2]}/.half.tmp": b"val",
        "calls/run/finished.claim": b"..",
        "calls/run/finished": keys.encrypt(result, "calls/run/finished"),
        "calls/run/interrupted.claim": b"...",
        "asks/ask": b"run",
    }
    for name, content in (files | ({"encrypted": keys.current.encode()} if keys.current else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        os.utime(folder / name, (1000, 1000))
    return digests


def read_store(folder):
    """Return the rows that a store's files must become: name, last use, starts and content."""
    rows = {}
    for file in sorted(folder.glob("*/**/[!.]*"), key=lambda file: not file.suffix):
        if file.is_file() and not (name := file.relative_to(folder).as_posix()).startswith("live/"):
            stat, call = file.stat(), name.removesuffix(".claim")
            starts = stat.st_size if file.suffix else rows.get(call, (0, 0, 0))[2]
            rows[call] = (call, stat.st_mtime, starts, None if file.suffix else file.read_bytes())
    return set(rows.values())
