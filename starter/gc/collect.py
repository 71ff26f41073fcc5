"""Mark-and-sweep collection, which is safe while workers and clients are running.

1. Choose the run trees that are old enough, and mark all that the other runs and the schedules refer to.
2. Delete the old runs from Temporal. Then mark again, in case a run was forked or retried at the last moment.
3. Delete what is not marked. Files too new to be sure about are kept, with all that they refer to.

Nothing is deleted until everything that stays has been read.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass

from temporalio.client import Client

from ...runtime.concurrency import filter_concurrently, map_concurrently
from ...runtime.encryption import encrypted_parts
from ...runtime.errors import DamagedValueError, MissingKeyError
from ...runtime.store import Store
from ...runtime.store.backend import StoredFile
from ...runtime.store.events import stale_event_files
from ...runtime.store.metadata import ATTESTATIONS, RUN_IDS, RunIdRecord, load_tenants, read_metadata
from ...runtime.temporal.client import namespace_id
from ...runtime.temporal.converter import keys_for
from ...schemas.errors import RefusedError, UnavailableError
from .executions import Execution, RunCatalog, RunTree

GRACE_SECONDS = 3600
"""A newer file may belong to a run that is not listed yet, so it is kept unless a deleted run accounts for it."""
LISTING_LAG_SECONDS = 2
"""How long to wait after deleting runs, for Temporal's listing to show a last-moment fork or retry."""

