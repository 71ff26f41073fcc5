"""Human in the loop: the open asks of a run, and the signals that answer them.

The signal handler only queues what arrives. Answers are applied one at a time, in the order that the server recorded
them, so the first outcome wins. An answer that cannot count is refused with a reason and changes nothing else.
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
    AnswerSignal,
    AskOutcome,
    AskRequest,
    ClosedAsk,
    OpenAsk,
    RefusedAnswer,
    Vote,
    answer_problem,
)
from ..schemas.contracts import ANNOUNCE_ASK, JUDGE_ANSWER, AnswerCheck, AnswerCheckResult, RunRef, WebhookInput
from ..schemas.text import approver_key, clip
from .scheduling import ActivityCall, run_activity, stop_if_cancelled

_KEPT_REFUSALS = 10
_WHY_CHARS = 500
_SHORTEST_TIMER = timedelta(milliseconds=1)
_WEBHOOK_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=4, maximum_attempts=7)


@dataclass(frozen=True)
class _QueuedSignal:
    ordinal: int
    content: AnswerSignal | str
    """The payload, or what is wrong with it."""


class Approvals:
    """Holds the open asks, and decides which answer or expiry closes each."""

    def __init__(self, publish: Callable[[], object]) -> None:
        self.waiting: tuple[OpenAsk, ...] = ()
        self.refusals: tuple[RefusedAnswer, ...] = ()
        self._publish = publish
        self._signals: deque[_QueuedSignal] = deque()
        self._received = 0
        self._announcing: set[str] = set()

    def receive(self, name: str, payloads: Sequence[RawValue]) -> None:
        """Queue a signal of any name and content. This never raises."""
        self._signals.append(_QueuedSignal(self._received, _parse(name, payloads)))
        self._received += name == SIGNAL

    @property
    def has_signals(self) -> bool:
        return bool(self._signals)

    def open(self, request: AskRequest) -> None:
        now, seconds = workflow.now(), request.gate.expires
        deadline = None if seconds is None else now + timedelta(seconds=seconds)
        self.waiting += (OpenAsk(request=request, opened_at=now, expires_at=deadline, votes=request.votes),)

    def forget(self, ask_id: str) -> None:
        """Remove a closed ask, once it is in the journal."""
        self.waiting = tuple(ask for ask in self.waiting if ask.request.id != ask_id)

    def reject_unexpected(self) -> None:
        """Refuse the signals that arrived while no ask was open."""
        if self._signals:
            self.reject_queued()
            self._publish()

    def reject_queued(self) -> None:
        """Refuse every queued signal, so that none vanishes when the run moves on or ends."""
        while self._signals:
            content = self._signals.popleft().content
            self._reject(content, content if isinstance(content, str) else answer_problem((), content) or "")

    def note_refusals(self, reasons: Sequence[str]) -> None:
        """Record refusals of something other than an answer."""
        for why in reasons:
            self._reject(why, why)

    def announce(self, chain: str) -> None:
        """Start a webhook activity for each new ask. The run neither waits for it nor fails with it."""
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
            WebhookInput(chain=chain, ask=ask),
            summary=f"webhook for {ask.request.id}",
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=_WEBHOOK_RETRIES,
        ).add_done_callback(sent)

    async def wait(self, run: RunRef, should_return: Callable[[], bool]) -> ClosedAsk | None:
        """Wait for an open ask to close. Return `None` early if `should_return` says so after a signal."""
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
                await workflow.wait_condition(lambda: self.has_signals or (timer is not None and timer.done()))
                # Only the timer expires an ask, never the clock: by the time it has fired, every answer that the
                # server recorded in time has been delivered.
                if not self._signals and deadline is not None:
                    return ClosedAsk(ask=self._ask(first), outcome="expired", at=deadline)
                while self._signals:
                    if closed := await self._apply(run, self._signals.popleft()):
                        return closed
                self._publish()
                if should_return():
                    return None
        finally:
            if timer is not None:
                timer.cancel()

    def _ask(self, ask_id: str) -> OpenAsk:
        return next(ask for ask in self.waiting if ask.request.id == ask_id)

    def _update(self, ask_id: str, **changes: object) -> None:
        self.waiting = tuple(ask.replace(**changes) if ask.request.id == ask_id else ask for ask in self.waiting)

    async def _apply(self, run: RunRef, queued: _QueuedSignal) -> ClosedAsk | None:
        signal = queued.content
        if isinstance(signal, str):
            return self._reject(signal, signal)
        if (why := answer_problem(self.waiting, signal)) and not self._may_be_attested(signal, queued.ordinal):
            return self._reject(
                signal, answer_problem(self.waiting, signal, authenticated=signal.claims_attestation) or why
            )
        ask = self._ask(signal.ask)
        check = AnswerCheck(run=run, ask=ask, signal=signal, ordinal=queued.ordinal)
        checked = await run_activity(
            ActivityCall(JUDGE_ANSWER, f"check an answer to {signal.ask}", local=True), check, AnswerCheckResult
        )
        if (vote := checked.vote) is None:
            return self._reject(signal, checked.refusal or "")
        if vote.action == "approve" and vote.value is None and _has_voted(ask, vote):
            return self._reject(signal, f"{vote.by} has approved this ask already, and it needs someone else too")
        self._update(signal.ask, votes=(*ask.votes, vote))
        ask = self._ask(signal.ask)
        outcome = checked.outcome or _outcome(ask, vote)
        return outcome and ClosedAsk(ask=ask, outcome=outcome, note=checked.note, at=vote.at)

    def _may_be_attested(self, signal: AnswerSignal, ordinal: int) -> bool:
        """Return whether the answer lacks only authentication, so that the activity should look for proof of it."""
        if not signal.claims_attestation or answer_problem(self.waiting, signal, authenticated=True):
            return False
        # One patch for each signal: an execution remembers a patch that its history lacks, so with a single one, an
        # older worker's refusal would leave the ask unanswerable.
        return workflow.patched(f"attested-{ordinal}")

    def _reject(self, content: AnswerSignal | str, why: str) -> None:
        sender = {} if isinstance(content, str) else {"ask": content.ask, "by": content.by, "nonce": content.nonce}
        self.refusals = (*self.refusals, RefusedAnswer(why=clip(why, _WHY_CHARS), **sender))[-_KEPT_REFUSALS:]


def _parse(name: str, payloads: Sequence[RawValue]) -> AnswerSignal | str:
    if name != SIGNAL:
        return f'the signal is called "{SIGNAL}", not "{clip(name, 50)}"'
    if len(payloads) != 1:
        return f"the signal takes one JSON object, not {len(payloads)} arguments"
    data = payloads[0].payload.data
    if len(data) > limits.ANSWER_BYTES:
        return f"an answer may take up to {limits.ANSWER_BYTES // limits.KIB} KiB"
    try:
        signal = AnswerSignal.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            return f'the payload must be a JSON object such as {{"ask": "…", "action": "approve"}}: {problem["msg"]}'
        field = clip(str(problem["loc"][0]), 50)
        if problem["type"] == "extra_forbidden":
            return f'the payload has no field "{field}"; its fields are {", ".join(AnswerSignal.model_fields)}'
        return f'the payload\'s "{field}" is wrong: {problem["msg"]}'
    return _value_problem(signal.value) or signal


def _value_problem(value: object) -> str | None:
    """Return the reason why this value would be altered or rejected on its way to an activity, if any."""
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
    return any(approver_key(each.by) == approver_key(vote.by) for each in ask.votes)


def _outcome(ask: OpenAsk, vote: Vote) -> AskOutcome | None:
    return None if vote.action == "approve" and len(ask.votes) < ask.request.gate.quorum else OUTCOMES[vote.action]
