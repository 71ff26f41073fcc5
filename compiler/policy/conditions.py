"""Tests a policy's conditions against a call's arguments, which a model may have chosen in order to mislead.

A condition is `YES` only if it holds however the tool interprets the argument, and `NO` only if it never does. Anything
in between is `MAYBE`, which `evaluate.py` resolves on the safe side for the rule's action.
"""

import json
import operator
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from ...schemas.formats.policy import Condition
from ...schemas.text import DECIMAL_NUMBER
from ..findings import printable, quoted
from .patterns import CommandLine, glob_matches, has_substitution, host_of, is_under, normalize_path

# Decisions are made on the worker's event loop, so larger arguments are not examined and count as `MAYBE`.
LIST_ITEMS = 1_000
TEXT_CHARS = 128 * 1024
_NUMBER_CHARS = 1_000

COMPARISONS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}

_BOOLEANS: dict[str, str] = dict.fromkeys(("1", "1.0", "on", "t", "true", "y", "yes"), "true")
_BOOLEANS |= dict.fromkeys(("0", "0.0", "f", "false", "n", "no", "off"), "false")
_COMMAND_OPS = ("command_blacklist", "command_ask_always", "command_prefix_allowlist")


class Match(IntEnum):
    """Whether a condition holds. The values are ordered so that the minimum of several is their conjunction."""

    NO = 0
    MAYBE = 1
    NOT_A_NUMBER = 2
    """A numeric comparison got something else. Unlike `MAYBE`, this asks for approval even in an `allow` rule."""
    YES = 3


class MatchResult(NamedTuple):
    """The result of testing a condition."""

    match: Match
    reason: str = ""
    """Why the result is uncertain. It never quotes an argument, which may be a secret."""


YES, NO = MatchResult(Match.YES), MatchResult(Match.NO)


def to_decimal(value: Any) -> Decimal | None:
    """Return the exact value of a finite number or of numeric text, and `None` for anything else."""
    if isinstance(value, int) and not isinstance(value, bool):
        return Decimal(value) if value.bit_length() <= 3 * _NUMBER_CHARS else None
    text = repr(value) if isinstance(value, float) else value
    if not isinstance(text, str) or len(text) > _NUMBER_CHARS or not DECIMAL_NUMBER.fullmatch(text.strip()):
        return None
    try:
        return Decimal(text.strip())
    except InvalidOperation:
        return None


