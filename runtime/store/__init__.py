"""The store: immutable values named by their SHA-256, and the claims and results of calls.

    store.json              the format version and the store's id
    values/ab/ab12…         values
    calls/RUN/NAME.claim    locked while the call is in flight; counts how often the call was started
    calls/RUN/NAME          the call's result
    asks/ID                 the id of the run that the ask belongs to
    events/…                events that no wait has taken, and the runs that wait; see `events.py`
    ids/ab/ab12…            a run id that has been used
    ids-listed/DIGEST       marks a task queue whose older runs have been added to `ids`
    live/DIGEST[/ITEM]      short-lived: a mark that a run is watched, or a reply that is streaming
    tenants/DIGEST          a namespace and task queue whose runs use the store
    encrypted               the ids of the keys that have been used

A `StoreBackend` keeps these files in a SQLite database or an S3 bucket. Except under `live/`, a file is durable when
the method that wrote it returns or, in a `Store.batch`, when the batch ends.

Handlers import this package, so it must load neither Temporal's SDK nor an HTTP client. For that reason the S3 backend
is imported only when it is used.
"""

import os
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..encryption import key_id_of, keyring
from ..errors import DamagedValueError, OldWorkerError, StoreUnavailableError
from ..project import Project
from .backend import KEYS_FILE, ClaimLock, Header, StoreBackend, StoredFile, digest_of, value_path
from .sqlite import SqliteBackend, read_header

if TYPE_CHECKING:
    from ..settings import Settings

__all__ = [
    "Claim",
    "DamagedValueError",
    "Store",
    "StoreUnavailableError",
    "digest_of",
    "migrate_store",
    "needs_migration",
    "record_last_store",
    "require_store",
    "store_folder",
]

_MAX_BATCHED_BYTES = 64 * 1024
_MIGRATION_POLL_SECONDS = 0.25
_LAST_STORE_FILE = "last-store"
_SAFE_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,99}")


@dataclass
class _Batch:
    is_open: bool = False
    """A task that was created in a batch inherits it, and may outlive it."""
    needs_sync: bool = False
    blobs: dict[str, bytes] = field(default_factory=dict)


_NO_BATCH = _Batch()


