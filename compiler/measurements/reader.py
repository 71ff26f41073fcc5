"""`read_measurements`: turns a file into pairs of seconds and degrees Celsius.

Whatever is converted or left out gets a note. Whatever could be read in two ways is refused, with the flags that would
decide it.
"""

import hashlib
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ...schemas.errors import RefusedError
from ...schemas.simulation import DataFile, MeasurementFile, MeasurementSource
from ..findings import printable, quoted
from ..source.tables import SEPARATORS, TableError, TextLine, declared_separator, read_lines, read_records
from .cells import Cell, is_missing, is_value, match_quantity
from .columns import (
    TEMPERATURE_UNITS,
    TIME_UNITS,
    Column,
    MeasurementTable,
    TableRow,
    choose_columns,
    find_table,
    unit_name,
)
from .units import CLOCK_FORMATS, Timeline, to_celsius

MAX_READINGS = 100_000
_MAX_BYTES = 32 * 1024 * 1024
_MAX_LINES = 4 * MAX_READINGS
_SAMPLED_LINES = 500
_SUMMARY = re.compile(r"(?i)(?:(?:grand )?totals?|sum|mean|average|avg|median|(?:min|max)(?:imum)?|count|std|stdev)\b")
_STARTS_LIKE_A_NUMBER = re.compile(r"[<>~'+.,-]*\s*\d")
_DIGITS = re.compile(r"\d+(?:[.,]\d+)?")
_LOOKALIKES = str.maketrans(
    {"º": "°", "˚": "°", "\u2212": "-", "\u2013": "-", "\u2019": "'", "\ufeff": "", "\u200b": ""}
)
_TOO_MANY = f"a file may have up to {MAX_READINGS:,} readings; keep every second or tenth one"
_USUAL_TIME_UNITS = "s|ms|min|h|d"
_USUAL_TEMPERATURE_UNITS = "C|F|K"


@dataclass(frozen=True)
class Measurements:
    """The readings of a file."""

    pairs: list[list[float]]
    """Seconds and degrees Celsius, in the order of time."""
    notes: tuple[str, ...]
    """What was chosen, converted or left out."""
    file: DataFile


def read_measurements(given: MeasurementSource) -> Measurements:
    """Return the file's readings, or raise `RefusedError` with the line and the fix."""
    file, notes = given if isinstance(given, MeasurementFile) else MeasurementFile(given), list[str]()
    try:
        raw = _read_bytes(Path(file.path))
        pairs = _read_pairs(file, raw, notes)
    except TableError as error:
        place = f"{file.path}, line {error.line}" if error.line else str(file.path)
        raise RefusedError("\n".join(map(printable, f"{place}: {error}".split("\n")))) from None
    source = DataFile(name=printable(Path(file.path).name), digest=hashlib.sha256(raw).hexdigest())
    return Measurements(pairs, tuple(printable(note) for note in dict.fromkeys(notes)), source)


def _read_pairs(file: MeasurementFile, raw: bytes, notes: list[str]) -> list[list[float]]:
    separator, rows = _read_rows(raw)
    table = find_table(rows, notes)
    time, temperature = choose_columns(table, file.time, file.temperature)
    if time is None or temperature is None:
        raise _ambiguity_error(table, file, time, temperature)
    readings = _select_readings(table, time, temperature, separator, notes)
    _check_one_sensor(table, readings, time, temperature)
    if not (_has_time_unit(file, time) and _has_temperature_unit(file, temperature)):
        raise _ambiguity_error(table, file, time, temperature)
    if len(table.columns) > 2 or not table.header or file.time_unit or file.temperature_unit:
        notes.append(f"the time is {time}, and the temperature {temperature}")

    times, temperatures = [time.cell(row) for row in readings], [temperature.cell(row) for row in readings]
    present = [cell for cell in temperatures if not is_missing(cell.text)]
    if len(present) < 2:
        raise TableError(None, "there are fewer than two readings; give a time and a temperature on each line")
    time_unit = _given_unit(file.time_unit, "--time-unit", CLOCK_FORMATS if time.is_clock else TIME_UNITS)
    timeline = Timeline(times, time, time_unit, present, separator, notes)
    seconds = _seconds_in_window(file, timeline, times, notes)
    if missing := [cell.line for cell in temperatures if cell.line in seconds and is_missing(cell.text)]:
        notes.append(f"left out {_format_lines(missing)}: no temperature")
    if len(present := [cell for cell in present if cell.line in seconds]) < 2:
        span = f"{quoted(times[0].text)} to {quoted(times[-1].text)}"
        raise TableError(None, f"fewer than two readings lie within --from and --to; the file runs from {span}")
    scale = _given_unit(file.temperature_unit, "--temperature-unit", TEMPERATURE_UNITS)
    celsius = to_celsius(present, temperature, scale, times, separator, notes)
    pairs = [[seconds[cell.line], degrees] for cell, degrees in zip(present, celsius, strict=True)]
    if timeline.seconds[0] > timeline.seconds[-1]:
        notes.append("the newest reading comes first, so the order was reversed")
        pairs.reverse()
    _note_gap(timeline.seconds, times, notes)
    return pairs


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise TableError(None, f"cannot read this file: {getattr(error, 'strerror', error)}; check the path") from None
    if len(raw) > _MAX_BYTES:
        raise TableError(None, f"a file may take up to {_MAX_BYTES >> 20} MB; keep only time and temperature")
    return raw


