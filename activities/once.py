"""Makes a call once, whatever crashes: claim it, mark it as started, make it, and store its result.

A call is finished when its result is in the store, even if Temporal never heard of it and runs the activity again.
"""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar
from weakref import WeakSet

from ..runtime.errors import ClaimLostError, StoreUnavailableError
from ..runtime.store import Claim, Store
from ..schemas.base import Frozen

_WRITE_RETRY_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 5

_log = logging.getLogger(__name__)

Result = TypeVar("Result", bound=Frozen)
Made = TypeVar("Made")

uninterruptible: WeakSet[object] = WeakSet()
"""The asyncio tasks of steps that are making a side effect which a cancel of their run must not stop."""


def stable_id(*parts: str | int | None) -> str:
    """Return an id that depends only on these parts. Stored runs rely on its exact value."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class ClaimedCall(Generic[Result]):
    """A call whose claim this process holds, so that no other process makes it at the same time."""

    def __init__(self, claim: Claim, result: Result | None) -> None:
        self._claim = claim
        self.result = result
        """The stored result, if the call has finished before."""
        self.earlier_starts = claim.starts
        """How often the call was started before. With no `result`, those starts got no answer."""

    async def start(self, *, repeatable: bool = False, despite_cancel: bool = False) -> None:
        """Record that the call is about to be made. `repeatable` means that making it twice does no harm."""
        if despite_cancel:
            uninterruptible.add(asyncio.current_task())
        await self._claim.start(repeatable=repeatable)

    async def finish(self, build_result: Callable[[], Awaitable[Result]]) -> Result:
        """Store and return the call's result. While the store is down this retries the write, never the call."""
        deadline = time.monotonic() + _WRITE_RETRY_SECONDS
        pause = 0.1
        while True:
            try:
                result = await build_result()
                stored = await self._claim.finish(encoded := result.encode())
            except StoreUnavailableError as error:
                if isinstance(error, ClaimLostError) or time.monotonic() > deadline:
                    raise
                _log.warning("holding a finished call's result: %s", error)
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            else:
                # If another process stored a result first, that one counts.
                return result if stored == encoded else type(result).model_validate_json(stored)


@asynccontextmanager
async def claimed(store: Store, run: str, name: str, kind: type[Result]) -> AsyncIterator[ClaimedCall[Result]]:
    """Hold the claim of a run's call, waiting for as long as another live process holds it."""
    async with store.claim(run, name) as claim:
        stored = await claim.result()
        yield ClaimedCall(claim, None if stored is None else kind.model_validate_json(stored))


async def once(
    store: Store, run: str, name: str, kind: type[Result], make: Callable[[ClaimedCall[Result]], Awaitable[Made]]
) -> Result | Made:
    """Return the call's stored result, or else what `make` returns while it holds the claim."""
    async with claimed(store, run, name, kind) as call:
        return call.result or await make(call)
