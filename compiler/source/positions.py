"""Places in a document, shared by its readers and by everything that reports on it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from ...schemas import limits

DataPath = tuple[str | int, ...]
"""Keys and indexes that lead from the top of a document to one value."""

TOO_DEEP = f"lists and objects are nested more than {limits.NESTING} deep; flatten them"
TOO_LARGE = f"a definition may take up to {limits.DEFINITION_BYTES // limits.MIB} MB; pass large data as the input"


class SourcePosition(NamedTuple):
    line: int
    column: int


class DuplicateKey(NamedTuple):
    """A key given twice in one object."""

    key: str
    first: SourcePosition
    again: SourcePosition


class SourceError(ValueError):
    """A document cannot be read at all."""

    def __init__(self, kind: str, message: str, position: SourcePosition | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.position = position


class SourceMap(Protocol):
    """How a document's values were written."""

    @property
    def duplicates(self) -> Iterable[DuplicateKey]: ...

    @property
    def unquoted(self) -> Iterable[tuple[SourcePosition, str]]:
        """Where text seems to lack its quotes, so that a `#` or a comma would end it, each with a message."""
        ...

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        """Where a value, or its key, begins. A path that leads nowhere gives the last key on it that exists."""
        ...

    def written(self, path: DataPath) -> str | None:
        """The spelling of a number or boolean, in a syntax where text needs no quotes."""
        ...


def resolve_pointer(document: Any, reference: Any) -> Any:
    """The part that a `$ref` such as `#/$defs/item` names, or None if it names no part of this document.

    Percent-escapes must have been decoded.
    """
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = document
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            return None
    return node
