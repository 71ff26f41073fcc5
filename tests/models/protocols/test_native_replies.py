"""Decoding replies in the protocols other than Chat Completions."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.streams import calls_of, response, splits

from chainwright.activities.models import protocols
from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.types import ModelRequest
from chainwright.schemas import limits
from chainwright.schemas.plan import ToolSpec
from support.native_server import PROTOCOLS, events, framed, pieces

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
CALLS = [{"name": "crm.find", "arguments": '{"n": 1}'}, {"name": "crm.find", "arguments": "{}"}]
FULL = {"thinking": "Let me see", "signature": "c2ln", "content": "Looking", "tool_calls": CALLS}


def decode(protocol, *parts):
    decoder = protocols.PROTOCOLS[protocol].decoder(ModelRequest("m", []))
    try:
        for part in parts:
            decoder.feed(part)
        return decoder.finish(), decoder.native_blocks
    except ModelError as error:
        return error.kind


@each_protocol
async def test_a_reply_has_its_thinking_text_calls_and_usage_and_only_text_is_shown(send_as, protocol):
    shown = []
    reply = await send_as(protocol, FULL, tools=[ToolSpec(provider="crm", name="find")], on_text=shown.append)
    assert (reply.thinking, reply.content, shown) == ("Let me see", "Looking", ["Loo", "king"])
    assert calls_of(reply) == [("crm.find", '{"n": 1}'), ("crm.find", "{}")]
    assert len({call.id for call in reply.calls} - {""}) == 2
    assert (reply.finish_reason, reply.model) == ("tool_calls", "served")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (100, 7)


@each_protocol
@pytest.mark.parametrize(("entry", "reason"), [({}, "stop"), ({"content": "Hi", "cut": True}, "length")])
async def test_finish_reasons_are_normalized_and_a_plain_reply_keeps_nothing_native(send_as, protocol, entry, reason):
    reply = await send_as(protocol, entry)
    assert (reply.content, reply.finish_reason, reply.native) == (entry.get("content", ""), reason, None)


@each_protocol
@settings(derandomize=True, deadline=None, max_examples=2)
@given(
    text=st.text(st.sampled_from('a\r\n:\ufeff\\"') | st.characters(codec="utf-8"), max_size=6),
    line_end=st.sampled_from([b"\r\n", b"\n", b"\r"]),
    mark=st.sampled_from([b"", b"\xef\xbb\xbf"]),
)
def test_a_stream_split_at_any_byte_gives_the_same_reply(protocol, text, line_end, mark):
    text += "\u2028\u2029\x85é😀"
    arguments = json.dumps({"a": text}, ensure_ascii=False)
    entry = {"thinking": text, "signature": "s", "content": text, "tool_calls": [{"name": "f", "arguments": arguments}]}
    body = mark + b"".join(pieces(protocol, entry)).replace(b"\n", line_end)
    whole = reply, _ = decode(protocol, body)
    assert (reply.thinking, reply.content, calls_of(reply)) == (text, text, [("f", arguments)])
    assert decode(protocol, *(bytes([byte]) for byte in body)) == whole
    for split in splits(body):
        assert decode(protocol, *split) == whole


@each_protocol
def test_a_stream_that_stops_at_any_byte_before_its_last_event_ends_is_a_server_error(protocol):
    body = b"".join(pieces(protocol, {"content": "é!"})).rstrip()
    assert {decode(protocol, body[:cut]) for cut in range(len(body))} == {"server"}
    assert decode(protocol, body)[0].content == "é!"


@each_protocol
async def test_a_whole_reply_is_kept_though_the_connection_then_breaks(send_as, protocol):
    assert (await send_as(protocol, {"raw": pieces(protocol, {"content": "Hi"}), "hang_up": True})).content == "Hi"


def _mutations(value):
    """Yield the value with one of its parts replaced by something of another type, in every way."""
    yield from (None, True, -1, 1e999, "\ud800", [None], {"a": []})
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        for other in _mutations(each):
            yield {**value, key: other} if isinstance(value, dict) else [*value[:key], other, *value[key + 1 :]]


@each_protocol
def test_a_field_of_any_type_gives_a_typed_error_or_a_reply_that_can_be_stored(protocol):
    stream, whole = events(protocol, FULL), pieces(protocol, FULL)
    for place, event in enumerate(stream):
        for other in _mutations(event):
            line = json.dumps(other).encode()
            changed = line + b"\n" if protocol == "ollama" else b"data: " + line + b"\n\n"
            if not isinstance(outcome := decode(protocol, *whole[:place], changed, *whole[place + 1 :]), str):
                for stored in (outcome[0], *outcome[1]):
                    assert type(stored).model_validate_json(stored.encode()) == stored


@pytest.mark.parametrize(
    ("protocol", "document"),
    [
        ("responses", events("responses", {"content": "Hi"})[-1]["response"]),
        ("anthropic", {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}),
        ("gemini", events("gemini", {"content": "Hi"})),
        ("ollama", {"message": {"content": "Hi"}, "done": True}),
    ],
)
async def test_a_server_that_does_not_stream_is_understood(send_as, protocol, document):
    assert (await send_as(protocol, response(200, document))).content == "Hi"


@each_protocol
def test_too_many_calls_are_refused(protocol):
    assert decode(protocol, *pieces(protocol, {"tool_calls": CALLS[:1] * (limits.CALLS_PER_REPLY + 1)})) == "permanent"


def test_an_endless_line_is_refused_at_the_size_limit():
    assert decode("ollama", b"{", *[b" " * limits.MIB] * 65) == "permanent"


def failed(code):
    return {"type": "response.failed", "response": {"status": "failed", "error": {"code": code, "message": "Oops"}}}


@pytest.mark.parametrize(
    ("protocol", "ending", "kind"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "Oops"}}, "rate_limit"),
        ("anthropic", {"type": "error", "error": {"type": "api_error", "message": "Oops"}}, "server"),
        ("responses", failed("server_error"), "server"),
        ("responses", failed("rate_limit_exceeded"), "rate_limit"),
        ("responses", failed("invalid_image"), "permanent"),
        ("responses", {"type": "error", "code": "context_length_exceeded", "message": "Oops"}, "capacity"),
        ("gemini", {"error": {"code": 503, "status": "UNAVAILABLE", "message": "Oops"}}, "server"),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL", "finishMessage": "Oops"}]}, "server"),
        ("gemini", {"promptFeedback": {"blockReason": "Oops"}}, "permanent"),
        ("ollama", {"error": "Oops"}, "server"),
    ],
)
async def test_an_error_after_two_deltas_is_classified_by_its_body(send_as, native, protocol, ending, kind):
    with pytest.raises(ModelError, match="Oops") as raised:
        await send_as(protocol, {"raw": [*pieces(protocol, {"content": "Hello"})[:-1], framed(protocol, ending)]})
    assert (raised.value.kind, len(native.requests)) == (kind, 1)


def anthropic_error(message):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def gemini_error(message, *details):
    return {"error": {"code": 400, "status": "INVALID_ARGUMENT", "message": message, "details": details}}


@pytest.mark.parametrize(
    ("protocol", "status", "body", "kind", "fix"),
    [
        ("anthropic", 400, anthropic_error("prompt is too long: 250000 tokens > 200000 maximum"), "capacity", ""),
        ("anthropic", 400, anthropic_error("Your credit balance is too low to access the API."), "billing", ""),
        ("gemini", 400, gemini_error("The input token count (9) exceeds the maximum number of tokens"), "capacity", ""),
        ("gemini", 400, gemini_error("API key not valid.", {"reason": "API_KEY_INVALID"}), "auth", "api_key_env"),
        ("ollama", 400, {"error": "the input length exceeds the context length"}, "capacity", "context_window"),
        ("ollama", 404, {"error": "model 'm' not found"}, "no_model", "model's name"),
        ("ollama", 503, {"error": "server busy, please try again"}, "server", ""),
    ],
)
async def test_an_error_response_is_classified_by_its_body(send_as, native, protocol, status, body, kind, fix):
    with pytest.raises(ModelError) as raised:
        await send_as(protocol, response(status, body))
    assert (raised.value.kind, fix in str(raised.value), len(native.requests)) == (kind, True, 1)
