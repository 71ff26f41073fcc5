"""Finding a project's chain tests, running them, and summing up."""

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
from ...schemas.plan import END, Plan
from ..definitions import compile_source
from ..runs.start import CompiledDefinition
from .assertions import check_expectations
from .environment import ScriptedEnvironment, open_environment

FOLDER = "tests"
_AT_ONCE = 4


@dataclass(frozen=True)
class LoadedSuite:
    """A file of tests, and the chain that they are for."""

    document: Document
    suite: Suite
    prepared: CompiledDefinition


class Mismatch(Frozen):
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
    task: str
    condition: str
    goto: str


class Coverage(Frozen):
    chain: str
    branches: int
    untaken: tuple[UntakenBranch, ...]


class SuiteResults(Frozen):
    tests: tuple[CaseResult, ...]
    coverage: tuple[Coverage, ...]


def load_suites(project: Project, settings: Settings, paths: Sequence[Path]) -> list[LoadedSuite]:
    """Raises `InvalidChainError` with the mistakes of all the files, and of their chains."""
    toolbox, policy = ToolRegistry(project, settings, {}), project_policy(project.policy_file)
    providers = [*toolbox.providers(), *toolbox.built_in()]
    loaded: list[LoadedSuite] = []
    findings: list[Finding] = []
    for file, named in _files(project, paths).items():
        try:
            document = read_document(file)
            if named or is_suite(document.data):
                suite = read_suite(document, providers)
                # A path in a test is from the project's root, wherever the command is run.
                path = project.root / suite.chain
                source = Path(os.path.relpath(path)) if path.suffix and os.path.isfile(path) else suite.chain  # noqa: PTH113
                try:
                    definition = compile_source(project, source, strict=False).require()
                except InvalidChainError:
                    raise
                except RefusedError as error:
                    (report := Findings(document, strict=False)).error("unknown_workflow", ("chain",), str(error))
                    raise InvalidChainError(report.all) from None
                loaded.append(LoadedSuite(document, suite, CompiledDefinition(definition, policy)))
        except InvalidChainError as error:
            findings += error.findings
    if findings:
        raise InvalidChainError(tuple(dict.fromkeys(findings)))
    if not loaded:
        where = ", ".join(map(str, paths)) or project.root / FOLDER
        raise RefusedError(f"there are no chain tests in {where}; `chainwright test --record ID` makes one from a run")
    return loaded


def _files(project: Project, paths: Sequence[Path]) -> dict[Path, bool]:
    """With whether each was named itself."""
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
    tell: Callable[[CaseResult], None],
) -> SuiteResults:
    """`tell` hears of the tests in their order, each as soon as it and those before it have ended."""
    chosen = [
        (file, index)
        for file in files
        for index, case in enumerate(file.suite.tests)
        if only.lower() in case.name.lower()
    ]
    if not chosen:
        raise RefusedError(f"no test has {quoted(only)} in its name")
    taken: Counter[tuple[str, str, Exit]] = Counter()
    turns = asyncio.Semaphore(_AT_ONCE)

    async def run_one(stage: ScriptedEnvironment, file: LoadedSuite, index: int) -> CaseResult:
        async with turns:
            began, case = time.monotonic(), file.suite.tests[index]
            performance = await stage.perform(file.prepared, case, seconds)
        taken.update(performance.exits)
        found = [
            Mismatch(line=at and at.line, place=place_name(path), message=message)
            for path, message in check_expectations(performance)
            for at in [file.document.locate(("tests", index, *path), key=True)]
        ]
        took = round(time.monotonic() - began, 2)
        return CaseResult(
            file=file.document.name, name=case.name, passed=not found, seconds=took, differences=tuple(found)
        )

    verdicts: list[CaseResult] = []
    async with open_environment(project, settings) as stage:
        running = [asyncio.create_task(run_one(stage, *each)) for each in chosen]
        try:
            for each in running:
                verdicts.append(await each)
                tell(verdicts[-1])
        finally:
            for each in running:
                each.cancel()
            await asyncio.wait(running)
    return SuiteResults(tests=tuple(verdicts), coverage=_coverage([file for file, _ in chosen], taken))


def _coverage(files: Sequence[LoadedSuite], taken: Counter[tuple[str, str, Exit]]) -> tuple[Coverage, ...]:
    tested = [plan for file in files if isinstance(plan := file.prepared.definition, Plan)]
    plans = {each.id: each for plan in tested for each in (plan, *plan.callees.values()) if each.origin != "task"}
    return tuple(
        Coverage(
            chain=name,
            branches=len(ways := list(arrows(plan, HANDLERS))),
            untaken=tuple(
                UntakenBranch(task=way.task, condition=way.label, goto=way.target or END)
                for way in ways
                if not taken[name, way.task, way.exit]
            ),
        )
        for name, plan in plans.items()
    )
