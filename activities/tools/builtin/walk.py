"""The entries below a folder that a listing or a search may show, in the order of their names."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ....schemas import limits
from ....schemas.text import valid_unicode
from ..errors import ToolError
from .contents import bytes_of, text_or_none
from .file_access import CheckedPath, FileRoot

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_SKIPPED = ".git,node_modules,.venv,__pycache__,.next,dist,.cache,vendor,target,.idea,.vscode"
_IGNORE_FILE_BYTES = 64 * limits.KIB

_Ignores = tuple[tuple[Path, "GitIgnoreSpec"], ...]


@dataclass(frozen=True)
class Entry:
    place: CheckedPath
    within: str
    """Its path from where the walk began."""
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


class Walk:
    """A link is shown if it leads to what may be read, and is never entered."""

    def __init__(self, root: FileRoot, start: CheckedPath, depth: int) -> None:
        self._root, self._start, self._depth = root, start, depth
        self._skipped = set(root.keys.words("_skip_dir_names", _SKIPPED))
        self._ignoring = root.keys.flag("_use_gitignore", True)
        self._most = root.keys.limit("_max_list_scan", limits.WALK_ENTRIES, 10 * limits.WALK_ENTRIES)
        self._room = self._most
        self.too_deep = False

    @property
    def gave_up(self) -> str | None:
        return f"Stopped after {self._most:,} entries; name a folder further down." if self._room < 0 else None

    def __iter__(self) -> Iterator[Entry]:
        with self._root.opened(self._start) as folder:
            if not stat.S_ISDIR(os.fstat(folder).st_mode):
                raise ToolError(f'"{self._start.shown}" is a file, not a folder')
            yield from self._inside(folder, self._start, "", self._ignores_above())

    def _inside(self, folder: int, place: CheckedPath, prefix: str, ignores: _Ignores) -> Iterator[Entry]:
        ignores += self._ignore_file(place.real)
        with os.scandir(folder) as found:
            names = sorted(each.name for each in islice(found, self._most + 1))
        for name in names:
            self._room -= 1
            if self._room < 0:
                return
            # An entry may vanish, or be closed to us, and the rest is still worth showing.
            with suppress(OSError, ToolError):
                yield from self._entry(folder, place, prefix, name, ignores)

    def _entry(self, folder: int, parent: CheckedPath, prefix: str, name: str, ignores: _Ignores) -> Iterator[Entry]:
        path, shown = parent.real / name, valid_unicode(str(PurePosixPath(parent.shown, name)))
        place, status = CheckedPath(shown, path), os.stat(name, dir_fd=folder, follow_symlinks=False)
        if linked := stat.S_ISLNK(status.st_mode):
            place = self._root.place(shown)
            with self._root.opened(place) as target:
                status = os.fstat(target)
        entry = Entry(place, prefix + valid_unicode(name), status)
        if self._root.bars(path, status) or (entry.is_folder and name in self._skipped):
            return
        if _is_ignored(path, entry.is_folder, ignores):
            return
        yield entry
        if entry.is_folder and not linked:
            if entry.within.count("/") + 1 >= self._depth:
                self.too_deep = True
                return
            with self._root.opened_in(folder, place) as inner:
                yield from self._inside(inner, place, f"{entry.within}/", ignores)

    def _ignores_above(self) -> _Ignores:
        ignores: _Ignores = ()
        for folder in reversed(self._start.real.parents):
            if folder.is_relative_to(self._root.folder):
                ignores += self._ignore_file(folder)
        # Whoever names an ignored folder wants to see what is in it.
        asked_for = (each for each in (self._start.real, *self._start.real.parents) if each != self._root.folder)
        return () if any(_is_ignored(each, True, ignores) for each in asked_for) else ignores

    def _ignore_file(self, folder: Path) -> _Ignores:
        place = CheckedPath(".gitignore", folder / ".gitignore")
        if self._ignoring and os.path.lexists(place.real):
            with suppress(ToolError), self._root.opened(place) as descriptor:
                if (patterns := _compiled(bytes_of(descriptor, place, _IGNORE_FILE_BYTES))) is not None:
                    return ((folder, patterns),)
        return ()


@lru_cache(maxsize=64)
def _compiled(ignore_file: bytes) -> "GitIgnoreSpec | None":
    """None if it is too complex, which only makes a listing longer."""
    import re2
    from pathspec import GitIgnoreSpec

    with suppress(re2.error):
        # With RE2, since a model may have written the patterns.
        return GitIgnoreSpec.from_lines(
            filter(_is_pattern, (text_or_none(ignore_file) or "").splitlines()), backend="re2"
        )
    return None


def _is_pattern(line: str) -> bool:
    """Git skips a line that it cannot read."""
    import re2
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    options = re2.Options()
    options.log_errors = False
    try:
        expression, _ = GitIgnoreSpecPattern.pattern_to_regex(line)
        return bool(expression and GitIgnoreSpecPattern(line) and re2.compile(expression, options))
    except Exception:
        return False


def _is_ignored(path: Path, is_folder: bool, ignores: _Ignores) -> bool:
    for folder, patterns in reversed(ignores):
        if folder != path and path.is_relative_to(folder):
            verdict = patterns.check_file(valid_unicode(str(path.relative_to(folder))) + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False
