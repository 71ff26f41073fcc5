"""The compiler's entry point: detects a definition's format, and compiles it with all of its child workflows.

Mistakes are returned as findings, never raised.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from ..schemas import limits
from ..schemas.errors import Finding, InvalidChainError
from ..schemas.formats.chain import chain_model, json_schema
from ..schemas.formats.kerf import Fallback
from ..schemas.plan import Plan
from .chain.lint import lint
from .chain.lower import lower
from .chain.read import read_chain
from .chain.short import Surroundings, Variables
from .chain.validate import validate
from .findings import Compiled, Findings, TooManyFindingsError
from .handlers import Handlers, chain_handlers, configs_of, verbs_of
from .json_schema import load_schema
from .kerf import compile_kerf, is_kerf
from .link import DefinitionResolver, link_children
from .section_reader import keep_number_literals
from .simulation import CompiledSimulation, compile_simulation, is_simulation
from .source.document import Document, document_of, read_document
from .typed_tools import result_schema


class KerfDefaults(Protocol):
    """The settings of a kerf project that apply to its workflows."""

    @property
    def fallback(self) -> Fallback: ...

    @property
    def warnings(self) -> tuple[Finding, ...]: ...


class ProjectFiles(DefinitionResolver, Protocol):
    """The part of a project that the compiler reads."""

    @property
    def made_by_kerf(self) -> bool: ...

    def kerf_config(self) -> KerfDefaults: ...


def compile_definition(
    source: Path | Mapping[str, Any],
    handlers: Handlers,
    *,
    strict: bool = False,
    project: ProjectFiles | None = None,
) -> Compiled | CompiledSimulation:
    """Compile a chain, a kerf workflow or a simulation task.

    `strict` makes every warning an error. Schema files and child workflows are looked up in `project`.
    """

    def compile_one(document: Document) -> Compiled | CompiledSimulation:
        if is_simulation(document.data):
            return compile_simulation(document, strict=strict)
        if is_kerf(document.data, in_kerf_project=project is not None and project.made_by_kerf):
            return _compile_kerf(document, strict, project)
        findings, plan = Findings(document, strict=strict), None
        with suppress(TooManyFindingsError):
            plan, _ = _compile_chain(findings, handlers, project.root if project else None)
        return Compiled(findings.if_valid(plan), findings.all)

    try:
        document = read_document(source) if isinstance(source, Path) else document_of(source, "<definition>")
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    compiled = compile_one(document)
    if isinstance(compiled, CompiledSimulation):
        return compiled
    return link_children(compiled, document, project, compile_one, strict=strict)


def chain_schema(handlers: Handlers) -> dict[str, Any]:
    """Return the JSON Schema of chains that use these handlers."""
    verbs = {verb.name: verb.section for verb in verbs_of(handlers).values()}
    return json_schema(chain_model(configs_of(handlers)), chain_handlers(handlers), verbs)


def _compile_chain(
    findings: Findings, handlers: Handlers, root: Path | None, outer: Variables | None = None
) -> tuple[Plan | None, Variables]:
    """Return the plan and the variables of a chain. With `outer`, it is a branch of the chain that has those."""
    data = findings.document.data
    tasks = data.get("tasks") if isinstance(data, dict) else None
    if isinstance(tasks, list) and len(tasks) > limits.TASKS:
        message = f"a chain may have up to {limits.TASKS:,} tasks, and this one has {len(tasks):,}; split it"
        findings.error("too_large", ("tasks", limits.TASKS), message)
        return None, {}
    around = Surroundings(
        load_schema=cache(partial(load_schema, root)),
        tool_result=partial(result_schema, root),
        compile_branch=lambda part, variables: _compile_chain(part, handlers, root, variables),
        outer=outer,
    )
    draft = read_chain(findings, handlers, around)
    handler_fields = validate(draft, findings, handlers, around.load_schema)
    if findings.has_own_errors:
        return None, {}
    plan = keep_number_literals(lower(draft.chain, handlers, handler_fields, draft.input_schema), findings)
    lint(draft, plan, findings, handlers)
    return plan, draft.variables


def _compile_kerf(document: Document, strict: bool, project: ProjectFiles | None) -> Compiled:
    if project is None:
        return compile_kerf(document, strict=strict, root=None)
    try:
        config = project.kerf_config()
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    compiled = compile_kerf(document, strict=strict, root=project.root, fallback=config.fallback)
    notes = tuple(each.replace(severity="error") if strict else each for each in config.warnings)
    return Compiled(None if strict and notes else compiled.plan, (*compiled.findings, *notes))
