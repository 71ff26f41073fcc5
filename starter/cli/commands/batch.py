"""`run --batch`: from a stream of lines to a stream of results."""

import asyncio
import io
import json
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ....runtime.project import Project
from ....runtime.settings import load_settings
from ....schemas.budget import Budget, flag_of, format_amount, limits_of, with_overrides
from ....schemas.errors import ChainwrightError, RefusedError
from ....schemas.plan import Plan
from ....schemas.simulation import AdapterSpec, MeasurementFile
from ....schemas.text import escape_controls
from ...batch.results import Result, ResultTable, as_json_line, as_kerf_line
from ...batch.rows import ChainInputs, Reading, Rows, TaskInputs, read_rows
from ...batch.runner import Batch
from ...batch.runs import LineRuns, RunNames, Terms
from ...runs import checks
from ...runs.start import CompiledDefinition
from .. import terminal
from ..batch_progress import BatchProgress, summary_of
from ..options import InputType, is_kerf, parse_input
from ..session import open_project

CONCURRENCY = 16


@dataclass(frozen=True)
class BatchOptions:
    id: str | None
    input_type: InputType | None
    vars: dict[str, str]
    budget: Budget
    per_line: bool
    measurements: MeasurementFile | None
    concurrency: int | None
    shape: Literal["lines", "csv", "records"]
    strict: bool
    debug: bool


async def run_batch(chain: str, file: Path | None, options: BatchOptions) -> int:
    """Returns the exit code."""
    project = Project.find()
    prepared = await open_project()[1].compile(chain, strict=options.strict, debug=options.debug)
    prepared, adapter = await _complete(project, prepared, options)
    reading = TaskInputs(adapter) if adapter else _chain_inputs(options.input_type)
    batch_id = checks.new_id(prepared.name.lower()[:30]) if options.id is None else options.id
    definition = prepared.definition
    shared = [definition.id, options.vars] if isinstance(definition, Plan) else definition.model_dump(mode="json")
    kind = options.input_type.value if options.input_type and not adapter else None
    budget = Budget() if adapter else with_overrides(load_settings(project).budget, options.budget)
    own, whole = (options.budget, Budget()) if options.per_line else (Budget(), budget)
    runs = LineRuns(project, Terms(prepared, kind, options.vars, own, adapter))

    with closing(RunNames(batch_id, shared)) as names:
        rows, total = _open(file, reading)
        quiet = is_kerf(definition) and not options.debug and not sys.stderr.isatty()
        progress = BatchProgress(total, quiet=quiet, all_warnings=options.shape == "lines" and is_kerf(definition))
        _announce(batch_id, rows, budget, options, quiet)
        batch = Batch(
            runs,
            names,
            # Computing time is a task's budget, and tasks that share a processor would use it up waiting.
            concurrency=options.concurrency or ((os.cpu_count() or 1) if adapter else CONCURRENCY),
            resumes=options.id is not None,
            keeps_inputs=options.shape == "csv",
            on_look=progress.notice,
            budget=whole,
        )
        again = f"run the same command {'again' if options.id else f'with --id {shlex.quote(batch_id)}'}"
        try:
            await _print_results(batch, rows, runs, progress, _format(options, prepared, rows, adapter), options)
        except (asyncio.CancelledError, ChainwrightError, BrokenPipeError):
            if batch.tally.started:
                terminal.say(f"\nstopped; lines that have started go on. For the rest, and all the results, {again}")
            raise
    return _conclude(batch, again, quiet)


async def _complete(
    project: Project, prepared: CompiledDefinition, options: BatchOptions
) -> tuple[CompiledDefinition, AdapterSpec | None]:
    """A task with its measurements, and its adapter."""
    if isinstance(request := prepared.definition, Plan):
        if options.measurements is not None:
            raise RefusedError("measurements are for a simulation task, and this is a chain")
        return prepared, None
    from ....activities.simulation.registry import AdapterRegistry

    if options.vars:
        raise RefusedError("a simulation task takes no vars; give each row the inputs that it changes")
    prepared.check_budget(options.budget)
    request, notes = checks.with_inputs(request, {}, options.measurements)
    for note in notes:
        terminal.say(note)
    async with aclosing(AdapterRegistry(project)) as laboratory:
        if (adapter := await laboratory.spec(request.domain)) is None:
            raise RefusedError(f"no adapter has the domain {request.domain}; `chainwright doctor` checks adapters/")
    return replace(prepared, definition=request), adapter


