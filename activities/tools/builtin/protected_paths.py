"""The paths that the file tools must not read (private) or must not change (read-only).

Private files hold secrets or the engine's state. Read-only files would let a model change its own policy or run code. A
file is recognised by every name that some file system treats as the same, by the target of a link with that name, and
by its inode.
"""

import itertools
import os
import re
import sys
import sysconfig
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from ....runtime.variables import UnsetVariableError, expand_variables, has_reference
from ....schemas import limits
from ....schemas.text import NotTextError
from ..mcp.config import with_editor_variables
from ..python.loader import source_text

_PRIVATE_NAMES = frozenset(
    {".chainwright", ".git", ".git-credentials", ".ssh", ".aws", ".gnupg", ".netrc", ".npmrc", ".pypirc"}
    | {"mcp.json", ".mcp.json"}
)
_ENV_FILE = re.compile(r".*\.env|\.*env\.sw.|#?\.env(?:rc)?(?![a-z]).*", re.DOTALL)
_ENV_SAMPLE = re.compile(r"\.env\.(?:example|sample|template)")
_PROJECT_MARKERS = ("chainwright.toml", ".kerf")
_READ_ONLY_NAMES = frozenset({*_PROJECT_MARKERS, "kerf.toml", ".hg", ".svn", ".venv", "site-packages", "__pycache__"})
_CODE_FOLDERS = ("tools", "adapters")
_READ_ONLY_IN_PROJECT = (*_CODE_FOLDERS, "workflows", "schemas", "policy.json")
_HARMLESS_DOT_FILES = frozenset({".gitignore", ".gitkeep", ".dockerignore", ".editorconfig"})
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")
_IMPORT = re.compile(r"\bfrom[ \t]+(\w+)[\w.]*[ \t]+import\b|\bimport[ \t]+([\w., \t]+)")
_JSON_STRING = re.compile(r'"([^"\n]{1,1000})"')
_KEY_FILE_VARIABLE = re.compile(
    r"CREDENTIALS$|^KUBECONFIG$|^(AWS|TEMPORAL)_CONFIG_FILE$|(KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL)S?_?(FILE|PATH)$"
)
_MODULE_SUFFIXES = (".py", ".pyc", ".so")
_PACKAGE_ROOT = Path(__file__).parents[3]
"""The `chainwright` package. This depends on where this file is, so a test checks it."""

_Parts = tuple[str, ...]


@lru_cache(maxsize=4096)
def fold_name(text: str) -> str:
    """Remove the differences that some file system ignores: case, Unicode form and invisible characters."""
    visible = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).upper().casefold())


def _canonical_name(part: str) -> str:
    # Windows file systems drop trailing dots and spaces, and treat `name:stream` as part of the file `name`.
    return fold_name(part).partition(":")[0].rstrip(". ")


def _canonical_parts(path: Path) -> _Parts:
    return tuple(map(_canonical_name, path.parts))


def real_path(path: Path) -> Path:
    """Resolve links. Unlike `Path.resolve`, treat a loop of links as a path that does not exist."""
    return Path(os.path.realpath(path))


