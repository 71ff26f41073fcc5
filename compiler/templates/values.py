"""How Go's values are represented in Python.

`bool`, `int`, `float`, `str`, `list` and `dict` stand for Go's `bool`, `int`, `float64`, `string`, `[]interface {}` and
`map[string]interface {}`, and `None` for null. Other Go types are classes with a `go_type` name. Go's strings are
bytes, so a string that was cut inside a character keeps the stray bytes as surrogate escapes until it is output.
"""

import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self, TypeGuard

import goduration.go
from gotime.go import UTC, Location, Time

from ...schemas.text import valid_unicode
from .context import check_bytes, check_time, is_strict

_SURROGATE = re.compile("[\ud800-\udfff]")
_EXPONENT_THRESHOLD = 10**6
"""Go prints a float of this size or more with an exponent."""
_UNNAMED_ZONE = Location.fixed("", 1)


@dataclass(frozen=True, slots=True)
class Missing:
    """The value of a key that does not exist. Unlike null it has fields, which are all missing too."""

    name: str | None = None
    """The expression that was missing. None for a null that came out of a pipeline, which Go treats the same way."""


NULL = Missing()


class Int64(int):
    """The result of Sprig's integer arithmetic."""

    go_type = "int64"


class Byte(int):
    """One byte of a string or an attachment."""

    go_type = "uint8"


class Uint64(int):
    """A component of a semantic version."""

    go_type = "uint64"


class Duration(int):
    """A length of time in nanoseconds."""

    go_type = "time.Duration"

    def __str__(self) -> str:
        return str(goduration.go.Duration(int(self)))


class NamedInt(int):
    """A month or a weekday: a number that prints as its name."""

    go_type: str
    name: str

    def __new__(cls, number: int, go_type: str, name: str) -> Self:
        self = super().__new__(cls, number)
        self.go_type, self.name = go_type, name
        return self

    def __str__(self) -> str:
        return self.name


class BigNumber(float):
    """A whole JSON number that keeps its digits, where a plain float would round it or print an exponent."""

    exact: int

    def __new__(cls, exact: int) -> Self:
        self = super().__new__(cls, nearest_float(exact))
        self.exact = exact
        return self


class GoSlice(list[Any]):
    """A list with a Go element type. A nil slice is empty, but is null in JSON."""

    def __init__(self, items: Iterable[Any] = (), go_type: str = "[]interface {}", *, nil: bool = False) -> None:
        super().__init__(items)
        self.go_type = go_type
        self.nil = nil


class StringMap(dict[str, Any]):
    """A dict of strings, in which an absent key reads as ""."""

    go_type = "map[string]string"


class NilMap(dict[str, Any]):
    """The empty dict that a function receives in place of a missing value."""


@dataclass(frozen=True, eq=False)
class GoStruct:
    """A Go struct. A template can read its `fields` and nothing else."""

    go_type: str
    fields: dict[str, Any]
    origin: Any = None
    """The Python object that it was made from, if that is needed again."""


@dataclass(frozen=True, eq=False)
class SemVer:
    """The result of `semver`, which wraps gotpl's version object."""

    go_type = "*semver.Version"
    parsed: Any

    def __str__(self) -> str:
        return str(self.parsed)


_TYPE_NAMES: dict[type, str] = {
    type(None): "<nil>",
    Missing: "<nil>",
    bool: "bool",
    int: "int",
    float: "float64",
    BigNumber: "float64",
    complex: "complex128",
    str: "string",
    list: "[]interface {}",
    dict: "map[string]interface {}",
    NilMap: "map[string]interface {}",
    Time: "time.Time",
}
_KINDS = {"<nil>": "invalid", "time.Duration": "int64", "time.Month": "int", "time.Weekday": "int"}
_DESCRIPTIONS = {"bool": "a boolean", "int": "an int", "int64": "an int64", "float64": "a float", "string": "a string"}
_DESCRIPTIONS |= {"slice": "a list", "map": "a dict", "struct": "a record", "invalid": "null"}


def type_of(value: Any) -> str:
    """Return the name of the value's Go type."""
    return _TYPE_NAMES.get(type(value)) or value.go_type


