"""Claims in a bucket, where no kernel knows that an owner has died.

A claim is an object that is only ever replaced on the condition that it has not changed. Its owner rewrites it every
few seconds, and whoever has watched it stand still for a whole lease may take it, so no clocks are compared. An owner
that was only suspended finds, when it comes to start the call, that the claim has changed. If it had started already,
it stores its result all the same: a result is written only where there is none, so the first one counts for everyone.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from pydantic import ValidationError

from ..schemas.base import Frozen
from .store_errors import ClaimLostError, DamagedValueError, StoreUnavailableError

if TYPE_CHECKING:
    from .store_bucket import Bucket

LEASE_SECONDS = 12.0
_RENEWALS_IN_A_LEASE = 4
_SHORTEST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 0.5


class _State(Frozen):
    owner: str
    starts: int = 0
    beat: int = 0
    """A version may be a hash of the content, so each write must differ from the last."""
    released: bool = False


@asynccontextmanager
async def leased(bucket: "Bucket", name: str) -> AsyncIterator["_Lease"]:
    lease = _Lease(bucket, name)
    await lease.acquire()
    renewing = asyncio.create_task(lease.keep())
    try:
        yield lease
    finally:
        renewing.cancel()
        await lease.release()


class _Lease:
    def __init__(self, bucket: "Bucket", name: str) -> None:
        self._bucket = bucket
        self._name, self._claim = name, f"{name}.claim"
        self._owner = secrets.token_hex(8)
        self._version: str | None = None
        self._beat = 0
        self._turn = asyncio.Lock()
        self._result: bytes | None = None
        self._started = False
        self.starts = 0

    async def acquire(self) -> None:
        """Until the claim is ours or the call has a result, which never changes and so needs no claim."""
        seen, still, pause, looked = None, 0.0, _SHORTEST_POLL_SECONDS, time.monotonic()
        found, _ = await asyncio.gather(self._read(), self._bucket.require_header())
        while found is None or not await self._has_result():
            state, version = found or (_State(owner="", released=True), None)
            # While this process or the server stood still, the owner's silence proves nothing.
            now = time.monotonic()
            still = still + min(now - looked, 2 * _LONGEST_POLL_SECONDS) if version == seen else 0
            seen, looked = version, now
            if state.released or still >= LEASE_SECONDS:
                self._version, self.starts = version, state.starts
                with suppress(ClaimLostError):
                    await self._write()
                    if found:
                        await self._has_result()
                    return
            await asyncio.sleep(pause)
            pause, found = min(pause * 2, _LONGEST_POLL_SECONDS), await self._read()

    async def keep(self) -> None:
        interval = LEASE_SECONDS / _RENEWALS_IN_A_LEASE
        pause = interval
        with suppress(ClaimLostError, DamagedValueError):
            while True:
                await asyncio.sleep(pause)
                if self._result is not None:
                    return
                try:
                    await asyncio.wait_for(self._write(), 2 * interval)
                    pause = interval
                except ClaimLostError:
                    raise
                except (StoreUnavailableError, TimeoutError):
                    pause = _LONGEST_POLL_SECONDS

    async def release(self) -> None:
        """If this fails, the lease runs out."""
        if self._result is None:
            with suppress(StoreUnavailableError, DamagedValueError, TimeoutError):
                await asyncio.wait_for(self._write(released=True), LEASE_SECONDS)

    async def result(self) -> bytes | None:
        return self._result

    async def start(self, *, durable: bool) -> None:
        if self._result is not None or (self.starts and await self._has_result()):
            raise ClaimLostError("the call's earlier owner has stored its result after all")
        await self._write(starting=True)
        self._started = True

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        if values:
            await self._bucket.put_values(values)
        if self._result is None and not self._started:
            # What no call stands behind must not displace the result of one that a new owner is making.
            await self._write()
        if self._result is None and await self._bucket.swap(self._name, content, None) is not None:
            self._result = content
            return None
        if self._result is None and not await self._has_result():
            raise StoreUnavailableError(f"another worker is writing {self._bucket.place}/{self._name}")
        return self._result

    async def _has_result(self) -> bool:
        self._result = await self._bucket.read(self._name)
        return self._result is not None

    async def _read(self) -> tuple[_State, str] | None:
        if (found := await self._bucket.read_version(self._claim)) is None:
            return None
        try:
            return _State.model_validate_json(found[0]), found[1]
        except ValidationError:
            raise DamagedValueError(f"the claim {self._bucket.place}/{self._claim} is damaged") from None

    async def _write(self, *, starting: bool = False, released: bool = False) -> None:
        """A start counts once it is confirmed. If it arrived unconfirmed, the next write takes it back."""
        async with self._turn:
            self._beat += 1
            state = _State(owner=self._owner, starts=self.starts + starting, beat=self._beat, released=released)
            while (version := await self._bucket.swap(self._claim, state.encode(), self._version)) is None:
                # An earlier write of our own may have arrived although its answer did not.
                found = await self._read()
                if found is None or found[0].owner != self._owner:
                    raise ClaimLostError("another worker has taken over the call, since this one seemed dead")
                if found[1] == self._version:
                    raise StoreUnavailableError(f"another worker is writing {self._bucket.place}/{self._claim}")
                self._version = found[1]
            self._version, self.starts = version, state.starts
