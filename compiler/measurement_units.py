"""From a column's cells to seconds and degrees Celsius."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from .measurement_cells import Cell, Stamp, calendars, decimal_marks, is_date, number, stamp
from .measurement_columns import SCALES, SECONDS, Column, words
from .report import quoted

_DAY = 86_400
_ABSOLUTE_ZERO = -273.15
_SINCE_1970 = 1e9
_SPREADSHEET_DAYS = (30_000, 80_000)


def celsius_of(
    cells: Sequence[Cell], column: Column, others: Sequence[Cell], separator: str, notes: list[str]
) -> list[float]:
    marks = _marks(cells, others, separator)
    if not marks and any(re.match(r"\d{2,3}[.,]", cell.text) for cell in cells):
        # Nobody logs tens of thousands of degrees, so 20,125 is a fraction.
        marks = {mark for cell in cells for mark in ".," if mark in cell.text}
    found = []
    for cell, value, unit in _quantities(cells, column, marks, SCALES, ("C", "°C"), notes):
        scale = SCALES[unit]
        if scale != "C":
            notes.append(f"temperatures were converted from {'°F' if scale == 'F' else 'K'} to °C")
            value = round((value - 32) / 1.8 if scale == "F" else value + _ABSOLUTE_ZERO, 10)
        if value < _ABSOLUTE_ZERO:
            raise cell.error("is below absolute zero; correct it, or leave the cell empty if the reading is missing")
        found.append(value)
    return found


def seconds_of(
    cells: Sequence[Cell], column: Column, others: Sequence[Cell], separator: str, notes: list[str]
) -> list[float]:
    """In the order of the file, which is that of time or its reverse."""
    if stamp(cells[0].text) or is_date(cells[0].text):
        seconds, relative = _clock_seconds(cells, column, notes), True
    else:
        seconds, relative = _counted_seconds(cells, column, _marks(cells, others, separator), notes)
    _check_order(seconds, cells, column)
    origin = min(seconds)
    if relative:
        notes.append(f"times count from {quoted(cells[seconds.index(origin)].text)}")
        return [round(value - origin, 6) for value in seconds]
    if origin < 0:
        raise cells[seconds.index(origin)].error("is a time before the start; count from 0, or delete the line")
    return seconds


def _marks(cells: Sequence[Cell], others: Sequence[Cell], separator: str) -> set[str]:
    # Between commas, a point is the decimal mark unless quoted cells show otherwise; a quoted comma may be either.
    pointed = separator == "," and not any("," in cell.text for cell in cells)
    return decimal_marks(cells) or decimal_marks(others) or ({"."} if pointed else set())


def _quantities(
    cells: Sequence[Cell],
    column: Column,
    marks: set[str],
    units: Collection[str],
    usual: tuple[str, str],
    notes: list[str],
) -> Iterator[tuple[Cell, float, str]]:
    """Each cell's number and unit: its own, else the heading's, else the only one in the column, else the usual."""
    read = [(cell, *number(cell, marks, notes)) for cell in cells]
    spelt = {written: "".join(words(written)).removeprefix("degrees").removeprefix("deg") for _, _, written in read}
    given = set(spelt.values()) - {""}
    common = column.unit(units) or (next(iter(given)) if len(given) == 1 else None)
    for cell, value, written in read:
        if spelt[written] and spelt[written] not in units:
            raise cell.error(f"is not a number in a known unit; correct it, or convert the column to {usual[1]}")
        if not spelt[written] and common is None:
            if given:
                raise cell.error("has no unit, and other lines have several; add it")
            common = _usual_unit(column, units, usual, notes)
        unit = spelt[written] or common
        if unit is None or unit not in units:
            raise next(each for each, _, other in read if other).error("is not a number in a known unit; correct it")
        yield cell, value, unit


def _usual_unit(column: Column, units: Collection[str], usual: tuple[str, str], notes: list[str]) -> str:
    advice = f"put the unit in the header, in brackets, as in ({usual[1]})"
    if column.remark is not None:
        raise column.heading.error(f"names no known unit; {advice}")
    usual_names = {"s", "sec", "secs", "second", "seconds", "c", "degc", "celsius", "us", "day", "days"}
    marked = re.findall(r"(?:°|deg|units?\W*|[(\[]) ?([a-z])\b", column.title.lower())
    for word in (*marked, *(word for word in words(column.title) if len(word) > 1)):
        if word in units and word not in usual_names:
            raise column.heading.error(f'names no unit, and the text above it mentions "{word}"; {advice}')
    notes.append(f"{'times' if usual[1] == 's' else 'temperatures'} have no unit, and were taken as {usual[1]}")
    return usual[0].lower()


def _counted_seconds(
    cells: Sequence[Cell], column: Column, marks: set[str], notes: list[str]
) -> tuple[list[float], bool]:
    """Also whether they count from a distant date."""
    assumed: list[str] = []
    read = list(_quantities(cells, column, marks, SECONDS, ("s", "s"), assumed))
    _, first, unit = read[0]
    notes += assumed
    if any("no unit" in note for note in assumed):
        as_days = _SPREADSHEET_DAYS[0] < first < _SPREADSHEET_DAYS[1] or all(0 <= value < 1 for _, value, _ in read)
        if as_days or first > 10 * _SINCE_1970:
            units = "(s) or (days), as a spreadsheet counts" if as_days else "(s), (ms), (us) or (ns)"
            raise cells[0].error(f"may not be in seconds; put the unit in the header: {units}")
    notes += [
        f"times were converted from {name} to s" for name in sorted({each for *_, each in read}) if SECONDS[name] != 1
    ]
    return [round(value * SECONDS[each], 9) for _, value, each in read], first * SECONDS[unit] > _SINCE_1970


def _clock_seconds(cells: Sequence[Cell], column: Column, notes: list[str]) -> list[float]:
    stamps = []
    for cell in cells:
        found = Stamp(cell.text, 0, False, False, False) if is_date(cell.text) else stamp(cell.text)
        if found is None:
            raise cell.error("is not a clock time like those above; write it as in 14:05:30")
        if stamps and (bool(found.day), found.zoned) != (bool(stamps[0].day), stamps[0].zoned):
            raise cell.error(f"is not written like {quoted(cells[0].text)}; give all times a date or zone, or none")
        stamps.append(found)
    if not any(each.has_seconds for each in stamps):
        for (earlier, later), cell in zip(pairwise(stamps), cells[1:], strict=True):
            if earlier == later:
                raise cell.error("is also the time of the line before; save the times with their seconds")
    if stamps[0].day:
        return _dated_seconds(stamps, cells, column)
    two_ways = next((cell for cell, each in zip(cells, stamps, strict=True) if each.two_ways), None)
    divisor = _clock_divisor(two_ways, column) if two_ways else 1
    seconds, days = [], 0
    for cell, each in zip(cells, stamps, strict=True):
        value = each.seconds / (divisor if each.two_ways else 1)
        if seconds and _DAY / 2 < seconds[-1] - days * _DAY - value < _DAY:
            days += 1
            notes.append(f"the clock passes midnight on line {cell.line}")
        seconds.append(value + days * _DAY)
    return seconds


def _clock_divisor(cell: Cell, column: Column) -> int:
    heading = column.heading.text.lower()
    if re.search(r"\bhh?:m", heading):
        return 1
    if re.search(r"\bm(?:m|in)?:s", heading):
        return 60
    raise cell.error('could be hours and minutes, or minutes and seconds; add "(hh:mm)" or "(mm:ss)" to the header')


def _dated_seconds(stamps: Sequence[Stamp], cells: Sequence[Cell], column: Column) -> list[float]:
    found = calendars([Cell(cell.line, each.day) for cell, each in zip(cells, stamps, strict=True)])
    if order := re.search(r"\b(dd?\W+m|mm?\W+d|y+\W+m)", column.heading.text.lower()):
        found = {form: days for form, days in found.items() if form[1].lower() == order[1][0]} or found
    first = stamps[0].day
    readings = [{text: (day - days[first]).days for text, day in days.items()} for days in found.values()]
    for cell, each in zip(cells, stamps, strict=True):
        if any(other[each.day] != readings[0][each.day] for other in readings):
            advice = 'add "(dd/mm/yyyy)" or "(mm/dd/yyyy)" to the header, or write dates as in 2024-02-01'
            raise cell.error(f"could have the day or the month first; {advice}")
    return [readings[0][each.day] * _DAY + each.seconds for each in stamps]


def _check_order(seconds: Sequence[float], cells: Sequence[Cell], column: Column) -> None:
    steps = [later - earlier for earlier, later in pairwise(seconds)]
    if not any(steps):
        raise cells[-1].error("is the time of every reading; give each its own")
    # Without a header, a column that only falls may as well be the temperature.
    if all(step <= 0 for step in steps) and (column.heading.text or stamp(cells[0].text)):
        return
    for step, (earlier, later) in zip(steps, pairwise(cells), strict=True):
        if step < 0:
            advice = "keep one run, sorted by time" if column.heading.text else "add a header that names the columns"
            raise later.error(f"is earlier than {quoted(earlier.text)} on line {earlier.line}; {advice}")
