"""Go's built-in template functions, and Sprig's functions for defaults, types and JSON."""

import html
import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote_plus

from gotime.go import Time

from ..context import is_strict, suppress_unless_strict
from ..conversion import to_json
from ..errors import FunctionError, TemplateError
from ..fmt import format_value, quote, sprint, sprintf
from ..values import (
    Byte,
    GoSlice,
    GoStruct,
    Missing,
    NilMap,
    SemVer,
    StringMap,
    as_integer,
    byte_length,
    check_size,
    describe,
    equality_key,
    exact_value,
    from_json,
    is_integer,
    is_number,
    is_true,
    kind_of,
    to_bytes,
    type_of,
    valid_text,
)

_JS_ESCAPES = {"\\": "\\\\", "'": "\\'", '"': '\\"'}


def _comparison_type(value: Any) -> type | None:
    """Return the type as which the value is compared, or None if it is not a simple value.

    Two values can be compared only if this is the same for both.
    """
    if is_strict() and is_number(value):
        return float
    return next((kind for kind in (str, bool, int, float, complex) if isinstance(value, kind)), None)


def _incomparable(left: Any, right: Any) -> FunctionError:
    advice = ""
    if is_number(left) and is_number(right):
        advice = "; numbers from JSON are floats, so write 3.0 for 3, or convert with int"
    return FunctionError(f"cannot compare {describe(left)} with {describe(right)}{advice}")


def _equal(left: Any, right: Any) -> bool:
    if type(left) is type(right) and type(left) in (str, int, float):
        return left == right
    if left is None or right is None:
        other = right if left is None else left
        return other is None or isinstance(other, NilMap) or (isinstance(other, GoSlice) and other.nil)
    if _comparison_type(left) is not _comparison_type(right):
        raise _incomparable(left, right)
    if _comparison_type(left):
        return exact_value(left) == exact_value(right)
    if kind_of(left) == kind_of(right):
        if any(isinstance(value, NilMap) or (isinstance(value, GoSlice) and value.nil) for value in (left, right)):
            return _equal(left, None) == _equal(right, None)
        if isinstance(left, Time | SemVer):
            return left == right
        if isinstance(left, GoStruct) and all(isinstance(item, str) for item in left.fields.values()):
            return equality_key(left) == equality_key(right)
    raise _incomparable(left, right)


def _less(left: Any, right: Any) -> bool:
    if type(left) is type(right) and type(left) in (int, float):
        return left < right
    if _comparison_type(left) is not _comparison_type(right) or _comparison_type(left) not in (str, int, float):
        raise _incomparable(left, right)
    if isinstance(left, str):
        return to_bytes(left) < to_bytes(right)
    return exact_value(left) < exact_value(right)


def _length(value: Any) -> int:
    if isinstance(value, str):
        return byte_length(value)
    if isinstance(value, list | dict):
        return len(value)
    raise FunctionError(f"{'a missing value or null' if value is None else describe(value)} has no length")


def _index(value: Any, *keys: Any) -> Any:
    if value is None:
        raise FunctionError("cannot look into a missing value or null")
    for key in keys:
        if isinstance(value, dict):
            if not isinstance(key, str):
                raise FunctionError(f"a dict's key is a string, not {describe(key)}")
            absent = "" if isinstance(value, StringMap) else Missing(f"the key {quote(key[:100])}")
            value = value.get(key, absent)
        elif isinstance(value, str):
            raw = to_bytes(value)
            value = Byte(raw[_position(key, len(raw))])
        elif isinstance(value, list):
            value = value[_position(key, len(value))]
        else:
            what = f"{value.name}, which is missing" if isinstance(value, Missing) else describe(value)
            raise FunctionError(f"cannot look into {what}")
    return value


def _position(key: Any, length: int) -> int:
    key = as_integer(key)
    if not is_integer(key):
        raise FunctionError(f"a position is an int, not {describe(key)}")
    if not 0 <= key < length:
        raise FunctionError(f"position {key:d} is out of range, as the length is {length}")
    return key


def _escaper(escape: Callable[[str], str]) -> Callable[..., str]:
    """Return a template function that prints its arguments and escapes the result."""
    return lambda *values: escape(sprint(*("<no value>" if v is None and not is_strict() else v for v in values)))


