"""What a wire protocol consists of: a `WireProtocol` that describes it, and a `ReplyDecoder` for its responses."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import quote

from ....schemas import limits
from ....schemas.files import Media
from ....schemas.text import valid_unicode
from ....schemas.values import FunctionCall, NativeBlock, ToolCall
from ..capabilities import ServerProfile, adapt_request
from ..errors import broken_reply, oversized_reply, stream_error
from ..json_fields import JsonObject, as_label, as_one_or_more_objects, decode_json, is_json_object
from ..types import ModelReply, ModelRequest, OnText, UsageDetails
from .names import make_call_id, wire_name

_LEADING_BLANKS = codecs.BOM_UTF8 + b" \t\r\n"
# Counted against the size limit for each part, so that an endless stream of empty parts also reaches it.
_PART_OVERHEAD_BYTES = 200


@dataclass(frozen=True, kw_only=True)
class WireProtocol:
    """An HTTP API for models. A request is a POST to `base_url + path`, whose JSON body comes from `encode`."""

    name: str
    """The value of `protocol` in the settings."""
    path: str
    """May have a query, and `{model}` for the model's name."""
    encode: Callable[[ModelRequest, ServerProfile], JsonObject]
    """Builds the body. `messages.py` has helpers for conversations; send tool names through `names.wire_name`."""
    decoder: type["ReplyDecoder"]
    profile: ServerProfile = field(default_factory=ServerProfile)
    """What servers of this protocol accept, unless a `ServerQuirk` says otherwise. `encode` is free to ignore it."""
    version: str = ""
    """Appended to a base URL that does not end in a version, such as "/v1"."""
    key_header: str = "Authorization"
    """The header for the API key. "Authorization" gets "Bearer KEY", and any other gets the bare key."""
    adapt: Callable[[ModelRequest, ServerProfile], ModelRequest] = adapt_request
    """Runs before `encode`, and removes the settings that the model does not accept."""
    headers: Callable[[ModelRequest, ServerProfile], dict[str, str]] = lambda request, server: {}
    """Returns any other headers to send."""
    media: Mapping[Media, str] = field(default_factory=dict)
    """The kinds of file that `encode` can send, each with a regular expression for the models that read it."""

    def path_for(self, model: str) -> str:
        return self.path.format(model=quote(model.removeprefix("models/"), safe="", errors="replace"))


