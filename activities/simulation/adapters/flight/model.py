"""The aircraft's inputs, and the constants that its solver and its verification share."""

from pydantic import BaseModel, Field

from ...adapter import Number

GRAVITY = 9.80665
GAS_CONSTANT = 8.31432 / 0.0289644
"""The gas constant of air in J/(kg K), from the two constants of the U.S. Standard Atmosphere 1976."""
HEAT_CAPACITY_RATIO = 1.4
HIGHEST_MACH = 0.6
"""The drag polar leaves out compressibility, so it holds only up to this Mach number."""


class FlightInputs(BaseModel):
    altitude_m: Number = Field(2000.0, ge=0, le=47_000, description="Geopotential.")
    mass_kg: Number = Field(1100.0, ge=0.001, le=1e7)
    wing_area_m2: Number = Field(16.2, ge=0.0001, le=10_000)
    aspect_ratio: Number = Field(7.4, ge=0.1, le=100)
    oswald_efficiency: Number = Field(0.75, ge=0.01, le=1)
    zero_lift_drag_coefficient: Number = Field(0.031, ge=0.0001, le=10)
    max_lift_coefficient: Number = Field(1.6, ge=0.01, le=20)
    airspeed_m_s: Number = Field(60.0, ge=0.01, le=10_000, description="True airspeed.")
