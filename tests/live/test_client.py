import json

import pytest

from chainwright.activities.models.backends import Backends
from chainwright.activities.models.exchange import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.conversation import CUT_OFF, FunctionCall, Message, ToolCall
from chainwright.schemas.tools import ToolSpec

pytestmark = pytest.mark.live

WEATHER = ToolSpec(
    provider="weather",
    name="get_weather",
    description="Get the current weather in a city",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
# With most other wordings this small model, on Ollama, writes prose or repeats the schema as its arguments.
CALL_IT = Message(role="user", content='Call the weather__get_weather tool with city "Paris".')


@pytest.fixture
async def ask(real_model):
    backends = Backends(
        Settings(), dict.fromkeys(("OLLAMA_HOST", "OPENAI_BASE_URL", "VLLM_BASE_URL"), real_model.base_url)
    )

    async def ask(*messages, provider="openai", max_tokens=60, **fields):
        request = ModelRequest(real_model.model, messages, temperature=0, max_tokens=max_tokens, **fields)
        return await backends.complete(provider, request)

    yield ask
    await backends.aclose()


async def test_a_chat_is_streamed_with_its_usage(ask):
    reply = await ask(Message(role="user", content="What is the capital of France?"), think="off")
    assert "Paris" in reply.content
    assert (reply.finish_reason, reply.model) == ("stop", "smollm2")
    assert reply.usage.input_tokens > 0
    assert reply.usage.output_tokens > 0


async def test_a_tool_is_called_and_its_result_is_accepted(ask):
    reply = await ask(CALL_IT, tools=[WEATHER])
    (call,) = reply.calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather.get_weather", {"city": "Paris"})
    assert CUT_OFF not in call.provider_meta

    result = Message(role="tool", tool_call_id=call.id, content="It is 18 degrees and sunny in Paris.")
    after = await ask(CALL_IT, Message(role="assistant", calls=reply.calls), result, tools=[WEATHER], max_tokens=2)
    assert after.usage.input_tokens > reply.usage.input_tokens


async def test_a_conversation_goes_on_after_a_call_with_broken_arguments(ask, real_model):
    provider = "ollama" if real_model.server == "ollama" else "vllm"
    call = ToolCall(id="a", function=FunctionCall(name=WEATHER.qualified, arguments='{"ci'))
    result = Message(role="tool", tool_call_id="a", content="The arguments are not JSON.")
    reply = await ask(CALL_IT, Message(role="assistant", calls=(call,)), result, provider=provider, max_tokens=2)
    assert reply.usage.output_tokens > 0
