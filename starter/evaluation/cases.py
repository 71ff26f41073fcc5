"""Turns the lines of a batch into an evaluation's cases, and compares an output with what its case expects."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...compiler.findings import format_path
from ...compiler.source.document import parse_json
from ...compiler.suites import differences, is_matcher, matcher_problems
from ...schemas import limits
from ...schemas.errors import RefusedError
from ..batch.rows import BatchInput, InputLine

_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Case:
    """An input with what is expected of its output."""

    line: int
    input: Any
    expect: Any
    others: Mapping[str, Any]
    """The line's other keys, such as an id."""
    is_cell: bool
    """`expect` is the text of a CSV cell, which may stand for a number, a boolean or a list."""

    def mismatch(self, output: Any) -> str | None:
        """Return how the output differs from what is expected, or `None` if it does not."""
        expected = self.expect
        if self.is_cell and not isinstance(output, str):
            with suppress(RefusedError):
                # A spreadsheet writes TRUE and FALSE.
                expected = parse_json(expected.lower() if isinstance(output, bool) else expected, "expect")
        found = (f"{format_path(path)}: {text}" if path else text for path, text in differences(expected, output))
        return "; ".join(found) or None


def has_matcher(expected: Any) -> bool:
    """Return whether an expected value is a matcher, or has one at any depth."""
    parts = expected.values() if isinstance(expected, dict) else expected if isinstance(expected, list) else ()
    return is_matcher(expected) or any(map(has_matcher, parts))


def read_cases(lines: BatchInput, file: str, *, has_judge: bool) -> list[Case]:
    """Return all cases, or raise `RefusedError` if any is unusable, since a rate without it would mislead."""
    cases, problems = [], []
    for row in lines.rows:
        try:
            cases.append(_case_of(row, is_csv=lines.columns is not None, has_judge=has_judge))
        except RefusedError as error:
            problems.append(f"{file}:{row.line}: {error}")
        if len(problems) == _PROBLEMS_SHOWN:
            break
        if len(cases) > limits.EVALUATION_CASES:
            raise RefusedError(f"{file}: an evaluation has at most {limits.EVALUATION_CASES:,} cases; split the file")
    if problems or not cases:
        raise RefusedError("\n".join(problems) or f'{file}: it has no case; write one as {{"input": …, "expect": …}}')
    return cases


def _case_of(row: InputLine, *, is_csv: bool, has_judge: bool) -> Case:
    if row.error:
        raise RefusedError(row.error)
    others = dict(row.others)
    given = [others.pop(key) for key in row.others if key.casefold() == "expect"]
    if len(given) > 1:
        raise RefusedError('it has "expect" twice; remove or rename one')
    if is_csv:
        given = [_parse_cell(cell.strip()) for cell in given if cell.strip()]
    if not (given or has_judge):
        raise RefusedError('"expect" is missing or empty; give a value or a matcher, or score the case with --judge')
    expect = given[0] if given else None
    if found := next(matcher_problems(expect, ("expect",)), None):
        raise RefusedError(f"{format_path(found[0])}: {found[1]}")
    return Case(row.line, row.input, expect, others, is_cell=is_csv and isinstance(expect, str))


def _parse_cell(text: str) -> Any:
    """Return the object or matcher in a cell, or a list of them. Any other cell stays text."""
    return parse_json(text, "expect") if text.removeprefix("[").lstrip().startswith("{") else text
