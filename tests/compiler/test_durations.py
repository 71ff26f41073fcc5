from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from chainwright.compiler.durations import format_layout, parse_duration


@pytest.mark.parametrize(
    ("text", "nanoseconds"),
    [
        ("-0", 0),
        ("1h1h", 7200 * 10**9),
        ("1w2d12h", 228 * 3600 * 10**9),
        ("+.5μs", 500),
        ("5.s", 5 * 10**9),
        ("0.333333333333333333333h", 1200 * 10**9),
        ("9223372036854775807ns", 2**63 - 1),
        ("-9223372036854775808ns", -(2**63)),
    ],
)
def test_a_duration_is_given_in_nanoseconds(text, nanoseconds):
    assert parse_duration(text) == nanoseconds


@pytest.mark.parametrize("text", ["", "-", "30", "1y", ".s", "1 s", "1s ", "1h-1m", "1e3s", "１s"])
def test_a_bad_duration_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 30s"):
        parse_duration(text)


@pytest.mark.parametrize("text", ["9223372036854775808ns", "2562047h48m", "9" * 5000 + "s"], ids=lambda text: text[:24])
def test_a_duration_must_fit_64_bits(text):
    with pytest.raises(ValueError, match="292 years"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        (datetime.fromisoformat("1969-07-20T20:17:40.25"), "Jul 20 20:17:40.25 UTC Z"),
        (datetime.fromisoformat("2024-03-05T07:08:09-03:30"), "Mar  5 07:08:09 -0330 -03:30"),
        (datetime(2024, 7, 1, tzinfo=ZoneInfo("Europe/Berlin")), "Jul  1 00:00:00 CEST +02:00"),
    ],
)
def test_a_moment_is_written_in_its_own_zone(moment, expected):
    assert format_layout(moment, "Jan _2 15:04:05.999 MST Z07:00") == expected
