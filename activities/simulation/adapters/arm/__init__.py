"""The `ROBOTICS` adapter."""

from .....schemas.simulation import Experiment, Verification
from ...adapter import Adapter
from .model import ArmInputs


class Arm(Adapter):
    """A two-link arm that moves its tip to a target, against gravity and within its joint and torque limits.

    M(q) q̈ + C(q, q̇) q̇ + g(q) = τ, for two uniform rods in a vertical plane, without friction. A computed-torque
    controller, clipped to the torque limits, follows a minimum-jerk path that arrives after three quarters of the
    duration. It tries no other path.
    """

    domain = "ROBOTICS"
    capabilities = ("KINEMATICS", "DYNAMICS")
    Inputs = ArmInputs
    outputs = ("joint_angles_rad", "position_error_m", "peak_torque_nm", "settling_time_s")
    units = {
        "link_lengths_m": "m",
        "target_m": "m",
        "tolerance_m": "m",
        "position_error_m": "m",
        "link_masses_kg": "kg",
        "start_angles_rad": "rad",
        "joint_limits_rad": "rad",
        "joint_angles_rad": "rad",
        "goal_angles_rad": "rad",
        "duration_s": "s",
        "settling_time_s": "s",
        "torque_limits_nm": "N·m",
        "peak_torque_nm": "N·m",
        "peak_joint_torques_nm": "N·m",
    }

    def run(self, inputs: ArmInputs) -> Experiment:
        from .solve import Linkage

        return Linkage(inputs).move()

    def verify(self, inputs: ArmInputs, experiment: Experiment) -> Verification:
        from .verify import verify

        return verify(inputs, experiment)

    def reproduction_tolerance(self, inputs: ArmInputs) -> tuple[float, float]:
        # The integrator is accurate to 1e-11 in a step. Its error adds up over hundreds of steps, and the controller's
        # gain multiplies it by 1,600 in the torques. The position error is rounded to 1e-8.
        return 1e-6, 2e-8
