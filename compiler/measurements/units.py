"""Converts a column's cells to seconds or to degrees Celsius."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from ..durations import parse_duration
from ..findings import quoted
from ..source.tables import TableError
from .cells import (
    Cell,
    ClockTime,
    date_interpretations,
    decimal_marks,
    is_date,
    match_quantity,
    number,
    parse_clock_time,
)
from .columns import TEMPERATURE_UNITS, TIME_UNITS, Column, unit_name

CLOCK_FORMATS = ("hh:mm", "mm:ss", "dd/mm/yyyy", "mm/dd/yyyy")

_DAY = 86_400
_ABSOLUTE_ZERO = -273.15
_MAX_ELAPSED_SECONDS = 1e9
"""A larger time is Unix time or a spreadsheet's date, and not the age of an experiment."""


def to_celsius(
    cells: Sequence[Cell], column: Column, given: str | None, others: Sequence[Cell], separator: str, notes: list[str]
) -> list[float]:
    """Return the temperatures. `given` is the unit from the flag, and `others` may show the decimal mark."""
    marks = _decimal_marks(cells, others, separator)
    if not marks and any(re.match(r"\d{2,3}[.,]", cell.text) for cell in cells):
        # Nobody logs tens of thousands of degrees, so 20,125 is a fraction.
        marks = {mark for cell in cells for mark in ".," if mark in cell.text}
    found = []
    for cell, value, unit in _quantities(cells, column, given, marks, TEMPERATURE_UNITS, notes):
        scale = TEMPERATURE_UNITS[unit]
        if scale != "C":
            notes.append(f"temperatures were converted from {'°F' if scale == 'F' else 'K'} to °C")
            value = round((value - 32) / 1.8 if scale == "F" else value + _ABSOLUTE_ZERO, 10)
        if value < _ABSOLUTE_ZERO:
            raise cell.error("is below absolute zero; correct it, or leave the cell empty if the reading is missing")
        found.append(value)
    return found


class Timeline:
    """A column of times in seconds, in the order of the file, which is that of time or its reverse."""

    def __init__(
        self,
        cells: Sequence[Cell],
        column: Column,
        given: str | None,
        others: Sequence[Cell],
        separator: str,
        notes: list[str],
    ) -> None:
        self._cells, self._is_clock = cells, column.is_clock
        self._time_format = (given or column.heading).lower()
        if column.is_clock:
            self.seconds = _clock_seconds(cells, self._time_format, notes)
        else:
            self._decimal_marks = _decimal_marks(cells, others, separator)
            read = list(_quantities(cells, column, given, self._decimal_marks, TIME_UNITS, notes))
            units = sorted({unit for *_, unit in read})
            notes += [f"times were converted from {unit} to s" for unit in units if TIME_UNITS[unit] != 1]
            self._unit = read[0][2]
            self.seconds = [round(value * TIME_UNITS[unit], 9) for _, value, unit in read]
        _check_order(self.seconds, cells, column)
        earliest = min(self.seconds)
        self.zero = earliest if column.is_clock or earliest > _MAX_ELAPSED_SECONDS else 0.0
        """Where time counts from, unless --from says otherwise."""

    def locate(self, given: str | float, flag: str) -> float:
        """Return the position among `seconds` of a time in the column's format, or of a duration since `zero`."""
        text = str(given).strip()
        with suppress(ValueError):
            return self.zero + parse_duration(text) / 1e9
        found = self._locate_clock_time(text) if self._is_clock else self._locate_elapsed(text)
        if found is None:
            advice = f"write it as the file writes {quoted(self._cells[0].text)}, or as a duration such as 90s or 5m"
            raise TableError(None, f"{flag} {quoted(text)} is not one of the file's times; {advice}")
        return found

    def _locate_elapsed(self, text: str) -> float | None:
        if match_quantity(text) is None:
            return None
        value, written = number(Cell(0, text), decimal_marks([Cell(0, text)]) or self._decimal_marks or {"."}, [])
        scale = TIME_UNITS.get(unit_name(written) or self._unit)
        return None if scale is None else round(value * scale, 9) + (self.zero if written else 0)

    def _locate_clock_time(self, text: str) -> float | None:
        wanted, first = _parse_time_or_date(text), _parse_time_or_date(self._cells[0].text)
        if wanted is None or first is None or (wanted.day and not first.day):
            return None
        # With no zone of its own, it is on the file's clock.
        shift = 0 if wanted.zoned else first.offset
        if wanted.day:
            clock_times = [each for cell in self._cells if (each := _parse_time_or_date(cell.text))]
            moment = _dated_seconds([*clock_times, wanted], [*self._cells, Cell(0, text)], self._time_format)[-1]
            return moment - shift
        scale = _clock_divisor(self._cells[0], self._time_format) if wanted.ambiguous and first.ambiguous else 1
        # A time of day is on the day that puts it among the readings or nearest to them.
        moment = wanted.seconds / scale - shift
        last = max(self.seconds)
        within = self.zero + (moment - self.zero) % _DAY if moment < _DAY else moment
        return within - _DAY if within - last > self.zero - (within - _DAY) else within


