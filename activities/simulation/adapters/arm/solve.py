"""The arm's experiment: inverse kinematics, then a computed-torque move along a minimum-jerk path."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.integrate import DOP853, OdeSolution

from .....schemas.simulation import Experiment, Series
from .model import GRAVITY, ArmInputs

_Pair = tuple[float, float]

_MOVING_SHARE = 0.75
"""The share of the duration for which the path moves. The rest is for settling."""
_BANDWIDTH = 40
"""The controller's bandwidth, in radians per duration."""
_SAMPLES = 3001
_MAX_STEPS = 3000
"""A controlled move takes a few hundred steps. An arm that flails for minutes would use up any budget."""
_PLOTTED = slice(None, None, 10)
_ERROR_DIGITS = 8
"""Further digits of the position error are the integrator's noise, which another machine would not reproduce."""


class Linkage:
    """The arm's kinematics, dynamics and controller."""

    def __init__(self, inputs: ArmInputs) -> None:
        self.inputs = inputs
        self.goal = min(self.solutions(), key=self._preference)

    def solutions(self) -> Iterator[_Pair]:
        """Yield the joint angles that put the tip on the target, or as near to it as it can get."""
        (upper, lower), (x, y) = self.inputs.link_lengths_m, self.inputs.target_m
        bend = math.acos(max(-1, min(1, (x * x + y * y - upper**2 - lower**2) / (2 * upper * lower))))
        turns = [count * math.tau for count in range(-4, 5)]
        for elbow in (bend, -bend):
            shoulder = math.atan2(y, x) - math.atan2(lower * math.sin(elbow), upper + lower * math.cos(elbow))
            yield from ((shoulder + first, elbow + second) for first, second in product(turns, turns))

    def dynamics(self, angles: _Pair, speeds: _Pair) -> tuple[tuple[float, float, float], _Pair]:
        """Return the inertia matrix as (m11, m12, m22), and the torques of gravity and of the Coriolis terms."""
        (upper, lower), (first, second) = self.inputs.link_lengths_m, self.inputs.link_masses_kg
        coupling, m22 = second * upper * lower / 2, second * lower**2 / 3
        m12 = m22 + coupling * math.cos(angles[1])
        m11 = (first / 3 + second) * upper**2 + 2 * m12 - m22
        coriolis = coupling * math.sin(angles[1])
        forearm = second * GRAVITY * lower / 2 * math.cos(angles[0] + angles[1])
        shoulder = forearm + (first / 2 + second) * GRAVITY * upper * math.cos(angles[0])
        return (m11, m12, m22), (
            shoulder - coriolis * speeds[1] * (2 * speeds[0] + speeds[1]),
            forearm + coriolis * speeds[0] ** 2,
        )

    def move(self) -> Experiment:
        inputs = self.inputs
        times, states = self._integrate()
        torques = np.array([self._drive(*each)[0] for each in zip(times.tolist(), states.T.tolist(), strict=True)]).T
        upper, lower = inputs.link_lengths_m
        tip = upper * np.exp(1j * states[0]) + lower * np.exp(1j * (states[0] + states[1]))
        distances = np.abs(tip - complex(*inputs.target_m))
        settled = np.flatnonzero(distances > inputs.tolerance_m).max(initial=-1) + 1
        finished = times[-1] == inputs.duration_s
        curves = {
            "angle (rad)": {"shoulder angle": states[0], "elbow angle": states[1]},
            "speed (rad/s)": {"shoulder speed": states[2], "elbow speed": states[3]},
            "torque (N m)": {"shoulder torque": torques[0], "elbow torque": torques[1]},
            "energy (J)": {"work of the motors": states[4]},
        }
        return Experiment(
            outputs={
                "joint_angles_rad": states[:2, -1].tolist(),
                "position_error_m": round(float(distances[-1]), _ERROR_DIGITS),
                "peak_torque_nm": float(np.abs(torques).max()),
                "settling_time_s": float(times[settled]) if settled < _SAMPLES and finished else None,
                "goal_angles_rad": list(self.goal),
                "peak_joint_torques_nm": np.abs(torques).max(axis=1).tolist(),
            },
            series=tuple(
                Series(name=name, x_label="time (s)", y_label=label, x=tuple(times[_PLOTTED]), y=values[_PLOTTED])
                for label, group in curves.items()
                for name, values in group.items()
            ),
        )

    def _integrate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return times, and the angles, speeds and work at each. They end early if the arm is out of control."""
        start, duration = [*self.inputs.start_angles_rad, 0, 0, 0], self.inputs.duration_s
        solver = DOP853(self._derivatives, 0, start, duration, rtol=1e-11, atol=1e-11, max_step=duration / 100)
        ends, pieces = [0.0], []
        while solver.status == "running" and len(pieces) < _MAX_STEPS:
            if failure := solver.step():
                raise ArithmeticError(f"the motion could not be integrated: {failure}")
            ends.append(solver.t)
            pieces.append(solver.dense_output())
        times = np.linspace(0, ends[-1], _SAMPLES)
        return times, OdeSolution(ends, pieces)(times)

    def _preference(self, angles: _Pair) -> tuple[float, float]:
        """Return a sort key that prefers a pose within the joint limits, and then the one nearest the start."""
        limits = zip(angles, self.inputs.joint_limits_rad or (), strict=False)
        beyond = sum(max(least - angle, angle - greatest, 0) for angle, (least, greatest) in limits)
        return round(beyond, 9), round(math.dist(angles, self.inputs.start_angles_rad), 9)

    def _derivatives(self, time: float, state: np.ndarray) -> list[float]:
        values = state.tolist()
        torques, accelerations = self._drive(time, values)
        return [*values[2:4], *accelerations, torques[0] * values[2] + torques[1] * values[3]]

    def _drive(self, time: float, state: list[float]) -> tuple[_Pair, _Pair]:
        """Return the motors' torques, and the accelerations that they cause."""
        angles, speeds = (state[0], state[1]), (state[2], state[3])
        (m11, m12, m22), load = self.dynamics(angles, speeds)
        first, second = (self._commanded_acceleration(time, joint, angles[joint], speeds[joint]) for joint in (0, 1))
        torques = (m11 * first + m12 * second + load[0], m12 * first + m22 * second + load[1])
        if limits := self.inputs.torque_limits_nm:
            torques = (max(-limits[0], min(limits[0], torques[0])), max(-limits[1], min(limits[1], torques[1])))
        shoulder, elbow, determinant = torques[0] - load[0], torques[1] - load[1], m11 * m22 - m12 * m12
        return torques, ((m22 * shoulder - m12 * elbow) / determinant, (m11 * elbow - m12 * shoulder) / determinant)

    def _commanded_acceleration(self, time: float, joint: int, angle: float, speed: float) -> float:
        """Return the acceleration that follows the path, and returns to it with critical damping."""
        start, moving = self.inputs.start_angles_rad[joint], _MOVING_SHARE * self.inputs.duration_s
        travel, progress, gain = self.goal[joint] - start, min(time / moving, 1), _BANDWIDTH / self.inputs.duration_s
        path_angle = start + travel * progress**3 * (10 - 15 * progress + 6 * progress**2)
        path_speed = travel / moving * 30 * (progress * (1 - progress)) ** 2
        path_acceleration = travel / moving**2 * 60 * progress * (1 - progress) * (1 - 2 * progress)
        return path_acceleration + 2 * gain * (path_speed - speed) + gain**2 * (path_angle - angle)
