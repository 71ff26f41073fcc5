"""Turns a value, a JSON Schema or both into the fields of a form, and the submitted form back into a value.

A browser sends only text, and rewrites its line breaks. So each field remembers the type and the value that it stands
for: a field that was left alone gives back that very value, and a changed one gives a value of the same type.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from ....compiler.source.document import parse_json
from ....schemas.errors import RefusedError
from ....schemas.text import DECIMAL_NUMBER
from .text import as_json, has_invisible

Kind = Literal["object", "list", "text", "integer", "number", "choice", "choices", "lines", "json", "any"]
"""`object` and `list` hold other fields. `any` is JSON if it looks like JSON, and otherwise text."""

ABSENT: Any = object()
"""Stands for no value at all, which differs from null."""

_MAX_FIELDS = 200
_MAX_DEPTH = 4
_MAX_REFERENCES = 10
_INTEGER = re.compile(r"[+-]?[0-9]{1,4000}")
_SCHEMA_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_PLAIN_KINDS: dict[Any, Kind] = {"string": "text", "integer": "integer", "number": "number"}


@dataclass
class Field:
    """One control of a form, or a group of them."""

    name: str
    """The control's name. It is made of positions, because a key may be any text."""
    label: str
    original: Any
    required: bool
    kind: Kind = "json"
    help: str = ""
    nullable: bool = False
    choices: list[Any] = field(default_factory=list)
    children: dict[Any, "Field"] = field(default_factory=dict)
    text: str = ""
    """What the control holds: at first the original or the default, and after `read` what was entered."""
    value: Any = ABSENT
    problem: str = ""

    @property
    def is_new(self) -> bool:
        return self.original is ABSENT

    @property
    def is_changed(self) -> bool:
        return not _same(self.original, self.value)

    def leaves(self) -> Iterator["Field"]:
        if not self.children:
            yield self
        for child in self.children.values():
            yield from child.leaves()

    def read(self, form: Mapping[str, str]) -> Any:
        """Return the value that the form gives this field. Each mistake is noted in the `problem` of its field."""
        untouched = all(leaf.text == leaf._entered(form) for leaf in self.leaves())
        if untouched and (not self.is_new or (self.children and not self.required)):
            self.value = self.original
            for leaf in self.leaves():
                leaf.value = leaf.original
        elif self.kind == "list":
            self.value = [child.read(form) for child in self.children.values()]
        elif self.kind == "object":
            kept = self.original if isinstance(self.original, dict) else {}
            merged = kept | {key: child.read(form) for key, child in self.children.items()}
            self.value = {key: value for key, value in merged.items() if value is not ABSENT}
        else:
            self.text = self._entered(form)
            try:
                self.value = self._parse() if self.text.strip() else self._blank()
            except RefusedError as error:
                self.problem = str(error)
        return self.value

    def _entered(self, form: Mapping[str, str]) -> str:
        # A browser sends nothing for a set of boxes of which none is ticked.
        return form.get(self.name, "" if self.kind == "choices" else self.text).replace("\r\n", "\n")

    def _blank(self) -> Any:
        if self.kind == "text" and isinstance(self.original, str):
            return self.text
        if self.kind in ("lines", "choices") and (self.required or not self.is_new):
            return []
        if self.is_new and not self.required:
            return ABSENT
        if self.nullable:
            return None
        raise RefusedError("Choose one." if self.kind == "choice" else "Fill this in.")

    def _parse(self) -> Any:
        match self.kind:
            case "text":
                had_crlf = isinstance(self.original, str) and "\r\n" in self.original
                return self.text.replace("\n", "\r\n") if had_crlf else self.text
            case "integer" | "number":
                return self._number(self.text.strip())
            case "lines":
                return [line.strip() for line in self.text.split("\n") if line.strip()]
            case "choice" | "choices":
                offered = {str(position): choice for position, choice in enumerate(self.choices)}
                if not offered.keys() >= set(picked := self.text.split(",")):
                    raise RefusedError("Choose among what is offered.")
                return [offered[each] for each in picked] if self.kind == "choices" else offered[picked[0]]
            case _:
                return self._json()

    def _number(self, text: str) -> int | float:
        if _INTEGER.fullmatch(text) and not isinstance(self.original, float):
            return int(text)
        if self.kind == "integer":
            raise RefusedError("Give a whole number in digits alone, such as 1200.")
        if not DECIMAL_NUMBER.fullmatch(text):
            raise RefusedError("Give a number in digits, with a point for decimals, such as 1200.50.")
        with suppress(ArithmeticError):
            if Decimal(repr(number := float(text))) == Decimal(text):
                return number
        raise RefusedError("This number cannot be kept exactly. Give one with fewer digits.")

    def _json(self) -> Any:
        try:
            value = parse_json(self.text, "This is not valid JSON, at line")
        except RefusedError as error:
            if self.kind == "any" and not self.text.lstrip().startswith(("{", "[")):
                return self.text
            raise RefusedError(str(error).replace("line:", "line ", 1)) from None
        if isinstance(self.original, str | list | dict) and type(value) is not type(self.original):
            raise RefusedError(f"This must stay a JSON {_SCHEMA_TYPES[type(self.original)]}.")
        return value


def form_for(
    label: str, schema: dict[str, Any], value: Any = ABSENT, *, fixed: Collection[str] = (), whole: bool = False
) -> Field:
    """Return the form that edits a value, or without one gives a new value.

    The keys in `fixed` get no field, and keep their values. With `whole`, the form is one field of JSON.
    """
    root = Field("f", label, value, required=True)
    _Builder(schema, 0 if whole else _MAX_FIELDS, use_defaults=value is ABSENT).fill(root, schema, fixed)
    return root


