"""The value store: a folder of immutable blobs named by their SHA-256, and the claims and results of calls.

    store.json              format version and id
    values/ab/ab12…         blobs
    calls/RUN/NAME.claim    locked while its call is in flight; one byte for each time the call was started
    calls/RUN/NAME          the call's result
    asks/ID                 the id of the run that the ask belongs to
    live/DIGEST             passing notes: that a run is watched, and the end of the reply that it is receiving

A file appears whole or not at all, and but for a passing note is on disk before the method that wrote it returns.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ..schemas.errors import UnavailableError
from .project import Project
from .settings import Settings

FORMAT_VERSION = 1
_CLAIM_POLL_SECONDS = 0.05
_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,99}")

T = TypeVar("T")


class StoreUnavailableError(UnavailableError):
    """The store cannot be read or written now. Trying again may help."""


class DamagedValueError(UnavailableError):
    """Something that was stored is missing or has changed. Trying again cannot help."""


def digest_of(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.id = self._identify()
        except OSError as error:
            raise self._unavailable(error) from error

    @classmethod
    def of(cls, project: Project, settings: Settings) -> "Store":
        if settings.store is not None:
            return cls(project.root / settings.store.expanduser())
        try:
            return cls(project.make_state() / "store")
        except OSError as error:
            raise StoreUnavailableError(f"cannot create {project.state}: {error.strerror}") from error

    async def put(self, blob: bytes) -> str:
        return (await self.put_all([blob]))[0]

    async def put_all(self, blobs: Sequence[bytes]) -> list[str]:
        return await self._off_loop(lambda: self._put_all(blobs))

    async def get(self, digest: str) -> bytes:
        return (await self.get_all([digest]))[0]

    async def get_all(self, digests: Sequence[str]) -> list[bytes]:
        return await self._off_loop(lambda: [self._get(digest) for digest in digests])

    async def note_ask(self, ask: str, run_id: str) -> None:
        await self._off_loop(lambda: _write_all([(self.folder / "asks" / _checked(ask), run_id.encode())]))

    async def run_of_ask(self, ask: str) -> str | None:
        found = await self._off_loop(lambda: _read(self.folder / "asks" / ask)) if _NAME.fullmatch(ask) else None
        return None if found is None else found.decode(errors="replace")

    async def put_live(self, name: str, blob: bytes | None) -> None:
        """Replace a passing note, or with None remove it."""
        path = self._live_path(name)
        await self._off_loop(lambda: path.unlink(missing_ok=True) if blob is None else _draft(path, blob).replace(path))

    async def get_live(self, name: str, seconds: float) -> bytes | None:
        """The note, unless it is older than `seconds`: its writer may have been killed."""
        path = self._live_path(name)

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return path.read_bytes() if time.time() - path.stat().st_mtime < seconds else None
            return None

        return await self._off_loop(read)

    @asynccontextmanager
    async def claim(self, run: str, name: str) -> AsyncIterator["Claim"]:
        """Hold a call's claim, waiting for as long as a living process holds it.

        The claim is a lock on a file, which the kernel releases when its holder dies. So unlike a lease it never takes
        a slow or suspended owner for a dead one.
        """
        result = self.folder / "calls" / _checked(run) / _checked(name)
        try:
            result.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(result.with_suffix(".claim"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise self._unavailable(error) from error
        try:
            while not self._try_lock(descriptor):  # noqa: ASYNC110 - the holder may be another process
                await asyncio.sleep(_CLAIM_POLL_SECONDS)
            yield Claim(self, descriptor, result)
        finally:
            os.close(descriptor)

    def _try_lock(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise self._unavailable(error) from error
        return True

    def _identify(self) -> str:
        file = self.folder / "store.json"
        if not file.exists():
            draft = _draft(file, json.dumps({"version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}).encode())
            _sync(draft)
            # A link fails if the name is taken, so two processes that open a new store agree on its id.
            with suppress(FileExistsError):
                os.link(draft, file)
            draft.unlink()
            _sync(self.folder)
        try:
            header = json.loads(file.read_bytes())
            version, identity = int(header["version"]), str(header["id"])
        except (ValueError, KeyError, TypeError):
            raise DamagedValueError(f"{file} is damaged; restore it from a backup") from None
        if version > FORMAT_VERSION:
            raise UnavailableError(f"{self.folder} was written by a newer Chainwright; upgrade this one")
        return identity

    def _path(self, digest: str) -> Path:
        return self.folder.joinpath("values", _checked(digest)[:2], digest)

    def _live_path(self, name: str) -> Path:
        return self.folder / "live" / digest_of(name.encode())[:32]

    def _put_all(self, blobs: Sequence[bytes]) -> list[str]:
        digests = [digest_of(blob) for blob in blobs]
        files = {self._path(digest): blob for digest, blob in zip(digests, blobs, strict=True)}
        # Comparing contents, not just names, mends a damaged blob the next time its value is stored.
        _write_all((path, blob) for path, blob in files.items() if _read(path) != blob)
        return digests

    def _get(self, digest: str) -> bytes:
        path = self._path(digest)
        blob = _read(path)
        if blob is None and not (self.folder / "store.json").exists():
            raise StoreUnavailableError(f"the value store {self.folder} is gone; is its disk mounted?")
        if blob is None or digest_of(blob) != digest:
            raise DamagedValueError(f"the stored value {path} is {'missing' if blob is None else 'damaged'}")
        return blob

    async def _off_loop(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: OSError) -> StoreUnavailableError:
        return StoreUnavailableError(f"cannot use the value store {self.folder}: {error.strerror or error}")


class Claim:
    """The sole right to make one call and to store its result."""

    def __init__(self, store: Store, descriptor: int, result: Path) -> None:
        self._store = store
        self._descriptor = descriptor
        self._result = result

    @property
    def starts(self) -> int:
        """How often the call was started."""
        return os.fstat(self._descriptor).st_size

    async def result(self) -> bytes | None:
        sealed = await self._store._off_loop(lambda: _read(self._result))
        if sealed is None:
            return None
        seal, _, result = sealed.partition(b"\n")
        if seal != _seal(result):
            raise DamagedValueError(f"the stored result {self._result} is damaged")
        return result

    async def start(self) -> None:
        """Record, before the call is made, that it may have been."""

        def sync() -> None:
            for path in (self._result.with_suffix(".claim"), self._result.parent, self._result.parent.parent):
                _sync(path)

        try:
            os.write(self._descriptor, b".")
            await asyncio.to_thread(sync)
        except OSError as error:
            # The call will not be made, so it must not look as if it had been.
            with suppress(OSError):
                os.ftruncate(self._descriptor, max(self.starts - 1, 0))
            raise self._store._unavailable(error) from error

    async def finish(self, result: bytes) -> None:
        await self._store._off_loop(lambda: _write_all([(self._result, _seal(result) + b"\n" + result)]))


def _seal(result: bytes) -> bytes:
    return digest_of(result)[:16].encode()


def _checked(name: str) -> str:
    # Names come from workflow inputs, which anyone in the namespace can write; none may lead out of the folder.
    if not _NAME.fullmatch(name):
        raise DamagedValueError(f"{name[:80]!r} is not the name of a stored value")
    return name


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _write_all(files: Iterable[tuple[Path, bytes]]) -> None:
    # Writing all before syncing any lets the file system commit them together.
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files:
            drafts[path] = _draft(path, content)
        for path, draft in drafts.items():
            _sync(draft)
            draft.replace(path)
    except OSError:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
        raise
    for folder in {path.parent for path in drafts}:
        _sync(folder)


def _draft(path: Path, content: bytes) -> Path:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync(path.parent.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return draft


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
