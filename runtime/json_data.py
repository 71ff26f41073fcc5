"""Converts whatever a tool returns or a caller passes into JSON data that every later step can encode.

Pydantic's `to_jsonable_python` is no substitute. It formats times and keys differently, leaves sets unsorted, silently
drops keys that collide, and has no size limit. Tool processes also start faster without Pydantic.
"""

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
from ..schemas.files import ReturnedFile, is_image_or_pdf
from ..schemas.text import valid_unicode

_INTEGER_DIGITS = 4_000
"""Python refuses to print or parse an integer of more than 4,300 digits."""
_INTEGER_BOUND = 10**_INTEGER_DIGITS
_MAX_GROWTH = 8
"""Escapes and digits make the JSON text at most this many times longer than `_JsonConverter.size`."""
_FLOAT_CHARS = 24
_ESCAPED = bytes(range(32)) + b'"\\'
_PATH_STEPS = 12
_KEY_CHARS = 40


class NotJsonError(ValueError):
    """Data cannot be converted. The message starts with a path such as `$.rows[2]`, unless the data is too large."""


def to_jsonable(data: Any, files: list[ReturnedFile] | None = None) -> Any:
    """Return the data as only dict, list, str, int, float, bool and None. Data in that form may be returned uncopied.

    Raises `NotJsonError`. The size limit applies to the UTF-8 of a string, and to the compact JSON of anything else.
    If `files` is given, bytes that are an image or a PDF are added to it, and their `reference` takes their place.
    """
    if type(data) in (dict, list) and _is_surely_json(data):
        return data
    converter = _JsonConverter(files)
    try:
        result = converter.convert(data)
    except _ConversionError as error:
        raise NotJsonError(f"{_format_path(error.steps[::-1])}: {error}") from None
    if converter.size * _MAX_GROWTH > limits.VALUE_BYTES:
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        if (size := len(text) if text.isascii() else len(text.encode())) > limits.VALUE_BYTES:
            raise _size_error(f"{size:,}")
    return result


