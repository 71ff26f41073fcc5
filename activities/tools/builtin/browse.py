"""The tools of `native-fs-browse`. Their docstrings are what a model reads."""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from ....compiler.policy.patterns import GlobError, check_glob, glob_matches
from ....schemas import limits
from ..errors import ToolError
from .contents import TooLargeError, bytes_of, fitting, lines_of, text_of, text_or_none
from .file_access import FileRoot
from .files import FileContext
from .walk import Entry, Walk

_DEEPEST = 64
_MOST_RESULTS = 500_000
_LINE_CHARS = 500
_SNIFFED_BYTES = 512

_ONLY_IN_A_LINE = re.compile(r"\\[Az]|\(\?\w*-")
"""An expression with these may match a line and not the text around it."""


class _Search(NamedTuple):
    find: Callable[[str], int]
    """Where in a line the pattern is, or -1."""
    may_be_in: Callable[[str], bool]
    """Most files have no match, and one search of the whole is many times faster than one for each line."""


def list_dir(visit: FileContext, path: str = ".", recursive: bool = False, max_depth: int = 3, offset: int = 0) -> str:
    """List a folder, or with recursive the tree below it. Folders end in "/". What git ignores is left out."""
    root, offset = visit.root, max(offset, 0)
    depth = min(max_depth, root.keys.limit("_max_list_depth", 6, _DEEPEST)) if recursive else 1
    endings = tuple(f".{each.lstrip('*.').lower()}" for each in root.keys.words("_list_extensions"))
    walk = Walk(root, root.place(path), depth)
    entries = (each for each in walk if each.is_folder or not endings or each.within.lower().endswith(endings))
    lines, cut = _first(map(_listed, islice(entries, min(offset, _MOST_RESULTS), None)), root.output_bytes)
    return _noted(lines, f"There is more; go on with offset {offset + len(lines)}." if cut else walk.gave_up)


def grep(
    visit: FileContext, pattern: str, path: str = ".", regex: bool = False, start_line: int = 1, end_line: int = 0
) -> str:
    """Find the lines that contain literal text, or with regex an RE2 expression, in a file or below a folder.

    Gives "line: text", or "path:line: text" for a folder. start_line and end_line apply to one file.
    """
    root, search = visit.root, _searcher(pattern, regex)
    place = root.place(path)
    walk = Walk(root, place, _find_depth(root))
    large: list[str] = []
    with root.opened(place) as descriptor:
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            matches = _matches_below(root, walk, search, large)
        else:
            matches = _matches(
                text_of(bytes_of(descriptor, place, limits.VALUE_BYTES), place), search, start_line, end_line
            )
    lines, cut = _first(matches, root.output_bytes, root.keys.limit("_max_grep_matches", 500, _MOST_RESULTS))
    return _noted(
        lines,
        "There are more matches; narrow the pattern or the path." if cut else _unseen(walk),
        f'{len(large)} large files were not searched, such as "{large[0]}"; name one as the path.' if large else None,
    )


def find_files(visit: FileContext, pattern: str, path: str = ".") -> dict[str, Any]:
    """Find files below a folder by a glob: "*.py" matches names at any depth, and "src/**/*.py" matches paths."""
    root = visit.root
    try:
        check_glob(pattern)
    except GlobError as error:
        raise ToolError(f"pattern is not a glob: {error}") from None
    walk = Walk(root, root.place(path), _find_depth(root))

    def fits(entry: Entry) -> bool:
        spellings = (entry.within, entry.place.shown) if "/" in pattern else (posixpath.basename(entry.within),)
        return not entry.is_folder and any(glob_matches(pattern, each) for each in spellings)

    most = root.keys.limit("_max_find_results", 200, _MOST_RESULTS)
    paths, cut = _first((entry.place.shown for entry in walk if fits(entry)), root.output_bytes, most)
    note = "There are more files; narrow the pattern or the path." if cut else _unseen(walk)
    return {"matches": paths, "count": len(paths), "truncated": bool(note), **({"note": note} if note else {})}


