"""The policy is checked before every tool call, and a call that it gates waits for a person's approval."""

import pytest

from chainwright.schemas import InvalidChainError
from support.builders import after, agent, calls, chain, chat, gated, path_of, probe, reply_of, task
from support.project import kill

REFUND = {"order": "A-1", "amount": 500}
TYPED = """
def refund(order: str, amount: int, note: str = "") -> dict:
    return {"order": order, "amount": amount, "note": note}

def register(manager):
    manager.tool(refund)
"""


def over(amount, **rule):
    return {"tools": "*", "when": [{"key": "amount", "op": "gt", "value": str(amount)}], **rule}


async def test_a_gated_call_waits_and_the_record_keeps_who_when_why_and_what(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe(args={"give": "paid"})), REFUND)
    ask = await project.ask(run)

    assert (ask.kind, ask.tool, ask.arguments, ask.fixed_args) == ("approval", "probe.work", REFUND, {"give": "paid"})
    assert (await project.client.status(run)).status == "WAITING_APPROVAL"
    assert project.calls == []

    receipt = await project.client.answer(ask.id, "approve", by="Ana", reason="checked", digest=ask.digest)
    record = await project.result(run)

    assert (receipt.state, record.output, len(project.calls)) == ("applied", "paid", 1)
    (closed,) = record.approvals
    (answer,) = closed.answers
    assert (closed.outcome, closed.arguments, closed.digest) == ("approved", REFUND, ask.digest)
    assert (answer.by, answer.reason, answer.authenticated) == ("Ana", "checked", False)
    assert closed.opened_at <= answer.at <= record.steps[0].ended_at


async def test_a_restart_during_the_wait_repeats_neither_the_free_call_nor_the_model_call(project):
    project.write("policy.json", gated())
    worker = await project.spawn()
    batch = calls({"give": "free"}, {"give": "gated"})
    batch["tool_calls"][0]["name"] = "probe.read"
    project.model.script(batch, {"content": "Done."})
    run = await project.start(agent())
    ask = await project.ask(run)

    kill(worker)
    # The run keeps the policy that it started with.
    project.write("policy.json", {"default_action": "deny"})
    await project.signal(run, {"ask": ask.id, "action": "approve"})
    await project.spawn()

    assert reply_of(await project.result(run)) == "Done."
    assert [call["input"]["give"] for call in project.calls] == ["free", "gated"]
    assert len(project.model.requests) == 2


async def test_each_call_of_a_batch_has_its_own_ask_and_its_own_result(project):
    project.write("policy.json", gated())
    project.model.script(calls({"give": "one"}, {"give": "two"}, {"give": "three"}), {"content": "Done."})
    run = await project.start(agent())

    asks = []
    for action in ("approve", "reject", "approve"):
        asks.append(await project.ask(run, after=asks[-1] if asks else None))
        if len(asks) > 1:
            # A verdict meant for an earlier call must not land on this one.
            await project.signal(run, {"ask": asks[0].id, "action": "reject" if action == "approve" else "approve"})
        await project.client.answer(asks[-1].id, action, by="Ana", reason="not this one" if action == "reject" else "")
    record = await project.result(run)

    assert reply_of(record) == "Done."
    assert [ask.arguments["give"] for ask in asks] == ["one", "two", "three"]
    first, second, third = (message["content"] for message in project.model.requests[1].body["messages"][2:])
    assert (first, third, len(project.calls)) == ("one", "three", 2)
    assert "rejected by Ana: not this one" in second


async def test_the_calls_that_a_chat_runs_by_itself_go_through_the_policy(project):
    project.write("policy.json", {"default_action": "deny"})
    project.model.script(calls({}), {"content": "Done."})
    record = await project.run(chain(chat("one", {"tools": ["probe"]}, goto="two"), chat("two")))

    assert "denied by the default action" in record.output["messages"][2]["content"]
    assert (project.calls, record.approvals, record.usage.denied_calls) == ([], (), 1)


async def test_a_call_by_a_bare_name_or_with_no_name_is_judged_as_the_tool_that_would_run(project):
    project.write("tools/shop.py", TYPED)
    project.write(
        "policy.json", {"default_action": "allow", "rules": [{"tools": "shop", "tool": "refund", "action": "deny"}]}
    )
    project.model.script(calls(REFUND, tool="refund"), {"content": "Done."})

    by_model = await project.run(agent({"tools": ["shop"]}))
    unnamed = await project.run(chain(task("pay", "tools", tools={"name": "shop"})), REFUND)

    assert "denied by rule 1" in by_model.output["messages"][2]["content"]
    assert path_of(by_model)[1] == ("act", 0, "tools_executed")
    assert "denied by rule 1" in unnamed.error


async def test_a_denied_task_blocks_the_run_unless_it_has_on_denied(project):
    project.write("policy.json", {"default_action": "deny"})
    tail = task("thank", prompt_template="thanks"), task("sorry")
    detour = probe(goto="thank", output_template="{{.id}}")
    detour["transition"]["on_denied"] = "sorry"

    blocked = await project.run(chain(probe(goto="thank", on_failure="sorry", retry_on_failure=2), *tail))
    assert (blocked.status, blocked.error_kind, path_of(blocked)) == ("BLOCKED", "blocked", [("probe", 0, None)])
    assert "denied by the default action of policy.json" in blocked.error
    record = await project.run(chain(detour, *tail))
    assert path_of(record) == [("probe", 0, "denied"), ("sorry", 0, "noop")]
    assert "was not made" in record.output
    assert project.calls == []


