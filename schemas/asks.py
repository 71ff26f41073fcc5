"""Asks: the approvals, questions and operator decisions that a run waits for. All kinds share one mechanism."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import ConfigDict, Field

from . import limits
from .base import Frozen
from .plan import ApprovalRules
from .text import approver_key
from .values import Handle

SIGNAL = "answer"
ATTESTED_NONCE = "attested-"
"""The prefix of an authenticated answer's nonce. It proves nothing, and only says that the store may have proof."""
UNNAMED = "unnamed"
"""The name on record for an answer that gave none. It is nobody's name, so it satisfies no rule that needs one."""
OPENED = "opened"
"""An event of an ask that people are told about. The others are `ESCALATED`, `reminder-1`, `reminder-2` and so on."""
ESCALATED = "escalated"

AskKind = Literal["approval", "question", "unknown_outcome", "failure", "lost_worker", "repeat"]
AnswerAction = Literal["approve", "reject", "answer", "retry", "done", "fail"]
AskOutcome = Literal[
    "approved", "rejected", "edited", "denied", "answered", "retried", "done", "failed", "expired", "cancelled"
]

_RESOLUTIONS: tuple[AnswerAction, ...] = ("retry", "done", "fail")
ACTIONS: dict[AskKind, tuple[AnswerAction, ...]] = {
    "approval": ("approve", "reject"),
    "question": ("answer",),
    "unknown_outcome": _RESOLUTIONS,
    "failure": _RESOLUTIONS,
    "lost_worker": _RESOLUTIONS,
    "repeat": _RESOLUTIONS,
}
TITLES: dict[AskKind, str] = {
    "approval": "Waiting for approval",
    "question": "Waiting for an answer",
    "unknown_outcome": "Outcome unknown",
    "failure": "Paused on a failure",
    "lost_worker": "A call keeps losing its worker",
    "repeat": "A retry would repeat a side effect",
}
OUTCOMES: dict[AnswerAction, AskOutcome] = {
    "approve": "approved",
    "reject": "rejected",
    "answer": "answered",
    "retry": "retried",
    "done": "done",
    "fail": "failed",
}


class AnswerSignal(Frozen):
    """The payload of the `answer` signal. It is public: `docs/guides/approvals.md` describes it."""

    # A misspelt `value` would otherwise approve the arguments that its sender meant to change.
    model_config = ConfigDict(extra="forbid", strict=True)

    ask: str = Field(max_length=limits.NAME_CHARS)
    action: AnswerAction
    by: str = Field(default="", max_length=limits.NAME_CHARS)
    reason: str = Field(default="", max_length=limits.REASON_CHARS)
    value: Any = None
    digest: str = Field(default="", max_length=limits.NAME_CHARS)
    nonce: str = Field(default="", max_length=limits.NAME_CHARS)
    """Lets a sender find its own answer in the run's record."""

    @property
    def claims_attestation(self) -> bool:
        return self.nonce.startswith(ATTESTED_NONCE)


class Preview(Frozen):
    """JSON that is short enough for a workflow to hold and the Temporal UI to show."""

    text: str
    omits: Literal["values", "names"] | None = None
    """Whether long values were shortened, or even the names of some arguments left out."""


class Vote(Frozen):
    """An answer that counted."""

    action: AnswerAction
    by: str = ""
    reason: str = ""
    value: Handle | None = None
    at: datetime
    """When the server recorded it."""
    sender: str = ""
    """The identity that the sending Temporal client gave. Like `by`, it is not verified."""
    authenticated: bool = False
    nonce: str = ""
    preview: Preview | None = None
    """A preview of `value`."""
    escalated: bool = False
    """This is an edit of an escalated ask under the same rules, so an ask about the edit starts as escalated."""


class RefusedAnswer(Frozen):
    """An answer that changed nothing, and why."""

    ask: str = ""
    by: str = ""
    why: str
    nonce: str = ""
    at: datetime | None = None
    outdated: bool = False
    """An ask has opened, closed or got a vote since."""


class AskDetail(Frozen):
    """The full content of an ask. It may be large, so it is kept in the store."""

    question: str
    arguments: Handle | None = None
    provider: str | None = None
    """This and `tool` are set for a tool call, whose edits the policy checks."""
    tool: str = ""
    fixed_args: dict[str, str] = Field(default_factory=dict)
    value_schema: dict[str, Any] | None = None
    """The schema that an edit, an answer or an operator's result must fit."""


class NoAnswer(Frozen):
    """Why a side effect that had started gave no answer. It is the call's error if an operator declares it failed."""

    message: str
    timed_out: bool = False


class AskRequest(Frozen):
    """The part of an ask that the workflow holds and the Temporal UI shows."""

    id: str
    kind: AskKind
    task: str
    tool: str | None = None
    question: str
    preview: str = ""
    """The start of the arguments, in asks that were opened without the field `arguments`."""
    detail: str
    """The digest of the `AskDetail`."""
    digest: str
    """A short digest of the content, which an answer can quote to confirm what it approves."""
    gate: ApprovalRules = ApprovalRules()
    edit: Handle | None = None
    """The edit of an earlier ask that this one is about."""
    votes: tuple[Vote, ...] = ()
    takes_value: bool = True
    """False where there is nothing to edit and no result to give."""
    starts: int = 0
    """For an unknown outcome: how often the call had been started."""
    cause: NoAnswer | None = None
    arguments: Preview | None = None
    fixed_args: Preview | None = None
    answer_schema: Preview | None = None
    labels_types: bool = False
    """As in `RunLimits`."""

    @property
    def actions(self) -> tuple[AnswerAction, ...]:
        return tuple(action for action in ACTIONS[self.kind] if self.takes_value or action != "done")


