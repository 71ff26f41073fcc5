"""The verdict on a fit, reached with the reference solution and none of the fit's own code."""

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schemas.simulation import Check, Verification
from .cooling_law import COLDEST_C, HOTTEST_C, LEAST_NOISE_C, STANDARD_ERRORS, Body
from .cooling_reference import Array, reference

if TYPE_CHECKING:
    from .cooling import CoolingInputs

_FIELDS = {"cooling_rate_per_s": "rate", "ambient_temperature_c": "ambient", "initial_temperature_c": "initial"}
_FINAL_ERROR = "final_temperature_standard_error_c"
_OFF_THE_MINIMUM = 0.1
"""In standard errors."""
_PATTERN_SCORE = 2.5
"""Standard deviations of the residuals' autocorrelation; noise goes beyond it less than once in a hundred fits."""
_CHANGE_SCORE = 5
_EDGE_C = 0.01


def check_fit(inputs: "CoolingInputs", body: Body, outputs: Mapping[str, Any]) -> Verification:
    data = np.array(inputs.measurements)
    times, temperatures = data[np.argsort(data[:, 0], kind="stable")].T
    residuals = temperatures - reference(body, times)
    rms = math.sqrt(np.mean(residuals**2))
    noise = max(rms * math.sqrt(len(times) / (len(times) - len(inputs.unknowns))), LEAST_NOISE_C)
    fits = rms <= inputs.max_residual_c
    advice = "the model misses the data; check their units, the given temperatures and radiative_coefficient"
    doubt = _doubt(inputs, body, outputs, times, temperatures, noise)
    checks = [
        Check(
            name="fit residual",
            passed=fits,
            measured=rms,
            limit=inputs.max_residual_c,
            note="RMS, in °C" if fits else advice,
        ),
        Check(name="data determine the fit", passed=doubt is None, note=doubt or ""),
    ]
    found: dict[str, Any] = {"rms_residual_c": rms, _FINAL_ERROR: None}
    if doubt is None:
        found[_FINAL_ERROR] = noise * _final_sensitivity(body, inputs, times)
        off = _way_to_minimum(body, inputs.unknowns, times, residuals) / noise
        note = "the distance to the best fit, in standard errors"
        passed = off <= _OFF_THE_MINIMUM
        checks.append(Check(name="least squares", passed=passed, measured=off, limit=_OFF_THE_MINIMUM, note=note))
    notes = _pattern(residuals, len(inputs.unknowns)) if rms > 10 * LEAST_NOISE_C else ()
    if inputs.duration_s > times[-1]:
        notes += (
            f"The measurements end at {times[-1]:g} s, so the result at {inputs.duration_s:g} s is extrapolated.",
        )
    summary = "" if doubt else _summary(inputs.unknowns, {**outputs, **found})
    return Verification(checks=tuple(checks), outputs=found, notes=notes, summary=summary)


def _summary(unknowns: list[str], outputs: Mapping[str, Any]) -> str:
    errors = {**{name: STANDARD_ERRORS[name] for name in unknowns}, "final_temperature_c": _FINAL_ERROR}
    estimates = ", ".join(f"{name} = {outputs[name]:.5g} ± {outputs[error]:.2g}" for name, error in errors.items())
    return f"the fit misses the data by {outputs['rms_residual_c']:.3g} °C RMS, and gives {estimates} (standard errors)"


def _final_sensitivity(body: Body, inputs: "CoolingInputs", times: Array) -> float:
    """The standard error of the temperature at `duration_s`, for noise of 1 °C in the measurements."""
    at = np.append(times, inputs.duration_s)
    fields, curve = [_FIELDS[name] for name in inputs.unknowns], reference(body, at)
    nudged = (body._replace(**{field: getattr(body, field) + _nudge(body, field, times)}) for field in fields)
    slopes = np.array([reference(each, at) - curve for each in nudged])
    slopes /= np.linalg.norm(slopes[:, :-1], axis=1, keepdims=True).clip(min=sys.float_info.min)
    # The further digits are those of the difference quotients' rounding, which differs between machines.
    return float(f"{np.linalg.norm(np.linalg.lstsq(slopes[:, :-1], slopes[:, -1])[0]):.3g}")


def _nudge(body: Body, field: str, times: Array) -> float:
    """A change of a parameter that is small enough for a difference quotient."""
    return 1e-4 * (max(body.rate, 0.01 / times[-1]) if field == "rate" else 10)


def _doubt(
    inputs: "CoolingInputs", body: Body, outputs: Mapping[str, Any], times: Array, temperatures: Array, noise: float
) -> str | None:
    """Why the estimates mean nothing, however well they fit."""

    def at_edge(name: str) -> bool:
        return name in inputs.unknowns and not COLDEST_C + _EDGE_C < outputs[name] < HOTTEST_C - _EDGE_C

    if at_edge("initial_temperature_c") and times[0] > 0:
        return (
            f"the curve cannot be carried back to time 0 from the first measurement at {times[0]:g} s; "
            "count the times from the start of the cooling"
        )
    explained = np.var(temperatures) * len(times) - noise**2 * (len(times) - len(inputs.unknowns))
    if len(inputs.unknowns) == len(_FIELDS) and explained < (_CHANGE_SCORE * noise) ** 2:
        return "the measurements show no cooling or warming beyond their scatter, so any rate fits them"
    error = outputs[STANDARD_ERRORS["cooling_rate_per_s"]]
    # A rate near 0 is a finding, if the data rule out any that would have mattered.
    vague = error is None or error > max(body.stiffness / 2, body.rate / 2, 0.01 / times[-1])
    if vague or at_edge("ambient_temperature_c"):
        return (
            "the measurements do not pin down the rate; measure from while the temperature changes quickly until it "
            "levels off" + (", or give ambient_temperature_c" if inputs.ambient_temperature_c is None else "")
        )
    return None


def _way_to_minimum(body: Body, unknowns: list[str], times: Array, residuals: Array) -> float:
    """The size of the part of the residuals that a change of the parameters could still remove."""
    columns = []
    for name in unknowns:
        field = _FIELDS[name]
        value = getattr(body, field)
        nudge = _nudge(body, field, times)
        above, below = (reference(body._replace(**{field: value + each}), times) for each in (nudge, -nudge))
        column = (above - below) / (np.linalg.norm(above - below) or 1)
        # A rate cannot be negative, however much better that would fit.
        if not (field == "rate" and value < nudge and column @ residuals < 0):
            columns.append(column)
    if not columns:
        return 0
    gradient = np.column_stack(columns)
    return float(np.linalg.norm(gradient @ np.linalg.lstsq(gradient, residuals)[0]))


def _pattern(residuals: Array, unknowns: int) -> tuple[str, ...]:
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
    # Each fitted parameter lowers the correlation of pure noise by about 1/n.
    if (correlation + unknowns / len(residuals)) * math.sqrt(len(residuals)) < _PATTERN_SCORE:
        return ()
    return (
        f"The residuals follow a pattern (neighbours correlate by {correlation:.2f}): the model misses something, "
        "such as radiation or a drifting room, and the standard errors are too small.",
    )
