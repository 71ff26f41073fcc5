"""A request in the Chat Completions format."""

from dataclasses import dataclass, field
from typing import Any

from ....schemas.plan import ToolSpec
from ....schemas.values import Attachment, Message, ToolCall
from ..capabilities import Dialect
from ..errors import stream_error
from ..json_fields import (
    as_amount,
    as_arguments,
    as_count,
    as_label,
    as_object,
    as_objects,
    as_text,
    encoded,
    is_json_object,
    present,
    valid_unicode,
)
from ..reply_schemas import strict_schema
from ..types import ModelRequest
from .base import Decoder, Part
from .messages import audio_format, blocks_of, image_url, normalize_order, parameters_of, valid_arguments
from .names import wire_call_id, wire_call_name, wire_name

SIGNATURE = "thought_signature"
SIGNED_BY = "chainwright.signed_by"
"""Keys in `ToolCall.provider_meta`: Gemini's signature of its reasoning, and the one model that may get it back."""
REASONING_CONTENT = {"type": "reasoning.content"}
"""The native block of a reply whose `thinking` came as `reasoning_content`, and goes back to its model as that."""


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    effort = "none" if request.think == "off" else request.think
    messages = [_message(message, request.model, dialect) for message in normalize_order(request.messages)]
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
    strict = strict_schema(schema, all_required=True)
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
    function = {"name": wire_call_name(call.function.name), "arguments": arguments}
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


_JOINED = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    signature: str = ""
    arguments: list[str] = field(default_factory=list)

    def is_whole(self) -> bool:
        ends_an_object = bool(self.arguments) and self.arguments[-1].rstrip()[-1:] in ("}", "")
        return ends_an_object and is_json_object("".join(self.arguments))

    def goes_on_with(self, call_id: str, name: str, arguments: str) -> bool:
        """Whether a fragment at this call's index belongs to it. Some servers put every call at one index."""
        if call_id and self.id and call_id != self.id:
            return False
        if not name or not self.name:
            return True
        if self.id:
            return not (arguments.strip() and self.is_whole())
        return name == self.name and not self.is_whole()


