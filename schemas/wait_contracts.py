"""The payloads of the activities that serve a waiting run: for its asks, its events and its detached children.

The rules of `contracts.py` hold here too.
"""

from datetime import datetime

from .asks import OPENED, AnswerSignal, AskOutcome, ClosedAsk, OpenAsk, Vote
from .base import Frozen
from .contracts import CALL_TOOL, CHECK_CALL, JUDGE_ANSWER, RECORD_ASK, RUN_STEP, RunRef, StepInput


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
