"""A store in a folder. A claim is a lock on a file, and a value's time says when it was last stored."""

import asyncio
import fcntl
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from .encryption import Keyring
from .store_errors import StoreUnavailableError
from .store_medium import ASIDE, HEADER, File, Hold, Medium, digest_of, hiding_places, value_name

_CLAIM_POLL_SECONDS = 0.05
_REMEMBERED_RUNS = 10_000

T = TypeVar("T")


class Folder(Medium):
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
                draft = self._draft(file, header)
                _sync(draft)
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

    async def read(self, name: str, *, within: float | None = None) -> bytes | None:
        path = self._root / name

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return path.read_bytes() if within is None or time.time() - path.stat().st_mtime < within else None
            return None

        return await self._off_loop(read)

    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        path = self._root / name
        await self._off_loop(
            lambda: self._write_all([(path, content)]) if durable else self._draft(path, content).replace(path)
        )

    async def delete(self, names: Collection[str]) -> None:
        def delete() -> None:
            for name in names:
                (self._root / name).unlink(missing_ok=True)
            for run in {(self._root / name).parent for name in names if name.startswith("calls/")}:
                with suppress(OSError):
                    run.rmdir()

        await self._off_loop(delete)

    async def files(self, folder: str) -> list[File]:
        return await self._off_loop(lambda: list(self._walk(folder)))

    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        return await self._off_loop(lambda: self._put_all(blobs))

    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        return await self._off_loop(lambda: [self._get(digest) for digest in digests])

    @asynccontextmanager
    async def claim(self, name: str) -> AsyncIterator[Hold]:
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

    def _put_all(self, blobs: Sequence[bytes]) -> list[str]:
        digests = [digest_of(blob) for blob in blobs]
        self._write_all(
            (path, self.keys.encrypt(blob, name))
            for digest, blob in dict(zip(digests, blobs, strict=True)).items()
            if not self._holds(_touch_and_read(path := self._root / (name := value_name(digest))), digest, blob)
        )
        return digests

    def _get(self, digest: str) -> bytes:
        stored = _read(self._root / value_name(digest))
        for name in hiding_places(digest) if stored is None else ():
            if (stored := _read(self._root / name)) is not None:
                break
        if stored is None:
            self._require_header()
        return self._value(stored, digest)

    def _walk(self, folder: str) -> Iterator[File]:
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
                    yield File(f"{folder}/{entry.name}", stat.st_size, stat.st_mtime)

    def _write_all(self, files: Iterable[tuple[Path, bytes]]) -> None:
        # Writing all before syncing any lets the file system commit them together.
        drafts: dict[Path, Path] = {}
        try:
            for path, content in files:
                drafts[path] = self._draft(path, content)
            for draft in drafts.values():
                _sync(draft)
            for path, draft in drafts.items():
                draft.replace(path)
        except (OSError, StoreUnavailableError):
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
            raise
        for folder in {path.parent for path in drafts}:
            _sync(folder)

    def _draft(self, path: Path, content: bytes) -> Path:
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            try:
                draft.write_bytes(content)
            except FileNotFoundError:
                self._make(path.parent)
                _sync(path.parent.parent)
                draft.write_bytes(content)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        return draft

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

    def _sync_claim(self, result: Path) -> None:
        _sync(result.with_suffix(".claim"))
        _sync(run := result.parent)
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
            raise StoreUnavailableError(
                f"cannot use the value store {self._root}: {error.strerror or error}"
            ) from error


class _Lock:
    """The claim's file has one byte for each time that the call was started."""

    def __init__(self, folder: Folder, descriptor: int, result: Path) -> None:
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

    async def start(self) -> None:
        before = self.starts
        with self._folder._reporting():
            try:
                os.write(self._descriptor, b".")
                await asyncio.to_thread(self._folder._sync_claim, self._result)
            except OSError:
                # The call will not be made, so it must not look as if it had been.
                with suppress(OSError):
                    os.ftruncate(self._descriptor, before)
                raise

    async def finish(self, content: bytes) -> bytes | None:
        await self._folder._off_loop(lambda: self._folder._write_all([(self._result, content)]))


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _touch_and_read(path: Path) -> bytes | None:
    """In this order: if it is still there to be read, a sweep that takes it later sees the new time."""
    try:
        os.utime(path)
    except (FileNotFoundError, PermissionError):
        return None
    return _read(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
