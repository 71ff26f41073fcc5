"""What a worker was started with, as a salted hash, to tell when it needs replacing."""

import hashlib
import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR

from ...runtime.project import Project

_PACKAGE = Path(__file__).parents[2]
_WORKER_SOURCE = ("activities", "compiler", "runtime", "schemas", "workflows", "worker.py")

# A tool may read any variable, so all count but those that differ between two prompts of one user.
_VOLATILE = re.compile(
    r"""
    _ | PWD | OLDPWD | SHLVL | PS[0-4] | PROMPT_COMMAND | STARSHIP_\w+ | ATUIN_\w+ | DIRENV_\w+ | __MISE_\w+
    | TERM | TERMCAP | TERM_\w+ | COLORTERM | COLORFGBG | COLUMNS | LINES | LS_COLORS | NO_COLOR | FORCE_COLOR
    | TTY | GPG_TTY | WINDOW | WINDOWID | STY | TMUX | TMUX_\w+ | ZELLIJ\w* | VTE_VERSION | WT_SESSION | WSL_INTEROP
    | (ALACRITTY | GHOSTTY | GNOME_TERMINAL | ITERM | KITTY | KONSOLE | VSCODE | WEZTERM)_\w+
    | SSH_(CLIENT | CONNECTION | TTY) | XDG_SESSION_\w+ | SECURITYSESSIONID | XPC_\w+ | INVOCATION_ID | JOURNAL_STREAM
    | MAKEFLAGS | MAKELEVEL | MFLAGS | MAKE_TERM(OUT | ERR) | PYTEST_\w+
    | CHAINWRIGHT_EMBEDDED_ADDRESS | CHAINWRIGHT_READY_FILE
    """,
    re.VERBOSE,
)


class Fingerprint:
    """Of the project, the installation and the environment as they are now."""

    def __init__(self, project: Project) -> None:
        watched = [project.tools, project.root / "mcp.json", project.settings_file]
        watched += [_PACKAGE / name for name in _WORKER_SOURCE]
        watched += _importable(project.root)
        interpreter = (sys.prefix, sys.version, _installations())
        files = [version for path in watched for version in _versions(path, set())]
        variables = sorted(item for item in os.environ.items() if not _VOLATILE.fullmatch(item[0]))
        self._facts = ascii((interpreter, files, variables)).encode()

    def stamp(self) -> str:
        return self._salted(os.urandom(16).hex())

    def matches(self, stamp: str) -> bool:
        return stamp == self._salted(stamp.partition(":")[0])

    def _salted(self, salt: str) -> str:
        return f"{salt}:{hashlib.sha256(salt.encode() + self._facts).hexdigest()}"


def _importable(root: Path) -> list[Path]:
    """The project's own modules, which a tool may import. Only a package is searched in depth: data can be large."""
    packages = [marker.parent for marker in root.glob("*/__init__.py")]
    return sorted(
        {
            *root.glob("[!.]*.py"),
            *root.glob("[!.]*/[!.]*.py"),
            *(file for each in packages for file in each.rglob("*.py")),
        }
    )


def _installations() -> list[str]:
    """The installed packages, whose folders are named with their versions."""
    return sorted(path.name for folder in site.getsitepackages() for path in Path(folder).glob("*.dist-info"))


def _versions(path: Path, seen: set[tuple[int, int]]) -> Iterator[tuple[str, int, int, int]]:
    """Times rather than contents: an edit that was undone counts too, since a worker may have loaded it."""
    try:
        stat = path.stat()
        if not S_ISDIR(stat.st_mode):
            yield str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        elif (stat.st_dev, stat.st_ino) not in seen:
            seen.add((stat.st_dev, stat.st_ino))
            for child in sorted(path.iterdir(), key=str):
                if child.name != "__pycache__" and not child.name.startswith("."):
                    yield from _versions(child, seen)
    except OSError:
        return
