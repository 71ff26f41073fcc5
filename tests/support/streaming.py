"""Model replies that arrive in pieces, and a consumer of the text events that they cause."""

import asyncio
import json
import threading

from chainwright.schemas import Reset, RunRecord
from support.project import TEST_WAIT_SECONDS, until


def slowly(*pieces, **fields):
    """Return a scripted reply. A `threading.Event` among the pieces pauses it, and an empty piece ends it."""

    def events():
        for piece in pieces:
            if isinstance(piece, threading.Event):
                piece.wait(TEST_WAIT_SECONDS)
                continue
            delta = piece if isinstance(piece, dict) else {"content": piece}
            reason = None if piece else fields.get("finish_reason", "stop")
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
            yield b"" if piece else b"data: [DONE]\n\n"

    return {"raw": events(), **fields}


class Consumer:
    """Reads `Client.stream` in the background, and keeps each message's text as a page would."""

    def __init__(self, events):
        self.events, self.texts = [], {}
        self._reading = asyncio.create_task(self._read(events))

    async def _read(self, events):
        async for event in events:
            self.events.append(event)
            if isinstance(event, Reset):
                del self.texts[event.message]
            elif not isinstance(event, RunRecord):
                self.texts[event.message] = self.texts.get(event.message, "") + event.text

    def of(self, kind):
        return [each for each in self.events if isinstance(each, kind)]

    async def shows(self, *texts):
        await until(lambda: sorted(self.texts.values()) == sorted(texts) or self._reading.done(), f"the texts {texts}")
        assert sorted(self.texts.values()) == sorted(texts)

    async def end(self):
        """Return the last event, once the stream has ended."""
        await asyncio.wait_for(self._reading, TEST_WAIT_SECONDS)
        return self.events[-1]
