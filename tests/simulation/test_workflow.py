"""Simulations on the real workflow with the built-in adapters: alone, in a chain, and in their reports."""

import asyncio
import json
import math
import random
from contextlib import aclosing

import pytest
import pytest_asyncio

from chainwright.activities.simulation.adapters import built_in_adapters
from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export, ParsedPage
from chainwright.starter.runs.checks import os_user_name
from support.builders import agent, calls, chain, path_of, task, when
from support.command import Command
from support.evidence import render
from support.model_server import ModelServer
from support.project import ProjectHarness
from support.rounds import InProcessRegistry
from support.simulations import COOLING, request

LOOP = "ADAPTIVE_DISCOVERY_LOOP"
ROUND = ["run_experiment", "verify_result", "reproduce_result", "give_feedback"]
CLIPPED = {"duration_s": 0.5, "torque_limits_nm": [22, 100]}
OSCILLATOR = """
from pydantic import BaseModel
from scipy.integrate import solve_ivp
from chainwright.starter import Adapter

class Oscillator(Adapter):
    domain = "OSCILLATOR"
    step_input = "dt"

    class Inputs(BaseModel):
        dt: float = 10

    def run(self, inputs):
        solved = solve_ivp(lambda _, y: (y[1], -400 * y[0]), (0, 1), (1e-5, 0), max_step=inputs.dt)
        return {"x_m": solved.y[0, -1]}
"""


pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def project(temporal, shared_renderer, tmp_path_factory):
    """One project and worker for the whole module, so that the adapters' process imports SciPy only once."""
    with pytest.MonkeyPatch.context() as patch, ModelServer() as model:
        patch.setenv("TEMPORAL_ADDRESS", temporal.address)
        root = tmp_path_factory.mktemp("simulations") / "project"
        async with ProjectHarness(root, model, renderer=shared_renderer) as project:
            await project.work()
            yield project


async def page_of(project, run_id, adapters=None):
    """Return the words of a run's report, after checking that it holds."""
    evidence = await project.client.evidence(run_id)
    page = ParsedPage(render(evidence))
    adapters = adapters or InProcessRegistry(built_in_adapters()[evidence.envelope["domain"]])
    outcomes = await check_export(Export(evidence, page), adapters)
    assert [problem for outcome in outcomes for problem in outcome.problems] == []
    return " ".join(page.words)


async def run(project, *arguments, **fields):
    return await project.run(request(*arguments, **fields), "")


def simulating(**fields):
    branches = [when("equals", status, "end") for status in ("completed", "failed", "blocked", "cancelled")]
    return chain(task("sim", "simulate", branches=branches, **fields))


def activities(history):
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events)
    return [name for name in names if name]


async def test_the_default_request_gives_a_verified_reproduced_number_and_its_envelope(project):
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


async def test_one_rejection_blocks_the_simulation_with_who_and_why(project):
    run_id = await project.start(request(COOLING, approval_requirements=["safety", "legal"]), "")
    await project.client.answer((await project.ask(run_id)).id, "reject", by="Ana", reason="no guard rail")
    record = await project.result(run_id)

    assert (record.status, [ask.outcome for ask in record.approvals]) == ("BLOCKED", ["rejected", "cancelled"])
    assert '"safety" was rejected by Ana: no guard rail' in record.error


async def test_a_task_type_that_names_no_loop_is_a_label_with_a_warning(project):
    record = await run(project, COOLING, task_type="DESIGN_REVIEW")

    assert (record.status, list(record.warnings)) == ("COMPLETED", record.envelope["warnings"])
    assert "runs once" in record.warnings[0]


async def test_a_goal_out_of_reach_fails_with_its_evidence(project):
    far = await run(project, "ROBOTICS", inputs={"target_m": [5, 5]})
    coarse = await run(project, COOLING, inputs={"method": "euler", "time_step_s": 10})

    assert (far.status, len(far.envelope["result_references"])) == ("FAILED", 1)
    assert (coarse.status, coarse.error_kind) == ("FAILED", "unreachable")


