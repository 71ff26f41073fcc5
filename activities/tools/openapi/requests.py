"""A call's arguments as an HTTP request. Whatever they hold, each stays in its own place."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from ....runtime.variables import is_header
from ..errors import ToolError
from .operations import FORM, PLACEHOLDER, Body, Operation, Parameter, is_json

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}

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
    given = [(each, arguments[each.name]) for each in operation.parameters if arguments.get(each.name) is not None]
    segments = {each.name: _segment(each, value) for each, value in given if each.place == "path"}
    headers = {each.name: _header(each, value) for each, value in given if each.place == "header"}
    # The keys of an object become names in the query, and must not pass for another parameter.
    taken = reserved | {each.name for each in operation.parameters if each.place == "query"}
    pairs = [(each, pair) for each, value in given if each.place == "query" for pair in _query(each, value)]
    if stolen := [(each.name, name) for each, (name, _) in pairs if name != each.name and name in taken]:
        raise ToolError(f"invalid arguments: {stolen[0][0]} cannot have the key {stolen[0][1]}")
    content = None
    if operation.body and (content := _content(operation, operation.body, arguments)) is not None:
        headers["Content-Type"] = operation.body.media_type
    # Some documents tell two operations on one path apart by a fragment.
    path = PLACEHOLDER.sub(lambda found: segments[found[1]], operation.path.partition("#")[0])
    return Request(path, [pair for _, pair in pairs], headers, content)


def _check(operation: Operation, arguments: dict[str, Any]) -> None:
    known = (operation.spec.parameters or {})["properties"]
    problems = [f"{p.name} is required" for p in operation.parameters if p.required and arguments.get(p.name) is None]
    body = operation.body
    if body and body.argument and body.required and body.argument not in arguments:
        problems.append(f"{body.argument} is required")
    if body is None or body.argument:
        # A task's input often has keys that are meant for no parameter. But a filter that is dropped for a slip of
        # spelling would widen the call.
        unused = {name.casefold(): name for name in known if name not in arguments}
        for name in arguments.keys() - known.keys():
            if near := difflib.get_close_matches(name.casefold()[:200], unused, 1, 0.85):
                problems.append(f'{name} is not a parameter (did you mean "{unused[near[0]]}"?)')
    if problems:
        raise ToolError(f"invalid arguments: {'; '.join(problems)}")


def _segment(parameter: Parameter, value: Any) -> str:
    text = _simple(parameter, value)
    # Encoding is not enough: clients and proxies resolve dots, and some servers decode a slash before they route.
    if not text.strip("/\\") or {".", ".."} & {*re.split(r"[/\\;]", text)}:
        raise ToolError(f'invalid arguments: {parameter.name} is part of the path, and cannot be empty, "." or ".."')
    return quote(text, safe="," if isinstance(value, list | dict) else "")


def _header(parameter: Parameter, value: Any) -> str:
    if not is_header(parameter.name, text := _simple(parameter, value)):
        raise ToolError(f"invalid arguments: {parameter.name} is a header, and takes printable ASCII on one line")
    return text.strip()


def _simple(parameter: Parameter, value: Any, delimiter: str = ",") -> str:
    if parameter.style == "json":
        return _json(value)
    if isinstance(value, dict):
        between = "=" if parameter.explode else delimiter
        return delimiter.join(f"{key}{between}{_scalar(item)}" for key, item in value.items())
    return delimiter.join(map(_scalar, value)) if isinstance(value, list) else _scalar(value)


def _query(parameter: Parameter, value: Any) -> Pairs:
    if parameter.style == "deepObject":
        return [*_bracketed(parameter.name, value)]
    if parameter.style != "json" and parameter.explode:
        if isinstance(value, list):
            return [(parameter.name, _scalar(item)) for item in value]
        if isinstance(value, dict) and parameter.keys is not None:
            if parameter.keys and (foreign := sorted(value.keys() - parameter.keys)):
                raise ToolError(f"invalid arguments: {parameter.name} has no key {foreign[0]}")
            return [(key, _scalar(item)) for key, item in value.items()]
        return [(parameter.name, _scalar(value))]
    return [(parameter.name, _simple(parameter, value, _DELIMITERS.get(parameter.style, ",")))]


def _bracketed(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _bracketed(f"{name}[{key}]", item)
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _bracketed(f"{name}[{number}]" if isinstance(item, dict | list) or "[" in name else name, item)
    elif value is not None:
        yield name, _scalar(value)


def _content(operation: Operation, body: Body, arguments: dict[str, Any]) -> bytes | None:
    if body.argument:
        if body.argument not in arguments:
            return None
        data = arguments[body.argument]
    else:
        taken = {each.name for each in operation.parameters} - body.properties
        data = {name: value for name, value in arguments.items() if name not in taken}
    if is_json(body.media_type):
        return _json(data).encode()
    if body.media_type.startswith(FORM) and isinstance(data, dict):
        return urlencode([pair for name, value in data.items() for pair in _bracketed(name, value)]).encode()
    return _scalar(data).encode()


def _scalar(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
