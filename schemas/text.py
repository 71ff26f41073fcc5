"""Text: decoded as editors and shells save it, cut to a length, and kept from acting as markup."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# NUL, and the bytes to which Windows-1252 gives no meaning.
_BINARY = re.compile(rb"[\0\x81\x8d\x8f\x90\x9d]")

# Controls but tab and newline; bidirectional overrides; zero-width spaces; and tags, which can smuggle whole words.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060\u2066-\u2069\ufeff\U000e0000-\U000e007f]")

# Words with single marks between them, which no Markdown dialect reads as markup, a link or a typographic dash.
_WORDS = re.compile(r"[^\W\d_][^\W_]*(?:(?:[ _.-]|: )[^\W_]+)*")
# Temporal allows a summary 400 bytes, its JSON encoding and metadata included.
_LABEL_BYTES = 300
_BLOCK_COLUMNS = 56


class NotTextError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")
        self.line = line
        self.message = message


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with a byte order mark, or Windows-1252. Raises NotTextError for anything else."""
    # Imported here because workflow code uses this module, and decodes nothing.
    from charset_normalizer import from_bytes

    # The library ranks by how natural the text looks, which takes a lone "§" in UTF-8 for two letters of Windows-1252.
    # So no reading is dropped for its looks, and Unicode goes first.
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
    """At most `chars` characters of the text, and a note if there were more."""
    return text if len(text) <= chars else f"{text[:chars]}… ({len(text):,} characters in all)"


def as_markdown(text: str) -> str:
    """One line of Markdown that shows the text as it is. A long one loses its middle, to fit Temporal's labels."""
    shown = [r"\u0060" if char == "`" else _visible(char) for char in text]
    if _json_bytes(shown) > _LABEL_BYTES:
        head, tail = _fitting(shown), _fitting(shown[::-1])
        shown = [*head, "…", *tail[::-1]]
    line = "".join(shown)
    return line if _WORDS.fullmatch(line) and "www." not in line.lower() else f"` {line} `"


def _visible(char: str) -> str:
    return char if char.isprintable() else json.dumps(char)[1:-1].replace("\x7f", "\\u007f")


def _json_bytes(pieces: list[str]) -> int:
    return len(json.dumps("".join(pieces), ensure_ascii=False).encode())


def _fitting(pieces: list[str]) -> list[str]:
    """As many of the first pieces as fit in half a label."""
    sizes = accumulate(_json_bytes([piece]) - len('""') for piece in pieces)
    return pieces[: sum(size <= _LABEL_BYTES // 2 for size in sizes)]


def approver_key(name: str) -> str:
    """The key under which two spellings of a name are one approver."""
    visible = "".join(char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    return " ".join(visible.casefold().split())


def as_markdown_block(text: str) -> str:
    """A code block that the text cannot close. The Temporal UI hides the end of a long line, so lines are wrapped."""
    lines = ("".join(map(_visible, line.expandtabs(4))) for line in re.split(r"\r?\n", text))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join((fence, *(row for line in lines for row in _rows(line)), fence))


def _rows(line: str) -> Iterator[str]:
    """The line in pieces that fit the panel, broken after a space where there is one. No character is dropped."""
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
    """With the characters that steer a terminal, reorder a line or hide in it spelt out, in JSON's way."""
    return _ACTIVE.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text.replace("\r\n", "\n"))


SUGGESTED_MODEL = "openai/gpt-6-luna"
"""The model that messages and a new project's files give as an example."""
