"""The child processes of a project's files. An edit brings new ones, and the old ones end with their last user."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ...runtime.children import Child, ChildPool, ChildStartError
from .sources import Version

START_SECONDS = 15
"""Allowed to a child beyond the time for loading its file."""
FAILURE_SECONDS = 10
"""How long a failure to load is remembered. Its cause may lie outside the files: a missing package, a service down."""


@dataclass(eq=False)
class Edition:
    """One version of a file."""

    name: str
    version: Version | None
    pool: ChildPool
    users: int = 0
    listing_turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @asynccontextmanager
    async def child(self) -> AsyncIterator[Child]:
        async with AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(self.pool.reserve())
            except ChildStartError as error:
                raise self.load_error(error) from None
            yield child

    def load_error(self, error: Exception) -> Exception:
        """What to raise for a file that does not load."""
        return error


E = TypeVar("E", bound=Edition)


class Shelf(Generic[E]):
    def __init__(self, open_edition: Callable[[str, Version], E]) -> None:
        self.closed = False
        self.current: dict[str, E] = {}
        self._open = open_edition
        self._outdated: set[E] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def refresh(self, name: str, version: Version | None) -> E | None:
        """The edition for the file as it is now; none if the file is gone."""
        if name in self.current and self.current[name].version != version:
            self._outdated.add(self.current.pop(name))
            self._close_outdated()
        if version is not None and name not in self.current:
            self.current[name] = self._open(name, version)
        return self.current.get(name)

    @contextmanager
    def using(self, editions: Sequence[E]) -> Iterator[None]:
        for edition in editions:
            edition.users += 1
        try:
            yield
        finally:
            for edition in editions:
                edition.users -= 1
            self._close_outdated()

    async def aclose(self) -> None:
        """End every process, busy or not."""
        self.closed = True
        editions = (*self.current.values(), *self._outdated)
        await asyncio.gather(*self._closing, *(edition.pool.aclose() for edition in editions))

    def _close_outdated(self) -> None:
        for edition in [edition for edition in self._outdated if not edition.users]:
            self._outdated.remove(edition)
            task = asyncio.create_task(edition.pool.aclose())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
