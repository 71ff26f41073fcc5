"""Parses one cell of a table of measurements: a number with its unit, a clock time or a date."""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime
from functools import lru_cache
from typing import NamedTuple

from ..findings import quoted
from ..source.tables import TableError

_QUANTITY = re.compile(
    r"'?(?P<sign>[+-]?) ?(?P<digits>\d{1,3}(?:[ ']\d{3})+(?:[.,]\d+)?|[.,]?\d[\d.,]*)(?P<power>e[+-]?\d{1,3})?"
    r" ?(?P<unit>(?:° ?|deg(?:rees)? ?)?[a-zμ]{0,12})\.?",
    re.IGNORECASE,
)
# Most cells match this, and need no further parsing. Exactly three decimals could be a group of thousands.
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(?:\.(?![0-9]{3}$)[0-9]{1,20})?")
_THOUSANDS = {mark: re.compile(rf"[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
_CLOCK_TIME = re.compile(
    r"'?(?:(?P<day>.{6,30}?)(?:,? +|T|_))??(?P<first>\d{1,4}):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?"
    r"(?P<fraction>[.,]\d{1,9})? ?(?:(?P<half>[ap])\.?m\.?)? ?"
    r"(?P<zone>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?",
    re.IGNORECASE,
)
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}")
_MISSING = re.compile(
    r"|[-—?*.]+|#?n/?a|n\.a\.|[+-]?nan|null|none|nil|missing|err(?:or)?|ol|#[\w/]+[!?]|-9999?(?:[.,]0+)?"
)
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y", "%a %d %b %Y"),
)
_MAX_CELL_CHARS = 64


class Cell(NamedTuple):
    """A cell's text, with its line for error messages."""

    line: int
    text: str

    def error(self, message: str) -> TableError:
        return TableError(self.line, f"{quoted(self.text)} {message}")


class ClockTime(NamedTuple):
    """A time of day, with its date if it has one."""

    day: str
    """The date as it is written, or empty."""
    seconds: float
    """The seconds since midnight, in UTC if the time names a zone."""
    has_seconds: bool
    ambiguous: bool
    """The time could be minutes and seconds, and was read as hours and minutes."""
    zoned: bool
    offset: int = 0
    """The zone's offset from UTC, in seconds."""


def is_missing(text: str) -> bool:
    """Return whether the text is what loggers and spreadsheets write for a missing reading."""
    return _MISSING.fullmatch(text.casefold()) is not None


def is_value(text: str) -> bool:
    """Return whether the text is a number, a clock time or a date."""
    return match_quantity(text) is not None or parse_clock_time(text) is not None or is_date(text)


def is_date(text: str) -> bool:
    return _DATE.fullmatch(text) is not None


def match_quantity(text: str) -> re.Match[str] | None:
    """Match a number with an optional unit. The groups are `sign`, `digits`, `power` and `unit`."""
    return _QUANTITY.fullmatch(text) if len(text) <= _MAX_CELL_CHARS else None


def parse_clock_time(text: str) -> ClockTime | None:
    found = _CLOCK_TIME.fullmatch(text) if ":" in text and len(text) <= _MAX_CELL_CHARS else None
    if found is None or ";" in text or "\t" in text:
        return None
    first, second, day = int(found["first"]), int(found["second"]), found["day"] or ""
    fraction = float((found["fraction"] or "0").replace(",", "."))
    if found["half"]:
        first = first % 12 + 12 * (found["half"].lower() == "p")
    if found["fraction"] and not found["third"]:
        return ClockTime(day, first * 60 + second + fraction, True, False, False)
    offset = (int(found["hours"] or 0) * 3600 + int(found["minutes"] or 0) * 60) * (-1 if found["sign"] == "-" else 1)
    seconds = first * 3600 + second * 60 + int(found["third"] or 0) + fraction - offset
    zoned = bool(found["zone"] or found["sign"])
    ambiguous = not (found["third"] or day or found["half"] or zoned)
    return ClockTime(day, seconds, bool(found["third"]), ambiguous, zoned, offset)


def date_interpretations(days: Sequence[Cell]) -> dict[str, dict[str, date]]:
    """Return what the dates mean in each format that fits all of them."""
    found: dict[str, dict[str, date]] = {date_format: {} for date_format in _DATE_FORMATS}
    seen = set()
    for cell in days:
        if cell.text not in seen:
            seen.add(cell.text)
            for date_format in list(found):
                try:
                    found[date_format][cell.text] = datetime.strptime(cell.text.replace(",", ""), date_format).date()  # noqa: DTZ007
                except ValueError:
                    del found[date_format]
            if not found:
                raise cell.error("is not a date, or not written like those above; write dates as in 2024-02-01")
    return found


def decimal_marks(cells: Sequence[Cell]) -> set[str]:
    """Return the decimal marks that these cells show beyond doubt."""
    quantities = (match_quantity(cell.text) for cell in cells if not cell.text.isdecimal())
    return {mark for found in quantities if found and (mark := _certain_decimal_mark(found["digits"]))}


def number(cell: Cell, marks: set[str], notes: list[str]) -> tuple[float, str]:
    """Return the cell's number, and its unit if it has one. `marks` decides whether 1,234 is a fraction."""
    if _PLAIN_NUMBER.fullmatch(cell.text):
        return float(cell.text), ""
    if (found := match_quantity(cell.text)) is None:
        raise cell.error("is not a number; correct it, or delete the line")
    digits = found["digits"]
    mark = _certain_decimal_mark(digits)
    if mark is None and not digits.isdecimal() and ("." in digits or "," in digits):
        if len(marks) != 1:
            whole = re.sub("[.,]", "", digits)
            raise cell.error(f"could be a fraction or {whole}; write {digits}0 for the fraction, or else {whole}")
        (mark,) = marks
        if mark not in digits:
            notes.append(f'"{"." if mark == "," else ","}" was taken to separate thousands')
    whole, _, fraction = digits.partition(mark or ".")
    grouped = _THOUSANDS["." if mark == "," else ","].fullmatch(whole)
    plain = re.sub("[.,]" if grouped else "[ ']", "", whole)
    try:
        value = float(f"{found['sign']}{plain}.{fraction}{found['power'] or ''}")
    except ValueError:
        value = math.nan
    if not abs(value) < 1e30:
        raise cell.error("is not a number that was measured; correct it, or delete the line")
    return value, found["unit"]


@lru_cache(maxsize=1024)
def _certain_decimal_mark(digits: str) -> str | None:
    last = max(digits.rfind("."), digits.rfind(","))
    if last < 0:
        return None
    mark = digits[last]
    if not _THOUSANDS[mark].fullmatch(digits):
        return mark
    return ("." if mark == "," else ",") if digits.count(mark) > 1 else None
