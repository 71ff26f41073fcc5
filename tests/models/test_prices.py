"""Pricing requests. Tests that name a real host only price a request, and send nothing."""

import subprocess
import sys

import pytest
from genai_prices import Usage, calc_price
from models.streams import delta, event, stream

from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.values import Message

KEYS = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"), "k")
LOCAL = {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}
TABLES = {"mine": {"base_url": "https://api.openai.com/v1", "api_key_env": "OPENAI_API_KEY"}}


def request(model="m"):
    return ModelRequest(model, [Message(role="user", content="Hi")])


@pytest.mark.parametrize(
    ("provider", "model", "environ", "seller"),
    [
        ("openai", "gpt-4.1-mini", {}, "openai"),
        ("openai", "gpt-4.1-mini", LOCAL, "openai"),
        ("mine", "gpt-4.1-mini", {}, "openai"),
        ("anthropic", "claude-haiku-4-5", {}, "anthropic"),
        ("gemini", "gemini-2.5-flash", {}, "google"),
        ("openrouter", "openai/gpt-4.1", {}, "openrouter"),
        ("openai", "no-such-model", {}, None),
        ("openai", "gpt-oss-120b", LOCAL, None),
        ("ollama", "gpt-4.1-mini", {}, None),
        ("bedrock", "claude-haiku-4-5", {}, None),
    ],
)
def test_a_hosted_model_has_its_list_price_and_a_local_one_has_none(provider, model, environ, seller):
    listed = seller and calc_price(Usage(input_tokens=1000, output_tokens=100), model, provider_id=seller).total_price
    cost = ModelClient(Settings(backends=TABLES), KEYS | environ).cost(provider, model, 1000, 100)
    assert cost == (seller and pytest.approx(float(listed)))
    assert cost != 0


@pytest.mark.parametrize(
    ("price", "millionths"),
    [
        ({"input": 2, "output": 10}, 270),
        ({"input": 2, "output": 10, "cached_input": 1}, 230),
        ({"input": 0, "output": 0}, 0),
    ],
)
async def test_the_settings_price_wins_and_may_have_a_rate_for_cached_tokens(native, price, millionths):
    native.script({})
    client = ModelClient(Settings(backends=native.backends(), prices={"gemini/gemini-2.5-flash": price}), {})
    usage = (await client.complete("gemini", request("gemini-2.5-flash"))).usage
    await client.aclose()
    assert (usage.cost, usage.unpriced_calls) == (pytest.approx(millionths / 1e6), 0)


async def test_tokens_read_from_and_written_to_a_cache_have_their_own_list_prices(send_as):
    used = Usage(input_tokens=100, output_tokens=7, cache_read_tokens=40, cache_write_tokens=10)
    listed = calc_price(used, "claude-haiku-4-5", provider_id="anthropic").total_price
    assert (await send_as("anthropic", model="claude-haiku-4-5")).usage.cost == pytest.approx(float(listed))


async def test_a_reply_with_no_counts_or_with_an_untrusted_cost_is_unpriced(send):
    uncounted = await send(stream(), model="gpt-4.1-mini")
    stated = await send(stream(delta(), event({"usage": {"prompt_tokens": 1, "cost": 5}})))
    assert [(each.usage.cost, each.usage.unpriced_calls) for each in (uncounted, stated)] == [(0, 1)] * 2


@pytest.mark.long
def test_a_local_model_does_not_load_the_price_list():
    program = (
        "import sys; from chainwright.activities.models.client import ModelClient, Settings;"
        "ModelClient(Settings(), {}).cost('ollama', 'qwen3', 1, 1); sys.exit('genai_prices' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0
