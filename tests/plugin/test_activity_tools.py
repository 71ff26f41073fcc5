"""A user's activities as tools."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError

from chainwright.schemas import RunNotFoundError
from chainwright.starter import ActivityTool, ChainwrightPlugin
from support.command import Command
from support.evaluations import write_cases
from support.own_app import App
from support.own_worker import Parcel, calls, own, resumed, ship
from support.project import until


def shipping(then="", **fields):
    return {"id": "ship", "tool": "activities.ship", "with": {"parcel": {"kilograms": 2}, "then": then}, **fields}


async def ask_of(project):
    """Return the open ask of the run whose id is the project's task queue."""

    async def has_started():
        try:
            return await project.client.status(project.queue)
        except RunNotFoundError:
            return None

    return await project.ask((await until(has_started)).id)


async def test_a_model_sees_the_schema_and_the_activity_gets_typed_arguments(app, project):
    app.chain({"id": "help", "agent": "Ship it.", "tools": ["activities.ship"]})
    wrong, right = ({"name": "activities.ship", "arguments": {"parcel": {"kilograms": each}}} for each in ("x", 2))
    project.model.script({"tool_calls": [wrong]}, {"tool_calls": [right]}, {"content": "Shipped."})

    assert await app.run(id=project.queue) == "Shipped."

    (offered,) = (each["function"] for each in project.model.requests[0].body["tools"])
    assert (offered["description"], offered["parameters"]["required"]) == ("Ship a parcel.", ["parcel"])
    assert "invalid arguments: parcel.kilograms" in project.model.requests[1].body["messages"][-1]["content"]
    ((parcel, express, info, call),) = calls
    assert (parcel, express, info.activity_type, info.task_queue) == (Parcel(2), False, "ShipOrder", app.queue)
    assert (call.run_id, call.idempotency_key) == (project.queue, info.activity_id)


async def test_sync_activities_that_overlap_each_know_whom_they_serve(app):
    app.chain({"id": "who", "tool": "activities.whoami"})

    assert await asyncio.gather(*(app.run(vars={"customer": name}) for name in "abc")) == ["a", "b", "c"]


async def test_the_policy_applies(app, project):
    app.chain(shipping())
    project.write("policy.json", {"rules": [{"tools": "activities", "tool": "ship", "action": "deny"}]})

    assert ((await app.run())["error"], calls) == ("ChainBlockedError", [])


@pytest.mark.parametrize("retries", [0, 1])
async def test_only_the_chain_repeats_an_activity_that_raises(app, retries):
    app.chain(shipping("raise", retry_on_failure=retries))

    error = await app.run()

    assert (error["error"], "no such address" in error["message"]) == ("ChainFailedError", True)
    assert [info.attempt for _, _, info, _ in calls] == [1] * (retries + 1)


@pytest.mark.parametrize("then", ["gateway", "huge", "hang"])
async def test_an_activity_with_no_answer_asks_an_operator(idle_app, project, then):
    app = idle_app
    await app.connect([ActivityTool(ship, start_to_close_timeout=timedelta(seconds=5 if then == "hang" else 60))])
    await app.work()
    app.chain(shipping(then, retry_on_failure=2))
    caller = await app.call(id=project.queue)

    ask = await ask_of(project)
    await project.client.answer(ask.id, "done", value="by hand")

    assert (ask.kind, await caller.result()) == ("unknown_outcome", "by hand")
    assert len([each for each in calls if each != "cancelled"]) == 1


async def test_a_cancel_reaches_the_activity(app, project):
    app.chain(shipping("hang"))
    caller = await app.call(id=project.queue)
    await until(lambda: calls)

    await project.client.cancel(project.queue)

    await until(lambda: "cancelled" in calls)
    assert ((error := await caller.result())["error"], error["kind"]) == ("ChainCancelledError", "outcome_unknown")


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"idempotent": True}, {"read_only": True}], ids=str)
async def test_a_shutdown_during_an_activity_counts_as_a_lost_worker(idle_app, project, options):
    app = idle_app
    await app.connect([ActivityTool(ship, **options)])
    app.chain(shipping("hang"))
    async with app.worker():
        caller = await app.call(id=project.queue)
        await until(lambda: calls)

    await app.work()
    if not options:
        ask = await ask_of(project)
        assert (ask.kind, calls[1:]) == ("unknown_outcome", ["cancelled"])
        await project.client.answer(ask.id, "retry")

    assert (await caller.result(), len(calls)) == ({"kilograms": 2}, 3)


