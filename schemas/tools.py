"""Tools as a run sees them."""

from typing import Any

from .base import Frozen


class ToolSpec(Frozen):
    provider: str
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    """A JSON Schema of the arguments."""
    repeatable: bool = False
    """Running a call twice does no harm, so the engine may repeat one whose outcome it does not know."""
    gated: bool = False
    """It needs approval where there is no policy."""
    closed: bool = False
    """Of a task's `args`, it receives only those that `parameters` names."""

    @property
    def qualified(self) -> str:
        return f"{self.provider}.{self.name}"
