"""An OpenAPI document: its text read, its references followed, and its schemas as plain JSON Schema."""

import json
from typing import Any
from urllib.parse import unquote

from ....compiler.source.document import parse_document
from ....compiler.source.positions import resolve_pointer
from ....runtime.json_data import to_jsonable
from ....schemas import limits
from ....schemas.errors import InvalidChainError
from ....schemas.text import NotTextError, clip, decode_text
from ..errors import ToolError

_SCHEMA_NODES = 1_000
_SCHEMA_DEPTH = 20
_ONE_SCHEMA = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_PLAIN_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("description", "format", "pattern"), str),
    **dict.fromkeys(("enum", "required"), list),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("const", "default"), object),
    "type": (str, list),
    "uniqueItems": bool,
}


class UnusableError(Exception):
    """One operation cannot be offered. The message says why."""


class OpenApiSpec:
    def __init__(self, raw: bytes, name: str) -> None:
        """Raises `ToolError`."""
        self.data = _parse(raw, name)

    def follow(self, node: Any) -> dict[str, Any]:
        """The object that `node` is or refers to. Nothing outside the document is ever read."""
        for _ in range(limits.NESTING):
            if not isinstance(node, dict):
                raise UnusableError(f"{clip(json.dumps(node), 60)} stands where an object should")
            if "$ref" not in node:
                return node
            target = self._target(node["$ref"])
            # In 3.1, `true` is a schema.
            target = {} if isinstance(target, bool) else target
            node = target | {key: node[key] for key in node if key != "$ref"} if isinstance(target, dict) else target
        raise UnusableError("a $ref leads back to itself")

    def _target(self, reference: Any) -> Any:
        shown = clip(str(reference), 120)
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise UnusableError(f"the $ref {shown} leads out of the document; bundle the document into one file")
        if (node := resolve_pointer(self.data, unquote(reference))) is None:
            raise UnusableError(f"the $ref {shown} leads nowhere")
        return node


class Schemas:
    """The schemas of one tool, written out in full, since few models follow a `$ref`.

    Where one contains itself, or they grow past a size, only its type is kept.
    """

    def __init__(self, description: OpenApiSpec) -> None:
        self._description = description
        self._room = _SCHEMA_NODES

    def plain(self, node: Any, within: tuple[Any, ...] = ()) -> Any:
        if not isinstance(node, dict):
            return node if isinstance(node, bool) else {}
        reference = node.get("$ref")
        schema = self._description.follow(node)
        self._room -= 1
        kept = {key: schema[key] for key in schema if isinstance(schema[key], _PLAIN_KEYWORDS.get(key, ()))}
        if "required" in kept:
            kept["required"] = [name for name in kept["required"] if isinstance(name, str)]
        _from_version_3_0(schema, kept)
        too_much = (reference and reference in within) or len(within) > _SCHEMA_DEPTH or self._room < 0
        if too_much and schema.keys() & {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS}:
            kind = kept.get("type", "object" if schema.keys() & {"properties", "allOf"} else None)
            # OpenAI refuses an array that does not say what it holds.
            return ({"type": kind} if kind else {}) | ({"items": {}} if kind == "array" else {})
        return kept | self._parts(schema, kept, (*within, reference))

    def _parts(self, schema: dict[str, Any], kept: dict[str, Any], within: tuple[Any, ...]) -> dict[str, Any]:
        parts: dict[str, Any] = {key: self.plain(schema[key], within) for key in _ONE_SCHEMA if key in schema}
        for key in _SCHEMA_LISTS:
            if isinstance(schema.get(key), list) and schema[key]:
                parts[key] = [self.plain(each, within) for each in schema[key]]
        for key in _SCHEMA_MAPS:
            if isinstance(members := schema.get(key), dict):
                sent = [name for name in members if not self._is_read_only(members[name])]
                parts[key] = {name: self.plain(members[name], within) for name in sent}
                if "required" in kept:
                    kept["required"] = [name for name in kept["required"] if name in sent or name not in members]
        if kept.get("type") == "array":
            parts.setdefault("items", {})
        return parts

    def _is_read_only(self, node: Any) -> bool:
        return isinstance(node, dict) and self._description.follow(node).get("readOnly") is True


def _from_version_3_0(schema: dict[str, Any], kept: dict[str, Any]) -> None:
    if schema.get("nullable") is True and isinstance(kept.get("type"), str):
        kept["type"] = [kept["type"], "null"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
            kept[exclusive] = kept.pop(bound)


def _parse(raw: bytes, name: str) -> dict[str, Any]:
    try:
        text = decode_text(raw)
    except NotTextError as error:
        raise ToolError(f"{name}:{error.line}: {error.message}") from None
    if text.lstrip().startswith("<"):
        raise ToolError(f'{name} is a web page; "spec" is the JSON or YAML behind it, often /openapi.json')
    try:
        data = to_jsonable(json.loads(text))
    except (ValueError, RecursionError) as error:
        data = _parse_leniently(text, name, error)
    if not isinstance(data, dict) or not str(data.get("openapi", "")).startswith("3"):
        older = isinstance(data, dict) and "swagger" in data
        fix = "it is Swagger 2, so convert it" if older else 'it has no "openapi": "3.x"'
        raise ToolError(f"{name} is not an OpenAPI 3 document: {fix}")
    if not isinstance(data.get("paths") or {}, dict):
        raise ToolError(f'{name}: "paths" must be an object, with an entry for each path')
    return data


def _parse_leniently(text: str, name: str, as_json: Exception) -> Any:
    if len(text) > limits.DEFINITION_BYTES:
        if text.lstrip().startswith("{"):
            raise ToolError(f"{name} is not valid JSON: {as_json}")
        raise ToolError(f"{name}: YAML may take up to {limits.DEFINITION_BYTES // limits.MIB} MiB; convert it to JSON")
    try:
        return to_jsonable(parse_document(text, name).data)
    except InvalidChainError as error:
        found = error.findings[0]
        raise ToolError(f"{name}:{found.line or 1}:{found.column or 1}: {found.message}") from None
