"""The commands that start, follow and stop runs."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ....schemas import limits
from ....schemas.errors import RefusedError
from ....schemas.simulation import MeasurementFile
from .. import terminal
from ..options import (
    AsJson,
    ChainName,
    InputType,
    MaxCost,
    MaxModelCalls,
    MaxTokens,
    MaxToolCalls,
    RunId,
    Strict,
    budget_of,
    is_kerf,
)
from ..session import client, wait

if TYPE_CHECKING:
    from ....schemas.record import RunRecord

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
        str | None,
        typer.Option("--id", help="The id of the run, or of the batch. The same id never starts a second run."),
    ] = None,
    continues: Annotated[
        str | None,
        typer.Option("--continue", metavar="ID", help="INPUT is the next message in that run's conversation."),
    ] = None,
    measurements: Annotated[
        Path | None, typer.Option(metavar="CSV", help="For a cooling task: times and temperatures to fit.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The measurements' column of times: its name or number.")
    ] = None,
    temperature: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Their column of temperatures: its name or number.")
    ] = None,
    time_unit: Annotated[
        str | None,
        typer.Option(
            metavar="UNIT", help="s, ms, min, h or d; for clock times hh:mm, mm:ss, dd/mm/yyyy or mm/dd/yyyy."
        ),
    ] = None,
    temperature_unit: Annotated[str | None, typer.Option(metavar="UNIT", help="C, F or K.")] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="Leave out earlier readings, and count time from here.")
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="Leave out later readings.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the run's id and do not wait.")] = False,
    batch: Annotated[
        bool, typer.Option("--batch", help="One run for each line of JSON Lines or CSV, from a pipe or --input-file.")
    ] = False,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=limits.BATCH_CONCURRENCY,
            metavar="N",
            help="Lines of a batch at once.  [default: 16; for a simulation task, one for each processor]",
        ),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a batch's inputs, outputs and status as CSV.")] = False,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    per_line: Annotated[
        bool, typer.Option("--per-line", help="The budget is for each line of a batch, and not for the whole.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Record and show each step's input and output.")] = False,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Run a chain, a kerf workflow or a simulation task, and print its result.

    Progress goes to stderr, and on a terminal you can answer the run's asks in place. Ctrl-C detaches, and the run
    goes on. The exit code is 0 if the run completed, 1 if it did not, and 2 if it was refused before starting.

    With --batch, results are printed one to a line, in the order of the input. The same --id again repeats no line
    that has completed, and retries those that failed. A budget is for the whole batch, over all its tries.

    \b
    chainwright run hello "Some text to count."
    chainwright run cooling.json '{"method": "rk4"}' --measurements log.csv
    chainwright run cooling.json --measurements log.csv --temperature 3 --temperature-unit F --from 5m
    chainwright run triage --input-file ticket.txt --var team=billing --max-cost 0.10
    echo '{"order": 17}' | chainwright run refund.yaml --input-type json --id order-17
    chainwright run triage --batch --id monday < tickets.jsonl > results.jsonl
    """
    from ..options import read_vars

    given, budget = read_vars(var or []), budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)
    reading = {"time": time, "temperature": temperature, "time_unit": time_unit, "temperature_unit": temperature_unit}
    if measurements is None:
        flags = {
            **{f"--{name.replace('_', '-')}": value for name, value in reading.items()},
            "--from": start,
            "--to": end,
        }
        _refuse("without --measurements", {flag: value is not None for flag, value in flags.items()})
    measured = measurements and MeasurementFile(measurements, **reading, start=start, end=end)
    if batch:
        from .batch import BatchOptions, run_batch

        _refuse("with --batch", {"--continue": continues is not None, "--detach": detach})
        _refuse("with --batch, which reads its lines from a pipe or --input-file", {"INPUT": text is not None})
        _refuse("with --json", {"--csv": as_csv and as_json})
        shape = "records" if as_json else "csv" if as_csv else "lines"
        options = BatchOptions(run_id, input_type, given, budget, per_line, measured, concurrency, shape, strict, debug)
        raise typer.Exit(wait(run_batch(chain, input_file, options)))
    _refuse("without --batch", {"--concurrency": concurrency is not None, "--csv": as_csv, "--per-line": per_line})
    kind = input_type or InputType.STRING
    data = _input_for(chain, text, input_file, kind)

    async def start_and_follow() -> int:
        from ..follow import conclude, follow

        connected = client()
        prepared = await connected.prepare(chain, strict=strict, debug=debug)
        started = await connected.launcher.start(
            prepared,
            data,
            input_type=kind.value,
            vars=given,
            id=run_id,
            budget=budget,
            continues=continues,
            measurements=measured,
        )
        if detach:
            _show_start(await connected.status(started), as_json)
            return 0
        # kerf says nothing of a run that goes well, and its users' scripts may count on that.
        quiet = is_kerf(prepared.definition) and not debug and not sys.stderr.isatty()
        record = await follow(connected, started, quiet=quiet, debug=debug)
        unparsed = input_type is None and not is_kerf(prepared.definition) and data.lstrip()[:1] in ("{", "[")
        hint = "the input was read as text; if it is JSON, add --input-type json" if unparsed else None
        return await conclude(connected, record, as_json, hint=hint, quiet=quiet)

    raise typer.Exit(wait(start_and_follow()))