class Store:
    """Adds batching, checksums and checks of names and keys to a backend."""

    def __init__(self, where: Path | StoreBackend) -> None:
        self.backend = SqliteBackend(where, keyring()) if isinstance(where, Path) else where
        self.folder = self.backend.root if isinstance(self.backend, SqliteBackend) else None
        self.location = self.backend.location
        self.id = self.backend.open(Header(self.backend.format_version, uuid.uuid4().hex[:12])).id
        self._keys = self.backend.keys
        self._keys_used = (self.backend.read_blocking(KEYS_FILE) or b"").decode(errors="replace").split()
        self._batch: ContextVar[_Batch] = ContextVar("batch")

    @classmethod
    def of(cls, project: Project, settings: "Settings") -> "Store":
        """Open the project's store. If the one that a worker last used is gone, raise rather than hide the loss."""
        return cls(_existing_backend(project, settings))

    def check(self) -> None:
        """Raise if this process could not safely make calls with the store. This blocks."""
        self._require_key()
        self.backend.check()

    async def put(self, blob: bytes) -> str:
        return (await self.put_all([blob]))[0]

    async def put_all(self, blobs: Sequence[bytes]) -> list[str]:
        """Store values, and return their digests."""
        batch = self._batch.get(_NO_BATCH)
        # Large values bypass the batch, because hashing them here would block the event loop.
        if not batch.is_open or sum(map(len, blobs)) > _MAX_BATCHED_BYTES:
            await self._record_key()
            digests = await self.backend.put_values(blobs)
            await self.make_durable()
            return digests
        digests = [digest_of(blob) for blob in blobs]
        batch.blobs.update(zip(digests, blobs, strict=True))
        return digests

    async def get(self, digest: str) -> bytes:
        return (await self.get_all([digest]))[0]

    async def get_all(self, digests: Sequence[str]) -> list[bytes]:
        pending = self._batch.get(_NO_BATCH).blobs
        found = {digest: pending[digest] for digest in digests if digest in pending}
        if missing := [_safe_name(digest) for digest in digests if digest not in found]:
            found.update(zip(missing, await self.backend.get_values(missing), strict=True))
        return [found[digest] for digest in digests]

    async def get_prefix(self, digest: str, size: int) -> bytes:
        """Return the first bytes of a value, for display. From an unencrypted database they are read unverified."""
        if not self._keys_used:
            prefix = await self.backend.read_prefix(value_path(_safe_name(digest)), size)
            if prefix and len(prefix) == size and key_id_of(prefix) is None:
                return prefix
        return (await self.get(digest))[:size]

    @asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Collect the small values that the block stores, and write them with a call's result or at the block's end.

        No other process can read them until then, so their digests must not leave the block in any other way. All that
        the block writes shares one sync at its end.
        """
        token = self._batch.set(batch := _Batch(is_open=True))
        try:
            yield
        except Exception:
            # An error can carry digests too.
            await self._end_batch(batch)
            raise
        else:
            await self._end_batch(batch)
        finally:
            batch.is_open = False
            self._batch.reset(token)

    async def make_durable(self) -> None:
        """Make the writes so far survive a power cut: when the current batch ends, or else now."""
        if (batch := self._batch.get(_NO_BATCH)).is_open:
            batch.needs_sync = True
        else:
            await self.backend.sync()

    @asynccontextmanager
    async def pending_values(self) -> AsyncIterator[list[bytes]]:
        """Yield the current batch's values for the block to write. They leave the batch if the block succeeds."""
        blobs = self._batch.get(_NO_BATCH).blobs
        if pending := dict(blobs):
            await self._record_key()
        yield list(pending.values())
        for digest in pending:
            blobs.pop(digest, None)

    @asynccontextmanager
    async def claim(self, run: str, name: str) -> AsyncIterator["Claim"]:
        """Hold a call's claim. This waits for as long as a live process holds it."""
        file = _call_path(run, name)
        async with self.backend.claim(file) as lock:
            yield Claim(self, lock, file)

    async def result(self, run: str, name: str) -> bytes | None:
        """Return a call's stored result, without waiting for its claim."""
        return await self.get_file(_call_path(run, name))

    async def accept_result(self, file: str, stored: bytes | None) -> bytes | None:
        """Decode a result that has been read. Its writer may not have synced it, so this makes it durable."""
        if stored is None:
            return None
        await self.make_durable()
        return self.decode_result(file, stored)

    def encode_result(self, file: str, result: bytes) -> bytes:
        """Return the content of a result file: a checksum and the result, encrypted if there is a key."""
        return self._keys.encrypt(_checksum(result) + b"\n" + result, file)

    def decode_result(self, file: str, stored: bytes) -> bytes:
        checksum, _, result = self._keys.decrypt(stored, file).partition(b"\n")
        if checksum != _checksum(result):
            raise DamagedValueError(f"the stored result {self.location}/{file} is damaged")
        return result

    async def put_file(self, file: str, content: bytes) -> None:
        """Write a file durably, with a checksum and encryption like a call's result."""
        await self._record_key()
        await self.backend.write(file, self.encode_result(file, content))

    async def get_file(self, file: str) -> bytes | None:
        """Return what `put_file` or a claim has written, without waiting for the claim."""
        return await self.accept_result(file, await self.backend.read(file))

    async def index_ask(self, ask: str, run_id: str) -> None:
        """Record which run an ask belongs to, so that it can be answered by its id alone."""
        await self.backend.write(f"asks/{_safe_name(ask)}", run_id.encode(), durable=False)
        await self.make_durable()

    async def run_of_ask(self, ask: str) -> str | None:
        found = await self.backend.read(f"asks/{ask}") if _SAFE_NAME.fullmatch(ask) else None
        return None if found is None else found.decode(errors="replace")

    async def put_live(self, name: str, blob: bytes | None, item: str = "") -> None:
        """Replace a short-lived file, or with `None` delete it. With `item`, `name` is its folder."""
        file = _live_path(name, item)
        if blob is None:
            await self.backend.delete([file])
        else:
            await self.backend.write(file, self._keys.encrypt(blob, file), durable=False)

    async def get_live(self, name: str, max_age: float, item: str = "") -> bytes | None:
        """Return a short-lived file unless it is older than `max_age` seconds, as when its writer was killed."""
        stored = await self.backend.read(file := _live_path(name, item), max_age=max_age)
        return stored and self._keys.decrypt(stored, file)

    async def list_live(self, name: str, max_age: float) -> dict[str, StoredFile]:
        """Return a folder's short-lived files by item, and delete those that are older than `max_age` seconds."""
        files, oldest = await self.backend.list_files(_live_path(name)), time.time() - max_age
        if expired := [file.name for file in files if file.modified <= oldest]:
            await self.backend.delete(expired)
        return {file.name.rpartition("/")[2]: file for file in files if file.modified > oldest}

    async def _end_batch(self, batch: _Batch) -> None:
        batch.is_open = False
        async with self.pending_values() as values:
            if values:
                await self.backend.put_values(values)
        if values or batch.needs_sync:
            await self.backend.sync()

    async def _record_key(self) -> None:
        self._require_key()
        if self._keys.current and self._keys.current not in self._keys_used:
            used = [*self._keys_used, self._keys.current]
            await self.backend.write(KEYS_FILE, "\n".join(used).encode())
            self._keys_used = used

    def _require_key(self) -> None:
        # Without one of the store's keys, this process would write plain text, or data that no other can read.
        if self._keys_used and not any(key in self._keys_used for key in self._keys.ids):
            raise self._keys.missing_key_error(f"the value store {self.location}", self._keys_used[-1])


