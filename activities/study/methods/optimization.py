"""`OPTIMIZATION`: a global search by Sobol points and Optuna's TPE, whose best trials COBYQA then refines.

TPE copes with choices, whole numbers and rough landscapes, but closes in slowly. COBYQA fits quadratic models to the
objective and the constraints, so it closes in quickly, but only on real-valued inputs and only on the nearest optimum.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import cobyqa  # SciPy's copy holds a global lock while a trial runs, so studies would wait for each other.
import numpy as np
import optuna
from scipy.optimize import NonlinearConstraint

from ....schemas.study import Choices, Conclusion, Inputs, Optimization, Range, Trial, as_number
from .log import TrialLog
from .space import describe, sobol, to_inputs, to_point

_LOCAL, _NEIGHBOUR = "COBYQA", "neighbour"
_FIRST_SAMPLES = 10
_GLOBAL_SHARE = 0.25
_GLOBAL_SHARE_IF_DISCRETE = 0.6
_NEIGHBOUR_SHARE = 0.25
# A round of TPE grows with the study, so that its trials can run at once and its set-up is shared among them.
_TPE_ROUND_SHARE = 0.05
_TPE_BEST, _TPE_LATEST = 50, 150
# These are distances in the unit cube.
_FIRST_RADIUS, _LAST_RADIUS, _NEIGHBOURHOOD = 0.15, 1e-5, 0.3
# COBYQA can approach a limit from outside, where no trial counts. So it aims inside by this share of the spread.
_MARGIN = 1e-4

optuna.logging.set_verbosity(optuna.logging.WARNING)


def search(study: Optimization, log: TrialLog) -> None:
    if (grid := _grid(study)) is not None:
        log.run(grid, "grid")
        return
    real = {name: axis for name, axis in study.vary.items() if isinstance(axis, Range) and not axis.integer}
    share = _GLOBAL_SHARE if len(real) == len(study.vary) else _GLOBAL_SHARE_IF_DISCRETE
    # The first local search starts in time to finish, however large the budget is.
    first_global = share * min(study.max_evaluations, 40 * len(study.vary))
    while len(log.trials) < study.max_evaluations:
        count = len(log.trials)
        explored = sum(trial.method != _LOCAL for trial in log.trials)
        if count == 0:
            _sample(study, log, min(_FIRST_SAMPLES, math.ceil(study.max_evaluations / 2)))
        elif count >= first_global * 2 / 3 and (neighbours := _neighbours(study, log)):
            log.run(neighbours, _NEIGHBOUR)
        elif real and explored >= max(first_global, share * count) and (start := _local_start(study, log.trials)):
            _refine(study, log, real, start)
        elif explored >= first_global and real and log.round % 2:
            _sample(study, log, math.ceil(count * _TPE_ROUND_SHARE))
        else:
            _suggest(study, log, math.ceil(count * _TPE_ROUND_SHARE) if count > 60 else 1)
        if len(log.trials) == count:
            _sample(study, log, 1)
        if len(log.trials) == count:
            return
        log.next_round()


def conclude(study: Optimization, trials: Sequence[Trial]) -> Conclusion:
    best = min(trials, key=lambda trial: _rank(study, trial))
    miss, cost = _rank(study, best)
    if math.isinf(miss) or math.isinf(cost):
        names = " and ".join(dict.fromkeys((study.output, *study.require)))
        return Conclusion(summary=f"No trial gave a number for {names}.", failed=True)
    outputs = best.outputs or {}
    found = {"inputs": best.inputs, "outputs": outputs}
    if miss:
        missed = {name: outputs[name] for name, limits in study.require.items() if limits.miss(outputs[name])}
        return Conclusion(
            output={"nearest": found, "evaluations": len(trials)},
            summary=f"No trial of {len(trials):,} met the requirements. "
            f"The nearest gave {describe(missed)} at {describe(best.inputs)}.",
            failed=True,
        )
    return Conclusion(
        output={"best": found, "evaluations": len(trials)},
        summary=f"The best of {len(trials):,} trials gave {describe({study.output: outputs[study.output]})} "
        f"at {describe(best.inputs)}.",
        trial=best.number,
    )


def _rank(study: Optimization, trial: Trial) -> tuple[float, float]:
    """Return how far the trial misses the requirements, and the value to minimize. Less is better, in that order."""
    if trial.outputs is None or (value := as_number(trial.outputs.get(study.output))) is None:
        return math.inf, math.inf
    return study.miss(trial.outputs), -value if study.maximize else value


def _grid(study: Optimization) -> list[Inputs] | None:
    """Return every possible trial, if they all fit in the budget."""
    axes: list[Sequence[Any]] = []
    for axis in study.vary.values():
        if isinstance(axis, Range) and not (axis.integer and axis.high - axis.low < study.max_evaluations):
            return None
        axes.append(axis.choices if isinstance(axis, Choices) else range(int(axis.low), int(axis.high) + 1))
    if math.prod(map(len, axes)) > study.max_evaluations:
        return None
    return [dict(zip(study.vary, values, strict=True)) for values in itertools.product(*axes)]


def _sample(study: Optimization, log: TrialLog, count: int) -> None:
    """Run the next Sobol points that have not been tried."""
    drawn = sum(trial.method == "Sobol" for trial in log.trials)
    points = sobol(len(study.vary), 8 * (len(log.trials) + count), study.seed)[drawn:]
    untried = itertools.filterfalse(log.has_tried, (to_inputs(study.vary, point) for point in points))
    log.run(list(itertools.islice(untried, count)), "Sobol")


def _suggest(study: Optimization, log: TrialLog, count: int) -> None:
    """Run TPE's suggestions. It is given the best and the latest trials only, which keeps a round's cost flat."""
    ranked = sorted(log.trials, key=lambda trial: _rank(study, trial))
    distributions = {name: _distribution(axis) for name, axis in study.vary.items()}
    seed = int(np.random.SeedSequence((study.seed, log.round)).generate_state(1)[0])
    model = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=1))
    # TPE uses only the order of the values, so the place in our ranking also covers misses and failures.
    for place, trial in sorted(enumerate(ranked), key=lambda pair: pair[1].number):
        if place < _TPE_BEST or trial.number > len(ranked) - _TPE_LATEST:
            params = {
                name: axis.choices.index(trial.inputs[name]) if isinstance(axis, Choices) else trial.inputs[name]
                for name, axis in study.vary.items()
            }
            model.add_trial(optuna.create_trial(value=place, params=params, distributions=distributions))
    batch = []
    for _ in range(count):
        params = model.ask(distributions).params
        batch.append(
            {
                name: axis.choices[params[name]] if isinstance(axis, Choices) else params[name]
                for name, axis in study.vary.items()
            }
        )
    log.run(batch, "TPE")


def _distribution(axis: Range | Choices) -> optuna.distributions.BaseDistribution:
    if isinstance(axis, Choices):
        return optuna.distributions.CategoricalDistribution(range(len(axis.choices)))
    if axis.integer:
        return optuna.distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return optuna.distributions.FloatDistribution(axis.low, axis.high, log=axis.log)


def _neighbours(study: Optimization, log: TrialLog) -> list[Inputs]:
    """Return the untried inputs that differ from the best trial's in one choice, or by 1 in one whole number.

    TPE keeps to the choices of its best trials, and COBYQA cannot change them, so a poor one would stay.
    """
    best = min(log.trials, key=lambda trial: _rank(study, trial))
    if _rank(study, best)[0]:
        return []
    batch = []
    for name, axis in study.vary.items():
        if isinstance(axis, Choices):
            batch += [best.inputs | {name: choice} for choice in axis.choices]
        elif axis.integer:
            values = (best.inputs[name] - 1, best.inputs[name] + 1)
            batch += [best.inputs | {name: value} for value in values if axis.low <= value <= axis.high]
    left = _NEIGHBOUR_SHARE * study.max_evaluations - sum(trial.method == _NEIGHBOUR for trial in log.trials)
    return list(itertools.filterfalse(log.has_tried, batch))[: max(int(left), 0)]


def _local_start(study: Optimization, trials: Sequence[Trial]) -> Trial | None:
    """Return the best trial that no local search has refined or come near, if there is one."""
    ranked = sorted(trials, key=lambda trial: _rank(study, trial))
    refined = [trial for trial in trials if trial.method == _LOCAL]
    points = np.array([to_point(study.vary, trial.inputs) for trial in refined])
    for trial in ranked:
        if math.isinf(sum(_rank(study, trial))):
            break
        if not refined or (trial is ranked[0] and trial.number > refined[-1].number):
            return trial
        if trial.method != _LOCAL:
            distances = np.linalg.norm(points - to_point(study.vary, trial.inputs), axis=1)
            if distances.min() > _NEIGHBOURHOOD:
                return trial
    return None


def _refine(study: Optimization, log: TrialLog, real: dict[str, Range], start: Trial) -> None:
    """Run COBYQA over the real-valued inputs, with the others as `start` has them."""
    origin = to_point(real, start.inputs)
    known = np.array([values for trial in log.trials if (values := _values(study, trial)) is not None])
    worst, spread = known.max(axis=0), np.ptp(known, axis=0)
    spread[spread == 0] = 1

    def values_at(point: np.ndarray) -> np.ndarray:
        inputs = start.inputs if np.array_equal(point, origin) else start.inputs | to_inputs(real, point)
        values = _values(study, log.run([inputs], _LOCAL)[0])
        # An infinite value would ruin the quadratic models, so a failed trial counts as the worst so far.
        return (worst if values is None else values) / spread

    cobyqa.minimize(
        lambda point: values_at(point)[0],
        origin,
        bounds=np.array([(0, 1)] * len(real)),
        constraints=[NonlinearConstraint(lambda point: values_at(point)[1:], -np.inf, -_MARGIN)]
        if study.require
        else [],
        options={"radius_init": _FIRST_RADIUS, "radius_final": _LAST_RADIUS, "maxfev": 50 * (len(real) + 1)},
    )


def _values(study: Optimization, trial: Trial) -> list[float] | None:
    """Return the value to minimize, and then for each limit a value that must not exceed 0."""
    miss, cost = _rank(study, trial)
    if trial.outputs is None or math.isinf(miss):
        return None
    above = [trial.outputs[name] - each.max for name, each in study.require.items() if each.max is not None]
    below = [each.min - trial.outputs[name] for name, each in study.require.items() if each.min is not None]
    return [cost, *above, *below]
