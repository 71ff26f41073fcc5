"""Simulations that need a project of their own: its adapter, its settings, or a worker to kill."""

import json
import os
import signal

import psutil
import pytest

from chainwright.activities.simulation.adapters import built_in_adapters
from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.runtime.store import Store
from chainwright.runtime.store.values import Values
from chainwright.schemas.summary import RunSummary
from chainwright.starter.runs.checks import os_user_name
from chainwright.starter.runs.record import load_envelope
from support.builders import agent, calls, chain, gated, path_of, reply_of, task, when
from support.project import is_running, kill, until
from support.rounds import InProcessRegistry
from support.simulations import COOLING, ENVELOPE, LOOPING, PHYSICAL, RIG, add_rig, published, request, stages


@pytest.fixture
def rig_in_process(project, monkeypatch):
    """Register the looping rig as a built-in adapter that computes in this process, to save process starts."""
    module = {}
    exec(RIG.replace("SETTINGS", LOOPING), module)
    runner = AdapterRunner(module["Rig"])
    monkeypatch.chdir(project.root)
    monkeypatch.setitem(built_in_adapters(), "RIG", runner)
    monkeypatch.setattr(AdapterRegistry, "reserve", InProcessRegistry(runner).reserve)


async def run(project, *arguments, **fields):
    return await project.run(request(*arguments, **fields), "")


def simulating(**fields):
    branches = [when("equals", status, "end") for status in ("completed", "failed", "blocked", "cancelled")]
    return chain(task("sim", "simulate", branches=branches, **fields))


@pytest.mark.usefixtures("rig_in_process")
async def test_the_envelope_is_valid_at_every_one_of_the_eleven_statuses(project):
    approved = await project.start(request(approval_requirements=["safety"]), "")
    await project.client.answer((await project.ask(approved)).id, "approve")
    cancelled = await project.start(request(approval_requirements=["safety"]), "")
    await project.ask(cancelled)
    await project.client.cancel(cancelled)
    others = [await project.start(each, "") for each in (request("NOWHERE"), request(inputs={"defect": "wrong"}))]

    values, seen = Values(Store(project.store)), set()
    for run_id in (approved, cancelled, *others):
        await project.result(run_id)
        for summary in map(RunSummary.model_validate, published((await project.histories(run_id))[0])):
            envelope = await load_envelope(values, summary, summary.simulation)
            ENVELOPE.validate(envelope)
            seen.add(envelope["status"])

    assert seen == set(ENVELOPE.schema["properties"]["status"]["enum"])
    assert len(seen) == 11
    timeline = (await project.client.evidence(approved)).timeline
    assert " ".join(change.status for change in timeline) == (
        "RECEIVED AUTHORIZED DISCOVERING_RESOURCES PLANNING WAITING_APPROVAL EXECUTING VALIDATING COMPLETED"
    )
    assert all(change.reason for change in timeline)
    assert [change.at for change in timeline] == sorted(change.at for change in timeline)


@pytest.mark.usefixtures("rig_in_process")
async def test_named_approvals_are_asked_together_and_spending_needs_someone_else(project):
    budget = {"max_external_usd": 5}
    run_id = await project.start(request(approval_requirements=["safety", "legal"], resource_budget=budget), "")
    await project.ask(run_id)
    safety, legal, spend = (await project.client.status(run_id)).approvals

    assert [ask.task for ask in (safety, legal, spend)] == ["safety", "legal", "external spend"]
    assert (await project.client.answer(legal.id, "approve", value={"inputs": {}})).state == "refused"
    for name in (os_user_name().upper(), ""):
        assert (await project.client.answer(spend.id, "approve", by=name)).state == "refused"
    for ask in (spend, safety):
        assert (await project.client.answer(ask.id, "approve", by="Ana")).state == "applied"
    assert ((await project.client.status(run_id)).status, project.calls) == ("WAITING_APPROVAL", [])
    await project.client.answer(legal.id, "approve", by=os_user_name())
    assert (await project.result(run_id)).status == "COMPLETED"


