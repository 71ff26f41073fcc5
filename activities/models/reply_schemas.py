"""Converts a reply's JSON Schema to the forms that providers accept. Callers still validate against the original."""

import json
from dataclasses import replace
from typing import Any

from ...schemas.values import Message
from .json_fields import JsonObject
from .types import ModelRequest

_KEPT = ("type", "enum", "const", "title", "description")
_IGNORED = frozenset({"$schema", "$id", "$comment", "additionalProperties"})
# These restrict a value without changing its shape, so a schema without them still allows every valid answer.
_CONSTRAINTS = frozenset(
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format "  # noqa: SIM905
    "minItems maxItems uniqueItems default examples deprecated readOnly writeOnly".split()
)
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_KNOWN = {*_KEPT, *_IGNORED, *_CONSTRAINTS, *_SCHEMA_MAPS, "required", "items", "anyOf", "$ref"}


class _NotStrictError(Exception):
    """The schema uses something that strict modes cannot express."""


def strict_schema(schema: JsonObject, *, all_required: bool = False) -> JsonObject | None:
    """Return the schema in the subset that all strict modes accept, or `None` if that would rule out valid answers.

    Objects allow no additional properties, and constraints on values move into the descriptions.
    """
    try:
        return _make_strict(schema, all_required) if schema.get("type") == "object" else None
    except (_NotStrictError, RecursionError):
        return None


def with_schema_in_prompt(request: ModelRequest) -> ModelRequest:
    """Move the request's schema into a system message, for a model that cannot enforce it."""
    text = json.dumps(request.schema, ensure_ascii=False)
    messages = list(request.messages)
    if not any(text in message.content for message in messages):
        instruction = f"Reply with JSON alone, valid under this JSON Schema:\n{text}"
        messages.append(Message(role="system", content=instruction))
    return replace(request, messages=messages, schema=None)


def _make_strict(node: Any, all_required: bool) -> JsonObject:
    if not isinstance(node, dict) or not node.keys() <= _KNOWN:
        raise _NotStrictError
    if "$ref" in node:
        if not str(node["$ref"]).startswith("#") or node.keys() & {"type", "anyOf", *_SCHEMA_MAPS}:
            raise _NotStrictError
        return {"$ref": node["$ref"]}
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if ("type" in node) == ("anyOf" in node) and not node.keys() & {"enum", "const"}:
        raise _NotStrictError

    result = {key: node[key] for key in _KEPT if key in node}
    if constraints := {key: value for key, value in node.items() if key in _CONSTRAINTS}:
        result["description"] = f"{node.get('description', '')} {json.dumps(constraints, ensure_ascii=False)}".lstrip()
    for key in _SCHEMA_MAPS:
        if isinstance(node.get(key), dict):
            result[key] = {name: _make_strict(each, all_required) for name, each in node[key].items()}
    if isinstance(node.get("anyOf"), list):
        result["anyOf"] = [_make_strict(each, all_required) for each in node["anyOf"]]
    if "array" in types:
        result["items"] = _make_strict(node.get("items"), all_required)
    if "object" in types:
        result |= {"required": _required(node, all_required), "additionalProperties": False}
    return result


def _required(node: JsonObject, all_required: bool) -> list[str]:
    properties, required = node.get("properties"), node.get("required", [])
    if not properties or not isinstance(required, list) or node.get("additionalProperties", False) is not False:
        raise _NotStrictError
    if any(name not in properties for name in required) or (all_required and len(required) < len(properties)):
        raise _NotStrictError
    return required
