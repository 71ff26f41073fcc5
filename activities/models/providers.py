"""Resolves a provider's name to an HTTP endpoint, from the built-in providers, the settings and the environment."""

import base64
import difflib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import httpx

from ...runtime.project import SETTINGS_FILE
from ...runtime.settings import UNSUPPORTED_PROVIDERS, Settings
from ..network import INVALID_URL, NetworkSettingError, has_unescaped_password, proxy_for
from .backends import BACKENDS
from .capabilities import OPENAI_HOST, ServerProfile, apply_known_quirks, in_domain
from .protocols import PROTOCOLS
from .protocols.base import WireProtocol
from .protocols.ollama import OLLAMA
from .protocols.openai_chat import CHAT
from .protocols.openai_responses import RESPONSES

_ENDS_IN_VERSION = re.compile(r"/v[0-9]+(alpha|beta)?[0-9]*$")


class ProviderConfigError(Exception):
    """A provider cannot be used. The message gives the fix, and never quotes a value that may hold a secret."""


@dataclass(frozen=True)
class ProviderConfig:
    """Where a provider's address and API key come from."""

    base_url: str = field(default="", repr=False)
    url_variable: str | None = None
    """The environment variable that overrides `base_url`."""
    key_variables: tuple[str, ...] = ()
    protocol: str | None = None
    needs_key: bool = False
    key_header: str | None = None
    version: str = ""
    """Appended to an address that does not end in a version, unless the protocol has its own."""
    example_url: str = "http://localhost:8000/v1"
    context_window: int | None = None

    def key_variable(self, environ: Mapping[str, str]) -> str | None:
        """Return the first of the key variables that is set, or else the first of all."""
        first = next(iter(self.key_variables), None)
        return next((name for name in self.key_variables if env_value(name, environ)), first)


