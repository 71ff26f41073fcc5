"""The mailboxes of events, in a folder and in a bucket."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from chainwright.runtime.store.events import (
    KEPT_FOR,
    MailboxFullError,
    Taking,
    Topic,
    stale_event_files,
    to_run,
    to_scope,
)
from chainwright.schemas import limits
from chainwright.schemas.events import Event
from support.waits import steps, wait, waiting

ANY, SECOND = to_scope("queue", "local"), timedelta(seconds=1)


@pytest.fixture
def topic(backend, open_store):
    return Topic(open_store(), "namespace", "paid", "")


async def everyone(runs):
    return runs


async def post(topic, name, at=None, to=ANY, wake=everyone):
    return await topic.post(to, Event(name="paid", value=name), name, wake, at)


async def oldest(topic, since=None, until=None, to=ANY):
    kept = await topic.oldest([to], since or datetime.now(UTC), until)
    return kept and kept.event.value


async def test_a_wait_sees_the_events_from_a_week_before_its_start_until_its_deadline(topic, monkeypatch):
    monkeypatch.setattr(limits, "EVENTS_KEPT", 2)
    now = datetime.now(UTC)
    for name, at in (("new", now), ("old", now - KEPT_FOR - SECOND), ("recent", now - SECOND)):
        await post(topic, name, at)

    assert await oldest(topic, now) == "recent"
    assert await oldest(topic, now - 2 * SECOND) == "old"
    assert await oldest(topic, now, now - 2 * SECOND) is None
    assert await post(topic, "new") is None
    with pytest.raises(MailboxFullError):
        await post(topic, "one too many")


async def test_one_wait_takes_an_event_and_finds_that_out_again(topic):
    await post(topic, "a")
    kept = await topic.oldest([ANY], datetime.now(UTC), None)

    winners = await asyncio.gather(*(topic.take(kept, Taking(wait=name, run=name)) for name in "xyzx"))

    assert len(set(winners)) == 1
    assert (await oldest(topic), await post(topic, "a")) == (None, None)


async def test_a_run_that_is_woken_cannot_look_before_the_sender_has_stored_its_event_or_died(topic):
    await topic.subscribe([ANY], "wait", "run")
    looks = []

    async def look():
        async with topic.locked():
            return await oldest(topic)

    async def wake(runs):
        looks.append(asyncio.create_task(look()))
        if len(looks) == 1:
            raise SystemError
        return runs

    with pytest.raises(SystemError):
        await post(topic, "a", wake=wake)
    assert await looks[0] is None
    assert await post(topic, "a", wake=wake) == 1
    assert await looks[1] == "a"


async def test_gc_deletes_only_what_no_wait_can_need(topic):
    async def gc(days, deleted=(), remaining=()):
        stale = await stale_event_files(topic.store, time.time() + days * 86_400, set(deleted), set(remaining))
        await topic.store.backend.delete([file.name for file in stale])

    for to in (ANY, to_run("run")):
        await post(topic, "taken", to=to)
        await topic.take(await topic.oldest([to], datetime.now(UTC), None), Taking(wait="w", run="run"))
        await post(topic, "kept", to=to)
    await gc(6)
    assert (await oldest(topic), await topic.has_seen(ANY, "taken")) == ("kept", True)

    await topic.subscribe([ANY], "wait", "run")
    await gc(8, remaining=["run"])
    assert (await oldest(topic), await topic.has_seen(ANY, "taken")) == ("kept", False)
    assert (await oldest(topic, to=to_run("run")), await topic.has_seen(to_run("run"), "taken")) == (None, True)

    await gc(8, deleted=["run"])
    assert await topic.store.backend.list_files("events") == []


@pytest.mark.long
async def test_runs_get_their_events_through_a_bucket(bucket, project):
    await project.client.send_event("paid", 1)
    run = await project.start(steps(wait("a"), wait("b"), wait("c"), {"id": "all", "set": "{{.a}} {{.b}} {{.c}}"}))
    await waiting(project, run, "b")
    await project.client.send_event("paid", 2)
    await project.signal(run, {"name": "paid", "value": 3}, name="event")

    assert (await project.result(run)).output == "1 2 3"
