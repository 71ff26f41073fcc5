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
WORKER = os.environ["WORKER_NAME"]
# Longer than a local activity waits, so an ordinary activity takes the call over.
SLOW_SECONDS = (0.7, 1.2)
SLOW_SHARE = 0.3
ALWAYS_QUICK = ("reserve", "label", "hold")
TRIP_STEPS = ("hold", "room", "car", "seat", "deposit", "rest")
FAILURES = {
    "timeout": lambda: time.sleep(3600),
    "crash": lambda: ctypes.string_at(0),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def register(manager):
    manager.register_tool("read", lambda given, _: serve("read", given), idempotent=True)
    for kind in (
        "pay",
        "note",
        "reserve",
        "label",
        "book",
        "unbook",
        *TRIP_STEPS,
        *(f"un{each}" for each in TRIP_STEPS),
    ):
        manager.register_tool(kind, lambda given, _, kind=kind: serve(kind, given))


def serve(kind, given):
    receipt, rng = f"#{secrets.token_hex(6)}", random.Random(given["ref"])
    call = {"kind": kind, **given, "worker": WORKER, "receipt": receipt}
    write("starts.jsonl", call)
    speed = "slow" if kind not in ALWAYS_QUICK and rng.random() < SLOW_SHARE else "quick"
    if speed == "slow":
        time.sleep(rng.uniform(*SLOW_SECONDS))
    # The session lets this call go on once it has cancelled the trip.
    while kind == "room" and (WORLD / "held" / given["ref"].partition(":")[0]).exists():
        time.sleep(0.05)
    if kind == "read":
        stop_if_targeted(f"in a {speed} read")
    else:
        stop_if_targeted(f"before a {speed} effect")
        stop_if_targeted(f"an effect of {WORKER}")
        take_effect(call, *planned_failure(call))
        stop_if_targeted("after two quick effects in a row" if kind == "label" else f"after a {speed} effect")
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


def stop_if_targeted(place):
    """If the session targets this place, wait here until it kills the worker or lets the call continue."""
    caught = WORLD / "caught" / f"{place}@{WORKER}"
    with suppress(FileNotFoundError):
        (WORLD / "traps" / place).rename(caught)
        while caught.exists():
            time.sleep(0.01)
