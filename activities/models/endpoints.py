"""From a provider's name to the server behind it: its address, its credentials and its dialect."""

import base64
import difflib
import ipaddress
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.request import proxy_bypass_environment  # pyright: ignore[reportAttributeAccessIssue]

import httpx

from ...runtime.project import SETTINGS_FILE
from ...runtime.settings import Settings
from .chat_request import PATH, Dialect


class UnusableProviderError(Exception):
    """The message gives the fix. It never quotes a variable or a URL, which may hold a secret."""


@dataclass(frozen=True)
class Source:
    """Where a provider's address and key come from."""

    base_url: str = field(default="", repr=False)
    url_variable: str | None = None
    key_variable: str | None = None
    needs_key: bool = False
    dialect: Dialect = field(default_factory=Dialect)


@dataclass(frozen=True, repr=False)
class Endpoint:
    url: httpx.URL
    authorization: str | None
    proxy: httpx.URL | None
    dialect: Dialect
    secrets: tuple[str, ...]
    url_setting: str
    key_setting: str
    """What a user sets to change the address or the key."""

    @property
    def address(self) -> str:
        """The base URL without credentials or query, fit for a message."""
        return f"{self.url.scheme}://{self.url.netloc.decode()}{self.url.path.removesuffix(PATH)}"


_OPENAI_HOST = "api.openai.com"
_BUILT_IN = {
    "openai": Source(f"https://{_OPENAI_HOST}/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "ollama": Source(
        "127.0.0.1",
        "OLLAMA_HOST",
        dialect=Dialect(nearest_efforts={"minimal": "low", "xhigh": "high"}, parses_arguments=True),
    ),
    "vllm": Source("", "VLLM_BASE_URL", "VLLM_API_KEY", dialect=Dialect(parses_arguments=True)),
}
_DIALECT_OF_HOST = {
    _OPENAI_HOST: Dialect(token_limit_field="max_completion_tokens"),
    "generativelanguage.googleapis.com": Dialect(stand_in_signature="skip_thought_signature_validator"),
}
# Providers of the chain format that are reached through a compatible endpoint: its base URL and key variable.
_COMPATIBLE = {
    "anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "gemini": ("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "bedrock": ("https://bedrock-runtime.REGION.amazonaws.com/openai/v1", "AWS_BEARER_TOKEN_BEDROCK"),
    "vertex-google": ("https://HOST/v1", "VERTEX_API_KEY"),
}


def source_of(provider: str, settings: Settings) -> Source | None:
    if backend := settings.backends.get(provider):
        return Source(backend.base_url, None, backend.api_key_env, needs_key=backend.api_key_env is not None)
    return _BUILT_IN.get(provider)


def value_of(variable: str | None, environ: Mapping[str, str]) -> str:
    """A blank variable counts as unset, and the line end of a key that was read from a file is not part of it."""
    return environ.get(variable, "").strip() if variable else ""


def find_endpoint(provider: str, settings: Settings, environ: Mapping[str, str]) -> Endpoint:
    source = source_of(provider, settings)
    if source is None:
        raise UnusableProviderError(_unknown(provider, settings))
    table = f"under {_table(provider)} in {SETTINGS_FILE}"
    url_setting = source.url_variable or f"base_url {table}"
    key_setting = source.key_variable or f"api_key_env {table}"

    text = value_of(source.url_variable, environ) or source.base_url.strip()
    if not text:
        raise UnusableProviderError(
            f'provider "{provider}" has no address: set {url_setting}, such as http://localhost:8000/v1'
        )
    base = _parse_url(_ollama_url(text) if source.url_variable == "OLLAMA_HOST" else text, provider, url_setting)
    host = _OPENAI_HOST if base.host.endswith("." + _OPENAI_HOST) else base.host

    key = value_of(source.key_variable, environ)
    if not key and (source.needs_key or host == _OPENAI_HOST):
        other = "" if source.needs_key else f", or set {url_setting} to a server that needs none"
        raise UnusableProviderError(f'provider "{provider}" needs an API key: set {key_setting}{other}')
    if not (key.isascii() and key.isprintable()):
        raise UnusableProviderError(
            f'provider "{provider}": {key_setting} holds a line break or a character that is not ASCII; '
            "set it to the key alone"
        )

    proxy = _proxy(base, provider, environ)
    path, mark, query = base.raw_path.partition(b"?")
    path = path.rstrip(b"/").removesuffix(PATH.encode()) + PATH.encode()
    return Endpoint(
        url=base.copy_with(userinfo=b"", raw_path=path + mark + query, fragment=None),
        authorization=f"Bearer {key}" if key else f"Basic {_basic(base)}" if base.userinfo else None,
        proxy=proxy,
        dialect=_DIALECT_OF_HOST.get(host, source.dialect),
        secrets=(key, *_secrets_in(base), *(_secrets_in(proxy) if proxy else ())),
        url_setting=url_setting,
        key_setting=key_setting,
    )


