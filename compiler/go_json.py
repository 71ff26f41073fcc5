"""JSON as Go writes it: sorted keys, HTML characters escaped, and Go's spelling of floats."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")


class Fields(dict[str, Any]):
    """The fields of a Go struct, which keep their order."""


def to_json(data: Any) -> str:
    """What the template function `toJson` writes for plain JSON data. Integers keep all their digits."""
    return encode(data)


def encode(
    data: Any, *, pretty: bool = False, escape_html: bool = True, adapt: Callable[[Any], Any] | None = None
) -> str:
    """`adapt` turns a value that is not plain JSON data into one that is. Raises ValueError for NaN and infinities."""
    colon, step = (": ", "  ") if pretty else (":", "")

    def write(value: Any, margin: str) -> str:
        kind = type(value)
        if scalar := _SCALARS.get(kind):
            return scalar(value)
        inner = margin + step
        if kind is list or kind is tuple:
            return f"[{inner}{(',' + inner).join([write(item, inner) for item in value])}{margin}]" if value else "[]"
        if kind is dict or kind is Fields:
            keys = sorted(value) if kind is dict else value
            members = [f"{encode_basestring(key)}{colon}{write(value[key], inner)}" for key in keys]
            return f"{{{inner}{(',' + inner).join(members)}{margin}}}" if value else "{}"
        if adapt is None:
            raise ValueError(f"a {kind.__name__} is not JSON data")
        return write(adapt(value), margin)

    # These characters occur only inside strings, so the whole text is escaped at once.
    text = write(data, "\n" if pretty else "")
    if escape_html:
        text = text.replace("&", r"\u0026").replace("<", r"\u003c").replace(">", r"\u003e")
    if not text.isascii():
        text = _SURROGATE.sub(r"\\ufffd", text.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029"))
    return text


def float_text(number: float) -> str:
    """The shortest digits, with an exponent only below 1e-6 and from 1e21 up."""
    if not math.isfinite(number):
        raise ValueError("JSON has no way to write NaN or infinity")
    text = repr(number)
    if "e" not in text:
        return text.removesuffix(".0")
    if 1e-6 <= abs(number) < 1e21:
        return format(Decimal(text), "f")
    return text.replace("e-0", "e-")


_SCALARS: dict[type, Callable[[Any], str]] = {
    str: encode_basestring,
    int: str,
    float: float_text,
    bool: lambda value: "true" if value else "false",
    type(None): lambda _: "null",
}
