"""How the inbox writes text, JSON and times. What a person approves must have no part that they cannot see."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup, escape

# Characters that a browser does not draw, or that reorder their neighbours.
from ....schemas.text import plural, utc_time

_INVISIBLE = re.compile(
    r"(\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u180e\u200b\u200e\u200f\u2028-\u202e"
    r"\u2060-\u206f\u3164\ud800-\udfff\ufeff\uffa0\ufff9-\ufffb\U000e0000-\U000e0fff]"
    # Emoji and several scripts need joiners and selectors. After ASCII, or after each other, they only hide something.
    r"|(?<![^\x00-\x7f\u200c\u200d])[\u200c\u200d]|(?<![^\x00-\x7f\ufe00-\ufe0f])[\ufe00-\ufe0f])"
)
_GIST_CHARS = 200
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60))


def has_invisible(text: str) -> bool:
    return _INVISIBLE.search(text) is not None


def visible(text: object) -> Markup:
    """Return the text as HTML, with each invisible character replaced by a mark that names it."""
    return Markup().join(
        Markup('<mark title="An invisible character">U+{:04X}</mark>').format(ord(piece)) if odd % 2 else escape(piece)
        for odd, piece in enumerate(_INVISIBLE.split(str(text)))
    )


def as_json(data: Any) -> str:
    """Return indented JSON, in which each invisible character is an escape."""
    return _INVISIBLE.sub(lambda match: json.dumps(match[0])[1:-1], json.dumps(data, ensure_ascii=False, indent=2))


def from_json(text: str) -> Any:
    """Return the data in a model's arguments, or the text itself if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def gist(preview: str) -> str:
    """Return the start of an ask's preview for a list, without the punctuation of JSON where that can be parsed."""
    data = from_json(preview)
    if isinstance(data, dict):
        data = " · ".join(f"{key}: {each if isinstance(each, str) else as_json(each)}" for key, each in data.items())
    return (data if isinstance(data, str) else preview)[:_GIST_CHARS]


def duration(seconds: float) -> str:
    """Return a rough length of time, such as `3 days`, `1.5 s` or `20 ms`."""
    for noun, size in _UNITS:
        if seconds >= size:
            return plural(round(seconds / size), noun)
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1_000:.0f} ms"


def when(moment: datetime) -> Markup:
    """Return a `time` element such as `3 days ago`, which reads the same in every time zone."""
    ahead = (moment - datetime.now(UTC)).total_seconds()
    if abs(ahead) < 60:
        words = "in under a minute" if ahead > 1 else "just now"
    else:
        words = f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"
    exact = utc_time(moment)
    return Markup('<time datetime="{}" title="{}">{}</time>').format(moment.isoformat(timespec="seconds"), exact, words)