def stat_file(visit: FileContext, path: str) -> dict[str, Any]:
    """The size, time, mode and kind of a file or a folder."""
    place = visit.root.place(path)
    with visit.root.opened(place) as descriptor:
        status = os.fstat(descriptor)
        is_folder = stat.S_ISDIR(status.st_mode)
        head = b"" if is_folder else os.read(descriptor, _SNIFFED_BYTES)
    return {
        "name": posixpath.basename(place.shown),
        "size": status.st_size,
        "sizeHuman": _size(status.st_size),
        "modTime": f"{datetime.fromtimestamp(status.st_mtime, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "isDir": is_folder,
        "mode": stat.filemode(status.st_mode),
        "executable": bool(status.st_mode & 0o111),
        # Without a NUL it is text, though its first bytes may end inside a character.
        "binary": b"\0" in head and text_or_none(head) is None,
    }


def count_stats(visit: FileContext, path: str) -> str:
    """Count the lines, words and bytes of a text file."""
    place = visit.root.place(path)
    with visit.root.opened(place) as descriptor:
        raw = bytes_of(descriptor, place, limits.VALUE_BYTES)
    lines = lines_of(text_of(raw, place))
    return f"Lines: {len(lines)}, Words: {sum(len(line.split()) for line in lines)}, Bytes: {len(raw)}"


def _searcher(pattern: str, regex: bool) -> _Search:
    if not pattern:
        raise ToolError("pattern is empty; give the text to find")
    if not regex:
        return _Search(lambda line: line.find(pattern), lambda text: pattern in text)
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    try:
        in_line, in_text = re2.compile(pattern, options), re2.compile(f"(?m){pattern}".encode(), options)
    except re2.error as error:
        why = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ToolError(f"pattern is not an RE2 expression: {why}") from None

    def may_be_in(text: str) -> bool:
        lines = text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return bool(_ONLY_IN_A_LINE.search(pattern) or in_text.search(lines))

    return _Search(lambda line: found.start() if (found := in_line.search(line)) else -1, may_be_in)


def _matches(text: str, search: _Search, first: int = 1, last: int = 0) -> Iterator[str]:
    if not search.may_be_in(text):
        return
    first = max(first, 1)
    for number, ended in enumerate(lines_of(text)[first - 1 : last if last > 0 else None], first):
        line = ended.rstrip("\r\n")
        if (at := search.find(line)) >= 0:
            start = max(at - _LINE_CHARS // 5, 0) if len(line) > _LINE_CHARS else 0
            end = start + _LINE_CHARS
            yield f"{number}: {'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"


def _matches_below(root: FileRoot, walk: Walk, search: _Search, large: list[str]) -> Iterator[str]:
    for entry in walk:
        if not stat.S_ISREG(entry.status.st_mode):
            continue
        try:
            with root.opened(entry.place) as descriptor:
                text = text_or_none(bytes_of(descriptor, entry.place, root.read_bytes))
        except TooLargeError:
            large.append(entry.place.shown)
        except ToolError:
            continue
        else:
            yield from (f"{entry.place.shown}:{match}" for match in _matches(text or "", search))


def _find_depth(root: FileRoot) -> int:
    return root.keys.limit("_max_find_depth", 24, _DEEPEST)


def _unseen(walk: Walk) -> str | None:
    return walk.gave_up or ("Deeper folders were not searched; name one as the path." if walk.too_deep else None)


def _first(lines: Iterable[str], room: int, most: int = _MOST_RESULTS) -> tuple[list[str], bool]:
    """As many as fit, and whether there are more."""
    taken = 0

    def counted() -> Iterator[str]:
        nonlocal taken
        for line in islice(lines, most + 1):
            taken += 1
            yield f"{line}\n"

    kept = [line[:-1] for line in fitting(counted(), room)[:most]]
    return kept, taken > len(kept)


def _noted(lines: list[str], *notes: str | None) -> str:
    return "\n".join((*lines, *(f"[{note}]" for note in notes if note)))


def _listed(entry: Entry) -> str:
    if entry.is_folder:
        return f"{entry.within}/"
    size = f" ({_size(entry.status.st_size)})" if entry.status.st_size > limits.MIB else ""
    return f"{entry.within}{'*' * bool(entry.status.st_mode & 0o111)}{size}"


def _size(count: int) -> str:
    units = ((1024 * limits.MIB, "GiB"), (limits.MIB, "MiB"), (limits.KIB, "KiB"))
    return next((f"{count / size:.0f} {unit}" for size, unit in units if count >= size), f"{count} B")
