"""The `SCIENTIFIC_DISCOVERY` adapter, and its solver: three fixed-step methods, in constant memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .....schemas.simulation import DISCOVERY_LOOP, Experiment, Loop, Proposal, Result, Series, Verification
from ...adapter import ROUNDING_TOLERANCE, Adapter
from .feedback import propose
from .model import AXES, KELVIN, Body, CoolingInputs, Method, step_count

_SAMPLES = 300

_Slope = Callable[[float], float]


def euler(slope: _Slope, y: float, h: float) -> float:
    return y + h * slope(y)


def heun(slope: _Slope, y: float, h: float) -> float:
    first = slope(y)
    return y + h / 2 * (first + slope(y + h * first))


def rk4(slope: _Slope, y: float, h: float) -> float:
    first = slope(y)
    second = slope(y + h / 2 * first)
    third = slope(y + h / 2 * second)
    return y + h / 6 * (first + 2 * second + 2 * third + slope(y + h * third))


_STEPPERS = {"euler": euler, "heun": heun, "rk4": rk4}


def integrate(body: Body, method: Method, step: float, duration: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the times and temperatures at up to a few hundred of the steps, including the first and the last."""
    rate, radiation, ambient_k = body.rate, body.radiation, body.ambient + KELVIN

    def slope(excess: float) -> float:
        # Factored, so that nothing cancels near the ambient temperature and an overflow gives infinity, not an error.
        kelvin = ambient_k + excess
        return -excess * (rate + radiation * (kelvin + ambient_k) * (kelvin * kelvin + ambient_k * ambient_k))

    advance, full_steps = _STEPPERS[method], step_count(step, duration) - 1
    stride = full_steps // _SAMPLES + 1
    excess, times, temperatures = body.initial - body.ambient, [0.0], [body.initial]
    for done in range(0, full_steps, stride):
        count = min(stride, full_steps - done)
        for _ in range(count):
            excess = advance(slope, excess, step)
        if not math.isfinite(excess):
            break
        times.append((done + count) * step)
        temperatures.append(body.ambient + excess)
    excess = advance(slope, excess, duration - full_steps * step)
    return (*times, duration), (*temperatures, body.ambient + excess)


class Cooling(Adapter):
    """A body cooling by convection and radiation, with its rate given or fitted to measurements.

    dT/dt = -k (T - Ta) - r (T⁴ - Ta⁴), with the fourth powers in kelvin. The body has one temperature throughout, and
    k, r and the ambient temperature Ta are constant. It is solved in fixed steps, and compared with the exact
    solution, or with an adaptive solver's if there is radiation.
    """

    domain = "SCIENTIFIC_DISCOVERY"
    capabilities = ("THERMAL_MODELING", "PARAMETER_ESTIMATION")
    Inputs = CoolingInputs
    outputs = ("final_temperature_c", "reference_temperature_c", "endpoint_error_c", "cooling_rate_per_s")
    units = {
        "initial_temperature_c": "°C",
        "ambient_temperature_c": "°C",
        "final_temperature_c": "°C",
        "reference_temperature_c": "°C",
        "endpoint_error_c": "°C",
        "endpoint_error_tolerance_c": "°C",
        "rms_residual_c": "°C",
        "max_residual_c": "°C",
        "cooling_rate_per_s": "s⁻¹",
        "radiative_coefficient": "s⁻¹·K⁻³",
        "duration_s": "s",
        "time_step_s": "s",
    }
    loop = Loop(
        task_type=DISCOVERY_LOOP,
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
        from .fit import fit

        return fit(inputs)

    def verify(self, inputs: CoolingInputs, experiment: Experiment) -> Verification:
        from .verify import verify

        return verify(inputs, experiment)

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        return propose(rounds, tolerance)

    def reproduction_tolerance(self, inputs: CoolingInputs) -> tuple[float, float]:
        # Only with radiation do the reference and the fit use adaptive solvers. The coarsest of them is accurate to
        # 1e-11 of some 1,000 K, and a fit magnifies the error of its own.
        return (1e-6, 1e-8) if inputs.radiative_coefficient else (ROUNDING_TOLERANCE, 0)
