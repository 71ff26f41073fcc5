"""Streams the text of a model's reply from a worker to a terminal, through the store and never through Temporal.

A watcher writes one file to say that it is watching, and only then does the worker write the text to another. Both
files expire unless they are renewed, so a killed process leaves nothing that matters. The text is only for display, so
errors of the store are ignored.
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
_RENEW_SECONDS = 1
_EXPIRY_SECONDS = 4

_WORD = re.compile(r"[\w+/=-]*", re.ASCII)
_HARMLESS_CHARS = 8


class LiveText(Frozen):
    """The tail of one request's reply so far. It replaces the previous one, so a retry does not append to it."""

    task: str
    text: str


@asynccontextmanager
async def publish_text(store: Store, run_id: str, task: str) -> AsyncIterator[Callable[[str], None]]:
    """Yield a function that takes each chunk of one reply. The function never blocks."""
    publisher = _Publisher(store, run_id, task)
    try:
        yield publisher.append
    finally:
        await publisher.close()


async def watch_text(store: Store, run_id: str) -> AsyncGenerator[LiveText | None, None]:
    """Yield the text that the run is receiving, or `None`, about ten times a second."""
    renew_at = 0.0
    try:
        while True:
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + _RENEW_SECONDS
                await _put(store, "watcher", run_id, b"")
            live = None
            with suppress(ValidationError):
                live = LiveText.model_validate_json(await _get(store, "text", run_id) or b"")
            yield live
            await asyncio.sleep(POLL_SECONDS)
    finally:
        # If another watcher or the worker still needs one of these files, it writes it again.
        await _put(store, "watcher", run_id, None)
        await _put(store, "text", run_id, None)


class _Publisher:
    """Collects the chunks of a reply, and writes its tail from a background task."""

    def __init__(self, store: Store, run_id: str, task: str) -> None:
        self._store, self._run_id, self._task = store, run_id, task
        self._tail = ""
        self._closed = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    def append(self, chunk: str) -> None:
        self._tail = (self._tail + chunk)[-TAIL_CHARS:]
        self._writer = self._writer or asyncio.create_task(self._write_until_closed())

    async def close(self) -> None:
        self._closed.set()
        if self._writer:
            # The writer is not cancelled, because a write in flight could then land after the file's removal. The
            # timeout keeps a store that hangs from delaying the call.
            await asyncio.wait([self._writer], timeout=2 * POLL_SECONDS)

    async def _write_until_closed(self) -> None:
        written, renew_at, watched, delay = None, 0.0, False, POLL_SECONDS
        # The delay comes first, so that a reply that arrives at once costs nothing.
        while await self._is_open_after(delay):
            if renewing := time.monotonic() >= renew_at:
                renew_at = time.monotonic() + _RENEW_SECONDS
                watched = await _get(self._store, "watcher", self._run_id) is not None
            if watched and (renewing or self._tail != written):
                written = self._tail
                await _put(self._store, "text", self._run_id, LiveText(task=self._task, text=_redact(written)).encode())
            delay = POLL_SECONDS if watched else _RENEW_SECONDS
        if written is not None:
            await _put(self._store, "text", self._run_id, None)

    async def _is_open_after(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), seconds)
        return not self._closed.is_set()


def _redact(tail: str) -> str:
    """Mask secrets, and drop a word that is cut off at either end, because masking cannot recognise part of one."""

    def first_word_length(text: str) -> int:
        return found.end() if (found := _WORD.match(text)) else 0

    text = mask_secrets(valid_unicode(tail))
    if len(tail) == TAIL_CHARS:
        text = text[first_word_length(text) :]
    return text[:-last] if (last := first_word_length(text[::-1])) > _HARMLESS_CHARS else text


async def _put(store: Store, kind: str, run_id: str, blob: bytes | None) -> None:
    with suppress(UnavailableError):
        await store.put_live(f"{kind} {run_id}", blob)


async def _get(store: Store, kind: str, run_id: str) -> bytes | None:
    with suppress(UnavailableError):
        return await store.get_live(f"{kind} {run_id}", _EXPIRY_SECONDS)
    return None
