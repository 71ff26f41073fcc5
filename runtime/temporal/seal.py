"""The project's own key, which seals the payloads on its embedded server.

That server's ports ask for no password. So each payload is encrypted together with the id of its workflow. Others can
then neither read it nor forge one, and a copy of it does not count in another run.
"""

import hashlib
import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field, ValidationError

from ...schemas.base import Frozen
from ...schemas.errors import UnavailableError
from ..project import Project
from ..secrets import declare_secret


class Seal(Frozen):
    """The content of `.chainwright/key.json`."""

    key: str = Field(pattern=r"^[0-9a-f]{64}$", repr=False)
    since: datetime
    """Executions that started earlier are from a release that sealed nothing, and are taken as they are."""
    earlier_schedules: tuple[str, ...] | None = ()
    """The `schedule_digest` of each schedule from such a release. It is `None` until a worker has listed them."""

    @property
    def id(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]


def seal_file(project: Project) -> Path:
    return project.state / "key.json"


def key_id_file(project: Project) -> Path:
    """Return the file that names the key of the server's runs. It is beside their database, to show a lost key."""
    return project.state / "server" / "database" / "key-id"


def read_seal(project: Project) -> Seal | None:
    """Return the project's seal, or `None` if its file is missing or damaged."""
    with suppress(FileNotFoundError, ValidationError):
        seal = Seal.model_validate_json(seal_file(project).read_bytes())
        declare_secret(seal.key)
        return seal
    return None


def create_seal(project: Project, *, has_runs: bool) -> Seal:
    seal = Seal(key=os.urandom(32).hex(), since=datetime.now(UTC), earlier_schedules=None if has_runs else ())
    save_seal(project, seal)
    return seal


def save_seal(project: Project, seal: Seal) -> None:
    temporary = seal_file(project).with_suffix(".new")
    with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(seal.encode())
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(seal_file(project))
    # Without this, a power cut could leave runs whose key was never written.
    folder = os.open(project.state, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def seal_for(project: Project, address: str) -> Seal | None:
    """Return the seal if this is the project's embedded server, also where `TEMPORAL_ADDRESS` names it."""
    try:
        port = json.loads(project.ports_file.read_bytes())["ports"]["grpc"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if address not in (f"127.0.0.1:{port}", f"localhost:{port}"):
        return None
    # A server that an earlier release started has no key until this one takes it over.
    return require_seal(project) if key_id_file(project).exists() else read_seal(project)


def require_seal(project: Project) -> Seal:
    if (seal := read_seal(project)) is None:
        raise UnavailableError(f"the embedded server's key, {seal_file(project)}, is missing; run `chainwright up`")
    return seal


def schedule_digest(schedule_id: str, request: bytes) -> str:
    return hashlib.sha256(schedule_id.encode() + b"\0" + request).hexdigest()
