"""Sprig's functions for text. As in Go, lengths and offsets count bytes."""

import base64
import binascii
import hashlib
import re
import zlib
from collections.abc import Callable
from typing import Any

from ..context import check_bytes, fail_if_strict, is_strict
from ..conversion import BYTES_TYPE
from ..errors import FunctionError
from ..fmt import format_value, quote
from ..values import GoSlice, StringMap, byte_length, check_size, from_bytes, to_bytes, valid_text
from .gotpl_adapter import call_gotpl

_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_CONNECTORS = "-_" + _SPACES
_WORD_START = re.compile(rf"(?:\A|(?<=[\0-/:-@\[-^`{{-\x7f{_SPACES}]))[^\0-`{{-\x7f{_SPACES}]")


def to_string(value: Any) -> str:
    return (
        from_bytes(bytes(value)) if isinstance(value, GoSlice) and value.go_type == BYTES_TYPE else format_value(value)
    )


def _strings(value: Any) -> list[str]:
    """Return the items of a list, or a single value, as strings, leaving out nulls."""
    check_size(value)
    return [to_string(item) for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]


def _change_case(name: str, convert: Callable[[str], str], text: str) -> str:
    """Map each character to exactly one character, whatever its neighbours, as Go does.

    Python's `convert` is faster, but turns `ß` into `SS` and treats a final sigma specially.
    """
    if text.isascii():
        return convert(text)
    text = valid_text(text)
    if len(mapped := convert(text)) == len(text) and "Σ" not in text:
        return mapped
    return text.translate({ord(character): call_gotpl(name, character) for character in set(text)})


def _upper(text: str) -> str:
    return _change_case("upper", str.upper, text)


def _lower(text: str) -> str:
    return _change_case("lower", str.lower, text)


def _title(text: str) -> str:
    def capitalise(letter: re.Match[str]) -> str:
        return letter[0].upper() if letter[0].isascii() else call_gotpl("title", letter[0])

    return _WORD_START.sub(capitalise, valid_text(text))


def _camel_case(text: str) -> str:
    body = text.lstrip(_CONNECTORS)
    if not body:
        return text + text[-1:]
    words = re.sub(f"[{_CONNECTORS}]([^{_CONNECTORS}])|([^{_CONNECTORS}]+)", _camel_word, body[1:])
    return text[: len(text) - len(body)] + _upper(body[0]) + words


def _camel_word(match: re.Match[str]) -> str:
    return _upper(match[1]) if match[1] else _lower(match[2])


def _words(text: str) -> list[str]:
    """Split at whitespace. Sprig's `nospace` and `initials` do this by bytes, which garbles non-ASCII text."""
    return re.findall(f"[^{_SPACES}]+", text)


def _repeat(count: int, text: str) -> str:
    if count < 0:
        raise FunctionError("the count cannot be negative")
    check_bytes(count * byte_length(text))
    return text * count


def _replace(old: str, new: str, text: str) -> str:
    check_bytes(len(text) + text.count(old) * (len(new) - len(old)))
    return text.replace(old, new)


def _indent(width: int, text: str) -> str:
    margin = _repeat(width, " ")
    return margin + _replace("\n", "\n" + margin, text)


def _decode_cut(raw: bytes) -> str:
    """Decode text that may have been cut inside a character. A strict template drops that character."""
    return raw.decode(errors="ignore") if is_strict() else from_bytes(raw)


def _truncate(count: int, text: str) -> str:
    return _decode_cut(to_bytes(text[:count])[:count] if count >= 0 else to_bytes(text[count:])[count:])


def _substring(start: int, end: int, text: str) -> str:
    raw = to_bytes(text)
    first, last = max(start, 0), end if start < 0 or 0 <= end <= len(raw) else len(raw)
    if not first <= last <= len(raw):
        raise FunctionError(f"{start} to {end} is out of range, as the text has {len(raw)} bytes")
    return from_bytes(raw[first:last])


def _abbreviate(width: int, text: str, offset: int = 0) -> str:
    raw = to_bytes(text)
    if width < 4 or (offset > 0 and width < 7) or len(raw) <= width:
        return text
    offset = min(offset, len(raw) - (width - 3))
    if offset <= 4:
        return _decode_cut(raw[: width - 3]) + "..."
    return "..." + _abbreviate(width - 3, _decode_cut(raw[offset:]))


def _wrap(width: int, text: str, separator: str = "\n", *, split_words: bool = False) -> str:
    raw, width = to_bytes(text), max(width, 1)
    lines, start = [], 0
    while len(raw) - start > width:
        if raw[start] == ord(" "):
            start += 1
            continue
        space = raw.rfind(b" ", start, start + width + 1)
        if space < 0 and not split_words and (space := raw.find(b" ", start + width)) < 0:
            break
        lines.append(raw[start : space if space >= 0 else start + width])
        start = space + 1 if space >= 0 else start + width
    check_bytes(len(lines) * len(separator))
    return from_bytes(to_bytes(separator or "\n").join([*lines, raw[start:]]))


