"""Go's durations (`1m30s`) with days and weeks added, and Go's time layouts (`2006-01-02`).

gotime is imported on first use, because most commands only parse durations.
"""

import re
from datetime import UTC, datetime, timedelta

from ..schemas import limits

_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9}
_NANOSECONDS |= {unit: minutes * _NANOSECONDS["m"] for unit, minutes in (("h", 60), ("d", 1_440), ("w", 10_080))}
_PART = re.compile(r"(?=\.?[0-9])0*([0-9]*)(?:\.([0-9]*))?([^0-9.]*)")
_INT64_LIMIT = 1 << 63


def parse_duration(text: str) -> int:
    """Return the duration in nanoseconds. Raise `ValueError`, with a message for the user, if it is invalid."""
    quoted = f'"{text}"' if len(text) <= 60 else f'"{text[:60]}…"'
    negative = text.startswith("-")
    position = 1 if text.startswith(("-", "+")) else 0
    if text[position:] == "0":
        return 0
    total = 0
    while True:
        part = _PART.match(text, position)
        if not part or part[3] not in _NANOSECONDS:
            advice = "write numbers with the units ns, us, ms, s, m, h, d or w, such as 30s, 1h15m or 2d"
            raise ValueError(f"{quoted} is not a duration; {advice}")
        unit = _NANOSECONDS[part[3]]
        total += int(part[1][:20] or 0) * unit + _fraction(part[2] or "", unit)
        if total >= _INT64_LIMIT + negative:
            raise ValueError(f"{quoted} is too long for a duration; the most is 2562047h, about 292 years")
        position = part.end()
        if position == len(text):
            return -total if negative else total


def parse_delay(text: str) -> timedelta:
    """Return how long a run is to wait. Raise `ValueError`, with a message for the user, if it cannot."""
    delay = timedelta(microseconds=parse_duration(text.strip()) // 1000)
    if not timedelta(0) <= delay <= timedelta(days=limits.WAIT_DAYS):
        raise ValueError(f'"{text[:60]}" must be from 0s to {limits.WAIT_DAYS}d')
    return delay


def _fraction(digits: str, unit: int) -> int:
    """Return the nanoseconds that the digits after a decimal point add."""
    # Go keeps only the digits that fit 63 bits, and scales them as floats. The last nanosecond depends on both.
    numerator, scale = 0, 1.0
    for digit in digits:
        if numerator * 10 + int(digit) > _INT64_LIMIT:
            break
        numerator, scale = numerator * 10 + int(digit), scale * 10
    return int(numerator * (unit / scale))


def format_layout(moment: datetime, layout: str) -> str:
    """Format `moment` in its own zone, or UTC if it has none. A layout is an example: Mon Jan 2 15:04:05 MST 2006."""
    from gotime.go import Location, Time

    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    name = moment.tzname() or ""
    if name.startswith(("UTC+", "UTC-")):
        # Python makes up a name for a bare offset, where Go writes the offset.
        name = f"{moment:%z}"[:5]
    offset = moment.utcoffset()
    zone = Location.fixed(name, int(offset.total_seconds()) if offset else 0)
    seconds = int(moment.replace(microsecond=0).timestamp())
    return Time.from_unix(seconds, moment.microsecond * 1000, location=zone).format(layout)
