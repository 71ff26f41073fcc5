"""Telling the folder in which a project's runs last went on from a copy of it, or a restored backup.

Each start and stop of the server begins a generation, with a new empty file. A rename keeps that file's change time,
and no program that copies or restores files can set it. Device numbers are not used, since a reboot can change them.

A move to another file system is a copy whose original was deleted. It is told from a backup by the number of the latest
generation, which is also kept outside the project, in the user's state folder.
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
from .database import Database
from .ports import ports_file, recorded_root

_RESTORED = "has been restored from a backup, or its files were written over"
_RENAME_SECONDS = 5

Record = TypeVar("Record", bound=Frozen)


class _Identity(Frozen):
    id: uuid.UUID
    root: Path
    generation: int = 0
    stopped: bool = False
    inode: int = 0
    changed_ns: int = 0
    """Like `inode`, of the generation's file."""
    database_changed_ns: int = 0
    """Known while the server is stopped. It tells of a database that was restored by itself."""


class _Latest(Frozen):
    generation: int = 0
    successor: Path | None = None
    """The copy that was adopted in the project's place."""


def has_identity(project: Project) -> bool:
    return _file(project).exists()


def copy_reason(project: Project) -> str | None:
    """Why the project's runs may have gone on elsewhere, as the rest of a sentence about it. None if they cannot."""
    if not has_identity(project):
        return _how_copied_earlier(project)
    if (identity := _read(_file(project), _Identity)) is None:
        return f"may be a copy, since {_file(project)} is damaged"
    latest = _read(_latest_file(identity), _Latest)
    if latest and latest.successor:
        return f"has been replaced by its copy in {latest.successor}"
    outdated = latest is not None and latest.generation > identity.generation
    generation = _generation_stat(project, identity)
    if _is_at(project, identity.root):
        return None if generation and not outdated else _RESTORED
    renamed = generation is not None and generation.st_ino == identity.inode
    moved = renamed or (identity.stopped and latest is not None)
    return None if moved and not outdated and not _remains(identity) else f"is a copy of {identity.root}"


def keep_evidence(project: Project) -> None:
    """For a copy that has no identity yet, before its record of ports is replaced."""
    if not has_identity(project):
        _write(_file(project), _Identity(id=uuid.uuid4(), root=recorded_root(project) or project.root))


def next_generation(project: Project, *, stopped: bool) -> None:
    earlier = _read(_file(project), _Identity)
    _begin(project, earlier or _Identity(id=uuid.uuid4(), root=project.root), stopped=stopped)


def adopt(project: Project) -> None:
    """Make a copy a project of its own. Its original then needs adopting too, since it has the same runs."""
    if (earlier := _read(_file(project), _Identity)) is not None:
        _publish(earlier, _Latest(successor=project.root))
    fresh = _Identity(id=uuid.uuid4(), root=project.root, generation=earlier.generation if earlier else 0)
    _begin(project, fresh, stopped=True)


def original_of(project: Project) -> Project | None:
    """Where a copy was made from, unless that is its own place."""
    identity = _read(_file(project), _Identity)
    root = identity.root if identity else recorded_root(project)
    return None if root is None or _is_at(project, root) else Project(root)


def _begin(project: Project, earlier: _Identity, *, stopped: bool) -> None:
    """A kill at any point leaves the earlier generation whole, or the new one."""
    number = earlier.generation + 1
    file = _generation_file(project, number)
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as empty:
        os.fsync(empty.fileno())
    stat = file.stat()
    identity = _Identity(
        id=earlier.id,
        root=project.root,
        generation=number,
        stopped=stopped,
        inode=stat.st_ino,
        changed_ns=stat.st_ctime_ns,
        database_changed_ns=_database_changed_ns(project) if stopped else 0,
    )
    _write(_file(project), identity)
    _publish(identity, _Latest(generation=number))
    for other in set(file.parent.iterdir()) - {file}:
        other.unlink()


def _publish(identity: _Identity, latest: _Latest) -> None:
    file = _latest_file(identity)
    # Without a writable home, only a move to another file system is taken for a copy.
    with suppress(OSError):
        if (_read(file, _Latest) or _Latest()).successor is None:
            file.parent.mkdir(parents=True, exist_ok=True)
            _write(file, latest)


def _how_copied_earlier(project: Project) -> str | None:
    """Earlier releases recorded only the project's place, in a file that they never changed after writing it."""
    if (root := recorded_root(project)) is None:
        return None
    if not _is_at(project, root):
        return f"is a copy of {root}" if recorded_root(Project(root)) else None
    stat = ports_file(project).stat()
    return _RESTORED if stat.st_ctime - stat.st_mtime > _RENAME_SECONDS else None


def _remains(identity: _Identity) -> bool:
    """Whether the original is still in its place."""
    original = Project(identity.root)
    there = _read(_file(original), _Identity)
    return there is not None and there.id == identity.id and _generation_stat(original, there) is not None


def _generation_stat(project: Project, identity: _Identity) -> os.stat_result | None:
    """None if the file, or a stopped server's database, has been written since."""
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


def _read(file: Path, kind: type[Record]) -> Record | None:
    with suppress(OSError, ValidationError):
        return kind.model_validate_json(file.read_bytes())
    return None


def _write(file: Path, record: Frozen) -> None:
    draft = file.with_suffix(".new")
    with draft.open("wb") as output:
        output.write(record.encode())
        output.flush()
        os.fsync(output.fileno())
    draft.replace(file)


def _file(project: Project) -> Path:
    return project.state / "identity.json"


def _generation_file(project: Project, number: int) -> Path:
    return project.state / "generation" / str(number)


def _latest_file(identity: _Identity) -> Path:
    return platformdirs.user_state_path("chainwright") / "projects" / f"{identity.id}.json"
