"""The commands that operate a project: its embedded server, workers, the HTTP API, `doctor` and `gc`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project
from ....schemas.errors import RefusedError
from ....schemas.text import plural
from .. import terminal
from ..options import AsJson, read_vars
from ..session import wait

if TYPE_CHECKING:
    from ...embedded import EmbeddedServer
    from ...gc.collect import GcResult

_HOST, _PORT = "127.0.0.1", 8000
_CODEC_PORT = 8234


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
    status, inbox = embedded.status(), f"{endpoint.pages_url}/inbox"
    if as_json:
        where = {
            "address": endpoint.address,
            "ui_url": endpoint.ui_url,
            "inbox_url": inbox,
            "codec_url": endpoint.pages_url,
        }
        terminal.show_json({**where, "server_pid": status.server_pid, "worker_pid": status.worker_pid})
    else:
        terminal.show_table(
            [
                ("server", endpoint.address, f"pid {status.server_pid}"),
                ("worker", str(status.worker_log), f"pid {status.worker_pid}"),
                ("web UI", endpoint.ui_url, ""),
                ("inbox", inbox, ""),
                ("codec", endpoint.pages_url, ""),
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
    from ....runtime.store import require_store
    from ...embedded import EmbeddedServer

    project = Project.find()
    settings = load_settings(project)
    # This raises if the store is lost, which a worker that is already running would not report.
    require_store(project, settings)
    return EmbeddedServer(project, settings, terminal.say)


def gc(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h or 90m; 0s takes all that ended.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be deleted, and delete nothing.")] = False,
    forget_tenant: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A tenant that gc has named, whose runs are gone for good.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Delete old runs, and free the store.

    A run is deleted with its child workflows if all of them ended more than AGE ago. So are the stored values and
    results that no remaining run, fork or schedule refers to. Workers can keep running. It cannot be undone.

    \b
    chainwright gc --older-than 30d --dry-run
    chainwright gc --older-than 30d
    """
    if forget_tenant and dry_run:
        raise RefusedError("--forget-tenant changes the store, so it cannot go with --dry-run")
    deleted = wait(_collect(_age_seconds(older_than), dry_run, forget_tenant or []))
    if as_json:
        terminal.show_json(asdict(deleted))
        return
    from rich.filesize import decimal

    counts = (len(deleted.runs), "run"), (deleted.values, "value"), (deleted.calls, "call result")
    runs, values, calls = (plural(*count) for count in counts)
    terminal.show(
        f"{'Would delete' if dry_run else 'Deleted'} {runs}, {values} and {calls} ({decimal(deleted.bytes)})."
    )


def _age_seconds(age: str) -> float:
    from ....compiler.durations import parse_duration

    with suppress(ValueError):
        if (nanoseconds := parse_duration(age)) >= 0:
            return nanoseconds / 1e9
    raise RefusedError("--older-than takes numbers with the units s, m, h, d or w, as in 30d or 1h30m")


async def _collect(age: float, dry_run: bool, gone_tenants: list[str]) -> "GcResult":
    from ....runtime.settings import load_settings
    from ....runtime.store.metadata import delete_tenant
    from ...connection import Connection, open_store
    from ...gc.collect import GcResult, collect_garbage

    project = Project.find()
    settings = load_settings(project)
    connection = Connection(project, settings)
    if connection.never_ran:
        return GcResult(runs=[], values=0, calls=0, bytes=0)
    store = open_store(project, settings)
    with connection.translate_errors():
        client = await connection.writable_client()
        for key in gone_tenants:
            await delete_tenant(store, key)
        return await collect_garbage(store, client, settings.task_queue, age, dry_run=dry_run)


def copy_store(bucket: Annotated[str, typer.Argument(metavar="BUCKET", help="As s3://BUCKET/PREFIX.")]) -> None:
    """Copy the store from its folder to a bucket.

    Stop every worker first, and afterwards set `store` to the bucket. Unfinished runs then continue. The folder stays.

    \b
    chainwright copy-store s3://chainwright/store
    """
    from ....runtime.encryption import Keyring
    from ....runtime.settings import BUCKET_URL, load_settings
    from ....runtime.store import store_folder
    from ....runtime.store.s3 import S3Backend
    from ....runtime.store.transfer import copy_to_bucket

    project = Project.find()
    settings = load_settings(project)
    if not BUCKET_URL.fullmatch(bucket):
        raise RefusedError("write the bucket as s3://BUCKET/PREFIX, in letters, digits, _, . and -")
    if isinstance(settings.store, str):
        raise RefusedError(f"the store is the bucket {settings.store} already; set `store` to the folder to copy")
    target = S3Backend(bucket, Keyring(), instance_credentials=settings.store_instance_credentials)
    files = plural(wait(copy_to_bucket(store_folder(project, settings), target)), "file")
    terminal.show(f"Copied {files}. Now set `store` to {target.location} for every worker and command.")


def serve(
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help=f"Where to listen; beyond loopback it needs tokens.  [default: {_HOST}]"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help=f"0 is any free one.  [default: {_PORT}]")
    ] = None,
    mcp: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Offer this workflow as an MCP tool, at /mcp. Repeat it.")
    ] = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve only MCP, on standard input and output.")] = False,
    var: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A var for the runs that MCP clients start.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--project", metavar="FOLDER", exists=True, file_okay=False, help="The project, if not here."),
    ] = None,
) -> None:
    """Serve the project's workflows over HTTP, with the inbox at /inbox and docs at /docs.

    Runs continue when it stops. On a cluster, it needs a worker beside it. The [server] table of a kerf.toml replaces
    the defaults.
    """
    import logging
    import signal

    from ...api.app import ApiServer

    project, variables = Project.find(folder), read_vars(var or [])
    if (stdio or variables) and not mcp:
        raise RefusedError("--stdio and --var are for MCP; name a workflow to offer with --mcp NAME")
    if stdio:
        if host is not None or port is not None:
            raise RefusedError("--stdio listens on no address; leave out --host and --port")
        _serve_stdio(project, mcp or [], variables)
        return
    config = project.kerf_config()
    for warning in config.warnings:
        terminal.say(str(warning))
    port = next(each for each in (port, config.port, _PORT) if each is not None)
    server = ApiServer(project, host or config.host or _HOST, port, mcp or (), variables)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for name, level in (("uvicorn.access", logging.INFO), ("uvicorn.error", logging.WARNING)):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)
    # Uvicorn raises the signal again once it has stopped. The default handler would exit with the last spans unsent.
    signal.signal(signal.SIGTERM, server.handle_exit)
    wait(server.serve())


def _serve_stdio(project: Project, workflows: list[str], variables: dict[str, str]) -> None:
    import signal

    from ...api.auth import AppState
    from ...api.mcp_server import McpServer

    # A thread reads standard input, and Python would wait for it after a Ctrl-C. Runs do not need this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    wait(McpServer(AppState(project, public=False), workflows, variables).serve_stdio())


def codec(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen; beyond loopback it answers whoever reaches it.")
    ] = _HOST,
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port.")] = _CODEC_PORT,
) -> None:
    """Show a cluster's web UI the text of its runs.

    This serves Temporal's codec protocol for the UI in the ui_url setting. The embedded server has its own.
    """
    from ...api.codec import serve_codec

    serve_codec(Project.find(), host, port, terminal.say)
