"""The tools of `native-fs-browse`. A model reads their docstrings as the tools' descriptions.

pathspec is imported on first use, because it is slow to load and only a `.gitignore` file needs it.
"""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import re2

from ....compiler.policy.patterns import GlobError, check_glob, glob_matches
from ....schemas import limits
from ....schemas.text import valid_unicode
from ..errors import ToolError
from .file_access import (
    CheckedPath,
    FileRoot,
    FileTooLargeError,
    decode_file,
    decode_or_none,
    lines_within,
    read_bytes,
    split_lines,
)
from .files import FileContext

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_MAX_DEPTH = 64
_MAX_RESULTS = 500_000
_LINE_CHARS = 500
_SNIFFED_BYTES = 512

_LINE_ONLY_SYNTAX = re.compile(r"\\[Az]|\(\?\w*-")
"""A pattern with this syntax can match a single line and yet not match the whole text."""
_SKIPPED_FOLDERS = ".git,node_modules,.venv,__pycache__,.next,dist,.cache,vendor,target,.idea,.vscode"
_IGNORE_FILE_BYTES = 64 * limits.KIB

_IgnoreRules = tuple[tuple[Path, "GitIgnoreSpec"], ...]


@dataclass(frozen=True)
class _DirEntry:
    """A file or folder found by a walk."""

    checked: CheckedPath
    relative: str
    """The path from the folder where the walk started."""
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


class _DirWalk:
    """Iterates in name order over the entries below a folder that the tools may show.

    A link is shown if its target may be read, but the walk never descends through one.
    """

    def __init__(self, root: FileRoot, start: CheckedPath, depth: int) -> None:
        self._root, self._start, self._depth = root, start, depth
        self._skipped = set(root.options.values("_skip_dir_names", _SKIPPED_FOLDERS))
        self._use_gitignore = root.options.flag("_use_gitignore", True)
        self._max_entries = root.options.limit("_max_list_scan", limits.WALK_ENTRIES, 10 * limits.WALK_ENTRIES)
        self._remaining = self._max_entries
        self.too_deep = False

    @property
    def limit_note(self) -> str | None:
        """Return a note for the result if the walk stopped at `_max_list_scan`."""
        if self._remaining >= 0:
            return None
        return f"Stopped after {self._max_entries:,} entries; name a folder further down."

    def __iter__(self) -> Iterator[_DirEntry]:
        with self._root.open_path(self._start) as folder:
            if not stat.S_ISDIR(os.fstat(folder).st_mode):
                raise ToolError(f'"{self._start.display}" is a file, not a folder')
            yield from self._walk_folder(folder, self._start, "", self._ignores_above())

    def _walk_folder(
        self, folder: int, checked: CheckedPath, prefix: str, ignores: _IgnoreRules
    ) -> Iterator[_DirEntry]:
        ignores += self._ignore_file(checked.real)
        with os.scandir(folder) as found:
            names = sorted(each.name for each in islice(found, self._max_entries + 1))
        for name in names:
            self._remaining -= 1
            if self._remaining < 0:
                return
            # Skip an entry that has vanished or cannot be read. The others are still worth showing.
            with suppress(OSError, ToolError):
                yield from self._walk_entry(folder, checked, prefix, name, ignores)

    def _walk_entry(
        self, folder: int, parent: CheckedPath, prefix: str, name: str, ignores: _IgnoreRules
    ) -> Iterator[_DirEntry]:
        """Yield one entry unless it is hidden, and then the entries below it."""
        path, display = parent.real / name, valid_unicode(str(PurePosixPath(parent.display, name)))
        checked, status = CheckedPath(display, path), os.stat(name, dir_fd=folder, follow_symlinks=False)
        if linked := stat.S_ISLNK(status.st_mode):
            checked = self._root.check_path(display)
            with self._root.open_path(checked) as target:
                status = os.fstat(target)
        entry = _DirEntry(checked, prefix + valid_unicode(name), status)
        if self._root.why_unreadable(path, status) or (entry.is_folder and name in self._skipped):
            return
        if _is_ignored(path, entry.is_folder, ignores):
            return
        yield entry
        if entry.is_folder and not linked:
            if entry.relative.count("/") + 1 >= self._depth:
                self.too_deep = True
                return
            with self._root.open_in(folder, checked) as inner:
                yield from self._walk_folder(inner, checked, f"{entry.relative}/", ignores)

    def _ignores_above(self) -> _IgnoreRules:
        """Return the rules of the `.gitignore` files between the root and the start of the walk."""
        ignores: _IgnoreRules = ()
        for folder in reversed(self._start.real.parents):
            if folder.is_relative_to(self._root.folder):
                ignores += self._ignore_file(folder)
        # If the caller names an ignored folder, show what is in it.
        named = (each for each in (self._start.real, *self._start.real.parents) if each != self._root.folder)
        return () if any(_is_ignored(each, True, ignores) for each in named) else ignores

    def _ignore_file(self, folder: Path) -> _IgnoreRules:
        checked = CheckedPath(".gitignore", folder / ".gitignore")
        if self._use_gitignore and os.path.lexists(checked.real):
            with suppress(ToolError), self._root.open_path(checked) as descriptor:
                if (patterns := _compile_gitignore(read_bytes(descriptor, checked, _IGNORE_FILE_BYTES))) is not None:
                    return ((folder, patterns),)
        return ()