@dataclass
class ReplyPart:
    """One block of a reply: some reasoning, some text or one tool call."""

    kind: Literal["reasoning", "text", "call"]
    pieces: list[str] = field(default_factory=list)
    """The fragments of the text, or of the call's JSON arguments."""
    fields: JsonObject = field(default_factory=dict)
    """Data that must go back to the model with this part, such as a signature. See `messages.blocks_of`."""
    call_id: str = ""
    name: str = ""
    meta: dict[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return valid_unicode("".join(self.pieces))


class ReplyDecoder(ABC):
    """Builds a `ModelReply` from the bytes of one response, without any I/O.

    This class splits the body into JSON objects, whether it is a stream or a single document. It also raises
    `ModelError` for an object with an `error` field, a reply over the size limit, and a stream that stops early.

    A subclass implements `read` and `read_usage`. In `read` it calls `add_text`, `add_reasoning` and `add_call` as
    content arrives, and `end` at the last event. It should ignore what it does not know, and read fields with the
    `as_*` functions of `json_fields`, since a server can send anything.
    """

    JSON_LINES: ClassVar[bool] = False
    """Whether a stream has one JSON object on each line, instead of server-sent events."""
    END_MARKER: ClassVar[str | None] = None
    """The data of an event that ends the stream, if the protocol has one that is not JSON."""

    def __init__(self, request: ModelRequest, on_text: OnText | None = None, usage: UsageDetails | None = None) -> None:
        self.request = request
        self.usage = usage or UsageDetails()
        self.parts: list[ReplyPart] = []
        self.finish_reason = ""
        self.refused = False
        self.has_completion = False
        """The response holds at least the start of a reply."""
        self.complete = False
        """The reply is whole, though events such as token counts may follow."""
        self.done = False
        """The last event has arrived, and anything after it is ignored."""
        self.is_stream: bool | None = None
        self.size = 0
        """The bytes that count against the size limit."""
        self.native_blocks: tuple[NativeBlock, ...] = ()
        """Set by `finish` to the reply's layout, if any part has `fields`."""
        self._on_text = on_text
        self._parser = _LineParser() if self.JSON_LINES else _SseParser()
        self._document = bytearray()
        self._has_event = False
        self._call_count = 0
        self._model = ""
        self.setup()

    # What a subclass implements.

    @abstractmethod
    def read(self, chunk: JsonObject, raw: str) -> None:
        """Handle one JSON object of the response. `raw` is the text that it came from, for error messages."""

    @abstractmethod
    def read_usage(self, chunk: JsonObject) -> None:
        """Record the object's token counts with `self.usage.count`. This runs before `read`, and also for errors."""

    def setup(self) -> None:  # noqa: B027 - optional
        """Initialize any state that the subclass keeps between events."""

    def final_parts(self) -> list[ReplyPart]:
        """Return the parts of the finished reply."""
        return self.parts

    # What a subclass calls.

    def add_text(self, text: str) -> None:
        if text:
            self.append(self._open_part("text"), text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self.append(self._open_part("reasoning"), text)

    def add_call(self, call_id: str, name: str, arguments: str, fields: JsonObject | None = None) -> None:
        """Add a whole tool call. `name` is the wire name, `arguments` is JSON, and an empty id gets a generated one."""
        self.append(self.start_part(ReplyPart("call", fields=fields or {}, call_id=call_id, name=name)), arguments)

    def end(self, reason: str | None = None) -> None:
        """Mark the last event. Give a reason only if the reply ended abnormally: "length" means the token limit."""
        self.done = self.has_completion = True
        self.set_finish_reason(reason)

    def set_finish_reason(self, abnormal_reason: str | None) -> None:
        self.finish_reason = abnormal_reason or ("tool_calls" if self._call_count else "stop")

    def identify(self, response_id: Any, model: Any) -> None:
        """Record the response's id and the model's name, unless they are known already."""
        self.usage.response_id = self.usage.response_id or as_label(response_id)
        self._model = self._model or as_label(model)

    def start_part(self, part: ReplyPart) -> ReplyPart:
        """Add a part to the reply, and return it for `append`."""
        if part.kind == "call":
            self.check_call_limit(self._call_count)
            self._call_count += 1
        self.size += _PART_OVERHEAD_BYTES
        self.counted(part.call_id + part.name + (json.dumps(part.fields) if part.fields else ""))
        self.parts.append(part)
        return part

    def append(self, part: ReplyPart, text: str, *, live: bool = True) -> None:
        """Add a fragment to a part. Reply text is also streamed to the caller, unless `live` is false."""
        if text:
            part.pieces.append(self.counted(text))
            self.usage.has_reasoning |= part.kind == "reasoning"
            if live and part.kind == "text" and self._on_text:
                self._on_text(valid_unicode(text))

    def counted(self, text: str) -> str:
        """Count text against the size limit, and return it."""
        self.size += len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))
        self.usage.received_bytes = max(self.usage.received_bytes, self.size)
        if self.size > limits.VALUE_BYTES:
            raise oversized_reply()
        return text

    def check_call_limit(self, calls_so_far: int) -> None:
        if calls_so_far >= limits.CALLS_PER_REPLY:
            raise oversized_reply(f"has more than {limits.CALLS_PER_REPLY} tool calls")

    # What the backend calls.

    def feed(self, piece: bytes) -> None:
        """Read the next bytes of the body."""
        # Detect the format from the body, because servers that ignore `stream` also get the content type wrong.
        if self.is_stream is None:
            piece = piece.lstrip(_LEADING_BLANKS)
            if not piece:
                return
            self.is_stream = self.JSON_LINES or not piece.startswith((b"{", b"["))
        if not self.is_stream:
            self._document += piece
            if len(self._document) > limits.VALUE_BYTES:
                raise oversized_reply()
        elif not self.done:
            for event in self._parser.feed(piece):
                self._read_event(event)

    def finish(self) -> ModelReply:
        """Return the reply once the body has ended."""
        if self._document:
            self._read_json(self._document.decode("utf-8", "replace"))
        elif not self.done:
            self._read_unterminated_event()
        if not (self.done or self.complete) and (self.is_stream or self.has_completion):
            raise broken_reply("the stream ended before the reply was complete")
        if not self.has_completion:
            raise broken_reply("the server answered HTTP 200 with no completion")

        parts = self.final_parts()
        if any(part.fields for part in parts):
            self.native_blocks = tuple(_native_block(part) for part in parts if part.fields or part.kind != "reasoning")
        return ModelReply(
            content="".join(part.text for part in parts if part.kind == "text"),
            thinking="\n\n".join(filter(None, (part.text for part in parts if part.kind == "reasoning"))),
            calls=self._tool_calls([part for part in parts if part.kind == "call"]),
            finish_reason="refusal" if self.refused else self.finish_reason,
            model=self._model or self.request.model,
            usage=self.usage.totals,
        )

    def _read_unterminated_event(self) -> None:
        last = next(self._parser.close(), None)
        if last is None and not self._has_event:
            raise broken_reply("the server answered HTTP 200 with neither events nor JSON; check the base URL")
        if last and (last.data == self.END_MARKER or is_json_object(last.data)):
            self._read_event(last)

    def _read_event(self, event: "_StreamEvent") -> None:
        self._has_event = True
        if self.done:
            return
        if event.data == self.END_MARKER:
            self.done = True
        elif event.name == "error":
            raise stream_error(decode_json(event.data), event.data)
        elif (event.name == "message" and event.data != "[DONE]") or is_json_object(event.data):
            self._read_json(event.data)

    def _read_json(self, raw: str) -> None:
        document = decode_json(raw)
        if document is None:
            raise broken_reply(f"the server answered HTTP 200 with broken JSON: {raw}")
        for chunk in as_one_or_more_objects(document):
            self.read_usage(chunk)
            if chunk.get("error") or "error" in (chunk.get("object"), chunk.get("type")):
                raise stream_error(chunk, raw)
            self.read(chunk, raw)

    def _open_part(self, kind: Literal["reasoning", "text"]) -> ReplyPart:
        """Return the last part if it is of this kind and unsigned, or else a new one."""
        last = self.parts[-1] if self.parts else None
        return last if last and last.kind == kind and not last.fields else self.start_part(ReplyPart(kind))

    def _tool_calls(self, parts: list[ReplyPart]) -> tuple[ToolCall, ...]:
        if not parts:
            return ()
        known = (*self.request.known_tools, *(tool.qualified for tool in self.request.tools))
        qualified = {wire_name(name): name for name in known}
        seed = f"{self.usage.response_id} {len(self.request.messages)}"
        calls = []
        for position, part in enumerate(parts):
            function = FunctionCall(name=qualified.get(part.name) or valid_unicode(part.name), arguments=part.text)
            call_id = valid_unicode(part.call_id) or make_call_id(f"{seed} {position}")
            calls.append(ToolCall(id=call_id, function=function, provider_meta=part.meta))
        return tuple(calls)


