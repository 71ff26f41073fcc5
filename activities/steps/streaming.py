"""A model's answer on its way to whoever watches the run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from .scene import Work


@asynccontextmanager
async def live_text(work: Work, name: str) -> AsyncIterator[Callable[[str], None] | None]:
    """What takes the pieces of text of the request called `name`."""
    yield None
