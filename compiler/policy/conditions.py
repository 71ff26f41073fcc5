"""Tests a policy's conditions on a call's arguments, which a model may have chosen to mislead.

A condition holds only if it does on every reading of the argument, and fails only if it does on every reading. All that
lies between is reported as doubt, for the rule's action to settle on the safe side.
"""

import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from ...schemas.formats.policy import Condition
from ..findings import printable, quoted
from .patterns import CommandLine, cleaned, glob_matches, has_substitution, host_of, is_under

LIST_ITEMS = 1_000
TEXT_CHARS = 128 * 1024
"""Of a path, a URL or a command line. Decisions are made on the worker's event loop, so more is not read."""
NUMBER_CHARS = 1_000
COMPARISONS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}

_NUMBER = re.compile(r"[+-]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_FLAGS: dict[str, str] = dict.fromkeys(("1", "1.0", "on", "t", "true", "y", "yes"), "true")
_FLAGS |= dict.fromkeys(("0", "0.0", "f", "false", "n", "no", "off"), "false")
_COMMAND_OPS = ("command_blacklist", "command_ask_always", "command_prefix_allowlist")


class Truth(IntEnum):
    """Ordered so that the least of several is their conjunction."""

    NO = 0
    MAYBE = 1
    NO_NUMBER = 2
    YES = 3


class Outcome(NamedTuple):
    truth: Truth
    cause: str = ""
    """The reason for a doubt. It never quotes an argument, which may be a secret."""


YES, NO = Outcome(Truth.YES), Outcome(Truth.NO)


def number_of(value: Any) -> Decimal | None:
    """The exact value of a finite number, or of text that spells one."""
    if isinstance(value, int) and not isinstance(value, bool):
        return Decimal(value) if value.bit_length() <= 3 * NUMBER_CHARS else None
    text = repr(value) if isinstance(value, float) else value
    if not isinstance(text, str) or len(text) > NUMBER_CHARS or not _NUMBER.fullmatch(text.strip()):
        return None
    try:
        return Decimal(text.strip())
    except InvalidOperation:
        return None


class Arguments:
    """One call's arguments. What is worked out from them is kept for the next rule."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._lines: dict[str, list[CommandLine] | None] = {}

    def test(self, condition: Condition) -> Outcome:
        truth, cause = self._test(condition)
        return Outcome(truth, cause and f"{printable(quoted(condition.key))} {cause}")

    def _test(self, condition: Condition) -> Outcome:
        value = self._values.get(condition.key)
        items = _items(value)
        if condition.op in COMPARISONS:
            return _compare(condition, items)
        if value is None:
            return NO
        if len(items) > LIST_ITEMS:
            return _maybe("has too many items to check")
        if condition.op == "no_command_substitution":
            return self._substitution
        if condition.op in _COMMAND_OPS:
            if condition.key not in self._lines:
                self._lines[condition.key] = self._command_lines(condition.key)
            lines = self._lines[condition.key]
            if lines is None:
                return _maybe("cannot be read as a command line")
            return _of_all(_runs(condition, line) for line in lines)
        if condition.op != "eq" and sum(len(item) for item in items if isinstance(item, str)) > TEXT_CHARS:
            return _maybe("is too long to check")
        test = _TESTS[condition.op]
        return _of_all(
            _maybe("is neither text nor a number") if (text := _text(item)) is None else test(condition, text, item)
            for item in items
        )

    @cached_property
    def _substitution(self) -> Outcome:
        """Any argument may reach the shell, so all are searched."""
        room = LIST_ITEMS
        for value in self._values.values():
            room -= len(_items(value)) or 1
            if room < 0:
                return _maybe("comes with too many other values to check")
            if any(isinstance(item, str) and has_substitution(item) for item in _items(value)):
                return YES
        return NO

    def _command_lines(self, key: str) -> list[CommandLine] | None:
        if key == "args" and self._values.get("command") is not None:
            key = "command"
        value, beside = self._values[key], None if key == "args" else self._values.get("args")
        own, more = _command_texts(value), _command_texts(beside)
        stdin = self._values.get("stdin")
        if own is None or more is None:
            return None
        # Long input matters only to a program that runs it, so it stands as a word whose value is unknown.
        stdin = "" if not isinstance(stdin, str) else stdin if len(stdin) <= TEXT_CHARS else "$stdin"
        shell = self._values.get("shell") not in (None, False, "", "false")
        more = tuple(beside.split()) if isinstance(beside, str) and beside.isprintable() else more
        if isinstance(value, str):
            return [CommandLine(value, more, stdin, shell)]
        if key in ("command", "args"):
            return [CommandLine("", own + more, stdin, shell)]
        # A list under another name may hold the words of one command or several whole lines.
        return [CommandLine("", own + more, stdin, shell), *(CommandLine(line, (), "", shell) for line in own)]


def _maybe(cause: str) -> Outcome:
    return Outcome(Truth.MAYBE, cause)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _text(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    return json.dumps(value) if value is None or isinstance(value, bool) or number_of(value) is not None else None


def _command_texts(value: Any) -> tuple[str, ...] | None:
    items = _items(value)
    texts = tuple(text for item in items[:LIST_ITEMS] if (text := _text(item)) is not None)
    return texts if len(texts) == len(items) and sum(map(len, texts)) <= TEXT_CHARS else None


def _of_all(outcomes: Iterable[Outcome]) -> Outcome:
    """The outcome for a list: that of its items if they agree."""
    distinct = list(dict.fromkeys(outcomes)) or [NO]
    return distinct[0] if len(distinct) == 1 else _maybe("has items that match and items that may not")


def _compare(condition: Condition, items: list[Any]) -> Outcome:
    if len(items) > LIST_ITEMS:
        return Outcome(Truth.NO_NUMBER, "has too many items to check")
    numbers = [number for item in items if (number := number_of(item)) is not None]
    if not items or len(numbers) < len(items):
        return Outcome(Truth.NO_NUMBER, "is not a number" if items else "is missing")
    holds, bound = COMPARISONS[condition.op], Decimal(condition.values[0])
    return _of_all(YES if holds(number, bound) else NO for number in numbers)


def _equals(condition: Condition, text: str, item: Any) -> Outcome:
    wanted = condition.values[0]
    if text == wanted:
        return YES
    if len(text) > NUMBER_CHARS:
        return NO
    if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", wanted):
        return _maybe("spells the same text in another Unicode form")
    # A tool with typed parameters takes "yes" for true and "1_000" for 1000.
    if _FLAGS.get(text.strip().lower()) == wanted:
        return _maybe(f"may be taken for {wanted}")
    number = number_of(text.replace("_", ""))
    if number is None or number != number_of(wanted):
        return NO
    return _maybe("spells the same number in another way") if isinstance(item, str) else YES


def _glob(condition: Condition, text: str, _: Any) -> Outcome:
    pattern = condition.values[0]
    paths = {cleaned(spelling) for spelling in {text, text.replace("\\", "/")}}
    # macOS takes a letter and its accent for one name, whether they are one character or two.
    forms = {unicodedata.normalize(form, path) for path in paths for form in ("NFC", "NFD")}
    if not any(glob_matches(pattern, path, any_case=True) for path in paths | forms):
        return NO
    if not all(glob_matches(pattern, path) for path in paths):
        return _maybe("matches on some file systems")
    if any(path.split("/").count("..") > pattern.count("..") for path in paths):
        return _maybe("leads out of its folder")
    return YES


def _host(condition: Condition, text: str, _: Any) -> Outcome:
    host = host_of(text)
    if host is None:
        return _maybe("is not a URL with a clear host")
    return YES if any(is_under(host, listed) for listed in condition.values) else NO


def _runs(condition: Condition, line: CommandLine) -> Outcome:
    prefixes = [entry.split() for entry in condition.values]
    if any(map(line.surely_starts_with, prefixes)):
        return YES
    if any(map(line.may_run, prefixes)):
        return _maybe("may run a listed command")
    return _maybe("does not spell out which program it runs") if line.computes_a_program else NO


_TESTS: dict[str, Callable[[Condition, str, Any], Outcome]] = {"eq": _equals, "glob": _glob, "host": _host}