def _refuse(circumstance: str, given: dict[str, bool]) -> None:
    for name, is_given in given.items():
        if is_given:
            raise RefusedError(f"{name} cannot be used {circumstance}")


def _input_for(chain: str, text: str | None, file: Path | None, kind: InputType) -> Any:
    from ....compiler.simulation import CompiledSimulation
    from ....runtime.project import Project
    from ...definitions import compile_source
    from ..options import read_input

    if text is None and file is None:
        compiled = compile_source(Project.find(), chain, strict=False)
        # A task has its inputs in its file, so it does not wait for a pipe to close.
        if isinstance(compiled, CompiledSimulation):
            text = ""
        elif sys.stdin is not None and sys.stdin.isatty() and is_kerf(compiled.require()):
            raise RefusedError("give the input as an argument, with --input-file or through a pipe")
    return read_input(text, file, kind)


def _show_start(record: "RunRecord", as_json: bool) -> None:
    link = f" or at {record.url}" if record.url else ""
    terminal.say(f"started; follow it with `{terminal.command('result', record.id)}`{link}")
    terminal.show(record.model_dump_json(indent=2) if as_json else record.id)


def result(run_id: RunId, as_json: AsJson = False) -> None:
    """Wait for a run to end and print its result."""
    from ..follow import conclude, follow

    async def follow_to_the_end() -> int:
        connected = client()
        return await conclude(connected, await follow(connected, run_id), as_json)

    raise typer.Exit(wait(follow_to_the_end()))


def status(run_id: RunId, as_json: AsJson = False) -> None:
    """Show a run as it is now, with the tokens and the cost of each step."""
    from ..progress import describe

    async def look() -> None:
        connected = client()
        record = await connected.status(run_id)
        terminal.show(record.model_dump_json(indent=2) if as_json else describe(record))
        if not as_json and (advice := await connected.way_on(record)):
            terminal.say(advice)

    wait(look())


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

    from ....schemas.record import Status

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


if TYPE_CHECKING:
    from ...client import Client

Detach = Annotated[bool, typer.Option("--detach", help="Print the run's id and do not wait.")]


def retry(
    run_id: RunId,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Go on from a failure, a reached budget or a cancel.

    The run keeps its id, its chain and all that succeeded. Of a map, only the items that failed run again, and then
    what follows. A budget counts what the run has used so far. To go on with an edited chain, use fork.

    \b
    chainwright retry triage-3f9a1c07be
    chainwright retry research-77 --max-cost 5
    """
    budget = budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)

    async def start(connected: "Client") -> str:
        await connected.retry(run_id, budget=budget)
        return run_id

    _follow(start, detach, as_json)


def fork(
    run_id: RunId,
    start: Annotated[
        str, typer.Option("--from", metavar="TASK[:VISIT]", help="Where to begin. Visits count from 1; else the last.")
    ],
    chain: Annotated[
        str | None, typer.Option(metavar="NAME", help="The chain to go on with, if not the run's own file.")
    ] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Replaces one of the run's vars.")] = None,
    new_id: Annotated[str | None, typer.Option("--id", help="The new run's id.")] = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Start a new run from a task of one that has ended.

    It has the variables and counters of that moment, and the chain as it is on disk now. No earlier call is made
    again. Later side effects are, and approvals are asked afresh.

    \b
    chainwright fork report-3f9a1c07be --from summarise
    chainwright fork agent-77 --from think:3 --var tone=formal
    """
    from ..options import read_vars

    given, budget = read_vars(var or []), budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)
    _follow(
        lambda connected: connected.fork(run_id, start, chain=chain, vars=given, id=new_id, budget=budget),
        detach,
        as_json,
    )


def _follow(start: Callable[["Client"], Awaitable[str]], detach: bool, as_json: bool) -> None:
    from ..follow import conclude, follow

    async def start_and_follow() -> int:
        connected = client()
        run_id = await start(connected)
        if not detach:
            return await conclude(connected, await follow(connected, run_id), as_json)
        terminal.say(f"started; follow it with `{terminal.command('result', run_id)}`")
        terminal.show((await connected.status(run_id)).model_dump_json(indent=2) if as_json else run_id)
        return 0

    raise typer.Exit(wait(start_and_follow()))
