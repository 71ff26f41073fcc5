"""Finds and compiles every child workflow that a plan can reach, so that they are checked and pinned with it."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from ..schemas import limits
from ..schemas.errors import Finding, InvalidChainError, RefusedError
from ..schemas.plan import Branch, Plan, Task
from .chain.flatten import called_workflows, flatten
from .chain.loops import recursive_calls
from .findings import Compiled, Findings, quoted
from .simulation import CompiledSimulation
from .source.document import Document, read_document


class DefinitionResolver(Protocol):
    """Finds a project's definitions by name."""

    @property
    def root(self) -> Path: ...

    def definition(self, name: str) -> Path | None: ...

    def suggest_definition(self, name: str) -> str: ...


def link_children(
    compiled: Compiled,
    document: Document,
    project: DefinitionResolver | None,
    compile_one: Callable[[Document], Compiled | CompiledSimulation],
    *,
    strict: bool,
) -> Compiled:
    """Return the compiled definition with the plans of its children, and with their findings."""
    if compiled.plan is None or not any(task.callee or task.undo for task in compiled.plan.tasks):
        return compiled
    findings: list[Finding] = list(compiled.findings)
    children: dict[str, Plan | None] = {}
    flat: dict[str, Plan] = {}
    documents: dict[str, Document] = {}
    parents = deque([("", compiled.plan, document)])
    while parents:
        key, plan, written = parents.popleft()
        report = Findings(written, strict=False)
        flat |= flatten(plan, key, report)
        for name, task, path in called_workflows(plan):
            if name in children:
                continue
            try:
                source = read_document(_find(name, project, len(children)))
            except InvalidChainError as error:
                children[name] = None
                findings += error.findings
            except RefusedError as error:
                report.error("unknown_workflow", path, str(error), task)
            else:
                child, documents[name] = compile_one(source), source
                findings += child.findings
                children[name] = found = plan_of(name, child)
                parents.extend([(name, found, source)] if found else [])
        findings += report.all
    root = flat.pop("")
    findings += _recursion(flat, documents, strict)
    # A chain that calls itself is compiled twice.
    distinct = tuple(dict.fromkeys(findings))
    if any(finding.severity == "error" for finding in distinct):
        return Compiled(None, tuple(sorted(distinct, key=lambda finding: finding.severity)))
    return Compiled(root.replace(callees=flat), distinct)


def _recursion(children: dict[str, Plan], documents: dict[str, Document], strict: bool) -> Iterator[Finding]:
    # A branch has no document of its own, and its `parallel` is on the same cycle.
    for name, index in (each for each in recursive_calls(children) if each[0] in documents):
        task, report = children[name].tasks[index], Findings(documents[name], strict=strict)
        message = (
            f"this can lead back to {quoted(name)}, and a retry or a map multiplies the runs at each of the "
            f"{limits.CALL_DEPTH} levels; without a budget, the run stops at {limits.UNBOUNDED_MODEL_CALLS} model "
            f"calls or {limits.RECURSIVE_TOOL_CALLS:,} tool calls"
        )
        report.warn("unbounded_cycle", ("tasks", index, task.handler, "workflow"), message, task.id)
        yield from report.all


def _find(name: str, project: DefinitionResolver | None, found: int) -> Path:
    if found >= limits.CHILD_WORKFLOWS:
        raise RefusedError(
            f"a run can come to call up to {limits.CHILD_WORKFLOWS} workflows, and {quoted(name)} is one more"
        )
    if project is None:
        raise RefusedError(f"there is no project to find the workflow {quoted(name)} in")
    if (file := project.definition(name)) is None:
        raise RefusedError(f"workflows/ has no workflow {quoted(name)}; {project.suggest_definition(name)}")
    return Path(os.path.relpath(file))


def plan_of(name: str, compiled: Compiled | CompiledSimulation) -> Plan | None:
    """Return a definition's plan. For a simulation task, that is a chain which runs it and fails if it fails."""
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
