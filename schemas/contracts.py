"""The names and payloads that workflows, activities and clients exchange through Temporal.

All of it is recorded in workflow histories. So every field is small, and none is ever renamed or given a new default.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from . import limits
from .asks import OPENED, AnswerSignal, AskOutcome, AskRequest, AskResult, ClosedAsk, OpenAsk, RefusedAnswer, Vote
from .base import Frozen
from .budget import Budget, Limit, Usage
from .events import WaitState
from .plan import ActivityKind, CallSite
from .record import ErrorKind, Status, StatusChange
from .study import StudyState
from .values import Handle, ValueType

CHAIN_WORKFLOW = "ChainWorkflow"
SIMULATION_WORKFLOW = "TaskWorkflow"

BEGIN_RUN = "begin_run"
RUN_STEP = "run_step"
CALL_MODEL = "call_model"
CALL_TOOL = "call_tool"
CHECK_CALL = "check_call"
"""A local activity that runs a step unless it would call its tool, so that only a real call is shown as `call_tool`."""
REPORT_LOSSES = "report_losses"
REPORT_CANCEL = "report_cancel"
JUDGE_ANSWER = "judge_answer"
RECORD_ASK = "record_ask"
ANNOUNCE_ASK = "announce_ask"
KEEP_EVENTS = "keep_events"
WATCH_CHILDREN = "watch_children"

ATTEMPT_FAILED = "AttemptFailed"
"""The failure type whose detail is a `StepResult`. It is a failure so that the Temporal UI shows the call in red."""
RUN_FAILED = "RunFailed"
"""The failure type whose detail is a `Failure`. It ends the run: no retry and no `on_failure` applies."""
PROCESS_LOST = "ProcessLost"
"""The failure type for a child process that was killed from outside, which counts as a lost worker."""
WORKER_NOT_READY = "WorkerUnfit"
"""The failure type for a worker that lacks a credential or the store. Another worker may be able to do the step."""

MEMO_SUMMARY = "chainwright"
MEMO_REQUEST = "chainwright_request"
MEMO_CURRENT = "chainwright_current"
"""The memo key of a run that a client of this release has started. See `has_change` in `workflows/scheduling.py`."""
MEMO_SCOPE = "chainwright_scope"
"""The memo key for the caller's scope. A run without it belongs to the `network_scope` setting."""
MEMO_LABELS = "chainwright_labels"

CHAIN_ATTRIBUTE = "ChainwrightChain"
STATUS_ATTRIBUTE = "ChainwrightStatus"
WAITING_ATTRIBUTE = "ChainwrightWaitingFor"
LABELS_ATTRIBUTE = "ChainwrightLabels"
RUN_ATTRIBUTES = (CHAIN_ATTRIBUTE, STATUS_ATTRIBUTE, WAITING_ATTRIBUTE)
"""The search attributes that every run sets if the namespace has them all."""
SEARCH_ATTRIBUTES = dict.fromkeys(RUN_ATTRIBUTES, "Keyword") | {LABELS_ATTRIBUTE: "KeywordList"}

_UNRECORDED_ACTIVITIES: dict[str, ActivityKind] = {
    "route": "model",
    "extract": "model",
    "chat_completion": "chat",
    "execute_tool_calls": "tool_calls",
}
"""The `TaskOptions.activity` of each handler for histories that were recorded without that field."""


class Failure(Frozen):
    """The reason why a run ends without a result."""

    kind: ErrorKind
    message: str
    task: str | None = None
    limit: Limit | None = None
    """The part of the budget that was reached, if any."""


class RunRef(Frozen):
    """Identifies the run that an activity works for."""

    key: str
    """The prefix of the run's calls in the store. It stays the same across continue-as-new and a Reset."""
    store: str
    """The id of the store that holds the run's values."""
    pin: str
    """The digest of the `RunConfig`."""
    started: datetime
    lineage: str | None = None
    """Replaces `key` in idempotency keys, so that a restarted child workflow gives its tools the same ones."""
    called_from: CallSite | None = None
    settles: bool = False
    """In and below a branch or a run with undos: a cancel lets a side effect finish, or asks for its outcome."""
    owner: str | None = None
    """The id of the nearest run above this one that detaches its children. This run stops if that has ended."""


