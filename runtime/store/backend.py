"""`StoreBackend`: the interface between the store and the place that holds its bytes.

A backend provides three things:

- Files: bytes under a relative path. A file appears whole or not at all.
- Values: files that are named by the SHA-256 of their plain content.
- Claims: locks that let one process at a time make a call and store its result.

`gc` may delete a value just as a run stores it again. So storing a value that exists marks it as used, and a deletion
first moves the value to the trash, then looks for that mark, and only then destroys or restores the value. Readers look
in both places, so neither side ever waits for the other.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple, Protocol

from ..encryption import Keyring, key_id_of
from ..errors import DamagedValueError

HEADER = "store.json"
TRASH = "aside"


class StoredFile(NamedTuple):
    """One entry of a listing."""

    name: str
    size: int
    modified: float
    """A time on the backend's clock. For a value, it is when the value was last stored."""


class ClaimLock(Protocol):
    """A claim that this process holds."""

    @property
    def starts(self) -> int:
        """The number of times that the call has been started, by any process."""
        ...

    async def result(self) -> bytes | None:
        """Return the call's stored result, if it has one."""

    async def start(self, *, durable: bool) -> None:
        """Count one more start, or raise `ClaimLostError`. With `durable`, the count must survive a power cut."""

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        """Store the values, and then the result that refers to them. If a result exists, keep it and return it."""


class StoreBackend(ABC):
    """Holds the bytes of one store. Every method raises `StoreUnavailableError` if the storage fails."""

    def __init__(self, location: str, keys: Keyring) -> None:
        self.location = location
        self.keys = keys

    # These three block. They run while a process opens the store.

    @abstractmethod
    def open(self, header: bytes) -> bytes:
        """Return the store's header. A new store is created with the given one."""

    @abstractmethod
    def read_blocking(self, name: str) -> bytes | None:
        """Return a file's content, or `None` if it does not exist."""

    @abstractmethod
    def check(self) -> None:
        """Raise unless the storage accepts writes and can keep two processes from making one call."""

    @abstractmethod
    async def read(self, name: str, *, max_age: float | None = None) -> bytes | None:
        """Return a file's content, or `None` if it does not exist or is older than `max_age` seconds."""

    @abstractmethod
    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Create or replace a file. With `durable`, it must survive a power cut."""

    @abstractmethod
    async def delete(self, names: Collection[str]) -> None:
        """Delete these files, if they exist."""

    @abstractmethod
    async def list_files(self, folder: str) -> list[StoredFile]:
        """Return the files under a folder, at any depth."""

    @abstractmethod
    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        """Store values durably, and return their digests. One for which `is_stored_as` holds is only marked as used."""

    @abstractmethod
    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        """Return values as `decode_value` gives them."""

    @abstractmethod
    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        """Delete the values that have not been stored since this time, and return their digests."""

    @abstractmethod
    async def restore_trash(self) -> None:
        """Restore the values that an interrupted `discard_values` left in the trash."""

    @abstractmethod
    def claim(self, name: str) -> AbstractAsyncContextManager[ClaimLock]:
        """Hold the claim on the result file `name`. This waits for as long as a live process holds it."""

    def is_stored_as(self, stored: bytes | None, digest: str, blob: bytes) -> bool:
        """Return whether a value's file is intact and has the current key. If not, the caller writes it again."""
        if stored is None:
            return False
        if (key := key_id_of(stored)) != self.keys.current:
            if key and self.keys.current is None:
                raise self.keys.missing_key_error(f"the value store {self.location}", key)
            return False
        try:
            return self.keys.decrypt(stored, value_path(digest)) == blob
        except DamagedValueError:
            return False

    def decode_value(self, stored: bytes | None, digest: str) -> bytes:
        """Decrypt a value's file and verify its digest. Raise `DamagedValueError` if it is missing or has changed."""
        name = value_path(digest)
        with suppress(DamagedValueError):
            if stored is not None and digest_of(blob := self.keys.decrypt(stored, name)) == digest:
                return blob
        problem = "missing" if stored is None else "damaged"
        raise DamagedValueError(f"the stored value {self.location}/{name} is {problem}")


def digest_of(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


def value_path(digest: str) -> str:
    return f"values/{digest[:2]}/{digest}"


def trash_path(digest: str) -> str:
    return f"{TRASH}/{digest}"


def search_paths(digest: str) -> tuple[str, ...]:
    """Return the paths at which to look for a value, in order. `gc` may restore it between the first two reads."""
    return value_path(digest), trash_path(digest), value_path(digest)
