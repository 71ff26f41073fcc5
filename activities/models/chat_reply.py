"""A Chat Completions reply. Only the end marker, or a whole JSON completion, makes one."""

from dataclasses import dataclass, field
from typing import Any

from .chat_request import REASONING_CONTENT, SIGNATURE, SIGNED_BY
from .decoding import Decoder, Part
from .errors import stream_error
from .fields import (
    as_amount,
    as_arguments,
    as_count,
    as_label,
    as_object,
    as_objects,
    as_text,
    is_json_object,
    valid_unicode,
)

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


class ReplyDecoder(Decoder):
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
        self._add(self._answer, _content(message.get("content")) + as_text(message.get("refusal")), live=not repeated)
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


def _content(value: Any) -> str:
    parts = (as_text(part.get("text")) for part in as_objects(value) if part.get("type") == "text")
    return as_text(value) or "".join(parts)
