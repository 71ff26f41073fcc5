"""Telling which format a definition is in, and compiling it as that."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..schemas.errors import InvalidChainError
from .callees import Home, with_callees
from .definitions import Compiled, compile_chain
from .documents import Document, document_of, read_document
from .tasks import CompiledTask, compile_task, is_task

if TYPE_CHECKING:
    from ..schemas.policy import Policy


def compile_definition(
    source: Path | Mapping[str, Any], *, strict: bool = False, policy: "Policy | None" = None, home: Home | None = None
) -> Compiled | CompiledTask:
    """`home` is the project, in which schema files and the workflows that this one calls are found."""

    def compile_one(document: Document) -> Compiled | CompiledTask:
        if is_task(document.data):
            return compile_task(document, strict=strict)
        return compile_chain(document, strict=strict, policy=policy, root=home and home.root)

    try:
        document = read_document(source) if isinstance(source, Path) else document_of(source, "<definition>")
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    compiled = compile_one(document)
    return with_callees(compiled, document, home, compile_one) if isinstance(compiled, Compiled) else compiled
