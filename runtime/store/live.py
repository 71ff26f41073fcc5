"""The text of a reply that is still arriving. It passes through the store, never through Temporal.

A worker writes it only while someone says that they are watching. Both notes lapse unless they are renewed, so a killed
process leaves nothing that counts. It is all for show: a failure to write or read fails nothing.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from pydantic import ValidationError

from ...schemas.base import Frozen
from ...schemas.errors import UnavailableError
from ...schemas.text import valid_unicode
from ..secrets import mask_secrets
from . import Store

TAIL_CHARS = 4_000
POLL_SECONDS = 0.1
RENEW_SECONDS = 1
LAPSE_SECONDS = 4

_WORD = re.compile(r"[\w+/=-]*", re.ASCII)
_HARMLESS_CHARS = 8


class LiveText(Frozen):
    """The end of one request's reply so far. It replaces whatever came before, so a retry adds nothing to it."""

    task: str
    text: str


class _Publisher:
    def __init__(self, store: Store, run_id: str, task: str) -> None:
        self._store, self._run_id, self._task = store, run_id, task
        self._tail = ""
        self._over = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    def take(self, piece: str) -> None:
        self._tail = (self._tail + piece)[-TAIL_CHARS:]
        self._writer = self._writer or asyncio.create_task(self._write())

    async def finish(self) -> None:
        self._over.set()
        if self._writer:
            # Not cancelled, since a write under way could land after the removal. Nor can a hung store hold the call.
            await asyncio.wait([self._writer], timeout=2 * POLL_SECONDS)

    async def _write(self) -> None:
        written, renewal, watched, pause = None, 0.0, False, POLL_SECONDS
        # The pause comes first, so that a reply that arrives at once costs nothing.
        while await self._lasts(pause):
            if due := time.monotonic() >= renewal:
                renewal = time.monotonic() + RENEW_SECONDS
                watched = await _get(self._store, _watcher(self._run_id)) is not None
            if watched and (due or self._tail != written):
                written = self._tail
                live = LiveText(task=self._task, text=_presentable(written))
                await _put(self._store, _text(self._run_id), live.encode())
            pause = POLL_SECONDS if watched else RENEW_SECONDS
        if written is not None:
            await _put(self._store, _text(self._run_id), None)

    async def _lasts(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._over.wait(), seconds)
        return not self._over.is_set()


@asynccontextmanager
async def publish_text(store: Store, run_id: str, task: str) -> AsyncIterator[Callable[[str], None]]:
    """Gives a function that takes each piece of one reply, and never waits."""
    publisher = _Publisher(store, run_id, task)
    try:
        yield publisher.take
    finally:
        await publisher.finish()


async def watch_text(store: Store, run_id: str) -> AsyncGenerator[LiveText | None, None]:
    """What the run is receiving, about ten times a second."""
    renewal = 0.0
    try:
        while True:
            if time.monotonic() >= renewal:
                renewal = time.monotonic() + RENEW_SECONDS
                await _put(store, _watcher(run_id), b"")
            live = None
            with suppress(ValidationError):
                live = LiveText.model_validate_json(await _get(store, _text(run_id)) or b"")
            yield live
            await asyncio.sleep(POLL_SECONDS)
    finally:
        # Another watcher, or a worker that lives, renews its own.
        await _put(store, _watcher(run_id), None)
        await _put(store, _text(run_id), None)


def _presentable(tail: str) -> str:
    """Part of a secret would not be known for one, so a word that either end may have cut is held back."""

    def word_at_start(text: str) -> int:
        return found.end() if (found := _WORD.match(text)) else 0

    text = mask_secrets(valid_unicode(tail))
    if len(tail) == TAIL_CHARS:
        text = text[word_at_start(text) :]
    return text[:-last] if (last := word_at_start(text[::-1])) > _HARMLESS_CHARS else text


def _watcher(run_id: str) -> str:
    return f"watcher {run_id}"


def _text(run_id: str) -> str:
    return f"text {run_id}"


async def _put(store: Store, name: str, blob: bytes | None) -> None:
    with suppress(UnavailableError):
        await store.put_live(name, blob)


async def _get(store: Store, name: str) -> bytes | None:
    with suppress(UnavailableError):
        return await store.get_live(name, LAPSE_SECONDS)
    return None
