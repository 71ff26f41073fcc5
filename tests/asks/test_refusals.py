"""A refusal stops the run unless the author wrote where it goes, and what was approved is what runs."""

import pytest

from chainwright.schemas import RefusedError
from support.lab import agent, calls, chain, gated, path_of, probe, reply_of, task, when
from support.trees import call, each

AMOUNT = {"with": {"amount": "{{.input.amount}}"}}


def review(**fields):
    return task("review", "approval", **fields)


async def answered(lab, definition, action, given="hello", **answer):
    run = await lab.start(definition, given)
    await lab.client.answer((await lab.ask(run)).id, action, **answer)
    return await lab.result(run)


async def test_a_rejected_call_blocks_the_run_with_who_and_why(lab):
    lab.write("policy.json", gated())
    definition = chain(probe(goto="tell"), task("tell", prompt_template="Your refund has been paid"))
    record = await answered(lab, definition, "reject", by="Ana", reason="too much")

    assert (record.status, record.error_kind, record.output, lab.calls) == ("BLOCKED", "blocked", None, [])
    assert record.error == 'task "probe": The call of probe.work was not made: it was rejected by Ana: too much'


@pytest.mark.parametrize("goto", [None, "end", "probe"])
async def test_a_rejection_that_would_go_the_way_of_an_approval_blocks_the_run(lab, goto):
    record = await answered(lab, chain(review(goto=goto), probe()), "reject", by="Ana", reason="no")

    assert (record.status, record.error, lab.calls) == ("BLOCKED", 'task "review": it was rejected by Ana: no', [])


@pytest.mark.parametrize(("handler", "why"), [("approval", "nobody approved"), ("ask", "nobody answered")])
async def test_an_expiry_that_the_author_has_not_routed_blocks_the_run(lab, handler, why):
    branches = [when("equals", "rejected", "end")] if handler == "approval" else []
    waits = task("wait", handler, "probe", branches, **{handler: {"expires": "100ms"}})
    record = await lab.run(chain(waits, probe()))

    assert (record.status, why in record.error, lab.calls) == ("BLOCKED", True, [])


async def test_a_rejection_goes_where_the_author_wrote(lab):
    definition = chain(review(branches=[when("equals", "approved", "probe")], goto="end"), probe())
    record = await answered(lab, definition, "reject")

    assert (record.status, path_of(record), lab.calls) == ("COMPLETED", [("review", 0, "rejected")], [])


async def test_a_retry_asks_again_after_a_rejection_but_not_after_a_denial_by_the_policy(lab):
    record = await answered(lab, chain(probe("first", goto="review"), review(goto="probe"), probe()), "reject")
    await lab.client.retry(record.id)
    await lab.client.answer((await lab.ask(record.id, after=record.approvals[0])).id, "approve")
    assert ((await lab.result(record.id)).status, len(lab.calls)) == ("COMPLETED", 2)

    lab.write("policy.json", {"default_action": "deny"})
    with pytest.raises(RefusedError, match="in the same way"):
        await lab.client.retry((await lab.run(chain(probe()))).id)


async def test_a_childs_refusal_is_no_failure_for_its_parent_to_retry_or_handle(lab):
    lab.write("workflows/leaf.json", chain(review()))
    calling = call("leaf", retry_on_failure=1, on_failure="other")
    record = await answered(lab, chain(calling, task("other")), "reject", by="Ana")
    assert (record.status, len(record.steps), "rejected by Ana" in record.error) == ("BLOCKED", 1, True)

    calling["transition"]["on_denied"] = "other"
    record = await answered(lab, chain(calling, task("other")), "reject", by="Ana")
    assert (record.status, record.steps[0].eval, "rejected by Ana" in record.output) == ("COMPLETED", "denied", True)


async def test_a_map_that_collects_errors_collects_a_refusal(lab):
    lab.write("workflows/leaf.json", chain(review()))
    record = await answered(lab, chain(each("leaf", errors="collect")), "reject", ["a"], by="Ana")

    assert (record.steps[0].eval, "rejected by Ana" in record.output[0]["error"]) == ("partial", True)


