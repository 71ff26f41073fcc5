"""The Typer application: every command, and the mapping from errors to exit codes.

Imports that few invocations need are inside functions, to keep start-up quick.
"""

import os
import sys

import typer

from ...schemas.errors import ChainwrightError, RefusedError, RunNotFoundError
from . import terminal
from .commands import approvals, evaluate, events, logs, project, report, run, schedule, server, show, tokens

app = typer.Typer(
    help="Run LLM task chains as Temporal workflows that survive any crash.",
    epilog="Start with: chainwright init && chainwright run hello 'Some text to count.'",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

_NAMES = {project.list_project: "list", project.run_chain_tests: "test", evaluate.evaluate: "eval"}
"""The commands that are not named after their function."""

# `--help` lists commands in this order, and then the groups.
for _command in (
    *(project.init, run.run, project.validate, project.graph, project.schema),
    *(show.runs, run.status, show.show, run.result, run.cancel, run.retry, run.fork),
    *(approvals.approvals, approvals.approve, approvals.reject, approvals.answer, approvals.resolve, events.send),
    *(report.report, project.list_project, logs.logs, logs.stats, logs.flagged, project.run_chain_tests),
    evaluate.evaluate,
    *(server.serve, server.codec, server.up, server.down, server.worker, server.doctor, server.gc, server.copy_store),
):
    app.command(_NAMES.get(_command))(_command)
for _group in (project.add, schedule.schedule, tokens.token):
    app.add_typer(_group)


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
    # A worker sets up its own log, with timestamps.
    if context.invoked_subcommand != "worker":
        terminal.show_log()


def run_app() -> None:
    """Run the command in `sys.argv`, and print an expected error as one message without a traceback."""
    terminal.accept_any_text()
    try:
        app(prog_name="chainwright")
    except ChainwrightError as error:
        terminal.complain(error)
        sys.exit(terminal.REFUSED if isinstance(error, RefusedError | RunNotFoundError) else terminal.FAILED)
    except BrokenPipeError:
        # This happens after `| head`. Redirect stdout, or Python would raise again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(terminal.FAILED)
    except OSError as error:
        from ...runtime.store.disk import DISK_FULL_ERRNOS

        if error.errno not in DISK_FULL_ERRNOS:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        terminal.say(f"error: cannot write {error.filename or 'the output'}, since its disk is full ({error.strerror})")
        sys.exit(terminal.FAILED)
