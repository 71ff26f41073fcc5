"""Makes what an adapter returns fit to store (JSON data, finite and small), and compares two such results."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ...runtime.json_data import NotJsonError, to_jsonable
from ...schemas import limits
from ...schemas.simulation import Check, Experiment, Series, Verification
from ...schemas.text import clip, valid_unicode
from .adapter import ROUNDING_TOLERANCE, AdapterError

IDENTICAL = "identical"
"""The note of a reproduction that found no difference."""

_MAX_SERIES = 50
_MAX_POINTS = 400
_MAX_NOTES = 100
_MAX_OUTPUT_BYTES = 4 * limits.MIB
_MAX_RELATIVE_TOLERANCE = 1e-3
_SUMMARY_CHARS = 400
# Verification sees only the stored record, and tells a diverged output from a deliberate null by this note.
_NOT_FINITE = "Not finite, and so stored as null: "


class ReproductionTolerance(NamedTuple):
    """How far a recomputed number may be from the recorded one. It has to be within either bound."""

    relative: float = ROUNDING_TOLERANCE
    absolute: float = 0


_Points = list[tuple[float, float]]
_Recorded = tuple[Sequence[Series], ReproductionTolerance]
"""The series that an earlier run of the same inputs stored, and how far this run may differ from them."""


def clean_experiment(given: Any, recorded: _Recorded | None = None) -> Experiment:
    """Return what `Adapter.run` gave as a storable `Experiment`, or raise `AdapterError`."""
    if isinstance(given, Mapping):
        given = Experiment.model_construct(outputs=dict(given))
    if not isinstance(given, Experiment):
        raise AdapterError(f"it must return an Experiment or a dict of outputs, not {type(given).__name__}")
    notes, outputs = _clean_notes(given.notes), _clean_outputs(given.outputs)
    if names := _non_finite_names(given.outputs):
        notes += (_NOT_FINITE + names,)
    return Experiment(outputs=outputs, series=_clean_series(given.series, recorded), notes=notes)


def clean_verification(given: Any, recorded: _Recorded | None = None) -> Verification:
    """Return what `Adapter.verify` gave as a storable `Verification`, or raise `AdapterError`."""
    if not isinstance(given, Verification):
        raise AdapterError(f"it must return a Verification, not {type(given).__name__}")
    if given.error is not None and given.error < 0:
        raise AdapterError(f"it gave the error {given.error:g}; an error is a size, so take its abs()")
    measured = {check.name: check.measured for check in given.checks if check.passed}
    diverged = _non_finite_names({**measured, **given.outputs, "the error": given.error})
    contradictory = any(map(_contradicts_itself, given.checks))
    return Verification(
        checks=(*map(_clean_check, given.checks), *([_diverged(diverged)] if diverged else [])),
        error=_finite_or_none(given.error),
        unstable=not contradictory and (bool(diverged) or (given.unstable and not given.holds)),
        outputs=_clean_outputs(given.outputs),
        series=_clean_series(given.series, recorded),
        notes=_clean_notes(given.notes),
        weak=given.weak,
        summary=clip(valid_unicode(given.summary), _SUMMARY_CHARS),
        halvings=given.halvings,
    )


def clean_tolerance(given: Any) -> ReproductionTolerance:
    """Return what `Adapter.reproduction_tolerance` gave, with its relative part kept within the allowed range."""
    match given:
        case (int() | float() as relative, int() | float() as absolute) if relative >= 0 and 0 <= absolute < math.inf:
            relative = min(max(relative, ROUNDING_TOLERANCE), _MAX_RELATIVE_TOLERANCE)
            return ReproductionTolerance(float(relative), float(absolute))
        case _:
            raise AdapterError("`reproduction_tolerance` must return (relative, absolute), two numbers of 0 or more")


def clean_text(text: str) -> str:
    return clip(valid_unicode(text), limits.ERROR_CHARS)


def non_finite_check(experiment: Experiment) -> Check | None:
    """Return a failed check if an output of the experiment was NaN or infinite."""
    note = next((note for note in experiment.notes if note.startswith(_NOT_FINITE)), None)
    return _diverged(note.removeprefix(_NOT_FINITE)) if note else None


def differences(one: Any, other: Any, path: str, floor: float = 0) -> Iterator[tuple[float, float, str]]:
    """Yield each difference as (relative, absolute, path). One that is not between two numbers is infinite.

    A difference is relative to the larger number, the largest in the same list, or `floor`, because a curve does not
    agree to many digits where it crosses zero.
    """
    if one == other:
        return
    if is_number(one) and is_number(other):
        yield abs(one - other) / max(abs(one), abs(other), floor), abs(one - other), path
    elif isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from differences(one[key], other[key], f"{path}.{key}", floor)
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        floor = max([floor, *(abs(each) for each in one if is_number(each))])
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from differences(*pair, f"{path}[{index}]", floor)
    else:
        yield math.inf, math.inf, path


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _clean_check(check: Check) -> Check:
    passed, note = check.passed, check.note
    if _contradicts_itself(check):
        side, hint = ("below", "") if check.at_least else ("above", ", or set at_least=True for a lower limit")
        passed = False
        note = f"the adapter says that it passed, but it measured a value {side} its limit; fix `verify`{hint}"
    return Check(
        name=clean_text(check.name),
        passed=passed,
        measured=_finite_or_none(check.measured),
        limit=_finite_or_none(check.limit),
        note=clean_text(note),
        at_least=check.at_least,
    )


def _contradicts_itself(check: Check) -> bool:
    # A measured value that is not finite fails a separate check.
    if not check.passed or check.limit is None or (measured := _finite_or_none(check.measured)) is None:
        return False
    return not (measured >= check.limit if check.at_least else measured <= check.limit)


def _diverged(names: str) -> Check:
    return Check(name="finite outputs", passed=False, note=f"NaN or infinite: {names}; the computation diverged")


def _finite_or_none(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _clean_notes(notes: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(clean_text, notes[:_MAX_NOTES]))


def _clean_outputs(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        outputs = to_jsonable(given)
    except NotJsonError as error:
        raise AdapterError(f"its outputs cannot be stored: {error}") from None
    if len(json.dumps(outputs)) > _MAX_OUTPUT_BYTES:
        raise AdapterError(f"its outputs are over {_MAX_OUTPUT_BYTES // limits.MIB} MiB; give long arrays as a Series")
    return outputs


def _non_finite_names(outputs: Mapping[str, Any]) -> str:
    return clean_text(", ".join(str(name) for name, value in outputs.items() if _has_non_finite(value)))


def _has_non_finite(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, Mapping):
        return any(map(_has_non_finite, value.values()))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return any(map(_has_non_finite, value))
    if tolist := getattr(value, "tolist", None):
        return _has_non_finite(tolist())
    fields = getattr(type(value), "__pydantic_fields__", None) or getattr(value, "__dataclass_fields__", ())
    return any(_has_non_finite(getattr(value, name)) for name in fields)


def _clean_series(given: Sequence[Series], recorded: _Recorded | None) -> tuple[Series, ...]:
    if len(given) > _MAX_SERIES:
        raise AdapterError(f"it gave {len(given)} series, and the limit is {_MAX_SERIES}")
    earlier, tolerance = recorded or ((), ReproductionTolerance())
    cleaned = []
    for number, series in enumerate(given):
        if len(series.x) != len(series.y):
            raise AdapterError(f'the series "{series.name}" has {len(series.x)} x values and {len(series.y)} y values')
        recorded_x = earlier[number].x if number < len(earlier) else ()
        kept = _thin(list(zip(series.x, series.y, strict=True)), recorded_x, tolerance)
        labels = {name: clean_text(getattr(series, name)) for name in ("name", "x_label", "y_label")}
        x, y = zip(*kept, strict=True) if kept else ((), ())
        cleaned.append(Series(**labels, x=x, y=y, points=series.points))
    return tuple(cleaned)


def _thin(points: _Points, recorded_x: Sequence[float], tolerance: ReproductionTolerance) -> _Points:
    """Return the finite points. Of a long series, keep both ends and the lowest and highest of many equal spans.

    Where the choice of `recorded_x` is a valid one, it is followed, so that the two series can be compared.
    """
    if len(points) > _MAX_POINTS and recorded_x:
        # Evidence of verification revision 1 has evenly spaced points.
        even = _finite_points(points[number * (len(points) - 1) // (_MAX_POINTS - 1)] for number in range(_MAX_POINTS))
        if len(even) == len(recorded_x) and all(map(math.isclose, (x for x, _ in even), recorded_x)):
            return even
    points = _finite_points(points)
    if len(points) <= _MAX_POINTS:
        return points
    # Points within the tolerance of each other may be in another order on another machine, so a recorded one wins.
    margin, recorded = max(tolerance.relative * max(abs(y) for _, y in points), tolerance.absolute), set(recorded_x)

    def extreme(span: Iterable[int], sign: int) -> int:
        return max(span, key=lambda index: sign * points[index][1] + margin * (points[index][0] in recorded))

    kept, spans = [0], (_MAX_POINTS - 2) // 2
    for start, end in pairwise(1 + number * (len(points) - 2) // spans for number in range(spans + 1)):
        lowest = extreme(range(start, end), -1)
        kept += sorted((lowest, extreme((index for index in range(start, end) if index != lowest), 1)))
    return [points[index] for index in (*kept, -1)]


def _finite_points(points: Iterable[tuple[float, float]]) -> _Points:
    return [(x, y) for x, y in points if math.isfinite(x) and math.isfinite(y)]
