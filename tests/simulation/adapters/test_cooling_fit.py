from functools import cache

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from chainwright.activities.simulation.adapter import InputError
from chainwright.activities.simulation.adapters.cooling import Cooling
from chainwright.activities.simulation.adapters.cooling.model import STANDARD_ERRORS
from chainwright.activities.simulation.runner import AdapterRunner
from support.rounds import failed, one_round, run_loop

COOLING = AdapterRunner(Cooling)
TIMES = np.linspace(0, 100, 40)
FINAL_ERROR = "final_temperature_standard_error_c"
TRUTH = {"cooling_rate_per_s": 0.05, "ambient_temperature_c": 31, "initial_temperature_c": 90}


def noisy(times, temperatures, noise=0.2, seed=0):
    return np.column_stack([times, temperatures + np.random.default_rng(seed).normal(0, noise, len(times))]).tolist()


def mug(times=TIMES, **options):
    return noisy(times, 31 + 59 * np.exp(-0.05 * times), **options)


def furnace(times, rate=0.002):
    def slope(_, kelvin):
        return -rate * (kelvin - 293.15) - 2e-12 * (kelvin**4 - 293.15**4)

    return noisy(times, solve_ivp(slope, (0, times[-1]), [1073.15], t_eval=times, rtol=1e-10).y[0] - 273.15)


def fit(measurements, **inputs):
    return one_round(COOLING, {"measurements": measurements, **inputs})


@cache
def fitted_mug(seed, first_time):
    """Return measurements and their fit. The fit does not depend on the duration, so the tests of coverage share it."""
    measurements = mug(TIMES + first_time, seed=seed)
    return measurements, Cooling().fit(Cooling.Inputs(measurements=measurements))


class Prefitted(Cooling):
    def fit(self, inputs):
        return self.fitted


def mug_round(seed, first_time=0, **inputs):
    measurements, Prefitted.fitted = fitted_mug(seed, first_time)
    return one_round(PREFITTED, {"measurements": measurements, **inputs})


PREFITTED = AdapterRunner(Prefitted)


def scores(outputs, truth=TRUTH):
    """How many of its standard errors each estimate is from the truth."""
    return [abs(outputs[name] - value) / outputs[STANDARD_ERRORS[name]] for name, value in truth.items()]


@pytest.mark.parametrize("first_time", [0, 15])
def test_the_standard_errors_cover_the_truth_as_often_as_they_should(first_time):
    results = [mug_round(seed, first_time) for seed in range(120)]
    found = np.array([scores(result.outputs) for result in results])

    assert all(result.verification.holds for result in results)
    assert (found < 1).mean(axis=0) == pytest.approx([0.68] * 3, abs=0.12)
    assert (found < 2).mean(axis=0).min() >= 0.9
    assert sum(bool(result.verification.notes) for result in results) <= 4


def test_what_is_not_given_stays_null_and_what_is_given_is_not_fitted():
    result = fit(mug(), ambient_temperature_c=31)

    assert (result.inputs["initial_temperature_c"], result.inputs["cooling_rate_per_s"]) == (None, None)
    assert COOLING.normalise(result.inputs) == result.inputs
    assert "ambient_temperature_c" not in result.outputs
    assert max(scores(result.outputs, {"cooling_rate_per_s": 0.05, "initial_temperature_c": 90})) < 3


def test_a_given_rate_gives_way_to_the_measurements_and_a_note_says_so():
    result = fit(mug(), cooling_rate_per_s=0.07)

    assert max(scores(result.outputs)) < 3
    assert "in place of the given 0.07/s" in result.experiment.notes[0]


def test_exact_data_give_the_exact_parameters():
    result = fit(mug(noise=0))

    assert (result.verification.holds, result.verification.notes) == (True, ())
    assert {name: result.outputs[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-10)


def test_the_order_of_the_measurements_does_not_matter_nor_do_repeated_times():
    measurements = mug(np.repeat(TIMES, 2))
    forwards, backwards = fit(measurements), fit(measurements[::-1])

    assert backwards.verification.holds
    assert backwards.outputs == pytest.approx(forwards.outputs, rel=1e-9)


@pytest.mark.parametrize("rate", [0.002, 0])
def test_a_fit_with_radiation_recovers_the_rate_from_data_that_start_late(rate):
    result = fit(furnace(TIMES * 6 + 10, rate), radiative_coefficient=2e-12)
    truth = {"cooling_rate_per_s": rate, "ambient_temperature_c": 20, "initial_temperature_c": 800}

    assert result.verification.holds
    assert max(scores(result.outputs, truth)) < 3


def test_a_long_log_is_fitted_in_full_and_plotted_thinly():
    result = fit(mug(np.linspace(0, 100, 100_000)))

    assert result.verification.holds
    assert max(scores(result.outputs)) < 3
    assert result.outputs["cooling_rate_standard_error_per_s"] < 1e-5
    assert len(result.experiment.series[1].x) == 400


def test_a_model_that_misses_the_data_fails_and_the_loop_does_not_continue():
    (result,) = run_loop(COOLING, {"measurements": mug(), "ambient_temperature_c": 20, "time_step_s": 90}, 0.01)

    assert "fit residual" in failed(result)
    assert not result.verification.unstable


def test_a_pattern_in_tolerable_residuals_is_a_note():
    result = fit(furnace(TIMES * 6), max_residual_c=20)

    assert result.verification.holds
    assert "follow a pattern" in result.verification.notes[0]


@pytest.mark.parametrize(
    ("measurements", "inputs", "advice"),
    [
        (noisy(TIMES, 30), {}, "no cooling or warming"),
        (noisy(TIMES, 30, noise=0), {}, "no cooling or warming"),
        (noisy(TIMES, 30, noise=0), {"ambient_temperature_c": 30}, "do not pin down"),
        (noisy(TIMES, 30, noise=0), {"initial_temperature_c": 30}, "do not pin down"),
        (noisy(TIMES, 90 - TIMES / 10, noise=0), {}, "give ambient_temperature_c"),
        ([[time + 1.7e9, value] for time, value in mug()], {}, "count the times from the start"),
    ],
)
def test_data_that_do_not_determine_the_model_fail_with_advice(measurements, inputs, advice):
    assert advice in failed(fit(measurements, **inputs))["data determine the fit"]


@pytest.mark.parametrize("measurements", [[], [[0, 90], [1, 80], [2, 75]], [[5, 90]] * 10])
def test_too_few_times_are_refused(measurements):
    with pytest.raises(InputError, match=r"needs inputs\.measurements at 4 or more different times"):
        fit(measurements)


def test_a_fit_that_stops_short_of_the_minimum_fails_verification():
    class Careless(Cooling):
        def fit(self, inputs):
            found = super().fit(inputs)
            found.outputs["cooling_rate_per_s"] *= 1.005
            return found

    assert list(failed(one_round(AdapterRunner(Careless), {"measurements": mug()}))) == ["least squares"]


@pytest.mark.parametrize("duration", [30, 300])
def test_the_final_temperatures_standard_error_covers_the_truth_as_often_as_it_should(duration):
    results = [mug_round(seed, duration_s=duration) for seed in range(100)]
    truth = 31 + 59 * np.exp(-0.05 * duration)
    found = [abs(each.outputs["reference_temperature_c"] - truth) / each.outputs[FINAL_ERROR] for each in results]

    assert np.mean(np.array(found) < 1) == pytest.approx(0.68, abs=0.12)
    assert any("extrapolated" in note for note in results[0].notes) == (duration > TIMES[-1])
