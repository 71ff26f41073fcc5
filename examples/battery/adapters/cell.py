import math
from typing import Literal

from pydantic import BaseModel, Field
from scipy.integrate import solve_ivp

from chainwright.schemas import Check, Experiment, Series, Verification
from chainwright.starter import Adapter

HEAT_CAPACITY_J_K = 900
AMBIENT_C = 25
FIN_CONDUCTANCE_W_K = {"steel": 0.06, "copper": 0.11}
FIN_COST = {"steel": 0.2, "copper": 0.5}


class Cell(Adapter):
    """A battery cell that its current heats, and that a fan and a finned plate cool.

    C dT/dt = I² R - G (T - Ta), with C = 900 J/K and Ta = 25 °C. The conductance is G = G0 + n g √q for n fins of
    conductance g in an airflow q. The cell has one temperature throughout, and R does not depend on it.
    """

    domain = "BATTERY"
    outputs = ("core_c", "peak_c", "cost")
    units = {
        "current_a": "A",
        "resistance_ohm": "Ω",
        "still_air_w_k": "W/K",
        "flow_l_s": "l/s",
        "duration_s": "s",
        "times_s": "s",
        "core_c": "°C",
        "peak_c": "°C",
        "cost": "€",
    }

    class Inputs(BaseModel):
        current_a: float = Field(40, ge=0, le=200)
        resistance_ohm: float = Field(0.02, gt=0, le=1)
        still_air_w_k: float = Field(0.5, gt=0, le=100, description="G0, the conductance without a fan.")
        flow_l_s: float = Field(0, ge=0, le=10)
        fins: int = Field(0, ge=0, le=100)
        plate: Literal["steel", "copper"] = "steel"
        duration_s: float = Field(3600, gt=0, le=86_400)
        times_s: list[float] = Field([], description="When to report `core_c`.")

        @property
        def heat_w(self) -> float:
            return self.current_a**2 * self.resistance_ohm

        @property
        def conductance_w_k(self) -> float:
            return self.still_air_w_k + self.fins * FIN_CONDUCTANCE_W_K[self.plate] * math.sqrt(self.flow_l_s)

    def run(self, inputs: Inputs) -> Experiment:
        def slope(_: float, celsius: float) -> float:
            return (inputs.heat_w - inputs.conductance_w_k * (celsius - AMBIENT_C)) / HEAT_CAPACITY_J_K

        # A calibration takes differences between nearby trials, so the solver's tolerance is tight.
        end = max([inputs.duration_s, *inputs.times_s])
        solved = solve_ivp(slope, (0, end), [AMBIENT_C], "DOP853", rtol=1e-12, atol=1e-12, dense_output=True).sol
        times = [end * step / 100 for step in range(101)]
        outputs = {
            "core_c": [solved(time)[0] for time in inputs.times_s],
            "peak_c": solved(inputs.duration_s)[0],
            "cost": inputs.fins * FIN_COST[inputs.plate] + 2 * inputs.flow_l_s,
        }
        curve = Series(name="core", x_label="time (s)", y_label="temperature (°C)", x=times, y=solved(times)[0])
        return Experiment(outputs=outputs, series=[curve])

    def verify(self, inputs: Inputs, experiment: Experiment) -> Verification:
        rise, rate = inputs.heat_w / inputs.conductance_w_k, inputs.conductance_w_k / HEAT_CAPACITY_J_K
        exact = [AMBIENT_C - rise * math.expm1(-rate * time) for time in (*inputs.times_s, inputs.duration_s)]
        computed = (*experiment.outputs["core_c"], experiment.outputs["peak_c"])
        error = max(abs(one - other) for one, other in zip(exact, computed, strict=True))
        return Verification(checks=[Check(name="exact solution", passed=error <= 1e-5, measured=error, limit=1e-5)])