async def test_a_models_call_that_was_refused_is_among_the_warnings(lab):
    lab.write("policy.json", gated())
    lab.model.script(calls({}), {"content": "Paid."})
    record = await answered(lab, agent(), "reject", by="Ana")

    assert reply_of(record) == "Paid."
    assert record.warnings == ("The call of probe.work was not made: it was rejected by Ana",)


async def test_an_edit_that_would_not_be_paid_is_refused_and_the_ask_stays_open(lab):
    run = await lab.start(chain(review(goto="probe", **AMOUNT), probe(**AMOUNT)), {"amount": 4800})
    ask = await lab.ask(run)

    receipt = await lab.client.answer(ask.id, "approve", value={"amount": 480})

    assert (receipt.state, receipt.ask.outcome, lab.calls) == ("refused", None, [])
    assert 'task "probe" reads .input.amount' in receipt.message


async def test_a_reopened_ask_does_not_repeat_the_old_question_and_the_edit_is_what_runs(lab):
    asking = review(goto="probe", approval={"question": "Pay {{.input.amount}}?", "quorum": 2}, **AMOUNT)
    run = await lab.start(chain(asking, probe(**{"with": {"amount": "{{.review.amount}}"}})), {"amount": 4800})
    first = await lab.ask(run)

    second = (await lab.client.answer(first.id, "approve", by="Ana", value={"amount": 480})).ask
    await lab.client.answer(second.id, "approve", by="Ben")
    await lab.result(run)

    assert (first.question, second.question) == ("Pay 4800?", "This was edited by Ana\nApprove it as it is now?")
    assert [made["input"] for made in lab.calls] == [{"amount": 480}]


async def test_an_author_can_forbid_edits(lab):
    run = await lab.start(chain(review(approval={"editable": False})))
    ask = await lab.ask(run)

    receipt = await lab.client.answer(ask.id, "approve", value="other")

    assert (ask.editable, receipt.state, "cannot be edited" in receipt.message) == (False, "refused", True)
    await lab.client.answer(ask.id, "approve")
    assert (await lab.result(run)).output == "hello"


async def test_a_rejection_that_arrives_during_the_last_task_is_in_the_refusals(lab):
    run = await lab.start(chain(review(goto="probe"), probe(args={"until": "go"})))
    ask = await lab.ask(run)
    await lab.client.answer(ask.id, "approve")
    await lab.call(1)
    await lab.signal(run, {"ask": ask.id, "action": "reject", "by": "Ben"})
    assert (await lab.client.answer(ask.id, "reject", by="Cy")).state == "refused"
    lab.write("go", "")
    record = await lab.result(run)

    assert (record.status, len(record.refusals), ask.id in record.refusals[0]) == ("COMPLETED", 2, True)


async def test_an_edit_in_a_child_workflow_is_refused_if_its_parent_would_pay_the_earlier_value(lab):
    lab.write("workflows/leaf.json", chain(review()))
    states = []
    for source in ("input", "sub"):
        pay = probe(**{"with": {"amount": f"{{{{.{source}.amount}}}}"}})
        run = await lab.start(chain(call("leaf", goto="probe"), pay), {"amount": 4800})
        states.append((await lab.client.answer((await lab.ask(run)).id, "approve", value={"amount": 480})).state)
    await lab.result(run)

    assert (states, [made["input"] for made in lab.calls]) == (["refused", "applied"], [{"amount": 480}])


async def test_on_denied_holds_for_a_map_that_collects_errors_too(lab):
    lab.write("workflows/leaf.json", chain(review()))
    mapping = each("leaf", errors="collect", goto="paid")
    mapping["transition"]["on_denied"] = "end"
    record = await answered(lab, chain(mapping, task("paid")), "reject", ["a"], by="Ana")

    assert (path_of(record), "rejected by Ana" in record.output) == ([("each", 0, "denied")], True)
