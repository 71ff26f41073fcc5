"""Validates a file of chain tests, and compares values with its expectations and matchers.

Each mistake in a file becomes a finding with a position and a fix.
"""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, get_args

from ..schemas.errors import InvalidChainError
from ..schemas.formats.chain import Section
from ..schemas.formats.chain_test import (
    STATUSES,
    TOOL_CHAIN,
    VERDICTS,
    Case,
    DelayedEntry,
    Expectation,
    ScriptedEvent,
    ScriptedReply,
    ScriptedResult,
    ScriptedVerdict,
    ScriptEntry,
    Suite,
)
from ..schemas.values import ValueType
from .durations import parse_duration
from .findings import Findings, TooManyFindingsError, format_path, listed, quoted, shortened
from .section_reader import SectionReader, is_intact, report_ambiguities
from .source.document import Document
from .source.positions import DataPath

MATCHERS = frozenset({"contains", "excludes", "matches", "has", "equals"})

_SHOWN_CHARS = 300
_DIFF_LINES = 40

Difference = tuple[DataPath, str]
"""A path in the test file, and a message about it."""


def is_suite(data: Any) -> bool:
    """Return whether a file's data is meant as tests. A tests folder may hold other data too."""
    return isinstance(data, dict) and not data.keys().isdisjoint(Suite.required)


def read_suite(document: Document, providers: Collection[str]) -> Suite:
    """Return a file's tests. `providers` are the project's tool providers. Raises `InvalidChainError`."""
    report = Findings(document, strict=False)
    reader = _SuiteReader(report)
    suite = None
    with suppress(TooManyFindingsError):
        report_ambiguities(report)
        suite = reader.read(Suite, document.data, ())
        for path, problem in _check_suite(suite, report, providers) if suite else ():
            if is_intact(path, reader.malformed):
                report.error("bad_test", path, problem)
    if suite is None or report.has_errors:
        raise InvalidChainError(report.all)
    return suite


class _SuiteReader(SectionReader):
    """Reads like a chain's reader, except that an unknown key is an error and null is a value."""

    outline = 'with "chain" and "tests"'

    def describe(self, path: DataPath) -> str:
        return format_path(path) or "a test file"

    def unknown_key(self, section: type[Section], key: str, path: DataPath) -> None:
        # A misspelt expectation would be a check that cannot fail.
        if key != "$schema":
            advice = self.findings.suggest(key, section.model_fields, f"use {listed(section.model_fields)}")
            position = self.document.locate((*path, key), key=True)
            self.findings.error("unknown_key", position or (*path, key), f"unknown key {quoted(key)}; {advice}")

    def read_item(self, annotation: Any, value: Any, path: DataPath) -> Any:
        options = get_args(annotation)
        if str in options:
            return self.read(annotation, value, path) or ""
        return super().read_item(annotation, value, path)

    def read_section(self, section: type[Section], given: dict[str, Any], path: DataPath) -> Section:
        read = super().read_section(section, given, path)
        # Null is a value like any other, as an input and as what is expected.
        fields = section.model_fields
        nulls = [key for key, value in given.items() if value is None and key in fields]
        return read.replace(**{key: None for key in nulls if fields[key].annotation is Any})


def _check_suite(suite: Suite, report: Findings, providers: Collection[str]) -> Iterator[Difference]:
    if not suite.chain:
        yield ("chain",), 'say which chain is tested: give "chain" a name in workflows/'
    if not suite.tests:
        yield ("tests",), 'give "tests" a list of at least one test, each with a "name"'
    names: set[str] = set()
    for index, case in enumerate(suite.tests):
        if not case.name.strip() or case.name in names:
            yield ("tests", index, "name"), 'give this test a "name" of its own'
        names.add(case.name)
        for path, problem in (*_check_case(case, report), *_check_tools(case, report, providers)):
            yield ("tests", index, *path), problem


def _check_case(case: Case, report: Findings) -> Iterator[Difference]:
    if case.input_type:
        yield from _check_choice(("input_type",), case.input_type, get_args(ValueType), report)
    yield from _check_choice(("expect", "status"), case.expect.status, STATUSES, report)
    for name, limit in case.budget:
        if limit is not None and limit < 0:
            yield ("budget", name), "a budget cannot be below 0"
    for path, entry in entries_of(case):
        for key, problem in _check_entry(entry):
            yield (*path, key), problem
        if isinstance(entry, ScriptedVerdict):
            yield from _check_choice((*path, "action"), entry.action, VERDICTS, report)
    yield from _check_matchers(case.expect, ("expect",))


