"""Shortens an ask's JSON for the Temporal UI, so that one long value cannot hide the others."""

import json
import re
from itertools import islice
from typing import Any

from ...schemas.asks import Preview
from ...schemas.text import clip

_PREVIEW_CHARS = 3_000
_NAME_CHARS = 100
# The characters of a text and the items of a list or an inner object to keep, tried in this order.
_SIZES = ((2_500, 200), (1_000, 100), (300, 50), (80, 20), (40, 5), (40, 0))
_CUT_MARK = re.compile(r"… \([\d,]+ (?:characters|items) in all\)")


def preview_of(data: Any) -> Preview:
    """Return the data as JSON, with a line for each argument. Long values are shortened until it fits."""
    if len(text := _as_lines(data)) <= _PREVIEW_CHARS:
        return Preview(text=text)
    for chars, items in _SIZES:
        if len(text := _as_lines(_shortened(data, chars, items, outermost=True))) <= _PREVIEW_CHARS:
            return Preview(text=text, omits="values")
    return Preview(text=text[:_PREVIEW_CHARS] + "…", omits="names")


def is_copy_of_preview(edit: str, original: str) -> bool:
    """Return whether an edit holds a value that a preview has shortened. Both are JSON text."""
    return bool(set(_CUT_MARK.findall(edit)) - set(_CUT_MARK.findall(original)))


def _as_lines(data: Any) -> str:
    if not isinstance(data, dict) or not data:
        return json.dumps(data, ensure_ascii=False)
    return "{" + ",\n".join(json.dumps({name: item}, ensure_ascii=False)[1:-1] for name, item in data.items()) + "}"


def _shortened(data: Any, chars: int, items: int, *, outermost: bool = False) -> Any:
    if not isinstance(data, dict | list):
        return clip(data, chars) if isinstance(data, str) else data
    mark = f"… ({len(data):,} items in all)"
    if isinstance(data, list):
        return [*(_shortened(item, chars, items) for item in data[:items]), *([mark] if len(data) > items else [])]
    # More names than characters cannot fit, so the rest need not be looked at.
    kept = _PREVIEW_CHARS if outermost else items
    shown = {clip(name, _NAME_CHARS): _shortened(item, chars, items) for name, item in islice(data.items(), kept)}
    return shown | ({"…": mark} if len(data) > kept else {})
