"""Passes the text of models' replies from workers to clients, through the store and never through Temporal.

A watcher writes one file to say that it is watching a run. Only then does a worker write each reply of that run and
its children to a file of its own. The file holds the whole text so far, so a watcher that comes late misses nothing;
it turns the differences into events. All files expire unless they are renewed, so a killed process leaves
nothing that matters. The text is only for display, so errors of the store are ignored.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

from ...schemas import limits
from ...schemas.errors import UnavailableError
from ...schemas.live import Reset, Token
from ..secrets import mask_arriving, mask_secrets
from . import Store
from .backend import StoredFile

POLL_SECONDS = 0.1
RENEW_SECONDS = 1
_EXPIRY_SECONDS = 4

_publishing: Counter[str] = Counter()
"""How many replies this process is writing for each watched run."""


class _LiveText(Token):
    """The content of a reply's file."""

    request: str
    started: float
    complete: bool


class TextPublisher:
    """Collects the chunks of one reply, and writes its text from a background task for whichever run is watched."""

    def __init__(self, store: Store, run_ids: Collection[str], empty: Token) -> None:
        self._store, self._run_ids, self._empty = store, run_ids, empty
        self._started = time.time()
        self._watched: list[str] = []
        self._request = ""
        self._chunks: list[str] = []
        self._answer_in: Callable[[str], str] = str
        self._final: str | None = None
        self._closed = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    def begin_request(self, answer_in: Callable[[str], str]) -> Callable[[str], None]:
        """Drop the text so far, and return a function that takes each chunk. `answer_in` picks what may be shown."""
        self._request, self._chunks, self._answer_in = secrets.token_hex(4), [], answer_in
        return self._append

    async def close(self, final: str | None) -> None:
        """Publish the reply's final text, or with `None` withdraw it."""
        self._final = final
        self._closed.set()
        if self._writer:
            # The writer is not cancelled, because a write in flight could then land after the last one. The timeout
            # keeps a store that hangs from delaying the run.
            await asyncio.wait([self._writer], timeout=RENEW_SECONDS)

    def _append(self, chunk: str) -> None:
        self._chunks.append(chunk)
        self._writer = self._writer or asyncio.create_task(self._write_until_closed())

    async def _write_until_closed(self) -> None:
        # A reply that arrives at once costs nothing.
        if not await self._is_open_after(self._started + POLL_SECONDS - time.time()):
            return
        written, renew_at, pause = None, 0.0, POLL_SECONDS
        try:
            while True:
                if renewing := time.monotonic() >= renew_at:
                    # A client starts a run and then watches it, so the first looks for a watcher are close together.
                    pause = min(2 * pause, RENEW_SECONDS)
                    renew_at = time.monotonic() + pause
                    await self._find_watchers()
                if self._watched and (renewing or written != (self._request, len(self._chunks))):
                    written = self._request, len(self._chunks)
                    await self._write(mask_arriving(self._answer_in("".join(self._chunks))), complete=False)
                if not await self._is_open_after(POLL_SECONDS if self._watched else pause):
                    break
            if self._watched:
                await self._write(self._final and mask_secrets(self._final), complete=True)
        finally:
            _publishing.subtract(self._watched)
            for run_id in (each for each in self._watched if not _publishing[each]):
                del _publishing[run_id]

    async def _find_watchers(self) -> None:
        for run_id in (each for each in self._run_ids if each not in self._watched):
            with suppress(UnavailableError):
                is_watched = await self._store.get_live(f"watcher {run_id}", _EXPIRY_SECONDS) is not None
                if is_watched and _publishing[run_id] < limits.LIVE_REPLIES:
                    _publishing[run_id] += 1
                    self._watched.append(run_id)

    async def _write(self, text: str | None, *, complete: bool) -> None:
        blob = None
        if text is not None:
            fields = dict(self._empty) | {"text": text[: limits.LIVE_CHARS]}
            blob = _LiveText(**fields, request=self._request, started=self._started, complete=complete).encode()
        for run_id in self._watched:
            with suppress(UnavailableError):
                await self._store.put_live(f"text {run_id}", blob, self._empty.message)

    async def _is_open_after(self, seconds: float) -> bool:
        if seconds <= 0:
            return True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), seconds)
        return not self._closed.is_set()


class TextWatcher:
    """Reads the replies that a run and its children are receiving. Call `poll` at least once a second."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._marker, self._folder = store, f"watcher {run_id}", f"text {run_id}"
        self._renew_at = 0.0
        self._files: dict[str, StoredFile] = {}
        self._shown: dict[str, _LiveText] = {}

    async def poll(self) -> list[Token | Reset]:
        """Return what has changed since the last call."""
        try:
            files, changed = await self._read()
        except UnavailableError:
            return []
        self._files, events = files, []
        for live in [each for each in self._shown.values() if not (each.complete or each.message in files)]:
            # Its request has failed, or its worker has died.
            events += _changes(self._shown.pop(live.message), live.replace(text=""))
        for live in sorted(changed, key=lambda each: each.started):
            events += _changes(self._shown.get(live.message), live)
            self._shown[live.message] = live
        return events

    def unfinished(self) -> list[Token | Reset]:
        """Return a reset for each reply that is not complete, for a run that has ended."""
        texts = [each for each in self._shown.values() if not each.complete]
        return [event for live in texts for event in _changes(live, live.replace(text=""))]

    async def aclose(self) -> None:
        """Remove the files. If another watcher or a worker still needs one, it writes it again."""
        with suppress(UnavailableError):
            await self._store.put_live(self._marker, None)
            for message in (each for each in self._files if each in self._shown and self._shown[each].complete):
                await self._store.put_live(self._folder, None, message)

    async def _read(self) -> tuple[dict[str, StoredFile], list[_LiveText]]:
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + RENEW_SECONDS
            await self._store.put_live(self._marker, b"")
        files = await self._store.list_live(self._folder, _EXPIRY_SECONDS)
        # A bucket's times are whole seconds, so a listing can miss a change. A reply in progress is always read.
        ended = {each.message for each in self._shown.values() if each.complete}
        changed = [each for each, file in files.items() if each not in ended or file != self._files.get(each)]
        blobs = await asyncio.gather(*(self._store.get_live(self._folder, _EXPIRY_SECONDS, each) for each in changed))
        return files, [_LiveText.model_validate_json(blob) for blob in blobs if blob]


def _changes(old: _LiveText | None, new: _LiveText) -> list[Token | Reset]:
    """Return the events that turn the old text into the new one."""
    names = {"run_id": new.run_id, "task": new.task, "message": new.message}
    shown = old.text if old else ""
    extends = not shown or (old and old.request == new.request and new.text.startswith(shown))
    added = new.text[len(shown) :] if extends else new.text
    return [*([] if extends else [Reset(**names)]), *([Token(**names, text=added)] if added else [])]
