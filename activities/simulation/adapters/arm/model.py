"""The arm's inputs. It has two uniform rods, which move in a vertical plane."""

from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from ...adapter import Number

GRAVITY = 9.80665

_Length = Annotated[Number, Field(ge=0.01, le=100)]
_Mass = Annotated[Number, Field(ge=0.001, le=10_000)]
_Angle = Annotated[Number, Field(ge=-20, le=20)]
_Position = Annotated[Number, Field(ge=-1e6, le=1e6)]
_Torque = Annotated[Number, Field(ge=0, le=1e12)]
_Range = tuple[_Angle, _Angle]


class ArmInputs(BaseModel):
    link_lengths_m: tuple[_Length, _Length] = (0.5, 0.4)
    link_masses_kg: tuple[_Mass, _Mass] = (2.0, 1.5)
    start_angles_rad: tuple[_Angle, _Angle] = Field((0.0, 0.0), description="Shoulder from horizontal, then elbow.")
    target_m: tuple[_Position, _Position] = Field((0.6, 0.3), description="[x, y] from the shoulder, with y upwards.")
    duration_s: Number = Field(2.0, ge=0.01, le=600)
    joint_limits_rad: tuple[_Range, _Range] | None = Field(None, description="[least, greatest] for each joint.")
    torque_limits_nm: tuple[_Torque, _Torque] | None = None
    tolerance_m: Number = Field(0.001, ge=1e-6, le=100)

    @field_validator("joint_limits_rad")
    @classmethod
    def _ordered(cls, limits: tuple[_Range, _Range] | None) -> tuple[_Range, _Range] | None:
        if limits and any(least > greatest for least, greatest in limits):
            raise ValueError("each joint's limits must be [least, greatest]")
        return limits
