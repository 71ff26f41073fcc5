"""Each kind of request that we send fits the types in its provider's own SDK."""

import json
from typing import get_args

import pytest

from chainwright.activities.models.json_fields import encode_json
from chainwright.activities.models.providers import find_endpoint
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.plan import Think, ToolSpec
from chainwright.schemas.values import Attachment, Message

MODELS = {
    "chat": ("gpt-4.1", "gpt-5.4-mini", "gpt-6-astra"),
    "responses": ("gpt-4.1", "gpt-5-mini", "gpt-6-luna"),
    "anthropic": ("claude-haiku-4-5", "claude-opus-5", "claude-sonnet-5-5", "claude-fable-5"),
    "gemini": ("gemini-2.5-flash", "gemini-3.5-flash", "gemini-3.1-pro-preview"),
    "ollama": ("qwen3", "gpt-oss"),
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    ToolSpec(provider="map", name="find", description="Finds", parameters=SCHEMA),
    ToolSpec(provider="a", name="b"),
]
ASKED = [Message(role="system", content="Be brief."), Message(role="user", content="Where?")]
IMAGE = Attachment(data="aGk=", mime_type="image/png")

each_protocol = pytest.mark.parametrize("protocol", MODELS)


@pytest.fixture(scope="module")
def sdk():
    """Import the SDKs only when needed, because that takes seconds."""
    from models.protocols import sdk_types

    return sdk_types


def bodies(protocol, messages=ASKED, **fields):
    """Yield the body that the provider's own host would get, for each family of its models."""
    provider = "openai" if protocol in ("chat", "responses") else protocol
    settings = Settings(backends={provider: {"protocol": protocol}})
    endpoint = find_endpoint(provider, settings, {f"{provider.upper()}_API_KEY": "k"})
    for model in MODELS[protocol]:
        request = endpoint.protocol.adapt(ModelRequest(model, messages, **fields), endpoint.profile)
        body = json.loads(encode_json(endpoint.protocol.encode(request, endpoint.profile)))
        # Anthropic's SDK has only the types of the newer version of its API, which dropped this one field.
        if endpoint.protocol.headers(request, endpoint.profile).get("anthropic-version") == "2023-06-01":
            body.pop("temperature", None)
        yield body


@each_protocol
@pytest.mark.parametrize("signed", [{}, {"thinking": "Hmm", "signature": "c2ln"}])
async def test_an_agents_second_turn_fits(sdk, send_as, protocol, signed):
    calls = [{"name": "map.find", "arguments": '{"city": "Oslo"}'}, {"name": "a.b", "arguments": "{}"}]
    reply = await send_as(protocol, {"content": "Let me see.", "tool_calls": calls, **signed}, tools=TOOLS)
    results = [Message(role="tool", tool_call_id=call.id, content="Norway") for call in reply.calls]

    for body in bodies(protocol, [*ASKED, reply.message, *results], tools=TOOLS, think="low"):
        assert "Norway" in json.dumps(body)
        assert ("c2ln" in json.dumps(body)) == (bool(signed) and protocol not in ("chat", "ollama"))
        sdk.CHECKS[protocol](body)


@each_protocol
@pytest.mark.parametrize("schema", [SCHEMA, SCHEMA | {"required": []}, {"type": "array"}])
def test_a_request_for_structured_output_fits(sdk, protocol, schema):
    for body in bodies(protocol, schema=schema, temperature=0.5, max_tokens=100):
        sdk.CHECKS[protocol](body)


@each_protocol
@pytest.mark.parametrize("think", get_args(Think))
def test_each_level_of_reasoning_fits(sdk, protocol, think):
    for body in bodies(protocol, think=think):
        sdk.CHECKS[protocol](body)


@each_protocol
def test_images_and_audio_fit(sdk, protocol):
    audio = (Attachment(data="aGk=", mime_type="audio/wav"),) if protocol in ("chat", "gemini") else ()
    for body in bodies(protocol, [Message(role="user", content="What is it?", images=(IMAGE,), audio=audio)]):
        assert IMAGE.data in json.dumps(body)
        sdk.CHECKS[protocol](body)


@each_protocol
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("{", '{"unheard_of": 1, '),
        ('"role": "user"', '"role": "user", "unheard_of": 1'),
        ('"Where?"', "7"),
        ('"name": "map__find"', '"name": ["map__find"]'),
        (": 100", ': "many"'),
    ],
)
def test_the_check_catches_an_unknown_key_and_a_wrong_type(sdk, protocol, right, wrong):
    text = json.dumps(next(bodies(protocol, tools=TOOLS, max_tokens=100)))
    sdk.CHECKS[protocol](json.loads(text))
    with pytest.raises(sdk.TypeMismatchError):
        sdk.CHECKS[protocol](json.loads(text.replace(right, wrong, 1)))
