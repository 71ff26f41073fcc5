"""Temporal's Reset replays a run from an earlier point. What the run has already done is not done again."""

import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType, ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from support.lab import PROBE, after, agent, calls, chain, gated, path_of, probe, reply_of, task, until, when
from support.vouching import vouch

pytestmark = pytest.mark.long


def points(history):
    """The events that a Reset can go back to."""
    return [each.event_id for each in history.events if each.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED]


async def reset(lab, history, point, *, signals=True):
    client = await lab.temporal()
    execution = history.events[0].workflow_execution_started_event_attributes.original_execution_run_id
    request = ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=history.workflow_id, run_id=execution),
        workflow_task_finish_event_id=point,
        request_id=str(uuid.uuid4()),
        reset_reapply_exclude_types=[] if signals else [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL],
    )
    assert (await client.workflow_service.reset_workflow_execution(request)).run_id != execution


def loop(times, **fields):
    return chain(probe("pay", branches=[after("pay->pay", times - 1, "end")], goto="pay", **fields))


def sign_then_pay():
    return chain(task("sign", "approval", branches=[when("equals", "approved", "pay")], goto="end"), probe("pay"))


async def answered(lab, definition, action="approve", **fields):
    """A finished run that had one ask: the ask, the record and the history."""
    run = await lab.start(definition, {"amount": 500})
    ask = await lab.ask(run)
    await lab.client.answer(ask.id, action, by="Ana", **fields)
    record = await lab.result(run)
    (history,) = await lab.histories(run)
    return ask, record, history


async def test_a_reset_to_any_point_repeats_no_call_and_shows_each_step_once(lab):
    lab.model.script(calls({"give": "a"}, {"give": "b"}), {"content": "Done."})
    first = await lab.run(agent())
    (history,) = await lab.histories(first.id)

    assert len(points(history)) >= 5
    for point in points(history):
        await reset(lab, history, point)
        again = await lab.result(first.id)
        assert (reply_of(again), path_of(again), again.usage) == ("Done.", path_of(first), first.usage)
        assert (len(lab.model.requests), len(lab.calls)) == (2, 2)
    assert [run.id for run in await lab.client.runs(limit=1_000)].count(first.id) == 1


async def test_a_reset_of_any_execution_of_a_continued_run_repeats_no_call(lab):
    lab.configure(history_events=20)
    first = await lab.run(loop(8))
    histories = await lab.histories(first.id)

    assert len(histories) >= 3
    for history in (histories[-1], histories[1], histories[0]):
        await reset(lab, history, points(history)[0])
        again = await lab.result(first.id)
        assert (again.status, path_of(again), len(lab.calls)) == ("COMPLETED", path_of(first), 8)


@pytest.mark.parametrize("signals", [True, False])
async def test_an_approved_call_is_not_made_again(lab, signals):
    lab.write("policy.json", gated())
    _, first, history = await answered(lab, chain(probe()), value={"give": "edited"})

    await reset(lab, history, points(history)[0], signals=signals)
    again = await lab.result(first.id)

    assert (again.output, path_of(again), len(lab.calls)) == ("edited", path_of(first), 1)


@pytest.mark.parametrize(("action", "outcome", "made"), [("approve", "approved", 1), ("reject", "rejected", 0)])
async def test_a_reapplied_answer_counts_for_the_ask_that_opens_at_the_reset_point(lab, action, outcome, made):
    lab.write("policy.json", gated())
    ask, first, history = await answered(lab, chain(probe()), action)
    signal = next(each for each in history.events if each.HasField("workflow_execution_signaled_event_attributes"))

    await reset(lab, history, max(point for point in points(history) if point < signal.event_id))
    again = await lab.result(first.id)

    assert [(each.id, each.outcome, each.answers[0].by) for each in again.approvals] == [(ask.id, outcome, "Ana")]
    assert (path_of(again), len(lab.calls)) == (path_of(first), made)


@pytest.mark.parametrize("signals", [True, False])
async def test_after_a_reset_to_the_start_an_approval_task_asks_again_and_its_call_is_not_repeated(lab, signals):
    ask, first, history = await answered(lab, sign_then_pay())

    await reset(lab, history, points(history)[0], signals=signals)
    assert (await lab.ask(first.id)).id == ask.id
    assert len((await lab.client.status(first.id)).refusals) == signals
    await lab.client.answer(ask.id, "approve", by="Bo")
    again = await lab.result(first.id)

    assert [answer.by for each in again.approvals for answer in each.answers] == ["Bo"]
    assert (path_of(again), len(lab.calls)) == (path_of(first), 1)


