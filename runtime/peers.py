"""Finds out whether the other end of a loopback connection is a process of this process's user."""

import ipaddress
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_ROOT = 0
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _LISTENING = 4, 20, 10
# An `nlmsghdr` and an `inet_diag_req_v2`: length, type, flags, family, protocol, any state, both ends, no cookie.
_REQUEST = struct.Struct("=IHH8xBBxxi36s4xq")
# An `nlmsghdr` and an `inet_diag_msg`: type, state, user id, inode.
_REPLY = struct.Struct("=4xH10xxB62xII")
_LSOF_SECONDS = 5

_Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


def is_owner(client: Sequence[Any] | None, server: Sequence[Any] | None) -> bool:
    """Return whether this user or root opened the connection between two `(host, port)` pairs. In doubt, neither did.

    Root can read the user's files anyway, and WSL relays a Windows browser's connections as root.
    """
    if client is None or server is None:
        return False
    find_user = _user_from_kernel if sys.platform == "linux" else _user_from_lsof
    with suppress(OSError, TypeError, ValueError, struct.error, subprocess.SubprocessError):
        return find_user(_address(client), _address(server)) in (os.geteuid(), _ROOT)
    return False


def _address(pair: Sequence[Any]) -> _Address:
    host = ipaddress.ip_address(pair[0])
    return getattr(host, "ipv4_mapped", None) or host, int(pair[1])


def _user_from_kernel(client: _Address, server: _Address) -> int | None:
    """Look up the client's socket with sock_diag(7). `/proc/net/tcp` can skip one while others open and close."""
    family = socket.AF_INET if client[0].version == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", client[1], server[1], client[0].packed, server[0].packed)
    request = _REQUEST.pack(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, 1, family, socket.IPPROTO_TCP, -1, ends, -1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        kind, state, user, inode = _REPLY.unpack_from(kernel.recv(8192))
    # For a connection that is gone, the kernel gives a listener on its port. One that is closing has root's id.
    return user if kind == _SOCK_DIAG_BY_FAMILY and state != _LISTENING and inode else None


def _user_from_lsof(client: _Address, server: _Address) -> int | None:
    ends = (f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}" for host, port in (client, server))
    wanted, user = "n" + "->".join(ends), None
    command = ["/usr/sbin/lsof", "-nP", f"-iTCP:{client[1]}", "-Fun"]
    for line in subprocess.run(command, capture_output=True, text=True, timeout=_LSOF_SECONDS).stdout.splitlines():
        if line.startswith("u"):
            user = int(line[1:])
        elif line == wanted:
            return user
    return None
