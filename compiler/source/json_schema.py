"""The JSON Schemas that authors write. No `$ref` is ever fetched."""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...schemas.errors import InvalidChainError
from ..findings import shortened
from .document import read_document
from .positions import DataPath, resolve_pointer

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_VALUE_CHARS = 200
_NOT_IN_A_URI = re.compile(r'[^!-~]|["<>\[\]\\^`{|}]')


def load_schema(root: Path | None, path: str) -> dict[str, Any]:
    """The checked schema in a file of the project. Raises `ValueError`, with the file, the place and the fix."""
    try:
        document = read_document((root or Path()) / path)
    except InvalidChainError as error:
        finding = error.findings[0]
        place = f":{finding.line}:{finding.column}" if finding.line else ""
        raise ValueError(f"{shortened(path, 200)}{place}: {finding.message}") from None
    if fault := find_schema_error(document.data):
        position = document.locate(fault[0])
        place = f":{position.line}:{position.column}" if position else ""
        raise ValueError(f"{shortened(path, 200)}{place}: the schema {fault[1]}")
    return document.data


def find_schema_error(schema: Any) -> tuple[DataPath, str] | None:
    """Where and why values could not be checked against the schema."""
    if not isinstance(schema, dict):
        return (), 'must be an object, such as {"type": "integer"}'
    from jsonschema_rs import ValidationError

    try:
        _validator(schema)
    except ValidationError as error:
        if error.kind.name == "$ref":
            return (), f"refers to what is no schema inside it ({shortened(error.message, 300)}); put that under $defs"
        error = _most_telling(error)
        return tuple(error.instance_path), f"is not a valid JSON Schema: {shortened(error.message, 300)}"
    except ValueError as error:
        return (), f"is not a valid JSON Schema: {shortened(str(error), 300)}"
    # The validator would accept any value at a loop.
    applies = {id(part): [*map(id, _applied_in_place(part, schema))] for part in _objects(schema)}
    try:
        TopologicalSorter(applies).prepare()
    except CycleError:
        return (), "has a $ref that leads back to itself and so checks nothing; recur only under properties or items"
    return None


def find_violation(data: Any, schema: dict[str, Any]) -> str | None:
    """Where and how the data breaks the schema, if it does."""
    try:
        error = next(_validator(schema).iter_errors(data), None)
    except ValueError as fault:
        return f"it cannot be checked against its schema: {shortened(str(fault).splitlines()[0], 300)}"
    if error is None:
        return None
    error = _most_telling(error)
    place = "".join(f".{step}" if str(step).isidentifier() else f"[{json.dumps(step)}]" for step in error.instance_path)
    # The message begins with the whole value, and what is wrong with it comes last.
    message = error.message
    if len(message) > 3 * _VALUE_CHARS:
        message = f"{message[:_VALUE_CHARS]}…{message[-2 * _VALUE_CHARS :]}"
    return f"${place}: {message}"


def _validator(schema: dict[str, Any]) -> "Validator":
    # Imported here, since most chains have no schema and the library is large.
    from jsonschema_rs import validator_cls_for

    return validator_cls_for(schema)(_with_encoded_refs(schema), validate_formats=True, offline=True)


def _with_encoded_refs(part: Any) -> Any:
    """Percent-encode a `$ref` such as `#/$defs/Page[Item]`, which generators write although it is no valid URI."""
    if isinstance(part, list):
        return [_with_encoded_refs(each) for each in part]
    if not isinstance(part, dict):
        return part
    encoded = {key: _with_encoded_refs(each) for key, each in part.items()}
    if isinstance(ref := part.get("$ref"), str) and ref.startswith("#"):
        encoded["$ref"] = _NOT_IN_A_URI.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), ref)
    return encoded


def _most_telling(error: "ValidationError") -> "ValidationError":
    """For a value that fits none of several choices, the error of the choice that it comes nearest to."""
    inner = [each for choice in error.kind.as_dict().get("context", ()) for each in choice]
    specific = [each for each in inner if each.kind.name != "type" or each.instance_path != error.instance_path]
    return _most_telling(max(specific, key=lambda each: len(each.instance_path))) if specific else error


def _objects(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict):
        yield data
    for part in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _objects(part)


def _applied_in_place(schema: dict[str, Any], root: dict[str, Any]) -> Iterator[Any]:
    """The parts that test the same value as the schema itself."""
    yield resolve_pointer(root, schema.get("$ref"))
    for key in ("allOf", "anyOf", "oneOf", "not", "if", "then", "else"):
        part = schema.get(key, [])
        yield from part if isinstance(part, list) else [part]
