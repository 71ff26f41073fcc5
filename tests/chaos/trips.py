"""The `trip` chain, with parallel branches, a sleep, events and undos, and the client that steers its runs."""

import asyncio
import random
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.service import RPCError

from support.builders import chain

from .evidence import FAILURES, SLEEP_SECONDS, TRIP_ENDINGS, TRIP_STEPS, Trip, read_calls
from .scripted_operator import retry_while_down

_ROUTES = ("before the start", "by key", "by run", "as signals")
# An undo has no `timeout`, so a tool that hangs would hold the session up for minutes.
_FAILURES = [each for each in FAILURES if not each.startswith(("timeout", "freeze"))]
_FAILURE_SHARE = 0.05
_RPC_TIMEOUT = timedelta(seconds=10)


def _step(name, amount="{{.input.amount}}"):
    """Return a side effect with its undo, which names the receipt of what it undoes."""
    # A branch logs its calls as a run of its own, because it moves on while another's call is repeated.
    done = {"ref": f"{{{{.input.run}}}}:{TRIP_STEPS[name]}/task/{name}", "amount": amount}
    undone = {"ref": f"{{{{.input.run}}}}/task/un{name}", "amount": amount, "undoes": f"{{{{.{name}}}}}"}
    return {"id": name, "tool": f"bank.{name}", "with": done, "undo": {"tool": f"bank.un{name}", "with": undone}}


def _wait(name, event):
    return {"id": name, "wait": {"event": event, "key": "{{.input.run}}"}}


def _fail(name, ending):
    return {"id": name, "if": f'{{{{eq .input.ending "{ending}"}}}}', "fail": "as planned"}


_BRANCHES = {
    "hotel": _step("room"),
    "ride": [
        _step("car"),
        {"id": "nap", "sleep": f"{SLEEP_SECONDS}s"},
        _step("seat"),
        _fail("full", "fails in a branch"),
    ],
    "money": [_wait("one", "paid"), _step("deposit", "{{.one}}"), _wait("two", "paid"), _step("rest", "{{.two}}")],
}
TRIP = chain(_step("hold"), {"id": "all", "parallel": _BRANCHES}, _wait("over", "over"), _fail("stop", "fails"))


async def run_trip(project, temporal, seed, number):
    """Start a trip, send its events, and cancel it if that is its ending. Return what was sent, and when."""
    endings, rng = list(TRIP_ENDINGS), random.Random(f"{seed} trip {number}")
    trip = Trip(f"trip-{number}", endings[number % len(endings)], payments=(1000 + number, 2000 + number))
    route, handle = _ROUTES[number % len(_ROUTES)], temporal.get_workflow_handle(trip.id)
    _plan_failures(project.root, trip, rng)

    async def send(name, value, identity):
        if route == "as signals":
            event = {"name": name, "key": trip.id, "value": value, "id": identity}
            sending = partial(handle.signal, "event", event, rpc_timeout=_RPC_TIMEOUT)
        else:
            run_id = trip.id if route == "by run" else None
            sending = partial(project.client.send_event, name, value, key=trip.id, run_id=run_id, id=identity)
        # A signal is refused once its run has ended.
        with suppress(RPCError):
            await retry_while_down(sending)
            trip.events.append((identity, time.time()))

    async def pay():
        # The first is sent again before the second, so a wait that took the duplicate would get the wrong amount.
        for index in (0, 0, 1, 0):
            await asyncio.sleep(0 if route == "before the start" else rng.uniform(0, 1.5))
            await send("paid", trip.payments[index], f"{trip.id} payment {index}")

    async def cancel():
        if trip.ending == "is cancelled in a call":
            while not any(
                each.ref.startswith(f"{trip.id}:hotel") for each in read_calls(project.root / "starts.jsonl")
            ):
                await asyncio.sleep(0.2)
        else:
            await asyncio.sleep(rng.uniform(0, 3))
        # The second comes during the undos, or after the end.
        for _ in range(2):
            with suppress(RPCError):
                await retry_while_down(partial(handle.cancel, rpc_timeout=_RPC_TIMEOUT))
            trip.cancelled = trip.cancelled or time.time()
            await asyncio.sleep(rng.uniform(1, 2))
            (project.root / "held" / trip.id).unlink(missing_ok=True)

    if route == "before the start":
        await pay()
    trip.started, given = time.time(), {"run": trip.id, "amount": 100 + number, "ending": trip.ending}
    await retry_while_down(lambda: project.client.start("trip", given, id=trip.id))
    is_cancelled = TRIP_ENDINGS[trip.ending] == "CANCELLED"
    await asyncio.gather(*([] if route == "before the start" else [pay()]), *([cancel()] if is_cancelled else []))
    if not is_cancelled:
        await send("over", None, f"{trip.id} over")
    return trip


def _plan_failures(root, trip, rng):
    if trip.ending == "is cancelled in a call":
        (root / "held" / trip.id).touch()
    for name, branch in TRIP_STEPS.items():
        for place in (f"{trip.id}:{branch} task {name}", f"{trip.id} task un{name}"):
            if rng.random() < _FAILURE_SHARE:
                (root / "planned" / place).write_text(rng.choice(_FAILURES))
