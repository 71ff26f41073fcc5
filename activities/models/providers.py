"""The providers by name: those that are built in, as the settings adjust, replace or add to them."""

import base64
import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import httpx

from ...runtime.model_settings import UNSUPPORTED_PROVIDERS
from ...runtime.project import SETTINGS_FILE
from ...runtime.settings import Settings
from ..network import NetworkSettingError, proxy_for
from .capabilities import Dialect
from .protocols import CHAT, OLLAMA, PROTOCOLS, RESPONSES, Protocol
from .quirks import OPENAI_HOST, dialect_of, is_under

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


BUILT_IN_PROVIDERS = {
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
    backend, source = settings.backends.get(provider), BUILT_IN_PROVIDERS.get(provider)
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


def unknown_provider_message(provider: str, settings: Settings) -> str:
    known = sorted({*BUILT_IN_PROVIDERS, CLAUDE_PROGRAM, *settings.backends})
    if provider in UNSUPPORTED_PROVIDERS:
        fault = f'provider "{provider}" is not supported: Chainwright has no client for it.'
    elif nearest := difflib.get_close_matches(provider.lower(), known, n=1):
        fault = f'unknown provider {json.dumps(provider)}; did you mean "{nearest[0]}"?'
    else:
        fault = f"unknown provider {json.dumps(provider)}; use {', '.join(known)}."
    base_url, variable = UNSUPPORTED_PROVIDERS.get(provider, ("https://HOST/v1", "MY_API_KEY"))
    return (
        f"{fault} To reach it through an OpenAI-compatible endpoint, add to {SETTINGS_FILE}:\n"
        f'{_heading(provider)}\nbase_url = "{base_url}"\napi_key_env = "{variable}"'
    )


def _heading(provider: str) -> str:
    return f"[backends.{provider if re.fullmatch(r'[A-Za-z0-9_-]+', provider) else json.dumps(provider)}]"


_VERSIONED = re.compile(r"/v[0-9]+(alpha|beta)?[0-9]*$")


@dataclass(frozen=True, repr=False)
class Endpoint:
    base: httpx.URL
    """With no credentials, and a path that the protocol's can follow."""
    protocol: Protocol
    dialect: Dialect
    credentials: Mapping[str, str]
    """Headers."""
    proxy: httpx.URL | None
    secrets: tuple[str, ...]
    url_setting: str
    key_setting: str
    """What a user sets to change the address or the key."""
    compatible: "Endpoint | None" = None
    """The same server by Chat Completions, where the protocol was not the user's choice."""

    @property
    def address(self) -> str:
        """The base URL without credentials or query, fit for a message."""
        return f"{self.base.scheme}://{self.base.netloc.decode()}{self.base.path.rstrip('/')}"

    def url(self, model: str) -> httpx.URL:
        start, _, given = self.base.raw_path.decode().partition("?")
        path, _, ours = self.protocol.path_for(model).partition("?")
        query = "&".join(filter(None, (ours, given)))
        return self.base.copy_with(raw_path=f"{start.rstrip('/')}{path}{query and '?'}{query}".encode())


def find_endpoint(provider: str, settings: Settings, environ: Mapping[str, str]) -> Endpoint:
    source = source_of(provider, settings)
    if source is None:
        raise UnusableProviderError(unknown_provider_message(provider, settings))
    url_setting = source.url_variable or f"base_url {table_of(provider)}"
    text = value_of(source.url_variable, environ) or source.base_url.strip()
    if not text:
        raise UnusableProviderError(
            f'provider "{provider}" has no address: set {url_setting}, such as {source.example}'
        )
    base = _parse_url(_ollama_url(text) if source.url_variable == "OLLAMA_HOST" else text, provider, url_setting)
    key, key_setting = _key(provider, source, base, environ)
    try:
        proxy = proxy_for(base, environ)
    except NetworkSettingError as error:
        raise UnusableProviderError(f'provider "{provider}": {error}') from None
    backend = settings.backends.get(provider)
    built_in = provider if backend is None or backend.base_url is None else None

    def speaking(protocol: Protocol) -> Endpoint:
        dialect = dialect_of(protocol.dialect, protocol.name, built_in, base.host)
        return Endpoint(
            base=_trimmed(base, source, protocol),
            protocol=protocol,
            dialect=replace(dialect, context_window=source.context_window),
            credentials=_credentials(source.key_header or protocol.key_header, key, base),
            proxy=proxy,
            secrets=(key, *_secrets_in(base), *(_secrets_in(proxy) if proxy else ())),
            url_setting=url_setting,
            key_setting=key_setting,
        )

    if source.protocol:
        return speaking(PROTOCOLS[source.protocol])
    if built_in == "ollama":
        return replace(speaking(OLLAMA), compatible=speaking(CHAT))
    # GPT-5.6 and later refuse tools by Chat Completions, which is all that the address of one deployment offers.
    at_openai = built_in == "openai" and is_under(base.host, OPENAI_HOST)
    if at_openai or (built_in == "azure" and "/deployments/" not in base.path):
        return replace(speaking(RESPONSES), compatible=speaking(CHAT))
    return speaking(CHAT)


def _key(provider: str, source: Source, base: httpx.URL, environ: Mapping[str, str]) -> tuple[str, str]:
    variable = source.key_variable(environ)
    key, setting = value_of(variable, environ), variable or f"api_key_env {table_of(provider)}"
    hosted = is_under(base.host, OPENAI_HOST) or base.host == source.host
    if not key and (source.needs_key or hosted):
        other = f", or set {source.url_variable} to a server that needs none"
        hint = other if source.url_variable and not source.needs_key else ""
        raise UnusableProviderError(f'provider "{provider}" needs an API key: set {setting}{hint}')
    if not (key.isascii() and key.isprintable()):
        raise UnusableProviderError(
            f'provider "{provider}": {setting} holds a line break or a character that is not ASCII; '
            "set it to the key alone"
        )
    return key, setting


def _credentials(header: str, key: str, base: httpx.URL) -> dict[str, str]:
    basic = {"Authorization": f"Basic {_basic(base)}"} if base.userinfo else {}
    return basic | ({header: f"Bearer {key}" if header == "Authorization" else key} if key else {})


def _trimmed(base: httpx.URL, source: Source, protocol: Protocol) -> httpx.URL:
    """A base URL is written with or without its version, and sometimes with the whole path of a request."""
    path, mark, query = base.raw_path.decode().partition("?")
    path = path.rstrip("/").removesuffix(protocol.path).removesuffix(CHAT.path)
    if protocol is OLLAMA:
        path = path.removesuffix("/v1").removesuffix("/api")
    elif not _VERSIONED.search(path) and "/deployments/" not in path:
        version = protocol.version or source.version
        path = path.removesuffix(version.rpartition("/")[0]) + version
    return base.copy_with(userinfo=b"", raw_path=f"{path or '/'}{mark}{query}".encode(), fragment=None)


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
    path = (slash + path).rstrip("/")
    return f"{scheme or 'http'}://{userinfo}{at}{host}{port and ':'}{port}{path}"


def _parse_url(text: str, provider: str, setting: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        # An unescaped `/`, `?` or `#` in a password makes the rest of it look like a path, which messages show.
        whole = text.count("@") == 0 or (bool(url.userinfo) and "@" not in url.path + url.fragment)
        is_web = url.scheme in ("http", "https")
        if whole and is_web and re.fullmatch(r"[\w.:-]+", url.host) and 0 < (url.port or 1) < 65536:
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
