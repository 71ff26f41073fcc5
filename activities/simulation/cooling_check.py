"""Verifies a cooling experiment, with none of its solver's code.

The stored curve is replayed from each point to the next by the method's Butcher tableau, which shows that the stated
method was carried out. The reference then shows how far that method is from the truth.
"""

import sys
from typing import TYPE_CHECKING

import numpy as np

from ...schemas.simulation import Check, Experiment, Series, Verification
from .cooling_fit_check import check_fit
from .cooling_law import AXES, KELVIN, STABLE_UP_TO, Body, Method, step_count
from .cooling_reference import Array, reference, uncertainty

if TYPE_CHECKING:
    from .cooling import CoolingInputs

_TABLEAUS: dict[Method, tuple[tuple[tuple[float, ...], ...], tuple[float, ...]]] = {
    "euler": (((),), (1,)),
    "heun": (((), (1,)), (1 / 2, 1 / 2)),
    "rk4": (((), (1 / 2,), (0, 1 / 2), (0, 0, 1)), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
}
_PLOT_POINTS = 200


def check(inputs: "CoolingInputs", experiment: Experiment) -> Verification:
    body = Body.of(vars(inputs), experiment.outputs)
    final, duration = experiment.outputs["final_temperature_c"], inputs.duration_s
    times = np.linspace(0, duration, _PLOT_POINTS)
    curve = reference(body, times)
    truth = float(curve[-1])
    with np.errstate(all="ignore"):
        stability, replay = _check_steps(body, inputs, experiment.series[0], final)
    fit = check_fit(inputs, body, experiment.outputs) if inputs.measurements else Verification(checks=())
    return Verification(
        checks=(*fit.checks, stability, *([replay] if replay else [])),
        error=abs(final - truth) + uncertainty(body, duration, truth) if stability.passed else None,
        unstable=not stability.passed and all(each.passed for each in fit.checks),
        outputs={**fit.outputs, "reference_temperature_c": truth, "endpoint_error_c": abs(final - truth)},
        series=(Series(name="reference", x=tuple(times), y=tuple(curve), **AXES),),
        notes=fit.notes,
        summary=fit.summary,
    )


def _check_steps(body: Body, inputs: "CoolingInputs", curve: Series, final: float) -> tuple[Check, Check | None]:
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

    whole = step_count(step, duration) - 1
    marks = np.rint(np.array(curve.x[:-1]) / step)
    stored = np.array([*curve.y[:-1], final]) + KELVIN
    name = f"steps follow {method}"
    if len(marks) == 0 or marks[0] != 0 or marks[-1] != whole or curve.x[-1] != duration:
        return stability, Check(name=name, passed=False, note=f"the curve is not that of {whole + 1:,} steps")

    counts, sizes = np.append(np.diff(marks), 1), np.append(np.full(len(marks) - 1, step), duration - whole * step)
    limit = sys.float_info.epsilon * (body.hottest_k + KELVIN) * (1000 + 8 * counts.max())
    replayed, strayed = _replay(body, method, stored[:-1], sizes, counts)
    misfit = max(np.abs(replayed - stored[1:]).max(), abs(curve.y[0] - body.initial), abs(curve.y[-1] - final))
    followed = bool(misfit <= limit)
    if followed and strayed > limit:
        note = f"the temperature overshoots or turns back by {strayed:.3g} °C; shorten time_step_s"
        stability = Check(name="stability", passed=False, measured=strayed, limit=limit, note=note)
    note = "the largest difference from a separate replay of the method, in °C"
    return stability, Check(name=name, passed=followed, measured=misfit, limit=limit, note=note)


def _replay(body: Body, method: Method, kelvin: Array, sizes: Array, counts: Array) -> tuple[Array, float]:
    """Advance all stretches of the curve side by side. Also gives the most that a step left the way to the ambient."""
    stages, weights = _TABLEAUS[method]
    ambient, strayed = body.ambient + KELVIN, 0.0
    # Rounded as the other fourth power is, so that a body at the ambient temperature stays there at any step.
    fourth = np.square(ambient * ambient)
    for number in range(int(counts.max())):
        h, slopes = sizes * (number < counts), []
        for row in stages:
            at = kelvin + h * sum(a * slope for a, slope in zip(row, slopes, strict=True) if a)
            slopes.append(body.rate * (ambient - at) + body.radiation * (fourth - np.square(at * at)))
        after = kelvin + h * sum(b * slope for b, slope in zip(weights, slopes, strict=True))
        detour = np.abs(after - kelvin) + np.abs(ambient - after) - np.abs(ambient - kelvin)
        kelvin, strayed = after, max(strayed, float(detour.max()) / 2)
    return kelvin, strayed
