"""Reads and validates a file of chain tests. Each mistake becomes a finding with a position and a fix."""

import re
from collections.abc import Collection, Iterator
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
    ScriptedReply,
    ScriptedResult,
    ScriptedVerdict,
    ScriptEntry,
    Suite,
)
from ..schemas.values import ValueType
from .durations import parse_duration
from .findings import Findings, TooManyFindingsError, listed, quoted, shortened
from .matching import Difference, matcher_problems
from .source.document import Document
from .source.positions import DataPath
from .source.reader import SectionReader, is_intact, report_ambiguities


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


def place_name(path: DataPath) -> str:
    """Format a path in a test file, such as `expect.path[2]`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in path).removeprefix(".")


class _SuiteReader(SectionReader):
    """Reads like a chain's reader, except that an unknown key is an error and null is a value."""

    outline = 'with "chain" and "tests"'

    def describe(self, path: DataPath) -> str:
        return place_name(path) or "a test file"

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
    for path, entries in {**scripts, ("verdicts",): case.verdicts}.items():
        yield from (((*path, index), entry) for index, entry in enumerate(entries))


def _check_entry(entry: ScriptEntry) -> Iterator[tuple[str, str]]:
    if entry.times < 1:
        yield "times", '"times" must be at least 1; or remove the entry'
    if entry.item is not None and not re.fullmatch(r"[0-9]+(/[0-9]+)*", str(entry.item)):
        yield "item", '"item" is an index from 0, or for nested maps one for each, as in "2/0"'
    if isinstance(entry, DelayedEntry) and entry.sleep:
        try:
            parse_duration(entry.sleep)
        except ValueError as error:
            yield "sleep", str(error)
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
        yield path, f"{place_name(path)} cannot be {quoted(given)}; {advice}"
