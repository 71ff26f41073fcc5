"""Anthropic's Messages protocol."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....schemas.values import Attachment, Message
from ..capabilities import (
    ANTHROPIC_MEDIA,
    ANTHROPIC_MODELS,
    ModelProfile,
    ServerProfile,
    adapt_request,
    strict_schema,
    with_schema_in_prompt,
)
from ..json_fields import JsonObject, as_count, as_json_text, as_label, as_object, as_objects, as_text, without_none
from ..types import ModelRequest, UsageDetails
from .base import ReplyDecoder, ReplyPart, WireProtocol
from .messages import (
    alternating_turns,
    arguments_object,
    blocks_of,
    documents_of,
    image_type,
    parameters_schema,
    reject_audio,
    system_text,
)
from .names import wire_call_id, wire_call_name, wire_name

_VERSION = "2026-10-21"
_LAST_VERSION_WITH_TEMPERATURE = "2023-06-01"
_THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576}
_MIN_THINKING_BUDGET = 1024
FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}


def _headers(request: ModelRequest, server: ServerProfile) -> dict[str, str]:
    accepts_temperature = server.model_profile(request.model).temperature != "never"
    return {"anthropic-version": _LAST_VERSION_WITH_TEMPERATURE if accepts_temperature else _VERSION}


def _adapt(request: ModelRequest, server: ServerProfile) -> ModelRequest:
    """Also drop a thinking budget that cannot be used, and move a schema that cannot be strict into the prompt."""
    model = server.model_profile(request.model)
    if model.uses_budget and request.think not in (None, "off"):
        no_room = (request.max_tokens or model.max_tokens) <= _MIN_THINKING_BUDGET
        if no_room or _in_unsigned_tool_loop(request.messages):
            request = replace(request, think=None)
    if request.schema and strict_schema(request.schema) is None:
        request = with_schema_in_prompt(request)
    return adapt_request(request, server)


def _in_unsigned_tool_loop(messages: Sequence[Message]) -> bool:
    """Return whether the conversation is in a tool loop that started without thinking, which cannot start midway."""
    first = None
    for message in reversed(messages):
        if message.role == "user":
            break
        first = message if message.calls else first
    return first is not None and first.native is None


def encode_request(request: ModelRequest, server: ServerProfile) -> JsonObject:
    reject_audio(request.messages)
    model = server.model_profile(request.model)
    max_tokens = request.max_tokens or model.max_tokens
    output = without_none(
        effort=None if model.uses_budget or request.think == "off" else request.think,
        format={"type": "json_schema", "schema": strict_schema(request.schema)} if request.schema else None,
    )
    tools = [
        {"name": wire_name(tool.qualified), "description": tool.description, "input_schema": parameters_schema(tool)}
        for tool in request.tools
    ]
    turns = alternating_turns(request.messages, _encode_content)
    if server.should_cache(request):
        # Mark the last block, since not all gateways and clouds support the top-level `cache_control` field.
        _, last_turn = turns[-1]
        last_turn[-1]["cache_control"] = {"type": "ephemeral"}
    return without_none(
        model=request.model,
        max_tokens=max_tokens,
        system=system_text(request.messages) or None,
        messages=[{"role": "assistant" if is_assistant else "user", "content": parts} for is_assistant, parts in turns],
        tools=tools or None,
        temperature=request.temperature,
        thinking=_encode_thinking(request, model, max_tokens),
        output_config=output or None,
        stream=True,
    )


def _encode_thinking(request: ModelRequest, model: ModelProfile, max_tokens: int) -> JsonObject | None:
    if request.think is None:
        return None
    if request.think == "off":
        return {"type": model.thinking_off}
    if not model.uses_budget:
        return {"type": "adaptive", "display": "summarized"}
    # Thinking counts against max_tokens, and must leave room for the answer.
    budget = min(_THINKING_BUDGETS[request.think], max_tokens * 3 // 4)
    return {"type": "enabled", "budget_tokens": max(budget, _MIN_THINKING_BUDGET)}


def _encode_content(message: Message) -> list[JsonObject]:
    if message.role == "assistant":
        return _encode_assistant_content(message)
    content = [image_block(image) for image in message.images]
    for each in documents_of(message):
        source = {"type": "base64", "media_type": each.media_type, "data": each.data}
        content.append({"type": "document", "source": source, "title": each.name})
    # Anthropic rejects blank text.
    if message.content.strip():
        content.append({"type": "text", "text": message.content})
    if message.role != "tool":
        return content
    result = content if message.images or message.files else message.content
    return [{"type": "tool_result", "tool_use_id": wire_call_id(message.tool_call_id), "content": result}]


def image_block(image: Attachment) -> JsonObject:
    return {"type": "image", "source": {"type": "base64", "media_type": image_type(image), "data": image.data}}


def _encode_assistant_content(message: Message) -> list[JsonObject]:
    content = []
    for block in blocks_of(message):
        if call := block.call:
            name, arguments = wire_call_name(call.function.name), arguments_object(call)
            content.append({"type": "tool_use", "id": wire_call_id(call.id), "name": name, "input": arguments})
        elif block.kind == "reasoning":
            content.append(block.fields)
        elif block.text.strip():
            content.append({"type": "text", "text": block.text})
    # Anthropic rejects a turn that ends in thinking, which happens when the token limit cuts a reply off.
    while content and content[-1].get("type") not in ("text", "tool_use"):
        content.pop()
    return content


class AnthropicDecoder(ReplyDecoder):
    """Reads a stream of content blocks, or a single JSON message."""

    def setup(self) -> None:
        self._part_at: dict[int, ReplyPart] = {}
        self._usage_report: JsonObject = {}

    def read(self, chunk: JsonObject, raw: str) -> None:
        kind, index = chunk.get("type"), as_count(chunk.get("index"))
        if kind in ("message_start", "message"):
            self._read_message(as_object(chunk.get("message", chunk)))
            self.done = kind == "message"
        elif kind == "content_block_start":
            self._part_at.pop(index, None)
            if part := self._read_block(as_object(chunk.get("content_block"))):
                self._part_at[index] = part
        elif kind == "content_block_delta" and index in self._part_at:
            self._read_delta(self._part_at[index], as_object(chunk.get("delta")))
        elif kind == "message_delta":
            self._read_stop_reason(as_object(chunk.get("delta")).get("stop_reason"))
        elif kind == "message_stop":
            self.done = True

    def _read_message(self, message: JsonObject) -> None:
        self.has_completion = True
        self.identify(message.get("id"), message.get("model"))
        for block in as_objects(message.get("content")):
            self._read_block(block)
        self._read_stop_reason(message.get("stop_reason"))

    def _read_block(self, block: JsonObject) -> ReplyPart | None:
        kind = block.get("type")
        if kind == "text":
            part, text = ReplyPart("text"), as_text(block.get("text"))
        elif kind in ("thinking", "redacted_thinking"):
            part, text = ReplyPart("reasoning", fields=block), as_text(block.get("thinking"))
        elif kind == "tool_use":
            part = ReplyPart("call", call_id=as_text(block.get("id")), name=as_text(block.get("name")))
            text = as_json_text(block.get("input") or None)
        else:
            return None
        self.append(self.start_part(part), text)
        return part

    def _read_delta(self, part: ReplyPart, delta: JsonObject) -> None:
        if delta.get("type") == "signature_delta" and part.kind == "reasoning":
            signature = self.counted(as_text(delta.get("signature")))
            part.fields["signature"] = as_text(part.fields.get("signature")) + signature
        else:
            field = {"text": "text", "reasoning": "thinking", "call": "partial_json"}[part.kind]
            self.append(part, as_text(delta.get(field)))

    def _read_stop_reason(self, reason: Any) -> None:
        self.finish_reason = FINISH_REASONS.get(as_text(reason)) or as_label(reason) or self.finish_reason

    def read_usage(self, chunk: JsonObject) -> None:
        # The first event has the input tokens and the last has the output tokens, so the reports are merged.
        report = as_object(as_object(chunk.get("message", chunk)).get("usage"))
        self._usage_report |= {name: count for name, count in report.items() if count}
        record_anthropic_usage(self.usage, self._usage_report)
        output_details = as_object(self._usage_report.get("output_tokens_details"))
        self.usage.reasoning_tokens = as_count(output_details.get("thinking_tokens"))

    def final_parts(self) -> list[ReplyPart]:
        for part in self.parts:
            if part.fields.get("type") == "thinking":
                part.fields = {**part.fields, "thinking": part.text} if part.fields.get("signature") else {}
            # No deltas are sent for a call that has no arguments.
            if part.kind == "call" and not part.pieces:
                part.pieces.append("{}")
        return self.parts


def record_anthropic_usage(usage: UsageDetails, report: JsonObject) -> None:
    """Record a `usage` object, whose `input_tokens` leaves out those read from or written to the cache."""
    usage.cached_tokens = as_count(report.get("cache_read_input_tokens"))
    usage.cache_write_tokens = as_count(report.get("cache_creation_input_tokens"))
    input_tokens = as_count(report.get("input_tokens")) + usage.cached_tokens + usage.cache_write_tokens
    usage.count(input_tokens, as_count(report.get("output_tokens")))


ANTHROPIC = WireProtocol(
    name="anthropic",
    path="/messages",
    encode=encode_request,
    decoder=AnthropicDecoder,
    profile=ServerProfile(ANTHROPIC_MODELS),
    version="/v1",
    key_header="x-api-key",
    adapt=_adapt,
    headers=_headers,
    media=ANTHROPIC_MEDIA,
)
