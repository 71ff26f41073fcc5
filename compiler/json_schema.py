"""Loads and checks the JSON Schemas that authors write, and validates data against them. No `$ref` is ever fetched.

jsonschema_rs is imported inside functions, because it is large and most chains have no schema.
"""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..schemas.errors import InvalidChainError
from .findings import shortened
from .source.document import read_document
from .source.positions import DataPath, resolve_pointer

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_VALUE_CHARS = 200
_NOT_IN_A_URI = re.compile(r'[^!-~]|["<>\[\]\\^`{|}]')


def load_schema(root: Path | None, path: str) -> dict[str, Any]:
    """Return the schema in a file of the project. Raises `ValueError` with the file, the position and the fix."""
    try:
        document = read_document((root or Path()) / path)
    except InvalidChainError as error:
        finding = error.findings[0]
        place = f":{finding.line}:{finding.column}" if finding.line else ""
        raise ValueError(f"{shortened(path, 200)}{place}: {finding.message}") from None
    if found := find_schema_error(document.data):
        position = document.locate(found[0])
        place = f":{position.line}:{position.column}" if position else ""
        raise ValueError(f"{shortened(path, 200)}{place}: the schema {found[1]}")
    return document.data


def find_schema_error(schema: Any) -> tuple[DataPath, str] | None:
    """Return where and why the schema itself is unusable, or `None` if it is valid."""
    from jsonschema_rs import ValidationError

    if not isinstance(schema, dict):
        return (), 'must be an object, such as {"type": "integer"}'
    try:
        _validator(schema)
    except ValidationError as error:
        if error.kind.name == "$ref":
            return (), f"refers to what is no schema inside it ({shortened(error.message, 300)}); put that under $defs"
        error = _best_match(error)
        return tuple(error.instance_path), f"is not a valid JSON Schema: {shortened(error.message, 300)}"
    except ValueError as error:
        return (), f"is not a valid JSON Schema: {shortened(str(error), 300)}"
    # The validator accepts any value where references form a cycle.
    graph = {id(part): [*map(id, _in_place_subschemas(part, schema))] for part in _objects(schema)}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return (), "has a $ref that leads back to itself and so checks nothing; recur only under properties or items"
    return None


def find_violation(data: Any, schema: dict[str, Any]) -> str | None:
    """Return where and how the data violates the schema, or `None` if it is valid."""
    try:
        error = next(_validator(schema).iter_errors(data), None)
    except ValueError as schema_error:
        return f"it cannot be checked against its schema: {shortened(str(schema_error).splitlines()[0], 300)}"
    if error is None:
        return None
    error = _best_match(error)
    place = "".join(f".{step}" if str(step).isidentifier() else f"[{json.dumps(step)}]" for step in error.instance_path)
    # The message starts with the whole value and ends with what is wrong, so cut the middle.
    message = error.message
    if len(message) > 3 * _VALUE_CHARS:
        message = f"{message[:_VALUE_CHARS]}…{message[-2 * _VALUE_CHARS :]}"
    return f"${place}: {message}"


def _validator(schema: dict[str, Any]) -> "Validator":
    from jsonschema_rs import validator_cls_for

    return validator_cls_for(schema)(_encode_refs(schema), validate_formats=True, offline=True)


def _encode_refs(part: Any) -> Any:
    """Percent-encode each `$ref` such as `#/$defs/Page[Item]`, which generators write although it is no valid URI."""
    if isinstance(part, list):
        return [_encode_refs(each) for each in part]
    if not isinstance(part, dict):
        return part
    encoded = {key: _encode_refs(each) for key, each in part.items()}
    if isinstance(ref := part.get("$ref"), str) and ref.startswith("#"):
        encoded["$ref"] = _NOT_IN_A_URI.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), ref)
    return encoded


def _best_match(error: "ValidationError") -> "ValidationError":
    """For a value that fits none of several alternatives, return the error of the one that it comes closest to."""
    inner = [each for alternative in error.kind.as_dict().get("context", ()) for each in alternative]
    specific = [each for each in inner if each.kind.name != "type" or each.instance_path != error.instance_path]
    return _best_match(max(specific, key=lambda each: len(each.instance_path))) if specific else error


def _objects(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict):
        yield data
    for part in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _objects(part)


def _in_place_subschemas(schema: dict[str, Any], root: dict[str, Any]) -> Iterator[Any]:
    """Yield the subschemas that apply to the same value as the schema itself."""
    yield resolve_pointer(root, schema.get("$ref"))
    for key in ("allOf", "anyOf", "oneOf", "not", "if", "then", "else"):
        part = schema.get(key, [])
        yield from part if isinstance(part, list) else [part]