class StepInput(Frozen):
    """The input of a step: one attempt at a task, with its progress so far."""

    run: RunRef
    journal: str
    """The digest of the journal's newest entry."""
    task: str
    input: Handle
    number: int = 0
    """The number of this attempt, from 0 on each visit to the task."""
    partial: Handle | None = None
    """The input conversation with the tool results that earlier steps of this attempt added."""
    seconds: float = 0
    """The working time of this attempt's earlier steps, as `usage` is their usage."""
    usage: Usage = Usage()
    approval: AskResult | None = None
    """The result of the last approval or question about the current call or task."""
    resolution: AskResult | None = None
    """The operator's decision on the last failure, lost worker or unknown outcome."""
    child: str | None = None
    """The id of the simulation that the current call or task has run."""
    wait: WaitState | None = None
    """The progress of a `sleep` or a `wait`."""
    asks: int = 0
    """The number of asks that the run has opened. It makes the next one's id unique."""
    warnings: tuple[str, ...] = ()
    """The warnings collected in this attempt."""
    allowance: Budget = Budget()
    """The remaining budget."""
    ledger: str | None = None
    """The digest of the newest `MapDelta` of a `call` or a `map`. It is kept across the attempts of one visit."""
    running: tuple[str, ...] = ()
    """The ids of the child workflows that have not ended."""
    draining: bool = False
    """The workflow wants to continue as new, so the step records ended children and starts no more."""
    stopping: bool = False
    """The workflow has cancelled its children, so the step only records how they ended."""
    stored_only: bool = False
    """The run is cancelled, so the step does not run. It returns its result only if that is stored already."""
    settling: bool = False
    """The run is cancelled, so the step only finishes a side effect that has started."""
    continued_from: str | None = None
    """The Temporal run id of the execution that continued as this one, which may have stored this step's result."""
    calls: str | None = None
    """The digest of the `CallLog` of this attempt's earlier steps."""
    skipped: bool = False
    """The task's `if` is false, so the step only passes its input on."""

    @property
    def value(self) -> Handle:
        """The value that the step works on."""
        return self.partial or self.input

    @property
    def is_overridden(self) -> bool:
        """Whether an operator has decided the result of the whole attempt, so that no call is left to make."""
        return self.resolution is not None and self.resolution.kind != "unknown_outcome"

    def next(self, partial: Handle | None = None) -> "StepInput":
        """Return the next attempt. It has no approval, so a call that needs one is asked about again."""
        kept = {name: getattr(self, name) for name in ("run", "journal", "task", "input", "asks", "ledger")}
        return StepInput(**kept, number=self.number + 1, partial=partial)

    def pending_tool_call(self, activity: ActivityKind) -> str | None:
        """Return the tool of the model's call that the next step answers, if a task of this kind answers one."""
        if (calls := self.value.calls) is None:
            return None
        # A chat answers the calls that its input ends with, but not the rest of a batch that another task started.
        chat_answers = activity == "chat" and (calls.untouched or self.partial is not None)
        return calls.next if activity == "tool_calls" or chat_answers else None


class TaskOptions(Frozen):
    """The part of a task that the workflow needs to schedule its activities."""

    id: str
    handler: str
    tool: str | None = None
    """The label of the tool that the task calls, if it calls a fixed one."""
    timeout: float | None = None
    model_requests: int = 1
    activity: ActivityKind | None = None
    guarded: bool = False
    """The policy may deny one of the task's tool calls, or ask a person about it."""

    @property
    def activity_kind(self) -> ActivityKind:
        return self.activity or _UNRECORDED_ACTIVITIES.get(self.handler, "local")

    @property
    def uses_model(self) -> bool:
        return self.activity_kind in ("model", "chat")


class NextTask(Frozen):
    """The task that runs next, with its prepared input."""

    task: TaskOptions
    input: Handle
    warnings: tuple[str, ...] = ()
    """Warnings from preparing the input. They are recorded with the task's first attempt."""
    skipped: bool = False