def _join(separator: str, value: Any) -> str:
    parts = _strings(value)
    check_bytes(len(separator) * (len(parts) - 1))
    return separator.join(parts)


def _split(separator: str, text: str, count: int = -1) -> list[str]:
    if count == 0:
        return []
    if separator:
        return text.split(separator, count - 1 if count > 0 else -1)
    return [*text[: count - 1], text[count - 1 :]] if 0 < count < len(text) else list(text)


def _numbered(parts: list[str]) -> StringMap:
    """Return the dict that `split` gives, whose keys are `_0`, `_1` and so on."""
    return StringMap((f"_{index}", part) for index, part in enumerate(parts))


def _to_strings(value: Any) -> GoSlice:
    return GoSlice(
        _strings(value), "[]string", nil=isinstance(value, GoSlice) and value.nil and value.go_type == "[]string"
    )


def _sort(value: Any) -> GoSlice:
    items = _to_strings(value) if isinstance(value, list) else GoSlice([to_string(value)], "[]string")
    items.sort()
    return items


def _base64_decode(text: str) -> str:
    compact = text.replace("\r", "").replace("\n", "")
    if len(compact) % 4 == 0 and re.fullmatch(r"[A-Za-z0-9+/]*+={0,2}", compact):
        return from_bytes(binascii.a2b_base64(compact))
    fail_if_strict("the text is not Base64")
    # Sprig returns its error message as the result.
    return call_gotpl("b64dec", valid_text(text))


def _base32_decode(text: str) -> str:
    try:
        return from_bytes(base64.b32decode(text.replace("\r", "").replace("\n", "")))
    except ValueError:
        fail_if_strict("the text is not Base32")
        return call_gotpl("b32dec", valid_text(text))


def _from_gotpl(name: str) -> Callable[[str], str]:
    return lambda text: call_gotpl(name, valid_text(text))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "upper": _upper,
    "lower": _lower,
    "title": _title,
    **{name: _from_gotpl(name) for name in ("untitle", "swapcase", "snakecase", "kebabcase")},
    "camelcase": _camel_case,
    "initials": lambda text: "".join(word[0] for word in _words(text)),
    "nospace": lambda text: "".join(_words(text)),
    "trim": lambda text: text.strip(_SPACES),
    **dict.fromkeys(("trimAll", "trimall"), lambda characters, text: text.strip(characters)),
    "trimPrefix": lambda prefix, text: text.removeprefix(prefix),
    "trimSuffix": lambda suffix, text: text.removesuffix(suffix),
    "contains": lambda part, text: part in text,
    "hasPrefix": lambda prefix, text: text.startswith(prefix),
    "hasSuffix": lambda suffix, text: text.endswith(suffix),
    "plural": lambda one, many, count: one if count == 1 else many,
    "repeat": _repeat,
    "replace": _replace,
    "indent": _indent,
    "nindent": lambda width, text: "\n" + _indent(width, text),
    "trunc": _truncate,
    "substr": _substring,
    "abbrev": _abbreviate,
    "abbrevboth": lambda offset, width, text: _abbreviate(width, text, offset),
    "wrap": _wrap,
    "wrapWith": lambda width, separator, text: _wrap(width, text, separator, split_words=True),
    "toString": to_string,
    "toStrings": _to_strings,
    "quote": lambda *values: " ".join(map(quote, _strings(values))),
    "squote": lambda *values: " ".join(f"'{text}'" for text in _strings(values)),
    "cat": lambda *values: " ".join(_strings(values)),
    "join": _join,
    "splitList": lambda separator, text: GoSlice(_split(separator, text), "[]string"),
    "split": lambda separator, text: _numbered(_split(separator, text)),
    "splitn": lambda separator, count, text: _numbered(_split(separator, text, count)),
    "sortAlpha": _sort,
    "b64enc": lambda text: base64.b64encode(to_bytes(text)).decode(),
    "b64dec": _base64_decode,
    "b32enc": lambda text: base64.b32encode(to_bytes(text)).decode(),
    "b32dec": _base32_decode,
    "sha1sum": lambda text: hashlib.sha1(to_bytes(text), usedforsecurity=False).hexdigest(),
    "sha256sum": lambda text: hashlib.sha256(to_bytes(text)).hexdigest(),
    "sha512sum": lambda text: hashlib.sha512(to_bytes(text)).hexdigest(),
    "adler32sum": lambda text: str(zlib.adler32(to_bytes(text))),
}
