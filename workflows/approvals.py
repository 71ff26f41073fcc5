"""Human in the loop: the open asks of a run, and the signals that answer them.

The signal handler only queues what arrives. Answers are applied one at a time, in the order that the server recorded
them, so the first outcome wins. An answer that cannot count is refused with a reason and changes nothing else.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ApplicationError

from ..schemas import limits
from ..schemas.asks import (
    OPENED,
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
from ..schemas.contracts import ANNOUNCE_ASK, JUDGE_ANSWER, RunRef
from ..schemas.text import approver_key, clip
from ..schemas.wait_contracts import AnswerCheck, AnswerCheckResult, WebhookInput
from .scheduling import TIMELINE, ActivityCall, has_change, run_activity, stop_if_cancelled

_KEPT_REFUSALS = 10
_KEPT_DECISIONS = 5
_LABELLED_ASKS = 5
_WHY_CHARS = 500
_SHORTEST_TIMER = timedelta(milliseconds=1)
_LONGEST_TIMER = timedelta(days=3650)
_FIRST_DELIVERY = RetryPolicy(maximum_attempts=1)
_LATER_DELIVERIES = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=4, maximum_attempts=7)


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
        self.decided: tuple[ClosedAsk, ...] = ()
        self._publish = publish
        self._signals: deque[_QueuedSignal] = deque()
        self._received = 0
        self._announcing: set[tuple[str, str]] = set()
        self._unpublished = False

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
        self._outdate_refusal()

    def forget(self, closed: ClosedAsk) -> None:
        """Remove a closed ask, once it is in the journal."""
        self.waiting = tuple(ask for ask in self.waiting if ask.request.id != closed.ask.request.id)
        self.decided = (*self.decided, closed)[-_KEPT_DECISIONS:]
        self._outdate_refusal()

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

    def announce(self, chain: str, run: RunRef, *, new_asks: bool) -> None:
        """Start an activity for each event that people have yet to be told. The run does not depend on it."""
        now = workflow.now()
        for ask in self.waiting:
            if ask.expires_at and ask.expires_at <= now:
                continue
            for event in ask.events_to_announce:
                if (new_asks or event != OPENED) and (ask.request.id, event) not in self._announcing:
                    self._announcing.add((ask.request.id, event))
                    given = WebhookInput(chain=chain, ask=ask, event=event, key=run.key, at=now)
                    # Temporal tells a workflow of no failure until the last, so the first try is made on its own.
                    self._deliver(given, _FIRST_DELIVERY if has_change(TIMELINE) else _LATER_DELIVERIES)

    def _deliver(self, given: WebhookInput, policy: RetryPolicy) -> None:
        workflow.start_activity(
            ANNOUNCE_ASK,
            given,
            summary=f"notify: {given.ask.request.id} {given.event}",
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=policy,
        ).add_done_callback(partial(self._after_delivery, given, policy))

    def _after_delivery(self, given: WebhookInput, policy: RetryPolicy, handle: asyncio.Future[None]) -> None:
        error = None if handle.cancelled() else handle.exception()
        cause = error and (error.__cause__ or error)
        is_last = (
            policy is _LATER_DELIVERIES or not cause or (isinstance(cause, ApplicationError) and cause.non_retryable)
        )
        if not is_last:
            self._deliver(given, _LATER_DELIVERIES)
        if ask := next((each for each in self.waiting if each.request.id == given.ask.request.id), None):
            undelivered = {event: why for event, why in ask.undelivered.items() if event != given.event}
            if cause:
                undelivered[given.event] = cause.message if isinstance(cause, ApplicationError) else "it timed out"
            self._unpublished |= undelivered != ask.undelivered and has_change(TIMELINE)
            ended = {"announced": True} if given.event == OPENED else {"delivered": (*ask.delivered, given.event)}
            self._put(ask.replace(undelivered=undelivered, **(ended if is_last else {})))

    async def wait(self, run: RunRef, should_return: Callable[[], bool]) -> ClosedAsk | None:
        """Wait for an open ask to close.

        Return `None` when there is a reminder or an escalation to announce, or if `should_return` says so.
        """
        stop_if_cancelled()
        due, first = min(((at, ask.request.id) for ask in self.waiting if (at := ask.next_time)), default=(None, ""))
        timer = None
        # A link opens the Timeline, where this timer's bar is the only sign of an ask. So every ask has one.
        if due or has_change(TIMELINE):
            left = max(due - workflow.now(), _SHORTEST_TIMER) if due else _LONGEST_TIMER
            timer = asyncio.create_task(workflow.sleep(left, summary=self._label()))

        def is_due() -> bool:
            return bool(due and timer and timer.done())

        try:
            while True:
                await workflow.wait_condition(lambda: self.has_signals or self._unpublished or is_due())
                # Only the timer expires an ask, never the clock: by the time it has fired, every answer that the
                # server recorded in time has been delivered.
                if not self._signals and due and is_due():
                    return self._on_time(self._ask(first), due)
                while self._signals:
                    if closed := await self._apply(run, self._signals.popleft()):
                        return closed
                self._unpublished = False
                self._publish()
                if should_return():
                    return None
        finally:
            if timer is not None:
                timer.cancel()

    def _label(self) -> str:
        asks = (f"{ask.request.kind.replace('_', ' ')} {ask.request.id}" for ask in self.waiting[:_LABELLED_ASKS])
        return f"{', '.join(asks)}: see the User Metadata tab"

    def _on_time(self, ask: OpenAsk, due: datetime) -> ClosedAsk | None:
        """Expire the ask, or else note its reminders and its escalation. Several are due if no worker was up."""
        if due == ask.expires_at:
            return ClosedAsk(ask=ask, outcome="expired", at=due)
        now = max(due, workflow.now())
        self._put(ask.as_of(now).replace(reminders=sum(time <= now for time in ask.reminder_times)))
        self._publish()
        return None

    def _ask(self, ask_id: str) -> OpenAsk:
        return next(ask for ask in self.waiting if ask.request.id == ask_id)

    def _put(self, changed: OpenAsk) -> OpenAsk:
        self.waiting = tuple(changed if ask.request.id == changed.request.id else ask for ask in self.waiting)
        return changed

    async def _apply(self, run: RunRef, queued: _QueuedSignal) -> ClosedAsk | None:
        signal = queued.content
        if isinstance(signal, str):
            return self._reject(signal, signal)
        # The activity decides whether an answer that is on time now was sent before the escalation.
        problem = partial(answer_problem, self.waiting, signal, at=workflow.now())
        if why := problem():
            why_else = problem(authenticated=signal.claims_attestation)
            # If the answer lacks only authentication, the activity looks for proof of it. There is one patch for each
            # signal: an execution remembers a patch that its history lacks, so with a single one, an older worker's
            # refusal would leave the ask unanswerable.
            if why_else or not has_change(f"attested-{queued.ordinal}"):
                return self._reject(signal, why_else or why)
        ask = self._ask(signal.ask)
        check = AnswerCheck(run=run, ask=ask, signal=signal, ordinal=queued.ordinal)
        name = ask.request.task if ask.request.labels_types else None
        call = ActivityCall(JUDGE_ANSWER, f"check an answer to {signal.ask}", local=True, type_label=name)
        checked = await run_activity(call, check, AnswerCheckResult)
        if (vote := checked.vote) is None:
            return self._reject(signal, checked.refusal or "")
        if vote.action == "approve" and vote.value is None and _has_voted(ask, vote):
            return self._reject(signal, f"{vote.by} has approved this ask already, and it needs someone else too")
        # A notification may have changed the ask while the activity ran.
        ask = self._put(self._ask(signal.ask).as_of(vote.at).replace(votes=(*ask.votes, vote)))
        self._outdate_refusal()
        outcome = checked.outcome or _outcome(ask, vote)
        return outcome and ClosedAsk(ask=ask, outcome=outcome, note=checked.note, at=vote.at)

    def _reject(self, content: AnswerSignal | str, why: str) -> None:
        sender = {} if isinstance(content, str) else {"ask": content.ask, "by": content.by, "nonce": content.nonce}
        refusal = RefusedAnswer(why=clip(why, _WHY_CHARS), at=workflow.now()).replace(**sender)
        self.refusals = (*self.refusals, refusal)[-_KEPT_REFUSALS:]

    def _outdate_refusal(self) -> None:
        self.refusals = (*self.refusals[:-1], *(last.replace(outdated=True) for last in self.refusals[-1:]))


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
