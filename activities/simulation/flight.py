"""Level flight and best glide in the U.S. Standard Atmosphere 1976, with a parabolic drag polar."""

from pydantic import BaseModel, Field

from ...schemas.simulation import Experiment, Verification
from .adapter import Adapter
from .inputs import Number

GRAVITY = 9.80665
GAS_CONSTANT = 8.31432 / 0.0289644
"""Of air, in J/(kg K), from the standard's own two constants."""
HEAT_CAPACITY_RATIO = 1.4
HIGHEST_MACH = 0.6
"""The drag polar leaves out compressibility, so it holds only up to here."""


class FlightInputs(BaseModel):
    altitude_m: Number = Field(2000.0, ge=0, le=47_000, description="Geopotential.")
    mass_kg: Number = Field(1100.0, ge=0.001, le=1e7)
    wing_area_m2: Number = Field(16.2, ge=0.0001, le=10_000)
    aspect_ratio: Number = Field(7.4, ge=0.1, le=100)
    oswald_efficiency: Number = Field(0.75, ge=0.01, le=1)
    zero_lift_drag_coefficient: Number = Field(0.031, ge=0.0001, le=10)
    max_lift_coefficient: Number = Field(1.6, ge=0.01, le=20)
    airspeed_m_s: Number = Field(60.0, ge=0.01, le=10_000, description="True airspeed.")


class Flight(Adapter):
    """An aircraft's level flight at a given speed and altitude, and its best glide from there to sea level."""

    domain = "AERONAUTICS"
    capabilities = ("ATMOSPHERE", "FLIGHT_PERFORMANCE")
    Inputs = FlightInputs
    outputs = (
        "air_density_kg_m3",
        "lift_coefficient",
        "drag_n",
        "power_required_w",
        "stall_speed_m_s",
        "max_lift_to_drag",
        "glide_range_m",
        "glide_time_s",
    )

    def run(self, inputs: FlightInputs) -> Experiment:
        from .flight_performance import Aircraft

        return Aircraft(inputs).fly()

    def verify(self, inputs: FlightInputs, experiment: Experiment) -> Verification:
        from .flight_check import check

        return check(inputs, experiment)