async def test_an_expired_approval_blocks_the_simulation(project):
    project.configure(task_approval_seconds=0.2)
    record = await run(project, COOLING, approval_requirements=["safety"])

    assert (record.status, record.steps) == ("BLOCKED", ())
    assert "expired" in record.error


async def approved_physical(project, **inputs):
    add_rig(project, PHYSICAL)
    fields = {"execution_policy": {"mode": "PHYSICAL"}, "inputs": inputs, "resource_budget": {"max_attempts": 3}}
    run_id = await project.start(request(**fields), "")
    ask = await project.ask(run_id)
    assert (ask.task, project.calls) == ("outside action", [])
    await project.client.answer(ask.id, "approve")
    return run_id


@pytest.mark.parametrize(("defect", "status"), [("", "COMPLETED"), ("raise", "FAILED")])
async def test_an_adapter_with_side_effects_is_approved_and_runs_once(project, defect, status):
    record = await project.result(await approved_physical(project, defect=defect))

    assert (record.status, stages(project).count(("run", 1))) == (status, 1)


async def test_an_adapter_with_side_effects_is_not_run_again_after_a_kill(project):
    worker = await project.spawn()
    run_id = await approved_physical(project, hold_at=1)
    await project.call(1)
    kill(worker)
    await project.work()
    record = await project.result(run_id)

    assert (record.status, record.error_kind, len(project.calls)) == ("FAILED", "outcome_unknown", 1)


async def test_an_adapter_that_never_returns_ends_at_its_own_budget_and_is_killed(project):
    add_rig(project, f"{LOOPING}; max_runtime_ms = 1500")
    record = await run(project, task_type="REFINE", inputs={"hold_at": 0.1})

    assert (record.status, record.error_kind, record.task) == ("FAILED", "budget", "round 2: experiment")
    assert (len(record.envelope["result_references"]), record.output) == (1, {"answer": 42.5})
    await until(lambda: not is_running(project.calls[-1]["pid"]), "the adapter to be killed")


async def test_a_step_of_a_picosecond_ends_at_the_budget_and_leaves_nothing_computing(project):
    worker = await project.spawn()
    record = await run(project, COOLING, inputs={"time_step_s": 1e-12}, resource_budget={"max_runtime_ms": 300})

    assert (record.status, record.error_kind) == ("FAILED", "budget")

    def idle():
        adapters = [each for each in psutil.Process(worker.pid).children(recursive=True) if is_running(each.pid)]
        return not any("simulation" in " ".join(each.cmdline()) and each.status() == "running" for each in adapters)

    await until(idle, "the adapter to stop")


@pytest.mark.parametrize(
    ("defect", "status", "runs"), [("raise", "FAILED", 3), ("crash", "FAILED", 3), ("raise once", "COMPLETED", 3)]
)
async def test_an_adapter_that_raises_or_crashes_is_tried_up_to_max_attempts(project, defect, status, runs):
    add_rig(project, "")
    record = await run(project, inputs={"defect": defect}, resource_budget={"max_attempts": 3})

    # Where it completes, the third run is the reproduction.
    assert (record.status, stages(project).count(("run", 1))) == (status, runs)
    assert status == "COMPLETED" or "attempt 3 of 3" in record.error


@pytest.mark.parametrize(("defect", "stage"), [("wrong", "failed verification"), ("random", "could not be reproduced")])
@pytest.mark.usefixtures("rig_in_process")
async def test_a_wrong_or_unrepeatable_adapter_never_completes_and_its_evidence_is_kept(project, defect, stage):
    record = await run(project, task_type="REFINE", inputs={"defect": defect}, constraints={"miss": 5})
    (result,) = (await project.client.evidence(record.id)).results

    assert (record.status, record.error_kind) == ("FAILED", "verification")
    assert stage in record.error
    assert result.level != "REPRODUCED_NUMERICAL_RESULT"


async def test_a_cancel_kills_the_adapter_and_keeps_the_finished_rounds(project):
    add_rig(project)
    run_id = await project.start(request(task_type="REFINE", inputs={"hold_at": 0.1}), "")
    held = await project.call(5)

    await project.client.cancel(run_id)
    record = await project.result(run_id)

    assert (record.status, len(record.envelope["result_references"]), record.output) == (
        "CANCELLED",
        1,
        {"answer": 42.5},
    )
    await until(lambda: not is_running(held["pid"]), "the adapter to be killed")


