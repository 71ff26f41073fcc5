"""An operator decides about an unknown outcome, a paused failure and a call that keeps losing its worker."""

import os
import signal

import pytest

from support.builders import agent, calls, chain, chat, gated, path_of, probe, reply_of, task, when
from support.project import kill


async def kill_call(project, count):
    """Kill a tool's process. That counts as a lost worker, without the wait for a heartbeat timeout."""
    os.kill((await project.call(count))["pid"], signal.SIGKILL)


async def test_a_side_effect_cut_off_by_a_kill_is_not_repeated_and_can_be_taken_as_done(project):
    worker = await project.spawn()
    run = await project.start(
        chain(probe(args={"until": "go"}, retry_on_failure=3, output_template="{{.id}}")), {"amount": 5}
    )
    await project.call(1)
    kill(worker)
    project.write("go", "")
    await project.spawn()
    ask = await project.ask(run)

    assert (ask.kind, ask.tool, ask.arguments, ask.expires_at) == ("unknown_outcome", "probe.work", {"amount": 5}, None)
    assert project.calls[0]["key"] in ask.question
    await project.client.answer(ask.id, "done", by="Ana", value={"id": "re_1"})
    record = await project.result(run)
    assert (path_of(record), len(project.calls)) == ([("probe", 0, "re_1")], 1)


async def test_a_decision_to_retry_holds_for_one_start_and_needs_no_new_approval(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe(args={"until": "go"})))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "approve", value="edited")
    for starts in (1, 2):
        await kill_call(project, starts)
        ask = await project.ask(run, after=ask)
        assert (ask.kind, ask.arguments, len(project.calls)) == ("unknown_outcome", "edited", starts)
        await project.client.answer(ask.id, "retry")
    project.write("go", "")
    record = await project.result(run)

    assert [ask.outcome for ask in record.approvals] == ["approved", "retried", "retried"]
    assert [(call["input"], call["key"]) for call in project.calls] == [("edited", project.calls[0]["key"])] * 3
    assert record.usage.repeated_calls == 2


async def test_a_models_call_that_is_declared_failed_is_reported_to_the_model(project):
    project.model.script(calls({"give": "first"}, {"until": "go"}), {"content": "Sorry."})
    run = await project.start(agent())
    await kill_call(project, 2)

    await project.client.answer((await project.ask(run)).id, "fail", by="Ana", reason="not in the ledger")
    record = await project.result(run)

    assert (reply_of(record), len(project.calls)) == ("Sorry.", 2)
    assert "declared failed by Ana: not in the ledger" in record.output["messages"][3]["content"]


async def test_a_call_that_is_lost_five_times_asks_an_operator(project):
    run = await project.start(chain(probe(tool="read", args={"until": "go"})))
    for count in range(1, 6):
        await kill_call(project, count)
    ask = await project.ask(run)

    assert (ask.kind, len(project.calls)) == ("lost_worker", 5)
    project.write("go", "")
    await project.client.answer(ask.id, "retry")
    record = await project.result(run)
    assert (path_of(record), record.usage.repeated_calls) == ([("probe", 0, "tools_executed")], 5)


async def test_a_paused_failure_can_be_tried_again_and_given_up(project):
    run = await project.start(chain(probe(args={"fail": "card declined"}, retry_on_failure=1), on_error="pause"))
    first = await project.ask(run)

    assert (first.kind, len(project.calls)) == ("failure", 2)
    assert "card declined" in first.question
    await project.client.answer(first.id, "retry")
    await project.client.answer((await project.ask(run, after=first)).id, "fail", by="Ana", reason="no funds")
    record = await project.result(run)

    assert (record.status, record.error_kind, [step.attempt for step in record.steps]) == ("FAILED", "task", [0, 1, 2])
    assert all(part in record.error for part in ("Ana", "no funds", "card declined"))
    assert record.usage.tool_calls == len(project.calls) == 3


