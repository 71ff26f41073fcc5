"""One run of `gc`, while workers and clients go on as ever.

Everything that stays is read before anything is deleted. It is looked over once more after Temporal has deleted the
old runs, for one that was forked or retried at the last moment. What is too new to be sure of stays, and so does all
that it reaches.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass

from temporalio.client import Client

from ...runtime.encryption import encrypted_parts
from ...runtime.errors import MissingKeyError
from ...runtime.store import DamagedValueError, Store, metadata
from ...runtime.store.backend import StoredFile
from ...runtime.temporal.client import load_tenants, namespace_id
from ...schemas.errors import RefusedError, UnavailableError
from .executions import Execution, Family, RunCatalog, for_each, those

GRACE_SECONDS = 3600
"""A newer file may belong to a run that is not listed yet, unless a deleted run accounts for it."""

_SETTLE_SECONDS = 2
_DELETION_SECONDS = 180
_PASSING_SECONDS = 60
_CLOCK = "live/clock"

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class GcResult:
    runs: list[str]
    """Callees included."""
    values: int
    calls: int
    bytes: int


async def collect_garbage(
    store: Store, client: Client, task_queue: str, age: float, *, dry_run: bool = False
) -> GcResult:
    """Delete the runs that ended more than `age` seconds ago, and then what nothing reaches."""
    census = RunCatalog(client, store.id, {task_queue, *await _queues(store, client)})
    # Another sweep would put back what this one has set aside, and the reverse.
    async with store.claim("gc", "sweep") as claim:
        try:
            await store.backend.put_back()
            sweep = _Sweep(store, census, age)
            await sweep.survey()
            if not dry_run:
                await sweep.delete_runs()
        except (DamagedValueError, MissingKeyError) as error:
            raise UnavailableError(f"nothing was swept, since not all that stays could be read: {error}") from None
        if not dry_run:
            await _queues(store, client)
            # It fails if the claim has been lost meanwhile.
            await claim.start()
        return await sweep.finish(dry_run)


async def _queues(store: Store, client: Client) -> set[str]:
    ours, tenants = await namespace_id(client), await load_tenants(store)
    for file, tenant in tenants.items():
        if tenant.namespace_id != ours:
            raise RefusedError(
                f'the value store also serves the namespace "{tenant.namespace}" of another server or id, last known '
                f"at {tenant.address}, whose runs would lose their values; if those runs are gone for good, delete "
                f"{store.location}/{file}"
            )
    return {tenant.task_queue for tenant in tenants.values()}


class _Sweep:
    _stock: "Stock"

    def __init__(self, store: Store, census: RunCatalog, age: float) -> None:
        self._store, self._census, self._age = store, census, age
        self._kept, self._released = Reach(store), Reach(store)
        self._doomed: list[Family] = []
        self._remaining: list[Execution] = []
        self._read: set[Execution] = set()

    async def survey(self) -> None:
        # A bucket's times are whole seconds, and what was stored in this one would count as stored after now.
        await asyncio.sleep(max(0, 1 - self._age))
        await self._store.backend.write(_CLOCK, b"", durable=False)
        self._began = time.time()
        self._now = next(file.modified for file in await self._store.backend.files("live") if file.name == _CLOCK)

        families, cutoff = await self._census.families(), self._began - self._age
        old = [one for one in families if all(each.ours and each.closed and each.closed < cutoff for each in one)]
        self._doomed = await those(self._census.is_over, old)
        await self._mark(families, {each for family in self._doomed for each in family}, first=True)

    async def delete_runs(self) -> None:
        async def delete(family: Family) -> bool:
            if over := await self._census.is_over(family):
                await self._census.delete(family)
            return over

        self._doomed = await those(delete, self._doomed)
        deleted = {each for family in self._doomed for each in family}
        lingering = await self._wait_until_gone(deleted)
        await asyncio.sleep(_SETTLE_SECONDS if deleted else 0)
        await self._mark(await self._census.families(), deleted - set(lingering))

    async def finish(self, dry_run: bool) -> GcResult:
        medium, stock = self._store.backend, self._stock
        values = stock.values.keys() - self._kept.names
        calls = [file for key in stock.calls.keys() - self._kept.names for file in stock.calls[key]]
        notes = [*await self._stale_notes(), *await self._free_ids(dry_run)]
        if not dry_run:
            await medium.delete([file.name for file in (*calls, *notes)])
            values = await medium.discard_values(values, self._horizon)
        return GcResult(
            runs=sorted({each.run for family in self._doomed for each in family}),
            values=len(values),
            calls=sum("." not in file.name for file in calls),
            bytes=sum(file.size for file in (*calls, *notes, *(stock.values[digest] for digest in values))),
        )

    @property
    def _horizon(self) -> float:
        """By the store's clock. Nothing that was stored since is touched."""
        return self._now - max(self._age, self._began - self._census.busy_since)

    async def _wait_until_gone(self, deleted: Collection[Execution]) -> list[Execution]:
        """Until then a run could still be retried. Temporal takes a while over one that has only just ended."""
        left, give_up, said = list(deleted), time.monotonic() + _DELETION_SECONDS, False
        while left and time.monotonic() < give_up:
            await asyncio.sleep(0.5)
            before = len(left)
            left = await those(self._census.exists, left)
            if len(left) < before:
                give_up = time.monotonic() + _DELETION_SECONDS
            if left and not said:
                _log.info("waiting for Temporal to delete the runs, which can take a minute")
                said = True
        if left:
            _log.warning("Temporal has yet to delete %d executions; the next gc frees their values", len(left))
        return left

    async def _mark(self, families: list[Family], doomed: set[Execution], *, first: bool = False) -> None:
        census, kept = self._census, self._kept
        self._remaining = [each for family in families for each in family if each not in doomed]
        unread = [each for each in self._remaining if each not in self._read]
        listed = {each.id for family in families for each in family}
        await for_each(lambda each: kept.read(census.testimony(each.run, each.id, listed)), unread)
        self._read.update(each for each in unread if each.closed)
        await kept.read(census.schedules())

        self._stock = stock = await Stock.of(self._store)
        await kept.follow(stock)
        if first:
            await self._release([each for each in doomed if (each.closed or 0) > self._began - GRACE_SECONDS])
        horizon, unsure = self._horizon, self._now - GRACE_SECONDS
        kept.add(
            name
            for name, stored in stock.times().items()
            if stored >= horizon or (stored >= unsure and name not in self._released.names)
        )
        await kept.follow(stock)

    async def _release(self, recent: list[Execution]) -> None:
        ids = {each.id for each in recent}
        await for_each(lambda each: self._released.read(self._census.testimony(each.run, each.id, ids)), recent)
        await self._released.follow(self._stock, short_of=self._kept.names)

    async def _stale_notes(self) -> list[StoredFile]:
        remaining = {each.run for each in self._remaining}
        deleted = {each.run for family in self._doomed for each in family}
        oldest_start = min((each.started for each in self._remaining), default=float("inf")) - self._began + self._now

        async def is_stale(file: StoredFile) -> bool:
            unsure = file.modified >= self._now - GRACE_SECONDS
            if file.name.endswith(".tmp"):
                return not unsure
            if file.name.startswith("live/"):
                return file.modified < self._now - _PASSING_SECONDS
            if file.modified >= self._horizon:
                return False
            if file.name.startswith("calls/attestations/"):
                # Its name hides its run, but it is younger than that run.
                return not unsure and file.modified < oldest_start - _PASSING_SECONDS
            if not file.name.startswith("asks/"):
                return False
            run = (await self._store.backend.read(file.name) or b"").decode(errors="replace")
            return run not in remaining and (run in deleted or not unsure)

        return await those(is_stale, self._stock.others)

    async def _free_ids(self, dry_run: bool) -> list[StoredFile]:
        """The records of the ids that may be used again.

        Of a run that Temporal has forgotten, nothing says when it ended. So its age counts from the first `gc` that
        misses it.
        """
        remaining = {each.run for each in self._remaining}
        deleted = {each.run for family in self._doomed for each in family}

        async def is_free(file: StoredFile) -> bool:
            if file.name.endswith(".tmp"):
                return file.modified < self._now - GRACE_SECONDS
            used = await metadata.load_run_id(self._store, file.name)
            if used is None or used.run in remaining:
                return False
            if used.run in deleted:
                return True
            # The listing lags behind a run that has just begun.
            if await self._census.knows(used.run):
                return False
            if not (used.forgotten or dry_run):
                await self._store.backend.write(file.name, metadata.RunIdRecord(run=used.run, forgotten=True).encode())
            return (file.modified if used.forgotten else self._now) <= self._now - self._age

        return await those(is_free, await self._store.backend.files(metadata.RUN_IDS))


