"""What the worker's HTTP clients share: TLS and proxy settings from the environment, and decoding of bodies."""

import functools
import ipaddress
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.request import proxy_bypass_environment  # pyright: ignore[reportAttributeAccessIssue]

import httpx

from ..schemas.text import NotTextError, clip, decode_text, valid_unicode

INVALID_URL = (
    "is not a valid URL; it must begin with http:// or https:// and a host, and a password in it must be "
    "percent-encoded"
)

_LOOPBACK = ("localhost", "127.0.0.0/8", "::1", "0.0.0.0")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class NetworkSettingError(ValueError):
    """An environment variable is invalid. The message names it, and never quotes a proxy's address."""


def parse_http_url(text: str) -> httpx.URL | None:
    """Return the text as a URL if it is an absolute http or https one, or else `None`."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 else None


def client_options(url: httpx.URL, environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments for an httpx client or transport that talks to the server of `url`."""
    proxy = proxy_for(url, environ)
    return {"verify": tls_for(url, environ), "proxy": proxy and str(proxy), "trust_env": False}


def tls_for(url: httpx.URL, environ: Mapping[str, str]) -> ssl.SSLContext:
    """Return the TLS context for a URL. The first https call loads certificates, which takes tens of milliseconds."""
    if url.scheme != "https":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return _tls_context(_first_set(environ, "SSL_CERT_FILE")[1], _first_set(environ, "SSL_CERT_DIR")[1])


def proxy_for(url: httpx.URL, environ: Mapping[str, str]) -> httpx.URL | None:
    """Return the proxy to use for a URL, if any. Loopback addresses never use one."""
    variable, text = _first_set(environ, f"{url.scheme}_proxy", f"{url.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    if not text or _bypasses_proxy(url, _first_set(environ, "no_proxy", "NO_PROXY")[1]):
        return None
    with suppress(httpx.InvalidURL, ValueError):
        proxy = httpx.URL(text if "://" in text else f"http://{text}")
        has_server = proxy.host and 0 < (proxy.port or 1) < 2**16
        if proxy.scheme in _PROXY_SCHEMES and has_server and not has_unescaped_password(text, proxy):
            return proxy
    raise NetworkSettingError(f"{variable} {INVALID_URL}")


def has_unescaped_password(text: str, url: httpx.URL) -> bool:
    """Return whether a `/`, `?` or `#` in a password made part of it parse as the path, which messages would show."""
    return "@" in text and (not url.userinfo or "@" in url.path + url.fragment)


@functools.cache
def _tls_context(file: str, folder: str) -> ssl.SSLContext:
    if not (file or folder):
        return httpx.create_ssl_context(trust_env=False)
    try:
        return ssl.create_default_context(cafile=file or None, capath=folder or None)
    except OSError as error:
        raise NetworkSettingError(f"SSL_CERT_FILE must name a file of PEM certificates: {error}") from None


def _first_set(environ: Mapping[str, str], *names: str) -> tuple[str, str]:
    """Return the name and value of the first of these variables that is set."""
    return next(((name, value) for name in names if (value := environ.get(name, "").strip())), ("", ""))


def _bypasses_proxy(url: httpx.URL, no_proxy: str) -> bool:
    entries = [*_LOOPBACK, *(entry.strip() for entry in no_proxy.split(","))]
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


def body_text(response: httpx.Response, body: bytes) -> str:
    """Decode the body with its declared charset, or else as a file would be. Binary content becomes a short note."""
    with suppress(NotTextError):
        if "\0" not in (text := _decode_with(body, response.charset_encoding) or decode_text(body)):
            return text
    media_type = response.headers.get("content-type", "unknown type").partition(";")[0]
    return f"[content left out: {clip(media_type, 100)}, {len(body):,} bytes]"


def _decode_with(body: bytes, charset: str | None) -> str | None:
    # Python accepts these two as encodings, but takes quadratic time to decode them.
    if charset and charset.lower() not in ("idna", "punycode"):
        with suppress(LookupError, ValueError):
            return valid_unicode(body.decode(charset, "replace")).removeprefix("\ufeff")
    return None
