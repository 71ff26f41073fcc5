"""Converts tool names, parameter names and call ids to forms that every provider accepts."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ....schemas.plan import ToolSpec
from ....schemas.values import ToolCall
from ..json_fields import as_object
from ..types import ModelReply, ModelRequest
from .messages import arguments_object

_MAX_NAME_CHARS = 64
_VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_VALID_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_VALID_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_INVALID_CHAR = re.compile(r"[^A-Za-z0-9_-]")
# No underscore is doubled or at an edge, so in a wire name `__` can only be a dot and `___` only precedes a digest.
_UNAMBIGUOUS_NAME = re.compile(r"[A-Za-z](?:[._]?[A-Za-z0-9-])*")


def wire_name(qualified: str) -> str:
    """Return `crm__find` for `crm.find`. A name that would be invalid or ambiguous also gets a digest."""
    readable = qualified.replace(".", "__")
    if len(readable) <= _MAX_NAME_CHARS and _UNAMBIGUOUS_NAME.fullmatch(qualified):
        return readable
    return _with_digest(readable, qualified)


def wire_call_name(name: str) -> str:
    """Return the name to send for an earlier call. One that matched no tool stays as the model wrote it, if valid."""
    return name if _VALID_NAME.fullmatch(name) else wire_name(name)


def wire_parameter(name: str) -> str:
    # Anthropic rejects the whole request if one parameter of one tool has an invalid name.
    return name if _VALID_PARAMETER.fullmatch(name) else _with_digest(name, name)


def wire_call_id(call_id: str) -> str:
    return call_id if _VALID_CALL_ID.fullmatch(call_id) else make_call_id(call_id)


def make_call_id(seed: str) -> str:
    return "call_" + _digest(seed, 24)


def _with_digest(readable: str, original: str) -> str:
    suffix = "___" + _digest(original, 12)
    stem = _INVALID_CHAR.sub("_", readable[:_MAX_NAME_CHARS])
    if not stem[:1].isalpha():
        stem = "_" + stem
    return stem[: _MAX_NAME_CHARS - len(suffix)] + suffix


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:length]


class ParameterRenamer:
    """Renames tool parameters such as OpenAPI's `filter[status]` in a request, and restores them in the reply."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._wire_names: dict[str, dict[str, str]] = {}
        for tool in tools:
            names = as_object(as_object(tool.parameters).get("properties"))
            if renamed := {name: wire for name in names if (wire := wire_parameter(name)) != name}:
                self._wire_names[tool.qualified] = renamed

    def to_wire(self, request: ModelRequest) -> ModelRequest:
        if not self._wire_names:
            return request
        messages = [each.replace(calls=self._rename_calls(each.calls, _wire_arguments)) for each in request.messages]
        return replace(request, tools=[self._rename_tool(tool) for tool in request.tools], messages=messages)

    def from_wire(self, reply: ModelReply) -> ModelReply:
        return reply.replace(calls=self._rename_calls(reply.calls, _original_arguments))

    def _rename_tool(self, tool: ToolSpec) -> ToolSpec:
        if not (names := self._wire_names.get(tool.qualified)):
            return tool
        schema = dict(as_object(tool.parameters))
        schema["properties"] = {names.get(name, name): each for name, each in schema["properties"].items()}
        if isinstance(schema.get("required"), list):
            schema["required"] = [names.get(str(name), name) for name in schema["required"]]
        return tool.replace(parameters=schema)

    def _rename_calls(
        self, calls: Sequence[ToolCall], convert: Callable[[ToolCall, Mapping[str, str]], str]
    ) -> tuple[ToolCall, ...]:
        def rename(call: ToolCall) -> ToolCall:
            names = self._wire_names.get(call.function.name)
            return call.replace(function=call.function.replace(arguments=convert(call, names))) if names else call

        return tuple(map(rename, calls))


def _wire_arguments(call: ToolCall, names: Mapping[str, str]) -> str:
    arguments = arguments_object(call)
    if names.keys().isdisjoint(arguments):
        return call.function.arguments
    return json.dumps({names.get(name, name): value for name, value in arguments.items()}, ensure_ascii=False)


def _original_arguments(call: ToolCall, names: Mapping[str, str]) -> str:
    # Each wire name ends in a digest, so replacing it as text is safe. It also leaves the values exactly as written.
    text = call.function.arguments
    for name, wire in names.items():
        text = text.replace(wire, json.dumps(name, ensure_ascii=False)[1:-1])
    return text
