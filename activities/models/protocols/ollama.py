"""Ollama's own format. Unlike its compatible one, it can be told never to cut a prompt."""

from typing import Any

from ....schemas.values import Message
from ..capabilities import Dialect
from ..json_fields import as_arguments, as_count, as_label, as_object, as_objects, as_text, encoded, present
from ..types import ModelRequest
from .base import Decoder, Part
from .messages import arguments_of, normalize_order, refuse_audio
from .names import wire_call_id, wire_call_name
from .openai_chat import function_tool

# Few and far apart, since Ollama loads the model again for each change of window.
_WINDOWS = (8192, 16_384, 32_768, 65_536, 131_072)
_BYTES_PER_TOKEN = 3
_TOKENS_PER_IMAGE = 2048
_USUAL_REPLY_TOKENS = 6144

_Objects = list[dict[str, Any]]


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    refuse_audio(request.messages)
    messages, tools = _prompt(request)
    window = dialect.context_window or _window(request, messages, tools)
    by_level = "off" not in dialect.traits(request.model).levels
    body = present(
        model=request.model,
        messages=messages,
        tools=tools or None,
        format=request.schema or None,
        think=request.think and (request.think if by_level else request.think != "off"),
        options=present(temperature=request.temperature, num_predict=request.max_tokens, num_ctx=window),
        truncate=False,
        shift=False,
        stream=True,
    )
    return encoded(body)


def wider_window(request: ModelRequest, refused: int | None) -> int | None:
    """The next to try for a prompt that did not fit. In a table of figures, each byte can be a token."""
    messages, tools = _prompt(request)
    refused, most = refused or _window(request, messages, tools), _window(request, messages, tools, bytes_per_token=1)
    return next((window for window in _WINDOWS if refused < window <= most), None)


def _prompt(request: ModelRequest) -> tuple[_Objects, _Objects]:
    names: dict[str, str] = {}
    messages = [_message(message, names) for message in normalize_order(request.messages)]
    return messages, [function_tool(tool) for tool in request.tools]


def _window(request: ModelRequest, messages: _Objects, tools: _Objects, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    """One that holds the prompt and the reply. Ollama lowers it to the longest that the model was trained for."""
    text = encoded({"messages": [{**message, "images": None} for message in messages], "tools": tools})
    images = sum(len(message.images) for message in request.messages)
    needed = len(text) // bytes_per_token + images * _TOKENS_PER_IMAGE + (request.max_tokens or _USUAL_REPLY_TOKENS)
    return next((window for window in _WINDOWS if window >= needed), _WINDOWS[-1])


def _message(message: Message, names: dict[str, str]) -> dict[str, Any]:
    """`names` gathers the name of each call, for its result."""
    names |= {call.id: wire_call_name(call.function.name) for call in message.calls}
    calls = [
        {"id": wire_call_id(call.id), "function": {"name": names[call.id], "arguments": arguments_of(call)}}
        for call in message.calls
    ]
    is_result = message.role == "tool"
    return present(
        role=message.role,
        content=message.content,
        images=[image.data for image in message.images] or None,
        tool_calls=calls or None,
        tool_name=names.get(message.tool_call_id) if is_result else None,
        tool_call_id=wire_call_id(message.tool_call_id) if is_result else None,
    )


class ReplyDecoder(Decoder):
    IN_LINES = True

    def _read(self, chunk: dict[str, Any], text: str) -> None:
        self._name(None, chunk.get("model"))
        message = as_object(chunk.get("message"))
        if thought := as_text(message.get("thinking")):
            self._add(self._latest("reasoning"), thought)
        if said := as_text(message.get("content")):
            self._add(self._latest("text"), said)
        for call in as_objects(message.get("tool_calls")):
            function = as_object(call.get("function"))
            part = self._begin(Part("call", call_id=as_text(call.get("id")), name=as_text(function.get("name"))))
            self._add(part, as_arguments(function.get("arguments") or {}))
        if chunk.get("done") is True:
            self.done = self._has_completion = True
            reason = as_label(chunk.get("done_reason"))
            self._stop(None if reason == "stop" else reason)

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        self.metering.count(as_count(chunk.get("prompt_eval_count")), as_count(chunk.get("eval_count")))
