"""Decoding Chat Completions replies."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.streams import DONE, calls_of, delta, event, fragment, response, splits, stream

from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.protocols.openai_chat import ChatDecoder
from chainwright.activities.models.types import ModelRequest
from chainwright.schemas import limits

CAPTURED = sorted(Path(__file__).parent.glob("wire/*/*stream.response.http"))
ONE, TWO = '{"n": 1}', '{"n": 2}'
TWO_CALLS = {
    "interleaved by index": [
        fragment("f", "", index=0, id="a"),
        fragment("f", '{"n"', index=1, id="b"),
        fragment(None, ONE, index=0),
        fragment(None, ": 2}", index=1),
    ],
    "index always 0": [
        fragment("f", ONE, index=0, id="a"),
        fragment("f", '{"n"', index=0, id="b"),
        fragment(None, ": 2}", index=0),
    ],
    "no index": [fragment("f", '{"n"', id="a"), fragment(None, ": 1}"), fragment("f", TWO, id="b")],
    "no id": [fragment("f", '{"n"', index=0), fragment(None, ": 1}", index=0), fragment("f", TWO, index=1)],
    "empty id": [fragment("f", ONE, index=0, id=""), fragment("f", TWO, index=1, id="")],
    "neither index nor id": [fragment("f", ONE), fragment("f", ""), fragment(None, TWO)],
    "id and name on every fragment": [
        fragment("f", '{"n"', index=0, id="a"),
        fragment("f", ": 1}", index=0, id="a"),
        fragment("f", "", index=0, id="a"),
        fragment("f", TWO, index=1, id="b"),
    ],
    "interleaved by id": [
        fragment("f", '{"n"', id="a"),
        fragment("f", TWO, id="b"),
        fragment(None, ": 1}", id="a"),
    ],
    "arguments as objects": [fragment("f", {"n": 1}, index=0, id="a"), fragment("f", {"n": 2}, index=1, id="b")],
}


def decode(*pieces):
    decoder = ChatDecoder(ModelRequest("m", []))
    try:
        for piece in pieces:
            decoder.feed(piece)
        return decoder.finish()
    except ModelError as error:
        return error.kind


@pytest.mark.parametrize("style", TWO_CALLS)
async def test_two_streamed_calls_stay_apart_and_get_ids(send, style):
    reply = await send(stream(*TWO_CALLS[style], finish_reason="tool_calls"))
    assert calls_of(reply) == [("f", ONE), ("f", TWO)]
    assert len({call.id for call in reply.calls} - {""}) == 2


async def test_a_finish_reason_of_tool_calls_without_calls_is_a_text_reply(send):
    reply = await send(stream(delta(content="Hi"), finish_reason="tool_calls"))
    assert (reply.content, reply.calls) == ("Hi", ())


@pytest.mark.parametrize("reason", [None, "stop"])
async def test_calls_count_whatever_the_finish_reason(send, reason):
    assert calls_of(await send(stream(fragment("f", ONE, index=0, id="a"), finish_reason=reason))) == [("f", ONE)]


async def test_a_name_in_fragments_is_joined(send):
    reply = await send(stream(fragment("get_", index=0, id="a"), fragment("time", "{}", index=0)))
    assert calls_of(reply) == [("get_time", "{}")]


async def test_unicode_line_separators_survive_delivery_a_byte_at_a_time(send):
    text = "a\u2028b\u2029c\x85d"
    body = delta(content=text) + DONE
    assert text.encode() in body
    assert (await send({"raw": [bytes([byte]) for byte in body]})).content == text


async def test_a_surrogate_pair_split_over_deltas_is_joined_and_a_lone_half_is_replaced(send):
    halves = ["\ud83d", "\ude00 \ud83d"]
    events = [delta(content=half, reasoning=half) + fragment("f", half, index=0, id="a") for half in halves]
    reply = await send(stream(*events))
    assert reply.content == reply.thinking == reply.calls[0].function.arguments == "😀 \ufffd"


async def test_bytes_that_are_not_utf8_are_replaced(send):
    assert (await send(stream(delta(content="caf?").replace(b"?", b"\xe9")))).content == "caf\ufffd"


@pytest.mark.parametrize("fields", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
async def test_reasoning_is_kept_apart_from_the_answer(send, fields):
    reply = await send(stream(delta(**dict.fromkeys(fields, "Hmm")), delta(content="Yes")))
    assert (reply.thinking, reply.content) == ("Hmm", "Yes")


async def test_a_refusal_is_the_text_of_the_reply(send):
    assert (await send(stream(delta(refusal="I can"), delta(refusal="not.")))).content == "I cannot."


async def test_content_in_parts_is_text(send):
    parts = [{"type": "thinking", "text": "no"}, {"type": "text", "text": "yes"}]
    assert (await send(stream(delta(content=parts)))).content == "yes"


async def test_an_empty_reply_with_a_proper_end_is_a_success(send):
    reply = await send(stream())
    assert (reply.content, reply.finish_reason, reply.model, reply.usage.model_calls) == ("", "stop", "m", 1)


async def test_comments_unknown_events_and_whatever_follows_the_end_are_ignored(send):
    noise = b": keep-alive\n\nevent: ping\ndata: 12:00\n\nid: 7\nretry: 5\ndata:\n\n" + event({"new": 1})
    reply = await send({"raw": noise + delta(content="Hi") + DONE + delta(content="!") + b"data: {"})
    assert reply.content == "Hi"


async def test_the_end_marker_needs_no_line_end(send):
    assert (await send({"raw": delta(content="Hi") + b"data:[DONE]"})).content == "Hi"


async def test_a_plain_completion_is_accepted_whatever_its_content_type(send):
    calls = [{"index": 0, "function": {"name": "f", "arguments": text}} for text in ("", ONE)]
    body = json.dumps({"choices": [{"message": {"content": "Hi", "tool_calls": calls}}]}, indent=2).encode()
    reply = await send(response(200, b"\n\n" + body, content_type="text/event-stream"))
    assert (reply.content, calls_of(reply)) == ("Hi", [("f", ""), ("f", ONE)])


async def test_a_stream_that_repeats_the_whole_message_says_it_once(send):
    reply = await send(stream(delta(content="Hi"), event({"choices": [{"message": {"content": "Hi"}}]})))
    assert reply.content == "Hi"


async def test_as_many_calls_as_the_limit_are_taken_and_one_more_is_refused(send, failure):
    calls = [fragment("f", "{}", index=n, id=f"c{n}") for n in range(limits.CALLS_PER_REPLY + 1)]
    assert len((await send(stream(*calls[1:]))).calls) == limits.CALLS_PER_REPLY
    error = await failure(stream(*calls))
    assert not error.retryable
    assert "512 tool calls" in str(error)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [(b"", delta(content="x" * limits.MIB)), (b"data: ", b"x" * limits.MIB), (b"{", b" " * limits.MIB)],
    ids=["deltas", "one line", "plain JSON"],
)
async def test_an_endless_reply_is_refused_at_the_size_limit(failure, start, repeated):
    error = await failure({"raw": itertools.chain([start], itertools.repeat(repeated))})
    assert not error.retryable
    assert "64 MiB" in str(error)


@pytest.mark.parametrize("path", CAPTURED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_captured_stream_decodes_alike_a_byte_at_a_time(path):
    body = path.read_bytes().partition(b"\n\n")[2]
    assert decode(*(bytes([byte]) for byte in body)) == decode(body)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    texts=st.lists(st.text(st.sampled_from('a\r\n:\u2028\x85é😀\ufeff\\"') | st.characters(codec="utf-8"), max_size=8)),
    line_end=st.sampled_from([b"\n", b"\r", b"\r\n"]),
    mark=st.sampled_from([b"", b"\xef\xbb\xbf"]),
)
def test_a_stream_split_at_any_byte_gives_the_same_reply(texts, line_end, mark):
    texts = ["", *texts[:2]]
    events = [delta(content=text) + fragment("f", text, index=0, id="a") for text in texts]
    # Each event is spread over two data lines, so a line end read as two would break it.
    body = mark + (b"".join(events).replace(b'{"choices":', b'{"choices":\ndata:') + DONE).replace(b"\n", line_end)
    for pieces in ([body], *splits(body)):
        reply = decode(*pieces)
        assert (reply.content, calls_of(reply)) == ("".join(texts), [("f", "".join(texts))])


def test_a_stream_that_stops_at_any_byte_before_its_end_marker_is_a_server_error():
    body = delta(content="é") + delta("stop") + b"data: [DONE]"
    assert {decode(body[:cut]) for cut in range(len(body))} == {"server"}


ANY = st.sampled_from([None, True, -1, 0, 1e999, 10**30, "", "x", "\ud800", [], [None], {}, {"a": 1}])


def shaped(**fields):
    return ANY | st.fixed_dictionaries({}, optional=fields)


CALL = shaped(index=ANY, id=ANY, function=shaped(name=ANY, arguments=ANY), extra_content=shaped(google=ANY))
MESSAGE = shaped(content=ANY, reasoning=ANY, refusal=ANY, tool_calls=ANY | st.lists(CALL, max_size=2))
CHOICES = st.lists(shaped(delta=MESSAGE, message=MESSAGE, finish_reason=ANY), min_size=1, max_size=2)
USAGE = shaped(prompt_tokens=ANY, completion_tokens=ANY, prompt_tokens_details=ANY)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.fixed_dictionaries({"id": ANY, "model": ANY, "choices": CHOICES, "usage": USAGE}), max_size=3))
def test_fields_of_any_type_give_a_reply_that_can_be_stored(chunks):
    reply = decode(*map(event, chunks), delta("stop"), DONE)
    assert type(reply).model_validate_json(reply.encode()) == reply