class _Matcher(NamedTuple):
    """A compiled `grep` pattern."""

    find: Callable[[str], int]
    """Returns the position of the pattern in a line, or -1."""
    may_match: Callable[[str], bool]
    """Tests a whole file. Most files have no match, and this is many times faster than searching each line."""


def list_dir(ctx: FileContext, path: str = ".", recursive: bool = False, max_depth: int = 3, offset: int = 0) -> str:
    """List a folder, or with recursive the tree below it. Folders end in "/". What git ignores is left out."""
    root, offset = ctx.root, max(offset, 0)
    depth = min(max_depth, root.options.limit("_max_list_depth", 6, _MAX_DEPTH)) if recursive else 1
    extensions = tuple(f".{each.lstrip('*.').lower()}" for each in root.options.values("_list_extensions"))
    walk = _DirWalk(root, root.check_path(path), depth)
    entries = (each for each in walk if each.is_folder or not extensions or each.relative.lower().endswith(extensions))
    lines, cut = _take_lines(
        map(_format_entry, islice(entries, min(offset, _MAX_RESULTS), None)), root.max_output_bytes
    )
    return _with_notes(lines, f"There is more; continue with offset {offset + len(lines)}." if cut else walk.limit_note)


def grep(
    ctx: FileContext, pattern: str, path: str = ".", regex: bool = False, start_line: int = 1, end_line: int = 0
) -> str:
    """Find the lines that contain literal text, or with regex an RE2 expression, in a file or below a folder.

    Gives "line: text", or "path:line: text" for a folder. start_line and end_line apply to one file.
    """
    root, matcher = ctx.root, _compile_matcher(pattern, regex)
    checked = root.check_path(path)
    walk = _DirWalk(root, checked, _find_depth(root))
    large: list[str] = []
    with root.open_path(checked) as descriptor:
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            matches = _matching_lines_below(root, walk, matcher, large)
        else:
            matches = _matching_lines(
                decode_file(read_bytes(descriptor, checked, limits.VALUE_BYTES), checked), matcher, start_line, end_line
            )
    lines, cut = _take_lines(matches, root.max_output_bytes, root.options.limit("_max_grep_matches", 500, _MAX_RESULTS))
    return _with_notes(
        lines,
        "There are more matches; narrow the pattern or the path." if cut else _incomplete_note(walk),
        f'{len(large)} large files were not searched, such as "{large[0]}"; name one as the path.' if large else None,
    )


def find_files(ctx: FileContext, pattern: str, path: str = ".") -> dict[str, Any]:
    """Find files below a folder by a glob: "*.py" matches names at any depth, and "src/**/*.py" matches paths."""
    root = ctx.root
    try:
        check_glob(pattern)
    except GlobError as error:
        raise ToolError(f"pattern is not a glob: {error}") from None
    walk = _DirWalk(root, root.check_path(path), _find_depth(root))

    def matches_glob(entry: _DirEntry) -> bool:
        candidates = (
            (entry.relative, entry.checked.display) if "/" in pattern else (posixpath.basename(entry.relative),)
        )
        return not entry.is_folder and any(glob_matches(pattern, each) for each in candidates)

    limit = root.options.limit("_max_find_results", 200, _MAX_RESULTS)
    paths, cut = _take_lines(
        (entry.checked.display for entry in walk if matches_glob(entry)), root.max_output_bytes, limit
    )
    note = "There are more files; narrow the pattern or the path." if cut else _incomplete_note(walk)
    return {"matches": paths, "count": len(paths), "truncated": bool(note), **({"note": note} if note else {})}


def stat_file(ctx: FileContext, path: str) -> dict[str, Any]:
    """The size, time, mode and kind of a file or a folder."""
    checked = ctx.root.check_path(path)
    with ctx.root.open_path(checked) as descriptor:
        status = os.fstat(descriptor)
        is_folder = stat.S_ISDIR(status.st_mode)
        head = b"" if is_folder else os.read(descriptor, _SNIFFED_BYTES)
    return {
        "name": posixpath.basename(checked.display),
        "size": status.st_size,
        "sizeHuman": _format_size(status.st_size),
        "modTime": f"{datetime.fromtimestamp(status.st_mtime, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "isDir": is_folder,
        "mode": stat.filemode(status.st_mode),
        "executable": bool(status.st_mode & 0o111),
        # The sample may end inside a character, so a decoding failure counts only together with a NUL.
        "binary": b"\0" in head and decode_or_none(head) is None,
    }


def count_stats(ctx: FileContext, path: str) -> str:
    """Count the lines, words and bytes of a text file."""
    checked = ctx.root.check_path(path)
    with ctx.root.open_path(checked) as descriptor:
        raw = read_bytes(descriptor, checked, limits.VALUE_BYTES)
    lines = split_lines(decode_file(raw, checked))
    return f"Lines: {len(lines)}, Words: {sum(len(line.split()) for line in lines)}, Bytes: {len(raw)}"