class SimulationStart(Frozen):
    """The input of a simulation's workflow."""

    name: str
    order: str
    """The digest of the accepted request."""
    store: str
    key: str | None = None
    """The key for the simulation's calls. A chain sets it, so that after a Reset the new child finds them finished."""
    resumes: bool = False
    """This execution goes on with a study, whose state is in the summary in its memo."""


class ChildStart(Frozen):
    """A child workflow to start: a new one has `launch`, and a resumed one has `resume` and `budget`."""

    id: str
    label: str
    chain: str
    launch: str | None = None
    resume: str | None = None
    budget: Budget = Budget()
    detached: bool = False
    """The child goes on running when its parent continues as new."""


class ChildCommands(Frozen):
    """The child workflows to start or cancel, before the workflow waits for one of them to end."""

    starts: tuple[ChildStart, ...] = ()
    cancels: bool = False
    progress: str | None = None


@dataclass(frozen=True)
class Continue:
    """The attempt has more steps. `conversation` has the tool results so far."""

    conversation: Handle | None


@dataclass(frozen=True)
class Retry:
    """The attempt has failed, and the task gets another. `conversation` has the tool results that it keeps."""

    conversation: Handle | None = None


@dataclass(frozen=True)
class GoTo:
    """The task is over, and the run moves to another."""

    next: NextTask


@dataclass(frozen=True)
class Finish:
    """The run completes."""

    output: Handle | None


@dataclass(frozen=True)
class Fail:
    """The run ends without a result."""

    failure: Failure


@dataclass(frozen=True)
class WaitForAnswer:
    """A person has to answer. The step then runs again, with the answer in its input."""

    ask: AskRequest


@dataclass(frozen=True)
class RunChildren:
    """Child workflows have to run. The step runs again whenever one has ended."""

    commands: ChildCommands
    interrupted: Failure | None = None
    """For a run that is stopping: the side effects that its children were cancelled in."""


@dataclass(frozen=True)
class RunSimulation:
    """A simulation has to run as a child workflow. The step then runs again, with the child's id in its input."""

    start: SimulationStart


@dataclass(frozen=True)
class WaitUntil:
    """A time or an event has to come. The step runs again at that time, or as soon as the run is woken."""

    wait: WaitState


Wait = WaitForAnswer | WaitUntil | RunChildren | RunSimulation
Action = Continue | Retry | GoTo | Finish | Fail | Wait
"""What the workflow does after a step."""


class StepResult(Frozen):
    """The result of a step. `then` and the fields that go with it are the stored form of an `Action`."""

    then: Literal["continue", "ask", "wait", "simulate", "call", "retry", "move", "end", "fail"]
    journal: str | None = None
    """The digest of the journal's new entry. A step adds one exactly when it ends an attempt."""
    value: Handle | None = None
    next: NextTask | None = None
    ask: AskRequest | None = None
    wait: WaitState | None = None
    child: SimulationStart | None = None
    orders: ChildCommands | None = None
    ledger: str | None = None
    warnings: tuple[str, ...] = ()
    """The warnings of the whole attempt so far."""
    failure: Failure | None = None
    seconds: float = 0
    """The working time of this step alone, as `usage` is its usage."""
    usage: Usage = Usage()
    local_seconds: float = 0
    """For a local activity: how long it kept its workflow task open."""
    step: StepInput | None = None
    """For a tool call in a local activity: its input, which Temporal would not record."""
    calls: str | None = None
    """The digest of the attempt's `CallLog`, if the step made a call and the attempt is not over."""

    @classmethod
    def of(cls, action: Action, **fields: Any) -> "StepResult":
        """Return the result that carries this action."""
        match action:
            case Continue(conversation):
                return cls(then="continue", value=conversation, **fields)
            case Retry(conversation):
                return cls(then="retry", value=conversation, **fields)
            case GoTo(task):
                return cls(then="move", next=task, **fields)
            case Finish(output):
                return cls(then="end", value=output, **fields)
            case Fail(failure):
                return cls(then="fail", failure=failure, **fields)
            case WaitForAnswer(ask):
                return cls(then="ask", ask=ask, **fields)
            case WaitUntil(wait):
                return cls(then="wait", wait=wait, **fields)
            case RunChildren(commands, interrupted):
                return cls(then="call", orders=commands, failure=interrupted, **fields)
            case RunSimulation(start):
                return cls(then="simulate", child=start, **fields)

    @property
    def action(self) -> Action:
        if self.orders:
            return RunChildren(self.orders, self.failure)
        if self.then == "fail":
            # Only the report of a cancel can come without a failure.
            return Fail(self.failure or Failure(kind="stopped", message="the run was cancelled"))
        if self.ask:
            return WaitForAnswer(self.ask)
        if self.wait:
            return WaitUntil(self.wait)
        if self.child:
            return RunSimulation(self.child)
        if self.next:
            return GoTo(self.next)
        return {"retry": Retry, "end": Finish}.get(self.then, Continue)(self.value)


