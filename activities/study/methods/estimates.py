"""The conclusion of a `CALIBRATION`: estimates with their standard errors, and the checks that they mean something."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....schemas.study import Calibration, Conclusion, Inputs, Trial
from .log import trial_key
from .residuals import CENTRAL_STEP, Residuals, structures
from .space import describe

# Finite differences are not exact enough to tell a condition number above this from an infinite one.
_CONDITION = 1e6
# The share by which standard errors from one-sided and from central differences may disagree.
_ROUGHNESS = 0.15
# A lead in AICc that chance does not give.
_DECISIVE_AIC = 10
_MORE = "Give other or more data, or move it to `inputs`."
_SMOOTHER = "Do not round the adapter's outputs, and give its solver a tighter tolerance."
_NOT_CONVERGED = "The fit has not converged. Raise max_evaluations, or narrow the ranges."
_MISSED = (
    "The residuals follow a pattern, so the search may also have missed a better fit. If you trust the model and "
    "the ranges, narrow the ranges around your best guess, or raise max_evaluations."
)
_ROUGH = f"The outputs do not change smoothly with the inputs, so the fit cannot be trusted. {_SMOOTHER}"


def conclude(study: Calibration, trials: Sequence[Trial]) -> Conclusion:
    residuals, by_inputs = Residuals(study), {trial_key(trial.inputs): trial for trial in trials}
    fits = []
    for structure in structures(study):
        own = [trial for trial in trials if all(trial.inputs[name] == value for name, value in structure.items())]
        own.sort(key=residuals.cost)
        where = f" of {describe(structure)}" if structure else ""
        if own and (mismatch := residuals.mismatch(own[0])):
            return Conclusion(summary=f"No trial{where} can be compared with the data: {mismatch}.", failed=True)
        for centre in own:
            keys = map(trial_key, residuals.neighbours(centre.inputs, central=True))
            neighbours = [by_inputs[key] for key in keys if key in by_inputs]
            if len(neighbours) == 2 * len(study.fit):
                break
        else:
            best = f" The best so far has {describe(own[0].inputs)}." if own else ""
            return Conclusion(summary=f"The fit{where} has not converged in {len(trials):,} trials.{best}", failed=True)
        if failed := next((trial for trial in neighbours if residuals.mismatch(trial)), None):
            summary = f"The best fit{where} is at the edge of the model's range: {residuals.mismatch(failed)}"
            return Conclusion(summary=summary, failed=True)
        fits.append(_Estimates(study, structure, centre, neighbours, own))
    return _choose(study, fits, len(trials))


def _choose(study: Calibration, fits: list["_Estimates"], evaluations: int) -> Conclusion:
    fits.sort(key=lambda fit: (math.inf if fit.aic is None else fit.aic, len(fit.names)))
    best = fits[0]
    output = {**best.output(), "evaluations": evaluations}
    chosen = ""
    if study.compare:
        candidates = [{"inputs": fit.structure, **fit.output(), "problem": fit.problem} for fit in fits]
        output |= {"chosen": best.structure, "candidates": candidates}
        if not best.problem and (doubt := _why_undecided(best, fits[1:])):
            return Conclusion(output={"candidates": candidates, "evaluations": evaluations}, summary=doubt, failed=True)
        chosen = f"Of {len(fits)} candidates, {describe(best.structure)} fits best. "
    if best.problem:
        missed = f" {_MISSED}" if best.widening > 1 and best.problem not in (_NOT_CONVERGED, _ROUGH) else ""
        return Conclusion(output=output, summary=chosen + best.problem + missed, failed=True)
    found = ", ".join(
        f"{name} = {each['value']:.6g} ± {each.get('adjusted_standard_error', each['standard_error']):.2g}"
        for name, each in output["estimates"].items()
    )
    notes = [f"The fit of {describe(fit.structure)} is not sound. {fit.problem}" for fit in fits[1:] if fit.problem]
    if best.widening > 1:
        notes.append(
            "Neighbouring residuals are correlated: the model misses something, the readings are not independent, or "
            f"the search missed a better fit. The standard errors are widened {best.widening:.1f} times for it."
        )
    summary = f"{chosen}The estimates are {found}, with an RMS residual of {best.rms:.3g}."
    return Conclusion(output=output, summary=summary, trial=best.centre.number, notes=tuple(notes))


def _why_undecided(best: "_Estimates", others: Sequence["_Estimates"]) -> str:
    """Return why the candidates' AICc does not show which is best, or nothing if it does."""
    if best.aic is None:
        advice = "AICc needs three more values than estimates. Give more."
        return f"The data are too few to compare the candidates: {advice}" if others else ""
    for other in others:
        if other.problem in (_NOT_CONVERGED, _ROUGH) and other.reachable_aic() < best.aic - _DECISIVE_AIC:
            return f"The candidate {describe(other.structure)} may yet fit best. {other.problem}"
    return ""


