"""Honest evidence from another machine holds, and evidence that was changed beyond its solver's accuracy does not."""

import math

import pytest
from pydantic import BaseModel

from chainwright.activities.simulation.adapter import AdapterError
from chainwright.activities.simulation.adapters import built_in_adapters
from chainwright.activities.simulation.adapters.arm import Arm
from chainwright.activities.simulation.adapters.arm.solve import Linkage
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.schemas import Check, Experiment, Series, Verification
from chainwright.starter import Adapter
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export
from support.evidence import edited, evidence_of
from support.rounds import InProcessRegistry, one_round

ARM = built_in_adapters()["ROBOTICS"]


class OtherRounding(Linkage):
    """Differs in the last bit, as another processor does. That is enough to make the integrator take other steps."""

    def dynamics(self, angles, speeds):
        inertia, (shoulder, elbow) = super().dynamics(angles, speeds)
        return inertia, (math.nextafter(shoulder, math.inf), math.nextafter(elbow, 0))


def other_arm():
    return AdapterRunner(type("Arm", (Arm,), {"run": lambda _, inputs: OtherRounding(inputs).move()}))


def noisy(noise, tolerance=(1e-5, 1e-8)):
    """Return an adapter whose numbers are off by `noise`, and whose long series has its extremes in the noise."""

    class Noisy(Adapter):
        domain = "NOISY"

        class Inputs(BaseModel):
            pass

        def run(self, inputs):
            flat = [1 + noise * math.sin(x) for x in range(1000)]
            series = Series(name="flat", x_label="x", y_label="y", x=range(1000), y=flat)
            return Experiment(outputs={"large": 5.0 * (1 + noise), "zero": noise / 1000}, series=[series])

        def verify(self, inputs, experiment):
            residual = Check(name="residual", passed=True, measured=abs(noise), limit=1.0)
            return Verification(checks=[residual], error=1e-4 + noise / 1000)

        def reproduction_tolerance(self, inputs):
            return tolerance

    return AdapterRunner(Noisy)


def evidence_from(runner, inputs, reproduced_by=None):
    result = one_round(runner, inputs)
    return evidence_of([result.replace(reproduction=(reproduced_by or runner).reproduce(result))])


async def problems(evidence, runner):
    outcomes = await check_export(Export(evidence), InProcessRegistry(runner))
    return " ".join(problem for outcome in outcomes for problem in outcome.problems)


@pytest.fixture(scope="module")
def clipped():
    """A move with clipped torques, run on one machine and reproduced on another."""
    return evidence_from(ARM, {"duration_s": 0.5, "torque_limits_nm": [22, 100]}, other_arm())


async def test_an_adaptive_solvers_evidence_holds_on_both_machines(clipped):
    assert 0 < clipped.results[0].reproduction.measured < 1e-7
    assert await problems(clipped, ARM) == await problems(clipped, other_arm()) == ""


@pytest.mark.parametrize(
    ("path", "named"),
    [
        (("experiment", "outputs", "peak_torque_nm"), "peak_torque_nm"),
        (("experiment", "outputs", "joint_angles_rad", 1), "joint_angles_rad[1]"),
        (("experiment", "series", 4, "y", 70), "series[4].y[70]"),
        (("verification", "checks", 5, "measured"), "checks[5].measured"),
        (("reproduction", "limit"), "not with the outcome on record"),
    ],
)
async def test_a_change_in_the_fifth_digit_is_still_caught(clipped, path, named):
    def edit(data):
        data = data["results"][0]
        for step in path[:-1]:
            data = data[step]
        data[path[-1]] *= 1.00001

    assert named in await problems(edited(clipped, edit), ARM)


async def test_a_projects_adapter_holds_within_the_tolerance_that_it_declares_and_no_further():
    evidence = evidence_from(noisy(2e-6), {})

    assert await problems(evidence, noisy(-2e-6)) == ""
    assert "outputs.large" in await problems(evidence, noisy(2e-5))
    assert "outputs.large" in await problems(evidence, noisy(-2e-6, (0, 0)))
    assert "outputs.zero" in await problems(evidence, noisy(-2e-6, (1e-5, 0)))


def test_no_adapter_can_allow_more_than_a_thousandth():
    check = noisy(0.01, (1, 1e-3)).reproduce(one_round(noisy(0), {}))

    assert (check.passed, check.limit) == (False, 1e-3)


@pytest.mark.parametrize("tolerance", [1e-6, (1e-6,), (math.nan, 0), (1e-6, math.inf), (1e-6, -1), ("1e-6", 0)])
def test_a_malformed_tolerance_is_the_adapters_error(tolerance):
    with pytest.raises(AdapterError, match=r"must return \(relative, absolute\)"):
        noisy(0, tolerance).reproduction_tolerance({})
