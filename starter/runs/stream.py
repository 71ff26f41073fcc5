"""Follows a run's record together with the text that its models are writing."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ...runtime.store.live import POLL_SECONDS, RENEW_SECONDS, TextWatcher
from ...schemas.live import Reset, Token
from ...schemas.record import RunRecord, Status
from .reader import RunReader


async def stream(reader: RunReader, run_id: str) -> AsyncGenerator[RunRecord | Token | Reset, None]:
    """Yield what `RunReader.watch` does, and between the records the text of the run and its child workflows."""
    async with aclosing(reader.watch(run_id)) as records:
        # This read comes first, because it refuses a run that is not the reader's to see.
        yield (record := await anext(records))
        if record.status.finished:
            return
        async with aclosing(TextWatcher(reader.values.store, run_id)) as texts:
            following = asyncio.ensure_future(anext(records))
            try:
                while not record.status.finished:
                    # A record is taken before the text is read, so that it follows the text of its steps.
                    changed = following.result() if following.done() else None
                    events = await texts.poll()
                    for event in events:
                        yield event
                    if changed is None:
                        is_idle = record.status in (Status.WAITING, Status.WAITING_APPROVAL) and not events
                        await asyncio.wait([following], timeout=RENEW_SECONDS if is_idle else POLL_SECONDS)
                    elif not (record := changed).status.finished:
                        yield record
                        following = asyncio.ensure_future(anext(records))
            finally:
                following.cancel()
                await asyncio.wait([following])
        for event in texts.unfinished():
            yield event
        yield record
