import asyncio
import re
from urllib.parse import quote

import pytest

from support.api import checked, events, serving
from support.builders import after, chain, probe, task
from support.project import until
from support.stored import delete_stored


async def test_a_run_is_started_read_and_listed(api):
    api.project.write("workflows/team/greet.json", chain(task("greet", prompt_template="{{var:word}} {{.input.name}}")))
    body = {"workflow": "team/greet", "input": {"name": "Ana"}, "vars": {"word": "Hi"}}

    response = await api.http.post("/runs", json=body)
    run = checked(response, 201)["id"]
    record = await api.result(run)

    assert response.headers["location"] == f"/runs/{run}"
    assert (record["status"], record["output"]) == ("COMPLETED", "Hi Ana")
    assert record == (await api.project.client.status(run)).model_dump(mode="json")
    assert [each["id"] for each in await api.get("/runs")] == [run]


async def test_one_key_starts_one_run_and_other_input_conflicts(api):
    api.project.write("workflows/pay.json", chain(probe()))
    key = {"Idempotency-Key": "order-17"}

    runs = await asyncio.gather(*(api.start("pay", key, input=1) for _ in range(4)))
    await api.result(runs[0])

    assert {*runs} == {await api.start("pay", key, input=1)}
    assert len(api.project.calls) == 1
    for other in ({"workflow": "pay", "input": 2}, {"workflow": "echo", "input": 1}):
        assert "Idempotency-Key" in await api.post("/runs", other, key, 409)


async def test_a_key_gives_no_principal_the_run_of_another(api):
    api.project.write("workflows/pay.json", chain(probe(args={"fail": "no"})))
    api.project.configure(network_scope="north")
    early, key = {"Idempotency-Key": "before-tokens"}, {"Idempotency-Key": "order-18"}
    await api.start("echo", early)
    ana, bo = (api.token(name, "north") for name in ("ana", "bo"))
    await api.result(run := await api.start("pay", ana | key), ana)

    assert "another principal" in await api.post("/runs", {"workflow": "echo"}, bo | early, 409)
    await api.post("/runs", {"workflow": "pay"}, bo | key, 409)
    await api.project.client.retry(run)
    await api.post("/execute", {"workflow_name": "pay", "input_data": ""}, bo | key, 409)
    assert await api.start("pay", api.token("ana", "north") | key) == run


