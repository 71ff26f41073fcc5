"""The names of the workflows and activities, and what the workflow and a step send each other.

All of it is recorded in workflow histories. So every field is small, and none is ever renamed or given a new default.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from .asks import AskRequest, AskResult
from .base import Frozen
from .budget import Budget, Limit, Usage
from .events import WaitState
from .plan import ActivityKind, CallSite
from .record import ErrorKind
from .values import Handle

CHAIN_WORKFLOW = "ChainWorkflow"
SIMULATION_WORKFLOW = "TaskWorkflow"
RUN_CHAIN_WORKFLOW = "ChainwrightRunChain"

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
RENEW_CANCEL = "renew_cancel"

ATTEMPT_FAILED = "AttemptFailed"
"""The failure type whose detail is a `StepResult`. It is a failure so that the Temporal UI shows the call in red."""
RUN_FAILED = "RunFailed"
"""The failure type whose detail is a `Failure`. It ends the run: no retry and no `on_failure` applies."""
PROCESS_LOST = "ProcessLost"
"""The failure type for a child process that was killed from outside, which counts as a lost worker."""
WORKER_NOT_READY = "WorkerUnfit"
"""The failure type for a worker that lacks a credential or the store. Another worker may be able to do the step."""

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
    lasting: str | None = None
    """After a retry that went back over undos: the digest of the `LastingVisits`."""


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
    may_repeat: bool = False
    """An operator has allowed this visit to repeat the side effects of a `LastingVisit`."""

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
        kept = {
            name: getattr(self, name) for name in ("run", "journal", "task", "input", "asks", "ledger", "may_repeat")
        }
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
