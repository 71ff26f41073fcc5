"""The chaos project's tools. Each call logs its start, and all but `read` then log their effect."""

import ctypes
import json
import os
import random
import secrets
import signal
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

# The outside world: the logs that all workers write, even if each has a project folder of its own.
WORLD = Path(os.environ["WORLD"])
FAILURES = {
    "timeout": lambda: time.sleep(3600),
    "crash": lambda: ctypes.string_at(0),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def register(manager):
    manager.register_tool("read", lambda given, _: serve("read", given), idempotent=True)
    for kind in ("pay", "note", "book", "unbook"):
        manager.register_tool(kind, lambda given, _, kind=kind: serve(kind, given))


def serve(kind, given):
    receipt, pauses = f"#{secrets.token_hex(6)}", random.Random(given["ref"])
    call = {"kind": kind, **given, "worker": os.environ["WORKER_NAME"], "receipt": receipt}
    write("starts.jsonl", call)
    wait("in a read" if kind == "read" else "before an effect", pauses)
    if kind != "read":
        take_effect(call, *planned_failure(call))
        wait("after an effect", pauses)
    return f"{receipt} {given['ref']} {given['amount']}"


def take_effect(call, failure, moment):
    if moment == "before":
        FAILURES[failure]()
    if failure in (None, *FAILURES):
        write("effects.jsonl", call)
    else:
        # The service writes the effect, and then fails to answer.
        request = json.dumps({"call": call, "failure": failure}).encode()
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["SERVICE"], request)
    if failure in FAILURES:
        FAILURES[failure]()


def planned_failure(call):
    """Return the failure planned for this call, and whether it comes before or after the effect. It happens once."""
    plan = WORLD / "planned" / call["ref"].replace("/", " ")
    if not plan.exists():
        return None, None
    return plan.rename(WORLD / "failures" / call["receipt"]).read_text().rsplit(" ", 1)


def write(log, call):
    with (WORLD / log).open("a") as file:
        file.write(json.dumps({**call, "at": time.time()}) + "\n")


def wait(place, pauses):
    """Sleep briefly, or until the worker is killed if the session targets this place."""
    with suppress(FileNotFoundError):
        (WORLD / "traps" / place).rename(WORLD / "caught" / os.environ["WORKER_NAME"])
        time.sleep(3600)
    time.sleep(pauses.uniform(0.05, 0.25))
