"""Who gets the inbox's pages, and what a request to them can change. tests/ui/test_inbox.py uses them in a browser."""

import re
from datetime import timedelta

from fastapi.routing import iter_route_contexts

from support.api import BOTH, asking
from support.builders import chain, gated, probe, work
from support.command import Command
from support.project import until

OWN = {"Sec-Fetch-Site": "same-origin"}
ROLES = {
    "GET /inbox/answered": "approve",
    "GET /inbox/asks/{ask_id}": "approve",
    "GET /inbox/asks/{ask_id}/edit": "approve",
    "POST /inbox/asks/{ask_id}": "approve",
    "POST /inbox/asks/{ask_id}/edit": "approve",
    "GET /inbox/runs": "submit",
    "GET /inbox/runs/{run_id}": "submit",
    "GET /inbox/runs/{run_id}/steps/{number}": "submit",
    "GET /inbox": "approve",
}
PUBLIC = {"GET /inbox/sign-in", "POST /inbox/sign-in", "POST /inbox/sign-out", "GET /inbox/static/{name}"}


async def sign_in(api, name="ana", scope="local", roles=BOTH):
    """Return the headers of a browser that has signed in with a new link."""
    return await use_link(api, api.tokens.add(name, scope, roles, link=True)[1])


async def use_link(api, link):
    response = await api.http.post("/inbox/sign-in", data={"link": link}, headers=OWN)
    api.http.cookies.clear()
    assert response.status_code == 303, response.text
    return {**OWN, "Cookie": response.headers["set-cookie"].partition(";")[0]}


async def listed(api, headers, path="/inbox"):
    response = await api.http.get(path, headers=headers)
    assert response.status_code == 200, response.text
    return re.findall(r'href="/inbox/asks/(\w+)"', response.text)


async def lists(api, headers, expected, path="/inbox"):
    """Wait until a page lists exactly these asks. Temporal's list of runs lags."""

    async def found():
        return await listed(api, headers, path) == [ask.id for ask in expected]

    await until(found, f"{path} to list {len(expected)} asks")


async def opened(api, **approval):
    return await api.project.ask(await api.project.start(asking(**approval), "a secret"))


async def signals(api, ask):
    events = (await api.project.histories(ask.run_id))[-1].events
    return sum(event.HasField("workflow_execution_signaled_event_attributes") for event in events)


async def test_each_page_serves_only_its_role_in_its_scope(api):
    routes = iter_route_contexts(api.server.config.app.routes)
    found = {f"{method} {route.path}" for route in routes if "/inbox" in route.path for method in route.methods}
    assert found == {*ROLES, *PUBLIC, "GET /inbox/{rest:path}"}
    ask = await opened(api)
    only = {role: await sign_in(api, roles=[role]) for role in BOTH}
    stranger = await sign_in(api, scope="south")
    form = {"action": "approve", "digest": ask.digest}

    for route, role in ROLES.items():
        method, template = route.split()
        path = template.format(ask_id=ask.id, run_id=ask.run_id, number=1)
        (other_role,) = set(BOTH) - {role}
        for headers, status in (
            (OWN, 401),
            (only[other_role], 303 if path == "/inbox" else 403),
            (stranger, 404 if "{" in template else 200),
        ):
            refused = await api.http.request(method, path, data=form if method == "POST" else None, headers=headers)
            assert refused.status_code == status, route
            assert "a secret" not in refused.text, route
            assert status != 200 or ask.run_id not in refused.text, route
        if method == "GET":
            own = await api.http.get(path, params=form, headers=only[role])
            assert own.status_code == 200, route
            assert "default-src 'none'" in own.headers["content-security-policy"]
            assert own.headers["cache-control"] == "no-store"

    assert await signals(api, ask) == 0