@pytest.mark.long
async def test_a_stopping_worker_does_not_wait_for_an_activity_that_nobody_takes(idle_app, project):
    app = idle_app
    app.chain(shipping())

    async def is_scheduled():
        query = f"WorkflowType = 'ChainwrightActivityTool' AND TaskQueue = '{app.queue}.chainwright'"
        return await anext(app.client.list_workflows(query), None)

    worker = app.worker(no_remote_activities=True)
    running = asyncio.create_task(worker.run())
    await app.call(id=project.queue)
    await until(is_scheduled)
    await worker.shutdown()
    await running

    await app.work()
    assert ((await ask_of(project)).kind, calls) == ("unknown_outcome", [])


@pytest.mark.long
async def test_a_missed_heartbeat_costs_an_idempotent_tool_no_attempt(idle_app):
    await idle_app.connect([ActivityTool(ship, idempotent=True, heartbeat_timeout=timedelta(seconds=2))])
    await idle_app.work()
    idle_app.chain(shipping("pause"))

    assert (await idle_app.run(), len(calls)) == ({"kilograms": 2}, 2)


@pytest.mark.long
async def test_an_activity_outlasts_a_kill_of_the_server(project_on_own_server, own_temporal, monkeypatch):
    failures, result = [], WorkflowHandle.result

    async def noting_failures(handle, **options):
        try:
            return await result(handle, **options)
        except RPCError:
            failures.append(handle.id)
            raise

    monkeypatch.setattr(WorkflowHandle, "result", noting_failures)
    app = App(project_on_own_server, own_temporal.address)
    async with app.stack:
        await app.connect()
        await app.work()
        app.chain(shipping("pause"))
        caller = await app.call()
        await until(lambda: calls)

        own_temporal.kill()
        await until(lambda: failures, "the SDK's own retries to end")
        await asyncio.to_thread(own_temporal.start)
        resumed.append(True)

        assert (await caller.result(), len(calls)) == ({"kilograms": 2}, 1)


async def test_an_activity_that_is_withdrawn_after_a_worker_took_it_does_not_run(app, project, monkeypatch):
    describe, refused = WorkflowHandle.describe, asyncio.Event()

    async def stalling(handle, **options):
        if not (activity.in_activity() and activity.info().workflow_id == handle.id and "-tool-" in handle.id):
            return await describe(handle, **options)
        await project.client.cancel(project.queue)
        await project.result(project.queue)
        asyncio.current_task().add_done_callback(lambda _: refused.set())
        return await describe(handle, **options)

    monkeypatch.setattr(WorkflowHandle, "describe", stalling)
    app.chain(shipping())

    await app.run(id=project.queue)
    await until(refused.is_set)

    assert calls == []


@pytest.mark.parametrize("read_only", [False, True])
async def test_an_evaluation_runs_only_an_activity_that_is_read_only(idle_app, project, read_only):
    await idle_app.connect([ActivityTool(ship, idempotent=True, read_only=read_only)])
    await idle_app.work()
    idle_app.chain(shipping())
    write_cases(project, ("x", {"kilograms": 2}))

    ended = await Command(project.root)("eval", "flow", "cases.jsonl", "--json", code=0 if read_only else 1)

    assert (len(calls), "--allow-tool activities.ship" in ended.out) == (int(read_only), not read_only)


async def test_a_tool_that_no_worker_has_fails_and_says_why(idle_app):
    await idle_app.work(activities=[own])
    idle_app.chain(shipping())

    assert "add it to the worker's `activities`" in (await idle_app.run())["message"]


@pytest.mark.long
async def test_a_chain_test_scripts_an_activity_without_the_plugin(idle_app, project):
    idle_app.chain(shipping(**{"if": '{{eq .input "go"}}'}))
    called = {"name": "go", "input": "go", "tools": {"activities.ship": [{"result": 1}]}, "expect": {"output": 1}}
    skipped = {"name": "stay", "input": "stay", "expect": {"output": "stay"}}
    project.write("tests/flow.json", {"chain": "flow", "tests": [called, skipped]})

    assert "2 of 2 tests passed" in (await Command(project.root)("test")).err


def test_two_tools_of_one_name_are_refused(tmp_path):
    with pytest.raises(ValueError, match='two tools are named "ship"'):
        ChainwrightPlugin(tmp_path, tools=[ship, ActivityTool(own, name="ship")])
