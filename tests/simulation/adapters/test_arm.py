import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.activities.simulation.adapter import InputError
from chainwright.activities.simulation.adapters.arm import Arm
from chainwright.activities.simulation.adapters.arm.solve import Linkage
from chainwright.activities.simulation.runner import AdapterRunner
from support.rounds import failed, one_round

ARM = AdapterRunner(Arm)


def move(**inputs):
    return one_round(ARM, inputs)


def test_the_defaults_reach_the_known_angles():
    result = move()

    assert result.verification.holds
    assert result.outputs["joint_angles_rad"] == pytest.approx([-0.171499, 1.470629], abs=5e-7)
    assert 1 < result.outputs["settling_time_s"] < 1.5


def test_joint_limits_choose_the_mirror_pose():
    result = move(joint_limits_rad=[[-3, 3], [-3, 0]])

    assert result.verification.holds
    assert result.outputs["joint_angles_rad"] == pytest.approx([1.098795, -1.470629], abs=5e-7)


def test_holding_the_arm_level_takes_the_moment_of_its_weight():
    outputs = move(target_m=[0.9, 0], link_masses_kg=[2, 1]).outputs

    assert outputs["peak_joint_torques_nm"] == pytest.approx([9.80665 * (2 * 0.25 + 0.7), 9.80665 * 0.2])
    assert outputs["settling_time_s"] == 0


def test_motors_that_saturate_for_a_while_still_get_there():
    free = move(duration_s=0.5).outputs["peak_torque_nm"]
    result = move(duration_s=0.5, torque_limits_nm=[0.9 * free, 100])

    assert result.verification.holds
    assert result.outputs["peak_torque_nm"] == 0.9 * free
    assert [note.partition(" at ")[0] for note in result.notes] == ["The shoulder torque is clipped"]


@pytest.mark.parametrize(
    ("inputs", "check", "note"),
    [
        ({"target_m": [2, 0]}, "target in reach", "reaches from 0.1 to 0.9 m"),
        ({"target_m": [0, 0]}, "target in reach", "is 0 m from the shoulder"),
        ({"joint_limits_rad": [[-3, 3], [-1, 1]]}, "elbow within its limits", "may from -1 to 1"),
        ({"joint_limits_rad": [[0.5, 3], [-3, 3]]}, "shoulder within its limits", "moves from 0 to"),
        ({"torque_limits_nm": [3, 1]}, "tip on target", "raise torque_limits_nm"),
        ({"torque_limits_nm": [0, 0], "duration_s": 600}, "under control", "the simulation stopped"),
    ],
)
def test_a_goal_that_cannot_be_met_fails_with_advice_and_keeps_its_evidence(inputs, check, note):
    result = move(**inputs)

    assert note in failed(result)[check]
    assert not {"work and energy", "forward kinematics", "inverse kinematics"} & set(failed(result))
    assert result.experiment.series


class WithoutCoriolis(Linkage):
    def dynamics(self, angles, speeds):
        return super().dynamics(angles, (0, 0))


class HeavyForearm(Linkage):
    def dynamics(self, angles, speeds):
        (m11, m12, m22), load = super().dynamics(angles, speeds)
        return (m11, m12, m22 * 1.01), load


class WrongPose(Linkage):
    def solutions(self):
        return ((shoulder, elbow + 1e-4) for shoulder, elbow in super().solutions())


@pytest.mark.parametrize(
    ("linkage", "check"),
    [(WithoutCoriolis, "work and energy"), (HeavyForearm, "work and energy"), (WrongPose, "inverse kinematics")],
)
def test_a_wrong_solver_fails_verification(linkage, check):
    class Wrong(Arm):
        def run(self, inputs):
            return linkage(inputs).move()

    assert list(failed(one_round(AdapterRunner(Wrong), {}))) == [check]


def test_limits_in_the_wrong_order_are_refused():
    with pytest.raises(InputError, match=r"inputs\.joint_limits_rad: each joint's limits must be \[least, greatest\]"):
        move(joint_limits_rad=[[1, -1], [-1, 1]])


def pairs(least, greatest):
    return st.tuples(*[st.floats(least, greatest)] * 2)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(pairs(0.05, 5), pairs(0.1, 100), pairs(-20, 20), pairs(-3, 3), st.floats(0.1, 600))
def test_any_point_that_a_pose_reaches_is_reached(lengths, masses, start, headings, duration):
    target = [sum(a * along(b) for a, b in zip(lengths, headings, strict=True)) for along in (math.cos, math.sin)]

    result = move(
        link_lengths_m=lengths, link_masses_kg=masses, start_angles_rad=start, target_m=target, duration_s=duration
    )

    assert failed(result) == {}