def _is_surely_json(data: Any) -> bool:
    """Return whether the data certainly needs no conversion and is within the limits.

    This fast path checks a whole level of nesting at a time with built-ins, which is several times faster than
    `_JsonConverter`. It overestimates sizes, and returns `False` when in doubt.
    """
    level, bytes_left = [data], limits.VALUE_BYTES
    for _ in range(limits.NESTING):
        kinds: dict[type, list[Any]] = {kind: [] for kind in (dict, list, str, int, float, bool, type(None))}
        try:
            for item in level:
                kinds[type(item)].append(item)
        except KeyError:
            return False
        objects, arrays, integers, floats = kinds[dict], kinds[list], kinds[int], kinds[float]
        members = sum(map(len, objects)) + sum(map(len, arrays))
        bytes_left -= 4 * members + 2 * (len(objects) + len(arrays) + len(kinds[str]))
        # A container that appears twice may be part of a cycle, which would multiply from level to level.
        if bytes_left < 0 or len(set(map(id, chain(objects, arrays)))) < len(objects) + len(arrays):
            return False
        keys = list(chain.from_iterable(objects))
        bits = max(map(int.bit_length, integers), default=0)
        if bits > 3 * _INTEGER_DIGITS or not all(map(math.isfinite, floats)) or not set(map(type, keys)) <= {str}:
            return False
        bytes_left -= len(integers) * (bits // 3 + 2) + len(floats) * _FLOAT_CHARS
        bytes_left -= 5 * (len(kinds[bool]) + len(kinds[type(None)])) + _max_json_bytes(keys + kinds[str])
        if bytes_left < 0 or not members:
            return bytes_left >= 0
        level = [*chain.from_iterable(map(dict.values, objects)), *chain.from_iterable(arrays)]
    return False


def _max_json_bytes(texts: list[str]) -> float:
    """Return an upper bound on the texts' size in JSON, or infinity if they are too long or hold a surrogate."""
    if sum(map(len, texts)) > limits.VALUE_BYTES:
        return math.inf
    try:
        raw = "".join(texts).encode()
    except UnicodeEncodeError:
        return math.inf
    return len(raw) + 5 * (len(raw) - len(raw.translate(None, _ESCAPED)))


class _ConversionError(Exception):
    """Collects its path as it propagates, so that converting valid data need not track one."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.steps: list[str | int] = []


class _JsonConverter:
    """Converts one value recursively, watching for cycles, depth and size."""

    def __init__(self, files: list[ReturnedFile] | None) -> None:
        self._files = files
        self.size = 0
        """A lower bound on the size so far. It stops an endless generator before memory runs out."""
        self._ancestors: set[int] = set()

    def convert(self, data: Any) -> Any:
        kind = type(data)
        if kind is str:
            self.size += len(data)
            return data if data.isascii() else valid_unicode(data)
        if kind is int:
            if abs(data) >= _INTEGER_BOUND:
                raise _ConversionError(f"an integer has more than {_INTEGER_DIGITS:,} digits; give it as text")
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
            raise _ConversionError("the value contains itself")
        if len(ancestors) >= limits.NESTING:
            raise _ConversionError(f"nested more than {limits.NESTING} levels deep")
        ancestors.add(identity)
        if kind is dict:
            result = self._convert_object(data)
        else:
            result = self._convert_array(data) if kind is list else self._convert_other(data)
        ancestors.remove(identity)
        return result

    def _convert_other(self, data: Any) -> Any:
        is_binary = isinstance(data, bytes | bytearray | memoryview)
        if is_binary and self._files is not None and is_image_or_pdf(bytes(data)):
            self.size += len(data)
            self._files.append(ReturnedFile(bytes(data)))
            return self._files[-1].reference
        simplified = _simplify(data)
        if isinstance(simplified, Mapping):
            return self._convert_object(simplified)
        if isinstance(simplified, Set):
            # A set's order differs from one process to the next.
            return sorted(self._convert_array(simplified), key=_set_order)
        if isinstance(simplified, Sequence | ValuesView | Iterator) and not isinstance(simplified, str | bytes):
            return self._convert_array(simplified)
        return self.convert(simplified)

    def _convert_array(self, items: Iterable[Any]) -> list[Any]:
        result: list[Any] = []
        convert, limit = self.convert, limits.VALUE_BYTES
        self.size += 1
        try:
            for item in items:
                result.append(convert(item))
                self.size += 1
                if self.size > limit:
                    raise _size_error(f"at least {self.size:,}")
        except _ConversionError as error:
            error.steps.append(len(result))
            raise
        return result

    def _convert_object(self, members: Mapping[Any, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        convert, limit = self.convert, limits.VALUE_BYTES
        self.size += 1
        for given, member in members.items():
            key = given if type(given) is str and given.isascii() else self._convert_key(given)
            try:
                if key in result:
                    raise _ConversionError("two keys become this same text")
                result[key] = convert(member)
            except _ConversionError as error:
                error.steps.append(key)
                raise
            self.size += len(key) + 4
            if self.size > limit:
                raise _size_error(f"at least {self.size:,}")
        return result

    def _convert_key(self, given: Any) -> str:
        size = self.size
        key = self.convert(given)
        self.size = size
        return key if isinstance(key, str) else json.dumps(key, ensure_ascii=False, separators=(",", ":"))


def _simplify(data: Any) -> Any:
    """Return the data in a type that is closer to JSON. The result may need more conversion."""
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
    return data if isinstance(data, Iterator) else _convert_scalar(data)


def _bytes_as_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return binascii.b2a_base64(raw, newline=False).decode()


def _dump_model(model: Any) -> Any:
    try:
        return model.model_dump(mode="json")
    except ValueError:
        # Pydantic fails on binary data, which we can convert, and on unknown objects, whose path we can report.
        return model.model_dump()


def _convert_scalar(data: Any) -> Any:
    # These are rarely needed, and would slow the start of every tool process.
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
    raise _ConversionError(f"a value of type {type(data).__name__} is not JSON; give text, a number, a list or a dict")


def _set_order(item: Any) -> tuple[int, Any]:
    if isinstance(item, int | float):
        return 0, item
    return (1, item) if isinstance(item, str) else (2, json.dumps(item))


def _size_error(size: str) -> NotJsonError:
    return NotJsonError(f"the value is {size} bytes, and the limit is {limits.VALUE_BYTES // limits.MIB} MiB")


def _format_path(steps: list[str | int]) -> str:
    shown = (step[:_KEY_CHARS] if isinstance(step, str) else step for step in steps[:_PATH_STEPS])
    path = "".join(f".{step}" if str(step).isidentifier() else f"[{json.dumps(step)}]" for step in shown)
    return f"${path}{'...' if len(steps) > _PATH_STEPS else ''}"
