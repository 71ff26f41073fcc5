"""Finds a table's separator and header. If two lines could each be the header, the table is refused."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...compiler.findings import quoted
from ...compiler.measurements.cells import is_date, is_missing, is_value
from ...compiler.source.tables import SEPARATORS, CsvRecord, TableError, TextLine, read_records

_NO_SEPARATOR = "\udcfe"
"""The separator of a one-column table, whose cells may contain commas. Decoded text never has this character."""
_IDENTIFIER = re.compile(r"[a-z][a-zA-Z0-9_]*")
"""A column name as programs write it. A row of these is not a title."""
_YEAR = re.compile(r"(?:19|20)\d\d(?:-\d\d)?")


@dataclass(frozen=True)
class TableHeader:
    """The row that names a table's columns."""

    line: int
    separator: str
    names: tuple[str, ...]
    has_title: bool = False


def find_header(
    lines: Sequence[TextLine], separator: str | None, is_expected: Callable[[str], bool]
) -> TableHeader | None:
    """Return the header among a table's first lines, or `None` if they are all blank. Raises `TableError`.

    `is_expected` recognizes the column names that the caller is looking for.
    """
    separator = separator or max((_NO_SEPARATOR, *SEPARATORS), key=lambda each: _score(lines, each, is_expected))
    records = list(read_records(lines, separator))
    if not (rows := [record for record in records if not record.is_blank]):
        return None
    # Below the first row, an expected name beside a number is data, like "input" in a column of directions.
    candidates = (row for row in rows if any(map(is_expected, row.filled)) and (row is rows[0] or not _has_values(row)))
    known = next(candidates, None)
    header = known or _guess_header(records, rows)
    above = [record for record in records if rows[0].line <= record.line < header.line]
    below = [row for row in rows if row.line > header.line]
    if above and not _is_title(above, header, below, is_known=known is not None):
        raise _ambiguity_error(rows[0], header)
    if header.error:
        raise TableError(header.line, header.error)
    if not known and (value := next(filter(_is_number_or_time, header.filled), None)):
        advice = "begin the file with a line that names the columns, and delete any title"
        raise TableError(header.line, f"{quoted(value)} looks like a value and not a column's name; {advice}")
    return TableHeader(header.line, separator, tuple(cell.strip() for cell in header.cells), has_title=bool(above))


def _score(lines: Sequence[TextLine], separator: str, is_expected: Callable[[str], bool]) -> tuple[int, int, int]:
    """Rank a separator by the expected names that it finds, the number of rows of equal width, and that width."""
    rows = [record for record in read_records(lines, separator) if not (record.is_blank or record.error)]
    known = next((count for row in rows if (count := sum(map(is_expected, row.filled)))), 0)
    widths = [len(row.cells) for row in rows]
    first = next((index for index, width in enumerate(widths) if width > 1), None)
    # If it splits neither the first line nor most of the rest, it is only punctuation within a few cells.
    if first is None or (first and 2 * widths[first:].count(1) >= len(widths[first:])):
        return known, 0, 0
    if known and next(len(row.cells) for row in rows if any(map(is_expected, row.filled))) == 1:
        return known, 0, 0
    count, width = max((count, width) for width, count in Counter(widths).items() if width > 1)
    return known, count, width


def _guess_header(records: Sequence[CsvRecord], rows: Sequence[CsvRecord]) -> CsvRecord:
    """Return the first row that does not look like part of a title, for a table with no expected name."""
    widest = max(len(row.filled) for row in rows)
    if widest == 1:
        after_gap = len(rows) > 2 and records[records.index(rows[0]) + 1].is_blank
        return rows[1] if after_gap and not records[records.index(rows[1]) + 1].is_blank else rows[0]
    header = next(row for row in rows if len(row.filled) > 1)
    gap = next((record for record in records if record.line > header.line and record.is_blank), None)
    later = gap and next((row for row in rows if row.line > gap.line), None)
    if later and all(len(row.filled) < len(later.filled) for row in rows if row.line < later.line):
        return later
    # If the next row is all text and those below it have numbers, that row may be the real header.
    second, *rest = [row for row in rows if row.line > header.line] or [header]
    names = [text for text in second.filled if not (is_value(text) or is_missing(text))]
    has_identifiers = all(map(_IDENTIFIER.fullmatch, header.filled))
    if rest and len(names) == widest and all(map(_has_values, rest)) and not has_identifiers:
        raise _ambiguity_error(header, second, "if it is this line, put a row with a number directly below it; else ")
    return header


def _is_title(above: Sequence[CsvRecord], header: CsvRecord, below: Sequence[CsvRecord], *, is_known: bool) -> bool:
    """Return whether the lines above a header are certainly a title, and not another header with its own rows."""
    rows, width = [record for record in above if not (record.is_blank or _is_comment(record))], len(header.filled)
    set_apart = above[-1].is_blank
    if not rows:
        return True
    if width == 1:
        return is_known and set_apart and len(rows) == 1 and len(rows[0].filled) == 1
    if any(len(row.filled) >= (width if set_apart else 2) for row in rows) or _has_values(header):
        return False
    # A spreadsheet pads a title to the table's width.
    padded = width > 2 and all(len(row.cells) == len(header.cells) for row in rows)
    return is_known or set_apart or padded or any(map(_has_values, below))


def _has_values(row: CsvRecord) -> bool:
    return any(map(_is_number_or_time, row.filled))


def _is_number_or_time(text: str) -> bool:
    """Return whether a cell cannot be a column's name. A year or a date can be one."""
    return is_value(text) and not (text[-1].isalpha() or _YEAR.fullmatch(text) or is_date(text))


def _is_comment(row: CsvRecord) -> bool:
    """Return whether a row is a comment. A header may also start with "#", as in "# of items", but has more cells."""
    return len(row.filled) == 1 and row.filled[0].startswith(("#", "//"))


def _ambiguity_error(first: CsvRecord, second: CsvRecord, advice: str = "") -> TableError:
    shown = [quoted(", ".join(row.filled)) for row in (first, second)]
    return TableError(
        first.line,
        f"the header could be this line, {shown[0]}, or line {second.line}, {shown[1]}; {advice}delete what is above "
        "the header, name every column, and put quotes around a cell that contains a separator",
    )
