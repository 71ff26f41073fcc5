"""The tools of `local_fs`. A model reads their docstrings as the tools' descriptions.

A run may change an existing file only after reading its current version, so that it cannot overwrite what it has not
seen.
"""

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
from ....schemas.files import ReturnedFile, media_type_of
from ..errors import ToolError
from .file_access import CheckedPath, FileRoot, decode_file, encode_like, lines_within, read_bytes, split_lines


class FileRead(NamedTuple):
    """A record that a run has read one version of a file, in part or `whole`."""

    path: str
    sha256: str
    whole: bool


class FileNotReadError(ToolError):
    """A change was refused because the run has not made the `required` read."""

    def __init__(self, display: str, required: FileRead) -> None:
        how = "all of it with read_file, or use edit_file" if required.whole else "it"
        super().__init__(f'"{display}" exists, and this run has not read it as it is now; first read {how}')
        self.required = required


@dataclass
class FileContext:
    """The state of one call of a file tool: its root, the run's earlier reads, and those that this call makes."""

    root: FileRoot
    earlier_reads: frozenset[FileRead] = frozenset()
    new_reads: list[FileRead] = field(default_factory=list)

    def record_read(self, checked: CheckedPath, raw: bytes, *, whole: bool) -> None:
        """Note a read of this content. Reading the whole file also counts as reading part of it."""
        digest = _sha256(raw)
        self.new_reads += [FileRead(str(checked.real), digest, each) for each in {False, whole}]


def read_file(ctx: FileContext, path: str) -> str | ReturnedFile:
    """Read a text file, an image or a PDF. Paths start at the root folder.

    A long text is cut, with a note of where to continue.
    """
    with ctx.root.open_path(checked := ctx.root.check_path(path)) as descriptor:
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and media_type_of(os.pread(descriptor, 2 * limits.KIB, 0)):
            limit = ctx.root.options.limit("_max_read_bytes", limits.ATTACHMENT_BYTES)
            return ReturnedFile(read_bytes(descriptor, checked, limit), checked.display)
    return _read(ctx, path, 1, 0, ctx.root.max_read_bytes, " (_max_read_bytes); use read_file_range")


def read_file_range(ctx: FileContext, path: str, start_line: int = 1, end_line: int = 0) -> str:
    """Read a text file from start_line to end_line, both included. The first line is 1. No end_line means the last."""
    if 0 < end_line < start_line:
        raise ToolError(f"end_line is {end_line}, which is before start_line")
    text = _read(ctx, path, max(start_line, 1), end_line, limits.VALUE_BYTES)
    return text.removesuffix("\n").removesuffix("\r")


def write_file(ctx: FileContext, path: str, content: str) -> dict[str, Any]:
    """Create a text file and its folders, or replace one that you have read in full with read_file."""
    return _change(ctx, ctx.root.check_path(path, for_write=True), lambda _: (content, {}), whole=True)


def edit_file(
    ctx: FileContext, path: str, old_string: str, new_string: str, replace_all: bool = False
) -> dict[str, Any]:
    """Replace exact text in a file that you have read. old_string must occur once, unless replace_all is set."""
    return _replace(ctx, path, old_string, new_string, replace_all, ("old_string", "replace_all"))


def sed(ctx: FileContext, path: str, pattern: str, replacement: str, all: bool = False) -> dict[str, Any]:  # noqa: A002
    """Replace literal text, not a regex, in a file that you have read. pattern must occur once, unless all is set."""
    return _replace(ctx, path, pattern, replacement, all, ("pattern", "all"))


def _read(ctx: FileContext, path: str, first: int, last: int, limit: int, advice: str = "") -> str:
    """Return lines `first` to `last` (0 for the end) of a file of at most `limit` bytes, cut to the output limit."""
    checked, max_bytes = ctx.root.check_path(path), ctx.root.max_output_bytes
    with ctx.root.open_path(checked) as descriptor:
        raw = read_bytes(descriptor, checked, limit, advice)
    lines = split_lines(decode_file(raw, checked))
    wanted = lines[first - 1 : last if last > 0 else None]
    shown = lines_within(wanted, max_bytes)
    ctx.record_read(checked, raw, whole=len(shown) == len(lines))
    if len(shown) == len(wanted):
        return "".join(shown)
    text = "".join(shown) or wanted[0].encode()[:max_bytes].decode(errors="ignore") + "\n"
    following = first + max(len(shown), 1)
    note = f"Cut at {max_bytes:,} bytes, {'after' if shown else 'inside'} line {following - 1}"
    more = f" Continue with read_file_range and start_line {following}." if following <= len(lines) else ""
    return f"{text}[{note} of {len(lines)}.{more}]"


