"""A parameter sweep: rows that override a simulation task's inputs."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...compiler.documents import parse_json
from ...compiler.findings import quoted
from ...compiler.measurement_cells import Cell, decimal_marks, number
from ...compiler.tables import TableError
from ...schemas.errors import RefusedError
from ...schemas.simulation import AdapterSpec
from .headers import Header
from .rows import INDEX, named_cells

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
