"""Every route without a token, with the wrong role and from another scope."""

import asyncio
from dataclasses import dataclass
from typing import Any

from fastapi.routing import iter_route_contexts

from chainwright.schemas.contracts import CHAIN_WORKFLOW
from support.api import BOTH, checked, events, serving
from support.builders import after, chain, task
from support.project import ProjectHarness
from support.simulations import add_rig, request


@dataclass(frozen=True)
class RouteCase:
    role: str
    status: int
    """The status that the run's owner gets."""
    stranger: str
    """What another scope gets: `nothing`, an `empty` list, or a run of its `own` for the owner's idempotency key.

    What it sends to `unrelated` routes names no run.
    """
    body: Any = None


# In the order in which the owner can use them.
CASES = {
    "POST /execute": RouteCase("submit", 200, "own", {"workflow_name": "echo", "input_data": "x"}),
    "GET /runs": RouteCase("submit", 200, "empty"),
    "GET /asks": RouteCase("approve", 200, "empty"),
    "POST /runs": RouteCase("submit", 201, "own", {"workflow": "echo"}),
    "POST /attachments": RouteCase("submit", 201, "unrelated", b"Hello"),
    "POST /tasks": RouteCase("submit", 201, "own", request("NO_ADAPTER")),
    "GET /runs/{run_id}": RouteCase("submit", 200, "nothing"),
    "GET /runs/{run_id}/steps": RouteCase("submit", 200, "nothing"),
    "GET /runs/{run_id}/steps/{number}": RouteCase("submit", 200, "nothing"),
    "GET /tasks/{run_id}": RouteCase("submit", 200, "nothing"),
    "GET /tasks/{run_id}/evidence": RouteCase("submit", 200, "nothing"),
    "GET /asks/{ask_id}": RouteCase("approve", 200, "nothing"),
    "POST /asks/{ask_id}/answers": RouteCase("approve", 200, "nothing", {"action": "approve"}),
    "POST /events": RouteCase("event", 202, "unrelated", {"name": "paid"}),
    "POST /runs/{run_id}/cancel": RouteCase("submit", 202, "nothing"),
    "GET /runs/{run_id}/events": RouteCase("submit", 200, "nothing"),
}
PUBLIC = {"/health", "/openapi.json", "/docs", "/docs/oauth2-redirect"}


async def test_every_route_has_a_case_or_is_meant_to_be_public(idle_api):
    # test_inbox.py does the same for the pages.
    routes = [route for route in iter_route_contexts(idle_api.server.config.app.routes) if "/inbox" not in route.path]
    found = {f"{method} {route.path}" for route in routes for method in (route.methods or {"ANY"}) - {"HEAD"}}
    idle_api.token()

    assert found == {*CASES, *(f"GET {path}" for path in PUBLIC), "ANY /docs/static"}
    assert {(await idle_api.http.get(path)).status_code for path in PUBLIC} == {200}


async def test_each_route_serves_only_its_role_in_its_scope(api):
    """All routes share one set-up, since it needs a simulation task that waits for two approvals."""
    add_rig(api.project)
    owner = api.token()
    run = (await api.post("/tasks", request(approval_requirements=["one", "two"]), owner, 201))["id"]
    ask = await api.project.ask(run)

    for number, (route, case) in enumerate(CASES.items()):
        method, template = route.split()

        async def send(headers, run_id=run, ask_id=ask.id, method=method, template=template, body=case.body, n=number):
            path = template.format(run_id=run_id, ask_id=ask_id, number=1)
            if isinstance(body, bytes):
                headers = {**headers, "Content-Type": "application/octet-stream"}
                return await api.http.request(method, path, params={"name": "a.txt"}, content=body, headers=headers)
            return await api.http.request(method, path, json=body, headers={**headers, "Idempotency-Key": f"key-{n}"})

        stranger = api.token(scope=f"south-{number}")
        before = await api.get(f"/runs/{run}", owner)
        for headers in ({}, {"Authorization": "Bearer cw_0_0"}, {"Authorization": owner["Authorization"][:-1]}):
            refused = await send(headers)
            assert "token" in checked(refused, 401), route
            assert refused.headers["www-authenticate"] == "Bearer"
        assert case.role in checked(await send(api.token(roles=set(BOTH) - {case.role})), 403), route
        foreign = await send(stranger)
        if case.stranger == "nothing":
            unknown = checked(await send(stranger, "unknown", "unknown"), 404)
            assert checked(foreign, 404) == unknown.replace("unknown", ask.id if "ask_id" in template else run), route
        elif case.stranger == "empty":
            assert checked(foreign, 200) == [], route
        if "events" not in route:
            assert (await api.get(f"/runs/{run}", owner))["approvals"] == before["approvals"], route

        own = await send(api.token(roles=[case.role]))
        assert own.status_code == case.status, (route, own.text)
        if case.stranger == "empty":
            assert run in own.text, route
        elif case.stranger == "own":
            checked(foreign, case.status)
            await api.get(own.headers["location"], stranger, 404)
            await api.get(foreign.headers["location"], owner, 404)


