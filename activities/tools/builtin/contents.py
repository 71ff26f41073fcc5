"""A file's bytes as text, and text within a number of bytes."""

import codecs
import io
import os
import stat
from collections.abc import Iterable

from ....schemas.text import NotTextError, decode_text
from ..errors import ToolError
from .root import Place

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class TooLargeError(ToolError):
    """The file is past the limit that it was read with."""


def bytes_of(descriptor: int, place: Place, most: int, advice: str = "") -> bytes:
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f'"{place.shown}" is a folder')
    if status.st_size > most:
        raise TooLargeError(f'"{place.shown}" has {status.st_size:,} bytes, and the limit is {most:,}{advice}')
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(status.st_size)


def loose_text(raw: bytes) -> str | None:
    """With U+FFFD for what cannot be decoded. None for a binary file."""
    try:
        text = decode_text(raw)
    except NotTextError:
        text = raw.decode(errors="replace")
    return None if "\0" in text else text


def text_of(raw: bytes, place: Place) -> str:
    try:
        if "\0" not in (text := decode_text(raw)):
            return text
    except NotTextError as error:
        if b"\0" not in raw:
            raise ToolError(f'"{place.shown}", {error}') from None
    raise ToolError(f'"{place.shown}" is a binary file')


def encoded_like(text: str, old: bytes) -> bytes:
    """In the encoding of the text file that it replaces."""
    for mark, encoding in _MARKS:
        if old.startswith(mark):
            return mark + text.encode(encoding)
    return text.encode("utf-8" if b"\0" not in old else "utf-16-le" if old[0] else "utf-16-be")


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
