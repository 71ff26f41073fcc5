"""The cooling problem, as its solver, verification and feedback all see it. Nothing here solves it.

The body cools by convection and radiation: dT/dt = -k(T - Ta) - r(T^4 - Ta^4), with the second term in kelvin.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from ...adapter import Number

Method = Literal["euler", "heun", "rk4"]

KELVIN = 273.15
COLDEST_C = -KELVIN
HOTTEST_C = 10_000
FASTEST_RATE = 1e6
LEAST_STEP_S = 1e-15
LEAST_NOISE_C = 1e-6
"""A fit assumes at least this much scatter in its data, so that rounding is not mistaken for precision."""
STANDARD_ERRORS = {
    "cooling_rate_per_s": "cooling_rate_standard_error_per_s",
    "ambient_temperature_c": "ambient_temperature_standard_error_c",
    "initial_temperature_c": "initial_temperature_standard_error_c",
}
AXES: dict[str, Any] = {"x_label": "time (s)", "y_label": "temperature (°C)"}

STABLE_UP_TO: dict[Method, float] = {"euler": 1.0, "heun": 1.99, "rk4": 2.78}
"""The largest step times rate at which each method decays without overshooting the ambient temperature."""

_LONGEST_S = 1e9
_MAX_DEFAULT_STEPS = 100_000
_Celsius = Annotated[Number, Field(ge=COLDEST_C, le=HOTTEST_C)]
_Time = Annotated[Number, Field(ge=0, le=1e10)]
_DEFAULTS = {"initial_temperature_c": 100.0, "ambient_temperature_c": 20.0, "cooling_rate_per_s": 0.07}


class CoolingInputs(BaseModel):
    initial_temperature_c: _Celsius | None = Field(None, description="At time 0. Default 100, or fitted.")
    ambient_temperature_c: _Celsius | None = Field(None, description="Default 20, or fitted.")
    cooling_rate_per_s: Annotated[Number, Field(ge=0, le=FASTEST_RATE)] | None = Field(
        None, description="k. Default 0.07; always fitted when there are measurements."
    )
    radiative_coefficient: Number = Field(0.0, ge=0, le=1e-3, description="r, in 1/(s K^3).")
    duration_s: Number = Field(100.0, ge=1e-9, le=_LONGEST_S, description="With measurements, by default their span.")
    time_step_s: Number = Field(10.0, ge=LEAST_STEP_S, le=_LONGEST_S, description="Best left out, to have it chosen.")
    method: Method = Field("euler", description="Best left out, to have it chosen.")
    measurements: Annotated[list[tuple[_Time, _Celsius]], Field(max_length=200_000)] | None = Field(
        None, description="[seconds, degrees Celsius] pairs to fit the model to."
    )
    max_residual_c: Number = Field(1.0, gt=0, le=HOTTEST_C, description="The RMS misfit that a fit may have.")

    @property
    def unknowns(self) -> list[str]:
        """The names of the parameters that are fitted to the measurements."""
        temperatures = ("ambient_temperature_c", "initial_temperature_c")
        return ["cooling_rate_per_s", *(name for name in temperatures if getattr(self, name) is None)]

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        if self.measurements is None:
            for name, default in _DEFAULTS.items():
                if getattr(self, name) is None:
                    setattr(self, name, default)
        elif (times := len({time for time, _ in self.measurements})) <= len(self.unknowns):
            raise ValueError(
                f"fitting {', '.join(self.unknowns)} needs inputs.measurements at {len(self.unknowns) + 1} or more "
                f"different times, and there are {times}"
            )
        elif "duration_s" not in self.model_fields_set:
            # Times beyond any duration come from a clock, and the fit's verification says how to correct them.
            last = max(time for time, _ in self.measurements)
            self.duration_s = last if last <= _LONGEST_S else self.duration_s
        if "time_step_s" not in self.model_fields_set:
            self.time_step_s = max(self.time_step_s, self.duration_s / _MAX_DEFAULT_STEPS)
        return self


class Body(NamedTuple):
    """The physical parameters, with temperatures in degrees Celsius."""

    initial: float
    ambient: float
    rate: float
    radiation: float

    @classmethod
    def of(cls, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> "Body":
        """Return the body that the inputs describe, with fitted parameters taken from the outputs."""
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
        """Return advice if the step is too long for the method to be stable."""
        if step * self.stiffness <= STABLE_UP_TO[method]:
            return None
        longest = STABLE_UP_TO[method] / self.stiffness
        return f"{method} oscillates or diverges here unless time_step_s is below {longest:.3g}"


def step_count(step: float, duration: float) -> int:
    """Return the number of steps. The last may be shorter, and a remainder that is only rounding gets none."""
    return max(1, math.ceil(duration / step * (1 - 1e-14)))
