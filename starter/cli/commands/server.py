"""The commands that operate a project: its embedded server, its workers, `doctor` and `gc`."""

from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project
from ....schemas.errors import RefusedError
from .. import terminal
from ..options import AsJson
from ..session import wait

if TYPE_CHECKING:
    from ...embedded import EmbeddedServer
    from ...gc.collect import GcResult


def up(
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Resume in a copied or restored project, or after its database was lost.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start the project's Temporal server and worker.

    Other commands do this when they need it. A running worker is replaced if tools, settings or the environment have
    changed since it started.

    In a copied or restored project nothing runs until --adopt says, once, that this is the copy to continue with.
    """
    from ....runtime.temporal.client import TemporalTarget

    if cluster := TemporalTarget.configured():
        raise RefusedError(
            f"commands use the cluster at {cluster.address}, so there is nothing to bring up; run `chainwright worker` "
            "for it, or unset TEMPORAL_ADDRESS"
        )
    embedded = _embedded()
    if adopt:
        embedded.adopt()
    endpoint = embedded.ensure(fresh_worker=True)
    status = embedded.status()
    if as_json:
        where = {"address": endpoint.address, "ui_url": endpoint.ui_url}
        terminal.show_json({**where, "server_pid": status.server_pid, "worker_pid": status.worker_pid})
    else:
        terminal.show_table(
            [
                ("server", endpoint.address, f"pid {status.server_pid}"),
                ("worker", str(status.worker_log), f"pid {status.worker_pid}"),
                ("web UI", endpoint.ui_url, ""),
            ]
        )


def down() -> None:
    """Stop the project's Temporal server and worker.

    Calls in flight get 30 seconds to finish. Unfinished runs resume when the server is next started.
    """
    from ....runtime.settings import Settings
    from ...embedded import EmbeddedServer

    # No setting matters here, and an error in them must not prevent stopping.
    ran = EmbeddedServer(Project.find(), Settings.model_construct(), terminal.say).stop()
    terminal.say("stopped" if ran else "nothing was running")


def worker() -> None:
    """Run a worker for the cluster in TEMPORAL_ADDRESS.

    SIGTERM or Ctrl-C lets it finish its calls in flight; a second one stops it at once.
    """
    from ....worker import run

    run()


def doctor(
    model: Annotated[
        bool, typer.Option("--model", help="Also try the default model, with up to four tiny calls that are paid for.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check the set-up and say how to fix it. Starts nothing."""
    from ...doctor import check_setup

    checks = wait(check_setup(project := Project.find()))
    if model:
        from ...model_check import check_model

        checks += wait(check_model(project))
    if as_json:
        terminal.show_json([asdict(check) for check in checks])
    else:
        for check in checks:
            detail = terminal.escape_controls(check.detail).replace("\n", "\n" + " " * 20)
            terminal.show(f"{check.verdict:<8} {check.subject:<10} {detail}")
    if any(check.verdict == "problem" for check in checks):
        raise typer.Exit(terminal.FAILED)


def _embedded() -> "EmbeddedServer":
    from ....runtime.settings import load_settings
    from ....runtime.store import Store
    from ...embedded import EmbeddedServer

    project = Project.find()
    settings = load_settings(project)
    # This raises if the store is lost, which a worker that is already running would not report.
    Store.of(project, settings)
    return EmbeddedServer(project, settings, terminal.say)


def gc(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h or 90m; 0s takes all that ended.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be deleted, and delete nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old runs, and free the store.

    A run is deleted with its child workflows if all of them ended more than AGE ago. So are the stored values and
    results that no remaining run, fork or schedule refers to. Workers can keep running. It cannot be undone.

    \b
    chainwright gc --older-than 30d --dry-run
    chainwright gc --older-than 30d
    """
    deleted = wait(_collect(_age_seconds(older_than), dry_run))
    if as_json:
        terminal.show_json(asdict(deleted))
        return
    from rich.filesize import decimal

    counts = (len(deleted.runs), "run"), (deleted.values, "value"), (deleted.calls, "call result")
    runs, values, calls = (terminal.plural(*count) for count in counts)
    terminal.show(
        f"{'Would delete' if dry_run else 'Deleted'} {runs}, {values} and {calls} ({decimal(deleted.bytes)})."
    )


def _age_seconds(age: str) -> float:
    from ....compiler.durations import parse_duration

    with suppress(ValueError):
        if (nanoseconds := parse_duration(age)) >= 0:
            return nanoseconds / 1e9
    raise RefusedError("--older-than takes numbers with the units s, m, h, d or w, as in 30d or 1h30m")


async def _collect(age: float, dry_run: bool) -> "GcResult":
    from ....runtime.settings import load_settings
    from ....runtime.store import Store
    from ...connection import Connection
    from ...gc.collect import GcResult, collect_garbage

    project = Project.find()
    settings = load_settings(project)
    connection = Connection(project, settings)
    if connection.never_ran:
        return GcResult(runs=[], values=0, calls=0, bytes=0)
    store = Store.of(project, settings)
    with connection.translate_errors():
        return await collect_garbage(
            store, await connection.writable_client(), settings.task_queue, age, dry_run=dry_run
        )
