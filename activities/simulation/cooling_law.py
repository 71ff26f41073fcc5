"""The facts about a cooling problem that its solver, its check and its feedback agree on. Nothing here solves it."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Method = Literal["euler", "heun", "rk4"]

KELVIN = 273.15
COLDEST_C = -KELVIN
HOTTEST_C = 10_000
FASTEST_RATE = 1e6
LEAST_STEP_S = 1e-15
LEAST_NOISE_C = 1e-6
"""A fit takes its data to scatter by at least this, so that rounding is not mistaken for precision."""
STANDARD_ERRORS = {
    "cooling_rate_per_s": "cooling_rate_standard_error_per_s",
    "ambient_temperature_c": "ambient_temperature_standard_error_c",
    "initial_temperature_c": "initial_temperature_standard_error_c",
}
AXES: dict[str, Any] = {"x_label": "time (s)", "y_label": "temperature (°C)"}

STABLE_UP_TO: dict[Method, float] = {"euler": 1.0, "heun": 1.99, "rk4": 2.78}
"""The step times the rate up to which a method decays without swinging past the ambient temperature."""


class Body(NamedTuple):
    initial: float
    ambient: float
    rate: float
    radiation: float

    @classmethod
    def of(cls, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> "Body":
        """From the inputs, and from the outputs for what was fitted."""
        known = {**inputs, **outputs} if inputs["measurements"] else inputs
        names = ("initial_temperature_c", "ambient_temperature_c", "cooling_rate_per_s", "radiative_coefficient")
        return cls(*(known[name] for name in names))

    @property
    def hottest_k(self) -> float:
        return max(self.initial, self.ambient) + KELVIN

    @property
    def stiffness(self) -> float:
        """The fastest rate at which a disturbance decays along the way, in 1/s."""
        return 0 if self.initial == self.ambient else self.rate + 4 * self.radiation * self.hottest_k**3

    def step_advice(self, method: Method, step: float) -> str | None:
        """What to do about a step that is beyond the method's stability."""
        if step * self.stiffness <= STABLE_UP_TO[method]:
            return None
        longest = STABLE_UP_TO[method] / self.stiffness
        return f"{method} oscillates or diverges here unless time_step_s is below {longest:.3g}"


def step_count(step: float, duration: float) -> int:
    """The last step is the shorter one. A remainder that is only rounding gets no step of its own."""
    return max(1, math.ceil(duration / step * (1 - 1e-14)))
