"""A side effect that gave no answer has an unknown outcome, and one that succeeded is never made again."""

import asyncio
import os
import signal

import pytest

from support.lab import agent, calls, chain, chat, path_of, probe, reply_of, task
from support.trees import call, down, each

CRASH = """
import ctypes

def pay(given, args):
    with open("paid.log", "a") as log:
        log.write("paid\\n")
    ctypes.string_at(0)

def register(manager):
    manager.register_tool("pay", pay)
"""
# The first call of `flaky.look` hangs, or with `later` each call but the first.
FLAKY = """
import time
from pathlib import Path

def look(given, args):
    seen = Path(given["mark"]).exists()
    Path(given["mark"]).touch()
    if seen == given.get("later", False):
        time.sleep(60)
    return "seen"

def register(manager):
    manager.register_tool("look", look, idempotent=True)
"""
HANGS = {"until": "go"}


def reply(*made):
    return {"tool_calls": [each["tool_calls"][0] for each in made]}


def results_of(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]


async def test_a_side_effect_that_times_out_is_asked_about_before_any_retry_or_failure_handler(lab):
    pay = probe(args=HANGS, timeout="500ms", retry_on_failure=1, on_failure="sorry")
    run = await lab.start(chain(pay, task("sorry", prompt_template="{{.last_error}}")))
    ask = await lab.ask(run)

    assert (ask.kind, len(lab.calls), (await lab.client.status(run)).steps) == ("unknown_outcome", 1, ())
    assert "its timeout of 0.5 s ran out" in ask.question
    await lab.client.answer(ask.id, "fail")
    await lab.client.answer((await lab.ask(run, after=ask)).id, "fail")
    assert (await lab.result(run)).output == 'task "probe" failed: probe.work: its timeout of 0.5 s ran out'


async def test_a_side_effect_that_is_run_again_after_a_timeout_gets_its_whole_time(lab):
    run = await lab.start(chain(probe(args=HANGS, timeout="1s")))
    ask = await lab.ask(run)
    lab.write("go", "")
    await lab.client.answer(ask.id, "retry")
    record = await lab.result(run)

    assert (record.output, record.usage.repeated_calls) == ("done", 1)


async def test_a_side_effect_that_crashes_is_asked_about_and_fails_with_its_cause(lab):
    lab.write("tools/bank.py", CRASH)
    run = await lab.start(chain(task("pay", "tools", tools={"name": "bank"})))
    ask = await lab.ask(run)
    await lab.client.answer(ask.id, "fail", by="Ana")
    record = await lab.result(run)

    assert (ask.kind, record.status, (lab.root / "paid.log").read_text()) == ("unknown_outcome", "FAILED", "paid\n")
    assert "SIGSEGV" in ask.question
    assert "SIGSEGV" in record.error
    assert "declared failed by Ana" in record.error


async def test_a_model_hears_nothing_of_a_side_effect_that_timed_out_until_an_operator_has_spoken(lab):
    lab.model.script(calls(HANGS), {"content": "Paid."})
    run = await lab.start(agent(act={"timeout": "500ms"}))
    ask = await lab.ask(run)
    assert len(lab.model.requests) == 1

    await lab.client.answer(ask.id, "done", value="receipt 7")

    assert (reply_of(await lab.result(run)), results_of(lab.model.requests[1])) == ("Paid.", ["receipt 7"])
    assert len(lab.calls) == 1


async def test_a_side_effect_that_succeeded_stands_in_the_next_attempt(lab):
    lab.write("tools/flaky.py", FLAKY)
    lab.model.script(reply(calls({"give": "paid"}), calls({"mark": "a"}, tool="flaky.look")), {"content": "Done."})
    record = await lab.run(agent({"tools": ["probe", "flaky"]}, act={"timeout": "2s", "retry_on_failure": 1}))

    assert path_of(record)[1:3] == [("act", 0, None), ("act", 1, "tools_executed")]
    assert (results_of(lab.model.requests[1]), len(lab.calls), record.usage.tool_calls) == (["paid", "seen"], 1, 3)


async def test_a_model_is_told_of_an_earlier_attempts_side_effect_that_the_last_did_not_reach(lab):
    lab.write("tools/flaky.py", FLAKY)
    looks = calls({"mark": "a", "later": True}, tool="flaky.look"), calls({"mark": "b"}, tool="flaky.look")
    lab.model.script(reply(looks[0], calls({"give": "paid"}), looks[1]), {"content": "Done."})
    act = {"timeout": "2s", "retry_on_failure": 1, "on_failure": "think"}

    assert reply_of(await lab.run(agent({"tools": ["probe", "flaky"]}, act=act))) == "Done."
    assert (results_of(lab.model.requests[1])[1], len(lab.calls)) == ("paid", 1)


