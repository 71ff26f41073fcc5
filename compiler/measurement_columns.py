"""Finding the header of a table of measurements, and in it the columns of time and temperature."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .measurement_cells import Cell, TableError, is_date, is_missing, is_value, quantity, stamp
from .report import quoted

Kind = Literal["time", "temperature", "other", "unknown"]

SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "sek", "sekunden"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "mins", "minute", "minutes", "minuten", "minutos"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours", "stunden"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
}
SCALES = {
    **dict.fromkeys(("c", "degc", "oc", "celsius", "centigrade"), "C"),
    **dict.fromkeys(("f", "degf", "fahrenheit"), "F"),
    **dict.fromkeys(("k", "degk", "kelvin", "kelvins"), "K"),
}
_TIME_WORDS = {
    *("time", "times", "timestamp", "datetime", "date", "elapsed", "duration", "clock", "epoch", "uptime"),
    *("zeit", "uhrzeit", "zeitstempel", "datum", "temps", "heure", "tiempo", "tempo", "hora", "fecha", "tijd"),
}
_OTHER_WORDS = {"humidity", "rh", "dew", "dewpoint", "index", "pressure", "voltage", "battery", "interval", "unit"}
_COUNTING_WORDS = {"no", "nr", "n", "id", "row", "sample", "record", "number"}
_LABEL_WORDS = {"type", "probe", "sensor", "channel", "ch"}
_BRACKETS = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_MOST_TITLE_ROWS = 200
_ADD_HEADER = 'begin the file with a header that names them, such as "time (s)" and "temperature (°C)"'


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(("#", "//", "%")) and not is_missing(self.cells[0])


@dataclass(frozen=True)
class Column:
    indexes: tuple[int, ...]
    """More than one where a date, or a unit, has a column of its own."""
    heading: Cell
    title: str = ""
    """The text above the header."""

    def cell(self, row: Row) -> Cell:
        parts = [row.at(index) for index in self.indexes]
        return Cell(row.line, parts[0] if is_missing(parts[0]) else " ".join(parts).strip())

    def unit(self, units: Iterable[str]) -> str | None:
        return _unit(self.heading.text, set(units))

    @property
    def remark(self) -> str | None:
        """What the heading has in brackets, or after a slash."""
        found = _BRACKETS.search(self.heading.text) or re.search(r"/ ?(\w{1,3})$", self.heading.text)
        return found[1] if found else None


@dataclass(frozen=True)
class Columns:
    time: Column
    temperature: Column
    header: list[str]
    count: int


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text.replace("mS", "ms")).lower())


def find_columns(rows: Sequence[Row], notes: list[str]) -> tuple[Columns, Sequence[Row]]:
    """The columns, and the rows below the header."""
    top, start = _find_header(rows)
    header, body = rows[top:start], rows[start:]
    first = next((row for row in body if _is_reading(row)), body[0])
    count = max(len(row.cells) for row in header or [first])
    line, title = rows[top].line, " ".join(cell for row in rows[:top] for cell in row.cells)
    headings = [_heading(header, index) for index in range(count)]
    columns = [Column((index,), Cell(line, heading), title) for index, heading in enumerate(headings)]
    kinds = [_kind(heading, first.at(index)) for index, heading in enumerate(headings)]
    unnamed = [index for index, kind in enumerate(kinds) if kind == "unknown" and is_value(first.at(index))]
    absent = [kind for kind in ("time", "temperature") if kind not in kinds]
    if absent and len(absent) != len(unnamed):
        fault = f"cannot tell which column is the {' and which the '.join(absent)}"
        raise TableError(line, f"{fault} in {quoted(' | '.join(rows[top].cells))}; {_ADD_HEADER}")
    for kind, index in zip(absent, unnamed, strict=False):
        kinds[index] = "time" if kind == "time" else "temperature"
        notes.append(f"column {index + 1} was taken as the {kind}")
    time = _time([each for each, kind in zip(columns, kinds, strict=True) if kind == "time"], first)
    temperature = _only(
        [each for each, kind in zip(columns, kinds, strict=True) if kind == "temperature"], "temperature"
    )
    time, temperature = _with_units(time, first, set(SECONDS)), _with_units(temperature, first, set(SCALES))
    if top:
        notes.append(f"what stands above line {line} was taken as a title")
    if header and count > 2:
        notes.append(f"read the columns {quoted(time.heading.text)} and {quoted(temperature.heading.text)}")
    return Columns(time, temperature, header[0].cells if header else [], count), body


def _find_header(rows: Sequence[Row]) -> tuple[int, int]:
    """The indexes of the header's first row and of the first row after it."""
    early = rows[:_MOST_TITLE_ROWS]
    named = [index for index, row in enumerate(early) if _names_both(row)]
    after = named[0] if named else 0
    start = next((index for index in range(after, len(early)) if _is_reading(early[index])), None)
    if start is None:
        raise TableError(None, "found no readings; give a time and a temperature on each line, as in 10,59.7")
    if named and any(_is_reading(row) and is_value(row.cells[0]) for row in early[:after]):
        raise TableError(early[after].line, "this header has readings above it; keep one table, with its header first")
    above = [index for index in named if index < start and not _is_units(early[index])] or named[:1]
    texts = [
        index for index in range(start) if len(early[index].cells) > 1 and not any(map(is_value, early[index].cells))
    ]
    if not above and not texts:
        single = start and len(early[start - 1].cells) == 1 and len(words(early[start - 1].cells[0])) == 1
        top = start - 1 if single and _kind(early[start - 1].cells[0], "") != "unknown" else None
        first = next(index for index, row in enumerate(early) if is_value(row.cells[0]) or index == start)
        return (first, first) if top is None else (top, start)
    top = (above or [index for index in texts if not _is_units(early[index])] or texts)[-1]
    end = top + 1
    while end < start and _is_units(early[end]):
        end += 1
    return top, end