def _decimal_marks(cells: Sequence[Cell], others: Sequence[Cell], separator: str) -> set[str]:
    # Between commas, a point is the decimal mark unless quoted cells show otherwise; a quoted comma may be either.
    pointed = separator == "," and not any("," in cell.text for cell in cells)
    return decimal_marks(cells) or decimal_marks(others) or ({"."} if pointed else set())


def _quantities(
    cells: Sequence[Cell],
    column: Column,
    given: str | None,
    marks: set[str],
    units: Mapping[str, object],
    notes: list[str],
) -> Iterator[tuple[Cell, float, str]]:
    """Yield each cell's number and unit: its own, or the given one, or the heading's, or the only one in the column."""
    read = [(cell, *number(cell, marks, notes)) for cell in cells]
    unit_names = {written: unit_name(written) for written in {written for *_, written in read}}
    own, stated = set(unit_names.values()) - {""}, column.unit(units)
    for unit in (stated, *own):
        if given and unit and unit in units and units[unit] != units[given]:
            raise TableError(
                None, f"{column} is in {unit}, and not in {given}; leave the flag out, or correct the file"
            )
    common = given or stated or (next(iter(own)) if len(own) == 1 else None)
    for cell, value, written in read:
        if (unit := unit_names[written] or common) is None:
            raise cell.error("has no unit, and other lines have several; add it")
        if unit not in units:
            culprit = cell if written else next(each for each, _, other in read if other)
            raise culprit.error("is not a number in a known unit; correct it")
        yield cell, value, unit


def _parse_time_or_date(text: str) -> ClockTime | None:
    return ClockTime(text, 0, False, False, False) if is_date(text) else parse_clock_time(text)


def _clock_seconds(cells: Sequence[Cell], time_format: str, notes: list[str]) -> list[float]:
    clock_times = []
    for cell in cells:
        found = _parse_time_or_date(cell.text)
        if found is None:
            raise cell.error("is not a clock time like those above; write it as in 14:05:30")
        if clock_times and (bool(found.day), found.zoned) != (bool(clock_times[0].day), clock_times[0].zoned):
            raise cell.error(f"is not written like {quoted(cells[0].text)}; give all times a date or zone, or none")
        clock_times.append(found)
    if not any(each.has_seconds for each in clock_times):
        for (earlier, later), cell in zip(pairwise(clock_times), cells[1:], strict=True):
            if earlier == later:
                raise cell.error("is also the time of the line before; save the times with their seconds")
    if clock_times[0].day:
        return _dated_seconds(clock_times, cells, time_format)
    ambiguous = next((cell for cell, each in zip(cells, clock_times, strict=True) if each.ambiguous), None)
    divisor = _clock_divisor(ambiguous, time_format) if ambiguous else 1
    seconds, days = [], 0
    for cell, each in zip(cells, clock_times, strict=True):
        value = each.seconds / (divisor if each.ambiguous else 1)
        if seconds and _DAY / 2 < seconds[-1] - days * _DAY - value < _DAY:
            days += 1
            notes.append(f"the clock passes midnight on line {cell.line}")
        seconds.append(value + days * _DAY)
    return seconds


def _clock_divisor(cell: Cell, time_format: str) -> int:
    if re.search(r"\bhh?:m", time_format):
        return 1
    if re.search(r"\bm(?:m|in)?:s", time_format):
        return 60
    raise cell.error("could be hours and minutes, or minutes and seconds; add --time-unit hh:mm or --time-unit mm:ss")


def _dated_seconds(clock_times: Sequence[ClockTime], cells: Sequence[Cell], time_format: str) -> list[float]:
    found = date_interpretations([Cell(cell.line, each.day) for cell, each in zip(cells, clock_times, strict=True)])
    if order := re.search(r"\b(dd?\W+m|mm?\W+d|y+\W+m)", time_format):
        found = {each: days for each, days in found.items() if each[1].lower() == order[1][0]} or found
    first = clock_times[0].day
    readings = [{text: (day - days[first]).days for text, day in days.items()} for days in found.values()]
    for cell, each in zip(cells, clock_times, strict=True):
        if any(other[each.day] != readings[0][each.day] for other in readings):
            advice = "add --time-unit dd/mm/yyyy or --time-unit mm/dd/yyyy"
            raise cell.error(f"could have the day or the month first; {advice}")
    return [readings[0][each.day] * _DAY + each.seconds for each in clock_times]


def _check_order(seconds: Sequence[float], cells: Sequence[Cell], column: Column) -> None:
    steps = [later - earlier for earlier, later in pairwise(seconds)]
    if not any(steps):
        raise cells[-1].error("is the time of every reading; give each its own")
    # Without a header, a column that only falls may as well be the temperature.
    if all(step <= 0 for step in steps) and (column.heading or column.is_clock):
        return
    for step, (earlier, later) in zip(steps, pairwise(cells), strict=True):
        if step < 0:
            advice = "keep one run, sorted by time, or choose another column with --time"
            raise later.error(f"is earlier than {quoted(earlier.text)} on line {earlier.line}; {advice}")
