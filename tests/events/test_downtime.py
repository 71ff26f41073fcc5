"""Timers and events while the server and the worker are killed."""

import asyncio
import sys
from datetime import UTC, datetime

import pytest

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


async def test_what_falls_due_while_everything_is_down_takes_effect_at_the_next_start(
    project_on_own_server, own_temporal
):
    project, client = project_on_own_server, project_on_own_server.client
    project.write("workflows/leaf.json", steps(wait(key="{{.input}}", expires="20s")))
    worker = await project.spawn()
    runs = {name: await project.start("leaf", name) for name in ("none", "sent", "signalled", "late")}
    runs["parent"] = await project.start(steps({"id": "leaf", "call": "leaf"}), "parent")
    runs["sleep"] = await project.start(steps({"id": "nap", "sleep": "20s"}), "slept")
    ends = [record.waits[0].until for record in await asyncio.gather(*(waiting(project, run) for run in runs.values()))]

    kill(worker)
    for name in ("signalled", "parent"):
        await project.signal(runs[name], {"name": "paid", "key": name, "value": name}, name="event")
    await client.send_event("paid", "sent", key="sent")
    own_temporal.kill()
    await until(lambda: datetime.now(UTC) > max(ends), "the deadlines")
    own_temporal.start()
    await project.signal(runs["late"], {"name": "paid", "key": "late"}, name="event")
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
