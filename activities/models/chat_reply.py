"""A Chat Completions reply, put together from the bytes of a response. No I/O happens here.

Only the end marker, or a whole JSON completion, makes a reply. A field of an unexpected type counts as absent.
"""

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...schemas import limits
from ...schemas.conversation import CUT_OFF, FunctionCall, ToolCall
from ...schemas.usage import Usage
from .chat_request import SIGNATURE, SIGNED_BY, is_json_object, valid_unicode
from .errors import broken_reply, oversized_reply, stream_error
from .exchange import ModelReply, ModelRequest
from .names import mint_call_id, wire_name
from .sse import Event, EventSplitter

_BLANK = codecs.BOM_UTF8 + b" \t\r\n"
_LABEL_CHARS = 256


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


class ReplyDecoder:
    """Feed it a response's body, then call `finish`. Either may raise `ModelError`."""

    def __init__(self, request: ModelRequest, on_text: Callable[[str], None] | None = None) -> None:
        self._on_text = on_text
        self.done = False
        """The end marker has come; whatever follows is ignored."""
        self.response_id = ""
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self._request = request
        self._events = EventSplitter()
        self._is_stream: bool | None = None
        self._document = bytearray()
        self._size = 0
        self._has_event = False
        self._has_choice = False
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[_Call] = []
        self._call_at: dict[int, _Call] = {}
        self._finish_reason = ""
        self._model = ""
        self._input_tokens = 0
        self._output_tokens = 0

    def feed(self, piece: bytes) -> None:
        # The body says what it is: servers that ignore `stream` also get the content type wrong.
        if self._is_stream is None:
            piece = piece.lstrip(_BLANK)
            if not piece:
                return
            self._is_stream = not piece.startswith((b"{", b"["))
        if not self._is_stream:
            self._document += piece
            if len(self._document) > limits.VALUE_BYTES:
                raise oversized_reply()
        elif not self.done:
            for event in self._events.feed(piece):
                self._read_event(event)

    def finish(self) -> ModelReply:
        if self._document:
            self._read_json(self._document.decode("utf-8", "replace"))
        elif not self.done:
            self._read_last_event()
        if not self._has_choice:
            raise broken_reply("the server answered HTTP 200 with no completion")
        return ModelReply(
            content=valid_unicode("".join(self._content)),
            thinking=valid_unicode("".join(self._thinking)),
            calls=self._finished_calls(),
            finish_reason=self._finish_reason,
            model=self._model or self._request.model,
            usage=Usage(model_calls=1, input_tokens=self._input_tokens, output_tokens=self._output_tokens),
        )

    def _read_last_event(self) -> None:
        last = next(self._events.close(), None)
        if last is None and not self._has_event:
            raise broken_reply("the server answered HTTP 200 with neither events nor JSON; check the base URL")
        if last and (last.data == "[DONE]" or is_json_object(last.data)):
            self._read_event(last)
        if not self.done:
            raise broken_reply("the stream ended before the reply was complete")

    def _read_event(self, event: Event) -> None:
        self._has_event = True
        if self.done:
            return
        if event.data == "[DONE]":
            self.done = True
        elif event.name == "error":
            raise stream_error(_decoded(event.data), event.data)
        elif event.name == "message" or is_json_object(event.data):
            self._read_json(event.data)

    def _read_json(self, text: str) -> None:
        document = _decoded(text)
        if document is None:
            raise broken_reply(f"the server answered HTTP 200 with broken JSON: {text}")
        chunk = _object(document[0] if isinstance(document, list) and document else document)
        if chunk.get("error") or chunk.get("object") == "error":
            raise stream_error(chunk, text)
        self.response_id = self.response_id or _label(chunk.get("id"))
        self._model = self._model or _label(chunk.get("model"))
        if usage := _object(chunk.get("usage")):
            self._read_usage(usage)
        for choice in _objects(chunk.get("choices"))[:1]:
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise stream_error(choice, text)
            self._read_choice(choice)

    def _read_usage(self, usage: dict[str, Any]) -> None:
        self._input_tokens = _count(usage.get("prompt_tokens")) or self._input_tokens
        self._output_tokens = _count(usage.get("completion_tokens")) or self._output_tokens
        self.cached_tokens = _count(_object(usage.get("prompt_tokens_details")).get("cached_tokens"))
        self.reasoning_tokens = _count(_object(usage.get("completion_tokens_details")).get("reasoning_tokens"))

    def _read_choice(self, choice: dict[str, Any]) -> None:
        self._has_choice = True
        self._finish_reason = _label(choice.get("finish_reason")) or self._finish_reason
        # Some streams repeat the whole message beside their last delta.
        whole = not self._is_stream or "delta" not in choice
        message = _object(choice.get("message" if whole else "delta"))
        if whole and message:
            self._content, self._thinking, self._calls, self._size = [], [], [], 0
        if text := _content(message.get("content")) + _text(message.get("refusal")):
            self._content.append(self._counted(text))
            if self._on_text:
                self._on_text(valid_unicode(text))
        if thought := _text(message.get("reasoning")) or _text(message.get("reasoning_content")):
            self._thinking.append(self._counted(thought))
        for position, fragment in enumerate(_objects(message.get("tool_calls"))):
            if whole:
                self._call_at.clear()
            self._read_fragment(fragment, position if whole else fragment.get("index"))

    def _read_fragment(self, fragment: dict[str, Any], index: Any) -> None:
        function = _object(fragment.get("function"))
        call_id, name = _text(fragment.get("id")), _text(function.get("name"))
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)

        call = self._open_call(call_id, index)
        if call is None or not call.goes_on_with(call_id, name, arguments):
            if len(self._calls) == limits.CALLS_PER_REPLY:
                raise oversized_reply(f"has more than {limits.CALLS_PER_REPLY} tool calls")
            call = _Call()
            self._calls.append(call)
        if isinstance(index, int):
            self._call_at[index] = call

        call.id = call.id or self._counted(call_id)
        if name != call.name:
            call.name += self._counted(name)
        if arguments:
            call.arguments.append(self._counted(arguments))
        signature = _object(_object(fragment.get("extra_content")).get("google")).get("thought_signature")
        call.signature = call.signature or self._counted(_text(signature))

    def _open_call(self, call_id: str, index: Any) -> _Call | None:
        call = self._call_at.get(index) if isinstance(index, int) else next(reversed(self._calls), None)
        if call and call_id and call_id != call.id:
            return next((earlier for earlier in self._calls if earlier.id == call_id), call)
        return call

    def _counted(self, text: str) -> str:
        self._size += len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))
        if self._size > limits.VALUE_BYTES:
            raise oversized_reply()
        return text

    def _finished_calls(self) -> tuple[ToolCall, ...]:
        calls = [call for call in self._calls if call.name or call.arguments]
        if not calls:
            return ()
        known = (*self._request.known_tools, *(tool.qualified for tool in self._request.tools))
        qualified = {wire_name(name): name for name in known}
        return tuple(self._finished_call(call, position, qualified) for position, call in enumerate(calls))

    def _finished_call(self, call: _Call, position: int, qualified: dict[str, str]) -> ToolCall:
        arguments = valid_unicode("".join(call.arguments))
        meta = {SIGNATURE: valid_unicode(call.signature), SIGNED_BY: self._request.model} if call.signature else {}
        if self._finish_reason == "length" and not is_json_object(arguments):
            meta[CUT_OFF] = "true"
        return ToolCall(
            id=valid_unicode(call.id) or mint_call_id(f"{self.response_id} {len(self._request.messages)} {position}"),
            function=FunctionCall(name=qualified.get(call.name) or valid_unicode(call.name), arguments=arguments),
            provider_meta=meta,
        )


_JSON = json.JSONDecoder(strict=False)


def _decoded(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        return None


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _label(value: Any) -> str:
    return valid_unicode(_text(value)[:_LABEL_CHARS])


def _content(value: Any) -> str:
    return _text(value) or "".join(_text(part.get("text")) for part in _objects(value) if part.get("type") == "text")


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0
