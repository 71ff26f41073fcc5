"""A model's answer on its way to whoever watches the run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from temporalio import activity

from ...runtime.live import publishing
from ..models.answers import LiveAnswer
from .scene import Work


@asynccontextmanager
async def live_text(work: Work, name: str) -> AsyncIterator[Callable[[str], None] | None]:
    """What takes the pieces of text of the request called `name`."""
    async with publishing(work.scene.values.store, activity.info().workflow_id or "", work.attempt.task) as on_text:
        yield LiveAnswer(on_text).take