class _Estimates:
    """The linearised statistics of one structure's best fit."""

    def __init__(
        self, study: Calibration, structure: Inputs, centre: Trial, neighbours: Sequence[Trial], trials: Sequence[Trial]
    ) -> None:
        self._study, self._trials, self._residuals = study, trials, Residuals(study)
        self.structure, self.centre = structure, centre
        self._neighbours, jacobian = neighbours, self._residuals.jacobian(neighbours)
        # A simpler structure ignores some of the inputs, and is not charged for them.
        used = self._used = [
            bool(column.any()) or not study.compare or self._has_effect(name)
            for name, column in zip(study.fit, jacobian.T, strict=True)
        ]
        self.names = [name for name, is_used in zip(study.fit, used, strict=True) if is_used]
        self._jacobian, self._misfit = jacobian[:, used], self._residuals.of(centre)
        self._values = np.array([centre.inputs[name] for name in self.names])
        count, size = self._jacobian.shape
        self._cost = max(self._residuals.cost(centre), self._residuals.noise, np.finfo(float).tiny)
        self.rms = float(np.sqrt(np.mean((self._misfit * self._residuals.scale) ** 2)))
        # This is AICc, in which the noise's variance counts as a parameter.
        spare = count - size - 2
        self.aic = count * math.log(self._cost / count) + 2 * (size + 1) * count / spare if spare > 0 else None
        self._errors: np.ndarray | None = None
        self.widening = self._widening()
        self.problem = next(self._singularities(), "") or next(self._problems(), "")

    def output(self) -> dict[str, Any]:
        estimates = {}
        for index, name in enumerate(self.names):
            error = None if self._errors is None else float(self._errors[index])
            estimates[name] = {"value": self.centre.inputs[name], "standard_error": error}
            if error is not None and self.widening > 1:
                estimates[name]["adjusted_standard_error"] = error * self.widening
        return {"estimates": estimates, "rms_residual": self.rms, "aic": self.aic}

    def reachable_aic(self) -> float:
        """Return the AICc that one more Gauss-Newton step promises."""
        left = self._misfit - self._jacobian @ np.linalg.lstsq(self._jacobian, self._misfit)[0]
        share = max(float(left @ left), self._residuals.noise, np.finfo(float).tiny) / self._cost
        return math.inf if self.aic is None else self.aic + len(left) * math.log(share)

    def _has_effect(self, name: str) -> bool:
        """Return whether any two trials that differ only in this input fit differently."""
        costs: dict[str, float] = {}
        return any(
            costs.setdefault(trial_key(trial.inputs | {name: None}), cost) != cost
            for trial in self._trials
            if math.isfinite(cost := self._residuals.cost(trial))
        )

    def _is_rough(self) -> bool:
        """Return whether noise in the outputs, as from rounding, shapes the standard errors.

        Noise is twice as large in a one-sided difference as in a central one. Curvature moves the two sides in
        opposite directions, so it cancels in their mean.
        """
        lower = [each for below in self._neighbours[::2] for each in (below, self.centre)]
        upper = [each for above in self._neighbours[1::2] for each in (self.centre, above)]
        sides = (self._residuals.jacobian(pairs)[:, self._used] for pairs in (lower, upper))
        lengths = np.linalg.norm(self._jacobian, axis=0)
        central, below, above = (
            np.linalg.norm(np.linalg.pinv(each / lengths), axis=1) for each in (self._jacobian, *sides)
        )
        return bool(np.any(abs(np.sqrt(below * above) / central - 1) > _ROUGHNESS))

    def _singularities(self) -> Iterator[str]:
        """Yield the reasons why there are no standard errors."""
        count, size = self._jacobian.shape
        if count <= size:
            yield f"The data do not determine {size} estimates and their errors: they have {count} values. Give more."
        lengths = np.linalg.norm(self._jacobian, axis=0)
        for name, length in zip(self.names, lengths, strict=True):
            if length == 0:
                advice = f"{_MORE} If it should change one: {_SMOOTHER.lower()}"
                yield f"The data do not determine {name}: at the best fit it changes no observed output. {advice}"
        if size:
            _, singular, directions = np.linalg.svd(self._jacobian / lengths, full_matrices=False)
            if singular[-1] * _CONDITION < singular[0]:
                tied = [name for name, weight in zip(self.names, directions[-1], strict=True) if abs(weight) > 0.05]
                yield (
                    f"The data do not determine {' and '.join(tied)}: a change in one undoes that in another. "
                    "Give other data, or move one to `inputs`."
                )

    def _problems(self) -> Iterator[str]:
        """Compute the standard errors, and yield the reasons not to trust the estimates."""
        lengths = np.linalg.norm(self._jacobian, axis=0)
        inverse = np.linalg.pinv(self._jacobian / lengths) / lengths[:, None]
        errors = self._errors = np.sqrt(inverse**2 @ self._variances(np.einsum("ij,ji->i", self._jacobian, inverse)))
        # A further Gauss-Newton step shows where the fit would go without its bounds and its budget.
        rows = list(zip(self.names, self._values, errors, -inverse @ self._misfit, strict=True))
        for name, value, _, move in rows:
            axis, step = self._study.fit[name], self._residuals.step(self.centre.inputs, name, CENTRAL_STEP)
            for bound, outwards in ((axis.low, -1), (axis.high, 1)):
                distance = abs(value - bound)
                if distance <= step or distance <= min(outwards * move, 0.01 * (abs(bound) or axis.high - axis.low)):
                    yield f"The estimate of {name} is at its bound, {bound:g}. Widen its range, or move it to `inputs`."
        if self._is_rough():
            yield _ROUGH
        for name, value, error, _ in rows:
            axis = self._study.fit[name]
            found = f"The data do not determine {name}: it is {value:.3g} ± {error:.2g}"
            if axis.low >= 0 and error > 2 * value:
                yield f"{found}. {_MORE} If it may be negative, widen its range."
            if 2 * error > axis.high - axis.low:
                yield f"{found}, which is wider than its range. {_MORE} If that error will do, widen its range."
        if any(abs(move) > max(0.05 * error, 1e-5 * abs(value)) for _, value, error, move in rows):
            yield _NOT_CONVERGED
        if rival := self._rival(errors):
            other = describe({name: rival.inputs[name] for name in self.names})
            yield f"The data do not determine the estimates: {other} fits as well. Narrow the ranges."
        if (most := self._study.max_residual) is not None and self.rms > most:
            yield f"The model does not fit the data: the RMS residual is {self.rms:.3g}, and max_residual is {most:g}."
        if self._study.miss(self.centre.outputs or {}):
            yield "The best fit does not meet the requirements."

    def _variances(self, leverage: np.ndarray) -> np.ndarray:
        """Return the noise's variance for each value. An output with enough values gets an estimate of its own."""
        variances = np.full(len(leverage), self._misfit @ self._misfit / np.sum(1 - leverage))
        for group in np.unique(self._residuals.groups):
            own = self._residuals.groups == group
            if (freedom := np.sum(1 - leverage[own])) >= 3:
                variances[own] = np.sum(self._misfit[own] ** 2) / freedom
        return variances

    def _widening(self) -> float:
        """Return the factor by which correlated neighbours understate the errors, taking the residuals for AR(1)."""
        if self._cost <= self._residuals.noise:
            return 1.0
        adjacent = np.diff(self._residuals.groups) == 0
        correlation = float(np.sum((self._misfit[1:] * self._misfit[:-1])[adjacent])) / self._cost
        significant = correlation > 2 / math.sqrt(len(self._misfit))
        return math.sqrt((1 + correlation) / (1 - correlation)) if significant else 1.0

    def _rival(self, errors: np.ndarray) -> Trial | None:
        """Return a trial that fits as well as the best, far outside its errors."""
        count, size = self._jacobian.shape
        reach = 10 * errors + 1e-3 * abs(self._values)
        order = np.argsort(self._values)
        for trial in self._trials:
            if self._residuals.cost(trial) > self._cost * (1 + 1 / (count - size)):
                return None
            values = np.array([trial.inputs[name] for name in self.names])
            # Two like terms that have swapped places are the same model.
            if np.any(abs(values - self._values) > reach) and np.any(
                abs(np.sort(values) - self._values[order]) > reach[order]
            ):
                return trial
        return None
