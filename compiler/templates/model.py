"""Go's values, as the interpreter holds them.

`bool`, `int`, `float`, `str`, `list` and `dict` are Go's `bool`, `int`, `float64`, `string`, `[]interface {}` and
`map[string]interface {}`; `None` is null. Other Go types are subclasses that carry their name. Go's strings are bytes,
so a string that was cut inside a character keeps the stray bytes as surrogate escapes until it is output.
"""

import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self, TypeGuard

from goduration.go import Duration as GoDuration
from gotime._layout_parse import parse_layout
from gotime.go import UTC, Location, Time

from .rendering import check_bytes, check_time, strict

_SURROGATE = re.compile("[\ud800-\udfff]")
_FIRST_EXPONENT = 10**6
"""Go prints a float of this size or more with an exponent."""


@dataclass(frozen=True, slots=True)
class Missing:
    """No value. Unlike null, it has fields, all of them missing too."""

    name: str | None = None
    """How the template asked for it. None for a null that has passed through a pipeline, which Go treats alike."""


NULL = Missing()


class Int64(int):
    go_type = "int64"


class Byte(int):
    go_type = "uint8"


class Uint64(int):
    go_type = "uint64"


class Duration(int):
    go_type = "time.Duration"

    def __str__(self) -> str:
        return str(GoDuration(int(self)))


class Named(int):
    """A month or a weekday."""

    go_type: str
    name: str

    def __new__(cls, number: int, go_type: str, name: str) -> Self:
        self = super().__new__(cls, number)
        self.go_type, self.name = go_type, name
        return self

    def __str__(self) -> str:
        return self.name


class BigNumber(float):
    """A whole number of the data that keeps its digits, where a plain float would print an exponent or round it."""

    exact: int

    def __new__(cls, exact: int) -> Self:
        self = super().__new__(cls, nearest_float(exact))
        self.exact = exact
        return self


class Slice(list[Any]):
    """A list of one type, or a nil list, which is empty but is null in JSON."""

    def __init__(self, items: Iterable[Any] = (), go_type: str = "[]interface {}", *, nil: bool = False) -> None:
        super().__init__(items)
        self.go_type = go_type
        self.nil = nil


class StringMap(dict[str, Any]):
    go_type = "map[string]string"


class NilMap(dict[str, Any]):
    """What a function that takes a dict gets for a missing value."""


@dataclass(frozen=True, eq=False)
class Record:
    """A Go struct. A template sees `fields` and nothing else."""

    go_type: str
    fields: dict[str, Any]
    origin: Any = None
    """The Python object that it was made from."""


@dataclass(frozen=True, eq=False)
class Version:
    """The result of `semver`."""

    go_type = "*semver.Version"
    parsed: Any

    def __str__(self) -> str:
        return str(self.parsed)


_TYPES: dict[type, str] = {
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
    return _TYPES.get(type(value)) or value.go_type


def kind_of(value: Any) -> str:
    for classes, kind in ((list, "slice"), (dict, "map"), (Record | Time, "struct"), (Version, "ptr")):
        if isinstance(value, classes):
            return kind
    return _KINDS.get(type_of(value), type_of(value))


def describe(value: Any) -> str:
    """For error messages."""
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


def exact(number: float) -> float:
    return number.exact if isinstance(number, BigNumber) else number


def as_integer(value: Any) -> Any:
    """In a strict template a whole float serves as an integer. Any other value comes back as it is."""
    if isinstance(value, float) and strict() and (isinstance(value, BigNumber) or value.is_integer()):
        return int(exact(value))
    return value


def nearest_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def json_number(number: int) -> float:
    return float(number) if -_FIRST_EXPONENT < number < _FIRST_EXPONENT else BigNumber(number)


def from_json(data: Any) -> Any:
    """A copy of plain JSON data, with every number a float. Being a copy, it is safe from `set` and `merge`."""
    if isinstance(data, str):
        return data if data.isascii() else _SURROGATE.sub("\ufffd", data)
    if isinstance(data, dict):
        return {from_json(key): from_json(item) for key, item in data.items()}
    if isinstance(data, (list, tuple)):
        return [from_json(item) for item in data]
    if type(data) is float and _FIRST_EXPONENT <= abs(data) < 1e21 and data.is_integer():
        return BigNumber(int(Decimal(repr(data))))
    return json_number(data) if type(data) is int else data


def parse_time(layout: str, text: str) -> Time:
    """In UTC, unless the text gives a zone. Raises ValueError."""
    moment = Time.parse_in_location(layout, text, UTC)
    name, offset = moment.zone()
    # gotime drops the zone's name, and prints nothing for a zone that has none, where Go prints its offset.
    written = parse_layout(layout, text).zone_name or name or moment.format("-0700")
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
    """Each byte that is no part of a whole character becomes U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return _SURROGATE.sub("\ufffd", from_bytes(to_bytes(text)))


def check_size(value: Any) -> None:
    """Refuse a value too large to write out. Lists that share their parts can be tiny in memory and vast as text."""
    check_bytes(size_of(value))


def size_of(value: Any) -> int:
    """At most the number of characters that the value takes as text."""
    return _size(value, {})


def _size(value: Any, known: dict[int, int]) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Record):
        value = value.fields
    if not isinstance(value, (list, tuple, dict)):
        return 0
    if id(value) not in known:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] = len(value) + sum([_size(item, known) for item in items])
    return known[id(value)]


def identity(value: Any) -> Hashable:
    """Equal for two values exactly if Go calls them deeply equal."""
    if type(value) is str:
        return value
    if isinstance(value, list):
        check_time()
        return type_of(value), isinstance(value, Slice) and value.nil, tuple([identity(item) for item in value])
    if isinstance(value, dict | Record):
        check_time()
        members = value.fields if isinstance(value, Record) else value
        return type_of(value), frozenset([(key, identity(item)) for key, item in members.items()])
    if is_number(value):
        return "number" if strict() else type_of(value), exact(value)
    return None if is_nil(value) else (type_of(value), str(value) if isinstance(value, Version) else value)
