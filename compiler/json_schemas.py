"""The JSON Schemas that authors write. No `$ref` is ever fetched."""

from collections import deque
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..schemas.errors import InvalidChainError
from .documents import read_document
from .places import DataPath
from .report import quoted, shortened

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def load_schema(root: Path | None, path: str) -> dict[str, Any]:
    """The checked schema in a file of the project. Raises `ValueError`, with the file, the place and the fix."""
    try:
        document = read_document((root or Path()) / path)
    except InvalidChainError as error:
        finding = error.findings[0]
        place = f":{finding.line}:{finding.column}" if finding.line else ""
        raise ValueError(f"{shortened(path, 200)}{place}: {finding.message}") from None
    if fault := schema_fault(document.data):
        position = document.locate(fault[0])
        place = f":{position.line}:{position.column}" if position else ""
        raise ValueError(f"{shortened(path, 200)}{place}: the schema {fault[1]}")
    return document.data


def schema_fault(schema: Any) -> tuple[DataPath, str] | None:
    """Where and why values could not be checked against the schema."""
    if not isinstance(schema, dict):
        return (), 'must be an object, such as {"type": "integer"}'
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    try:
        dialect = validator_for(schema, default=Draft202012Validator)
        dialect.check_schema(schema)
        if fault := _reference_fault(schema, dialect):
            return (), fault
    except SchemaError as error:
        return tuple(error.absolute_path), f"is not a valid JSON Schema: {shortened(error.message, 300)}"
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        # The libraries take these parts on trust.
        return (), "is not a valid JSON Schema; check its $schema, $id, $ref and patterns, or nest it less deeply"
    return None


def _reference_fault(schema: dict[str, Any], dialect: "type[Validator]") -> str | None:
    """Follows every reference. The registry holds only this document, so nothing is fetched."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(dialect.META_SCHEMA["$schema"])
    root = specification.create_resource(schema)
    registry = Registry().with_resource(root.id() or "", root).crawl()
    pending = deque([(root, registry.resolver(root.id() or ""), True)])
    applies: dict[int, list[int]] = {}
    while pending:
        resource, resolver, is_checked = pending.pop()
        part = resource.contents
        if not isinstance(part, dict) or id(part) in applies:
            continue
        if not is_checked:
            # A pointer can make a schema of any part of the document, such as a `default`.
            dialect.check_schema(part)
        applies[id(part)] = [id(inner) for inner in _applied_in_place(part)]
        pending += ((inner, resolver.in_subresource(inner), True) for inner in resource.subresources())
        for reference in (part[key] for key in _REFERENCES if key in part):
            try:
                target = resolver.lookup(reference)
            except Unresolvable:
                target = None
            if target is None or not isinstance(target.contents, dict | bool):
                return f"refers to {quoted(reference)}, which is no schema inside it; put that schema under $defs"
            applies[id(part)].append(id(target.contents))
            pending.appendleft((Resource.from_contents(target.contents, specification), target.resolver, False))
    try:
        TopologicalSorter(applies).prepare()
    except CycleError:
        return "has a $ref that leads back to itself, so a check would never end; recur only under properties or items"
    return None


def _applied_in_place(schema: dict[str, Any]) -> Iterator[Any]:
    """The parts that test the same value as the schema itself."""
    for key in ("allOf", "anyOf", "oneOf", "not", "if", "then", "else"):
        part = schema.get(key, [])
        yield from part if isinstance(part, list) else [part]
    yield from schema.get("dependentSchemas", {}).values()
