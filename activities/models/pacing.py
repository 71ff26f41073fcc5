"""How many requests a backend gets from this worker: at once, and in a minute."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, nullcontext

from aiolimiter import AsyncLimiter


class Pace:
    def __init__(self, concurrency: int | None, per_minute: float | None) -> None:
        self._slots = asyncio.Semaphore(concurrency) if concurrency else nullcontext()
        # Evenly spaced: a full bucket would let twice the limit through in the first minute.
        self._rate = AsyncLimiter(1, 60 / per_minute) if per_minute else nullcontext()

    @asynccontextmanager
    async def turn(self) -> AsyncGenerator[None]:
        # In this order, or requests that had passed the rate limit would start together once slots came free.
        async with self._slots, self._rate:
            yield
