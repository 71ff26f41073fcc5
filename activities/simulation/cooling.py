"""A body that cools by convection and radiation: dT/dt = -k(T - Ta) - r(T^4 - Ta^4), the second term in kelvin."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from ...schemas.simulation import Experiment, Loop, Proposal, Result, Series, Verification
from .adapter import Adapter
from .cooling_feedback import propose
from .cooling_law import AXES, COLDEST_C, FASTEST_RATE, HOTTEST_C, LEAST_STEP_S, Body, Method
from .cooling_steps import integrate
from .inputs import Number

MEASUREMENTS = 200_000

_LONGEST_S = 1e9
_MOST_DEFAULT_STEPS = 100_000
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
    measurements: Annotated[list[tuple[_Time, _Celsius]], Field(max_length=MEASUREMENTS)] | None = Field(
        None, description="[seconds, degrees Celsius] pairs to fit the model to."
    )
    max_residual_c: Number = Field(1.0, gt=0, le=HOTTEST_C, description="The RMS misfit that a fit may have.")

    @property
    def unknowns(self) -> list[str]:
        """What is fitted to the measurements."""
        temperatures = ("ambient_temperature_c", "initial_temperature_c")
        return ["cooling_rate_per_s", *(name for name in temperatures if getattr(self, name) is None)]

    @model_validator(mode="after")
    def _complete(self) -> Self:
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
            # Later times than any duration are a clock's, for which the fit's own check has the advice.
            last = max(time for time, _ in self.measurements)
            self.duration_s = last if last <= _LONGEST_S else self.duration_s
        if "time_step_s" not in self.model_fields_set:
            self.time_step_s = max(self.time_step_s, self.duration_s / _MOST_DEFAULT_STEPS)
        return self


class Cooling(Adapter):
    """A body cooling by convection and radiation, with its rate given or fitted to measurements."""

    domain = "SCIENTIFIC_DISCOVERY"
    capabilities = ("THERMAL_MODELING", "PARAMETER_ESTIMATION")
    Inputs = CoolingInputs
    outputs = ("final_temperature_c", "reference_temperature_c", "endpoint_error_c", "cooling_rate_per_s")
    loop = Loop(
        task_type="ADAPTIVE_DISCOVERY_LOOP",
        tolerance="endpoint_error_tolerance_c",
        default_tolerance=0.01,
        least_tolerance=0.000001,
        greatest_tolerance=100,
    )
    integrate = staticmethod(integrate)

    def run(self, inputs: CoolingInputs) -> Experiment:
        outputs: dict[str, Any] = {"cooling_rate_per_s": inputs.cooling_rate_per_s}
        series, notes = (), ()
        if inputs.measurements:
            fit = self.fit(inputs)
            outputs, series, notes = fit.outputs, fit.series, fit.notes
        body = Body.of(vars(inputs), outputs)
        times, temperatures = self.integrate(body, inputs.method, inputs.time_step_s, inputs.duration_s)
        curve = Series(name=f"{inputs.method}, step {inputs.time_step_s:g} s", x=times, y=temperatures, **AXES)
        if advice := body.step_advice(inputs.method, min(inputs.time_step_s, inputs.duration_s)):
            notes += (f"The step is too long: {advice}.",)
        final = {"final_temperature_c": temperatures[-1]}
        outputs = outputs | final if inputs.measurements else final | outputs
        return Experiment(outputs=outputs, series=(curve, *series), notes=notes)

    def fit(self, inputs: CoolingInputs) -> Experiment:
        from .cooling_fit import fit

        return fit(inputs)

    def verify(self, inputs: CoolingInputs, experiment: Experiment) -> Verification:
        from .cooling_check import check

        return check(inputs, experiment)

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        return propose(rounds, tolerance)
