"""A request in the Chat Completions format."""

from typing import Any

from ...schemas.conversation import Attachment, Message, ToolCall
from ...schemas.tools import ToolSpec
from .dialects import Dialect
from .exchange import ModelRequest
from .fields import encoded, is_json_object, present
from .names import called_name, wire_call_id, wire_name
from .reply_schemas import closed
from .turns import audio_format, blocks_of, image_url, parameters_of

SIGNATURE = "thought_signature"
SIGNED_BY = "chainwright.signed_by"
"""Keys in `ToolCall.provider_meta`: Gemini's signature of its reasoning, and the one model that may get it back."""


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    effort = "none" if request.think == "off" else request.think
    body = present(
        model=request.model,
        messages=[_message(message, request.model, dialect) for message in request.messages],
        tools=[function_tool(tool) for tool in request.tools] or None,
        temperature=request.temperature,
        **{dialect.token_limit_field: request.max_tokens},
        reasoning_effort=effort and dialect.nearest_efforts.get(effort, effort),
        response_format={"type": "json_schema", "json_schema": named_schema(request.schema, dialect)}
        if request.schema
        else None,
        stream=True,
        stream_options={"include_usage": True},
    )
    return encoded(body)


def named_schema(schema: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    if not dialect.strict_schemas:
        return {"name": "result", "schema": schema}
    strict = closed(schema, all_required=True)
    return {"name": "result", "schema": strict or schema, "strict": strict is not None}


def function_tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": wire_name(tool.qualified), "description": tool.description, "parameters": parameters_of(tool)}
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
    if message.native:
        wire["reasoning_details"] = [block.fields for block in blocks_of(message) if block.kind == "reasoning"]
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
    images = [{"type": "image_url", "image_url": {"url": image_url(image)}} for image in message.images]
    return [*text, *images, *map(_audio, message.audio)]


def _audio(audio: Attachment) -> dict[str, Any]:
    return {"type": "input_audio", "input_audio": {"data": audio.data, "format": audio_format(audio)}}
