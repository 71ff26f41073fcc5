"""Encodes a call's arguments as an HTTP request.

A model may choose the arguments, so a value is rejected if it could spill into another parameter or change the path.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from ....runtime.variables import is_valid_header
from ..errors import ToolError, suggest
from .operations import PLACEHOLDER, Operation, RequestBody, RequestParameter, is_form, is_json

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
_MAX_ERRORS_SHOWN = 5

_Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class EncodedRequest:
    """The parts of a request that come from a call's arguments."""

    path: str
    """The path, already percent-encoded."""
    query: _Pairs
    headers: dict[str, str]
    content: bytes | None


def encode_request(
    operation: Operation, arguments: dict[str, Any], fixed: frozenset[str] = frozenset()
) -> EncodedRequest:
    """Encode the arguments, or raise `ToolError`. `fixed` names the query parameters that the settings supply."""
    _check_arguments(operation, arguments)
    given = [(each, arguments[each.argument]) for each in operation.parameters if each.argument in arguments]
    present = [(each, value) for each, value in given if value is not None]
    segments = {each.name: _path_segment(each, value) for each, value in present if each.location == "path"}
    headers = {each.name: _header_value(each, value) for each, value in present if each.location == "header"}
    query = _query_pairs(operation, "query", present, fixed)
    content = None
    if operation.body and (content := _encode_body(operation, operation.body, arguments)) is not None:
        headers["Content-Type"] = operation.body.media_type
    # Some documents tell two operations on one path apart by a fragment.
    path = PLACEHOLDER.sub(lambda match: segments[match[1]], operation.path.partition("#")[0])
    return EncodedRequest(path, query, headers, content)


def _check_arguments(operation: Operation, arguments: dict[str, Any]) -> None:
    """Reject a call that lacks a required argument, or has one that the request cannot carry."""
    known, body = (operation.spec.parameters or {})["properties"], operation.body
    needed = [each.argument for each in operation.parameters if each.required]
    problems = [f"{name} is required" for name in needed if arguments.get(name) is None]
    if body and body.argument and body.required and body.argument not in arguments:
        problems.append(f"{body.argument} is required")
    for name in (name for name in arguments if name not in known):
        if name in operation.reserved:
            problems.append(f"{name} cannot be set by a call")
        elif not (body and body.is_open):
            problems.append(f"{name[:80]} is not a parameter ({suggest(name[:80], known, 'the tool has none')})")
        if len(problems) > _MAX_ERRORS_SHOWN:
            break
    if problems:
        raise ToolError(f"invalid arguments: {'; '.join(problems)}")


def _invalid(parameter: RequestParameter, problem: str) -> ToolError:
    return ToolError(f"invalid arguments: {parameter.argument} {problem}")


def _path_segment(parameter: RequestParameter, value: Any) -> str:
    text = _serialize(parameter, value)
    # Encoding is not enough: clients and proxies resolve dots, and some servers decode a slash before they route.
    if not text.strip("/\\") or {".", ".."} & {*re.split(r"[/\\;]", text)}:
        raise _invalid(parameter, 'is part of the path, and cannot be empty, "." or ".."')
    return quote(text, safe=",=" if isinstance(value, list | dict) else "")


def _header_value(parameter: RequestParameter, value: Any) -> str:
    if not is_valid_header(parameter.name, text := _serialize(parameter, value)):
        raise _invalid(parameter, "is a header, and takes printable ASCII on one line")
    return text.strip()


def _serialize(parameter: RequestParameter, value: Any) -> str:
    """Serialize a value as one string, in the parameter's style."""
    if parameter.style == "json":
        return _json(value)
    if not isinstance(value, list | dict):
        return _scalar(value)
    delimiter = _DELIMITERS.get(parameter.style, ",")
    if isinstance(value, list):
        items = [*map(_scalar, value)]
    elif not parameter.explode:
        items = [_scalar(each) for member in _non_null_items(value) for each in member]
    elif any("=" in key for key in value):
        raise _invalid(parameter, 'cannot have "=" in a key')
    else:
        items = [f"{key}={_scalar(item)}" for key, item in _non_null_items(value)]
    if any(delimiter in item for item in items):
        raise _invalid(parameter, f'is sent with "{delimiter}" between its items, so none of them can hold one')
    return delimiter.join(items)


