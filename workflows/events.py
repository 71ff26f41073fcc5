"""The workflow's part of `sleep` and `wait`: a timer, and two signals. The events themselves are in the store."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow

from ..schemas.contracts import KEEP_EVENTS, RunRef
from ..schemas.events import EVENT_SIGNAL, WAKE_SIGNAL, WaitState
from ..schemas.wait_contracts import KeepEventsInput, KeepEventsResult
from .scheduling import ActivityCall, RunFailedError, TooManyLossesError, has_change, run_activity, stop_if_cancelled

_SHORTEST_TIMER = timedelta(milliseconds=1)
_KEEP_EVENTS = ActivityCall(KEEP_EVENTS, "store the events that came as signals", ignores_cancel=True)


class Events:
    """Waits for a time or a wake-up, and has the run's `event` signals put in the store, whatever else it is doing."""

    def __init__(self, refuse: Callable[[Sequence[str]], None]) -> None:
        self._refuse = refuse
        self._run: RunRef | None = None
        # A wake-up that reached the previous execution is not passed on.
        self._is_woken = workflow.info().continued_run_id is not None
        self._received = self._stored = self._last_read = 0
        self._storing: asyncio.Task[None] | None = None

    def receive(self, name: str) -> bool:
        """Note a signal, and return whether it is one of these two."""
        if name not in (EVENT_SIGNAL, WAKE_SIGNAL) or not has_change("events"):
            return False
        if name == WAKE_SIGNAL:
            self._is_woken = True
        else:
            self._received += 1
            self._start_storing()
        return True

    def start(self, run: RunRef) -> None:
        self._run = run
        self._start_storing()

    @property
    def has_signals(self) -> bool:
        """Whether an event has arrived that is not in the store yet."""
        return self._stored < self._received

    async def settle(self) -> None:
        """Wait until the events that have arrived so far are in the store."""
        received = self._received
        while self._run and self._stored < received:
            # The run's own cancellation is looked up afterwards.
            with suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: self._stored >= received)

    async def wait(self, wait: WaitState, label: str, should_return: Callable[[], bool]) -> WaitState:
        """Wait for the deadline, a wake-up or `should_return`, and return the state for the task's next step."""
        stop_if_cancelled()
        left, is_due = wait.until and max(wait.until - workflow.now(), _SHORTEST_TIMER), False
        try:
            await workflow.wait_condition(
                lambda: self._is_woken or should_return(), timeout=left, timeout_summary=label
            )
        except TimeoutError:
            is_due = True
        self._is_woken = False
        return wait.replace(woken_at=workflow.now(), is_due=is_due, refusals=())

    def _start_storing(self) -> None:
        if self._run and self.has_signals and self._storing is None:
            self._storing = asyncio.create_task(self._store(self._run))

    async def _store(self, run: RunRef) -> None:
        # The activity reads the signals from the history, where they have the time at which the server recorded them.
        while self.has_signals:
            received = self._received
            try:
                result = await run_activity(
                    _KEEP_EVENTS, KeepEventsInput(run=run, after=self._last_read), KeepEventsResult
                )
            except TooManyLossesError:
                continue
            except RunFailedError as error:
                result = KeepEventsResult(last=self._last_read, refusals=(f"an event could not be stored: {error}",))
            # The wake-up lets a waiting run continue as new, also when its history grows by events for other waits.
            self._stored, self._last_read, self._is_woken = received, result.last, True
            if result.refusals:
                self._refuse(result.refusals)
        self._storing = None
