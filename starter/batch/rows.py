"""What each line of a batch gives its run."""

import difflib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

from ...compiler.findings import quoted
from ...compiler.measurements.cells import Cell, decimal_marks, is_value, number
from ...compiler.source import json_parser
from ...compiler.source.document import parse_json
from ...compiler.source.positions import SourceError
from ...compiler.source.tables import CsvRecord, TableError, TextLine, declared_separator, read_lines, read_records
from ...schemas.errors import RefusedError
from ...schemas.simulation import AdapterSpec
from .headers import Header, find_header

INDEX = "column 1"

_SAMPLED_LINES = 30
_SAMPLED_CHARS = 1_000_000
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_UNIT = re.compile(r"[$€£¥%]|°[CF]|USD|EUR|GBP|kg|[(\[][^\s\d\"]{1,8}[)\]]")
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
        if len(found := [index for index, name in enumerate(header.names) if self.knows(name)]) > 1:
            raise RefusedError('two columns are named "input"; remove or rename one')
        if found:
            return lambda cells: self._input(_data(header, cells), found[0])
        if self.takes_objects:
            return lambda cells: named_cells(header, _data(header, cells))
        raise RefusedError(
            f'no column is named "input" in {quoted(", ".join(header.names))}; name one so, or add '
            "--input-type json to give each row as an object"
        )

    def _input(self, cells: Sequence[str], index: int) -> Any:
        if index >= len(cells):
            raise RefusedError('it ends before the column "input"; complete the line, or delete it')
        return self.parse(cells[index])


def _data(header: Header, cells: Sequence[str]) -> Sequence[str]:
    """Refuses a spreadsheet's row of totals or of units, which would be run and paid for like any other."""
    filled = [text for cell in cells if (text := cell.strip())]
    if len(filled) < sum(map(bool, header.names)) and filled:
        if len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and all(map(is_value, filled[1:])):
            raise RefusedError("it looks like a row of totals; delete it, or fill its empty cells")
        # A first column holds names and has no unit, so a row that fills it alone is data.
        if all(map(_UNIT.fullmatch, filled)) and filled != [cells[0].strip()]:
            raise RefusedError("it looks like a row of units; delete it, or fill its empty cells")
    return cells


def named_cells(header: Header, cells: Sequence[str]) -> dict[str, str]:
    """The cells by their columns' names. Those that a short row lacks are empty."""
    named = {}
    for column, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue=""), 1):
        if name:
            named[name] = cell
        elif cell.strip():
            raise RefusedError(f"{quoted(cell)} is in column {column}, which has no name; name it in the header")
    return named


class Rows(NamedTuple):
    columns: tuple[str, ...] | None
    """None for JSON Lines."""
    rows: Iterator[Row]
    sources: Iterator[Any]
    """The same rows unparsed, to count them. Only one of the two can be read."""
    notes: Sequence[str] = ()


def read_rows(stream: "io.BufferedReader[Any]", name: str, reading: Reading) -> Rows:
    """Reads as far as it takes to tell the format, and refuses a table whose header will not do."""
    try:
        return _read(read_lines(stream), name, reading)
    except TableError as error:
        raise RefusedError(f"{name}{f':{error.line}' if error.line else ''}: {error}") from None


def _read(lines: Iterator[TextLine], name: str, reading: Reading) -> Rows:
    suffix = PurePath(name).suffix.lower()
    first = next((line for line in lines if line.text.strip()), None)
    if first and first.text.strip() == "[":
        raise TableError(None, "this is one JSON list, not JSON Lines; `jq -c '.[]'` puts each item on a line")
    separator = first and declared_separator(first)
    lines = chain([first] if first and not separator else [], lines)
    is_table = suffix in _CSV_SUFFIXES or separator is not None
    sample, is_json = ([], True) if suffix in _JSON_SUFFIXES else _sample(lines, reading, is_table)
    lines = chain(sample, lines)
    if is_json or (header := find_header(sample, separator, reading.knows)) is None:
        filled = (line for line in lines if line.text.strip())
        return Rows(None, (_json_row(line, reading) for line in filled), filled)

    header = _with_index(header, sample)
    notes = ["this is the header, and what is above it is left out"] if header.has_title else []
    try:
        _check_names(header)
        convert = reading.from_cells(header, notes)
    except RefusedError as error:
        raise TableError(header.line, str(error)) from None
    if not any(map(reading.knows, header.names)):
        _check_sample(header, sample)
    records = _body(lines, header)
    rows = (_row(each.line, each.error, convert, each.cells) for each in records)
    return Rows(header.names, rows, records, [f"{name}:{header.line}: {note}" for note in notes])


