"""The names by which a request refers to inputs and outputs. One may lead into a value, as `lengths_m[0]` does."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from ...schemas.study import Requirement, as_number

_NAME = re.compile(r"[^.\[\]]+(?:\.[^.\[\]]+|\[\d{1,6}\])*")
_STEP = re.compile(r"\[(\d+)\]|([^.\[\]]+)")


def steps_of(name: str) -> list[Any]:
    """Return the keys and indexes that a name stands for."""
    if not _NAME.fullmatch(name):
        return [name]
    return [int(index) if index else key for index, key in _STEP.findall(name)]


def value_at(data: Mapping[str, Any], name: str) -> Any:
    """Return the value that has this name, or `None` if there is none."""
    found: Any = data
    for step in [name] if name in data else steps_of(name):
        if isinstance(step, int):
            found = found[step] if isinstance(found, list) and step < len(found) else None
        else:
            found = found.get(step) if isinstance(found, Mapping) else None
    return found


def with_values(inputs: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the inputs with these values set. Raises `LookupError` or `TypeError` if one has no place."""
    changed = dict(inputs)
    for name, value in values.items():
        *parents, last = steps_of(name)
        holder: Any = changed
        for step in parents:
            holder[step] = copy.copy(holder[step] if isinstance(step, int) or step in holder else {})
            holder = holder[step]
        if isinstance(last, int) != isinstance(holder, list):
            raise TypeError(name)
        holder[last] = value
    return changed


def unmet_requirements(require: Mapping[str, Requirement], outputs: Mapping[str, Any]) -> str:
    """Describe how the outputs miss their limits. The text is empty if they miss none."""
    found = []
    for name, limits in require.items():
        if (value := as_number(value_at(outputs, name))) is None:
            found.append(f"{name} is not a number, and has limits to meet")
        elif limits.min is not None and value < limits.min:
            found.append(f"{name} is {value:.10g}, below the required minimum of {limits.min:.10g}")
        elif limits.max is not None and value > limits.max:
            found.append(f"{name} is {value:.10g}, above the required maximum of {limits.max:.10g}")
    return "; ".join(found)
