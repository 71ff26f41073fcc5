"""The `ROBOTICS` adapter."""

from .....schemas.simulation import Experiment, Verification
from ...adapter import Adapter
from .model import ArmInputs


class Arm(Adapter):
    """A two-link arm that moves its tip to a target, against gravity and within its joint and torque limits."""

    domain = "ROBOTICS"
    capabilities = ("KINEMATICS", "DYNAMICS")
    Inputs = ArmInputs
    outputs = ("joint_angles_rad", "position_error_m", "peak_torque_nm", "settling_time_s")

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
