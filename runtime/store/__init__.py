"""The store: immutable values named by their SHA-256, and the claims and results of calls.

    store.json              the format version and the store's id
    values/ab/ab12…         values
    calls/RUN/NAME.claim    locked while the call is in flight; counts how often the call was started
    calls/RUN/NAME          the call's result
    asks/ID                 the id of the run that the ask belongs to
    ids/ab/ab12…            a run id that has been used
    ids-listed/DIGEST       marks a task queue whose older runs have been added to `ids`
    live/DIGEST             short-lived: a mark that a run is watched, or the tail of a reply that is streaming
    tenants/DIGEST          a namespace and task queue whose runs use the store
    encrypted               the ids of the keys that have been used

A `StoreBackend` keeps these files in a folder or an S3 bucket. Except under `live/`, a file is durable when the method
that wrote it returns or, in a `Store.batch`, when the batch ends.

Handlers import this package, so it must load neither Temporal's SDK nor an HTTP client. For that reason the S3 backend
is imported only when it is used.
"""

import json
import os
import re
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ...schemas.errors import UnavailableError
from ..encryption import key_id_of, keyring
from ..errors import DamagedValueError, StoreUnavailableError
from ..project import Project
from .backend import HEADER, ClaimLock, StoreBackend, digest_of, value_path
from .folder import FolderBackend

if TYPE_CHECKING:
    from ..settings import Settings

__all__ = ["Claim", "DamagedValueError", "Store", "StoreUnavailableError", "digest_of", "record_last_store"]

FORMAT_VERSION = 1
_MAX_BATCHED_BYTES = 64 * 1024
_KEYS_FILE = "encrypted"
_LAST_STORE_FILE = "last-store"
_SAFE_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,99}")


@dataclass
class _Batch:
    is_open: bool = False
    """A task that was created in a batch inherits it, and may outlive it."""
    blobs: dict[str, bytes] = field(default_factory=dict)


_NO_BATCH = _Batch()


