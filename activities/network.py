"""How the worker's HTTP clients reach a server: the certificates that they trust and the proxy that they use."""

import functools
import ipaddress
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.request import proxy_bypass_environment  # pyright: ignore[reportAttributeAccessIssue]

import httpx

_THIS_MACHINE = ("localhost", "127.0.0.0/8", "::1", "0.0.0.0")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class NetworkSettingError(ValueError):
    """A variable of the environment cannot be used. The message names it, and never quotes a proxy's address."""


def parse_http_url(text: str) -> httpx.URL | None:
    """The text as a URL, if it is a whole http or https address."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 else None


def client_options(url: httpx.URL, environ: Mapping[str, str]) -> dict[str, Any]:
    """The arguments for an httpx client or transport that talks to the server of `url`."""
    proxy = proxy_for(url, environ)
    return {"verify": tls_for(url, environ), "proxy": proxy and str(proxy), "trust_env": False}


def tls_for(url: httpx.URL, environ: Mapping[str, str]) -> ssl.SSLContext:
    """The first call for an https address reads the certificates, which takes some tens of milliseconds."""
    if url.scheme != "https":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return _trusting(_first(environ, "SSL_CERT_FILE")[1], _first(environ, "SSL_CERT_DIR")[1])


def proxy_for(url: httpx.URL, environ: Mapping[str, str]) -> httpx.URL | None:
    """The proxy that the usual variables name. A server on this machine is always reached directly."""
    variable, text = _first(environ, f"{url.scheme}_proxy", f"{url.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    if not text or _is_direct(url, _first(environ, "no_proxy", "NO_PROXY")[1]):
        return None
    with suppress(httpx.InvalidURL, ValueError):
        proxy = httpx.URL(text if "://" in text else f"http://{text}")
        # An unescaped `/`, `?` or `#` in a password makes the user's name look like the host.
        whole = "@" not in text or (proxy.userinfo and "@" not in proxy.path + proxy.fragment)
        if whole and proxy.scheme in _PROXY_SCHEMES and proxy.host and 0 < (proxy.port or 1) < 2**16:
            return proxy
    raise NetworkSettingError(
        f"{variable} is not a valid URL; it must begin with http:// or https:// and a host, "
        "and a password in it must be percent-encoded"
    )


@functools.cache
def _trusting(file: str, folder: str) -> ssl.SSLContext:
    if not (file or folder):
        return httpx.create_ssl_context(trust_env=False)
    try:
        return ssl.create_default_context(cafile=file or None, capath=folder or None)
    except OSError as error:
        raise NetworkSettingError(f"SSL_CERT_FILE must name a file of PEM certificates: {error}") from None


def _first(environ: Mapping[str, str], *names: str) -> tuple[str, str]:
    """The name and the value of the first of these variables that is set."""
    return next(((name, value) for name in names if (value := environ.get(name, "").strip())), ("", ""))


def _is_direct(url: httpx.URL, no_proxy: str) -> bool:
    entries = [*_THIS_MACHINE, *(entry.strip() for entry in no_proxy.split(","))]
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