class Claim:
    """The exclusive right to make one call and to store its result."""

    def __init__(self, store: Store, lock: ClaimLock, file: str) -> None:
        self._store = store
        self._lock = lock
        self._file = file

    @property
    def starts(self) -> int:
        """The number of times that the call has been started."""
        return self._lock.starts

    async def result(self) -> bytes | None:
        return await self._store.accept_result(self._file, await self._lock.result())

    async def start(self, *, repeatable: bool = False) -> None:
        """Record that the call is about to be made. Raise `ClaimLostError` if it must not be.

        A repeatable call is made again after a crash anyway, so its record need not survive a power cut.
        """
        await self._lock.start(durable=not repeatable)

    async def finish(self, result: bytes) -> bytes:
        """Store the result and return it. If an owner that was presumed dead stored one first, return that instead."""
        content = self._store.encode_result(self._file, result)
        async with self._store.pending_values() as values:
            earlier = await self._lock.finish(content, values)
        await self._store.make_durable()
        return result if earlier is None else self._store.decode_result(self._file, earlier)


def require_store(project: Project, settings: "Settings") -> None:
    """Raise if the store that a worker last used is gone. This neither creates nor migrates one."""
    _existing_backend(project, settings)


def needs_migration(project: Project, settings: "Settings") -> bool:
    """Return whether the project's store has an earlier format, so that opening it would migrate it."""
    if isinstance(settings.store, str):
        return False
    header = read_header(store_folder(project, settings))
    return header is not None and header.version < SqliteBackend.format_version


def migrate_store(project: Project, settings: "Settings", announce: Callable[[str], None]) -> None:
    """Migrate the store if it needs that. This blocks until no worker of an earlier release is making a call."""
    if not needs_migration(project, settings):
        return
    announce("Migrating the value store to SQLite")
    announced = False
    while True:
        with suppress(OldWorkerError):
            Store.of(project, settings)
            return
        if not announced:
            announce("Waiting for the workers of the earlier release to finish their calls")
            announced = True
        time.sleep(_MIGRATION_POLL_SECONDS)


def store_folder(project: Project, settings: "Settings") -> Path:
    """Return the folder of a store that is not a bucket."""
    return project.root / settings.store.expanduser() if isinstance(settings.store, Path) else project.state / "store"


def record_last_store(project: Project, settings: "Settings") -> None:
    """Make `Store.of` require the configured store to exist from now on."""
    # On a cluster the project may have no state folder, or a read-only one.
    with suppress(OSError):
        (project.state / _LAST_STORE_FILE).write_bytes(_store_setting(settings))


def _store_setting(settings: "Settings") -> bytes:
    # The setting rather than the store's location, which changes when the project is moved.
    return os.fsencode(settings.store or "store")


def _existing_backend(project: Project, settings: "Settings") -> StoreBackend:
    backend = _create_backend(project, settings)
    marker, last_used = project.state / _LAST_STORE_FILE, None
    with suppress(OSError):
        last_used = marker.read_bytes()
    if last_used == _store_setting(settings) and backend.read_header() is None:
        raise StoreUnavailableError(
            f"the value store {backend.location} is gone, and with it the inputs, results and asks of the "
            "project's runs. Mount or restore it. To start with an empty store instead, stop the workers "
            f"(`chainwright down`) and delete {marker}"
        )
    return backend


def _create_backend(project: Project, settings: "Settings") -> StoreBackend:
    if isinstance(settings.store, str):
        from .s3 import S3Backend

        return S3Backend(settings.store, keyring(), instance_credentials=settings.store_instance_credentials)
    if settings.store is None:
        try:
            project.create_state_folder()
        except OSError as error:
            raise StoreUnavailableError(f"cannot create {project.state}: {error.strerror}") from error
    return SqliteBackend(store_folder(project, settings), keyring())


def _call_path(run: str, name: str) -> str:
    return f"calls/{_safe_name(run)}/{_safe_name(name)}"


def _live_path(name: str, item: str = "") -> str:
    return f"live/{digest_of(name.encode())[:32]}/{item}".removesuffix("/")


def _checksum(result: bytes) -> bytes:
    return digest_of(result)[:16].encode()


def _safe_name(name: str) -> str:
    # Names come from workflow inputs, which anyone in the namespace can write, and must not lead out of the store.
    if not _SAFE_NAME.fullmatch(name):
        raise DamagedValueError(f"{name[:80]!r} is not the name of a stored value")
    return name
