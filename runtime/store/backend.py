"""`StoreBackend`: the interface between the store and the place that holds its bytes.

A backend provides three things:

- Files: bytes under a relative path. A file appears whole or not at all.
- Values: files that are named by the SHA-256 of their plain content.
- Claims: locks that let one process at a time make a call and store its result.

`gc` may delete a value just as a run stores it again. So storing a value that exists marks it as used, and a deletion
spares a value with that mark. A backend without transactions first moves the value to the trash, then looks for the
mark, and only then destroys or restores the value. Its readers look in both places, so neither side waits for the
other.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple, Protocol

from ...schemas.errors import UnavailableError
from ..encryption import Keyring, key_id_of
from ..errors import DamagedValueError

HEADER = "store.json"
KEYS_FILE = "encrypted"
TRASH = "aside"
CLAIM_SUFFIX = ".claim"


class Header(NamedTuple):
    """The content of `store.json`."""

    version: int
    id: str

    @classmethod
    def parse(cls, content: bytes, location: str, latest_version: int) -> "Header":
        try:
            fields = json.loads(content)
            header = cls(int(fields["version"]), str(fields["id"]))
        except (ValueError, KeyError, TypeError):
            raise DamagedValueError(f"{location}/{HEADER} is damaged; restore it from a backup") from None
        if header.version > latest_version:
            raise UnavailableError(f"{location} was written by a newer Chainwright; upgrade this one")
        return header

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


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
    """Holds the bytes of one store. Every method raises `StoreUnavailableError` if the storage fails.

    Other processes can read a write as soon as its method returns, and it survives a kill. Unless the method says
    otherwise, it survives a power cut only after `sync`.
    """

    format_version: int

    def __init__(self, location: str, keys: Keyring) -> None:
        self.location = location
        self.keys = keys

    # These four block. They run while a process opens the store.

    @abstractmethod
    def open(self, new: Header) -> Header:
        """Return the store's header. A new store is created with the given one, and an outdated one is migrated."""

    @abstractmethod
    def read_header(self) -> Header | None:
        """Return the header, or `None` if there is no store. This needs no `open`, and changes nothing."""

    @abstractmethod
    def read_blocking(self, name: str) -> bytes | None:
        """Return a file's content, or `None` if it does not exist."""

    @abstractmethod
    def check(self) -> None:
        """Raise unless the storage accepts writes and can keep two processes from making one call."""

    @abstractmethod
    async def read(self, name: str, *, max_age: float | None = None) -> bytes | None:
        """Return a file's content, or `None` if it does not exist or is older than `max_age` seconds."""

    async def read_prefix(self, name: str, size: int) -> bytes | None:
        """Return the first bytes of a file, or `None` if the caller must read all of it."""
        return None

    @abstractmethod
    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Create or replace a file. With `durable`, it must survive a power cut."""

    async def sync(self) -> None:  # noqa: B027 - a bucket's writes need none
        """Make every write so far survive a power cut, also those of other processes."""

    @abstractmethod
    async def delete(self, names: Collection[str]) -> None:
        """Delete these files, if they exist."""

    @abstractmethod
    async def list_files(self, folder: str) -> list[StoredFile]:
        """Return the files under a folder, at any depth."""

    @abstractmethod
    async def put_values(self, blobs: Sequence[bytes]) -> list[str]:
        """Store values, and return their digests. One for which `is_stored_as` holds is only marked as used."""

    @abstractmethod
    async def get_values(self, digests: Sequence[str]) -> list[bytes]:
        """Return values as `decode_value` gives them."""

    @abstractmethod
    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        """Delete the values that have not been stored since this time, and return their digests."""

    async def restore_trash(self) -> None:  # noqa: B027 - a database needs no trash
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
