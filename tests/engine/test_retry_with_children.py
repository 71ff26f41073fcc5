"""Retrying a run that has child workflows."""

import logging

import pytest
from temporalio import activity

from chainwright.activities import children
from chainwright.activities.errors import WorkerNotReadyError
from chainwright.schemas import Budget, RefusedError
from support.builders import call, chain, chat, costing, down, each, outputs, probe, said, task, when
from support.simulations import COOLING, request


async def retry_and_wait(project, run, **options):
    await project.client.retry(run, **options)
    return await project.result(run)


def checked(*first):
    """Return a child workflow that raises an error unless the model says "good"."""
    judge = task("judge", "route", branches=[when("equals", "good", "end"), when("equals", "bad", "stop")])
    return chain(*first, judge, task("stop", "raise_error"))


async def test_an_item_that_raised_an_error_starts_again_if_it_made_no_side_effect(project):
    project.write("workflows/leaf.json", checked(probe(tool="read", goto="judge")))
    project.model.script({"content": "good"}, {"content": "bad"}, {"content": "good"})
    run = (await project.run(chain(each("leaf", concurrency=1, errors="collect")), ["a", "b"])).id

    record = await retry_and_wait(project, run)

    assert (record.steps[-1].eval, [each["input"] for each in project.calls]) == ("ok", ["a", "b", "b"])
    assert record.usage.model_calls == len(project.model.requests) == 3


async def test_an_item_that_made_a_side_effect_does_not_and_what_follows_is_not_repeated_for_nothing(project):
    project.write("workflows/leaf.json", checked(probe(goto="judge")))
    project.model.script({"content": "bad"})
    run = (await project.run(chain(each("leaf", errors="collect", goto="send"), probe("send", "read")), ["a"])).id

    with pytest.raises(RefusedError, match=rf"{run}\.0-\w+.* would fail in the same way"):
        await project.client.retry(run)
    assert len(project.calls) == 2


async def test_a_child_does_not_go_back_over_its_side_effects(project):
    tasks = (chat(on_failure="tell"), probe("tell", goto="stop"), task("stop", "raise_error"))
    project.write("workflows/leaf.json", chain(*tasks))
    project.write("workflows/middle.json", chain(call("leaf")))
    project.model.respond = lambda _: down()
    run = (await project.run(chain(each("middle", errors="collect")), ["a", "b"])).id

    with pytest.raises(RefusedError, match="would fail in the same way"):
        await project.client.retry(run)
    assert len(project.calls) == 2


async def test_going_back_to_a_failed_call_does_not_name_the_side_effects_that_it_keeps(project, caplog):
    project.write("workflows/leaf.json", chain(probe(goto="chat"), chat()))
    project.model.script(down(), {"content": "fine"})
    run = (await project.run(chain(call("leaf", on_failure="stop"), task("stop", "raise_error")))).id

    assert ((await retry_and_wait(project, run)).status, len(project.calls)) == ("COMPLETED", 1)
    assert not [each for each in caplog.records if each.name == "chainwright" and each.levelno >= logging.WARNING]


async def test_a_retry_of_a_retry_of_nested_maps_runs_only_what_still_fails(project):
    bad = {"b", "c"}
    project.model.respond = lambda request: down() if said(request) in bad else {"content": "ok"}
    project.write("workflows/leaf.json", chain(probe(goto="chat"), chat(input_var="input")))
    project.write("workflows/row.json", chain(each("leaf", concurrency=1)))
    run = (await project.run(chain(each("row", errors="collect")), [["a", "b"], ["c", "d"]])).id

    for fixed in "bc":
        bad.remove(fixed)
        record = await retry_and_wait(project, run)

    assert (record.steps[-1].eval, sorted(each["input"] for each in project.calls)) == ("ok", list("abcd"))
    assert sorted(map(said, project.model.requests)) == list("abbcccd")
    assert (record.usage.model_calls, record.usage.tool_calls) == (7, 4)


async def test_a_cancelled_simulation_task_is_run_again(project):
    given = request(COOLING, approval_requirements=["go"])
    run = await project.start(chain(task("sim", "simulate")), given)
    await project.ask(run)
    await project.client.cancel(run)
    await project.result(run)

    await project.client.retry(run)

    await project.client.answer((await project.ask(run)).id, "approve")
    assert (await project.result(run)).output["status"] == "COMPLETED"


async def test_a_cost_limit_that_a_child_cannot_keep_is_refused_before_it_resumes(project):
    project.write("workflows/leaf.json", chain(chat()))
    project.model.respond = lambda _: costing(100)
    run = (await project.run(chain(each("leaf", errors="collect")), ["a", "b"], budget=Budget(model_calls=1))).id

    record = await retry_and_wait(project, run, budget=Budget(model_calls=9, cost=5))

    assert (record.error_kind, 'no price is known for "scripted/main"' in record.error) == ("setup", True)


@pytest.mark.parametrize("late", [False, True])
async def test_a_cancel_as_children_start_ends_them_and_fails_no_item(project, monkeypatch, late):
    project.write("workflows/leaf.json", chain(probe(tool="read", args={"until": "go"})))
    prepare, tries = children.prepare_starts, []

    async def cancelled_meanwhile(*arguments):
        tries.append(None)
        # As an ordinary activity, which it is from the second try on, it can finish in spite of the cancel.
        if late and len(tries) == 1:
            raise WorkerNotReadyError("not yet")
        monkeypatch.undo()
        starts = await prepare(*arguments)
        await project.client.cancel(activity.info().workflow_id)
        return starts

    monkeypatch.setattr(children, "prepare_starts", cancelled_meanwhile)
    record = await project.run(chain(each("leaf", errors="collect")), ["a", "b"])
    assert record.status == "CANCELLED"
    project.write("go", "")

    assert outputs(await retry_and_wait(project, record.id)) == ["done", "done"]


@pytest.mark.parametrize("undone_by", ["the parent", "the child"])
async def test_a_retry_does_not_pay_in_a_child_for_a_booking_that_an_idempotent_tool_has_undone(project, undone_by):
    undo = probe("unbook", "read", goto="stop"), task("stop", "raise_error", prompt_template="not paid")
    if undone_by == "the child":
        project.write("workflows/pay.json", chain(probe("pay", args={"fail": "no"}, on_failure="unbook"), *undo))
        definition = chain(probe("book", goto="sub"), call("pay"))
    else:
        project.write("workflows/pay.json", chain(probe("pay", args={"fail": "no"})))
        definition = chain(
            probe("book", goto="each"), each("pay", errors="collect", goto="unbook", **{"with": [1]}), *undo
        )
    run = (await project.run(definition)).id

    with pytest.raises(RefusedError):
        await project.client.retry(run)
    assert len(project.calls) == 3
