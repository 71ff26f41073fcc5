"""The numerics of a calibration, against plain functions."""

import numpy as np
import pytest

from chainwright.activities.study.methods import conclude
from chainwright.activities.study.methods.residuals import Residuals
from chainwright.schemas.study import Calibration, Range
from support.study_methods import run_search

# The data and certified values are NIST's Statistical Reference Datasets for nonlinear regression (public domain).
# Each has its model, x, y, and for each parameter our range, the certified estimate and its standard deviation.
NIST = {
    "Misra1a, lower difficulty": (
        lambda x, b1, b2: b1 * (1 - np.exp(-b2 * x)),
        "77.6 114.9 141.1 190.8 239.9 289 332.8 378.4 434.8 477.3 536.8 593.1 689.1 760",
        "10.07 14.73 17.94 23.93 29.61 35.18 40.02 44.82 50.76 55.05 61.01 66.4 75.47 81.78",
        [(0, 1000, 238.9421, 2.707008), (0, 0.01, 0.0005501564, 7.266869e-06)],
    ),
    "DanWood, lower difficulty": (
        lambda x, b1, b2: b1 * x**b2,
        "1.309 1.471 1.49 1.565 1.611 1.68",
        "2.138 3.421 3.597 4.34 4.882 5.66",
        [(0.1, 10, 0.7688623, 0.01828197), (1, 10, 3.860406, 0.05172661)],
    ),
    "BoxBOD, higher difficulty": (
        lambda x, b1, b2: b1 * (1 - np.exp(-b2 * x)),
        "1 2 3 5 7 10",
        "109 149 149 191 213 224",
        [(1, 1000, 213.8094, 12.35452), (0.01, 10, 0.5472375, 0.1045599)],
    ),
    "Rat42, higher difficulty": (
        lambda x, b1, b2, b3: b1 / (1 + np.exp(b2 - b3 * x)),
        "9 14 21 28 42 57 63 70 79",
        "8.93 10.8 18.59 22.33 39.35 56.11 61.73 64.62 67.08",
        [(0, 200, 72.46224, 1.734028), (0, 10, 2.618077, 0.08829522), (0, 1, 0.0673592, 0.003446566)],
    ),
    "MGH09, higher difficulty": (
        lambda x, b1, b2, b3, b4: b1 * (x**2 + x * b2) / (x**2 + x * b3 + b4),
        "4 2 1 0.5 0.25 0.167 0.125 0.1 0.0833 0.0714 0.0625",
        "0.1957 0.1947 0.1735 0.16 0.0844 0.0627 0.0456 0.0342 0.0323 0.0235 0.0246",
        [
            (0, 1, 0.1928069, 0.01143531),
            (0, 1, 0.1912823, 0.1963322),
            (0, 1, 0.1230565, 0.08084203),
            (0, 1, 0.1360623, 0.09002554),
        ],
    ),
    "MGH10, higher difficulty": (
        lambda x, b1, b2, b3: b1 * np.exp(b2 / (x + b3)),
        "50 55 60 65 70 75 80 85 90 95 100 105 110 115 120 125",
        "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872",
        [(0.0001, 1, 0.005609636, 0.0001568789), (1000, 50000, 6181.346, 23.30902), (50, 2000, 345.2236, 0.784861)],
    ),
}
TIMES = np.linspace(0, 10, 60)
DECAYS = {"a": (0.1, 10), "k": (0.01, 10), "b": (0.1, 10), "m": (0.01, 10)}


def calibration(fit, observed, **fields):
    ranges = {name: Range(low=low, high=high) for name, (low, high) in fit.items()}
    observed = observed if isinstance(observed, dict) else {"y": observed}
    observed = {name: np.asarray(values).tolist() for name, values in observed.items()}
    return Calibration(kind="CALIBRATION", fit=ranges, observed=observed, **{"max_evaluations": 500, **fields})


def calibrate(model, fit, observed, **fields):
    study = calibration(fit, observed, **fields)
    trials = run_search(study, lambda **inputs: {"y": model(**inputs).tolist()})
    assert len(trials) <= study.max_evaluations
    assert all(axis.low <= trial.inputs[name] <= axis.high for trial in trials for name, axis in study.fit.items())
    return conclude(study, trials)


def noise(seed=0, size=0.01):
    return np.random.default_rng(seed).normal(0, size, len(TIMES))


def decay(a, k, b=0, m=0, terms=1):
    return a * np.exp(-k * TIMES) + (b * np.exp(-m * TIMES) if terms == 2 else 0)


@pytest.mark.parametrize("name", NIST)
def test_the_certified_estimates_and_standard_errors_are_found_to_four_digits(name):
    model, x, y, parameters = NIST[name]
    x, y = (np.array(text.split(), dtype=float) for text in (x, y))
    fit = {f"b{number}": each[:2] for number, each in enumerate(parameters, 1)}

    found = calibrate(lambda **inputs: model(x, **inputs), fit, y)

    assert not found.failed, found.summary
    figures = [(each["value"], each["standard_error"]) for each in found.output["estimates"].values()]
    assert np.array(figures) == pytest.approx(np.array(parameters)[:, 2:], rel=5e-5)


