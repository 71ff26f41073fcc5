"""The tools of `local_fs`. Their docstrings are what a model reads."""

import fcntl
import hashlib
import os
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....schemas import limits
from ..errors import ToolError
from .contents import bytes_of, encoded_like, fitting, lines_of, text_of
from .file_access import CheckedPath, FileRoot


class Reading(NamedTuple):
    """That a run has seen one version of a file."""

    path: str
    sha256: str
    whole: bool


class UnreadError(ToolError):
    def __init__(self, shown: str, needed: Reading) -> None:
        how = "all of it with read_file, or use edit_file" if needed.whole else "it"
        super().__init__(f'"{shown}" exists, and this run has not read it as it is now; first read {how}')
        self.needed = needed


@dataclass
class FileContext:
    """One call of a file tool."""

    root: FileRoot
    known: frozenset[Reading] = frozenset()
    seen: list[Reading] = field(default_factory=list)

    def saw(self, place: CheckedPath, raw: bytes, *, whole: bool) -> None:
        digest = _sha256(raw)
        self.seen += [Reading(str(place.real), digest, each) for each in {False, whole}]


def read_file(visit: FileContext, path: str) -> str:
    """Read a text file. Paths start at the root folder. A long file is cut, with a note of where to go on."""
    return _read(visit, path, 1, 0, visit.root.read_bytes, " (_max_read_bytes); use read_file_range")


def read_file_range(visit: FileContext, path: str, start_line: int = 1, end_line: int = 0) -> str:
    """Read a text file from start_line to end_line, both included. The first line is 1. No end_line means the last."""
    if 0 < end_line < start_line:
        raise ToolError(f"end_line is {end_line}, which is before start_line")
    text = _read(visit, path, max(start_line, 1), end_line, limits.VALUE_BYTES)
    return text.removesuffix("\n").removesuffix("\r")


def write_file(visit: FileContext, path: str, content: str) -> dict[str, Any]:
    """Create a text file and its folders, or replace one that you have read in full with read_file."""
    return _change(visit, visit.root.place(path, changing=True), lambda _: (content, {}), whole=True)


def edit_file(
    visit: FileContext, path: str, old_string: str, new_string: str, replace_all: bool = False
) -> dict[str, Any]:
    """Replace exact text in a file that you have read. old_string must occur once, unless replace_all is set."""
    return _replace(visit, path, old_string, new_string, replace_all, ("old_string", "replace_all"))


def sed(visit: FileContext, path: str, pattern: str, replacement: str, all: bool = False) -> dict[str, Any]:  # noqa: A002
    """Replace literal text, not a regex, in a file that you have read. pattern must occur once, unless all is set."""
    return _replace(visit, path, pattern, replacement, all, ("pattern", "all"))


def _read(visit: FileContext, path: str, first: int, last: int, most: int, advice: str = "") -> str:
    place, room = visit.root.place(path), visit.root.output_bytes
    with visit.root.opened(place) as descriptor:
        raw = bytes_of(descriptor, place, most, advice)
    lines = lines_of(text_of(raw, place))
    wanted = lines[first - 1 : last if last > 0 else None]
    shown = fitting(wanted, room)
    visit.saw(place, raw, whole=len(shown) == len(lines))
    if len(shown) == len(wanted):
        return "".join(shown)
    text = "".join(shown) or wanted[0].encode()[:room].decode(errors="ignore") + "\n"
    note = f"Cut at {room:,} bytes, {'after' if shown else 'inside'} line {first + max(len(shown), 1) - 1}"
    following = first + max(len(shown), 1)
    more = f" Go on with read_file_range and start_line {following}." if following <= len(lines) else ""
    return f"{text}[{note} of {len(lines)}.{more}]"


def _replace(visit: FileContext, path: str, old: str, new: str, every: bool, names: tuple[str, str]) -> dict[str, Any]:
    place = visit.root.place(path, changing=True)
    if not old:
        raise ToolError(f"{names[0]} is empty; give the text to replace")

    def edit(text: str) -> tuple[str, dict[str, Any]]:
        before, after = old, new
        if 0 < text.count("\r\n") == text.count("\n") and "\r" not in old + new:
            # Models write \n whatever they read.
            before, after = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        count = text.count(before)
        if not count:
            raise ToolError(f'{names[0]} is not in "{place.shown}"; it must match exactly, white space included')
        if count > 1 and not every:
            raise ToolError(f'{names[0]} is in "{place.shown}" {count} times; give more of it, or set {names[1]}')
        if len(text) + count * (len(after) - len(before)) > limits.VALUE_BYTES:
            raise ToolError(f'"{place.shown}" would grow past {limits.VALUE_BYTES:,} bytes')
        return text.replace(before, after), {"replacements": count, "changed": before != after}

    # An edit of a file that is not there must not leave its folders behind.
    with visit.root.opened(place):
        return _change(visit, place, edit, whole=False)


def _change(
    visit: FileContext, place: CheckedPath, edit: Callable[[str], tuple[str, dict[str, Any]]], *, whole: bool
) -> dict[str, Any]:
    root = visit.root
    with root.parent(place, changing=True) as folder:
        # Two runs must not both pass the check before either writes. Some network file systems cannot lock a folder.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        old, status = b"", None
        with suppress(FileNotFoundError), root.opened_in(folder, place, changing=True) as descriptor:
            old, status = bytes_of(descriptor, place, root.read_bytes, " (_max_read_bytes)"), os.fstat(descriptor)
        before = text_of(old, place)
        needed = Reading(str(place.real), _sha256(old), whole)
        # Writing what is already there loses nothing, and is what a repeated call does.
        if status and needed not in visit.known and not (whole and edit(before)[0] == before):
            raise UnreadError(place.shown, needed)
        text, facts = edit(before)
        new = encoded_like(text, before, old, place)
        if status is None or new != old:
            _put(folder, place, new, status)
    visit.saw(place, new, whole=whole or needed._replace(whole=True) in visit.known)
    sizes = {"old_bytes": len(old), "new_bytes": len(new), "old_sha256": needed.sha256, "new_sha256": _sha256(new)}
    return {"path": place.shown, "written": True, **facts, **sizes}


def _put(folder: int, place: CheckedPath, content: bytes, old: os.stat_result | None) -> None:
    """Whole or not at all, and never through a hard link into another file."""
    if old and not old.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise ToolError(f'"{place.shown}" is read-only')
    draft = f".{uuid.uuid4().hex}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if old:
                with suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, old.st_mode & 0o777)
            os.fsync(descriptor)
        os.replace(draft, place.real.name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(draft, dir_fd=folder)
        raise
    # The file has changed by now, so this must not fail the call. Some file systems cannot sync a folder.
    with suppress(OSError):
        os.fsync(folder)


def _sha256(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()
