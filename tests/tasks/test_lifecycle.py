"""A simulation task from its request to each way of ending."""

import psutil
import pytest

from chainwright.runtime.store import Store
from chainwright.runtime.store.values import Values
from chainwright.schemas import RefusedError
from chainwright.schemas.contracts import RunSummary
from chainwright.starter.evidence import load_envelope
from chainwright.starter.runs.checks import os_user_name
from support.project import is_running, kill, until
from support.simulations import COOLING, ENVELOPE, LOOPING, PHYSICAL, add_rig, published, request, stages


async def run(project, *arguments, **fields):
    return await project.run(request(*arguments, **fields), "")


async def test_the_default_task_gives_a_verified_reproduced_number_and_its_envelope(project):
    record = await run(project, COOLING)
    (result,) = (await project.client.evidence(record.id)).results

    assert (record.status, result.level) == ("COMPLETED", "REPRODUCED_NUMERICAL_RESULT")
    assert record.output["final_temperature_c"] == pytest.approx(20.072951, abs=0.01)
    assert record.output["reference_temperature_c"] == pytest.approx(20.072951, abs=1e-6)
    envelope = record.envelope
    assert (envelope["originator"], envelope["network_scope"], envelope["task_type"]) == (
        os_user_name(),
        "local",
        "SIMULATION",
    )
    assert (envelope["inputs"], envelope["result_references"]) == (result.inputs, [result.id])
    assert (envelope["constraints"], result.chosen) == ({"endpoint_error_tolerance_c": 0.01}, ("time_step_s",))
    assert envelope["resource_budget"] == {"max_external_usd": 0, "max_runtime_ms": 10_000, "max_attempts": 2}
    assert set(envelope["expected_outputs"]) <= set(record.output)


