"""Parses JSON that may have comments and trailing commas. Mistakes raise `SourceError`.

Comments and trailing commas are overwritten with spaces. The standard library can then do the parsing, and the offsets
that it reports are still those of the original text.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NoReturn

from ...schemas import limits
from .positions import TOO_DEEP, DataPath, DuplicateKey, SourceError, SourcePosition

# The closing quote is optional and nothing backtracks, so these patterns take linear time on any text.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_UP_TO_COMMENT = re.compile(rf'((?:[^"/]++|{_STRING}|/(?![/*]))*+)(//[^\r\n]*|/\*.*?(?:\*/|\Z))?', re.DOTALL)
_UP_TO_TRAILING_COMMA = re.compile(rf'((?:[^",]++|{_STRING}|,(?!\s*+[\]}}]))*+)(,)?', re.DOTALL)
_TOKEN = re.compile(rf'{_STRING}|[\[\]{{}}]|[^\s"\[\]{{}},:]+', re.DOTALL)
_KEY_OR_BRACE = re.compile(rf"{_STRING}(\s*+:)?|[{{}}]", re.DOTALL)
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_LINE_END = re.compile(r"\r\n?|\n")

_MESSAGES = {
    "Expecting value": "expected a value: text in double quotes, a number, true, false, null, a list or an object",
    "Expecting property name": "expected a key in double quotes",
    "Expecting ','": "expected a comma or a closing bracket",
    "Expecting ':'": "expected a colon after the key",
    "Unterminated string": "this text has no closing quote",
    "Invalid control character": r"a closing quote is missing, or a line break or tab must be written \n or \t",
    "Invalid \\": r"unknown escape; write a backslash as \\",
    "Extra data": "more follows the end of the document; remove it, or check the brackets before it",
}
"""Our message for each of the `json` module's."""


class JsonSourceMap:
    """Finds positions in JSON text on demand, since most documents never need one."""

    missing_quotes = ()

    def __init__(self, text: str, *, has_duplicates: bool = False) -> None:
        self._text = text
        self._has_duplicates = has_duplicates
        self._decoder = json.JSONDecoder()
        self._members_by_offset: dict[int, dict[str | int, tuple[int, int]]] = {}

    @property
    def duplicates(self) -> Iterator[DuplicateKey]:
        open_objects: list[dict[str, int]] = []
        for token in _KEY_OR_BRACE.finditer(self._text) if self._has_duplicates else ():
            if token[0] == "{":
                open_objects.append({})
            elif token[0] == "}":
                open_objects.pop()
            elif token[1]:
                key, offset = self._decode_at(token.start())[0], token.start()
                if (first := open_objects[-1].setdefault(key, offset)) != offset:
                    yield DuplicateKey(key, self.position_of(first), self.position_of(offset))

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        key_offset = value_offset = self._skip_separators(0)
        for step in path:
            if value_offset not in self._members_by_offset:
                self._members_by_offset[value_offset] = dict(self._members(value_offset))
            if step not in (members := self._members_by_offset[value_offset]):
                return self.position_of(key_offset)
            key_offset, value_offset = members[step]
        return self.position_of(key_offset if key else value_offset)

    def literal(self, path: DataPath) -> None:
        return None

    def position_of(self, offset: int) -> SourcePosition:
        line = bisect_right(self._line_starts, offset)
        return SourcePosition(line, offset - self._line_starts[line - 1] + 1)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self._text))]

    def _members(self, start: int) -> Iterator[tuple[str | int, tuple[int, int]]]:
        """Yield each key or index of the value at `start`, with the offsets of the key and of its value."""
        bracket = self._text[start]
        if bracket not in "[{":
            return
        offset, index = self._skip_separators(start + 1), 0
        while self._text[offset] not in "]}":
            key, value_offset = self._decode_at(offset) if bracket == "{" else (index, offset)
            yield key, (offset, value_offset)
            offset, index = self._decode_at(value_offset)[1], index + 1

    def _decode_at(self, offset: int) -> tuple[Any, int]:
        """Return the value at this offset, and the offset of the next token."""
        value, end = self._decoder.raw_decode(self._text, offset)
        return value, self._skip_separators(end)

    def _skip_separators(self, offset: int) -> int:
        separators = _SEPARATORS.match(self._text, offset)
        return separators.end() if separators else offset


