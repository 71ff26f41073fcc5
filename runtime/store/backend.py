"""What a folder and a bucket have in common: named files, values among them, and claims.

`gc` may be deleting a value just as a run stores it again. So storing a value that exists marks it as used, and a
deletion sets the value aside, looks for that mark, and only then destroys it or puts it back. Readers look in both
places, so neither side ever waits for the other.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple, Protocol

from ..encryption import Keyring, key_id_of
from ..errors import DamagedValueError

HEADER = "store.json"
ASIDE = "aside"


class StoredFile(NamedTuple):
    name: str
    size: int
    modified: float
    """By the store's own clock. For a value, when it was last stored."""


class ClaimLock(Protocol):
    """A claim that this process holds."""

    @property
    def starts(self) -> int: ...

    async def result(self) -> bytes | None: ...

    async def start(self, *, durable: bool) -> None: ...

    async def finish(self, content: bytes, values: Sequence[bytes]) -> bytes | None:
        """Store the values, and then the result that names them. Gives the result that was there first, if any."""


def digest_of(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


def value_name(digest: str) -> str:
    return f"values/{digest[:2]}/{digest}"


def hiding_places(digest: str) -> tuple[str, ...]:
    """Where to look, in turn, for a value that is not under its name. It may be put back meanwhile."""
    return f"{ASIDE}/{digest}", value_name(digest)


class StoreBackend(ABC):
    """Every method raises `StoreUnavailableError` if the medium fails."""

    def __init__(self, place: str, keys: Keyring) -> None:
        self.location = place
        self.keys = keys

    @abstractmethod
    def open(self, header: bytes) -> bytes:
        """The store's header, which is the given one if the store is new. It blocks."""

    @abstractmethod
    def read_now(self, name: str) -> bytes | None:
        """It blocks."""

    @abstractmethod
    def check(self) -> None:
        """Refuse a medium on which calls could not be made safely. It blocks."""

    @abstractmethod
    async def read(self, name: str, *, within: float | None = None) -> bytes | None:
        """With `within`, only if it was written in the last so many seconds."""

    @abstractmethod
    async def write(self, name: str, content: bytes, *, durable: bool = True) -> None: ...

    @abstractmethod
    async def delete(self, names: Collection[str]) -> None: ...

    @abstractmethod
    async def files(self, folder: str) -> list[StoredFile]:
        """All under the folder, at any depth."""

    @abstractmethod
    async def put_values(self, blobs: Sequence[bytes]) -> list[str]: ...

    @abstractmethod
    async def get_values(self, digests: Sequence[str]) -> list[bytes]: ...

    @abstractmethod
    def claim(self, name: str) -> AbstractAsyncContextManager[ClaimLock]: ...

    @abstractmethod
    async def discard_values(self, digests: Collection[str], unused_since: float) -> set[str]:
        """Delete the values, but for those that have been stored again since then. Returns the deleted ones."""

    @abstractmethod
    async def put_back(self) -> None:
        """Undo what an interrupted `discard_values` had begun."""

    def _holds(self, stored: bytes | None, digest: str, blob: bytes) -> bool:
        """Comparing contents and keys mends a damaged value, or gives it the newest key, when it is next stored."""
        if stored is None:
            return False
        if (key := key_id_of(stored)) != self.keys.current:
            if key and self.keys.current is None:
                raise self.keys.lacks(f"the value store {self.location}", [key])
            return False
        try:
            return self.keys.decrypt(stored, value_name(digest)) == blob
        except DamagedValueError:
            return False

    def _value(self, stored: bytes | None, digest: str) -> bytes:
        name = value_name(digest)
        with suppress(DamagedValueError):
            if stored is not None and digest_of(blob := self.keys.decrypt(stored, name)) == digest:
                return blob
        raise DamagedValueError(
            f"the stored value {self.location}/{name} is {'missing' if stored is None else 'damaged'}"
        )
