"""Step halving, on solvers whose true answers are known."""

import math
import random
import warnings
from bisect import bisect_left
from collections import Counter
from contextlib import suppress

import pytest
from pydantic import BaseModel, Field
from scipy.integrate import ode, solve_ivp

from chainwright.activities.simulation import halving
from chainwright.activities.simulation.adapters.cooling import euler, heun, rk4
from chainwright.activities.simulation.runner import DEFAULT_SECONDS, AdapterRunner
from chainwright.schemas import Loop, Proposal
from chainwright.starter import Adapter
from support.rounds import failed, one_round, run_simulation

TOLERANCE = Adapter.step_tolerance
EVALUATION_SECONDS = 2e-4


class OutOfTime(BaseException):
    """Stands for the kill at the end of a simulation's budget."""


class Clock:
    """Time that passes only when a solver works, so that a test halves as often on any machine."""

    now = 0.0

    @classmethod
    def spend(cls, seconds):
        cls.now += seconds
        if cls.now > DEFAULT_SECONDS:
            raise OutOfTime


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    Clock.now = 0
    monkeypatch.setattr(halving, "monotonic", lambda: Clock.now)


class Decay(Adapter):
    """dy/dt = -rate y for one second, in fixed steps."""

    domain = "SOLVER"
    outputs = ("y",)
    step_input = "dt"

    class Inputs(BaseModel):
        dt: float = Field(0.1, ge=1e-7)
        start: float = 1
        rate: float = 1
        method: str = "euler"
        at: float = 0.33
        width: float = 0.001
        dose: float = 1

    def run(self, inputs):
        advance, y = {"euler": euler, "heun": heun, "rk4": rk4}[inputs.method], inputs.start
        count = math.ceil(1 / inputs.dt)
        Clock.spend(count * 2e-5)
        slope, step = (-inputs.rate).__mul__, 1 / count
        for _ in range(count):
            y = advance(slope, y, step)
        return {"y": y}

    @staticmethod
    def truth(inputs):
        return inputs["start"] * math.exp(-inputs["rate"])


def solve_adaptively(slopes, start, method, max_step):
    """Return the first component at time 1, with SciPy's default tolerances, and charge for each evaluation."""
    evaluations = 0

    def counted(time, state):
        nonlocal evaluations
        evaluations += 1
        return slopes(time, state)

    if method in ("RK23", "RK45"):
        if 3 / max_step * EVALUATION_SECONDS > DEFAULT_SECONDS:
            raise OutOfTime
        end = solve_ivp(counted, (0, 1), start, method, max_step=max_step).y[0, -1]
    else:
        # SciPy's compiled solvers are ten times quicker. The clock runs out before `nsteps` does.
        solver = ode(counted).set_integrator(method, rtol=1e-3, atol=1e-6, max_step=max_step, nsteps=50_000)
        with warnings.catch_warnings(action="ignore"):
            end = solver.set_initial_value(start).integrate(1)[0]
    Clock.spend(evaluations * EVALUATION_SECONDS)
    return end


class Adaptive(Decay):
    """y'' = -rate² y, by a solver with loose tolerances of its own."""

    def run(self, inputs):
        def slopes(_, state):
            return state[1], -(inputs.rate**2) * state[0]

        return {"y": solve_adaptively(slopes, (inputs.start, 0), inputs.method, inputs.dt)}

    @staticmethod
    def truth(inputs):
        return inputs["start"] * math.cos(inputs["rate"])


class Pulse(Decay):
    """The decay, by Euler, with a dose that arrives evenly during a short time."""

    def run(self, inputs):
        count, y = math.ceil(1 / inputs.dt), inputs.start
        Clock.spend(count * 1e-5)
        starts, ends = (
            bisect_left(range(count), at, key=lambda n: n / count) for at in (inputs.at, inputs.at + inputs.width)
        )
        rate = inputs.rate
        for steps, inflow in ((starts, 0.0), (ends - starts, inputs.dose / inputs.width), (count - ends, 0.0)):
            for _ in range(steps):
                y += (inflow - rate * y) / count
        return {"y": y}

    @staticmethod
    def truth(inputs):
        rate, width = inputs["rate"], inputs["width"]
        spread = math.expm1(rate * width) / (rate * width) if rate else 1
        return Decay.truth(inputs) + inputs["dose"] * spread * math.exp(-rate * (1 - inputs["at"]))


