"""Reads a batch's JSON Lines or CSV, and converts each line into the input of a run."""

import difflib
import io
import re
from collections import Counter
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
from ...compiler.source.positions import SourceError, resolve_pointer
from ...compiler.source.tables import CsvRecord, TableError, TextLine, declared_separator, read_lines, read_records
from ...schemas.errors import RefusedError
from ...schemas.simulation import AdapterSpec
from .headers import TableHeader, find_header

_INDEX_COLUMN = "column 1"
_SAMPLED_LINES = 30
_SAMPLED_CHARS = 1_000_000
_CSV_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_UNIT = re.compile(r"[$€£¥%]|°[CF]|USD|EUR|GBP|kg|[(\[][^\s\d\"]{1,8}[)\]]")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_SCIENTIFIC = re.compile(r"[+-]?[0-9][.,]?[0-9]*e[+-]?[0-9]{1,2}", re.IGNORECASE)
_LABEL_COLUMN = re.compile(
    rf"#.*|{_INDEX_COLUMN}|id|no\.?|name|label|case|description|(?:note|comment|remark)s?", re.IGNORECASE
)


class InputLine(NamedTuple):
    """A line's number with its input, or with the reason why it cannot be run."""

    line: int
    input: Any = None
    error: str | None = None
    others: Mapping[str, Any] = {}
    """The keys or columns that are not input, such as an id."""


class BatchInput(NamedTuple):
    """A batch's input, which is read lazily."""

    columns: tuple[str, ...] | None
    """`None` for JSON Lines."""
    rows: Iterator[InputLine]
    unparsed: Iterator[Any]
    """The same rows unparsed, which are quicker to count. Only one of the two iterators can be consumed."""
    notes: Sequence[str] = ()
    other_columns: Sequence[str] = ()


class LineConverter(Protocol):
    """Converts lines into inputs for one kind of definition. Its methods raise `RefusedError` for a bad line."""

    def is_input(self, column: str) -> bool:
        """Return whether a column of this name supplies an input."""
        ...

    def from_json(self, data: dict[str, Any]) -> Any: ...

    def check_header(self, header: TableHeader) -> list[str]:
        """Refuse a header that cannot be used. Return a note for each column that will be ignored."""
        ...

    def from_cells(self, header: TableHeader, cells: Sequence[str]) -> Any: ...


def read_rows(stream: "io.BufferedReader[Any]", name: str, converter: LineConverter) -> BatchInput:
    """Read just enough of the stream to detect its format. Raises `RefusedError` if it is unusable as a whole."""
    try:
        return _read(read_lines(stream), name, converter)
    except TableError as error:
        raise RefusedError(f"{name}{f':{error.line}' if error.line else ''}: {error}") from None


def _read(lines: Iterator[TextLine], name: str, converter: LineConverter) -> BatchInput:
    suffix = PurePath(name).suffix.lower()
    first = next((line for line in lines if line.text.strip()), None)
    if first and first.text.strip() == "[":
        raise TableError(None, "this is one JSON list, not JSON Lines; `jq -c '.[]'` puts each item on a line")
    separator = first and declared_separator(first)
    lines = chain([first] if first and not separator else [], lines)
    is_table = suffix in _CSV_SUFFIXES or separator is not None
    sample, is_json = ([], True) if suffix in _JSON_SUFFIXES else _sample(lines, converter, is_table)
    lines = chain(sample, lines)
    if is_json or (header := find_header(sample, separator, converter.is_input)) is None:
        filled = (line for line in lines if line.text.strip())
        return BatchInput(None, (_from_json(converter, each) for each in filled), filled)

    # pandas and R write their index as a first column with no name.
    if not header.names[0] and any(record.cells[0].strip() for record in _body(sample, header)):
        header = replace(header, names=(_INDEX_COLUMN, *header.names[1:]))
    if repeated := _first_repeated(header.names):
        raise TableError(header.line, f"two columns are named {quoted(repeated)}; remove or rename one")
    notes = ["this is the header, and what is above it is left out"] if header.has_title else []
    try:
        notes += converter.check_header(header)
    except RefusedError as error:
        raise TableError(header.line, str(error)) from None
    others = [column for column in header.names if column and not converter.is_input(column)]
    if not any(map(converter.is_input, header.names)):
        # Each row is an input as a whole.
        others = []
        _check_every_cell_is_named(header, sample)
    records = _body(lines, header)
    rows = (_from_record(converter, header, others, each) for each in records)
    return BatchInput(header.names, rows, records, [f"{name}:{header.line}: {note}" for note in notes], others)


def _sample(lines: Iterator[TextLine], converter: LineConverter, is_table: bool) -> tuple[list[TextLine], bool]:
    """Return as few of the first lines as show the format and the header, and whether they are JSON Lines."""
    sample: list[TextLine] = []
    chars_left, quotes = _SAMPLED_CHARS, 0
    for line in lines:
        sample.append(line)
        chars_left, quotes = chars_left - len(line.text), quotes + line.text.count('"')
        in_quoted_cell = quotes % 2
        if line.text.lstrip().startswith("{") and not is_table:
            return sample, True
        # A pipe may be slow, so do not wait for more lines if the first is clearly the header.
        if len(sample) == 1 and not in_quoted_cell:
            with suppress(TableError):
                header = find_header(sample, None, converter.is_input)
                if header and any(map(converter.is_input, header.names)):
                    if all(header.names):
                        break
                    is_table = True
        if (len(sample) >= _SAMPLED_LINES and not in_quoted_cell) or chars_left < 0:
            break
    return sample, False


