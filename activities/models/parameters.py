"""Tools' parameters under names that every provider accepts, such as for OpenAPI's `filter[status]` or `$top`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...schemas.plan import ToolSpec
from ...schemas.values import ToolCall
from .json_fields import as_object
from .protocols.messages import arguments_of
from .protocols.names import wire_parameter
from .types import ModelReply, ModelRequest


class ParameterNames:
    """Renames the parameters of the tools that a request offers, and names them back in the reply."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._renamed: dict[str, dict[str, str]] = {}
        for tool in tools:
            names = as_object(as_object(tool.parameters).get("properties"))
            if renamed := {name: wire for name in names if (wire := wire_parameter(name)) != name}:
                self._renamed[tool.qualified] = renamed

    def in_request(self, request: ModelRequest) -> ModelRequest:
        if not self._renamed:
            return request
        messages = [each.model_copy(update={"calls": self._calls(each.calls, _to_wire)}) for each in request.messages]
        return replace(request, tools=[self._tool(tool) for tool in request.tools], messages=messages)

    def in_reply(self, reply: ModelReply) -> ModelReply:
        return reply.model_copy(update={"calls": self._calls(reply.calls, _from_wire)})

    def _tool(self, tool: ToolSpec) -> ToolSpec:
        if not (names := self._renamed.get(tool.qualified)):
            return tool
        schema = dict(as_object(tool.parameters))
        schema["properties"] = {names.get(name, name): each for name, each in schema["properties"].items()}
        if isinstance(schema.get("required"), list):
            schema["required"] = [names.get(str(name), name) for name in schema["required"]]
        return tool.model_copy(update={"parameters": schema})

    def _calls(
        self, calls: Sequence[ToolCall], arguments: Callable[[ToolCall, Mapping[str, str]], str]
    ) -> tuple[ToolCall, ...]:
        def renamed(call: ToolCall) -> ToolCall:
            if not (names := self._renamed.get(call.function.name)):
                return call
            function = call.function.model_copy(update={"arguments": arguments(call, names)})
            return call.model_copy(update={"function": function})

        return tuple(map(renamed, calls))


def _to_wire(call: ToolCall, names: Mapping[str, str]) -> str:
    given = arguments_of(call)
    if names.keys().isdisjoint(given):
        return call.function.arguments
    return json.dumps({names.get(name, name): value for name, value in given.items()}, ensure_ascii=False)


def _from_wire(call: ToolCall, names: Mapping[str, str]) -> str:
    # Each name ends in a digest, so replacing it as text is safe, and leaves the values exactly as they were written.
    text = call.function.arguments
    for name, wire in names.items():
        text = text.replace(wire, json.dumps(name, ensure_ascii=False)[1:-1])
    return text