def _compile_matcher(pattern: str, regex: bool) -> _Matcher:
    if not pattern:
        raise ToolError("pattern is empty; give the text to find")
    if not regex:
        return _Matcher(lambda line: line.find(pattern), lambda text: pattern in text)
    try:
        in_line, in_text = _compile_re2(pattern), _compile_re2(f"(?m){pattern}".encode())
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ToolError(f"pattern is not an RE2 expression: {reason}") from None

    def may_match(text: str) -> bool:
        lines = text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return bool(_LINE_ONLY_SYNTAX.search(pattern) or in_text.search(lines))

    return _Matcher(lambda line: found.start() if (found := in_line.search(line)) else -1, may_match)


def _compile_re2(pattern: str | bytes) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return re2.compile(pattern, options)


def _matching_lines(text: str, matcher: _Matcher, first: int = 1, last: int = 0) -> Iterator[str]:
    """Yield "number: text" for each matching line, with a long line cut to the part around the match."""
    if not matcher.may_match(text):
        return
    first = max(first, 1)
    for number, ended in enumerate(split_lines(text)[first - 1 : last if last > 0 else None], first):
        line = ended.rstrip("\r\n")
        if (position := matcher.find(line)) >= 0:
            start = max(position - _LINE_CHARS // 5, 0) if len(line) > _LINE_CHARS else 0
            end = start + _LINE_CHARS
            yield f"{number}: {'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"


def _matching_lines_below(root: FileRoot, walk: _DirWalk, matcher: _Matcher, large: list[str]) -> Iterator[str]:
    """Yield the matches in every file of the walk. Append the files that are too large to search to `large`."""
    for entry in walk:
        if not stat.S_ISREG(entry.status.st_mode):
            continue
        try:
            with root.open_path(entry.checked) as descriptor:
                text = decode_or_none(read_bytes(descriptor, entry.checked, root.max_read_bytes))
        except FileTooLargeError:
            large.append(entry.checked.display)
        except ToolError:
            continue
        else:
            yield from (f"{entry.checked.display}:{match}" for match in _matching_lines(text or "", matcher))


def _find_depth(root: FileRoot) -> int:
    return root.options.limit("_max_find_depth", 24, _MAX_DEPTH)


def _incomplete_note(walk: _DirWalk) -> str | None:
    return walk.limit_note or ("Deeper folders were not searched; name one as the path." if walk.too_deep else None)


def _take_lines(lines: Iterable[str], max_bytes: int, limit: int = _MAX_RESULTS) -> tuple[list[str], bool]:
    """Return as many lines as fit both limits, and whether any were left over."""
    taken = 0

    def counted() -> Iterator[str]:
        nonlocal taken
        for line in islice(lines, limit + 1):
            taken += 1
            yield f"{line}\n"

    kept = [line[:-1] for line in lines_within(counted(), max_bytes)[:limit]]
    return kept, taken > len(kept)


def _with_notes(lines: list[str], *notes: str | None) -> str:
    return "\n".join((*lines, *(f"[{note}]" for note in notes if note)))


def _format_entry(entry: _DirEntry) -> str:
    if entry.is_folder:
        return f"{entry.relative}/"
    size = f" ({_format_size(entry.status.st_size)})" if entry.status.st_size > limits.MIB else ""
    return f"{entry.relative}{'*' * bool(entry.status.st_mode & 0o111)}{size}"


def _format_size(count: int) -> str:
    units = ((1024 * limits.MIB, "GiB"), (limits.MIB, "MiB"), (limits.KIB, "KiB"))
    return next((f"{count / size:.0f} {unit}" for size, unit in units if count >= size), f"{count} B")


@lru_cache(maxsize=64)
def _compile_gitignore(ignore_file: bytes) -> "GitIgnoreSpec | None":
    """Compile a `.gitignore` file. Return None if it is too complex for RE2, which only makes a listing longer."""
    from pathspec import GitIgnoreSpec

    with suppress(re2.error):
        # A model may have written the patterns, so use RE2, which cannot backtrack.
        return GitIgnoreSpec.from_lines(
            filter(_is_valid_pattern, (decode_or_none(ignore_file) or "").splitlines()), backend="re2"
        )
    return None


def _is_valid_pattern(line: str) -> bool:
    """Return whether a `.gitignore` line can be compiled. Git skips invalid lines too."""
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    try:
        expression, _ = GitIgnoreSpecPattern.pattern_to_regex(line)
        return bool(expression and GitIgnoreSpecPattern(line) and _compile_re2(expression))
    except Exception:
        return False


def _is_ignored(path: Path, is_folder: bool, ignores: _IgnoreRules) -> bool:
    for folder, patterns in reversed(ignores):
        if folder != path and path.is_relative_to(folder):
            ignored = patterns.check_file(valid_unicode(str(path.relative_to(folder))) + "/" * is_folder).include
            if ignored is not None:
                return ignored
    return False
