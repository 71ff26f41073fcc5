"""Studies that must not end as a success, or as a failure that a chain may handle."""

import pytest

from chainwright.activities.simulation.registry import AdapterProcess
from support.studies import bowl_source, optimization, study

pytestmark = pytest.mark.long


async def test_a_first_trial_does_not_win_because_the_adapter_spoils_the_later_ones(project):
    project.write("adapters/bowl.py", bowl_source())
    vary = {"x": {"choices": [1.001, 1, 0.999]}}

    record = await project.run(optimization({"remembers": True}, vary=vary, parallel=1), "")

    assert (record.error_kind, "trial 3 differs in a new process" in record.error) == ("verification", True)


async def test_a_rejected_study_is_a_refusal_in_a_chain_and_no_failure(project):
    project.write("adapters/bowl.py", bowl_source())
    request = optimization(max_evaluations=2, approve_every=1)
    project.write("workflows/asking.json", request)
    ends = [{"id": name, "set": name, "next": "end"} for name in ("failed", "denied")]
    for first, expected in (
        ({"simulate": request}, "BLOCKED"),
        ({"simulate": request, "on_denied": "denied"}, "denied"),
        ({"call": "asking"}, "BLOCKED"),
    ):
        search = {"id": "search", **first, "on_failure": "failed", "next": "end"}
        run = await project.start({"id": "design", "tasks": [search, *ends]}, "")
        await project.client.answer((await project.ask(run)).id, "reject")
        record = await project.result(run)

        assert (record.output if record.status == "COMPLETED" else record.status) == expected


async def test_a_built_in_adapter_s_answer_is_reproduced_in_a_new_process_each_time(project, monkeypatch):
    children, reproduce = [], AdapterProcess.reproduce

    async def noting(process, result):
        children.append(process._child)
        return await reproduce(process, result)

    monkeypatch.setattr(AdapterProcess, "reproduce", noting)
    request = study("UNCERTAINTY", domain="AERONAUTICS", distributions={"mass_kg": {"normal": [1100, 9]}}, samples=2)

    records = [await project.run(request, "") for _ in range(2)]

    assert [record.status for record in records] == ["COMPLETED"] * 2
    assert len(set(children)) == 2


@pytest.mark.parametrize("form", ["short", "full"])
async def test_a_chain_does_not_handle_a_trial_whose_outcome_is_unknown_as_a_failure(project, form):
    project.write("adapters/rig.py", bowl_source('modes = ("SIMULATION", "PHYSICAL")'))
    request = optimization(vary={"x": {"choices": [5]}})
    branches = [{"operator": "equals", "when": "failed", "goto": "after"}, {"operator": "default", "goto": "end"}]
    search = {
        "short": {"id": "search", "simulate": request, "on_failure": "after"},
        "full": {"id": "search", "handler": "simulate", "transition": {"branches": branches, "on_failure": "after"}},
    }[form]
    run = await project.start({"id": "design", "tasks": [search, {"id": "after", "set": 0}]}, request)

    await project.client.answer((await project.ask(run)).id, "approve")

    assert (await project.result(run)).error_kind == "outcome_unknown"


async def test_a_retry_that_finds_another_answer_under_the_same_bound_reproduces_that_one(project):
    project.write("adapters/bowl.py", bowl_source())
    project.write("workflows/ask.json", {"id": "ask", "tasks": [{"id": "think", "llm": "Propose."}]})
    project.model.respond = lambda _: {"content": '[{"x": 3, "y": 0}]'}
    first = await project.run(optimization(proposer="ask", max_evaluations=2), "")
    project.model.respond = lambda _: {"content": '[{"x": 1, "y": -2}]'}

    await project.client.retry(first.id, max_evaluations=2)
    record = await project.result(first.id)

    assert (first.output["evaluations"], record.output["best"]["inputs"]) == (1, {"x": 1, "y": -2})
    assert [call["at"] for call in project.calls] == [[3, 0], [3, 0], [1, -2], [1, -2]]
