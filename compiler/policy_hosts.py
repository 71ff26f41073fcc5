"""The host of a URL, in one spelling, and only where every HTTP client would read the same one."""

import re
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Address, ip_address

_HOST_CHARS = 254
_LABEL_CHARS = 63
_URL = re.compile(
    r"[A-Za-z][A-Za-z0-9+.-]*+://(?:[^/?#@\\\s]*+@)?+(\[[0-9A-Fa-f:.]++\]|[^/?#@:\[\]]++)(?::[0-9]*+)?+(?:[/?#]|\Z)"
)
_NAME = re.compile(r"[a-z0-9_-]++(?:\.[a-z0-9_-]++)*+")
# Resolvers take 2130706433, 0x7f.1 and 0177.0.0.1 for addresses, and not all for the same one.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")
# The two editions of IDNA send names with these characters to different hosts.
_DISPUTED = frozenset("\u00df\u1e9e\u03c2\u200c\u200d")


def host_of(url: str) -> str | None:
    """`None` if this is no absolute URL, or its host is open to doubt."""
    found = _URL.match(url.strip())
    return canonical_host(found[1]) if found else None


def canonical_host(host: str) -> str | None:
    """An address in its usual form, or a name in lower-case ASCII with no final dot."""
    if len(host) > _HOST_CHARS or "%" in host or not _DISPUTED.isdisjoint(host):
        return None
    return _respelt(host)


@lru_cache(maxsize=2048)
def _respelt(host: str) -> str | None:
    """Cached, since IDNA is slow and each rule asks again."""
    with suppress(ValueError):
        address = ip_address(host.removeprefix("[").removesuffix("]"))
        return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
    if max(map(len, host.split("."))) > _LABEL_CHARS:
        return None
    try:
        name = host.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        return None
    return name if _NAME.fullmatch(name) and not _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]) else None


def is_under(host: str, listed: str) -> bool:
    return host == listed or host.endswith(f".{listed}")
