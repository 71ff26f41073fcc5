"""The mailboxes in which events are kept until a wait takes them.

    events/TO/TOPIC/kept/TIME-ID    an event that no wait has taken
    events/TO/TOPIC/taken/ID        which wait took it; written once, so no second wait can
    events/TO/TOPIC/waits/WAIT      the id of a run that is waiting
    events/locks/TOPIC              held by one sender or one wait at a time

TOPIC stands for an event's name and key, and TO for one run or for all the runs of a scope.

A sender wakes the waiting runs first and stores its event second, both under the lock. A woken run needs the lock to
look. So wherever a sender is killed, either there is no event, or every run that could take it is about to find it.
"""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from ...schemas.events import Event, describe_event
from . import Claim, Store, digest_of
from .backend import StoredFile

KEPT_FOR = timedelta(seconds=limits.EVENT_KEPT_SECONDS)
_FOLDER = "events"

Wake = Callable[[Sequence[str]], Awaitable[Collection[str]]]
"""Wakes the runs with these ids, and returns those that have not ended."""


class MailboxFullError(RefusedError):
    """So many events of one name and key are kept that no more are accepted."""


class KeptEvent(Frozen):
    """An event with the name of its file."""

    file: str
    event: Event


class Taking(Frozen):
    """The record of which wait took an event."""

    wait: str
    run: str
    refusal: str | None = None
    """Why the wait discarded the event and went on, if it did."""


def to_run(run_id: str) -> str:
    """Return the address of one run and its child workflows."""
    return f"run-{_digest(run_id)}"


def to_scope(task_queue: str, scope: str) -> str:
    """Return the address of whichever of a project's runs in this scope waits."""
    return f"scope-{_digest(task_queue, scope)}"


@dataclass(frozen=True)
class Topic:
    """The mailboxes of one name and key, one for each address."""

    store: Store
    namespace_id: str
    """Projects with separate servers may share a store, and use the same run ids."""
    name: str
    key: str

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        async with self.store.backend.claim(f"{_FOLDER}/locks/{self._digest}") as lock:
            yield
            # On a bucket the lock is a lease. This raises if it was lost, and the caller then repeats its work.
            await lock.start(durable=False)

    async def post(self, to: str, event: Event, identity: str, wake: Wake, at: datetime | None = None) -> int | None:
        """Keep an event, and return how many runs wait for it. Return `None` if its `identity` was seen before."""
        box, identity = self._box(to), _digest(identity)
        async with self.locked():
            if await self.store.backend.read(f"{box}/taken/{identity}") is not None:
                return None
            kept = await self._list(f"{box}/kept")
            is_new = not any(file.endswith(identity) for file in kept)
            if is_new and sum(_time_of(file) > datetime.now(UTC) - KEPT_FOR for file in kept) >= limits.EVENTS_KEPT:
                raise MailboxFullError(
                    f"no wait has taken the last {limits.EVENTS_KEPT:,} of the {describe_event(self.name, self.key)}, "
                    "and no more are kept; start a run that waits for them"
                )
            woken = await self._wake(box, wake)
            if not is_new:
                return None
            microseconds = round((at or datetime.now(UTC)).timestamp() * 1e6)
            await self.store.put_file(f"{box}/kept/{microseconds:020}-{identity}", event.encode())
            return woken

    async def has_seen(self, to: str, identity: str) -> bool:
        kept = await self._list(f"{self._box(to)}/kept")
        return any(file.endswith(_digest(identity)) for file in kept) or await self.taking(to, identity) is not None

    async def taking(self, to: str, identity: str) -> Taking | None:
        """Return which wait took an event, if one has."""
        stored = await self.store.get_file(f"{self._box(to)}/taken/{_digest(identity)}")
        return None if stored is None else Taking.model_validate_json(stored)

    async def oldest(self, addresses: Sequence[str], since: datetime, until: datetime | None) -> KeptEvent | None:
        """Return the oldest event that counts for a wait with this start and deadline. The caller holds the lock."""
        files = [file for to in addresses for file in await self._list(f"{self._box(to)}/kept")]
        for at, file in sorted((_time_of(file), file) for file in files):
            if since - KEPT_FOR < at and (until is None or at < until) and (stored := await self.store.get_file(file)):
                return KeptEvent(file=file, event=Event.model_validate_json(stored))
        return None

    async def take(self, kept: KeptEvent, taking: Taking) -> Taking:
        """Record that a wait takes the event, unless one has already. Return the record that counts."""
        file = _taken_path(kept.file)
        async with self.store.backend.claim(file) as lock:
            stored = await Claim(self.store, lock, file).finish(taking.encode())
        await self.store.backend.delete([kept.file])
        return Taking.model_validate_json(stored)

    async def subscribe(self, addresses: Sequence[str], wait: str, run_id: str) -> None:
        """Have senders wake this run. The caller holds the lock."""
        for to in addresses:
            await self.store.backend.write(f"{self._box(to)}/waits/{wait}", run_id.encode(), durable=False)
        await self.store.make_durable()

    async def unsubscribe(self, addresses: Sequence[str], wait: str) -> None:
        await self.store.backend.delete([f"{self._box(to)}/waits/{wait}" for to in addresses])

    async def _wake(self, box: str, wake: Wake) -> int:
        runs = {file: await _run_in(self.store, file) for file in await self._list(f"{box}/waits")}
        woken = await wake([*filter(None, runs.values())])
        # These were cancelled while they waited. One that is retried looks in the mailbox and subscribes again.
        await self.store.backend.delete([file for file, run in runs.items() if run not in woken])
        return len(woken)

    async def _list(self, folder: str) -> list[str]:
        return [file.name for file in await self.store.backend.list_files(folder)]

    @property
    def _digest(self) -> str:
        return _digest(self.namespace_id, self.name, self.key)

    def _box(self, to: str) -> str:
        return f"{_FOLDER}/{to}/{self._digest}"


