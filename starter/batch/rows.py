"""What each line of a batch gives its run."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

from ...compiler import json_source
from ...compiler.places import SourceError
from ...compiler.report import quoted
from ...schemas.errors import RefusedError
from .lines import Line, read_lines
from .tables import Header, declared_separator, header_in, read_records

_TITLE_LINES = 20
_HEADER_CHARS = 100_000
_CSV_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Row(NamedTuple):
    line: int
    input: Any = None
    fault: str | None = None
    """Why it cannot be run."""


class Reading(Protocol):
    """How a kind of definition takes its input. The methods raise `RefusedError` for what it cannot take."""

    @property
    def takes_objects(self) -> bool:
        """A table needs no particular column."""
        ...

    def knows(self, column: str) -> bool: ...

    def from_json(self, data: dict[str, Any]) -> Any: ...

    def from_cells(self, header: Header, notes: list[str]) -> Callable[[Sequence[str]], Any]: ...


@dataclass(frozen=True)
class ChainInputs:
    parse: Callable[[str], Any] = str
    """From a cell to the input."""
    takes_objects: bool = False
    """A table with no `input` column gives each row as an object."""

    def knows(self, column: str) -> bool:
        return column.casefold() == "input"

    def from_json(self, data: dict[str, Any]) -> Any:
        if data.get("input") is None:
            raise RefusedError('"input" is missing; write the line as {"input": "…"}')
        return data["input"]

    def from_cells(self, header: Header, notes: list[str]) -> Callable[[Sequence[str]], Any]:
        for index, name in enumerate(header.names):
            if self.knows(name):
                return lambda cells: self.parse(cells[index])
        if self.takes_objects:
            return lambda cells: {name: cell for name, cell in zip(header.names, cells, strict=True) if name}
        raise RefusedError(
            f'no column is named "input" in {quoted(", ".join(header.names))}; name one so, or add '
            "--input-type json to give each row as an object"
        )


class Rows(NamedTuple):
    columns: tuple[str, ...] | None
    """None for JSON Lines."""
    rows: Iterator[Row]
    sources: Iterator[Any]
    """The same rows unparsed, to count them. Only one of the two can be read."""
    notes: Sequence[str] = ()


def read_rows(stream: "io.BufferedReader[Any]", name: str, reading: Reading) -> Rows:
    """Reads as far as it takes to tell the format, and refuses a table whose header will not do."""
    lines, suffix = read_lines(stream, name), PurePath(name).suffix.lower()
    first = next((line for line in lines if line.text.strip()), None)
    if first and first.text.strip() == "[":
        raise RefusedError(f"{name}: this is one JSON list, not JSON Lines; `jq -c '.[]'` puts each item on a line")
    lines = chain([first] if first else [], lines)
    header, seen = (None, []) if suffix in _JSON_SUFFIXES else _find_header(lines, reading, suffix in _CSV_SUFFIXES)
    if header is None:
        filled = (line for line in chain(seen, lines) if line.text.strip())
        return Rows(None, (_json_row(line, reading) for line in filled), filled)
    notes: list[str] = []
    try:
        _check_names(header)
        convert = reading.from_cells(header, notes)
    except RefusedError as error:
        raise RefusedError(f"{name}:{header.line}: {error}") from None
    if any(line.number < header.line and not declared_separator(line) for line in seen):
        notes.append("this is the header, and what is above it is left out")
    notes = [f"{name}:{header.line}: {note}" for note in notes]
    body = chain((line for line in seen if line.number > header.line), lines)
    records = read_records(body, header)
    return Rows(header.names, (_row(each.line, each.fault, convert, each.cells) for each in records), records, notes)


def _find_header(lines: Iterator[Line], reading: Reading, is_table: bool) -> tuple[Header | None, list[Line]]:
    """The header, unless this is JSON Lines, and the lines that were read to find out."""
    seen: list[Line] = []
    first, separator, tried = None, None, 0
    for line in lines:
        # Blank lines are kept only where they may be within a quoted cell.
        if line.text.strip() or first:
            seen.append(line)
            tried += 1
        if line.text.lstrip().startswith("{") and not is_table:
            return None, seen
        if declared := declared_separator(line):
            separator, is_table = declared, True
        elif line.text.strip(",;\t \n") and len(line.text) <= _HEADER_CHARS:
            header = header_in(line, separator, reading.knows)
            if any(map(reading.knows, header.names)):
                return header, seen
            first = first or header
        if tried > _TITLE_LINES:
            break
    return first if is_table or reading.takes_objects else None, seen


def _check_names(header: Header) -> None:
    names: set[str] = set()
    for name in filter(None, header.names):
        if name in names:
            raise RefusedError(f"two columns are named {quoted(name)}; remove or rename one")
        names.add(name)


def _json_row(line: Line, reading: Reading) -> Row:
    def convert(text: str) -> Any:
        try:
            data = json_source.load(text)
        except SourceError as error:
            place = f"column {error.position.column}: " if error.position else ""
            raise RefusedError(f"{place}{error}") from None
        if not isinstance(data, dict):
            raise RefusedError('it is not a JSON object; write the line as {"input": "…"}')
        return reading.from_json(data)

    return _row(line.number, line.fault, convert, line.text.rstrip("\n"))


def _row(line: int, fault: str | None, convert: Callable[[Any], Any], written: Any) -> Row:
    try:
        return Row(line, fault=fault) if fault else Row(line, convert(written))
    except RefusedError as error:
        return Row(line, fault=str(error))