_NAME = re.compile(rb"[0-9a-f]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Stock:
    """The store's files at one moment."""

    values: dict[str, StoredFile]
    calls: dict[str, list[StoredFile]]
    """By the key of their run."""
    others: list[StoredFile]

    @classmethod
    async def of(cls, store: Store) -> "Stock":
        values, calls, others = {}, defaultdict(list), []
        for file in await store.backend.files("values"):
            if _NAME.fullmatch((digest := file.name.rpartition("/")[2]).encode()):
                values[digest] = file
            else:
                others.append(file)
        for file in await store.backend.files("calls"):
            key = file.name.split("/")[1]
            (calls[key] if _NAME.fullmatch(key.encode()) else others).append(file)
        return cls(
            values, dict(calls), [*others, *await store.backend.files("asks"), *await store.backend.files("live")]
        )

    def times(self) -> dict[str, float]:
        """When each value, and each run's calls, were last written."""
        calls = {key: max(file.modified for file in files) for key, files in self.calls.items()}
        return {digest: file.modified for digest, file in self.values.items()} | calls


class Reach:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.names: set[str] = set()
        self._opened: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        self.names.update(names)

    async def read(self, messages: AsyncIterator[bytes]) -> None:
        """Of Temporal's, which may hold encrypted payloads."""
        async for message in messages:
            self._scan(message)
            for part in encrypted_parts(message):
                try:
                    self._scan(self._store.backend.keys.decrypt(part))
                except DamagedValueError:
                    # No run has ever opened it either, so none depends on what it held.
                    continue

    async def follow(self, stock: Stock, *, short_of: Iterable[str] = ()) -> None:
        """To the end of every trail. A value that cannot be read might lead anywhere, so that is an error."""
        self._opened.update(short_of)
        due = list(self.names)

        async def contents(name: str) -> bytes:
            if "/" not in name:
                return await self._store.get(name)
            stored = await self._store.backend.read(name)
            return b"" if stored is None else self._store.open_result(name, stored)

        async def scan(name: str) -> None:
            due.extend(self._scan(await contents(name)))

        while due:
            names, due = due, []
            files = [name for name in names if name in stock.values]
            files += [file.name for name in names for file in stock.calls.get(name, ()) if "." not in file.name]
            unopened = [name for name in files if name not in self._opened]
            self._opened.update(unopened)
            await for_each(scan, unopened)

    def _scan(self, data: bytes) -> set[str]:
        new = {found.decode() for found in _NAME.findall(data) if len(found) <= 64} - self.names
        self.names |= new
        return new
