"""Reads JSON, YAML or Python data into a `Document`, which can tell where each of its values was written.

A document's data is a tree of dicts with string keys, lists and scalars. It is within the limits on size and nesting,
and all of its text is valid Unicode. Its numbers may still be out of range.

A document that cannot be read raises `InvalidChainError` with a single finding.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...schemas import limits
from ...schemas.errors import Finding, InvalidChainError, RefusedError
from ...schemas.text import NotTextError, decode_text, valid_unicode
from . import json_parser
from .positions import TOO_DEEP, TOO_LARGE, DataPath, SourceError, SourceMap, SourcePosition

_LOOKS_LIKE_JSON = re.compile(r"\s*(?:[{\[]|/[/*])")


@dataclass(frozen=True)
class Document:
    """The parsed content of a file, with the name under which findings are reported."""

    name: str
    data: Any
    source_map: SourceMap | None = None
    """`None` for data that was built in Python."""

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition | None:
        """Return the position of the value at `path` or of its key. For a missing value, return its parent's."""
        return self.source_map.locate(path, key=key) if self.source_map else None


def read_document(path: Path) -> Document:
    """Read a JSON or YAML file."""
    with _errors_as_findings(str(path)):
        try:
            with path.open("rb") as file:
                raw = file.read(limits.DEFINITION_BYTES + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise SourceError("unreadable", f"cannot read this file: {reason}; check the path") from None
        if len(raw) > limits.DEFINITION_BYTES:
            raise SourceError("too_large", TOO_LARGE)
        try:
            text = decode_text(raw)
        except NotTextError as error:
            raise SourceError("unreadable", error.message, SourcePosition(error.line, 1)) from None
    return parse_document(text, str(path))


def parse_document(text: str, name: str) -> Document:
    """Parse JSON or YAML. The name's suffix decides, or else the first characters of the text."""
    with _errors_as_findings(name):
        if len(text) > limits.DEFINITION_BYTES:
            raise SourceError("too_large", TOO_LARGE)
        text = valid_unicode(text).lstrip("\ufeff")
        if text.lstrip().startswith("```"):
            message = "this is a Markdown code block; delete the lines with ```"
            raise SourceError("syntax", message, SourcePosition(1, 1))
        suffix = Path(name).suffix.lower()
        if suffix in (".json", ".jsonc") or (suffix not in (".yaml", ".yml") and _LOOKS_LIKE_JSON.match(text)):
            data, source_map = json_parser.parse(text)
        else:
            from . import yaml_parser  # ruamel.yaml is slow to import, and JSON files do not need it.

            data, source_map = yaml_parser.parse(text)
        return Document(valid_unicode(name), _checked_copy(data), source_map)


def document_of(data: Any, name: str) -> Document:
    """Return a document for data that was built in Python."""
    with _errors_as_findings(name):
        return Document(valid_unicode(name), _checked_copy(data))


def parse_json(text: str, name: str) -> Any:
    """Parse a run's input, which is JSON that may have comments and trailing commas. Raises `RefusedError`."""
    if len(text) > limits.VALUE_BYTES:
        raise RefusedError(f"{name}: an input may take up to {limits.VALUE_BYTES // limits.MIB} MB; split it")
    try:
        return json_parser.load(text.removeprefix("\ufeff"))
    except SourceError as error:
        place = f":{error.position.line}:{error.position.column}" if error.position else ""
        raise RefusedError(f"{name}{place}: {error}") from None


@contextmanager
def _errors_as_findings(name: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        line, column = error.position or (None, None)
        message, file = valid_unicode(str(error)), valid_unicode(name)
        finding = Finding(severity="error", kind=error.kind, message=message, file=file, line=line, column=column)
        raise InvalidChainError([finding]) from None


def _checked_copy(data: Any) -> Any:
    """Copy the data, repairing its text and rejecting whatever is too large, too deep or not JSON."""
    bytes_left = limits.DEFINITION_BYTES

    def copy(value: Any, depth: int) -> Any:
        nonlocal bytes_left
        bytes_left -= len(value) + 1 if isinstance(value, str) else 1
        if bytes_left < 0:
            raise SourceError("too_large", TOO_LARGE)
        if isinstance(value, str):
            return valid_unicode(value)
        if value is None or isinstance(value, int | float):
            return value
        if depth >= limits.NESTING:
            raise SourceError("too_large", TOO_DEEP)
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if not isinstance(value, Mapping):
            raise SourceError("malformed", f"a chain holds only JSON data, and this one has a {type(value).__name__}")
        if not all(isinstance(key, str) for key in value):
            raise SourceError("malformed", "every key in a chain must be text")
        return {copy(key, depth): copy(item, depth + 1) for key, item in value.items()}

    return copy(data, 0)
