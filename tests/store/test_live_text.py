"""Streaming a model's reply through the store, to the client and the terminal.

Paused text ends in punctuation, because a letter is held back if a secret in the environment starts with it.
"""

import asyncio
import time
from threading import Event

import pytest

from chainwright.runtime.secrets import declare_secret
from chainwright.runtime.store import Store, live
from chainwright.schemas import Reset, Token, limits
from support.builders import call, chain, chat, each
from support.command import Command
from support.project import kill, until
from support.screen import Screen
from support.stored import set_modified, stored_bytes, stored_files
from support.streaming import Consumer, slowly

TWICE = {"retry_policy": {"max_attempts": 2}}
EMPTY = Token(run_id="run", task="chat", message="m", text="")


async def follow(project, definition, given="hi"):
    return Consumer(project.client.stream(await project.start(definition, given)))


async def test_a_retry_replaces_the_text_of_the_request_that_died(project):
    await project.work()
    project.write("workflows/greet.json", chain(chat(config=TWICE)))
    dies, ends = Event(), Event()
    project.model.script(slowly("\x1b]0;title\x07[red]Hel", dies, hang_up=True), slowly("Hel", "lo", ends, ""))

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


async def test_tokens_add_up_to_the_reply_with_a_reset_for_a_request_that_is_made_again(backend, project):
    dies, goes_on, rest = Event(), Event(), " and more" * 1_000
    project.model.script(slowly("Hi,", dies, hang_up=True), slowly("Hi, Bo,", goes_on, rest, ""))
    page = await follow(project, chain(chat(config=TWICE)))

    await page.shows("Hi,")
    dies.set()
    await page.shows("Hi, Bo,")
    goes_on.set()

    assert [(await page.end()).reply] == list(page.texts.values()) == ["Hi, Bo," + rest]
    assert len(page.of(Reset)) == 1
    assert len({(each.run_id, each.task, each.message) for each in page.of(Token | Reset)}) == 1


async def test_children_stream_side_by_side_at_any_depth(backend, project):
    project.write("workflows/middle.json", chain(call("leaf"), id="middle"))
    project.write("workflows/leaf.json", chain({"id": "write", "llm": "{{.input}}"}, id="leaf"))
    ends = Event()
    project.model.respond = lambda request: slowly(request.body["messages"][-1]["content"], ends, "!", "")
    page = await follow(project, chain(each("middle")), ["ONE,", "TWO,"])

    await page.shows("ONE,", "TWO,")
    leaf = Consumer(project.client.stream(next(each.run_id for each in page.of(Token) if each.text == "ONE,")))
    await leaf.shows("ONE,")
    ends.set()

    record = await page.end()
    assert sorted(page.texts.values()) == ["ONE,!", "TWO,!"]
    assert {each.task for each in page.of(Token)} == {"write"}
    assert len({each.run_id for each in page.of(Token)} - {record.id}) == 2
    assert (await leaf.end()).reply == "ONE,!"


async def test_a_refused_reply_is_withdrawn(project):
    ends = Event()
    project.model.script(slowly("Rude!", ends, "", finish_reason="content_filter"))
    page = await follow(project, chain(chat()))
    await page.shows("Rude!")
    ends.set()

    assert ((await page.end()).status, page.texts) == ("FAILED", {})


async def test_a_cancelled_reply_is_withdrawn(project):
    project.model.script(slowly("Hi,", never := Event()))
    page = await follow(project, chain(chat()))
    await page.shows("Hi,")
    await project.client.cancel(page.events[0].id)

    assert ((await page.end()).status, page.texts) == ("CANCELLED", {})
    never.set()


@pytest.mark.long
async def test_a_killed_workers_text_is_replaced(backend, project):
    worker, never, ends = await project.spawn(), Event(), Event()
    project.model.script(slowly("Hi,", never), slowly("Bye,", ends, " Bo.", ""))
    page = await follow(project, chain(chat()))
    await page.shows("Hi,")
    kill(worker)
    never.set()
    await project.spawn()

    await page.shows("Bye,")
    ends.set()
    assert [(await page.end()).reply] == list(page.texts.values()) == ["Bye, Bo."]


async def test_reasoning_is_never_a_token(project):
    ends = Event()
    project.model.script(slowly({"reasoning": "apart"}, "<thi", "nk>inline</think> Hi,", ends, " Bo.", ""))
    page = await follow(project, chain(chat()))
    await page.shows("Hi,")
    ends.set()
    await page.end()

    assert "".join(each.text for each in page.of(Token)) == "Hi, Bo."


