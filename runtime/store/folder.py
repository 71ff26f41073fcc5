"""The store in a folder. A claim is a lock on a file, and a value's modification time says when it was last stored."""

import asyncio
import errno
import fcntl
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ..encryption import Keyring
from ..errors import DamagedValueError, StoreUnavailableError
from .backend import HEADER, TRASH, ClaimLock, StoreBackend, StoredFile, digest_of, search_paths, trash_path, value_path

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_CLAIM_POLL_SECONDS = 0.05
_SMALL_BYTES = 16 * 1024
_PROBE_BYTES = 256 * 1024
_MAX_SYNCED_RUNS = 10_000

T = TypeVar("T")
_Files = Iterable[tuple[str, bytes]]


def check_disk_space(folder: Path) -> None:
    """Raise `OSError` unless a small file can be written in the folder. The free space would not reveal a quota."""
    with tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".tmp") as probe:
        # Random bytes, because a file system that compresses would find room for zeros.
        probe.write(os.urandom(_PROBE_BYTES))


class FolderBackend(StoreBackend):
    """Writes each file under a temporary name, syncs it, and renames it."""

    def __init__(self, root: Path, keys: Keyring) -> None:
        super().__init__(str(root), keys)
        self.root = root
        self._synced_runs: set[Path] = set()

    def open(self, header: bytes) -> bytes:
        file = self.root / HEADER
        with _translate_errors(self.root):
            if not file.exists():
                self.root.mkdir(parents=True, exist_ok=True)
                _sync(self.root.parent)
                _sync(temporary := self._write_temporary(str(file), header))
                # A link fails if the name is taken, so two processes that open a new store agree on its id.
                with suppress(FileExistsError):
                    os.link(temporary, file)
                os.unlink(temporary)
                _sync(self.root)
            return file.read_bytes()

    def read_blocking(self, name: str) -> bytes | None:
        with _translate_errors(self.root):
            return _read(self.root / name)

    def check(self) -> None:
        if not os.access(self.root, os.W_OK):
            raise StoreUnavailableError(f"{self.root} is not writable")
        with _translate_errors(self.root):
            check_disk_space(self.root)

    async def read(self, name: str, *, max_age: float | None = None) -> bytes | None:
        path = self.root / name

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return path.read_bytes() if max_age is None or time.time() - path.stat().st_mtime < max_age else None
            return None

        return await self._in_thread(read)

    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        path = f"{self.root}/{name}"
        if durable:
            await self._in_thread(lambda: self._write_durably([(path, content)]))
        else:
            await self._in_thread(lambda: os.replace(self._write_temporary(path, content), path))

    async def delete(self, names: Collection[str]) -> None:
        def delete() -> None:
            for name in names:
                (self.root / name).unlink(missing_ok=True)
            for run_folder in {(self.root / name).parent for name in names if name.startswith("calls/")}:
                with suppress(OSError):
                    run_folder.rmdir()

        await self._in_thread(delete)

    async def list_files(self, folder: str) -> list[StoredFile]:
        return await self._in_thread(lambda: list(self._walk(folder)))

    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        return await self._in_thread(lambda: self._write_values(blobs))

    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        # A journal is read one small entry at a time, and switching threads costs many times as much as such a read.
        if len(digests) == 1:
            with suppress(OSError, DamagedValueError):
                if (stored := _read_if_small(f"{self.root}/{value_path(digests[0])}")) is not None:
                    return [self.decode_value(stored, digests[0])]
        return await self._in_thread(lambda: [self._read_value(digest) for digest in digests])

    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        def discard(digest: str) -> bool:
            path, trashed = self.root / value_path(digest), self.root / trash_path(digest)
            with suppress(FileNotFoundError):
                path.replace(trashed)
                if trashed.stat().st_mtime < unused_since:
                    trashed.unlink()
                    return True
                trashed.replace(path)
            return False

        await self._in_thread(lambda: self._create_folder(self.root / TRASH))
        return await self._in_thread(lambda: set(filter(discard, digests)))

    async def restore_trash(self) -> None:
        def restore() -> None:
            for file in list(self._walk(TRASH)):
                (self.root / file.name).replace(self.root / value_path(os.path.basename(file.name)))

        await self._in_thread(restore)

    @asynccontextmanager
    async def claim(self, name: str) -> AsyncIterator[ClaimLock]:
        # The kernel releases the lock when its holder dies, so a suspended owner is never mistaken for a dead one.
        result_file = self.root / name
        path, flags = f"{result_file}.claim", os.O_RDWR | os.O_CREAT | os.O_APPEND
        with _translate_errors(self.root):
            try:
                descriptor = os.open(path, flags, 0o666)
            except FileNotFoundError:
                self._create_folder(result_file.parent)
                descriptor = os.open(path, flags, 0o666)
        try:
            while not self._try_lock(descriptor):  # noqa: ASYNC110 - the holder may be another process
                await asyncio.sleep(_CLAIM_POLL_SECONDS)
            yield _FileLock(self, descriptor, result_file)
        finally:
            os.close(descriptor)

    def sync_claim(self, result_file: Path) -> None:
        """Make a call's claim file durable. This blocks."""
        _sync(result_file.with_suffix(".claim"))
        _sync(result_file.parent)
        self._sync_run_folder(result_file.parent)

    def write_result(self, result_file: Path, content: bytes, values: Sequence[bytes]) -> None:
        """Durably write a call's values and then its result. This blocks."""
        self._write_values(values, then=[(str(result_file), content)])
        self._sync_run_folder(result_file.parent)

    def _try_lock(self, descriptor: int) -> bool:
        with _translate_errors(self.root), suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def _write_values(self, blobs: Sequence[bytes], then: _Files = ()) -> list[str]:
        digests = [digest_of(blob) for blob in blobs]

        def missing() -> _Files:
            for digest, blob in dict(zip(digests, blobs, strict=True)).items():
                name = value_path(digest)
                if not self.is_stored_as(_touch_and_read(path := f"{self.root}/{name}"), digest, blob):
                    yield path, self.keys.encrypt(blob, name)

        self._write_durably(missing(), then)
        return digests

    def _read_value(self, digest: str) -> bytes:
        for name in search_paths(digest):
            if (stored := _read(self.root / name)) is not None:
                return self.decode_value(stored, digest)
        self._require_header()
        return self.decode_value(None, digest)

    def _walk(self, folder: str) -> Iterator[StoredFile]:
        try:
            entries = list(os.scandir(self.root / folder))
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

    def _write_durably(self, *groups: _Files) -> None:
        """Write groups of files. No file appears before its content, and all the earlier groups, are durable."""
        renames: list[dict[str, str]] = [{} for _ in groups]
        try:
            # Writing every file before syncing any lets the file system commit them together.
            for files, group in zip(groups, renames, strict=True):
                for path, content in files:
                    group[self._write_temporary(path, content)] = path
            for group in renames:
                for temporary in group:
                    _sync(temporary)
            for group in renames:
                for temporary, path in group.items():
                    os.replace(temporary, path)
                for folder in set(map(os.path.dirname, group.values())):
                    _sync(folder)
        except (OSError, StoreUnavailableError):
            for group in renames:
                for temporary in group:
                    Path(temporary).unlink(missing_ok=True)
            raise

    def _write_temporary(self, path: str, content: bytes) -> str:
        """Write the content to a new file next to `path`, and return that file's path."""
        folder = os.path.dirname(path)
        temporary, flags = f"{folder}/.{os.urandom(16).hex()}.tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            descriptor = os.open(temporary, flags, 0o666)
        except FileNotFoundError:
            self._create_folder(Path(folder))
            _sync(os.path.dirname(folder))
            descriptor = os.open(temporary, flags, 0o666)
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            os.unlink(temporary)
            raise
        finally:
            os.close(descriptor)
        return temporary

    def _create_folder(self, folder: Path) -> None:
        # In the empty folder that an unmounted disk leaves, every call would look as if it had never been made.
        self._require_header()
        if not folder.parent.is_dir():
            folder.parent.mkdir(exist_ok=True)
            _sync(self.root)
        folder.mkdir(exist_ok=True)

    def _require_header(self) -> None:
        if not (self.root / HEADER).exists():
            raise StoreUnavailableError(f"the value store {self.root} is gone; is its disk mounted?")

    def _sync_run_folder(self, folder: Path) -> None:
        """Make the directory entry of a run's folder under `calls/` durable, once for each run."""
        if folder not in self._synced_runs:
            _sync(folder.parent)
            if len(self._synced_runs) >= _MAX_SYNCED_RUNS:
                self._synced_runs.clear()
            self._synced_runs.add(folder)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with _translate_errors(self.root):
            return await asyncio.to_thread(work)


