"""What a request costs: by the settings, else by the list that comes with genai-prices. Nothing is fetched."""

import asyncio
import re
import warnings
from functools import cache
from types import ModuleType

from ...runtime.model_settings import Price
from .types import UsageDetails

_LIST_OF_PROVIDER = {"openai": "openai", "anthropic": "anthropic", "gemini": "google", "azure": "azure"}
# Behind another address these names are a gateway to their maker. Open weights could be served from anywhere.
_ONLY_FROM_THE_MAKER = re.compile(r"gpt-[0-9]|o[0-9](-|$)|chatgpt-|claude-|(models/)?gemini-")


def by_settings(price: Price, metering: UsageDetails) -> float:
    cached, written = _cache_tokens(metering)
    parts = (
        (metering.input_tokens - cached - written, price.input),
        (cached, price.input if price.cached_input is None else price.cached_input),
        (written, price.input if price.cache_write is None else price.cache_write),
        (metering.output_tokens, price.output),
    )
    return sum(tokens * rate for tokens, rate in parts) / 1e6


def could_be_listed(provider: str, address: str, model: str) -> bool:
    """Loading the list takes a third of a second, which a local model need not pay."""
    return address.startswith("https://") or _maker(provider, model) is not None


async def load_list() -> None:
    if not _library.cache_info().currsize:
        await asyncio.to_thread(_library)


def by_list(provider: str, address: str, model: str, metering: UsageDetails) -> float | None:
    if not could_be_listed(provider, address, model):
        return None
    cached, written = _cache_tokens(metering)
    usage = _library().Usage(
        input_tokens=metering.input_tokens,
        output_tokens=metering.output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=written,
    )
    maker = _maker(provider, model)
    for seller in ({"provider_api_url": f"{address}/"}, *([{"provider_id": maker}] if maker else [])):
        try:
            with warnings.catch_warnings(action="ignore"):
                return float(_library().calc_price(usage, model.removeprefix("models/"), **seller).total_price)
        except (LookupError, ValueError):
            continue
    return None


def _cache_tokens(metering: UsageDetails) -> tuple[int, int]:
    """Return how many of the input tokens were read from the cache, and how many were written to it."""
    cached = min(metering.cached_tokens, metering.input_tokens)
    return cached, min(metering.cache_write_tokens, metering.input_tokens - cached)


def _maker(provider: str, model: str) -> str | None:
    return _LIST_OF_PROVIDER.get(provider) if _ONLY_FROM_THE_MAKER.match(model) else None


@cache
def _library() -> ModuleType:
    import genai_prices

    genai_prices.data_snapshot.get_snapshot()
    return genai_prices
