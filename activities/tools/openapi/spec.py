"""Parses an OpenAPI document, resolves its `$ref`s, and converts its schemas to plain JSON Schema."""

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

_MAX_SCHEMA_NODES = 1_000
_MAX_SCHEMA_DEPTH = 20
_SUBSCHEMAS = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_COPIED_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("description", "format", "pattern"), str),
    **dict.fromkeys(("enum", "required"), list),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("const", "default"), object),
    "type": (str, list),
    "uniqueItems": bool,
}


class SpecError(Exception):
    """Part of a document is invalid or unsupported, so an operation cannot be offered as a tool."""


class OpenApiSpec:
    """An OpenAPI 3 document. The constructor raises `ToolError` for anything else."""

    def __init__(self, raw: bytes, name: str) -> None:
        self.data = _parse(raw, name)

    def resolve(self, node: Any) -> dict[str, Any]:
        """Return the object that `node` is or refers to. References never leave the document."""
        for _ in range(limits.NESTING):
            if not isinstance(node, dict):
                raise SpecError(f"{clip(json.dumps(node), 60)} stands where an object should")
            if "$ref" not in node:
                return node
            target = self._target(node["$ref"])
            # In 3.1, `true` is a schema.
            target = {} if isinstance(target, bool) else target
            node = target | {key: node[key] for key in node if key != "$ref"} if isinstance(target, dict) else target
        raise SpecError("a $ref leads back to itself")

    def _target(self, reference: Any) -> Any:
        shown = clip(str(reference), 120)
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise SpecError(f"the $ref {shown} leads out of the document; bundle the document into one file")
        if (node := resolve_pointer(self.data, unquote(reference))) is None:
            raise SpecError(f"the $ref {shown} leads nowhere")
        return node


class SchemaInliner:
    """Writes out the schemas of one tool in full, since few models follow a `$ref`.

    Where a schema contains itself, or the total grows too large, only its type is kept.
    """

    def __init__(self, spec: OpenApiSpec) -> None:
        self._spec = spec
        self._nodes_left = _MAX_SCHEMA_NODES

    def inline(self, node: Any, parents: tuple[Any, ...] = ()) -> Any:
        """Return a schema without references. `parents` has the `$ref`, or `None`, of each enclosing schema."""
        if not isinstance(node, dict):
            return node if isinstance(node, bool) else {}
        reference = node.get("$ref")
        schema = self._spec.resolve(node)
        self._nodes_left -= 1
        kept = {key: schema[key] for key in schema if isinstance(schema[key], _COPIED_KEYWORDS.get(key, ()))}
        if "required" in kept:
            kept["required"] = [name for name in kept["required"] if isinstance(name, str)]
        _upgrade_from_3_0(schema, kept)
        truncate = (reference and reference in parents) or len(parents) > _MAX_SCHEMA_DEPTH or self._nodes_left < 0
        if truncate and schema.keys() & {*_SUBSCHEMAS, *_SCHEMA_LISTS, *_SCHEMA_MAPS}:
            kind = kept.get("type", "object" if schema.keys() & {"properties", "allOf"} else None)
            # OpenAI rejects an array schema without `items`.
            return ({"type": kind} if kind else {}) | ({"items": {}} if kind == "array" else {})
        return kept | self._subschemas(schema, kept, (*parents, reference))

    def _subschemas(self, schema: dict[str, Any], kept: dict[str, Any], parents: tuple[Any, ...]) -> dict[str, Any]:
        parts: dict[str, Any] = {key: self.inline(schema[key], parents) for key in _SUBSCHEMAS if key in schema}
        for key in _SCHEMA_LISTS:
            if isinstance(schema.get(key), list) and schema[key]:
                parts[key] = [self.inline(each, parents) for each in schema[key]]
        for key in _SCHEMA_MAPS:
            if isinstance(members := schema.get(key), dict):
                writable = [name for name in members if not self._is_read_only(members[name])]
                parts[key] = {name: self.inline(members[name], parents) for name in writable}
                if "required" in kept:
                    kept["required"] = [name for name in kept["required"] if name in writable or name not in members]
        if kept.get("type") == "array":
            parts.setdefault("items", {})
        return parts

    def _is_read_only(self, node: Any) -> bool:
        return isinstance(node, dict) and self._spec.resolve(node).get("readOnly") is True


def _upgrade_from_3_0(schema: dict[str, Any], kept: dict[str, Any]) -> None:
    """Rewrite OpenAPI 3.0's `nullable` and boolean exclusive bounds as JSON Schema, in `kept`."""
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
        data = _parse_yaml(text, name, error)
    if not isinstance(data, dict) or not str(data.get("openapi", "")).startswith("3"):
        is_swagger = isinstance(data, dict) and "swagger" in data
        fix = "it is Swagger 2, so convert it" if is_swagger else 'it has no "openapi": "3.x"'
        raise ToolError(f"{name} is not an OpenAPI 3 document: {fix}")
    if not isinstance(data.get("paths") or {}, dict):
        raise ToolError(f'{name}: "paths" must be an object, with an entry for each path')
    return data


def _parse_yaml(text: str, name: str, json_error: Exception) -> Any:
    """Parse YAML or lenient JSON. This parser is slow, so it has a lower size limit than strict JSON."""
    if len(text) > limits.DEFINITION_BYTES:
        if text.lstrip().startswith("{"):
            raise ToolError(f"{name} is not valid JSON: {json_error}")
        raise ToolError(f"{name}: YAML may take up to {limits.DEFINITION_BYTES // limits.MIB} MiB; convert it to JSON")
    try:
        return to_jsonable(parse_document(text, name).data)
    except InvalidChainError as error:
        finding = error.findings[0]
        raise ToolError(f"{name}:{finding.line or 1}:{finding.column or 1}: {finding.message}") from None
