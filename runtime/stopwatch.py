"""A deadline that counts only the time during which the worker was running."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK_SECONDS = 0.25
_STALL_SECONDS = 1.0


class Stopwatch:
    """Measures the working time of a call, and interrupts the call with `TimeoutError` when `allowed` is used up.

    A worker that was suspended, or starved of processor time, wakes up after its deadline with the call's result
    waiting to be read. `asyncio.timeout` would throw that result away, so here such a gap counts as one tick.
    """

    def __init__(self, allowed: float) -> None:
        self.allowed = allowed
        self.used = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        counted_at = loop.time()

        def count() -> bool:
            """Add the time since the last count, and return whether the worker was stalled in it."""
            nonlocal counted_at
            gap, counted_at = loop.time() - counted_at, loop.time()
            self.used += _TICK_SECONDS if gap > _STALL_SECONDS else gap
            return gap > _STALL_SECONDS

        def tick() -> None:
            nonlocal timer
            # A stall earns a moment to read the result. It is bounded, so a worker that always stalls still times out.
            grace = _STALL_SECONDS if count() else 0
            if (left := self.allowed + grace - self.used) > 0:
                timer = loop.call_later(min(left, _TICK_SECONDS), tick)
            else:
                deadline.reschedule(counted_at)

        async with asyncio.timeout(None) as deadline:
            timer = loop.call_later(min(self.allowed - self.used, _TICK_SECONDS), tick)
            try:
                yield
            finally:
                timer.cancel()
                count()
