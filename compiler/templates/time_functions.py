"""Sprig's functions for dates, and the methods of Go's times. The local zone is UTC on every machine."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from goduration.go import Duration as GoDuration
from gotime.go import UTC, Location, Time

from ..durations import parse_duration
from .errors import CallError
from .model import Duration, Int64, Named, describe, parse_time
from .number_functions import parse_int, to_whole, wrapped
from .printing import quote
from .rendering import forgiving, refuse_if_strict, strict

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_UNITS = {"y": 365 * _DAY, "mo": 30 * _DAY, "d": _DAY, "h": 3600 * _SECOND, "m": 60 * _SECOND, "s": _SECOND}


def _now() -> Time:
    return Time.from_unix(*divmod(time.time_ns(), _SECOND), location=UTC)


def _moment(value: Any) -> Time:
    if isinstance(value, Time):
        return value
    if type(value) in (int, Int64) or (isinstance(value, float) and math.isfinite(value)):
        seconds = math.floor(value)
        return Time.from_unix(seconds, round((value - seconds) * 10**6) * 1000, location=UTC)
    refuse_if_strict(f"expected a time or Unix seconds, but got {describe(value)}; read text with toDate")
    return _now()


def _zone(name: str) -> Location:
    with suppress(ValueError, OSError):
        return UTC if name in ("Local", "localtime") else Location.load(name)
    refuse_if_strict(f'{quote(name[:100])} is not a time zone; write a name such as "Europe/Berlin"')
    return UTC


def _date(layout: str, value: Any, zone: str = "UTC") -> str:
    return _moment(value).in_location(_zone(zone)).format(layout)


def _must_modify(change: str, moment: Time) -> Time:
    try:
        return moment.add(GoDuration(parse_duration(change)))
    except ValueError as error:
        raise CallError(str(error)) from None


def _modify(change: str, moment: Time) -> Time:
    with forgiving():
        return _must_modify(change, moment)
    return moment


def _must_parse(layout: str, text: str) -> Time:
    try:
        return parse_time(layout, text)
    except ValueError:
        raise CallError(f"{quote(text[:100])} is not a date in the layout {quote(layout[:100])}") from None


def _parse(layout: str, text: str) -> Time:
    with forgiving():
        return _must_parse(layout, text)
    return Time.zero()


def _duration(seconds: Any) -> str:
    if strict():
        seconds = to_whole(seconds)
    elif isinstance(seconds, str):
        seconds = parse_int(seconds) or 0
    elif type(seconds) is not Int64:
        seconds = 0
    return str(Duration(wrapped(seconds * _SECOND)))


def _largest_unit(value: Any) -> str:
    length = value if type(value) is Int64 else _now().subtract(value).nanoseconds if isinstance(value, Time) else None
    if isinstance(value, str):
        with suppress(ValueError):
            length = parse_duration(value)
    if length is None:
        refuse_if_strict('expected a time, or a duration such as "90m"')
        length = 0
    return next((f"{abs(length) // unit}{name}" for name, unit in _UNITS.items() if abs(length) > unit), "0s")


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "now": _now,
    "ago": lambda value: str(_now().subtract(_moment(value)).round(GoDuration(_SECOND))),
    **dict.fromkeys(("date", "dateInZone", "date_in_zone"), _date),
    **dict.fromkeys(("htmlDate", "htmlDateInZone"), lambda *arguments: _date("2006-01-02", *arguments)),
    **dict.fromkeys(("dateModify", "date_modify"), _modify),
    **dict.fromkeys(("mustDateModify", "must_date_modify"), _must_modify),
    "toDate": _parse,
    "mustToDate": _must_parse,
    "unixEpoch": lambda moment: str(moment.unix()),
    "duration": _duration,
    "durationRound": _largest_unit,
}

METHODS: dict[type, dict[str, tuple[str, Callable[..., Any]]]] = {
    Time: {
        "Year": ("", lambda moment: moment.year),
        "Month": ("", lambda moment: Named(int(moment.month), "time.Month", str(moment.month))),
        "Day": ("", lambda moment: moment.day),
        "Hour": ("", lambda moment: moment.hour),
        "Minute": ("", lambda moment: moment.minute),
        "Second": ("", lambda moment: moment.second),
        "Nanosecond": ("", lambda moment: moment.nanosecond),
        "Weekday": ("", lambda moment: Named(int(moment.weekday), "time.Weekday", str(moment.weekday))),
        "YearDay": ("", lambda moment: moment.year_day),
        "Unix": ("", lambda moment: wrapped(moment.unix())),
        "UnixMilli": ("", lambda moment: wrapped(moment.unix_milliseconds())),
        "UnixMicro": ("", lambda moment: wrapped(moment.unix_microseconds())),
        "UnixNano": ("", lambda moment: wrapped(moment.unix_nanoseconds())),
        "UTC": ("", Time.utc),
        "Local": ("", Time.utc),
        "IsZero": ("", Time.is_zero),
        "String": ("", str),
        "Format": ("string", Time.format),
        "AddDate": ("int int int", Time.add_date),
        "Add": ("duration", lambda moment, length: moment.add(GoDuration(int(length)))),
        "Truncate": ("duration", lambda moment, length: moment.truncate(GoDuration(int(length)))),
        "Round": ("duration", lambda moment, length: moment.round(GoDuration(int(length)))),
        "Sub": ("time", lambda moment, other: Duration(moment.subtract(other).nanoseconds)),
        "Before": ("time", Time.before),
        "After": ("time", Time.after),
        "Equal": ("time", Time.equal),
        "Compare": ("time", Time.compare),
    },
    Duration: {
        "Hours": ("", lambda length: length / _UNITS["h"]),
        "Minutes": ("", lambda length: length / _UNITS["m"]),
        "Seconds": ("", lambda length: length / _SECOND),
        "Milliseconds": ("", lambda length: Int64(length / 10**6)),
        "Nanoseconds": ("", Int64),
        "String": ("", str),
    },
    Named: {"String": ("", str)},
}
