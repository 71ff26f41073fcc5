"""Making a call once. A call is finished when its result is in the store, whatever Temporal has heard of it."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from ..runtime.store import Claim, Store, StoreUnavailableError
from ..runtime.store_errors import ClaimLostError
from ..schemas.base import Frozen

_WRITE_PATIENCE_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 5

_log = logging.getLogger(__name__)

Result = TypeVar("Result", bound=Frozen)


def name_of(*parts: str | int | None) -> str:
    """A name that is the same whenever its parts are, for calls, messages and idempotency keys."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Call(Generic[Result]):
    """A claimed call. With no `result`, `earlier_starts` above 0 means that a worker died while making it."""

    def __init__(self, claim: Claim, result: Result | None) -> None:
        self._claim = claim
        self.result = result
        self.earlier_starts = claim.starts

    async def start(self, *, repeatable: bool = False) -> None:
        await self._claim.start(repeatable=repeatable)

    async def finish(self, keep: Callable[[], Awaitable[Result]]) -> Result:
        """Store the result that `keep` makes. While the store is down this retries the write, never the call."""
        give_up = time.monotonic() + _WRITE_PATIENCE_SECONDS
        pause = 0.1
        while True:
            try:
                result = await keep()
                counted = await self._claim.finish(ours := result.encode())
            except StoreUnavailableError as error:
                if isinstance(error, ClaimLostError) or time.monotonic() > give_up:
                    raise
                _log.warning("holding a finished call's result: %s", error)
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            else:
                return result if counted == ours else type(result).model_validate_json(counted)


@asynccontextmanager
async def claimed(store: Store, run: str, name: str, kind: type[Result]) -> AsyncIterator[Call[Result]]:
    async with store.claim(run, name) as claim:
        stored = await claim.result()
        yield Call(claim, None if stored is None else kind.model_validate_json(stored))
