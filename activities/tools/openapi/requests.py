"""A call's arguments as an HTTP request. Whatever they hold, each stays in its own place."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from ....runtime.variables import is_valid_header
from ..errors import ToolError, suggest
from .operations import PLACEHOLDER, Body, Operation, Parameter, is_form, is_json

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
_PROBLEMS_SHOWN = 5

Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Request:
    path: str
    """Percent-encoded."""
    query: Pairs
    headers: dict[str, str]
    content: bytes | None


def request_for(operation: Operation, arguments: dict[str, Any], reserved: frozenset[str] = frozenset()) -> Request:
    """`reserved` are the names in the query that the settings fix. Raises `ToolError`."""
    _check(operation, arguments)
    given = [(each, arguments[each.argument]) for each in operation.parameters if each.argument in arguments]
    outside = [(each, value) for each, value in given if value is not None]
    segments = {each.name: _segment(each, value) for each, value in outside if each.place == "path"}
    headers = {each.name: _header(each, value) for each, value in outside if each.place == "header"}
    query = _pairs(operation, "query", outside, reserved)
    content = None
    if operation.body and (content := _content(operation, operation.body, arguments)) is not None:
        headers["Content-Type"] = operation.body.media_type
    # Some documents tell two operations on one path apart by a fragment.
    path = PLACEHOLDER.sub(lambda found: segments[found[1]], operation.path.partition("#")[0])
    return Request(path, query, headers, content)


def _check(operation: Operation, arguments: dict[str, Any]) -> None:
    """Refuse a call that lacks an argument, or has one for which the request has no place."""
    known, body = (operation.spec.parameters or {})["properties"], operation.body
    needed = [each.argument for each in operation.parameters if each.required]
    problems = [f"{name} is required" for name in needed if arguments.get(name) is None]
    if body and body.argument and body.required and body.argument not in arguments:
        problems.append(f"{body.argument} is required")
    for name in (name for name in arguments if name not in known):
        if name in operation.withheld:
            problems.append(f"{name} cannot be set by a call")
        elif not (body and body.is_open):
            problems.append(f"{name[:80]} is not a parameter ({suggest(name[:80], known, 'the tool has none')})")
        if len(problems) > _PROBLEMS_SHOWN:
            break
    if problems:
        raise ToolError(f"invalid arguments: {'; '.join(problems)}")


def _refusal(parameter: Parameter, problem: str) -> ToolError:
    return ToolError(f"invalid arguments: {parameter.argument} {problem}")


def _segment(parameter: Parameter, value: Any) -> str:
    text = _joined(parameter, value)
    # Encoding is not enough: clients and proxies resolve dots, and some servers decode a slash before they route.
    if not text.strip("/\\") or {".", ".."} & {*re.split(r"[/\\;]", text)}:
        raise _refusal(parameter, 'is part of the path, and cannot be empty, "." or ".."')
    return quote(text, safe=",=" if isinstance(value, list | dict) else "")


def _header(parameter: Parameter, value: Any) -> str:
    if not is_valid_header(parameter.name, text := _joined(parameter, value)):
        raise _refusal(parameter, "is a header, and takes printable ASCII on one line")
    return text.strip()


def _joined(parameter: Parameter, value: Any) -> str:
    """The value as one text."""
    if parameter.style == "json":
        return _json(value)
    if not isinstance(value, list | dict):
        return _scalar(value)
    delimiter = _DELIMITERS.get(parameter.style, ",")
    if isinstance(value, list):
        items = [*map(_scalar, value)]
    elif not parameter.explode:
        items = [_scalar(each) for member in _members(value) for each in member]
    elif any("=" in key for key in value):
        raise _refusal(parameter, 'cannot have "=" in a key')
    else:
        items = [f"{key}={_scalar(item)}" for key, item in _members(value)]
    if any(delimiter in item for item in items):
        raise _refusal(parameter, f'is sent with "{delimiter}" between its items, so none of them can hold one')
    return delimiter.join(items)


def _pairs(operation: Operation, place: str, given: list[tuple[Parameter, Any]], reserved: frozenset[str]) -> Pairs:
    """The query, or a form. The keys of an object become names there, and must not pass for another parameter."""
    owners = dict.fromkeys(reserved, "") | {p.name: p.argument for p in operation.parameters if p.place == place}
    pairs: Pairs = []
    for parameter, value in given:
        if parameter.place == place and value is not None:
            if not (own := _encoded(parameter, value)):
                raise _empty(parameter)
            for name, _ in own:
                if owners.setdefault(name, parameter.argument) != parameter.argument:
                    raise _refusal(parameter, f"cannot have the key {name}")
            pairs += own
    return pairs


def _encoded(parameter: Parameter, value: Any) -> Pairs:
    name = parameter.name
    # A field of a form that the document gives no style is written as most frameworks read it.
    if parameter.style in ("deepObject", ""):
        if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
            name += "[]" if parameter.style and not name.endswith("[]") else ""
            return [(name, _scalar(item)) for item in value]
        return [*_bracketed(parameter, name, value)]
    if parameter.style == "json" or not parameter.explode:
        return [(name, _joined(parameter, value))]
    if isinstance(value, dict) and parameter.keys is not None:
        if parameter.keys and (foreign := sorted(value.keys() - parameter.keys)):
            raise _refusal(parameter, f"has no key {foreign[0]}")
        return [(key, _scalar(each)) for key, item in _members(value) for each in _items(parameter, item)]
    return [(name, _scalar(item)) for item in _items(parameter, value)]


def _bracketed(parameter: Parameter, name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        yield name, _scalar(value)
        return
    if not value:
        raise _empty(parameter)
    for key, item in _members(value) if isinstance(value, dict) else enumerate(value):
        if key == "" or {*str(key)} & {*"[]"}:
            raise _refusal(parameter, "cannot have a key that is empty or holds a square bracket")
        yield from _bracketed(parameter, f"{name}[{key}]", item)


def _items(parameter: Parameter, value: Any) -> list[Any]:
    if value == []:
        raise _empty(parameter)
    return value if isinstance(value, list) else [value]


def _members(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """Only JSON can say null. Elsewhere it means that the member is left out."""
    return [(key, item) for key, item in value.items() if item is not None]


def _empty(parameter: Parameter) -> ToolError:
    # Left out, a filter that matches nothing would match everything.
    return _refusal(parameter, "is or holds an empty list or object, which the request cannot express; leave that out")


def _content(operation: Operation, body: Body, arguments: dict[str, Any]) -> bytes | None:
    if body.argument is None:
        fields = _fields(operation, arguments)
        if not (fields or body.required):
            return None
        data = {each.name: value for each, value in fields}
    elif body.argument in arguments:
        data = arguments[body.argument]
        fields = [(_further(name), value) for name, value in data.items()] if isinstance(data, dict) else []
    else:
        return None
    if is_form(body.media_type) and isinstance(data, dict):
        return urlencode(_pairs(operation, "body", fields, frozenset())).encode()
    return (_json(data) if is_json(body.media_type) else _scalar(data)).encode()


def _fields(operation: Operation, arguments: dict[str, Any]) -> list[tuple[Parameter, Any]]:
    """The properties of the body, in the caller's order."""
    declared = {each.argument: each for each in operation.parameters}
    given = [(declared.get(name) or _further(name), value) for name, value in arguments.items()]
    given += [(p, arguments[p.fallback]) for p in operation.parameters if p.fallback and p.argument not in arguments]
    return [(each, value) for each, value in given if each.place == "body"]


def _further(name: str) -> Parameter:
    return Parameter(name, name, "body")


def _scalar(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