async def test_the_defaults_reach_a_millionth_of_a_degree_in_four_activities_a_round(project):
    constraints = {"endpoint_error_tolerance_c": 1e-6, "max_iterations": 6}
    record = await project.run(request(COOLING, task_type=LOOP, constraints=constraints), "")
    results = (await project.client.evidence(record.id)).results

    assert record.status == "COMPLETED"
    assert abs(record.output["final_temperature_c"] - (20 + 80 * math.exp(-7))) <= 1e-6
    assert (results[0].inputs["method"], results[0].inputs["time_step_s"]) == ("euler", 10)
    assert 1 < len(results) <= 6
    assert all(result.feedback.why for result in results)
    assert activities((await project.histories(record.id))[0]) == ROUND * len(results)


async def test_no_simulation_completes_with_a_true_error_above_its_tolerance(project):
    draw, cases = random.Random(4), []
    for _ in range(14):
        rate, duration = 10 ** draw.uniform(-3, 0), 10 ** draw.uniform(0, 2.5)
        inputs = {
            "initial_temperature_c": draw.uniform(-50, 900),
            "ambient_temperature_c": draw.uniform(-20, 40),
            "cooling_rate_per_s": rate,
            "duration_s": duration,
            "time_step_s": duration * 10 ** draw.uniform(-2, 0),
            "method": draw.choice(["euler", "heun", "rk4"]),
        }
        constraints = {"endpoint_error_tolerance_c": 10 ** draw.uniform(-6, 1), "max_iterations": draw.randint(1, 3)}
        cases.append(request(COOLING, task_type=LOOP, inputs=inputs, constraints=constraints))
    records = await asyncio.gather(*(project.run(case, "") for case in cases))

    assert {record.status for record in records} == {"COMPLETED", "FAILED"}
    for case, record in zip(cases, records, strict=True):
        given = case["inputs"]
        gap = given["initial_temperature_c"] - given["ambient_temperature_c"]
        exact = given["ambient_temperature_c"] + gap * math.exp(-given["cooling_rate_per_s"] * given["duration_s"])
        if record.status == "COMPLETED":
            assert (
                abs(record.output["final_temperature_c"] - exact) <= case["constraints"]["endpoint_error_tolerance_c"]
            )


async def test_an_unstable_round_is_corrected_by_feedback(project):
    record = await project.run(request(COOLING, task_type=LOOP), {"time_step_s": 50})
    first, *_ = (await project.client.evidence(record.id)).results

    assert (record.status, first.verification.unstable, first.level) == ("COMPLETED", True, None)


async def test_a_single_run_completes_only_within_the_default_tolerance(project):
    fast = {"method": "rk4", "cooling_rate_per_s": 0.277}
    short, chosen, given = await asyncio.gather(
        *(project.run(request(COOLING), each) for each in ({"duration_s": 20}, fast, {**fast, "time_step_s": 10}))
    )

    assert [record.status for record in (short, chosen, given)] == ["COMPLETED", "COMPLETED", "FAILED"]
    assert short.output["final_temperature_c"] == pytest.approx(20 + 80 * math.exp(-1.4), abs=0.01)
    assert chosen.output["final_temperature_c"] == pytest.approx(20, abs=0.01)
    assert "63.5 in round 1, is above the tolerance of 0.01" in given.error
    assert "(chosen)" in await page_of(project, chosen.id)


@pytest.mark.long
async def test_step_halving_fails_a_step_that_has_no_effect_and_chooses_one_that_is_left_open(project):
    project.write("adapters/oscillator.py", OSCILLATOR)
    budget = {"max_runtime_ms": 30_000}
    given, chosen = [
        await project.run(request("OSCILLATOR", resource_budget=budget), each) for each in ({"dt": 10}, {})
    ]

    assert (given.status, given.error_kind, chosen.status) == ("FAILED", "verification", "COMPLETED")
    assert chosen.output["x_m"] == pytest.approx(1e-5 * math.cos(20), rel=1e-3, abs=0)
    async with aclosing(AdapterRegistry(Project(project.root))) as adapters:
        assert "Weaker evidence" in await page_of(project, chosen.id, adapters)


