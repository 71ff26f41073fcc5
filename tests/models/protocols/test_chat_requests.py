"""Encoding Chat Completions requests, and the names and ids that every protocol sends."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.streams import fragment, stream

from chainwright.activities.models.protocols.names import wire_name
from chainwright.activities.models.protocols.openai_chat import encode_request
from chainwright.activities.models.providers import find_endpoint
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.plan import ToolSpec
from chainwright.schemas.values import Attachment, FunctionCall, Message, ToolCall

SAFE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def call(name="crm.find", call_id="a", arguments="{}"):
    return ToolCall(id=call_id, function=FunctionCall(name=name, arguments=arguments))


def tool_round(*calls):
    results = [Message(role="tool", tool_call_id=call.id, content="ok") for call in calls]
    return [Message(role="user", content="Go"), Message(role="assistant", calls=calls), *results]


def body_for(base_url, messages=(), **fields):
    """Return the body that would be sent to this URL, without sending it."""
    endpoint = find_endpoint("openai", Settings(), {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": "k"})
    return encode_request(ModelRequest("m", messages, **fields), (endpoint.chat_fallback or endpoint).profile)


def test_an_ordinary_wire_name_is_readable():
    assert [wire_name("crm.find"), wire_name("local-fs.read_file")] == ["crm__find", "local-fs__read_file"]


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("a._", max_size=5) | st.text(max_size=5) | st.text("ab").map(("p." + "x" * 61).__add__)))
def test_wire_names_are_valid_and_never_collide(names):
    names |= {wire_name(name) for name in names}
    wired = {wire_name(name) for name in names}
    assert len(wired) == len(names)
    assert all(map(SAFE.fullmatch, wired))


async def test_tools_with_awkward_names_come_back_under_their_own(send):
    names = ["a.b", "a_b", "a__b", "x" * 90, "x" * 91, "größe", "a b"]
    tools = [ToolSpec(provider="p", name=name) for name in names] + [ToolSpec(provider="3d", name="_a")]
    qualified = [tool.qualified for tool in tools]
    reply = await send({"tool_calls": [{"name": name, "arguments": "{}"} for name in qualified]}, tools=tools)
    assert [call.function.name for call in reply.calls] == qualified


async def test_a_name_is_mapped_back_only_when_the_run_has_that_tool(send):
    calls = [{"name": name} for name in ("crm__find", "crm__drop", "find", "crm.find")]
    reply = await send({"tool_calls": calls}, known_tools=["crm.find"])
    assert [call.function.name for call in reply.calls] == ["crm.find", "crm__drop", "find", "crm.find"]


async def test_earlier_calls_go_out_under_names_that_providers_accept(send, server):
    names = ["crm.find", "find", "crm__drop", "no such tool!", ""]
    await send({}, messages=tool_round(*(call(name, f"c{n}") for n, name in enumerate(names))))
    sent = [call["function"]["name"] for call in server.requests[0].body["messages"][1]["tool_calls"]]
    assert sent[:3] == ["crm__find", "find", "crm__drop"]
    assert all(map(SAFE.fullmatch, sent))


async def test_ids_that_providers_reject_are_mapped_alike_in_calls_and_results(send, server):
    await send(
        {}, messages=tool_round(*(call(call_id=call_id) for call_id in ("ok_1", "x" * 80, "x" * 81, "f.g:0", "")))
    )
    _, asked, *results = server.requests[0].body["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results]
    assert (ids[0], len(set(ids))) == ("ok_1", 5)
    assert all(map(SAFE.fullmatch, ids))


async def test_settings_that_are_not_given_are_not_sent(send, server):
    await send({})
    assert set(server.requests[0].body) == {"model", "messages", "stream", "stream_options"}


async def test_thinking_is_never_sent(send, server):
    await send({}, messages=[Message(role="assistant", content="Yes", thinking="Hmm", id="1", timestamp="now")])
    assert server.requests[0].body["messages"][0] == {"role": "assistant", "content": "Yes"}


async def test_images_and_audio_are_sent_as_parts(send, server):
    images = Attachment(data="AAAA", mime_type="image/webp"), Attachment(data="/9j/4A==")
    audio = Attachment(data="BBBB", mime_type="audio/mpeg"), Attachment(data="CCCC", mime_type="audio/x-wav")
    await send({}, messages=[Message(role="user", content="See", images=images, audio=audio)])
    assert server.requests[0].body["messages"][0]["content"] == [
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": "data:image/webp;base64,AAAA"}},
        {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,/9j/4A=="}},
        {"type": "input_audio", "input_audio": {"data": "BBBB", "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"data": "CCCC", "format": "wav"}},
    ]


async def test_a_lone_surrogate_is_replaced_on_the_way_out(send, server):
    await send({}, messages=[Message(role="user", content="é\ud800")])
    assert server.requests[0].body["messages"][0]["content"] == "é\ufffd"


@pytest.mark.parametrize(
    ("provider", "think", "effort"),
    [
        ("openai", "off", "none"),
        ("openai", "minimal", "minimal"),
        ("openai", "xhigh", "xhigh"),
        ("ollama", "off", "none"),
        ("ollama", "minimal", "low"),
        ("ollama", "medium", "medium"),
        ("ollama", "xhigh", "high"),
    ],
)
async def test_think_becomes_the_nearest_reasoning_effort(send, make_client, server, provider, think, effort):
    client = make_client({"OPENAI_BASE_URL": server.base_url, "OLLAMA_HOST": server.origin})
    await send({}, via=client, provider=provider, think=think)
    assert server.requests[0].body["reasoning_effort"] == effort


@pytest.mark.parametrize(("provider", "sent"), [("openai", ["", '{"a', "{ }"]), ("ollama", ["{}", "{}", "{ }"])])
async def test_broken_arguments_go_back_as_written_unless_the_server_rejects_them(
    send, make_client, server, provider, sent
):
    client = make_client({"OPENAI_BASE_URL": server.base_url, "OLLAMA_HOST": server.origin})
    calls = [call("f", f"c{n}", text) for n, text in enumerate(["", '{"a', "{ }"])]
    await send({}, via=client, provider=provider, messages=tool_round(*calls))
    assert [call["function"]["arguments"] for call in server.requests[0].body["messages"][1]["tool_calls"]] == sent


@pytest.mark.parametrize(
    ("base_url", "field"),
    [
        ("", "max_completion_tokens"),
        ("https://eu.api.openai.com/v1", "max_completion_tokens"),
        ("https://models.example/v1", "max_tokens"),
    ],
)
def test_the_token_limit_has_the_name_that_the_host_reads(base_url, field):
    assert {key: value for key, value in body_for(base_url, max_tokens=9).items() if "max" in key} == {field: 9}


async def test_a_thought_signature_goes_back_to_its_own_model_only(send, server):
    extra = {"google": {"thought_signature": "c2ln"}}
    reply = await send(stream(fragment("f", "{}", index=0, id="a", extra_content=extra)))
    await send({}, messages=tool_round(*reply.calls))
    await send({}, messages=tool_round(*reply.calls), model="other")
    sent = [request.body["messages"][1]["tool_calls"][0].get("extra_content") for request in server.requests[1:]]
    assert sent == [extra, None]


def test_gemini_gets_a_placeholder_signature_on_the_first_of_another_models_calls():
    body = body_for("https://generativelanguage.googleapis.com/v1beta/openai", tool_round(call(), call(call_id="b")))
    placeholder = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert [call.get("extra_content") for call in body["messages"][1]["tool_calls"]] == [placeholder, None]
