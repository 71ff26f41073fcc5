"""The search of a `CALIBRATION`: SciPy's bounded least squares, from several starts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from scipy.optimize import least_squares

from ....schemas.study import Calibration, Inputs, Trial
from .log import OutOfEvaluationsError, TrialLog
from .residuals import Residuals, structures
from .space import sobol, to_inputs, to_point

_SAMPLE_SHARE = 0.1
_STARTS_SHARE = 0.55
_AGREEING_STARTS = 3
_START_ITERATIONS = 15
_FULL_STEPS = 6
_SAME_COST = 1e-3


def search(study: Calibration, log: TrialLog) -> None:
    candidates = structures(study)
    for done, structure in enumerate(candidates):
        # What one structure leaves over goes to the next.
        budget = (study.max_evaluations - len(log.trials)) // (len(candidates) - done)
        with np.errstate(all="ignore"):
            _Fit(study, log, structure).run(budget)


class _Fit:
    """The fit of one structure."""

    def __init__(self, study: Calibration, log: TrialLog, structure: Inputs) -> None:
        self._study, self._log, self._structure = study, log, structure
        self._residuals = Residuals(study)
        # Logarithms straighten the valleys of products and exponentials, and find values near a range's low end.
        self._ranges = {name: axis.replace(log=axis.low > 0) for name, axis in study.fit.items()}
        self._best: Trial | None = None
        self._best_cost = math.inf

    def run(self, budget: int) -> None:
        first, size = len(self._log.trials), len(self._ranges)
        with self._until(first + int(_STARTS_SHARE * budget)):
            self._try_starts(max(min(math.ceil(_SAMPLE_SHARE * budget), 20 * size), 1))
        # Central differences cost twice as much, so they come last. The standard errors need them.
        with self._until(first + budget - 2 * (2 * size + 1)):
            if self._study.compare and self._best:
                self._try_range_ends(self._best)
            while (before := self._best) is not None:
                self._take_full_steps(before)
                self._descend(self._best or before, tolerance=1e-9)
                if self._best_cost >= self._residuals.cost(before) * (1 - _SAME_COST):
                    break
        with self._until(first + budget):
            if self._best is not None:
                self._descend(self._best, tolerance=1e-12, central=True)

    @contextmanager
    def _until(self, limit: int) -> Iterator[None]:
        """Leave the block once the study has this many trials."""
        self._log.limit = limit
        with suppress(OutOfEvaluationsError):
            yield

    def _try_starts(self, samples: int) -> None:
        """Descend from the middle of the ranges and from the best samples, until enough agree on the best fit."""
        size = len(self._ranges)
        # People put their ranges around a guess, so the middle is often a better start than any sample.
        points = [np.full(size, 0.5), *sobol(size, samples, self._study.seed)]
        middle, *sample = self._run([self._structure | to_inputs(self._ranges, point) for point in points], "Sobol")
        costs = []
        for start in (middle, *sorted(sample, key=self._residuals.cost)):
            if math.isinf(self._residuals.cost(start)):
                continue
            costs.append(self._descend(start, tolerance=1e-3))
            reached = self._best_cost * (1 + _SAME_COST) + self._residuals.noise
            if sum(cost <= reached for cost in costs) >= _AGREEING_STARTS and not self._is_stuck(self._best or start):
                return

    def _is_stuck(self, trial: Trial) -> bool:
        """Return whether an input is at a bound or has almost no effect. Poor starts agree on such fits."""
        effects = np.linalg.norm(self._jacobian(trial, central=False), axis=0)
        if self._study.compare:
            effects = effects[effects > 0]  # A simpler structure ignores some inputs.
        is_flat = np.any(effects**2 < _SAME_COST * self._residuals.cost(trial))
        return bool(is_flat or abs(to_point(self._ranges, trial.inputs) - 0.5).max() > 0.499)

    def _try_range_ends(self, trial: Trial) -> None:
        """Move each input that seems to have no effect to both its bounds, to show whether the structure ignores it."""
        for (name, axis), column in zip(self._ranges.items(), self._jacobian(trial, central=False).T, strict=True):
            if not column.any():
                self._log.run([trial.inputs | {name: end} for end in (axis.low, axis.high)], "derivative")

    def _descend(self, start: Trial, *, tolerance: float, central: bool = False) -> float:
        """Run some iterations of least squares from a trial, and return the cost that they reach."""
        origin = to_point(self._ranges, start.inputs).clip(0, 1)

        def trial_at(point: np.ndarray) -> Trial:
            if np.isnan(point).any():
                raise ValueError("SciPy's step is NaN, as it is where all derivatives are 0")
            return start if np.array_equal(point, origin) else self._trial_at(point)

        # SciPy moves a start off its bound, and refuses it if that trial fails.
        with suppress(ValueError):
            found = least_squares(
                lambda point: self._residuals.of(trial_at(point)),
                origin,
                lambda point: self._jacobian(trial_at(point), central=central),  # pyright: ignore[reportArgumentType]
                bounds=(0, 1),
                ftol=tolerance,
                xtol=1e-10,
                gtol=None,  # pyright: ignore[reportArgumentType]
                max_nfev=_START_ITERATIONS,
            )
            return 2 * found.cost
        return math.inf

    def _take_full_steps(self, trial: Trial) -> None:
        """Take Gauss-Newton steps, even uphill. They cross a long curved valley, along which a trust region crawls."""
        for _ in range(_FULL_STEPS):
            move = np.linalg.lstsq(self._jacobian(trial, central=False), self._residuals.of(trial))[0]
            trial = self._trial_at((to_point(self._ranges, trial.inputs) - move).clip(0, 1))
            if math.isinf(self._residuals.cost(trial)) or abs(move).max() < 1e-6:
                return

    def _jacobian(self, trial: Trial, *, central: bool) -> np.ndarray:
        """Return the residuals' derivatives in the unit cube. One that a failed trial leaves unknown is 0."""
        neighbours = self._log.run(self._residuals.neighbours(trial.inputs, central=central), "derivative")
        slopes = [
            trial.inputs[name] * math.log(axis.high / axis.low) if axis.log else axis.high - axis.low
            for name, axis in self._ranges.items()
        ]
        return np.nan_to_num(self._residuals.jacobian(neighbours) * slopes, posinf=0, neginf=0)

    def _trial_at(self, point: np.ndarray) -> Trial:
        return self._run([self._structure | to_inputs(self._ranges, point)], "least squares")[0]

    def _run(self, batch: list[Inputs], method: str) -> list[Trial]:
        trials = self._log.run(batch, method)
        for trial in trials:
            if (cost := self._residuals.cost(trial)) < self._best_cost:
                self._best, self._best_cost = trial, cost
        return trials
