"""Requests in the protocols other than Chat Completions, sent to a server that rejects what the real ones do."""

import json
import traceback

import pytest
from models.streams import response

from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.providers import find_endpoint
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.plan import ToolSpec
from chainwright.schemas.values import Attachment, FunctionCall, Message, ToolCall
from support.native_server import PROTOCOLS, protocol_of

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
KEY = "sk-0123456789"


def message(role, content="", **fields):
    return Message(role=role, content=content, **fields)


def call(call_id, name="crm.find", arguments="{}"):
    return ToolCall(id=call_id, function=FunctionCall(name=name, arguments=arguments))


@each_protocol
@pytest.mark.parametrize(
    "messages",
    [
        [message("system", "One")],
        [message("assistant", "One"), message("user", "Two"), message("system", "Three"), message("user", "Four")],
        [message("user", "One"), message("assistant", " "), message("user", "Two"), message("assistant", "Three")],
        [
            message("user", "One"),
            message("assistant", calls=[call("f.g:0", "no such tool!", '{"a'), call("x" * 80)]),
            message("tool", "", tool_call_id="x" * 80),
            message("tool", "Two", tool_call_id="f.g:0"),
            message("user", "Three \ud800"),
        ],
    ],
    ids=["system alone", "the model first", "the model last", "another model's calls"],
)
async def test_any_conversation_is_accepted_and_loses_no_text(send_as, native, protocol, messages):
    await send_as(protocol, messages=messages)
    sent = json.dumps(native.requests[0].body)
    assert all(each.content.split(" ")[0] in sent for each in messages)


@each_protocol
async def test_tools_with_awkward_names_come_back_under_their_own(send_as, protocol):
    tools = [ToolSpec(provider="p", name=name) for name in ("a.b", "a_b", "x" * 90)]
    reply = await send_as(
        protocol, {"tool_calls": [{"name": t.qualified, "arguments": "{}"} for t in tools]}, tools=tools
    )
    assert [each.function.name for each in reply.calls] == [tool.qualified for tool in tools]


@pytest.mark.parametrize(
    ("protocol", "part"),
    [
        ("responses", {"type": "input_image", "image_url": "data:image/jpeg;base64,/9j/4A==", "detail": "auto"}),
        ("anthropic", {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "/9j/4A=="}}),
        ("gemini", {"inlineData": {"mimeType": "image/jpeg", "data": "/9j/4A=="}}),
        ("ollama", {"role": "user", "content": "See", "images": ["/9j/4A=="]}),
    ],
)
async def test_an_image_is_sent_in_the_protocols_own_way(send_as, native, protocol, part):
    await send_as(protocol, messages=[message("user", "See", images=[Attachment(data="/9j/4A==")])])
    assert json.dumps(part) in json.dumps(native.requests[0].body)


@pytest.mark.parametrize("protocol", ["responses", "anthropic", "ollama"])
async def test_audio_that_a_protocol_cannot_carry_is_left_to_the_next_candidate(send_as, native, protocol):
    with pytest.raises(ModelError, match="no audio") as raised:
        await send_as(protocol, messages=[message("user", audio=[Attachment(data="AAAA")])])
    assert (raised.value.kind, native.requests) == ("capacity", [])


def adaptive(effort):
    return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}


def gemini(**config):
    return {"generationConfig": {"thinkingConfig": {**config, "includeThoughts": config != {"thinkingBudget": 0}}}}


