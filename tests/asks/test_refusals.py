"""A refusal blocks the run unless the chain routes it, and a call runs with the arguments that were approved."""

import pytest

from chainwright.schemas import RefusedError
from support.builders import agent, call, calls, chain, each, gated, path_of, probe, reply_of, task, when

AMOUNT = {"with": {"amount": "{{.input.amount}}"}}


def review(**fields):
    return task("review", "approval", **fields)


async def answered(project, definition, action, given="hello", **answer):
    run = await project.start(definition, given)
    await project.client.answer((await project.ask(run)).id, action, **answer)
    return await project.result(run)


async def test_a_rejected_call_blocks_the_run_with_who_and_why(project):
    project.write("policy.json", gated())
    definition = chain(probe(goto="tell"), task("tell", prompt_template="Your refund has been paid"))
    record = await answered(project, definition, "reject", by="Ana", reason="too much")

    assert (record.status, record.error_kind, record.output, project.calls) == ("BLOCKED", "blocked", None, [])
    assert record.error == 'task "probe": The call of probe.work was not made: it was rejected by Ana: too much'


@pytest.mark.parametrize("goto", [None, "end", "probe"])
async def test_a_rejection_that_would_go_the_way_of_an_approval_blocks_the_run(project, goto):
    record = await answered(project, chain(review(goto=goto), probe()), "reject", by="Ana", reason="no")

    assert (record.status, record.error, project.calls) == ("BLOCKED", 'task "review": it was rejected by Ana: no', [])


@pytest.mark.parametrize(("handler", "why"), [("approval", "nobody approved"), ("ask", "nobody answered")])
async def test_an_expiry_that_the_author_has_not_routed_blocks_the_run(project, handler, why):
    branches = [when("equals", "rejected", "end")] if handler == "approval" else []
    waits = task("wait", handler, "probe", branches, **{handler: {"expires": "100ms"}})
    record = await project.run(chain(waits, probe()))

    assert (record.status, why in record.error, project.calls) == ("BLOCKED", True, [])


async def test_a_rejection_goes_where_the_author_wrote(project):
    definition = chain(review(branches=[when("equals", "approved", "probe")], goto="end"), probe())
    record = await answered(project, definition, "reject")

    assert (record.status, path_of(record), project.calls) == ("COMPLETED", [("review", 0, "rejected")], [])


async def test_a_retry_asks_again_after_a_rejection_but_not_after_a_denial_by_the_policy(project):
    record = await answered(project, chain(probe("first", goto="review"), review(goto="probe"), probe()), "reject")
    await project.client.retry(record.id)
    await project.client.answer((await project.ask(record.id, after=record.approvals[0])).id, "approve")
    assert ((await project.result(record.id)).status, len(project.calls)) == ("COMPLETED", 2)

    project.write("policy.json", {"default_action": "deny"})
    with pytest.raises(RefusedError, match="in the same way"):
        await project.client.retry((await project.run(chain(probe()))).id)


async def test_a_childs_refusal_is_no_failure_for_its_parent_to_retry_or_handle(project):
    project.write("workflows/leaf.json", chain(review()))
    calling = call("leaf", retry_on_failure=1, on_failure="other")
    record = await answered(project, chain(calling, task("other")), "reject", by="Ana")
    assert (record.status, len(record.steps), "rejected by Ana" in record.error) == ("BLOCKED", 1, True)

    calling["transition"]["on_denied"] = "other"
    record = await answered(project, chain(calling, task("other")), "reject", by="Ana")
    assert (record.status, record.steps[0].eval, "rejected by Ana" in record.output) == ("COMPLETED", "denied", True)


async def test_a_map_that_collects_errors_collects_a_refusal(project):
    project.write("workflows/leaf.json", chain(review()))
    record = await answered(project, chain(each("leaf", errors="collect")), "reject", ["a"], by="Ana")

    assert (record.steps[0].eval, "rejected by Ana" in record.output[0]["error"]) == ("partial", True)


async def test_a_models_call_that_was_refused_is_among_the_warnings(project):
    project.write("policy.json", gated())
    project.model.script(calls({}), {"content": "Paid."})
    record = await answered(project, agent(), "reject", by="Ana")

    assert reply_of(record) == "Paid."
    assert record.warnings == ("The call of probe.work was not made: it was rejected by Ana",)


async def test_an_edit_that_would_not_be_paid_is_refused_and_the_ask_stays_open(project):
    run = await project.start(chain(review(goto="probe", **AMOUNT), probe(**AMOUNT)), {"amount": 4800})
    ask = await project.ask(run)

    receipt = await project.client.answer(ask.id, "approve", value={"amount": 480})

    assert (receipt.state, receipt.ask.outcome, project.calls) == ("refused", None, [])
    assert 'task "probe" reads .input.amount' in receipt.message


async def test_a_reopened_ask_does_not_repeat_the_old_question_and_the_edit_is_what_runs(project):
    asking = review(goto="probe", approval={"question": "Pay {{.input.amount}}?", "quorum": 2}, **AMOUNT)
    run = await project.start(chain(asking, probe(**{"with": {"amount": "{{.review.amount}}"}})), {"amount": 4800})
    first = await project.ask(run)

    second = (await project.client.answer(first.id, "approve", by="Ana", value={"amount": 480})).ask
    await project.client.answer(second.id, "approve", by="Ben")
    await project.result(run)

    assert (first.question, second.question) == ("Pay 4800?", "This was edited by Ana\nApprove it as it is now?")
    assert [made["input"] for made in project.calls] == [{"amount": 480}]


async def test_an_author_can_forbid_edits(project):
    run = await project.start(chain(review(approval={"editable": False})))
    ask = await project.ask(run)

    receipt = await project.client.answer(ask.id, "approve", value="other")

    assert (ask.editable, receipt.state, "cannot be edited" in receipt.message) == (False, "refused", True)
    await project.client.answer(ask.id, "approve")
    assert (await project.result(run)).output == "hello"


async def test_a_rejection_that_arrives_during_the_last_task_is_in_the_refusals(project):
    run = await project.start(chain(review(goto="probe"), probe(args={"until": "go"})))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "approve")
    await project.call(1)
    await project.signal(run, {"ask": ask.id, "action": "reject", "by": "Ben"})
    assert (await project.client.answer(ask.id, "reject", by="Cy")).state == "refused"
    project.write("go", "")
    record = await project.result(run)

    assert (record.status, len(record.refusals), ask.id in record.refusals[0]) == ("COMPLETED", 2, True)


async def test_an_edit_in_a_child_workflow_is_refused_if_its_parent_would_pay_the_earlier_value(project):
    project.write("workflows/leaf.json", chain(review()))
    states = []
    for source in ("input", "sub"):
        pay = probe(**{"with": {"amount": f"{{{{.{source}.amount}}}}"}})
        run = await project.start(chain(call("leaf", goto="probe"), pay), {"amount": 4800})
        states.append(
            (await project.client.answer((await project.ask(run)).id, "approve", value={"amount": 480})).state
        )
    await project.result(run)

    assert (states, [made["input"] for made in project.calls]) == (["refused", "applied"], [{"amount": 480}])


async def test_on_denied_holds_for_a_map_that_collects_errors_too(project):
    project.write("workflows/leaf.json", chain(review()))
    mapping = each("leaf", errors="collect", goto="paid")
    mapping["transition"]["on_denied"] = "end"
    record = await answered(project, chain(mapping, task("paid")), "reject", ["a"], by="Ana")

    assert (path_of(record), "rejected by Ana" in record.output) == ([("each", 0, "denied")], True)
