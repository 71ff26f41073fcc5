"""Fills the models of a format, a chain's or a policy's, from a document, field by field.

Pydantic's validation gives all or nothing. Here a value of the wrong type is reported and left out, so that the rest of
the file can still be checked.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Container
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ..schemas.formats.chain import Section
from .ambiguities import report_odd_numbers
from .findings import Findings, listed, quoted, shortened
from .places import DataPath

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


class Reader(ABC):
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
        layout = self._document.layout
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
