"""A side effect that gave no answer has an unknown outcome, and one that succeeded is never made again."""

import asyncio
import os
import signal

import pytest

from support.builders import agent, call, calls, chain, chat, down, each, path_of, probe, reply_of, task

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


async def test_a_side_effect_that_times_out_is_asked_about_before_any_retry_or_failure_handler(project):
    pay = probe(args=HANGS, timeout="500ms", retry_on_failure=1, on_failure="sorry")
    run = await project.start(chain(pay, task("sorry", prompt_template="{{.last_error}}")))
    ask = await project.ask(run)

    assert (ask.kind, len(project.calls), (await project.client.status(run)).steps) == ("unknown_outcome", 1, ())
    assert "its timeout of 0.5 s ran out" in ask.question
    await project.client.answer(ask.id, "fail")
    await project.client.answer((await project.ask(run, after=ask)).id, "fail")
    assert (await project.result(run)).output == 'task "probe" failed: probe.work: its timeout of 0.5 s ran out'


async def test_a_side_effect_that_is_run_again_after_a_timeout_gets_its_whole_time(project):
    run = await project.start(chain(probe(args=HANGS, timeout="1s")))
    ask = await project.ask(run)
    project.write("go", "")
    await project.client.answer(ask.id, "retry")
    record = await project.result(run)

    assert (record.output, record.usage.repeated_calls) == ("done", 1)


async def test_a_side_effect_that_crashes_is_asked_about_and_fails_with_its_cause(project):
    project.write("tools/bank.py", CRASH)
    run = await project.start(chain(task("pay", "tools", tools={"name": "bank"})))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "fail", by="Ana")
    record = await project.result(run)

    assert (ask.kind, record.status, (project.root / "paid.log").read_text()) == ("unknown_outcome", "FAILED", "paid\n")
    assert "SIGSEGV" in ask.question
    assert "SIGSEGV" in record.error
    assert "declared failed by Ana" in record.error


async def test_a_model_gets_no_result_for_a_side_effect_that_timed_out_until_an_operator_has_decided(project):
    project.model.script(calls(HANGS), {"content": "Paid."})
    run = await project.start(agent(act={"timeout": "500ms"}))
    ask = await project.ask(run)
    assert len(project.model.requests) == 1

    await project.client.answer(ask.id, "done", value="receipt 7")

    assert (reply_of(await project.result(run)), results_of(project.model.requests[1])) == ("Paid.", ["receipt 7"])
    assert len(project.calls) == 1


async def test_a_side_effect_that_succeeded_is_reused_in_the_next_attempt(project):
    project.write("tools/flaky.py", FLAKY)
    project.model.script(reply(calls({"give": "paid"}), calls({"mark": "a"}, tool="flaky.look")), {"content": "Done."})
    record = await project.run(agent({"tools": ["probe", "flaky"]}, act={"timeout": "2s", "retry_on_failure": 1}))

    assert path_of(record)[1:3] == [("act", 0, None), ("act", 1, "tools_executed")]
    assert (results_of(project.model.requests[1]), len(project.calls), record.usage.tool_calls) == (
        ["paid", "seen"],
        1,
        3,
    )


async def test_a_model_is_told_of_an_earlier_attempts_side_effect_that_the_last_did_not_reach(project):
    project.write("tools/flaky.py", FLAKY)
    looks = calls({"mark": "a", "later": True}, tool="flaky.look"), calls({"mark": "b"}, tool="flaky.look")
    project.model.script(reply(looks[0], calls({"give": "paid"}), looks[1]), {"content": "Done."})
    act = {"timeout": "2s", "retry_on_failure": 1, "on_failure": "think"}

    assert reply_of(await project.run(agent({"tools": ["probe", "flaky"]}, act=act))) == "Done."
    assert (results_of(project.model.requests[1])[1], len(project.calls)) == ("paid", 1)


