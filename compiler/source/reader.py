"""Places where a file parses, but probably not as its author meant."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from functools import cache
from itertools import islice
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ...schemas.formats.chain import Section
from ...schemas.plan import DataTemplate, Plan, Task
from ..findings import MOST_FINDINGS, Findings, listed, quoted, shortened
from .positions import DataPath

_COMMENT_KEY = re.compile(r"//|#|[_$]?comments?$")
_ODD_NUMBER = re.compile(r"\+.*|-?0[0-9ox].*")
"""Postcodes, phone numbers and hashes that YAML would read as numbers, and JSON would not."""
_LOSES_SPELLING = re.compile(r"-?[0-9]*\.[0-9]+0|-?[0-9]+[eE][0-9]+")


def report_ambiguities(report: Findings, comment_key: re.Pattern[str] = _COMMENT_KEY) -> None:
    """Report repeated keys, and text that needs quotes in YAML. A key that stands for a comment may be repeated."""
    if (layout := report.document.source_map) is None:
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


def keep_number_literals(plan: Plan, report: Findings) -> Plan:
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
    elif type(data) in (int, float) and (layout := report.document.source_map) and (written := layout.written(path)):
        yield path, data, written


_INT64 = range(-(2**63), 2**63)
_EXPECTED = {str: "text", int: "a whole number", float: "a number", bool: "true or false", tuple: "a list"}
_QUOTED_SCALAR = {int: r"-?[0-9]+", float: r"-?[0-9]+(\.[0-9]+)?", bool: "true|false"}


def is_intact(path: DataPath, malformed: Container[DataPath]) -> bool:
    return not any(path[:length] in malformed for length in range(len(path) + 1))


@cache
def fields_of(section: type[Section]) -> dict[str, tuple[str, Any]]:
    """Each key's attribute name and annotation."""
    return {field.alias or name: (name, field.annotation) for name, field in section.model_fields.items()}


def is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and issubclass(annotation, Section)


class SectionReader(ABC):
    """Each format says how its places are named and what an unknown key means."""

    outline: str
    """What the whole document needs, to follow "must be an object"."""

    def __init__(self, report: Findings) -> None:
        self.malformed: set[DataPath] = set()
        self._report = report
        self._document = report.document

    @abstractmethod
    def _describe(self, path: DataPath) -> str: ...

    @abstractmethod
    def _unknown_key(self, section: type[Section], key: str, path: DataPath) -> None: ...

    def read(self, annotation: Any, value: Any, path: DataPath) -> Any:
        """The value as the annotation wants it, or `None`."""
        if annotation is Any:
            report_odd_numbers(self._report, value, path)
            return self._data(value, path)
        options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        kinds: list[Any] = [get_origin(option) or option for option in options if option is not NoneType]
        if isinstance(value, list) and kinds == [tuple]:
            item_type = get_args(options[0])[0]
            return tuple(self._item(item_type, item, (*path, index)) for index, item in enumerate(value))
        if isinstance(value, dict) and kinds == [dict]:
            return {key: self._item(get_args(annotation)[1], item, (*path, key)) for key, item in value.items()}
        if isinstance(value, dict) and is_section(kinds[0]):
            return self._section(kinds[0], value, path)
        scalar = self._scalar(kinds, value, path)
        if scalar is None:
            self._wrong_type(kinds, value, path)
        return scalar

    def _item(self, annotation: Any, value: Any, path: DataPath) -> Any:
        # A null item keeps its place, as the empty value of its type.
        item = None if value is None else self.read(annotation, value, path)
        if item is not None:
            return item
        return annotation.model_construct() if is_section(annotation) else (get_origin(annotation) or annotation)()

    def _section(self, section: type[Section], given: dict[str, Any], path: DataPath) -> Section:
        values = {}
        for key, value in given.items():
            if key not in fields_of(section):
                self._unknown_key(section, key, path)
            elif value is not None:
                name, annotation = fields_of(section)[key]
                values[name] = self.read(annotation, value, (*path, key))
        return section.model_construct(**{name: value for name, value in values.items() if value is not None})

    def _scalar(self, kinds: list[Any], value: Any, path: DataPath) -> Any:
        if isinstance(value, str | bool):
            if any(kind in (str, bool) and isinstance(value, kind) for kind in kinds):
                return value
        elif _is_number(value):
            if float in kinds:
                return float(value)
            if int in kinds and value == int(value) and int(value) in _INT64:
                return int(value)
        layout = self._document.source_map
        return layout.written(path) if layout and str in kinds else None

    def _data(self, value: Any, path: DataPath) -> Any:
        if isinstance(value, dict | list):
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._data(item, (*path, step))
        elif isinstance(value, int | float) and not _is_number(value):
            self._malformed(path, "is not a number that JSON can carry; put it in quotes")
        return value

    def _wrong_type(self, kinds: list[Any], value: Any, path: DataPath) -> None:
        expected = listed(_EXPECTED.get(kind, "an object") for kind in kinds)
        fix = f" {self.outline}" if not path else ""
        self._malformed(path, f"must be {expected}{fix}, not {_shown(value)}{_fix(kinds, value)}")

    def _malformed(self, path: DataPath, fault: str) -> None:
        self.malformed.add(path)
        self._report.error("malformed", path, f"{self._describe(path)} {fault}")


def _is_number(value: Any) -> bool:
    try:
        return isinstance(value, int | float) and math.isfinite(value)
    except OverflowError:
        return False


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "an object"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return shortened(str(value)) if _is_number(value) else "a number out of range"


def _fix(kinds: list[Any], value: Any) -> str:
    if isinstance(value, str) and any(re.fullmatch(_QUOTED_SCALAR.get(kind, "(?!)"), value) for kind in kinds):
        return "; remove the quotes"
    if kinds == [tuple]:
        return "; put it in [ ]"
    if kinds == [str] and _is_number(value):
        return f"; write {quoted(_shown(value))}"
    if int in kinds and isinstance(value, int | float) and abs(value) >= _INT64.stop:
        return "; it is too large"
    return "; if it is text, put it in quotes" if kinds == [str] else ""