def _sample(lines: Iterator[TextLine], reading: Reading, is_table: bool) -> tuple[list[TextLine], bool]:
    """The first lines, as few as tell the format and the header, and whether they are JSON Lines."""
    sample: list[TextLine] = []
    room, quotes = _SAMPLED_CHARS, 0
    for line in lines:
        sample.append(line)
        room, quotes = room - len(line.text), quotes + line.text.count('"')
        in_cell = quotes % 2
        if line.text.lstrip().startswith("{") and not is_table:
            return sample, True
        # A pipe may be slow, so a first line that names a known column is not kept waiting for more.
        if len(sample) == 1 and not in_cell:
            with suppress(TableError):
                header = find_header(sample, None, reading.knows)
                if header and any(map(reading.knows, header.names)):
                    if all(header.names):
                        break
                    is_table = True
        if (len(sample) >= _SAMPLED_LINES and not in_cell) or room < 0:
            break
    return sample, False


def _body(lines: Iterable[TextLine], header: Header) -> Iterator[CsvRecord]:
    """The records below the header, without blank ones and repeats of the header."""
    width, names = len(header.names), []
    for record in read_records((line for line in lines if line.number >= header.line), header.separator):
        if record.line == header.line:
            names = record.filled
        elif not record.error and any(cell.strip() for cell in record.cells[width:]):
            advice = f'put a cell that contains "{header.separator}" in quotes'
            yield record._replace(error=f"it has {len(record.cells)} cells, and the header has {width}; {advice}")
        elif not (record.is_blank or (len(names) > 1 and record.filled == names)):
            yield record


def _with_index(header: Header, sample: Sequence[TextLine]) -> Header:
    """Gives a name to a first column that has cells and no name, as pandas and R write their index."""
    if not header.names[0] and any(each.cells[0].strip() for each in _body(sample, header)):
        return replace(header, names=(INDEX, *header.names[1:]))
    return header


def _check_sample(header: Header, sample: Sequence[TextLine]) -> None:
    """Refuses a header that leaves cells of the first rows with no name, since it may be a title."""
    records = list(_body(sample, header))
    if records and all(record.error and len(record.cells) > len(header.names) for record in records):
        raise TableError(records[0].line, f"{records[0].error}, or delete what is above the header")
    for record in records:
        try:
            named_cells(header, () if record.error else record.cells)
        except RefusedError as error:
            raise TableError(record.line, f"{error}, or delete what is above the header") from None


def _check_names(header: Header) -> None:
    names: set[str] = set()
    for name in filter(None, header.names):
        if name in names:
            raise RefusedError(f"two columns are named {quoted(name)}; remove or rename one")
        names.add(name)


def _json_row(line: TextLine, reading: Reading) -> Row:
    def convert(text: str) -> Any:
        try:
            data = json_parser.load(text)
        except SourceError as error:
            place = f"column {error.position.column}: " if error.position else ""
            raise RefusedError(f"{place}{error}") from None
        if not isinstance(data, dict):
            raise RefusedError('it is not a JSON object; write the line as {"input": "…"}')
        return reading.from_json(data)

    return _row(line.number, line.error, convert, line.text.rstrip("\n"))


def _row(line: int, fault: str | None, convert: Callable[[Any], Any], written: Any) -> Row:
    try:
        return Row(line, fault=fault) if fault else Row(line, convert(written))
    except RefusedError as error:
        return Row(line, fault=str(error))


_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WHOLE = re.compile(r"[+-]?[0-9]{1,100}")
_SCIENTIFIC = re.compile(r"[+-]?[0-9][.,]?[0-9]*e[+-]?[0-9]{1,2}", re.IGNORECASE)
_REMARKS = re.compile(rf"#.*|{INDEX}|id|no\.?|name|label|case|description|(?:note|comment|remark)s?", re.IGNORECASE)


