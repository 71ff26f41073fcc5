"""Verifies an arm's move from the positions and velocities of its rods, without the equations of motion."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....schemas.simulation import Check, Experiment, Series, Verification
from .model import GRAVITY, ArmInputs

Array = NDArray[np.float64]

_JOINTS = ("shoulder", "elbow")
_ENERGY_TOLERANCE = 1e-6
"""The gap allowed between work and energy, as a share of the energies involved."""
_ROUNDING = 1e-7
_RESTING_SHARE = 0.05
"""The last share of the duration, for which the tip must stay on the target and not just swing through it."""


def verify(inputs: ArmInputs, experiment: Experiment) -> Verification:
    """Check the kinematics, the energy balance, the limits, and that the tip arrives."""
    outputs, curves = experiment.outputs, {series.name: np.array(series.y) for series in experiment.series}
    angles, speeds, torques = (
        np.array([curves[f"{joint} {kind}"] for joint in _JOINTS]) for kind in ("angle", "speed", "torque")
    )
    times = np.array(experiment.series[0].x)
    energy, size = _energy(inputs, angles, speeds)
    work = curves["work of the motors"]
    reach = _check_reach(inputs)
    distance = float(_distance_to_target(inputs, outputs["joint_angles_rad"]))
    ends = np.abs(angles[:, [0, -1]].T - [inputs.start_angles_rad, outputs["joint_angles_rad"]]).max()
    checks = [
        reach,
        _within(
            "inverse kinematics",
            float(_distance_to_target(inputs, outputs["goal_angles_rad"])) - (reach.measured or 0),
            _ROUNDING * sum(inputs.link_lengths_m),
            "how far the goal angles put the tip from the reachable point nearest the target, in m",
        ),
        _within(
            "forward kinematics",
            max(abs(distance - outputs["position_error_m"]), ends),
            _ROUNDING,
            "the reported error and angles against the motion",
        ),
        _within(
            "work and energy",
            np.abs(energy - energy[0] - work).max(),
            _ENERGY_TOLERANCE * (size + np.abs(work).max()),
            "the largest gap between the motors' work and the change in energy, in J",
        ),
        *_check_limits(inputs, angles, torques, outputs),
    ]
    if times[-1] < inputs.duration_s:
        note = f"the arm flails, so the simulation stopped at {times[-1]:.3g} s; raise torque_limits_nm"
        checks.append(Check(name="under control", passed=False, note=note))
    if reach.passed:
        checks.append(
            _check_arrival(
                inputs, _distance_to_target(inputs, angles[:, times >= (1 - _RESTING_SHARE) * times[-1]]), outputs
            )
        )
    gained = Series(
        name="change in energy", x_label="time (s)", y_label="energy (J)", x=tuple(times), y=tuple(energy - energy[0])
    )
    return Verification(checks=tuple(checks), series=(gained,), notes=_clipping_notes(inputs, outputs))


def _clipping_notes(inputs: ArmInputs, outputs: dict[str, Any]) -> tuple[str, ...]:
    joints = zip(_JOINTS, outputs["peak_joint_torques_nm"], inputs.torque_limits_nm or (), strict=False)
    return tuple(
        f"The {joint} torque is clipped at its limit of {limit:g} N m, so its peak is that limit and not what the "
        "planned move needs."
        for joint, peak, limit in joints
        if peak >= limit
    )


def _within(name: str, measured: Any, limit: Any, note: str) -> Check:
    return Check(name=name, passed=bool(measured <= limit), measured=measured, limit=limit, note=note)


def _distance_to_target(inputs: ArmInputs, angles: Any) -> Array:
    headings, lengths = np.cumsum(angles, axis=0), np.array(inputs.link_lengths_m)
    return np.hypot(lengths @ np.cos(headings) - inputs.target_m[0], lengths @ np.sin(headings) - inputs.target_m[1])


def _energy(inputs: ArmInputs, angles: Array, speeds: Array) -> tuple[Array, float]:
    """Return the mechanical energy at each time, and the scale against which its errors are judged."""
    height, velocity, kinetic, potential = 0, np.zeros((2, 1)), np.zeros(angles.shape[1]), np.zeros(angles.shape[1])
    rods = zip(inputs.link_lengths_m, inputs.link_masses_kg, angles.cumsum(0), speeds.cumsum(0), strict=True)
    for length, mass, heading, spin in rods:
        rise, tip_velocity = length * np.sin(heading), length * spin * np.array([-np.sin(heading), np.cos(heading)])
        kinetic += mass / 2 * np.sum((velocity + tip_velocity / 2) ** 2, axis=0) + mass * (length * spin) ** 2 / 24
        potential += mass * GRAVITY * (height + rise / 2)
        height, velocity = height + rise, velocity + tip_velocity
    return kinetic + potential, kinetic.max() + sum(inputs.link_masses_kg) * GRAVITY * sum(inputs.link_lengths_m)


def _check_reach(inputs: ArmInputs) -> Check:
    (upper, lower), distance = inputs.link_lengths_m, math.hypot(*inputs.target_m)
    nearest, farthest = abs(upper - lower), upper + lower
    note = (
        f"the target is {distance:.4g} m from the shoulder, and the arm reaches from {nearest:.4g} to {farthest:.4g} m"
    )
    return _within("target in reach", max(nearest - distance, distance - farthest, 0), inputs.tolerance_m, note)


def _check_limits(inputs: ArmInputs, angles: Array, torques: Array, outputs: dict[str, Any]) -> list[Check]:
    checks = []
    for joint, path, (least, greatest) in zip(_JOINTS, angles, inputs.joint_limits_rad or (), strict=False):
        note = f"it moves from {path.min():.4g} to {path.max():.4g} rad, and may from {least:g} to {greatest:g}"
        beyond = max(least - path.min(), path.max() - greatest, 0)
        checks.append(_within(f"{joint} within its limits", beyond, _ROUNDING, note))
    peaks = np.maximum(np.abs(torques).max(axis=1), outputs["peak_joint_torques_nm"])
    for joint, peak, limit in zip(_JOINTS, peaks, inputs.torque_limits_nm or (), strict=False):
        checks.append(_within(f"{joint} torque within its limit", peak, limit, "in N m"))
    return checks


def _check_arrival(inputs: ArmInputs, distances: Array, outputs: dict[str, Any]) -> Check:
    note = "the tip's greatest distance from the target as the move ends, in m"
    if distances.max() > inputs.tolerance_m and inputs.torque_limits_nm:
        (upper, lower), (first, second) = inputs.link_lengths_m, inputs.link_masses_kg
        shoulder, forearm = np.cos(np.cumsum(outputs["goal_angles_rad"])) * [upper, lower] * GRAVITY
        holding = abs((first / 2 + second) * shoulder + second * forearm / 2), abs(second * forearm / 2)
        note = (
            f"the motors are too weak to get there in time; just holding the goal takes {holding[0]:.3g} and "
            f"{holding[1]:.3g} N m, so raise torque_limits_nm, or duration_s if the limits are well above that"
        )
    return _within("tip on target", distances.max(), inputs.tolerance_m, note)
