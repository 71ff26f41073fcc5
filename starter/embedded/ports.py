"""The ports of a Temporal dev server, and `embedded.json`, in which a project keeps its ports between starts."""

import json
import random
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from ...runtime.project import Project
from ...schemas.errors import UnavailableError

HOST = "127.0.0.1"

_FORMAT_VERSION = 1
# Below the range that Linux and macOS give to outgoing connections, one of which could take a port during a restart.
_PORT_RANGE = range(20_000, 30_000)
_PAGES_OFFSET = -10_000
# These are among the Fetch standard's "bad ports", to which no browser connects.
_PORTS_CLOSED_TO_BROWSERS = (1719, 1720, 1723, 3659, 4045, 5060, 5061, 6566, 6665, 6666, 6667, 6668, 6669, 6697, 10080)


class Ports(NamedTuple):
    """The four loopback ports of one server, from which those of its other listeners derive."""

    grpc: int
    ui: int
    http: int
    metrics: int

    @classmethod
    def choose(cls) -> "Ports":
        """Return four adjacent ports that are free now."""
        # With the shared generator, processes that seed it alike would all choose the same ports.
        for first in random.SystemRandom().sample(_PORT_RANGE[::4], 200):
            ports = cls(*range(first, first + 4))
            if ports.are_free() and ports.pages_are_free():
                return ports
        raise UnavailableError(
            f"The Temporal server needs four ports on {HOST} between {_PORT_RANGE.start} and {_PORT_RANGE.stop}, "
            "and none could be opened. Allow local servers, or set TEMPORAL_ADDRESS."
        )

    @property
    def address(self) -> str:
        return f"{HOST}:{self.grpc}"

    @property
    def ui_url(self) -> str:
        return f"http://{HOST}:{self.ui}"

    @property
    def pages(self) -> int:
        """The port of the inbox and the codec endpoint."""
        return self.ui + _PAGES_OFFSET

    @property
    def pages_url(self) -> str:
        return f"http://{HOST}:{self.pages}"

    @property
    def inner_ui(self) -> tuple[str, int]:
        """The address of the web UI behind `ui_guard`. On Linux, each project gets a loopback address of its own."""
        host = "127.1.{}.{}".format(*divmod(self.ui, 256)) if sys.platform == "linux" else HOST
        return host, _PORTS_CLOSED_TO_BROWSERS[self.ui % len(_PORTS_CLOSED_TO_BROWSERS)]

    def are_free(self) -> bool:
        return all(map(_is_free, (*((HOST, port) for port in self), self.inner_ui)))

    def pages_are_free(self) -> bool:
        return _is_free((HOST, self.pages))


def _is_free(address: tuple[str, int]) -> bool:
    try:
        socket.create_server(address).close()
    except (OSError, OverflowError):
        return False
    return True


def load_ports(project: Project) -> Ports | None:
    """Return the project's ports, or `None` if the file is missing, damaged or copied from another project.

    If a copy used its original's ports while that is down, the worker of each could reach the server of the other.
    """
    file = project.ports_file
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > _FORMAT_VERSION:
            raise UnavailableError(f"{file} was written by a later release. Upgrade Chainwright to use this project.")
        ports = Ports(*(record["ports"][name] for name in Ports._fields))
        valid = all(type(port) is int and 0 < port < 2**16 for port in ports)
        return ports if valid and project.root.samefile(record["root"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_ports(project: Project, ports: Ports) -> None:
    record = {"version": _FORMAT_VERSION, "root": str(project.root), "ports": ports._asdict()}
    temporary = project.ports_file.with_suffix(".new")
    temporary.write_text(json.dumps(record) + "\n")
    temporary.replace(project.ports_file)


def recorded_root(project: Project) -> Path | None:
    """Return where the project was when it got its ports."""
    try:
        return Path(json.loads(project.ports_file.read_bytes())["root"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
