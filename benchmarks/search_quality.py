"""How good an optimisation study's best trial is, against Optuna's default sampler with as many evaluations."""

import argparse
import math
from collections.abc import Callable
from statistics import median

import numpy as np
import optuna
from harness import Targets

from chainwright.activities.study.methods import conclude
from chainwright.schemas.study import Choices, Optimization, Range, Requirement
from support.study_methods import branin, run_search

SEEDS = range(20)
_HARTMANN_WEIGHTS = np.array([1, 1.2, 3, 3.2])
_HARTMANN_SCALES = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
_HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)
_PLATES = {"copper": (400, 9), "aluminium": (235, 3), "brass": (110, 6), "steel": (45, 1)}


def hartmann(**point: float) -> dict[str, float]:
    distances = np.sum(_HARTMANN_SCALES * (np.array(list(point.values())) - _HARTMANN_CENTRES) ** 2, axis=1)
    return {"cost": float(-_HARTMANN_WEIGHTS @ np.exp(-distances))}


def gramacy(x: float, y: float) -> dict[str, float]:
    """Return the constrained problem of Gramacy and others (Technometrics, 2016), whose minimum is 0.5998."""
    wave = 1.5 - x - 2 * y - 0.5 * math.sin(2 * math.pi * (x**2 - 2 * y))
    return {"cost": x + y, "wave": wave, "circle": x**2 + y**2 - 1.5}


def heat_sink(flow: float, fins: int, plate: str) -> dict[str, float]:
    conductivity, price = _PLATES[plate]
    peak = 25 + 900 / conductivity + 120 / (fins * flow**0.8)
    return {"cost": price * (1 + fins / 10) + 12 * flow**2, "peak": peak}


def ackley(**point: float) -> dict[str, float]:
    x = np.array(list(point.values()))
    return {
        "cost": float(20 + math.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.cos(math.tau * x).mean()))
    }


_UNIT = Range(low=0, high=1)
_HEAT_SINK = {
    "flow": Range(low=0.05, high=2),
    "fins": Range(low=2, high=40, integer=True),
    "plate": Choices(choices=tuple(_PLATES)),
}
# Each has its function, its inputs, its upper limits, and whether it is smooth.
PROBLEMS = {
    "Branin": (branin, {"x": Range(low=-5, high=10), "y": Range(low=0, high=15)}, {}, True),
    "Hartmann-6": (hartmann, dict.fromkeys("abcdef", _UNIT), {}, True),
    "Gramacy, constrained": (gramacy, {"x": _UNIT, "y": _UNIT}, {"wave": 0, "circle": 0}, True),
    "Heat sink, with choices": (heat_sink, _HEAT_SINK, {"peak": 40}, False),
    "Ackley-4, rough": (ackley, dict.fromkeys("abcd", Range(low=-15, high=30)), {}, False),
}


def measure(options: argparse.Namespace, targets: Targets) -> None:
    for name, (function, vary, limits, smooth) in PROBLEMS.items():
        require = {output: Requirement(max=limit) for output, limit in limits.items()}
        for evaluations in (40, 100):
            study = Optimization(
                kind="OPTIMIZATION", vary=vary, output="cost", require=require, max_evaluations=evaluations
            )
            ours, theirs = (
                median(best(study.replace(seed=seed), function) for seed in SEEDS) for best in (_ours, _optuna)
            )
            targets.check(f"{name}: median best of {evaluations}", ours, **{"below" if smooth else "most": theirs})


def _ours(study: Optimization, function: Callable[..., dict[str, float]]) -> float:
    found = conclude(study, run_search(study, function))
    return math.inf if found.failed else found.output["best"]["outputs"]["cost"]


def _optuna(study: Optimization, function: Callable[..., dict[str, float]]) -> float:
    feasible = [math.inf]

    def objective(trial: optuna.Trial) -> float:
        outputs = function(**{name: _suggest(trial, name, axis) for name, axis in study.vary.items()})
        for name, requirement in study.require.items():
            trial.set_constraint(name, outputs[name] - requirement.max)
        if not study.miss(outputs):
            feasible.append(outputs["cost"])
        return outputs["cost"]

    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=study.seed)).optimize(objective, study.max_evaluations)
    return min(feasible)


def _suggest(trial: optuna.Trial, name: str, axis: Range | Choices) -> float | str:
    if isinstance(axis, Choices):
        return trial.suggest_categorical(name, axis.choices)
    if axis.integer:
        return trial.suggest_int(name, int(axis.low), int(axis.high))
    return trial.suggest_float(name, axis.low, axis.high)
