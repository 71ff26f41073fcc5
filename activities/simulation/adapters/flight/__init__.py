"""The `AERONAUTICS` adapter: the U.S. Standard Atmosphere 1976, and an aircraft with a parabolic drag polar."""

import math
from itertools import accumulate, pairwise

from .....schemas.simulation import Experiment, Series, Verification
from ...adapter import Adapter
from .model import GAS_CONSTANT, GRAVITY, HEAT_CAPACITY_RATIO, HIGHEST_MACH, FlightInputs

_LAYERS = ((0, 11_000, -0.0065), (11_000, 20_000, 0), (20_000, 32_000, 0.001), (32_000, 47_000, 0.0028))
"""Each layer's base and top in m, and its temperature gradient in K/m."""
_SLICES = 300


class Flight(Adapter):
    """An aircraft's level flight at a given speed and altitude, and its best glide from there to sea level.

    Lift equals weight, and the drag polar is CD = CD0 + CL² / (π e A). The air is the U.S. Standard Atmosphere 1976,
    without wind. The mass is constant, the glide is steady at each altitude, and compressibility is left out.
    """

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
    units = {
        "altitude_m": "m",
        "glide_range_m": "m",
        "mass_kg": "kg",
        "wing_area_m2": "m²",
        "airspeed_m_s": "m/s",
        "stall_speed_m_s": "m/s",
        "air_density_kg_m3": "kg/m³",
        "drag_n": "N",
        "power_required_w": "W",
        "glide_time_s": "s",
        "air_pressure_pa": "Pa",
        "air_temperature_k": "K",
    }

    def run(self, inputs: FlightInputs) -> Experiment:
        return Aircraft(inputs).fly()

    def verify(self, inputs: FlightInputs, experiment: Experiment) -> Verification:
        from .verify import verify

        return verify(inputs, experiment)

    def reproduction_tolerance(self, inputs: FlightInputs) -> tuple[float, float]:
        # The checks measure relative errors with adaptive solvers and a search, which are accurate to about 1e-8.
        return 1e-7, 1e-7


class Aircraft:
    """Solves the atmosphere and level flight in closed form, and sums the glide over altitude."""

    def __init__(self, inputs: FlightInputs) -> None:
        self.inputs = inputs
        self.weight = inputs.mass_kg * GRAVITY
        self.induced = 1 / (math.pi * inputs.oswald_efficiency * inputs.aspect_ratio)

    def air(self, altitude: float) -> tuple[float, float]:
        """Return the temperature in K and the pressure in Pa."""
        temperature, pressure = 288.15, 101_325.0
        for base, top, gradient in _LAYERS:
            climb = max(min(altitude, top) - base, 0)
            if gradient:
                pressure *= (1 + gradient * climb / temperature) ** (-GRAVITY / (GAS_CONSTANT * gradient))
            else:
                pressure *= math.exp(-GRAVITY * climb / (GAS_CONSTANT * temperature))
            temperature += gradient * climb
        return temperature, pressure

    def drag_coefficient(self, lift_coefficient: float) -> float:
        return self.inputs.zero_lift_drag_coefficient + self.induced * lift_coefficient**2

    def speed(self, altitude: float, lift: float, lift_coefficient: float) -> float:
        return math.sqrt(2 * lift / (self._density(altitude) * self.inputs.wing_area_m2 * lift_coefficient))

    def fly(self) -> Experiment:
        inputs, altitude = self.inputs, self.inputs.altitude_m
        temperature, pressure = self.air(altitude)
        unit_force = self._density(altitude) * inputs.airspeed_m_s**2 / 2 * inputs.wing_area_m2
        drag = unit_force * self.drag_coefficient(self.weight / unit_force)
        sound = math.sqrt(HEAT_CAPACITY_RATIO * GAS_CONSTANT * temperature)

        ideal = math.sqrt(inputs.zero_lift_drag_coefficient / self.induced)
        best = min(ideal, inputs.max_lift_coefficient)
        ratio = best / self.drag_coefficient(best)
        heights, times, glide_speed = self._glide(best, math.atan(1 / ratio))

        notes = [
            f"{what} is at Mach {speed / sound:.2f}. Above Mach {HIGHEST_MACH} the model no longer holds: "
            "it leaves out compressibility."
            for what, speed in (("Level flight", inputs.airspeed_m_s), ("The start of the glide", glide_speed))
            if speed / sound > HIGHEST_MACH
        ]
        if best < ideal:
            notes.append("The wing stalls before the polar's best lift-to-drag ratio, so the glide is at the stall.")
        return Experiment(
            outputs={
                "air_density_kg_m3": self._density(altitude),
                "lift_coefficient": self.weight / unit_force,
                "drag_n": drag,
                "power_required_w": drag * inputs.airspeed_m_s,
                "stall_speed_m_s": self.speed(altitude, self.weight, inputs.max_lift_coefficient),
                "max_lift_to_drag": ratio,
                "glide_range_m": altitude * ratio,
                "glide_time_s": times[-1],
                "air_pressure_pa": pressure,
                "air_temperature_k": temperature,
                "mach_number": inputs.airspeed_m_s / sound,
            },
            series=(Series(name="best glide", x_label="time (s)", y_label="altitude (m)", x=times, y=heights),),
            notes=tuple(notes),
        )

    def _density(self, altitude: float) -> float:
        temperature, pressure = self.air(altitude)
        return pressure / (GAS_CONSTANT * temperature)

    def _glide(self, lift_coefficient: float, angle: float) -> tuple[tuple[float, ...], tuple[float, ...], float]:
        """Return altitudes, the times at which they are passed (by Simpson's rule), and the speed at the start."""

        def speed(altitude: float) -> float:
            return self.speed(altitude, self.weight * math.cos(angle), lift_coefficient)

        heights = tuple(self.inputs.altitude_m * (1 - number / _SLICES) for number in range(_SLICES + 1))
        durations = (
            (top - bottom)
            / (6 * math.sin(angle))
            * (1 / speed(top) + 4 / speed((top + bottom) / 2) + 1 / speed(bottom))
            for top, bottom in pairwise(heights)
        )
        return heights, (0, *accumulate(durations)), speed(heights[0])