_DELETION_SECONDS = 180
_DELETION_POLL_SECONDS = 0.5
_LIVE_FILE_SECONDS = 60
_CLOCK_SKEW_SECONDS = 60
_CLOCK_FILE = "live/clock"
_DIGEST_OR_RUN_KEY = re.compile(rb"[0-9a-f]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class GcResult:
    """What was deleted, or in a dry run what would be."""

    runs: list[str]
    """Child workflows are included."""
    values: int
    calls: int
    bytes: int


async def collect_garbage(
    store: Store, client: Client, task_queue: str, age: float, *, dry_run: bool = False
) -> GcResult:
    """Delete the runs that ended more than `age` seconds ago, and then the stored data that nothing refers to."""
    catalog = RunCatalog(client, store.id, {task_queue, *await _tenant_queues(store, client)})
    # Only one `gc` may run at a time, or each would restore what the other has moved to the trash.
    async with store.claim("gc", "sweep") as claim:
        try:
            await store.backend.restore_trash()
            collection = _Collection(store, catalog, age)
            await collection.plan()
            if not dry_run:
                await collection.delete_runs()
        except (DamagedValueError, MissingKeyError) as error:
            raise UnavailableError(f"nothing was swept, since not all that stays could be read: {error}") from None
        if not dry_run:
            # These raise if another namespace has started to use the store, or if the claim was lost meanwhile.
            await _tenant_queues(store, client)
            await claim.start()
        return await collection.sweep(dry_run)


async def _tenant_queues(store: Store, client: Client) -> set[str]:
    """Return the task queues that use the store. Raise if one is in a namespace whose runs we cannot see."""
    own_namespace, tenants = await namespace_id(client), await load_tenants(store)
    for tenant in tenants:
        if tenant.namespace_id != own_namespace:
            raise RefusedError(
                f'the value store also serves the namespace "{tenant.namespace}" of another server or id, last known '
                f"at {tenant.address}, whose runs would lose their values; if those runs are gone for good, add "
                f"--forget-tenant {tenant.key}"
            )
    return {tenant.task_queue for tenant in tenants}


@dataclass(frozen=True)
class _StoreListing:
    """The store's files at one moment."""

    values: dict[str, StoredFile]
    """By digest."""
    calls: dict[str, list[StoredFile]]
    """Claims and results, by the key of their run."""
    others: list[StoredFile]

    @classmethod
    async def read(cls, store: Store) -> "_StoreListing":
        values, calls, others = {}, defaultdict(list), []
        for file in await store.backend.list_files("values"):
            if _DIGEST_OR_RUN_KEY.fullmatch((digest := file.name.rpartition("/")[2]).encode()):
                values[digest] = file
            else:
                others.append(file)
        for file in await store.backend.list_files("calls"):
            key = file.name.split("/")[1]
            (calls[key] if _DIGEST_OR_RUN_KEY.fullmatch(key.encode()) else others).append(file)
        for folder in ("asks", "live"):
            others += await store.backend.list_files(folder)
        return cls(values, dict(calls), others)

    def modified_times(self) -> dict[str, float]:
        """Return when each value, and the calls of each run, were last written."""
        calls = {key: max(file.modified for file in files) for key, files in self.calls.items()}
        return {digest: file.modified for digest, file in self.values.items()} | calls


class _Marker:
    """Finds the values and calls that some data refers to, directly or not.

    It knows no record's fields: anything that looks like a digest or a run's key counts as a reference. A false match
    only keeps a value a little longer, and no new field or record can be overlooked.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.marked: set[str] = set()
        self._scanned: set[str] = set()

    async def scan_messages(self, messages: AsyncIterator[bytes]) -> None:
        """Mark the references in Temporal's serialised messages, including those in encrypted payloads."""
        async for message in messages:
            self._scan(message)
            for part in encrypted_parts(message):
                try:
                    self._scan(keys_for(part).decrypt(part))
                except DamagedValueError:
                    # No run could decrypt it either, so none depends on its content.
                    continue

    async def follow(self, listing: _StoreListing, *, skip: Iterable[str] = ()) -> None:
        """Mark all that the marked data refers to. An unreadable value could refer to anything, so it is an error."""
        self._scanned.update(skip)
        names = set(self.marked)
        while names:
            files = [name for name in names if name in listing.values]
            files += [file.name for name in names for file in listing.calls.get(name, ()) if _is_result(file)]
            unscanned = [name for name in files if name not in self._scanned]
            self._scanned.update(unscanned)
            names = set().union(*await map_concurrently(self._scan_file, unscanned))

    async def _scan_file(self, name: str) -> set[str]:
        """Scan a value, given by its digest, or a call's result, given by its path."""
        if "/" not in name:
            return self._scan(await self._store.get(name))
        stored = await self._store.backend.read(name)
        return set() if stored is None else self._scan(self._store.decode_result(name, stored))

    def _scan(self, data: bytes) -> set[str]:
        """Mark the references in the data, and return those that are new."""
        new = {found.decode() for found in _DIGEST_OR_RUN_KEY.findall(data) if len(found) <= 64} - self.marked
        self.marked |= new
        return new


class _Collection:
    """The state of one run of `gc`. Temporal's times are compared with `_now`, and the store's with `_store_now`."""

    _listing: _StoreListing
    _now: float
    _store_now: float

    def __init__(self, store: Store, catalog: RunCatalog, age: float) -> None:
        self._store, self._catalog, self._age = store, catalog, age
        self._kept = _Marker(store)
        self._released = _Marker(store)
        self._expired: list[RunTree] = []
        self._remaining: list[Execution] = []
        self._scanned: set[Execution] = set()

    async def plan(self) -> None:
        """Choose the runs to delete, and mark what the others need."""
        # A bucket's times are whole seconds, so a file from earlier in this second would count as newer than now.
        await asyncio.sleep(max(0, 1 - self._age))
        await self._store.backend.write(_CLOCK_FILE, b"", durable=False)
        self._now = time.time()
        live_files = await self._store.backend.list_files("live")
        self._store_now = next(file.modified for file in live_files if file.name == _CLOCK_FILE)

        trees, cutoff = await self._catalog.run_trees(), self._now - self._age
        old = [tree for tree in trees if all(each.deletable and each.closed and each.closed < cutoff for each in tree)]
        self._expired = await filter_concurrently(self._catalog.has_ended, old)
        await self._mark_used(trees, self._expired_executions())
        await self._mark_released()
        await self._mark_recent()

    async def delete_runs(self) -> None:
        """Delete the chosen runs from Temporal, and mark again."""

        async def delete(tree: RunTree) -> bool:
            if ended := await self._catalog.has_ended(tree):
                await self._catalog.delete(tree)
            return ended

        self._expired = await filter_concurrently(delete, self._expired)
        deleted = self._expired_executions()
        lingering = await self._wait_until_gone(deleted)
        await asyncio.sleep(LISTING_LAG_SECONDS if deleted else 0)
        await self._mark_used(await self._catalog.run_trees(), deleted - set(lingering))
        await self._mark_recent()

    async def sweep(self, dry_run: bool) -> GcResult:
        """Delete the stored data that is not marked."""
        backend, listing = self._store.backend, self._listing
        deleted, remaining = ({each.run for each in found} for found in (self._expired_executions(), self._remaining))
        values = listing.values.keys() - self._kept.marked
        calls = [file for key in listing.calls.keys() - self._kept.marked for file in listing.calls[key]]
        files = calls + await self._stale_files(deleted, remaining) + await self._free_ids(deleted, remaining, dry_run)
        files += await stale_event_files(self._store, self._store_now, deleted, remaining)
        if not dry_run:
            await backend.delete([file.name for file in files])
            values = await backend.discard_values(values, self._horizon)
        size = sum(file.size for file in files) + sum(listing.values[digest].size for digest in values)
        return GcResult(runs=sorted(deleted), values=len(values), calls=sum(map(_is_call, calls)), bytes=size)

    @property
    def _horizon(self) -> float:
        """Nothing that was stored after this time, on the store's clock, is deleted."""
        return self._store_now - max(self._age, self._now - self._catalog.busy_since)

    def _expired_executions(self) -> set[Execution]:
        return {each for tree in self._expired for each in tree}

    def _is_in_grace(self, modified: float) -> bool:
        return modified >= self._store_now - GRACE_SECONDS

    async def _mark_used(self, trees: list[RunTree], deleted: set[Execution]) -> None:
        """Mark what the schedules and the remaining executions refer to."""
        self._remaining = [each for tree in trees for each in tree if each not in deleted]
        unscanned = [each for each in self._remaining if each not in self._scanned]
        await self._scan_histories(self._kept, unscanned, {each.id for tree in trees for each in tree})
        self._scanned.update(each for each in unscanned if each.closed)
        await self._kept.scan_messages(self._catalog.raw_schedules())
        self._listing = await _StoreListing.read(self._store)
        await self._kept.follow(self._listing)

    async def _mark_released(self) -> None:
        """Find what the recent runs among the expired ones refer to, since that needs no grace period."""
        recent = [each for each in self._expired_executions() if (each.closed or 0) > self._now - GRACE_SECONDS]
        await self._scan_histories(self._released, recent, {each.id for each in recent})
        await self._released.follow(self._listing, skip=self._kept.marked)

    async def _mark_recent(self) -> None:
        """Mark the data that is too new to be sure about, and what it refers to."""
        horizon = self._horizon
        for name, modified in self._listing.modified_times().items():
            if modified >= horizon or (self._is_in_grace(modified) and name not in self._released.marked):
                self._kept.marked.add(name)
        await self._kept.follow(self._listing)

    async def _scan_histories(self, marker: _Marker, executions: list[Execution], listed: set[str]) -> None:
        await map_concurrently(
            lambda each: marker.scan_messages(self._catalog.raw_history(each.run, each.id, listed)), executions
        )

    async def _wait_until_gone(self, deleted: Collection[Execution]) -> list[Execution]:
        """Wait while Temporal deletes, since a run can be retried until then. Return the executions that are left."""
        left, deadline, logged = list(deleted), time.monotonic() + _DELETION_SECONDS, False
        while left and time.monotonic() < deadline:
            await asyncio.sleep(_DELETION_POLL_SECONDS)
            before = len(left)
            left = await filter_concurrently(lambda each: self._catalog.describe(each.run, each.id), left)
            if len(left) < before:
                deadline = time.monotonic() + _DELETION_SECONDS
            if left and not logged:
                _log.info("waiting for Temporal to delete the runs, which can take a minute")
                logged = True
        if left:
            _log.warning("Temporal has yet to delete %d executions; the next gc frees their values", len(left))
        return left

    async def _stale_files(self, deleted: set[str], remaining: set[str]) -> list[StoredFile]:
        """Return the live files, attestations and entries of the ask index that nothing needs."""
        oldest_start = min((each.started for each in self._remaining), default=float("inf"))
        oldest_start += self._store_now - self._now

        async def is_stale(file: StoredFile) -> bool:
            in_grace = self._is_in_grace(file.modified)
            if file.name.startswith("live/"):
                return file.modified < self._store_now - _LIVE_FILE_SECONDS
            if file.modified >= self._horizon:
                return False
            if file.name.startswith(f"calls/{ATTESTATIONS}/"):
                # Its name does not reveal its run, but it cannot be older than that run.
                return not in_grace and file.modified < oldest_start - _CLOCK_SKEW_SECONDS
            if not file.name.startswith("asks/"):
                return False
            run = (await self._store.backend.read(file.name) or b"").decode(errors="replace")
            return run not in remaining and (run in deleted or not in_grace)

        return await filter_concurrently(is_stale, self._listing.others)

    async def _free_ids(self, deleted: set[str], remaining: set[str], dry_run: bool) -> list[StoredFile]:
        """Return the records of the run ids that may be used again.

        Nothing says when a run that Temporal has forgotten ended, so its age counts from the first `gc` that misses it.
        """

        async def is_free(file: StoredFile) -> bool:
            record = await read_metadata(self._store, file.name, RunIdRecord)
            if record is None or record.run in remaining:
                return False
            if record.run in deleted:
                return True
            # The listing may omit a run that has just started.
            if await self._catalog.describe(record.run):
                return False
            if not (record.forgotten or dry_run):
                await self._store.backend.write(file.name, record.replace(forgotten=True).encode())
            return (file.modified if record.forgotten else self._store_now) <= self._store_now - self._age

        return await filter_concurrently(is_free, await self._store.backend.list_files(RUN_IDS))


def _is_result(file: StoredFile) -> bool:
    """Return whether a file under `calls/` is a result. A claim has a dot in its name."""
    return "." not in file.name


def _is_call(file: StoredFile) -> bool:
    """Return whether a file is the result of a call, and not the checkpoint that every step stores beside those."""
    return _is_result(file) and "/step-" not in file.name
