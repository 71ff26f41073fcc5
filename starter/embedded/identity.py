"""Detects that a project's folder is a copy or a restored backup, whose runs may have continued elsewhere.

Each start and stop of the server opens a new generation, with a new empty file. A rename keeps that file's change time
(`ctime`), and no program that copies or restores files can set it. Device numbers are not used, because a reboot can
change them.

A move to another file system is a copy whose original was deleted. The number of the latest generation tells it from a
backup, so that number is also kept outside the project, in the user's state folder.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import ValidationError

from ...runtime.project import Project
from ...schemas.base import Frozen
from .ports import recorded_root
from .server import Database

_RESTORED = "has been restored from a backup, or its files were written over"
_RENAME_SECONDS = 5

Record = TypeVar("Record", bound=Frozen)


class _Identity(Frozen):
    """The content of the project's `identity.json`."""

    id: uuid.UUID
    root: Path
    generation: int = 0
    stopped: bool = False
    inode: int = 0
    changed_ns: int = 0
    """With `inode`, this identifies the generation's file."""
    database_changed_ns: int = 0
    """Set while the server is stopped. It reveals a database that was restored on its own."""


class _LatestGeneration(Frozen):
    """What the user's state folder knows of one identity."""

    generation: int = 0
    successor: Path | None = None
    """The copy that was adopted in the project's place."""


def has_identity(project: Project) -> bool:
    return _identity_file(project).exists()


def copy_reason(project: Project) -> str | None:
    """Return why the project counts as a copy, as in "is a copy of /srv/shop", or `None` if it does not."""
    if not has_identity(project):
        return _copy_reason_from_ports(project)
    if (identity := _load_identity(project)) is None:
        return f"may be a copy, since {_identity_file(project)} is damaged"
    latest = _read(_latest_file(identity), _LatestGeneration)
    if latest and latest.successor:
        return f"has been replaced by its copy in {latest.successor}"
    outdated = latest is not None and latest.generation > identity.generation
    generation = _intact_generation(project, identity)
    if _is_at(project, identity.root):
        return None if generation and not outdated else _RESTORED
    renamed = generation is not None and generation.st_ino == identity.inode
    moved = renamed or (identity.stopped and latest is not None)
    return None if moved and not outdated and not _original_exists(identity) else f"is a copy of {identity.root}"


def record_origin(project: Project) -> None:
    """Give a copy that has no identity one that names its original, before new ports overwrite that evidence."""
    if not has_identity(project):
        _write(_identity_file(project), _Identity(id=uuid.uuid4(), root=recorded_root(project) or project.root))


def next_generation(project: Project, *, stopped: bool) -> None:
    """Record a start or a stop of the server. Every earlier copy of the project is outdated from then on."""
    previous = _load_identity(project) or _Identity(id=uuid.uuid4(), root=project.root)
    _write_generation(project, previous.id, previous.generation + 1, stopped=stopped)


def adopt(project: Project) -> None:
    """Make a copy a project of its own. Its original then needs adopting too, because it has the same runs."""
    if previous := _load_identity(project):
        _save_latest(previous, _LatestGeneration(successor=project.root))
    _write_generation(project, uuid.uuid4(), previous.generation + 1 if previous else 1, stopped=True)


def original_of(project: Project) -> Project | None:
    """Return the project that this one was copied from, unless it was restored in the same place."""
    identity = _load_identity(project)
    root = identity.root if identity else recorded_root(project)
    return None if root is None or _is_at(project, root) else Project(root)


def _write_generation(project: Project, project_id: uuid.UUID, number: int, *, stopped: bool) -> None:
    # A kill at any point leaves either the previous generation or the new one intact.
    file = _generation_file(project, number)
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as empty:
        os.fsync(empty.fileno())
    stat = file.stat()
    identity = _Identity(
        id=project_id,
        root=project.root,
        generation=number,
        stopped=stopped,
        inode=stat.st_ino,
        changed_ns=stat.st_ctime_ns,
        database_changed_ns=_database_changed_ns(project) if stopped else 0,
    )
    _write(_identity_file(project), identity)
    _save_latest(identity, _LatestGeneration(generation=number))
    for other in set(file.parent.iterdir()) - {file}:
        other.unlink()


def _save_latest(identity: _Identity, latest: _LatestGeneration) -> None:
    file = _latest_file(identity)
    # Without a writable home folder, the only harm is that a move to another file system counts as a copy.
    with suppress(OSError):
        if (_read(file, _LatestGeneration) or _LatestGeneration()).successor is None:
            file.parent.mkdir(parents=True, exist_ok=True)
            _write(file, latest)


def _copy_reason_from_ports(project: Project) -> str | None:
    """Check a project from a release without identities, which wrote its root to `embedded.json` only once."""
    if (root := recorded_root(project)) is None:
        return None
    if not _is_at(project, root):
        return f"is a copy of {root}" if recorded_root(Project(root)) else None
    stat = project.ports_file.stat()
    return _RESTORED if stat.st_ctime - stat.st_mtime > _RENAME_SECONDS else None


def _original_exists(identity: _Identity) -> bool:
    original = Project(identity.root)
    found = _load_identity(original)
    return found is not None and found.id == identity.id and _intact_generation(original, found) is not None


def _intact_generation(project: Project, identity: _Identity) -> os.stat_result | None:
    """Return the `stat` of the generation's file, or `None` if that or a stopped server's database has changed."""
    if identity.stopped and identity.database_changed_ns != _database_changed_ns(project):
        return None
    with suppress(OSError):
        stat = _generation_file(project, identity.generation).stat()
        return stat if stat.st_ctime_ns == identity.changed_ns else None
    return None


def _database_changed_ns(project: Project) -> int:
    with suppress(OSError):
        return Database(project.state / "server").file.stat().st_ctime_ns
    return 0


def _is_at(project: Project, root: Path) -> bool:
    with suppress(OSError):
        return project.state.samefile(Project(root).state)
    return False


def _load_identity(project: Project) -> _Identity | None:
    return _read(_identity_file(project), _Identity)


def _read(file: Path, model: type[Record]) -> Record | None:
    with suppress(OSError, ValidationError):
        return model.model_validate_json(file.read_bytes())
    return None


def _write(file: Path, record: Frozen) -> None:
    temporary = file.with_suffix(".new")
    with temporary.open("wb") as output:
        output.write(record.encode())
        output.flush()
        os.fsync(output.fileno())
    temporary.replace(file)


def _identity_file(project: Project) -> Path:
    return project.state / "identity.json"


def _generation_file(project: Project, number: int) -> Path:
    return project.state / "generation" / str(number)


def _latest_file(identity: _Identity) -> Path:
    return platformdirs.user_state_path("chainwright") / "projects" / f"{identity.id}.json"