class _FileLock:
    """A locked claim file. It holds one byte for each time that the call was started."""

    def __init__(self, backend: FolderBackend, descriptor: int, result_file: Path) -> None:
        self._backend = backend
        self._descriptor = descriptor
        self._result_file = result_file

    @property
    def starts(self) -> int:
        return os.fstat(self._descriptor).st_size

    async def result(self) -> bytes | None:
        with _translate_errors(self._backend.root):
            # There is nearly never a result, and `stat` costs far less than switching threads.
            try:
                self._result_file.stat()
            except FileNotFoundError:
                return None
            return await asyncio.to_thread(self._result_file.read_bytes)

    async def start(self, *, durable: bool) -> None:
        before = self.starts
        with _translate_errors(self._backend.root):
            try:
                os.write(self._descriptor, b".")
                if durable:
                    await asyncio.to_thread(self._backend.sync_claim, self._result_file)
            except OSError:
                # The call will not be made, so it must not look started.
                with suppress(OSError):
                    os.ftruncate(self._descriptor, before)
                raise

    async def finish(self, content: bytes, values: Sequence[bytes]) -> None:
        with _translate_errors(self._backend.root):
            await asyncio.to_thread(self._backend.write_result, self._result_file, content, values)


@contextmanager
def _translate_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "; its disk is full, so free some space" if error.errno in DISK_FULL_ERRNOS else ""
        raise StoreUnavailableError(f"cannot use the value store {root}: {error.strerror or error}{advice}") from error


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
    # The order matters: if the read succeeds, a `gc` that moves the file later sees the new time.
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