class _Builder:
    """Chooses the kind of each field. What is too large, too deep or too unusual for a control is one field of JSON."""

    def __init__(self, root_schema: dict[str, Any], fields_left: int, *, use_defaults: bool) -> None:
        self._root_schema = root_schema
        self._fields_left = fields_left
        self._whole = fields_left == 0
        self._use_defaults = use_defaults

    def fill(self, target: Field, schema: Any, fixed: Collection[str] = ()) -> Field:
        schema, target.nullable = self._resolve(schema)
        target.help = str(schema.get("description", ""))
        if self._use_defaults:
            target.label = str(schema.get("title") or target.label.replace("_", " ").capitalize())
        shown = schema.get("default", ABSENT) if self._use_defaults else target.original
        if not self._whole:
            target.kind = self._kind(target, schema, shown, fixed)
        if not target.children:
            target.text = _text_of(target, shown)
        return target

    def _kind(self, target: Field, schema: dict[str, Any], shown: Any, fixed: Collection[str]) -> Kind:
        declared = schema.get("type", "object" if "properties" in schema else None)
        empty = shown is ABSENT or shown is None
        # The value's own type wins. JSON writes a round number as an integer, so there the schema knows better.
        actual = declared if empty or (type(shown) is int and declared == "number") else _SCHEMA_TYPES[type(shown)]
        choices = _choices(schema) or ([True, False] if actual == "boolean" else [])
        if choices and (empty or any(_same(shown, each) for each in choices)):
            target.choices = choices
            return "choice"
        if actual == "object":
            return "object" if self._add_properties(target, schema, fixed) else "json"
        if actual == "array":
            items = shown if isinstance(shown, list) else []
            return self._list_kind(target, self._resolve(schema.get("items"))[0], items)
        if isinstance(shown, str) and not _survives_a_browser(shown):
            return "json"
        return _PLAIN_KINDS.get(actual, "json") if isinstance(actual, str) else "json"

    def _add_properties(self, target: Field, schema: dict[str, Any], fixed: Collection[str]) -> bool:
        given = target.original if isinstance(target.original, dict) else {}
        properties = declared if isinstance(declared := schema.get("properties"), dict) else {}
        required = names if isinstance(names := schema.get("required"), list) else []
        keys = [key for key in given | properties if key not in fixed]
        if not self._has_room(target, len(keys)):
            return False
        for position, key in enumerate(keys):
            child = Field(f"{target.name}-{position}", key, given.get(key, ABSENT), key in required)
            target.children[key] = self.fill(child, properties.get(key))
        return True

    def _list_kind(self, target: Field, item_schema: dict[str, Any], items: list[Any]) -> Kind:
        choices = _choices(item_schema)
        if choices and all(any(_same(item, each) for each in choices) for item in items):
            target.choices = choices
            return "choices"
        if (items or item_schema.get("type") == "string") and all(map(_is_line, items)):
            return "lines"
        if target.is_new or not self._has_room(target, len(items)):
            return "json"
        for position, item in enumerate(items):
            child = Field(f"{target.name}-{position}", f"{target.label} {position + 1}", item, required=True)
            target.children[position] = self.fill(child, item_schema)
        return "list"

    def _has_room(self, target: Field, count: int) -> bool:
        if not 0 < count <= self._fields_left or target.name.count("-") >= _MAX_DEPTH:
            return False
        self._fields_left -= count
        return True

    def _resolve(self, schema: Any) -> tuple[dict[str, Any], bool]:
        """Return a schema with its local references followed and its choice of null removed, and whether it had one."""
        nullable, schema = False, dict(schema) if isinstance(schema, dict) else {}
        for _ in range(_MAX_REFERENCES):
            inner: Any = None
            if isinstance(reference := schema.pop("$ref", None), str) and reference.startswith("#"):
                inner = self._root_schema
                for key in reference.split("/")[1:]:
                    inner = inner.get(key) if isinstance(inner, dict) else None
            elif isinstance(options := schema.get("anyOf"), list) and len(options) == 2 and {"type": "null"} in options:
                inner, nullable = schema.pop("anyOf")[options[0] == {"type": "null"}], True
            if not isinstance(inner, dict):
                break
            schema = inner | schema
        if isinstance(types := schema.get("type"), list) and len(types) == 2 and "null" in types:
            schema["type"], nullable = types[types[0] == "null"], True
        return schema, nullable


def _choices(schema: dict[str, Any]) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def _text_of(target: Field, shown: Any) -> str:
    if shown is ABSENT:
        return ""
    if shown is None:
        return "null" if target.kind == "json" else ""
    match target.kind:
        case "text":
            return shown.replace("\r\n", "\n")
        case "lines":
            return "\n".join(shown)
        case "choice" | "choices":
            picked = shown if target.kind == "choices" else [shown]
            return ",".join(str(at) for at, each in enumerate(target.choices) if any(_same(each, x) for x in picked))
        case _:
            return as_json(shown)


def _same(one: Any, other: Any) -> bool:
    """Return whether two values have the same JSON. To Python, 1, 1.0 and true would be equal."""
    return one is other if ABSENT in (one, other) else json.dumps(one) == json.dumps(other)


def _survives_a_browser(text: str) -> bool:
    """Return whether a text box can show all of the text, and whether its line breaks are of one kind."""
    return not has_invisible(text) and text.count("\r\n") in (0, text.count("\n"))


def _is_line(item: Any) -> bool:
    return isinstance(item, str) and item == item.strip() != "" and "\n" not in item and not has_invisible(item)
