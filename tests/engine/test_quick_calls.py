"""A tool call starts as a local activity, and an ordinary activity joins it if it is slow."""

import asyncio
import base64
import os

import pytest
from temporalio import activity

from chainwright.activities import wrapper
from chainwright.schemas.contracts import PROCESS_LOST
from support.builders import call, chain, chat, probe, task
from support.project import is_running, until

# `killer.once` kills its worker the first time, in the middle of the workflow task. `killer.always` never stops.
KILLER = """
import os, signal, time
from pathlib import Path

def always(given, args):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)

def once(given, args):
    if not Path("killed").exists():
        Path("killed").touch()
        always(given, args)
    return "survived"

def register(manager):
    manager.register_tool("always", always, idempotent=True)
    manager.register_tool("once", once, idempotent=True)
"""
RANDOM = {"with": {"token": "{{uuidv4}}"}}


def killer(tool="once"):
    return task("killer", "tools", tools={"name": "killer", "tool_name": tool})


async def warm(project, *tasks):
    """Start the tool and template processes, which takes longer than a quick call may."""
    await project.run(chain(probe("warm", "read", **RANDOM), *tasks))
    (project.root / "calls.jsonl").unlink()


async def paid_twice_in_a_lost_workflow_task(project):
    project.write("tools/killer.py", KILLER)
    worker = await project.spawn()
    await warm(project)
    first, second = probe("first", goto="pause", **RANDOM), probe("second", goto="killer", **RANDOM)
    run = await project.start(chain(first, task("pause", goto="second"), second, killer()))
    await until(lambda: worker.poll() is not None, "the worker's death")
    return run


async def test_a_call_starts_as_a_local_activity_that_is_named_for_the_timeline(project):
    record = await project.run(chain(probe("pay")))

    assert (await project.activities(record.id))[0] == ["begin_run", "call_tool pay: probe.work"]
    assert (record.output, record.usage.tool_calls) == ("done", 1)


async def test_a_slow_call_continues_and_an_ordinary_activity_joins_it(project):
    run = await project.start(chain(probe(args={"until": "go"})))
    await project.slow_call(run)
    project.write("go", "")
    record = await project.result(run)

    assert await project.activities(run) == (["begin_run", "call_tool probe: probe.work"], ["call_tool"])
    assert (record.output, len(project.calls), record.usage.repeated_calls) == ("done", 1, 0)


async def test_a_lost_workflow_task_repeats_no_side_effect_although_their_arguments_are_random(project):
    run = await paid_twice_in_a_lost_workflow_task(project)

    await project.spawn()
    record = await project.result(run)

    assert (record.output, record.approvals) == ("survived", ())
    assert len({each["input"]["token"] for each in project.calls}) == len(project.calls) == 2


async def test_a_run_that_is_cancelled_after_a_lost_workflow_task_records_that_tasks_side_effects(project):
    run = await paid_twice_in_a_lost_workflow_task(project)

    await project.client.cancel(run)
    await project.spawn()
    record = await project.result(run)

    assert (record.status, [step.task for step in record.steps]) == ("CANCELLED", ["first", "pause", "second"])
    assert record.usage.tool_calls == len(project.calls) == 2


@pytest.mark.parametrize(
    "first", [chat("first", goto="pay"), task("first", "approval", "pay"), call("leaf", "first", goto="pay")]
)
async def test_a_cancel_during_the_last_quick_call_loses_no_earlier_step(project, monkeypatch, first):
    # The server rejects a workflow task that would end a run which has been cancelled meanwhile.
    monkeypatch.setattr(wrapper, "QUICK_SECONDS", 2)
    project.model.script({"content": "Pay."})
    project.write("workflows/leaf.json", chain(task("only")))
    await warm(project)
    run = await project.start(chain(first, probe("pay", goto="mail"), probe("mail", args={"until": "go"})))
    if first["handler"] == "approval":
        await project.client.answer((await project.ask(run)).id, "approve")
    await project.call(2)

    await project.client.cancel(run)
    project.write("go", "")
    record = await project.result(run)

    steps = [step.task for step in record.steps]
    assert steps == ["first", "pay", "mail"] or (steps, record.error_kind) == (["first", "pay"], "outcome_unknown")
    assert all(ask.outcome == "approved" for ask in record.approvals)