class _NumberRangeError(ValueError):
    """A number is NaN, infinite or too large for a float. The message is its literal."""


def load(text: str) -> Any:
    """Return the data. A repeated key is an error here, since one of its values would be lost."""
    data, source_map = parse(text)
    for duplicate in source_map.duplicates:
        message = f"the key {json.dumps(duplicate.key[:60], ensure_ascii=False)} is given twice; keep one"
        raise SourceError("duplicate_key", message, duplicate.again)
    return data


def parse(text: str) -> tuple[Any, JsonSourceMap]:
    """Return the data and its source map."""
    has_duplicates = False

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_duplicates
        members = dict(pairs)
        has_duplicates = has_duplicates or len(members) < len(pairs)
        return members

    decoder = json.JSONDecoder(
        parse_float=_parse_float, parse_int=_parse_int, parse_constant=_reject_number, object_pairs_hook=to_dict
    )
    try:
        try:
            data = decoder.decode(text)
        except json.JSONDecodeError:
            text = _UP_TO_TRAILING_COMMA.sub(_blank_comma, _UP_TO_COMMENT.sub(_blank_comment, text))
            data = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise _syntax_error(f"not valid JSON: {_explain(error)}", text, error.pos) from None
    except _NumberRangeError as error:
        literal = str(error)
        offset = next((token.start() for token in _TOKEN.finditer(text) if token[0].startswith(literal)), 0)
        message = f"{literal[:24]} is not a number that JSON can carry; put it in quotes"
        raise _syntax_error(message, text, offset) from None
    except RecursionError:
        raise _nesting_error(text) from None
    if _is_too_deep(data):
        raise _nesting_error(text)
    return data, JsonSourceMap(text, has_duplicates=has_duplicates)


def _reject_number(literal: str) -> NoReturn:
    raise _NumberRangeError(literal)


def _parse_float(literal: str) -> float:
    number = float(literal)
    return number if math.isfinite(number) else _reject_number(literal)


def _parse_int(literal: str) -> int:
    # Templates may convert any JSON number to a float, so an integer must fit one too.
    if len(literal) > 300:
        _parse_float(literal)
    return int(literal)


def _blank_comment(match: re.Match[str]) -> str:
    before, comment = match.groups("")
    if comment.startswith("/*") and not comment[2:].endswith("*/"):
        raise _syntax_error("this comment is never closed; add */", match.string, match.start(2))
    return before + re.sub(r"[^\r\n]+", lambda run: " " * len(run[0]), comment)


def _blank_comma(match: re.Match[str]) -> str:
    before, comma = match.groups("")
    return before + " " if comma and not before.rstrip().endswith(("[", "{")) else match[0]


def _is_too_deep(data: Any) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limits.NESTING):
        members = (node.values() if type(node) is dict else node for node in level)
        level = [item for items in members for item in items if type(item) is dict or type(item) is list]
    return bool(level)


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if not found:
        return "it ends too early; close every bracket" if error.doc.strip() else "there is nothing in it"
    if found in "'\u2018\u2019\u201c\u201d\u201e":
        return f'found {found} where JSON needs a straight double quote (")'
    if not found.isascii() and not found.isprintable():
        return f"found the invisible character U+{ord(found):04X}; delete it or type a plain space"
    return next((ours for theirs, ours in _MESSAGES.items() if error.msg.startswith(theirs)), error.msg)


def _syntax_error(message: str, text: str, offset: int) -> SourceError:
    return SourceError("syntax", message, JsonSourceMap(text).position_of(offset))


def _nesting_error(text: str) -> SourceError:
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > limits.NESTING:
            return SourceError("too_large", TOO_DEEP, JsonSourceMap(text).position_of(token.start()))
    return SourceError("too_large", TOO_DEEP)
