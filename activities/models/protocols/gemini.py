"""Gemini's generateContent format."""

from collections.abc import Iterator, Sequence
from typing import Any

from ....schemas.values import Message
from ..capabilities import Dialect
from ..errors import ModelError, broken_reply
from ..json_fields import as_arguments, as_count, as_label, as_object, as_objects, as_text, encoded, present
from ..types import ModelRequest
from .base import Decoder, Part
from .messages import alternating, arguments_of, audio_format, blocks_of, image_type, parameters_of, system_text
from .names import wire_call_name, wire_name

STAND_IN_SIGNATURE = "skip_thought_signature_validator"

_SIGNATURE = "thoughtSignature"
_BUDGETS = {"off": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24_576}
# Accidents of sampling, which another request may not have. Every other reason to give up is a verdict on the content.
_ACCIDENTS = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "OTHER")
_EARLY_ENDINGS = {"STOP": None, "MAX_TOKENS": "length", "CONTINUATION": "length"}


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    declarations = [
        {
            "name": wire_name(each.qualified),
            "description": each.description,
            "parametersJsonSchema": parameters_of(each),
        }
        for each in request.tools
    ]
    config = present(
        temperature=request.temperature,
        maxOutputTokens=request.max_tokens,
        thinkingConfig=_thinking(request, dialect),
        responseMimeType="application/json" if request.schema else None,
        responseJsonSchema=request.schema or None,
    )
    system, messages = system_text(request.messages), list(_in_order_of_calls(request.messages))
    answered: dict[str, dict[str, Any]] = {}
    turns = alternating(messages, lambda message: _parts(message, answered))
    body = present(
        systemInstruction={"parts": [{"text": system}]} if system else None,
        contents=[{"role": "model" if is_models else "user", "parts": parts} for is_models, parts in turns],
        tools=[{"functionDeclarations": declarations}] if declarations else None,
        generationConfig=config or None,
    )
    return encoded(body)


def _thinking(request: ModelRequest, dialect: Dialect) -> dict[str, Any] | None:
    if request.think is None:
        return None
    if dialect.traits(request.model).by_budget:
        return {"thinkingBudget": _BUDGETS[request.think], "includeThoughts": request.think != "off"}
    return {"thinkingLevel": request.think.upper(), "includeThoughts": True}


def _in_order_of_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """A call need have no id, and then its result is known by its place."""
    places: dict[str, int] = {}
    results: list[Message] = []
    for message in (*messages, None):
        if message and message.role == "tool":
            results.append(message)
            continue
        yield from sorted(results, key=lambda result: places.get(result.tool_call_id, 0))
        if message:
            yield message
            places, results = {call.id: place for place, call in enumerate(message.calls)}, []


def _parts(message: Message, calls: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """`calls` gathers the name and id that each call went out with, for its result."""
    if message.role == "assistant":
        return _reply_parts(message, calls)
    media = [(image_type(image), image.data) for image in message.images]
    media += [(f"audio/{audio_format(audio)}", audio.data) for audio in message.audio]
    inline = [{"inlineData": {"mimeType": mime_type, "data": data}} for mime_type, data in media]
    if message.role == "tool" and (call := calls.get(message.tool_call_id)):
        return [{"functionResponse": {**call, "response": {"output": message.content}}}, *inline]
    return [*inline, {"text": message.content}] if message.content else inline


def _reply_parts(message: Message, calls: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    parts = []
    for block in blocks_of(message):
        if call := block.call:
            calls[call.id] = present(id=block.fields.pop("id", None), name=wire_call_name(call.function.name))
            if call is message.calls[0]:
                block.fields.setdefault(_SIGNATURE, STAND_IN_SIGNATURE)
            parts.append({"functionCall": {**calls[call.id], "args": arguments_of(call)}, **block.fields})
        elif block.kind == "reasoning":
            parts.append(block.fields)
        elif block.text or block.fields:
            parts.append({"text": block.text, **block.fields})
    return parts


class ReplyDecoder(Decoder):
    """There is no end marker: a finish reason makes the reply whole, and the counts may still follow it."""

    def _read(self, chunk: dict[str, Any], text: str) -> None:
        self._name(chunk.get("responseId"), chunk.get("modelVersion"))
        if reason := as_label(as_object(chunk.get("promptFeedback")).get("blockReason")):
            raise ModelError(f"the prompt was blocked ({reason})")
        for candidate in as_objects(chunk.get("candidates"))[:1]:
            self._has_completion = True
            for part in as_objects(as_object(candidate.get("content")).get("parts")):
                self._read_part(part)
            reason = as_label(candidate.get("finishReason"))
            if reason in _ACCIDENTS:
                raise broken_reply(f"the model gave up ({reason}) {as_text(candidate.get('finishMessage'))}".rstrip())
            if reason not in ("", "FINISH_REASON_UNSPECIFIED"):
                self.complete = True
                self._stop(_EARLY_ENDINGS.get(reason, reason))

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        if usage := as_object(chunk.get("usageMetadata")):
            self.metering.cached_tokens = as_count(usage.get("cachedContentTokenCount"))
            self.metering.reasoning_tokens = as_count(usage.get("thoughtsTokenCount"))
            read = as_count(usage.get("promptTokenCount")) + as_count(usage.get("toolUsePromptTokenCount"))
            written = as_count(usage.get("candidatesTokenCount")) + self.metering.reasoning_tokens
            self.metering.count(read, written, as_count(usage.get("totalTokenCount")))

    def _read_part(self, wire: dict[str, Any]) -> None:
        signed = {_SIGNATURE: wire[_SIGNATURE]} if as_text(wire.get(_SIGNATURE)) else {}
        text = as_text(wire.get("text"))
        if call := as_object(wire.get("functionCall")):
            call_id = as_text(call.get("id"))
            fields = signed | present(id=call_id or None)
            part = self._begin(Part("call", fields=fields, call_id=call_id, name=as_text(call.get("name"))))
            self._add(part, as_arguments(call.get("args") or {}))
        elif wire.get("thought") and (text or signed):
            self._add(self._begin(Part("reasoning", fields=wire)) if signed else self._latest("reasoning"), text)
        elif text or signed:
            # A signed part may not be merged with its neighbours.
            self._add(self._begin(Part("text", fields=signed)) if signed else self._latest("text"), text)
