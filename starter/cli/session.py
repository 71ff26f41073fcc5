"""What commands need to reach Temporal. Imports are inside the functions, since they take most of a command's time."""

from collections.abc import Coroutine
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from ...runtime.project import Project
from . import terminal

if TYPE_CHECKING:
    from ..runs.reader import RunReader
    from ..runs.start import RunStarter

T = TypeVar("T")


def open_project() -> "tuple[RunReader, RunStarter]":
    """Return a reader and a starter for the project that holds the working directory."""
    from ...runtime.settings import load_settings
    from ..runs.start import open_runs

    project = Project.find()
    return open_runs(project, load_settings(project))


def open_reader() -> "RunReader":
    return open_project()[0]


@cache
def serve_url() -> str | None:
    """Return the address of the project's HTTP API and inbox, if it is known. This starts nothing."""
    return open_reader().connection.serve_url


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine and return its result. Ctrl-C ends the command without a traceback."""
    import asyncio

    try:
        return asyncio.run(work)
    except KeyboardInterrupt:
        raise typer.Exit(terminal.INTERRUPTED) from None
