"""A store in a folder. A claim is a lock on a file, and a value's time says when it was last stored."""

import asyncio
import errno
import fcntl
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..encryption import Keyring
from ..errors import DamagedValueError, StoreUnavailableError
from .backend import ASIDE, HEADER, ClaimLock, StoreBackend, StoredFile, digest_of, hiding_places, value_name

_CLAIM_POLL_SECONDS = 0.05
_SMALL_BYTES = 16 * 1024
_REMEMBERED_RUNS = 10_000

T = TypeVar("T")
Files = Iterable[tuple[str, bytes]]


class FolderBackend(StoreBackend):
    def __init__(self, root: Path, keys: Keyring) -> None:
        super().__init__(str(root), keys)
        self._root = root
        self._synced_runs: set[Path] = set()

    def open(self, header: bytes) -> bytes:
        file = self._root / HEADER
        with self._reporting():
            if not file.exists():
                self._root.mkdir(parents=True, exist_ok=True)
                _sync(self._root.parent)
                _sync(draft := Path(self._draft(str(file), header)))
                # A link fails if the name is taken, so two processes that open a new store agree on its id.
                with suppress(FileExistsError):
                    os.link(draft, file)
                draft.unlink()
                _sync(self._root)
            return file.read_bytes()

    def read_now(self, name: str) -> bytes | None:
        with self._reporting():
            return _read(self._root / name)

    def check(self) -> None:
        if not os.access(self._root, os.W_OK):
            raise StoreUnavailableError(f"{self._root} is not writable")
        with self._reporting():
            check_disk_space(self._root)

    async def read(self, name: str, *, within: float | None = None) -> bytes | None:
        path = self._root / name

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return path.read_bytes() if within is None or time.time() - path.stat().st_mtime < within else None
            return None

        return await self._off_loop(read)

    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        path = f"{self._root}/{name}"

        def note() -> None:
            os.replace(self._draft(path, content), path)

        await self._off_loop(partial(self._write_all, [(path, content)]) if durable else note)

    async def delete(self, names: Collection[str]) -> None:
        def delete() -> None:
            for name in names:
                (self._root / name).unlink(missing_ok=True)
            for run in {(self._root / name).parent for name in names if name.startswith("calls/")}:
                with suppress(OSError):
                    run.rmdir()

        await self._off_loop(delete)

    async def files(self, folder: str) -> list[StoredFile]:
        return await self._off_loop(lambda: list(self._walk(folder)))

    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        return await self._off_loop(lambda: self._put_all(blobs))

    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        # A journal is read one small entry after another, and a thread's turn costs many times as much as one.
        if len(digests) == 1:
            with suppress(OSError, DamagedValueError):
                if (stored := _read_if_small(f"{self._root}/{value_name(digests[0])}")) is not None:
                    return [self._value(stored, digests[0])]
        return await self._off_loop(lambda: [self._get(digest) for digest in digests])

    @asynccontextmanager
    async def claim(self, name: str) -> AsyncIterator[ClaimLock]:
        """The kernel releases the lock when its holder dies, so it never takes a suspended owner for a dead one."""
        result = self._root / name
        path, flags = f"{result}.claim", os.O_RDWR | os.O_CREAT | os.O_APPEND
        with self._reporting():
            try:
                descriptor = os.open(path, flags, 0o666)
            except FileNotFoundError:
                self._make(result.parent)
                descriptor = os.open(path, flags, 0o666)
        try:
            while not self._try_lock(descriptor):  # noqa: ASYNC110 - the holder may be another process
                await asyncio.sleep(_CLAIM_POLL_SECONDS)
            yield _Lock(self, descriptor, result)
        finally:
            os.close(descriptor)

    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        def discard(digest: str) -> bool:
            path, aside = self._root / value_name(digest), self._root / ASIDE / digest
            with suppress(FileNotFoundError):
                path.replace(aside)
                if aside.stat().st_mtime < unused_since:
                    aside.unlink()
                    return True
                aside.replace(path)
            return False

        await self._off_loop(lambda: self._make(self._root / ASIDE))
        return await self._off_loop(lambda: set(filter(discard, digests)))

    async def put_back(self) -> None:
        def put_back() -> None:
            for file in list(self._walk(ASIDE)):
                (self._root / file.name).replace(self._root / value_name(file.name.rpartition("/")[2]))

        await self._off_loop(put_back)

    def _try_lock(self, descriptor: int) -> bool:
        with self._reporting(), suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def _put_all(self, blobs: Sequence[bytes], then: Files = ()) -> list[str]:
        digests = [digest_of(blob) for blob in blobs]
        missing = (
            (path, self.keys.encrypt(blob, name))
            for digest, blob in dict(zip(digests, blobs, strict=True)).items()
            if not self._holds(_touch_and_read(path := f"{self._root}/{(name := value_name(digest))}"), digest, blob)
        )
        self._write_all(missing, then)
        return digests

    def _get(self, digest: str) -> bytes:
        stored = _read(self._root / value_name(digest))
        for name in hiding_places(digest) if stored is None else ():
            if (stored := _read(self._root / name)) is not None:
                break
        if stored is None:
            self._require_header()
        return self._value(stored, digest)

    def _walk(self, folder: str) -> Iterator[StoredFile]:
        try:
            entries = list(os.scandir(self._root / folder))
        except FileNotFoundError:
            self._require_header()
            return
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(f"{folder}/{entry.name}")
            else:
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    yield StoredFile(f"{folder}/{entry.name}", stat.st_size, stat.st_mtime)

    def _write_all(self, *stages: Files) -> None:
        """No file appears before it is durable, nor before those of the earlier stages have durably appeared."""
        drafts: list[dict[str, str]] = [{} for _ in stages]
        try:
            # Doing all of one kind of work before syncing any of it lets the file system commit it together.
            for files, stage in zip(stages, drafts, strict=True):
                for path, content in files:
                    stage[path] = self._draft(path, content)
            for draft in [draft for stage in drafts for draft in stage.values()]:
                _sync(draft)
            for stage in drafts:
                for path, draft in stage.items():
                    os.replace(draft, path)
                for folder in set(map(os.path.dirname, stage)):
                    _sync(folder)
        except (OSError, StoreUnavailableError):
            for draft in [draft for stage in drafts for draft in stage.values()]:
                Path(draft).unlink(missing_ok=True)
            raise

    def _draft(self, path: str, content: bytes) -> str:
        folder = os.path.dirname(path)
        draft = f"{folder}/.{os.urandom(16).hex()}.tmp"
        descriptor = self._create(draft, os.O_WRONLY | os.O_EXCL)
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            os.unlink(draft)
            raise
        finally:
            os.close(descriptor)
        return draft

    def _create(self, path: str, flags: int) -> int:
        try:
            return os.open(path, flags | os.O_CREAT, 0o666)
        except FileNotFoundError:
            self._make(folder := Path(path).parent)
            _sync(folder.parent)
            return os.open(path, flags | os.O_CREAT, 0o666)

    def _make(self, folder: Path) -> None:
        # In the empty folder that an unmounted disk leaves, every call would look as if it had never been made.
        self._require_header()
        if not folder.parent.is_dir():
            folder.parent.mkdir(exist_ok=True)
            _sync(self._root)
        folder.mkdir(exist_ok=True)

    def _require_header(self) -> None:
        if not (self._root / HEADER).exists():
            raise StoreUnavailableError(f"the value store {self._root} is gone; is its disk mounted?")

    def _sync_run(self, run: Path) -> None:
        """Make the folder of a run's calls durable."""
        if run not in self._synced_runs:
            _sync(run.parent)
            if len(self._synced_runs) >= _REMEMBERED_RUNS:
                self._synced_runs.clear()
            self._synced_runs.add(run)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        with self._reporting():
            return await asyncio.to_thread(work)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "; its disk is full, so free some space" if error.errno in DISK_FULL_ERRNOS else ""
            raise StoreUnavailableError(
                f"cannot use the value store {self._root}: {error.strerror or error}{advice}"
            ) from error