async def test_a_side_effect_is_not_made_again_because_its_output_template_or_its_chat_failed(lab):
    record = await lab.run(chain(probe(output_template="{{ index . 99 }}", retry_on_failure=2)))
    await lab.client.retry(record.id)
    assert (len((await lab.result(record.id)).steps), len(lab.calls)) == (4, 1)

    lab.model.script(calls({}), down(), {"content": "Done."})
    tasks = chat("plan", {"tools": ["probe"]}, goto="finish"), chat("finish", {"tools": ["probe"]}, retry_on_failure=1)
    assert (reply_of(await lab.run(chain(*tasks))), len(lab.calls)) == ("Done.", 2)


async def test_a_child_workflow_that_is_tried_again_goes_on_after_its_side_effects(lab):
    lab.write("workflows/leaf.json", chain(probe(goto="chat"), chat()))
    lab.write("workflows/middle.json", chain(call("leaf")))
    lab.model.script(down(), {"content": "fine"})

    record = await lab.run(chain(call("middle", retry_on_failure=1)))

    assert (reply_of(record), len(lab.calls)) == ("fine", 1)


@pytest.mark.parametrize("nested", [False, True], ids=["its own", "a child's"])
async def test_a_cancelled_run_names_the_side_effect_that_may_have_happened(lab, nested):
    lab.write("workflows/leaf.json", chain(probe(args=HANGS)))
    run = await lab.start(chain(call("leaf")) if nested else "leaf")
    made = await lab.call(1)
    await lab.client.cancel(run)
    record = await lab.result(run)

    assert (record.status, record.error_kind) == ("CANCELLED", "outcome_unknown")
    assert 'probe.work in task "probe" gave no answer and may have taken effect' in record.error
    assert made["key"] in record.error


async def test_a_cancelled_run_that_was_only_reading_or_waiting_names_nothing(lab):
    lab.write("policy.json", {"default_action": "approve", "rules": [{"tool": "read", "action": "allow"}]})
    reading, waiting = await lab.start(chain(probe(tool="read", args=HANGS))), await lab.start(chain(probe()))
    await asyncio.gather(lab.call(1), lab.ask(waiting))
    for run in (reading, waiting):
        await lab.client.cancel(run)
        record = await lab.result(run)
        assert (record.status, record.error) == ("CANCELLED", None)


async def test_a_terminated_run_says_that_a_tool_was_running(lab):
    run = await lab.start(chain(probe(args=HANGS)))
    await lab.call(1)
    await (await lab.temporal()).get_workflow_handle(run).terminate()

    assert 'a tool call of task "probe", which may have taken effect' in (await lab.result(run)).error


async def test_a_map_does_not_compensate_until_an_operator_has_settled_the_item_that_it_interrupted(lab):
    lab.write("workflows/leaf.json", chain(probe()))
    items = [HANGS, {"until": "fail", "fail": "declined"}]
    run = await lab.start(chain(each("leaf", on_failure="undo"), task("undo", prompt_template="undone")), items)
    await lab.call(2)
    lab.write("fail", "")
    record = await lab.result(run)

    assert (record.status, record.error_kind, len(record.steps)) == ("FAILED", "outcome_unknown", 1)
    assert "declined" in record.error
    assert "may have taken effect" in record.error
    await lab.client.retry(run)
    await lab.client.answer((await lab.ask(run)).id, "done")
    assert (await lab.result(run)).output == "undone"
    assert [made["input"] for made in lab.calls].count(HANGS) == 1


@pytest.mark.long
async def test_a_result_that_came_while_the_worker_was_stopped_beats_the_deadline(lab):
    worker = await lab.spawn()
    run = await lab.start(chain(probe(args=HANGS, timeout="3s", retry_on_failure=1)))
    await lab.call(1)
    os.kill(worker.pid, signal.SIGSTOP)
    try:
        lab.write("go", "")
        await asyncio.sleep(5)
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    record = await lab.result(run)

    assert (path_of(record), len(lab.calls), record.approvals) == ([("probe", 0, "tools_executed")], 1, ())
