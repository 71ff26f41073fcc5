"""`sleep` and `wait` in real runs."""

import asyncio
import base64
import os
import re
from pathlib import Path

import pytest
from asks.test_reset import reset, reset_points
from temporalio.api.sdk.v1 import WorkflowMetadata

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.store import Store
from chainwright.runtime.temporal.client import TemporalTarget
from chainwright.schemas import RefusedError, RunNotFoundError, Status, limits
from chainwright.starter.gc.collect import collect_garbage
from chainwright.starter.testing.environment import open_environment
from chainwright.starter.testing.record import record_test
from chainwright.starter.testing.runner import check_expectations, load_suites
from support.api import serving
from support.command import Command
from support.project import until
from support.waits import steps, wait, waiting

BOTH = {"id": "all", "set": ["{{.a}}", "{{.b}}", "{{.c}}"]}
GUIDE = (Path(__file__).parents[2] / "docs/guides/events.md").read_text("utf-8")


async def signal(project, run, **event):
    await project.signal(run, event, name="event")


async def test_early_events_are_taken_oldest_first_and_each_id_once(project):
    project.configure(history_events=20)
    send = project.client.send_event
    states = [(await send("paid", value, key=17, id=name)).state for value, name in ((1, "a"), (2, "b"), (9, "a"))]
    await send("paid", 9, key="another")
    await send("paid", 9)
    waits = [wait(name, key="{{.input}}") for name in "abcde"]
    run = await project.client.start(steps(*waits, {"id": "all", "set": "{{.a}} {{.b}} {{.c}} {{.d}} {{.e}}"}), 17)
    for value, name in ((3, "c"), (9, "c"), (9, "a"), (4, "")):
        await signal(project, run, name="paid", key=17, value=value, id=name)

    await project.work()
    await waiting(project, run, "e")
    await send("paid", 5, key=17)
    record = await project.result(run)

    assert states == ["kept", "kept", "duplicate"]
    assert (record.output, record.waits) == ("1 2 3 4 5", ())
    assert record.warnings == ('task "d" refused an event "paid" with the key "17": the run has had its id "a" before',)
    assert len(await project.histories(run)) > 1
    assert (await send("paid", 9, key=17, id="b")).state == "duplicate"
    assert (await send("paid", 9, key=17, id="c", run_id=run)).state == "duplicate"
    assert (await send("paid", 9, key=17, run_id=run)).message == f'the run "{run}" has ended as COMPLETED'


async def test_events_arrive_under_the_users_own_key_and_are_stored_encrypted(project, monkeypatch):
    monkeypatch.setenv("CHAINWRIGHT_ENCRYPTION_KEYS", base64.b64encode(os.urandom(32)).decode())
    await project.client.send_event("paid", "secret-early", key="secret-key")
    await project.client.send_event("paid", "secret-untaken")
    run = await project.start(steps(*(wait(name, key="secret-key") for name in "abc"), BOTH))
    await waiting(project, run, "b")
    await project.client.send_event("paid", "secret-sent", key="secret-key", run_id=run)
    await signal(project, run, name="paid", key="secret-key", value="secret-signal")

    assert (await project.result(run)).output == ["secret-early", "secret-sent", "secret-signal"]
    stored = [file.read_bytes() for file in project.store.rglob("*") if file.is_file()]
    history = [event.SerializeToString() for each in await project.histories(run) for event in each.events]
    assert stored
    assert not any(b"secret-" in each for each in (*stored, *history))


async def test_a_key_that_is_null_fails_the_task_and_the_text_null_is_a_key(project):
    await project.client.send_event("paid", 1, key="null")
    definition = steps(wait(key="{{.input.id}}"))

    assert "wait.key is null" in (await project.run(definition, {"id": None})).error
    assert (await project.run(definition, {"id": "null"})).output == 1


async def test_of_several_runs_that_wait_for_one_key_each_gets_another_event(project):
    runs = [await project.start(steps(wait())) for _ in range(3)]
    for run in runs:
        await waiting(project, run)

    await asyncio.gather(*(project.client.send_event("paid", number) for number in range(3)))

    assert sorted([(await project.result(run)).output for run in runs]) == [0, 1, 2]


