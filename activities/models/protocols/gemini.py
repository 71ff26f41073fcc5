"""Gemini's generateContent protocol."""

from collections.abc import Iterator, Sequence

from ....schemas.values import Message
from ..capabilities import GEMINI_MEDIA, GEMINI_MODELS, GEMINI_PLACEHOLDER_SIGNATURE, ServerProfile
from ..errors import ModelError, broken_reply
from ..json_fields import JsonObject, as_count, as_json_text, as_label, as_object, as_objects, as_text, without_none
from ..types import ModelRequest
from .base import ReplyDecoder, ReplyPart, WireProtocol
from .messages import (
    alternating_turns,
    arguments_object,
    audio_format,
    blocks_of,
    documents_of,
    image_type,
    parameters_schema,
    system_text,
)
from .names import wire_call_name, wire_name

_SIGNATURE = "thoughtSignature"
_THINKING_BUDGETS = {"off": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24_576}
# These are sampling failures, which a retry may avoid. Any other abnormal reason is a judgement of the content.
_RETRYABLE_REASONS = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "OTHER")
_FINISH_REASONS = {"STOP": None, "MAX_TOKENS": "length", "CONTINUATION": "length"}


def encode_request(request: ModelRequest, server: ServerProfile) -> JsonObject:
    declarations = [
        {
            "name": wire_name(each.qualified),
            "description": each.description,
            "parametersJsonSchema": parameters_schema(each),
        }
        for each in request.tools
    ]
    config = without_none(
        temperature=request.temperature,
        maxOutputTokens=request.max_tokens,
        thinkingConfig=_encode_thinking(request, server),
        responseMimeType="application/json" if request.schema else None,
        responseJsonSchema=request.schema or None,
    )
    system, messages = system_text(request.messages), list(_sort_tool_results(request.messages))
    sent_calls: dict[str, JsonObject] = {}
    turns = alternating_turns(messages, lambda message: _encode_parts(message, sent_calls))
    return without_none(
        systemInstruction={"parts": [{"text": system}]} if system else None,
        contents=[{"role": "model" if is_assistant else "user", "parts": parts} for is_assistant, parts in turns],
        tools=[{"functionDeclarations": declarations}] if declarations else None,
        generationConfig=config or None,
    )


def _encode_thinking(request: ModelRequest, server: ServerProfile) -> JsonObject | None:
    if request.think is None:
        return None
    if server.model_profile(request.model).uses_budget:
        return {"thinkingBudget": _THINKING_BUDGETS[request.think], "includeThoughts": request.think != "off"}
    return {"thinkingLevel": request.think.upper(), "includeThoughts": True}


def _sort_tool_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Put tool results in the order of their calls. Gemini matches them by position when calls have no ids."""
    positions: dict[str, int] = {}
    results: list[Message] = []
    for message in (*messages, None):
        if message and message.role == "tool":
            results.append(message)
            continue
        yield from sorted(results, key=lambda result: positions.get(result.tool_call_id, 0))
        if message:
            yield message
            positions, results = {call.id: index for index, call in enumerate(message.calls)}, []


def _encode_parts(message: Message, calls: dict[str, JsonObject]) -> list[JsonObject]:
    """Return a message's parts. `calls` collects the name and id sent for each call, which its result must repeat."""
    if message.role == "assistant":
        return _encode_assistant_parts(message, calls)
    media = [(image_type(image), image.data) for image in message.images]
    media += [(document.media_type, document.data) for document in documents_of(message)]
    media += [(f"audio/{audio_format(audio)}", audio.data) for audio in message.audio]
    inline = [{"inlineData": {"mimeType": mime_type, "data": data}} for mime_type, data in media]
    if message.role == "tool" and (call := calls.get(message.tool_call_id)):
        return [{"functionResponse": {**call, "response": {"output": message.content}}}, *inline]
    return [*inline, {"text": message.content}] if message.content else inline


def _encode_assistant_parts(message: Message, calls: dict[str, JsonObject]) -> list[JsonObject]:
    parts = []
    for block in blocks_of(message):
        if call := block.call:
            calls[call.id] = without_none(id=block.fields.pop("id", None), name=wire_call_name(call.function.name))
            if call is message.calls[0]:
                block.fields.setdefault(_SIGNATURE, GEMINI_PLACEHOLDER_SIGNATURE)
            parts.append({"functionCall": {**calls[call.id], "args": arguments_object(call)}, **block.fields})
        elif block.kind == "reasoning":
            parts.append(block.fields)
        elif block.text or block.fields:
            parts.append({"text": block.text, **block.fields})
    return parts


class GeminiDecoder(ReplyDecoder):
    """Reads a stream that has no end marker. A finish reason completes the reply, but token counts may follow it."""

    def read(self, chunk: JsonObject, raw: str) -> None:
        self.identify(chunk.get("responseId"), chunk.get("modelVersion"))
        if reason := as_label(as_object(chunk.get("promptFeedback")).get("blockReason")):
            raise ModelError(f"the prompt was blocked ({reason})")
        for candidate in as_objects(chunk.get("candidates"))[:1]:
            self.has_completion = True
            for part in as_objects(as_object(candidate.get("content")).get("parts")):
                self._read_part(part)
            reason = as_label(candidate.get("finishReason"))
            if reason in _RETRYABLE_REASONS:
                raise broken_reply(f"the model gave up ({reason}) {as_text(candidate.get('finishMessage'))}".rstrip())
            if reason not in ("", "FINISH_REASON_UNSPECIFIED"):
                self.complete = True
                self.set_finish_reason(_FINISH_REASONS.get(reason, reason))

    def read_usage(self, chunk: JsonObject) -> None:
        if report := as_object(chunk.get("usageMetadata")):
            self.usage.cached_tokens = as_count(report.get("cachedContentTokenCount"))
            self.usage.reasoning_tokens = as_count(report.get("thoughtsTokenCount"))
            input_tokens = as_count(report.get("promptTokenCount")) + as_count(report.get("toolUsePromptTokenCount"))
            output_tokens = as_count(report.get("candidatesTokenCount")) + self.usage.reasoning_tokens
            self.usage.count(input_tokens, output_tokens, as_count(report.get("totalTokenCount")))

    def _read_part(self, wire: JsonObject) -> None:
        signed = {_SIGNATURE: wire[_SIGNATURE]} if as_text(wire.get(_SIGNATURE)) else {}
        text = as_text(wire.get("text"))
        if call := as_object(wire.get("functionCall")):
            call_id, arguments = as_text(call.get("id")), as_json_text(call.get("args") or {})
            self.add_call(call_id, as_text(call.get("name")), arguments, signed | without_none(id=call_id or None))
        elif signed:
            # A signed part must not be merged with its neighbours.
            part = ReplyPart("reasoning", fields=wire) if wire.get("thought") else ReplyPart("text", fields=signed)
            self.append(self.start_part(part), text)
        elif wire.get("thought"):
            self.add_reasoning(text)
        else:
            self.add_text(text)


GEMINI = WireProtocol(
    name="gemini",
    path="/models/{model}:streamGenerateContent?alt=sse",
    encode=encode_request,
    decoder=GeminiDecoder,
    profile=ServerProfile(GEMINI_MODELS),
    version="/v1beta",
    key_header="x-goog-api-key",
    media=GEMINI_MEDIA,
)
