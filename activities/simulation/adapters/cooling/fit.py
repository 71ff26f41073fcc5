"""Estimates a cooling body's parameters from measurements, by least squares."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import ODEintWarning, odeint
from scipy.optimize import least_squares

from .....schemas.simulation import Experiment, Series
from .model import AXES, COLDEST_C, FASTEST_RATE, HOTTEST_C, KELVIN, LEAST_NOISE_C, STANDARD_ERRORS, CoolingInputs

Array = NDArray[np.float64]

_NAMES = ("cooling_rate_per_s", "ambient_temperature_c", "initial_temperature_c")
_LOWEST = np.array([0, COLDEST_C, COLDEST_C])
_HIGHEST = np.array([FASTEST_RATE, HOTTEST_C, HOTTEST_C])
_GUESS_POINTS = 300
_WORST_CONDITION = 1e9


@dataclass(frozen=True)
class _FitProblem:
    """The data to fit. Parameters are in the order of `_NAMES`, and the last is the temperature where `times` is 0."""

    times: Array
    temperatures: Array
    radiation: float
    given: Array
    """The given parameters, with NaN for those that are fitted."""

    @property
    def free(self) -> NDArray[np.bool_]:
        return np.isnan(self.given)

    def residuals_and_jacobian(self, parameters: Array) -> tuple[Array, Array]:
        curve, jacobian = _model(parameters, self.radiation, self.times)
        return curve - self.temperatures, jacobian[:, self.free]

    def cost(self, parameters: Array) -> float:
        return float(np.sum(self.residuals_and_jacobian(parameters)[0] ** 2))


def fit(inputs: CoolingInputs) -> Experiment:
    """Return the fitted parameters and their standard errors as outputs, and the measurements as a series."""
    data = np.array(inputs.measurements)
    times, temperatures = data[np.argsort(data[:, 0], kind="stable")].T
    given = np.array([np.nan if name in inputs.unknowns else getattr(inputs, name) for name in _NAMES])
    # Data that start late say little about time 0, so the fit starts where they do and is extrapolated back later.
    origin = times[0] if inputs.initial_temperature_c is None else 0
    problem = _FitProblem(times - origin, temperatures, inputs.radiative_coefficient, given)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ODEintWarning)
        best = _polish(problem, _minimise(problem, _initial_guess(problem)))
        estimates, errors = _at_time_zero(problem, best, origin)

    outputs: dict[str, Any] = {}
    for name, free, estimate, error in zip(_NAMES, problem.free, estimates, errors, strict=True):
        if free:
            outputs |= {name: float(estimate), STANDARD_ERRORS[name]: float(error) if np.isfinite(error) else None}
    notes = ()
    if (stated := inputs.cooling_rate_per_s) is not None:
        notes = (f"The rate fitted to the measurements, {best[0]:.4g}/s, is used in place of the given {stated:g}/s.",)
    points = Series(name="measurements", x=times.tolist(), y=temperatures.tolist(), points=True, **AXES)
    return Experiment(outputs=outputs, series=(points,), notes=notes)


def _model(parameters: Array, radiation: float, times: Array) -> tuple[Array, Array]:
    """Return the temperatures, and their derivatives by each parameter."""
    rate, ambient, initial = map(float, parameters)
    if not radiation:
        left = np.exp(-rate * times)
        excess = (initial - ambient) * left
        return ambient + excess, np.column_stack([-times * excess, -np.expm1(-rate * times), left])
    ambient_k, span = ambient + KELVIN, abs(float(times[-1])) or 1

    def derivatives(state: Array, _: float) -> list[float]:
        kelvin, by_rate, by_ambient, by_initial = state.tolist()
        cube = kelvin * kelvin * kelvin
        decay = rate + 4 * radiation * cube
        return [
            rate * (ambient_k - kelvin) + radiation * (ambient_k**4 - cube * kelvin),
            (ambient_k - kelvin) / span - decay * by_rate,
            rate + 4 * radiation * ambient_k**3 - decay * by_ambient,
            -decay * by_initial,
        ]

    states, report = odeint(
        derivatives,
        [initial + KELVIN, 0, 0, 1],
        np.append(0, times),
        rtol=1e-12,
        atol=1e-12,
        mxstep=20_000,
        full_output=True,
    )
    if report["message"] != "Integration successful." and times.any():
        # What the solver did not reach is uninitialised memory.
        states[:] = np.nan
    return states[1:, 0] - KELVIN, states[1:, 1:] * [span, 1, 1]


def _initial_guess(problem: _FitProblem) -> Array:
    """Return a guess near the best fit, found on a sample of the data by trying rates over many decades."""
    sample = np.unique(np.linspace(0, len(problem.times) - 1, _GUESS_POINTS).astype(int))
    small = _FitProblem(problem.times[sample], problem.temperatures[sample], 0, problem.given)
    soonest = small.times[small.times > 0].min()
    rates = np.geomspace(0.01 / small.times[-1], min(3 / soonest, 1e12), 60)
    guess = min((_with_rate(small, rate) for rate in rates), key=small.cost)
    if not problem.radiation:
        return guess
    # The guess puts all of the cooling down to convection.
    small = _FitProblem(small.times, small.temperatures, problem.radiation, problem.given)
    return min((_minimise(small, guess * [share, 1, 1]) for share in (1, 0.1)), key=small.cost)


def _with_rate(problem: _FitProblem, rate: float) -> Array:
    """Return the best parameters for a given rate. Without radiation, the temperatures enter linearly."""
    parameters = np.append(rate, np.nan_to_num(problem.given[1:]))
    residuals, jacobian = problem.residuals_and_jacobian(parameters)
    parameters[1:][problem.free[1:]] = np.linalg.lstsq(jacobian[:, 1:], -residuals)[0]
    return np.clip(parameters, _LOWEST, _HIGHEST)


def _minimise(problem: _FitProblem, start: Array) -> Array:
    free = problem.free
    # In units of the time span the rate is near 1, which the solver's handling of bounds assumes.
    units = np.array([1 / problem.times[-1], 1, 1])[free]

    def unscaled(scaled: Array) -> Array:
        parameters = start.copy()
        parameters[free] = scaled * units
        return parameters

    if not np.isfinite(problem.cost(start)):
        return start
    found = least_squares(
        lambda scaled: problem.residuals_and_jacobian(unscaled(scaled))[0],
        start[free] / units,
        lambda scaled: problem.residuals_and_jacobian(unscaled(scaled))[1] * units,  # pyright: ignore[reportArgumentType]
        bounds=(_LOWEST[free] / units, _HIGHEST[free] / units),
        x_scale="jac",  # pyright: ignore[reportArgumentType]
        ftol=1e-12,
        xtol=1e-12,
        gtol=1e-12,
        max_nfev=60,
    )
    # The solver only approaches a bound, and how near it gets differs between machines.
    if found.x[0] < 1e-10:
        found.x[0] = 0
    return np.clip(unscaled(found.x), _LOWEST, _HIGHEST)


def _polish(problem: _FitProblem, best: Array) -> Array:
    """Take Gauss-Newton steps. Comparing costs finds only half of the digits, too few for another machine to agree."""
    for _ in range(4):
        residuals, jacobian = problem.residuals_and_jacobian(best)
        if (inverse := _inverse(jacobian)) is None:
            break
        better = best.copy()
        better[problem.free] -= inverse @ residuals
        inside = np.all((better >= _LOWEST) & (better <= _HIGHEST))
        if not (inside and problem.cost(better) <= (1 + 1e-9) * residuals @ residuals):
            break
        best = better
    return best


def _inverse(jacobian: Array) -> Array | None:
    """Return the pseudo-inverse, or `None` if some change of the parameters leaves the curve as it is."""
    sizes = np.linalg.norm(jacobian, axis=0)
    if not np.all(np.isfinite(sizes) & (sizes > 0)) or np.linalg.cond(jacobian / sizes) > _WORST_CONDITION:
        return None
    return np.linalg.pinv(jacobian / sizes) / sizes[:, None]


def _at_time_zero(problem: _FitProblem, best: Array, origin: float) -> tuple[Array, Array]:
    """Return the estimates and their standard errors, with the initial temperature extrapolated from `origin`."""
    residuals, jacobian = problem.residuals_and_jacobian(best)
    noise = max(np.sqrt(residuals @ residuals / (len(residuals) - problem.free.sum())), LEAST_NOISE_C)
    estimates, carried = best.copy(), np.eye(3)
    if origin:
        initial, by_parameter = _model(best, problem.radiation, np.array([-origin]))
        estimates[2] = np.nan_to_num(initial[0], nan=HOTTEST_C)
        carried[2] = by_parameter[0]
    inverse = _inverse(jacobian)
    errors = np.full(3, np.nan) if inverse is None else np.linalg.norm(carried[:, problem.free] @ inverse, axis=1)
    return np.clip(estimates, _LOWEST, _HIGHEST), noise * errors