async def stale_event_files(store: Store, now: float, deleted: set[str], remaining: set[str]) -> list[StoredFile]:
    """Return the files that `gc` may delete, given the store's time and the runs that it deletes and keeps."""
    gone, alive = set(map(to_run, deleted - remaining)), set(map(to_run, remaining))
    boxes: defaultdict[tuple[str, ...], list[StoredFile]] = defaultdict(list)
    for file in await store.backend.list_files(_FOLDER):
        boxes[tuple(file.name.split("/")[1:3])].append(file)
    stale = []
    for (to, _), files in boxes.items():
        old = {file.name for file in files if to in gone or file.modified < now - limits.EVENT_KEPT_SECONDS}
        waits = {file.name: await _run_in(store, file.name) for file in files if "/waits/" in file.name}
        waiting = {name for name, run in waits.items() if run in remaining or not (run in deleted or name in old)}
        # An event that came in time stays for its wait, however long that has no worker.
        kept = {file.name for file in files if "/kept/" in file.name and (waiting or file.name not in old)}
        # A run's signals are read from its history more than once, so which were taken is known for as long as the run.
        taken = {file.name for file in files if "/taken/" in file.name and to in alive} | set(map(_taken_path, kept))
        unneeded = (old | waits.keys()) - waiting - kept - taken
        stale += [file for file in files if file.name in unneeded]
    return stale


async def _run_in(store: Store, file: str) -> str:
    return (await store.backend.read(file) or b"").decode(errors="replace")


def _taken_path(kept_file: str) -> str:
    box, _, name = kept_file.partition("/kept/")
    return f"{box}/taken/{name.partition('-')[2]}"


def _time_of(kept_file: str) -> datetime:
    return datetime.fromtimestamp(int(kept_file.rpartition("/")[2].partition("-")[0]) / 1e6, UTC)


def _digest(*parts: str) -> str:
    return digest_of(json.dumps(parts).encode())[:32]
