import math
from decimal import Decimal, localcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.activities.simulation.adapter import InputError
from chainwright.activities.simulation.adapters.cooling import Cooling, integrate
from chainwright.activities.simulation.runner import AdapterRunner
from support.rounds import failed, one_round, run_loop

COOLING = AdapterRunner(Cooling)
FURNACE = {"initial_temperature_c": 800, "cooling_rate_per_s": 0.002, "radiative_coefficient": 2e-12, "duration_s": 600}


def cool(**inputs):
    return one_round(COOLING, inputs)


def test_the_defaults_hold_with_their_error_stated():
    result = cool()

    assert result.verification.holds
    assert result.outputs["reference_temperature_c"] == pytest.approx(20.072951, abs=5e-7)
    assert result.outputs["endpoint_error_c"] < result.error == pytest.approx(20.072951 - 20.000472, abs=1e-6)


@pytest.mark.parametrize(("step", "final"), [(10, 20.000472), (5, 20.014500), (2, 20.042463)])
def test_euler_gives_the_known_values(step, final):
    assert cool(time_step_s=step).outputs["final_temperature_c"] == pytest.approx(final, abs=5e-7)


def test_radiation_gives_the_known_value():
    outputs = cool(**FURNACE, method="rk4", time_step_s=1).outputs

    assert outputs["final_temperature_c"] == pytest.approx(150.225842, abs=5e-7)
    assert outputs["reference_temperature_c"] == pytest.approx(150.225842, abs=5e-7)


@pytest.mark.parametrize("body", [{}, {**FURNACE, "duration_s": 100}])
@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("heun", 2), ("rk4", 4)])
def test_each_method_converges_at_its_order(body, method, order):
    coarse, fine = (cool(**body, method=method, time_step_s=step).outputs["endpoint_error_c"] for step in (1, 0.5))

    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize(("step", "duration", "factor"), [(7, 10, 0.51 * 0.79), (50, 10, 0.3), (0.1, 0.3, 0.993**3)])
def test_the_last_step_ends_at_the_duration(step, duration, factor):
    result = cool(time_step_s=step, duration_s=duration)

    assert result.verification.holds
    assert result.outputs["final_temperature_c"] == pytest.approx(20 + 80 * factor, abs=1e-12)


def test_a_body_at_the_ambient_temperature_stays_there_whatever_the_step():
    result = cool(initial_temperature_c=1e4, ambient_temperature_c=1e4, radiative_coefficient=1e-11, method="rk4")

    assert (result.verification.holds, result.outputs["final_temperature_c"]) == (True, 1e4)


def test_many_steps_give_a_short_curve_that_still_verifies():
    result = cool(**FURNACE, time_step_s=0.0031)

    assert result.verification.holds
    assert len(result.experiment.series[0].x) <= 302


@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param({"time_step_s": 50}, id="growing"),
        pytest.param({"time_step_s": 20, "duration_s": 2000}, id="oscillating onto the right endpoint"),
        pytest.param({"time_step_s": 45, "method": "rk4"}, id="rk4"),
        pytest.param({"cooling_rate_per_s": 1e6, "duration_s": 1e4}, id="overflowing"),
        pytest.param({**FURNACE, "radiative_coefficient": 1e-3, "method": "rk4"}, id="overflowing by radiation"),
    ],
)
def test_an_unstable_step_fails_with_no_error_to_count(inputs):
    result = cool(**inputs)

    assert (result.verification.holds, result.verification.unstable, result.error) == (False, True, None)
    assert "time_step_s is below" in result.experiment.notes[0]


def test_the_loop_recovers_from_an_unstable_round():
    rounds = run_loop(COOLING, {"time_step_s": 50}, 1e-6)

    assert "unstable" in rounds[0].feedback.why
    assert rounds[-1].error <= 1e-6


@pytest.mark.parametrize("inputs", [{}, FURNACE])
@pytest.mark.parametrize(("tolerance", "most"), [(0.01, 4), (1e-6, 6)])
def test_the_loop_reaches_its_tolerance_cheaply(inputs, tolerance, most):
    rounds = run_loop(COOLING, inputs, tolerance, most)

    assert rounds[-1].error <= tolerance
    assert rounds[-1].inputs["duration_s"] / rounds[-1].inputs["time_step_s"] < 2000
    assert f"{rounds[0].error:.3g} °C" in rounds[0].feedback.why


def test_feedback_goes_by_the_observed_order_once_it_has_two_rounds():
    rounds = [cool(time_step_s=step, method="heun") for step in (4, 2)]
    order = math.log2(rounds[0].error / rounds[1].error)

    assert f"observed order {order:.2f}" in COOLING.feedback(rounds, 1e-3).why


def test_feedback_gives_up_where_no_affordable_step_is_stable():
    assert COOLING.feedback([cool(cooling_rate_per_s=1e6, duration_s=1e4)], 0.01) is None


