"""Compares values with the expectations of a chain test and its matchers, and describes each difference."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..schemas.formats.chain_test import Expectation
from .findings import shortened
from .source.positions import DataPath

MATCHERS = frozenset({"contains", "excludes", "matches", "has", "equals"})

_SHOWN_CHARS = 300
_DIFF_LINES = 40

Difference = tuple[DataPath, str]
"""A path in the test file, and a message about it."""


def is_matcher(expected: Any) -> bool:
    """Return whether an expected value is a matcher: an object that has only matcher keys."""
    return isinstance(expected, dict) and bool(expected) and expected.keys() <= MATCHERS


def matcher_problems(expected: Any, path: DataPath) -> Iterator[Difference]:
    """Yield the mistakes in the matchers within an expected value."""
    if not is_matcher(expected):
        if isinstance(expected, dict | list):
            for step, item in expected.items() if isinstance(expected, dict) else enumerate(expected):
                yield from matcher_problems(item, (*path, step))
        return
    for name, operand in expected.items():
        if problem := _operand_problem(name, operand):
            yield (*path, name), f'"{name}" {problem}; if this is data and no matcher, put it under "equals"'
        elif name == "has":
            for key, item in operand.items():
                yield from matcher_problems(item, (*path, name, key))


def _operand_problem(name: str, operand: Any) -> str | None:
    if name == "has":
        return None if isinstance(operand, dict) else "takes an object"
    if name != "equals" and not (_texts(operand) and all(isinstance(each, str) for each in _texts(operand))):
        return "takes text or a list of texts"
    try:
        for pattern in _texts(operand) if name == "matches" else ():
            re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        return f"takes a regular expression ({error})"
    return None


def differences(expected: Any, actual: Any, path: DataPath = ()) -> Iterator[Difference]:
    """Yield each place where `actual` does not meet `expected`. A boolean never equals a number."""
    if isinstance(expected, Expectation):
        for name in _given_fields(expected):
            yield from differences(getattr(expected, name), actual[name], (*path, name))
    elif is_matcher(expected):
        yield from _matcher_differences(expected, actual, path)
    elif isinstance(expected, dict) and isinstance(actual, dict):
        yield from _key_differences(expected, actual, path)
        yield from (
            ((*path, key), f"not expected: {format_value(actual[key])}") for key in actual if key not in expected
        )
    elif isinstance(expected, list | tuple) and isinstance(actual, list):
        for index, (one, other) in enumerate(zip(expected, actual, strict=False)):
            yield from differences(one, other, (*path, index))
        if (common := min(len(expected), len(actual))) < len(expected):
            yield (*path, common), f"there are {common}, not {len(expected)}; missing: {format_value(expected[common])}"
        elif common < len(actual):
            yield (*path, common), f"there are {len(actual)}, not {common}; the next is {format_value(actual[common])}"
    elif isinstance(expected, str) and isinstance(actual, str) and expected != actual:
        yield path, _text_difference(expected, actual)
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield path, f"expected {format_value(expected)}, got {format_value(actual)}"


def in_closest_order(expected: Sequence[Any], actual: Sequence[Any]) -> list[Any]:
    """Reorder `actual` so that as many items as possible line up with an expectation that they meet."""
    # This is maximum bipartite matching, by augmenting paths.
    fits = [[at for at, item in enumerate(actual) if not any(differences(one, item))] for one in expected]
    owner: dict[int, int] = {}

    def assign(index: int, tried: set[int]) -> bool:
        for at in sorted(fits[index], key=owner.__contains__):
            if at not in tried:
                tried.add(at)
                if at not in owner or assign(owner[at], tried):
                    owner[at] = index
                    return True
        return False

    for index in range(len(expected)):
        assign(index, set())
    placed = {index: actual[at] for at, index in owner.items()}
    others = [item for at, item in enumerate(actual) if at not in owner]
    ordered = [placed[at] if at in placed else others.pop(0) for at in range(len(expected)) if at in placed or others]
    return ordered + others


def format_value(value: Any) -> str:
    """Format a value as short JSON for a message."""
    text = json.dumps(
        value, ensure_ascii=False, default=lambda part: {key: getattr(part, key) for key in _given_fields(part)}
    )
    return shortened(text, _SHOWN_CHARS)


def _given_fields(expected: Expectation) -> list[str]:
    return [name for name in type(expected).model_fields if name in expected.model_fields_set]


def _texts(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _key_differences(expected: dict[str, Any], actual: dict[str, Any], path: DataPath) -> Iterator[Difference]:
    for key, item in expected.items():
        if key in actual:
            yield from differences(item, actual[key], (*path, key))
        else:
            yield (*path, key), f"missing: expected {format_value(item)}"


def _matcher_differences(matcher: dict[str, Any], actual: Any, path: DataPath) -> Iterator[Difference]:
    if "equals" in matcher and not _equal(matcher["equals"], actual):
        yield path, f"expected {format_value(matcher['equals'])}, got {format_value(actual)}"
    if "has" in matcher and isinstance(actual, dict):
        yield from _key_differences(matcher["has"], actual, path)
    elif "has" in matcher:
        yield path, f"expected an object, got {format_value(actual)}"
    if not matcher.keys() & {"contains", "excludes", "matches"}:
        return
    if not (isinstance(actual, str) and actual):
        yield path, f"expected some text, got {format_value(actual)}"
        return
    problems = [f"lacks {format_value(text)}" for text in _texts(matcher.get("contains", [])) if text not in actual]
    problems += [f"contains {format_value(text)}" for text in _texts(matcher.get("excludes", [])) if text in actual]
    problems += [f"does not match /{one}/" for one in _texts(matcher.get("matches", [])) if not re.search(one, actual)]
    if problems:
        yield path, f"{' and '.join(problems)}: {format_value(actual)}"


def _equal(expected: Any, actual: Any) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(_equal(item, actual[key]) for key, item in expected.items())
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_equal, expected, actual))
    return expected == actual and isinstance(expected, bool) == isinstance(actual, bool)


def _text_difference(expected: str, actual: str) -> str:
    """Describe how two texts differ: as a diff of their lines, or else from just before the first difference."""
    if "\n" in expected.strip() or "\n" in actual.strip():
        lines = list(difflib.unified_diff(expected.split("\n"), actual.split("\n"), lineterm="", n=1))[3:]
        # Long lines that differ only after the cut would look alike.
        if all(len(line) <= _SHOWN_CHARS for line in lines):
            more = ["…"] if len(lines) > _DIFF_LINES else []
            return "\n".join(["the lines differ (- expected, + got)", *lines[:_DIFF_LINES], *more])
    same = next((at for at, pair in enumerate(zip(expected, actual, strict=False)) if pair[0] != pair[1]), None)
    start = (min(len(expected), len(actual)) if same is None else same) - 40
    if start > _SHOWN_CHARS // 2:
        expected, actual = f"…{expected[start:]}", f"…{actual[start:]}"
    return f"expected {format_value(expected)}, got {format_value(actual)}"