def expand_home(path: str) -> str:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave it as it is if there is no such user."""
    return os.path.expanduser(path)  # noqa: PTH111


class _PathSet:
    """A set of files and folders, which need not exist."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: set[_Parts] = set()
        self._inodes: set[tuple[int, int]] = set()
        for path in paths:
            self._paths |= {_canonical_parts(path), _canonical_parts(real_path(path))}
            with suppress(OSError, ValueError):
                status = path.stat()
                self._inodes.add((status.st_dev, status.st_ino))

    def covers(self, path: Path) -> bool:
        """Return whether the path is in the set, or below a folder that is."""
        parts = _canonical_parts(path)
        return any(parts[:length] in self._paths for length in range(1, len(parts) + 1))

    def has_inode(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._inodes


@dataclass
class ProtectedPaths:
    """The protected paths of one project. All paths are absolute.

    Results are cached, so create one for each tool call.
    """

    project: Path
    store: Path | None
    configured: tuple[Path, ...]
    """Other read-only files, which the settings name."""

    def is_private(self, path: Path) -> bool:
        """Return whether the path may be neither read nor changed."""
        return any(map(_is_private_name, self._names(path))) or self.private.covers(path)

    def is_read_only(self, path: Path, root: Path) -> bool:
        """Return whether a path below the tools' root folder `root` may not be changed or created."""
        if not _READ_ONLY_NAMES.isdisjoint(self._names(path)) or self.read_only.covers(path):
            return True
        # Editors, shells, hooks and CI execute hidden files, under too many names to list.
        below = [fold_name(part) for part in path.relative_to(root).parts]
        if any(name.startswith(".") and name not in _HARMLESS_DOT_FILES for name in below):
            return True
        return any(
            _canonical_name(each.name) in _READ_ONLY_IN_PROJECT
            and any(os.path.lexists(each.parent / marker) for marker in _PROJECT_MARKERS)
            for each in (path, *path.parents)
        )

    def may_be_imported(self, path: Path) -> bool:
        """Return whether a tool, an adapter or an MCP server might import a Python module at this path."""
        return _canonical_name(path.name).endswith(_MODULE_SUFFIXES) and any(
            each.may_import(path) for each in self._programs()
        )

    @cached_property
    def private(self) -> _PathSet:
        paths = [self.project / name for name in (*_PRIVATE_NAMES, ".env")]
        with suppress(OSError):
            paths += [path for path in self.project.iterdir() if _is_private_name(_canonical_name(path.name))]
        paths += [
            self.project / file for name, file in os.environ.items() if _names_key_file(name, self.project / file)
        ]
        return _PathSet([*paths, *map(Path, _KERNEL_FOLDERS), *([self.store] if self.store else [])])

    @cached_property
    def read_only(self) -> _PathSet:
        paths = [self.project / name for name in (*_READ_ONLY_NAMES, *_READ_ONLY_IN_PROJECT)]
        linked = [
            path for name in _READ_ONLY_IN_PROJECT for path in _descendants(self.project / name) if path.is_symlink()
        ]
        installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib", "scripts")]
        installed += [Path(sys.prefix), _PACKAGE_ROOT / "worker.py"]
        installed += [file.parent for file in _PACKAGE_ROOT.glob("*/__init__.py")]
        outside_project = [path for path in installed if not self.project.is_relative_to(real_path(path))]
        return _PathSet(
            [*paths, *linked, *outside_project, *self.configured, *(file for _, file in self._server_files)]
        )

    def _names(self, path: Path) -> _Parts:
        """Return the path's canonical names, without those of the folders above the project."""
        return _canonical_parts(path.relative_to(self.project) if path.is_relative_to(self.project) else path)

    @cached_property
    def _server_files(self) -> list[tuple[Path, Path]]:
        """Return each script or package that `mcp.json` starts, as (its module search folder, its path).

        The file is scanned for strings instead of parsed, so that they stay protected while it has a syntax error.
        """
        strings = _JSON_STRING.findall(_read_source(self.project / "mcp.json"))
        variables = with_editor_variables(self.project, os.environ)
        for text in strings.copy():
            with suppress(UnsetVariableError):
                strings += [expand_variables(text, variables)] if has_reference(text) else []
        texts = set(map(expand_home, strings))
        # `os.path`'s tests are used because, unlike `Path`'s, they never raise.
        # Any string that names a folder may be a server's `cwd`, or the argument of `uv --directory`.
        folders = {real_path(self.project / text) for text in (".", *texts) if os.path.isdir(self.project / text)}  # noqa: PTH112
        named = [folder / text for folder in folders for text in texts]
        found = [(real_path(file).parent, file) for file in named if os.path.isfile(file)]  # noqa: PTH113
        modules = [text.replace(".", "/") for flag, text in itertools.pairwise(strings) if flag == "-m"]
        for folder, module in itertools.product(folders, modules):
            for name, marker in ((f"{module}.py", ""), (module, "__main__.py")):
                if os.path.isfile(folder / name / marker):  # noqa: PTH113
                    found.append((folder, folder / name))
        return found

    def _programs(self) -> Iterator["_PythonProgram"]:
        """Yield the Python programs that the worker runs.

        Tools and adapters have the project's root on their `sys.path`, and an editable install adds its own folder.
        """
        code = [self.project / name for name in _CODE_FOLDERS]
        if any(each.suffix == ".py" for folder in code for each in _descendants(folder)):
            installed = [path for path in map(real_path, map(Path, sys.path)) if path.is_relative_to(self.project)]
            yield _PythonProgram(
                code, [self.project, *(path for path in installed if "site-packages" not in path.parts)]
            )
        for folder, file in self._server_files:
            if file.suffix == ".py" or file.is_dir():
                yield _PythonProgram([file], [folder])


@dataclass(frozen=True)
class _PythonProgram:
    """Python files or folders that the worker runs."""

    code: list[Path]
    folders: list[Path]
    """Where it looks for modules. The first comes before the installed libraries on its `sys.path`."""

    def may_import(self, path: Path) -> bool:
        for folder in self.folders:
            if path.is_relative_to(folder) and (names := _canonical_parts(path.relative_to(folder))):
                # Libraries try to import optional modules such as `simplejson`, so any new top-level name could run.
                is_top_level = len(names) == 1 or (len(names) == 2 and names[1].startswith("__init__."))
                is_new = is_top_level and folder == self.folders[0] and not os.path.lexists(path)
                if is_new or names[0].partition(".")[0] in self._imported_modules():
                    return True
        return False

    def _imported_modules(self) -> set[str]:
        """Return the top-level names that the code imports, directly or through the project's other modules."""
        pending = [*self.code]
        seen: set[str] = set()
        while pending:
            location = pending.pop()
            for file in (
                location.with_suffix(".py"),
                *(each for each in _descendants(location) if each.suffix == ".py"),
            ):
                found = _imported_names(_read_source(file)) - seen
                seen |= found
                pending += [folder / name for folder in self.folders for name in found]
        return set(map(fold_name, seen))


def _names_key_file(variable: str, path: Path) -> bool:
    return bool(_KEY_FILE_VARIABLE.search(variable)) and os.path.isfile(path)  # noqa: PTH113


def _is_private_name(name: str) -> bool:
    return name in _PRIVATE_NAMES or bool(_ENV_FILE.fullmatch(name) and not _ENV_SAMPLE.fullmatch(name))


def _descendants(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*folders, *files))


def _read_source(file: Path) -> str:
    """Return the text of a file, or "" if it cannot be read."""
    with suppress(OSError, NotTextError):
        if file.is_file() and file.stat().st_size <= limits.DEFINITION_BYTES:
            return source_text(file.read_bytes())
    return ""


def _imported_names(source: str) -> set[str]:
    listed = (item for package, modules in _IMPORT.findall(source) for item in (package or modules).split(","))
    return {name[0] for item in listed if (name := re.match(r"\w+", item.strip()))}