MISTAKES = {
    "sign": lambda body, method, step, duration: integrate(body._replace(rate=-body.rate), method, step, duration),
    "order": lambda body, method, step, duration: integrate(body, "heun", step, duration),
    "step": lambda body, method, step, duration: integrate(body, method, step * 2, duration),
    "duration": lambda body, method, step, duration: integrate(body, method, step, duration - step),
    "start": lambda body, *rest: integrate(body._replace(initial=body.initial + 1), *rest),
    "radiation": lambda body, *rest: integrate(body._replace(radiation=0), *rest),
}


@pytest.mark.parametrize("method", ["euler", "rk4"])
@pytest.mark.parametrize(
    ("mistake", "body"),
    [(name, body) for name in MISTAKES for body in ({"duration_s": 1000}, FURNACE) if name != "radiation"]
    + [("radiation", FURNACE)],
)
def test_a_wrong_solver_fails_verification(mistake, body, method):
    class Wrong(Cooling):
        integrate = staticmethod(MISTAKES[mistake])

    result = one_round(AdapterRunner(Wrong), {**body, "method": method, "time_step_s": 1})

    assert list(failed(result)) == [f"steps follow {method}"]
    assert not result.verification.unstable


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"time_step": 1}, 'inputs.time_step: unknown key; did you mean "time_step_s"?'),
        ({"initial_temperature_c": -274}, "inputs.initial_temperature_c: should be greater than or equal to -273.15"),
        ({"duration_s": math.nan}, "inputs.duration_s: must be a finite number"),
        ({"duration_s": True}, "inputs.duration_s: should be a valid number"),
        ({"duration_s": "10"}, "inputs.duration_s: should be a valid number"),
        ({"duration_s": 10**400}, "inputs.duration_s: "),
        ({"method": "\ud800"}, "inputs.method: "),
        ({"measurements": [[0, 1], [1, math.inf]]}, "inputs.measurements[1][1]: must be a finite number"),
        ({"measurements": [[-1, 1]] * 100}, "and 95 more"),
    ],
)
def test_a_bad_input_is_refused_by_name(inputs, message):
    with pytest.raises(InputError) as refusal:
        COOLING.normalise(inputs)

    assert message in str(refusal.value)


def truth(inputs):
    """The final temperature by Taylor series in 50-digit decimals."""
    with localcontext(prec=50):
        rate, radiation, left = (
            Decimal(inputs[name]) for name in ("cooling_rate_per_s", "radiative_coefficient", "duration_s")
        )
        now, room = (Decimal(inputs[f"{name}_temperature_c"]) + Decimal("273.15") for name in ("initial", "ambient"))
        while left > 0:
            pace = rate + 4 * radiation * max(now, room) ** 3
            step = min(left, 1 / (4 * pace)) if pace else left
            terms, squares = [now], []
            for n in range(24):
                squares.append(sum(terms[i] * terms[n - i] for i in range(n + 1)))
                fourth = sum(squares[i] * squares[n - i] for i in range(n + 1))
                source = 0 if n else rate * room + radiation * room**4
                terms.append((source - rate * terms[n] - radiation * fourth) * step / (n + 1))
            now, left = sum(terms), left - step
        return now - Decimal("273.15")


def test_the_decimal_reference_gives_the_known_values():
    assert float(truth(COOLING.normalise({}))) == pytest.approx(20 + 80 * math.exp(-7), abs=1e-13)
    assert float(truth(COOLING.normalise(FURNACE))) == pytest.approx(150.225842, abs=5e-7)


def decades(least, greatest):
    return st.floats(least, greatest).map(lambda exponent: 10**exponent)


@st.composite
def problems(draw):
    temperatures = st.floats(-273.15, 10_000) | st.floats(0, 100)
    initial, ambient, duration = draw(temperatures), draw(temperatures), draw(decades(-6, 8))
    convection, radiation = (draw(st.just(0) | decades(-2, 1.3)) / duration for _ in range(2))
    return {
        "initial_temperature_c": initial,
        "ambient_temperature_c": ambient,
        "cooling_rate_per_s": min(convection, 1e6),
        "radiative_coefficient": min(radiation / 4 / (max(initial, ambient) + 274) ** 3, 1e-3),
        "duration_s": duration,
        "time_step_s": duration * draw(decades(-3.5, 0.3)),
        "method": draw(st.sampled_from(["euler", "heun", "rk4"])),
    }


@settings(derandomize=True, deadline=None, max_examples=120)
@given(problems(), decades(-6, 2))
def test_no_round_understates_its_error_and_the_loop_ends_truly_within_tolerance(inputs, tolerance):
    rounds, exact = run_loop(COOLING, inputs, tolerance), truth(inputs)

    for result in rounds:
        assert result.verification.holds != result.verification.unstable
        if result.verification.holds:
            assert abs(Decimal(result.outputs["final_temperature_c"]) - exact) <= result.error
    assert abs(Decimal(rounds[-1].outputs["final_temperature_c"]) - exact) <= rounds[-1].error <= tolerance
