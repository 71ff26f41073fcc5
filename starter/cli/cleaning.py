"""The command that frees the store."""

from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ...schemas.errors import RefusedError
from . import terminal
from .options import AsJson
from .session import wait

if TYPE_CHECKING:
    from ..cleaning.sweep import Swept


def gc(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h or 90m; 0s takes all that ended.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and delete nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old runs, and free the store.

    A run goes, with its callees, if all of them ended more than AGE ago. Then the stored values and results go that no
    remaining run, fork or schedule reaches. Workers can go on meanwhile. It cannot be undone.

    \b
    chainwright gc --older-than 30d --dry-run
    chainwright gc --older-than 30d
    """
    swept = wait(_collect(_seconds(older_than), dry_run))
    if as_json:
        terminal.show_json(asdict(swept))
        return
    from rich.filesize import decimal

    counts = (len(swept.runs), "run"), (swept.values, "value"), (swept.calls, "call result")
    runs, values, calls = (terminal.plural(*count) for count in counts)
    terminal.show(f"{'Would delete' if dry_run else 'Deleted'} {runs}, {values} and {calls} ({decimal(swept.bytes)}).")


def _seconds(age: str) -> float:
    from ...compiler.durations import parse_duration

    with suppress(ValueError):
        if (nanoseconds := parse_duration(age)) >= 0:
            return nanoseconds / 1e9
    raise RefusedError("--older-than takes numbers with the units s, m, h, d or w, as in 30d or 1h30m")


async def _collect(age: float, dry_run: bool) -> "Swept":
    from ...runtime.project import Project
    from ...runtime.settings import load_settings
    from ...runtime.store import Store
    from ..cleaning.sweep import Swept, collect
    from ..link import Link

    project = Project.find()
    settings = load_settings(project)
    link = Link(project, settings, terminal.say)
    if link.never_ran:
        return Swept(runs=[], values=0, calls=0, bytes=0)
    store = Store.of(project, settings)
    with link.reporting():
        return await collect(store, await link.active_client(), settings.task_queue, age, dry_run=dry_run)
