"""The numerics of an optimisation, against plain functions. `make bench PARTS=search` compares them with Optuna."""

import math

import pytest

from chainwright.activities.study.methods import conclude
from chainwright.schemas.study import Choices, Optimization, Range, Requirement
from support.study_methods import branin, run_search

PLANE = {"x": Range(low=-5, high=10), "y": Range(low=0, high=15)}
MIXED = {
    "x": Range(low=1e-4, high=10, log=True),
    "n": Range(low=2, high=40, integer=True),
    "shape": Choices(choices=("round", [1, 2], None)),
}


def optimization(vary, **fields):
    return Optimization(kind="OPTIMIZATION", vary=vary, output="cost", **{"max_evaluations": 40, **fields})


def optimize(function, vary, **fields):
    study = optimization(vary, **fields)
    return conclude(study, run_search(study, function))


def mixed(x, n, shape):
    return {"cost": (x - 0.5) ** 2 + abs(n - 7) / 40 + (shape != [1, 2])}


def test_a_smooth_minimum_is_found_closely():
    found = optimize(branin, PLANE)

    assert found.output["best"]["outputs"] == branin(**found.output["best"]["inputs"])
    assert found.output["best"]["outputs"]["cost"] == pytest.approx(0.397887, abs=1e-3)
    assert found.output["evaluations"] == 40


def test_a_maximum_on_a_limit_is_approached_from_inside():
    require = {"radius": Requirement(min=1, max=2)}

    found = optimize(lambda x, y: {"cost": x + y, "radius": x**2 + y**2}, PLANE, maximize=True, require=require)

    assert 1.97 < found.output["best"]["outputs"]["cost"] <= 2


def test_without_a_feasible_trial_the_nearest_miss_is_given():
    found = optimize(lambda x, y: {"cost": x, "peak": 50 + y}, PLANE, require={"peak": Requirement(max=40)})

    assert found.failed
    assert "best" not in found.output
    assert "The nearest gave peak = 50 at" in found.summary


def test_a_trial_that_fails_or_gives_no_number_never_wins():
    def cliff(x, y):
        if x < 0:
            raise ArithmeticError("out of range")
        return {"cost": x + y if y > 1 else None}

    assert 1 < optimize(cliff, PLANE).output["best"]["outputs"]["cost"] < 4
    assert (
        optimize(lambda x, y: {"cost": "low"}, PLANE, max_evaluations=12).summary == "No trial gave a number for cost."
    )


def test_mixed_inputs_keep_their_types_and_ranges_and_are_never_repeated():
    study = optimization(MIXED, max_evaluations=60)

    trials = run_search(study, mixed)

    assert len({str(trial.inputs) for trial in trials}) == 60
    assert all(type(n := trial.inputs["n"]) is int and 2 <= n <= 40 for trial in trials)
    assert all(1e-4 <= trial.inputs["x"] <= 10 for trial in trials)
    best = conclude(study, trials).output["best"]["inputs"]
    assert (best["shape"], best["x"]) == ([1, 2], pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize("seed", range(4))
def test_the_best_design_is_also_tried_with_other_choices(seed):
    def can(r, h, metal, ribs):
        area = 2 * math.pi * r * (r + h)
        return {"cost": area * {"tin": 1.3, "alu": 1}[metal] + (ribs - 3) ** 2, "volume": math.pi * r**2 * h}

    sizes = {"r": Range(low=1, high=10), "h": Range(low=1, high=30)}
    vary = {**sizes, "metal": Choices(choices=("tin", "alu")), "ribs": Range(low=0, high=9, integer=True)}

    best = optimize(can, vary, require={"volume": Requirement(min=330)}, max_evaluations=80, seed=seed).output["best"]

    assert (best["inputs"]["metal"], best["inputs"]["ribs"]) == ("alu", 3)
    assert best["outputs"]["cost"] == pytest.approx(3 * (2 * math.pi * 330**2) ** (1 / 3), rel=0.01)


@pytest.mark.parametrize(("high", "evaluations"), [(12, 36), (14, 40)])
def test_a_small_space_is_tried_whole_or_without_repeats(high, evaluations):
    vary = {"n": Range(low=1, high=high, integer=True), "shape": MIXED["shape"]}
    study = optimization(vary)

    trials = run_search(study, lambda **inputs: mixed(0.5, **inputs))

    assert len({str(trial.inputs) for trial in trials}) == len(trials) == evaluations
    assert conclude(study, trials).output["best"]["inputs"] == {"n": 7, "shape": [1, 2]}


@pytest.mark.parametrize(("function", "vary", "evaluations"), [(branin, PLANE, 110), (mixed, MIXED, 45)])
def test_a_search_that_is_paused_runs_the_same_trials(function, vary, evaluations):
    study, trials = optimization(vary, max_evaluations=evaluations), []

    while len(trials) < evaluations:
        trials = run_search(study, function, trials, pause_after=7)

    assert run_search(study, function, trials) == trials == run_search(study, function)
    assert trials[:3] != run_search(study.replace(seed=1), function, pause_after=3)


def test_a_higher_limit_or_another_machine_keeps_the_finished_trials():
    first = run_search(optimization(PLANE, max_evaluations=20), branin)
    first[-3] = first[-3].replace(inputs={"x": 1.0, "y": 1.0})

    more = run_search(optimization(PLANE, max_evaluations=50), branin, first)

    assert more[:20] == first
    assert len({str(trial.inputs) for trial in more}) == 50
