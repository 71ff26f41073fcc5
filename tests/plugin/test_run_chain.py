"""`run_chain`: outputs, errors and cancels, and its runs in `retry` and `gc`."""

import pytest
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import CancelledError

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.store import Store
from chainwright.schemas import Status
from chainwright.starter.gc.collect import collect_garbage
from support.project import until
from support.simulations import add_rig, request

ECHO = {"id": "echo", "set": "{{.input}}"}
REVIEW = {"id": "review", "approval": "Go on?"}


def probe(name="work", **given):
    return {"id": name, "tool": "probe.work", "with": given}


async def test_it_returns_a_stored_output_itself_and_the_run_is_listed(app, project):
    app.chain({"id": "echo", "set": {"text": "{{.input}}", "team": "{{var:team}}"}})
    caller = await app.call("long " * 1000, vars={"team": "blue"}, labels={"queue": project.queue})

    assert await caller.result() == {"text": "long " * 1000, "team": "blue"}
    (run,) = await until(lambda: project.client.runs(labels={"queue": project.queue}))
    assert run.id.startswith(f"{caller.id}.")


async def test_it_takes_and_returns_a_model(app):
    app.chain(ECHO)

    assert await (await app.start("Typed", "flow")).result() == "A-17 2027-02-01"


@pytest.mark.long
async def test_it_returns_the_outputs_of_a_simulation_task(app, project):
    add_rig(project)
    project.write("workflows/flow.json", request())

    outputs = await app.run({}, id=project.queue)

    record = await project.result(project.queue)
    assert (record.status, outputs) == (Status.COMPLETED, record.output)
    assert outputs


async def test_an_uncaught_error_fails_the_workflow_with_its_type(app):
    app.chain({"id": "wrong", "set": {"number": "A-17", "due": "soon"}})

    with pytest.raises(WorkflowFailureError) as raised:
        await (await app.start("Typed", "flow")).result()

    assert raised.value.cause.type == "ChainOutputError"
    assert "is COMPLETED, but its output does not fit result_type: due: " in raised.value.cause.message


async def test_an_output_too_large_for_a_payload_stays_readable(app, project):
    app.chain(probe(bytes=3_000_000))

    error = await app.run()

    assert (error["error"], "takes 3,000,002 bytes" in error["message"]) == ("ChainOutputError", True)
    assert len((await project.client.result(error["run_id"])).output) == 3_000_000


async def test_an_input_too_large_for_a_payload_is_refused(app):
    with pytest.raises(WorkflowFailureError) as raised:
        await (await app.start("Oversized")).result()

    assert (raised.value.cause.type, "the input takes" in raised.value.cause.message) == ("ChainRefusedError", True)


async def test_bad_arguments_are_refused_and_start_nothing(app, project):
    app.chain(probe(), input={"type": "string"})
    project.write("outside.json", {"id": "outside", "tasks": [probe()]})
    project.write("workflows/broken.yaml", "id: broken\ntasks: [{id: a, sett: 1}]")
    cases = {
        'did you mean "flow"?': {"chain": "flwo"},
        "there is no chain": {"chain": str(project.root / "outside.json")},
        "broken.yaml:2": {"chain": "broken"},
        "does not fit the input schema": {"input": 5},
        "vars.n: Input should be a valid string": {"vars": {"n": 1}},
        "cannot be a label's key": {"labels": {"a b": "c"}},
        "a run's id is printable text": {"id": "x" * 5000},
    }

    for message, arguments in cases.items():
        error = await app.run(**arguments)
        assert (error["error"], message in error["message"]) == ("ChainRefusedError", True), error
    assert project.calls == []


async def test_a_failed_run_raises_with_its_task_and_kind(app):
    app.chain(probe(fail="no stock"))

    error = await app.run()

    assert (error["error"], error["kind"], error["task"]) == ("ChainFailedError", "task", "work")
    assert "no stock" in error["message"]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("reject", "ChainBlockedError"), ("cancel", "ChainCancelledError"), ("terminate", "ChainCancelledError")],
)
async def test_a_run_that_someone_stops_raises(app, project, ending, expected):
    app.chain(REVIEW)
    caller = await app.call()
    ask = await ask_of(app, caller)

    if ending == "reject":
        await project.client.answer(ask.id, "reject")
    else:
        await getattr(app.client.get_workflow_handle(ask.run_id), ending)()

    assert ((error := await caller.result())["error"], error["run_id"]) == (expected, ask.run_id)


async def ask_of(app, caller):
    async def opened():
        runs = app.client.list_workflows(f"WorkflowType = 'ChainWorkflow' AND WorkflowId STARTS_WITH '{caller.id}'")
        return await anext(runs, None)

    return await app.project.ask((await until(opened)).id)


async def test_a_cancelled_workflow_ends_after_its_run_is_undone(app, project):
    app.chain(probe() | {"undo": {"tool": "probe.work", "with": "undo"}}, REVIEW)
    caller = await app.call()
    ask = await ask_of(app, caller)

    await caller.cancel()

    with pytest.raises(WorkflowFailureError) as raised:
        await caller.result()
    assert isinstance(raised.value.cause, CancelledError)
    assert (await project.client.status(ask.run_id)).status is Status.CANCELLED
    assert project.calls[-1]["input"] == "undo"


async def test_the_run_of_a_terminated_workflow_is_cancelled(app, project):
    app.chain(REVIEW)
    caller = await app.call()
    ask = await ask_of(app, caller)

    await caller.terminate()

    assert (await project.result(ask.run_id)).status is Status.CANCELLED


async def test_a_workflow_gets_the_output_of_a_retry_by_the_runs_id(app, project):
    app.chain(probe(), REVIEW | {"on_denied": "ask"}, {"id": "ask", "llm": "Hello"})
    project.model.script({"status": 400}, {"content": "Hi."})
    caller = await app.start("Repeater", "flow")
    ask = await ask_of(app, caller)
    await project.client.answer(ask.id, "approve")

    async def has_seen_it_fail():
        events = (await caller.fetch_history()).events
        return any(each.HasField("child_workflow_execution_completed_event_attributes") for each in events)

    await until(has_seen_it_fail)
    await project.client.retry(ask.run_id)
    await caller.signal("go_on")

    assert (await caller.result(), len(project.calls)) == ("Hi.", 1)


@pytest.mark.long
async def test_gc_keeps_a_run_until_the_workflow_has_its_output(idle_app, project):
    app, found = idle_app, Project(project.root)
    app.chain(REVIEW)
    async with app.worker():
        caller = await app.call("long " * 1000)
        ask = await ask_of(app, caller)

    async def gc():
        async def is_listed_as_ended():
            return (await anext(app.client.list_workflows(f"WorkflowId = '{ask.run_id}'"))).close_time

        await until(is_listed_as_ended)
        store = Store.of(found, load_settings(found))
        return (await collect_garbage(store, await project.temporal(), project.queue, 0)).runs

    await project.spawn()
    await project.client.answer(ask.id, "approve")
    assert await gc() == []

    await app.work()
    assert await caller.result() == "long " * 1000
    assert await until(gc) == [ask.run_id]
