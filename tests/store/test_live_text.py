"""Streaming a model's reply through the store to the terminal."""

import asyncio
import json
import threading
from contextlib import aclosing

from chainwright.runtime.secrets import declare_secret
from chainwright.runtime.store import Store, live
from support.builders import chain, chat
from support.command import Command
from support.project import TEST_WAIT_SECONDS
from support.screen import Screen
from support.stored import set_modified, stored_files


def stream(*pieces):
    """Yield a streamed reply. A `threading.Event` among the pieces pauses it until the event is set."""
    for piece in pieces:
        if isinstance(piece, threading.Event):
            piece.wait(TEST_WAIT_SECONDS)
        else:
            choice = {"index": 0, "delta": {"content": piece}, "finish_reason": None if piece else "stop"}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
            yield b"" if piece else b"data: [DONE]\n\n"


async def test_a_retry_replaces_the_text_of_the_request_that_died(project):
    await project.work()
    project.write("workflows/greet.json", chain(chat(config={"retry_policy": {"max_attempts": 2}})))
    dies, ends = threading.Event(), threading.Event()
    project.model.script(
        {"raw": stream("\x1b]0;title\x07[red]Hel", dies), "hang_up": True},
        {"raw": stream("Hel", "lo", ends, "")},
    )

    async with Screen(Command(project.root), "run", "greet", "hi", "--id", project.queue, piped=True) as screen:
        await screen.shows("\\u001b]0;title\\u0007[red]Hel")
        dies.set()
        await screen.shows("Hello")
        assert screen.text.count("Hel") == 1
        ends.set()

    assert screen.out == "Hello\n"
    assert "Hel" not in screen.text
    assert b"\x1b]0;" not in screen.raw
    (history,) = await project.histories(project.queue)
    assert not [event for event in history.events if b"[red]" in event.SerializeToString()]
    assert stored_files(project.store, "live/*") == {}


async def test_nothing_is_written_until_someone_watches(tmp_path):
    store = Store(tmp_path)

    async with live.publish_text(store, "run", "chat") as on_text:
        on_text("Hel")
        await asyncio.sleep(3 * live.POLL_SECONDS)
        assert stored_files(tmp_path) == {}

        on_text("lo" + "!" * live.TAIL_CHARS + "\ud83d")
        async with asyncio.timeout(TEST_WAIT_SECONDS), aclosing(live.watch_text(store, "run")) as texts:
            seen = await anext(each async for each in texts if each)

    assert (seen.task, seen.text) == ("chat", "!" * (live.TAIL_CHARS - 1) + "\ufffd")


async def test_a_secret_that_a_server_echoes_is_shown_neither_whole_nor_in_part(tmp_path):
    store, secret = Store(tmp_path), "sk-live-4f9a0c71d2e8b356"
    declare_secret(secret)

    async with live.publish_text(store, "run", "chat") as on_text:
        on_text(f"Your key is {secret}, yes, {secret[:-1]}")
        async with asyncio.timeout(TEST_WAIT_SECONDS), aclosing(live.watch_text(store, "run")) as texts:
            seen = await anext(each async for each in texts if each)

    assert "yes" in seen.text
    assert secret[:12] not in seen.text


async def test_text_left_by_a_killed_process_expires(tmp_path):
    store = Store(tmp_path)
    await store.put_live("note", b"Hel")
    assert await store.get_live("note", 60) == b"Hel"

    set_modified(tmp_path, "live/*", 0)

    assert await store.get_live("note", 60) is None
