"""A simulation's complete evidence, which `chainwright report` shows, exports and checks."""

from typing import Any, Literal

from .base import Frozen
from .record import Ask, Status, StatusChange
from .simulation import Result


class ChainOutcome(Frozen):
    """The state of a chain that ran the simulation. The chain may have rejected the result, or failed after it."""

    run_id: str
    chain: str
    status: Status
    error: str | None
    approvals: tuple[Ask, ...]


class Evidence(Frozen):
    """Everything that a simulation computed, and who approved it."""

    format: Literal["chainwright-evidence/1"]
    run_id: str
    envelope: dict[str, Any]
    timeline: tuple[StatusChange, ...]
    approvals: tuple[Ask, ...]
    results: tuple[Result, ...]
    """One result for each round."""
    reported: str | None
    """The id of the simulation's answer: the last result if it completed, or else the best."""
    tolerance: float | None
    """The bound that the reported result's error had to meet, if there was one."""
    computing_seconds: float
    chains: tuple[ChainOutcome, ...] = ()
    """For the evidence of a chain: that chain, then its child workflows down to the one that ran the simulation."""
