"""Verifies a cooling experiment and its fit, with none of the solver's or the fit's code.

The stored curve is replayed from each point to the next by the method's Butcher tableau, which shows that the stated
method was carried out. A reference solution then shows how far that method is from the truth.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import solve_ivp

from .....schemas.simulation import Check, Experiment, Series, Verification
from .model import (
    AXES,
    COLDEST_C,
    HOTTEST_C,
    KELVIN,
    LEAST_NOISE_C,
    STABLE_UP_TO,
    STANDARD_ERRORS,
    Body,
    CoolingInputs,
    Method,
    step_count,
)

Array = NDArray[np.float64]

_TABLEAUS: dict[Method, tuple[tuple[tuple[float, ...], ...], tuple[float, ...]]] = {
    "euler": (((),), (1,)),
    "heun": (((), (1,)), (1 / 2, 1 / 2)),
    "rk4": (((), (1 / 2,), (0, 1 / 2), (0, 0, 1)), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
}
_PLOT_POINTS = 200
_FIELDS = {"cooling_rate_per_s": "rate", "ambient_temperature_c": "ambient", "initial_temperature_c": "initial"}
_FINAL_ERROR = "final_temperature_standard_error_c"
_MAX_DISTANCE_TO_MINIMUM = 0.1
"""How far the estimates may be from the best fit, in standard errors."""
_PATTERN_SCORE = 2.5
"""A bound on the residuals' autocorrelation, in standard deviations. Noise exceeds it in under 1% of fits."""
_CHANGE_SCORE = 5
_EDGE_C = 0.01


def verify(inputs: CoolingInputs, experiment: Experiment) -> Verification:
    """Check the steps and any fit, and measure the error against the reference."""
    body = Body.of(vars(inputs), experiment.outputs)
    final, duration = experiment.outputs["final_temperature_c"], inputs.duration_s
    times = np.linspace(0, duration, _PLOT_POINTS)
    curve = _reference(body, times)
    truth = float(curve[-1])
    with np.errstate(all="ignore"):
        stability, replay = _check_steps(body, inputs, experiment.series[0], final)
    fit = _check_fit(inputs, body, experiment.outputs) if inputs.measurements else Verification(checks=())
    return Verification(
        checks=(*fit.checks, stability, *([replay] if replay else [])),
        error=abs(final - truth) + _reference_uncertainty(body, duration, truth) if stability.passed else None,
        unstable=not stability.passed and all(each.passed for each in fit.checks),
        outputs={**fit.outputs, "reference_temperature_c": truth, "endpoint_error_c": abs(final - truth)},
        series=(Series(name="reference", x=tuple(times), y=tuple(curve), **AXES),),
        notes=fit.notes,
        summary=fit.summary,
    )


def _reference(body: Body, times: Array, tolerance: float = 1e-13) -> Array:
    """Return the true temperatures at `times`, which may be in any order, as nearly as floats allow."""
    excess, ambient_k, end = body.initial - body.ambient, body.ambient + KELVIN, float(times.max())
    if not body.radiation or not end:
        return body.ambient + excess * np.exp(-body.rate * times)

    # The logarithm of the excess falls at a rate that settles to a constant, so no input makes this stiff.
    def derivative(_: float, logarithm: Array) -> Array:
        kelvin = ambient_k + excess * np.exp(np.minimum(logarithm, 0))
        return -(body.rate + body.radiation * (kelvin + ambient_k) * (kelvin**2 + ambient_k**2))

    first = min(end, 0.01 / body.stiffness) if body.stiffness else end
    solved = solve_ivp(
        derivative, (0, end), [0.0], "DOP853", rtol=tolerance, atol=tolerance, first_step=first, dense_output=True
    )
    if not solved.success:
        raise ArithmeticError(f"the reference solver failed: {solved.message}")
    return body.ambient + excess * np.exp(solved.sol(times)[0])


def _reference_uncertainty(body: Body, time: float, value: float) -> float:
    """Return how far `value`, the reference at `time`, may be from the truth."""
    rounding = 16 * sys.float_info.epsilon * (abs(body.initial) + abs(body.ambient) + KELVIN)
    if not body.radiation:
        return rounding
    coarser = float(_reference(body, np.array([time]), 1e-11)[0])
    return rounding + abs(coarser - value) + 1e-11 * (body.hottest_k + KELVIN)


