"""Questions to people, as the engine holds them. One gate serves every kind."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict, Field

from . import limits
from .base import Frozen
from .plan import Gate
from .text import same_person
from .values import Handle

SIGNAL = "answer"
ATTESTED_NONCE = "attested-"
"""How the nonce of an authenticated answer begins. It proves nothing, and only says that the store may have proof."""

AskKind = Literal["approval", "question", "unknown_outcome", "failure", "lost_worker"]
Action = Literal["approve", "reject", "answer", "retry", "done", "fail"]
AskOutcome = Literal[
    "approved", "rejected", "edited", "denied", "answered", "retried", "done", "failed", "expired", "cancelled"
]

_RESOLUTIONS: tuple[Action, ...] = ("retry", "done", "fail")
ACTIONS: dict[AskKind, tuple[Action, ...]] = {
    "approval": ("approve", "reject"),
    "question": ("answer",),
    "unknown_outcome": _RESOLUTIONS,
    "failure": _RESOLUTIONS,
    "lost_worker": _RESOLUTIONS,
}
OUTCOMES: dict[Action, AskOutcome] = {
    "approve": "approved",
    "reject": "rejected",
    "answer": "answered",
    "retry": "retried",
    "done": "done",
    "fail": "failed",
}


class Signal(Frozen):
    """The payload of the `answer` signal. It is public: `docs/guides/approvals.md` describes it."""

    # A misspelt `value` would otherwise approve the arguments that its sender meant to change.
    model_config = ConfigDict(extra="forbid", strict=True)

    ask: str = Field(max_length=limits.NAME_CHARS)
    action: Action
    by: str = Field(default="", max_length=limits.NAME_CHARS)
    reason: str = Field(default="", max_length=limits.REASON_CHARS)
    value: Any = None
    digest: str = Field(default="", max_length=limits.NAME_CHARS)
    nonce: str = Field(default="", max_length=limits.NAME_CHARS)
    """Lets a sender find its own answer in the run's record."""

    @property
    def claims_attestation(self) -> bool:
        return self.nonce.startswith(ATTESTED_NONCE)


class Vote(Frozen):
    """An answer that counted."""

    action: Action
    by: str = ""
    reason: str = ""
    value: Handle | None = None
    at: datetime
    """When the server recorded it."""
    sender: str = ""
    """The identity that the sending Temporal client gave. Like `by`, it is a claim."""
    authenticated: bool = False
    nonce: str = ""


class Refusal(Frozen):
    """An answer that changed nothing, and why."""

    ask: str = ""
    by: str = ""
    why: str
    nonce: str = ""


class AskDetail(Frozen):
    """The whole of what is asked. It may be large, so it lives in the store."""

    question: str
    arguments: Handle | None = None
    provider: str | None = None
    """With `tool`, set when a policy has a say in an edit."""
    tool: str = ""
    fixed_args: dict[str, str] = Field(default_factory=dict)
    value_schema: dict[str, Any] | None = None
    """What an edit, an answer or a given result must satisfy."""


class NoAnswer(Frozen):
    """Why a side effect that had started gave no answer. It is the call's error if an operator declares it failed."""

    message: str
    timed_out: bool = False


class Request(Frozen):
    """An ask, as far as the workflow and the Temporal UI see it."""

    id: str
    kind: AskKind
    task: str
    tool: str | None = None
    question: str
    preview: str = ""
    """The arguments as JSON. Like `question`, cut to a few lines."""
    detail: str
    """Digest of the `AskDetail`."""
    digest: str
    """Of what is asked, for people to quote."""
    gate: Gate = Gate()
    edit: Handle | None = None
    """The edit of an earlier ask that this one is about."""
    votes: tuple[Vote, ...] = ()
    takes_value: bool = True
    """False where there is nothing to edit and no result to give."""
    starts: int = 0
    """For an unknown outcome: how often the call had been started."""
    cause: NoAnswer | None = None

    @property
    def actions(self) -> tuple[Action, ...]:
        return tuple(action for action in ACTIONS[self.kind] if self.takes_value or action != "done")


class OpenAsk(Frozen):
    request: Request
    opened_at: datetime
    expires_at: datetime | None = None
    votes: tuple[Vote, ...] = ()
    announced: bool = False


class ClosedAsk(Frozen):
    ask: OpenAsk
    outcome: AskOutcome
    note: str = ""
    """What the policy said of an edit."""
    at: datetime


class Settlement(Frozen):
    """What an activity needs to know of a closed ask."""

    kind: AskKind
    outcome: AskOutcome
    value: Handle | None = None
    vote: Vote | None = None
    """The one that closed it."""
    note: str = ""
    starts: int = 0
    cause: NoAnswer | None = None


def why_not(gate: Gate, by: str, *, authenticated: bool = False) -> str | None:
    """Why this person's answer cannot count at this gate, if it cannot."""
    if gate.authenticated and not authenticated:
        return "this ask counts only authenticated answers: give yours to the HTTP API, with a token"
    if (gate.approvers or gate.quorum > 1 or gate.excluded) and not same_person(by):
        return 'this ask needs to know who answers: give a name in "by"'
    if gate.excluded is not None and same_person(by) == same_person(gate.excluded):
        return f"{by} submitted this task, so someone else must answer"
    if gate.approvers and same_person(by) not in map(same_person, gate.approvers):
        return f"{by} is not one of this ask's approvers"
    return None


def why_unfit(waiting: Sequence[OpenAsk], signal: Signal, *, authenticated: bool = False) -> str | None:
    """Why this answer cannot count for any of the open asks, as far as that can be told without the store."""
    requests = {ask.request.id: ask.request for ask in waiting}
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
    return why_not(request.gate, signal.by, authenticated=authenticated)
