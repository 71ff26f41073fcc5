"""Reads lines and CSV records from a stream as they arrive. An error in one line does not affect the others."""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from ...schemas import limits
from ...schemas.text import NotTextError, decode_text

LINE_BYTES = 16 * limits.MIB
SEPARATORS = "\t;|,"
"""In order of preference. The comma is last, since it can also be a decimal mark or part of a sentence."""

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Files joined with `cat` have byte order marks in the middle, and DOS ends a file with Ctrl-Z.
_PADDING = re.compile(r"\A\ufeff+|\A[\0\x1a]+\Z")
_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[,;\t ]*\n', re.IGNORECASE)
_BAD_QUOTES = 'a quotation mark is out of place or never closed; put the cell in quotes, and write " within it as ""'
_NOT_TEXT = "it has bytes that are not text; save the file as UTF-8"


class TableError(Exception):
    """A table cannot be read. `line` is where the problem is, if it is on one line."""

    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line


class TextLine(NamedTuple):
    """A line of a file, numbered from 1."""

    number: int
    text: str
    """Includes the newline. A line that is too long is truncated."""
    error: str | None = None


class CsvRecord(NamedTuple):
    """A row of a table, with the number of the line on which it starts."""

    line: int
    cells: Sequence[str] = ()
    error: str | None = None

    @property
    def filled(self) -> list[str]:
        """The cells that are not blank, stripped."""
        return [text for cell in self.cells if (text := cell.strip())]

    @property
    def is_blank(self) -> bool:
        """Whether the row is empty, or is only the fence of a Markdown code block."""
        return not self.error and "".join(self.filled) in ("", "```", "```csv", "```tsv")


def read_lines(stream: "io.BufferedReader[Any]") -> Iterator[TextLine]:
    """Yield the decoded lines. Raises `TableError` if the stream as a whole cannot be read."""
    try:
        head, source = stream.peek(4)[:4], stream
        if head.startswith(_WORKBOOK_SIGNATURES):
            raise TableError(None, "this is a workbook or an archive; save the sheet as CSV")
        # Lines are split before they are decoded, so that a pipe need not end first. UTF-16 and UTF-32 cannot be
        # split at newline bytes, so they are read whole.
        if head.startswith(_WIDE_BOMS):
            source = io.BytesIO(decode_text(stream.read()).encode())
        elif b"\0" in head:
            raise TableError(None, "this is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
        for number, raw in enumerate(_split_lines(source), 1):
            yield _decode_line(number, raw)
    except NotTextError as error:
        raise TableError(error.line, error.message) from None
    except OSError as error:
        raise TableError(None, f"cannot read this file: {error.strerror}") from None


def _split_lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield undecoded lines, one character for each byte. Only a text stream splits at CR as well as at LF and CRLF."""
    text = io.TextIOWrapper(stream, "latin-1")
    while line := text.readline(LINE_BYTES + 1):
        rest = line
        while len(rest) > LINE_BYTES and not rest.endswith("\n"):
            rest = text.readline(LINE_BYTES + 1)
        yield line


def _decode_line(number: int, raw: str) -> TextLine:
    if len(raw.removesuffix("\n")) > LINE_BYTES:
        return TextLine(number, raw, f"a line may take up to {LINE_BYTES:,} bytes; give this one a file of its own")
    try:
        text = _PADDING.sub("", raw if raw.isascii() else decode_text(raw.encode("latin-1")))
    except NotTextError:
        return TextLine(number, raw, _NOT_TEXT)
    return TextLine(number, text, _NOT_TEXT if "\0" in text else None)


def declared_separator(line: TextLine) -> str | None:
    """Return the separator that the line declares, if it is Excel's `sep=;` line."""
    found = _SEPARATOR_LINE.fullmatch(line.text)
    return found[1] if found else None


def read_records(lines: Iterable[TextLine], separator: str) -> Iterator[CsvRecord]:
    """Yield every record, including blank ones. A quoted cell may span lines."""
    csv.field_size_limit(LINE_BYTES + 1)
    unread = iter(lines)
    pushed_back: deque[TextLine] = deque()
    consumed: list[TextLine] = []

    def feed() -> Iterator[str]:
        chars_left = LINE_BYTES
        while chars_left > 0 and (line := pushed_back.popleft() if pushed_back else next(unread, None)):
            consumed.append(line)
            chars_left -= len(line.text)
            yield line.text

    while True:
        consumed.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            # A stray quotation mark swallows the lines after it. Read them again as records of their own.
            pushed_back.extendleft(reversed(consumed[1:]))
            yield CsvRecord(consumed[0].number, [consumed[0].text.strip()], consumed[0].error or _BAD_QUOTES)
            continue
        if cells is None:
            return
        yield CsvRecord(consumed[0].number, cells, next((line.error for line in consumed if line.error), None))
