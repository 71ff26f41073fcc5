"""Chooses the next round of a cooling loop from the errors measured so far."""

import math
from collections.abc import Sequence

from .....schemas.simulation import Proposal, Result
from .model import LEAST_STEP_S, Body, Method, step_count

_ORDER: dict[Method, int] = {"euler": 1, "heun": 2, "rk4": 4}
"""Each method's order, which is also the number of slopes that one step evaluates."""
_NEXT_METHOD: dict[Method, Method] = {"euler": "heun", "heun": "rk4"}
_TARGET_SHARE = 0.25
"""Feedback aims at this share of the tolerance, because an order holds only in the limit of short steps."""
_CHEAP_EVALUATIONS = 2_000
"""A method is kept while it can meet the tolerance with this many evaluations."""
_MAX_STEPS = 1_000_000
"""This many steps take a few seconds of computing."""
_SAFE_STEP = 0.5
"""A step, in fastest time constants, that is stable for every method and near where errors follow their order."""


def propose(rounds: Sequence[Result], tolerance: float) -> Proposal | None:
    """Return the method and step for the next round, or `None` if no affordable one would do better."""
    last = rounds[-1]
    verification = last.verification
    if verification is None or not (verification.holds or verification.unstable):
        return None
    body, duration = Body.of(last.inputs, last.outputs), last.inputs["duration_s"]
    method, step = last.inputs["method"], _step(last)
    safe = _SAFE_STEP / body.stiffness if body.stiffness else duration
    if "time_step_s" in last.fixed:
        return Proposal(changes={"method": "rk4"}, why=f"at a step of {step:.3g} s, rk4 is the most accurate method")
    if last.error is None:
        chosen, shorter = method if "method" in last.fixed else "rk4", min(safe, step / 2)
        why = f"{method} was unstable at {step:.3g} s, with a fastest time constant of {safe / _SAFE_STEP:.3g} s"
    elif last.error <= tolerance:
        return None
    else:
        chosen, shorter, why = _refine(rounds, last.error, tolerance, safe)
    steps = min(step_count(shorter, duration), _MAX_STEPS)
    shorter = duration / steps
    if shorter < LEAST_STEP_S or body.step_advice(chosen, shorter) or (chosen == method and shorter >= step):
        return None
    return Proposal(
        changes={"method": chosen, "time_step_s": shorter},
        why=f"{why}; next is {chosen} in {steps:,} steps of {shorter:.3g} s",
    )


def _refine(rounds: Sequence[Result], error: float, tolerance: float, safe: float) -> tuple[Method, float, str]:
    """Return the method and step that should meet the tolerance after a stable round, and the reason for them."""
    last = rounds[-1]
    method, step, duration = last.inputs["method"], _step(last), last.inputs["duration_s"]
    why = f"{method} at {step:.3g} s erred by {error:.3g} °C, {error / tolerance:.3g} times the tolerance"
    observed = _observed_order(rounds)
    # Trusting a higher order than the method has, or one near zero, would leave the step too long or absurdly short.
    order = _ORDER[method] if observed is None else min(max(observed, _ORDER[method] / 2), _ORDER[method])
    why += f"; at its nominal order {order}" if observed is None else f"; at the observed order {observed:.2f}"
    gain = _TARGET_SHARE * tolerance / error
    shorter = min(step * gain ** (1 / order), safe)
    why += f" it needs {step_count(shorter, duration):,} steps"
    chosen: Method = method
    while (
        "method" not in last.fixed
        and chosen in _NEXT_METHOD
        and duration / shorter * _ORDER[chosen] > _CHEAP_EVALUATIONS
    ):
        chosen = _NEXT_METHOD[chosen]
        # Each further order multiplies the error by about the step in time constants; the ratio of factorials is left
        # out as a margin.
        scale = min(safe / _SAFE_STEP, duration)
        constant = error / min(step / scale, 1) ** _ORDER[method]
        shorter = min(scale * (_TARGET_SHARE * tolerance / constant) ** (1 / _ORDER[chosen]), safe)
    return chosen, shorter, why if chosen == method else f"{why}, so a higher order is cheaper"


def _observed_order(rounds: Sequence[Result]) -> float | None:
    last = rounds[-1]
    for earlier in reversed(rounds[:-1]):
        comparable = earlier.inputs["method"] == last.inputs["method"] and _step(earlier) != _step(last)
        if comparable and earlier.error and last.error:
            return math.log(earlier.error / last.error) / math.log(_step(earlier) / _step(last))
    return None


def _step(result: Result) -> float:
    return min(result.inputs["time_step_s"], result.inputs["duration_s"])
