"""The files that are not a model's to read, and those that are not its to change.

A file is known by its name in every spelling that some file system takes for the same, by where a link of that name
leads, and by its inode.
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

_PRIVATE = frozenset(
    {".chainwright", ".git", ".git-credentials", ".ssh", ".aws", ".gnupg", ".netrc", ".npmrc", ".pypirc"}
    | {"mcp.json", ".mcp.json"}
)
_ENV_FILE = re.compile(r".*\.env|\.*env\.sw.|#?\.env(?:rc)?(?![a-z]).*", re.DOTALL)
_ENV_SAMPLE = re.compile(r"\.env\.(?:example|sample|template)")
_MARKERS = ("chainwright.toml", ".kerf")
_FIXED = frozenset({*_MARKERS, "kerf.toml", ".hg", ".svn", ".venv", "site-packages", "__pycache__"})
_CODE = ("tools", "adapters")
_FIXED_IN_A_PROJECT = (*_CODE, "workflows", "schemas", "policy.json")
_HARMLESS_DOT_FILES = frozenset({".gitignore", ".gitkeep", ".dockerignore", ".editorconfig"})
_KERNEL = ("/proc", "/sys", "/dev/fd")
_IMPORT = re.compile(r"\bfrom[ \t]+(\w+)[\w.]*[ \t]+import\b|\bimport[ \t]+([\w., \t]+)")
_JSON_TEXT = re.compile(r'"([^"\n]{1,1000})"')
_KEY_FILE_VARIABLE = re.compile(
    r"CREDENTIALS$|^KUBECONFIG$|^(AWS|TEMPORAL)_CONFIG_FILE$|(KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL)S?_?(FILE|PATH)$"
)
_MODULE_SUFFIXES = (".py", ".pyc", ".so")

Parts = tuple[str, ...]


@lru_cache(maxsize=4096)
def folded(text: str) -> str:
    """Without what some file system ignores: case, Unicode form and invisible characters."""
    visible = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).upper().casefold())


def _name(part: str) -> str:
    # Windows drives drop final dots and spaces, and take what follows a colon for a stream of the same file.
    return folded(part).partition(":")[0].rstrip(". ")


def _parts(path: Path) -> Parts:
    return tuple(map(_name, path.parts))


def real(path: Path) -> Path:
    """Unlike `resolve`, this takes a loop of links for a path that does not exist."""
    return Path(os.path.realpath(path))


class _Places:
    """Some files and folders, whether or not they exist."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._parts: set[Parts] = set()
        self._inodes: set[tuple[int, int]] = set()
        for path in paths:
            self._parts |= {_parts(path), _parts(real(path))}
            with suppress(OSError, ValueError):
                status = path.stat()
                self._inodes.add((status.st_dev, status.st_ino))

    def hold(self, path: Path) -> bool:
        parts = _parts(path)
        return any(parts[:length] in self._parts for length in range(1, len(parts) + 1))

    def include(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._inodes


@dataclass
class ProtectedPaths:
    """As the project is now. Paths are absolute."""

    project: Path
    store: Path | None
    configured: tuple[Path, ...]
    """The files that the settings name."""

    def is_private(self, path: Path) -> bool:
        return any(map(_is_private, self._names(path))) or self.private.hold(path)

    def is_fixed(self, path: Path, root: Path) -> bool:
        if not _FIXED.isdisjoint(self._names(path)) or self.fixed.hold(path):
            return True
        # Editors, shells, hooks and CI run what they find in hidden files, under more names than a list could keep.
        below = [folded(part) for part in path.relative_to(root).parts]
        if any(name.startswith(".") and name not in _HARMLESS_DOT_FILES for name in below):
            return True
        return any(
            _name(each.name) in _FIXED_IN_A_PROJECT and any(os.path.lexists(each.parent / mark) for mark in _MARKERS)
            for each in (path, *path.parents)
        )

    def may_be_imported(self, path: Path) -> bool:
        return _name(path.name).endswith(_MODULE_SUFFIXES) and any(each.may_import(path) for each in self._programs())

    @cached_property
    def private(self) -> _Places:
        own = [self.project / name for name in (*_PRIVATE, ".env")]
        with suppress(OSError):
            own += [path for path in self.project.iterdir() if _is_private(_name(path.name))]
        own += [self.project / file for name, file in os.environ.items() if _names_key_file(name, self.project / file)]
        return _Places([*own, *map(Path, _KERNEL), *([self.store] if self.store else [])])

    @cached_property
    def fixed(self) -> _Places:
        own = [self.project / name for name in (*_FIXED, *_FIXED_IN_A_PROJECT)]
        linked = [path for name in _FIXED_IN_A_PROJECT for path in _below(self.project / name) if path.is_symlink()]
        installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib", "scripts")]
        ours = Path(__file__).parents[3]
        installed += [Path(sys.prefix), ours / "worker.py", *(file.parent for file in ours.glob("*/__init__.py"))]
        elsewhere = [path for path in installed if not self.project.is_relative_to(real(path))]
        return _Places([*own, *linked, *elsewhere, *self.configured, *(file for _, file in self._server_files)])

    def _names(self, path: Path) -> Parts:
        """What the folders above the project are called does not count against it."""
        return _parts(path.relative_to(self.project) if path.is_relative_to(self.project) else path)

    @cached_property
    def _server_files(self) -> list[tuple[Path, Path]]:
        """The scripts and packages that `mcp.json` starts, each after the folder in which it looks for modules.

        The file is not parsed, so that they are safe while it has a mistake too.
        """
        written = _JSON_TEXT.findall(_text_of(self.project / "mcp.json"))
        variables = with_editor_variables(self.project, os.environ)
        for text in written.copy():
            with suppress(UnsetVariableError):
                written += [expand_variables(text, variables)] if has_reference(text) else []
        texts = {os.path.expanduser(text) for text in written}  # noqa: PTH111 - unlike Path's, none of these raises
        # Any folder may be a `cwd`, or what `uv --directory` is given.
        folders = {real(self.project / text) for text in (".", *texts) if os.path.isdir(self.project / text)}  # noqa: PTH112
        named = [folder / text for folder in folders for text in texts]
        found = [(real(file).parent, file) for file in named if os.path.isfile(file)]  # noqa: PTH113
        modules = [text.replace(".", "/") for flag, text in itertools.pairwise(written) if flag == "-m"]
        for folder, module in itertools.product(folders, modules):
            for name, mark in ((f"{module}.py", ""), (module, "__main__.py")):
                if os.path.isfile(folder / name / mark):  # noqa: PTH113
                    found.append((folder, folder / name))
        return found

    def _programs(self) -> Iterator["_Program"]:
        """Tools and adapters have the project's root on their `sys.path`, and an editable install adds its own."""
        code = [self.project / name for name in _CODE]
        if any(each.suffix == ".py" for folder in code for each in _below(folder)):
            installed = [path for path in map(real, map(Path, sys.path)) if path.is_relative_to(self.project)]
            yield _Program(code, [self.project, *(path for path in installed if "site-packages" not in path.parts)])
        for folder, file in self._server_files:
            if file.suffix == ".py" or file.is_dir():
                yield _Program([file], [folder])


@dataclass(frozen=True)
class _Program:
    """Python code that the worker runs."""

    code: list[Path]
    folders: list[Path]
    """Where it looks for modules. It looks in the first before it looks among the libraries."""

    def may_import(self, path: Path) -> bool:
        for folder in self.folders:
            if path.is_relative_to(folder) and (names := _parts(path.relative_to(folder))):
                # Libraries try optional modules, such as `simplejson`, and would find a new one of any name here.
                is_top_level = len(names) == 1 or (len(names) == 2 and names[1].startswith("__init__."))
                is_new = is_top_level and folder == self.folders[0] and not os.path.lexists(path)
                if is_new or names[0].partition(".")[0] in self._modules():
                    return True
        return False

    def _modules(self) -> set[str]:
        """The top-level names that the code imports, and that those modules import in turn."""
        waiting = [*self.code]
        seen: set[str] = set()
        while waiting:
            place = waiting.pop()
            for file in (place.with_suffix(".py"), *(each for each in _below(place) if each.suffix == ".py")):
                found = _modules_in(_text_of(file)) - seen
                seen |= found
                waiting += [folder / name for folder in self.folders for name in found]
        return set(map(folded, seen))


def _names_key_file(variable: str, path: Path) -> bool:
    return bool(_KEY_FILE_VARIABLE.search(variable)) and os.path.isfile(path)  # noqa: PTH113


def _is_private(name: str) -> bool:
    return name in _PRIVATE or bool(_ENV_FILE.fullmatch(name) and not _ENV_SAMPLE.fullmatch(name))


def _below(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*folders, *files))


def _text_of(file: Path) -> str:
    with suppress(OSError, NotTextError):
        if file.is_file() and file.stat().st_size <= limits.DEFINITION_BYTES:
            return source_text(file.read_bytes())
    return ""


def _modules_in(source: str) -> set[str]:
    listed = (item for package, modules in _IMPORT.findall(source) for item in (package or modules).split(","))
    return {name[0] for item in listed if (name := re.match(r"\w+", item.strip()))}
