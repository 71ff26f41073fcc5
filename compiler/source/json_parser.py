"""JSON with comments and trailing commas.

Both are overwritten with spaces, so the standard library's parser does the parsing and its offsets stay true.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NoReturn

from ...schemas import limits
from .positions import TOO_DEEP, DataPath, DuplicateKey, SourceError, SourcePosition

# The closing quote is optional and nothing backtracks, which keeps these linear on any text.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_UP_TO_COMMENT = re.compile(rf'((?:[^"/]++|{_STRING}|/(?![/*]))*+)(//[^\r\n]*|/\*.*?(?:\*/|\Z))?', re.DOTALL)
_UP_TO_LAST_COMMA = re.compile(rf'((?:[^",]++|{_STRING}|,(?!\s*+[\]}}]))*+)(,)?', re.DOTALL)
_TOKEN = re.compile(rf'{_STRING}|[\[\]{{}}]|[^\s"\[\]{{}},:]+', re.DOTALL)
_KEY_OR_BRACE = re.compile(rf"{_STRING}(\s*+:)?|[{{}}]", re.DOTALL)
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_LINE_END = re.compile(r"\r\n?|\n")

_REWORDED = {
    "Expecting value": "expected a value: text in double quotes, a number, true, false, null, a list or an object",
    "Expecting property name": "expected a key in double quotes",
    "Expecting ','": "expected a comma or a closing bracket",
    "Expecting ':'": "expected a colon after the key",
    "Unterminated string": "this text has no closing quote",
    "Invalid control character": r"a closing quote is missing, or a line break or tab must be written \n or \t",
    "Invalid \\": r"unknown escape; write a backslash as \\",
    "Extra data": "more follows the end of the document; remove it, or check the brackets before it",
}


class _NumberError(ValueError):
    pass


def load(text: str) -> Any:
    """The data alone. Raises `SourceError`, also for a repeated key, one of whose values would be lost."""
    data, layout = read(text)
    for twice in layout.duplicates:
        message = f"the key {json.dumps(twice.key[:60], ensure_ascii=False)} is given twice; keep one"
        raise SourceError("duplicate_key", message, twice.again)
    return data


def read(text: str) -> "tuple[Any, JsonLayout]":
    """The data and its layout. Raises `SourceError`."""
    repeats = False

    def to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal repeats
        members = dict(pairs)
        repeats = repeats or len(members) < len(pairs)
        return members

    data, plain = _load(text, to_object)
    return data, JsonLayout(plain, repeats=repeats)


def _load(text: str, to_object: Callable[[list[tuple[str, Any]]], Any]) -> tuple[Any, str]:
    decoder = json.JSONDecoder(
        parse_float=_float, parse_int=_int, parse_constant=_refuse_number, object_pairs_hook=to_object
    )
    try:
        try:
            data = decoder.decode(text)
        except json.JSONDecodeError:
            text = _UP_TO_LAST_COMMA.sub(_blank_comma, _UP_TO_COMMENT.sub(_blank_comment, text))
            data = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise SourceError("syntax", f"not valid JSON: {_explain(error)}", _position(text, error.pos)) from None
    except _NumberError as error:
        number = error.args[0]
        offset = next((token.start() for token in _TOKEN.finditer(text) if token[0].startswith(number)), 0)
        message = f"{number[:24]} is not a number that JSON can carry; put it in quotes"
        raise SourceError("syntax", message, _position(text, offset)) from None
    except RecursionError:
        raise _too_deep(text) from None
    if _is_too_deep(data):
        raise _too_deep(text)
    return data, text


def _refuse_number(text: str) -> NoReturn:
    raise _NumberError(text)


def _float(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _refuse_number(text)


def _int(text: str) -> int:
    # Templates see every JSON number as a float, so a whole number must fit one too.
    if len(text) > 300:
        _float(text)
    return int(text)


def _blank_comment(match: re.Match[str]) -> str:
    before, comment = match.groups("")
    if comment.startswith("/*") and not comment[2:].endswith("*/"):
        raise SourceError("syntax", "this comment is never closed; add */", _position(match.string, match.start(2)))
    return before + re.sub(r"[^\r\n]+", lambda run: " " * len(run[0]), comment)


def _blank_comma(match: re.Match[str]) -> str:
    before, comma = match.groups("")
    return before + " " if comma and not before.rstrip().endswith(("[", "{")) else match[0]


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if not found:
        return "it ends too early; close every bracket" if error.doc.strip() else "there is nothing in it"
    if found in "'\u2018\u2019\u201c\u201d\u201e":
        return f'found {found} where JSON needs a straight double quote (")'
    if not found.isascii() and not found.isprintable():
        return f"found the invisible character U+{ord(found):04X}; delete it or type a plain space"
    return next((ours for theirs, ours in _REWORDED.items() if error.msg.startswith(theirs)), error.msg)


def _is_too_deep(data: Any) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limits.NESTING):
        members = (node.values() if type(node) is dict else node for node in level)
        level = [item for items in members for item in items if type(item) is dict or type(item) is list]
    return bool(level)


def _too_deep(text: str) -> SourceError:
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > limits.NESTING:
            return SourceError("too_large", TOO_DEEP, _position(text, token.start()))
    return SourceError("too_large", TOO_DEEP)


def _position(text: str, offset: int) -> SourcePosition:
    breaks = text.count("\n", 0, offset) + text.count("\r", 0, offset) - text.count("\r\n", 0, offset)
    return SourcePosition(breaks + 1, offset - max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset)))


class JsonLayout:
    """Finds positions in valid JSON on demand, since most documents never need one."""

    unquoted = ()

    def __init__(self, text: str, *, repeats: bool) -> None:
        self._text = text
        self._root = self._skip(0)
        self._decoder = json.JSONDecoder()
        self._indexes: dict[int, dict[str | int, tuple[int, int]]] = {}
        self._repeats = repeats

    @property
    def duplicates(self) -> Iterable[DuplicateKey]:
        return self._find_duplicates() if self._repeats else ()

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        key_at = value_at = self._root
        for step in path:
            if value_at not in self._indexes:
                self._indexes[value_at] = {name: (start, value) for name, start, value in self._members(value_at)}
            if step not in self._indexes[value_at]:
                return self._position(key_at)
            key_at, value_at = self._indexes[value_at][step]
        return self._position(key_at if key else value_at)

    def written(self, path: DataPath) -> None:
        return None

    def _members(self, start: int) -> Iterator[tuple[str | int, int, int]]:
        """Each key or index of the value at `start`, with the offsets of the key and of its value."""
        opener = self._text[start]
        if opener not in "[{":
            return
        offset, index = self._skip(start + 1), 0
        while self._text[offset] not in "]}":
            name, value_at = self._next(offset) if opener == "{" else (index, offset)
            yield name, offset, value_at
            offset, index = self._next(value_at)[1], index + 1

    def _find_duplicates(self) -> Iterator[DuplicateKey]:
        open_objects: list[dict[str, int]] = []
        for token in _KEY_OR_BRACE.finditer(self._text):
            if token[0] == "{":
                open_objects.append({})
            elif token[0] == "}":
                open_objects.pop()
            elif token[1]:
                name, at = self._next(token.start())[0], token.start()
                if (first := open_objects[-1].setdefault(name, at)) != at:
                    yield DuplicateKey(name, self._position(first), self._position(at))

    def _next(self, offset: int) -> tuple[Any, int]:
        value, end = self._decoder.raw_decode(self._text, offset)
        return value, self._skip(end)

    def _skip(self, offset: int) -> int:
        separators = _SEPARATORS.match(self._text, offset)
        return separators.end() if separators else offset

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self._text))]

    def _position(self, offset: int) -> SourcePosition:
        line = bisect_right(self._line_starts, offset)
        return SourcePosition(line, offset - self._line_starts[line - 1] + 1)
