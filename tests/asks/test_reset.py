"""Temporal's Reset replays a run from an earlier point. What the run has already done is not done again."""

import uuid
from unittest.mock import AsyncMock

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType, ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from chainwright.activities.definitions import Activities
from chainwright.activities.wrapper import ActivityWrapper
from support.builders import after, agent, calls, chain, gated, path_of, probe, reply_of, task, when
from support.project import PROBE, answer_authenticated, until

pytestmark = pytest.mark.long


@pytest.fixture
def busy_worker(monkeypatch):
    """Every tool call is an ordinary activity, so a history has a reset point after each."""
    monkeypatch.setattr(ActivityWrapper, "is_busy", True)
    monkeypatch.setattr(Activities, "_check_call", AsyncMock(return_value=None))


def reset_points(history):
    """Return the events that a Reset can go back to."""
    return [each.event_id for each in history.events if each.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED]


async def reset(project, history, point, *, signals=True):
    client = await project.temporal()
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


async def answered(project, definition, action="approve", **fields):
    """Finish a run that has one ask, and return the ask, the record and the history."""
    run = await project.start(definition, {"amount": 500})
    ask = await project.ask(run)
    await project.client.answer(ask.id, action, by="Ana", **fields)
    record = await project.result(run)
    (history,) = await project.histories(run)
    return ask, record, history


@pytest.mark.parametrize(("is_busy", "points"), [(True, 5), (False, 3)], ids=["ordinary calls", "quick calls"])
async def test_a_reset_to_any_point_repeats_no_call_and_shows_each_step_once(project, monkeypatch, is_busy, points):
    monkeypatch.setattr(ActivityWrapper, "is_busy", is_busy)
    project.model.script(calls({"give": "a"}, {"give": "b"}), {"content": "Done."})
    first = await project.run(agent())
    (history,) = await project.histories(first.id)

    assert len(reset_points(history)) >= points
    for point in reset_points(history):
        await reset(project, history, point)
        again = await project.result(first.id)
        assert (reply_of(again), path_of(again), again.usage) == ("Done.", path_of(first), first.usage)
        assert (len(project.model.requests), len(project.calls)) == (2, 2)
    assert [run.id for run in await project.client.runs(limit=1_000)].count(first.id) == 1


async def test_a_reset_of_any_execution_of_a_continued_run_repeats_no_call(project, busy_worker):
    project.configure(history_events=20)
    first = await project.run(loop(8))
    histories = await project.histories(first.id)

    assert len(histories) >= 3
    for history in (histories[-1], histories[1], histories[0]):
        await reset(project, history, reset_points(history)[0])
        again = await project.result(first.id)
        assert (again.status, path_of(again), len(project.calls)) == ("COMPLETED", path_of(first), 8)


@pytest.mark.parametrize("signals", [True, False])
async def test_an_approved_call_is_not_made_again(project, signals):
    project.write("policy.json", gated())
    _, first, history = await answered(project, chain(probe()), value={"give": "edited"})

    await reset(project, history, reset_points(history)[0], signals=signals)
    again = await project.result(first.id)

    assert (again.output, path_of(again), len(project.calls)) == ("edited", path_of(first), 1)


@pytest.mark.parametrize(("action", "outcome", "made"), [("approve", "approved", 1), ("reject", "rejected", 0)])
async def test_a_reapplied_answer_counts_for_the_ask_that_opens_at_the_reset_point(
    project, busy_worker, action, outcome, made
):
    project.write("policy.json", gated())
    ask, first, history = await answered(project, chain(probe()), action)
    signal = next(each for each in history.events if each.HasField("workflow_execution_signaled_event_attributes"))

    await reset(project, history, max(point for point in reset_points(history) if point < signal.event_id))
    again = await project.result(first.id)

    assert [(each.id, each.outcome, each.answers[0].by) for each in again.approvals] == [(ask.id, outcome, "Ana")]
    assert (path_of(again), len(project.calls)) == (path_of(first), made)


async def test_a_rejected_call_is_asked_about_again_after_a_reset_to_its_check(project):
    project.write("policy.json", gated())
    _, first, history = await answered(project, chain(probe()), "reject")

    await reset(project, history, reset_points(history)[0])
    await project.client.answer((await project.ask(first.id)).id, "approve")

    assert ((await project.result(first.id)).status, len(project.calls)) == ("COMPLETED", 1)


@pytest.mark.parametrize("signals", [True, False])
async def test_after_a_reset_to_the_start_an_approval_task_asks_again_and_its_call_is_not_repeated(project, signals):
    ask, first, history = await answered(project, sign_then_pay())

    await reset(project, history, reset_points(history)[0], signals=signals)
    assert (await project.ask(first.id)).id == ask.id
    assert len((await project.client.status(first.id)).refusals) == signals
    await project.client.answer(ask.id, "approve", by="Bo")
    again = await project.result(first.id)

    assert [answer.by for each in again.approvals for answer in each.answers] == ["Bo"]
    assert (path_of(again), len(project.calls)) == (path_of(first), 1)


async def test_a_reapplied_answer_is_refused_if_a_quick_call_has_to_open_its_ask_again(project):
    project.write("policy.json", gated())
    ask, first, history = await answered(project, chain(probe()), "reject")

    await reset(project, history, reset_points(history)[0])

    assert (await project.ask(first.id)).id == ask.id
    assert (len((await project.client.status(first.id)).refusals), project.calls) == (1, [])


