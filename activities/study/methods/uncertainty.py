"""`UNCERTAINTY`: quasi-Monte Carlo sampling of the inputs, and the statistics of the outputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from ....schemas.study import Conclusion, Distribution, Trial, Uncertainty, as_number
from .log import TrialLog
from .space import sobol

_QUANTILES = (0.05, 0.5, 0.95)
_FAILED_SHARE = 0.01
# A Sobol point can be exactly 0, where a normal distribution is infinite.
_SMALLEST_UNIT = 2.0**-31


def search(study: Uncertainty, log: TrialLog) -> None:
    log.reveal()
    points = sobol(len(study.distributions), study.max_evaluations, study.seed)[len(log.trials) :]
    columns = map(_draw, study.distributions.values(), np.maximum(points, _SMALLEST_UNIT).T)
    # Samples that repeat, as whole numbers do, must each count.
    log.append([dict(zip(study.distributions, row, strict=True)) for row in zip(*columns, strict=True)], "Sobol")


def _draw(distribution: Distribution, units: np.ndarray) -> list[Any]:
    first, second = distribution.parameters
    match distribution.kind:
        case "uniform" if distribution.integer:
            values = stats.randint.ppf(units, math.ceil(first), math.floor(second) + 1)
        case "uniform":
            values = stats.uniform.ppf(units, first, second - first)
        case "normal":
            values = stats.norm.ppf(units, first, second)
        case "lognormal":
            values = np.exp(stats.norm.ppf(units, first, second))
    return [round(value) if distribution.integer else value for value in values.tolist()]


def conclude(study: Uncertainty, trials: Sequence[Trial]) -> Conclusion:
    good = [trial for trial in trials if trial.outputs is not None]
    outputs = _numeric_outputs(good)
    output: dict[str, Any] = {"outputs": {name: _statistics(values) for name, values in outputs.items()}}
    if study.require:
        met = sum(trial.outputs is not None and study.miss(trial.outputs) == 0 for trial in trials)
        # This interval is exact for independent samples. Sobol points are more even, so it is on the safe side.
        low, high = map(float, stats.binomtest(met, len(trials)).proportion_ci(0.95))
        output["probability"] = {"value": met / len(trials), "low": low, "high": high}
        summary = (
            f"The requirements are met with a probability of {met / len(trials):.1%} "
            f"(95% interval {low:.1%} to {high:.1%}, from {len(trials):,} samples)."
        )
    else:
        spreads = (f"{name} = {each['mean']:.4g} ± {each['std']:.2g}" for name, each in output["outputs"].items())
        summary = f"The mean and standard deviation of {len(good):,} samples: {', '.join(spreads)}."
    failures = [trial for trial in trials if trial.outputs is None]
    notes = (f"{len(failures):,} of {len(trials):,} trials failed. The first: {failures[0].error}",) if failures else ()
    if len(failures) > _FAILED_SHARE * len(trials):
        summary = f"More than {_FAILED_SHARE:.0%} of the trials failed, which biases the result. {' '.join(notes)}"
        return Conclusion(output=output, summary=summary, failed=True)
    if unusable := [name for name in study.require if name not in outputs]:
        return Conclusion(output=output, summary=f"{unusable[0]} is not a number in every trial.", failed=True)
    if not outputs:
        return Conclusion(output=output, summary="The adapter has no output that is a number.", failed=True)
    if len(good) == 1:
        return Conclusion(summary="One sample shows no spread. Give more samples.", failed=True)
    if partial := sorted({name for trial in good for name in trial.outputs or ()} - outputs.keys()):
        notes += (f"These outputs are left out, since some trials gave no number for them: {', '.join(partial)}.",)
    inputs = {name: np.array([trial.inputs[name] for trial in good]) for name in study.distributions}
    importance = {
        name: {varied: _explained_share(column, values / _size(values)) for varied, column in inputs.items()}
        for name, values in outputs.items()
        if values.min() < values.max()
    }
    # Reproducing the last trial, not the first, exposes an adapter that keeps state between calls.
    return Conclusion(output=output, summary=summary, trial=good[-1].number, notes=notes, importance=importance)


def _numeric_outputs(good: Sequence[Trial]) -> dict[str, np.ndarray]:
    rows = [trial.outputs or {} for trial in good]
    columns = {name: [as_number(row.get(name)) for row in rows] for name in rows[0]}
    return {name: np.array(column) for name, column in columns.items() if None not in column}


def _size(values: np.ndarray) -> float:
    """Return a power of two near the largest value. Dividing by it loses no digit, and keeps squares in range."""
    return 2.0 ** (math.frexp(abs(values).max())[1] - 1)


def _statistics(values: np.ndarray) -> dict[str, Any]:
    scaled = values / (size := _size(values))
    return {
        "mean": size * float(scaled.mean()),
        "std": size * float(scaled.std(ddof=1)) if len(values) > 1 else 0.0,
        "quantiles": {str(level): size * float(np.quantile(scaled, level)) for level in _QUANTILES},
    }


def _explained_share(column: np.ndarray, values: np.ndarray) -> float:
    """Estimate an input's first-order Sobol index from the output's means over bins of that input.

    Unlike a correlation, it also finds an effect that rises and then falls.
    """
    bins = np.array_split(values[np.argsort(column, kind="stable")], math.isqrt(len(values)))
    return float(sum(len(each) * (each.mean() - values.mean()) ** 2 for each in bins) / (len(values) * values.var()))
