"""The store in an S3-compatible bucket.

An object's time cannot be renewed, and a deletion cannot be made conditional. So storing a value that exists writes a
separate marker, `reused/DIGEST.RANDOM`. Writers never share a marker, because some servers make them queue for seconds.

No kernel reports that a claim's owner has died, so a claim is a lease; see `_Lease`.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, NotSupportedError, PreconditionError
from pydantic import ValidationError

from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from ..concurrency import map_concurrently
from ..encryption import Keyring
from ..errors import ClaimLostError, DamagedValueError, StoreUnavailableError
from .backend import (
    CLAIM_SUFFIX,
    HEADER,
    TRASH,
    ClaimLock,
    Header,
    StoreBackend,
    StoredFile,
    digest_of,
    search_paths,
    trash_path,
    value_path,
)
from .s3_client import create_client, explain_error

LEASE_SECONDS = 12.0
"""How long a claim must stay unchanged before its owner is presumed dead. Tests shorten it."""

_RENEWALS_PER_LEASE = 4
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 0.5
_REUSED = "reused"
_CONCURRENT_REQUESTS = 16
_DISCARD_BATCH = 1_000
_SMALL_BYTES = 64 * 1024

T = TypeVar("T")


class S3Backend(StoreBackend):
    """Needs a server that honours conditional writes."""

    format_version = 1

    def __init__(self, url: str, keys: Keyring, *, instance_credentials: bool) -> None:
        super().__init__(url.rstrip("/"), keys)
        self._uploads: dict[str, asyncio.Future[None]] = {}
        with self._translate_errors():
            self._s3 = create_client(self.location, instance_credentials)

    def open(self, new: Header) -> Header:
        if (found := self.read_header()) is not None:
            return found
        self.check()
        with self._translate_errors(), suppress(AlreadyExistsError):
            obstore.put(self._s3, HEADER, new.encode(), mode="create")
        return Header.parse(self.read_blocking(HEADER) or b"", self.location, self.format_version)

    def read_header(self) -> Header | None:
        content = self.read_blocking(HEADER)
        return None if content is None else Header.parse(content, self.location, self.format_version)

    def read_blocking(self, name: str) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            return bytes(obstore.get(self._s3, name).bytes())
        return None

    def check(self) -> None:
        name = f"live/{secrets.token_hex(16)}"

        def accepts(content: bytes, mode: Any) -> bool:
            with suppress(AlreadyExistsError, PreconditionError, NotSupportedError):
                return bool(obstore.put(self._s3, name, content, mode=mode))
            return False

        with self._translate_errors():
            first = {"e_tag": obstore.put(self._s3, name, b"first", mode="create")["e_tag"]}
            is_safe = not accepts(b"again", "create") and accepts(b"second", first) and not accepts(b"stale", first)
            obstore.delete(self._s3, name)
        if not is_safe:
            raise RefusedError(
                f"the server of {self.location} does not honour conditional writes (If-None-Match and If-Match), so "
                "two workers could make the same call; use one that does, such as Amazon S3 or SeaweedFS 4.18"
            )

    async def read(self, name: str, *, max_age: float | None = None) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            found = await obstore.get_async(self._s3, name)
            if max_age is None or time.time() - found.meta["last_modified"].timestamp() < max_age:
                return bytes(await found.bytes_async())
        return None

    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        with self._translate_errors():
            await obstore.put_async(self._s3, name, content, use_multipart=False)

    async def delete(self, names: Collection[str]) -> None:
        if names:
            with self._translate_errors():
                await obstore.delete_async(self._s3, list(names))

    async def list_files(self, folder: str) -> list[StoredFile]:
        files = await self._list(folder)
        if folder != "values":
            return files
        reused = _last_reuses(await self._list(_REUSED))
        return [StoredFile(name, size, max(modified, reused.get(name[-64:], 0))) for name, size, modified in files]

    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        return await map_concurrently(self._put_value, blobs, _CONCURRENT_REQUESTS)

    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        return await map_concurrently(self._get_value, digests, _CONCURRENT_REQUESTS)

    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        deleted, candidates = set(), list(digests)
        for start in range(0, len(candidates), _DISCARD_BATCH):
            batch = candidates[start : start + _DISCARD_BATCH]
            await map_concurrently(
                lambda digest: self._copy(value_path(digest), trash_path(digest)), batch, _CONCURRENT_REQUESTS
            )
            await self.delete([value_path(digest) for digest in batch])
            markers = await self._list(_REUSED)
            await self.delete([marker.name for marker in markers if marker.modified < unused_since])
            in_use = _last_reuses(marker for marker in markers if marker.modified >= unused_since).keys()
            await self.delete([trash_path(digest) for digest in batch if digest not in in_use])
            await self.restore_trash()
            deleted |= set(batch) - in_use
        return deleted

    async def restore_trash(self) -> None:
        names = [file.name for file in await self._list(TRASH)]
        await map_concurrently(
            lambda name: self._copy(name, value_path(name.rpartition("/")[2])), names, _CONCURRENT_REQUESTS
        )
        await self.delete(names)

    @asynccontextmanager
    async def claim(self, name: str) -> AsyncIterator[ClaimLock]:
        lease = _Lease(self, name)
        await lease.acquire()
        renewal = asyncio.create_task(lease.keep_renewed())
        try:
            yield lease
        finally:
            renewal.cancel()
            await lease.release()

    async def write_released_claim(self, name: str, starts: int) -> None:
        """Record, in a store that no process uses yet, how often a call has been started."""
        await self.write(name + CLAIM_SUFFIX, _LeaseRecord(owner="", starts=starts, released=True).encode())

    async def read_versioned(self, name: str) -> tuple[bytes, str] | None:
        """Return an object's content and its version."""
        with self._translate_errors(), suppress(FileNotFoundError):
            found = await obstore.get_async(self._s3, name)
            version = found.meta["e_tag"] or ""
            return bytes(await found.bytes_async()), version
        return None

    async def compare_and_swap(self, name: str, content: bytes, version: str | None) -> str | None:
        """Write only over this version, or with `None` only if the object is new. Return the new version if written."""
        with self._translate_errors(), suppress(AlreadyExistsError, PreconditionError):
            mode: Any = "create" if version is None else {"e_tag": version}
            return (await obstore.put_async(self._s3, name, content, mode=mode, use_multipart=False))["e_tag"] or ""
        return None

    async def require_header(self) -> None:
        """Raise if the bucket has been emptied, since every call would then look as if it had never been made."""
        if await self.read(HEADER) is None:
            raise StoreUnavailableError(f"the value store {self.location} is gone; has its server lost its data?")

    async def _put_value(self, blob: bytes) -> str:
        # Concurrent callers share one upload, because many runs of a batch store the same plan at the same moment.
        digest = await _in_thread_if_large(blob, lambda: digest_of(blob))
        if (upload := self._uploads.get(digest)) is None:
            upload = self._uploads[digest] = asyncio.ensure_future(self._upload(digest, blob))
            # The exception is fetched so that asyncio does not log it when every caller has been cancelled.
            upload.add_done_callback(lambda done: (self._uploads.pop(digest), done.cancelled() or done.exception()))
        await asyncio.shield(upload)
        return digest

    async def _upload(self, digest: str, blob: bytes) -> None:
        name = value_path(digest)
        if (stored := await self.read(name)) is not None:
            # The order matters: if the value exists after the marker is written, a later `gc` sees the marker.
            await self.write(f"{_REUSED}/{digest}.{secrets.token_hex(6)}", b"")
            is_intact = await _in_thread_if_large(blob, lambda: self.is_stored_as(stored, digest, blob))
            if is_intact and await self._exists(name):
                return
        await self.write(name, await _in_thread_if_large(blob, lambda: self.keys.encrypt(blob, name)))

    async def _get_value(self, digest: str) -> bytes:
        stored = None
        for name in search_paths(digest):
            if (stored := await self.read(name)) is not None:
                break
        else:
            await self.require_header()
        return await _in_thread_if_large(stored or b"", lambda: self.decode_value(stored, digest))

    async def _exists(self, name: str) -> bool:
        with self._translate_errors(), suppress(FileNotFoundError):
            return bool(await obstore.head_async(self._s3, name))
        return False

    async def _copy(self, source: str, target: str) -> None:
        with self._translate_errors():
            await obstore.copy_async(self._s3, source, target)

    async def _list(self, folder: str) -> list[StoredFile]:
        with self._translate_errors():
            listed = await obstore.list(self._s3, folder).collect_async()
        return [StoredFile(each["path"], each["size"], each["last_modified"].timestamp()) for each in listed]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise StoreUnavailableError(f"cannot use the value store {self.location}: {explain_error(error)}") from None


