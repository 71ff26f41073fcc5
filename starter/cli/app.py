"""All the commands. Each imports what it needs when it runs, so that none waits for the others."""

import os
import sys

import typer

from ...runtime.store.folder import DISK_FULL_ERRNOS
from ...schemas.errors import ChainwrightError, RefusedError, RunNotFoundError
from . import terminal
from .commands import api, approvals, logs, project, report, schedule, server, test
from .commands import run as redoing
from .commands import run as running

app = typer.Typer(
    help="Run LLM task chains as Temporal workflows that survive any crash.",
    epilog="Begin with: chainwright init && chainwright run hello 'Some text to count.'",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

for _command in (
    project.init,
    running.run,
    project.validate,
    project.graph,
    project.schema,
    running.runs,
    running.status,
    running.result,
    running.cancel,
    redoing.retry,
    redoing.fork,
    approvals.approvals,
    approvals.approve,
    approvals.reject,
    approvals.answer,
    approvals.resolve,
    report.report,
    *logs.COMMANDS,
    *test.COMMANDS,
    *schedule.COMMANDS,
    *api.COMMANDS,
    server.up,
    server.down,
    server.worker,
    server.doctor,
    server.gc,
):
    if isinstance(_command, typer.Typer):
        app.add_typer(_command)
    else:
        app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.show(f"chainwright {version('chainwright')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    # A worker keeps a log, with times.
    if context.invoked_subcommand != "worker":
        terminal.show_log()


def run() -> None:
    terminal.accept_any_text()
    try:
        app(prog_name="chainwright")
    except ChainwrightError as error:
        terminal.complain(error)
        sys.exit(terminal.REFUSED if isinstance(error, RefusedError | RunNotFoundError) else terminal.FAILED)
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(terminal.FAILED)
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        terminal.say(f"error: cannot write {error.filename or 'the output'}, since its disk is full ({error.strerror})")
        sys.exit(terminal.FAILED)