class ChatDecoder(Decoder):
    END_MARKER = "[DONE]"

    def _start(self) -> None:
        self._answer, self._thought = Part("text"), Part("reasoning")
        self._details: list[dict[str, Any]] = []
        self._has_reasoning_content = False
        self._calls: list[_Call] = []
        self._call_at: dict[int, _Call] = {}

    def _read(self, chunk: dict[str, Any], text: str) -> None:
        self._name(chunk.get("id"), chunk.get("model"))
        for choice in as_objects(chunk.get("choices"))[:1]:
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise stream_error(choice, text)
            self._read_choice(choice)

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        # Groq and Moonshot put it in places of their own.
        places = (chunk, as_object(chunk.get("x_groq")), *as_objects(chunk.get("choices")))
        if not (usage := next(filter(None, (as_object(place.get("usage")) for place in places)), None)):
            return
        metering = self.metering
        metering.count(*(as_count(usage.get(f"{kind}_tokens")) for kind in ("prompt", "completion", "total")))
        read, written = as_object(usage.get("prompt_tokens_details")), as_object(usage.get("completion_tokens_details"))
        metering.cached_tokens = as_count(read.get("cached_tokens"))
        metering.cache_write_tokens = as_count(read.get("cache_write_tokens"))
        metering.reasoning_tokens = as_count(written.get("reasoning_tokens"))
        metering.cost = _cost(usage)

    def _read_choice(self, choice: dict[str, Any]) -> None:
        self._has_completion = True
        self.complete = self.complete or not self._is_stream
        self._finish_reason = as_label(choice.get("finish_reason")) or self._finish_reason
        # Some streams repeat the whole message beside their last delta.
        whole = not self._is_stream or "delta" not in choice
        message = as_object(choice.get("message" if whole else "delta"))
        repeated = whole and bool(self._answer.pieces)
        if whole and message:
            self._answer, self._thought = Part("text"), Part("reasoning")
            self._details, self._calls, self._size = [], [], 0
        self._refused |= bool(as_text(message.get("refusal")))
        self._add(self._answer, _text(message.get("content")) + as_text(message.get("refusal")), live=not repeated)
        self._add(self._thought, as_text(message.get("reasoning")) or as_text(message.get("reasoning_content")))
        self._has_reasoning_content |= isinstance(message.get("reasoning_content"), str)
        for detail in as_objects(message.get("reasoning_details")):
            self._read_detail(detail)
        for position, fragment in enumerate(as_objects(message.get("tool_calls"))):
            if whole:
                self._call_at.clear()
            self._read_fragment(fragment, position if whole else fragment.get("index"))

    def _read_detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter passes signed reasoning on in fragments, and wants it back whole."""
        self._counted(as_arguments(detail))
        last, key = self._details[-1] if self._details else {}, _JOINED.get(as_text(detail.get("type")))
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key and same and not last.get("signature"):
            joined = as_text(last.get(key)) + as_text(detail.get(key))
            last |= {name: value for name, value in detail.items() if value} | {key: joined}
        else:
            self._details.append(detail)

    def _read_fragment(self, fragment: dict[str, Any], index: Any) -> None:
        function = as_object(fragment.get("function"))
        call_id, name = as_text(fragment.get("id")), as_text(function.get("name"))
        arguments = as_arguments(function.get("arguments"))

        call = self._open_call(call_id, index)
        if call is None or not call.goes_on_with(call_id, name, arguments):
            self._make_room_for_call(len(self._calls))
            call = _Call()
            self._calls.append(call)
        if isinstance(index, int):
            self._call_at[index] = call

        call.id = call.id or self._counted(call_id)
        if name != call.name:
            call.name += self._counted(name)
        if arguments:
            call.arguments.append(self._counted(arguments))
        signature = as_object(as_object(fragment.get("extra_content")).get("google")).get("thought_signature")
        call.signature = call.signature or self._counted(as_text(signature))

    def _open_call(self, call_id: str, index: Any) -> _Call | None:
        call = self._call_at.get(index) if isinstance(index, int) else next(reversed(self._calls), None)
        if call and call_id and call_id != call.id:
            return next((earlier for earlier in self._calls if earlier.id == call_id), call)
        return call

    def _finished_parts(self) -> list[Part]:
        # Some servers say "tool_calls", or nothing, although the token limit ended the reply.
        if self._finish_reason in ("", "tool_calls") and self.metering.output_tokens == self._request.max_tokens:
            self._finish_reason = "length"
        details = [Part("reasoning", fields=detail) for detail in self._details]
        calls = [self._finished_call(call) for call in self._calls if call.name or call.arguments]
        # DeepSeek and Kimi want it back wherever tools are in play, and have no use for it elsewhere.
        if self._has_reasoning_content and (calls or self._request.tools):
            self._thought.fields = REASONING_CONTENT
        return [self._thought, *details, self._answer, *calls]

    def _finished_call(self, call: _Call) -> Part:
        meta = {SIGNATURE: valid_unicode(call.signature), SIGNED_BY: self._request.model} if call.signature else {}
        return Part("call", call.arguments, call_id=call.id, name=call.name, meta=meta)


def _cost(usage: dict[str, Any]) -> float | None:
    """With the user's own key, OpenRouter's `cost` is only its fee, and the model's maker bills the rest."""
    cost = as_amount(usage.get("cost"))
    if not usage.get("is_byok"):
        return cost
    upstream = as_amount(as_object(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if upstream is None else upstream + (cost or 0)


def _text(value: Any) -> str:
    parts = (as_text(part.get("text")) for part in as_objects(value) if part.get("type") == "text")
    return as_text(value) or "".join(parts)
