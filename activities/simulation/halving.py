"""Verification by step halving, for an adapter that has no check of its own.

The experiment is run at half its step, a quarter, and so on. Two runs that agree prove nothing, since both steps may be
too long to have an effect, or may jump over the same event. So the outputs have to be seen to move, and to move less
and less. The experiment's error is then its distance from the finest run, plus what that run may still be off by.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from time import monotonic
from typing import Any

from ...schemas.simulation import Check, Experiment, Verification
from .results import differences, is_number, non_finite_check

_MIN_HALVINGS = 3
_MAX_HALVINGS = 30

_EXTRA_HALVINGS = 8
"""The halvings that follow convergence, to look for a short event that every step so far has missed."""
_EXTRA_SHARE = 1 / 20
"""The share of the simulation's remaining time after which no further run starts."""
_SEARCH_SHARE = 1 / 6
"""The same share, while some output has not been seen to converge."""
_UNEVEN_DIVISORS = (1.31, 1.73)
"""Steps divided by these have their points between those of the halvings."""
_MAX_DOUBLINGS = 12
_ROUNDING = 1e-11
"""The relative change that the rounding errors of many steps can cause."""
_ZERO = 1e-9
"""A value below this share of the largest output, and no larger than its own changes, is a rounded 0."""
_NEGLIGIBLE = 1e-3
"""Once an output has converged, changes below this share of the tolerance are taken for the solver's noise."""
_SLOWEST_RATIO = 0.8
"""The share of a change that may be left after a halving. It is 0.5 for a method of first order."""
_VANISHING_RATIO = 0.55
_SAFETY_FACTOR = 2
_MAX_VECTOR = 12
"""A list of up to this many numbers may hold quantities of different sizes, so each is judged by its own."""
_WEAKER_NOTE = "Step halving is weaker evidence: it shows that the solver converges, not that it is right."

_Numbers = tuple[float, ...]


@dataclass(frozen=True)
class _Estimate:
    """What the runs so far show about one output."""

    path: str
    moved: bool
    converged: bool
    distance: float
    """The distance from the experiment to the finest run."""
    remainder: float
    """How far the finest run may be from the truth."""
    size: float
    rounded: bool
    """The output changes by rounding alone. A step that has no effect would not change it at all."""
    vanishing: bool
    """The output shrinks with the step as if its true value were 0, so it has no size of its own."""

    @property
    def error(self) -> float:
        return self.distance + self.remainder

    @property
    def relative_error(self) -> float:
        return self.error / self.size if self.size else math.inf if self.error else 0