@pytest.mark.parametrize(
    ("protocol", "model", "think", "sent"),
    [
        ("responses", "gpt-5.4", "off", {"reasoning": {"effort": "none"}}),
        ("responses", "gpt-5.4", "minimal", {"reasoning": {"effort": "low"}}),
        ("responses", "gpt-5-mini", "off", {"reasoning": {"effort": "minimal"}}),
        ("responses", "o3", "xhigh", {"reasoning": {"effort": "high"}}),
        ("responses", "gpt-4.1", "high", {"reasoning": None, "include": None}),
        ("anthropic", "claude-opus-4-7", "xhigh", adaptive("xhigh")),
        ("anthropic", "claude-sonnet-4-6", "xhigh", adaptive("high")),
        ("anthropic", "claude-opus-5-5", "off", adaptive("low")),
        ("anthropic", "claude-opus-4-7", "off", {"thinking": {"type": "disabled"}, "output_config": None}),
        ("anthropic", "claude-haiku-4-5", "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("gemini", "gemini-2.5-flash-lite", "off", gemini(thinkingBudget=0)),
        ("gemini", "gemini-2.5-flash", "off", gemini(thinkingBudget=512)),
        ("gemini", "gemini-2.5-pro", "off", gemini(thinkingBudget=512)),
        ("gemini", "gemini-3.1-flash-lite-preview", "off", gemini(thinkingLevel="MINIMAL")),
        ("gemini", "models/gemini-3-pro-preview", "medium", gemini(thinkingLevel="HIGH")),
        ("gemini", "gemini-2.0-flash", "high", {"generationConfig": None}),
        ("ollama", "qwen3:8b", "off", {"think": False}),
        ("ollama", "qwen3:8b", "xhigh", {"think": True}),
        ("ollama", "gpt-oss:20b", "off", {"think": "low"}),
    ],
)
async def test_think_becomes_the_nearest_that_the_model_has(send_as, native, protocol, model, think, sent):
    await send_as(protocol, model=model, think=think)
    (request,) = native.requests
    assert {key: request.body.get(key) for key in sent} == sent


@pytest.mark.parametrize(("max_tokens", "budget"), [(4000, 3000), (1100, 1024), (1024, None)])
async def test_a_thinking_budget_leaves_room_for_the_answer(send_as, native, max_tokens, budget):
    reply = await send_as("anthropic", model="claude-haiku-4-5", think="high", max_tokens=max_tokens)
    assert native.requests[0].body.get("thinking", {}).get("budget_tokens") == budget
    assert reply.dropped == (() if budget else ("think",))


@pytest.mark.parametrize(
    ("protocol", "model", "think", "kept"),
    [
        ("anthropic", "claude-opus-5-5", None, False),
        ("anthropic", "claude-haiku-4-5", None, True),
        ("anthropic", "claude-haiku-4-5", "low", False),
        ("responses", "gpt-4.1-mini", None, True),
        ("responses", "gpt-5-mini", None, False),
        ("responses", "gpt-5.6-sol", None, False),
        ("responses", "gpt-5.6-sol", "off", True),
    ],
)
async def test_a_temperature_that_the_model_rejects_is_left_out_and_reported_once(
    send_as, native, caplog, protocol, model, think, kept
):
    replies = [await send_as(protocol, model=model, think=think, temperature=0) for _ in range(2)]
    assert ["temperature" in request.body for request in native.requests] == [kept, kept]
    assert replies[1].dropped == (() if kept else ("temperature",))
    assert caplog.messages == ([] if kept else [f"{protocol}/{model} was asked without: temperature"])


def test_openai_is_sent_its_minimum_token_limit_and_stores_nothing():
    endpoint = find_endpoint("openai", Settings(), {"OPENAI_API_KEY": "k"})
    body = endpoint.protocol.encode(ModelRequest("m", [], max_tokens=5), endpoint.profile)
    assert (body["max_output_tokens"], body["store"]) == (16, False)


@pytest.mark.parametrize(
    ("characters", "max_tokens", "window"),
    [(10, None, 8192), (10, 10_000, 16_384), (90_000, 100, 32_768), (2_000_000, None, 131_072)],
)
async def test_ollama_is_given_room_for_the_prompt_and_may_not_cut_it(send_as, native, characters, max_tokens, window):
    await send_as("ollama", messages=[message("user", "x" * characters)], max_tokens=max_tokens)
    body = native.requests[0].body
    assert (body["options"]["num_ctx"], body["truncate"], body["shift"]) == (window, False, False)


async def test_a_prompt_with_more_tokens_than_estimated_gets_a_wider_window_while_one_could_help(send_as, native):
    overflow = response(400, {"error": "the input length exceeds the context length"})
    figures = {"messages": [message("user", "1,2;" * 5000)], "max_tokens": 100}
    assert (await send_as("ollama", overflow, {"content": "Sum"}, **figures)).content == "Sum"
    with pytest.raises(ModelError, match="exceeds the context length"):
        await send_as("ollama", *[overflow] * 3, **figures)
    assert [each.body["options"]["num_ctx"] for each in native.requests] == [8192, 16_384, 8192, 16_384, 32_768]


async def test_ollama_uses_its_native_protocol_with_the_window_of_the_settings(native, make_client):
    native.script({}, response(404, {"error": "model 'm' not found"}))
    client = make_client({"OLLAMA_HOST": native.base_url}, ollama={"context_window": 1000})
    await client.complete("ollama", ModelRequest("m", [message("user", "Hi")]))
    with pytest.raises(ModelError, match="not found"):
        await client.complete("ollama", ModelRequest("m", [message("user", "Hi")]))
    assert [(protocol_of(each), each.body["options"]) for each in native.requests] == [
        ("ollama", {"num_ctx": 1000})
    ] * 2


async def test_an_ollama_address_with_only_the_compatible_paths_still_works_with_a_warning(
    send, make_client, server, caplog
):
    client = make_client({"OLLAMA_HOST": server.origin})
    assert [(await send({"content": text}, via=client, provider="ollama")).content for text in "ab"] == ["a", "b"]
    (warning,) = caplog.messages
    assert "cuts a long prompt silently" in warning


@pytest.mark.parametrize(
    ("provider", "variables", "header"),
    [
        ("anthropic", ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"), "x-api-key"),
        ("gemini", ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"), "x-goog-api-key"),
    ],
)
async def test_a_key_goes_in_its_header_alone_and_into_no_error(native, make_client, provider, variables, header):
    native.script({"error": {"status": 401, "message": f"Wrong key {KEY}"}})
    client = make_client(dict(zip(variables, (native.origin, KEY), strict=True)))
    with pytest.raises(ModelError, match=f"check {variables[1]}") as raised:
        await client.complete(provider, ModelRequest("m", [message("user", "Hi")]))
    (request,) = native.requests
    assert [name for name, value in request.headers.items() if KEY in value] == [header]
    assert KEY not in request.path + "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None
