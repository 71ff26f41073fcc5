"""`Residuals`: how far a calibration's trials are from the observed values, and how that changes with the inputs."""

import itertools
from collections.abc import Sequence

import numpy as np

from ....schemas.study import Calibration, Inputs, Trial

CENTRAL_STEP = 1e-4
"""The relative step of the differences that standard errors rest on. It is large, to stay above a solver's noise."""


def structures(study: Calibration) -> list[Inputs]:
    """Return each combination of the values in `compare`. Without `compare` there is one, which is empty."""
    return [dict(zip(study.compare, values, strict=True)) for values in itertools.product(*study.compare.values())]


class Residuals:
    """The observed values as one vector, with the comparison of a trial to it."""

    def __init__(self, study: Calibration) -> None:
        self._study = study
        parts = [np.atleast_1d(values) for values in study.observed.values()]
        self.observed = np.concatenate(parts)
        self.groups = np.repeat(range(len(parts)), [len(part) for part in parts])
        """For each value, the position of its output in `observed`."""
        # Several outputs can have different units, so each is measured against its own size.
        sizes = [(float(np.sqrt(np.mean(part**2))) or 1.0) if len(parts) > 1 else 1.0 for part in parts]
        self.scale = np.array(sizes)[self.groups]
        # It mostly follows the values' spread, since a small signal on a large offset is no noise.
        scaled = [part / size for part, size in zip(parts, sizes, strict=True)]
        self.noise = sum(float(1e-14 * len(part) * part.var() + 1e-20 * (part @ part)) for part in scaled)
        """A cost below this is a solver's noise: the fit is exact, and must not beat another exact one."""

    def of(self, trial: Trial) -> np.ndarray:
        """Return the trial's scaled residuals, which are NaN if it failed or its outputs have another shape."""
        if self.mismatch(trial):
            return np.full(len(self.observed), np.nan)
        predicted = np.concatenate([np.atleast_1d((trial.outputs or {})[name]) for name in self._study.observed])
        return (predicted - self.observed) / self.scale

    def cost(self, trial: Trial) -> float:
        """Return the sum of the squared residuals, which is infinite for a trial that cannot be compared."""
        with np.errstate(over="ignore"):
            return float(np.nan_to_num(np.sum(self.of(trial) ** 2), nan=np.inf, posinf=np.inf))

    def mismatch(self, trial: Trial) -> str:
        """Return why the trial cannot be compared with the observed values, or nothing if it can."""
        if trial.outputs is None:
            return trial.error or "it failed"
        for name, observed in self._study.observed.items():
            value = trial.outputs.get(name)
            values = value if isinstance(value, list | tuple) else [value]
            if not all(isinstance(each, int | float) for each in values):
                return f"its output {name} is not a number or a list of numbers"
            if len(values) != np.size(observed):
                return f"its output {name} has {len(values):,} values, and {np.size(observed):,} were observed"
        return ""

    def step(self, inputs: Inputs, name: str, relative: float) -> float:
        """Return the step of a finite difference. Near zero it follows the range instead of the value."""
        axis = self._study.fit[name]
        floor = 0 if axis.low > 0 or axis.high < 0 else 1e-5 * (axis.high - axis.low)
        return min(relative * max(abs(inputs[name]), floor), (axis.high - axis.low) / 100)

    def neighbours(self, inputs: Inputs, *, central: bool) -> list[Inputs]:
        """Return two points for each fitted input, between which to take its difference. All are within the ranges."""
        points = []
        for name, axis in self._study.fit.items():
            value, step = inputs[name], self.step(inputs, name, CENTRAL_STEP if central else CENTRAL_STEP / 100)
            below, above = max(value - step, axis.low), min(value + step, axis.high)
            ends = (below, above) if central else (value, above) if above - value >= value - below else (below, value)
            points += [inputs | {name: end} for end in ends]
        return points

    def jacobian(self, neighbours: Sequence[Trial]) -> np.ndarray:
        """Return the residuals' derivatives from the trials of `neighbours`, with a column for each fitted input."""
        pairs = zip(self._study.fit, neighbours[::2], neighbours[1::2], strict=True)
        return np.column_stack(
            [(self.of(high) - self.of(low)) / (high.inputs[name] - low.inputs[name]) for name, low, high in pairs]
        )
