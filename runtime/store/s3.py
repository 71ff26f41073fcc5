"""A store in an S3-compatible bucket.

An object's time cannot be renewed, nor a deletion made conditional. So storing a value that exists leaves a mark of its
own, `reused/DIGEST.RANDOM`. No two writers ever share a mark, since some servers make them queue for seconds.
"""

import asyncio
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, NotSupportedError, PreconditionError
from obstore.store import S3Store
from pydantic import ValidationError

from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from ...schemas.text import clip
from ..encryption import Keyring
from ..errors import ClaimLostError, DamagedValueError, StoreUnavailableError
from ..secrets import mask_secrets
from .backend import ASIDE, HEADER, ClaimLock, StoreBackend, StoredFile, digest_of, hiding_places, value_name

_REUSED = "reused"
_AT_ONCE = 16
_SWEPT_AT_ONCE = 1_000
_SMALL_BYTES = 64 * 1024
_CHECK_CREDENTIALS = "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and what they are allowed"
_ADVICE = {
    "NoSuchBucket": "create the bucket",
    "AccessDenied": _CHECK_CREDENTIALS,
    "InvalidAccessKeyId": _CHECK_CREDENTIALS,
    "SignatureDoesNotMatch": _CHECK_CREDENTIALS,
    "ExpiredToken": _CHECK_CREDENTIALS,
}

T = TypeVar("T")
R = TypeVar("R")


class S3Backend(StoreBackend):
    def __init__(self, url: str, keys: Keyring, *, instance_credentials: bool) -> None:
        super().__init__(url.rstrip("/"), keys)
        self._putting: dict[str, asyncio.Future[None]] = {}
        with self._reporting():
            self._s3 = _client(self.location, instance_credentials)

    def open(self, header: bytes) -> bytes:
        if (found := self.read_now(HEADER)) is not None:
            return found
        self.check()
        with self._reporting(), suppress(AlreadyExistsError):
            obstore.put(self._s3, HEADER, header, mode="create")
        return self.read_now(HEADER) or b""

    def read_now(self, name: str) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            return bytes(obstore.get(self._s3, name).bytes())
        return None

    def check(self) -> None:
        name = f"live/{secrets.token_hex(16)}"

        def takes(content: bytes, mode: Any) -> bool:
            with suppress(AlreadyExistsError, PreconditionError, NotSupportedError):
                return bool(obstore.put(self._s3, name, content, mode=mode))
            return False

        with self._reporting():
            first = {"e_tag": obstore.put(self._s3, name, b"first", mode="create")["e_tag"]}
            honours = not takes(b"again", "create") and takes(b"second", first) and not takes(b"stale", first)
            obstore.delete(self._s3, name)
        if not honours:
            raise RefusedError(
                f"the server of {self.location} does not honour conditional writes (If-None-Match and If-Match), so "
                "two workers could make the same call; use one that does, such as Amazon S3 or SeaweedFS 4.18"
            )

    async def read(self, name: str, *, within: float | None = None) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            found = await obstore.get_async(self._s3, name)
            if within is None or time.time() - found.meta["last_modified"].timestamp() < within:
                return bytes(await found.bytes_async())
        return None

    async def read_version(self, name: str) -> tuple[bytes, str] | None:
        with self._reporting(), suppress(FileNotFoundError):
            found = await obstore.get_async(self._s3, name)
            version = found.meta["e_tag"] or ""
            return bytes(await found.bytes_async()), version
        return None

    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        with self._reporting():
            await obstore.put_async(self._s3, name, content, use_multipart=False)

    async def swap(self, name: str, content: bytes, version: str | None) -> str | None:
        """Write over that version alone, or with None only where there is nothing. The new version, if it did."""
        with self._reporting(), suppress(AlreadyExistsError, PreconditionError):
            mode: Any = "create" if version is None else {"e_tag": version}
            return (await obstore.put_async(self._s3, name, content, mode=mode, use_multipart=False))["e_tag"] or ""
        return None

    async def require_header(self) -> None:
        """In a bucket that has been emptied, every call would look as if it had never been made."""
        if await self.read(HEADER) is None:
            raise StoreUnavailableError(f"the value store {self.location} is gone; has its server lost its data?")

    async def delete(self, names: Collection[str]) -> None:
        if names:
            with self._reporting():
                await obstore.delete_async(self._s3, list(names))

    async def files(self, folder: str) -> list[StoredFile]:
        files = await self._list(folder)
        if folder != "values":
            return files
        reused = _last_uses(await self._list(_REUSED))
        return [each._replace(modified=max(each.modified, reused.get(each.name[-64:], 0))) for each in files]

    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        return await _each(self._put_once, blobs)

    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        return await _each(self._get, digests)

    def claim(self, name: str) -> AbstractAsyncContextManager[ClaimLock]:
        return leased(self, name)

    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        deleted, due = set(), list(digests)
        for start in range(0, len(due), _SWEPT_AT_ONCE):
            batch = due[start : start + _SWEPT_AT_ONCE]
            await _each(lambda digest: self._copy(value_name(digest), f"{ASIDE}/{digest}"), batch)
            await self.delete([value_name(digest) for digest in batch])
            marks = await self._list(_REUSED)
            await self.delete([mark.name for mark in marks if mark.modified < unused_since])
            wanted = _last_uses(mark for mark in marks if mark.modified >= unused_since).keys()
            await self.delete([f"{ASIDE}/{digest}" for digest in batch if digest not in wanted])
            await self.put_back()
            deleted |= set(batch) - wanted
        return deleted

    async def put_back(self) -> None:
        names = [file.name for file in await self._list(ASIDE)]
        await _each(lambda name: self._copy(name, value_name(name.rpartition("/")[2])), names)
        await self.delete(names)

    async def _put_once(self, blob: bytes) -> str:
        """Many runs of a batch store the same plan at the same moment."""
        digest = await _sized(blob, lambda: digest_of(blob))
        if (putting := self._putting.get(digest)) is None:
            putting = self._putting[digest] = asyncio.ensure_future(self._put(digest, blob))
            putting.add_done_callback(lambda done: (self._putting.pop(digest), done.cancelled() or done.exception()))
        await asyncio.shield(putting)
        return digest

    async def _put(self, digest: str, blob: bytes) -> None:
        name = value_name(digest)
        if (stored := await self.read(name)) is not None:
            # In this order: if it is still there after the mark, a sweep that takes it later sees the mark.
            await self.write(f"{_REUSED}/{digest}.{secrets.token_hex(6)}", b"")
            if await _sized(blob, lambda: self._holds(stored, digest, blob)) and await self._exists(name):
                return
        await self.write(name, await _sized(blob, lambda: self.keys.encrypt(blob, name)))

    async def _get(self, digest: str) -> bytes:
        stored = None
        for name in (value_name(digest), *hiding_places(digest)):
            if (stored := await self.read(name)) is not None:
                break
        else:
            await self.require_header()
        return await _sized(stored or b"", lambda: self._value(stored, digest))

    async def _exists(self, name: str) -> bool:
        with self._reporting(), suppress(FileNotFoundError):
            return bool(await obstore.head_async(self._s3, name))
        return False

    async def _copy(self, source: str, target: str) -> None:
        with self._reporting():
            await obstore.copy_async(self._s3, source, target)

    async def _list(self, folder: str) -> list[StoredFile]:
        with self._reporting():
            listed = await obstore.list(self._s3, folder).collect_async()
        return [StoredFile(each["path"], each["size"], each["last_modified"].timestamp()) for each in listed]

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise StoreUnavailableError(f"cannot use the value store {self.location}: {_explain(error)}") from None


