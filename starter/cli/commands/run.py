"""The commands that start, follow, list, cancel, retry and fork runs."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ....schemas import limits
from ....schemas.errors import RefusedError
from .. import terminal
from ..options import (
    AsJson,
    ChainName,
    InputType,
    Labels,
    MaxCost,
    MaxModelCalls,
    MaxTokens,
    MaxToolCalls,
    RunId,
    Strict,
    budget_of,
    input_schema,
    is_kerf,
    parse_by_schema,
    read_input,
    read_vars,
)
from ..session import open_project, open_reader, wait

if TYPE_CHECKING:
    from ....schemas.record import RunRecord
    from ...runs.reader import RunReader

_CANCEL_SECONDS = 20

Detach = Annotated[bool, typer.Option("--detach", help="Print the run's id and do not wait.")]


def run(
    chain: ChainName,
    text: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="The input. Without it, standard input if that is a pipe.")
    ] = None,
    input_file: Annotated[Path | None, typer.Option(help="Read the input from this file; - is standard input.")] = None,
    input_type: Annotated[
        InputType | None,
        typer.Option(
            help="How to read the input; the last three are JSON.  [default: by the chain's input schema, or string]"
        ),
    ] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A value for {{var:NAME}}.")] = None,
    attach: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A PDF, an image or a text file for the model. Repeatable."),
    ] = None,
    label: Labels = None,
    run_id: Annotated[
        str | None,
        typer.Option("--id", help="The id of the run, or of the batch. The same id never starts a second run."),
    ] = None,
    continues: Annotated[
        str | None,
        typer.Option("--continue", metavar="ID", help="INPUT is the next message in that run's conversation."),
    ] = None,
    measurements: Annotated[
        Path | None, typer.Option(metavar="CSV", help="For a cooling task or a calibration: times and temperatures.")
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
    detach: Detach = False,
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
    continues. The exit code is 0 if the run completed, 1 if it did not, and 2 if it was refused before starting.

    With --batch, results are printed one to a line, in the order of the input. The same --id again repeats no line
    that has completed, and retries those that failed. A budget is for the whole batch, over all its tries.

    \b
    chainwright run hello "Some text to count."
    chainwright run cooling.json '{"method": "rk4"}' --measurements log.csv
    chainwright run cooling.json --measurements log.csv --temperature 3 --temperature-unit F --from 5m
    chainwright run triage --input-file ticket.txt --var team=billing --max-cost 0.10
    chainwright run invoice "Find the total." --attach invoice.pdf
    echo '{"order": 17}' | chainwright run refund.yaml --input-type json --id order-17
    chainwright run triage --batch --id monday < tickets.jsonl > results.jsonl
    """
    from ....schemas.simulation import MeasurementFile
    from ...runs.labels import parse_labels

    labels = parse_labels(label or [])
    variables, budget = read_vars(var or []), budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)
    columns = {"time": time, "temperature": temperature, "time_unit": time_unit, "temperature_unit": temperature_unit}
    if measurements is None:
        flags = {
            **{f"--{name.replace('_', '-')}": value for name, value in columns.items()},
            "--from": start,
            "--to": end,
        }
        _refuse_options("without --measurements", {flag: value is not None for flag, value in flags.items()})
    measured = measurements and MeasurementFile(measurements, **columns, start=start, end=end)
    if batch:
        from .batch import BatchOptions, run_batch

        _refuse_options(
            "with --batch", {"--continue": continues is not None, "--detach": detach, "--attach": bool(attach)}
        )
        _refuse_options("with --batch, which reads its lines from a pipe or --input-file", {"INPUT": text is not None})
        _refuse_options("with --json", {"--csv": as_csv and as_json})
        shape = "records" if as_json else "csv" if as_csv else "lines"
        options = BatchOptions(
            run_id, input_type, variables, budget, per_line, measured, concurrency, shape, strict, debug, labels
        )
        raise typer.Exit(wait(run_batch(chain, input_file, options)))
    _refuse_options(
        "without --batch", {"--concurrency": concurrency is not None, "--csv": as_csv, "--per-line": per_line}
    )
    kind = input_type or InputType.STRING
    data = _input_for(chain, text, input_file, kind)

    async def start_and_follow() -> int:
        from ..follow import follow, show_ending

        reader, starter = open_project()
        compiled = await starter.compile(chain, strict=strict, debug=debug)
        given, given_type = data, kind.value
        if input_type is None and (schema := input_schema(compiled.definition)):
            given, given_type = parse_by_schema(data, schema), None
        options = {"input_type": given_type, "vars": variables, "id": run_id, "budget": budget, "labels": labels}
        started = await starter.start(
            compiled, given, continues=continues, attach=attach or (), measurements=measured, **options
        )
        if detach:
            record = await reader.status(started)
            _show_started(started, record.url, record if as_json else None)
            return 0
        # kerf prints nothing for a successful run, and its users' scripts may rely on that.
        quiet = is_kerf(compiled.definition) and not debug and not sys.stderr.isatty()
        record = await follow(reader, started, quiet=quiet, debug=debug)
        unparsed = (
            given_type and input_type is None and not is_kerf(compiled.definition) and data.lstrip()[:1] in ("{", "[")
        )
        hint = "the input was read as text; if it is JSON, add --input-type json" if unparsed else None
        return await show_ending(reader, record, as_json, hint=hint, quiet=quiet)

    raise typer.Exit(wait(start_and_follow()))