def _html(text: str) -> str:
    return html.escape(text, quote=False).replace('"', "&#34;").replace("'", "&#39;").replace("\0", "\ufffd")


def _js(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character > "\x7f" and (character.isprintable() or "\udc80" <= character <= "\udcff"):
            return character
        return _JS_ESCAPES.get(character) or f"\\u{ord(character):04X}"

    return re.sub(r"""[^ -\x7f]|[\\'"<>&=]""", escape, text)


def _println(*values: Any) -> str:
    check_size(values)
    return " ".join(map(format_value, values)) + "\n"


def _call_builtin(*_: Any) -> None:
    raise FunctionError("no value in a template is a function")


def _fail(message: str) -> None:
    raise TemplateError(message)


def _coalesce(*values: Any) -> Any:
    # Sprig returns null if all are empty, which would lose the 0 of `coalesce .count 0` and a missing value's name.
    return next(filter(is_true, values), values[-1] if values and is_strict() else None)


def _deep_equal(left: Any, right: Any) -> bool:
    check_size((left, right))
    return equality_key(left) == equality_key(right)


def _parse_json(text: str) -> Any:
    """Parse JSON text, keeping every digit of an integer."""

    def parse_float(digits: str) -> float:
        if math.isinf(value := float(digits)):
            raise FunctionError(f"the number {digits[:40]} is too large")
        return value

    def parse_int(digits: str) -> float:
        value = parse_float(digits)
        return int(digits) if abs(value) >= 2**53 else value

    def reject(word: str) -> None:
        raise FunctionError(f"the text is not JSON, which has no {word}")

    try:
        data = json.loads(valid_text(text), parse_float=parse_float, parse_int=parse_int, parse_constant=reject)
    except json.JSONDecodeError as error:
        found = quote(text[error.pos : error.pos + 20]) if error.pos < len(text) else "its end"
        raise FunctionError(f"the text is not JSON: it goes wrong at line {error.lineno}, at {found}") from None
    return from_json(data)


def _from_json(text: str) -> Any:
    """Parse JSON text. Invalid text gives a missing value, which `if` and `default` can test for."""
    try:
        return _parse_json(text)
    except FunctionError as error:
        return Missing(f"the result of fromJson ({error})") if is_strict() else None


def _to_json(value: Any, *, pretty: bool = False) -> str:
    with suppress_unless_strict():
        return to_json(value, pretty=pretty)
    return ""


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": lambda value: not is_true(value),
    "eq": lambda left, *others: any(_equal(left, other) for other in others),
    "ne": lambda left, right: not _equal(left, right),
    "lt": _less,
    "le": lambda left, right: _less(left, right) or _equal(left, right),
    "gt": lambda left, right: not (_less(left, right) or _equal(left, right)),
    "ge": lambda left, right: not _less(left, right),
    "len": _length,
    "index": _index,
    "call": _call_builtin,
    "print": sprint,
    "println": _println,
    "printf": sprintf,
    "html": _escaper(_html),
    "js": _escaper(_js),
    "urlquery": _escaper(lambda text: quote_plus(to_bytes(text))),
    "default": lambda fallback, *given: given[0] if given and is_true(given[0]) else fallback,
    "empty": lambda value: not is_true(value),
    "coalesce": _coalesce,
    "ternary": lambda yes, no, condition: yes if condition else no,
    "all": lambda *values: all(map(is_true, values)),
    "any": lambda *values: any(map(is_true, values)),
    "fail": _fail,
    "deepEqual": _deep_equal,
    "kindOf": kind_of,
    "kindIs": lambda kind, value: kind == kind_of(value),
    "typeOf": type_of,
    "typeIs": lambda name, value: name == type_of(value),
    "typeIsLike": lambda name, value: type_of(value) in (name, "*" + name),
    "toJson": _to_json,
    "mustToJson": to_json,
    "toPrettyJson": partial(_to_json, pretty=True),
    "mustToPrettyJson": partial(to_json, pretty=True),
    "toRawJson": partial(to_json, escape_html=False),
    "fromJson": _from_json,
    "mustFromJson": _parse_json,
}
