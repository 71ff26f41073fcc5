"""From a provider's name to the server behind it: its address, its credentials, its format and its dialect."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import httpx

from ...runtime.settings import Settings
from ..network import NetworkSettingError, proxy_for
from .dialects import Dialect
from .protocols import CHAT, OLLAMA, PROTOCOLS, RESPONSES, Protocol
from .providers import Source, UnusableProviderError, source_of, table_of, unknown, value_of
from .quirks import OPENAI_HOST, dialect_of, is_under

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
        raise UnusableProviderError(unknown(provider, settings))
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
