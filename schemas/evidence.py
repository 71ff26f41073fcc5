"""A simulation task's evidence, whole: what `report` shows, exports and checks."""

from typing import Any, Literal

from .base import Frozen
from .record import Ask, StatusChange
from .simulation import Result


class Evidence(Frozen):
    format: Literal["chainwright-evidence/1"]
    run_id: str
    envelope: dict[str, Any]
    timeline: tuple[StatusChange, ...]
    approvals: tuple[Ask, ...]
    results: tuple[Result, ...]
    """One for each round."""
    reported: str | None
    """The id of the result that the task gave: the last one if it completed, else the best."""
    tolerance: float | None
    """What the reported result's error had to meet, if anything."""
    computing_seconds: float