@pytest.mark.usefixtures("rig_in_process")
async def test_a_loop_that_runs_out_of_rounds_fails_and_reports_its_best(project):
    record = await project.run(request(task_type="REFINE", constraints={"max_iterations": 2}), "")
    evidence = await project.client.evidence(record.id)

    assert (record.status, record.error_kind, record.output) == ("FAILED", "unreachable", {"answer": 42.05})
    assert evidence.reported == evidence.results[1].id
    assert "0.1 in round 2" in record.error


async def test_a_worker_killed_in_round_three_repeats_neither_rounds_one_and_two_nor_spends_an_attempt(project):
    add_rig(project)
    worker = await project.spawn()
    budget = {"max_attempts": 1, "max_runtime_ms": 2500}
    run = await project.start(request(task_type="REFINE", inputs={"hold_at": 0.01}, resource_budget=budget), "")
    held = await project.call(9)

    kill(worker)
    await until(lambda: not is_running(held["pid"]), "the adapter to die with its worker")
    project.write("go", "")
    await project.work()
    record = await project.result(run)

    whole = [(stage, step) for step in (1, 0.1) for stage in ("run", "verify", "run", "feedback")]
    assert stages(project) == [*whole, ("run", 0.01), ("run", 0.01), ("verify", 0.01), ("run", 0.01)]
    assert (record.status, record.usage.repeated_calls) == ("COMPLETED", 1)


@pytest.mark.parametrize(
    ("given", "status"),
    [(request(), "COMPLETED"), (request(inputs={"defect": "wrong"}), "FAILED"), (request("NOWHERE"), "BLOCKED")],
    ids=["completed", "failed", "blocked"],
)
@pytest.mark.usefixtures("rig_in_process")
async def test_simulate_runs_a_child_and_its_eval_is_how_that_ended(project, given, status):
    record = await project.run(simulating(), given)
    child = await project.client.status(record.steps[0].child)

    assert path_of(record) == [("sim", 0, status.lower())]
    assert record.output == {
        "status": status,
        "outputs": child.output or {},
        "reason": child.envelope["reason"],
        "notes": [],
        "warnings": [],
        "result_references": child.envelope["result_references"],
    }
    assert (await project.client.evidence(record.id)).run_id == child.id


async def test_a_model_calls_the_adapters_as_tools_under_the_policy(project):
    add_rig(project, "")
    project.write("policy.json", gated(tools="simulation", tool="rig"))
    batch = calls({"step": 0.5}, {"mass_kg": -1}, tool="simulation.rig")
    batch["tool_calls"][1]["name"] = "simulation.aeronautics"
    project.model.script(batch, {"content": "Done."})
    run = await project.start(agent({"tools": ["simulation"]}))
    await project.client.answer((await project.ask(run)).id, "approve")
    record = await project.result(run)

    assert reply_of(record) == "Done."
    offered = {tool["function"]["name"]: tool["function"] for tool in project.model.requests[0].body["tools"]}
    assert len(offered) == 4
    assert "mass_kg" in offered["simulation__aeronautics"]["parameters"]["properties"]
    good, bad = (message["content"] for message in record.output["messages"][2:4])
    assert (json.loads(good)["status"], json.loads(good)["outputs"]) == ("COMPLETED", {"answer": 42.25})
    assert "mass_kg" in bad
    assert stages(project) == [("run", 0.5), ("verify", 0.5), ("run", 0.5)]


async def test_a_stage_that_is_lost_five_times_asks_an_operator_who_cannot_invent_its_result(project):
    add_rig(project)
    run = await project.start(request(inputs={"hold_at": 1}), "")
    for count in range(1, 6):
        os.kill((await project.call(count))["pid"], signal.SIGKILL)
    ask = await project.ask(run)

    assert (ask.kind, (await project.client.answer(ask.id, "done")).state) == ("lost_worker", "refused")
    project.write("go", "")
    await project.client.answer(ask.id, "retry")
    assert (await project.result(run)).status == "COMPLETED"