class OpenAsk(Frozen):
    """An ask that is waiting for answers."""

    request: AskRequest
    opened_at: datetime
    expires_at: datetime | None = None
    votes: tuple[Vote, ...] = ()
    announced: bool = False
    """The delivery of the event `OPENED` has ended, as `delivered` says of the other events."""
    delivered: tuple[str, ...] = ()
    undelivered: dict[str, str] = Field(default_factory=dict)
    """Why the delivery of an event has failed so far."""
    reminders: int = 0
    """How many of the times in `remind` have passed."""
    added: tuple[str, ...] = ()
    """The people whom the ask was escalated to. Its request's rules have them too."""

    @property
    def escalates_at(self) -> datetime | None:
        escalation = self.request.gate.escalate
        return escalation and self.opened_at + timedelta(seconds=escalation.after)

    @property
    def reminder_times(self) -> list[datetime]:
        return [self.opened_at + timedelta(seconds=seconds) for seconds in self.request.gate.remind]

    @property
    def next_time(self) -> datetime | None:
        """The time of the next reminder, the escalation or the expiry, whichever is first."""
        times = (*self.reminder_times[self.reminders :], self.escalates_at, self.expires_at)
        return min(filter(None, times), default=None)

    @property
    def events_to_announce(self) -> list[str]:
        """The events whose delivery has not ended. Of several reminders that came due together, that is the last."""
        due = {OPENED: not self.announced, f"reminder-{self.reminders}": self.reminders, ESCALATED: self.added}
        return [event for event in due if due[event] and event not in self.delivered]

    @property
    def delivery_problem(self) -> str:
        return "\n".join(f"{event}: {why}" for event, why in self.undelivered.items())

    def as_of(self, moment: datetime | None) -> "OpenAsk":
        """Return the ask with the approvers that it has at this time, which may be after its escalation."""
        rules, due = self.request.gate, self.escalates_at
        if rules.escalate is None or due is None or moment is None or moment < due:
            return self
        return self.replace(request=self.request.replace(gate=rules.escalated()), added=rules.escalate.add)


class ClosedAsk(Frozen):
    """An ask with its outcome, as the journal records it."""

    ask: OpenAsk
    outcome: AskOutcome
    note: str = ""
    """The policy's reason for its decision on an edit."""
    at: datetime


class AskResult(Frozen):
    """The part of a closed ask that the next step gets."""

    kind: AskKind
    outcome: AskOutcome
    value: Handle | None = None
    vote: Vote | None = None
    """The vote that closed the ask."""
    note: str = ""
    starts: int = 0
    cause: NoAnswer | None = None


def inbox_link(serve_url: str | None, ask_id: str) -> str | None:
    """Return the address of an ask's page in the inbox, if that of `serve` is known."""
    return serve_url and f"{serve_url.rstrip('/')}/inbox/asks/{ask_id}"


def approver_problem(rules: ApprovalRules, by: str, *, authenticated: bool = False) -> str | None:
    """Return the reason why these rules do not let this person answer, if they do not."""
    if rules.authenticated and not authenticated:
        return "this ask counts only authenticated answers: give yours to the HTTP API, with a token"
    if (rules.approvers or rules.quorum > 1 or rules.excluded) and approver_key(by) in ("", UNNAMED):
        return 'this ask needs to know who answers: give a name in "by"'
    if rules.excluded is not None and approver_key(by) == approver_key(rules.excluded):
        return f"{by} submitted this task, so someone else must answer"
    if rules.approvers and approver_key(by) not in map(approver_key, rules.approvers):
        return f"{by} is not one of this ask's approvers"
    return None


def answer_problem(
    waiting: Sequence[OpenAsk], signal: AnswerSignal, *, authenticated: bool = False, at: datetime | None = None
) -> str | None:
    """Return the reason why an answer at this time fits no open ask, if that can be told without the store."""
    requests = {ask.request.id: ask.as_of(at).request for ask in waiting}
    if (request := requests.get(signal.ask)) is None:
        return f'the ask "{signal.ask}" is over or unknown; open now: {", ".join(requests) or "none"}'
    if signal.action not in request.actions:
        return f'this ask takes the action {" or ".join(request.actions)}, not "{signal.action}"'
    if signal.digest and signal.digest != request.digest:
        return f"the digest {signal.digest} is not that of what is being asked, which is {request.digest}"
    if signal.value is not None and signal.action not in ("approve", "answer", "done"):
        return f'the action "{signal.action}" takes no value'
    if signal.value is not None and not request.takes_value:
        return "this ask cannot be edited; approve it as it is, or reject it and start again with other inputs"
    if signal.value is None and signal.action == "answer":
        return 'the answer is missing: give it in "value"'
    return approver_problem(request.gate, signal.by, authenticated=authenticated)
