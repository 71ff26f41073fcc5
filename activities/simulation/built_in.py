"""The adapters that every project has. Their declarations are light, and their numerics are imported on use."""

from functools import cache

from .apparatus import Apparatus
from .cooling import Cooling

NUMERICS = ("cooling_check",)
"""The modules that a child imports before it reports for work."""


@cache
def built_in() -> dict[str, Apparatus]:
    return {adapter.domain: Apparatus(adapter) for adapter in (Cooling,)}
