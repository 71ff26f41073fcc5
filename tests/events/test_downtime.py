"""Timers and events while the server and the worker are killed."""

import asyncio
import sys
from datetime import UTC, datetime

import pytest
from temporalio.service import RPCError, RPCStatusCode

from chainwright.schemas import Status
from support.project import kill, until
from support.waits import steps, wait, waiting

pytestmark = pytest.mark.long

KILLED_SENDER = """
import asyncio, os, signal, sys
from chainwright.runtime.store import Store
from chainwright.starter import Client

async def put_file(self, *arguments, write=Store.put_file):
    if sys.argv[1] == "after":
        await write(self, *arguments)
    os.kill(os.getpid(), signal.SIGKILL)

Store.put_file = put_file
asyncio.run(Client().send_event("paid", sys.argv[1], id="once"))
"""


async def start_and_go_down(project, server, seconds):
    """Start runs that wait this long, and kill the worker and the server. Return the runs and their deadlines."""
    project.write("workflows/leaf.json", steps(wait(key=f"{{{{.input}}}} {seconds}", expires=f"{seconds}s")))
    worker = await project.spawn()
    runs = {name: await project.start("leaf", name) for name in ("none", "sent", "signalled", "late")}
    runs["parent"] = await project.start(steps({"id": "leaf", "call": "leaf"}), "parent")
    runs["sleep"] = await project.start(steps({"id": "nap", "sleep": f"{seconds}s"}), "slept")

    async def waiting_or_ended():
        records = await asyncio.gather(*map(project.client.status, runs.values()))
        return all(record.waits or record.status.finished for record in records) and records

    records = await until(waiting_or_ended, "the waits")
    kill(worker)
    in_time = not any(record.status.finished for record in records)
    try:
        for name in ("signalled", "parent"):
            await project.signal(runs[name], {"name": "paid", "key": f"{name} {seconds}", "value": name}, name="event")
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        in_time = False
    await project.client.send_event("paid", "sent", key=f"sent {seconds}")
    server.kill()
    return runs, [record.waits[0].until for record in records] if in_time else []


async def test_what_falls_due_while_everything_is_down_takes_effect_at_the_next_start(
    project_on_own_server, own_temporal
):
    project = project_on_own_server
    for seconds in (8, 30, 120):
        runs, ends = await start_and_go_down(project, own_temporal, seconds)
        if ends and datetime.now(UTC) < min(ends):
            break
        # A busy machine has missed a deadline before all was down, so these runs show nothing.
        own_temporal.start()
    else:
        pytest.fail("the runs could not be set up before their deadlines")
    await asyncio.sleep((max(ends) - datetime.now(UTC)).total_seconds())
    await until(lambda: datetime.now(UTC) > max(ends), "the deadlines")
    own_temporal.start()
    await project.signal(runs["late"], {"name": "paid", "key": f"late {seconds}"}, name="event")
    await project.spawn()

    records = {name: await project.result(run) for name, run in runs.items()}
    assert {name: record.output or record.status for name, record in records.items()} == {
        "none": Status.BLOCKED,
        "late": Status.BLOCKED,
        "sent": "sent",
        "signalled": "signalled",
        "parent": "parent",
        "sleep": "slept",
    }


async def test_a_sender_that_is_killed_half_way_leaves_no_event_or_one_that_arrives(project):
    run = await project.start(steps(wait(expires="never")))
    await waiting(project, run)

    for moment in ("before", "after"):
        sender = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_SENDER, moment, cwd=project.root)
        assert await sender.wait() == -9

    assert (await project.result(run)).output == "after"
    assert (await project.client.send_event("paid", "again", id="once")).state == "duplicate"
