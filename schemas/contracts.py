"""What the workflow and its activities say to each other.

All of it is recorded in Temporal's history, so every field is small, and none is ever renamed or given a new default.
"""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from . import limits
from .asks import AskOutcome, ClosedAsk, OpenAsk, Refusal, Request, Settlement, Signal, Vote
from .base import Frozen
from .budget import Budget, Limit
from .plan import CallSite, Handler
from .record import ErrorKind, Status, StatusChange
from .usage import Usage
from .values import Handle, ValueType

BEGIN_RUN = "begin_run"
RUN_STEP = "run_step"
CALL_MODEL = "call_model"
CALL_TOOL = "call_tool"
REPORT_LOSSES = "report_losses"
REPORT_CANCEL = "report_cancel"
JUDGE_ANSWER = "judge_answer"
RECORD_ASK = "record_ask"
ANNOUNCE_ASK = "announce_ask"

ATTEMPT_FAILED = "AttemptFailed"
"""Failure type whose one detail is an `Outcome`. It is a failure so that Temporal's UI shows the call in red."""
RUN_FAILED = "RunFailed"
"""Failure type whose one detail is a `Failure`: no retry and no `on_failure` applies."""
PROCESS_LOST = "ProcessLost"
"""Failure type: the child process that did the work was killed from outside, which counts as a lost worker."""
WORKER_UNFIT = "WorkerUnfit"
"""Failure type: this worker cannot do the step (it lacks a credential or the store), but another may."""


class Failure(Frozen):
    """Why a run ends without a result."""

    kind: ErrorKind
    message: str
    task: str | None = None
    limit: Limit | None = None
    """Which part of the budget was reached."""


class RunRef(Frozen):
    """Which run an activity works for."""

    key: str
    """Names the run's calls in the store. It outlives continue-as-new and Temporal's Reset."""
    store: str
    """The id of the store that holds the run's values."""
    pin: str
    """Digest of the `Pin`."""
    started: datetime
    lineage: str | None = None
    """Stands in for `key` in idempotency keys, so that a callee which is run again shows its tools the same ones."""
    called_from: CallSite | None = None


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
    warnings: tuple[str, ...] = ()
    """What was done to the input. They go on the record of the task's first attempt."""


class TaskStart(Frozen):
    """The input of a simulation task's workflow."""

    name: str
    order: str
    """Digest of the `Order`."""
    store: str
    key: str | None = None
    """A chain gives its child the key for its calls, so that the child of a Reset chain finds them made."""


class Attempt(Frozen):
    """The input of a step's activities: one attempt at a task, as far as it has come."""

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
    approval: Settlement | None = None
    """How the latest approval or question of the present call or task ended."""
    resolution: Settlement | None = None
    """What an operator said of its latest trouble."""
    child: str | None = None
    """The id of the simulation task that the present call or task has run."""
    asks: int = 0
    """How many the run has had. It makes the next one's id unique."""
    warnings: tuple[str, ...] = ()
    """So far."""
    allowance: Budget = Budget()
    """What is left of the budget."""
    ledger: str | None = None
    """The items of a `call` or a `map`, and what has become of them. It outlives the attempt, but not the visit."""
    running: tuple[str, ...] = ()
    """The ids of the callees that have not ended."""
    draining: bool = False
    """Callees that have ended are put on record, and nothing else is done: the workflow is to continue as new."""
    stopping: bool = False
    """Likewise, because the workflow has cancelled the callees itself."""

    @property
    def value(self) -> Handle:
        return self.partial or self.input

    def next(self, partial: Handle | None = None) -> "Attempt":
        """It has no approval, so a call that needs one is asked about again."""
        kept = {name: getattr(self, name) for name in ("run", "journal", "task", "input", "asks", "ledger")}
        return Attempt(**kept, number=self.number + 1, partial=partial)


class CalleeStart(Frozen):
    id: str
    label: str
    chain: str
    launch: str | None = None
    resume: str | None = None
    budget: Budget = Budget()
    """For one that is resumed."""


class Orders(Frozen):
    """What to do about the callees of a `call` or a `map`, before waiting for one of them to end."""

    starts: tuple[CalleeStart, ...] = ()
    cancels: bool = False
    progress: str | None = None


