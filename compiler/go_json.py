"""Writes JSON as Go does: with sorted keys, escaped HTML characters and Go's format for floats."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_encode_string = json.JSONEncoder(ensure_ascii=False).encode


class StructFields(dict[str, Any]):
    """The fields of a Go struct. Unlike the keys of a dict, they are written in their own order."""


def to_json(data: Any) -> str:
    """Return what the template function `toJson` writes for plain JSON data. Integers keep all their digits."""
    return encode(data)


def encode(
    data: Any, *, pretty: bool = False, escape_html: bool = True, adapt: Callable[[Any], Any] | None = None
) -> str:
    """Return `data` as JSON text. Raise `ValueError` for NaN and infinities.

    `adapt` converts any value that is not plain JSON data to one that is.
    """
    colon, step = (": ", "  ") if pretty else (":", "")

    def write(value: Any, margin: str) -> str:
        kind = type(value)
        if scalar := _SCALAR_ENCODERS.get(kind):
            return scalar(value)
        inner = margin + step
        if kind is list or kind is tuple:
            return f"[{inner}{(',' + inner).join([write(item, inner) for item in value])}{margin}]" if value else "[]"
        if kind is dict or kind is StructFields:
            keys = sorted(value) if kind is dict else value
            members = [f"{_encode_string(key)}{colon}{write(value[key], inner)}" for key in keys]
            return f"{{{inner}{(',' + inner).join(members)}{margin}}}" if value else "{}"
        if adapt is None:
            raise ValueError(f"a {kind.__name__} is not JSON data")
        return write(adapt(value), margin)

    text = write(data, "\n" if pretty else "")
    # These characters can occur only inside strings, so the whole text is escaped at once.
    if escape_html:
        text = text.replace("&", r"\u0026").replace("<", r"\u003c").replace(">", r"\u003e")
    if not text.isascii():
        text = _SURROGATE.sub(r"\\ufffd", text.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029"))
    return text


def float_text(number: float) -> str:
    """Return the shortest text for a float, with an exponent only below 1e-6 and from 1e21 up."""
    if not math.isfinite(number):
        raise ValueError("JSON has no way to write NaN or infinity")
    text = repr(number)
    if "e" not in text:
        return text.removesuffix(".0")
    if 1e-6 <= abs(number) < 1e21:
        return format(Decimal(text), "f")
    return text.replace("e-0", "e-")


_SCALAR_ENCODERS: dict[type, Callable[[Any], str]] = {
    str: _encode_string,
    int: str,
    float: float_text,
    bool: lambda value: "true" if value else "false",
    type(None): lambda _: "null",
}
