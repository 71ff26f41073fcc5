"""Loads a project's chain tests, runs them, compares each run with its `expect`, and measures branch coverage."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from ...activities.handlers import HANDLERS
from ...activities.tools.registry import ToolRegistry
from ...compiler.chain.mermaid import Exit, arrows
from ...compiler.chain.resolve import project_policy
from ...compiler.findings import Findings, format_path, quoted
from ...compiler.source.document import Document, read_document
from ...compiler.suites import Difference, differences, format_value, in_closest_order, is_suite, read_suite
from ...runtime.project import Project, definitions_in
from ...runtime.settings import Settings
from ...schemas.base import Frozen
from ...schemas.errors import Finding, InvalidChainError, RefusedError
from ...schemas.formats.chain_test import Expect, Suite
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import ACTIVITIES_PROVIDER, END, Plan, is_undo_id
from ...schemas.record import RunRecord, Status
from ..definitions import compile_source
from ..runs.start import CompiledDefinition
from .environment import ScriptedEnvironment, ScriptedRun, open_environment
from .fakes import Script, conversation_view, map_item

FOLDER = "tests"
_CONCURRENT_TESTS = 4
_CALLS = ("requests", "tool_calls", "asks", "waits")
_SHOWN_STEPS = 30


@dataclass(frozen=True)
class LoadedSuite:
    """A file of tests, and the chain that they are for."""

    document: Document
    suite: Suite
    compiled: CompiledDefinition


class Mismatch(Frozen):
    """One branch in which a run differs from its test."""

    line: int | None
    place: str
    message: str


class CaseResult(Frozen):
    file: str
    name: str
    passed: bool
    seconds: float
    differences: tuple[Mismatch, ...]


class UntakenBranch(Frozen):
    """A branch that no test took."""

    task: str
    condition: str
    goto: str


class Coverage(Frozen):
    """How many branches a chain has, and which of them no test took."""

    chain: str
    branches: int
    untaken: tuple[UntakenBranch, ...]


class SuiteResults(Frozen):
    """The output of `chainwright test --json`."""

    tests: tuple[CaseResult, ...]
    coverage: tuple[Coverage, ...]


def load_suites(project: Project, settings: Settings, paths: Sequence[Path]) -> list[LoadedSuite]:
    """Read the test files and compile their chains. Raises `InvalidChainError` with the findings of all of them."""
    registry, policy = ToolRegistry(project, settings, {}), project_policy(project.policy_file)
    providers = [*registry.providers(), *registry.built_in(), ACTIVITIES_PROVIDER]
    loaded: list[LoadedSuite] = []
    findings: list[Finding] = []
    for file, named in _files(project, paths).items():
        try:
            document = read_document(file)
            if named or is_suite(document.data):
                suite = read_suite(document, providers)
                compiled = CompiledDefinition(_compile_chain(project, document, suite), policy)
                loaded.append(LoadedSuite(document, suite, compiled))
        except InvalidChainError as error:
            findings += error.findings
    if findings:
        raise InvalidChainError(tuple(dict.fromkeys(findings)))
    if not loaded:
        where = ", ".join(map(str, paths)) or project.root / FOLDER
        raise RefusedError(f"there are no chain tests in {where}; `chainwright test --record ID` makes one from a run")
    return loaded


def _compile_chain(project: Project, document: Document, suite: Suite) -> Plan | SimulationRequest:
    """Compile the chain under test. An unknown name becomes a finding in the test file."""
    # A path in a test is relative to the project's root, wherever the command is run.
    path = project.root / suite.chain
    source = Path(os.path.relpath(path)) if path.suffix and os.path.isfile(path) else suite.chain  # noqa: PTH113
    try:
        return compile_source(project, source, strict=False).require()
    except InvalidChainError:
        raise
    except RefusedError as error:
        (report := Findings(document, strict=False)).error("unknown_workflow", ("chain",), str(error))
        raise InvalidChainError(report.all) from None


def _files(project: Project, paths: Sequence[Path]) -> dict[Path, bool]:
    """Return the files to read, and for each whether the user named it rather than its folder."""
    if not paths:
        return dict.fromkeys(definitions_in(Path(os.path.relpath(project.root / FOLDER))), False)
    found: dict[Path, bool] = {}
    for path in paths:
        found |= dict.fromkeys(definitions_in(path), False) if os.path.isdir(path) else {path: True}  # noqa: PTH112
    return found


async def run_tests(
    project: Project,
    settings: Settings,
    files: Sequence[LoadedSuite],
    *,
    only: str,
    seconds: float,
    on_result: Callable[[CaseResult], None],
) -> SuiteResults:
    """Run the tests whose name contains `only`. `on_result` gets each result as soon as possible, in file order."""
    chosen = [
        (file, index)
        for file in files
        for index, case in enumerate(file.suite.tests)
        if only.lower() in case.name.lower()
    ]
    if not chosen:
        raise RefusedError(f"no test has {quoted(only)} in its name")
    taken: Counter[tuple[str, str, Exit]] = Counter()
    slots = asyncio.Semaphore(_CONCURRENT_TESTS)

    async def run_one(environment: ScriptedEnvironment, file: LoadedSuite, index: int) -> CaseResult:
        async with slots:
            started, case = time.monotonic(), file.suite.tests[index]
            run = await environment.run_case(file.compiled, case, seconds)
        taken.update(run.exits)
        found = [
            Mismatch(line=position and position.line, place=format_path(path), message=message)
            for path, message in check_expectations(run)
            for position in [file.document.locate(("tests", index, *path), key=True)]
        ]
        elapsed = round(time.monotonic() - started, 2)
        return CaseResult(
            file=file.document.name, name=case.name, passed=not found, seconds=elapsed, differences=tuple(found)
        )

    results: list[CaseResult] = []
    async with open_environment(project, settings) as environment:
        running = [asyncio.create_task(run_one(environment, *each)) for each in chosen]
        try:
            for each in running:
                results.append(await each)
                on_result(results[-1])
        finally:
            for each in running:
                each.cancel()
            await asyncio.wait(running)
    return SuiteResults(tests=tuple(results), coverage=_coverage([file for file, _ in chosen], taken))


def _coverage(files: Sequence[LoadedSuite], taken: Counter[tuple[str, str, Exit]]) -> tuple[Coverage, ...]:
    tested = [plan for file in files if isinstance(plan := file.compiled.definition, Plan)]
    plans = {each.id: each for plan in tested for each in (plan, *plan.callees.values()) if each.origin != "task"}
    return tuple(
        Coverage(
            chain=name,
            branches=len(branches := list(arrows(plan, HANDLERS))),
            untaken=tuple(
                UntakenBranch(task=branch.task, condition=branch.label, goto=branch.target or END)
                for branch in branches
                if not taken[name, branch.task, branch.exit]
            ),
        )
        for name, plan in plans.items()
        # A branch that is one task with one way out has nothing to cover.
        if plan.branch_of is None or len(list(arrows(plan, HANDLERS))) > 1
    )


def check_expectations(run: ScriptedRun) -> list[Difference]:
    """Return how the run differs from the test, each with its path in the test. An empty list means a pass."""
    script, record = run.script, run.record
    if script.error or record is None:
        path, why = script.error or ((), "the run did not start")
        so_far = f"\nthe path so far: {_format_tasks(task_path(record))}" if record and record.steps else ""
        return [(path, why + so_far)]
    found = [*_differences(script, record), *script.unused]
    return [*found, *_unknown_tools(script)] if found else []


def actual_outcome(record: RunRecord) -> dict[str, Any]:
    """Return the run's result, under the keys that `expect` uses."""
    output, reply = record.output, None
    if record.output_type == "chat_history":
        output = conversation_view(output)
        reply = next((each["content"] for each in reversed(output["messages"]) if each["role"] == "assistant"), None)
    return {
        "status": record.status.lower() if record.status in (Status.COMPLETED, Status.BLOCKED) else "failed",
        "output": output,
        "output_type": record.output_type,
        "reply": reply,
        "error": record.error,
        "error_kind": record.error_kind,
        "prints": list(record.prints),
        "usage": dict(record.usage),
    }


