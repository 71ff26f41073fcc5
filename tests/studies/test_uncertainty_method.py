"""The numerics of an uncertainty study, against plain functions."""

import math
from statistics import NormalDist

import pytest

from chainwright.activities.study.methods import conclude
from chainwright.schemas.study import Distribution, Requirement, Uncertainty
from support.study_methods import run_search

NORMAL = Distribution(kind="normal", parameters=(0, 1))
UNIFORM = Distribution(kind="uniform", parameters=(-1, 1))


def uncertainty(distributions, **fields):
    return Uncertainty(kind="UNCERTAINTY", distributions=distributions, **{"max_evaluations": 256, **fields})


def sample(function, distributions, **fields):
    study = uncertainty(distributions, **fields)
    return conclude(study, run_search(study, function))


def test_the_interval_covers_the_true_probability_in_90_of_100_studies():
    truth, inputs, require = NormalDist(0, 5).cdf(6), {"a": NORMAL, "b": NORMAL}, {"y": Requirement(max=6)}

    studies = [sample(lambda a, b: {"y": 3 * a + 4 * b}, inputs, require=require, seed=seed) for seed in range(100)]

    intervals = [found.output["probability"] for found in studies]
    assert sum(each["low"] <= truth <= each["high"] for each in intervals) >= 90
    assert max(each["high"] - each["low"] for each in intervals) < 0.1


@pytest.mark.parametrize(
    ("distribution", "mean", "std", "median"),
    [
        (Distribution(kind="normal", parameters=(5, 2)), 5, 2, 5),
        (Distribution(kind="uniform", parameters=(4, 10)), 7, 3**0.5, 7),
        (Distribution(kind="uniform", parameters=(1, 3), integer=True), 2, (2 / 3) ** 0.5, 2),
        (Distribution(kind="lognormal", parameters=(1, 0.2)), math.exp(1.02), 0.5602, math.e),
    ],
)
def test_the_statistics_are_those_of_the_distribution(distribution, mean, std, median):
    found = sample(lambda a: {"y": a, "name": "text"}, {"a": distribution}).output["outputs"]

    assert list(found) == ["y"]
    assert (found["y"]["mean"], found["y"]["std"]) == pytest.approx((mean, std), rel=0.02)
    assert found["y"]["quantiles"]["0.5"] == pytest.approx(median, rel=0.01)


def test_an_input_matters_also_where_it_is_not_correlated_with_the_output():
    found = sample(lambda a, b, c: {"y": 10 * a**2 + b}, dict.fromkeys("abc", UNIFORM))

    assert found.importance["y"] == pytest.approx({"a": 0.96, "b": 0.04, "c": 0}, abs=0.06)


@pytest.mark.parametrize(("failures", "failed"), [(2, False), (3, True)])
def test_failed_trials_count_against_the_probability_and_more_than_one_percent_fail_the_study(failures, failed):
    def fragile(a):
        if a < -1 + failures / 128:
            raise ArithmeticError("out of range")
        return {"y": a}

    found = sample(fragile, {"a": UNIFORM}, require={"y": Requirement(max=2)})

    assert (found.failed, found.output["probability"]["value"]) == (failed, 1 - failures / 256)


def test_more_samples_extend_those_that_were_drawn():
    def same(a):
        return {"y": a}

    fewer, more = (uncertainty({"a": NORMAL}, max_evaluations=count) for count in (20, 100))

    extended = run_search(more, same, run_search(fewer, same, pause_after=13))

    assert extended == run_search(more, same)


@pytest.mark.parametrize("size", [1e-200, 1e200, 1e307])
def test_the_statistics_do_not_depend_on_the_size_of_an_output(size):
    found = sample(lambda a: {"plain": a, "sized": a * size}, {"a": UNIFORM})

    outputs = found.output["outputs"]
    assert outputs["sized"]["std"] / size == pytest.approx(outputs["plain"]["std"])
    assert found.importance["sized"] == pytest.approx(found.importance["plain"])


def test_one_sample_has_no_standard_deviation():
    found = sample(lambda a: {"y": a}, {"a": NORMAL}, max_evaluations=1)

    assert (found.failed, found.output) == (True, {})


def test_an_output_that_is_not_always_a_number_is_named_as_left_out():
    found = sample(lambda a: {"y": a, "huge": 10**400} | ({"settled": a} if a > 0 else {}), {"a": NORMAL})

    assert [*found.output["outputs"]] == ["y"]
    assert found.notes[0].endswith("huge, settled.")
