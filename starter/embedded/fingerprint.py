"""Detects that a worker needs replacing, because its code, settings or environment have changed since it started."""

import hashlib
import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR

from ...runtime.project import Project
from ...runtime.store.sqlite import SqliteBackend

_PACKAGE = Path(__file__).parents[2]
_WORKER_SOURCE = ("activities", "compiler", "runtime", "schemas", "workflows", "worker.py")
_STAMP_PREFIX = f"store{SqliteBackend.format_version}-"

# A tool may read any variable, so all of them count, except those that differ between one user's terminals.
_VOLATILE = re.compile(
    r"""
    _ | PWD | OLDPWD | SHLVL | PS[0-4] | PROMPT_COMMAND | STARSHIP_\w+ | ATUIN_\w+ | DIRENV_\w+ | __MISE_\w+
    | TERM | TERMCAP | TERM_\w+ | COLORTERM | COLORFGBG | COLUMNS | LINES | LS_COLORS | NO_COLOR | FORCE_COLOR
    | TTY | GPG_TTY | WINDOW | WINDOWID | STY | TMUX | TMUX_\w+ | ZELLIJ\w* | VTE_VERSION | WT_SESSION | WSL_INTEROP
    | (ALACRITTY | GHOSTTY | GNOME_TERMINAL | ITERM | KITTY | KONSOLE | VSCODE | WEZTERM)_\w+
    | SSH_(CLIENT | CONNECTION | TTY) | XDG_SESSION_\w+ | SECURITYSESSIONID | XPC_\w+ | INVOCATION_ID | JOURNAL_STREAM
    | MAKEFLAGS | MAKELEVEL | MFLAGS | MAKE_TERM(OUT | ERR) | PYTEST_\w+
    | CHAINWRIGHT_EMBEDDED_(ADDRESS | PAGES) | CHAINWRIGHT_READY_FILE
    """,
    re.VERBOSE,
)


class Fingerprint:
    """The current state of the project's code, the installation and the environment."""

    def __init__(self, project: Project) -> None:
        watched = [project.tools, project.root / "mcp.json", project.settings_file]
        watched += [_PACKAGE / name for name in _WORKER_SOURCE]
        watched += _project_modules(project.root)
        interpreter = (sys.prefix, sys.version, _installed_packages())
        files = [version for path in watched for version in _file_versions(path, set())]
        variables = sorted(item for item in os.environ.items() if not _VOLATILE.fullmatch(item[0]))
        self._state = ascii((interpreter, files, variables)).encode()

    def stamp(self) -> str:
        """Return a hash to store. It is salted, because the environment holds secrets."""
        return self._hash(_STAMP_PREFIX + os.urandom(16).hex())

    def matches(self, stamp: str) -> bool:
        return stamp == self._hash(stamp.partition(":")[0])

    def _hash(self, salt: str) -> str:
        return f"{salt}:{hashlib.sha256(salt.encode() + self._state).hexdigest()}"


def reads_current_store(stamp: str) -> bool:
    """Return whether the worker with this stamp knows the store's format. One that does not can do no work."""
    return stamp.startswith(_STAMP_PREFIX)


def _project_modules(root: Path) -> list[Path]:
    """Return the modules that a tool may import. Only packages are searched in depth, as data folders can be large."""
    packages = [marker.parent for marker in root.glob("*/__init__.py")]
    return sorted(
        {
            *root.glob("[!.]*.py"),
            *root.glob("[!.]*/[!.]*.py"),
            *(file for each in packages for file in each.rglob("*.py")),
        }
    )


def _installed_packages() -> list[str]:
    """Return the names of the `.dist-info` folders, which include each package's version."""
    return sorted(path.name for folder in site.getsitepackages() for path in Path(folder).glob("*.dist-info"))


def _file_versions(path: Path, seen: set[tuple[int, int]]) -> Iterator[tuple[str, int, int, int]]:
    """Yield each file's size and times. An edit that was undone counts too, because a worker may have loaded it."""
    try:
        stat = path.stat()
        if not S_ISDIR(stat.st_mode):
            yield str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        elif (stat.st_dev, stat.st_ino) not in seen:
            seen.add((stat.st_dev, stat.st_ino))
            for child in sorted(path.iterdir(), key=str):
                if child.name != "__pycache__" and not child.name.startswith("."):
                    yield from _file_versions(child, seen)
    except OSError:
        return
