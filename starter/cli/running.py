"""The commands that start, follow and stop runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import terminal
from .options import AsJson, ChainName, InputType, RunId, Strict
from .session import client, wait

if TYPE_CHECKING:
    from ...schemas.record import RunRecord

_CANCEL_SECONDS = 20


def run(
    chain: ChainName,
    text: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="The input. Without it, standard input if that is a pipe.")
    ] = None,
    input_file: Annotated[Path | None, typer.Option(help="Read the input from this file; - is standard input.")] = None,
    input_type: Annotated[
        InputType | None, typer.Option(help="How to read the input; the last three are JSON.  [default: string]")
    ] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A value for {{var:NAME}}.")] = None,
    run_id: Annotated[
        str | None, typer.Option("--id", help="The run's id. The same id never starts a second run.")
    ] = None,
    continues: Annotated[
        str | None,
        typer.Option("--continue", metavar="ID", help="INPUT is the next message in that run's conversation."),
    ] = None,
    measurements: Annotated[
        Path | None, typer.Option(metavar="CSV", help="For a cooling task: times and temperatures to fit.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the run's id and do not wait.")] = False,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Run a chain or a simulation task, and print its result.

    Progress goes to stderr, and on a terminal you can answer the run's asks in place. Ctrl-C detaches, and the run
    goes on. The exit code is 0 if the run completed, 1 if it did not, and 2 if it was refused before starting.

    \b
    chainwright run hello "Some text to count."
    chainwright run cooling.json '{"method": "rk4"}' --measurements log.csv
    chainwright run triage --input-file ticket.txt --var team=billing
    echo '{"order": 17}' | chainwright run refund.yaml --input-type json --id order-17
    """
    from ...compiler.tasks import CompiledTask
    from ...runtime.project import Project
    from ..chains import check
    from .following import follow
    from .inputs import read_input, read_vars

    # A task has its inputs in its file, so it does not wait for a pipe to close.
    if text is None and input_file is None and isinstance(check(Project.find(), chain, strict=False), CompiledTask):
        text = ""
    kind = input_type or InputType.STRING
    given, data = read_vars(var or []), read_input(text, input_file, kind)

    async def start_and_follow() -> "RunRecord | None":
        connected = client()
        started = await connected.start(
            chain,
            data,
            input_type=kind.value,
            vars=given,
            id=run_id,
            strict=strict,
            continues=continues,
            measurements=measurements,
        )
        if not detach:
            return await follow(connected, started)
        record = await connected.status(started)
        terminal.say(
            f"started; follow it with `{terminal.command('result', started)}`"
            + (f" or at {record.url}" if record.url else "")
        )
        terminal.show(record.model_dump_json(indent=2) if as_json else started)
        return None

    if (record := wait(start_and_follow())) is not None:
        unparsed = input_type is None and data.lstrip()[:1] in ("{", "[")
        _conclude(
            record, as_json, "the input was read as text; if it is JSON, add --input-type json" if unparsed else None
        )


def result(run_id: RunId, as_json: AsJson = False) -> None:
    """Wait for a run to end and print its result."""
    from .following import follow

    _conclude(wait(follow(client(), run_id)), as_json)


def status(run_id: RunId, as_json: AsJson = False) -> None:
    """Show a run as it is now."""
    from .progress import describe

    record = wait(client().status(run_id))
    terminal.show(record.model_dump_json(indent=2) if as_json else describe(record))


def runs(
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List runs: unfinished ones, then the latest."""
    found = wait(client().runs(limit=limit))
    if as_json:
        terminal.show_json([each.model_dump(mode="json") for each in found])
    elif found:
        rows = [
            (each.id, each.chain, each.status, f"{each.started_at.astimezone():%Y-%m-%d %H:%M:%S}") for each in found
        ]
        terminal.show_table([("ID", "CHAIN", "STATUS", "STARTED"), *rows])
    else:
        terminal.say("no runs yet")


def cancel(run_id: RunId) -> None:
    """Stop a run, and the call that it has in flight."""
    import asyncio

    from ...schemas.record import Status

    async def cancel_and_wait() -> "RunRecord | None":
        connected = client()
        await connected.cancel(run_id)
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                async for record in connected.watch(run_id):
                    if record.status.finished:
                        return record
                    if record.notice and record.notice.startswith("no worker"):
                        break
        except TimeoutError:
            pass
        return None

    record = wait(cancel_and_wait())
    if record is None:
        terminal.say(f"the cancel is recorded; {run_id} stops as soon as a worker takes it up")
    elif record.status is Status.CANCELLED:
        terminal.say(f"cancelled {run_id}")
    else:
        terminal.say(f"{run_id} was not cancelled: it had already ended as {record.status}")
        raise typer.Exit(terminal.FAILED)


def _conclude(record: "RunRecord", as_json: bool, hint: str | None = None) -> None:
    from ...schemas.record import Status
    from .progress import ending, show_output

    terminal.say(ending(record))
    if as_json:
        terminal.show(record.model_dump_json(indent=2))
    elif record.status is Status.COMPLETED:
        show_output(record)
    if record.status is not Status.COMPLETED:
        if hint and record.error_kind in ("chain", "task") and record.envelope is None:
            terminal.say(f"note: {hint}")
        raise typer.Exit(terminal.FAILED)
