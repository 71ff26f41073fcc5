"""Text: decoded as editors and shells save it, cut to a length, and kept from acting as markup."""

import codecs
import json
import re
import unicodedata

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
    """One line of Markdown that shows the text as it is. It is short, since Temporal limits a label to 400 bytes."""
    line = "".join(char if char.isprintable() else " " for char in text[:90])
    if re.fullmatch(r"[A-Za-z0-9 :_.-]*", line) and not re.search(r"\b_|_\b|www\.|^\W|^\d+\.", line):
        return line
    return f"` {line.replace('`', chr(39))} `"


def same_person(name: str) -> str:
    """The key under which two spellings of a name are one approver."""
    visible = "".join(char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    return " ".join(visible.casefold().split())


def as_markdown_block(text: str) -> str:
    """A code block that the text cannot close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{inert(text)}\n{fence}"


def inert(text: str) -> str:
    """With the characters that steer a terminal, reorder a line or hide in it spelt out, in JSON's way."""
    return _ACTIVE.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text.replace("\r\n", "\n"))