def _body(lines: Iterable[TextLine], header: TableHeader) -> Iterator[CsvRecord]:
    """Yield the records below the header, except blank ones and repeats of the header."""
    width, names = len(header.names), []
    for record in read_records((line for line in lines if line.number >= header.line), header.separator):
        if record.line == header.line:
            names = record.filled
        elif not record.error and any(cell.strip() for cell in record.cells[width:]):
            advice = f'put a cell that contains "{header.separator}" in quotes'
            yield record._replace(error=f"it has {len(record.cells)} cells, and the header has {width}; {advice}")
        elif not (record.is_blank or (len(names) > 1 and record.filled == names)):
            yield record


def _check_every_cell_is_named(header: TableHeader, sample: Sequence[TextLine]) -> None:
    """Refuse a header that leaves cells of the first rows without a name, since it may really be a title."""
    records = list(_body(sample, header))
    if records and all(record.error and len(record.cells) > len(header.names) for record in records):
        raise TableError(records[0].line, f"{records[0].error}, or delete what is above the header")
    for record in records:
        try:
            _cells_by_name(header, () if record.error else record.cells)
        except RefusedError as error:
            raise TableError(record.line, f"{error}, or delete what is above the header") from None


def _parse_json_line(text: str) -> dict[str, Any]:
    if text.lstrip().startswith(("```", "//", "#")):
        raise RefusedError("it is a comment or a Markdown fence, and not valid JSON; delete it")
    try:
        data = json_parser.load(text.rstrip("\n"))
    except SourceError as error:
        raise RefusedError(f"column {error.position.column}: {error}" if error.position else str(error)) from None
    if not isinstance(data, dict):
        raise RefusedError('it is not a JSON object; write the line as {"input": "…"}')
    return data


def _from_json(converter: LineConverter, line: TextLine) -> InputLine:
    if line.error:
        return InputLine(line.number, error=line.error)
    others = {}
    try:
        data = _parse_json_line(line.text)
        others = {key: value for key, value in data.items() if key != "input"}
        given = converter.from_json(data)
    except RefusedError as error:
        return InputLine(line.number, error=str(error), others=others)
    return InputLine(line.number, given, others={} if given is data else others)


def _from_record(converter: LineConverter, header: TableHeader, names: Sequence[str], record: CsvRecord) -> InputLine:
    if record.error:
        return InputLine(record.line, error=record.error)
    others = {name: cell for name, cell in zip_longest(header.names, record.cells, fillvalue="") if name in names}
    try:
        return InputLine(record.line, converter.from_cells(header, record.cells), others=others)
    except RefusedError as error:
        return InputLine(record.line, error=str(error), others=others)


def _cells_by_name(header: TableHeader, cells: Sequence[str]) -> dict[str, str]:
    """Return a row as a dict. The cells that a short row lacks are empty."""
    named = {}
    for column, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue=""), 1):
        if name:
            named[name] = cell
        elif cell.strip():
            raise RefusedError(f"{quoted(cell)} is in column {column}, which has no name; name it in the header")
    return named


def _first_repeated(names: Iterable[str | None]) -> str | None:
    return next((name for name, count in Counter(names).items() if name and count > 1), None)


@dataclass(frozen=True)
class ChainConverter:
    """Takes the input of a chain or a kerf workflow from the key or column `input`."""

    parse_cell: Callable[[str], Any] = str
    rows_as_objects: bool | None = False
    """Whether a table with no `input` column gives each whole row as an object. `None` if no flag can make it so."""

    def is_input(self, column: str) -> bool:
        return column.casefold() == "input"

    def from_json(self, data: dict[str, Any]) -> Any:
        if data.get("input") is None:
            raise RefusedError('"input" is missing; write the line as {"input": "…"}')
        return data["input"]

    def check_header(self, header: TableHeader) -> list[str]:
        if (count := sum(map(self.is_input, header.names))) > 1:
            raise RefusedError('two columns are named "input"; remove or rename one')
        if not (count or self.rows_as_objects):
            flag = "" if self.rows_as_objects is None else ", or add --input-type json to give each row as an object"
            raise RefusedError(f'no column is named "input" in {quoted(", ".join(header.names))}; name one so{flag}')
        return []

    def from_cells(self, header: TableHeader, cells: Sequence[str]) -> Any:
        _refuse_totals_and_units(header, cells)
        index = next((index for index, name in enumerate(header.names) if self.is_input(name)), None)
        if index is None:
            return _cells_by_name(header, cells)
        if index >= len(cells):
            raise RefusedError('it ends before the column "input"; complete the line, or delete it')
        return self.parse_cell(cells[index])


