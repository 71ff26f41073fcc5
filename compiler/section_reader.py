"""Reads a document into the models of a format, and reports what its author probably did not mean to write.

Pydantic's validation is all or nothing. Here a value of the wrong type is reported and left out, so that the rest of
the file can still be checked.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from functools import cache
from itertools import islice
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ..schemas.base import Section
from ..schemas.plan import DataTemplate, Plan, Task
from .findings import MOST_FINDINGS, Findings, listed, quoted, shortened
from .source.positions import DataPath, scalars_in

_INT64 = range(-(2**63), 2**63)
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", tuple: "a list"}
_LITERALS = {int: r"-?[0-9]+", float: r"-?[0-9]+(\.[0-9]+)?", bool: "true|false"}

_COMMENT_KEY = re.compile(r"//|#|[_$]?comments?$")
_ODD_NUMBER = re.compile(r"\+.*|-?0[0-9ox].*")
"""Postcodes, phone numbers and hashes, which YAML reads as numbers although JSON would not."""
_LOSSY_NUMBER = re.compile(r"-?[0-9]*\.[0-9]+0|-?[0-9]+[eE][0-9]+")
"""Numbers such as `1.10` and `1e3`, which print differently once they are parsed."""


class SectionReader(ABC):
    """Fills `Section` models field by field. A subclass for each format names places and reports unknown keys."""

    outline: str
    """What the whole document needs, worded to follow "must be an object"."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.document = findings.document
        self.malformed: set[DataPath] = set()

    @abstractmethod
    def describe(self, path: DataPath) -> str:
        """Return the name that a finding uses for the value at this path."""

    @abstractmethod
    def unknown_key(self, section: type[Section], key: str, path: DataPath) -> None:
        """Report a key that the section at this path does not have."""

    def read(self, annotation: Any, value: Any, path: DataPath) -> Any:
        """Return the value converted to the annotated type, or `None` after reporting that it has another type."""
        if annotation is Any:
            report_odd_numbers(self.findings, value, path)
            for place in non_finite_numbers(value, path):
                self._report_malformed(place, "is not a number that JSON can carry; put it in quotes")
            return value
        options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        types: list[Any] = [get_origin(option) or option for option in options if option is not NoneType]
        if isinstance(value, list) and types == [tuple]:
            item_type = get_args(options[0])[0]
            return tuple(self.read_item(item_type, item, (*path, index)) for index, item in enumerate(value))
        if isinstance(value, dict) and types == [dict]:
            return {key: self.read_item(get_args(annotation)[1], item, (*path, key)) for key, item in value.items()}
        if isinstance(value, dict) and is_section(types[0]):
            return self.read_section(types[0], value, path)
        scalar = self._read_scalar(types, value, path)
        if scalar is None:
            expected = listed(_TYPE_NAMES.get(each, "an object") for each in types)
            outline = "" if path else f" {self.outline}"
            self._report_malformed(path, f"must be {expected}{outline}, not {_show(value)}{_advice(types, value)}")
        return scalar

    def read_item(self, annotation: Any, value: Any, path: DataPath) -> Any:
        """Read an item of a list or dict. A null or malformed one becomes its type's empty value, to keep indexes."""
        item = None if value is None else self.read(annotation, value, path)
        if item is not None or annotation is Any:
            return item
        return _empty(annotation) if is_section(annotation) else (get_origin(annotation) or annotation)()

    def read_section(self, section: type[Section], given: dict[str, Any], path: DataPath) -> Section:
        """Read an object. A null or malformed field keeps its default."""
        values = {}
        for key, value in given.items():
            if key not in fields_of(section):
                self.unknown_key(section, key, path)
            elif value is not None:
                name, annotation = fields_of(section)[key]
                values[name] = self.read(annotation, value, (*path, key))
        return _empty(section).replace(**{name: value for name, value in values.items() if value is not None})

    def _read_scalar(self, types: list[Any], value: Any, path: DataPath) -> Any:
        if isinstance(value, str | bool):
            if any(each in (str, bool) and isinstance(value, each) for each in types):
                return value
        elif _is_finite_number(value):
            if float in types:
                return float(value)
            if int in types and value == int(value) and int(value) in _INT64:
                return int(value)
        # YAML text needs no quotes, so `007` and `true` are text wherever text is expected.
        return _literal(self.findings, path) if str in types else None

    def _report_malformed(self, path: DataPath, problem: str) -> None:
        self.malformed.add(path)
        self.findings.error("malformed", path, f"{self.describe(path)} {problem}")


