"""Pure functions: no test here opens a socket."""

import pytest

from chainwright.activities.tools.builtin.options import ToolOptions
from chainwright.activities.tools.builtin.url_guard import RefusedUrlError, UrlGuard, UrlOrigin, classify_address
from chainwright.activities.tools.errors import ToolError

ADDRESSES = {
    "public": "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808",
    "private": """127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 198.18.0.1 192.0.0.8 ::1 fd12::1
        fec0::1 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 64:ff9b:1::808:808 2002:7f00:1:: 2001:db8::1""",
    "forbidden": """169.254.169.254 169.254.0.1 fe80::1%eth0 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe::
        fd00:ec2::254 100.100.100.200 168.63.129.16 0.0.0.0 :: 224.0.0.1 255.255.255.255 ff02::1""",
}


def refusal(host, *addresses, port=443, **keys):
    guard, origin = UrlGuard(ToolOptions(keys), "web_get"), UrlOrigin("https", host, port)
    try:
        guard.check_origin(origin)
        guard.check_addresses(origin, addresses)
    except RefusedUrlError as error:
        return str(error)
    return None


@pytest.mark.parametrize("address_class", ADDRESSES)
def test_addresses_are_classified(address_class):
    addresses = ADDRESSES[address_class].split()
    assert {address: classify_address(address) for address in addresses} == dict.fromkeys(addresses, address_class)


def test_one_private_address_among_public_ones_is_enough_to_refuse():
    assert refusal("a.test", "8.8.8.8") is None
    assert "private address" in refusal("a.test", "8.8.8.8", "10.0.0.1")


def test_only_the_exact_host_that_is_named_may_be_private():
    assert refusal("a.test", "10.0.0.1", _allowed_hosts="A.test.") is None
    assert refusal("x.a.test", "8.8.8.8", _allowed_hosts="a.test") is None
    assert "private address" in refusal("x.a.test", "10.0.0.1", _allowed_hosts="a.test")
    assert "_allowed_hosts" in refusal("xa.test", "8.8.8.8", _allowed_hosts="a.test")


def test_a_listed_host_may_have_a_port():
    assert refusal("::1", "::1", port=81, _allowed_hosts="[::1]:81") is None
    assert "_allowed_hosts" in refusal("::1", "::1", port=82, _allowed_hosts="[::1]:81")


def test_naming_a_link_local_host_does_not_open_it():
    assert "no policy can allow" in refusal("169.254.169.254", "169.254.169.254", _allowed_hosts="169.254.169.254")


def test_denied_hosts_win_and_cover_subdomains_and_addresses():
    assert "_denied_hosts" in refusal("x.a.test", "8.8.8.8", _allowed_hosts="x.a.test", _denied_hosts="a.test")
    assert "_denied_hosts" in refusal("a.test", "::ffff:8.8.8.8", _denied_hosts="8.8.8.8")


def test_a_list_of_hosts_that_would_match_nothing_is_an_error():
    with pytest.raises(ToolError, match="write bare hosts"):
        refusal("a.test", _denied_hosts="https://a.test")