async def test_a_side_effect_is_not_made_again_because_its_output_template_or_its_chat_failed(project):
    record = await project.run(chain(probe(output_template="{{ index . 99 }}", retry_on_failure=2)))
    await project.client.retry(record.id)
    assert (len((await project.result(record.id)).steps), len(project.calls)) == (4, 1)

    project.model.script(calls({}), down(), {"content": "Done."})
    tasks = chat("plan", {"tools": ["probe"]}, goto="finish"), chat("finish", {"tools": ["probe"]}, retry_on_failure=1)
    assert (reply_of(await project.run(chain(*tasks))), len(project.calls)) == ("Done.", 2)


async def test_a_child_workflow_that_is_tried_again_resumes_after_its_side_effects(project):
    project.write("workflows/leaf.json", chain(probe(goto="chat"), chat()))
    project.write("workflows/middle.json", chain(call("leaf")))
    project.model.script(down(), {"content": "fine"})

    record = await project.run(chain(call("middle", retry_on_failure=1)))

    assert (reply_of(record), len(project.calls)) == ("fine", 1)


@pytest.mark.parametrize("nested", [False, True], ids=["its own", "a child's"])
async def test_a_cancelled_run_names_the_side_effect_that_may_have_happened(project, nested):
    project.write("workflows/leaf.json", chain(probe(args=HANGS)))
    run = await project.start(chain(call("leaf")) if nested else "leaf")
    made = await project.call(1)
    await project.client.cancel(run)
    record = await project.result(run)

    assert (record.status, record.error_kind) == ("CANCELLED", "outcome_unknown")
    assert 'probe.work in task "probe" gave no answer and may have taken effect' in record.error
    assert made["key"] in record.error


async def test_a_cancelled_run_that_was_only_reading_or_waiting_names_nothing(project):
    project.write("policy.json", {"default_action": "approve", "rules": [{"tool": "read", "action": "allow"}]})
    reading, waiting = await project.start(chain(probe(tool="read", args=HANGS))), await project.start(chain(probe()))
    await asyncio.gather(project.call(1), project.ask(waiting))
    for run in (reading, waiting):
        await project.client.cancel(run)
        record = await project.result(run)
        assert (record.status, record.error) == ("CANCELLED", None)


async def test_a_terminated_run_says_that_a_tool_was_running(project):
    run = await project.start(chain(probe(args=HANGS)))
    await project.slow_call(run)
    await (await project.temporal()).get_workflow_handle(run).terminate()

    assert 'a tool call of task "probe", which may have taken effect' in (await project.result(run)).error


async def test_a_map_does_not_compensate_until_an_operator_has_decided_on_the_item_that_it_interrupted(project):
    project.write("workflows/leaf.json", chain(probe()))
    items = [HANGS, {"until": "fail", "fail": "declined"}]
    run = await project.start(chain(each("leaf", on_failure="undo"), task("undo", prompt_template="undone")), items)
    await project.call(2)
    project.write("fail", "")
    record = await project.result(run)

    assert (record.status, record.error_kind, len(record.steps)) == ("FAILED", "outcome_unknown", 1)
    assert "declined" in record.error
    assert "may have taken effect" in record.error
    await project.client.retry(run)
    await project.client.answer((await project.ask(run)).id, "done")
    assert (await project.result(run)).output == "undone"
    assert [made["input"] for made in project.calls].count(HANGS) == 1


@pytest.mark.long
async def test_a_result_that_came_while_the_worker_was_stopped_beats_the_deadline(project):
    worker = await project.spawn()
    run = await project.start(chain(probe(args=HANGS, timeout="3s", retry_on_failure=1)))
    await project.call(1)
    os.kill(worker.pid, signal.SIGSTOP)
    try:
        project.write("go", "")
        await asyncio.sleep(5)
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    record = await project.result(run)

    assert (path_of(record), len(project.calls), record.approvals) == ([("probe", 0, "tools_executed")], 1, ())
