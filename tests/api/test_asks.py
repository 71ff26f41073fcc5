import pytest

from chainwright.schemas import Evidence
from support.api import asking
from support.builders import chain, gated, probe, task
from support.project import kill
from support.simulations import ENVELOPE, add_rig, request
from support.studies import bowl_source, optimization

APPROVE = {"action": "approve"}


async def opened(api, definition, headers=None, **fields):
    """Start a run of the definition, and return the URL path of its ask."""
    api.project.write("workflows/it.json", definition)
    return f"/asks/{(await api.project.ask(await api.start('it', headers, **fields))).id}"


async def test_an_authenticated_ask_counts_tokens_and_each_person_once(api):
    api.project.write("policy.json", gated(authenticated=True, approvers=["ana", "bo"], quorum=2))
    ask = await opened(api, chain(probe()))
    answers, ana, bo = f"{ask}/answers", {"scope": "local"}, {"principal": "bo", "scope": "local"}

    assert "with a token" in await api.post(answers, {**APPROVE, "by": "ana"}, None, 403)
    assert (await api.project.client.answer(ask.removeprefix("/asks/"), "approve", by="ana")).state == "refused"
    assert "not one of" in await api.post(answers, APPROVE, api.token("cy", "local"), 403)
    assert (await api.post(answers, APPROVE, api.token(**ana)))["state"] == "counted"
    assert "already" in await api.post(answers, APPROVE, api.token(**ana), 409)
    assert "only as" in await api.post(answers, {**APPROVE, "by": "bo"}, api.token(**ana), 403)
    assert api.project.calls == []
    receipt = await api.post(answers, {**APPROVE, "reason": "fine"}, api.token(**bo))

    assert receipt["state"] == "applied"
    assert [(each["by"], each["authenticated"]) for each in receipt["ask"]["answers"]] == [("ana", True), ("bo", True)]
    assert (await api.project.result(receipt["ask"]["run_id"])).output == "done"
    assert "is over" in await api.post(answers, {"action": "reject"}, api.token(**bo), 409)


async def test_without_a_token_a_name_is_unverified(api):
    ask = await opened(api, asking())

    (answer,) = (await api.post(f"{ask}/answers", {"action": "reject", "by": "Ana"}))["ask"]["answers"]

    assert (answer["by"], answer["authenticated"]) == ("Ana", False)


async def test_an_answer_that_does_not_fit_leaves_the_ask_open(api):
    ask = await opened(api, chain(task("ask", "ask", ask={"question": "How many?", "schema": {"type": "integer"}})))

    for body, status in [
        (APPROVE, 409),
        ({"action": "answer", "value": "three"}, 409),
        ({"action": "answer", "value": 3, "digest": "stale"}, 409),
        ({"action": "answer", "edit": 3}, 422),
        ({"action": "answer", "value": 3, "nonce": "attested-1"}, 422),
        ({"action": "answer", "value": "x" * 300_000}, 422),
    ]:
        await api.post(f"{ask}/answers", body, None, status)
    shown = await api.get(ask)
    await api.post(f"{ask}/answers", {"action": "answer", "value": 3, "digest": shown["digest"]})

    assert (await api.result(shown["run_id"]))["output"] == 3


@pytest.mark.long
async def test_with_no_worker_an_answer_is_accepted_for_later(idle_api):
    worker, headers = await idle_api.project.spawn(), idle_api.token()
    ask = await opened(idle_api, asking(authenticated=True), headers)
    kill(worker)

    receipt = await idle_api.post(f"{ask}/answers", APPROVE, headers, 202)
    await idle_api.project.work()

    assert receipt["state"] == "queued"
    assert (await idle_api.result(receipt["ask"]["run_id"], headers))["approvals"][0]["outcome"] == "approved"


async def test_a_task_that_spends_needs_someone_else_and_ends_with_evidence(api):
    add_rig(api.project)
    ana, claims = api.token(), {"authorized_principal": "ana", "network_scope": "north"}
    record = await api.post("/tasks", request(resource_budget={"max_external_usd": 5}, note="x", **claims), ana, 201)
    answers = f"/asks/{(await api.project.ask(record['id'])).id}/answers"

    assert "someone else" in await api.post(answers, APPROVE, ana, 403)
    await api.post(answers, APPROVE, api.token("bo"))
    await api.result(record["id"], ana)
    envelope, evidence = [await api.get(f"/tasks/{record['id']}{part}", ana) for part in ("", "/evidence")]

    assert 'unknown key "note"' in record["warnings"][0]
    ENVELOPE.validate(envelope)
    assert envelope.items() >= {**claims, "originator": "ana", "status": "COMPLETED"}.items()
    assert [result["id"] for result in evidence["results"]] == envelope["result_references"] != []
    assert evidence["approvals"][0]["answers"][0]["authenticated"] is True


async def test_a_studys_evidence_has_its_trials_and_no_path_of_the_server(api):
    api.project.write("adapters/bowl.py", bowl_source().replace('"off the table"', "__file__"))
    record = await api.post("/tasks", optimization(vary={"x": [4.5, 5]}, max_evaluations=2), None, 201)
    await api.result(record["id"], None)
    evidence = Evidence.model_validate(await api.get(f"/tasks/{record['id']}/evidence", None))

    assert [trial.error.endswith("adapters/bowl.py") for trial in evidence.study.trials] == [True, True]
    assert str(api.project.root) not in evidence.model_dump_json()
    assert evidence.digest == evidence.with_digest().digest


async def test_a_tasks_principal_and_scope_are_checked_against_the_token(idle_api):
    ana = idle_api.token()

    for field in ("authorized_principal", "network_scope"):
        idle_api.project.write("workflows/claims.json", request(**{field: "other"}))
        assert field in await idle_api.post("/tasks", request(**{field: "other"}), ana, 403)
        assert field in await idle_api.post("/runs", {"workflow": "claims"}, ana, 403)

    assert await idle_api.get("/runs", ana) == []


async def test_a_bad_task_is_refused_by_its_field_and_a_chain_has_no_envelope(idle_api):
    add_rig(idle_api.project)
    run = await idle_api.start("echo")

    assert "domain" in await idle_api.post("/tasks", request("lower"), None, 422)
    assert "step" in await idle_api.post("/tasks", request(inputs={"step": "wide"}), None, 422)
    for part in ("", "/evidence"):
        assert "not a simulation task" in await idle_api.get(f"/tasks/{run}{part}", None, 404)
