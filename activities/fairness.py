"""Keeps a stream of local activities from starving the ordinary ones.

The SDK hands activities to Python one at a time, and always takes a local one first. With many runs at once there is
always a local one, so an ordinary activity that the server has started would wait until its heartbeat timeout, again
and again, and look as if it had lost its worker.
"""

import asyncio
import time
from typing import Any

from temporalio import activity, worker

_WINDOW_SECONDS = 0.5
# Each run has one local activity at a time, so fewer runs than this leave gaps by themselves.
_MANY_RUNS = 4
_QUIET_SECONDS = 0.025
_LONGEST_PAUSE_SECONDS = 1


class FairnessInterceptor(worker.Interceptor):
    """While many runs have local activities, pauses those twice a second, until the SDK has no others to hand over."""

    def __init__(self) -> None:
        self._arrivals = 0
        self._runs: set[str | None] = set()
        """The runs that have had a local activity in the current window."""
        self._window_ends = 0.0
        self._pause: asyncio.Task[None] | None = None

    def intercept_activity(self, next: worker.ActivityInboundInterceptor) -> worker.ActivityInboundInterceptor:  # noqa: A002
        return _InboundInterceptor(next, self)

    async def admit(self, info: activity.Info) -> None:
        """Return when the activity may begin."""
        self._arrivals += 1
        if not info.is_local:
            return
        if self._pause is None and time.monotonic() > self._window_ends:
            if len(self._runs) >= _MANY_RUNS:
                self._pause = asyncio.create_task(self._wait_until_quiet())
            self._runs.clear()
            self._window_ends = time.monotonic() + _WINDOW_SECONDS
        self._runs.add(info.workflow_id)
        if self._pause:
            await asyncio.shield(self._pause)

    async def _wait_until_quiet(self) -> None:
        deadline, seen = time.monotonic() + _LONGEST_PAUSE_SECONDS, None
        while seen != self._arrivals and time.monotonic() < deadline:
            seen = self._arrivals
            await asyncio.sleep(_QUIET_SECONDS)
        self._pause, self._window_ends = None, time.monotonic() + _WINDOW_SECONDS


class _InboundInterceptor(worker.ActivityInboundInterceptor):
    def __init__(self, inner: worker.ActivityInboundInterceptor, fairness: FairnessInterceptor) -> None:
        super().__init__(inner)
        self._fairness = fairness

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:  # noqa: A002
        await self._fairness.admit(activity.info())
        return await super().execute_activity(input)