def _refuse_totals_and_units(header: TableHeader, cells: Sequence[str]) -> None:
    """Refuse a spreadsheet's row of totals or of units, which would be run and paid for like any other."""
    filled = [text for cell in cells if (text := cell.strip())]
    if 0 < len(filled) < sum(map(bool, header.names)):
        if len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and all(map(is_value, filled[1:])):
            raise RefusedError("it looks like a row of totals; delete it, or fill its empty cells")
        # A first column holds names and has no unit, so a row that fills only that column is data.
        if all(map(_UNIT.fullmatch, filled)) and filled != [cells[0].strip()]:
            raise RefusedError("it looks like a row of units; delete it, or fill its empty cells")


class SweepConverter:
    """Converts rows into overrides of a simulation task's inputs, typed by the adapter's schema.

    An empty cell keeps the task's own value.
    """

    def __init__(self, adapter: AdapterSpec) -> None:
        schema = adapter.input_schema
        self._types = {name: _json_types(field, schema) for name, field in schema.get("properties", {}).items()}
        self._decimal_marks: set[str] = set()

    def input_names(self, columns: Sequence[str] | None) -> list[str]:
        """Return the inputs that these columns set. Without columns, return all inputs."""
        return list(self._types if columns is None else filter(None, map(self._input_name, columns)))

    def is_input(self, column: str) -> bool:
        return self._input_name(column) is not None

    def from_json(self, data: dict[str, Any]) -> dict[str, Any]:
        return data["input"] if isinstance(data.get("input"), dict) and "input" not in self._types else data

    def check_header(self, header: TableHeader) -> list[str]:
        names = self.input_names(header.names)
        ignored = [column for column in header.names if column and not self.is_input(column)]
        for column in ignored:
            # Ignoring a misspelt name would give a sweep in which that input never changes.
            if not (names and _LABEL_COLUMN.fullmatch(column)):
                nearest = difflib.get_close_matches(column.casefold(), self._types, n=1)
                advice = f"did you mean {quoted(nearest[0])}?" if nearest else f"it has {', '.join(self._types)}."
                raise RefusedError(
                    f'the task has no input {quoted(column)}; {advice} To leave a column out, begin its name with "#"'
                )
        if repeated := _first_repeated(names):
            raise RefusedError(f"two columns set {quoted(repeated)}; remove one")
        return [f"the column {quoted(column)} is left out, since the task has no such input" for column in ignored]

    def from_cells(self, header: TableHeader, cells: Sequence[str]) -> dict[str, Any]:
        named = {self._input_name(column): cell.strip() for column, cell in _cells_by_name(header, cells).items()}
        given = {name: text for name, text in named.items() if name and text}
        self._decimal_marks |= decimal_marks([Cell(0, text) for name, text in given.items() if self._is_numeric(name)])
        default_mark = "," if header.separator == ";" else "."
        return {name: self._parse(name, text, default_mark) for name, text in given.items()}

    def _input_name(self, column: str) -> str | None:
        folded = column.casefold().replace(" ", "_")
        return column if column in self._types else next((n for n in self._types if n.casefold() == folded), None)

    def _is_numeric(self, name: str) -> bool:
        return bool(self._types[name]) and self._types[name] <= {"number", "integer"}

    def _parse(self, name: str, text: str, default_mark: str) -> Any:
        types = self._types[name]
        if types == {"string"}:
            return text
        if types == {"boolean"}:
            if text.casefold() not in _BOOLEANS:
                raise RefusedError(f"{name}: {quoted(text)} is neither true nor false")
            return _BOOLEANS[text.casefold()]
        if self._is_numeric(name):
            value = self._parse_number(name, text.replace("\u2212", "-"), default_mark)
            return float(value) if "number" in types else int(value) if value == int(value) else value
        try:
            return parse_json(text, name)
        except RefusedError:
            if types and "string" not in types:
                raise
            return text

    def _parse_number(self, name: str, text: str, default_mark: str) -> float:
        if _INTEGER.fullmatch(text):
            return int(text)
        if _SCIENTIFIC.fullmatch(text):
            return float(text.replace(",", "."))
        # 1,234 is read with the decimal mark of the table's other numbers, or else the one that its separator suggests.
        marks = self._decimal_marks or {default_mark} & set(text)
        try:
            value, unit = number(Cell(0, re.sub(r"\s", " ", text)), marks, [])
        except TableError as error:
            raise RefusedError(f"{name}: {error}") from None
        if unit:
            raise RefusedError(f"{name}: {quoted(text)} has a unit; give the number alone, in the input's own unit")
        return value


def _json_types(field: Mapping[str, Any], schema: Mapping[str, Any], depth: int = 0) -> set[str]:
    """Return the JSON types that a field accepts, apart from null. An empty set means any type."""
    if "$ref" in field and depth < 8:
        return _json_types(resolve_pointer(schema, field["$ref"]) or {}, schema, depth + 1)
    declared = field.get("type", [])
    alternatives = (kind for option in field.get("anyOf", ()) for kind in _json_types(option, schema, depth + 1))
    return {*([declared] if isinstance(declared, str) else declared), *alternatives} - {"null"}
