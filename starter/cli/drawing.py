"""The command that draws a chain."""

from ...runtime.project import Project
from ...schemas.errors import RefusedError
from . import terminal
from .options import ChainName


def graph(chain: ChainName) -> None:
    """Draw a chain as a Mermaid flowchart."""
    from ...compiler.graph import mermaid
    from ...schemas.plan import Plan
    from ..chains import check

    if not isinstance(plan := check(Project.find(), chain, strict=False).require(), Plan):
        raise RefusedError(f"{chain} is a simulation task, which has no graph")
    terminal.show(mermaid(plan))
