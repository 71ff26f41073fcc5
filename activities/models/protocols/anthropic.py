"""Anthropic's Messages format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....schemas.values import Message
from ..capabilities import Dialect, Traits
from ..json_fields import as_arguments, as_count, as_label, as_object, as_objects, as_text, encoded, present
from ..reply_schemas import asked_in_words, strict_schema
from ..types import ModelRequest
from .base import Decoder, Part
from .messages import alternating, arguments_of, blocks_of, image_type, parameters_of, refuse_audio, system_text
from .names import wire_call_id, wire_call_name, wire_name

_VERSION = "2026-10-21"
_LAST_VERSION_WITH_TEMPERATURE = "2023-06-01"
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576}
_LEAST_BUDGET = 1024
FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}


def headers(request: ModelRequest, dialect: Dialect) -> dict[str, str]:
    takes_temperature = dialect.traits(request.model).temperature != "never"
    return {"anthropic-version": _LAST_VERSION_WITH_TEMPERATURE if takes_temperature else _VERSION}


def fit(request: ModelRequest, dialect: Dialect) -> ModelRequest:
    traits = dialect.traits(request.model)
    if traits.by_budget and request.think not in (None, "off"):
        no_room = (request.max_tokens or traits.max_tokens) <= _LEAST_BUDGET
        if no_room or _began_without_thinking(request.messages):
            request = replace(request, think=None)
    if request.schema and strict_schema(request.schema) is None:
        request = asked_in_words(request)
    return dialect.fit(request)


def _began_without_thinking(messages: Sequence[Message]) -> bool:
    """Whether these end inside a round of tool calls that has no signed thinking. It cannot begin in the middle."""
    first = None
    for message in reversed(messages):
        if message.role == "user":
            break
        first = message if message.calls else first
    return first is not None and first.native is None


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    refuse_audio(request.messages)
    traits = dialect.traits(request.model)
    max_tokens = request.max_tokens or traits.max_tokens
    output = present(
        effort=None if traits.by_budget or request.think == "off" else request.think,
        format={"type": "json_schema", "schema": strict_schema(request.schema)} if request.schema else None,
    )
    tools = [
        {"name": wire_name(tool.qualified), "description": tool.description, "input_schema": parameters_of(tool)}
        for tool in request.tools
    ]
    turns = alternating(request.messages, _content)
    if dialect.caches(request):
        # On the last block, since gateways and clouds do not all know the field of the same name beside `messages`.
        _, last_turn = turns[-1]
        last_turn[-1]["cache_control"] = {"type": "ephemeral"}
    body = present(
        model=request.model,
        max_tokens=max_tokens,
        system=system_text(request.messages) or None,
        messages=[{"role": "assistant" if is_models else "user", "content": content} for is_models, content in turns],
        tools=tools or None,
        temperature=request.temperature,
        thinking=_thinking(request, traits, max_tokens),
        output_config=output or None,
        stream=True,
    )
    return encoded(body)


def _thinking(request: ModelRequest, traits: Traits, max_tokens: int) -> dict[str, Any] | None:
    if request.think is None:
        return None
    if request.think == "off":
        return {"type": traits.off}
    if not traits.by_budget:
        return {"type": "adaptive", "display": "summarized"}
    # Thinking counts against max_tokens, and must leave room for the answer.
    return {"type": "enabled", "budget_tokens": max(min(_BUDGETS[request.think], max_tokens * 3 // 4), _LEAST_BUDGET)}


def _content(message: Message) -> list[dict[str, Any]]:
    """Blank text is refused, and so left out."""
    if message.role == "assistant":
        return _reply_content(message)
    sources = [{"type": "base64", "media_type": image_type(image), "data": image.data} for image in message.images]
    content: list[dict[str, Any]] = [{"type": "image", "source": source} for source in sources]
    if message.content.strip():
        content.append({"type": "text", "text": message.content})
    if message.role != "tool":
        return content
    result = content if sources else message.content
    return [{"type": "tool_result", "tool_use_id": wire_call_id(message.tool_call_id), "content": result}]


def _reply_content(message: Message) -> list[dict[str, Any]]:
    content = []
    for block in blocks_of(message):
        if call := block.call:
            name = wire_call_name(call.function.name)
            content.append({"type": "tool_use", "id": wire_call_id(call.id), "name": name, "input": arguments_of(call)})
        elif block.kind == "reasoning":
            content.append(block.fields)
        elif block.text.strip():
            content.append({"type": "text", "text": block.text})
    # A turn may not end in thinking, as one does that the token limit cut off.
    while content and content[-1].get("type") not in ("text", "tool_use"):
        content.pop()
    return content


class ReplyDecoder(Decoder):
    def _start(self) -> None:
        self._part_at: dict[int, Part] = {}
        self._usage: dict[str, Any] = {}

    def _read(self, chunk: dict[str, Any], text: str) -> None:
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
            self._read_ending(as_object(chunk.get("delta")).get("stop_reason"))
        elif kind == "message_stop":
            self.done = True

    def _read_message(self, message: dict[str, Any]) -> None:
        self._has_completion = True
        self._name(message.get("id"), message.get("model"))
        for block in as_objects(message.get("content")):
            self._read_block(block)
        self._read_ending(message.get("stop_reason"))

    def _read_block(self, block: dict[str, Any]) -> Part | None:
        kind = block.get("type")
        if kind == "text":
            part, text = Part("text"), as_text(block.get("text"))
        elif kind in ("thinking", "redacted_thinking"):
            part, text = Part("reasoning", fields=block), as_text(block.get("thinking"))
        elif kind == "tool_use":
            part = Part("call", call_id=as_text(block.get("id")), name=as_text(block.get("name")))
            text = as_arguments(block.get("input") or None)
        else:
            return None
        self._add(self._begin(part), text)
        return part

    def _read_delta(self, part: Part, delta: dict[str, Any]) -> None:
        if delta.get("type") == "signature_delta" and part.kind == "reasoning":
            signature = self._counted(as_text(delta.get("signature")))
            part.fields["signature"] = as_text(part.fields.get("signature")) + signature
        else:
            field = {"text": "text", "reasoning": "thinking", "call": "partial_json"}[part.kind]
            self._add(part, as_text(delta.get(field)))

    def _read_ending(self, reason: Any) -> None:
        self._finish_reason = FINISH_REASONS.get(as_text(reason)) or as_label(reason) or self._finish_reason

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        usage = as_object(as_object(chunk.get("message", chunk)).get("usage"))
        self._usage |= {name: count for name, count in usage.items() if count}
        metering = self.metering
        metering.cached_tokens = as_count(self._usage.get("cache_read_input_tokens"))
        metering.cache_write_tokens = as_count(self._usage.get("cache_creation_input_tokens"))
        metering.reasoning_tokens = as_count(as_object(self._usage.get("output_tokens_details")).get("thinking_tokens"))
        read = as_count(self._usage.get("input_tokens")) + metering.cached_tokens + metering.cache_write_tokens
        metering.count(read, as_count(self._usage.get("output_tokens")))

    def _finished_parts(self) -> list[Part]:
        for part in self._parts:
            if part.fields.get("type") == "thinking":
                part.fields = {**part.fields, "thinking": part.text} if part.fields.get("signature") else {}
            # A call without arguments streams none.
            if part.kind == "call" and not part.pieces:
                part.pieces.append("{}")
        return self._parts
