"""CSV as spreadsheets save it, read a record at a time."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .lines import LINE_CHARS, Line

_SEPARATORS = ",;\t|"
# Decoded text cannot hold it. In a table of one column, commas and semicolons are part of the cell.
_NO_SEPARATOR = "\udcfe"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_QUOTES = 'a quotation mark is out of place or never closed; put the cell in quotes, and write " within it as ""'


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]


class Record(NamedTuple):
    line: int
    """Where it begins."""
    cells: Sequence[str] = ()
    """One for each of the header's names."""
    fault: str | None = None


def declared_separator(line: Line) -> str | None:
    """What Excel's `sep=;` line says."""
    found = _SEPARATOR_LINE.fullmatch(line.text)
    return found[1] if found and found[1] != '"' else None


def header_in(line: Line, separator: str | None, is_known: Callable[[str], bool]) -> Header:
    """The line as a header, split in the way that gives the most known names, or else the most names."""
    csv.field_size_limit(LINE_CHARS + 1)
    headers = []
    for each in separator or (_NO_SEPARATOR, *_SEPARATORS):
        cells = next(csv.reader([line.text], delimiter=each, skipinitialspace=True), [])
        headers.append(Header(line.number, each, tuple(cell.strip() for cell in cells)))
    return max(headers, key=lambda header: (sum(map(is_known, header.names)), len(header.names)))


def read_records(lines: Iterator[Line], header: Header) -> Iterator[Record]:
    """Rows with nothing in them, the end of a Markdown block, and repeats of the header, are left out."""
    given_back: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        room = LINE_CHARS
        while room > 0 and (line := given_back.popleft() if given_back else next(lines, None)):
            taken.append(line)
            room -= len(line.text)
            yield line.text

    width = len(header.names)
    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=header.separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            # The lines that a stray quotation mark took in are rows of their own.
            given_back.extendleft(reversed(taken[1:]))
            yield Record(taken[0].number, fault=taken[0].fault or _QUOTES)
            continue
        if cells is None:
            return
        number, bare = taken[0].number, tuple(cell.strip() for cell in cells)
        if fault := next((line.fault for line in taken if line.fault), None):
            yield Record(number, fault=fault)
        elif any(bare[width:]):
            advice = f'put a cell that contains "{header.separator}" in quotes'
            yield Record(number, fault=f"it has {len(cells)} cells, and the header has {width}; {advice}")
        elif "".join(bare) not in ("", "```") and not (width > 1 and bare == header.names):
            yield Record(number, [*cells, *[""] * width][:width])