class ConditionTester:
    """Tests conditions against one call's arguments, and caches parsed command lines for the next rule."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._command_lines: dict[str, list[CommandLine] | None] = {}

    def test(self, condition: Condition) -> MatchResult:
        match, reason = self._test(condition)
        return MatchResult(match, reason and f"{printable(quoted(condition.key))} {reason}")

    def _test(self, condition: Condition) -> MatchResult:
        value = self._arguments.get(condition.key)
        items = _as_list(value)
        if condition.op in COMPARISONS:
            return _test_comparison(condition, items)
        if value is None:
            return NO
        if len(items) > LIST_ITEMS:
            return _maybe("has too many items to check")
        if condition.op == "no_command_substitution":
            return self._has_substitution
        if condition.op in _COMMAND_OPS:
            if condition.key not in self._command_lines:
                self._command_lines[condition.key] = self._parse_command_lines(condition.key)
            if (lines := self._command_lines[condition.key]) is None:
                return _maybe("cannot be read as a command line")
            return _combine(_test_command(condition, line) for line in lines)
        if condition.op != "eq" and sum(len(item) for item in items if isinstance(item, str)) > TEXT_CHARS:
            return _maybe("is too long to check")
        return _combine(_test_item(condition, item) for item in items)

    @cached_property
    def _has_substitution(self) -> MatchResult:
        """Search all arguments, since any of them may reach the shell."""
        items_left = LIST_ITEMS
        for items in map(_as_list, self._arguments.values()):
            items_left -= len(items) or 1
            if items_left < 0:
                return _maybe("comes with too many other values to check")
            if any(isinstance(item, str) and has_substitution(item) for item in items):
                return YES
        return NO

    def _parse_command_lines(self, key: str) -> list[CommandLine] | None:
        """Return each command line that this argument could stand for, or `None` if it cannot be read as one."""
        if key == "args" and self._arguments.get("command") is not None:
            key = "command"
        command, args = self._arguments[key], None if key == "args" else self._arguments.get("args")
        command_words, arg_words = _as_words(command), _as_words(args)
        if command_words is None or arg_words is None:
            return None
        if isinstance(args, str) and args.isprintable():
            arg_words = tuple(args.split())
        stdin = self._arguments.get("stdin")
        # Long input matters only to a program that executes it, so a variable of unknown value stands in for it.
        stdin = "" if not isinstance(stdin, str) else stdin if len(stdin) <= TEXT_CHARS else "$stdin"
        shell = self._arguments.get("shell") not in (None, False, "", "false")
        if isinstance(command, str):
            return [CommandLine(command, arg_words, stdin, shell)]
        lines = [CommandLine("", command_words + arg_words, stdin, shell)]
        if key not in ("command", "args"):
            # A list under another name may hold the words of one command, or several whole lines.
            lines += [CommandLine(line, (), "", shell) for line in command_words]
        return lines


def _test_comparison(condition: Condition, items: list[Any]) -> MatchResult:
    if len(items) > LIST_ITEMS:
        return MatchResult(Match.NOT_A_NUMBER, "has too many items to check")
    numbers = [number for item in items if (number := to_decimal(item)) is not None]
    if not items or len(numbers) < len(items):
        return MatchResult(Match.NOT_A_NUMBER, "is not a number" if items else "is missing")
    compare, bound = COMPARISONS[condition.op], Decimal(condition.values[0])
    return _combine(YES if compare(number, bound) else NO for number in numbers)


def _test_item(condition: Condition, item: Any) -> MatchResult:
    if (text := _as_text(item)) is None:
        return _maybe("is neither text nor a number")
    if condition.op == "eq":
        return _test_equals(condition.values[0], text, was_text=isinstance(item, str))
    if condition.op == "glob":
        return _test_glob(condition.values[0], text)
    if (host := host_of(text)) is None:
        return _maybe("is not a URL with a clear host")
    return YES if any(is_under(host, domain) for domain in condition.values) else NO


def _test_equals(expected: str, text: str, *, was_text: bool) -> MatchResult:
    if text == expected:
        return YES
    if len(text) > _NUMBER_CHARS:
        return NO
    if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", expected):
        return _maybe("spells the same text in another Unicode form")
    # A tool with typed parameters takes "yes" for true and "1_000" for 1000.
    if _BOOLEANS.get(text.strip().lower()) == expected:
        return _maybe(f"may be taken for {expected}")
    number = to_decimal(text.replace("_", ""))
    if number is None or number != to_decimal(expected):
        return NO
    return _maybe("spells the same number in another way") if was_text else YES


def _test_glob(pattern: str, text: str) -> MatchResult:
    paths = {normalize_path(path) for path in {text, text.replace("\\", "/")}}
    # On macOS, an accented letter names the same file whether it is one character or two.
    forms = {unicodedata.normalize(form, path) for path in paths for form in ("NFC", "NFD")}
    if not any(glob_matches(pattern, path, any_case=True) for path in paths | forms):
        return NO
    if not all(glob_matches(pattern, path) for path in paths):
        return _maybe("matches on some file systems")
    if any(path.split("/").count("..") > pattern.count("..") for path in paths):
        return _maybe("leads out of its folder")
    return YES


def _test_command(condition: Condition, line: CommandLine) -> MatchResult:
    prefixes = [entry.split() for entry in condition.values]
    if any(map(line.surely_starts_with, prefixes)):
        return YES
    if any(map(line.may_run, prefixes)):
        return _maybe("may run a listed command")
    return _maybe("does not spell out which program it runs") if line.computes_a_program else NO


def _maybe(reason: str) -> MatchResult:
    return MatchResult(Match.MAYBE, reason)


def _combine(results: Iterable[MatchResult]) -> MatchResult:
    """Return the result for a list: that of its items if they all agree, and otherwise `MAYBE`."""
    distinct = set(results) or {NO}
    return distinct.pop() if len(distinct) == 1 else _maybe("has items that match and items that may not")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    return json.dumps(value) if value is None or isinstance(value, bool) or to_decimal(value) is not None else None


def _as_words(value: Any) -> tuple[str, ...] | None:
    """Return a scalar or a list of scalars as strings, or `None` if it is nested or too large."""
    items = _as_list(value)
    words = tuple(text for item in items[:LIST_ITEMS] if (text := _as_text(item)) is not None)
    return words if len(words) == len(items) and sum(map(len, words)) <= TEXT_CHARS else None