def _chain_inputs(kind: InputType | None) -> ChainInputs:
    if kind is None:
        return ChainInputs()
    return ChainInputs(lambda cell: parse_input(cell, "input", kind), kind in (InputType.JSON, InputType.ANY))


def _open(file: Path | None, reading: Reading) -> tuple[Rows, int | None]:
    """The rows, and their number if there is a bar to show it and the input can be read twice."""
    piped = file is None or str(file) == "-"
    name = "standard input" if piped else str(file)
    if piped and (sys.stdin is None or (file is None and sys.stdin.isatty())):
        raise RefusedError("--batch reads JSON Lines or CSV; give them through a pipe or with --input-file")
    try:
        # A stream of our own, since Python cannot exit while a thread is reading sys.stdin.
        stream = io.BufferedReader(io.FileIO(os.dup(0) if piped else name))
        total = None
        if stream.seekable() and sys.stderr.isatty():
            beginning = stream.tell()
            with io.BufferedReader(io.FileIO(os.dup(stream.fileno()))) as copy:
                total = sum(1 for _ in read_rows(copy, name, reading).sources)
            os.lseek(stream.fileno(), beginning, os.SEEK_SET)
    except OSError as error:
        raise RefusedError(f"{name}: cannot read the input: {error.strerror}") from None
    return read_rows(stream, name, reading), total


def _announce(batch_id: str, rows: Rows, budget: Budget, options: BatchOptions, quiet: bool) -> None:
    if not quiet:
        terminal.say(f"batch {batch_id}")
    for note in rows.notes:
        terminal.say(note)
    if not quiet and (given := ", ".join(format_amount(name, limit) for name, limit in limits_of(budget).items())):
        whose = "each line has its own" if options.per_line else "the whole batch has a"
        terminal.say(f"{whose} budget of {given}")


def _format(
    options: BatchOptions, prepared: CompiledDefinition, rows: Rows, adapter: AdapterSpec | None
) -> tuple[str | None, Callable[[Result], str]]:
    """The first line of the output, if it has a header, and the line for each result."""
    if options.shape == "csv":
        inputs = TaskInputs(adapter).names(rows.columns) if adapter else ["input"]
        table = ResultTable(inputs, adapter.outputs if adapter else ())
        return table.header, table.row
    return None, as_kerf_line if options.shape == "lines" and is_kerf(prepared.definition) else as_json_line


async def _print_results(
    batch: Batch,
    rows: Rows,
    runs: LineRuns,
    progress: BatchProgress,
    form: tuple[str | None, Callable[[Result], str]],
    options: BatchOptions,
) -> None:
    header, line_for = form
    # Asked now, since the bar stands in for a terminal's stdout.
    tame = escape_controls if sys.stdout.isatty() else str
    if header:
        terminal.show(header)
    async with progress.showing(batch.tally), aclosing(batch.results(rows.rows)) as results:
        async for result in results:
            record = (
                await runs.record(result.run) if result.run and (options.debug or options.shape == "records") else None
            )
            if record and options.debug:
                progress.trace(result.line, record)
            if record and options.shape == "records":
                own = {"error": result.error, "model": result.model}
                line = json.dumps({"line": result.line, **record.model_dump(mode="json"), **own}, ensure_ascii=False)
            else:
                line = line_for(result)
            terminal.show(tame(line))
            progress.printed(result)


def _conclude(batch: Batch, again: str, quiet: bool) -> int:
    tally = batch.tally
    is_complete = tally.completed == tally.ended
    if tally.gave_up or not is_complete or not quiet:
        terminal.say(summary_of(tally))
    if (tally.failed or tally.gave_up) and tally.started:
        mend = "mend those that were refused and " if tally.refused else ""
        terminal.say(f"to retry only the lines that {'failed' if tally.failed else 'have an error'}, {mend}{again}")
    if tally.blocked:
        terminal.say("a blocked line stays blocked when the batch is run again; `chainwright status RUN` says more")
    if limit := batch.spending.reached:
        terminal.say(
            f"the budget is for the whole batch; to go on, raise {flag_of(limit)} or add --per-line, and {again}"
        )
    return 0 if is_complete else terminal.FAILED
