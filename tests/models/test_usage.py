"""A request's usage is counted whether or not it produced a reply."""

import asyncio
import socket
import threading

import pytest
from models.streams import DONE, delta, event

from chainwright.activities.calls.usage import Meter
from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.types import ModelRequest, UsageDetails
from chainwright.runtime.settings import Settings
from chainwright.schemas.budget import Budget, Usage
from chainwright.schemas.values import Message
from support.builders import chain, chat
from support.fake_claude import FakeClaude
from support.native_server import PROTOCOLS, framed, pieces

LONG = "word " * 8000
REQUEST = ModelRequest("", [Message(role="user", content="q" * 400)])


@pytest.fixture
def meter(native, make_client):
    return Meter(make_client({}, **native.backends()), REQUEST)


async def used_by(meter, provider):
    with pytest.raises(ModelError):
        await meter.complete(provider, "m")
    return meter.used


@pytest.mark.parametrize("protocol", ["chat", *PROTOCOLS])
async def test_a_stream_that_breaks_is_estimated(native, meter, protocol):
    sent = [delta(content=LONG)] if protocol == "chat" else pieces(protocol, {"content": LONG})
    native.script({"raw": sent[: {"anthropic": -2, "chat": None}.get(protocol, -1)], "hang_up": True})
    used = await used_by(meter, protocol)

    assert (used.input_tokens, used.output_tokens) == (100, pytest.approx(10_000, rel=0.01))


@pytest.mark.parametrize(
    ("protocol", "ending"),
    [
        (
            "gemini",
            {
                "candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}],
                "usageMetadata": {"promptTokenCount": 70, "totalTokenCount": 970},
            },
        ),
        ("responses", {"type": "response.failed", "response": {"usage": {"input_tokens": 70, "output_tokens": 900}}}),
        ("chat", {"error": {"code": 502}, "usage": {"prompt_tokens": 70, "completion_tokens": 900}}),
    ],
)
async def test_a_failure_counts_what_the_provider_reports(native, meter, protocol, ending):
    native.script({"raw": framed(protocol, ending)})
    assert await used_by(meter, protocol) == Usage(input_tokens=70, output_tokens=900, unpriced_calls=1)


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_a_rejected_request_uses_nothing(native, meter, status):
    native.script({"error": {"status": status}})
    assert await used_by(meter, "chat") == Usage()


async def test_a_request_that_reaches_no_server_uses_nothing(make_client):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        client = make_client({"VLLM_BASE_URL": f"http://127.0.0.1:{unlistening.getsockname()[1]}"})
        assert await used_by(Meter(client, REQUEST), "vllm") == Usage()


async def test_a_request_that_is_cancelled_counts_its_prompt(native, meter):
    native.script({"hold": threading.Event()})
    asking = asyncio.create_task(meter.complete("chat", "m"))
    await asyncio.to_thread(native.wait_for_requests, 1)
    asking.cancel()
    await asyncio.wait([asking])

    assert meter.used.input_tokens == 100


async def test_a_reply_with_no_usage_is_estimated(native, meter):
    native.script({"raw": [delta("stop", content=LONG), DONE]})
    await meter.complete("chat", "m")
    assert (meter.used.input_tokens, meter.used.output_tokens) == (100, 10_000)


async def test_a_failure_of_the_claude_program_counts_the_cost_that_it_reports(tmp_path):
    claude = FakeClaude(tmp_path / "bin")
    claude.script({"error": "Out of turns", "fields": {"total_cost_usd": 0.25}})
    used = await used_by(Meter(ModelClient(Settings(), {"PATH": str(claude.folder)}), REQUEST), "claude-cli")
    assert used.cost == 0.25


async def test_thinking_that_only_the_total_shows_is_counted(send):
    reply = await send(
        {"content": "Hi", "usage": {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 4150}}
    )
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (100, 4050)


@pytest.mark.parametrize(("own_key", "cost"), [(True, 0.21), (False, 0.01)])
async def test_openrouters_cost_includes_what_the_users_own_key_is_billed(server, send, make_client, own_key, cost):
    usage = {"prompt_tokens": 9, "cost": 0.01, "is_byok": own_key, "cost_details": {"upstream_inference_cost": 0.2}}
    client = make_client({"HTTP_PROXY": server.origin}, relay={"base_url": "http://openrouter.ai/v1"})
    reply = await send(
        {"raw": [delta("stop", content="Hi"), event({"usage": usage}), DONE]}, via=client, provider="relay"
    )
    assert reply.usage.cost == cost


def test_tokens_that_are_written_to_the_cache_have_their_own_rate():
    price = {"input": 3, "output": 15, "cached_input": 0.3, "cache_write": 3.75}
    usage = UsageDetails(input_tokens=7_000_000, cached_tokens=2_000_000, cache_write_tokens=4_000_000)
    assert ModelClient(Settings(prices={"p/m": price}), {}).priced_usage("p", "m", usage).cost == 3 + 0.6 + 15


async def test_a_broken_stream_uses_up_the_budget(project):
    project.model.script({"raw": delta(content=LONG)})
    retry = {"max_attempts": 6, "initial_backoff": "1ms"}
    record = await project.run(chain(chat(config={"retry_policy": retry})), budget=Budget(tokens=1000))

    assert (record.error_kind, len(project.model.requests), record.usage.output_tokens) == ("budget", 1, 10_000)
