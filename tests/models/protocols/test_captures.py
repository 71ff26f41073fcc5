"""Responses captured from real llama-server and Ollama servers, which are in `wire/`."""

import json
from pathlib import Path

import pytest
from models.streams import calls_of, response

from chainwright.schemas.plan import ToolSpec
from chainwright.schemas.values import Message

WIRE = Path(__file__).parent / "wire"
PARIS = "The capital of France is Paris."
BUG = '{\n  "category": "bug"\n}'
CITY = [("get_weather", '{"city": "Paris"}')]
SCHEMA_ECHO = [("get_weather", '{"city":{"type":"string"}}')]
ECHO = "<tool_response>\nIt is 18 degrees and sunny in Paris.\n</tool_response>"
PROSE = (
    '<weather>\n{"type":"string", "value": '
    '"Paris, France: The temperature today is 20°C (68°F) and it\'s a beautiful day."}\n}'
)

REPLIES = {
    "llama-server/chat": (PARIS, [], "stop", 27, 8),
    "llama-server/stream": (PARIS, [], "stop", 27, 8),
    "llama-server/json-schema": (BUG, [], "stop", 36, 11),
    "llama-server/json-schema-cut-off": ('{\n  "', [], "length", 36, 3),
    "llama-server/tool-call": ("", CITY, "tool_calls", 156, 32),
    "llama-server/tool-call-stream": ("", CITY, "tool_calls", 156, 32),
    "llama-server/tool-result": ("", CITY, "tool_calls", 224, 34),
    "llama-server/unknown-model": ("The capital", [], "length", 27, 2),
    "ollama/chat": (PARIS, [], "stop", 27, 8),
    "ollama/stream": (PARIS, [], "stop", 27, 8),
    "ollama/json-schema": (BUG, [], "stop", 36, 11),
    "ollama/json-schema-cut-off": ('{\n  "', [], "length", 36, 3),
    "ollama/tool-call": ("", SCHEMA_ECHO, "tool_calls", 136, 35),
    "ollama/tool-call-stream": ("", SCHEMA_ECHO, "tool_calls", 136, 35),
    "ollama/tool-call-ignored": (PROSE, [], "stop", 134, 43),
    "ollama/tool-result": (ECHO, [], "stop", 206, 24),
    "ollama/context-overflow": ("Here's a Python", [], "length", 512, 4),
    "ollama/context-overflow-stream": ("Here's a Python", [], "length", 512, 4),
}
FAILURES = {
    "llama-server/bad-schema": ("permanent", "Unrecognized schema"),
    "llama-server/context-overflow": ("capacity", "740 tokens"),
    "llama-server/context-overflow-stream": ("capacity", "740 tokens"),
    "llama-server/malformed-json": ("server", "parse error"),
    "llama-server/models": ("server", "no completion"),
    "llama-server/no-messages": ("permanent", "'messages' is required"),
    "llama-server/wrong-key": ("auth", "Invalid API Key"),
    "ollama/bad-schema": ("server", "invalid JSON schema"),
    "ollama/malformed-json": ("permanent", "unexpected EOF"),
    "ollama/models": ("server", "no completion"),
    "ollama/no-messages": ("permanent", "too short"),
    "ollama/unknown-model": ("no_model", "'absent' not found"),
}


def replay(name):
    head, _, body = (WIRE / f"{name}.response.http").read_bytes().partition(b"\n\n")
    first, *lines = head.decode().split("\n")
    return response(first.split()[1], body, content_type=dict(line.split(": ", 1) for line in lines)["Content-Type"])


def test_every_capture_has_an_expectation():
    names = {f"{path.parent.name}/{path.name.partition('.')[0]}" for path in WIRE.glob("*/*.response.http")}
    assert names == {*REPLIES, *FAILURES}


@pytest.mark.parametrize("name", REPLIES)
async def test_a_captured_reply_is_decoded(send, name):
    reply = await send(replay(name))
    tokens = reply.usage.input_tokens, reply.usage.output_tokens
    assert (reply.content, calls_of(reply), reply.finish_reason, *tokens) == REPLIES[name]
    assert (reply.model, reply.usage.model_calls) == ("smollm2", 1)


@pytest.mark.parametrize("name", FAILURES)
async def test_a_captured_failure_is_classified(failure, name):
    kind, text = FAILURES[name]
    error = await failure(replay(name))
    assert error.kind == kind
    assert text in str(error)


@pytest.mark.parametrize("name", ["llama-server/tool-call-stream", "ollama/tool-call-stream"])
async def test_a_request_has_the_form_that_a_real_server_accepted(send, server, name):
    accepted = json.loads((WIRE / f"{name}.request.http").read_bytes().partition(b"\n\n")[2])
    function = accepted["tools"][0]["function"]
    messages, tools = [Message(**accepted["messages"][0])], [ToolSpec(provider="weather", **function)]
    await send({}, model="smollm2", messages=messages, tools=tools, temperature=0, max_tokens=60)
    function["name"] = "weather__get_weather"
    assert server.requests[0].body == accepted
