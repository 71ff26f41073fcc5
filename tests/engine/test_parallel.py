"""The `parallel` verb, whose branches are child workflows."""

import threading

import pytest

from chainwright.schemas import RefusedError
from chainwright.schemas.budget import Budget
from support.builders import chain, down, gated, work
from support.project import is_running, until
from support.settling import child_of, until_settling


def parallel(branches, id="both", **keys):  # noqa: A002
    return {"id": id, "parallel": branches, **keys}


def inputs(project):
    return [each["input"] for each in project.calls]


async def test_branches_run_at_once_on_the_earlier_variables_and_give_their_outputs_by_name(project):
    branches = {
        "lone": work(give="{{.before}} {{.input}} {{var:who}}", until="go"),
        "list": [{"id": "before", "set": "own"}, {"id": "last", **work(give="{{.before}}", until="go")}],
        "nested": {"parallel": {"given": {"set": "{{.previous_output}}"}}},
        "skipped": {"if": False, "fail": "never"},
    }
    first, last = {"id": "before", "set": "outer"}, {"id": "after", "set": ["{{.both}}", "{{.before}}"]}
    run = await project.start(chain(first, parallel(branches, **{"with": [1]}), last), vars={"who": "ana"})
    await project.call(2)
    project.write("go", "")

    record = await project.result(run)

    outputs = {"lone": "outer hello ana", "list": "own", "nested": {"given": [1]}, "skipped": [1]}
    assert (record.output, record.usage.tool_calls) == ([outputs, "outer"], 2), record.error


@pytest.mark.long
async def test_the_first_failure_stops_asks_and_reads_but_lets_a_side_effect_finish(project):
    branches = {
        "asks": {"approval": "May I?"},
        "reads": work("read", until="never"),
        "pays": [{"id": "pay", **work(until="go")}, {"id": "later", **work(give="later")}],
        "fails": work(until="now", fail="boom"),
    }
    run = await project.start(chain(parallel(branches)))
    await project.call(3)
    ask = await project.ask(run)
    pays = await child_of(project, run, ".pays-")
    project.write("now", "")
    await until_settling(project, pays)
    reading, paying = (next(each for each in project.calls if each["input"]["until"] == it) for it in ("never", "go"))

    await until(lambda: not is_running(reading["pid"]), "the read to be stopped")
    assert ((await project.result(ask.run_id)).status, is_running(paying["pid"])) == ("CANCELLED", True)
    project.write("go", "")

    record = await project.result(run)
    assert (record.error_kind, len(project.calls), record.usage.tool_calls) == ("task", 3, 2)
    assert 'branch "fails": in the run' in record.error
    with pytest.raises(RefusedError, match="is a branch; fork its parent"):
        await project.client.fork(ask.run_id, "asks")


async def test_a_further_attempt_and_a_retry_keep_the_branches_that_finished(project):
    branches = {"fine": work(give=1), "flaky": [{"id": "first", **work(give=2)}, {"id": "ask", "llm": "Well?"}]}
    project.model.respond = lambda _: {"error": {"status": 400, "message": "down"}}

    record = await project.run(chain(parallel(branches, retry_on_failure=1)))
    assert (record.status, len(project.model.requests)) == ("FAILED", 2)
    project.model.respond = lambda _: {"content": "well"}
    await project.client.retry(record.id)

    assert (await project.result(record.id)).output == {"fine": 1, "flaky": "well"}
    assert sorted(each["give"] for each in inputs(project)) == [1, 2]


async def test_one_budget_covers_all_branches_and_a_retry_goes_on(project):
    record = await project.run(chain(parallel({name: work(give=name) for name in "abc"})), budget=Budget(tool_calls=2))

    assert (record.error_kind, len(project.calls)) == ("budget", 2)
    await project.client.retry(record.id, budget=Budget(tool_calls=3))
    assert ((await project.result(record.id)).output, len(project.calls)) == ({name: name for name in "abc"}, 3)


async def test_a_branch_that_cannot_spend_a_budget_holds_up_no_other(project):
    project.write("workflows/inner.json", chain({"id": "work", **work(give="called")}))
    branches = {"reply": {"wait": "reply"}, "send": work(give="sent"), "more": {"call": "inner"}}
    run = await project.start(chain(parallel(branches)), budget=Budget(tool_calls=1, model_calls=1))

    async def paused():
        return (await project.client.status(run)).progress == "1 of 3 branches; 1 paused at the budget"

    await until(paused)
    await project.client.send_event("reply", "yes")

    assert ((await project.result(run)).error_kind, inputs(project)) == ("budget", [{"give": "sent"}])
    await project.client.retry(run, budget=Budget(tool_calls=2))
    assert (await project.result(run)).output == {"reply": "yes", "send": "sent", "more": "called"}


async def test_a_refusal_in_a_branch_goes_to_on_denied(project):
    project.write("policy.json", gated())
    run = await project.start(chain(parallel({"pay": work()}, on_denied="no", next="end"), {"id": "no", "set": "no"}))

    ask = await project.ask(run)
    await project.client.answer(ask.id, "reject")

    assert (ask.chain, ask.task, (await project.result(run)).output, project.calls) == ("test", "pay", "no", [])


@pytest.mark.long
async def test_a_failure_stops_branches_that_sleep_or_wait_and_a_retry_goes_on_with_them(project):
    branches = {
        "sleeps": {"sleep": "1h"},
        "waits": [{"id": name, "wait": {"event": "paid", "key": project.queue}} for name in ("one", "two")],
        "fails": {"llm": "Well?"},
    }
    project.model.script({**down(), "hold": (hold := threading.Event())}, {"content": "well"})
    run = await project.start(chain(parallel(branches)))
    await project.client.send_event("paid", 1, key=project.queue)

    async def both_wait():
        return {wait.task for wait in (await project.client.status(run)).waits} == {"sleeps", "two"}

    await until(both_wait)
    hold.set()
    assert (await project.result(run)).error_kind == "task"

    await project.client.retry(run)
    await until(both_wait)
    assert (await project.client.send_event("paid", 2, key=project.queue)).state in ("taken", "kept")

    async def only_sleeps():
        return (await project.client.status(run)).progress == "2 of 3 branches"

    await until(only_sleeps)
    await project.client.cancel(run)
    assert (await project.result(run)).status == "CANCELLED"