def _query_pairs(
    operation: Operation, location: str, given: list[tuple[RequestParameter, Any]], fixed: frozenset[str]
) -> _Pairs:
    """Encode a query or a form. An object's keys become names there, and must not collide with another parameter."""
    owners = dict.fromkeys(fixed, "") | {p.name: p.argument for p in operation.parameters if p.location == location}
    pairs: _Pairs = []
    for parameter, value in given:
        if parameter.location == location and value is not None:
            if not (encoded := _parameter_pairs(parameter, value)):
                raise _empty_error(parameter)
            for name, _ in encoded:
                if owners.setdefault(name, parameter.argument) != parameter.argument:
                    raise _invalid(parameter, f"cannot have the key {name}")
            pairs += encoded
    return pairs


def _parameter_pairs(parameter: RequestParameter, value: Any) -> _Pairs:
    name = parameter.name
    # A form field without a declared style is written with brackets, which most frameworks understand.
    if parameter.style in ("deepObject", ""):
        if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
            name += "[]" if parameter.style and not name.endswith("[]") else ""
            return [(name, _scalar(item)) for item in value]
        return [*_deep_object_pairs(parameter, name, value)]
    if parameter.style == "json" or not parameter.explode:
        return [(name, _serialize(parameter, value))]
    if isinstance(value, dict) and parameter.keys is not None:
        if parameter.keys and (unknown := sorted(value.keys() - parameter.keys)):
            raise _invalid(parameter, f"has no key {unknown[0]}")
        return [(key, _scalar(each)) for key, item in _non_null_items(value) for each in _items(parameter, item)]
    return [(name, _scalar(item)) for item in _items(parameter, value)]


def _deep_object_pairs(parameter: RequestParameter, name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        yield name, _scalar(value)
        return
    if not value:
        raise _empty_error(parameter)
    for key, item in _non_null_items(value) if isinstance(value, dict) else enumerate(value):
        if key == "" or {*str(key)} & {*"[]"}:
            raise _invalid(parameter, "cannot have a key that is empty or holds a square bracket")
        yield from _deep_object_pairs(parameter, f"{name}[{key}]", item)


def _items(parameter: RequestParameter, value: Any) -> list[Any]:
    if value == []:
        raise _empty_error(parameter)
    return value if isinstance(value, list) else [value]


def _non_null_items(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """Drop null members, which only JSON can express."""
    return [(key, item) for key, item in value.items() if item is not None]


def _empty_error(parameter: RequestParameter) -> ToolError:
    # Silently omitting it would turn a filter that matches nothing into one that matches everything.
    return _invalid(parameter, "is or holds an empty list or object, which the request cannot express; leave that out")


def _encode_body(operation: Operation, body: RequestBody, arguments: dict[str, Any]) -> bytes | None:
    if body.argument is None:
        fields = _body_fields(operation, arguments)
        if not (fields or body.required):
            return None
        data = {each.name: value for each, value in fields}
    elif body.argument in arguments:
        data = arguments[body.argument]
        fields = [(_additional_property(name), value) for name, value in data.items()] if isinstance(data, dict) else []
    else:
        return None
    if is_form(body.media_type) and isinstance(data, dict):
        return urlencode(_query_pairs(operation, "body", fields, frozenset())).encode()
    return (_json(data) if is_json(body.media_type) else _scalar(data)).encode()


def _body_fields(operation: Operation, arguments: dict[str, Any]) -> list[tuple[RequestParameter, Any]]:
    """Return the properties of the body, in the caller's order."""
    declared = {each.argument: each for each in operation.parameters}
    given = [(declared.get(name) or _additional_property(name), value) for name, value in arguments.items()]
    given += [(p, arguments[p.fallback]) for p in operation.parameters if p.fallback and p.argument not in arguments]
    return [(each, value) for each, value in given if each.location == "body"]


def _additional_property(name: str) -> RequestParameter:
    return RequestParameter(name, name, "body")


def _scalar(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
