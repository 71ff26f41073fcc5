"""A request in the Chat Completions format."""

from typing import Any

from ...schemas.plan import ToolSpec
from ...schemas.values import Attachment, Message, ToolCall
from .dialects import Dialect
from .exchange import ModelRequest
from .fields import encoded, present
from .names import called_name, wire_call_id, wire_name
from .reply_schemas import closed
from .turns import audio_format, blocks_of, image_url, in_usual_order, parameters_of, valid_arguments

SIGNATURE = "thought_signature"
SIGNED_BY = "chainwright.signed_by"
"""Keys in `ToolCall.provider_meta`: Gemini's signature of its reasoning, and the one model that may get it back."""
REASONING_CONTENT = {"type": "reasoning.content"}
"""The native block of a reply whose `thinking` came as `reasoning_content`, and goes back to its model as that."""


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    effort = "none" if request.think == "off" else request.think
    messages = [_message(message, request.model, dialect) for message in in_usual_order(request.messages)]
    if dialect.caches(request) and "claude" in request.model.lower():
        _cache_up_to(messages[-1])
    body = present(
        model=request.model,
        messages=messages,
        tools=[function_tool(tool) for tool in request.tools] or None,
        temperature=request.temperature,
        **{dialect.token_limit_field: request.max_tokens},
        reasoning_effort=effort and dialect.nearest_efforts.get(effort, effort),
        response_format={"type": "json_schema", "json_schema": named_schema(request.schema, dialect)}
        if request.schema
        else None,
        stream=True,
        stream_options={"include_usage": True} if dialect.takes_stream_options else None,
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
    reasoning = [block.fields for block in blocks_of(message) if block.kind == "reasoning"] if message.native else []
    if details := [fields for fields in reasoning if fields != REASONING_CONTENT]:
        wire["reasoning_details"] = details
    if REASONING_CONTENT in reasoning:
        wire["reasoning_content"] = message.thinking
    elif dialect.wants_reasoning and message.role == "assistant":
        wire["reasoning_content"] = ""
    return wire


def _cache_up_to(message: dict[str, Any]) -> None:
    """Gateways pass this mark on to Claude, which caches nothing without it."""
    if content := message["content"]:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = [*parts[:-1], {**parts[-1], "cache_control": {"type": "ephemeral"}}]


def _call(call: ToolCall, model: str, dialect: Dialect, *, first: bool) -> dict[str, Any]:
    arguments = valid_arguments(call) if dialect.parses_arguments else call.function.arguments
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
