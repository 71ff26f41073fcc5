"""The commands for servers and workers."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ...runtime.project import Project
from ...schemas.errors import RefusedError
from . import terminal
from .options import AsJson

if TYPE_CHECKING:
    from ..embedded import Embedded


def up(
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Go on in a copied or restored project, or after its database was lost.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start the project's Temporal server and worker.

    Other commands do this when they need it. A running worker is replaced if tools, settings or the environment have
    changed since it started.

    In a copied or restored project nothing runs until --adopt says, once, that this is the copy to go on with.
    """
    from ...runtime.temporal import Target

    if cluster := Target.configured():
        raise RefusedError(
            f"commands use the cluster at {cluster.address}, so there is nothing to bring up; run `chainwright worker` "
            "for it, or unset TEMPORAL_ADDRESS"
        )
    embedded = _embedded()
    if adopt:
        embedded.adopt()
    endpoint = embedded.ensure(fresh_worker=True)
    now = embedded.status()
    if as_json:
        where = {"address": endpoint.address, "ui_url": endpoint.ui_url}
        terminal.show_json({**where, "server_pid": now.server_pid, "worker_pid": now.worker_pid})
    else:
        terminal.show_table(
            [
                ("server", endpoint.address, f"pid {now.server_pid}"),
                ("worker", str(now.worker_log), f"pid {now.worker_pid}"),
                ("web UI", endpoint.ui_url, ""),
            ]
        )


def down() -> None:
    """Stop the project's Temporal server and worker.

    Calls in flight get 30 seconds to finish. Unfinished runs go on when the server is next started.
    """
    from ...runtime.settings import Settings
    from ..embedded import Embedded

    # No setting matters here, and a mistake in them must not keep anyone from stopping.
    ran = Embedded(Project.find(), Settings.model_construct(), terminal.say).stop()
    terminal.say("stopped" if ran else "nothing was running")


def worker() -> None:
    """Run a worker for the cluster in TEMPORAL_ADDRESS.

    SIGTERM or Ctrl-C lets it finish its calls in flight; a second one stops it at once.
    """
    from ...worker import run

    run()


def doctor(
    model: Annotated[
        bool, typer.Option("--model", help="Also try the default model, with up to four tiny calls that are paid for.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check the set-up and say how to mend it. Starts nothing."""
    import asyncio

    from ..doctor import examine

    checks = asyncio.run(examine(project := Project.find()))
    if model:
        from ..model_check import try_model

        checks += asyncio.run(try_model(project))
    if as_json:
        terminal.show_json([asdict(check) for check in checks])
    else:
        for check in checks:
            detail = terminal.inert(check.detail).replace("\n", "\n" + " " * 20)
            terminal.show(f"{check.verdict:<8} {check.subject:<10} {detail}")
    if any(check.verdict == "problem" for check in checks):
        raise typer.Exit(terminal.FAILED)


def _embedded() -> "Embedded":
    from ...runtime.settings import load_settings
    from ...runtime.store import Store
    from ..embedded import Embedded

    project = Project.find()
    settings = load_settings(project)
    # A worker that is already running would not tell of a lost store.
    Store.of(project, settings)
    return Embedded(project, settings, terminal.say)
