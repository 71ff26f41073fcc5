"""Decodes, repairs, shortens and formats text, and escapes it for terminals and for the Temporal UI's Markdown."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import accumulate

SUGGESTED_MODEL = "openai/gpt-6-luna"
"""The model that messages and a new project's files give as an example."""

DECIMAL_NUMBER = re.compile(r"[+-]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
"""Text that a branch or a policy compares as a number. `float` and `Decimal` would also accept `nan` and `1_000`."""

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# NUL, and the bytes to which Windows-1252 gives no meaning.
_BINARY = re.compile(rb"[\0\x81\x8d\x8f\x90\x9d]")

# Control characters except tab and newline, bidirectional overrides, zero-width spaces, and tags, which can hide words.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060\u2066-\u2069\ufeff\U000e0000-\U000e007f]")

# Words with single marks between them, which no Markdown dialect reads as markup, a link or a typographic dash.
_PLAIN_WORDS = re.compile(r"[^\W\d_][^\W_]*(?:(?:[ _.-]|: )[^\W_]+)*")
# Temporal allows a summary 400 bytes, its JSON encoding and metadata included.
_LABEL_BYTES = 300
_BLOCK_COLUMNS = 56
_LONG_WORD = re.compile(r"\S{32}(?=\S)")
# The Temporal UI replaces these anywhere in the Markdown.
_UI_PLACEHOLDER = re.compile(r"\{(?=(?:namespace|workflowId|runId)\})")


class NotTextError(ValueError):
    """Bytes are not text in any encoding that we read."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")
        self.line = line
        self.message = message


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with a byte order mark, or Windows-1252. Raises `NotTextError` for the rest."""
    if raw.isascii() and b"\0" not in raw:
        return raw.decode()
    # Imported here because most commands, and all workflow code, never get this far.
    from charset_normalizer import from_bytes

    # The library's `best()` picks the most natural-looking text, and reads a UTF-8 "°C" as Windows-1252's "Â°C". So
    # keep every encoding that can decode the bytes, and prefer Unicode.
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if match is None or (match.encoding == "cp1252" and b"\0" in raw):
        at = found.start() if (found := _BINARY.search(raw)) else 0
        raise NotTextError(raw.count(b"\n", 0, at) + 1, f"byte 0x{raw[at]:02X} is not text; save the file as UTF-8")
    return str(match)


def valid_unicode(text: str) -> str:
    """Return text that UTF-8 can encode: surrogate pairs are joined, and each lone surrogate becomes U+FFFD."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def clip(text: str, chars: int) -> str:
    """Return at most `chars` characters of the text, followed by a note if there were more."""
    return text if len(text) <= chars else f"{text[:chars]}… ({len(text):,} characters in all)"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def list_names(names: Sequence[str], escape: Callable[[str], str], most: int = 20) -> str:
    """Return the first names with commas between them, and how many more there are."""
    return ", ".join(map(escape, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def utc_time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def approver_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or invisible characters."""
    visible = "".join(char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    return " ".join(visible.casefold().split())


def as_markdown(text: str) -> str:
    """Return one line of Markdown that shows the text literally. Long text loses its middle to fit a Temporal label."""
    shown = [r"\u0060" if char == "`" else _escape_unprintable(char) for char in text]
    if _json_bytes(shown) > _LABEL_BYTES:
        head, tail = _half_label(shown), _half_label(shown[::-1])
        shown = [*head, "…", *tail[::-1]]
    line = _escape_placeholders("".join(shown))
    return line if _PLAIN_WORDS.fullmatch(line) and "www." not in line.lower() else f"` {line} `"


def _escape_unprintable(char: str) -> str:
    return char if char.isprintable() else _json_escape(char)


def _json_escape(char: str) -> str:
    return json.dumps(char)[1:-1].replace("\x7f", "\\u007f")


def _json_bytes(pieces: list[str]) -> int:
    return len(json.dumps("".join(pieces), ensure_ascii=False).encode())


def _half_label(pieces: list[str]) -> list[str]:
    """Return as many of the first pieces as fit in half a label."""
    sizes = accumulate(_json_bytes([piece]) - len('""') for piece in pieces)
    return pieces[: sum(size <= _LABEL_BYTES // 2 for size in sizes)]


def as_markdown_block(text: str) -> str:
    """Return a code block that the text cannot close. Long lines are wrapped, as the Temporal UI hides their ends."""
    lines = ("".join(map(_escape_unprintable, line.expandtabs(4))) for line in re.split(r"\r?\n", text))
    lines = map(_escape_placeholders, lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join((fence, *(row for line in lines for row in _wrap(line)), fence))


def as_markdown_json(text: str) -> str:
    """Return code that the browser wraps, unlike a block, and that is still the same JSON once it is copied."""
    lines = (_escape_placeholders("".join(map(_escape_unprintable, line))) for line in text.split("\n"))
    # The browser would show several spaces as one, and break a line only at a space or a `wbr`.
    lines = (re.sub("(?<= ) ", r"\\u0020", line).replace("`", r"\u0060") for line in lines)
    return "\n".join("`" + _LONG_WORD.sub(r"\g<0>`<wbr>`", line) + "`" for line in lines)


def _escape_placeholders(text: str) -> str:
    return _UI_PLACEHOLDER.sub(r"\\u007b", text)


def _wrap(line: str) -> Iterator[str]:
    """Split a line into pieces that fit the UI's panel, after a space if possible. No character is dropped."""
    while True:
        widths = accumulate(1 + (unicodedata.east_asian_width(char) in "WF") for char in line[:_BLOCK_COLUMNS])
        end = sum(width <= _BLOCK_COLUMNS for width in widths)
        if end == len(line):
            yield line
            return
        end = line.rfind(" ", end // 2, end) + 1 or end
        yield line[:end]
        line = line[end:]


def escape_controls(text: str) -> str:
    """Return the text with JSON escapes for characters that control a terminal, reorder a line or are invisible."""
    return _CONTROLS.sub(lambda match: _json_escape(match[0]), text.replace("\r\n", "\n"))
