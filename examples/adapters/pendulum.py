import math
from collections.abc import Sequence

from pydantic import BaseModel, Field
from scipy.special import ellipk

from chainwright.schemas import Check, Experiment, Loop, Proposal, Result, Verification
from chainwright.starter import Adapter

GRAVITY = 9.80665


class Pendulum(Adapter):
    """The period of a pendulum that swings too wide for the small-angle formula."""

    domain = "PENDULUM"
    outputs = ("period_s", "exact_period_s")
    units = {"length_m": "m", "amplitude_deg": "°", "period_s": "s", "exact_period_s": "s", "period_tolerance_s": "s"}
    loop = Loop(task_type="PERIOD_LOOP", tolerance="period_tolerance_s", default_tolerance=1e-6, least_tolerance=1e-9)

    class Inputs(BaseModel):
        length_m: float = Field(1.0, ge=0.01, le=100)
        amplitude_deg: float = Field(60.0, ge=0.1, le=170)
        time_step_s: float = Field(0.02, gt=0, le=1)

    def run(self, inputs: Inputs) -> dict[str, float]:
        step, pull = inputs.time_step_s, GRAVITY / inputs.length_m
        angle, speed, steps = math.radians(inputs.amplitude_deg), 0.0, 0
        while angle > 0:  # Leapfrog, for a quarter of a swing.
            speed -= pull * math.sin(angle) * (step if steps else step / 2)
            angle += speed * step
            steps += 1
        return {"period_s": 4 * (steps * step - angle / speed)}

    def verify(self, inputs: Inputs, experiment: Experiment) -> Verification:
        half = math.radians(inputs.amplitude_deg) / 2
        exact = 4 * math.sqrt(inputs.length_m / GRAVITY) * ellipk(math.sin(half) ** 2)
        error, limit = abs(experiment.outputs["period_s"] - exact), exact / 100
        return Verification(
            checks=[Check(name="elliptic integral", passed=error <= limit, measured=error, limit=limit)],
            error=error + 1e-12,  # The exact value is rounded too.
            unstable=inputs.time_step_s > exact / 50,  # A shorter step may fix a failure, so a loop continues.
            outputs={"exact_period_s": exact},
        )

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal:
        last = rounds[-1]
        step = last.inputs["time_step_s"] * min(0.5, math.sqrt(tolerance / last.error) / 2)
        why = f"the error was {last.error:.2g} s and falls with the square of the step"
        return Proposal(changes={"time_step_s": step}, why=why)