def _client(url: str, instance_credentials: bool) -> S3Store:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    # obstore reads the other AWS_* variables itself.
    config: dict[str, Any] = {"conditional_put": "etag"}
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        config |= {"access_key_id": key, "secret_access_key": secret}
    elif not instance_credentials:
        # Without keys, obstore would go on to ask the cloud's metadata address.
        raise RefusedError(
            f"the value store {url} needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; to use the role of this "
            "machine, task or pod instead, set store_instance_credentials = true"
        )
    elif metadata := os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        config["metadata_endpoint"] = metadata.rstrip("/")
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    variable = next((name for name in variables if os.environ.get(name)), None)
    if variable and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", os.environ[variable], re.ASCII):
        raise RefusedError(f"{variable} must be an address such as https://s3.example.com or http://127.0.0.1:8333")
    second = timedelta(seconds=1)
    return S3Store(
        bucket,
        prefix=prefix or None,
        client_options={
            "allow_http": bool(variable) and os.environ[variable or ""].startswith("http://"),
            "connect_timeout": 5 * second,
            "read_timeout": 30 * second,
            "timeout": 600 * second,
        },
        # Enough for a dropped connection, and for a server that takes one write a second to a key: the pauses are
        # random, and at their shortest add up to 1.2 s. A longer outage is Temporal's to wait out, as `status` shows.
        retry_config={
            "max_retries": 8,
            "retry_timeout": 5 * second,
            "backoff": {"init_backoff": 0.15 * second, "max_backoff": 0.4 * second, "base": 2},
        },
        **config,
    )


def _explain(error: Exception) -> str:
    """obstore's message is a page of Rust values."""
    text = mask_secrets(str(error))
    if code := re.search(r"<Code>(\w+)</Code>", text):
        said = re.search(r"<Message>([^<]*)</Message>", text)
        advice = _ADVICE.get(code[1], "check the server's log and its free space, and AWS_REGION")
        if "429 Too Many Requests" in text:
            advice = "the server limits the rate of requests, and must take at least one write a second to a key"
        return f"{code[1]} ({clip(said[1], 200) if said else 'no reason given'}); {advice}"
    known = {"ConnectionRefused": "connection refused", "TimedOut": "no answer"}
    reason = next((reason for mark, reason in known.items() if mark in text), clip(text.partition("\n")[0], 300))
    return f"{reason}; check that the server is up, and AWS_ENDPOINT_URL"


def _last_uses(marks: Iterable[StoredFile]) -> dict[str, float]:
    ordered = sorted(marks, key=lambda mark: mark.modified)
    return {mark.name.rpartition("/")[2].partition(".")[0]: mark.modified for mark in ordered}


