"""Verifies a flight by other methods: it integrates the air's weight, searches the polar and simulates the glide."""

import math
from collections.abc import Callable

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize_scalar

from .....schemas.simulation import Check, Experiment, Verification
from .model import GAS_CONSTANT, GRAVITY, HEAT_CAPACITY_RATIO, HIGHEST_MACH, FlightInputs

_ALTITUDES = (0, 11_000, 20_000, 32_000, 47_000)
_TEMPERATURES = (288.15, 216.65, 216.65, 228.65, 270.65)
_TOLERANCE = 1e-6


def verify(inputs: FlightInputs, experiment: Experiment) -> Verification:
    """Recompute every output, and check that the flight is above the stall and within the model's range."""
    outputs, weight, speed = experiment.outputs, inputs.mass_kg * GRAVITY, inputs.airspeed_m_s
    pressure, stall = _integrate_pressure(), outputs["stall_speed_m_s"]

    def density(altitude: float) -> float:
        return pressure(altitude) / (GAS_CONSTANT * _temperature(altitude))

    altitude, span_squared = inputs.altitude_m, inputs.aspect_ratio * inputs.wing_area_m2
    dynamic = density(altitude) * speed**2 / 2
    drag = dynamic * inputs.wing_area_m2 * inputs.zero_lift_drag_coefficient
    drag += weight**2 / (dynamic * math.pi * span_squared * inputs.oswald_efficiency)
    lift_at_stall = density(altitude) * stall**2 / 2 * inputs.wing_area_m2 * inputs.max_lift_coefficient
    lift_coefficient, drag_coefficient = _best_glide(inputs)
    glide_time, glide_range = _glide(inputs, density, lift_coefficient, drag_coefficient)
    sound = math.sqrt(HEAT_CAPACITY_RATIO * GAS_CONSTANT * _temperature(altitude))
    # The glide's Mach number falls as the pressure rises, so it is highest at the start.
    force = math.hypot(lift_coefficient, drag_coefficient)
    glide_speed = math.sqrt(2 * weight / (density(altitude) * inputs.wing_area_m2 * force)) if altitude else 0
    advice = "" if speed >= stall else "; fly faster or lower, or carry less"
    checks = (
        _check_equal(
            "hydrostatic balance",
            (outputs["air_density_kg_m3"], density(altitude)),
            (outputs["air_pressure_pa"], pressure(altitude)),
            (outputs["air_temperature_k"], _temperature(altitude)),
        ),
        _check_equal(
            "lift equals weight",
            (outputs["lift_coefficient"] * dynamic * inputs.wing_area_m2, weight),
            (lift_at_stall, weight),
        ),
        _check_equal("drag and power", (outputs["drag_n"], drag), (outputs["power_required_w"], drag * speed)),
        _check_equal("best lift-to-drag ratio", (outputs["max_lift_to_drag"], lift_coefficient / drag_coefficient)),
        _check_equal("glide", (outputs["glide_range_m"], glide_range), (outputs["glide_time_s"], glide_time)),
        Check(
            name="above the stall",
            passed=speed >= stall,
            measured=speed,
            limit=stall,
            note=f"the wing stalls below {stall:.4g} m/s at this altitude{advice}",
            at_least=True,
        ),
        _check_mach("level flight", speed / sound),
        _check_mach("glide", glide_speed / sound),
    )
    return Verification(checks=checks)


def _check_equal(name: str, *pairs: tuple[float, float]) -> Check:
    worst = max(abs(found - expected) / max(abs(expected), 1e-9) for found, expected in pairs)
    return Check(name=name, passed=bool(worst <= _TOLERANCE), measured=worst, limit=_TOLERANCE, note="relative error")


def _check_mach(part: str, mach: float) -> Check:
    note = "the Mach number; above the limit the model does not hold, as it leaves out compressibility"
    name = f"{part} within the model's range"
    return Check(name=name, passed=mach <= HIGHEST_MACH, measured=mach, limit=HIGHEST_MACH, note=note)


def _temperature(altitude: float) -> float:
    return float(np.interp(altitude, _ALTITUDES, _TEMPERATURES))


def _integrate_pressure() -> Callable[[float], float]:
    column = solve_ivp(
        lambda altitude, pressure: -pressure * GRAVITY / (GAS_CONSTANT * _temperature(altitude)),
        (0, _ALTITUDES[-1]),
        [101_325.0],
        rtol=1e-11,
        atol=0,
        dense_output=True,
    )
    return lambda altitude: float(column.sol(min(max(altitude, 0), _ALTITUDES[-1]))[0])


def _best_glide(inputs: FlightInputs) -> tuple[float, float]:
    """Return the lift and drag coefficients of the best glide."""

    def polar(lift: float) -> float:
        return inputs.zero_lift_drag_coefficient + lift**2 / math.pi / inputs.aspect_ratio / inputs.oswald_efficiency

    found = minimize_scalar(
        lambda lift: polar(lift) / lift,
        bounds=(0, inputs.max_lift_coefficient),
        method="bounded",
        options={"xatol": 1e-12},
    )
    lift = float(found.x)  # pyright: ignore[reportAttributeAccessIssue]
    return lift, polar(lift)


def _glide(inputs: FlightInputs, density: Callable[[float], float], lift: float, drag: float) -> tuple[float, float]:
    """Return the time and the distance to sea level, with the aerodynamic force balancing the weight throughout."""
    if not (start := inputs.altitude_m):
        return 0, 0
    force = math.hypot(lift, drag)

    def speed(altitude: float) -> float:
        return math.sqrt(2 * inputs.mass_kg * GRAVITY / (density(altitude) * inputs.wing_area_m2 * force))

    # In units of the starting altitude, and of the time that sinking through it takes at sea level's rate.
    unit = start / (speed(0) * drag / force)

    def derivatives(_: float, state: np.ndarray) -> list[float]:
        sink_rate = speed(state[0] * start) / speed(0)
        return [-sink_rate, sink_rate * lift / drag]

    def ground(_: float, state: np.ndarray) -> float:
        return state[0]

    ground.terminal = True  # pyright: ignore[reportFunctionMemberAccess]
    solution = solve_ivp(derivatives, (0, 2), [1, 0], events=ground, rtol=1e-10, atol=1e-12)
    return solution.t[-1] * unit, solution.y[1, -1] * start
