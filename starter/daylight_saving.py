"""The hours that daylight saving skips or repeats. Temporal starts no run in the one, and two in the other."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from temporalio.client import ScheduleCalendarSpec

_DAY = timedelta(days=1)
_MINUTE = timedelta(minutes=1)
# Long enough for a change to fall on each day of the month that it can.
_DAYS_AHEAD = 12 * 366


def first_mishap(calendar: ScheduleCalendarSpec, zone: ZoneInfo) -> str | None:
    """The calendar's next time that does not come exactly once, in words."""
    for moment, repeated in _odd_minutes(zone):
        fields = (
            (calendar.minute, moment.minute),
            (calendar.hour, moment.hour),
            (calendar.day_of_month, moment.day),
            (calendar.month, moment.month),
            (calendar.day_of_week, moment.isoweekday() % 7),
        )
        if all(any(value in range(r.start, r.end + 1, r.step) for r in ranges) for ranges, value in fields):
            return f"{moment:%H:%M} {'comes twice' if repeated else 'does not come'} on {moment:%Y-%m-%d}"
    return None


def _odd_minutes(zone: ZoneInfo) -> Iterator[tuple[datetime, bool]]:
    """Each local minute that is repeated or skipped, and whether it is repeated."""
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=zone)
    for day in (today + number * _DAY for number in range(_DAYS_AHEAD)):
        if day.utcoffset() != (day + _DAY).replace(fold=1).utcoffset():
            for moment in (day + number * _MINUTE for number in range(_DAY // _MINUTE)):
                before, after = moment.utcoffset(), moment.replace(fold=1).utcoffset()
                if before is not None and after is not None and before != after:
                    yield moment, before > after