class StepHalving:
    """Verifies one experiment. `run` computes it again with another step."""

    def __init__(
        self, run: Callable[[float], Experiment], name: str, step: float, outputs: Mapping[str, Any], tolerance: float
    ) -> None:
        self._run = run
        self._name = name
        self._step = step
        self._outputs = dict(outputs)
        self._tolerance = tolerance
        self._values = {path: [numbers] for path, numbers in _numbers_by_path(self._outputs, "outputs")}
        self._uneven: list[dict[str, _Numbers]] = []
        self._halvings = 0

    def verify(self, seconds: float, halvings: int | None = None) -> Verification:
        """Halve as often as `seconds` allows, or exactly `halvings` times to repeat a recorded verification."""
        started, first_converged = monotonic(), _MAX_HALVINGS
        self._uneven = list(filter(None, (self._try_run(self._step / divisor) for divisor in _UNEVEN_DIVISORS)))
        while self._halvings < min(max(halvings or _MAX_HALVINGS, _MIN_HALVINGS), _MAX_HALVINGS):
            try:
                finer = self._run(self._step / 2 ** (self._halvings + 1))
            except Exception:
                # An adapter need not cope with a step far below the one that was asked for.
                if self._halvings < _MIN_HALVINGS:
                    raise
                break
            self._halvings += 1
            if unusable := self._add_run(finer):
                return unusable
            if halvings or self._halvings < _MIN_HALVINGS:
                continue
            estimates = self._estimates()
            if converged := _converged(estimates):
                first_converged = min(first_converged, self._halvings)
                sized = (each for each in estimates if not each.vanishing)
                wrong = any(each.distance - each.remainder > self._tolerance * each.size for each in sized)
                if wrong or self._halvings >= first_converged + _EXTRA_HALVINGS:
                    break
            settled = all((each.moved or each.rounded) and not each.vanishing for each in estimates)
            share = _EXTRA_SHARE if converged and settled else _SEARCH_SHARE
            if monotonic() - started > share * seconds:
                break
        return self._conclude(self._estimates())

    def _add_run(self, finer: Experiment) -> Verification | None:
        """Add a run, or return a failed verification if it cannot be compared with the experiment."""
        if diverged := non_finite_check(finer):
            return self._verification(diverged, unstable=True)
        if path := self._incomparable_path(finer):
            note = f"{self._finest} changes the shape or text of {path}; leave it out of `outputs`"
            return self._verification(Check(name="step halving", passed=False, note=note))
        for path, numbers in _numbers_by_path(self._compared(finer), "outputs"):
            self._values[path].append(numbers)
        return None

    def _try_run(self, step: float) -> dict[str, _Numbers] | None:
        """Return the numbers of a run at a step that the adapter may reject, or `None` if it does."""
        try:
            other = self._run(step)
            unusable = non_finite_check(other) or self._incomparable_path(other)
        except Exception:
            return None
        return None if unusable else dict(_numbers_by_path(self._compared(other), "outputs"))

    def _compared(self, experiment: Experiment) -> dict[str, Any]:
        return {name: experiment.outputs[name] for name in self._outputs}

    def _incomparable_path(self, other: Experiment) -> str | None:
        found = differences(self._outputs, self._compared(other), "outputs")
        return next((path for relative, _, path in found if relative == math.inf), None)

    def _estimates(self) -> list[_Estimate]:
        own = [
            _estimate(path, values, [run[path] for run in self._uneven], self._tolerance)
            for path, values in self._values.items()
        ]
        largest = max((each.size for each in own if (each.moved or each.rounded) and not each.vanishing), default=0)
        # An output that is 0 is judged by the size of the largest one that the solver computes.
        return [
            replace(each, size=largest, converged=True, vanishing=False)
            if each.size < largest and _is_zero(self._values[each.path], each.vanishing, largest)
            else each
            for each in own
        ]

    @property
    def _finest(self) -> str:
        return f"{self._name} = {self._step / 2**self._halvings:g}"

    def _conclude(self, estimates: Sequence[_Estimate]) -> Verification:
        moved = [each for each in estimates if each.moved]
        if not moved and not _converged(estimates) and not (estimates and self._converges_from_longer_steps()):
            note = (
                f"no output changes down to {self._finest}, and equal results prove nothing: the step may be too long "
                "to have an effect, or jump over an event; shorten it, or give the adapter a `verify` method"
            )
            return self._verification(Check(name="step halving", passed=False, note=note))
        unsettled = [each for each in moved if not each.converged]
        worst = max(unsettled or estimates, key=lambda each: each.relative_error)
        passed = not unsettled and worst.relative_error <= self._tolerance
        if worst.vanishing and not passed:
            note = (
                f"{worst.path} tends to 0 as the step shrinks, so it has no relative error; leave it out of `outputs`"
            )
        elif unsettled:
            note = f"{worst.path} does not converge down to {self._finest}; shorten the step, or raise max_runtime_ms"
        else:
            note = f"the relative error of {worst.path}, judged by runs down to {self._finest}"
        measured = worst.relative_error if math.isfinite(worst.relative_error) else None
        check = Check(name="step halving", passed=passed, measured=measured, limit=self._tolerance, note=note)
        unchecked = ", ".join(each.path for each in estimates if not (each.moved or each.rounded))
        notes = [_WEAKER_NOTE]
        if unchecked and _converged(estimates):
            notes.append(f"Not checked, as no step down to {self._finest} changes it: {unchecked}.")
        error = max(each.error for each in estimates)
        return self._verification(check, error=error, unstable=not passed and not worst.vanishing, notes=tuple(notes))

    def _converges_from_longer_steps(self) -> bool:
        """Return whether the outputs do not change because the solver has already converged to within rounding."""
        values = {path: [each[0]] for path, each in self._values.items()}
        for doublings in range(1, _MAX_DOUBLINGS + 1):
            if (coarser := self._try_run(self._step * 2**doublings)) is None:
                return False
            for path, numbers in coarser.items():
                values[path].append(numbers)
            if any(_grows_from_rounding(each) for each in values.values()):
                return True
        return False

    def _verification(self, check: Check, **fields: Any) -> Verification:
        return Verification(checks=(check,), weak=True, halvings=self._halvings, **fields)


def shorter_step(step: float, verification: Verification) -> float:
    """Return the step to try after one that failed the check."""
    check = verification.checks[0]
    excess = check.measured / check.limit if check.measured and check.limit else math.inf
    # The halvings that it took to see convergence show how far the step was from having an effect.
    return step / max(2, min(2 * excess, 16), 2 ** min(verification.halvings - _MIN_HALVINGS, 8))


