"""What became of a line, and the forms in which it is printed."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...schemas.values import ValueType

REFUSED = "REFUSED"
"""The status of a line that no run was started for."""

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Result(NamedTuple):
    line: int
    status: str
    run: str | None = None
    inputs: Mapping[str, Any] = {}
    """For a table's columns."""
    output: Any = None
    error: str | None = None
    model: str | None = None
    warnings: tuple[str, ...] = ()


def displayed_output(output: Any, kind: ValueType | None) -> Any:
    """A conversation's result is its last reply."""
    if kind == "chat_history":
        replies = [message["content"] for message in output["messages"] if message["role"] == "assistant"]
        if replies and replies[-1]:
            return replies[-1]
    return output


def as_json_line(result: Result) -> str:
    fields = {name: getattr(result, name) for name in ("line", "status", "output", "error", "run", "model", "warnings")}
    return json.dumps(fields, ensure_ascii=False)


def as_kerf_line(result: Result) -> str:
    return json.dumps(result.output if result.error is None else {"error": result.error, "line": result.line})


class ResultTable:
    """CSV. With no names for its outputs, a run's whole output is one cell."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str] = ()) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._own = ("status", "error", "run", *(() if outputs else ("model",)), "warnings")

    @property
    def header(self) -> str:
        own = self._own
        inputs = [f"input.{name}" if name in ("line", "output", *own) else name for name in self._inputs]
        outputs = [f"output.{name}" if name in ("line", *own, *inputs) else name for name in self._outputs]
        return _csv_row(["line", *inputs, *(outputs or ["output"]), *own])

    def row(self, result: Result) -> str:
        outputs = [(result.output or {}).get(name) for name in self._outputs] or [result.output]
        inputs = map(result.inputs.get, self._inputs)
        own = {**result._asdict(), "warnings": "; ".join(result.warnings)}
        return _csv_row([result.line, *inputs, *outputs, *map(own.get, self._own)])


def _csv_row(values: Sequence[Any]) -> str:
    row = io.StringIO()
    # With CR in the terminator, a cell that holds one is quoted.
    csv.writer(row, lineterminator="\r\n").writerow(map(_cell, values))
    return row.getvalue().removesuffix("\r\n")


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run it as a formula.
    return f"'{value}" if _FORMULA.match(value) else value
