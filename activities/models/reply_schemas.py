"""A reply's JSON Schema, in the forms that providers take. The caller validates against the original in every case."""

import json
from dataclasses import replace
from typing import Any

from ...schemas.values import Message
from .types import ModelRequest

_KEPT = ("type", "enum", "const", "title", "description")
_IGNORED = frozenset({"$schema", "$id", "$comment", "additionalProperties"})
# These narrow a value and leave its shape alone, so a schema without them still allows every right answer.
_NARROWING = frozenset(
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format "  # noqa: SIM905
    "minItems maxItems uniqueItems default examples deprecated readOnly writeOnly".split()
)
_TABLES = ("properties", "$defs", "definitions")
_KNOWN = {*_KEPT, *_IGNORED, *_NARROWING, *_TABLES, "required", "items", "anyOf", "$ref"}


class _OpenError(Exception):
    pass


def strict_schema(schema: dict[str, Any], *, all_required: bool = False) -> dict[str, Any] | None:
    """The schema in the subset that strict modes share, or None if that would rule out answers that the author wants.

    Objects get no properties but those listed, and limits on values move into the descriptions.
    """
    try:
        return _closed(schema, all_required) if schema.get("type") == "object" else None
    except (_OpenError, RecursionError):
        return None


def asked_in_words(request: ModelRequest) -> ModelRequest:
    """The request with its schema in the instruction, for a model that cannot be held to it."""
    text = json.dumps(request.schema, ensure_ascii=False)
    messages = list(request.messages)
    if not any(text in message.content for message in messages):
        demand = f"Reply with JSON alone, valid under this JSON Schema:\n{text}"
        messages.append(Message(role="system", content=demand))
    return replace(request, messages=messages, schema=None)


def _closed(node: Any, all_required: bool) -> dict[str, Any]:
    if not isinstance(node, dict) or not node.keys() <= _KNOWN:
        raise _OpenError
    if "$ref" in node:
        if not str(node["$ref"]).startswith("#") or node.keys() & {"type", "anyOf", *_TABLES}:
            raise _OpenError
        return {"$ref": node["$ref"]}
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if ("type" in node) == ("anyOf" in node) and not node.keys() & {"enum", "const"}:
        raise _OpenError

    result = {key: node[key] for key in _KEPT if key in node}
    if notes := {key: value for key, value in node.items() if key in _NARROWING}:
        result["description"] = f"{node.get('description', '')} {json.dumps(notes, ensure_ascii=False)}".lstrip()
    for table in _TABLES:
        if isinstance(node.get(table), dict):
            result[table] = {name: _closed(each, all_required) for name, each in node[table].items()}
    if isinstance(node.get("anyOf"), list):
        result["anyOf"] = [_closed(each, all_required) for each in node["anyOf"]]
    if "array" in types:
        result["items"] = _closed(node.get("items"), all_required)
    if "object" in types:
        result |= {"required": _required(node, all_required), "additionalProperties": False}
    return result


def _required(node: dict[str, Any], all_required: bool) -> list[str]:
    properties, required = node.get("properties"), node.get("required", [])
    if not properties or not isinstance(required, list) or node.get("additionalProperties", False) is not False:
        raise _OpenError
    if any(name not in properties for name in required) or (all_required and len(required) < len(properties)):
        raise _OpenError
    return required
