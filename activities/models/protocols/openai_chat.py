"""OpenAI's Chat Completions protocol, which most other servers also offer, each with its own deviations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ....schemas.plan import ToolSpec
from ....schemas.text import valid_unicode
from ....schemas.values import Attachment, Message, ToolCall
from ..capabilities import OPENAI_MEDIA, ServerProfile, strict_schema
from ..errors import stream_error
from ..json_fields import (
    JsonObject,
    as_amount,
    as_count,
    as_json_text,
    as_label,
    as_object,
    as_objects,
    as_text,
    is_json_object,
    without_none,
)
from ..types import ModelRequest, UsageDetails
from .base import ReplyDecoder, ReplyPart, WireProtocol
from .messages import (
    arguments_json,
    audio_format,
    blocks_of,
    documents_of,
    image_url,
    normalize_order,
    parameters_schema,
)
from .names import wire_call_id, wire_call_name, wire_name

# Keys of `ToolCall.provider_meta`: Gemini's signature of its reasoning, and the only model that may get it back.
_SIGNATURE = "thought_signature"
_SIGNED_BY = "chainwright.signed_by"
# The native block that marks `thinking` as having come in `reasoning_content`, where it must also go back.
_REASONING_CONTENT = {"type": "reasoning.content"}
_DETAIL_TEXT_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}


def encode_request(request: ModelRequest, server: ServerProfile) -> JsonObject:
    effort = "none" if request.think == "off" else request.think
    ordered = _with_files_after_results(normalize_order(request.messages))
    messages = [_encode_message(message, request.model, server) for message in ordered]
    if server.should_cache(request) and "claude" in request.model.lower():
        _mark_for_caching(messages[-1])
    return without_none(
        model=request.model,
        messages=messages,
        tools=[function_tool(tool) for tool in request.tools] or None,
        temperature=request.temperature,
        **{server.token_limit_field: request.max_tokens},
        reasoning_effort=effort and server.effort_substitutes.get(effort, effort),
        response_format={"type": "json_schema", "json_schema": named_schema(request.schema, server)}
        if request.schema
        else None,
        stream=True,
        stream_options={"include_usage": True} if server.supports_stream_options else None,
    )


def named_schema(schema: JsonObject, server: ServerProfile) -> JsonObject:
    """Return OpenAI's `json_schema` object, in strict mode if the server has one and the schema allows it."""
    if not server.strict_schemas:
        return {"name": "result", "schema": schema}
    strict = strict_schema(schema, all_required=True)
    return {"name": "result", "schema": strict or schema, "strict": strict is not None}


