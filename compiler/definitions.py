"""From a definition to a `Plan`: read, validate, lower, lint. Mistakes come back as findings, never as exceptions."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..schemas import limits
from ..schemas.errors import InvalidChainError
from ..schemas.findings import Finding
from ..schemas.plan import Plan
from .cautions import caution
from .documents import Document, document_of, read_document
from .flow import Flow
from .lint import lint
from .lowering import lower
from .reading import read_chain
from .report import Report, ReportFullError
from .validation import ChainReport, validate

if TYPE_CHECKING:
    from ..schemas.policy import Policy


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


def compile_file(path: Path, *, strict: bool = False, policy: "Policy | None" = None) -> Compiled:
    """Compile a JSON or YAML file. `strict` makes every warning an error. `policy` adds the warnings that need one."""
    return _compile(lambda: read_document(path), strict, policy)


def compile_data(
    data: Mapping[str, Any], *, name: str = "<chain>", strict: bool = False, policy: "Policy | None" = None
) -> Compiled:
    """Compile a chain given as Python data. Its findings carry `name` as their file, and no line."""
    return _compile(lambda: document_of(data, name), strict, policy)


def compile_document(document: Document, *, strict: bool = False, policy: "Policy | None" = None) -> Compiled:
    return _compile(lambda: document, strict, policy)


def _compile(read: Callable[[], Document], strict: bool, policy: "Policy | None") -> Compiled:
    try:
        report = ChainReport(read(), strict=strict)
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    plan = None
    with suppress(ReportFullError):
        plan = _check(report, policy)
    findings = report.findings
    return Compiled(None if any(finding.severity == "error" for finding in findings) else plan, findings)


def _check(report: Report, policy: "Policy | None") -> Plan | None:
    data = report.document.data
    tasks = data.get("tasks") if isinstance(data, dict) else None
    if isinstance(tasks, list) and len(tasks) > limits.TASKS:
        message = f"a chain may have up to {limits.TASKS:,} tasks, and this one has {len(tasks):,}; split it"
        report.error("too_large", ("tasks", limits.TASKS), message)
        return None
    draft = read_chain(report)
    validate(draft, report)
    if report.has_errors:
        return None
    plan = lower(draft.chain)
    flow = Flow(plan)
    lint(plan, flow, report)
    caution(draft.chain, plan, flow, report, policy)
    return plan