async def test_three_turns_of_a_loop_give_three_asks(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe(input_var="input", branches=[after("probe->probe", 2, "end")], goto="probe")))
    ask = None
    for _ in range(3):
        ask = await project.ask(run, after=ask)
        await project.client.answer(ask.id, "approve")
    record = await project.result(run)

    assert len({ask.id for ask in record.approvals}) == len(project.calls) == 3
    assert len({ask.digest for ask in record.approvals}) == 1


async def test_retry_on_failure_asks_again(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe(args={"fail": "no"}, retry_on_failure=1)))
    first = await project.ask(run)
    await project.client.answer(first.id, "approve")
    await project.client.answer((await project.ask(run, after=first)).id, "reject")

    assert [ask.outcome for ask in (await project.result(run)).approvals] == ["approved", "rejected"]
    assert len(project.calls) == 1


async def test_an_edit_is_checked_against_the_tool_and_then_is_what_runs(project):
    project.write("tools/shop.py", TYPED)
    project.write("policy.json", {"default_action": "approve"})
    project.model.script(calls(REFUND, tool="shop.refund"), {"content": "Done."})
    run = await project.start(agent({"tools": ["shop"]}, act={"tools": {"args": {"note": "ours"}}}))
    ask = await project.ask(run)

    wrong = [{"order": "A-1", "amount": "lots"}, {"amount": 5}, [1], {**REFUND, "note": "mine"}]
    receipts = [await project.client.answer(ask.id, "approve", value=each) for each in wrong]
    assert [receipt.state for receipt in receipts] == ["refused"] * 4
    for word, receipt in zip(("amount", "order", "object", "fixed"), receipts, strict=True):
        assert word in receipt.message
    assert (await project.client.answer(ask.id, "approve", value={"order": "A-1", "amount": 50})).state == "applied"
    record = await project.result(run)

    told = record.output["messages"][2]["content"]
    assert told.startswith('An approver changed the arguments to {"amount":50,"order":"A-1"}')
    assert told.endswith('{"amount":50,"note":"ours","order":"A-1"}')
    assert (record.approvals[0].arguments, record.approvals[0].answers[0].value["amount"]) == (REFUND, 50)


async def test_an_edit_into_a_denied_call_is_denied(project):
    project.write("policy.json", {"default_action": "approve", "rules": [over(1000, action="deny")]})
    run = await project.start(chain(probe()), REFUND)

    receipt = await project.client.answer((await project.ask(run)).id, "approve", value={**REFUND, "amount": 5000})
    record = await project.result(run)

    assert (receipt.state, record.approvals[0].outcome, project.calls) == ("refused", "denied", [])
    assert "rule 1" in receipt.message
    assert "rule 1" in record.error


async def test_an_edit_into_a_stricter_rule_must_meet_that_rule(project):
    project.write(
        "policy.json", {"default_action": "approve", "rules": [over(1000, action="approve", approvers=["Boss"])]}
    )
    run = await project.start(chain(probe()), REFUND)
    first = await project.ask(run)

    receipt = await project.client.answer(first.id, "approve", by="Ana", value={**REFUND, "amount": 5000})
    second = receipt.ask

    assert (receipt.state, second.arguments["amount"], second.answers, project.calls) == ("counted", 5000, (), [])
    assert (second.id, second.digest) != (first.id, first.digest)
    await project.client.answer(second.id, "approve", by="boss")
    assert [ask.outcome for ask in (await project.result(run)).approvals] == ["edited", "approved"]
    assert [call["input"]["amount"] for call in project.calls] == [5000]


async def test_an_edit_voids_the_approvals_of_the_old_arguments(project):
    project.write("policy.json", gated(quorum=2))
    run = await project.start(chain(probe()), REFUND)
    first = await project.ask(run)
    await project.client.answer(first.id, "approve", by="Ana")

    second = (await project.client.answer(first.id, "approve", by="Bo", value={**REFUND, "amount": 900})).ask

    assert ([answer.by for answer in second.answers], project.calls) == (["Bo"], [])
    assert (await project.client.answer(second.id, "approve", by="Bo")).state == "refused"
    assert (await project.client.answer(second.id, "approve", by="Ana")).state == "applied"
    await project.result(run)
    assert [call["input"]["amount"] for call in project.calls] == [900]


async def test_a_policy_that_does_not_load_stops_the_run_from_starting(project):
    project.write("policy.json", {"rules": [{"tools": "probe", "acton": "deny"}]})

    with pytest.raises(InvalidChainError, match=r'policy\.json:1:\d+.*"action"'):
        await project.client.start(chain(probe()), id=project.queue)
    assert project.queue not in [run.id for run in await project.client.runs(limit=1000)]


async def test_the_workers_policy_holds_even_for_a_client_that_has_none(project):
    run = await project.client.start(chain(probe()))
    project.write("policy.json", {"default_action": "deny"})
    await project.work()

    assert "denied" in (await project.result(run)).error
    assert project.calls == []