async def test_a_form_counts_only_from_the_inbox_and_for_the_ask_that_it_showed(api):
    ask = await opened(api)
    path, form = f"/inbox/asks/{ask.id}", {"action": "approve", "digest": ask.digest, "by": "ben"}
    foreign = (
        {},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site", "Origin": api.url},
        {"Sec-Fetch-Site": "cross-site"},
    )
    assert (await api.http.get(path, headers={"Host": "site.example"})).status_code == 403
    for headers in foreign:
        assert (await api.http.post(path, data=form, headers=headers)).status_code == 403
    cookie = {"Cookie": (await sign_in(api))["Cookie"]}
    for headers in foreign:
        assert (await api.http.post(path, data=form, headers=cookie | headers)).status_code == 403
    for destination, status in (("document", 200), ("iframe", 403), ("script", 403)):
        headers = {**cookie, "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert (await api.http.get(path, headers=headers)).status_code == status
    for wrong in ({"digest": ""}, {"digest": "0" * 16}, {"action": "reject"}, {"action": "shrug"}):
        assert (await api.http.post(path, data=form | wrong, headers=cookie | OWN)).status_code == 422
    null = await api.http.post(f"{path}/edit?json=1", data={**form, "f": "null"}, headers=cookie | OWN)
    assert null.status_code == 422
    await api.get("/asks", cookie, 401)
    assert await signals(api, ask) == 0

    assert (await api.http.post(path, data=form, headers={**cookie, "Origin": api.url})).status_code == 303
    (answer,) = (await api.project.result(ask.run_id)).approvals[0].answers
    assert (answer.by, answer.authenticated) == ("ana", True)
    assert "approved by ana" in (await api.http.post(path, data=form, headers=cookie | OWN)).text


async def test_the_lists_have_what_i_may_answer_and_what_i_have_answered_by_any_way(api):
    for_two, for_ben = await opened(api, quorum=2), await opened(api, approvers=["Ben"])
    ana, ben, namesake = await sign_in(api), await sign_in(api, "ben"), await sign_in(api, scope="south")
    await lists(api, ana, [for_ben], "/inbox?others=1")
    await lists(api, ana, [for_two])
    assert 'name="action"' not in (await api.http.get(f"/inbox/asks/{for_ben.id}", headers=ana)).text

    await api.project.client.answer(for_two.id, "approve", by="ANA")

    await lists(api, ana, [])
    await lists(api, ben, [for_two, for_ben])
    assert [await listed(api, each, "/inbox/answered") for each in (ana, ben, namesake)] == [[for_two.id], [], []]


async def test_a_link_opens_only_the_inbox_until_it_is_removed(idle_api):
    api, cli = idle_api, Command(idle_api.project.root)
    assert "set serve_url" in (await cli("token", "link", "ana", code=2)).err
    api.project.configure(serve_url=api.url)
    assert "--expires takes" in (await cli("token", "link", "ana", "--expires", "30", code=2)).err

    link = (await cli("token", "link", "ana")).out.strip()
    (token,) = api.tokens.read()
    scanned = await api.http.get(link)
    headers = await use_link(api, link)

    assert (token.roles, (token.expires_at - token.created_at).days) == (("approve",), 30)
    assert (scanned.status_code, scanned.headers.get("set-cookie")) == (200, None)
    assert await listed(api, headers) == []
    assert "only the inbox" in await api.get("/asks", {"Authorization": f"Bearer {link.partition('#')[2]}"}, 401)
    await cli("token", "remove", token.id)
    assert (await api.http.get("/inbox", headers=headers)).status_code == 401


async def test_an_expired_token_or_link_opens_nothing(idle_api):
    api = idle_api
    _, expired = api.tokens.add("ana", "local", BOTH, timedelta(0))
    _, valid = api.tokens.add("ana", "local", BOTH, timedelta(hours=1))
    cookie = (await use_link(api, valid))["Cookie"]

    await api.get("/asks", {"Authorization": f"Bearer {valid}"})
    assert "expired at" in await api.get("/asks", {"Authorization": f"Bearer {expired}"}, 401)
    assert "link expired at" in (await api.http.post("/inbox/sign-in", data={"link": expired}, headers=OWN)).text
    assert (await api.http.get("/inbox", headers={"Cookie": cookie.replace(valid, expired)})).status_code == 401


async def test_signing_in_leads_only_to_the_inbox_and_sets_a_guarded_cookie(idle_api):
    _, link = idle_api.tokens.add("ana", "local", BOTH, link=True)
    for destination in ("/inbox/runs/a%2Fb", "//site.example", "https://site.example", "/inbox/../runs", "/inbox\n"):
        form, headers = {"link": link, "destination": destination}, {**OWN, "Origin": "https://inbox.example"}
        response = await idle_api.http.post("/inbox/sign-in", data=form, headers=headers)

        assert response.headers["location"] == (destination if "%2F" in destination else "/inbox")
        assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/inbox"} <= {*response.headers["set-cookie"].split("; ")}


async def test_a_run_page_has_the_waits_and_asks_of_its_branches_and_a_command_prints_the_address(api):
    branches = {"nap": {"sleep": "2d"}, "paid": {"wait": {"event": "paid", "key": "<b>"}}, "ok": {"approval": "Go?"}}
    api.project.configure(serve_url=api.url)
    ask = await api.project.ask(run := await api.project.start(chain({"id": "all", "parallel": branches})))

    async def page_with_both_waits():
        text = (await api.http.get(f"/inbox/runs/{run}")).text
        return "wakes" in text and "Waits for" in text and re.sub("<.*?>", "", text)

    page = await until(page_with_both_waits)

    assert "Sleeps, and wakes in 2 days." in page
    assert "Waits for the event paid with the key &lt;b&gt;" in page
    assert await listed(api, {}, f"/inbox/runs/{run}") == [ask.id] * 2
    assert f"{api.url}/inbox/asks/{ask.id}" in (await Command(api.project.root)("approvals", ask.id)).out


async def test_an_ask_shows_its_arguments_in_the_list_and_who_edited_them_but_no_credential(api):
    project, fixed = api.project, {"api_key": "5be1d0c47a93", "key": "reports/x7q2.csv"}
    project.write("policy.json", gated(quorum=2))
    labels = {"customer": "Acme, Inc.", "ticket": "7"}
    run = await project.start(chain(probe(args=fixed)), {"order": "A-17", "amount": 120}, labels=labels)
    first = await project.ask(run)
    ask = (await project.client.answer(first.id, "approve", by="bo", value={"order": "A-17", "amount": 99})).ask

    async def page_with(text, path, **query):
        async def loaded():
            return text in (page := (await api.http.get(path, params=query)).text) and page

        return await until(loaded, f"{text} in {path}")

    await page_with("order: A-17 · amount: 99", "/inbox")
    await page_with(run, "/inbox/runs", label="customer=Acme, Inc., ticket=7")
    page = await page_with("approved with changes", f"/inbox/asks/{ask.id}")
    history = b"".join(event.SerializeToString() for event in (await project.histories(run))[-1].events)

    for shown in (page, (await project.client.step(run, 1)).model_dump_json(), history.decode("latin-1")):
        assert (fixed["api_key"] in shown, fixed["key"] in shown) == (False, True)
    await project.client.answer(ask.id, "approve", by="cy")
    assert (await project.call(1))["args"] == fixed


async def test_a_wait_shows_the_event_that_it_took(api):
    run = await api.project.start(chain({"id": "payment", "wait": "paid"}))
    await api.project.client.send_event("paid", {"amount": "twenty"}, run_id=run)
    await api.project.result(run)

    step = await api.project.client.step(run, 1)

    assert (step.handler, step.eval, step.output.data) == ("wait", "received", {"amount": "twenty"})
    assert "twenty" in (await api.http.get(f"/inbox/runs/{run}/steps/1")).text


async def test_a_repeat_that_is_marked_as_done_with_an_empty_form_gives_the_earlier_result(api):
    project, headers = api.project, await sign_in(api)
    book, pay = {"id": "book", "set": 1, "undo": work(give="unbook")}, {"id": "pay", **work(give="paid")}
    run = (await project.run(chain(book, pay, {"id": "bank", "wait": {"event": "bank", "expires": "1ms"}}))).id
    await project.client.retry(run)
    ask = await project.ask(run)

    page = await api.http.get(f"/inbox/asks/{ask.id}", headers=headers)
    await api.http.post(
        f"/inbox/asks/{ask.id}", data={"action": "done", "digest": ask.digest, "f": ""}, headers=headers
    )

    await project.result(run)
    paid = [step.output for step in (await project.client.show(run)).steps if step.task == "pay"]
    assert ("or else with the earlier result" in page.text, len(paid), paid[0]) == (True, 2, paid[1])
    assert [call["input"]["give"] for call in project.calls] == ["paid", "unbook", "unbook"]