def _replace(
    ctx: FileContext, path: str, old: str, new: str, replace_all: bool, parameters: tuple[str, str]
) -> dict[str, Any]:
    """Replace text in a file. `parameters` are the tool's names for `old` and `replace_all`, for its errors."""
    checked = ctx.root.check_path(path, for_write=True)
    old_name, all_name = parameters
    if not old:
        raise ToolError(f"{old_name} is empty; give the text to replace")

    def edit(text: str) -> tuple[str, dict[str, Any]]:
        before, after = old, new
        if 0 < text.count("\r\n") == text.count("\n") and "\r" not in old + new:
            # The file has CRLF line endings, but models write \n regardless.
            before, after = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        count = text.count(before)
        if not count:
            raise ToolError(f'{old_name} is not in "{checked.display}"; it must match exactly, white space included')
        if count > 1 and not replace_all:
            raise ToolError(f'{old_name} is in "{checked.display}" {count} times; give more of it, or set {all_name}')
        if len(text) + count * (len(after) - len(before)) > limits.VALUE_BYTES:
            raise ToolError(f'"{checked.display}" would grow past {limits.VALUE_BYTES:,} bytes')
        return text.replace(before, after), {"replacements": count, "changed": before != after}

    # Open the file first, so that editing a missing file fails before its folders are created.
    with ctx.root.open_path(checked):
        return _change(ctx, checked, edit, whole=False)


def _change(
    ctx: FileContext, checked: CheckedPath, edit: Callable[[str], tuple[str, dict[str, Any]]], *, whole: bool
) -> dict[str, Any]:
    """Rewrite a file with `edit`, which maps the old text to the new text and any extra fields of the result.

    `whole` means that the old text is discarded, so the run must have read all of it.
    """
    root = ctx.root
    with root.open_parent(checked, for_write=True) as folder:
        # The lock stops two runs from both passing the check below. Some network file systems cannot lock a folder.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        old, status = b"", None
        with suppress(FileNotFoundError), root.open_in(folder, checked, for_write=True) as descriptor:
            old = read_bytes(descriptor, checked, root.max_read_bytes, " (_max_read_bytes)")
            status = os.fstat(descriptor)
        before = decode_file(old, checked)
        required = FileRead(str(checked.real), _sha256(old), whole)
        # Writing the same content needs no read: it loses nothing, and a retried call does just that.
        if status and required not in ctx.earlier_reads and not (whole and edit(before)[0] == before):
            raise FileNotReadError(checked.display, required)
        text, details = edit(before)
        new = encode_like(text, before, old, checked)
        if status is None or new != old:
            _write_atomically(folder, checked, new, status)
    ctx.record_read(checked, new, whole=whole or required._replace(whole=True) in ctx.earlier_reads)
    sizes = {"old_bytes": len(old), "new_bytes": len(new), "old_sha256": required.sha256, "new_sha256": _sha256(new)}
    return {"path": checked.display, "written": True, **details, **sizes}


def _write_atomically(folder: int, checked: CheckedPath, content: bytes, old: os.stat_result | None) -> None:
    """Write a temporary file and rename it, which is atomic and never writes through a hard link."""
    if old and not old.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise ToolError(f'"{checked.display}" is read-only')
    temporary = f".{uuid.uuid4().hex}.tmp"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if old:
                with suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, old.st_mode & 0o777)
            os.fsync(descriptor)
        os.replace(temporary, checked.real.name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(temporary, dir_fd=folder)
        raise
    # The file has changed by now, so this must not fail the call. Some file systems cannot sync a folder.
    with suppress(OSError):
        os.fsync(folder)


def _sha256(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()
