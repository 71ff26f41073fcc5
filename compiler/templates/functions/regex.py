"""Sprig's regular expressions. RE2 has Go's syntax, and takes time linear in the length of the text."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import re2

from ..context import check_bytes, check_time, suppress_unless_strict
from ..errors import FunctionError
from ..values import GoSlice, from_bytes, to_bytes, valid_text

_GROUP_REFERENCE = re.compile(r"\$(?:(\$)|\{(\w+)\}|(\w+))")
_SHORTHAND = r"\\[dDwWsSnrt]|\\[!-/:-@\[-`{-~]"
_CLASS = rf"\[\^?(?:(?!\\S)(?:{_SHORTHAND})|[0-9A-Za-z]-[0-9A-Za-z]|[0-9A-Za-z _.,;:!?'\"])+-?\]"
_SIMPLE_PATTERN = re.compile(rf"(?:{_SHORTHAND}|{_CLASS}|[^\\\[\](){{}}|.*+?^$]){{1,32}}\+?")
"""A pattern that is a sequence of single characters, of which only the last may repeat. It cannot backtrack."""


@lru_cache(maxsize=64)
def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(to_bytes(pattern), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        advice = "; RE2 has no look-around" if re.search(r"\(\?<?[=!]", pattern) else ""
        raise FunctionError(f"the pattern is not valid: {reason[:200]}{advice}") from None


def _utf8(text: str) -> bytes:
    return valid_text(text).encode()


def _find_matches(pattern: str, raw: bytes) -> Iterator[Any]:
    """Yield RE2's matches. As in Go, skip an empty match that directly follows another match."""
    previous_end = -1
    for match in _compile(pattern).finditer(raw):
        check_time()
        start, end = match.span()
        # After an empty match RE2 advances by one byte, which may be the middle of a character.
        inside_character = start < len(raw) and raw[start] & 0xC0 == 0x80
        if end > start or (start != previous_end and not inside_character):
            yield match
        previous_end = end


def _must_match(pattern: str, text: str) -> bool:
    return next(_find_matches(pattern, _utf8(text)), None) is not None


def _match(pattern: str, text: str) -> bool:
    with suppress_unless_strict():
        return _must_match(pattern, text)
    return False


def _find_all(pattern: str, text: str, count: int) -> GoSlice:
    _compile(pattern)  # An invalid pattern is an error even if `count` is 0.
    matches = islice(_find_matches(pattern, _utf8(text)), None if count < 0 else count)
    texts = [from_bytes(match[0]) for match in matches]
    return GoSlice(texts, "[]string", nil=not texts)


def _split(pattern: str, text: str, count: int) -> GoSlice:
    """Split into at most `count` parts, or without a limit if it is negative, as Go's `Regexp.Split` does."""
    _compile(pattern)
    if count == 0 or (pattern and not text):
        return GoSlice([""] if count else [], "[]string", nil=not count)
    raw = _utf8(text)
    parts, position, start = [], 0, 0
    for match in islice(_find_matches(pattern, raw), None if count < 0 else count):
        if len(parts) == count - 1:
            break
        start, end = match.span()
        if end:
            parts.append(raw[position:start])
        position = end
    if start != len(raw):
        parts.append(raw[position:])
    return GoSlice(map(from_bytes, parts), "[]string")


def _replace(pattern: str, text: str, replacement: str, *, literal: bool = False) -> str:
    compiled = _compile(pattern)
    if (literal or "$" not in replacement) and len(replacement) <= 16 and _SIMPLE_PATTERN.fullmatch(pattern):
        return _compile_for_python(pattern).sub(replacement.replace("\\", r"\\"), text)
    pieces = [to_bytes(replacement)] if literal else _parse_replacement(replacement, compiled)
    raw, result, position = _utf8(text), bytearray(), 0
    for match in _find_matches(pattern, raw):
        start, end = match.span()
        result += raw[position:start]
        position = end
        for piece in pieces:
            result += piece if isinstance(piece, bytes) else match[piece] or b""
            check_bytes(len(result))
    return from_bytes(bytes(result) + raw[position:])


def _compile_for_python(pattern: str) -> re.Pattern[str]:
    """Compile a simple pattern with `re`, which replaces many matches far faster than RE2's Python binding."""

    def without_vertical_tab(match: re.Match[str]) -> str:
        """Write out the whitespace class, which includes the vertical tab in Python but not in RE2."""
        if match[0].startswith("["):
            return re.sub(r"\\.", lambda escape: r"\t\n\f\r " if escape[0] == r"\s" else escape[0], match[0])
        return {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}.get(match[0], match[0])

    return re.compile(re.sub(rf"\\.|{_CLASS}", without_vertical_tab, pattern), re.ASCII)


def _parse_replacement(replacement: str, compiled: Any) -> list[bytes | int]:
    """Split a replacement into literal bytes and group numbers. A reference to an unknown group is dropped."""
    groups = {from_bytes(name): number for name, number in compiled.groupindex.items()}
    groups |= {str(number): number for number in range(compiled.groups + 1)}
    pieces: list[bytes | int] = []
    position = 0
    for match in _GROUP_REFERENCE.finditer(replacement):
        pieces.append(to_bytes(replacement[position : match.start()]))
        pieces.append(b"$" if match[1] else groups.get(match[2] or match[3], b""))
        position = match.end()
    return [piece for piece in (*pieces, to_bytes(replacement[position:])) if piece != b""]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "regexMatch": _match,
    "mustRegexMatch": _must_match,
    "regexFind": lambda pattern, text: "".join(_find_all(pattern, text, 1)),
    "regexFindAll": _find_all,
    "regexSplit": _split,
    "regexReplaceAll": _replace,
    "regexReplaceAllLiteral": partial(_replace, literal=True),
    "regexQuoteMeta": lambda text: re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text),
}
