"""The value store: immutable blobs named by their SHA-256, and the claims and results of calls.

    store.json              format version and id
    values/ab/ab12…         blobs
    calls/RUN/NAME.claim    held while its call is in flight; it counts how often the call was started
    calls/RUN/NAME          the call's result
    asks/ID                 the id of the run that the ask belongs to
    ids/ab/ab12…            that a run has begun under an id
    ids-listed/DIGEST       that `ids` also has a task queue's runs from before ids were recorded
    live/DIGEST             passing notes: that a run is watched, and the end of the reply that it is receiving
    tenants/DIGEST          a namespace and task queue whose runs use the store
    encrypted               the ids of the keys that have been used

It lies in a folder or in a bucket. A file appears whole or not at all, and but for a passing note is durable before the
method that wrote it returns, or in a `batch` before that ends.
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
from .backend import HEADER, ClaimLock, StoreBackend, digest_of, value_name
from .folder import FolderBackend

if TYPE_CHECKING:
    from ..settings import Settings

__all__ = ["Claim", "DamagedValueError", "Store", "StoreUnavailableError", "digest_of", "record_last_store"]

FORMAT_VERSION = 1
_BATCHED_BYTES = 64 * 1024
_KEYS_USED = "encrypted"
_LAST_STORE = "last-store"
_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,99}")


@dataclass
class _Batch:
    is_open: bool = False
    """A task that was begun in a batch may outlive it."""
    blobs: dict[str, bytes] = field(default_factory=dict)


_NO_BATCH = _Batch()


class Store:
    def __init__(self, where: Path | StoreBackend) -> None:
        self.folder = where if isinstance(where, Path) else None
        self.backend = FolderBackend(where, keyring()) if isinstance(where, Path) else where
        self.location = self.backend.location
        self.id = self._identify()
        self._keys = self.backend.keys
        self._batch: ContextVar[_Batch] = ContextVar("batch")
        self._keys_used = (self.backend.read_now(_KEYS_USED) or b"").decode(errors="replace").split()

    @classmethod
    def of(cls, project: Project, settings: "Settings") -> "Store":
        """The project's store. The one that its worker last used is never made anew, which would hide the loss."""
        where = _place_of(project, settings)
        medium = FolderBackend(where, keyring()) if isinstance(where, Path) else where
        note, used = project.state / _LAST_STORE, None
        with suppress(OSError):
            used = note.read_bytes()
        if used == _setting(settings) and medium.read_now(HEADER) is None:
            raise StoreUnavailableError(
                f"the value store {medium.place} is gone, and with it the inputs, results and asks of the project's "
                f"runs. Mount or restore it. To begin with an empty store instead, stop the workers (`chainwright "
                f"down`) and delete {note}"
            )
        return cls(where)

    def check(self) -> None:
        """Refuse a store in which this process could not make calls safely. It blocks."""
        self._require_key()
        self.backend.check()

    async def put(self, blob: bytes) -> str:
        return (await self.put_all([blob]))[0]

    async def put_all(self, blobs: Sequence[bytes]) -> list[str]:
        batch = self._batch.get(_NO_BATCH)
        # Hashing a large one would hold up the event loop.
        if not batch.is_open or sum(map(len, blobs)) > _BATCHED_BYTES:
            await self._note_key()
            return await self.backend.put_values(blobs)
        digests = [digest_of(blob) for blob in blobs]
        batch.blobs.update(zip(digests, blobs, strict=True))
        return digests

    @asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Small values that are stored inside are written together: before a call's result, and at the end.

        No digest may leave the block in any other way, since nobody else can read its value until then.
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
    async def batched_values(self) -> AsyncIterator[list[bytes]]:
        """Those that are waiting, for the block to write."""
        blobs = self._batch.get(_NO_BATCH).blobs
        if waiting := dict(blobs):
            await self._note_key()
        yield list(waiting.values())
        for digest in waiting:
            blobs.pop(digest, None)

    async def _flush(self) -> None:
        async with self.batched_values() as values:
            if values:
                await self.backend.put_values(values)

    async def _note_key(self) -> None:
        self._require_key()
        if self._keys.current and self._keys.current not in self._keys_used:
            used = [*self._keys_used, self._keys.current]
            await self.backend.write(_KEYS_USED, "\n".join(used).encode())
            self._keys_used = used

    async def get(self, digest: str) -> bytes:
        return (await self.get_all([digest]))[0]

    async def get_prefix(self, digest: str, size: int) -> bytes:
        """The first bytes of a value, only to be shown: from a plain folder they are read alone, and so unchecked."""
        if self.folder and not self._keys_used:
            with suppress(OSError), (self.folder / value_name(_checked(digest))).open("rb") as file:
                if len(start := file.read(size)) == size and key_id_of(start) is None:
                    return start
        return (await self.get(digest))[:size]

    async def get_all(self, digests: Sequence[str]) -> list[bytes]:
        held = self._batch.get(_NO_BATCH).blobs
        found = {digest: held[digest] for digest in digests if digest in held}
        if others := [_checked(digest) for digest in digests if digest not in found]:
            found.update(zip(others, await self.backend.get_values(others), strict=True))
        return [found[digest] for digest in digests]

    async def index_ask(self, ask: str, run_id: str) -> None:
        await self.backend.write(f"asks/{_checked(ask)}", run_id.encode())

    async def run_of_ask(self, ask: str) -> str | None:
        found = await self.backend.read(f"asks/{ask}") if _NAME.fullmatch(ask) else None
        return None if found is None else found.decode(errors="replace")

    async def put_live(self, name: str, blob: bytes | None) -> None:
        """Replace a passing note, or with None remove it."""
        file = _live_name(name)
        if blob is None:
            await self.backend.delete([file])
        else:
            await self.backend.write(file, self._keys.encrypt(blob, file), durable=False)

    async def get_live(self, name: str, seconds: float) -> bytes | None:
        """The note, unless it is older than `seconds`: its writer may have been killed."""
        stored = await self.backend.read(file := _live_name(name), within=seconds)
        return stored and self._keys.decrypt(stored, file)

    @asynccontextmanager
    async def claim(self, run: str, name: str) -> AsyncIterator["Claim"]:
        """Hold a call's claim, waiting for as long as a living process holds it."""
        file = f"calls/{_checked(run)}/{_checked(name)}"
        async with self.backend.claim(file) as hold:
            yield Claim(self, hold, file)

    def open_result(self, file: str, stored: bytes) -> bytes:
        seal, _, result = self._keys.decrypt(stored, file).partition(b"\n")
        if seal != _seal(result):
            raise DamagedValueError(f"the stored result {self.location}/{file} is damaged")
        return result

    def _require_key(self) -> None:
        """A process with no key, or a wrong one, must not write what is plain or what the others cannot read."""
        if self._keys_used and not any(key in self._keys_used for key in self._keys.ids):
            raise self._keys.lacks(f"the value store {self.location}", self._keys_used[-1:])

    def _identify(self) -> str:
        found = self.backend.open(json.dumps({"version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}).encode())
        try:
            header = json.loads(found)
            version, identity = int(header["version"]), str(header["id"])
        except (ValueError, KeyError, TypeError):
            raise DamagedValueError(f"{self.location}/{HEADER} is damaged; restore it from a backup") from None
        if version > FORMAT_VERSION:
            raise UnavailableError(f"{self.location} was written by a newer Chainwright; upgrade this one")
        return identity


class Claim:
    """The sole right to make one call and to store its result."""

    def __init__(self, store: Store, hold: ClaimLock, file: str) -> None:
        self._store = store
        self._hold = hold
        self._file = file

    @property
    def starts(self) -> int:
        """How often the call was started."""
        return self._hold.starts

    async def result(self) -> bytes | None:
        stored = await self._hold.result()
        return None if stored is None else self._store.open_result(self._file, stored)

    async def start(self, *, repeatable: bool = False) -> None:
        """Record, before the call is made, that it may have been. Raises `ClaimLostError` if it must not be.

        A repeatable call would be made again either way, so it need not wait for the record to outlast a power cut.
        """
        await self._hold.start(durable=not repeatable)

    async def finish(self, result: bytes) -> bytes:
        """The result that counts: this one, unless an owner that had been taken for dead has stored its own."""
        sealed = self._store.backend.keys.encrypt(_seal(result) + b"\n" + result, self._file)
        async with self._store.batched_values() as values:
            first = await self._hold.finish(sealed, values)
        return result if first is None else self._store.open_result(self._file, first)


def record_last_store(project: Project, settings: "Settings") -> None:
    """Have `Store.of` expect the store from now on."""
    # On a cluster the project may have no state folder, or a read-only one.
    with suppress(OSError):
        (project.state / _LAST_STORE).write_bytes(_setting(settings))


def _setting(settings: "Settings") -> bytes:
    """Not the store's place, which changes when the project moves."""
    return os.fsencode(settings.store or "store")


def _place_of(project: Project, settings: "Settings") -> Path | StoreBackend:
    if isinstance(settings.store, str):
        from .s3 import S3Backend

        return S3Backend(settings.store, keyring(), instance_credentials=settings.store_instance_credentials)
    if settings.store is not None:
        return project.root / settings.store.expanduser()
    try:
        return project.create_state_folder() / "store"
    except OSError as error:
        raise StoreUnavailableError(f"cannot create {project.state}: {error.strerror}") from error


def _live_name(name: str) -> str:
    return f"live/{digest_of(name.encode())[:32]}"


def _seal(result: bytes) -> bytes:
    return digest_of(result)[:16].encode()


def _checked(name: str) -> str:
    # Names come from workflow inputs, which anyone in the namespace can write; none may lead out of the store.
    if not _NAME.fullmatch(name):
        raise DamagedValueError(f"{name[:80]!r} is not the name of a stored value")
    return name
