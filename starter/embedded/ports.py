"""The one record that outlives the processes: which ports belong to this project."""

import json
from pathlib import Path

from ...runtime.project import Project
from ...schemas.errors import UnavailableError
from .server import Ports

_VERSION = 1


def load_ports(project: Project) -> Ports | None:
    """None if the record is missing or damaged, or came along in a copy of the project: those ports are the original's.

    Were a copy to use them while the original is down, each one's worker could reach the other's server.
    """
    file = ports_file(project)
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > _VERSION:
            raise UnavailableError(f"{file} was written by a later release. Upgrade Chainwright to use this project.")
        ports = Ports(*(record["ports"][name] for name in Ports._fields))
        valid = all(type(port) is int and 0 < port < 2**16 for port in ports)
        return ports if valid and project.root.samefile(record["root"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def recorded_root(project: Project) -> Path | None:
    """Where the project was when it got its ports."""
    try:
        return Path(json.loads(ports_file(project).read_bytes())["root"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_ports(project: Project, ports: Ports) -> None:
    file = ports_file(project)
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps({"version": _VERSION, "root": str(project.root), "ports": ports._asdict()}) + "\n")
    draft.replace(file)


def ports_file(project: Project) -> Path:
    return project.state / "embedded.json"