def _check_steps(body: Body, inputs: CoolingInputs, curve: Series, final: float) -> tuple[Check, Check | None]:
    """Return the check of stability and, for a stable step, the check that the curve follows the method."""
    method, duration = inputs.method, inputs.duration_s
    step = min(inputs.time_step_s, duration)
    advice = body.step_advice(method, step)
    stability = Check(
        name="stability",
        passed=advice is None,
        measured=step * body.stiffness,
        limit=STABLE_UP_TO[method],
        note=advice or "the step times the fastest rate of decay",
    )
    if advice:
        return stability, None

    full_steps = step_count(step, duration) - 1
    step_numbers = np.rint(np.array(curve.x[:-1]) / step)
    stored = np.array([*curve.y[:-1], final]) + KELVIN
    name = f"steps follow {method}"
    if len(step_numbers) == 0 or step_numbers[0] != 0 or step_numbers[-1] != full_steps or curve.x[-1] != duration:
        return stability, Check(name=name, passed=False, note=f"the curve is not that of {full_steps + 1:,} steps")

    counts, sizes = (
        np.append(np.diff(step_numbers), 1),
        np.append(np.full(len(step_numbers) - 1, step), duration - full_steps * step),
    )
    limit = sys.float_info.epsilon * (body.hottest_k + KELVIN) * (1000 + 8 * counts.max())
    replayed, overshoot = _replay(body, method, stored[:-1], sizes, counts)
    misfit = max(np.abs(replayed - stored[1:]).max(), abs(curve.y[0] - body.initial), abs(curve.y[-1] - final))
    followed = bool(misfit <= limit)
    if followed and overshoot > limit:
        note = f"the temperature overshoots or turns back by {overshoot:.3g} °C; shorten time_step_s"
        stability = Check(name="stability", passed=False, measured=overshoot, limit=limit, note=note)
    note = "the largest difference from a separate replay of the method, in °C"
    return stability, Check(name=name, passed=followed, measured=misfit, limit=limit, note=note)


def _replay(body: Body, method: Method, kelvin: Array, sizes: Array, counts: Array) -> tuple[Array, float]:
    """Advance all segments of the curve in parallel. Return their ends, and the largest overshoot of any step."""
    stages, weights = _TABLEAUS[method]
    ambient, overshoot = body.ambient + KELVIN, 0.0
    # Rounded as the other fourth power is, so that a body at the ambient temperature stays there at any step.
    fourth = np.square(ambient * ambient)
    for number in range(int(counts.max())):
        h, slopes = sizes * (number < counts), []
        for row in stages:
            at = kelvin + h * sum(a * slope for a, slope in zip(row, slopes, strict=True) if a)
            slopes.append(body.rate * (ambient - at) + body.radiation * (fourth - np.square(at * at)))
        after = kelvin + h * sum(b * slope for b, slope in zip(weights, slopes, strict=True))
        detour = np.abs(after - kelvin) + np.abs(ambient - after) - np.abs(ambient - kelvin)
        kelvin, overshoot = after, max(overshoot, float(detour.max()) / 2)
    return kelvin, overshoot


def _check_fit(inputs: CoolingInputs, body: Body, outputs: Mapping[str, Any]) -> Verification:
    """Check that the fit is close to the data, is determined by them, and is their least-squares minimum."""
    data = np.array(inputs.measurements)
    times, temperatures = data[np.argsort(data[:, 0], kind="stable")].T
    residuals = temperatures - _reference(body, times)
    rms = math.sqrt(np.mean(residuals**2))
    noise = max(rms * math.sqrt(len(times) / (len(times) - len(inputs.unknowns))), LEAST_NOISE_C)
    fits = rms <= inputs.max_residual_c
    advice = "the model misses the data; check their units, the given temperatures and radiative_coefficient"
    undetermined = _why_undetermined(inputs, body, outputs, times, temperatures, noise)
    checks = [
        Check(
            name="fit residual",
            passed=fits,
            measured=rms,
            limit=inputs.max_residual_c,
            note="RMS, in °C" if fits else advice,
        ),
        Check(name="data determine the fit", passed=undetermined is None, note=undetermined or ""),
    ]
    found: dict[str, Any] = {"rms_residual_c": rms, _FINAL_ERROR: None}
    if undetermined is None:
        found[_FINAL_ERROR] = noise * _final_sensitivity(body, inputs, times)
        distance = _distance_to_minimum(body, inputs.unknowns, times, residuals) / noise
        note = "the distance to the best fit, in standard errors"
        passed = distance <= _MAX_DISTANCE_TO_MINIMUM
        checks.append(
            Check(name="least squares", passed=passed, measured=distance, limit=_MAX_DISTANCE_TO_MINIMUM, note=note)
        )
    notes = _pattern_notes(residuals, len(inputs.unknowns)) if rms > 10 * LEAST_NOISE_C else ()
    if inputs.duration_s > times[-1]:
        notes += (
            f"The measurements end at {times[-1]:g} s, so the result at {inputs.duration_s:g} s is extrapolated.",
        )
    summary = "" if undetermined else _summary(inputs.unknowns, {**outputs, **found})
    return Verification(checks=tuple(checks), outputs=found, notes=notes, summary=summary)


