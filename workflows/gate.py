"""The one gate through which a run asks people anything.

The signal handler only files what arrives. Answers are taken up one at a time, in the order that the server recorded
them, so the first outcome wins; one that cannot count is refused with a reason and changes nothing else.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from ..schemas import limits
from ..schemas.asks import (
    OUTCOMES,
    SIGNAL,
    AskOutcome,
    ClosedAsk,
    OpenAsk,
    Refusal,
    Request,
    Signal,
    Vote,
    why_unfit,
)
from ..schemas.contracts import ANNOUNCE_ASK, JUDGE_ANSWER, Announcement, Judgement, Judging, RunRef
from ..schemas.text import clip, same_person
from .scheduling import Job, perform, stop_if_cancelled

_KEPT_REFUSALS = 10
_WHY_CHARS = 500
_SHORTEST_TIMER = timedelta(milliseconds=1)
_WEBHOOK_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=4, maximum_attempts=7)


@dataclass(frozen=True)
class _Letter:
    ordinal: int
    content: Signal | str
    """The payload, or what is wrong with it."""


class AskGate:
    def __init__(self, changed: Callable[[], object]) -> None:
        self.waiting: tuple[OpenAsk, ...] = ()
        self.refusals: tuple[Refusal, ...] = ()
        self._changed = changed
        self._inbox: deque[_Letter] = deque()
        self._received = 0
        self._announcing: set[str] = set()

    def receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        """The handler of every signal. It never raises."""
        self._inbox.append(_Letter(self._received, _read(name, payloads)))
        self._received += name == SIGNAL

    @property
    def has_mail(self) -> bool:
        return bool(self._inbox)

    def open(self, request: Request) -> None:
        now, seconds = workflow.now(), request.gate.expires
        deadline = None if seconds is None else now + timedelta(seconds=seconds)
        self.waiting += (OpenAsk(request=request, opened_at=now, expires_at=deadline, votes=request.votes),)

    def forget(self, ask_id: str) -> None:
        """Once a closed ask is on record."""
        self.waiting = tuple(ask for ask in self.waiting if ask.request.id != ask_id)

    def refuse_strays(self) -> None:
        """While no ask is open."""
        if self._inbox:
            self.refuse_unread()
            self._changed()

    def refuse_unread(self) -> None:
        """Refuse every signal that has not been read, so that none vanishes when the run moves on or ends."""
        while self._inbox:
            content = self._inbox.popleft().content
            self._refuse(content, content if isinstance(content, str) else why_unfit((), content) or "")

    def announce(self, chain: str) -> None:
        """Tell the webhook of the open asks, without waiting for it or minding a failure."""
        for ask in self.waiting:
            if not ask.announced and ask.request.id not in self._announcing:
                self._announcing.add(ask.request.id)
                self._announce(chain, ask)

    def _announce(self, chain: str, ask: OpenAsk) -> None:
        def sent(handle: asyncio.Future[None]) -> None:
            if not handle.cancelled():
                handle.exception()
            self._update(ask.request.id, announced=True)

        workflow.start_activity(
            ANNOUNCE_ASK,
            Announcement(chain=chain, ask=ask),
            summary=f"webhook for {ask.request.id}",
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=_WEBHOOK_RETRIES,
        ).add_done_callback(sent)

    async def wait(self, run: RunRef, must_leave: Callable[[], bool]) -> ClosedAsk | None:
        """Wait for an open ask to close. With nothing returned they are all still open, and `must_leave` said so."""
        stop_if_cancelled()
        deadlines = [(ask.expires_at, ask.request.id) for ask in self.waiting if ask.expires_at]
        deadline, first = min(deadlines, default=(None, ""))
        timer = None
        if deadline is not None:
            left = max(deadline - workflow.now(), _SHORTEST_TIMER)
            # A link opens the timeline, where this bar is the only sign of the ask.
            label = f"ask {first}: see the User Metadata tab"
            timer = asyncio.create_task(workflow.sleep(left, summary=label))
        try:
            while True:
                await workflow.wait_condition(lambda: self.has_mail or (timer is not None and timer.done()))
                # Only the timer expires an ask, never the clock: by the time it has fired, every answer that the
                # server recorded in time has been delivered.
                if not self._inbox and deadline is not None:
                    return ClosedAsk(ask=self._ask(first), outcome="expired", at=deadline)
                while self._inbox:
                    if closed := await self._take_up(run, self._inbox.popleft()):
                        return closed
                self._changed()
                if must_leave():
                    return None
        finally:
            if timer is not None:
                timer.cancel()

    def _ask(self, ask_id: str) -> OpenAsk:
        return next(ask for ask in self.waiting if ask.request.id == ask_id)

    def _update(self, ask_id: str, **changes: object) -> None:
        self.waiting = tuple(
            ask.model_copy(update=changes) if ask.request.id == ask_id else ask for ask in self.waiting
        )

    async def _take_up(self, run: RunRef, letter: _Letter) -> ClosedAsk | None:
        signal = letter.content
        if isinstance(signal, str):
            return self._refuse(signal, signal)
        if (why := why_unfit(self.waiting, signal)) and not self._may_be_attested(signal, letter.ordinal):
            return self._refuse(signal, why_unfit(self.waiting, signal, authenticated=signal.claims_attestation) or why)
        ask = self._ask(signal.ask)
        judging = Judging(run=run, ask=ask, signal=signal, ordinal=letter.ordinal)
        judgement = await perform(Job(JUDGE_ANSWER, f"check an answer to {signal.ask}", local=True), judging, Judgement)
        if (vote := judgement.vote) is None:
            return self._refuse(signal, judgement.refusal or "")
        if vote.action == "approve" and vote.value is None and _has_voted(ask, vote):
            return self._refuse(signal, f"{vote.by} has approved this ask already, and it needs someone else too")
        self._update(signal.ask, votes=(*ask.votes, vote))
        ask = self._ask(signal.ask)
        outcome = judgement.outcome or _outcome(ask, vote)
        return outcome and ClosedAsk(ask=ask, outcome=outcome, note=judgement.note, at=vote.at)

    def _may_be_attested(self, signal: Signal, ordinal: int) -> bool:
        """Whether the answer lacks nothing but authentication, and the judge should look for proof of that."""
        if not signal.claims_attestation or why_unfit(self.waiting, signal, authenticated=True):
            return False
        # One patch for each signal: an execution remembers a patch that its history lacks, so with a single one, an
        # older worker's refusal would leave the ask unanswerable.
        return workflow.patched(f"attested-{ordinal}")

    def _refuse(self, content: Signal | str, why: str) -> None:
        sender = {} if isinstance(content, str) else {"ask": content.ask, "by": content.by, "nonce": content.nonce}
        self.refusals = (*self.refusals, Refusal(why=clip(why, _WHY_CHARS), **sender))[-_KEPT_REFUSALS:]


def _read(name: str, payloads: Sequence[RawValue]) -> Signal | str:
    if name != SIGNAL:
        return f'the signal is called "{SIGNAL}", not "{clip(name, 50)}"'
    if len(payloads) != 1:
        return f"the signal takes one JSON object, not {len(payloads)} arguments"
    data = payloads[0].payload.data
    if len(data) > limits.ANSWER_BYTES:
        return f"an answer may take up to {limits.ANSWER_BYTES // limits.KIB} KiB"
    try:
        signal = Signal.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            return f'the payload must be a JSON object such as {{"ask": "…", "action": "approve"}}: {problem["msg"]}'
        field = clip(str(problem["loc"][0]), 50)
        if problem["type"] == "extra_forbidden":
            return f'the payload has no field "{field}"; its fields are {", ".join(Signal.model_fields)}'
        return f'the payload\'s "{field}" is wrong: {problem["msg"]}'
    return _fault_in(signal.value) or signal


def _fault_in(value: object) -> str | None:
    """What would be altered, or not read at all, on its way to an activity."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        if any(isinstance(item, float) and not math.isfinite(item) for item in level):
            return 'the payload\'s "value" has a number that is not finite'
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [item for container in containers for item in container]):
            return None
    return f'the payload\'s "value" is nested more than {limits.NESTING} deep'


def _has_voted(ask: OpenAsk, vote: Vote) -> bool:
    return any(same_person(each.by) == same_person(vote.by) for each in ask.votes)


def _outcome(ask: OpenAsk, vote: Vote) -> AskOutcome | None:
    return None if vote.action == "approve" and len(ask.votes) < ask.request.gate.quorum else OUTCOMES[vote.action]
