"""Whatever a tool or a caller gives, as plain JSON data that every later step can encode."""

import binascii
import dataclasses
import enum
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from itertools import chain
from typing import Any

from ..schemas import limits
from ..schemas.text import valid_unicode

_INTEGER_DIGITS = 4_000
"""Python refuses to print or parse an integer of more than 4,300 digits."""
_INTEGER_BOUND = 10**_INTEGER_DIGITS
_GROWTH = 8
"""Escapes and digits make the JSON text at most this many times longer than `_Walk.size`."""
_FLOAT_CHARS = 24
_ESCAPED = bytes(range(32)) + b'"\\'
_PATH_STEPS = 12
_KEY_CHARS = 40


class NotJsonError(ValueError):
    """The message begins with the place, as in `$.rows[2].owner`, unless the fault is the size of the whole."""


def to_jsonable(data: Any) -> Any:
    """The data in dict, list, str, int, float, bool and None alone: the same object if it is like that already.

    Its size is that of its UTF-8 if it is text, and of its compact JSON otherwise.
    """
    if type(data) in (dict, list) and _surely_plain(data):
        return data
    walk = _Walk()
    try:
        result = walk.value(data)
    except _PlaceError as error:
        raise NotJsonError(f"{_path(error.steps[::-1])}: {error}") from None
    if walk.size * _GROWTH > limits.VALUE_BYTES:
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        if (size := len(text) if text.isascii() else len(text.encode())) > limits.VALUE_BYTES:
            raise _too_big(f"{size:,}")
    return result