async def test_a_reset_without_signals_lets_a_rejected_call_be_approved(lab):
    lab.write("policy.json", gated())
    _, first, history = await answered(lab, chain(probe()), "reject")

    await reset(lab, history, points(history)[0], signals=False)
    ask = await lab.ask(first.id)
    assert lab.calls == []
    await lab.client.answer(ask.id, "approve")

    assert ((await lab.result(first.id)).output, len(lab.calls)) == ("done", 1)


@pytest.mark.parametrize("definition", [loop(2, input_var="input"), agent()], ids=["in a loop", "in one reply"])
async def test_the_approval_of_one_call_does_not_pass_to_its_twin_after_a_reset(lab, definition):
    lab.write("policy.json", gated())
    lab.model.script(calls({"amount": 5}, {"amount": 5}))
    run = await lab.start(definition)
    spent = await lab.ask(run)
    await lab.client.answer(spent.id, "approve")
    await lab.ask(run, after=spent)
    (history,) = await lab.histories(run)

    await reset(lab, history, points(history)[0], signals=False)
    assert (await lab.ask(run)).id != spent.id
    await lab.signal(run, {"ask": spent.id, "action": "approve", "digest": spent.digest})

    async def refusals():
        return (await lab.client.status(run)).refusals

    assert "over or unknown" in (await until(refusals, "a refusal"))[-1]
    assert len(lab.calls) == 1


@pytest.mark.parametrize(("action", "output", "made"), [("done", "by hand", 1), ("retry", "done", 2)])
async def test_a_side_effect_with_other_arguments_after_a_reset_asks_an_operator(lab, action, output, made):
    first = await lab.run(chain(probe(**{"with": {"ticket": "{{uuidv4}}"}})))
    (history,) = await lab.histories(first.id)

    await reset(lab, history, points(history)[0])
    ask = await lab.ask(first.id)

    assert (ask.kind, len(lab.calls)) == ("unknown_outcome", 1)
    assert "before a Reset" in ask.question
    assert ask.arguments != lab.calls[0]["input"]
    await lab.client.answer(ask.id, action, value=output if action == "done" else None)
    assert (await lab.result(first.id)).output == output
    assert len({call["key"] for call in lab.calls}) == len(lab.calls) == made


async def test_a_reset_during_a_side_effect_waits_for_its_result(lab):
    run = await lab.start(chain(probe()), {"until": "go"})
    await lab.call(1)
    (history,) = await lab.histories(run)
    handle = (await lab.temporal()).get_workflow_handle(run)

    async def started_again():
        return any(
            each.HasField("last_started_time") for each in (await handle.describe()).raw_description.pending_activities
        )

    await reset(lab, history, points(history)[0])
    await until(started_again, "the new execution's activity")
    lab.write("go", "")
    record = await lab.result(run)

    assert (record.output, record.approvals, len(lab.calls)) == ("done", (), 1)


async def test_an_attempt_whose_tools_file_did_not_load_does_not_make_the_call_after_a_reset(lab):
    lab.write("tools/probe.py", "import not_installed")
    run = await lab.start(chain(probe(), on_error="pause"))
    ask = await lab.ask(run)
    lab.write("tools/probe.py", PROBE)
    await lab.client.answer(ask.id, "retry")
    await lab.result(run)
    (history,) = await lab.histories(run)

    await reset(lab, history, points(history)[0], signals=False)
    await lab.client.answer((await lab.ask(run)).id, "retry")

    assert ((await lab.result(run)).output, len(lab.calls)) == ("done", 1)


async def test_a_reapplied_authenticated_answer_counts_only_if_its_ask_was_open_already(lab):
    run = await lab.start(chain(task("sign", "approval", approval={"question": "Go?", "authenticated": True})))
    await vouch(lab, await lab.ask(run), "Ana")
    await lab.result(run)
    (history,) = await lab.histories(run)
    signalled = next(each for each in history.events if each.HasField("workflow_execution_signaled_event_attributes"))
    opened = max(point for point in points(history) if point < signalled.event_id)

    await reset(lab, history, min(point for point in points(history) if point > signalled.event_id))
    assert (await lab.result(run)).approvals[0].outcome == "approved"
    await reset(lab, history, opened)

    async def refused():
        return (await lab.client.status(run)).refusals

    await until(refused)
    assert (await vouch(lab, await lab.ask(run), "Bo")).state == "applied"
