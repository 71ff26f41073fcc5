"""The result of one line of a batch, and its output formats."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...schemas.values import ValueType

REFUSED = "REFUSED"
"""The status of a line for which no run was started."""

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class LineResult(NamedTuple):
    """What is printed for one line."""

    line: int
    status: str
    run: str | None = None
    inputs: Mapping[str, Any] = {}
    """The values for the input columns of CSV output."""
    output: Any = None
    error: str | None = None
    model: str | None = None
    warnings: tuple[str, ...] = ()
    others: Mapping[str, Any] = {}
    """The line's keys or columns that are not input, such as an id."""
    over_budget: bool = False
    seconds: float | None = None
    """The time from a chain's start to the end of its last step."""


def displayed_output(output: Any, kind: ValueType | None) -> Any:
    """Return the part of a run's output that is shown. For a conversation, that is its last reply."""
    if kind == "chat_history":
        replies = [message["content"] for message in output["messages"] if message["role"] == "assistant"]
        if replies and replies[-1]:
            return replies[-1]
    return output


def as_json_line(result: LineResult) -> str:
    fields = {name: getattr(result, name) for name in ("line", "status", "output", "error", "run", "model", "warnings")}
    return json.dumps(with_others(fields, result.others), ensure_ascii=False)


def with_others(fields: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Add a line's other keys after a result's own. One whose name is taken becomes `input.NAME`."""
    merged = dict(fields)
    for key, value in others.items():
        name = key
        while name in merged or (name != key and name in others):
            name = f"input.{name}"
        merged[name] = value
    return merged


def as_kerf_line(result: LineResult) -> str:
    """Format a result as kerf does: the bare output, or an object with the error."""
    return json.dumps(result.output if result.error is None else {"error": result.error, "line": result.line})


class CsvResults:
    """Formats results as CSV. Without names in `outputs`, a run's whole output goes in one cell."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str] = ()) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._fixed = ("status", "error", "run", *(() if outputs else ("model",)), "warnings")
        self._others: dict[str, None] = {}

    def header(self, others: Iterable[str]) -> str:
        """Return the header, and add a column for each of these other keys to all rows."""
        fixed, self._others = self._fixed, dict.fromkeys(others)
        inputs = [f"input.{name}" if name in ("line", "output", *fixed) else name for name in self._inputs]
        outputs = [f"output.{name}" if name in ("line", *fixed, *inputs) else name for name in self._outputs]
        own = dict.fromkeys(["line", *inputs, *(outputs or ["output"]), *fixed])
        return _csv_row(list(with_others(own, self._others)))

    def row(self, result: LineResult) -> str:
        outputs = [(result.output or {}).get(name) for name in self._outputs] or [result.output]
        inputs = map(result.inputs.get, self._inputs)
        lost = [f'the key "{key}" has no column' for key in result.others if key not in self._others]
        fixed = {**result._asdict(), "warnings": "; ".join((*result.warnings, *lost))}
        others = map(result.others.get, self._others)
        return _csv_row([result.line, *inputs, *outputs, *map(fixed.get, self._fixed), *others])


def _csv_row(values: Sequence[Any]) -> str:
    row = io.StringIO()
    # With CR in the terminator, a cell that holds one is quoted.
    csv.writer(row, lineterminator="\r\n").writerow(map(_cell, values))
    return row.getvalue().removesuffix("\r\n")


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    # The apostrophe stops a spreadsheet from running the text as a formula.
    return f"'{value}" if _FORMULA.match(value) else value
