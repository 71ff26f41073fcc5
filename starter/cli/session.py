"""The client, for commands that talk to Temporal. It is imported late, since that takes most of their time."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from . import terminal

if TYPE_CHECKING:
    from ..client import Client

T = TypeVar("T")


def client() -> "Client":
    from ..client import Client

    return Client()


def wait(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    try:
        return asyncio.run(work)
    except KeyboardInterrupt:
        raise typer.Exit(terminal.INTERRUPTED) from None