def kind_of(value: Any) -> str:
    """Return the name of the value's `reflect.Kind` in Go."""
    for classes, kind in ((list, "slice"), (dict, "map"), (GoStruct | Time, "struct"), (SemVer, "ptr")):
        if isinstance(value, classes):
            return kind
    return _KINDS.get(type_of(value), type_of(value))


def describe(value: Any) -> str:
    """Return a phrase for the value's type, such as "a list", for an error message."""
    if isinstance(value, Missing) and value.name:
        return "missing"
    if isinstance(value, Time | StringMap):
        return "a time" if isinstance(value, Time) else "a dict of strings"
    return _DESCRIPTIONS.get(kind_of(value)) or f"a {type_of(value)}"


def is_nil(value: Any) -> bool:
    return value is None or type(value) is Missing


def is_true(value: Any) -> bool:
    return type(value) is not Missing and bool(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and type(value) is not bool


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, float) or is_integer(value)


def exact_value(number: float) -> float:
    """Return the number without the rounding of a `BigNumber`'s float."""
    return number.exact if isinstance(number, BigNumber) else number


def as_integer(value: Any) -> Any:
    """Convert a whole float to an int if the template is strict. Return any other value unchanged."""
    if isinstance(value, float) and is_strict() and (isinstance(value, BigNumber) or value.is_integer()):
        return int(exact_value(value))
    return value


def nearest_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def json_number(number: int) -> float:
    """Convert a JSON integer to a float, as Go does, but without losing digits."""
    return float(number) if -_EXPONENT_THRESHOLD < number < _EXPONENT_THRESHOLD else BigNumber(number)


def from_json(data: Any) -> Any:
    """Convert JSON data to template values. The result is a copy, so `set` and `merge` cannot change the original."""
    if isinstance(data, str):
        return valid_unicode(data)
    if isinstance(data, dict):
        return {from_json(key): from_json(item) for key, item in data.items()}
    if isinstance(data, (list, tuple)):
        return [from_json(item) for item in data]
    if type(data) is float and _EXPONENT_THRESHOLD <= abs(data) < 1e21 and data.is_integer():
        return BigNumber(int(Decimal(repr(data))))
    return json_number(data) if type(data) is int else data


def parse_time(layout: str, text: str) -> Time:
    """Parse a time in a Go layout, as UTC unless the text gives a zone. Raise `ValueError` if it does not fit."""
    moment = Time.parse_in_location(layout, text, UTC)
    name, offset = moment.zone()
    # gotime replaces a zone by the default one if their offsets are equal, which turns GMT into UTC. Parsing again with
    # an offset that no zone has keeps the name. For a zone without a name, Go prints the offset.
    written = Time.parse_in_location(layout, text, _UNNAMED_ZONE).zone()[0] or name or moment.format("-0700")
    if written.startswith("GMT") and not offset:
        offset = int(written[3:] or 0) * 3600
    return moment if written == name else moment.in_location(Location.fixed(written, offset))


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(to_bytes(text))


def valid_text(text: str) -> str:
    """Replace each byte that is not part of a whole character with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return _SURROGATE.sub("\ufffd", from_bytes(to_bytes(text)))


def check_size(value: Any) -> None:
    """Raise if the value is too large to print. Lists that share items can be tiny in memory and huge as text."""
    check_bytes(size_of(value))


def size_of(value: Any) -> int:
    """Return a lower bound for the number of characters that the value takes as text."""
    return _size_of(value, {})


def _size_of(value: Any, known: dict[int, int]) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, GoStruct):
        value = value.fields
    if not isinstance(value, (list, tuple, dict)):
        return 0
    if id(value) not in known:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] = len(value) + sum([_size_of(item, known) for item in items])
    return known[id(value)]


def equality_key(value: Any) -> Hashable:
    """Return a key that is equal for two values exactly if Go's `reflect.DeepEqual` holds."""
    if type(value) is str:
        return value
    if isinstance(value, list):
        check_time()
        return type_of(value), isinstance(value, GoSlice) and value.nil, tuple([equality_key(item) for item in value])
    if isinstance(value, dict | GoStruct):
        check_time()
        members = value.fields if isinstance(value, GoStruct) else value
        return type_of(value), frozenset([(key, equality_key(item)) for key, item in members.items()])
    if is_number(value):
        return "number" if is_strict() else type_of(value), exact_value(value)
    return None if is_nil(value) else (type_of(value), str(value) if isinstance(value, SemVer) else value)