class RunLimits(Frozen):
    """The limits that the workflow enforces. They are fixed at the start of a run."""

    max_steps: int
    call_timeout: float
    history_events: int
    webhook: bool = False
    """New asks are announced, to the webhook or to people."""
    budget: Budget = Budget()
    labels_types: bool = False
    """A local activity's type holds its task. Temporal does not encrypt types, so an encrypted run's does not."""
    heartbeat_timeout: float = limits.HEARTBEAT_TIMEOUT_SECONDS
    undoes: bool = False
    """The plan has undos, and is not a branch, whose undos are its parent's."""


class Undoing(Frozen):
    """Why and where a run has stopped, while it runs its undos."""

    failure: Failure | None = None
    """`None` if the run was cancelled."""
    task: TaskOptions
    attempt: StepInput
    waiting: tuple[OpenAsk, ...] = ()


class WorkflowState(Frozen):
    """The state of a run between two steps. Continue-as-new passes on this and nothing else."""

    rules: RunLimits
    task: TaskOptions
    attempt: StepInput
    steps: int = 0
    """The number of finished attempts, which `max_steps` limits."""
    usage: Usage = Usage()
    waiting: tuple[OpenAsk, ...] = ()
    refusals: tuple[RefusedAnswer, ...] = ()
    decided: tuple[ClosedAsk, ...] = ()
    """The last few closed asks, for the Temporal UI. Only continue-as-new sets this."""
    warnings: tuple[str, ...] = ()
    """The run's first few warnings, which a parent workflow passes on."""
    reported: Usage = Usage()
    """The part of `usage` that the parent had already counted when it resumed this run."""
    undoing: Undoing | None = None
    children: tuple[str, ...] = ()
    """The ids of the detached children that were running when the workflow continued as new."""


class ResumePoint(Frozen):
    """The state from which a retry resumes a run that has ended. It is kept in the store."""

    position: WorkflowState
    rewind: str | None = None
    """If set, the retry repeats the last visit to the state's task, which started after this journal entry."""
    stopped_at: str | None = None
    """As in `JournalEntry`."""
    repeats: str | None = None
    """The side effects since that entry that were not undone."""


class RunRequest(Frozen):
    """The input of a chain's workflow. A client sets `launch`; a start from the web UI sets `chain` and `input`."""

    chain: str = Field(min_length=1, max_length=limits.CHAIN_NAME_CHARS)
    input: Any = ""
    input_type: ValueType | None = None
    vars: dict[str, str] = Field(default_factory=dict)
    budget: Budget = Budget()

    launch: str | None = None
    """The digest of the `StartRequest`."""
    store: str | None = None
    position: WorkflowState | None = None
    """Set by continue-as-new."""
    resume: str | None = None
    """The digest of a retry's `ResumePoint`."""
    published: bool = False
    """The client has set the memo and the search attributes, so the workflow need not set them as it starts."""


class StartInput(Frozen):
    """The input of a run's first activity."""

    request: RunRequest
    key: str
    started: datetime
    stored_only: bool = False
    """As in `StepInput`."""