async def test_a_fits_misfit_and_standard_errors_lead_its_reason_and_its_report(project):
    measurements = [[time, 21 + 60 * math.exp(-time / 1500) + 0.3 * math.sin(time)] for time in range(0, 2761, 60)]
    record = await project.run(request(COOLING), {"measurements": measurements})
    misfit = f"fit misses the data by {record.output['rms_residual_c']:.3g} °C RMS, and gives cooling_rate_per_s = "

    assert record.envelope["reason"].startswith(f"round 1: the {misfit}")
    assert f"COMPLETED The {misfit}" in await page_of(project, record.id)


async def test_a_request_that_would_be_refused_is_a_failed_attempt(project):
    record = await project.run(simulating(), request(COOLING, inputs={"duration_s": -1}))

    assert (record.error_kind, record.steps[0].child) == ("task", None)
    assert "duration_s" in record.error


async def test_a_childs_ask_shows_on_its_chain_and_a_cancel_reaches_the_child(project):
    run = await project.start(simulating(), request(COOLING, approval_requirements=["safety"]))
    ask = await project.ask(run)

    assert ask.run_id != run
    assert (await project.client.status(run)).status == "WAITING_APPROVAL"
    await project.client.cancel(run)
    assert ((await project.result(run)).status, (await project.result(ask.run_id)).status) == ("CANCELLED", "CANCELLED")


async def test_a_child_that_is_cancelled_alone_lets_its_chain_continue(project):
    run = await project.start(simulating(), request(COOLING, approval_requirements=["safety"]))
    await project.client.cancel((await project.ask(run)).run_id)

    assert path_of(await project.result(run)) == [("sim", 0, "cancelled")]


async def test_notes_and_warnings_reach_the_chain_its_record_the_envelope_and_the_report(project):
    record = await project.run(chain(task("sim", "simulate")), request("ROBOTICS", inputs=CLIPPED, colour="red"))
    envelope = (await project.client.status(record.steps[0].child)).envelope
    (note,), (warning,) = record.output["notes"], record.output["warnings"]

    assert "shoulder torque is clipped" in note
    assert "colour" in warning
    assert (envelope["notes"], envelope["warnings"]) == ([note], [warning])
    for output in (" ".join(record.warnings), await page_of(project, record.id)):
        assert note in output
        assert warning in output


async def test_a_model_is_told_that_flight_at_mach_3_failed_and_why(project):
    project.model.script(calls({"airspeed_m_s": 1000}, tool="simulation.aeronautics"), {"content": "Done."})
    record = await project.run(agent({"tools": ["simulation"]}))
    told = record.output["messages"][2]["content"]

    assert "FAILED" in told
    assert "Level flight is at Mach 3.01" in told


@pytest.mark.parametrize(("branches", "status"), [([], "BLOCKED"), ([when("equals", "rejected", "end")], "COMPLETED")])
async def test_the_report_of_a_chain_shows_its_own_status_and_who_rejected_the_number(project, branches, status):
    sign_off = task("sign_off", "approval", branches=branches)
    run = await project.start(chain(task("sim", "simulate", goto="sign_off"), sign_off), request(COOLING))
    await project.client.answer((await project.ask(run)).id, "reject", by="Ana", reason="wrong alloy")
    await project.result(run)
    page = await page_of(project, run)

    assert page.startswith(f"{status}: A test")
    assert "The approval “sign_off” was rejected." in page
    assert "reject by Ana" in page
    assert "wrong alloy" in page
    assert "Nobody was asked" not in page


async def test_the_command_exports_a_real_run_and_checks_it(project):
    run = await project.run(request(COOLING, task_type="ADAPTIVE_DISCOVERY_LOOP"), {})
    cli = Command(project.root)
    written = (await cli("report", run.id)).out.strip()
    assert "The evidence holds" in (await cli("report", "--check", written)).out

    data = (await cli("report", run.id, "--json")).json
    data["results"][-1]["verification"]["error"] /= 2
    project.write("doctored.json", json.dumps(data))
    assert "verification.error is recorded as" in (await cli("report", "--check", "doctored.json", code=1)).out
    await cli("report", "--check", "chainwright.toml", code=2)