async def test_a_reset_without_signals_lets_a_rejected_call_be_approved(project):
    project.write("policy.json", gated())
    _, first, history = await answered(project, chain(probe()), "reject")

    await reset(project, history, reset_points(history)[0], signals=False)
    ask = await project.ask(first.id)
    assert project.calls == []
    await project.client.answer(ask.id, "approve")

    assert ((await project.result(first.id)).output, len(project.calls)) == ("done", 1)


@pytest.mark.parametrize("definition", [loop(2, input_var="input"), agent()], ids=["in a loop", "in one reply"])
async def test_the_approval_of_one_call_does_not_pass_to_an_identical_call_after_a_reset(project, definition):
    project.write("policy.json", gated())
    project.model.script(calls({"amount": 5}, {"amount": 5}))
    run = await project.start(definition)
    spent = await project.ask(run)
    await project.client.answer(spent.id, "approve")
    await project.ask(run, after=spent)
    (history,) = await project.histories(run)

    await reset(project, history, reset_points(history)[0], signals=False)
    assert (await project.ask(run)).id != spent.id
    await project.signal(run, {"ask": spent.id, "action": "approve", "digest": spent.digest})

    async def refusals():
        return (await project.client.status(run)).refusals

    assert "over or unknown" in (await until(refusals, "a refusal"))[-1]
    assert len(project.calls) == 1


@pytest.mark.parametrize(("action", "output", "made"), [("done", "by hand", 1), ("retry", "done", 2)])
async def test_a_side_effect_with_other_arguments_after_a_reset_asks_an_operator(project, action, output, made):
    first = await project.run(chain(probe(**{"with": {"ticket": "{{uuidv4}}"}})))
    (history,) = await project.histories(first.id)

    await reset(project, history, reset_points(history)[0])
    ask = await project.ask(first.id)

    assert (ask.kind, len(project.calls)) == ("unknown_outcome", 1)
    assert "before a Reset" in ask.question
    assert ask.arguments != project.calls[0]["input"]
    await project.client.answer(ask.id, action, value=output if action == "done" else None)
    assert (await project.result(first.id)).output == output
    assert len({call["key"] for call in project.calls}) == len(project.calls) == made


async def test_a_reset_during_a_side_effect_waits_for_its_result(project):
    run = await project.start(chain(probe()), {"until": "go"})
    await project.slow_call(run)
    (history,) = await project.histories(run)
    handle = (await project.temporal()).get_workflow_handle(run)

    async def started_again():
        return any(
            each.HasField("last_started_time") for each in (await handle.describe()).raw_description.pending_activities
        )

    await reset(project, history, reset_points(history)[0])
    await until(started_again, "the new execution's activity")
    project.write("go", "")
    record = await project.result(run)

    assert (record.output, record.approvals, len(project.calls)) == ("done", (), 1)


async def test_an_attempt_whose_tools_file_did_not_load_does_not_make_the_call_after_a_reset(project):
    project.write("tools/probe.py", "import not_installed")
    run = await project.start(chain(probe(), on_error="pause"))
    ask = await project.ask(run)
    project.write("tools/probe.py", PROBE)
    await project.client.answer(ask.id, "retry")
    await project.result(run)
    (history,) = await project.histories(run)

    await reset(project, history, reset_points(history)[0], signals=False)
    await project.client.answer((await project.ask(run)).id, "retry")

    assert ((await project.result(run)).output, len(project.calls)) == ("done", 1)


async def test_a_reapplied_authenticated_answer_counts_only_if_its_ask_was_open_already(project):
    run = await project.start(chain(task("sign", "approval", approval={"question": "Go?", "authenticated": True})))
    await answer_authenticated(project, await project.ask(run), "Ana")
    await project.result(run)
    (history,) = await project.histories(run)
    signalled = next(each for each in history.events if each.HasField("workflow_execution_signaled_event_attributes"))
    opened = max(point for point in reset_points(history) if point < signalled.event_id)

    await reset(project, history, min(point for point in reset_points(history) if point > signalled.event_id))
    assert (await project.result(run)).approvals[0].outcome == "approved"
    await reset(project, history, opened)

    async def refused():
        return (await project.client.status(run)).refusals

    await until(refused)
    assert (await answer_authenticated(project, await project.ask(run), "Bo")).state == "applied"


@pytest.mark.parametrize(("second", "replies"), [("French", 1), ("German", 2)])
async def test_after_a_reset_a_reply_is_reused_only_if_its_system_message_reads_the_same(project, second, replies):
    project.model.respond = lambda request: {"content": request.body["messages"][0]["content"]}
    definition = chain(
        {"id": "language", "ask": "Which language?"},
        {"id": "greet", "llm": "Say hello.", "system": "Write {{.language}}. {{uuidv4}}"},
    )
    _, first, history = await answered(project, definition, "answer", value="French")

    await reset(project, history, reset_points(history)[0], signals=False)
    ask = await project.ask(first.id)
    await project.client.answer(ask.id, "answer", value=second, by="Ana")

    assert (await project.result(first.id)).output.startswith(f"Write {second}.")
    assert len(project.model.requests) == replies
