"""The lines of a stream, as they arrive and however they were saved. No line's fault affects another."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...schemas import limits
from ...schemas.errors import RefusedError

LINE_CHARS = 16 * limits.MIB

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# No decoder yields a lone surrogate, so one can stand for the bytes that are not text.
_UNDECODED = "\udcff"
_MARK_UNDECODED = "chainwright-batch"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, getattr(error, "end", 0)))
# Files that were joined with `cat` have marks within them, and DOS ends a file with Ctrl-Z.
_PADDING = re.compile(r"\A\ufeff+|\A[\0\x1a]+\Z")


class Line(NamedTuple):
    number: int
    """From 1."""
    text: str
    """With its newline. Of a line that is too long, only the beginning."""

    @property
    def fault(self) -> str | None:
        if len(self.text.removesuffix("\n")) > LINE_CHARS:
            return f"a line may have up to {LINE_CHARS:,} characters; run this input alone, with --input-file"
        if _UNDECODED in self.text:
            return "it has bytes that are not text; save the file as UTF-8"
        return None


def read_lines(stream: "io.BufferedReader[Any]", name: str) -> Iterator[Line]:
    try:
        head = stream.peek(4)[:4]
        if head.startswith(_WORKBOOKS):
            raise RefusedError(f"{name}: this is a workbook or an archive; save the sheet as CSV")
        text = io.TextIOWrapper(stream, json.detect_encoding(head), _MARK_UNDECODED)
        for number, line in enumerate(iter(lambda: text.readline(LINE_CHARS + 1), ""), 1):
            rest = line
            while len(rest) > LINE_CHARS and not rest.endswith("\n"):
                rest = text.readline(LINE_CHARS + 1)
            yield Line(number, line if len(line) > LINE_CHARS else _PADDING.sub("", line))
    except OSError as error:
        raise RefusedError(f"{name}: cannot read the input: {error.strerror}") from None