async def test_another_scopes_cancel_and_answer_never_reach_the_run(api):
    owner, stranger = api.token(), api.token(scope="south")
    run = await api.start("ask", owner)
    ask = await api.project.ask(run)

    await api.post(f"/runs/{run}/cancel", None, stranger, 404)
    await api.post(f"/asks/{ask.id}/answers", {"action": "reject"}, stranger, 404)

    for event in (await api.project.histories(run))[-1].events:
        assert not event.HasField("workflow_execution_signaled_event_attributes")
        assert not event.HasField("workflow_execution_cancel_requested_event_attributes")


async def test_a_run_keeps_its_scope_when_it_continues_as_new(idle_api):
    api = idle_api
    api.project.configure(history_events=20)
    api.project.write("workflows/loop.json", chain(task("a", branches=[after("a->a", 60, "end")], goto="a")))
    await api.project.work()
    owner, local = api.token(), api.token(scope="local")

    run = await api.start("loop", owner)

    assert (await api.result(run, owner))["status"] == "COMPLETED"
    assert len(await api.project.histories(run)) > 1
    await api.get(f"/runs/{run}", local, 404)


async def test_a_chains_simulation_task_and_its_ask_are_in_the_chains_scope(api):
    add_rig(api.project)
    api.project.write("workflows/sim.json", chain(task("sim", "simulate")))
    owner, local = api.token(), api.token(scope="local")
    run = await api.start("sim", owner, input=request(approval_requirements=["one"]))
    ask = await api.project.ask(run)

    assert ask.run_id != run
    assert (await api.get("/asks", local), await api.get("/runs", local)) == ([], [])
    await api.get(f"/runs/{ask.run_id}", local, 404)
    assert (await api.get(f"/tasks/{ask.run_id}", owner))["network_scope"] == "north"
    assert (await api.post(f"/asks/{ask.id}/answers", {"action": "approve"}, owner))["state"] == "applied"


async def test_a_run_with_no_scope_belongs_to_the_projects_own(api):
    temporal = await api.project.temporal()
    run = f"by-name-{api.project.queue}"
    await temporal.execute_workflow(CHAIN_WORKFLOW, {"chain": "echo", "input": 1}, id=run, task_queue=api.project.queue)

    assert (await api.get(f"/runs/{run}", api.token(scope="local")))["output"] == 1
    await api.get(f"/runs/{run}", api.token(), 404)


async def test_another_project_in_the_namespace_shares_no_scope(api, tmp_path):
    run = await api.start("ask", api.token())
    async with ProjectHarness(tmp_path / "other", api.project.model) as project, serving(project) as other:
        same_scope_name = other.token()

        await other.post(f"/runs/{run}/cancel", None, same_scope_name, 404)
        assert await other.get("/runs", same_scope_name) == []

        # A run that is started by name has no store until a worker begins it.
        unbegun, own_scope = f"by-name-{project.queue}", api.token(scope="local")
        temporal = await project.temporal()
        await temporal.start_workflow(CHAIN_WORKFLOW, {"chain": "echo"}, id=unbegun, task_queue=project.queue)
        await api.post(f"/runs/{unbegun}/cancel", None, own_scope, 404)
        await other.get(f"/runs/{unbegun}", other.token(scope="local"))
        await temporal.get_workflow_handle(unbegun).terminate()


async def test_a_removed_token_stops_working_at_once_and_ends_its_stream(api):
    headers = api.token()
    ask = await api.project.ask(run := await api.start("ask", headers))

    async with asyncio.timeout(60), api.http.stream("GET", f"/runs/{run}/events", headers=headers) as response:
        stream = events(response)
        await anext(stream)
        api.tokens.remove(api.tokens.read()[0].id)
        await api.project.client.answer(ask.id, "approve")
        rest = [event async for event in stream]

    assert rest == [("error", {"detail": "the token is unknown, or was removed"})]
    await api.get("/runs", headers, 401)
    await api.get("/runs", None, 401)


async def test_a_lost_or_damaged_tokens_file_lets_nobody_in(idle_api):
    headers = idle_api.token()
    await idle_api.get("/asks", headers)

    idle_api.tokens.file.write_text("{")
    assert "cannot read its tokens" in await idle_api.get("/asks", None, 503)
    idle_api.tokens.file.unlink()
    await idle_api.get("/asks", None, 401)
    await idle_api.get("/asks", headers, 401)


async def test_child_workflows_and_their_asks_are_in_their_parents_scope(api):
    api.project.write("workflows/each.json", chain(task("each", "map", map={"workflow": "ask"})))
    owner, local = api.token(), api.token(scope="local")
    run = await api.start("each", owner, input=[1])
    ask = await api.project.ask(run)

    assert (await api.get("/asks", local), await api.get("/runs", local)) == ([], [])
    await api.post(f"/asks/{ask.id}/answers", {"action": "approve"}, local, 404)
    await api.post(f"/asks/{ask.id}/answers", {"action": "approve"}, owner)
    assert (await api.result(run, owner))["status"] == "COMPLETED"
