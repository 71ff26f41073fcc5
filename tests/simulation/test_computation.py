"""A simulation completes only within its tolerance, and a single run chooses what its request leaves open."""

import math
import random
import runpy
from collections import Counter
from pathlib import Path

import pytest
from scipy.integrate import quad, solve_ivp

from chainwright.activities.simulation.adapters.cooling import Cooling
from support.rounds import run_simulation

PENDULUM = runpy.run_path(str(Path(__file__).parents[2] / "examples/adapters/pendulum.py"))["Pendulum"]


def cooled(inputs):
    start, room = (inputs[f"{name}_temperature_c"] + 273.15 for name in ("initial", "ambient"))
    rate, radiation, duration = inputs["cooling_rate_per_s"], inputs["radiative_coefficient"], inputs["duration_s"]
    if not radiation:
        return room + (start - room) * math.exp(-rate * duration) - 273.15

    def slope(_, kelvin):
        return -rate * (kelvin - room) - radiation * (kelvin**4 - room**4)

    return solve_ivp(slope, (0, duration), [start], "LSODA", rtol=1e-13, atol=1e-13).y[0, -1] - 273.15


@pytest.mark.parametrize(
    ("inputs", "truth"),
    [
        ({"duration_s": 20}, 39.7278),
        ({"method": "rk4", "cooling_rate_per_s": 0.277}, 20),
        ({"method": "euler", "duration_s": 20}, 39.7278),
        ({"method": "heun", "cooling_rate_per_s": 5, "duration_s": 1}, 20.5390),
        ({"time_step_s": 2, "duration_s": 20}, 39.7278),
        ({"cooling_rate_per_s": 1e-9, "duration_s": 1e9}, 49.4304),
    ],
)
async def test_what_the_request_leaves_open_is_chosen_to_meet_the_default_tolerance(inputs, truth):
    result, completes = await run_simulation(Cooling, inputs)

    assert completes
    assert result.outputs["final_temperature_c"] == pytest.approx(truth, abs=0.01)
    assert result.inputs == result.inputs | inputs


@pytest.mark.parametrize(
    "inputs",
    [{"method": "rk4", "cooling_rate_per_s": 0.277, "time_step_s": 10}, {"duration_s": 20, "time_step_s": 20}],
)
async def test_a_given_step_that_misses_the_default_tolerance_does_not_complete(inputs):
    result, completes = await run_simulation(Cooling, inputs)

    assert (completes, result.inputs["time_step_s"]) == (False, inputs["time_step_s"])


async def test_the_first_round_of_a_loop_keeps_the_default_method_and_step():
    result, _ = await run_simulation(
        Cooling, {}, task_type="ADAPTIVE_DISCOVERY_LOOP", constraints={"max_iterations": 1}
    )

    assert (result.inputs["method"], result.inputs["time_step_s"], result.chosen) == ("euler", 10, ())


async def test_the_default_task_type_is_not_taken_for_a_misspelling_of_a_loop():
    class Similar(PENDULUM):
        loop = PENDULUM.loop.replace(task_type="SIMULATIONS")

    assert (await run_simulation(Similar, {}))[1]


async def test_a_fit_runs_over_the_span_of_its_data():
    measurements = [[time, 21 + 60 * math.exp(-time / 1500) + 0.1 * math.sin(time)] for time in range(0, 2761, 60)]
    result, completes = await run_simulation(Cooling, {"measurements": measurements})

    assert (completes, result.inputs["duration_s"]) == (True, 46 * 60)
    assert result.outputs["final_temperature_c"] == pytest.approx(measurements[-1][1], abs=0.2)


async def test_no_cooling_simulation_completes_further_from_the_truth_than_its_tolerance(record_property):
    draw, counts = random.Random(12), Counter()
    for _ in range(300):
        duration, start = 10 ** draw.uniform(-3, 5), draw.uniform(-200, 2000)
        inputs = {
            "initial_temperature_c": start,
            "ambient_temperature_c": draw.uniform(-50, 300),
            "cooling_rate_per_s": 10 ** draw.uniform(-2, 1.7) / duration,
            "radiative_coefficient": draw.choice([0, 0, 10 ** draw.uniform(-2, 1) / duration / (start + 800) ** 3]),
            "duration_s": duration,
            **draw.choice([{}, {"method": draw.choice(["euler", "heun", "rk4"])}]),
            **draw.choice([{}, {"time_step_s": duration * 10 ** draw.uniform(-3, 0.3)}]),
        }
        least = -3 if inputs.get("method") == "euler" else -6
        constraints = draw.choice([{}, {"endpoint_error_tolerance_c": 10 ** draw.uniform(least, 1)}])
        kind = draw.choice(["SIMULATION", "SIMULATION", "ADAPTIVE_DISCOVERY_LOOP"])
        result, completes = await run_simulation(Cooling, inputs, task_type=kind, constraints=constraints)

        counts["given step" if kind == "SIMULATION" and "time_step_s" in inputs else "open", completes] += 1
        if kind == "SIMULATION":
            assert result.inputs == result.inputs | inputs
        if completes:
            miss = abs(result.outputs["final_temperature_c"] - cooled(inputs))
            assert miss <= constraints.get("endpoint_error_tolerance_c", 0.01), inputs

    record_property("counts", dict(counts))
    assert counts["open", True] > 20 * counts["open", False]
    assert min(counts["given step", True], counts["given step", False]) > 20


async def test_no_simulation_of_a_projects_adapter_completes_further_from_the_truth_than_its_tolerance(record_property):
    draw, counts = random.Random(12), Counter()
    for _ in range(60):
        length, amplitude = 10 ** draw.uniform(-2, 2), draw.uniform(1, 170)
        step = draw.choice([{}, {"time_step_s": 10 ** draw.uniform(-4, -1)}])
        constraints = draw.choice([{}, {"period_tolerance_s": 10 ** draw.uniform(-8, -2)}])
        fields = {"task_type": draw.choice(["SIMULATION", "PERIOD_LOOP"]), "constraints": constraints}
        result, completes = await run_simulation(
            PENDULUM, {"length_m": length, "amplitude_deg": amplitude, **step}, **fields
        )

        counts[completes] += 1
        if completes:
            half = math.sin(math.radians(amplitude) / 2)
            quarter, _ = quad(lambda angle, k: (1 - (k * math.sin(angle)) ** 2) ** -0.5, 0, math.pi / 2, (half,))
            miss = abs(result.outputs["period_s"] - 4 * quarter * math.sqrt(length / 9.80665))
            assert miss <= constraints.get("period_tolerance_s", 1e-6)

    record_property("counts", dict(counts))
    assert counts[True] > 40
    assert counts[False]
