"""Sprig's regular expressions, on RE2: Go's syntax, and time linear in the text."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import re2

from .errors import CallError
from .model import Slice, from_bytes, to_bytes, valid_text
from .rendering import check_bytes, check_time, forgiving

_Spans = list[tuple[int, int]]

_REFERENCE = re.compile(r"\$(?:(\$)|\{(\w+)\}|(\w+))")
_SHORTHAND = r"\\[dDwWsSnrt]|\\[!-/:-@\[-`{-~]"
_CLASS = rf"\[\^?(?:(?!\\S)(?:{_SHORTHAND})|[0-9A-Za-z]-[0-9A-Za-z]|[0-9A-Za-z _.,;:!?'\"])+-?\]"
_SIMPLE = re.compile(rf"(?:{_SHORTHAND}|{_CLASS}|[^\\\[\](){{}}|.*+?^$]){{1,32}}\+?")
"""Single characters in a row, of which only the last may repeat."""


@lru_cache(maxsize=64)
def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(to_bytes(pattern), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        advice = "; RE2 has no look-around" if re.search(r"\(\?<?[=!]", pattern) else ""
        raise CallError(f"the pattern is not valid: {reason[:200]}{advice}") from None


def _subject(text: str) -> bytes:
    return valid_text(text).encode()


def _matches(pattern: str, raw: bytes) -> Iterator[_Spans]:
    """The spans of each match's groups. As in Go, an empty match right after another match is skipped."""
    # The public methods step through an empty match by bytes, and cost twice as much per match.
    search = partial(_compile(pattern)._regexp.Match, re2._Anchor.UNANCHORED, raw)
    position, previous_end, length = 0, -1, len(raw)
    while position <= length:
        check_time()
        spans = search(position, length)
        start, end = spans[0]
        if start < 0:
            return
        inside_character = start < length and raw[start] & 0xC0 == 0x80
        if end > start or (start != previous_end and not inside_character):
            yield spans
        position, previous_end = end if end > start else end + 1, end


def _must_match(pattern: str, text: str) -> bool:
    return any(_matches(pattern, _subject(text)))


def _match(pattern: str, text: str) -> bool:
    with forgiving():
        return _must_match(pattern, text)
    return False


def _find_all(pattern: str, text: str, count: int) -> Slice:
    _compile(pattern)
    raw = _subject(text)
    matches = islice(_matches(pattern, raw), None if count < 0 else count)
    found = [from_bytes(raw[slice(*spans[0])]) for spans in matches]
    return Slice(found, "[]string", nil=not found)


def _split(pattern: str, text: str, count: int) -> Slice:
    _compile(pattern)
    if count == 0 or (pattern and not text):
        return Slice([""] if count else [], "[]string", nil=not count)
    raw = _subject(text)
    parts, rest, start = [], 0, 0
    for spans in islice(_matches(pattern, raw), None if count < 0 else count):
        if len(parts) == count - 1:
            break
        start, end = spans[0]
        if end:
            parts.append(raw[rest:start])
        rest = end
    if start != len(raw):
        parts.append(raw[rest:])
    return Slice(map(from_bytes, parts), "[]string")


def _replace(pattern: str, text: str, replacement: str, *, literal: bool = False) -> str:
    compiled = _compile(pattern)
    if (literal or "$" not in replacement) and len(replacement) <= 16 and _SIMPLE.fullmatch(pattern):
        return _backtracking_twin(pattern).sub(replacement.replace("\\", r"\\"), text)
    pieces = [to_bytes(replacement)] if literal else _pieces(replacement, compiled)
    raw, result, rest = _subject(text), bytearray(), 0
    for spans in _matches(pattern, raw):
        result += raw[rest : spans[0][0]]
        rest = spans[0][1]
        for piece in pieces:
            result += piece if isinstance(piece, bytes) else raw[spans[piece][0] : spans[piece][1]]
            check_bytes(len(result))
    return from_bytes(bytes(result) + raw[rest:])


def _backtracking_twin(pattern: str) -> re.Pattern[str]:
    """A simple pattern for Python's engine, which cannot be slow on it and replaces a million matches far sooner."""

    def without_vertical_tab(found: re.Match[str]) -> str:
        if found[0].startswith("["):
            return re.sub(r"\\.", lambda escape: r"\t\n\f\r " if escape[0] == r"\s" else escape[0], found[0])
        return {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}.get(found[0], found[0])

    return re.compile(re.sub(rf"\\.|{_CLASS}", without_vertical_tab, pattern), re.ASCII)


def _pieces(replacement: str, compiled: Any) -> list[bytes | int]:
    """Literal text and group numbers. A reference to a group that does not exist stands for nothing."""
    groups = {from_bytes(name): number for name, number in compiled.groupindex.items()}
    groups |= {str(number): number for number in range(compiled.groups + 1)}
    pieces: list[bytes | int] = []
    rest = 0
    for found in _REFERENCE.finditer(replacement):
        pieces.append(to_bytes(replacement[rest : found.start()]))
        pieces.append(b"$" if found[1] else groups.get(found[2] or found[3], b""))
        rest = found.end()
    return [piece for piece in (*pieces, to_bytes(replacement[rest:])) if piece != b""]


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
