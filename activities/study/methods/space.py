"""The mapping between inputs and the unit cube, in which the methods work, and points that fill that cube."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.stats import qmc

from ....schemas.study import Choices, Inputs, Range

Space = Mapping[str, Range | Choices]


def sobol(dimensions: int, count: int, seed: int) -> np.ndarray:
    """Return the first points of a scrambled Sobol sequence. A higher count gives the same points, and more."""
    return qmc.Sobol(dimensions, rng=seed).random_base2(math.ceil(math.log2(count)))[:count]


def to_inputs(space: Space, point: Iterable[float]) -> Inputs:
    return {name: _from_unit(axis, float(unit)) for (name, axis), unit in zip(space.items(), point, strict=True)}


def to_point(space: Space, inputs: Inputs) -> np.ndarray:
    return np.array([_to_unit(axis, inputs[name]) for name, axis in space.items()])


def describe(values: Mapping[str, Any]) -> str:
    """Return the values as text, such as `flow = 0.35, plate = copper`."""
    return ", ".join(f"{name} = {value:{'.6g' if isinstance(value, float) else ''}}" for name, value in values.items())


def _from_unit(axis: Range | Choices, unit: float) -> Any:
    if isinstance(axis, Choices):
        return axis.choices[min(int(unit * len(axis.choices)), len(axis.choices) - 1)]
    low, high = _ends(axis)
    value = low * (high / low) ** unit if axis.log else low + (high - low) * unit
    value = min(max(value, axis.low), axis.high)
    return round(value) if axis.integer else value


def _to_unit(axis: Range | Choices, value: Any) -> float:
    if isinstance(axis, Choices):
        return (axis.choices.index(value) + 0.5) / len(axis.choices)
    low, high = _ends(axis)
    return math.log(value / low) / math.log(high / low) if axis.log else (value - low) / (high - low)


def _ends(axis: Range) -> tuple[float, float]:
    # Without the half on each side, the first and the last whole number would be drawn half as often.
    return (axis.low - 0.5, axis.high + 0.5) if axis.integer else (axis.low, axis.high)