class TaskInputs:
    """Types each cell as the adapter's schema says. An empty one leaves the task's own value."""

    takes_objects = True

    def __init__(self, adapter: AdapterSpec) -> None:
        schema = adapter.input_schema
        self._types = {name: _types(field, schema) for name, field in schema.get("properties", {}).items()}
        self._marks: set[str] = set()

    def name_of(self, column: str) -> str | None:
        spelt = column.casefold().replace(" ", "_")
        return column if column in self._types else next((n for n in self._types if n.casefold() == spelt), None)

    def names(self, columns: Sequence[str] | None) -> list[str]:
        """The inputs that these columns set, or all of them."""
        return list(self._types if columns is None else filter(None, map(self.name_of, columns)))

    def knows(self, column: str) -> bool:
        return self.name_of(column) is not None

    def from_json(self, data: dict[str, Any]) -> dict[str, Any]:
        return data["input"] if isinstance(data.get("input"), dict) and "input" not in self._types else data

    def from_cells(self, header: Header, notes: list[str]) -> Callable[[Sequence[str]], dict[str, Any]]:
        for column in header.names:
            if not column or self.knows(column):
                continue
            # To pass over a wrong name would give a sweep in which that input never changes.
            if not (_REMARKS.fullmatch(column) and self.names(header.names)):
                nearest = difflib.get_close_matches(column.casefold(), self._types, n=1)
                advice = f"did you mean {quoted(nearest[0])}?" if nearest else f"it has {', '.join(self._types)}."
                raise RefusedError(
                    f'the task has no input {quoted(column)}; {advice} To leave a column out, begin its name with "#"'
                )
            notes.append(f"the column {quoted(column)} is left out, since the task has no such input")
        names = [self.name_of(column) for column in header.names]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise RefusedError(f"two columns set {quoted(twice)}; remove one")
        usual_mark = "," if header.separator == ";" else "."

        def convert(cells: Sequence[str]) -> dict[str, Any]:
            named = {self.name_of(column): cell.strip() for column, cell in named_cells(header, cells).items()}
            given = {name: text for name, text in named.items() if name and text}
            numeric = [Cell(0, text) for name, text in given.items() if self._is_numeric(name)]
            self._marks |= decimal_marks(numeric)
            return {name: self._typed(name, text, usual_mark) for name, text in given.items()}

        return convert

    def _is_numeric(self, name: str) -> bool:
        return bool(self._types[name]) and self._types[name] <= {"number", "integer"}

    def _typed(self, name: str, text: str, usual_mark: str) -> Any:
        types = self._types[name]
        if types == {"string"}:
            return text
        if types == {"boolean"}:
            if text.casefold() not in _TRUTHS:
                raise RefusedError(f"{name}: {quoted(text)} is neither true nor false")
            return _TRUTHS[text.casefold()]
        if self._is_numeric(name):
            value = self._number(name, text.replace("\u2212", "-"), usual_mark)
            return float(value) if "number" in types else int(value) if value == int(value) else value
        try:
            return parse_json(text, name)
        except RefusedError:
            if types and "string" not in types:
                raise
            return text

    def _number(self, name: str, text: str, usual_mark: str) -> float:
        if _WHOLE.fullmatch(text):
            return int(text)
        if _SCIENTIFIC.fullmatch(text):
            return float(text.replace(",", "."))
        # 1,234 is read as the table's other numbers are, or failing those as its separator suggests.
        marks = self._marks or {usual_mark} & set(text)
        try:
            value, unit = number(Cell(0, re.sub(r"\s", " ", text)), marks, [])
        except TableError as error:
            raise RefusedError(f"{name}: {error}") from None
        if unit:
            raise RefusedError(f"{name}: {quoted(text)} has a unit; give the number alone, in the input's own unit")
        return value


def _types(field: Mapping[str, Any], schema: Mapping[str, Any], depth: int = 0) -> set[str]:
    """The JSON types that a field takes, but for null. None at all means any."""
    if "$ref" in field and depth < 8:
        return _types(schema.get("$defs", {}).get(field["$ref"].rpartition("/")[2], {}), schema, depth + 1)
    own = field.get("type", [])
    options = (kind for option in field.get("anyOf", ()) for kind in _types(option, schema, depth + 1))
    return {*([own] if isinstance(own, str) else own), *options} - {"null"}
