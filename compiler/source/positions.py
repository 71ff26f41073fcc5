"""Ways to point into a document: by data path, by JSON pointer, and by line and column."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from ...schemas import limits

DataPath = tuple[str | int, ...]
"""The keys and indexes that lead from the top of a document to one value."""

TOO_DEEP = f"lists and objects are nested more than {limits.NESTING} deep; flatten them"
TOO_LARGE = f"a definition may take up to {limits.DEFINITION_BYTES // limits.MIB} MB; pass large data as the input"


class SourcePosition(NamedTuple):
    """A line and a column, both counted from 1."""

    line: int
    column: int


class DuplicateKey(NamedTuple):
    """A key that appears twice in one object."""

    key: str
    first: SourcePosition
    again: SourcePosition


class SourceError(ValueError):
    """A document cannot be parsed. `kind` becomes the kind of the finding."""

    def __init__(self, kind: str, message: str, position: SourcePosition | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.position = position


class SourceMap(Protocol):
    """Tells where and how the values of a document were written."""

    @property
    def duplicates(self) -> Iterable[DuplicateKey]: ...

    @property
    def missing_quotes(self) -> Iterable[tuple[SourcePosition, str]]:
        """The position of each YAML text that probably needs quotes, with a message that says why."""
        ...

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        """Return where a value or its key starts. For a missing value, return the last key on its path."""
        ...

    def literal(self, path: DataPath) -> str | None:
        """Return a YAML scalar as it was written, such as `1.10` for the number 1.1. JSON returns `None`."""
        ...


def resolve_pointer(document: Any, reference: Any) -> Any:
    """Return the part of the document that a `$ref` such as `#/$defs/item` names, or `None` if there is none.

    The caller decodes percent escapes.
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


def scalars_in(data: Any, path: DataPath = ()) -> Iterator[tuple[DataPath, Any]]:
    """Yield each value in the data that is neither a list nor an object, with its path below `path`."""
    if isinstance(data, dict | list):
        for step, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from scalars_in(item, (*path, step))
    else:
        yield path, data


def strings_in(data: Any, path: DataPath = ()) -> Iterator[tuple[DataPath, str]]:
    return ((place, value) for place, value in scalars_in(data, path) if isinstance(value, str))
