"""The true course of a cooling body, as nearly as floats allow. Only the checks use it."""

import sys

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import solve_ivp

from .cooling_law import KELVIN, Body

Array = NDArray[np.float64]


def reference(body: Body, times: Array, tolerance: float = 1e-13) -> Array:
    """The temperatures at `times`, which may be in any order."""
    excess, ambient_k, end = body.initial - body.ambient, body.ambient + KELVIN, float(times.max())
    if not body.radiation or not end:
        return body.ambient + excess * np.exp(-body.rate * times)

    # The logarithm of the excess falls at a rate that settles to a constant, so no input makes this stiff.
    def fall(_: float, logarithm: Array) -> Array:
        kelvin = ambient_k + excess * np.exp(np.minimum(logarithm, 0))
        return -(body.rate + body.radiation * (kelvin + ambient_k) * (kelvin**2 + ambient_k**2))

    first = min(end, 0.01 / body.stiffness) if body.stiffness else end
    solved = solve_ivp(
        fall, (0, end), [0.0], "DOP853", rtol=tolerance, atol=tolerance, first_step=first, dense_output=True
    )
    if not solved.success:
        raise ArithmeticError(f"the reference solver failed: {solved.message}")
    return body.ambient + excess * np.exp(solved.sol(times)[0])


def uncertainty(body: Body, time: float, value: float) -> float:
    """How far `value`, the reference at `time`, may be from the truth."""
    rounding = 16 * sys.float_info.epsilon * (abs(body.initial) + abs(body.ambient) + KELVIN)
    if not body.radiation:
        return rounding
    coarser = float(reference(body, np.array([time]), 1e-11)[0])
    return rounding + abs(coarser - value) + 1e-11 * (body.hottest_k + KELVIN)