BUILT_IN_PROVIDERS = {
    "openai": ProviderConfig(f"https://{OPENAI_HOST}/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "anthropic": ProviderConfig("https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",), "anthropic"),
    "gemini": ProviderConfig(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini",
    ),
    "ollama": ProviderConfig("127.0.0.1", "OLLAMA_HOST", version="/v1"),
    "vllm": ProviderConfig("", "VLLM_BASE_URL", ("VLLM_API_KEY",)),
    "openrouter": ProviderConfig("https://openrouter.ai/api/v1", None, ("OPENROUTER_API_KEY",), needs_key=True),
    "azure": ProviderConfig(
        "",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        needs_key=True,
        key_header="api-key",
        version="/openai/v1",
        example_url="https://NAME.openai.azure.com",
    ),
}


@dataclass(frozen=True, repr=False)
class ModelEndpoint:
    """Everything that is needed to send requests to one server in one protocol."""

    base: httpx.URL
    """Has no credentials. The protocol's path is appended to it."""
    protocol: WireProtocol
    profile: ServerProfile
    auth_headers: Mapping[str, str]
    proxy: httpx.URL | None
    secrets: tuple[str, ...]
    """The values to redact from error messages."""
    url_setting: str
    key_setting: str
    """These two tell the user, in error messages, where to change the address and the key."""
    chat_fallback: "ModelEndpoint | None" = None
    """The same server through Chat Completions. There is none if the user chose the protocol."""

    @property
    def address(self) -> str:
        """The base URL without its query, which makes it safe to show."""
        return f"{self.base.scheme}://{self.base.netloc.decode()}{self.base.path.rstrip('/')}"

    def url(self, model: str) -> httpx.URL:
        base_path, _, base_query = self.base.raw_path.decode().partition("?")
        path, _, protocol_query = self.protocol.path_for(model).partition("?")
        query = "&".join(filter(None, (protocol_query, base_query)))
        return self.base.copy_with(raw_path=f"{base_path.rstrip('/')}{path}{query and '?'}{query}".encode())


def provider_names(settings: Settings) -> list[str]:
    return sorted({*BUILT_IN_PROVIDERS, *BACKENDS, *settings.backends})


def is_user_defined(provider: str, settings: Settings) -> bool:
    """Return whether the settings give this provider an address, which replaces any built-in one of that name."""
    return provider in settings.backends and settings.backends[provider].base_url is not None


def provider_config(provider: str, settings: Settings) -> ProviderConfig | None:
    """Return the built-in configuration as the settings adjust or replace it, or `None` for an unknown name."""
    table, config = settings.backends.get(provider), BUILT_IN_PROVIDERS.get(provider)
    if table is None:
        return config
    if table.base_url is not None or config is None:
        config = ProviderConfig(table.base_url or "")
    if table.api_key_env:
        config = replace(config, key_variables=(table.api_key_env,), needs_key=True)
    protocol = config.protocol if table.protocol is None else table.protocol
    return replace(config, protocol=protocol, context_window=table.context_window)


def find_endpoint(provider: str, settings: Settings, environ: Mapping[str, str]) -> ModelEndpoint:
    """Return the provider's endpoint without contacting it. Raises `ProviderConfigError`."""
    config = provider_config(provider, settings)
    if config is None:
        raise ProviderConfigError(unknown_provider_message(provider, settings))
    url_setting = config.url_variable or f"base_url {settings_location(provider)}"
    base = _base_url(provider, config, url_setting, environ)
    key, key_setting = _api_key(provider, config, base, environ)
    try:
        proxy = proxy_for(base, environ)
    except NetworkSettingError as error:
        raise ProviderConfigError(f'provider "{provider}": {error}') from None
    built_in = None if is_user_defined(provider, settings) else provider

    def endpoint(protocol: WireProtocol, chat_fallback: ModelEndpoint | None = None) -> ModelEndpoint:
        profile = apply_known_quirks(protocol.profile, protocol.name, built_in, base.host)
        return ModelEndpoint(
            base=_normalize_base(base, config, protocol),
            protocol=protocol,
            profile=replace(profile, context_window=config.context_window),
            auth_headers=_auth_headers(config.key_header or protocol.key_header, key, base),
            proxy=proxy,
            secrets=(key, *_secrets_in(base), *(_secrets_in(proxy) if proxy else ())),
            url_setting=url_setting,
            key_setting=key_setting,
            chat_fallback=chat_fallback,
        )

    if config.protocol is not None:
        return endpoint(_find_protocol(provider, config.protocol))
    if built_in == "ollama":
        return endpoint(OLLAMA, endpoint(CHAT))
    # GPT-5.6 and later reject tools through Chat Completions, but an Azure deployment's own URL offers nothing else.
    at_openai = built_in == "openai" and in_domain(base.host, OPENAI_HOST)
    if at_openai or (built_in == "azure" and "/deployments/" not in base.path):
        return endpoint(RESPONSES, endpoint(CHAT))
    return endpoint(CHAT)


def env_value(variable: str | None, environ: Mapping[str, str]) -> str:
    """Return a variable's value, stripped because a key that was read from a file often ends in a newline."""
    return environ.get(variable, "").strip() if variable else ""


def settings_location(provider: str) -> str:
    return f"under {_table_header(provider)} in {SETTINGS_FILE}"


def unknown_provider_message(provider: str, settings: Settings) -> str:
    """Return an error message that suggests a known name, and the settings that would define this one."""
    known = provider_names(settings)
    if provider in UNSUPPORTED_PROVIDERS:
        problem = f'provider "{provider}" is not supported: Chainwright has no client for it.'
    elif nearest := difflib.get_close_matches(provider.lower(), known, n=1):
        problem = f'unknown provider {json.dumps(provider)}; did you mean "{nearest[0]}"?'
    else:
        problem = f"unknown provider {json.dumps(provider)}; use {', '.join(known)}."
    base_url, variable = UNSUPPORTED_PROVIDERS.get(provider, ("https://HOST/v1", "MY_API_KEY"))
    return (
        f"{problem} To reach it through an OpenAI-compatible endpoint, add to {SETTINGS_FILE}:\n"
        f'{_table_header(provider)}\nbase_url = "{base_url}"\napi_key_env = "{variable}"'
    )


def _table_header(provider: str) -> str:
    return f"[backends.{provider if re.fullmatch(r'[A-Za-z0-9_-]+', provider) else json.dumps(provider)}]"


def _find_protocol(provider: str, name: str) -> WireProtocol:
    if name not in PROTOCOLS:
        raise ProviderConfigError(
            f"unknown protocol {json.dumps(name)} {settings_location(provider)}; use {', '.join(PROTOCOLS)}"
        )
    return PROTOCOLS[name]


def _base_url(provider: str, config: ProviderConfig, setting: str, environ: Mapping[str, str]) -> httpx.URL:
    text = env_value(config.url_variable, environ) or config.base_url.strip()
    if not text:
        raise ProviderConfigError(f'provider "{provider}" has no address: set {setting}, such as {config.example_url}')
    if config.url_variable == "OLLAMA_HOST":
        text = _ollama_url(text)
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        has_server = re.fullmatch(r"[\w.:-]+", url.host) and 0 < (url.port or 1) < 2**16
        if url.scheme in ("http", "https") and has_server and not has_unescaped_password(text, url):
            return url
    raise ProviderConfigError(f'provider "{provider}": {setting} {INVALID_URL}')


def _ollama_url(text: str) -> str:
    """Return `OLLAMA_HOST` as a URL. It may be a host, a port or a URL, and is often the server's listen address."""
    scheme, _, rest = text.strip("\"' ").rpartition("://")
    authority, slash, path = rest.partition("/")
    userinfo, at, address = authority.rpartition("@")
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"
    host, port = (address, "") if address.endswith("]") or ":" not in address else address.rsplit(":", 1)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    port = port or ("" if scheme else "11434")
    path = (slash + path).rstrip("/")
    return f"{scheme or 'http'}://{userinfo}{at}{host}{port and ':'}{port}{path}"


def _normalize_base(base: httpx.URL, config: ProviderConfig, protocol: WireProtocol) -> httpx.URL:
    """Return the base URL in one form. Users write it with or without a version, or with a request's whole path."""
    path, mark, query = base.raw_path.decode().partition("?")
    path = path.rstrip("/").removesuffix(protocol.path).removesuffix(CHAT.path)
    if protocol is OLLAMA:
        path = path.removesuffix("/v1").removesuffix("/api")
    elif not _ENDS_IN_VERSION.search(path) and "/deployments/" not in path:
        version = protocol.version or config.version
        path = path.removesuffix(version.rpartition("/")[0]) + version
    return base.copy_with(userinfo=b"", raw_path=f"{path or '/'}{mark}{query}".encode(), fragment=None)


def _api_key(provider: str, config: ProviderConfig, base: httpx.URL, environ: Mapping[str, str]) -> tuple[str, str]:
    """Return the key, which may be empty, and the name of the setting that it comes from."""
    variable = config.key_variable(environ)
    key, setting = env_value(variable, environ), variable or f"api_key_env {settings_location(provider)}"
    # A vendor's own host needs a key. Another server that the URL variable points to may not.
    vendor_host = urlsplit(config.base_url).hostname if config.url_variable else None
    if not key and (config.needs_key or base.host == vendor_host or in_domain(base.host, OPENAI_HOST)):
        alternative = f", or set {config.url_variable} to a server that needs none"
        hint = alternative if config.url_variable and not config.needs_key else ""
        raise ProviderConfigError(f'provider "{provider}" needs an API key: set {setting}{hint}')
    if not (key.isascii() and key.isprintable()):
        raise ProviderConfigError(
            f'provider "{provider}": {setting} holds a line break or a character that is not ASCII; '
            "set it to the key alone"
        )
    return key, setting


def _auth_headers(header: str, key: str, base: httpx.URL) -> dict[str, str]:
    basic = {"Authorization": f"Basic {_basic_auth(base)}"} if base.userinfo else {}
    return basic | ({header: f"Bearer {key}" if header == "Authorization" else key} if key else {})


def _basic_auth(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def _secrets_in(url: httpx.URL) -> list[str]:
    credentials = [url.username, url.password, url.userinfo.decode(), _basic_auth(url)] if url.userinfo else []
    return [*credentials, *(value for _, value in url.params.multi_items())]