class Store:
    """Adds batching, checksums and checks of names and keys to a backend."""

    def __init__(self, where: Path | StoreBackend) -> None:
        self.backend = FolderBackend(where, keyring()) if isinstance(where, Path) else where
        self.folder = self.backend.root if isinstance(self.backend, FolderBackend) else None
        self.location = self.backend.location
        self.id = self._open()
        self._keys = self.backend.keys
        self._keys_used = (self.backend.read_blocking(_KEYS_FILE) or b"").decode(errors="replace").split()
        self._batch: ContextVar[_Batch] = ContextVar("batch")

    @classmethod
    def of(cls, project: Project, settings: "Settings") -> "Store":
        """Open the project's store. If the one that a worker last used is gone, raise rather than hide the loss."""
        backend = _create_backend(project, settings)
        marker, last_used = project.state / _LAST_STORE_FILE, None
        with suppress(OSError):
            last_used = marker.read_bytes()
        if last_used == _store_setting(settings) and backend.read_blocking(HEADER) is None:
            raise StoreUnavailableError(
                f"the value store {backend.location} is gone, and with it the inputs, results and asks of the "
                "project's runs. Mount or restore it. To start with an empty store instead, stop the workers "
                f"(`chainwright down`) and delete {marker}"
            )
        return cls(backend)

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
            return await self.backend.put_values(blobs)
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
        """Return the first bytes of a value, for display. From an unencrypted folder they are read unverified."""
        if self.folder and not self._keys_used:
            with suppress(OSError), (self.folder / value_path(_safe_name(digest))).open("rb") as file:
                if len(prefix := file.read(size)) == size and key_id_of(prefix) is None:
                    return prefix
        return (await self.get(digest))[:size]

    @asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Collect the small values that the block stores, and write them with a call's result or at the block's end.

        No other process can read them until then, so their digests must not leave the block in any other way.
        """
        token = self._batch.set(batch := _Batch(is_open=True))
        try:
            yield
        except Exception:
            # An error can carry digests too.
            await self._flush()
            raise
        else:
            await self._flush()
        finally:
            batch.is_open = False
            self._batch.reset(token)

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
        file = f"calls/{_safe_name(run)}/{_safe_name(name)}"
        async with self.backend.claim(file) as lock:
            yield Claim(self, lock, file)

    def encode_result(self, file: str, result: bytes) -> bytes:
        """Return the content of a result file: a checksum and the result, encrypted if there is a key."""
        return self._keys.encrypt(_checksum(result) + b"\n" + result, file)

    def decode_result(self, file: str, stored: bytes) -> bytes:
        checksum, _, result = self._keys.decrypt(stored, file).partition(b"\n")
        if checksum != _checksum(result):
            raise DamagedValueError(f"the stored result {self.location}/{file} is damaged")
        return result

    async def index_ask(self, ask: str, run_id: str) -> None:
        """Record which run an ask belongs to, so that it can be answered by its id alone."""
        await self.backend.write(f"asks/{_safe_name(ask)}", run_id.encode())

    async def run_of_ask(self, ask: str) -> str | None:
        found = await self.backend.read(f"asks/{ask}") if _SAFE_NAME.fullmatch(ask) else None
        return None if found is None else found.decode(errors="replace")

    async def put_live(self, name: str, blob: bytes | None) -> None:
        """Replace a short-lived file, or with `None` delete it."""
        file = _live_path(name)
        if blob is None:
            await self.backend.delete([file])
        else:
            await self.backend.write(file, self._keys.encrypt(blob, file), durable=False)

    async def get_live(self, name: str, max_age: float) -> bytes | None:
        """Return a short-lived file unless it is older than `max_age` seconds, as when its writer was killed."""
        stored = await self.backend.read(file := _live_path(name), max_age=max_age)
        return stored and self._keys.decrypt(stored, file)

    def _open(self) -> str:
        """Create the store if it is new, and return its id."""
        found = self.backend.open(json.dumps({"version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}).encode())
        try:
            header = json.loads(found)
            version, store_id = int(header["version"]), str(header["id"])
        except (ValueError, KeyError, TypeError):
            raise DamagedValueError(f"{self.location}/{HEADER} is damaged; restore it from a backup") from None
        if version > FORMAT_VERSION:
            raise UnavailableError(f"{self.location} was written by a newer Chainwright; upgrade this one")
        return store_id

    async def _flush(self) -> None:
        async with self.pending_values() as values:
            if values:
                await self.backend.put_values(values)

    async def _record_key(self) -> None:
        self._require_key()
        if self._keys.current and self._keys.current not in self._keys_used:
            used = [*self._keys_used, self._keys.current]
            await self.backend.write(_KEYS_FILE, "\n".join(used).encode())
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
        stored = await self._lock.result()
        return None if stored is None else self._store.decode_result(self._file, stored)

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
        return result if earlier is None else self._store.decode_result(self._file, earlier)


def record_last_store(project: Project, settings: "Settings") -> None:
    """Make `Store.of` require the configured store to exist from now on."""
    # On a cluster the project may have no state folder, or a read-only one.
    with suppress(OSError):
        (project.state / _LAST_STORE_FILE).write_bytes(_store_setting(settings))


def _store_setting(settings: "Settings") -> bytes:
    # The setting rather than the store's location, which changes when the project is moved.
    return os.fsencode(settings.store or "store")


def _create_backend(project: Project, settings: "Settings") -> StoreBackend:
    if isinstance(settings.store, str):
        from .s3 import S3Backend

        return S3Backend(settings.store, keyring(), instance_credentials=settings.store_instance_credentials)
    if settings.store is not None:
        return FolderBackend(project.root / settings.store.expanduser(), keyring())
    try:
        return FolderBackend(project.create_state_folder() / "store", keyring())
    except OSError as error:
        raise StoreUnavailableError(f"cannot create {project.state}: {error.strerror}") from error


def _live_path(name: str) -> str:
    return f"live/{digest_of(name.encode())[:32]}"


def _checksum(result: bytes) -> bytes:
    return digest_of(result)[:16].encode()


def _safe_name(name: str) -> str:
    # Names come from workflow inputs, which anyone in the namespace can write, and must not lead out of the store.
    if not _SAFE_NAME.fullmatch(name):
        raise DamagedValueError(f"{name[:80]!r} is not the name of a stored value")
    return name
