"""Finds the header of a table of measurements, and chooses its columns of time and temperature."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..findings import quoted
from ..source.tables import TableError
from .cells import Cell, is_date, is_missing, is_value, match_quantity, parse_clock_time

TIME_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
}
TEMPERATURE_UNITS = {
    **dict.fromkeys(("c", "degc", "oc", "celsius", "centigrade"), "C"),
    **dict.fromkeys(("f", "degf", "fahrenheit"), "F"),
    **dict.fromkeys(("k", "degk", "kelvin", "kelvins"), "K"),
}
_TIME_NAME = re.compile(r"(?i:.*time.*)|t")
_TEMPERATURE_NAME = re.compile(r"(?i:.*temp(?!s|o).*)|T")
_LABEL_WORDS = {"type", "probe", "sensor", "channel", "ch", "thermocouple", "tc"}
_BEFORE_A_UNIT = re.compile(r".*(?:temp|time)|elapsed|deg|in$|t$")
_DEGREES = re.compile(r"° ?([\w/]+)")
_SCALED = re.compile(r"(?<![A-Za-z\d])(?:0[.,]\d+|10+|[x×]\d+|m(?=°))")  # noqa: RUF001 - a multiplication sign
_INTERVAL_NAME = re.compile(r"(?i)interval|period|delta|step|\bdt\b|Δ")
_BRACKETS = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_MAX_TITLE_ROWS = 200
_MAX_LISTED = 20


class TableRow(NamedTuple):
    """A row that is not blank, with any error from splitting it into cells."""

    line: int
    cells: list[str]
    error: str | None = None

    def at(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(("#", "//", "%")) and not is_missing(self.cells[0])

    @property
    def is_reading(self) -> bool:
        return not self.is_comment and sum(map(is_value, self.cells)) >= 2


@dataclass(frozen=True)
class Column:
    """A column of the table, numbered from 1."""

    number: int
    heading: str
    sample: str
    """The column's first value, or else its first cell."""
    indexes: tuple[int, ...]
    """The indexes of its cells in a row. There are two where a date or a unit has a column of its own."""

    def __str__(self) -> str:
        return f"column {self.number}" + (f" {quoted(self.heading)}" if self.heading else "")

    def cell(self, row: TableRow) -> Cell:
        if len(self.indexes) == 1:
            return Cell(row.line, row.at(self.indexes[0]))
        parts = [row.at(index) for index in self.indexes]
        return Cell(row.line, parts[0] if is_missing(parts[0]) else " ".join(parts).strip())

    def unit(self, units: Collection[str]) -> str | None:
        """Return which of these units the heading states."""
        return _heading_unit(self.heading, units)

    def has_unit(self, units: Collection[str]) -> bool:
        """Return whether the heading or the first value has one of these units."""
        found = match_quantity(self.sample)
        return found is not None and bool(self.unit(units) or unit_name(found["unit"]) in units)

    @property
    def is_clock(self) -> bool:
        return parse_clock_time(self.sample) is not None or is_date(self.sample)


class MeasurementTable(NamedTuple):
    """The columns of a file, its header row, and the rows below the header."""

    columns: list[Column]
    header: list[str]
    body: Sequence[TableRow]

    def describe_columns(self) -> str:
        lines = [f"\n  {each}: {quoted(each.sample)}, …" for each in self.columns[:_MAX_LISTED]]
        more = f"\n  and {len(self.columns) - _MAX_LISTED:,} more" if len(self.columns) > _MAX_LISTED else ""
        return f"\nThe columns are:{''.join(lines)}{more}"


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text.replace("mS", "ms")).lower())


def unit_name(written: str) -> str:
    """Return a unit as it is written in the keys of `TIME_UNITS` and `TEMPERATURE_UNITS`."""
    return "".join(_words(written)).removeprefix("degrees").removeprefix("deg")


