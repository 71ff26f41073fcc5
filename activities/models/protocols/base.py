"""A reply, put together from the bytes of a response: what all formats share. No I/O happens here.

A stream is a reply only once its format's last event has come. Unknown events and fields are ignored.
"""

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ....schemas import limits
from ....schemas.values import FunctionCall, NativeBlock, ToolCall
from ..errors import broken_reply, oversized_reply, stream_error
from ..json_fields import as_label, as_objects, decoded, is_json_object, valid_unicode
from ..types import ModelReply, ModelRequest, UsageDetails
from .names import mint_call_id, wire_name
from .streams import Event, EventSplitter, LineSplitter

_BLANK = codecs.BOM_UTF8 + b" \t\r\n"
_PART_BYTES = 200


@dataclass
class Part:
    """One block of a reply."""

    kind: Literal["reasoning", "text", "call"]
    pieces: list[str] = field(default_factory=list)
    """Of its text, or of a call's arguments."""
    fields: dict[str, Any] = field(default_factory=dict)
    """What the model must get back with it."""
    call_id: str = ""
    name: str = ""
    meta: dict[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return valid_unicode("".join(self.pieces))


class Decoder:
    """Feed it a response's body, then call `finish`. Either may raise `ModelError`."""

    IN_LINES: ClassVar[bool] = False
    END_MARKER: ClassVar[str | None] = None

    def __init__(
        self, request: ModelRequest, on_text: Callable[[str], None] | None = None, metering: UsageDetails | None = None
    ) -> None:
        self.done = False
        """The last event has come; whatever follows is ignored."""
        self.complete = False
        """The reply is whole, though more may be said about it."""
        self.metering = metering or UsageDetails()
        self.blocks: tuple[NativeBlock, ...] = ()
        """After `finish`: the reply's layout, if any of it must go back to the model."""
        self._request = request
        self._on_text = on_text
        self._events = LineSplitter() if self.IN_LINES else EventSplitter()
        self._is_stream: bool | None = None
        self._document = bytearray()
        self._size = 0
        self._has_event = False
        self._has_completion = False
        self._parts: list[Part] = []
        self._call_count = 0
        self._finish_reason = ""
        self._refused = False
        self._model = ""
        self._start()

    def feed(self, piece: bytes) -> None:
        # The body says what it is: servers that ignore `stream` also get the content type wrong.
        if self._is_stream is None:
            piece = piece.lstrip(_BLANK)
            if not piece:
                return
            self._is_stream = self.IN_LINES or not piece.startswith((b"{", b"["))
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
        if not (self.done or self.complete) and (self._is_stream or self._has_completion):
            raise broken_reply("the stream ended before the reply was complete")
        if not self._has_completion:
            raise broken_reply("the server answered HTTP 200 with no completion")

        parts = self._finished_parts()
        if any(part.fields for part in parts):
            self.blocks = tuple(_native(part) for part in parts if part.fields or part.kind != "reasoning")
        calls = self._finished_calls([part for part in parts if part.kind == "call"])
        return ModelReply(
            content="".join(part.text for part in parts if part.kind == "text"),
            thinking="\n\n".join(filter(None, (part.text for part in parts if part.kind == "reasoning"))),
            calls=calls,
            finish_reason="refusal" if self._refused else self._finish_reason,
            model=self._model or self._request.model,
            usage=self.metering.usage,
        )

    def _start(self) -> None:
        """Set up what this format keeps between its events."""

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        """Take the counts in one JSON object of the response, which may be an error."""
        raise NotImplementedError

    def _read(self, chunk: dict[str, Any], text: str) -> None:
        """Take one JSON object of the response, which is not an error. `text` is where it came from."""
        raise NotImplementedError

    def _finished_parts(self) -> list[Part]:
        return self._parts

    def _read_last_event(self) -> None:
        last = next(self._events.close(), None)
        if last is None and not self._has_event:
            raise broken_reply("the server answered HTTP 200 with neither events nor JSON; check the base URL")
        if last and (last.data == self.END_MARKER or is_json_object(last.data)):
            self._read_event(last)

    def _read_event(self, event: Event) -> None:
        self._has_event = True
        if self.done:
            return
        if event.data == self.END_MARKER:
            self.done = True
        elif event.name == "error":
            raise stream_error(decoded(event.data), event.data)
        elif (event.name == "message" and event.data != "[DONE]") or is_json_object(event.data):
            self._read_json(event.data)

    def _read_json(self, text: str) -> None:
        document = decoded(text)
        if document is None:
            raise broken_reply(f"the server answered HTTP 200 with broken JSON: {text}")
        for chunk in as_objects(document) or as_objects([document]):
            self._read_usage(chunk)
            if chunk.get("error") or "error" in (chunk.get("object"), chunk.get("type")):
                raise stream_error(chunk, text)
            self._read(chunk, text)

    def _name(self, response_id: Any, model: Any) -> None:
        self.metering.response_id = self.metering.response_id or as_label(response_id)
        self._model = self._model or as_label(model)

    def _begin(self, part: Part) -> Part:
        if part.kind == "call":
            self._make_room_for_call(self._call_count)
            self._call_count += 1
        self._size += _PART_BYTES
        self._counted(part.call_id + part.name + (json.dumps(part.fields) if part.fields else ""))
        self._parts.append(part)
        return part

    def _latest(self, kind: Literal["reasoning", "text"]) -> Part:
        """The last part if more of this kind can join it, else a new one."""
        last = self._parts[-1] if self._parts else None
        return last if last and last.kind == kind and not last.fields else self._begin(Part(kind))

    def _add(self, part: Part, text: str, *, live: bool = True) -> None:
        if text:
            part.pieces.append(self._counted(text))
            if live and part.kind == "text" and self._on_text:
                self._on_text(valid_unicode(text))

    def _stop(self, early_reason: str | None) -> None:
        self._finish_reason = early_reason or ("tool_calls" if self._call_count else "stop")

    def _make_room_for_call(self, count: int) -> None:
        if count >= limits.CALLS_PER_REPLY:
            raise oversized_reply(f"has more than {limits.CALLS_PER_REPLY} tool calls")

    def _counted(self, text: str) -> str:
        self._size += len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))
        self.metering.received_bytes = max(self.metering.received_bytes, self._size)
        if self._size > limits.VALUE_BYTES:
            raise oversized_reply()
        return text

    def _finished_calls(self, parts: list[Part]) -> tuple[ToolCall, ...]:
        if not parts:
            return ()
        known = (*self._request.known_tools, *(tool.qualified for tool in self._request.tools))
        qualified = {wire_name(name): name for name in known}
        seed = f"{self.metering.response_id} {len(self._request.messages)}"
        calls = []
        for position, part in enumerate(parts):
            function = FunctionCall(name=qualified.get(part.name) or valid_unicode(part.name), arguments=part.text)
            call_id = valid_unicode(part.call_id) or mint_call_id(f"{seed} {position}")
            calls.append(ToolCall(id=call_id, function=function, provider_meta=part.meta))
        return tuple(calls)


def _native(part: Part) -> NativeBlock:
    return NativeBlock(
        kind=part.kind,
        fields=json.dumps(part.fields, separators=(",", ":")) if part.fields else "",
        length=len(part.text) if part.kind == "text" else 0,
    )
