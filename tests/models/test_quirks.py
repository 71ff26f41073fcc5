"""Servers that deviate from their protocol's usual behaviour."""

import json
import re

import pytest
from models.streams import delta, fragment, response, stream

from chainwright.activities.models.protocols.names import wire_parameter
from chainwright.schemas.plan import ToolSpec
from chainwright.schemas.values import Message
from support.native_server import PROTOCOLS, NativeServer

QUESTION = Message(role="user", content="Hi")
TOOLS = [ToolSpec(provider="shop", name="find")]


def rejection(message, status=400):
    return {"error": {"status": status, "message": message}}


def second_turn(reply):
    return [QUESTION, reply.message, Message(role="tool", tool_call_id=reply.calls[0].id, content="Found")]


@pytest.mark.parametrize(("protocol", "key"), [("chat", "messages"), ("ollama", "messages"), ("responses", "input")])
async def test_a_server_gets_one_system_message_and_a_last_turn_of_the_user(send_as, native, protocol, key):
    turns = [("system", "One."), ("user", "Hi"), ("system", "Two."), ("assistant", "Hello")]
    await send_as(protocol, messages=[Message(role=role, content=text) for role, text in turns])

    sent = [(each["role"], each["content"]) for each in native.requests[0].body[key]]
    assert sent == [("system", "One.\n\nTwo."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Continue.")]


@pytest.mark.parametrize("thought", ["I need the time.", ""])
async def test_reasoning_content_goes_back_to_its_own_model_only(send, server, thought):
    reply = await send(stream(delta(reasoning_content=thought), fragment("f", "{}", index=0, id="a")))
    await send({}, messages=second_turn(reply))
    await send({}, messages=second_turn(reply), model="mistral-large")

    own, other = (request.body["messages"][1] for request in server.requests[1:])
    assert own == other | {"reasoning_content": thought}
    assert other.keys() == {"role", "content", "tool_calls"}


async def test_reasoning_content_is_left_out_for_a_server_that_gives_it_and_rejects_it(send, server):
    reply = await send(stream(delta(reasoning_content="Hmm"), fragment("f", "{}", index=0, id="a")))
    await send(rejection("reasoning_content: Extra inputs are not permitted", 422), {}, messages=second_turn(reply))
    assert "reasoning_content" not in server.requests[-1].body["messages"][1]


@pytest.mark.parametrize(
    ("message", "word", "sent"),
    [
        ("stream_options.include_usage: Extra inputs are not permitted", "stream_options", False),
        ("Unknown field cache_control", "cache_control", False),
        ("'max_tokens' is not supported. Use 'max_completion_tokens' instead.", "max_completion_tokens", True),
        ("The `reasoning_content` in the thinking mode must be passed back to the API.", "reasoning_content", True),
    ],
)
async def test_a_quirk_that_a_rejection_reveals_is_applied_and_remembered(send, server, message, word, sent):
    reply = await send(stream(fragment("f", "{}", index=0, id="a")))
    fields = {"model": "claude", "messages": second_turn(reply), "tools": TOOLS, "max_tokens": 9}
    await send(rejection(message), {}, **fields)
    await send({}, **fields)

    assert [word in json.dumps(request.body) for request in server.requests[1:]] == [not sent, sent, sent]


async def test_a_rejection_that_the_quirk_does_not_fix_is_final(failure, server):
    error = await failure(*[rejection("stream_options is odd")] * 3)
    assert (error.kind, len(server.requests)) == ("permanent", 2)


@pytest.mark.parametrize(
    ("protocol", "model", "tools", "marks"),
    [
        ("anthropic", "claude-haiku-4-5", TOOLS, 1),
        ("chat", "anthropic/claude-haiku-4.5", TOOLS, 1),
        ("anthropic", "claude-haiku-4-5", [], 0),
        ("chat", "qwen3", TOOLS, 0),
    ],
)
async def test_claude_caches_a_tool_loop_at_any_address(send_as, native, protocol, model, tools, marks):
    reply = await send_as(protocol, {"tool_calls": [{"name": "f", "arguments": "{}"}]})
    await send_as(protocol, model=model, messages=second_turn(reply), tools=tools)

    body = native.requests[1].body
    assert [json.dumps(part).count("cache_control") for part in (body, body["messages"][-1])] == [marks, marks]


@pytest.mark.parametrize("protocol", ["chat", *PROTOCOLS])
async def test_a_parameters_name_is_made_safe_and_restored(send_as, native, protocol):
    arguments = {"filter[status]": "open", "filter(status)": "paid", "$top": 3, 'größe "x"': 1, "plain": {"$top": 1}}
    schema = {"type": "object", "properties": {name: {} for name in arguments}, "required": ["$top"]}
    tools = [ToolSpec(provider="shop", name="find", parameters=schema)]
    written = json.dumps({wire_parameter(name): value for name, value in arguments.items()})
    reply = await send_as(protocol, {"tool_calls": [{"name": "shop.find", "arguments": written}]}, tools=tools)
    await send_as(protocol, messages=second_turn(reply), tools=tools)

    assert json.loads(reply.calls[0].function.arguments) == arguments
    sent = json.dumps(native.requests[1].body)
    assert (sent.count(wire_parameter("$top")), sent.count("$top"), sent.count("[status]")) == (3, 1, 0)


@pytest.mark.parametrize(
    ("status", "raw", "kind", "shown"),
    [
        (400, '{"error": {"type": "invalid_request_error", "message": "prompt is too long"}}', "capacity", "too long"),
        (429, {"error": {"code": "insufficient_quota", "message": "No quota"}}, "billing", "No quota"),
        (429, "m is temporarily rate-limited upstream", "rate_limit", "rate-limited upstream"),
    ],
)
@pytest.mark.parametrize("in_stream", [False, True])
async def test_the_error_behind_openrouters_is_shown_and_classified(failure, status, raw, kind, shown, in_stream):
    body = {"error": {"code": status, "message": "Provider returned error", "metadata": {"raw": raw}}}
    error = await failure(response(200 if in_stream else status, body))
    assert (error.kind, shown in str(error)) == (kind, True)


async def test_gemini_is_asked_without_a_budget_of_0_where_it_rejects_one(send_as, native):
    rejected = rejection("Budget 0 is invalid. This model only works in thinking mode.")
    reply = await send_as("gemini", rejected, {"content": "Hi"}, model="gemini-2.5-flash-lite", think="off")
    assert (reply.content, "generationConfig" in native.requests[1].body) == ("Hi", False)


class AzureServer(NativeServer):
    paths = re.compile(r"()/openai/v1/(?:responses|chat/completions)")


async def test_azure_uses_responses_and_chat_only_for_a_deployment_that_lacks_it(make_client, send):
    with AzureServer(rejection("The requested operation is unsupported."), {}, {}, {}) as azure:
        client = make_client({"AZURE_OPENAI_ENDPOINT": azure.origin, "AZURE_OPENAI_API_KEY": "k"})
        for model in ("llama", "llama", "gpt-5.6-sol"):
            await send(via=client, provider="azure", model=model, tools=TOOLS)

    paths = [request.path.rpartition("/")[2] for request in azure.requests]
    assert paths == ["responses", "completions", "completions", "responses"]
