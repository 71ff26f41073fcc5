"""The client, for commands that talk to Temporal. It is imported late, since that takes most of their time."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from . import terminal

if TYPE_CHECKING:
    from .attendant import Attendant

T = TypeVar("T")


def client() -> "Attendant":
    from .attendant import Attendant

    return Attendant()


def wait(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    try:
        return asyncio.run(work)
    except KeyboardInterrupt:
        raise typer.Exit(terminal.INTERRUPTED) from None
