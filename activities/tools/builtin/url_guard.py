"""Decides which URLs and addresses the web tools may reach, to prevent server-side request forgery. It does no I/O."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any, Literal, NamedTuple

from ....compiler.policy.evaluate import decide
from ....compiler.policy.patterns import canonical_host, is_under
from ....schemas.formats.policy import FILE_NAME, WEB, Policy
from .options import ToolOptions

AddressClass = Literal["public", "private", "forbidden"]

# Link-local ranges, cloud metadata services outside those ranges, and unspecified, multicast and reserved addresses.
_FORBIDDEN = tuple(
    map(
        ip_network,
        """
        169.254.0.0/16 fe80::/10 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::/32 fd20:ce::254
        0.0.0.0/8 :: 224.0.0.0/3 ff00::/8
        """.split(),  # noqa: SIM905
    )
)
# `is_global` gives different answers for these in different Python versions.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")))
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ENDING_IN_IPV4 = (_NAT64, *map(ip_network, ("64:ff9b:1::/48", "::/96", "::ffff:0:0:0/96")))
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


class RefusedUrlError(Exception):
    """A request is not allowed. The message is a clause that says why."""


def classify_address(text: str) -> AddressClass:
    """Classify an IP address. A private one needs permission, and a forbidden one is never allowed."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address) and (inner := _embedded_ipv4(address)):
        inner_class = classify_address(str(inner))
        # On an IPv6-only network every public IPv4 host has a NAT64 address, so those can be public.
        return inner_class if inner_class == "forbidden" or address.ipv4_mapped or address in _NAT64 else "private"
    if any(address in network for network in _FORBIDDEN):
        return "forbidden"
    routed = address.is_global and (address.version == 4 or address in _GLOBAL_UNICAST)
    return "public" if routed and not any(address in network for network in _NOT_PUBLIC) else "private"


def _embedded_ipv4(address: IPv6Address) -> IPv4Address | None:
    """Return the IPv4 address that an IPv6 address maps, translates or tunnels to, if any."""
    if int(address) > 1 and any(address in network for network in _ENDING_IN_IPV4):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or (address.teredo and address.teredo[1])


class UrlOrigin(NamedTuple):
    """The scheme, canonical host and port of a URL."""

    scheme: str
    host: str
    port: int


class _HostEntry(NamedTuple):
    """An entry of a host list. It covers subdomains, and any port unless it gives one."""

    host: str
    port: int | None = None

    def covers(self, host: str, port: int) -> bool:
        return is_under(host, self.host) and self.port in (None, port)


class UrlGuard:
    """The checks for one call of a web tool, from its options and the run's policy."""

    def __init__(self, options: ToolOptions, tool: str) -> None:
        self._schemes = [each.lower() for each in options.values("_allowed_schemes")] or ["http", "https"]
        self._allowed, self._denied = _parse_hosts(options, "_allowed_hosts"), _parse_hosts(options, "_denied_hosts")
        self._policy = Policy.model_validate_json(policy_json) if (policy_json := options.text(FILE_NAME)) else None
        rules = self._policy.rules if self._policy else ()
        conditions = [
            condition for rule in rules if rule.action != "deny" and rule.covers(WEB, tool) for condition in rule.when
        ]
        in_rules = [
            host
            for condition in conditions
            if (condition.key, condition.op) == ("url", "host")
            for host in condition.values
        ]
        self._private_hosts = {*self._allowed, *map(_HostEntry, in_rules)}

    def check_origin(self, origin: UrlOrigin) -> None:
        """Check the scheme, host and port. Call this before the DNS look-up, which can itself leak data."""
        if origin.scheme not in self._schemes:
            raise RefusedUrlError(f"{origin.scheme} is not among the _allowed_schemes")
        if any(each.covers(origin.host, origin.port) for each in self._denied):
            raise RefusedUrlError(f"{origin.host} is among the _denied_hosts")
        if self._allowed and not any(each.covers(origin.host, origin.port) for each in self._allowed):
            raise RefusedUrlError(f"{origin.host}, port {origin.port}, is not among the _allowed_hosts")

    def check_addresses(self, origin: UrlOrigin, addresses: Iterable[str]) -> None:
        """Check every address that the origin's host resolved to."""
        # Only an exact match counts, because on many domains anyone can get a subdomain and point it anywhere.
        named = not self._private_hosts.isdisjoint({_HostEntry(origin.host), _HostEntry(origin.host, origin.port)})
        for address in addresses:
            address_class = classify_address(address)
            if address_class == "forbidden":
                raise RefusedUrlError(f"{origin.host} has a link-local or reserved address, which no policy can allow")
            if any(each.covers(canonical_host(address) or address, origin.port) for each in self._denied):
                raise RefusedUrlError(f"the address of {origin.host} is among the _denied_hosts")
            if address_class == "private" and not named:
                raise RefusedUrlError(f"{origin.host} has a private address, and _allowed_hosts does not name it")

    def check_redirect(self, tool: str, arguments: dict[str, Any], *, same_origin: bool) -> None:
        """Apply the policy to a redirect, as if it were a direct call of `tool` with these arguments."""
        decision = decide(self._policy, WEB, tool, arguments, {})
        if decision.action == "deny":
            raise RefusedUrlError(f"it is denied by {decision.why}")
        if decision.action == "approve" and not same_origin:
            raise RefusedUrlError(f"it needs approval by {decision.why}, so make a call of its own")


def _parse_hosts(options: ToolOptions, key: str) -> list[_HostEntry]:
    listed = []
    for entry in options.values(key):
        found = _WITH_PORT.fullmatch(entry)
        if not (host := canonical_host(found[1] if found else entry)):
            raise options.invalid(key, 'write bare hosts, such as "example.com,localhost:8080"')
        listed.append(_HostEntry(host, int(found[2]) if found else None))
    return listed
