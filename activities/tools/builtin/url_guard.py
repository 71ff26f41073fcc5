"""Which URLs and addresses the web tools may reach. Nothing here touches the network."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any, Literal, NamedTuple

from ....compiler.policy.evaluate import decide
from ....compiler.policy.patterns import canonical_host, is_under
from ....schemas.formats.policy import FILE_NAME, WEB, Policy
from .options import ToolOptions

Reach = Literal["public", "private", "never"]

# Link-local addresses, the clouds' metadata services outside them, and what is no one host.
_NEVER = tuple(
    map(
        ip_network,
        """
        169.254.0.0/16 fe80::/10 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::/32 fd20:ce::254
        0.0.0.0/8 :: 224.0.0.0/3 ff00::/8
        """.split(),  # noqa: SIM905
    )
)
# What `is_global` says of these depends on the release of Python.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")))
_GLOBAL_UNICAST = ip_network("2000::/3")
_TRANSLATED = ip_network("64:ff9b::/96")
_ENDING_IN_IPV4 = (_TRANSLATED, *map(ip_network, ("64:ff9b:1::/48", "::/96", "::ffff:0:0:0/96")))
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


class RefusedUrlError(Exception):
    """The message says why."""


def reach_of(text: str) -> Reach:
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address) and (inner := _ipv4_in(address)):
        reach = reach_of(str(inner))
        # On a network with IPv6 alone, every public IPv4 host has a translated address.
        return reach if reach == "never" or address.ipv4_mapped or address in _TRANSLATED else "private"
    if any(address in network for network in _NEVER):
        return "never"
    routed = address.is_global and (address.version == 4 or address in _GLOBAL_UNICAST)
    return "public" if routed and not any(address in network for network in _NOT_PUBLIC) else "private"


def _ipv4_in(address: IPv6Address) -> IPv4Address | None:
    if int(address) > 1 and any(address in network for network in _ENDING_IN_IPV4):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or (address.teredo and address.teredo[1])


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class _Listed(NamedTuple):
    host: str
    port: int | None = None

    def covers(self, host: str, port: int) -> bool:
        return is_under(host, self.host) and self.port in (None, port)


class UrlGuard:
    def __init__(self, keys: ToolOptions, tool: str) -> None:
        self._schemes = [each.lower() for each in keys.words("_allowed_schemes")] or ["http", "https"]
        self._allowed, self._denied = _hosts(keys, "_allowed_hosts"), _hosts(keys, "_denied_hosts")
        self._policy = Policy.model_validate_json(written) if (written := keys.text(FILE_NAME)) else None
        rules = self._policy.rules if self._policy else ()
        conditions = [one for rule in rules if rule.action != "deny" and rule.covers(WEB, tool) for one in rule.when]
        in_rules = [host for one in conditions if (one.key, one.op) == ("url", "host") for host in one.values]
        self._named = {*self._allowed, *map(_Listed, in_rules)}

    def check_origin(self, origin: Origin) -> None:
        """What can be said before the name is looked up, which would already tell its owner something."""
        if origin.scheme not in self._schemes:
            raise RefusedUrlError(f"{origin.scheme} is not among the _allowed_schemes")
        if any(each.covers(origin.host, origin.port) for each in self._denied):
            raise RefusedUrlError(f"{origin.host} is among the _denied_hosts")
        if self._allowed and not any(each.covers(origin.host, origin.port) for each in self._allowed):
            raise RefusedUrlError(f"{origin.host}, port {origin.port}, is not among the _allowed_hosts")

    def check_addresses(self, origin: Origin, addresses: Iterable[str]) -> None:
        # A subdomain is not enough: on many domains anyone can have one, and point it anywhere.
        named = not self._named.isdisjoint({_Listed(origin.host), _Listed(origin.host, origin.port)})
        for address in addresses:
            reach = reach_of(address)
            if reach == "never":
                raise RefusedUrlError(f"{origin.host} has a link-local or reserved address, which no policy can allow")
            if any(each.covers(canonical_host(address) or address, origin.port) for each in self._denied):
                raise RefusedUrlError(f"the address of {origin.host} is among the _denied_hosts")
            if reach == "private" and not named:
                raise RefusedUrlError(f"{origin.host} has a private address, and _allowed_hosts does not name it")

    def check_redirect(self, tool: str, arguments: dict[str, Any], *, same_origin: bool) -> None:
        """`arguments` are those of a call that would go straight to where the redirect leads."""
        decision = decide(self._policy, WEB, tool, arguments, {})
        if decision.action == "deny":
            raise RefusedUrlError(f"it is denied by {decision.why}")
        if decision.action == "approve" and not same_origin:
            raise RefusedUrlError(f"it needs approval by {decision.why}, so make a call of its own")


def _hosts(keys: ToolOptions, key: str) -> list[_Listed]:
    listed = []
    for entry in keys.words(key):
        found = _WITH_PORT.fullmatch(entry)
        if not (host := canonical_host(found[1] if found else entry)):
            raise keys.fault(key, 'write bare hosts, such as "example.com,localhost:8080"')
        listed.append(_Listed(host, int(found[2]) if found else None))
    return listed