def _table(provider: str) -> str:
    return f"[backends.{provider if re.fullmatch(r'[A-Za-z0-9_-]+', provider) else json.dumps(provider)}]"


def _unknown(provider: str, settings: Settings) -> str:
    known = sorted({*_BUILT_IN, *settings.backends})
    if provider in _COMPATIBLE:
        fault = f'provider "{provider}" has no built-in client yet.'
    elif nearest := difflib.get_close_matches(provider.lower(), known, n=1):
        fault = f'unknown provider {json.dumps(provider)}; did you mean "{nearest[0]}"?'
    else:
        fault = f"unknown provider {json.dumps(provider)}; use {', '.join(known)}."
    base_url, variable = _COMPATIBLE.get(provider, ("https://HOST/v1", "MY_API_KEY"))
    return (
        f"{fault} To reach it through an OpenAI-compatible endpoint, add to {SETTINGS_FILE}:\n"
        f'{_table(provider)}\nbase_url = "{base_url}"\napi_key_env = "{variable}"'
    )


def _ollama_url(text: str) -> str:
    """Ollama takes a host, a port or a URL, and the variable is often the address that its server listens on."""
    scheme, _, rest = text.strip("\"' ").rpartition("://")
    authority, slash, path = rest.partition("/")
    userinfo, at, address = authority.rpartition("@")
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"
    host, port = (address, "") if address.endswith("]") or ":" not in address else address.rsplit(":", 1)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    port = port or ("" if scheme else "11434")
    path = (slash + path).rstrip("/").removesuffix("/v1")
    return f"{scheme or 'http'}://{userinfo}{at}{host}{port and ':'}{port}{path}/v1"


def _parse_url(text: str, provider: str, setting: str, schemes: tuple[str, ...] = ("http", "https")) -> httpx.URL:
    try:
        url = httpx.URL(text)
        # An unescaped `/`, `?` or `#` in a password makes the rest of it look like a path, which messages show.
        whole = text.count("@") == 0 or (bool(url.userinfo) and "@" not in url.path + url.fragment)
        if whole and url.scheme in schemes and re.fullmatch(r"[\w.:-]+", url.host) and 0 < (url.port or 1) < 65536:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise UnusableProviderError(
        f'provider "{provider}": {setting} is not a valid URL; it must begin with http:// or https:// and a host, '
        "and a password in it must be percent-encoded"
    )


def _basic(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def _secrets_in(url: httpx.URL) -> list[str]:
    credentials = [url.username, url.password, url.userinfo.decode(), _basic(url)] if url.userinfo else []
    return [*credentials, *(value for _, value in url.params.multi_items())]


def _proxy(url: httpx.URL, provider: str, environ: Mapping[str, str]) -> httpx.URL | None:
    names = (f"{url.scheme}_proxy", f"{url.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    variable = next((name for name in names if value_of(name, environ)), None)
    if variable is None or _is_direct(url, value_of("no_proxy", environ) or value_of("NO_PROXY", environ)):
        return None
    text = value_of(variable, environ)
    schemes = ("http", "https", "socks5", "socks5h")
    return _parse_url(text if "://" in text else f"http://{text}", provider, variable, schemes)


def _is_direct(url: httpx.URL, no_proxy: str) -> bool:
    entries = ["localhost", "127.0.0.0/8", "::1", "0.0.0.0", *(entry.strip() for entry in no_proxy.split(","))]
    return (
        "*" in entries
        or any(_in_network(url.host, entry) for entry in entries)
        or proxy_bypass_environment(url.netloc.decode(), {"no": ",".join(entry.lstrip("*") for entry in entries)})
    )


def _in_network(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
