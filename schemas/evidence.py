"""A simulation task's evidence, whole: what `report` shows, exports and checks."""

from typing import Any, Literal

from .base import Frozen
from .record import Ask, Status, StatusChange
from .simulation import Result


class ChainOutcome(Frozen):
    """How a chain that ran the task stands. It may have rejected the task's result, or failed after it."""

    run_id: str
    chain: str
    status: Status
    error: str | None
    approvals: tuple[Ask, ...]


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
    chains: tuple[ChainOutcome, ...] = ()
    """If the evidence was asked of a chain: that chain, and then its callees down to the one that ran the task."""