@pytest.mark.parametrize("reasoning", [("Hmm.", "</think>"), ({"reasoning": "Hmm."}, "")], ids=["inline", "parsed"])
async def test_a_known_model_s_first_reply_streams_without_its_reasoning(project, reasoning):
    project.configure(model="scripted/Qwen/QwQ-32B")
    closes, ends = Event(), Event()
    project.model.script(slowly(reasoning[0], closes, f"{reasoning[1]}Hi.", ends, ""))
    page = await follow(project, chain(chat()))
    if reasoning[1]:
        await until(lambda: stored_files(project.store, "live/*/*"), "the reply's file")
    closes.set()
    await page.shows("Hi.")
    ends.set()
    await page.end()

    assert [each.text for each in page.of(Token)] == ["Hi."]


async def test_reasoning_without_an_opening_tag_is_withdrawn_and_from_then_on_held_back(project):
    closes, ends = Event(), Event()
    project.model.script(slowly("Hmm.", closes, "</think>Hi.", ""))
    page = await follow(project, chain(chat()))
    await page.shows("Hmm.")
    closes.set()
    await page.end()
    assert list(page.texts.values()) == ["Hi."]

    closes.clear()
    project.model.respond = lambda _: slowly("Hmm.", closes, "</think>Hi.", ends, "")
    page = await follow(project, chain(chat()))
    await until(lambda: stored_files(project.store, "live/*/*"), "the reply's file")
    closes.set()
    await page.shows("Hi.")
    ends.set()
    await page.end()
    assert [each.text for each in page.of(Token)] == ["Hi."]


async def test_a_change_that_keeps_a_file_s_size_and_time_is_seen(tmp_path):
    store = Store(tmp_path)
    publisher, watcher = live.TextPublisher(store, ["run"], EMPTY), live.TextWatcher(store, "run")
    publisher.begin_request(str)("Hi,")
    await until(watcher.poll)
    set_modified(tmp_path, "live/*/m", second := time.time() + 60)
    await watcher.poll()
    size = stored_bytes(tmp_path, "live/*/m")

    await publisher.close("Hi,!")
    set_modified(tmp_path, "live/*/m", second)

    assert stored_bytes(tmp_path, "live/*/m") == size
    assert ([each.text for each in await watcher.poll()], watcher.unfinished()) == (["!"], [])


async def test_nothing_is_written_until_someone_watches_who_then_gets_the_text_up_to_its_limit(tmp_path):
    store = Store(tmp_path)
    publisher, watcher = live.TextPublisher(store, ["run"], EMPTY), live.TextWatcher(store, "run")
    on_text = publisher.begin_request(str)
    on_text("Hel")
    await asyncio.sleep(3 * live.POLL_SECONDS)
    assert stored_files(tmp_path) == {}

    on_text("lo" + "!" * limits.LIVE_CHARS)
    (token,) = await until(watcher.poll)
    await publisher.close(None)

    assert token.text == "Hello".ljust(limits.LIVE_CHARS, "!")
    assert await until(watcher.poll) == [Reset(run_id="run", task="chat", message="m")]


async def test_a_worker_streams_only_so_many_replies_of_one_run_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LIVE_REPLIES", 1)
    store = Store(tmp_path)
    first, second = (live.TextPublisher(store, ["run"], EMPTY.replace(message=name)) for name in "ab")
    watcher = live.TextWatcher(store, "run")
    first.begin_request(str)("ONE,")
    await until(watcher.poll)
    second.begin_request(str)("TWO,")
    await asyncio.sleep(4 * live.POLL_SECONDS)
    assert await watcher.poll() == []

    await first.close("ONE,")
    assert [each.text for each in await until(watcher.poll)] == ["TWO,"]
    await second.close(None)


@pytest.mark.parametrize("secret", ["sk-live-4f9a0c71d2e8b356", "p@ss word.4f9a!"])
async def test_a_secret_that_a_server_echoes_is_shown_neither_whole_nor_in_part(tmp_path, secret):
    declare_secret(secret)
    store = Store(tmp_path)
    publisher, watcher = live.TextPublisher(store, ["run"], EMPTY), live.TextWatcher(store, "run")
    on_text = publisher.begin_request(str)

    on_text(f"Your key is {secret}, yes, {secret[:-1]}")
    assert [each.text for each in await until(watcher.poll)] == ["Your key is ***, yes, "]
    await publisher.close(f"Your key is {secret}, yes, {secret}.")
    assert [each.text for each in await until(watcher.poll)] == ["***."]


async def test_text_left_by_a_killed_process_expires(tmp_path):
    store = Store(tmp_path)
    await store.put_live("note", b"Hel", "item")
    assert (await store.get_live("note", 60, "item"), list(await store.list_live("note", 60))) == (b"Hel", ["item"])

    set_modified(tmp_path, "live/*", 0)

    assert (await store.get_live("note", 60, "item"), await store.list_live("note", 60)) == (None, {})
    assert stored_files(tmp_path, "live/*") == {}