def _read_rows(raw: bytes) -> tuple[str, list[TableRow]]:
    """Return the separator, and the rows that are not blank."""
    lines = []
    for line in read_lines(io.BufferedReader(io.BytesIO(raw))):
        if line.error or line.number > _MAX_LINES:
            raise TableError(line.number, line.error or _TOO_MANY)
        lines.append(line if line.text.isascii() else line._replace(text=_normalize(line.text)))
    if lines and (declared := declared_separator(lines[0])):
        return declared, list(_split(lines[1:], declared))
    separator = _detect_separator(lines[:_SAMPLED_LINES])
    return separator, list(_split(lines, separator))


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text.translate(_LOOKALIKES))


def _detect_separator(sample: Sequence[TextLine]) -> str:
    def readings(separator: str) -> int:
        return sum(row.is_reading for row in _split(sample, separator))

    # A space can also be part of a date, so it counts only where no other does or commas are plainly decimal.
    best = max(SEPARATORS, key=readings)
    spaced = any(re.fullmatch(r" *[\d,]+ +-?\d+,\d+\s*", line.text) for line in sample)
    return " " if not readings(best) or (spaced and readings(" ") >= readings(best)) else best


def _split(lines: Sequence[TextLine], separator: str) -> Iterator[TableRow]:
    if separator == " ":
        # A unit, and the mark of a comment, belong to the word beside them.
        joined = re.compile(r"(?<=\S) (?=[(\[°])|(?<=^#) +")
        lines = [line._replace(text=joined.sub("\xa0", line.text.replace("\t", " "))) for line in lines]
    for record in read_records(lines, separator):
        cells = [cell.strip().replace("\xa0", " ") for cell in record.cells]
        while cells and not cells[-1]:
            cells.pop()
        if not record.is_blank:
            yield TableRow(record.line, cells, record.error)


def _has_time_unit(file: MeasurementFile, time: Column) -> bool:
    return file.time_unit is not None or time.is_clock or time.has_unit(TIME_UNITS)


def _has_temperature_unit(file: MeasurementFile, temperature: Column) -> bool:
    return file.temperature_unit is not None or temperature.has_unit(TEMPERATURE_UNITS)


def _ambiguity_error(
    table: MeasurementTable, file: MeasurementFile, time: Column | None, temperature: Column | None
) -> TableError:
    """Return the error for a file that leaves a column or a unit open. It names every flag that is needed."""
    times, temperatures = ([column] if column else table.columns for column in (time, temperature))
    # Before a column is chosen, its unit is asked for only if no column has one.
    needed: dict[str, str] = {}
    if time is None:
        needed["--time COLUMN"] = "which column is the time"
    if not any(_has_time_unit(file, each) for each in times):
        needed[f"--time-unit {_USUAL_TIME_UNITS}"] = f"the unit of {time or 'time'}"
    if temperature is None:
        needed["--temperature COLUMN"] = "which column is the temperature"
    if not any(_has_temperature_unit(file, each) for each in temperatures):
        needed[f"--temperature-unit {_USUAL_TEMPERATURE_UNITS}"] = f"the unit of {temperature or 'temperature'}"
    problem = f"the file does not say {', nor '.join(needed.values())}"
    return TableError(None, f"{problem}; add {' '.join(needed)}{table.describe_columns()}")


def _given_unit(given: str | None, flag: str, known: Collection[str]) -> str | None:
    if given is None:
        return None
    if (unit := given.lower() if known is CLOCK_FORMATS else unit_name(unicodedata.normalize("NFKC", given))) in known:
        return unit
    usual = (
        "|".join(CLOCK_FORMATS)
        if known is CLOCK_FORMATS
        else _USUAL_TIME_UNITS
        if known is TIME_UNITS
        else _USUAL_TEMPERATURE_UNITS
    )
    raise TableError(None, f"{flag} {quoted(given)} does not fit this column; give one of {usual}")


