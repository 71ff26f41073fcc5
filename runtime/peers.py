"""Finds out whether the other end of a loopback connection is a process of this process's user."""

import ipaddress
import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_ROOT = 0
_READS = 3
_LSOF_SECONDS = 5

_Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


def is_owner(client: Sequence[Any] | None, server: Sequence[Any] | None) -> bool:
    """Return whether this user or root opened the connection between two `(host, port)` pairs. In doubt, neither did.

    Root can read the user's files anyway, and WSL relays a Windows browser's connections as root.
    """
    if client is None or server is None:
        return False
    find_user = _user_from_proc if sys.platform == "linux" else _user_from_lsof
    with suppress(OSError, TypeError, ValueError, subprocess.SubprocessError):
        # The system's list can miss a socket while others open and close.
        for _ in range(_READS):
            if (user := find_user(_address(client), _address(server))) is not None:
                return user in (os.geteuid(), _ROOT)
    return False


def _address(pair: Sequence[Any]) -> _Address:
    host = ipaddress.ip_address(pair[0])
    return getattr(host, "ipv4_mapped", None) or host, int(pair[1])


def _user_from_proc(client: _Address, server: _Address) -> int | None:
    # An IPv6 socket can connect to an IPv4 address, and is then listed with that address mapped.
    tables = {"tcp": b"", "tcp6": bytes(10) + b"\xff\xff"} if client[0].version == 4 else {"tcp6": b""}
    for table, prefix in tables.items():
        wanted = f" {_proc_text(client, prefix)} {_proc_text(server, prefix)} "
        with Path("/proc/net", table).open() as rows:
            for row in rows:
                # A socket that its process has closed has the inode 0, and is listed as root's.
                if wanted in row and (fields := row.split())[9] != "0":
                    return int(fields[7])
    return None


def _proc_text(address: _Address, prefix: bytes) -> str:
    words = struct.iter_unpack("=I", prefix + address[0].packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"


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
