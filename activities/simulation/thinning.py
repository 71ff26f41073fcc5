"""Shortening a series to what a plot needs, without losing its peaks."""

import math
from collections.abc import Iterable
from itertools import pairwise

from ...schemas.simulation import Series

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
        even = _finite(points[number * last // (SERIES_POINTS - 1)] for number in range(SERIES_POINTS))
        spacing = zip(even, recorded.x, strict=False)
        if len(even) == len(recorded.x) and all(math.isclose(x, stored, rel_tol=_TIE) for (x, _), stored in spacing):
            return _with_points(series, even)
    points = _finite(points)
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


def _finite(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(x, y) for x, y in points if math.isfinite(x) and math.isfinite(y)]


def _with_points(series: Series, points: list[tuple[float, float]]) -> Series:
    return series.model_copy(update={"x": tuple(x for x, _ in points), "y": tuple(y for _, y in points)})
