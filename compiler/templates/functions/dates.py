"""Sprig's functions for dates, and the methods of Go's times. The local zone is UTC on every machine."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from goduration.go import Duration as GotimeDuration
from gotime.go import UTC, Location, Time

from ...durations import parse_duration
from ..context import fail_if_strict, is_strict, suppress_unless_strict
from ..errors import FunctionError
from ..fmt import quote
from ..values import Duration, Int64, NamedInt, describe, parse_time
from .numbers import parse_int, to_int64, to_whole

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_UNITS = {"y": 365 * _DAY, "mo": 30 * _DAY, "d": _DAY, "h": 3600 * _SECOND, "m": 60 * _SECOND, "s": _SECOND}


def _now() -> Time:
    return Time.from_unix(*divmod(time.time_ns(), _SECOND), location=UTC)


def _to_time(value: Any) -> Time:
    """Read a time or Unix seconds. For anything else, Sprig uses the current time."""
    if isinstance(value, Time):
        return value
    if type(value) in (int, Int64) or (isinstance(value, float) and math.isfinite(value)):
        seconds = math.floor(value)
        return Time.from_unix(seconds, round((value - seconds) * 10**6) * 1000, location=UTC)
    fail_if_strict(f"expected a time or Unix seconds, but got {describe(value)}; read text with toDate")
    return _now()


def _load_zone(name: str) -> Location:
    with suppress(ValueError, OSError):
        return UTC if name in ("Local", "localtime") else Location.load(name)
    fail_if_strict(f'{quote(name[:100])} is not a time zone; write a name such as "Europe/Berlin"')
    return UTC


def _date(layout: str, value: Any, zone: str = "UTC") -> str:
    return _to_time(value).in_location(_load_zone(zone)).format(layout)


def _must_modify(change: str, moment: Time) -> Time:
    try:
        return moment.add(GotimeDuration(parse_duration(change)))
    except ValueError as error:
        raise FunctionError(str(error)) from None


def _modify(change: str, moment: Time) -> Time:
    with suppress_unless_strict():
        return _must_modify(change, moment)
    return moment


def _must_parse(layout: str, text: str) -> Time:
    try:
        return parse_time(layout, text)
    except ValueError:
        raise FunctionError(f"{quote(text[:100])} is not a date in the layout {quote(layout[:100])}") from None


def _parse(layout: str, text: str) -> Time:
    with suppress_unless_strict():
        return _must_parse(layout, text)
    return Time.zero()


def _duration(seconds: Any) -> str:
    if is_strict():
        seconds = to_whole(seconds)
    elif isinstance(seconds, str):
        seconds = parse_int(seconds) or 0
    elif type(seconds) is not Int64:
        seconds = 0
    return str(Duration(to_int64(seconds * _SECOND)))


def _duration_round(value: Any) -> str:
    """Return a duration, or the time since a moment, in its largest unit, such as "2d"."""
    duration = (
        value if type(value) is Int64 else _now().subtract(value).nanoseconds if isinstance(value, Time) else None
    )
    if isinstance(value, str):
        with suppress(ValueError):
            duration = parse_duration(value)
    if duration is None:
        fail_if_strict('expected a time, or a duration such as "90m"')
        duration = 0
    return next((f"{abs(duration) // unit}{name}" for name, unit in _UNITS.items() if abs(duration) > unit), "0s")


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "now": _now,
    "ago": lambda value: str(_now().subtract(_to_time(value)).round(GotimeDuration(_SECOND))),
    **dict.fromkeys(("date", "dateInZone", "date_in_zone"), _date),
    **dict.fromkeys(("htmlDate", "htmlDateInZone"), lambda *arguments: _date("2006-01-02", *arguments)),
    **dict.fromkeys(("dateModify", "date_modify"), _modify),
    **dict.fromkeys(("mustDateModify", "must_date_modify"), _must_modify),
    "toDate": _parse,
    "mustToDate": _must_parse,
    "unixEpoch": lambda moment: str(moment.unix()),
    "duration": _duration,
    "durationRound": _duration_round,
}

# For each type, the parameter types and the implementation of each method.
METHODS: dict[type, dict[str, tuple[str, Callable[..., Any]]]] = {
    Time: {
        "Year": ("", lambda moment: moment.year),
        "Month": ("", lambda moment: NamedInt(int(moment.month), "time.Month", str(moment.month))),
        "Day": ("", lambda moment: moment.day),
        "Hour": ("", lambda moment: moment.hour),
        "Minute": ("", lambda moment: moment.minute),
        "Second": ("", lambda moment: moment.second),
        "Nanosecond": ("", lambda moment: moment.nanosecond),
        "Weekday": ("", lambda moment: NamedInt(int(moment.weekday), "time.Weekday", str(moment.weekday))),
        "YearDay": ("", lambda moment: moment.year_day),
        "Unix": ("", lambda moment: to_int64(moment.unix())),
        "UnixMilli": ("", lambda moment: to_int64(moment.unix_milliseconds())),
        "UnixMicro": ("", lambda moment: to_int64(moment.unix_microseconds())),
        "UnixNano": ("", lambda moment: to_int64(moment.unix_nanoseconds())),
        "UTC": ("", Time.utc),
        "Local": ("", Time.utc),
        "IsZero": ("", Time.is_zero),
        "String": ("", str),
        "Format": ("string", Time.format),
        "AddDate": ("int int int", Time.add_date),
        "Add": ("duration", lambda moment, duration: moment.add(GotimeDuration(int(duration)))),
        "Truncate": ("duration", lambda moment, duration: moment.truncate(GotimeDuration(int(duration)))),
        "Round": ("duration", lambda moment, duration: moment.round(GotimeDuration(int(duration)))),
        "Sub": ("time", lambda moment, other: Duration(moment.subtract(other).nanoseconds)),
        "Before": ("time", Time.before),
        "After": ("time", Time.after),
        "Equal": ("time", Time.equal),
        "Compare": ("time", Time.compare),
    },
    Duration: {
        "Hours": ("", lambda duration: duration / _UNITS["h"]),
        "Minutes": ("", lambda duration: duration / _UNITS["m"]),
        "Seconds": ("", lambda duration: duration / _SECOND),
        "Milliseconds": ("", lambda duration: Int64(duration / 10**6)),
        "Nanoseconds": ("", Int64),
        "String": ("", str),
    },
    NamedInt: {"String": ("", str)},
}
