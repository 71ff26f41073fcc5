"""Sprig's functions for text. Lengths and offsets count bytes."""

import base64
import binascii
import hashlib
import re
import zlib
from collections.abc import Callable
from typing import Any

from gotpl.funcs.sprig import strings as sprig

from .errors import CallError
from .model import Slice, StringMap, byte_length, check_size, from_bytes, to_bytes, valid_text
from .printing import quote, show
from .records import BYTES
from .rendering import check_bytes, refuse_if_strict, strict

_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_CONNECTORS = "-_" + _SPACES
_WORD_START = re.compile(rf"(?:\A|(?<=[\0-/:-@\[-^`{{-\x7f{_SPACES}]))[^\0-`{{-\x7f{_SPACES}]")


def to_string(value: Any) -> str:
    return from_bytes(bytes(value)) if isinstance(value, Slice) and value.go_type == BYTES else show(value)


def _strings(value: Any) -> list[str]:
    check_size(value)
    return [to_string(item) for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]


def _recase(text: str, whole: Callable[[str], str], single: Callable[[str], str]) -> str:
    """Go maps each character to one, whatever stands beside it; Python makes `SS` of `ß`."""
    if text.isascii():
        return whole(text)
    text = valid_text(text)
    if len(mapped := whole(text)) == len(text) and "Σ" not in text:
        return mapped
    return text.translate({ord(character): single(character) for character in set(text)})


def _upper(text: str) -> str:
    return _recase(text, str.upper, sprig.upper)


def _lower(text: str) -> str:
    return _recase(text, str.lower, sprig.lower)


def _camel_case(text: str) -> str:
    body = text.lstrip(_CONNECTORS)
    if not body:
        return text + text[-1:]
    words = re.sub(f"[{_CONNECTORS}]([^{_CONNECTORS}])|([^{_CONNECTORS}]+)", _camel_word, body[1:])
    return text[: len(text) - len(body)] + _upper(body[0]) + words


def _camel_word(found: re.Match[str]) -> str:
    return _upper(found[1]) if found[1] else _lower(found[2])


def _words(text: str) -> list[str]:
    """Split by characters, where Sprig's `nospace` and `initials` take bytes and garble text that is not ASCII."""
    return re.findall(f"[^{_SPACES}]+", text)


def _repeat(count: int, text: str) -> str:
    if count < 0:
        raise CallError("the count cannot be negative")
    check_bytes(count * byte_length(text))
    return text * count


def _replace(old: str, new: str, text: str) -> str:
    check_bytes(len(text) + text.count(old) * (len(new) - len(old)))
    return text.replace(old, new)


def _indent(width: int, text: str) -> str:
    margin = _repeat(width, " ")
    return margin + _replace("\n", "\n" + margin, text)


def _cut_text(raw: bytes) -> str:
    """A strict template leaves out a character that the cut has split."""
    return raw.decode(errors="ignore") if strict() else from_bytes(raw)


def _truncate(count: int, text: str) -> str:
    return _cut_text(to_bytes(text[:count])[:count] if count >= 0 else to_bytes(text[count:])[count:])


def _substring(start: int, end: int, text: str) -> str:
    raw = to_bytes(text)
    first, last = max(start, 0), end if start < 0 or 0 <= end <= len(raw) else len(raw)
    if not first <= last <= len(raw):
        raise CallError(f"{start} to {end} is out of range, as the text has {len(raw)} bytes")
    return from_bytes(raw[first:last])


def _abbreviate(width: int, text: str, offset: int = 0) -> str:
    raw = to_bytes(text)
    if width < 4 or (offset > 0 and width < 7) or len(raw) <= width:
        return text
    offset = min(offset, len(raw) - (width - 3))
    if offset <= 4:
        return _cut_text(raw[: width - 3]) + "..."
    return "..." + _abbreviate(width - 3, _cut_text(raw[offset:]))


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
    return StringMap((f"_{index}", part) for index, part in enumerate(parts))


def _to_strings(value: Any) -> Slice:
    return Slice(
        _strings(value), "[]string", nil=isinstance(value, Slice) and value.nil and value.go_type == "[]string"
    )


def _sort(value: Any) -> Slice:
    items = _to_strings(value) if isinstance(value, list) else Slice([to_string(value)], "[]string")
    items.sort()
    return items


def _base64_decode(text: str) -> str:
    compact = text.replace("\r", "").replace("\n", "")
    if len(compact) % 4 == 0 and re.fullmatch(r"[A-Za-z0-9+/]*+={0,2}", compact):
        return from_bytes(binascii.a2b_base64(compact))
    refuse_if_strict("the text is not Base64")
    # Sprig returns the complaint as the result.
    return sprig.b64dec(valid_text(text))


def _base32_decode(text: str) -> str:
    try:
        return from_bytes(base64.b32decode(text.replace("\r", "").replace("\n", "")))
    except ValueError:
        refuse_if_strict("the text is not Base32")
        return sprig.b32dec(valid_text(text))


def _on_valid_text(function: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: function(valid_text(text))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "upper": _upper,
    "lower": _lower,
    "title": lambda text: _WORD_START.sub(lambda found: sprig.title(found[0]), valid_text(text)),
    "untitle": _on_valid_text(sprig.untitle),
    "swapcase": _on_valid_text(sprig.swapcase),
    "snakecase": _on_valid_text(sprig.snakecase),
    "kebabcase": _on_valid_text(sprig.kebabcase),
    "camelcase": _camel_case,
    "initials": lambda text: "".join(word[0] for word in _words(text)),
    "nospace": lambda text: "".join(_words(text)),
    "trim": lambda text: text.strip(_SPACES),
    "trimAll": sprig.trim_all,
    "trimall": sprig.trim_all,
    "trimPrefix": sprig.trim_prefix,
    "trimSuffix": sprig.trim_suffix,
    "contains": sprig.contains,
    "hasPrefix": sprig.has_prefix,
    "hasSuffix": sprig.has_suffix,
    "plural": sprig.plural,
    "hello": sprig.hello,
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
    **dict.fromkeys(("base", "osBase"), sprig.path_base),
    **dict.fromkeys(("dir", "osDir"), sprig.path_dir),
    **dict.fromkeys(("ext", "osExt"), sprig.path_ext),
    **dict.fromkeys(("clean", "osClean"), sprig.path_clean),
    **dict.fromkeys(("isAbs", "osIsAbs"), sprig.path_is_abs),
    "toString": to_string,
    "toStrings": _to_strings,
    "quote": lambda *values: " ".join(map(quote, _strings(values))),
    "squote": lambda *values: " ".join(f"'{text}'" for text in _strings(values)),
    "cat": lambda *values: " ".join(_strings(values)),
    "join": _join,
    "splitList": lambda separator, text: Slice(_split(separator, text), "[]string"),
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