def function_tool(tool: ToolSpec) -> JsonObject:
    name, schema = wire_name(tool.qualified), parameters_schema(tool)
    function = {"name": name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def _with_files_after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Move the images and PDFs of each turn's tool results to a user message, since a result can hold only text."""
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        turn = list(group)
        if is_result and any(each.images or each.files for each in turn):
            images = tuple(image for each in turn for image in each.images)
            files = tuple(file for each in turn for file in each.files)
            turn = [each.replace(images=(), files=()) for each in turn]
            turn.append(Message(role="user", content="The files that the tools returned:", images=images, files=files))
        yield from turn


def _encode_message(message: Message, model: str, server: ServerProfile) -> JsonObject:
    wire: JsonObject = {"role": message.role, "content": _encode_content(message)}
    if message.role == "tool":
        wire["tool_call_id"] = wire_call_id(message.tool_call_id)
    elif message.role == "assistant" and message.calls:
        wire["content"] = wire["content"] or None
        wire["tool_calls"] = [
            _encode_call(call, model, server, first=position == 0) for position, call in enumerate(message.calls)
        ]
    reasoning = [block.fields for block in blocks_of(message) if block.kind == "reasoning"] if message.native else []
    if details := [fields for fields in reasoning if fields != _REASONING_CONTENT]:
        wire["reasoning_details"] = details
    if _REASONING_CONTENT in reasoning:
        wire["reasoning_content"] = message.thinking
    elif server.requires_reasoning_content and message.role == "assistant":
        wire["reasoning_content"] = ""
    return wire


def _mark_for_caching(message: JsonObject) -> None:
    """Add the mark that gateways pass on to Claude, which caches nothing without it."""
    if content := message["content"]:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = [*parts[:-1], {**parts[-1], "cache_control": {"type": "ephemeral"}}]


def _encode_call(call: ToolCall, model: str, server: ServerProfile, *, first: bool) -> JsonObject:
    arguments = arguments_json(call) if server.parses_arguments else call.function.arguments
    function = {"name": wire_call_name(call.function.name), "arguments": arguments}
    wire = {"id": wire_call_id(call.id), "type": "function", "function": function}
    own = call.provider_meta.get(_SIGNATURE) if call.provider_meta.get(_SIGNED_BY) == model else None
    if signature := own or (first and server.placeholder_signature):
        wire["extra_content"] = {"google": {"thought_signature": signature}}
    return wire


def _encode_content(message: Message) -> str | list[JsonObject]:
    if not (message.images or message.audio or message.files):
        return message.content
    text = [{"type": "text", "text": message.content}] if message.content else []
    images = [{"type": "image_url", "image_url": {"url": image_url(image)}} for image in message.images]
    files = [{"type": "file", "file": {"filename": each.name, "file_data": each.url}} for each in documents_of(message)]
    return [*text, *images, *files, *map(_encode_audio, message.audio)]


def _encode_audio(audio: Attachment) -> JsonObject:
    return {"type": "input_audio", "input_audio": {"data": audio.data, "format": audio_format(audio)}}


@dataclass
class _PartialCall:
    """A tool call whose fragments are still arriving."""

    id: str = ""
    name: str = ""
    signature: str = ""
    arguments: list[str] = field(default_factory=list)

    def has_whole_arguments(self) -> bool:
        ends_an_object = bool(self.arguments) and self.arguments[-1].rstrip()[-1:] in ("}", "")
        return ends_an_object and is_json_object("".join(self.arguments))

    def is_continued_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Return whether a fragment at this call's index belongs to it. Some servers put every call at one index."""
        if call_id and self.id and call_id != self.id:
            return False
        if not name or not self.name:
            return True
        if self.id:
            return not (arguments.strip() and self.has_whole_arguments())
        return name == self.name and not self.has_whole_arguments()


class ChatDecoder(ReplyDecoder):
    """Reads a stream, which must reach its end marker, or a single JSON completion."""

    END_MARKER = "[DONE]"

    def setup(self) -> None:
        self._answer, self._reasoning = ReplyPart("text"), ReplyPart("reasoning")
        self._details: list[JsonObject] = []
        self._has_reasoning_content = False
        self._calls: list[_PartialCall] = []
        self._call_at: dict[int, _PartialCall] = {}

    def read(self, chunk: JsonObject, raw: str) -> None:
        self.identify(chunk.get("id"), chunk.get("model"))
        for choice in as_objects(chunk.get("choices"))[:1]:
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise stream_error(choice, raw)
            self._read_choice(choice)

    def read_usage(self, chunk: JsonObject) -> None:
        # Groq and Moonshot report usage in places of their own.
        places = (chunk, as_object(chunk.get("x_groq")), *as_objects(chunk.get("choices")))
        if report := next(filter(None, (as_object(place.get("usage")) for place in places)), None):
            record_openai_usage(self.usage, report, "prompt", "completion")
            self.usage.cost = _reported_cost(report)

    def _read_choice(self, choice: JsonObject) -> None:
        self.has_completion = True
        self.complete = self.complete or not self.is_stream
        self.finish_reason = as_label(choice.get("finish_reason")) or self.finish_reason
        # Some streams repeat the whole message beside their last delta.
        whole = not self.is_stream or "delta" not in choice
        message = as_object(choice.get("message" if whole else "delta"))
        repeated = whole and bool(self._answer.pieces)
        if whole and message:
            self._answer, self._reasoning = ReplyPart("text"), ReplyPart("reasoning")
            self._details, self._calls, self.size = [], [], 0
        refusal = as_text(message.get("refusal"))
        self.refused |= bool(refusal)
        self.append(self._answer, _content_text(message.get("content")) + refusal, live=not repeated)
        self.append(self._reasoning, as_text(message.get("reasoning")) or as_text(message.get("reasoning_content")))
        self._has_reasoning_content |= isinstance(message.get("reasoning_content"), str)
        for detail in as_objects(message.get("reasoning_details")):
            self._read_detail(detail)
        for position, fragment in enumerate(as_objects(message.get("tool_calls"))):
            if whole:
                self._call_at.clear()
            self._read_fragment(fragment, position if whole else fragment.get("index"))

    def _read_detail(self, detail: JsonObject) -> None:
        """Join the fragments of signed reasoning that OpenRouter streams, since it must be sent back whole."""
        self.counted(as_json_text(detail))
        last, key = self._details[-1] if self._details else {}, _DETAIL_TEXT_KEYS.get(as_text(detail.get("type")))
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key and same and not last.get("signature"):
            joined = as_text(last.get(key)) + as_text(detail.get(key))
            last |= {name: value for name, value in detail.items() if value} | {key: joined}
        else:
            self._details.append(detail)

    def _read_fragment(self, fragment: JsonObject, index: Any) -> None:
        """Add a fragment to its tool call. Servers variously omit or repeat its index, id and name."""
        function = as_object(fragment.get("function"))
        call_id, name = as_text(fragment.get("id")), as_text(function.get("name"))
        arguments = as_json_text(function.get("arguments"))

        call = self._find_call(call_id, index)
        if call is None or not call.is_continued_by(call_id, name, arguments):
            self.check_call_limit(len(self._calls))
            call = _PartialCall()
            self._calls.append(call)
        if isinstance(index, int):
            self._call_at[index] = call

        call.id = call.id or self.counted(call_id)
        if name != call.name:
            call.name += self.counted(name)
        if arguments:
            call.arguments.append(self.counted(arguments))
        signature = as_object(as_object(fragment.get("extra_content")).get("google")).get("thought_signature")
        call.signature = call.signature or self.counted(as_text(signature))

    def _find_call(self, call_id: str, index: Any) -> _PartialCall | None:
        call = self._call_at.get(index) if isinstance(index, int) else next(reversed(self._calls), None)
        if call and call_id and call_id != call.id:
            return next((earlier for earlier in self._calls if earlier.id == call_id), call)
        return call

    def final_parts(self) -> list[ReplyPart]:
        # Some servers say "tool_calls", or nothing, although the token limit ended the reply.
        if self.finish_reason in ("", "tool_calls") and self.usage.output_tokens == self.request.max_tokens:
            self.finish_reason = "length"
        details = [ReplyPart("reasoning", fields=detail) for detail in self._details]
        calls = [self._call_part(call) for call in self._calls if call.name or call.arguments]
        # DeepSeek and Kimi require their reasoning back in a conversation with tools, and ignore it otherwise.
        if self._has_reasoning_content and (calls or self.request.tools):
            self._reasoning.fields = _REASONING_CONTENT
        return [self._reasoning, *details, self._answer, *calls]

    def _call_part(self, call: _PartialCall) -> ReplyPart:
        meta = {_SIGNATURE: valid_unicode(call.signature), _SIGNED_BY: self.request.model} if call.signature else {}
        return ReplyPart("call", call.arguments, call_id=call.id, name=call.name, meta=meta)


def record_openai_usage(usage: UsageDetails, report: JsonObject, input_name: str, output_name: str) -> None:
    """Record a `usage` object. OpenAI's two protocols differ only in their names for input and output."""
    usage.count(*(as_count(report.get(f"{name}_tokens")) for name in (input_name, output_name, "total")))
    input_details = as_object(report.get(f"{input_name}_tokens_details"))
    usage.cached_tokens = as_count(input_details.get("cached_tokens"))
    usage.cache_write_tokens = as_count(input_details.get("cache_write_tokens"))
    usage.reasoning_tokens = as_count(as_object(report.get(f"{output_name}_tokens_details")).get("reasoning_tokens"))


def _reported_cost(usage: JsonObject) -> float | None:
    # With the user's own key ("BYOK"), OpenRouter's `cost` is only its fee, and the model's vendor bills the rest.
    cost = as_amount(usage.get("cost"))
    if not usage.get("is_byok"):
        return cost
    upstream = as_amount(as_object(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if upstream is None else upstream + (cost or 0)


def _content_text(value: Any) -> str:
    parts = (as_text(part.get("text")) for part in as_objects(value) if part.get("type") == "text")
    return as_text(value) or "".join(parts)


CHAT = WireProtocol(
    name="chat", path="/chat/completions", encode=encode_request, decoder=ChatDecoder, media=OPENAI_MEDIA
)