def _converged(estimates: Sequence[_Estimate]) -> bool:
    moved = [each for each in estimates if each.moved]
    return any(each.moved or each.rounded for each in estimates) and all(each.converged for each in moved)


def _estimate(path: str, values: Sequence[_Numbers], uneven: Sequence[_Numbers], tolerance: float) -> _Estimate:
    """Estimate one output's error from its value at each halving, and at the uneven steps."""
    size = max(map(abs, values[-1]))
    changes = [_distance(*pair) for pair in pairwise(values)]
    noise, bounds, ratio = _ROUNDING * size, [0.0], math.inf
    for number, change in enumerate(changes, 1):
        # No run counts as more than twice as good as the one before it, so agreement by chance gains nothing.
        bounds.append(max(change if change > noise else 0, bounds[-1] / 2))
        if len(bounds) > _MIN_HALVINGS and bounds[-3]:
            ratio = max(bounds[-1] / bounds[-2], bounds[-2] / bounds[-3])
            if ratio <= _SLOWEST_RATIO:
                noise = max(noise, _NEGLIGIBLE * tolerance * size)
        elif number >= _MIN_HALVINGS and not bounds[-1] and any(changes[:number]):
            # Rounding adds up with the number of steps.
            noise = max(noise, _NEGLIGIBLE * tolerance * size)
    moved, left = bounds[-1] > 0, max(bounds[-1], changes[-1])
    if not moved or not _is_of_high_order(changes, _ROUNDING * size):
        # The points of all halvings can straddle a jump in the equations alike. Uneven steps show how much it matters.
        scatter = max((_distance(each, values[-1]) for each in uneven), default=0)
        left = max(left, scatter / 2 ** (len(changes) - 1))
    capped = min(ratio, _SLOWEST_RATIO)
    remainder = _SAFETY_FACTOR * left * capped / (1 - capped)
    last = [max(map(abs, each)) for each in values[-_MIN_HALVINGS - 1 :]]
    return _Estimate(
        path=path,
        moved=moved,
        converged=ratio <= _SLOWEST_RATIO,
        distance=_distance(values[0], values[-1]),
        remainder=remainder,
        size=size,
        rounded=not moved and any(each != values[0] for each in (*values, *uneven)),
        vanishing=moved and all(later <= _VANISHING_RATIO * earlier for earlier, later in pairwise(last)),
    )


def _is_zero(values: Sequence[_Numbers], vanishing: bool, largest: float) -> bool:
    """Return whether an output is 0 and not just small: it fell a thousandfold and still falls, or it is rounding."""
    first, size = (max(map(abs, each)) for each in (values[0], values[-1]))
    if vanishing and size <= first / 1000:
        return True
    change = max(_distance(*pair) for pair in pairwise(values[-_MIN_HALVINGS - 1 :]))
    return change > 0 and size <= min(_ZERO * largest, 2 * change)


def _is_of_high_order(changes: Sequence[float], rounding: float) -> bool:
    """Return whether the first changes shrink as those of a smooth solution do under a method of order 2 to 10."""
    first = pairwise(changes[:_MIN_HALVINGS])
    return all(earlier / 1024 - rounding <= later <= earlier / 3 + rounding for earlier, later in first)


def _grows_from_rounding(values: Sequence[_Numbers]) -> bool:
    """Return whether the last three doublings each multiplied the change as a method of order 1 to 10 does."""
    changes = [_distance(*pair) for pair in pairwise(values)][-3:]
    rounding = _ROUNDING * max(map(abs, values[0]))
    if len(changes) < 3 or changes[0] <= rounding:
        return False
    return all(1.5 * earlier <= later <= 1024 * earlier for earlier, later in pairwise(changes))


def _distance(one: _Numbers, other: _Numbers) -> float:
    return max(abs(first - second) for first, second in zip(one, other, strict=True))


def _numbers_by_path(value: Any, path: str) -> Iterator[tuple[str, _Numbers]]:
    """Yield each number with its path. A long list stays whole, because a curve has no size where it crosses zero."""
    if is_number(value):
        yield path, (value,)
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from _numbers_by_path(member, f"{path}.{key}")
    elif isinstance(value, list):
        numbers = tuple(filter(is_number, value))
        if is_curve := len(numbers) > _MAX_VECTOR:
            yield path, numbers
        for index, member in enumerate(value):
            if not (is_curve and is_number(member)):
                yield from _numbers_by_path(member, f"{path}[{index}]")
