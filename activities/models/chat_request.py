"""A request in the Chat Completions format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from ...schemas.conversation import Attachment, Message, ToolCall
from ...schemas.tools import ToolSpec
from .exchange import ModelRequest
from .names import called_name, wire_call_id, wire_name

PATH = "/chat/completions"

SIGNATURE = "thought_signature"
SIGNED_BY = "chainwright.signed_by"
"""Keys in `ToolCall.provider_meta`: Gemini's signature of its reasoning, and the one model that may get it back."""

# How the base64 of each format begins.
_IMAGE_TYPES = {"/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_AUDIO_FORMATS = {"mpeg": "mp3", "wave": "wav", "vnd.wave": "wav"}


@dataclass(frozen=True)
class Dialect:
    """Where servers of this format disagree."""

    token_limit_field: str = "max_tokens"
    nearest_efforts: Mapping[str, str] = field(default_factory=dict)
    """What to send for the reasoning efforts that the server refuses."""
    parses_arguments: bool = False
    """The server refuses a conversation in which an earlier call's arguments are not a JSON object."""
    stand_in_signature: str = ""
    """The server wants a signature on every turn with calls, and takes this for those of other models."""


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    effort = "none" if request.think == "off" else request.think
    optional = {
        "tools": [_tool(tool) for tool in request.tools] or None,
        "temperature": request.temperature,
        dialect.token_limit_field: request.max_tokens,
        "reasoning_effort": effort and dialect.nearest_efforts.get(effort, effort),
        "response_format": request.schema
        and {"type": "json_schema", "json_schema": {"name": "result", "schema": request.schema}},
    }
    body = {
        "model": request.model,
        "messages": [_message(message, request.model, dialect) for message in request.messages],
        **{name: value for name, value in optional.items() if value is not None},
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:
        return valid_unicode(json.dumps(body, ensure_ascii=False)).encode()


def valid_unicode(text: str) -> str:
    """Join the halves of surrogate pairs, and replace a half that is alone."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_json_object(text: str) -> bool:
    try:
        return text.rstrip().endswith("}") and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {
        "name": wire_name(tool.qualified),
        "description": tool.description,
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def _message(message: Message, model: str, dialect: Dialect) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": _content(message)}
    if message.role == "tool":
        wire["tool_call_id"] = wire_call_id(message.tool_call_id)
    elif message.role == "assistant" and message.calls:
        wire["content"] = wire["content"] or None
        wire["tool_calls"] = [
            _call(call, model, dialect, first=position == 0) for position, call in enumerate(message.calls)
        ]
    return wire


def _call(call: ToolCall, model: str, dialect: Dialect, *, first: bool) -> dict[str, Any]:
    arguments = call.function.arguments
    if dialect.parses_arguments and not is_json_object(arguments):
        arguments = "{}"
    function = {"name": called_name(call.function.name), "arguments": arguments}
    wire = {"id": wire_call_id(call.id), "type": "function", "function": function}
    own = call.provider_meta.get(SIGNATURE) if call.provider_meta.get(SIGNED_BY) == model else None
    if signature := own or (first and dialect.stand_in_signature):
        wire["extra_content"] = {"google": {"thought_signature": signature}}
    return wire


def _content(message: Message) -> str | list[dict[str, Any]]:
    if not message.images and not message.audio:
        return message.content
    text = [{"type": "text", "text": message.content}] if message.content else []
    return [*text, *map(_image, message.images), *map(_audio, message.audio)]


def _image(image: Attachment) -> dict[str, Any]:
    seen = (mime_type for start, mime_type in _IMAGE_TYPES.items() if image.data.startswith(start))
    mime_type = image.mime_type or next(seen, "image/png")
    return {"type": "image_url", "image_url": {"url": f"data:{mime_type};base64,{image.data}"}}


def _audio(audio: Attachment) -> dict[str, Any]:
    subtype = audio.mime_type.partition(";")[0].rpartition("/")[2].strip().lower().removeprefix("x-")
    audio_format = _AUDIO_FORMATS.get(subtype, subtype) or ("wav" if audio.data.startswith("UklGR") else "mp3")
    return {"type": "input_audio", "input_audio": {"data": audio.data, "format": audio_format}}
