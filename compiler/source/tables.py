"""Reading lines and CSV records from a stream as they arrive. A error in one line affects no other."""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from ...schemas import limits
from ...schemas.text import NotTextError, decode_text

LINE_CHARS = 16 * limits.MIB
SEPARATORS = "\t;|,"
"""A comma is last, since it can also be a decimal mark or part of a sentence."""

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Files that were joined with `cat` have marks within them, and DOS ends a file with Ctrl-Z.
_PADDING = re.compile(r"\A\ufeff+|\A[\0\x1a]+\Z")
_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[,;\t ]*\n', re.IGNORECASE)
_QUOTES = 'a quotation mark is out of place or never closed; put the cell in quotes, and write " within it as ""'
_NOT_TEXT = "it has bytes that are not text; save the file as UTF-8"


class TableError(Exception):
    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line


class TextLine(NamedTuple):
    number: int
    """From 1."""
    text: str
    """With its newline. Of a line that is too long, only the beginning."""
    error: str | None = None


class CsvRecord(NamedTuple):
    line: int
    """Where it begins."""
    cells: Sequence[str] = ()
    error: str | None = None

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]

    @property
    def is_blank(self) -> bool:
        """The fence of a Markdown code block counts as blank too."""
        return not self.error and "".join(self.filled) in ("", "```", "```csv", "```tsv")


def read_lines(stream: "io.BufferedReader[Any]") -> Iterator[TextLine]:
    """Raises `TableError` if the stream as a whole cannot be read."""
    try:
        head = stream.peek(4)[:4]
        if head.startswith(_WORKBOOKS):
            raise TableError(None, "this is a workbook or an archive; save the sheet as CSV")
        if b"\0" in head and not head.startswith(_WIDE_MARKS):
            raise TableError(None, "this is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
        # Lines are cut before they are decoded, so that a pipe need not end first. That cannot be done with UTF-16.
        source = io.BytesIO(decode_text(stream.read()).encode()) if head.startswith(_WIDE_MARKS) else stream
        for number, raw in enumerate(_raw_lines(source), 1):
            yield _decoded(number, raw)
    except NotTextError as error:
        raise TableError(error.line, error.message) from None
    except OSError as error:
        raise TableError(None, f"cannot read this file: {error.strerror}") from None


def _raw_lines(stream: IO[bytes]) -> Iterator[str]:
    """The lines with one character for each byte, whichever way they end."""
    text = io.TextIOWrapper(stream, "latin-1")
    while line := text.readline(LINE_CHARS + 1):
        rest = line
        while len(rest) > LINE_CHARS and not rest.endswith("\n"):
            rest = text.readline(LINE_CHARS + 1)
        yield line


def _decoded(number: int, raw: str) -> TextLine:
    if len(raw.removesuffix("\n")) > LINE_CHARS:
        return TextLine(number, raw, f"a line may take up to {LINE_CHARS:,} bytes; give this one a file of its own")
    try:
        text = _PADDING.sub("", raw if raw.isascii() else decode_text(raw.encode("latin-1")))
    except NotTextError:
        return TextLine(number, raw, _NOT_TEXT)
    return TextLine(number, text, _NOT_TEXT if "\0" in text else None)


def declared_separator(line: TextLine) -> str | None:
    """What Excel's `sep=;` line says."""
    found = _SEPARATOR_LINE.fullmatch(line.text)
    return found[1] if found else None


def read_records(lines: Iterable[TextLine], separator: str) -> Iterator[CsvRecord]:
    """Every record, blank ones too. A quoted cell may span lines."""
    csv.field_size_limit(LINE_CHARS + 1)
    unread = iter(lines)
    given_back: deque[TextLine] = deque()
    taken: list[TextLine] = []

    def feed() -> Iterator[str]:
        room = LINE_CHARS
        while room > 0 and (line := given_back.popleft() if given_back else next(unread, None)):
            taken.append(line)
            room -= len(line.text)
            yield line.text

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            # The lines that a stray quotation mark took in are records of their own.
            given_back.extendleft(reversed(taken[1:]))
            yield CsvRecord(taken[0].number, [taken[0].text.strip()], taken[0].error or _QUOTES)
            continue
        if cells is None:
            return
        yield CsvRecord(taken[0].number, cells, next((line.error for line in taken if line.error), None))