def _select_readings(
    table: MeasurementTable, time: Column, temperature: Column, separator: str, notes: list[str]
) -> list[TableRow]:
    """Return the rows that are readings, without comments, summaries and the like."""
    readings, skipped, width = [], [], len(table.columns)
    swallowed = re.compile(rf"\n[^\n]*\d\s*{re.escape(separator)}\s*-?\d")
    for row in table.body:
        if row.error and not row.is_comment:
            raise TableError(row.line, row.error)
        if any("\n" in cell and swallowed.search(cell) for cell in row.cells):
            raise TableError(row.line, "a quotation mark opens here and takes in the readings below; close it")
        if _is_annotation(row, time.cell(row), temperature.cell(row)) or row.cells == table.header:
            skipped.append(row)
        elif any(map(is_value, row.cells[width:])):
            problem = f"{quoted(separator.join(row.cells))} has {len(row.cells)} cells, not {width}"
            raise TableError(
                row.line, f"{problem}; name every column in the header, and put numbers with commas in quotes"
            )
        elif len(readings) == MAX_READINGS:
            raise TableError(row.line, _TOO_MANY)
        else:
            readings.append(row)
    _check_skipped(skipped, readings, temperature.indexes[0], notes)
    return readings


def _check_one_sensor(table: MeasurementTable, readings: Sequence[TableRow], time: Column, temperature: Column) -> None:
    """Refuse a log in which several sensors alternate, since one curve through them all would mean nothing."""
    rows = readings[:_SAMPLED_LINES]
    cells = (match_quantity(row.at(temperature.indexes[0])) for row in rows)
    values = [float(found[0].replace(",", ".")) for cell in cells if cell and (found := _DIGITS.match(cell["digits"]))]
    if values in (sorted(values), sorted(values, reverse=True)):
        return
    for column in table.columns:
        labels = [row.at(column.number - 1) for row in rows]
        count = len(set(labels))
        if column.number - 1 in (*time.indexes, *temperature.indexes) or not 2 <= count <= len(labels) // 2:
            continue
        repeats = [earlier == later for earlier, later in zip(labels, labels[count:], strict=False)]
        changes = [earlier != later for earlier, later in pairwise(labels)]
        if min(sum(repeats) / len(repeats), sum(changes) / len(changes)) >= 0.8:
            raise TableError(
                rows[1].line,
                f"{count} sensors take turns, as {column} shows with {quoted(labels[0])} and {quoted(labels[1])}; "
                f"no flag can separate them, so keep only the lines of one{table.describe_columns()}",
            )


def _seconds_in_window(
    file: MeasurementFile, timeline: Timeline, times: Sequence[Cell], notes: list[str]
) -> dict[int, float]:
    """Return, by line, the seconds since the start of each reading that lies within --from and --to."""
    earliest = times[timeline.seconds.index(min(timeline.seconds))]
    start = timeline.zero if file.start is None else timeline.locate(file.start, "--from")
    end = math.inf if file.end is None else timeline.locate(file.end, "--to")
    if file.start is None and min(timeline.seconds) < start:
        raise earliest.error("is a time before the start; say with --from where time counts from")
    if file.start is not None or start:
        notes.append(f"times count from {quoted(earliest.text if file.start is None else str(file.start))}")
    each = zip(times, timeline.seconds, strict=True)
    return {cell.line: since for cell, at in each if (since := round(at - start, 6)) >= 0 and round(end - at, 6) >= 0}


def _is_annotation(row: TableRow, time: Cell, temperature: Cell) -> bool:
    """Return whether the row is a comment, a summary or the like, and not a reading, even a malformed one."""
    first = next(cell for cell in row.cells if cell)
    if row.is_comment or _SUMMARY.match(first):
        return True
    if is_value(time.text):
        return False
    return not (_STARTS_LIKE_A_NUMBER.match(time.text) and temperature.text)


def _check_skipped(
    skipped: Sequence[TableRow], readings: Sequence[TableRow], temperature: int, notes: list[str]
) -> None:
    for row in skipped:
        among_readings = readings and row.line < readings[-1].line
        if among_readings and not row.is_comment and is_value(row.at(temperature)):
            problem = f"the temperature {quoted(row.at(temperature))} has no time that can be read"
            raise TableError(row.line, f"{problem} in {quoted(' '.join(row.cells))}; correct the line or delete it")
    if skipped:
        example = quoted(" ".join(skipped[0].cells).strip())
        notes.append(f"left out {_format_lines([row.line for row in skipped])}: not a reading, as in {example}")


def _note_gap(seconds: Sequence[float], times: Sequence[Cell], notes: list[str]) -> None:
    steps = [abs(later - earlier) for earlier, later in pairwise(seconds)]
    longest = max(steps)
    if longest >= 3600 and longest > 3 * sorted(steps)[len(steps) // 2] and ":" in times[0].text:
        line = times[steps.index(longest) + 1].line
        notes.append(f"{longest:g} s pass before line {line}; if the clock was put forward there, correct the times")


def _format_lines(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"