async def test_what_cannot_count_is_refused_and_recorded_and_the_wait_goes_on(project):
    run = await project.start(steps(wait(schema={"type": "integer"}, expires="never")))
    await waiting(project, run)
    send = project.client.send_event

    await send("paid", "ten")
    await until(lambda: refusals(project, run, 1))
    await project.signal(run, 42, name="event")
    await signal(project, run, name="paid", kye="17")
    await signal(project, run, name="payd")
    await signal(project, run, name="paid", value="x" * limits.EVENT_BYTES)
    record = await until(lambda: refusals(project, run, 5))

    expected = ("integer", "is a JSON object", 'has no "kye"', 'never waits for "payd", only for "paid"', "256 KiB")
    assert [part for part, why in zip(expected, record.refusals, strict=True) if part not in why] == []
    assert (record.status, record.waits[0].until) == (Status.WAITING, None)
    assert (await send("payd", run_id=run)).state == "refused"
    assert 'Task "wait" waits for the event "paid", with no deadline' in (await send("paid", key=1, run_id=run)).message
    for bad in ({"value": "x" * limits.EVENT_BYTES}, {"value": object()}, {"key": "k" * 201}):
        with pytest.raises(RefusedError):
            await send("paid", **bad)
    with pytest.raises(RunNotFoundError):
        await send("paid", run_id="nobody")
    await send("paid", 10)
    record = await project.result(run)
    assert (record.output, record.warnings) == (10, record.refusals[:1])


async def refusals(project, run, count):
    record = await project.client.status(run)
    return len(record.refusals) >= count and record


async def test_a_parent_waits_with_its_children_which_get_the_events_that_are_sent_to_it(project):
    project.write("workflows/leaf.json", steps(wait(key="{{.input}}", expires="14d")))
    project.write("workflows/middle.json", steps({"id": "leaf", "call": "leaf"}))
    run = await project.client.start(steps({"id": "each", "map": "middle"}), ["early", "late"])
    await signal(project, run, name="paid", key="early", value=1)
    await project.work()

    async def listed():
        found = [each for each in await project.client.runs(limit=1_000) if each.id == run]
        return found and [each.key for each in found[0].waits] == ["late"] and found[0]

    listing, record = await until(listed), await waiting(project, run)
    cli = Command(project.root)
    said = f'waits for the event "paid" with the key "late" until {record.waits[0].until:%Y-%m-%d %H:%M:%S} UTC'
    assert (listing.status, listing.waits) == (Status.WAITING, record.waits)
    assert said in (await cli("status", run)).out
    assert said in (await cli("runs", "--status", "waiting", "--limit", "1000")).out
    handle = (await project.temporal()).get_workflow_handle(record.waits[0].run_id.rpartition(".")[0])

    async def is_shown_in_the_ui():
        details = (await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)).current_details
        return "It waits for the event `paid` with the key `late`" in details

    await until(is_shown_in_the_ui)
    assert "needs its own quotes" in (await cli("send", "paid", "two", code=2)).err
    await cli("send", "payd", "--run", run, code=1)
    await cli("send", "paid", "2", "--key", "late", "--run", run)
    assert [item["output"] for item in (await project.result(run)).output] == [1, 2]


async def test_cancel_retry_and_fork_lose_no_event_and_take_none_twice(project):
    project.write("workflows/two.json", steps(wait("a"), wait("b", expires="{{var:expires}}")))
    client, run = project.client, await project.start("two", vars={"expires": "1ms"})
    before = await waiting(project, run, "a")
    await client.cancel(run)
    assert (await project.result(run)).waits == ()
    await client.retry(run)
    assert (await waiting(project, run, "a")).waits == before.waits
    await client.send_event("paid", 1)
    blocked = await project.result(run)
    assert (blocked.status, blocked.error) == (Status.BLOCKED, 'task "b": the event "paid" did not come in time')

    for value in (2, 3):
        await client.send_event("paid", value)
    await client.retry(run)
    assert (await project.result(run)).output == 2
    assert (await project.result(await client.fork(run, "b"))).output == 3


@pytest.mark.long
async def test_gc_and_a_reset_lose_no_event_and_take_none_twice(project):
    await project.client.send_event("paid", large := "1" * 2_000)
    store = Store.of(found := Project(project.root), load_settings(found))
    await collect_garbage(store, await project.temporal(), project.queue, 0)
    run = await project.start(steps(wait("a"), wait("b"), wait("c", expires="1ms") | {"on_expired": "all"}, BOTH))
    await waiting(project, run, "b")
    await collect_garbage(store, await project.temporal(), project.queue, 0)
    await signal(project, run, name="paid", value=2)
    assert (await project.result(run)).output == [large, 2, 2]
    (history,) = await project.histories(run)

    for point in reset_points(history):
        await reset(project, history, point)
        again = await project.result(run)
        assert (again.output, again.steps[2].eval) == ([large, 2, 2], "expired")


