"""The arguments of a call: decoded from a model's text, merged with a task's `args`, and given their schema's types."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ...compiler.source.positions import resolve_pointer
from ...runtime.json_data import to_jsonable

_TYPE_NAMES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_ENCODINGS = 3
"""How many times over a model may have encoded its arguments."""


def decode_arguments(text: str) -> dict[str, Any] | None:
    """The object that a model wrote as a call's arguments, or None if it is something else."""
    value: Any = text
    with contextlib.suppress(ValueError, RecursionError):
        for _ in range(_ENCODINGS):
            if isinstance(value, str):
                value = _from_json(value.strip() or "null")
        return {} if value is None else value if isinstance(value, dict) else None
    return None


def merge_arguments(tool: str, given: Any, args: Mapping[str, str], schema: Mapping[str, Any] | None) -> dict[str, Any]:
    """An object gives its keys and any other input goes under `input`. Args win."""
    properties = (schema or {}).get("properties")
    properties = properties if isinstance(properties, dict) else {}
    if isinstance(given, dict):
        arguments = given
    else:
        # A task that gives all in its args still has an input, which is empty text if the run was given none.
        unwanted = "input" not in properties and (given == "" or (schema or {}).get("additionalProperties") is False)
        arguments = {} if given is None or unwanted else {"input": given}
    # `args.tool` may stand in for the task's `tool_name`.
    own = {name: text for name, text in args.items() if (name, text) != ("tool", tool) or name in properties}
    return arguments | own


def coerce_arguments(arguments: Any, schema: Mapping[str, Any] | None, *, null_clears: bool = False) -> Any:
    """The arguments in the types that the schema asks for. What cannot be converted is left for the tool to refuse.

    A task's args are always text, and models often quote a number, a list or an object. They also write null for an
    argument that they mean to leave out, so a null that the schema rules out is removed. With `null_clears`, a null may
    be an order to empty a field, and it is removed only in favour of a default.
    """
    if not isinstance(arguments, dict):
        return arguments
    return _Conversion(schema, null_clears).value(arguments, [schema])


class _Conversion:
    def __init__(self, root: Any, null_clears: bool) -> None:
        self._root, self._null_clears = root, null_clears

    def value(self, value: Any, schemas: list[Any]) -> Any:
        """`schemas` are all that may apply here. A value keeps its type if any of them allows it."""
        parts = [part for schema in schemas for part in self._parts(schema, set())]
        if not parts:
            return value
        value = _as_one_of(value, self._types(schemas), parts)
        if isinstance(value, list):
            return [self.value(item, [*_of_item(parts, index)]) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        members = ((name, member, [*_of_member(parts, name)]) for name, member in value.items())
        return {
            name: self.value(member, own)
            for name, member, own in members
            if member is not None or not self._is_left_out(name, own, parts)
        }

    def _is_left_out(self, name: str, own: list[Any], parts: list[dict[str, Any]]) -> bool:
        if not own or "null" in self._types(own):
            return False
        if any("default" in part for schema in own for part in self._parts(schema, set())):
            return True
        return not self._null_clears and not any(name in _listed(part, "required") for part in parts)

    def _referred(self, schema: dict[str, Any]) -> Any:
        return resolve_pointer(self._root, unquote(str(schema.get("$ref"))))

    def _parts(self, schema: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
        """The schema, and those that it applies to the same value."""
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            inner = (each for key in ("allOf", "anyOf", "oneOf") for each in _listed(schema, key))
            for each in (self._referred(schema), *inner):
                yield from self._parts(each, seen)

    def _types(self, choices: list[Any], known: dict[int, set[str]] | None = None) -> set[str]:
        """The JSON types that at least one of the schemas allows."""
        known = {} if known is None else known
        for schema in choices:
            if id(schema) not in known:
                # Entered first, so that a schema which refers to itself is not followed again.
                known[id(schema)] = {*_TYPE_NAMES.values(), "null"}
                for narrower in self._restrictions(schema, known) if isinstance(schema, dict) else ():
                    known[id(schema)] &= narrower
        return {name for schema in choices for name in known[id(schema)]}

    def _restrictions(self, schema: dict[str, Any], known: dict[int, set[str]]) -> list[set[str]]:
        named = {schema["type"]} if isinstance(schema.get("type"), str) else {*map(str, _listed(schema, "type"))}
        found = [named | {"integer"} if "number" in named else named] if named else []
        if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
            found.append({*map(_type_of, values)})
        found += [self._types(choices, known) for key in ("anyOf", "oneOf") if (choices := _listed(schema, key))]
        each = (self._referred(schema), *_listed(schema, "allOf"))
        return found + [self._types([part], known) for part in each]


def _as_one_of(value: Any, types: set[str], parts: list[dict[str, Any]]) -> Any:
    if _type_of(value) in types:
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            read = _from_json(value.lower() if value in ("True", "False") else value)
            if _type_of(read) in types:
                return int(read) if _type_of(read) == "integer" and "number" not in types else read
    # A number can also stand for a time or a duration, which its digits as text would not.
    elif type(value) in (int, float) and "string" in types and not any("format" in part for part in parts):
        return json.dumps(value)
    return value


def _of_member(parts: list[dict[str, Any]], name: str) -> Iterator[Any]:
    for part in parts:
        if isinstance(properties := part.get("properties"), dict) and name in properties:
            yield properties[name]
        elif isinstance(others := part.get("additionalProperties"), dict) and "patternProperties" not in part:
            yield others


def _of_item(parts: list[dict[str, Any]], index: int) -> Iterator[Any]:
    for part in parts:
        if index < len(first := _listed(part, "prefixItems") or _listed(part, "items")):
            yield first[index]
        elif "items" in part:
            yield part["items"]


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _type_of(value: Any) -> str:
    # As in JSON Schema, 3.0 is an integer. Past 2**53 a float no longer has the digits that were written.
    whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return "integer" if whole else _TYPE_NAMES.get(type(value), "null")


def _from_json(text: str) -> Any:
    # Models leave line breaks and tabs in a string as they are.
    return to_jsonable(json.loads(text, strict=False, parse_constant=_finite, parse_float=_finite))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no number that JSON can hold")
    return number
