"""Reads a series at the times of measurements."""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import make_interp_spline

from ...schemas.simulation import Series
from .adapter import ROUNDING_TOLERANCE

_CHECK_DEGREE = 5
_TOLERANCE = 1e-3
"""The RMS error that interpolation may have, as a fraction of the series' range."""


def sample(series: Series, times: Sequence[float]) -> list[float]:
    """Return the series at these times by a cubic spline. Raises `ValueError` if its points do not determine that."""
    (x, first), wanted = np.unique(series.x, return_index=True), np.array(times)
    y = np.array(series.y)[first]
    if not len(x):
        raise ValueError("has no points")
    slack = ROUNDING_TOLERANCE * np.ptp(x)
    if wanted.min() < x[0] - slack or wanted.max() > x[-1] + slack:
        span = f"runs from {x[0]:g} to {x[-1]:g}, and the measurements from {wanted.min():g} to {wanted.max():g}"
        raise ValueError(f"{span}; simulate that long, or leave readings out with --from and --to")
    if np.isin(wanted, x).all():
        return np.interp(wanted, x, y).tolist()
    # An error of interpolation would bias the estimates, so a spline of a higher degree has to agree.
    if len(x) > _CHECK_DEGREE:
        cubic, check = (make_interp_spline(x, y, degree)(wanted) for degree in (3, _CHECK_DEGREE))
        if np.sqrt(np.mean((cubic - check) ** 2)) <= _TOLERANCE * np.ptp(y) + ROUNDING_TOLERANCE * np.abs(y).max():
            return cubic.tolist()
    raise ValueError("has too few points to be read at the measured times; give it more, or points at those times")
