"""Finding and compiling every workflow that a plan can come to call, so that they are checked and pinned with it."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from ..schemas import limits
from ..schemas.errors import InvalidChainError, RefusedError
from ..schemas.findings import Finding
from ..schemas.plan import Branch, Plan, Task
from .definitions import Compiled
from .documents import Document, read_document
from .report import Report, quoted
from .spending import recursive_calls
from .tasks import CompiledTask


class Home(Protocol):
    """The part of a project that the compiler needs."""

    @property
    def root(self) -> Path: ...

    def definition(self, name: str) -> Path | None: ...

    def advice_on(self, name: str) -> str: ...


def with_callees(
    compiled: Compiled,
    document: Document,
    home: Home | None,
    compile_one: Callable[[Document], Compiled | CompiledTask],
    *,
    strict: bool,
) -> Compiled:
    if compiled.plan is None or not any(task.callee for task in compiled.plan.tasks):
        return compiled
    findings: list[Finding] = list(compiled.findings)
    callees: dict[str, Plan | None] = {}
    documents: dict[str, Document] = {}
    callers = deque([(compiled.plan, document)])
    while callers:
        plan, written = callers.popleft()
        report = Report(written, strict=False)
        for index, task in enumerate(plan.tasks):
            if task.callee is None or (name := task.callee.workflow) in callees:
                continue
            try:
                source = read_document(_find(name, home, len(callees)))
            except InvalidChainError as error:
                callees[name] = None
                findings += error.findings
            except RefusedError as error:
                report.error("unknown_workflow", ("tasks", index, task.handler, "workflow"), str(error), task.id)
            else:
                callee, documents[name] = compile_one(source), source
                findings += callee.findings
                callees[name] = found = plan_of(name, callee)
                callers.extend([(found, source)] if found else [])
        findings += report.findings
    findings += _recursion({name: plan for name, plan in callees.items() if plan}, documents, strict)
    # A chain that calls itself is compiled twice.
    distinct = tuple(dict.fromkeys(findings))
    if any(finding.severity == "error" for finding in distinct):
        return Compiled(None, tuple(sorted(distinct, key=lambda finding: finding.severity)))
    return Compiled(compiled.plan.model_copy(update={"callees": callees}), distinct)


def _recursion(callees: dict[str, Plan], documents: dict[str, Document], strict: bool) -> Iterator[Finding]:
    for name, index in recursive_calls(callees):
        task, report = callees[name].tasks[index], Report(documents[name], strict=strict)
        message = (
            f"this can lead back to {quoted(name)}, and a retry or a map multiplies the runs at each of the "
            f"{limits.CALL_DEPTH} levels; without a budget, the run stops at {limits.UNBOUNDED_MODEL_CALLS} model "
            f"calls or {limits.RECURSIVE_TOOL_CALLS:,} tool calls"
        )
        report.warn("unbounded_cycle", ("tasks", index, task.handler, "workflow"), message, task.id)
        yield from report.findings


def _find(name: str, home: Home | None, found: int) -> Path:
    if found >= limits.CALLEES:
        raise RefusedError(f"a run can come to call up to {limits.CALLEES} workflows, and {quoted(name)} is one more")
    if home is None:
        raise RefusedError(f"there is no project to find the workflow {quoted(name)} in")
    if (file := home.definition(name)) is None:
        raise RefusedError(f"workflows/ has no workflow {quoted(name)}; {home.advice_on(name)}")
    return Path(os.path.relpath(file))


def plan_of(name: str, compiled: Compiled | CompiledTask) -> Plan | None:
    """For a simulation task, a chain that runs it with its own input over the task's `inputs`, and fails if it does."""
    if isinstance(compiled, Compiled):
        return compiled.plan
    if (request := compiled.request) is None:
        return None
    simulate = Task(
        id="simulate",
        handler="simulate",
        request=request.model_dump(mode="json", exclude_unset=True),
        branches=(Branch(operator="equals", when="completed"), Branch(operator="default", goto="fail")),
    )
    fail = Task(id="fail", handler="raise_error", prompt_template="{{ .simulate.status }}: {{ .simulate.reason }}")
    return Plan(version=1, id=name, tasks=(simulate, fail), origin="task")