async def test_on_failure_comes_before_a_pause(project):
    record = await project.run(chain(probe(args={"fail": "no"}, on_failure="rescue"), task("rescue"), on_error="pause"))

    assert (record.status, record.approvals) == ("COMPLETED", ())


@pytest.mark.parametrize(
    ("failing", "given", "evaluated", "output"),
    [
        (probe("x", args={"fail": "no"}), {"id": 7}, "tools_executed", {"id": 7}),
        (task("x", "route", branches=[when("equals", "left", "end")]), "left", "left", "hello"),
        (chat("x"), "By hand.", "executed", ["hello", "By hand."]),
    ],
    ids=["tools", "route", "chat"],
)
async def test_a_given_result_replaces_the_failed_call(project, failing, given, evaluated, output):
    run = await project.start(chain({**failing, "on_error": "pause"}))
    await project.client.answer((await project.ask(run)).id, "done", value=given)
    record = await project.result(run)

    found = [each["content"] for each in record.output["messages"]] if isinstance(output, list) else record.output
    assert (path_of(record), found) == ([("x", 0, None), ("x", 1, evaluated)], output)
    assert record.usage.model_calls + record.usage.tool_calls == 1


async def test_a_result_given_for_a_failed_batch_keeps_the_results_before_it(project):
    batch = calls({"give": "one"}, {}, {"give": "three"})
    batch["tool_calls"][1]["arguments"] = "{broken"
    project.model.script(batch, {"content": "Done."})
    run = await project.start(agent(on_error="pause"))
    await project.client.answer((await project.ask(run)).id, "done", value="two")
    record = await project.result(run)

    results = [message["content"] for message in record.output["messages"][2:5]]
    assert (results[:2], len(project.calls)) == (["one", "two"], 1)
    assert "no result" in results[2]


async def test_a_repeat_that_is_then_taken_as_done_is_still_counted(project):
    run, ask = await project.start(chain(probe(args={"until": "go"}))), None
    for starts, action in enumerate(("retry", "done"), 1):
        await kill_call(project, starts)
        ask = await project.ask(run, after=ask)
        await project.client.answer(ask.id, action)
    record = await project.result(run)

    assert (len(project.calls), record.usage.tool_calls, record.usage.repeated_calls) == (2, 1, 1)


async def test_trying_a_paused_chat_again_keeps_the_calls_that_it_had_made(project):
    project.model.script(calls({}), {"error": {"status": 500, "message": "down"}}, {"content": "Done."})
    run = await project.start(chain(chat("one", {"tools": ["probe"]}, goto="two"), chat("two"), on_error="pause"))
    await project.client.answer((await project.ask(run)).id, "retry")

    assert (reply_of(await project.result(run)), len(project.calls)) == ("Done.", 1)


async def test_the_handler_of_a_failed_chat_does_not_make_its_calls_again(project):
    project.model.script(calls({"give": "paid"}), {"error": {"status": 500, "message": "down"}}, {"content": "Done."})
    record = await project.run(
        chain(chat("one", {"tools": ["probe"]}, goto="two"), chat("two", on_failure="spare"), chat("spare"))
    )

    assert (reply_of(record), record.output["messages"][2]["content"], len(project.calls)) == ("Done.", "paid", 1)


async def test_a_route_is_given_only_a_result_that_has_a_branch(project):
    run = await project.start(
        chain(task("pick", "route", branches=[when("equals", "billing", "end")]), on_error="pause")
    )

    receipt = await project.client.answer((await project.ask(run)).id, "done", value="Billing")

    assert (receipt.state, "billing" in receipt.message) == ("refused", True)


async def test_a_cancel_is_not_forgotten_when_the_call_in_flight_ends_in_an_ask(project):
    run = await project.start(chain(probe(args={"until": "go", "fail": "no"}), on_error="pause"))
    await project.call(1)

    await project.client.cancel(run)
    project.write("go", "")

    assert (await project.result(run)).status == "CANCELLED"