async def test_a_key_still_gives_a_run_that_does_not_record_its_principal(api, monkeypatch):
    headers = api.token() | {"Idempotency-Key": "order-19"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("chainwright.starter.runs.start.MEMO_HOLDER", "unused")
        run = await api.start("echo", headers)

    assert await api.start("echo", headers) == run


async def test_a_caller_can_name_no_file_and_supply_no_chain_or_policy(idle_api):
    project, definition = idle_api.project, chain(probe())
    outside = project.write("outside.json", definition)
    project.write("workflows/.hidden.json", definition)

    for name in ("../outside", "../outside.json", str(outside), "outside.json", ".hidden", "./echo", "", "\0"):
        assert "no workflow" in await idle_api.post("/runs", {"workflow": name}, None, 404)
        await idle_api.post("/execute", {"workflow_name": name, "input_data": ""}, None, 404)
    for extra in ({"workflow": definition}, {"chain": definition}, {"policy": {}}, {"id": "x"}, {"scope": "x"}):
        await idle_api.post("/runs", {"workflow": "echo", **extra}, None, 422)
    await idle_api.post("/tasks", definition, None, 422)

    assert 'did you mean "echo"' in await idle_api.post("/runs", {"workflow": "ecko"}, None, 404)
    assert await idle_api.get("/runs") == []


async def test_a_budget_lowers_the_projects_limit_and_never_raises_it(api):
    with (api.project.root / "chainwright.toml").open("a") as settings:
        settings.write("\n[budget]\ntool_calls = 2\n")
    api.project.write("workflows/loop.json", chain(probe(branches=[after("probe->probe", 5, "end")], goto="probe")))

    for asked, made in ((1, 1), (100, 2)):
        record = await api.result(await api.start("loop", budget={"tool_calls": asked}))
        assert (record["error_kind"], record["usage"]["tool_calls"]) == ("budget", made)


async def test_events_give_each_step_once_and_end_with_the_run(api):
    api.project.write("workflows/two.json", chain(task("first", goto="probe"), probe(args={"until": "go"})))
    run = await api.start("two")
    seen = []

    async with api.http.stream("GET", f"/runs/{run}/events") as response:
        async for name, data in events(response):
            seen.append((name, data))
            if name == "run" and data["task"] == "probe":
                (api.project.root / "go").touch()

    assert response.headers["content-type"].startswith("text/event-stream")
    assert [data["task"] for name, data in seen if name == "step"] == ["first", "probe"]
    assert (seen[-1][0], seen[-1][1]["status"], seen[-1][1]["output"]) == ("run", "COMPLETED", "done")


async def test_a_waiting_run_is_cancelled_and_an_ended_one_conflicts(api):
    waiting, ended = await api.start("ask"), await api.start("echo")
    await api.project.ask(waiting)
    await api.result(ended)

    assert (await api.get(f"/runs/{waiting}?wait=0.1"))["status"] == "WAITING_APPROVAL"
    await api.post(f"/runs/{waiting}/cancel", status=202)
    assert (await api.result(waiting))["status"] == "CANCELLED"
    await api.post(f"/runs/{waiting}/cancel", status=202)
    assert "COMPLETED" in await api.post(f"/runs/{ended}/cancel", status=409)


async def test_a_run_with_any_id_can_be_read(api):
    run = await api.project.start("echo", id=f"{api.project.queue} é%2F?/events")

    assert (await api.result(quote(run, safe="")))["id"] == run


async def test_a_rejected_run_is_blocked_and_execute_says_by_whom(api):
    waiting = asyncio.create_task(api.http.post("/execute", json={"workflow_name": "ask", "input_data": "x"}))
    (ask,) = await until(lambda: api.get("/asks"))

    await api.post(f"/asks/{ask['id']}/answers", {"action": "reject", "by": "ana", "reason": "too dear"})

    response = await waiting
    assert re.search("is BLOCKED.*ana.*too dear", checked(response, 422))
    assert (await api.get(response.headers["location"]))["status"] == "BLOCKED"


async def test_no_error_names_a_folder_of_the_server(api):
    project = api.project
    project.write("workflows/broken.json", chain(task("a", goto="nowhere")))
    project.write("workflows/fails.json", chain(probe(args={"fail": f"cannot open {project.root}/data/x.csv"})))

    invalid = await api.post("/runs", {"workflow": "broken"}, None, 422)
    failed = await api.http.post("/execute", json={"workflow_name": "fails", "input_data": ""})
    record = await api.http.get(failed.headers["location"])
    delete_stored(project.store, "values/*")
    damaged = await api.get(failed.headers["location"], None, 503)
    project.write("chainwright.toml", "modle = 1")
    unset = await api.get("/runs", None, 503)

    assert invalid.startswith("workflows/broken.json:1:")
    assert "cannot open data/x.csv" in checked(failed, 422)
    assert "value store" in damaged
    assert str(project.root.parent) not in f"{invalid} {record.text} {damaged} {unset}"


async def test_execute_tells_its_caller_of_the_run_when_the_server_stops(api):
    waiting = asyncio.create_task(api.http.post("/execute", json={"workflow_name": "ask", "input_data": ""}))
    (ask,) = await until(lambda: api.get("/asks"))

    api.server.should_exit = True

    assert ask["run_id"] in checked(await waiting, 503)
    assert (await api.project.client.status(ask["run_id"])).status == "WAITING_APPROVAL"


async def test_a_caller_who_disconnects_leaves_the_run_running_and_no_request_task_behind(api):
    body, key = {"workflow_name": "ask", "input_data": "x"}, {"Idempotency-Key": "k"}
    waiting = asyncio.create_task(api.post("/execute", body, key))
    (ask,) = await until(lambda: api.get("/asks"))

    waiting.cancel()
    await until(lambda: not api.server.server_state.tasks, "the request to end")
    await api.project.client.answer(ask["id"], "approve")

    assert await api.post("/execute", body, key) == {"output": "x"}


@pytest.mark.long
async def test_while_temporal_is_down_every_route_says_503(project_on_own_server, own_temporal):
    async with serving(project_on_own_server) as api:
        await project_on_own_server.work()
        ask = await project_on_own_server.ask(run := await api.start("ask"))
        own_temporal.kill()

        reads = ("/health", "/runs", f"/runs/{run}", f"/runs/{run}/events", f"/tasks/{run}", "/asks", f"/asks/{ask.id}")
        details = await asyncio.gather(
            *(api.get(path, None, 503) for path in reads),
            api.post("/runs", {"workflow": "echo"}, None, 503),
            api.post("/execute", {"workflow_name": "echo", "input_data": ""}, None, 503),
            api.post(f"/runs/{run}/cancel", None, None, 503),
            api.post(f"/asks/{ask.id}/answers", {"action": "approve"}, None, 503),
        )
        async with serving(project_on_own_server) as late:
            details.append(await late.get("/runs", None, 503))
        own_temporal.start()

        async def healthy():
            return (await api.http.get("/health")).is_success

        await until(healthy)
        assert (await api.get(f"/runs/{run}"))["status"] == "WAITING_APPROVAL"
        assert all("Temporal" in detail and own_temporal.address not in detail for detail in details)