def is_intact(path: DataPath, malformed: Container[DataPath]) -> bool:
    """Return whether neither the value at this path nor any of its parents was malformed."""
    return not any(path[:length] in malformed for length in range(len(path) + 1))


@cache
def fields_of(section: type[Section]) -> dict[str, tuple[str, Any]]:
    """Return the attribute name and the annotation for each of a section's keys."""
    return {field.alias or name: (name, field.annotation) for name, field in section.model_fields.items()}


def is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and issubclass(annotation, Section)


def report_ambiguities(findings: Findings, comment_key: re.Pattern[str] = _COMMENT_KEY) -> None:
    """Report repeated keys, and YAML text that needs quotes. A key that only holds a comment may be repeated."""
    if (source_map := findings.document.source_map) is None:
        return
    for duplicate in islice((each for each in source_map.duplicates if not comment_key.match(each.key)), MOST_FINDINGS):
        message = f"{quoted(duplicate.key)} was already given on line {duplicate.first.line}; keep one"
        findings.error("duplicate_key", duplicate.again, message)
    for position, message in source_map.missing_quotes:
        findings.error("ambiguous", position, message)


def report_odd_numbers(findings: Findings, data: Any, path: DataPath) -> None:
    """Report YAML numbers such as `01234` in untyped data, where no schema says whether they are text."""
    for place, number in _numbers(data, path):
        if _ODD_NUMBER.fullmatch(literal := _literal(findings, place) or ""):
            shown = shortened(json.dumps(number))
            message = f"{shortened(literal)} would be the number {shown}; write {quoted(literal)} for text, or {shown}"
            findings.error("ambiguous", place, message)


def keep_number_literals(plan: Plan, findings: Findings) -> Plan:
    """Warn of numbers such as `1.10` under `with`, and keep their literals for tools that expect text there."""

    def with_literals(task: Task, at: DataPath, task_id: str) -> Task:
        if task.undo:
            task = task.replace(undo=with_literals(task.undo, (*at, "undo"), task_id))
        # The inputs of a simulation are quantities, never text.
        if task.input_template is None or task.handler == "simulate":
            return task
        shape, path, literals = task.input_template.shape, (*at, "with"), []
        for place, number in _numbers(shape, path):
            if _LOSSY_NUMBER.fullmatch(literal := _literal(findings, place) or ""):
                literals.append((place[len(path) :], literal))
                unless = ", unless the tool's schema asks for text" if task.tool else ""
                message = f"{shortened(literal)} is the number {number}{unless}; write {quoted(literal)} or {number}"
                findings.warn("ambiguous", place, message, task_id)
        return task.replace(input_template=DataTemplate(shape=shape, spellings=tuple(literals)))

    tasks = tuple(with_literals(task, ("tasks", index), task.id) for index, task in enumerate(plan.tasks))
    return plan.replace(tasks=tasks)


def non_finite_numbers(data: Any, path: DataPath) -> Iterator[DataPath]:
    """Yield the path of each number, such as YAML's `.inf`, that would become null when the plan is stored."""
    return (place for place, number in _numbers(data, path) if not _is_finite_number(number))


def _numbers(data: Any, path: DataPath) -> Iterator[tuple[DataPath, float]]:
    """Yield each number in the data, with its path."""
    for place, value in scalars_in(data, path):
        if isinstance(value, int | float) and not isinstance(value, bool):
            yield place, value


def _literal(findings: Findings, path: DataPath) -> str | None:
    source_map = findings.document.source_map
    return source_map.literal(findings.written(path)) if source_map else None


def _is_finite_number(value: Any) -> bool:
    try:
        return isinstance(value, int | float) and math.isfinite(value)
    except OverflowError:
        return False


def _show(value: Any) -> str:
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "an object"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return shortened(str(value)) if _is_finite_number(value) else "a number out of range"


def _advice(types: list[Any], value: Any) -> str:
    """Return how to fix a value that has none of these types, as the end of a message."""
    if isinstance(value, str) and any(re.fullmatch(_LITERALS[each], value) for each in types if each in _LITERALS):
        return "; remove the quotes"
    if types == [tuple]:
        return "; put it in [ ]"
    if types == [str] and _is_finite_number(value):
        return f"; write {quoted(_show(value))}"
    if int in types and isinstance(value, int | float) and abs(value) >= _INT64.stop:
        return "; it is too large"
    return "; if it is text, put it in quotes" if types == [str] else ""


@cache
def _empty(section: type[Section]) -> Section:
    """Return the section with all its defaults. Copying it is many times quicker than constructing another."""
    return section.model_construct()
