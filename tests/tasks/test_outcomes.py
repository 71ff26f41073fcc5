"""What a simulation's evidence means for its status, its chain and its report, through the real workflows."""

import asyncio
import math

import pytest

from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export, ParsedPage
from chainwright.starter.report.page import render
from support.builders import agent, calls, chain, task, when
from support.simulations import COOLING, request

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


async def page_of(project, run_id):
    """The words of a run's report, which has to hold."""
    evidence, laboratory = await project.client.evidence(run_id), AdapterRegistry(Project(project.root))
    page = ParsedPage(render(evidence))
    try:
        assert [
            fault for verdict in await check_export(Export(evidence, page), laboratory) for fault in verdict.faults
        ] == []
    finally:
        await laboratory.aclose()
    return " ".join(page.words)


async def test_a_single_run_completes_only_within_the_default_tolerance(project):
    fast = {"method": "rk4", "cooling_rate_per_s": 0.277}
    await project.work()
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
    assert "Weaker evidence" in await page_of(project, chosen.id)


async def test_a_fits_misfit_and_standard_errors_lead_its_reason_and_its_report(project):
    measurements = [[time, 21 + 60 * math.exp(-time / 1500) + 0.3 * math.sin(time)] for time in range(0, 2761, 60)]
    record = await project.run(request(COOLING), {"measurements": measurements})
    misfit = f"fit misses the data by {record.output['rms_residual_c']:.3g} °C RMS, and gives cooling_rate_per_s = "

    assert record.envelope["reason"].startswith(f"round 1: the {misfit}")
    assert f"Result The {misfit}" in await page_of(project, record.id)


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
