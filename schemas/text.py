"""Text: decoded as editors and shells save it, cut to a length, and kept from acting as markup."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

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
    """Decode UTF-8, or UTF-16 or UTF-32 as PowerShell writes them. Legacy code pages are refused, not guessed."""
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None) or _unmarked_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        byte = error.object[error.start]
        raise NotTextError(line, f"byte 0x{byte:02X} is not {name} text; save the file as UTF-8") from None


def _unmarked_encoding(raw: bytes) -> str:
    # Text has no NUL characters, so a zero in every other byte means UTF-16 that begins with ASCII.
    if len(raw) >= 4 and len(raw) % 2 == 0:
        if raw[0] and raw[2] and not raw[1] and not raw[3]:
            return "utf-16-le"
        if raw[1] and raw[3] and not raw[0] and not raw[2]:
            return "utf-16-be"
    return "utf-8"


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


def same_person(name: str) -> str:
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


def inert(text: str) -> str:
    """With the characters that steer a terminal, reorder a line or hide in it spelt out, in JSON's way."""
    return _ACTIVE.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text.replace("\r\n", "\n"))
