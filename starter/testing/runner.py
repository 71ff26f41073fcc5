"""Loads a project's chain tests, runs them, and reports their results and branch coverage."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...activities.handlers import HANDLERS
from ...activities.tools.registry import ToolRegistry
from ...compiler.chain.mermaid import Exit, arrows
from ...compiler.chain.resolve import project_policy
from ...compiler.findings import Findings, quoted
from ...compiler.source.document import Document, read_document
from ...compiler.suites import is_suite, place_name, read_suite
from ...runtime.project import Project, definitions_in
from ...runtime.settings import Settings
from ...schemas.base import Frozen
from ...schemas.errors import Finding, InvalidChainError, RefusedError
from ...schemas.formats.chain_test import Suite
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import END, Plan
from ..definitions import compile_source
from ..runs.start import CompiledDefinition
from .assertions import check_expectations
from .environment import ScriptedEnvironment, open_environment

FOLDER = "tests"
_CONCURRENT_TESTS = 4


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
    """Whether one test passed, and if not, why."""

    file: str
    name: str
    passed: bool
    seconds: float
    differences: tuple[Mismatch, ...]


class UntakenBranch(Frozen):
    """A branch that no test elapsed."""

    task: str
    condition: str
    goto: str


class Coverage(Frozen):
    """How many branches a chain has, and which of them no test elapsed."""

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
    providers = [*registry.providers(), *registry.built_in()]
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
            Mismatch(line=position and position.line, place=place_name(path), message=message)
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
    )