def entries_of(case: Case) -> Iterator[tuple[DataPath, ScriptEntry]]:
    """Yield every entry of a test's script, with its path in the test."""
    scripts = {("replies",): case.replies, **{("tools", name): each for name, each in case.tools.items()}}
    for path, entries in {**scripts, ("verdicts",): case.verdicts, ("events",): case.events}.items():
        yield from (((*path, index), entry) for index, entry in enumerate(entries))


def _check_entry(entry: ScriptEntry) -> Iterator[tuple[str, str]]:
    if entry.times < 1:
        yield "times", '"times" must be at least 1; or remove the entry'
    if entry.item is not None and not re.fullmatch(r"(?!-[0-9]+\Z)[^/]+(/[^/]+)*", str(entry.item)):
        yield "item", '"item" is an index from 0 or a branch\'s name, or if they are nested one for each, as in "2/0"'
    if isinstance(entry, DelayedEntry) and entry.sleep:
        try:
            parse_duration(entry.sleep)
        except ValueError as error:
            yield "sleep", str(error)
    if isinstance(entry, ScriptedEvent) and entry.expire and entry.value is not None:
        yield "expire", 'give one of "value" and "expire"'
    if isinstance(entry, ScriptedReply):
        yield from _check_reply(entry)
    if (
        isinstance(entry, ScriptedResult)
        and ("result" in entry.model_fields_set) + bool(entry.error) + entry.timeout != 1
    ):
        yield "result", 'give one of "result", "error" and "timeout"'
    if isinstance(entry, ScriptedVerdict) and entry.action == "answer" and entry.value is None:
        yield "action", 'give the answer in "value"'
    if (
        isinstance(entry, ScriptedVerdict)
        and entry.action in ("reject", "retry", "fail", "expire")
        and entry.value is not None
    ):
        yield "value", f'"{entry.action}" takes no value; an edit is "approve" with a value'


def _check_reply(reply: ScriptedReply) -> Iterator[tuple[str, str]]:
    if (reply.content is not None or bool(reply.tool_calls)) + bool(reply.error) + reply.timeout != 1:
        yield "content", 'give "content" or "tool_calls", or else one of "error" and "timeout"'
    if reply.error and not 400 <= reply.error.status < 600:
        yield "error", "its status must be from 400 to 599"
    if not all(call.name for call in reply.tool_calls):
        yield "tool_calls", 'give each call a "name", such as crm.lookup'
    if min(reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.cost or 0) < 0:
        yield "usage", "usage cannot be below 0"


def _check_tools(case: Case, report: Findings, providers: Collection[str]) -> Iterator[Difference]:
    for name in case.tools.keys() - {TOOL_CHAIN}:
        if not any(name.startswith(f"{provider}.") and name != f"{provider}." for provider in providers):
            provider, _, tool = name.partition(".")
            advice = report.suggest(provider, providers, f"it has {', '.join(sorted(providers))}")
            unknown = f"the project has no tool provider {quoted(provider)}; {advice}"
            yield ("tools", name), unknown if tool else f"write {quoted(name)} as provider.tool"
    for index, name in enumerate(case.read_only):
        if name not in case.tools:
            advice = report.suggest(name, case.tools, "add it there, with [] if it is not called")
            yield ("read_only", index), f'{quoted(name)} is not under "tools"; {advice}'
    for index, name in enumerate(case.unavailable):
        yield from _check_choice(("unavailable", index), name, sorted(providers), report)


def _check_matchers(expected: Any, path: DataPath) -> Iterator[Difference]:
    if isinstance(expected, Expectation):
        for name, value in expected:
            yield from _check_matchers(value, (*path, name))
    elif isinstance(expected, tuple):
        for index, item in enumerate(expected):
            yield from _check_matchers(item, (*path, index))
    else:
        yield from matcher_problems(expected, path)


def _check_choice(path: DataPath, given: str, choices: Collection[str], report: Findings) -> Iterator[Difference]:
    if given not in choices:
        advice = report.suggest(given, choices, f"use {listed(choices)}")
        yield path, f"{format_path(path)} cannot be {quoted(given)}; {advice}"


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
