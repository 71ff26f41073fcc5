"""How particular servers depart from their protocol's usual dialect: the one table of such facts."""

import re
from dataclasses import dataclass, replace
from typing import Any

from .capabilities import OPENAI_MODELS, Dialect
from .protocols.gemini import STAND_IN_SIGNATURE

OPENAI_HOST = "api.openai.com"
_AZURE = ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com")


@dataclass(frozen=True)
class Quirk:
    """Changes to a `Dialect`, and how to tell a server that needs them. Any one of the signs is enough."""

    protocols: tuple[str, ...]
    changes: dict[str, Any]
    provider: str | None = None
    """A built-in provider, at whatever address."""
    domains: tuple[str, ...] = ()
    refusal: str | None = None
    """A pattern in the server's answer to a request that lacks the changes."""


_CHAT, _RESPONSES = ("chat",), ("responses",)
QUIRKS = (
    Quirk(_CHAT, {"models": OPENAI_MODELS, "strict_schemas": True}, "azure", (OPENAI_HOST, *_AZURE)),
    Quirk(
        _CHAT,
        {"token_limit_field": "max_completion_tokens"},
        "azure",
        (OPENAI_HOST, *_AZURE),
        refusal=r"use .?max_completion_tokens",
    ),
    Quirk(_RESPONSES, {"least_max_tokens": 16, "parses_arguments": False}, "azure", (OPENAI_HOST, *_AZURE)),
    Quirk(_RESPONSES, {"chat_for_some_models": True}, "azure", _AZURE),
    Quirk(_CHAT, {"strict_schemas": True, "states_cost": True}, "openrouter", ("openrouter.ai",)),
    Quirk(_CHAT, {"stand_in_signature": STAND_IN_SIGNATURE}, domains=("generativelanguage.googleapis.com",)),
    Quirk(_CHAT, {"nearest_efforts": {"minimal": "low", "xhigh": "high"}, "parses_arguments": True}, "ollama"),
    Quirk(_CHAT, {"parses_arguments": True}, "vllm"),
    Quirk(_CHAT, {"takes_stream_options": False}, refusal=r"stream_?options|include_usage"),
    Quirk(
        _CHAT, {"wants_reasoning": True}, refusal=r"reasoning_content.*(passed back|missing)|missing.*reasoning_content"
    ),
    Quirk(("chat", "anthropic"), {"takes_cache_control": False}, refusal=r"cache_control|prompt caching"),
)


def dialect_of(usual: Dialect, protocol: str, provider: str | None, host: str) -> Dialect:
    for quirk in QUIRKS:
        named = provider is not None and provider == quirk.provider
        if protocol in quirk.protocols and (named or any(is_under(host, domain) for domain in quirk.domains)):
            usual = replace(usual, **quirk.changes)
    return usual


def dialect_after(refusal: str, tried: Dialect, protocol: str) -> Dialect | None:
    """Return the dialect to try next, if the refusal shows a quirk that `tried` does not allow for."""
    for quirk in QUIRKS:
        shown = protocol in quirk.protocols and quirk.refusal and re.search(quirk.refusal, refusal, re.IGNORECASE)
        if shown and (changed := replace(tried, **quirk.changes)) != tried:
            return changed
    return None


def is_under(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain}")
