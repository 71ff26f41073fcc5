"""From a definition to a `Plan`: read, validate, lower, lint. Mistakes come back as findings, never as exceptions."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..schemas import limits
from ..schemas.chain import Chain
from ..schemas.errors import InvalidChainError
from ..schemas.findings import Finding
from ..schemas.plan import Plan
from .ambiguities import with_spellings
from .cautions import caution
from .documents import Document
from .flow import Flow
from .json_schemas import load_schema
from .lint import lint
from .lowering import lower
from .reading import read_chain
from .report import Report, ReportFullError
from .validation import ChainReport, validate


@dataclass(frozen=True)
class Compiled:
    plan: Plan | None
    """`None` if any finding is an error."""
    findings: tuple[Finding, ...]

    def require(self) -> Plan:
        """The plan. Raises `InvalidChainError`, with the warnings too: a misspelt key often explains an error."""
        if self.plan is None:
            raise InvalidChainError(self.findings)
        return self.plan


def compile_chain(document: Document, *, strict: bool, root: Path | None) -> Compiled:
    """`strict` makes every warning an error. Paths start at `root`."""
    report = ChainReport(document, strict=strict)
    plan = None
    with suppress(ReportFullError):
        plan = _check(report, root)
    findings = report.findings
    return Compiled(None if any(finding.severity == "error" for finding in findings) else plan, findings)


def _check(report: Report, root: Path | None) -> Plan | None:
    data = report.document.data
    tasks = data.get("tasks") if isinstance(data, dict) else None
    if isinstance(tasks, list) and len(tasks) > limits.TASKS:
        message = f"a chain may have up to {limits.TASKS:,} tasks, and this one has {len(tasks):,}; split it"
        report.error("too_large", ("tasks", limits.TASKS), message)
        return None
    draft = read_chain(report)
    validate(draft, report)
    schemas = _load_schemas(draft.chain, root, report)
    if report.has_errors:
        return None
    plan = with_spellings(lower(draft.chain, schemas), report)
    flow = Flow(plan)
    lint(plan, flow, report)
    caution(draft.chain, plan, flow, report)
    return plan


def _load_schemas(chain: Chain, root: Path | None, report: Report) -> dict[str, dict[str, Any]]:
    schemas = {}
    for index, task in enumerate(chain.tasks):
        if task.handler == "extract" and (path := task.extract.schema_path) and path not in schemas:
            try:
                schemas[path] = load_schema(root, path)
            except ValueError as error:
                report.error("bad_schema", ("tasks", index, "extract", "schema_path"), str(error), task.id or None)
    return schemas
