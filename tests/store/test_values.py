import asyncio
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.runtime.store import Store
from chainwright.runtime.store.values import Conversations
from chainwright.schemas.values import Conversation, Message
from support.stored import stored_bytes


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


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
        for index, removed, added in edits:
            messages[index : index + removed] = [Message(role="user", content=text) for text in added]
            conversation = Conversation(messages=tuple(messages), model=str(index))
            parent = await writer.save(conversation, parent)
            saved.append((parent, conversation))
        for digest, conversation in saved[::-7]:
            assert await Conversations(store).load(digest) == conversation

    asyncio.run(check())


async def test_a_sliding_window_costs_the_same_for_each_turn(store):
    conversations, parent, sizes = Conversations(store), None, []
    messages = [Message(role="system", content="rules")]
    for turns in (range(100), range(100, 300)):
        async with store.batch():
            for turn in turns:
                messages = [messages[0], *messages[1:][-99:], Message(role="user", content=f"{turn:04}")]
                parent = await conversations.save(Conversation(messages=tuple(messages)), parent)
        sizes.append(stored_bytes(store.folder))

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
