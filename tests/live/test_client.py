"""Each protocol against each real server that offers it."""

import json

import jsonschema
import pytest

from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.plan import ToolSpec
from chainwright.schemas.values import FunctionCall, Message, ToolCall

pytestmark = pytest.mark.live

WEATHER = ToolSpec(
    provider="weather",
    name="get_weather",
    description="Get the current weather in a city",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
# With most other wordings this small model, on Ollama, writes prose or repeats the schema as its arguments.
CALL_IT = Message(role="user", content='Call the weather__get_weather tool with city "Paris".')
WINDOW = 2048


@pytest.fixture(params=["own", "openai", "responses", "anthropic"])
def provider(request, real_model):
    """`own` is the provider that suits the server best: Ollama's native API, and `vllm` for llama-server."""
    own = "ollama" if real_model.server == "ollama" else "vllm"
    return own if request.param == "own" else request.param


@pytest.fixture
async def send(real_model, provider):
    url = real_model.base_url
    tables = {
        "responses": {"base_url": url, "protocol": "responses"},
        # Naming the protocol prevents a fallback to the compatible API, and a fixed window prevents reloads.
        "ollama": {"protocol": "ollama", "context_window": WINDOW},
    }
    variables = ("OLLAMA_HOST", "OPENAI_BASE_URL", "VLLM_BASE_URL", "ANTHROPIC_BASE_URL")
    client = ModelClient(Settings(backends=tables), dict.fromkeys(variables, url))

    async def send(*messages, max_tokens=60, on_text=None, **fields):
        request = ModelRequest(real_model.model, messages, temperature=0, max_tokens=max_tokens, **fields)
        return await client.complete(provider, request, on_text)

    yield send
    await client.aclose()


def only(*providers):
    return pytest.mark.parametrize("provider", providers, indirect=True)


async def test_a_chat_is_streamed_with_its_usage(send):
    shown = []
    turns = {"system": "Be brief.", "user": "Hello.", "assistant": "Hello."}
    question = Message(role="user", content="What is the capital of France?")
    earlier = [Message(role=role, content=text) for role, text in turns.items()]
    reply = await send(*earlier, question, think="off", on_text=shown.append)
    assert "Paris" in reply.content
    assert ("".join(shown), len(shown) > 1) == (reply.content, True)
    assert (reply.finish_reason, reply.model) == ("stop", "smollm2")
    assert reply.usage.input_tokens > 0
    assert reply.usage.output_tokens > 0


async def test_a_tool_is_called_and_its_result_is_accepted(send):
    reply = await send(CALL_IT, tools=[WEATHER])
    (call,) = reply.calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather.get_weather", {"city": "Paris"})

    result = Message(role="tool", tool_call_id=call.id, content="It is 18 degrees and sunny in Paris.")
    after = await send(CALL_IT, Message(role="assistant", calls=reply.calls), result, tools=[WEATHER], max_tokens=2)
    assert after.usage.input_tokens > reply.usage.input_tokens
    assert after.finish_reason == "length"


@only("own", "responses", "anthropic")
async def test_a_conversation_continues_after_a_call_with_broken_arguments(send):
    call = ToolCall(id="a", function=FunctionCall(name=WEATHER.qualified, arguments='{"ci'))
    result = Message(role="tool", tool_call_id="a", content="The arguments are not JSON.")
    reply = await send(CALL_IT, Message(role="assistant", calls=(call,)), result, max_tokens=2)
    assert reply.usage.output_tokens > 0


@only("own", "openai")
@pytest.mark.parametrize("limit", [{}, {"pattern": "b"}], ids=["plain", "with a pattern that the server refuses"])
async def test_a_reply_fits_its_schema(send, limit):
    kind = {"type": "string", "enum": ["billing", "bug"]}
    properties = {"kind": kind, "letter": {"type": "string", "maxLength": 3, **limit}}
    schema = {"type": "object", "properties": properties, "required": ["kind", "letter"]}
    reply = await send(
        Message(role="user", content="Sort as JSON: I was charged twice. The letter is b."), schema=schema
    )
    jsonschema.validate(json.loads(reply.content), schema | {"properties": {"kind": kind}})
    assert reply.dropped == (("limits in the schema",) if limit else ())


@only("own")
async def test_a_prompt_beyond_the_window_is_refused_and_not_cut(send):
    with pytest.raises(ModelError) as raised:
        await send(Message(role="user", content="word " * WINDOW * 2))
    assert (raised.value.kind, raised.value.retryable) == ("capacity", False)


@only("own")
async def test_a_model_that_cannot_think_still_answers(send, provider):
    reply = await send(Message(role="user", content="Hello."), think="high", max_tokens=2)
    assert (reply.usage.output_tokens, reply.dropped) == (2, ("think",) if provider == "ollama" else ())
