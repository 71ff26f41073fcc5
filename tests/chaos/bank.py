"""The chaos project's tools. Each call notes its start in the ledger, and `pay` and `note` then note their effect."""

import json
import os
import random
import secrets
import time
from contextlib import suppress
from pathlib import Path

# The world outside, which workers share even if they share no disk.
WORLD = Path(os.environ["WORLD"])


def register(manager):
    manager.register_tool("read", lambda given, _: serve("read", given), idempotent=True)
    manager.register_tool("pay", lambda given, _: serve("pay", given))
    manager.register_tool("note", lambda given, _: serve("note", given))


def serve(kind, given):
    receipt, pauses = f"#{secrets.token_hex(6)}", random.Random(given["ref"])
    call = {"kind": kind, **given, "worker": os.environ["WORKER_NAME"], "receipt": receipt}
    write("starts.jsonl", call)
    wait("in a read" if kind == "read" else "before an effect", pauses)
    if kind != "read":
        write("effects.jsonl", call)
        wait("after an effect", pauses)
    return f"{receipt} {given['ref']} {given['amount']}"


def write(log, call):
    with (WORLD / log).open("a") as file:
        file.write(json.dumps({**call, "at": time.time()}) + "\n")


def wait(place, pauses):
    """Take a moment, or, if a kill is aimed at this place, stay until it comes."""
    with suppress(FileNotFoundError):
        (WORLD / "traps" / place).rename(WORLD / "caught" / os.environ["WORKER_NAME"])
        time.sleep(3600)
    time.sleep(pauses.uniform(0.05, 0.25))
