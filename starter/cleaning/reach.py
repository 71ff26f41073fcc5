"""What some data reaches in the store.

It knows no record's fields: whatever looks like a digest or a run's key counts as one. A false match keeps a value a
little longer, and no new field or record can be overlooked.
"""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from ...runtime.encryption import encrypted_parts
from ...runtime.store import DamagedValueError, Store
from ...runtime.store_medium import File
from .census import for_each

_NAME = re.compile(rb"[0-9a-f]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Stock:
    """The store's files at one moment."""

    values: dict[str, File]
    calls: dict[str, list[File]]
    """By the key of their run."""
    others: list[File]

    @classmethod
    async def of(cls, store: Store) -> "Stock":
        values, calls, others = {}, defaultdict(list), []
        for file in await store.medium.files("values"):
            if _NAME.fullmatch((digest := file.name.rpartition("/")[2]).encode()):
                values[digest] = file
            else:
                others.append(file)
        for file in await store.medium.files("calls"):
            key = file.name.split("/")[1]
            (calls[key] if _NAME.fullmatch(key.encode()) else others).append(file)
        return cls(values, dict(calls), [*others, *await store.medium.files("asks"), *await store.medium.files("live")])

    def times(self) -> dict[str, float]:
        """When each value, and each run's calls, were last written."""
        calls = {key: max(file.modified for file in files) for key, files in self.calls.items()}
        return {digest: file.modified for digest, file in self.values.items()} | calls


class Reach:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.names: set[str] = set()
        self._opened: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        self.names.update(names)

    async def read(self, messages: AsyncIterator[bytes]) -> None:
        """Of Temporal's, which may hold encrypted payloads."""
        async for message in messages:
            self._scan(message)
            for part in encrypted_parts(message):
                try:
                    self._scan(self._store.medium.keys.decrypt(part))
                except DamagedValueError:
                    # No run has ever opened it either, so none depends on what it held.
                    continue

    async def follow(self, stock: Stock, *, short_of: Iterable[str] = ()) -> None:
        """To the end of every trail. A value that cannot be read might lead anywhere, so that is an error."""
        self._opened.update(short_of)
        due = list(self.names)

        async def contents(name: str) -> bytes:
            if "/" not in name:
                return await self._store.get(name)
            stored = await self._store.medium.read(name)
            return b"" if stored is None else self._store.open_result(name, stored)

        async def scan(name: str) -> None:
            due.extend(self._scan(await contents(name)))

        while due:
            names, due = due, []
            files = [name for name in names if name in stock.values]
            files += [file.name for name in names for file in stock.calls.get(name, ()) if "." not in file.name]
            unopened = [name for name in files if name not in self._opened]
            self._opened.update(unopened)
            await for_each(scan, unopened)

    def _scan(self, data: bytes) -> set[str]:
        new = {found.decode() for found in _NAME.findall(data) if len(found) <= 64} - self.names
        self.names |= new
        return new
