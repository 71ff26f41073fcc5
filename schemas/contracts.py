"""What the workflow and its activities say to each other.

All of it is recorded in Temporal's history, so every field is small, and none is ever renamed or given a new default.
"""

from datetime import datetime
from typing import Literal

from .base import Frozen
from .plan import Handler
from .record import ErrorKind, Status
from .usage import Usage
from .values import Handle

BEGIN_RUN = "begin_run"
RUN_STEP = "run_step"
CALL_MODEL = "call_model"
CALL_TOOL = "call_tool"

ATTEMPT_FAILED = "AttemptFailed"
"""Failure type whose one detail is an `Outcome`. It is a failure so that Temporal's UI shows the call in red."""
RUN_FAILED = "RunFailed"
"""Failure type whose one detail is a `Failure`: no retry and no `on_failure` applies."""
WORKER_UNFIT = "WorkerUnfit"
"""Failure type: this worker cannot do the step (it lacks a credential or the store), but another may."""


class Failure(Frozen):
    """Why a run ends without a result."""

    kind: ErrorKind
    message: str
    task: str | None = None


class RunRef(Frozen):
    """Which run an activity works for."""

    key: str
    """Names the run's calls in the store. It outlives continue-as-new and Temporal's Reset."""
    store: str
    """The id of the store that holds the run's values."""
    pin: str
    """Digest of the `Pin`."""
    started: datetime


class Brief(Frozen):
    """As much of a task as the workflow needs to schedule it."""

    id: str
    handler: Handler
    tool: str | None = None
    timeout: float | None = None
    model_requests: int = 1


class Entrance(Frozen):
    """A task about to be visited, with its prepared input."""

    task: Brief
    input: Handle


class Attempt(Frozen):
    """The input of every activity but the first: one attempt at a task, as far as it has come."""

    run: RunRef
    journal: str
    task: str
    input: Handle
    number: int = 0
    partial: Handle | None = None
    """The input conversation with the tool results so far."""
    seconds: float = 0
    """Working time so far."""
    usage: Usage = Usage()

    @property
    def value(self) -> Handle:
        return self.partial or self.input


class Outcome(Frozen):
    """Where an activity leaves the run."""

    then: Literal["continue", "retry", "move", "end", "fail"]
    """Go on with this attempt; make the next attempt; visit `next`; complete with `value`; end with `failure`."""
    journal: str | None = None
    """The journal's new head, if it grew."""
    value: Handle | None = None
    next: Entrance | None = None
    failure: Failure | None = None
    seconds: float = 0
    usage: Usage = Usage()
    """Of this activity alone, as is `seconds`."""


class Rules(Frozen):
    """The limits that the workflow enforces, fixed at the start of a run."""

    max_steps: int
    call_timeout: float
    history_events: int


class Position(Frozen):
    """A run between two attempts: all that continue-as-new carries."""

    run: RunRef
    rules: Rules
    journal: str
    at: Entrance
    attempt: int = 0
    steps: int = 0
    usage: Usage = Usage()


class RunRequest(Frozen):
    """The workflow's input."""

    chain: str
    launch: str
    """Digest of the `Launch`."""
    store: str
    position: Position | None = None


class Beginning(Frozen):
    """The input of the first activity."""

    request: RunRequest
    key: str
    started: datetime


class Begun(Frozen):
    """The first activity's result: a position to start from, or why there is none."""

    position: Position | None = None
    failure: Failure | None = None
    journal: str | None = None
    searchable: bool = False
    """The namespace has our search attributes. Setting one that it lacks would wedge the workflow."""


class Summary(Frozen):
    """The workflow's result, and its memo."""

    chain: str
    store: str
    status: Status
    started: datetime | None = None
    """Of the run's first execution."""
    journal: str | None = None
    output: Handle | None = None
    failure: Failure | None = None
    usage: Usage = Usage()
