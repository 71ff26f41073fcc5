"""The command that draws a chain."""

from typing import Annotated

import typer

from ...runtime.project import Project
from ...schemas.errors import RefusedError
from . import terminal
from .session import wait


def graph(
    chain: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A name in workflows/, or a JSON or YAML file.")
    ] = None,
    run_id: Annotated[
        str | None, typer.Option("--run", metavar="ID", help="Draw this run's chain, and mark the path that it took.")
    ] = None,
) -> None:
    """Draw a chain as a Mermaid flowchart.

    A run is drawn with its chain as it was at the start. Its path is green, and the task at which it failed is red,
    or the one at which it stands amber.

    \b
    chainwright graph triage
    chainwright graph --run order-17
    """
    from ...activities.handlers import HANDLERS
    from ...compiler.chain.mermaid import mermaid
    from ...schemas.plan import Plan
    from ..chains import check

    if run_id is not None and chain is None:
        from ...runtime.settings import load_settings
        from ..link import Link
        from ..lookout import Lookout
        from ..trails import path_taken

        settings = load_settings(project := Project.find())
        lookout = Lookout(project, settings, Link(project, settings, terminal.say))
        plan, path = wait(path_taken(lookout, run_id))
        terminal.show(mermaid(plan, HANDLERS, path))
    elif chain is None or run_id is not None:
        raise RefusedError("give either a chain's name, or --run with a run's id")
    elif isinstance(plan := check(Project.find(), chain, strict=False).require(), Plan):
        terminal.show(mermaid(plan, HANDLERS))
    else:
        raise RefusedError(f"{chain} is a simulation task, which has no graph")