async def test_the_envelope_is_valid_at_every_one_of_the_eleven_statuses(project):
    add_rig(project)
    approved = await project.start(request(approval_requirements=["safety"]), "")
    await project.client.answer((await project.ask(approved)).id, "approve")
    cancelled = await project.start(request(approval_requirements=["safety"]), "")
    await project.ask(cancelled)
    await project.client.cancel(cancelled)
    others = [await project.start(each, "") for each in (request("NOWHERE"), request(inputs={"fault": "wrong"}))]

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


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"objective": ""}, "objective"),
        ({"resource_budget": {"max_attempts": 9}}, "max_attempts"),
        ({"inputs": {"time_stepp_s": 1}}, "time_stepp_s"),
        ({"inputs": {"duration_s": float("nan")}}, "duration_s|NaN"),
        ({"inputs": {"initial_temperature_c": -300}}, "initial_temperature_c"),
        ({"domain": "AERONAUTICS", "inputs": {"mass_kg": -1}}, "mass_kg"),
        ({"authorized_principal": "someone else"}, "authorized_principal"),
        ({"network_scope": "elsewhere"}, "network_scope"),
        ({"task_type": "ADAPTIVE_DISCOVERY_LOOP", "domain": "ROBOTICS"}, "SCIENTIFIC_DISCOVERY"),
        ({"task_type": "ADAPTIVE_DISCOVERY_LOOP", "constraints": {"max_iterations": 7}}, "max_iterations"),
        ({"constraints": {"endpoint_error_tolerance_c": 1e-9}}, "endpoint_error_tolerance_c"),
        ({"constraints": {"endpoint_error_tolerence_c": 1}}, 'did you mean "endpoint_error_tolerance_c"'),
        ({"constraints": {"tolerance": 1}}, "constraints.tolerance; use one of: endpoint_error_tolerance_c"),
        ({"constraints": {"duration_s": 1}}, "belongs in inputs"),
        ({"method": "rk4"}, '"method" would have no effect where it is'),
        ({"constraints": {"max_iterations": 3}}, 'set task_type to "ADAPTIVE_DISCOVERY_LOOP"'),
        ({"domain": "AERONAUTICS", "constraints": {"max_drag_n": 500}}, "nothing would enforce constraints.max_drag_n"),
        ({"task_type": "ADAPTIVE_DISCOVERY"}, 'did you mean "ADAPTIVE_DISCOVERY_LOOP"'),
        ({"task_type": "adaptive discovery loop"}, 'did you mean "ADAPTIVE_DISCOVERY_LOOP"'),
        ({"task_type": "OPTIMIZE", "constraints": {"minimize": "drag_n"}}, "nothing would enforce"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_before_anything_starts(project, fields, named):
    with pytest.raises(RefusedError, match=named):
        await project.client.start(request(COOLING) | fields)
    assert not project.store.exists()


async def test_what_cannot_run_is_blocked_and_nobody_is_asked(project):
    cases = [
        ({"domain": "GEOLOGY"}, "GEOLOGY", "ROBOTICS"),
        ({"required_capabilities": ["TELEPATHY"]}, "TELEPATHY", "THERMAL_MODELING"),
        ({"evidence_requirements": {"minimum_level": "FIELD_TESTED"}}, "FIELD_TESTED", "REPRODUCED_NUMERICAL_RESULT"),
        ({"execution_policy": {"mode": "PHYSICAL"}}, "PHYSICAL", "SIMULATION"),
    ]
    for fields, missing, existing in cases:
        record = await project.run(request(COOLING, approval_requirements=["safety"]) | fields, "")

        assert (record.status, record.approvals, record.steps) == ("BLOCKED", (), ())
        assert missing in record.error
        assert existing in record.error


async def test_named_approvals_are_asked_together_and_spending_needs_someone_else(project):
    add_rig(project)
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


async def test_one_rejection_blocks_the_task_with_who_and_why(project):
    run_id = await project.start(request(COOLING, approval_requirements=["safety", "legal"]), "")
    await project.client.answer((await project.ask(run_id)).id, "reject", by="Ana", reason="no guard rail")
    record = await project.result(run_id)

    assert (record.status, [ask.outcome for ask in record.approvals]) == ("BLOCKED", ["rejected", "cancelled"])
    assert '"safety" was rejected by Ana: no guard rail' in record.error


async def test_an_expired_approval_blocks_the_task(project):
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


@pytest.mark.parametrize(("fault", "status"), [("", "COMPLETED"), ("raise", "FAILED")])
async def test_an_adapter_that_acts_on_the_world_is_approved_and_runs_once(project, fault, status):
    record = await project.result(await approved_physical(project, fault=fault))

    assert (record.status, stages(project).count(("run", 1))) == (status, 1)


async def test_an_adapter_that_acts_on_the_world_is_not_run_again_after_a_kill(project):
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
    await project.spawn()
    record = await run(project, COOLING, inputs={"time_step_s": 1e-12}, resource_budget={"max_runtime_ms": 300})

    assert (record.status, record.error_kind) == ("FAILED", "budget")

    def idle():
        adapters = [each for each in psutil.Process().children(recursive=True) if is_running(each.pid)]
        return not any("simulation" in " ".join(each.cmdline()) and each.status() == "running" for each in adapters)

    await until(idle, "the adapter to stop")


@pytest.mark.parametrize(
    ("fault", "status", "runs"), [("raise", "FAILED", 3), ("crash", "FAILED", 3), ("raise once", "COMPLETED", 3)]
)
async def test_an_adapter_that_raises_or_crashes_is_tried_up_to_max_attempts(project, fault, status, runs):
    add_rig(project, "")
    record = await run(project, inputs={"fault": fault}, resource_budget={"max_attempts": 3})

    # Where it completes, the third run is the reproduction.
    assert (record.status, stages(project).count(("run", 1))) == (status, runs)
    assert status == "COMPLETED" or "attempt 3 of 3" in record.error


@pytest.mark.parametrize(("fault", "stage"), [("wrong", "failed verification"), ("random", "could not be reproduced")])
async def test_a_wrong_or_unrepeatable_adapter_never_completes_and_its_evidence_is_kept(project, fault, stage):
    add_rig(project)
    record = await run(project, task_type="REFINE", inputs={"fault": fault}, constraints={"miss": 5})
    (result,) = (await project.client.evidence(record.id)).results

    assert (record.status, record.error_kind) == ("FAILED", "verification")
    assert stage in record.error
    assert result.level != "REPRODUCED_NUMERICAL_RESULT"


async def test_a_goal_out_of_reach_fails_with_its_evidence(project):
    far = await run(project, "ROBOTICS", inputs={"target_m": [5, 5]})
    coarse = await run(project, COOLING, inputs={"method": "euler", "time_step_s": 10})

    assert (far.status, len(far.envelope["result_references"])) == ("FAILED", 1)
    assert (coarse.status, coarse.error_kind) == ("FAILED", "unreachable")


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


async def test_a_task_type_that_names_no_loop_is_a_label_with_a_warning(project):
    record = await run(project, COOLING, task_type="DESIGN_REVIEW")

    assert (record.status, list(record.warnings)) == ("COMPLETED", record.envelope["warnings"])
    assert "runs once" in record.warnings[0]