def find_table(rows: Sequence[TableRow], notes: list[str]) -> MeasurementTable:
    """Split the rows into a title, a header and a body, and describe each column."""
    top, start = _find_header(rows)
    header, body = rows[top:start], rows[start:]
    readings = [row for row in body[:_MAX_TITLE_ROWS] if row.is_reading] or body[:1]
    if top:
        notes.append(f"what stands above line {rows[top].line} was taken as a title")
    columns = []
    for index in range(max(len(row.cells) for row in header or readings)):
        cells = [row.at(index) for row in readings]
        first = next((row for row, cell in zip(readings, cells, strict=True) if is_value(cell)), readings[0])
        column = Column(index + 1, _heading(header, index), first.at(index), (index,))
        # Some loggers write the unit in the next column.
        beside = first.at(index + 1)
        if (
            match_quantity(column.sample)
            and unit_name(beside) in {*TIME_UNITS, *TEMPERATURE_UNITS}
            and not is_value(beside)
        ):
            column = replace(column, sample=f"{column.sample} {beside}", indexes=(index, index + 1))
        columns.append(column)
    return MeasurementTable(columns, header[0].cells if header else [], body)


def choose_columns(
    table: MeasurementTable, given_time: str | int | None, given_temperature: str | int | None
) -> tuple[Column | None, Column | None]:
    """Return the columns of time and temperature: those that were given, or else those that are unambiguous."""
    time, temperature = (
        _named_column(table, given_time, "--time"),
        _named_column(table, given_temperature, "--temperature"),
    )
    if time and time == temperature:
        raise TableError(None, f"--time and --temperature are both {time}; give two columns{table.describe_columns()}")
    usable = [each for each in table.columns if is_value(each.sample)]
    if time is None:
        others = [each for each in usable if each != temperature]
        elapsed = [each for each in others if each.has_unit(TIME_UNITS) and not _INTERVAL_NAME.search(each.heading)]
        clocks = [each for each in others if parse_clock_time(each.sample)] or [
            each for each in others if each.is_clock
        ]
        time = _only(elapsed or clocks or [each for each in others if _TIME_NAME.fullmatch(each.heading)])
    numbers = [each for each in usable if each != time and not each.is_clock]
    if temperature is None:
        named = [each for each in numbers if _TEMPERATURE_NAME.fullmatch(each.heading)]
        temperature = _only(named)
        # "Temperature (°C)" is the one, but beside "Water", "Room temp (°C)" need not be.
        if temperature is None or len(set(_words(temperature.heading)) - {*TEMPERATURE_UNITS, "deg"}) > 1:
            temperature = _only([each for each in numbers if each in named or _may_be_temperature(each, table)])
    if len(usable) == 2 and not (time and temperature):
        ordered = usable[::-1] if usable[1] == time or usable[0] == temperature else usable
        time, temperature = time or ordered[0], temperature or ordered[1]
    return time and _with_date(time, usable), temperature


def _named_column(table: MeasurementTable, given: str | int | None, flag: str) -> Column | None:
    if given is None:
        return None
    name = " ".join(str(given).casefold().split())
    found = (
        [each for each in table.columns if str(each.number) == name]
        or [each for each in table.columns if each.heading.casefold() == name]
        or [each for each in table.columns if _BRACKETS.sub("", each.heading).strip().casefold() == name]
    )
    if len(found) != 1:
        problem = f"{len(found)} columns are named so; give its number" if found else "there is no such column"
        raise TableError(None, f"{flag} {quoted(str(given))}: {problem}.{table.describe_columns()}")
    return found[0]


def _only(columns: Sequence[Column]) -> Column | None:
    return columns[0] if len(columns) == 1 else None


def _may_be_temperature(column: Column, table: MeasurementTable) -> bool:
    """Return whether the column has no unit of another kind, and does not just number the rows."""
    if column.has_unit(TEMPERATURE_UNITS):
        return True
    cells = [cell for row in table.body[:_MAX_TITLE_ROWS] if is_value(cell := row.at(column.number - 1))]
    counts = any(cells == [str(first + index) for index in range(len(cells))] for first in (0, 1))
    return not (counts or _BRACKETS.search(column.heading) or "%" in column.heading or column.has_unit(TIME_UNITS))