async def test_a_lost_workflow_task_that_now_continues_as_new_repeats_no_side_effect(project):
    project.configure(history_events=20)
    project.write("tools/killer.py", KILLER)
    worker = await project.spawn()
    await warm(project)
    # The first try reaches `killer` just below the limit on events, and the second has more.
    pays = [probe(f"pay{number}", goto=f"pay{number + 1}" if number < 7 else "killer", **RANDOM) for number in range(8)]
    run = await project.start(chain(*pays, killer()))
    await until(lambda: worker.poll() is not None, "the worker's death")

    await project.spawn()
    record = await project.result(run)

    assert (record.output, len(project.calls), len(await project.histories(run))) == ("survived", 8, 2)


async def test_a_cancel_while_the_call_is_still_local_stops_its_tool_and_is_reported(project):
    run = await project.start(chain(probe(args={"until": "go"})))
    started = await project.call(1)

    await project.client.cancel(run)
    record = await project.result(run)

    assert (record.status, record.error_kind) == ("CANCELLED", "outcome_unknown")
    await until(lambda: not is_running(started["pid"]), "the tool to be killed")


async def test_a_worker_whose_calls_are_slow_starts_no_more_as_local_activities(project):
    slow = [await project.start(chain(probe(args={"until": "go"}))) for _ in range(8)]
    await asyncio.gather(*(project.slow_call(run) for run in slow))

    record = await project.run(chain(probe("quick", "read")))

    assert (record.output, (await project.activities(record.id))[1]) == ("done", ["call_tool"])


async def test_a_finished_step_whose_every_try_is_lost_needs_no_operator(project, monkeypatch):
    run = wrapper.ActivityWrapper.run

    async def finished_but_lost(self, *arguments):
        result = await run(self, *arguments)
        if activity.info().activity_type == "call_tool":
            raise wrapper.application_error(PROCESS_LOST, "its result never reached Temporal")
        return result

    monkeypatch.setattr(wrapper.ActivityWrapper, "is_busy", True)
    monkeypatch.setattr(wrapper.ActivityWrapper, "run", finished_but_lost)

    record = await project.run(chain(probe()))

    assert (await project.activities(record.id))[1] == ["call_tool"] * 5
    assert (record.output, record.approvals, len(project.calls)) == ("done", (), 1)


async def test_an_encrypted_runs_history_does_not_show_its_labels(project, monkeypatch):
    monkeypatch.setenv("CHAINWRIGHT_ENCRYPTION_KEYS", base64.b64encode(os.urandom(32)).decode())

    record = await project.run(chain(probe("layoffs")))

    (history,) = await project.histories(record.id)
    assert (await project.activities(record.id))[0] == ["begin_run", "call_tool (local)"]
    assert not any(b"layoffs" in event.SerializeToString() for event in history.events)


async def test_on_a_cluster_a_call_of_half_a_minute_sends_fewer_than_ten_heartbeats(project, monkeypatch):
    monkeypatch.delenv("CHAINWRIGHT_HEARTBEAT_TIMEOUT_SECONDS")
    run = await project.start(chain(probe(args={"until": "go"})))
    await project.slow_call(run)
    handle = (await project.temporal()).get_workflow_handle(run)

    async def first_heartbeat():
        (pending,) = (await handle.describe()).raw_description.pending_activities
        after = pending.last_heartbeat_time.ToMilliseconds() - pending.last_started_time.ToMilliseconds()
        return after > 0 and after / 1000

    assert 30 / await until(first_heartbeat, "a heartbeat") < 10


@pytest.mark.long
async def test_a_quick_tool_that_always_kills_its_worker_is_put_to_an_operator(project):
    project.write("tools/killer.py", KILLER)
    worker = await project.spawn()
    run = await project.start(chain(killer("always")))

    async def asked():
        nonlocal worker
        if worker.poll() is not None:
            worker = await project.spawn()
        return (await project.client.status(run)).approvals

    assert [ask.kind for ask in await until(asked, "the ask")] == ["lost_worker"]
