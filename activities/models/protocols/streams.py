"""Incremental parsers for server-sent events and JSON lines. They take bytes in pieces of any size."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from ....schemas import limits
from ..errors import oversized_reply


class StreamEvent(NamedTuple):
    """One event of a stream. An event without a name is called "message"."""

    name: str
    data: str


class SseParser:
    """Parses server-sent events.

    Lines are split as bytes, because `str.splitlines` also splits at U+2028 and others that JSON may hold unescaped.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, piece: bytes) -> Iterator[StreamEvent]:
        if not piece:
            return
        ends_a_crlf = self._after_cr and piece.startswith(b"\n")
        self._after_cr = piece.endswith(b"\r")
        for part in piece[ends_a_crlf:].splitlines(keepends=True):
            self._line += part
            if self._size + len(self._line) > limits.VALUE_BYTES:
                raise oversized_reply()
            if part.endswith((b"\r", b"\n")) and (event := self._end_line()):
                yield event

    def close(self) -> Iterator[StreamEvent]:
        """Yield the last event, if the server left out the blank line after it."""
        return self.feed(b"\n\n\n")

    def _end_line(self) -> StreamEvent | None:
        line = bytes(self._line).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
        self._line.clear()
        if not line:
            return self._end_event()
        field, _, value = line.partition(b":")
        if field == b"event":
            self._name = value.strip()
        elif field in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            self._size += len(line)
            # Older llama.cpp servers report a failure in a field of their own.
            if field == b"error":
                self._name = field
        return None

    def _end_event(self) -> StreamEvent | None:
        name, data = self._name or b"message", b"\n".join(self._data).strip()
        self._name, self._data, self._size = b"", [], 0
        return StreamEvent(name.decode("utf-8", "replace"), data.decode("utf-8", "replace")) if data else None


class JsonLinesParser:
    """Yields one event for each line that is not blank."""

    def __init__(self) -> None:
        self._line = bytearray()

    def feed(self, piece: bytes) -> Iterator[StreamEvent]:
        for part in piece.splitlines(keepends=True):
            self._line += part
            if len(self._line) > limits.VALUE_BYTES:
                raise oversized_reply()
            if part.endswith((b"\r", b"\n")):
                line, self._line = self._line.strip(), bytearray()
                if line:
                    yield StreamEvent("message", line.decode("utf-8", "replace"))

    def close(self) -> Iterator[StreamEvent]:
        return self.feed(b"\n")
