"""A file's bytes as text, and text within a number of bytes."""

import io
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import product

from ....schemas.text import NotTextError, decode_text
from ..errors import ToolError
from .file_access import CheckedPath

_ENCODINGS = ("utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


class TooLargeError(ToolError):
    """The file is past the limit that it was read with."""


def bytes_of(descriptor: int, place: CheckedPath, most: int, advice: str = "") -> bytes:
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f'"{place.shown}" is a folder')
    if status.st_size > most:
        raise TooLargeError(f'"{place.shown}" has {status.st_size:,} bytes, and the limit is {most:,}{advice}')
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(status.st_size)


def text_or_none(raw: bytes) -> str | None:
    """None for binary data."""
    try:
        return None if "\0" in (text := decode_text(raw)) else text
    except NotTextError:
        return None


def text_of(raw: bytes, place: CheckedPath) -> str:
    if (text := text_or_none(raw)) is None:
        raise ToolError(f'"{place.shown}" is a binary file, or text in an encoding that cannot be read')
    return text


def encoded_like(text: str, old_text: str, old: bytes, place: CheckedPath) -> bytes:
    """In the encoding, and with the byte order mark, that turn the file's old text into its old bytes."""
    for mark, encoding in product(("", "\ufeff"), _ENCODINGS):
        with suppress(UnicodeEncodeError):
            if (mark + old_text).encode(encoding) == old:
                return (mark + text).encode(encoding)
    raise ToolError(f'"{place.shown}" is in an encoding that cannot hold the new text; first convert it to UTF-8')


def lines_of(text: str) -> list[str]:
    """With their endings. Unlike `splitlines`, this numbers them as an editor does."""
    return list(io.StringIO(text, newline=""))


def fitting(lines: Iterable[str], room: int) -> list[str]:
    """The first lines, as many as fit."""
    kept = []
    for line in lines:
        if (room := room - len(line.encode())) < 0:
            break
        kept.append(line)
    return kept
