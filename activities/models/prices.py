"""What a request costs: by the settings, else by the list that comes with genai-prices. Nothing is fetched."""

import asyncio
import re
import warnings
from functools import cache
from types import ModuleType

from ...runtime.model_settings import Price
from .exchange import Metering

_LIST_OF_PROVIDER = {"openai": "openai", "anthropic": "anthropic", "gemini": "google", "azure": "azure"}
# Behind another address these names are a gateway to their maker. Open weights could be served from anywhere.
_ONLY_FROM_THE_MAKER = re.compile(r"gpt-[0-9]|o[0-9](-|$)|chatgpt-|claude-|(models/)?gemini-")


def by_settings(price: Price, input_tokens: int, output_tokens: int, metering: Metering) -> float:
    cached = 0 if price.cached_input is None else min(metering.cached_tokens, input_tokens)
    read = (input_tokens - cached) * price.input + cached * (price.cached_input or 0)
    return (read + output_tokens * price.output) / 1e6


def could_be_listed(provider: str, address: str, model: str) -> bool:
    """Loading the list takes a third of a second, which a local model need not pay."""
    return address.startswith("https://") or _maker(provider, model) is not None


async def load_list() -> None:
    if not _library.cache_info().currsize:
        await asyncio.to_thread(_library)


def by_list(
    provider: str, address: str, model: str, input_tokens: int, output_tokens: int, metering: Metering
) -> float | None:
    if not could_be_listed(provider, address, model):
        return None
    cached = min(metering.cached_tokens, input_tokens)
    usage = _library().Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=min(metering.cache_write_tokens, input_tokens - cached),
    )
    maker = _maker(provider, model)
    for seller in ({"provider_api_url": f"{address}/"}, *([{"provider_id": maker}] if maker else [])):
        try:
            with warnings.catch_warnings(action="ignore"):
                return float(_library().calc_price(usage, model.removeprefix("models/"), **seller).total_price)
        except (LookupError, ValueError):
            continue
    return None


def _maker(provider: str, model: str) -> str | None:
    return _LIST_OF_PROVIDER.get(provider) if _ONLY_FROM_THE_MAKER.match(model) else None


@cache
def _library() -> ModuleType:
    import genai_prices

    genai_prices.data_snapshot.get_snapshot()
    return genai_prices