def peaks(a, m, s, b=0, n=0, t=1):
    return a * np.exp(-(((TIMES - m) / s) ** 2)) + b * np.exp(-(((TIMES - n) / t) ** 2))


@pytest.mark.parametrize("seed", range(4))
def test_ranges_around_a_good_guess_lead_to_the_fit_with_its_terms_in_order(seed):
    truth = {"a": 3, "m": 3, "s": 0.5, "b": 2, "n": 6, "t": 0.8}
    fit = {name: (value / 9, value * 11) for name, value in truth.items()}

    found = calibrate(peaks, fit, peaks(**truth) + noise(), seed=seed)

    assert not found.failed, found.summary
    assert {name: each["value"] for name, each in found.output["estimates"].items()} == pytest.approx(truth, rel=0.02)


def test_starts_that_agree_on_a_plateau_do_not_end_the_search():
    fit = {"a": (0, 10), "m": (0, 100), "s": (0, 5)}

    found = [calibrate(peaks, fit, peaks(3, 3, 0.5) + noise(), seed=seed) for seed in range(4)]

    assert [each.summary for each in found if each.failed] == []


def test_a_search_that_may_have_missed_the_fit_does_not_blame_the_data_alone():
    found = calibrate(peaks, {"a": (0, 10), "m": (0, 1e6), "s": (0, 1)}, peaks(3, 3, 0.5) + noise())

    assert (found.failed, "may also have missed a better fit" in found.summary) == (True, True)


def test_a_range_that_is_narrower_than_the_error_is_named_as_the_cause():
    narrow, wide = (calibrate(lambda a: a + 0 * TIMES, {"a": ends}, [2, 4] * 30) for ends in ((2.9, 3.1), (2, 5)))

    assert (narrow.failed, wide.failed) == (True, False)
    assert "3 ± 0.13, which is wider than its range" in narrow.summary
    assert "missed" not in narrow.summary


@pytest.mark.parametrize("size", [0, 0.01])
@pytest.mark.parametrize("terms", [1, 2])
def test_the_structure_that_made_the_data_is_chosen(terms, size):
    found = calibrate(decay, DECAYS, decay(3, 2, 1, 0.2, terms) + noise(size=size), compare={"terms": (1, 2)})

    assert not found.failed, found.summary
    assert found.output["chosen"] == {"terms": terms}
    values = sorted(each["value"] for each in found.output["estimates"].values())
    assert values == pytest.approx([2, 3] if terms == 1 else [0.2, 1, 2, 3], rel=0.03)
    assert [each["inputs"]["terms"] for each in found.output["candidates"]] == [terms, 3 - terms]


@pytest.mark.parametrize(
    ("model", "fit", "fields", "reason"),
    [
        (lambda a, b: decay(a * b, 2), {"a": (0.1, 10), "b": (0.1, 10)}, {}, "do not determine a and b"),
        (lambda a, b: decay(a, 2), {"a": (0.1, 10), "b": (0.1, 10)}, {}, "do not determine b"),
        (lambda a, b: decay(a, 2) + 1e-5 * b, {"a": (0.1, 10), "b": (-1e3, 1e3)}, {"max_residual": 1e-3}, "not fit"),
        (lambda a: decay(a**2, 2), {"a": (-5, 5)}, {}, "fits as well"),
        (decay, {"a": (0.1, 2), "k": (0.1, 10)}, {}, "a is at its bound, 2"),
        (decay, {"a": (0.1, 10), "k": (2.5, 10)}, {}, "k is at its bound, 2.5"),
        (decay, {"a": (0.1, 10), "k": (0.1, 10)}, {"max_evaluations": 9}, "has not converged"),
        (lambda a: decay(a, 2)[1:], {"a": (0.1, 10)}, {}, "y has 59 values, and 60 were observed"),
        (lambda a: decay(1 / (a > 20), 2), {"a": (0.1, 10)}, {}, "trials failed. The first: division by zero"),
    ],
)
def test_a_fit_that_shows_nothing_fails_and_says_why(model, fit, fields, reason):
    found = calibrate(model, fit, decay(3, 2) + noise(), **fields)

    assert found.failed
    assert reason in found.summary


@pytest.mark.parametrize("seed", range(3))
def test_two_exponentials_are_not_determined_by_the_data_of_one(seed):
    assert calibrate(lambda **inputs: decay(**inputs, terms=2), DECAYS, decay(3, 2) + noise(seed)).failed


def test_as_many_values_as_estimates_leave_no_standard_errors():
    found = calibrate(lambda a, b: np.array([a, a + b]), {"a": (0, 5), "b": (0, 5)}, [1, 3])

    assert found.failed
    assert "they have 2 values" in found.summary


