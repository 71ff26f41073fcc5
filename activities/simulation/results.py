"""What an adapter gives, made fit to store: plain, finite and small. Also how far two such records differ."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ...runtime.json_data import NotJsonError, to_jsonable
from ...schemas import limits
from ...schemas.simulation import Check, Experiment, Series, Verification
from ...schemas.text import clip, valid_unicode
from .adapter import AdapterError

SERIES = 50
NOTES = 100
OUTPUT_BYTES = 4 * limits.MIB

_SUMMARY_CHARS = 400
_NOT_FINITE = "Not finite, and so stored as null: "
"""Starts the note by which verification, which sees only the stored record, tells such a null from a deliberate one."""


def tidy_experiment(given: Any, recorded: Experiment | None = None) -> Experiment:
    if isinstance(given, Mapping):
        given = Experiment.model_construct(outputs=dict(given))
    if not isinstance(given, Experiment):
        raise AdapterError(f"it must return an Experiment or a dict of outputs, not {type(given).__name__}")
    notes = _notes(given.notes)
    outputs = _outputs(given.outputs)
    if lost := _lost(given.outputs):
        notes += (_NOT_FINITE + lost,)
    return Experiment(outputs=outputs, series=_series(given.series, recorded), notes=notes)


def not_finite(experiment: Experiment) -> Check | None:
    """The failed check of an experiment that lost an output."""
    note = next((note for note in experiment.notes if note.startswith(_NOT_FINITE)), None)
    return _finite_check(note.removeprefix(_NOT_FINITE)) if note else None


def tidy_verification(given: Any, recorded: Verification | None = None) -> Verification:
    if not isinstance(given, Verification):
        raise AdapterError(f"it must return a Verification, not {type(given).__name__}")
    if given.error is not None and given.error < 0:
        raise AdapterError(f"it gave the error {given.error:g}; an error is a size, so take its abs()")
    measured = {check.name: check.measured for check in given.checks if check.passed}
    lost = _lost({**measured, **given.outputs, "the error": given.error})
    checks = [*map(_check, given.checks), *([_finite_check(lost)] if lost else [])]
    mistaken = any(map(_contradicts_itself, given.checks))
    return Verification(
        checks=tuple(checks),
        error=_finite(given.error),
        unstable=not mistaken and (bool(lost) or (given.unstable and not given.holds)),
        outputs=_outputs(given.outputs),
        series=_series(given.series, recorded),
        notes=_notes(given.notes),
        weak=given.weak,
        summary=clip(valid_unicode(given.summary), _SUMMARY_CHARS),
        halvings=given.halvings,
    )


def _check(check: Check) -> Check:
    passed, note = check.passed, check.note
    if _contradicts_itself(check):
        side, hint = ("below", "") if check.at_least else ("above", ", or set at_least=True for a lower limit")
        passed, note = (
            False,
            f"the adapter says that it passed, but it measured a value {side} its limit; mend `verify`{hint}",
        )
    return Check(
        name=_text(check.name),
        passed=passed,
        measured=_finite(check.measured),
        limit=_finite(check.limit),
        note=_text(note),
        at_least=check.at_least,
    )


def _contradicts_itself(check: Check) -> bool:
    # A measurement that is not finite fails a check of its own.
    if not check.passed or check.limit is None or (measured := _finite(check.measured)) is None:
        return False
    return not (measured >= check.limit if check.at_least else measured <= check.limit)


def differences(one: Any, other: Any, place: str, floor: float = 0) -> Iterator[tuple[float, float, str]]:
    """Each difference as (relative, absolute, place); infinite if it is not between numbers.

    It is relative to the larger number, the largest in the same list, or `floor`: a curve that crosses zero does not
    agree to many digits there.
    """
    if is_number(one) and is_number(other):
        if one != other:
            yield abs(one - other) / max(abs(one), abs(other), floor), abs(one - other), place
    elif isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from differences(one[key], other[key], f"{place}.{key}", floor)
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        floor = max([floor, *(abs(each) for each in one if is_number(each))])
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from differences(*pair, f"{place}[{index}]", floor)
    elif one != other:
        yield math.inf, math.inf, place


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _finite_check(lost: str) -> Check:
    return Check(name="finite outputs", passed=False, note=f"NaN or infinite: {lost}; the computation diverged")


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _outputs(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        outputs = to_jsonable(given)
    except NotJsonError as error:
        raise AdapterError(f"its outputs cannot be stored: {error}") from None
    if len(json.dumps(outputs)) > OUTPUT_BYTES:
        raise AdapterError(f"its outputs are over {OUTPUT_BYTES // limits.MIB} MiB; give long arrays as a Series")
    return outputs


def _lost(outputs: Mapping[str, Any]) -> str:
    return _text(", ".join(str(name) for name, value in outputs.items() if _has_non_finite(value)))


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


def _text(text: str) -> str:
    return clip(valid_unicode(text), limits.ERROR_CHARS)


def _notes(notes: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(_text, notes[:NOTES]))


def _series(series: Sequence[Series], recorded: Experiment | Verification | None) -> tuple[Series, ...]:
    if len(series) > SERIES:
        raise AdapterError(f"it gave {len(series)} series, and the limit is {SERIES}")
    earlier = dict(enumerate(recorded.series if recorded else ()))
    return tuple(_one_series(each, earlier.get(number)) for number, each in enumerate(series))


def _one_series(series: Series, recorded: Series | None) -> Series:
    if len(series.x) != len(series.y):
        raise AdapterError(f'the series "{series.name}" has {len(series.x)} x values and {len(series.y)} y values')
    labels = {name: _text(getattr(series, name)) for name in ("name", "x_label", "y_label")}
    kept = thinned(series, recorded)
    return Series(**labels, x=kept.x, y=kept.y, points=series.points)


SERIES_POINTS = 400

_SPANS = (SERIES_POINTS - 2) // 2
_TIE = 1e-9
"""Of the largest value. Points as close as this may come out in another order on another machine."""


def thinned(series: Series, recorded: Series | None = None) -> Series:
    """The finite points; of a long series, both ends and the lowest and highest of each of many equal spans.

    `recorded` is what an earlier run of the same experiment stored. Its choice of points is followed where that is a
    valid one, so that the two can be compared.
    """
    points = list(zip(series.x, series.y, strict=True))
    if len(points) > SERIES_POINTS and recorded:
        # The first releases kept evenly spaced points.
        last = len(points) - 1
        even = _finite_points(points[number * last // (SERIES_POINTS - 1)] for number in range(SERIES_POINTS))
        spacing = zip(even, recorded.x, strict=False)
        if len(even) == len(recorded.x) and all(math.isclose(x, stored, rel_tol=_TIE) for (x, _), stored in spacing):
            return _with_points(series, even)
    points = _finite_points(points)
    return _with_points(series, _extremes(points, recorded) if len(points) > SERIES_POINTS else points)


def _extremes(points: list[tuple[float, float]], recorded: Series | None) -> list[tuple[float, float]]:
    favoured, margin = set(recorded.x if recorded else ()), _TIE * max(abs(y) for _, y in points)

    def extreme(span: Iterable[int], sign: int) -> int:
        return max(span, key=lambda number: sign * points[number][1] + margin * (points[number][0] in favoured))

    kept = [0]
    for start, end in pairwise(1 + number * (len(points) - 2) // _SPANS for number in range(_SPANS + 1)):
        lowest = extreme(range(start, end), -1)
        kept += sorted((lowest, extreme((number for number in range(start, end) if number != lowest), 1)))
    return [points[number] for number in (*kept, -1)]


def _finite_points(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(x, y) for x, y in points if math.isfinite(x) and math.isfinite(y)]


def _with_points(series: Series, points: list[tuple[float, float]]) -> Series:
    return series.model_copy(update={"x": tuple(x for x, _ in points), "y": tuple(y for _, y in points)})
