"""Telling which format a definition is in, and compiling it as that."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..schemas.errors import InvalidChainError
from .definitions import Compiled, compile_document
from .documents import document_of, read_document
from .tasks import CompiledTask, compile_task, is_task

if TYPE_CHECKING:
    from ..schemas.policy import Policy


def compile_definition(
    source: Path | Mapping[str, Any], *, strict: bool = False, policy: "Policy | None" = None
) -> Compiled | CompiledTask:
    try:
        document = read_document(source) if isinstance(source, Path) else document_of(source, "<definition>")
    except InvalidChainError as error:
        return Compiled(None, error.findings)
    if is_task(document.data):
        return compile_task(document, strict=strict)
    return compile_document(document, strict=strict, policy=policy)
