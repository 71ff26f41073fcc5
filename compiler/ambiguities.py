"""Places where a file parses, but probably not as its author meant."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..schemas.plan import DataTemplate, Plan, Task
from .findings import MOST_FINDINGS, Findings, quoted, shortened
from .places import DataPath

_COMMENT_KEY = re.compile(r"//|#|[_$]?comments?$")
_ODD_NUMBER = re.compile(r"\+.*|-?0[0-9ox].*")
"""Postcodes, phone numbers and hashes that YAML would read as numbers, and JSON would not."""
_LOSES_SPELLING = re.compile(r"-?[0-9]*\.[0-9]+0|-?[0-9]+[eE][0-9]+")


def report_ambiguities(report: Findings, comment_key: re.Pattern[str] = _COMMENT_KEY) -> None:
    """Report repeated keys, and text that needs quotes in YAML. A key that stands for a comment may be repeated."""
    if (layout := report.document.layout) is None:
        return
    for twice in islice((each for each in layout.duplicates if not comment_key.match(each.key)), MOST_FINDINGS):
        message = f"{quoted(twice.key)} was already given on line {twice.first.line}; keep one"
        report.error("duplicate_key", twice.again, message)
    for position, message in layout.unquoted:
        report.error("ambiguous", position, message)


def report_odd_numbers(report: Findings, data: Any, path: DataPath) -> None:
    """For data in which any type is allowed, so that nothing says whether `01234` is text."""
    for place, number, written in _numbers(report, data, path):
        if _ODD_NUMBER.fullmatch(written):
            shown = shortened(json.dumps(number))
            message = f"{shortened(written)} would be the number {shown}; write {quoted(written)} for text, or {shown}"
            report.error("ambiguous", place, message)


def with_spellings(plan: Plan, report: Findings) -> Plan:
    """Keep how a number such as `1.10` was written under `with`, for a tool that takes text there."""

    def spelt(task: Task, path: DataPath) -> Task:
        # A simulation task holds nothing but quantities.
        if task.input_template is None or task.handler == "simulate":
            return task
        shape, spellings = task.input_template.shape, []
        for place, number, written in _numbers(report, shape, path):
            if _LOSES_SPELLING.fullmatch(written):
                spellings.append((place[len(path) :], written))
                unless = ", unless the tool's schema asks for text" if task.tool else ""
                message = f"{shortened(written)} is the number {number}{unless}; write {quoted(written)} or {number}"
                report.warn("ambiguous", place, message, task.id)
        return task.model_copy(update={"input_template": DataTemplate(shape=shape, spellings=tuple(spellings))})

    tasks = tuple(spelt(task, ("tasks", index, "with")) for index, task in enumerate(plan.tasks))
    return plan.model_copy(update={"tasks": tasks})


def _numbers(report: Findings, data: Any, path: DataPath) -> Iterator[tuple[DataPath, float, str]]:
    """Each number of a YAML file with its place and its spelling."""
    if isinstance(data, dict | list):
        for step, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _numbers(report, item, (*path, step))
    elif type(data) in (int, float) and (layout := report.document.layout) and (written := layout.written(path)):
        yield path, data, written