def test_trials_that_fail_do_not_stop_the_fit():
    def model(a, k):
        if k > 2.2 or a < 1:
            raise ArithmeticError("out of range")
        return decay(a, k)

    found = calibrate(model, {"a": (0.1, 10), "k": (0.1, 10)}, decay(3, 2) + noise())

    assert not found.failed, found.summary
    assert found.output["estimates"]["k"]["value"] == pytest.approx(2, rel=0.02)


def test_a_fit_that_is_still_going_names_its_best_trial():
    study = calibration({"a": (0.1, 10)}, decay(3, 2))

    trials = run_search(study, lambda a: {"y": decay(a, 2).tolist()}, pause_after=1)

    assert conclude(study, trials).summary.endswith("The best so far has a = 1.")


def test_only_correlated_residuals_widen_the_errors():
    fit = {"a": (0.1, 10), "k": (0.1, 10)}
    white = calibrate(decay, fit, decay(3, 0.3) + noise())
    drifting = calibrate(decay, fit, decay(3, 0.3) + 0.02 * np.sin(2 * TIMES))

    assert "adjusted_standard_error" not in white.output["estimates"]["k"]
    estimate = drifting.output["estimates"]["k"]
    assert estimate["adjusted_standard_error"] > 3 * estimate["standard_error"]
    assert f"± {estimate['adjusted_standard_error']:.2g}" in drifting.summary


def test_each_output_has_its_own_unit_and_noise():
    observed = {"pascals": 1e5 * (2 + noise(1, 0.1)), "metres": 1e-3 * (3 + noise(2, 0.001))}
    study = calibration({"a": (1, 5), "b": (1, 5)}, observed)

    found = conclude(study, run_search(study, lambda a, b: {"pascals": [1e5 * a] * 60, "metres": [1e-3 * b] * 60}))

    for name, values in (("a", observed["pascals"] / 1e5), ("b", observed["metres"] / 1e-3)):
        mean = {"value": values.mean(), "standard_error": values.std(ddof=1) / 60**0.5}
        assert found.output["estimates"][name] == pytest.approx(mean, rel=1e-6)


def test_a_fit_that_is_paused_runs_the_same_trials():
    study = calibration(DECAYS, decay(3, 2) + noise(), compare={"terms": (1, 2)}, max_evaluations=200)

    def model(**inputs):
        return {"y": decay(**inputs).tolist()}

    whole, trials = run_search(study, model), []
    while len(trials) < len(whole):
        trials = run_search(study, model, trials, pause_after=37)

    assert run_search(study, model, trials) == trials == whole


@pytest.mark.parametrize("compare", [{}, {"terms": (1, 2)}])
@pytest.mark.parametrize("digits", [1, 3, 4])
def test_rounded_outputs_give_no_estimate(digits, compare):
    fit = DECAYS if compare else {"a": (0.1, 10), "k": (0.1, 10)}

    found = calibrate(lambda **inputs: decay(**inputs).round(digits), fit, decay(3, 0.7) + noise(), compare=compare)

    assert found.failed
    assert "not round the adapter's outputs" in found.summary


def test_a_solver_s_noise_does_not_pass_for_information():
    def model(a, b):
        return decay(a * b, 2) + noise(hash((a, b)) % 2**32, 1e-8)

    found = calibrate(model, {"a": (0.1, 10), "b": (0.1, 10)}, decay(3, 2))

    assert (found.failed, "do not change smoothly" in found.summary) == (True, True)


def test_too_few_values_for_aicc_choose_no_candidate():
    found = calibrate(lambda a, p: a * np.array([1, 2, 3]) ** p, {"a": (0.1, 10)}, [1, 4, 9.1], compare={"p": (1, 2)})

    assert (found.failed, "chosen" in found.output, "too few" in found.summary) == (True, False, True)


def test_a_small_signal_on_a_large_offset_still_decides_between_candidates():
    fit, observed = {"a": (0.1, 10), "k": (0.1, 10)}, 1e6 + decay(3, 0.7, 1, 0.2, 2) + noise()

    found = calibrate(lambda a, k, terms: 1e6 + decay(a, k, 1, 0.2, terms), fit, observed, compare={"terms": (1, 2)})

    assert (found.failed, found.output["chosen"]) == (False, {"terms": 2})


def test_a_candidate_does_not_lose_by_being_unfinished():
    study = calibration({"a": (0.1, 10)}, decay(3, 2) + noise(), compare={"k": (1.9, 2)})
    residuals = Residuals(study)

    def model(**inputs):
        return {"y": decay(**inputs).tolist()}

    trials = [trial for trial in run_search(study, model) if trial.inputs["k"] == 1.9]
    for inputs in ((early := {"k": 2, "a": 2.7}), *residuals.neighbours(early, central=True)):
        trials.append(trials[0].replace(number=len(trials) + 1, inputs=inputs, outputs=model(**inputs)))
    found = conclude(study, trials)

    assert (found.failed, "k = 2 may yet fit best" in found.summary) == (True, True)
