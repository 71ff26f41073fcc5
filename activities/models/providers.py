"""The providers by name: those that are built in, as the settings adjust, replace or add to them."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from ...runtime.model_settings import LACKING
from ...runtime.project import SETTINGS_FILE
from ...runtime.settings import Settings
from .quirks import OPENAI_HOST

CLAUDE_PROGRAM = "claude-cli"


class UnusableProviderError(Exception):
    """The message gives the fix. It never quotes a variable or a URL, which may hold a secret."""


@dataclass(frozen=True)
class Source:
    """Where a provider's address and key come from."""

    base_url: str = field(default="", repr=False)
    url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    protocol: str | None = None
    needs_key: bool = False
    key_header: str | None = None
    version: str = ""
    """What an address is given that does not end in a version, for a protocol that adds none itself."""
    example: str = "http://localhost:8000/v1"
    context_window: int | None = None

    @property
    def host(self) -> str | None:
        """The provider's own, which wants a key. Another address in its variable may want none."""
        return urlsplit(self.base_url).hostname if self.url_variable else None

    def key_variable(self, environ: Mapping[str, str]) -> str | None:
        first = next(iter(self.key_variables), None)
        return next((name for name in self.key_variables if value_of(name, environ)), first)


BUILT_IN = {
    "openai": Source(f"https://{OPENAI_HOST}/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "anthropic": Source("https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",), "anthropic"),
    "gemini": Source(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini",
    ),
    "ollama": Source("127.0.0.1", "OLLAMA_HOST", version="/v1"),
    "vllm": Source("", "VLLM_BASE_URL", ("VLLM_API_KEY",)),
    "openrouter": Source("https://openrouter.ai/api/v1", None, ("OPENROUTER_API_KEY",), needs_key=True),
    "azure": Source(
        "",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        needs_key=True,
        key_header="api-key",
        version="/openai/v1",
        example="https://NAME.openai.azure.com",
    ),
}


def source_of(provider: str, settings: Settings) -> Source | None:
    backend, source = settings.backends.get(provider), BUILT_IN.get(provider)
    if backend is None:
        return source
    if backend.base_url is not None or source is None:
        source = Source(backend.base_url or "")
    if backend.api_key_env:
        source = replace(source, key_variables=(backend.api_key_env,), needs_key=True)
    return replace(source, protocol=backend.protocol or source.protocol, context_window=backend.context_window)


def is_program(provider: str, settings: Settings) -> bool:
    backend = settings.backends.get(provider)
    return provider == CLAUDE_PROGRAM and (backend is None or backend.base_url is None)


def value_of(variable: str | None, environ: Mapping[str, str]) -> str:
    """A blank variable counts as unset, and the line end of a key that was read from a file is not part of it."""
    return environ.get(variable, "").strip() if variable else ""


def table_of(provider: str) -> str:
    return f"under {_heading(provider)} in {SETTINGS_FILE}"


def unknown(provider: str, settings: Settings) -> str:
    known = sorted({*BUILT_IN, CLAUDE_PROGRAM, *settings.backends})
    if provider in LACKING:
        fault = f'provider "{provider}" is not supported: Chainwright has no client for it.'
    elif nearest := difflib.get_close_matches(provider.lower(), known, n=1):
        fault = f'unknown provider {json.dumps(provider)}; did you mean "{nearest[0]}"?'
    else:
        fault = f"unknown provider {json.dumps(provider)}; use {', '.join(known)}."
    base_url, variable = LACKING.get(provider, ("https://HOST/v1", "MY_API_KEY"))
    return (
        f"{fault} To reach it through an OpenAI-compatible endpoint, add to {SETTINGS_FILE}:\n"
        f'{_heading(provider)}\nbase_url = "{base_url}"\napi_key_env = "{variable}"'
    )


def _heading(provider: str) -> str:
    return f"[backends.{provider if re.fullmatch(r'[A-Za-z0-9_-]+', provider) else json.dumps(provider)}]"