class _LeaseRecord(Frozen):
    """The content of a claim object."""

    owner: str
    starts: int = 0
    beat: int = 0
    """Makes each write differ from the last, because a version may be a hash of the content."""
    released: bool = False


class _Lease:
    """A claim object, which is only ever replaced by compare-and-swap.

    The owner rewrites it every few seconds. A process that has seen it unchanged for `LEASE_SECONDS` may take it over,
    so no clocks are compared. An owner that was only suspended finds the change when it tries to start the call. If it
    had started already, it still stores its result. A result is written only where there is none, so the first wins.
    """

    def __init__(self, backend: S3Backend, result_file: str) -> None:
        self._backend = backend
        self._result_file, self._claim_file = result_file, result_file + CLAIM_SUFFIX
        self._owner = secrets.token_hex(8)
        self._version: str | None = None
        self._beat = 0
        self._write_lock = asyncio.Lock()
        self._result: bytes | None = None
        self._started = False
        self.starts = 0

    async def acquire(self) -> None:
        """Wait until the claim is ours or the call has a result. A result never changes, so it needs no claim."""
        last_version, unchanged_for, last_poll, delay = None, 0.0, time.monotonic(), _MIN_POLL_SECONDS
        found, _ = await asyncio.gather(self._read(), self._backend.require_header())
        while found is None or not await self._fetch_result():
            record, version = found or (_LeaseRecord(owner="", released=True), None)
            # A long gap is capped: while this process or the server was stalled, the owner's silence proves nothing.
            now = time.monotonic()
            gap = min(now - last_poll, 2 * _MAX_POLL_SECONDS)
            unchanged_for = unchanged_for + gap if version == last_version else 0
            last_version, last_poll = version, now
            if record.released or unchanged_for >= LEASE_SECONDS:
                self._version, self.starts = version, record.starts
                with suppress(ClaimLostError):
                    await self._write()
                    if found:
                        await self._fetch_result()
                    return
            await asyncio.sleep(delay)
            delay, found = min(delay * 2, _MAX_POLL_SECONDS), await self._read()

    async def keep_renewed(self) -> None:
        """Renew the lease until the call has a result or the claim is lost."""
        delay = interval = LEASE_SECONDS / _RENEWALS_PER_LEASE
        while True:
            await asyncio.sleep(delay)
            if self._result is not None:
                return
            try:
                await asyncio.wait_for(self._write(), 2 * interval)
                delay = interval
            except (ClaimLostError, DamagedValueError):
                return
            except (StoreUnavailableError, TimeoutError):
                delay = _MAX_POLL_SECONDS

    async def release(self) -> None:
        """Let the next owner take the claim at once. If this fails, the lease expires."""
        if self._result is None:
            with suppress(StoreUnavailableError, DamagedValueError, TimeoutError):
                await asyncio.wait_for(self._write(released=True), LEASE_SECONDS)

    async def result(self) -> bytes | None:
        return self._result

    async def start(self, *, durable: bool) -> None:
        if self._result is not None or (self.starts and await self._fetch_result()):
            raise ClaimLostError("the call's earlier owner has stored its result after all")
        await self._write(starting=True)
        self._started = True

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        if values:
            await self._backend.put_values(values)
        if self._result is not None:
            return self._result
        if not self._started:
            # We made no call, so confirm that we still hold the lease, or this could displace a new owner's result.
            await self._write()
        if await self._backend.compare_and_swap(self._result_file, content, None) is not None:
            self._result = content
            return None
        if not await self._fetch_result():
            raise StoreUnavailableError(f"another worker is writing {self._backend.location}/{self._result_file}")
        return self._result

    async def _fetch_result(self) -> bool:
        self._result = await self._backend.read(self._result_file)
        return self._result is not None

    async def _read(self) -> tuple[_LeaseRecord, str] | None:
        if (found := await self._backend.read_versioned(self._claim_file)) is None:
            return None
        try:
            return _LeaseRecord.model_validate_json(found[0]), found[1]
        except ValidationError:
            raise DamagedValueError(f"the claim {self._backend.location}/{self._claim_file} is damaged") from None

    async def _write(self, *, starting: bool = False, released: bool = False) -> None:
        """Rewrite the claim. A start counts only once the server confirms it; otherwise the next write undoes it."""
        async with self._write_lock:
            self._beat += 1
            record = _LeaseRecord(owner=self._owner, starts=self.starts + starting, beat=self._beat, released=released)
            content = record.encode()
            while (version := await self._backend.compare_and_swap(self._claim_file, content, self._version)) is None:
                # An earlier write of ours may have been applied although its response was lost.
                found = await self._read()
                if found is None or found[0].owner != self._owner:
                    raise ClaimLostError("another worker has taken over the call, since this one seemed dead")
                if found[1] == self._version:
                    location = self._backend.location
                    raise StoreUnavailableError(f"another worker is writing {location}/{self._claim_file}")
                self._version = found[1]
            self._version, self.starts = version, record.starts


def _last_reuses(markers: Iterable[StoredFile]) -> dict[str, float]:
    """Return the time of the latest marker for each digest."""
    ordered = sorted(markers, key=lambda marker: marker.modified)
    return {marker.name.rpartition("/")[2].partition(".")[0]: marker.modified for marker in ordered}


async def _in_thread_if_large(blob: bytes, work: Callable[[], T]) -> T:
    return work() if len(blob) <= _SMALL_BYTES else await asyncio.to_thread(work)
