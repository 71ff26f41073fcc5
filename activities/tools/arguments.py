"""Prepares a tool call's arguments: decodes a model's text, merges in a task's `args`, and coerces to a JSON Schema."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ...compiler.source.positions import resolve_pointer
from ...runtime.json_data import to_jsonable

_TYPE_NAMES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_MAX_ENCODINGS = 3
"""Models sometimes JSON-encode their arguments more than once."""


def decode_arguments(text: str) -> dict[str, Any] | None:
    """Return the object that a model wrote as a call's arguments, or `None` if the text is not a JSON object."""
    value: Any = text
    with contextlib.suppress(ValueError, RecursionError):
        for _ in range(_MAX_ENCODINGS):
            if isinstance(value, str):
                value = _from_json(value.strip() or "null")
        return {} if value is None else value if isinstance(value, dict) else None
    return None


def merge_arguments(tool: str, value: Any, args: Mapping[str, str], schema: Mapping[str, Any] | None) -> dict[str, Any]:
    """Combine a call's input with the task's `args`, which take precedence.

    An object input supplies its keys as arguments. Any other input becomes the argument `input`.
    """
    properties = (schema or {}).get("properties")
    properties = properties if isinstance(properties, dict) else {}
    if isinstance(value, dict):
        arguments = value
    else:
        # A task that passes everything in `args` still has an input: empty text, if the run was started without one.
        unwanted = "input" not in properties and (value == "" or (schema or {}).get("additionalProperties") is False)
        arguments = {} if value is None or unwanted else {"input": value}
    # `args.tool` may select the tool in place of `tool_name`, and is then not an argument.
    from_task = {name: text for name, text in args.items() if (name, text) != ("tool", tool) or name in properties}
    return arguments | from_task


def coerce_arguments(arguments: Any, schema: Mapping[str, Any] | None, *, null_clears: bool = False) -> Any:
    """Convert the arguments to the schema's types. A value that cannot be converted is left for the tool to reject.

    A task's `args` are always text, and models often quote a number, a list or an object. They also write null for an
    argument that they mean to omit, so a null that the schema does not allow is dropped. With `null_clears`, a null may
    mean "clear this field", and is dropped only if the field has a default.
    """
    if not isinstance(arguments, dict):
        return arguments
    return _Coercer(schema, null_clears).coerce(arguments, [schema])


class _Coercer:
    """Coerces values to the parts of one schema, within which `$ref` is resolved."""

    def __init__(self, root: Any, null_clears: bool) -> None:
        self._root, self._null_clears = root, null_clears

    def coerce(self, value: Any, schemas: list[Any]) -> Any:
        """Coerce a value, given every schema that may apply to it. It keeps its type if any of them allows it."""
        parts = [part for schema in schemas for part in self._flatten(schema, set())]
        if not parts:
            return value
        value = _convert(value, self._allowed_types(schemas), parts)
        if isinstance(value, list):
            return [self.coerce(item, [*_item_schemas(parts, index)]) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        members = ((name, member, [*_property_schemas(parts, name)]) for name, member in value.items())
        return {
            name: self.coerce(member, applicable)
            for name, member, applicable in members
            if member is not None or not self._drops_null(name, applicable, parts)
        }

    def _drops_null(self, name: str, schemas: list[Any], parts: list[dict[str, Any]]) -> bool:
        if not schemas or "null" in self._allowed_types(schemas):
            return False
        if any("default" in part for schema in schemas for part in self._flatten(schema, set())):
            return True
        return not self._null_clears and not any(name in _list_at(part, "required") for part in parts)

    def _ref_target(self, schema: dict[str, Any]) -> Any:
        return resolve_pointer(self._root, unquote(str(schema.get("$ref"))))

    def _flatten(self, schema: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
        """Yield the schema and those that it applies to the same value through `$ref`, `allOf`, `anyOf` and `oneOf`."""
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            inner = (each for key in ("allOf", "anyOf", "oneOf") for each in _list_at(schema, key))
            for each in (self._ref_target(schema), *inner):
                yield from self._flatten(each, seen)

    def _allowed_types(self, choices: list[Any], cache: dict[int, set[str]] | None = None) -> set[str]:
        """Return the JSON types that at least one of the schemas allows."""
        cache = {} if cache is None else cache
        for schema in choices:
            if id(schema) not in cache:
                # Cache an entry first, so that a schema that refers to itself does not recurse for ever.
                cache[id(schema)] = {*_TYPE_NAMES.values(), "null"}
                for allowed in self._type_constraints(schema, cache) if isinstance(schema, dict) else ():
                    cache[id(schema)] &= allowed
        return {name for schema in choices for name in cache[id(schema)]}

    def _type_constraints(self, schema: dict[str, Any], cache: dict[int, set[str]]) -> list[set[str]]:
        """Return the set of types that each keyword of the schema allows. A value must be in all of the sets."""
        named = {schema["type"]} if isinstance(schema.get("type"), str) else {*map(str, _list_at(schema, "type"))}
        result = [named | {"integer"} if "number" in named else named] if named else []
        if values := [schema["const"]] if "const" in schema else _list_at(schema, "enum"):
            result.append({*map(_json_type, values)})
        result += [
            self._allowed_types(choices, cache) for key in ("anyOf", "oneOf") if (choices := _list_at(schema, key))
        ]
        required = (self._ref_target(schema), *_list_at(schema, "allOf"))
        return result + [self._allowed_types([part], cache) for part in required]


def _convert(value: Any, types: set[str], parts: list[dict[str, Any]]) -> Any:
    if _json_type(value) in types:
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = _from_json(value.lower() if value in ("True", "False") else value)
            if _json_type(parsed) in types:
                return int(parsed) if _json_type(parsed) == "integer" and "number" not in types else parsed
    # With a `format`, a number may mean a time or a duration, and its digits as text would not.
    elif type(value) in (int, float) and "string" in types and not any("format" in part for part in parts):
        return json.dumps(value)
    return value


def _property_schemas(parts: list[dict[str, Any]], name: str) -> Iterator[Any]:
    for part in parts:
        if isinstance(properties := part.get("properties"), dict) and name in properties:
            yield properties[name]
        elif isinstance(others := part.get("additionalProperties"), dict) and "patternProperties" not in part:
            yield others


def _item_schemas(parts: list[dict[str, Any]], index: int) -> Iterator[Any]:
    for part in parts:
        if index < len(first := _list_at(part, "prefixItems") or _list_at(part, "items")):
            yield first[index]
        elif "items" in part:
            yield part["items"]


def _list_at(schema: dict[str, Any], keyword: str) -> list[Any]:
    return result if isinstance(result := schema.get(keyword), list) else []


def _json_type(value: Any) -> str:
    # As in JSON Schema, 3.0 is an integer. Past 2**53 a float no longer has the digits that were written.
    whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return "integer" if whole else _TYPE_NAMES.get(type(value), "null")


def _from_json(text: str) -> Any:
    # Not strict, because models write raw line breaks and tabs inside strings.
    return to_jsonable(json.loads(text, strict=False, parse_constant=_finite_float, parse_float=_finite_float))


def _finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON can hold")
    return number