class Bump(Decay):
    """The same with a bell-shaped dose, by an adaptive solver."""

    def run(self, inputs):
        def slope(time, y):
            bell = math.exp(-(((time - inputs.at) / inputs.width) ** 2)) / (inputs.width * math.sqrt(math.pi))
            return [inputs.dose * bell - inputs.rate * y[0]]

        return {"y": solve_adaptively(slope, (inputs.start,), "dopri5", inputs.dt)}

    @staticmethod
    def truth(inputs):
        rate = inputs["rate"]
        return Decay.truth(inputs) + inputs["dose"] * math.exp(
            (rate * inputs["width"] / 2) ** 2 - rate * (1 - inputs["at"])
        )


def looping(adapter):
    def feedback(self, rounds, tolerance):
        return Proposal(changes={"dt": rounds[-1].inputs["dt"] / 6}, why="it is too long")

    loop = Loop(task_type="REFINE", tolerance="miss", default_tolerance=1e-4)
    return type(adapter.__name__, (adapter,), {"loop": loop, "feedback": feedback})


def verified(adapter, **inputs):
    return one_round(AdapterRunner(adapter), inputs)


def giving(outputs):
    """An adapter whose outputs are a function of its step."""
    return type("Mine", (Decay,), {"outputs": (), "run": lambda self, inputs: outputs(inputs.dt)})


def miss(adapter, result):
    return abs(result.outputs["y"] - adapter.truth(result.inputs))


@pytest.mark.parametrize(
    ("adapter", "inputs"),
    [
        pytest.param(Adaptive, {"method": "RK45", "rate": 40, "dt": 1000}, id="a step too long to matter"),
        pytest.param(Pulse, {"start": 0, "rate": 0}, id="a pulse that the steps jump over"),
        pytest.param(Pulse, {"rate": 0.01}, id="such a pulse on a background that converges"),
        pytest.param(Bump, {"width": 0.002, "at": 0.53, "dt": 1}, id="such a pulse in an adaptive solver"),
        pytest.param(Decay, {"rate": 10, "dt": 0.02}, id="a small output"),
    ],
)
def test_a_wrong_result_fails_with_an_error_that_is_not_understated(adapter, inputs):
    result = verified(adapter, **inputs)

    assert miss(adapter, result) > 10 * TOLERANCE * abs(adapter.truth(result.inputs))
    assert (list(failed(result)), result.verification.unstable) == (["step halving"], True)
    assert result.error >= miss(adapter, result)


@pytest.mark.parametrize("outputs", [{"y": 3.0}, {"y": 0}, {"y": "fine"}, {}])
def test_results_that_never_change_prove_nothing(outputs):
    result = verified(giving(lambda _: outputs))

    assert "equal results prove nothing" in failed(result)["step halving"]
    assert (result.error, result.verification.unstable) == (None, False)


def test_a_result_that_keeps_drifting_fails_however_little_it_moves():
    result = verified(giving(lambda step: {"y": 1 + 1e-6 * math.log(step)}))

    assert "does not converge" in failed(result)["step halving"]


def test_a_small_number_in_a_vector_is_judged_by_its_own_size_and_a_curve_by_its_largest():
    vector = verified(giving(lambda step: {"state": [1000, 4.5e-5 * (1 - 6 * step)]}))
    curve = verified(giving(lambda step: {"path": [x + step / 1000 for x in range(-10, 11)]}))

    assert "outputs.state[1]" in failed(vector)["step halving"]
    assert curve.verification.holds


def moving(acceleration, start, duration, method=rk4):
    """An adapter that gives a body's place and speed, which it holds as one complex number."""

    def outputs(step):
        count, state = round(duration / step), complex(*start)
        Clock.spend(count * 1e-5)
        for _ in range(count):
            state = method(lambda now: complex(now.imag, acceleration(now.real, now.imag)), state, duration / count)
        return {"x": state.real, "v": state.imag}

    return giving(outputs)


@pytest.mark.parametrize(
    ("adapter", "truth"),
    [
        pytest.param(moving(lambda x, v: -x, (1, 0), math.tau), (1, 0), id="at a turning point"),
        pytest.param(moving(lambda x, v: -x, (1, 0), math.tau, heun), (1, 0), id="the same at second order"),
        pytest.param(moving(lambda x, v: 9.81 - 100 * x - 10 * v, (0, 0), 10), (0.0981, 0), id="at rest"),
        pytest.param(moving(lambda x, v: -9.81, (100, 0), 2), (80.38, -19.62), id="solved exactly"),
    ],
)
def test_a_right_result_passes_although_it_is_zero_or_differs_only_by_rounding(adapter, truth):
    result = verified(adapter, dt=0.01)

    assert failed(result) == {}
    assert tuple(result.outputs.values()) == pytest.approx(truth, abs=result.error + 1e-12)


