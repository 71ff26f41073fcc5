"""Choosing a task's branch."""

import operator
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation

from ...compiler.handlers import TEXT_OPERATORS
from ...schemas.plan import Branch, Task
from ...schemas.text import clip
from .errors import FatalError

_NUMERIC = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_SHOWN_CHARS = 500


def next_task(task: Task, evaluated: str, counters: Mapping[str, int]) -> str | None:
    """The id of the task to visit; none ends the run."""
    if not task.branches:
        return None
    for branch in sorted(task.branches, key=lambda branch: branch.operator == "default"):
        if _matches(task, branch, evaluated, counters):
            return branch.goto
    raise FatalError(task.id, f'no branch matches the eval "{clip(evaluated, _SHOWN_CHARS)}"; add a default branch')


def _matches(task: Task, branch: Branch, evaluated: str, counters: Mapping[str, int]) -> bool:
    if branch.operator in TEXT_OPERATORS:
        # A template in a YAML block ends in a line break, and "é" may be saved as one character or as two.
        texts = (evaluated, evaluated.strip()) if task.eval_template or task.output_template else (evaluated,)
        when = unicodedata.normalize("NFC", branch.when)
        return any(TEXT_OPERATORS[branch.operator](unicodedata.normalize("NFC", text), when) for text in texts)
    if branch.operator in _NUMERIC:
        if (number := _number(evaluated)) is None:
            shown = clip(evaluated, _SHOWN_CHARS)
            raise FatalError(task.id, f'the eval "{shown}" is not a number, so "{branch.operator}" cannot compare it')
        return _NUMERIC[branch.operator](number, Decimal(branch.when.strip()))
    if branch.operator == "edge_traversed_at_least":
        return counters.get(branch.edge or "", 0) >= int(branch.when)
    return True


def _number(text: str) -> Decimal | None:
    try:
        return Decimal(text.strip()) if _NUMBER.fullmatch(text.strip()) else None
    except InvalidOperation:
        return None