async def _sized(blob: bytes, work: Callable[[], T]) -> T:
    return work() if len(blob) <= _SMALL_BYTES else await asyncio.to_thread(work)


async def _each(work: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    results: list[R] = []
    for start in range(0, len(items), _AT_ONCE):
        results += await asyncio.gather(*map(work, items[start : start + _AT_ONCE]))
    return results


LEASE_SECONDS = 12.0
_RENEWALS_IN_A_LEASE = 4
_SHORTEST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 0.5


class _State(Frozen):
    owner: str
    starts: int = 0
    beat: int = 0
    """A version may be a hash of the content, so each write must differ from the last."""
    released: bool = False


@asynccontextmanager
async def leased(bucket: "S3Backend", name: str) -> AsyncIterator["_Lease"]:
    lease = _Lease(bucket, name)
    await lease.acquire()
    renewing = asyncio.create_task(lease.keep())
    try:
        yield lease
    finally:
        renewing.cancel()
        await lease.release()


class _Lease:
    def __init__(self, bucket: "S3Backend", name: str) -> None:
        self._bucket = bucket
        self._name, self._claim = name, f"{name}.claim"
        self._owner = secrets.token_hex(8)
        self._version: str | None = None
        self._beat = 0
        self._turn = asyncio.Lock()
        self._result: bytes | None = None
        self._started = False
        self.starts = 0

    async def acquire(self) -> None:
        """Until the claim is ours or the call has a result, which never changes and so needs no claim."""
        seen, still, pause, looked = None, 0.0, _SHORTEST_POLL_SECONDS, time.monotonic()
        found, _ = await asyncio.gather(self._read(), self._bucket.require_header())
        while found is None or not await self._has_result():
            state, version = found or (_State(owner="", released=True), None)
            # While this process or the server stood still, the owner's silence proves nothing.
            now = time.monotonic()
            still = still + min(now - looked, 2 * _LONGEST_POLL_SECONDS) if version == seen else 0
            seen, looked = version, now
            if state.released or still >= LEASE_SECONDS:
                self._version, self.starts = version, state.starts
                with suppress(ClaimLostError):
                    await self._write()
                    if found:
                        await self._has_result()
                    return
            await asyncio.sleep(pause)
            pause, found = min(pause * 2, _LONGEST_POLL_SECONDS), await self._read()

    async def keep(self) -> None:
        interval = LEASE_SECONDS / _RENEWALS_IN_A_LEASE
        pause = interval
        with suppress(ClaimLostError, DamagedValueError):
            while True:
                await asyncio.sleep(pause)
                if self._result is not None:
                    return
                try:
                    await asyncio.wait_for(self._write(), 2 * interval)
                    pause = interval
                except ClaimLostError:
                    raise
                except (StoreUnavailableError, TimeoutError):
                    pause = _LONGEST_POLL_SECONDS

    async def release(self) -> None:
        """If this fails, the lease runs out."""
        if self._result is None:
            with suppress(StoreUnavailableError, DamagedValueError, TimeoutError):
                await asyncio.wait_for(self._write(released=True), LEASE_SECONDS)

    async def result(self) -> bytes | None:
        return self._result

    async def start(self, *, durable: bool) -> None:
        if self._result is not None or (self.starts and await self._has_result()):
            raise ClaimLostError("the call's earlier owner has stored its result after all")
        await self._write(starting=True)
        self._started = True

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        if values:
            await self._bucket.put_values(values)
        if self._result is None and not self._started:
            # What no call stands behind must not displace the result of one that a new owner is making.
            await self._write()
        if self._result is None and await self._bucket.swap(self._name, content, None) is not None:
            self._result = content
            return None
        if self._result is None and not await self._has_result():
            raise StoreUnavailableError(f"another worker is writing {self._bucket.location}/{self._name}")
        return self._result

    async def _has_result(self) -> bool:
        self._result = await self._bucket.read(self._name)
        return self._result is not None

    async def _read(self) -> tuple[_State, str] | None:
        if (found := await self._bucket.read_version(self._claim)) is None:
            return None
        try:
            return _State.model_validate_json(found[0]), found[1]
        except ValidationError:
            raise DamagedValueError(f"the claim {self._bucket.location}/{self._claim} is damaged") from None

    async def _write(self, *, starting: bool = False, released: bool = False) -> None:
        """A start counts once it is confirmed. If it arrived unconfirmed, the next write takes it back."""
        async with self._turn:
            self._beat += 1
            state = _State(owner=self._owner, starts=self.starts + starting, beat=self._beat, released=released)
            while (version := await self._bucket.swap(self._claim, state.encode(), self._version)) is None:
                # An earlier write of our own may have arrived although its answer did not.
                found = await self._read()
                if found is None or found[0].owner != self._owner:
                    raise ClaimLostError("another worker has taken over the call, since this one seemed dead")
                if found[1] == self._version:
                    raise StoreUnavailableError(f"another worker is writing {self._bucket.location}/{self._claim}")
                self._version = found[1]
            self._version, self.starts = version, state.starts
