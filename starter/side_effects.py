"""Moved to the runtime."""

from ..runtime.effects import side_effects

__all__ = ["side_effects"]