def _native_block(part: ReplyPart) -> NativeBlock:
    return NativeBlock(
        kind=part.kind,
        fields=json.dumps(part.fields, separators=(",", ":")) if part.fields else "",
        length=len(part.text) if part.kind == "text" else 0,
    )


class _StreamEvent(NamedTuple):
    """One event of a stream. An event without a name is called "message"."""

    name: str
    data: str


class _LineParser:
    """Splits a byte stream into lines, and yields each line that is not blank as an event.

    Lines are split as bytes, because `str.splitlines` also splits at U+2028 and others that JSON may hold unescaped.
    """

    def __init__(self) -> None:
        self.event_size = 0
        self._line = bytearray()
        self._after_cr = False

    def feed(self, piece: bytes) -> Iterator[_StreamEvent]:
        if not piece:
            return
        ends_a_crlf = self._after_cr and piece.startswith(b"\n")
        self._after_cr = piece.endswith(b"\r")
        for part in piece[ends_a_crlf:].splitlines(keepends=True):
            self._line += part
            if self.event_size + len(self._line) > limits.VALUE_BYTES:
                raise oversized_reply()
            if part.endswith((b"\r", b"\n")):
                line, self._line = bytes(self._line), bytearray()
                if event := self.read_line(line):
                    yield event

    def close(self) -> Iterator[_StreamEvent]:
        """Yield the last event, if the server left out the line ends after it."""
        return self.feed(b"\n\n\n")

    def read_line(self, line: bytes) -> _StreamEvent | None:
        return _StreamEvent("message", data.decode("utf-8", "replace")) if (data := line.strip()) else None


class _SseParser(_LineParser):
    """Parses server-sent events, each of which ends at a blank line."""

    def __init__(self) -> None:
        super().__init__()
        self._name = b""
        self._data: list[bytes] = []

    def read_line(self, line: bytes) -> _StreamEvent | None:
        if not (line := line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)):
            name, data = self._name or b"message", b"\n".join(self._data).strip()
            self._name, self._data, self.event_size = b"", [], 0
            return _StreamEvent(name.decode("utf-8", "replace"), data.decode("utf-8", "replace")) if data else None
        key, _, value = line.partition(b":")
        if key == b"event":
            self._name = value.strip()
        elif key in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            self.event_size += len(line)
            # Older llama.cpp servers report a failure in a field of their own.
            if key == b"error":
                self._name = key
        return None
