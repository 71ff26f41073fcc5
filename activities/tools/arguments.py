"""The arguments of a tool that another program serves: a task's input and its `args`, as one object."""

import json
from collections.abc import Mapping
from typing import Any

from ...runtime.plain_json import plain

_JSON_TYPES = {"integer": (int,), "number": (int, float), "boolean": (bool,), "array": (list,), "object": (dict,)}


def merged(tool: str, given: Any, args: Mapping[str, str], schema: Mapping[str, Any] | None) -> dict[str, Any]:
    """An object gives its keys and any other input goes under `input`. Args win, in the types that `schema` names."""
    properties = (schema or {}).get("properties")
    properties = properties if isinstance(properties, dict) else {}
    if isinstance(given, dict):
        arguments = dict(given)
    else:
        # A task that gives all in its args still has an input, which is empty text if the run was given none.
        unwanted = "input" not in properties and (given == "" or (schema or {}).get("additionalProperties") is False)
        arguments = {} if given is None or unwanted else {"input": given}
    for name, text in args.items():
        # `args.tool` may stand in for the task's `tool_name`.
        if (name, text) != ("tool", tool) or name in properties:
            arguments[name] = _typed(text, _types(properties.get(name)))
    return arguments


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    named, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    own = named if isinstance(named, list) else [named]
    return [*own, *(each for choice in (choices if isinstance(choices, list) else ()) for each in _types(choice))]


def _typed(text: str, types: list[Any]) -> Any:
    """Args are always text, and most servers refuse `"3"` for a number."""
    if "string" in types:
        return text
    try:
        value = plain(json.loads(text))
    except (ValueError, RecursionError):
        return text
    return value if any(type(value) in kinds for name, kinds in _JSON_TYPES.items() if name in types) else text