def task_path(record: RunRecord) -> list[str]:
    """Return the task id of each of the run's steps, without those that `if` skipped."""
    return [step.task for step in record.steps if not step.skipped]


def _differences(script: Script, record: RunRecord) -> Iterator[Difference]:
    expect, actual = script.case.expect, actual_outcome(record)
    given = expect.model_fields_set - {"status", "path"}
    # An internal error of the engine is never what a test means by "failed".
    if actual["status"] != expect.status or record.error_kind == "internal":
        result = (
            f"{actual['status']}: {record.error}"
            if record.error
            else f"completed with {format_value(actual['output'])}"
        )
        yield ("expect", "status"), f"expected {expect.status}, but the run {result}"
        given -= {"output", "output_type", "reply", "error", "error_kind"}
    if "path" in expect.model_fields_set:
        yield from _path_differences(expect, record)
    # The items of a map and parallel branches run side by side, so their calls have no order.
    concurrent = any(map(map_item, script.chains))
    for name in _CALLS:
        made = getattr(script, name)
        actual[name] = in_closest_order(getattr(expect, name), made) if concurrent else made
    for name in filter(given.__contains__, Expect.model_fields):
        yield from differences(getattr(expect, name), actual[name], ("expect", name))


def _path_differences(expect: Expect, record: RunRecord) -> Iterator[Difference]:
    taken, ran = task_path(record), [step for step in record.steps if not step.skipped]
    steps = [{name: getattr(step, name) for name in ("task", "attempt", "eval", "failed")} for step in ran]
    named = [each if isinstance(each, str) else each.task for each in expect.path]
    # A step that names no task, or has a matcher for one, is compared below.
    wanted = [
        name if isinstance(name, str) else "".join(taken[index : index + 1]) or "?" for index, name in enumerate(named)
    ]
    if _in_any_order(wanted) == _in_any_order(taken) and wanted != taken:
        return
    if wanted == taken:
        for index, (one, step) in enumerate(zip(expect.path, steps, strict=True)):
            yield from () if isinstance(one, str) else differences(one, step, ("expect", "path", index))
        return
    pairs = enumerate(zip(wanted, taken, strict=False))
    split = next((index for index, (one, other) in pairs if one != other), min(len(wanted), len(taken)))
    why = "the run started elsewhere"
    if split:
        last = ran[split - 1]
        evaluated = f", whose eval was {format_value(last.eval)}" if last.eval else ""
        why = f'they part after "{last.task}"' + (f", as {last.error}" if last.failed else evaluated)
    start = max(split - _SHOWN_STEPS // 2, 0)
    yield (
        ("expect", "path", split),
        f"{why}\nexpected  {_format_tasks(wanted, start)}\ngot       {_format_tasks(taken, start)}",
    )


def _in_any_order(tasks: list[str]) -> list[str]:
    """Sort the undos of each `parallel`. They are run newest first, and branches run side by side."""
    groups = groupby(tasks, key=lambda task: task.partition("/")[0] if is_undo_id(task) else task)
    return [task for _, group in groups for task in sorted(group)]


def _format_tasks(tasks: list[str], start: int | None = None) -> str:
    """Format a path of tasks from `start`, or else its end."""
    start = max(len(tasks) - _SHOWN_STEPS, 0) if start is None else start
    more = ["…"] * (len(tasks) > start + _SHOWN_STEPS)
    return " → ".join([*["…"] * bool(start), *tasks[start : start + _SHOWN_STEPS], *more]) or "no task"


def _unknown_tools(script: Script) -> Iterator[Difference]:
    """Note replies that call a tool that does not exist. That often causes other differences, but can be intended."""
    offered = {name for request in script.requests for name in request["tools"]} | {*script.case.tools}
    for index, reply in enumerate(script.case.replies):
        for call in reply.tool_calls:
            if call.name not in offered:
                yield (
                    ("replies", index),
                    f'note: it calls {call.name}, which is not under "tools" and so does not exist',
                )