def _with_date(time: Column, columns: Sequence[Column]) -> Column:
    """Join a time of day to the table's column of dates, if there is one."""
    clock, day = parse_clock_time(time.sample), _only([each for each in columns if is_date(each.sample)])
    if clock is None or clock.day or day is None:
        return time
    return replace(time, indexes=day.indexes + time.indexes, heading=f"{day.heading} {time.heading}".strip())


def _find_header(rows: Sequence[TableRow]) -> tuple[int, int]:
    """Return the indexes of the header's first row and of the first row after the header."""
    early = rows[:_MAX_TITLE_ROWS]
    named = [index for index, row in enumerate(early) if _names_time_and_temperature(row)]
    after = named[0] if named else 0
    start = next((index for index in range(after, len(early)) if early[index].is_reading), None)
    if start is None:
        raise TableError(None, "found no readings; give a time and a temperature on each line, as in 10,59.7")
    if named and any(row.is_reading and is_value(row.cells[0]) for row in early[:after]):
        raise TableError(early[after].line, "this header has readings above it; keep one table, with its header first")
    above = [index for index in named if index < start and not _is_unit_row(early[index])] or named[:1]
    texts = [
        index for index in range(start) if len(early[index].cells) > 1 and not any(map(is_value, early[index].cells))
    ]
    if not above and not texts:
        first = next(index for index, row in enumerate(early) if is_value(row.cells[0]) or index == start)
        # One name above pairs of numbers may head one column with decimal commas.
        name = early[start - 1].cells[0] if start else ""
        is_headed = _TEMPERATURE_NAME.fullmatch(name) and " " not in name
        return (start - 1, start) if is_headed else (first, first)
    top = (above or [index for index in texts if not _is_unit_row(early[index])] or texts)[-1]
    end = top + 1
    while end < start and _is_unit_row(early[end]):
        end += 1
    return top, end


def _names_time_and_temperature(row: TableRow) -> bool:
    times = {cell for cell in row.cells if _TIME_NAME.fullmatch(cell) or _heading_unit(cell, TIME_UNITS)}
    temperatures = {
        cell for cell in row.cells if _TEMPERATURE_NAME.fullmatch(cell) or _heading_unit(cell, TEMPERATURE_UNITS)
    }
    return bool(times and temperatures and len(times | temperatures) > 1) and not any(map(is_value, row.cells))


def _is_unit_row(row: TableRow) -> bool:
    known = {*TIME_UNITS, *TEMPERATURE_UNITS, "hh", "mm", "ss", "deg", "degrees"}
    filled = [cell for cell in row.cells if cell]
    if any(is_value(cell) or _TIME_NAME.fullmatch(cell) or _TEMPERATURE_NAME.fullmatch(cell) for cell in filled):
        return False
    return all(map(_BRACKETS.fullmatch, filled)) or any(_words(cell) and set(_words(cell)) <= known for cell in filled)


def _heading(header: Sequence[TableRow], index: int) -> str:
    name, *units = [row.at(index) for row in header] or [""]
    return " ".join([*name.lstrip("#/ ").split(), *(f"({unit.strip('()[]')})" for unit in units if unit)])


def _heading_unit(heading: str, units: Collection[str]) -> str | None:
    """Return the unit that a heading states beyond doubt."""
    name = _BRACKETS.sub("", heading)
    if _SCALED.search(name):
        return None
    # With anything else in it, a bracket holds a rate, a scale or a label: (°C/min), (10 ms), (K-Typ).
    parts = [part for part in (*_BRACKETS.findall(heading), *_DEGREES.findall(name)) if not re.search(r"[\d/]", part)]
    if stated := {unit for part in parts if (unit := unit_name(part.removeprefix("in "))) in units}:
        return stated.pop() if len(stated) == 1 else None
    *before, last = _words(name) or [""]
    if last not in units:
        return None
    # A lone letter, as in "B", "Tank F" or "probe_k", is a label.
    follows_name = before and before[-1] not in _LABEL_WORDS and ("_" in name or _BEFORE_A_UNIT.match(before[-1]))
    return last if len(last) > 1 or follows_name else None