def _refuse_options(circumstance: str, given: dict[str, bool]) -> None:
    """Raise for the first option in `given` that is set, saying that it cannot be used in this circumstance."""
    for name, is_given in given.items():
        if is_given:
            raise RefusedError(f"{name} cannot be used {circumstance}")


def _input_for(chain: str, text: str | None, file: Path | None, kind: InputType) -> Any:
    from ....compiler.simulation import CompiledSimulation
    from ....runtime.project import Project
    from ...definitions import compile_source

    if text is None and file is None:
        compiled = compile_source(Project.find(), chain, strict=False)
        # A simulation task has its inputs in its file, so do not wait for a pipe to close.
        if isinstance(compiled, CompiledSimulation):
            text = ""
        elif sys.stdin is not None and sys.stdin.isatty() and is_kerf(compiled.require()):
            raise RefusedError("give the input as an argument, with --input-file or through a pipe")
    return read_input(text, file, kind)


def _show_started(run_id: str, url: str | None, record: "RunRecord | None") -> None:
    """Print the id of a detached run, or its `record` as JSON."""
    link = f" or at {url}" if url else ""
    terminal.say(f"started; follow it with `{terminal.command('result', run_id)}`{link}")
    terminal.show(record.model_dump_json(indent=2) if record else run_id)


async def _follow(reader: "RunReader", run_id: str, as_json: bool, *, detach: bool = False) -> int:
    """Follow a run to its end, or only print its id if `detach`. Return the exit code."""
    from ..follow import follow, show_ending

    if detach:
        _show_started(run_id, None, await reader.status(run_id) if as_json else None)
        return 0
    return await show_ending(reader, await follow(reader, run_id), as_json)


def result(run_id: RunId, as_json: AsJson = False) -> None:
    """Wait for a run to end and print its result."""
    raise typer.Exit(wait(_follow(open_reader(), run_id, as_json)))


def status(run_id: RunId, as_json: AsJson = False) -> None:
    """Show a run as it is now, with the tokens and the cost of each step."""
    from ..follow import retry_advice
    from ..progress import describe

    async def show_status() -> None:
        reader = open_reader()
        record = await reader.status(run_id)
        terminal.show(record.model_dump_json(indent=2) if as_json else describe(record))
        if not as_json and (advice := await retry_advice(reader, record)):
            terminal.say(advice)

    wait(show_status())


def cancel(run_id: RunId) -> None:
    """Stop a run, and the call that it has in flight."""
    import asyncio

    from ....schemas.plan import is_undo_id
    from ....schemas.record import Status
    from ...runs import start

    reader = open_reader()

    async def cancel_and_wait() -> "RunRecord | None":
        await start.cancel(reader, run_id)
        record = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                async for record in reader.watch(run_id):
                    undo_asks = any(ask.outcome is None and is_undo_id(ask.task) for ask in record.approvals)
                    if undo_asks or record.notice == reader.no_worker_notice:
                        break
        return record

    record = wait(cancel_and_wait())
    if record is None or record.notice == reader.no_worker_notice:
        terminal.say(f"the cancel is recorded; {run_id} stops as soon as a worker takes it up")
    elif not record.status.finished:
        terminal.say(
            f"the cancel is recorded, but {run_id} has not stopped yet. Side effects and undos finish first, and may "
            f"wait for an answer; see `{terminal.command('status', run_id)}`"
        )
    elif record.status is Status.CANCELLED:
        terminal.say(f"cancelled {run_id}")
    else:
        terminal.say(f"{run_id} was not cancelled: it had already ended as {record.status}")
        raise typer.Exit(terminal.FAILED)


def retry(
    run_id: RunId,
    max_evaluations: Annotated[
        int | None, typer.Option(metavar="N", help="For a study: a higher bound on all of its trials together.")
    ] = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Resume a run after a failure, a reached budget or a cancel.

    The run keeps its id, its chain and all that succeeded. Of a map, only the items that failed run again, and then
    what follows. A budget counts what the run has used so far. To continue with an edited chain, use fork.
    A study keeps its trials, and can be given more even if it has completed.

    \b
    chainwright retry triage-3f9a1c07be
    chainwright retry research-77 --max-cost 5
    chainwright retry battery-61d0c2a9e4 --max-evaluations 100
    """
    from ...runs.retry import retry as retry_run

    budget = budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)

    async def retry_and_follow() -> int:
        reader, starter = open_project()
        await retry_run(reader, starter, run_id, budget, max_evaluations)
        return await _follow(reader, run_id, as_json, detach=detach)

    raise typer.Exit(wait(retry_and_follow()))


def fork(
    run_id: RunId,
    start: Annotated[
        str,
        typer.Option(
            "--from", metavar="TASK[:VISIT]", help="Where to start. Visits count from 1; by default the last."
        ),
    ],
    chain: Annotated[
        str | None, typer.Option(metavar="NAME", help="The chain to continue with, if not the run's own file.")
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
    again. Later side effects are, and approvals are asked for again.

    \b
    chainwright fork report-3f9a1c07be --from summarise
    chainwright fork agent-77 --from think:3 --var tone=formal
    """
    variables, budget = read_vars(var or []), budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)

    async def fork_and_follow() -> int:
        from ...runs.fork import fork as fork_run

        reader, starter = open_project()
        options = {"chain": chain, "variables": variables, "new_id": new_id, "budget": budget}
        return await _follow(reader, await fork_run(reader, starter, run_id, start, **options), as_json, detach=detach)

    raise typer.Exit(wait(fork_and_follow()))
