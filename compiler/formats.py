"""Telling which format a definition is in, and compiling it as that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from ..schemas.errors import InvalidChainError
from ..schemas.findings import Finding
from ..schemas.kerf import Fallback
from .callees import Home, with_callees
from .definitions import Compiled, compile_chain
from .documents import Document, document_of, read_document
from .kerf import compile_kerf, is_kerf
from .tasks import CompiledTask, compile_task, is_task


class KerfDefaults(Protocol):
    @property
    def fallback(self) -> Fallback: ...

    @property
    def warnings(self) -> tuple[Finding, ...]: ...


class ProjectHome(Home, Protocol):
    @property
    def made_by_kerf(self) -> bool: ...

    def kerf_config(self) -> KerfDefaults: ...


def compile_definition(
    source: Path | Mapping[str, Any],
    *,
    strict: bool = False,
    home: ProjectHome | None = None,
) -> Compiled | CompiledTask:
    """`home` is the project, in which schema files and the workflows that this one calls are found."""

    def compile_one(document: Document) -> Compiled | CompiledTask:
        if is_task(document.data):
            return compile_task(document, strict=strict)
        if is_kerf(document.data, in_kerf_project=home is not None and home.made_by_kerf):
            return _compile_kerf(document, strict, home)
        return compile_chain(document, strict=strict, root=home.root if home else None)

    try:
        document = read_document(source) if isinstance(source, Path) else document_of(source, "<definition>")
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    compiled = compile_one(document)
    return (
        with_callees(compiled, document, home, compile_one, strict=strict)
        if isinstance(compiled, Compiled)
        else compiled
    )


def _compile_kerf(document: Document, strict: bool, home: ProjectHome | None) -> Compiled:
    if home is None:
        return compile_kerf(document, strict=strict, root=None)
    try:
        config = home.kerf_config()
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    compiled = compile_kerf(document, strict=strict, root=home.root, fallback=config.fallback)
    notes = tuple(each.model_copy(update={"severity": "error"}) if strict else each for each in config.warnings)
    return Compiled(None if strict and notes else compiled.plan, (*compiled.findings, *notes))
