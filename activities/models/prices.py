"""Prices a request from the settings, or from the list that comes with genai-prices. Nothing is fetched.

genai-prices is imported on first use. Loading its list takes a third of a second, and local models do not need it.
"""

import asyncio
import re
import warnings
from contextlib import suppress
from functools import cache
from types import ModuleType

from ...runtime.settings import Price
from .types import UsageDetails

_VENDOR_IDS = {"openai": "openai", "anthropic": "anthropic", "gemini": "google", "azure": "azure"}
# Only their vendors serve these models, so any other address is a gateway to them. Open weights could run anywhere.
_PROPRIETARY_MODEL = re.compile(r"gpt-[0-9]|o[0-9](-|$)|chatgpt-|claude-|(models/)?gemini-")


def configured_cost(price: Price, usage: UsageDetails) -> float:
    cache_read, cache_write = _cache_tokens(usage)
    rates = (
        (usage.input_tokens - cache_read - cache_write, price.input),
        (cache_read, price.input if price.cached_input is None else price.cached_input),
        (cache_write, price.input if price.cache_write is None else price.cache_write),
        (usage.output_tokens, price.output),
    )
    return sum(tokens * rate for tokens, rate in rates) / 1e6


def listed_cost(provider: str, address: str, model: str, usage: UsageDetails) -> float | None:
    """Return the cost at the list price for this address, or else at the vendor's. `None` means that it has neither."""
    if not _may_be_listed(provider, address, model):
        return None
    cache_read, cache_write = _cache_tokens(usage)
    tokens = _library().Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
    )
    vendor = _vendor(provider, model)
    for seller in ({"provider_api_url": f"{address}/"}, *([{"provider_id": vendor}] if vendor else [])):
        with suppress(LookupError, ValueError), warnings.catch_warnings(action="ignore"):
            return float(_library().calc_price(tokens, model.removeprefix("models/"), **seller).total_price)
    return None


async def preload_list(provider: str, address: str, model: str) -> None:
    """Load the price list in a thread if `listed_cost` will need it for this model."""
    if _may_be_listed(provider, address, model) and not _library.cache_info().currsize:
        await asyncio.to_thread(_library)


def _may_be_listed(provider: str, address: str, model: str) -> bool:
    return address.startswith("https://") or _vendor(provider, model) is not None


def _cache_tokens(usage: UsageDetails) -> tuple[int, int]:
    """Return how many of the input tokens were read from the cache, and how many were written to it."""
    read = min(usage.cached_tokens, usage.input_tokens)
    return read, min(usage.cache_write_tokens, usage.input_tokens - read)


def _vendor(provider: str, model: str) -> str | None:
    return _VENDOR_IDS.get(provider) if _PROPRIETARY_MODEL.match(model) else None


@cache
def _library() -> ModuleType:
    import genai_prices

    genai_prices.data_snapshot.get_snapshot()
    return genai_prices
