"""The adapters that every project has. Their declarations are light, and their numerics are imported on use."""

from functools import cache

from .arm import Arm
from .cooling import Cooling
from .flight import Flight
from .runner import AdapterRunner

NUMERICS = ("cooling_check", "cooling_fit", "arm_check", "arm_motion", "flight_check", "flight_performance")
"""The modules that a child imports before it reports for work."""


@cache
def built_in_adapters() -> dict[str, AdapterRunner]:
    return {adapter.domain: AdapterRunner(adapter) for adapter in (Cooling, Arm, Flight)}
