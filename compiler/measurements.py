"""Measurements: a table of times and temperatures, as a logger or a spreadsheet saves it.

Whatever is assumed, converted or left out is said in a note. What could be read in two ways is refused.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from ..schemas.errors import RefusedError
from ..schemas.text import NotTextError, decode_text
from .measurement_cells import Cell, TableError, is_missing, is_value
from .measurement_columns import Row, find_columns
from .measurement_units import celsius_of, seconds_of
from .report import printable, quoted

MOST_READINGS = 100_000
MOST_BYTES = 32 * 1024 * 1024
_MOST_LINES = 4 * MOST_READINGS
_SAMPLED_CHARS = 64_000
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SUMMARY = re.compile(r"(?i)(?:(?:grand )?totals?|sum|mean|average|avg|median|(?:min|max)(?:imum)?|count|std|stdev)\b")
_BEGINS_LIKE_A_NUMBER = re.compile(r"[<>~'+.,-]*\s*\d")
_MARKS = str.maketrans({"º": "°", "˚": "°", "\u2212": "-", "\u2013": "-", "\u2019": "'", "\ufeff": "", "\u200b": ""})
_TOO_MANY = f"a file may have up to {MOST_READINGS:,} readings; keep every second or tenth one"


@dataclass(frozen=True)
class Measurements:
    pairs: list[list[float]]
    """Seconds and degrees Celsius, in the order of time."""
    notes: tuple[str, ...]
    """What was assumed, converted or left out."""


def read_measurements(path: Path) -> Measurements:
    """Raises `RefusedError`."""
    notes: list[str] = []
    try:
        pairs = _pairs(_text(path, notes), notes)
    except TableError as error:
        place = f"{path}, line {error.line}" if error.line else str(path)
        raise RefusedError(printable(f"{place}: {error}")) from None
    return Measurements(pairs, tuple(printable(note) for note in dict.fromkeys(notes)))


def _text(path: Path, notes: list[str]) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise TableError(None, f"cannot read this file: {getattr(error, 'strerror', error)}; check the path") from None
    if len(raw) > MOST_BYTES:
        raise TableError(None, f"a file may take up to {MOST_BYTES >> 20} MB; keep only time and temperature")
    if raw.startswith(_WORKBOOKS):
        raise TableError(None, "this is a workbook or an archive; save the sheet as CSV")
    try:
        text = decode_text(raw)
    except NotTextError:
        # Only the degree sign matters, which the code pages of DOS and the old Mac OS keep elsewhere.
        text = re.sub("[ø¡](?=[CFK]\\b)", "°", raw.decode("cp1252", "replace"))
        notes.append("the file is not UTF-8, so it was read as Windows-1252")
    if "\0" in (text := text.rstrip("\0\x1a")):
        raise TableError(None, "this is not a text file; save it as CSV")
    return unicodedata.normalize("NFKC", text.translate(_MARKS))


def _pairs(text: str, notes: list[str]) -> list[list[float]]:
    separator = _separator(text)
    columns, body = find_columns(_rows(text, separator), notes)
    times: list[Cell] = []
    temperatures: list[Cell] = []
    skipped = []
    for row in body:
        time, temperature = columns.time.cell(row), columns.temperature.cell(row)
        if _is_aside(row, time, temperature) or row.cells == columns.header:
            skipped.append(row)
            continue
        if any(map(is_value, row.cells[columns.count :])):
            fault = f"{quoted(separator.join(row.cells))} has {len(row.cells)} cells, not {columns.count}"
            raise TableError(
                row.line, f"{fault}; name every column in the header, and put numbers with commas in quotes"
            )
        times.append(time)
        temperatures.append(temperature)
        if len(times) > MOST_READINGS:
            raise TableError(row.line, _TOO_MANY)
    _check_skipped(skipped, times, columns.temperature.indexes[0], notes)
    present = [cell for cell in temperatures if not is_missing(cell.text)]
    if len(present) < 2:
        raise TableError(None, "there are fewer than two readings; give a time and a temperature on each line")
    seconds = seconds_of(times, columns.time, present, separator, notes)
    celsius = celsius_of(present, columns.temperature, times, separator, notes)
    if missing := [cell.line for cell in temperatures if is_missing(cell.text)]:
        notes.append(f"left out {_lines(missing)}: no temperature")
    by_line = dict(zip((cell.line for cell in times), seconds, strict=True))
    pairs = [[by_line[cell.line], degrees] for cell, degrees in zip(present, celsius, strict=True)]
    if seconds[0] > seconds[-1]:
        notes.append("the newest reading comes first, so the order was reversed")
        pairs.reverse()
    _note_gap(seconds, times, notes)
    return pairs


def _separator(text: str) -> str:
    if declared := _SEPARATOR_LINE.match(text):
        return declared[1]
    sample = text[:_SAMPLED_CHARS]

    def readings(separator: str) -> int:
        rows = islice(_split(sample, separator), 500)
        return sum(sum(map(is_value, row.cells)) >= 2 for row in rows)

    # A comma can also be a decimal mark, and a space part of a date, so each loses a tie.
    counts = {separator: readings(separator) for separator in "\t;|,"}
    best = max(counts, key=counts.__getitem__)
    spaced = re.search(r"^ *[\d,]+ +-?\d+,\d+ *\r?$", sample, re.MULTILINE)
    return " " if not counts[best] or (spaced and readings(" ") >= counts[best]) else best


def _split(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        # A unit, and the mark of a comment, belong to the word beside them.
        text = re.sub(r"(?<=\S) (?=[(\[°])|(?<=^#) +", "\xa0", text.replace("\t", " "), flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for written in reader:
            cells = [cell.strip().replace("\xa0", " ") for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            if (line := reader.line_num + 1) > _MOST_LINES:
                raise TableError(line, _TOO_MANY)
    except csv.Error:
        raise TableError(line, "a cell is far too long; close its quotation mark") from None


def _rows(text: str, separator: str) -> list[Row]:
    rows = list(_split(_SEPARATOR_LINE.sub("", text, count=1), separator))
    swallowed = re.compile(rf"\n[^\n]*\d\s*{re.escape(separator)}\s*-?\d")
    for row in rows:
        if any("\n" in cell and swallowed.search(cell) for cell in row.cells):
            raise TableError(row.line, "a quotation mark opens here and takes in the readings below; close it")
    return rows


def _is_aside(row: Row, time: Cell, temperature: Cell) -> bool:
    """Whether the row is a comment, a summary or the like, as opposed to a reading, even a faulty one."""
    first = next(cell for cell in row.cells if cell)
    if row.is_comment or _SUMMARY.match(first):
        return True
    if is_value(time.text):
        return False
    return not (_BEGINS_LIKE_A_NUMBER.match(time.text) and temperature.text)


def _check_skipped(skipped: Sequence[Row], times: Sequence[Cell], temperature: int, notes: list[str]) -> None:
    for row in skipped:
        among_readings = times and row.line < times[-1].line
        if among_readings and not row.is_comment and is_value(row.at(temperature)):
            fault = f"the temperature {quoted(row.at(temperature))} has no time that can be read"
            raise TableError(row.line, f"{fault} in {quoted(' '.join(row.cells))}; correct the line or delete it")
    if skipped:
        example = quoted(" ".join(skipped[0].cells).strip())
        notes.append(f"left out {_lines([row.line for row in skipped])}: not a reading, as in {example}")


def _note_gap(seconds: Sequence[float], times: Sequence[Cell], notes: list[str]) -> None:
    steps = [abs(later - earlier) for earlier, later in pairwise(seconds)]
    longest = max(steps)
    if longest >= 3600 and longest > 3 * sorted(steps)[len(steps) // 2] and ":" in times[0].text:
        line = times[steps.index(longest) + 1].line
        notes.append(f"{longest:g} s pass before line {line}; if the clock was put forward there, correct the times")


def _lines(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"