def _is_reading(row: Row) -> bool:
    return not row.is_comment and sum(map(is_value, row.cells)) >= 2


def _names_both(row: Row) -> bool:
    return not any(map(is_value, row.cells)) and {"time", "temperature"} <= {_kind(cell, "") for cell in row.cells}


def _is_units(row: Row) -> bool:
    known = {*SECONDS, *SCALES, "hh", "mm", "ss", "deg", "degrees"}
    said = [words(cell) for cell in row.cells if cell]
    bracketed = all(_BRACKETS.fullmatch(cell) for cell in row.cells if cell)
    named = any(word in _TIME_WORDS or word.startswith("temp") for cell in said for word in cell)
    return (
        not named
        and not any(map(is_value, row.cells))
        and (bracketed or any(cell and set(cell) <= known for cell in said))
    )


def _heading(header: Sequence[Row], index: int) -> str:
    name, *units = [row.at(index) for row in header] or [""]
    return " ".join([name.lstrip("#/ "), *(f"({unit.strip('()[]')})" for unit in units if unit)]).strip()


def _kind(heading: str, sample: str) -> Kind:
    said = words(heading)
    name = _BRACKETS.sub("", heading).strip("# ")
    written = found["unit"] if (found := quantity(sample)) else ""
    if stamp(sample) or is_date(sample):
        return "time"
    if _OTHER_WORDS.intersection(said) or "%" in heading:
        return "other"
    if any(word.startswith("temp") and word not in _TIME_WORDS for word in said) or "°" in heading + written:
        return "temperature"
    if _unit(heading, set(SCALES)) and len(name) > 1:
        return "temperature"
    if _TIME_WORDS.intersection(said) or _unit(heading, set(SECONDS)) or written.lower() in SECONDS:
        return "time"
    if _unit(heading, set(SCALES)) or written.lower() in SCALES or re.fullmatch(r"T[_ ]?\d*", name):
        return "temperature"
    if name == "t":
        return "time"
    return "other" if heading == "#" or (said and set(said) <= _COUNTING_WORDS) else "unknown"


def _unit(heading: str, units: set[str]) -> str | None:
    for part in (*_BRACKETS.findall(heading), *re.findall(r"° ?(\w+)", heading)):
        said = words(part)
        if not _LABEL_WORDS.intersection(said) and (found := [word for word in said if word in units]):
            return found[-1]
    said = words(_BRACKETS.sub("", heading))
    if len(said) > 1 and said[-2] in _LABEL_WORDS and len(said[-1]) == 1:
        said.pop()
    return next((word for word in reversed(said) if word in units and (len(word) > 1 or word == said[-1])), None)


def _time(columns: Sequence[Column], first: Row) -> Column:
    elapsed = [each for each in columns if each.unit(SECONDS) and quantity(each.cell(first).text)]
    clocks = [each for each in columns if stamp(each.cell(first).text)]
    dates = [each for each in columns if each not in clocks and not quantity(each.cell(first).text)]
    dates += [each for each in columns if is_date(each.cell(first).text) and each not in dates]
    if not elapsed and len(clocks) == len(dates) == 1 and len(columns) == 2:
        heading = Cell(clocks[0].heading.line, f"{dates[0].heading.text} {clocks[0].heading.text}")
        return replace(clocks[0], indexes=dates[0].indexes + clocks[0].indexes, heading=heading)
    return _only(elapsed or [each for each in columns if each not in dates] or columns, "time")


def _only(columns: Sequence[Column], kind: str) -> Column:
    if len(columns) > 1:
        names = " and ".join(quoted(each.heading.text or f"column {each.indexes[0] + 1}") for each in columns[:4])
        raise TableError(columns[0].heading.line, f"{names} could each be the {kind}; delete all but one of them")
    return columns[0]


def _with_units(column: Column, first: Row, units: set[str]) -> Column:
    """Some loggers write the unit in the next column."""
    beside = column.indexes[-1] + 1
    said = words(first.at(beside))
    if len(said) == 1 and said[0] in units and not is_value(first.at(beside)):
        return replace(column, indexes=(*column.indexes, beside))
    return column
