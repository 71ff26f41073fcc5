"""The run record: the public view of a run, which the client returns and `--json` prints."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from .asks import AnswerAction, AskKind, AskOutcome
from .base import Frozen
from .budget import Usage
from .events import Wait
from .values import ValueType

ErrorKind = Literal[
    "setup",
    "task",
    "chain",
    "step_limit",
    "store",
    "stopped",
    "internal",
    "blocked",
    "budget",
    "verification",
    "unreachable",
    "outcome_unknown",
    "evaluation",
]


class Status(StrEnum):
    """A run's status. A chain is only executing, waiting or finished; the other statuses are a simulation task's."""

    RECEIVED = "RECEIVED"
    AUTHORIZED = "AUTHORIZED"
    DISCOVERING_RESOURCES = "DISCOVERING_RESOURCES"
    PLANNING = "PLANNING"
    EXECUTING = "EXECUTING"
    VALIDATING = "VALIDATING"
    WAITING_APPROVAL = "WAITING_APPROVAL"
    """Waiting for the answer to an ask of any kind."""
    WAITING = "WAITING"
    """In a `sleep` or a `wait`."""
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    BLOCKED = "BLOCKED"
    CANCELLED = "CANCELLED"

    @property
    def finished(self) -> bool:
        return self in (Status.COMPLETED, Status.FAILED, Status.BLOCKED, Status.CANCELLED)


class StatusChange(Frozen):
    """An entry in a simulation task's timeline."""

    status: Status
    at: datetime
    reason: str


class Step(Frozen):
    """One attempt at a chain's task, or one stage of a simulation's round."""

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
    """The time that its calls took, including backoff."""
    usage: Usage
    ended_at: datetime
    child: str | None
    """The id of the child workflow that it called, or of the simulation task that it ran last, if any."""
    warnings: tuple[str, ...] = ()
    skipped: bool = False
    """The task's `if` was false, so it passed its input on."""


class Answer(Frozen):
    """An answer that the run accepted."""

    action: AnswerAction
    by: str
    authenticated: bool
    """False means that `by` is only what the sender claimed."""
    sender: str
    """The identity of the Temporal client that sent it."""
    reason: str
    value: Any
    """The edit, the answer or the result."""
    at: datetime
    """When the server recorded it."""


class Ask(Frozen):
    """A run's request for human input, open or closed."""

    id: str
    run_id: str
    chain: str
    kind: AskKind
    task: str
    tool: str | None
    question: str
    arguments: Any
    """The exact input of the tool or the task."""
    fixed_args: dict[str, str]
    """The task's `tools.args`, which the tool also receives and which an edit cannot change."""
    value_schema: dict[str, Any] | None
    digest: str
    actions: tuple[AnswerAction, ...]
    approvers: tuple[str, ...]
    quorum: int
    authenticated: bool
    opened_at: datetime
    expires_at: datetime | None
    answers: tuple[Answer, ...]
    outcome: AskOutcome | None
    """Null while the ask is open."""
    note: str
    closed_at: datetime | None
    editable: bool = False
    """Whether this is an approval whose arguments an approver may change."""
    escalated_to: tuple[str, ...] = ()
    undelivered: str = ""
    """Why notifications of this ask have failed, with a line for each."""


class Receipt(Frozen):
    """The result of sending an answer."""

    state: Literal["applied", "counted", "queued", "refused"]
    """In order: it closed the ask as intended, counts towards a quorum, waits for a worker, or had no effect."""
    message: str
    ask: Ask


class RunListing(Frozen):
    """A run as `runs` lists it."""

    id: str
    chain: str
    """The chain's id, or a simulation task's domain."""
    status: Status
    started_at: datetime
    ended_at: datetime | None
    waits: tuple[Wait, ...] = ()
    """The times and events that the run and its child workflows are waiting for."""
    labels: dict[str, str] = Field(default_factory=dict)


class RunRecord(RunListing):
    """Everything that is known about a run."""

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
    approvals: tuple[Ask, ...]
    """Every ask, oldest first."""
    refusals: tuple[str, ...]
    """The reasons for the last few refused answers and events."""
    usage: Usage
    envelope: dict[str, Any] | None
    """A simulation task's envelope."""
    progress: str | None = None
    """How far an unfinished `map` has come, such as `120 of 500 items`."""
    reply: str | None = None
    """A completed run's answer, to show to its user. It is never an instruction, reasoning or a tool's result."""
