"""Finding and compiling the chain or simulation task that a user names. This loads no Temporal code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..activities.handlers import HANDLERS
from ..compiler.compile import compile_definition
from ..compiler.findings import Compiled
from ..compiler.simulation import CompiledSimulation
from ..runtime.project import Project

ChainSource = str | os.PathLike[str] | Mapping[str, Any]


def find_definition(project: Project, name: str | os.PathLike[str]) -> Path:
    """Return the file for a name in `workflows/` or for a path. A path object is never taken as a name."""
    path = Path(name)
    if not isinstance(name, str):
        return path
    # A bare name means the project's chain even if some unrelated file here has the same name.
    if not (path.suffix and os.path.isfile(path)) and (named := project.definition(name)):  # noqa: PTH113
        return Path(os.path.relpath(named))
    # Unlike pathlib, `os.path` returns False for a name that is too long to be a file name.
    if not os.path.exists(path):  # noqa: PTH110
        raise project.definition_not_found(name)
    return path


def compile_source(project: Project, chain: ChainSource, *, strict: bool) -> Compiled | CompiledSimulation:
    """Compile a name, a file or an inline definition, and return the result with its findings."""
    return compile_definition(
        chain if isinstance(chain, Mapping) else find_definition(project, chain),
        HANDLERS,
        strict=strict,
        project=project,
    )