class StartResult(Frozen):
    """The result of a run's first activity: the initial state, or the reason why the run cannot start."""

    position: WorkflowState | None = None
    failure: Failure | None = None
    journal: str | None = None
    searchable: bool = False
    """The namespace has our search attributes. Setting one that it lacks would fail every workflow task."""
    published: bool = False
    """A copy of the request's field. In histories that were recorded without it, the workflow publishes."""


class ChildIds(Frozen):
    """The input and the result of the activity that finds out which detached children have ended."""

    ids: tuple[str, ...]


class AnswerCheck(Frozen):
    """An answer that has passed the checks that need no store, as the input of the activity that makes the rest."""

    run: RunRef
    ask: OpenAsk
    signal: AnswerSignal
    ordinal: int
    """The signal's index among this execution's `answer` signals."""


class AnswerCheckResult(Frozen):
    """The reason why an answer is refused, or else its vote. For an edit, `outcome` is how it closes the ask."""

    refusal: str | None = None
    vote: Vote | None = None
    outcome: AskOutcome | None = None
    note: str = ""


class RecordAskInput(Frozen):
    """The input of the activity that adds a closed ask to the journal."""

    run: RunRef
    journal: str
    ask: ClosedAsk


class WebhookInput(Frozen):
    """The input of the activity that tells the webhook and people about an event of an ask."""

    chain: str
    ask: OpenAsk
    event: str = OPENED
    at: datetime | None = None
    key: str | None = None
    """The run's key, under which the store remembers who has been told."""


LABELLED_INPUTS: dict[str, type[Frozen]] = {
    **dict.fromkeys((RUN_STEP, CALL_TOOL, CHECK_CALL), StepInput),
    JUDGE_ANSWER: AnswerCheck,
    RECORD_ASK: RecordAskInput,
}
"""The local activities whose type may be their name, a space and a label, as the Timeline shows only the type."""


class KeepEventsInput(Frozen):
    """The input of the activity that puts a run's `event` signals in the store."""

    run: RunRef
    after: int = 0
    """The id of the last history event that has been read."""


class KeepEventsResult(Frozen):
    """How far the history has been read, and why any of its signals were refused."""

    last: int
    refusals: tuple[str, ...] = ()


class SimulationProgress(Frozen):
    """The part of a run's summary that only a simulation has."""

    order: str
    timeline: tuple[StatusChange, ...]
    results: tuple[str, ...] = ()
    """The digest of each round's `Result`."""
    reported: int | None = None
    """The index of the result whose outputs the simulation reports."""
    seconds: float = 0
    study: StudyState | None = None
    """Set once a study has its first approvals. Its only result is that of the trial on which its answer rests."""


class RunSummary(Frozen):
    """The workflow's result. It is also kept in the memo, so that clients can read a run without a worker."""

    chain: str
    store: str
    status: Status
    started: datetime | None = None
    """The start of the run's first execution."""
    journal: str | None = None
    task: str | None = None
    output: Handle | None = None
    failure: Failure | None = None
    usage: Usage = Usage()
    waiting: tuple[OpenAsk, ...] = ()
    refusals: tuple[RefusedAnswer, ...] = ()
    """The last few answers and events that were refused."""
    wait: WaitState | None = None
    """What a `WAITING` run is waiting for."""
    child: str | None = None
    """The id of the simulation that a chain is waiting for."""
    simulation: SimulationProgress | None = None
    pin: str | None = None
    """The digest of a chain's `RunConfig`."""
    parent: str | None = None
    """The id of the parent workflow."""
    progress: str | None = None
    adopted: tuple[str, ...] = ()
    """The ids of running children that an earlier execution started, which Temporal does not list as this one's."""
    position: WorkflowState | None = None
    """The state in which a chain ended."""
    resume: str | None = None
    """For a retry that has not started yet: the digest of its `ResumePoint`."""
    warnings: tuple[str, ...] = ()
    """A copy of the state's field, as is `reported`."""
    reported: Usage = Usage()
    calls: str | None = None
    """The digest of the `CallLog` of the attempt that the journal does not have yet."""

    @property
    def was_terminated(self) -> bool:
        """Whether Temporal ended the run, which then could not publish its last state."""
        return self.failure is not None and self.failure.kind == "stopped"