def _summary(unknowns: list[str], outputs: Mapping[str, Any]) -> str:
    errors = {**{name: STANDARD_ERRORS[name] for name in unknowns}, "final_temperature_c": _FINAL_ERROR}
    estimates = ", ".join(f"{name} = {outputs[name]:.5g} ± {outputs[error]:.2g}" for name, error in errors.items())
    return f"the fit misses the data by {outputs['rms_residual_c']:.3g} °C RMS, and gives {estimates} (standard errors)"


def _final_sensitivity(body: Body, inputs: CoolingInputs, times: Array) -> float:
    """Return the standard error of the temperature at `duration_s`, for noise of 1 °C in the measurements."""
    at = np.append(times, inputs.duration_s)
    fields, curve = [_FIELDS[name] for name in inputs.unknowns], _reference(body, at)
    perturbed = (body._replace(**{field: getattr(body, field) + _perturbation(body, field, times)}) for field in fields)
    slopes = np.array([_reference(each, at) - curve for each in perturbed])
    slopes /= np.linalg.norm(slopes[:, :-1], axis=1, keepdims=True).clip(min=sys.float_info.min)
    # The further digits are those of the difference quotients' rounding, which differs between machines.
    return float(f"{np.linalg.norm(np.linalg.lstsq(slopes[:, :-1], slopes[:, -1])[0]):.3g}")


def _perturbation(body: Body, field: str, times: Array) -> float:
    """Return a change of a parameter that is small enough for a difference quotient."""
    return 1e-4 * (max(body.rate, 0.01 / times[-1]) if field == "rate" else 10)


def _why_undetermined(
    inputs: CoolingInputs, body: Body, outputs: Mapping[str, Any], times: Array, temperatures: Array, noise: float
) -> str | None:
    """Return why the data do not determine the estimates, however well they fit, or `None` if they do."""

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
    # A rate near 0 is a valid result, if the data rule out any rate that would have mattered.
    imprecise = error is None or error > max(body.stiffness / 2, body.rate / 2, 0.01 / times[-1])
    if imprecise or at_edge("ambient_temperature_c"):
        return (
            "the measurements do not pin down the rate; measure from while the temperature changes quickly until it "
            "levels off" + (", or give ambient_temperature_c" if inputs.ambient_temperature_c is None else "")
        )
    return None


def _distance_to_minimum(body: Body, unknowns: list[str], times: Array, residuals: Array) -> float:
    """Return the size of the part of the residuals that a change of the parameters could still remove."""
    columns = []
    for name in unknowns:
        field = _FIELDS[name]
        value = getattr(body, field)
        delta = _perturbation(body, field, times)
        above, below = (_reference(body._replace(**{field: value + each}), times) for each in (delta, -delta))
        column = (above - below) / (np.linalg.norm(above - below) or 1)
        # A rate cannot be negative, however much better that would fit.
        if not (field == "rate" and value < delta and column @ residuals < 0):
            columns.append(column)
    if not columns:
        return 0
    gradient = np.column_stack(columns)
    return float(np.linalg.norm(gradient @ np.linalg.lstsq(gradient, residuals)[0]))


def _pattern_notes(residuals: Array, unknowns: int) -> tuple[str, ...]:
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
    # Each fitted parameter lowers the correlation of pure noise by about 1/n.
    if (correlation + unknowns / len(residuals)) * math.sqrt(len(residuals)) < _PATTERN_SCORE:
        return ()
    return (
        f"The residuals follow a pattern (neighbours correlate by {correlation:.2f}): the model misses something, "
        "such as radiation or a drifting room, and the standard errors are too small.",
    )
