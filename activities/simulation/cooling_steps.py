"""The cooling experiment's solver: three fixed-step methods, in constant memory."""

import math
from collections.abc import Callable

from .cooling_law import KELVIN, Body, Method, step_count

_SAMPLES = 300

Slope = Callable[[float], float]
Stepper = Callable[[Slope, float, float], float]


def euler(slope: Slope, y: float, h: float) -> float:
    return y + h * slope(y)


def heun(slope: Slope, y: float, h: float) -> float:
    first = slope(y)
    return y + h / 2 * (first + slope(y + h * first))


def rk4(slope: Slope, y: float, h: float) -> float:
    first = slope(y)
    second = slope(y + h / 2 * first)
    third = slope(y + h / 2 * second)
    return y + h / 6 * (first + 2 * second + 2 * third + slope(y + h * third))


_STEPPERS: dict[Method, Stepper] = {"euler": euler, "heun": heun, "rk4": rk4}


def integrate(body: Body, method: Method, step: float, duration: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Times and temperatures at up to a few hundred of the steps, with the first and the last."""
    rate, radiation, ambient_k = body.rate, body.radiation, body.ambient + KELVIN

    def slope(excess: float) -> float:
        # Factored, so that nothing cancels near the ambient temperature and an overflow gives infinity, not an error.
        kelvin = ambient_k + excess
        return -excess * (rate + radiation * (kelvin + ambient_k) * (kelvin * kelvin + ambient_k * ambient_k))

    advance, whole = _STEPPERS[method], step_count(step, duration) - 1
    stride = whole // _SAMPLES + 1
    excess, times, temperatures = body.initial - body.ambient, [0.0], [body.initial]
    for done in range(0, whole, stride):
        count = min(stride, whole - done)
        for _ in range(count):
            excess = advance(slope, excess, step)
        if not math.isfinite(excess):
            break
        times.append((done + count) * step)
        temperatures.append(body.ambient + excess)
    excess = advance(slope, excess, duration - whole * step)
    return (*times, duration), (*temperatures, body.ambient + excess)
