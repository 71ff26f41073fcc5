"""The run record: what callers and `--json` see of a run."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from .base import Frozen
from .usage import Usage
from .values import ValueType

ErrorKind = Literal[
    "setup", "task", "chain", "step_limit", "outcome_unknown", "worker_lost", "store", "stopped", "internal"
]


class Status(StrEnum):
    """Later releases add statuses, so ask `finished` rather than listing them."""

    EXECUTING = "EXECUTING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    BLOCKED = "BLOCKED"
    CANCELLED = "CANCELLED"

    @property
    def finished(self) -> bool:
        return self is not Status.EXECUTING


class Step(Frozen):
    """One attempt at a task."""

    task: str
    attempt: int
    """Counts from 0 on each visit."""
    failed: bool
    eval: str | None
    error: str | None
    printed: str | None
    input: Any
    """Like `output`, this is null unless the chain sets `debug`."""
    output: Any
    seconds: float
    """Working time of its calls, backoff included."""
    usage: Usage
    ended_at: datetime


class RunListing(Frozen):
    """A run as `runs` lists it."""

    id: str
    chain: str
    status: Status
    started_at: datetime
    ended_at: datetime | None


class RunRecord(RunListing):
    url: str | None
    """The run's page in the Temporal web UI, if the UI's address is known."""
    task: str | None
    """The task that is running, or the one at which the run failed."""
    notice: str | None
    """Why an unfinished run is not moving, such as a backoff or the lack of a worker."""
    output: Any
    """Plain JSON data; a conversation is an object with `messages`."""
    output_type: ValueType | None
    error: str | None
    error_kind: ErrorKind | None
    steps: tuple[Step, ...]
    prints: tuple[str, ...]
    warnings: tuple[str, ...]
    approvals: tuple[Any, ...]
    usage: Usage