@pytest.mark.long
async def test_a_line_of_a_batch_that_waits_says_so_and_holds_up_no_other(project):
    project.write("workflows/pay.json", steps(wait(key="{{.input}}")))
    project.write("in.jsonl", '{"input": "a"}\n{"input": "b"}\n')
    await project.work()

    arguments = ("run", "pay", "--batch", "--concurrency", "1", "--input-file", "in.jsonl")
    async with Command(project.root).start(*arguments) as batch:
        await batch.says('line 1: wait waits for the event "paid" with the key "a"')
        await project.client.send_event("paid", key="b", id="1")
        store = Store.of(found := Project(project.root), load_settings(found))
        await until(lambda: taken(store), "the second line")
        await project.client.send_event("paid", key="a")
        (await batch.end()).exits(0)


async def taken(store):
    return any("/taken/" in file.name for file in await store.backend.list_files("events"))


async def test_a_sleep_passes_its_input_on_and_a_time_that_has_passed_is_a_warning(project):
    naps = [{"id": "nap", "sleep": "1ms"}, {"id": "until", "sleep": {"until": "{{.input}}"}}]

    past, bad = await asyncio.gather(
        *map(project.result, [await project.start(steps(*naps), at) for at in ("2001-01-01T01:00+01:00", "2001-01-01")])
    )

    assert past.output == "2001-01-01T01:00+01:00"
    assert past.warnings == ('task "until" did not sleep, since 2001-01-01 00:00:00 UTC had passed',)
    assert (bad.status, "has no time zone" in bad.error) == (Status.FAILED, True)


async def test_the_api_delivers_only_within_the_tokens_scope(project):
    project.write("workflows/pay.json", steps(wait()))
    await project.work()
    async with serving(project) as api:
        owner, north, south = api.token(), api.token(roles=["event"]), api.token(scope="south", roles=["event"])
        run = await api.start("pay", owner)
        await waiting(project, run)

        await api.post("/events", {"name": "paid", "value": "role"}, owner, 403)
        await api.post("/events", {"name": "paid", "value": "south"}, south, 202)
        await api.post("/events", {"name": "paid", "value": "south", "run": run}, south, 404)
        await api.post("/events", {"name": "payd", "run": run}, north, 409)
        await api.post("/events", {"name": "paid", "value": "x" * limits.EVENT_BYTES}, north, 422)
        await project.client.send_event("paid", "local")
        assert (await api.get(f"/runs/{run}", owner))["waits"][0]["event"] == "paid"
        await api.http.post("/events", json={"name": "paid", "value": "north", "id": "1"}, headers=north)

        assert (await api.result(run, owner))["output"] == "north"
        assert (await api.post("/events", {"name": "paid", "id": "1"}, north))["state"] == "duplicate"


async def test_the_guides_chain_and_tests_work_and_its_run_can_be_recorded(project):
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        project.write(name, text)
    events = [{"value": "no amount"}, {"value": {"amount": 1}}]
    wrong = {"name": "wrong", "input": "A", "events": [{"key": "B"}]}
    project.write(
        "tests/z.json", {"chain": "order", "tests": [{"name": "twice", "input": "A", "events": events}, wrong]}
    )
    project.write(
        "workflows/late.json", steps(wait(expires="1ms") | {"on_expired": "again"}, wait("again", expires="1ms"))
    )
    await project.client.send_event("paid", {"amount": 20}, key="A-17")
    runs = [await project.start("order", "A-17", strict=True), await project.start("late")]
    found = Project(project.root)
    settings = load_settings(found)
    for run in runs:
        await project.result(run)
        await record_test(found, settings, run, None)

    cases = [(each.compiled, case) for each in load_suites(found, settings, []) for case in each.suite.tests]
    async with open_environment(found, settings, target=TemporalTarget.configured()) as environment:
        results = await asyncio.gather(*(environment.run_case(*each) for each in cases))

    assert (await project.result(runs[0])).output == "Received 20 for A-17."
    ((failed, [(_, why)]),) = [(run.script.case.name, found) for run in results if (found := check_expectations(run))]
    assert (len(cases), failed, 'events[0] is for the key "B"' in why) == (6, "wrong", True)