class Outcome(Frozen):
    """Where an activity leaves the run."""

    then: Literal["continue", "ask", "simulate", "call", "retry", "move", "end", "fail"]
    """Go on; open `ask`; run `child`; follow `orders`; try again; visit `next`; end with `value`, or `failure`."""
    journal: str | None = None
    """The journal's new head, if it grew."""
    value: Handle | None = None
    next: Entrance | None = None
    ask: Request | None = None
    child: TaskStart | None = None
    orders: Orders | None = None
    ledger: str | None = None
    warnings: tuple[str, ...] = ()
    """Of the attempt so far."""
    failure: Failure | None = None
    seconds: float = 0
    usage: Usage = Usage()
    """Of this activity alone, as is `seconds`."""


class Rules(Frozen):
    """The limits that the workflow enforces, fixed at the start of a run."""

    max_steps: int
    call_timeout: float
    history_events: int
    webhook: bool = False
    budget: Budget = Budget()


class Position(Frozen):
    """A run between two activities: all that continue-as-new carries."""

    rules: Rules
    task: Brief
    attempt: Attempt
    steps: int = 0
    usage: Usage = Usage()
    waiting: tuple[OpenAsk, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    warnings: tuple[str, ...] = ()
    """The run's first few, for its parent to pass on."""
    reported: Usage = Usage()
    """The part of `usage` that the parent had counted when it resumed this run."""


class Resumption(Frozen):
    """Where a run that has ended is to go on. It lives in the store."""

    position: Position
    rewind: str | None = None
    """With this, the position names a task whose last visit began at this entry, and is taken up again."""


class RunRequest(Frozen):
    """The workflow's input. The client gives a `launch`; someone in the Temporal UI gives a chain's name and input."""

    chain: str = Field(min_length=1, max_length=limits.CHAIN_NAME_CHARS)
    input: Any = ""
    input_type: ValueType | None = None
    vars: dict[str, str] = Field(default_factory=dict)
    budget: Budget = Budget()

    launch: str | None = None
    """Digest of the `Launch`."""
    store: str | None = None
    position: Position | None = None
    resume: str | None = None
    """Digest of the `Resumption`."""
    published: bool = False
    """The start has set the memo, and the search attributes if there are any, so the run need not as it begins."""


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
    published: bool = False
    """As in the request. An earlier release's worker leaves it out, and its history has the run publish."""


class Judging(Frozen):
    """An answer that has passed the checks that need no store."""

    run: RunRef
    ask: OpenAsk
    signal: Signal
    ordinal: int
    """Its place among this execution's `answer` signals, from 0."""


class Judgement(Frozen):
    """A refusal, or a vote. An edit also brings the outcome that it leads to."""

    refusal: str | None = None
    vote: Vote | None = None
    outcome: AskOutcome | None = None
    note: str = ""


class Closing(Frozen):
    run: RunRef
    journal: str
    ask: ClosedAsk


class Announcement(Frozen):
    chain: str
    ask: OpenAsk


class TaskProgress(Frozen):
    order: str
    timeline: tuple[StatusChange, ...]
    results: tuple[str, ...] = ()
    """The digest of each round's `Result`."""
    reported: int | None = None
    """The index of the one whose outputs the task gives."""
    seconds: float = 0


class Summary(Frozen):
    """The workflow's result, and its memo."""

    chain: str
    store: str
    status: Status
    started: datetime | None = None
    """Of the run's first execution."""
    journal: str | None = None
    task: str | None = None
    output: Handle | None = None
    failure: Failure | None = None
    usage: Usage = Usage()
    waiting: tuple[OpenAsk, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    """The latest few."""
    child: str | None = None
    """The simulation task that a chain is waiting for."""
    simulation: TaskProgress | None = None
    pin: str | None = None
    """Digest of a chain's `Pin`."""
    parent: str | None = None
    """The id of the run whose `call` or `map` this is."""
    progress: str | None = None
    position: Position | None = None
    """Where a chain stood when it ended."""
    resume: str | None = None
    """In its place, for a retry that has not begun: digest of the `Resumption`."""
    warnings: tuple[str, ...] = ()
    reported: Usage = Usage()
    """These two are as in `Position`."""