class _Lock:
    """The claim's file has one byte for each time that the call was started."""

    def __init__(self, folder: FolderBackend, descriptor: int, result: Path) -> None:
        self._folder = folder
        self._descriptor = descriptor
        self._result = result

    @property
    def starts(self) -> int:
        return os.fstat(self._descriptor).st_size

    async def result(self) -> bytes | None:
        # Nearly always there is none, and a look costs far less than a thread's turn.
        with self._folder._reporting():
            try:
                self._result.stat()
            except FileNotFoundError:
                return None
        return await self._folder._off_loop(self._result.read_bytes)

    async def start(self, *, durable: bool) -> None:
        def sync() -> None:
            _sync(self._result.with_suffix(".claim"))
            _sync(self._result.parent)
            self._folder._sync_run(self._result.parent)

        before = self.starts
        with self._folder._reporting():
            try:
                os.write(self._descriptor, b".")
                if durable:
                    await asyncio.to_thread(sync)
            except OSError:
                # The call will not be made, so it must not look as if it had been.
                with suppress(OSError):
                    os.ftruncate(self._descriptor, before)
                raise

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        def finish() -> None:
            self._folder._put_all(values, then=[(str(self._result), content)])
            self._folder._sync_run(self._result.parent)

        await self._folder._off_loop(finish)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _read_if_small(path: str) -> bytes | None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.read(descriptor, _SMALL_BYTES)
    finally:
        os.close(descriptor)
    return content if len(content) < _SMALL_BYTES else None


def _touch_and_read(path: str) -> bytes | None:
    """In this order: if it is still there to be read, a sweep that takes it later sees the new time."""
    try:
        os.utime(path)
    except (FileNotFoundError, PermissionError):
        return None
    return _read(Path(path))


def _sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_TRIAL_BYTES = 256 * 1024


def check_disk_space(folder: Path) -> None:
    """Raises `OSError` unless the folder takes a small file. The free space would not tell of a quota."""
    with tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".tmp") as trial:
        # Random, since a file system that compresses would find room for zeros.
        trial.write(os.urandom(_TRIAL_BYTES))
