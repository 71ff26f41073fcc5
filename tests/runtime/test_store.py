import asyncio
import json
import os
import sys
import weakref
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.runtime.store import DamagedValueError, Store, StoreUnavailableError
from chainwright.runtime.store.values import Conversations
from chainwright.schemas import UnavailableError
from chainwright.schemas.values import Conversation, Message

HOLDER = """
import asyncio, sys
from pathlib import Path
from chainwright.runtime.store import Store

async def hold():
    async with Store(Path(sys.argv[1])).claim("run", "call") as claim:
        await claim.start()
        print("started", flush=True)
        await asyncio.sleep(600)

asyncio.run(hold())
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def stored_bytes(store):
    return sum(path.stat().st_size for path in store.folder.glob("values/*/*"))


async def test_a_damaged_blob_is_refused_and_mended_by_storing_it_again(store):
    digest = await store.put(b"value")
    next(store.folder.glob("values/*/*")).write_bytes(b"valve")

    with pytest.raises(DamagedValueError, match="damaged"):
        await store.get(digest)
    await store.put(b"value")
    assert await store.get(digest) == b"value"


async def test_a_store_that_is_gone_is_unavailable_rather_than_damaged(store, tmp_path):
    digest = await store.put(b"value")
    store.folder.rename(tmp_path / "unmounted")

    with pytest.raises(StoreUnavailableError):
        await store.get(digest)


@pytest.mark.parametrize("name", ["../store.json", "/etc", "", "A" * 300])
async def test_no_name_leads_out_of_the_folder(store, name):
    with pytest.raises(DamagedValueError, match="not the name"):
        await store.get(name)


def test_a_store_of_a_later_format_is_refused(store):
    (store.folder / "store.json").write_text(json.dumps({"version": 2, "id": store.id}))

    with pytest.raises(UnavailableError, match="newer Chainwright"):
        Store(store.folder)


async def test_a_claim_is_held_until_its_process_dies_and_then_shows_the_start(store):
    holder = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", HOLDER, store.folder, stdout=asyncio.subprocess.PIPE
    )
    try:
        await holder.stdout.readline()

        async def take():
            async with store.claim("run", "call") as claim:
                return claim.starts, await claim.result()

        taking = asyncio.create_task(take())
        assert not (await asyncio.wait([taking], timeout=0.3))[0]
    finally:
        holder.kill()
        await holder.wait()

    assert await taking == (1, None)


async def test_a_damaged_result_is_never_taken_for_no_result(store):
    async with store.claim("run", "call") as claim:
        await claim.finish(b'{"paid":100}')
        file = store.folder / "calls" / "run" / "call"
        file.write_bytes(file.read_bytes().replace(b"100", b"900"))

        with pytest.raises(DamagedValueError):
            await claim.result()


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 3), st.lists(st.sampled_from("abcde"), max_size=3)), max_size=45
    )
)
def test_any_series_of_edits_reads_back_in_another_process(tmp_path_factory, edits):
    async def check():
        store = Store(tmp_path_factory.mktemp("store"))
        writer, saved, parent, messages = Conversations(store), [], None, []
        for place, removed, added in edits:
            messages[place : place + removed] = [Message(role="user", content=text) for text in added]
            conversation = Conversation(messages=tuple(messages), model=str(place))
            parent = await writer.save(conversation, parent)
            saved.append((parent, conversation))
        for digest, conversation in saved[::-7]:
            assert await Conversations(store).load(digest) == conversation

    asyncio.run(check())


async def test_a_sliding_window_costs_the_same_for_each_turn(store):
    conversations, parent, sizes = Conversations(store), None, []
    messages = [Message(role="system", content="rules")]
    for turn in range(300):
        messages = [messages[0], *messages[1:][-99:], Message(role="user", content=f"{turn:04}")]
        parent = await conversations.save(Conversation(messages=tuple(messages)), parent)
        if turn in (99, 299):
            sizes.append(stored_bytes(store))

    # A full list of the window's digests would be 6,700 bytes a turn.
    assert (sizes[1] - sizes[0]) / 200 < 400


async def test_a_message_that_has_been_shifted_out_leaves_the_memory_and_can_still_be_read(store):
    conversations = Conversations(store)
    first = await conversations.save(Conversation(messages=tuple(Message(role="user", content=t) for t in "ab")))
    old, kept = map(weakref.ref, (await conversations.load(first)).messages)

    await conversations.save(Conversation(messages=(kept(),)), first)

    assert old() is None
    assert kept() is not None
    assert [message.content for message in (await conversations.load(first)).messages] == ["a", "b"]


@pytest.mark.skipif(sys.platform != "linux", reason="it names descriptors through /proc")
async def test_a_result_appears_only_once_it_and_its_values_would_outlast_a_power_cut(store, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def syncing(descriptor):
        fsync(descriptor)
        events.append(("sync", Path(f"/proc/self/fd/{descriptor}").resolve()))

    def renaming(draft, path):
        assert ("sync", Path(draft).resolve()) in events
        replace(draft, path)
        events.append(("appear", Path(path).resolve()))

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    async with store.batch(), store.claim("run", "call") as claim:
        await store.put_all([b"reply", b"list"])
        await claim.finish(b"result")

    *values, result = [place for place, (what, _) in enumerate(events) if what == "appear"]
    assert len(values) == 2
    assert events[result][1].name == "call"
    for place in values:
        assert ("sync", events[place][1].parent) in events[place:result]
    assert ("sync", events[result][1].parent) in events[result:]


async def test_a_batch_is_written_before_a_calls_result_and_at_its_end_however_it_ends(store):
    other = Store(store.folder)

    async def fail_with_a_digest():
        async with store.batch():
            first = await store.put(b"reply")
            assert await store.get(first) == b"reply"
            with pytest.raises(DamagedValueError):
                await other.get(first)
            async with store.claim("run", "call") as claim:
                await claim.finish(first.encode())
            assert await other.get(first) == b"reply"
            raise LookupError(await store.put(b"entry"))

    with pytest.raises(LookupError) as raised:
        await fail_with_a_digest()
    assert await other.get(raised.value.args[0]) == b"entry"


async def test_a_task_that_outlives_its_batch_writes_at_once(store):
    async with store.batch():
        late = asyncio.create_task(store.put(b"late"))

    assert await Store(store.folder).get(await late) == b"late"