def _surely_plain(data: Any) -> bool:
    """Check a whole level of nesting at a time, which built-ins do several times faster than a walk.

    Sizes are overestimated, and whatever is in doubt is left to the walk.
    """
    level, room = [data], limits.VALUE_BYTES
    for _ in range(limits.NESTING):
        kinds: dict[type, list[Any]] = {kind: [] for kind in (dict, list, str, int, float, bool, type(None))}
        try:
            for item in level:
                kinds[type(item)].append(item)
        except KeyError:
            return False
        objects, arrays, integers, floats = kinds[dict], kinds[list], kinds[int], kinds[float]
        members = sum(map(len, objects)) + sum(map(len, arrays))
        room -= 4 * members + 2 * (len(objects) + len(arrays) + len(kinds[str]))
        # A container that appears twice may be part of a cycle, which would multiply from level to level.
        if room < 0 or len(set(map(id, chain(objects, arrays)))) < len(objects) + len(arrays):
            return False
        keys = list(chain.from_iterable(objects))
        bits = max(map(int.bit_length, integers), default=0)
        if bits > 3 * _INTEGER_DIGITS or not all(map(math.isfinite, floats)) or not set(map(type, keys)) <= {str}:
            return False
        room -= len(integers) * (bits // 3 + 2) + len(floats) * _FLOAT_CHARS
        room -= 5 * (len(kinds[bool]) + len(kinds[type(None)])) + _most_bytes(keys + kinds[str])
        if room < 0 or not members:
            return room >= 0
        level = [*chain.from_iterable(map(dict.values, objects)), *chain.from_iterable(arrays)]
    return False


def _most_bytes(texts: list[str]) -> float:
    """What the texts can take up in JSON; infinite if they are too long to join or hold a surrogate."""
    if sum(map(len, texts)) > limits.VALUE_BYTES:
        return math.inf
    try:
        raw = "".join(texts).encode()
    except UnicodeEncodeError:
        return math.inf
    return len(raw) + 5 * (len(raw) - len(raw.translate(None, _ESCAPED)))


class _PlaceError(Exception):
    """Gathers its path on the way out, so that good data does not pay for one."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.steps: list[str | int] = []


class _Walk:
    def __init__(self) -> None:
        self.size = 0
        """Never more than the final size. It stops an endless generator before memory runs out."""
        self._ancestors: set[int] = set()

    def value(self, data: Any) -> Any:
        kind = type(data)
        if kind is str:
            self.size += len(data)
            return data if data.isascii() else valid_unicode(data)
        if kind is int:
            if abs(data) >= _INTEGER_BOUND:
                raise _PlaceError(f"an integer has more than {_INTEGER_DIGITS:,} digits; give it as text")
            self.size += data.bit_length() // 4 or 1
            return data
        if kind is float:
            self.size += 3
            return data if math.isfinite(data) else None
        if data is None or kind is bool:
            self.size += 4
            return data
        ancestors, identity = self._ancestors, id(data)
        if identity in ancestors:
            raise _PlaceError("the value contains itself")
        if len(ancestors) >= limits.NESTING:
            raise _PlaceError(f"nested more than {limits.NESTING} levels deep")
        ancestors.add(identity)
        result = self._object(data) if kind is dict else self._array(data) if kind is list else self._other(data)
        ancestors.remove(identity)
        return result

    def _other(self, data: Any) -> Any:
        simpler = _simpler(data)
        if isinstance(simpler, Mapping):
            return self._object(simpler)
        if isinstance(simpler, Set):
            # A set's order differs from one process to the next.
            return sorted(self._array(simpler), key=_set_order)
        if isinstance(simpler, Sequence | ValuesView | Iterator) and not isinstance(simpler, str | bytes):
            return self._array(simpler)
        return self.value(simpler)

    def _array(self, items: Iterable[Any]) -> list[Any]:
        result: list[Any] = []
        value, limit = self.value, limits.VALUE_BYTES
        self.size += 1
        try:
            for item in items:
                result.append(value(item))
                self.size += 1
                if self.size > limit:
                    raise _too_big(f"at least {self.size:,}")
        except _PlaceError as error:
            error.steps.append(len(result))
            raise
        return result

    def _object(self, members: Mapping[Any, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        value, limit = self.value, limits.VALUE_BYTES
        self.size += 1
        for given, member in members.items():
            key = given if type(given) is str and given.isascii() else self._key(given)
            try:
                if key in result:
                    raise _PlaceError("two keys become this same text")
                result[key] = value(member)
            except _PlaceError as error:
                error.steps.append(key)
                raise
            self.size += len(key) + 4
            if self.size > limit:
                raise _too_big(f"at least {self.size:,}")
        return result

    def _key(self, given: Any) -> str:
        size = self.size
        key = self.value(given)
        self.size = size
        return key if isinstance(key, str) else json.dumps(key, ensure_ascii=False, separators=(",", ":"))


def _simpler(data: Any) -> Any:
    """One step towards plain data."""
    if isinstance(data, enum.Enum):
        return data.value
    for base, exact in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(data, base):
            return exact(data)  # pyright: ignore[reportArgumentType]
    if isinstance(data, bytes | bytearray | memoryview):
        return _bytes_as_text(bytes(data))
    if isinstance(data, Mapping | Set | Sequence | ValuesView):
        return data
    if callable(getattr(type(data), "model_dump", None)):
        return _dump_model(data)
    if dataclasses.is_dataclass(type(data)):
        return {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    if callable(getattr(type(data), "tolist", None)):
        return data.tolist()
    return data if isinstance(data, Iterator) else _scalar(data)


def _bytes_as_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return binascii.b2a_base64(raw, newline=False).decode()


def _dump_model(model: Any) -> Any:
    try:
        return model.model_dump(mode="json")
    except ValueError:
        # Pydantic gives up on binary data and foreign objects, which we can convert or point at.
        return model.model_dump()


def _scalar(data: Any) -> Any:
    import datetime
    import decimal
    import uuid

    if isinstance(data, datetime.date | datetime.time):
        return data.isoformat()
    if isinstance(data, datetime.timedelta):
        return data.total_seconds()
    if isinstance(data, decimal.Decimal):
        return str(data) if data.is_finite() else None
    if isinstance(data, uuid.UUID):
        return str(data)
    if isinstance(data, os.PathLike):
        return os.fspath(data)
    raise _PlaceError(f"a value of type {type(data).__name__} is not JSON; give text, a number, a list or a dict")


def _set_order(item: Any) -> tuple[int, Any]:
    if isinstance(item, int | float):
        return 0, item
    return (1, item) if isinstance(item, str) else (2, json.dumps(item))


def _too_big(size: str) -> NotJsonError:
    return NotJsonError(f"the value is {size} bytes, and the limit is {limits.VALUE_BYTES // limits.MIB} MiB")


def _path(steps: list[str | int]) -> str:
    shown = (step[:_KEY_CHARS] if isinstance(step, str) else step for step in steps[:_PATH_STEPS])
    path = "".join(f".{step}" if str(step).isidentifier() else f"[{json.dumps(step)}]" for step in shown)
    return f"${path}{'...' if len(steps) > _PATH_STEPS else ''}"