def test_a_lone_output_that_tends_to_zero_fails_at_once_with_the_fix():
    result = verified(giving(lambda step: {"residual": step**2}))

    assert "outputs.residual tends to 0" in failed(result)["step halving"]
    assert not result.verification.unstable


def test_a_small_output_beside_a_large_one_is_not_taken_for_zero():
    result = verified(giving(lambda step: {"stress": 2e8 * (1 + step / 1000), "strain": 4.5e-5 + step / 10}))

    assert "outputs.strain" in failed(result)["step halving"]


def test_convergence_slower_than_first_order_does_not_understate_the_error():
    result = verified(giving(lambda step: {"y": 1 + 1e-3 * math.sqrt(step)}))

    assert result.verification.holds
    assert result.error >= result.outputs["y"] - 1


def test_a_solver_that_has_converged_to_rounding_is_verified_from_longer_steps():
    result = verified(Decay, method="rk4", dt=2**-11)

    assert result.verification.holds
    assert miss(Decay, result) < 1e-13


def test_an_output_that_no_step_changes_is_named_beside_one_that_converges():
    result = verified(giving(lambda step: {"y": 1 + step / 1000, "mass": 2}))

    assert result.verification.holds
    assert result.notes[-1].endswith("changes it: outputs.mass.")


def test_an_adapter_may_refuse_a_step_far_below_the_one_asked_for():
    result = verified(giving(lambda step: {"y": 1 + step / 1000 + 0 * math.log(step - 0.002)}))

    assert (result.verification.holds, result.verification.halvings) == (True, 5)


def test_a_recorded_verification_is_repeated_exactly_whatever_the_time():
    runner, result = AdapterRunner(Decay), verified(Decay, dt=0.01, rate=0.1)

    assert runner.verify(result.inputs, result.experiment, 0).halvings < result.verification.halvings
    assert runner.verify(result.inputs, result.experiment, 0, result.verification) == result.verification


async def test_a_step_that_is_left_open_is_chosen_and_one_that_is_given_stays():
    chosen, completes = await run_simulation(Decay, {})
    given, given_completes = await run_simulation(Decay, {"dt": 0.1})

    assert (completes, chosen.chosen) == (True, ("dt",))
    assert miss(Decay, chosen) <= TOLERANCE * math.exp(-1)
    assert (given_completes, given.inputs["dt"]) == (False, 0.1)


def draw_problem(adapter, draw):
    def decades(least, greatest):
        return 10 ** draw.uniform(least, greatest)

    size = decades(-9, 3)
    if adapter is Decay:
        method = draw.choice(["euler", "heun", "rk4"])
        return {"start": size, "rate": decades(-1, 1.3), "method": method, "dt": decades(-3.3, 0)}
    if adapter is Adaptive:
        method = draw.choice(["RK23", "dopri5", "dop853", "lsoda"])
        return {"start": size, "rate": decades(0, 1.6), "method": method, "dt": decades(-2, 3)}
    background = draw.choice([{"start": 0, "rate": 0}, {"start": size, "rate": decades(-2, 0)}])
    # Euler needs a thousand steps inside a square pulse, so only the wide ones can be solved within the budget.
    width = draw.choice([decades(-3, -1.3), decades(-1.3, -0.55)]) if adapter is Pulse else decades(-3, -1.3)
    pulse = {"dose": size * decades(-2, 1), "at": draw.uniform(0.3, 0.7), "width": width}
    return {**background, **pulse, "dt": decades(-4.3, 0) if adapter is Pulse else decades(-2.3, 1)}


@pytest.mark.parametrize("adapter", [Decay, Adaptive, Pulse, Bump])
async def test_no_simulation_completes_further_from_the_truth_than_its_tolerance(adapter, record_property):
    draw, counts = random.Random(adapter.__name__), Counter()
    for kind in ("given step", "open step", "loop") * (8 if adapter is Bump else 15):
        inputs, fields, tolerance = draw_problem(adapter, draw), {}, math.inf
        if kind == "open step":
            del inputs["dt"]
        elif kind == "loop":
            tolerance = (inputs["start"] or inputs["dose"]) * 10 ** draw.uniform(-4, -1)
            fields = {"task_type": "REFINE", "constraints": {"miss": tolerance}}
        Clock.now, completes = 0, False
        with suppress(OutOfTime):
            result, completes = await run_simulation(looping(adapter) if fields else adapter, inputs, **fields)

        counts[completes] += 1
        if completes:
            assert miss(adapter, result) <= min(tolerance, TOLERANCE * abs(adapter.truth(result.inputs))), inputs

    record_property("completed", counts[True])
    assert counts[True] >= counts.total() / 3
    assert counts[False]
