"""`run --batch`: reads a stream of lines, prints a stream of results, and shows progress on stderr."""

import asyncio
import io
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from cachetools import LRUCache

from ....runtime.project import Project
from ....runtime.settings import load_settings
from ....schemas import limits
from ....schemas.budget import Budget, flag_of, format_amount, limits_of, with_overrides
from ....schemas.errors import ChainwrightError, RefusedError
from ....schemas.formats.study import STUDY_FORMATS
from ....schemas.plan import Plan
from ....schemas.record import RunRecord
from ....schemas.simulation import AdapterSpec, MeasurementFile
from ....schemas.text import escape_controls, plural
from ...batch.results import CsvResults, LineResult, as_json_line, as_kerf_line, with_others
from ...batch.rows import BatchInput, ChainConverter, LineConverter, SweepConverter, read_rows
from ...batch.runner import BatchBudget, BatchRunner, BatchTotals
from ...batch.runs import LineConfig, LineIds, LineRuns
from ...runs import checks
from ...runs.start import CompiledDefinition
from .. import asks
from ..options import InputType, input_schema, is_kerf, parse_by_schema, parse_input
from ..progress import describe_usage, history_lines, wait_line
from ..session import open_project
from ..terminal import FAILED, one_line, say, show

DEFAULT_CONCURRENCY = 16
_BAR_SECONDS = 0.25
_LINE_SECONDS = 15
_FAILURES_SHOWN = 10
_WARNINGS_SHOWN = 10

_Formatter = tuple[Callable[[Iterable[str]], str] | None, Callable[[LineResult], str]]
"""The functions that format the output's header, if it has one, and each result."""


@dataclass(frozen=True)
class BatchOptions:
    """The flags of `run` that apply to a batch."""

    id: str | None
    input_type: InputType | None
    vars: dict[str, str]
    budget: Budget
    per_line: bool
    measurements: MeasurementFile | None
    concurrency: int | None
    format: Literal["lines", "csv", "records"]
    strict: bool
    debug: bool
    labels: dict[str, str]


async def run_batch(chain: str, file: Path | None, options: BatchOptions) -> int:
    """Run a definition for each line of the file or of standard input, and return the exit code."""
    project = Project.find()
    compiled = await open_project()[1].compile(chain, strict=options.strict, debug=options.debug)
    compiled, adapter = await _prepare_sweep(project, compiled, options)
    schema = input_schema(compiled.definition)
    converter = SweepConverter(adapter) if adapter else chain_converter(options.input_type, schema)
    batch_id = checks.new_id(compiled.name.lower()[:30]) if options.id is None else options.id
    definition = compiled.definition
    shared = [definition.id, options.vars] if isinstance(definition, Plan) else definition.model_dump(mode="json")
    kind = options.input_type.value if options.input_type and not adapter else None
    budget = Budget() if adapter else with_overrides(load_settings(project).budget, options.budget)
    line_budget, batch_budget = (options.budget, Budget()) if options.per_line else (Budget(), budget)
    runs = LineRuns(project, LineConfig(compiled, kind, options.vars, line_budget, adapter, options.labels))

    with closing(LineIds(batch_id, shared)) as ids:
        rows, total = open_input(file, converter)
        # Like kerf, print only the results, unless someone is watching.
        quiet = is_kerf(definition) and not options.debug and not sys.stderr.isatty()
        progress = BatchProgress(total, quiet=quiet, all_warnings=options.format == "lines" and is_kerf(definition))
        _print_start(batch_id, rows, budget, options, quiet)
        # A simulation's budget is running time, which it would use up waiting for a shared processor.
        concurrency = options.concurrency or ((os.cpu_count() or 1) if adapter else DEFAULT_CONCURRENCY)
        batch = BatchRunner(
            runs,
            ids,
            concurrency=concurrency,
            resume=options.id is not None,
            keep_inputs=options.format == "csv",
            on_poll=progress.show_waits,
            budget=BatchBudget(batch_budget, concurrency),
        )
        how_to_rerun = f"run the same command {'again' if options.id else f'with --id {shlex.quote(batch_id)}'}"
        try:
            await _print_results(batch, rows, runs, progress, _formatter(options, compiled, rows, adapter), options)
        except (asyncio.CancelledError, ChainwrightError, BrokenPipeError):
            if batch.totals.any_started:
                say(f"\nstopped; lines that have started continue. For the rest, and all the results, {how_to_rerun}")
            raise
    return _print_summary(batch, how_to_rerun, quiet)


async def _prepare_sweep(
    project: Project, compiled: CompiledDefinition, options: BatchOptions
) -> tuple[CompiledDefinition, AdapterSpec | None]:
    """For a simulation task, attach its measurements and look up its adapter. A chain is returned as it is."""
    if isinstance(request := compiled.definition, Plan):
        if options.measurements is not None:
            raise RefusedError("measurements are for a simulation task, and this is a chain")
        return compiled, None
    # The adapter code is slow to import, and a chain does not need it.
    from ....activities.simulation.registry import AdapterRegistry

    if options.vars:
        raise RefusedError("a simulation task takes no vars; give each row the inputs that it changes")
    compiled.check_budget(options.budget)
    request, notes = checks.with_inputs(request, {}, options.measurements)
    for note in notes:
        say(note)
    async with aclosing(AdapterRegistry(project)) as adapters:
        if (adapter := await adapters.spec(request.domain)) is None:
            raise RefusedError(f"no adapter has the domain {request.domain}; `chainwright doctor` checks adapters/")
    return replace(compiled, definition=request), adapter


def chain_converter(kind: InputType | None, schema: dict[str, Any] | None) -> ChainConverter:
    if kind is None and schema:
        return ChainConverter(lambda cell: parse_by_schema(cell, schema), schema.get("type") == "object")
    if kind is None:
        return ChainConverter()
    return ChainConverter(lambda cell: parse_input(cell, "input", kind), kind in (InputType.JSON, InputType.ANY))


def open_input(file: Path | None, converter: LineConverter) -> tuple[BatchInput, int | None]:
    """Return the input, and its number of rows if there is a progress bar and the input can be read twice."""
    piped = file is None or str(file) == "-"
    name = "standard input" if piped else str(file)
    if piped and (sys.stdin is None or (file is None and sys.stdin.isatty())):
        raise RefusedError("--batch reads JSON Lines or CSV; give them through a pipe or with --input-file")
    try:
        # Open a separate stream, since Python cannot exit while a thread is reading sys.stdin.
        stream = io.BufferedReader(io.FileIO(os.dup(0) if piped else name))
        total = None
        if stream.seekable() and sys.stderr.isatty():
            start = stream.tell()
            with io.BufferedReader(io.FileIO(os.dup(stream.fileno()))) as copy:
                total = sum(1 for _ in read_rows(copy, name, converter).unparsed)
            os.lseek(stream.fileno(), start, os.SEEK_SET)
    except OSError as error:
        raise RefusedError(f"{name}: cannot read the input: {error.strerror}") from None
    return read_rows(stream, name, converter), total


def _print_start(batch_id: str, rows: BatchInput, budget: Budget, options: BatchOptions, quiet: bool) -> None:
    if not quiet:
        say(f"batch {batch_id}")
    for note in rows.notes:
        say(note)
    if not quiet and (given := ", ".join(format_amount(name, limit) for name, limit in limits_of(budget).items())):
        whose = "each line has its own" if options.per_line else "the whole batch has a"
        say(f"{whose} budget of {given}")


def _formatter(
    options: BatchOptions, compiled: CompiledDefinition, rows: BatchInput, adapter: AdapterSpec | None
) -> _Formatter:
    if options.format == "csv":
        inputs = SweepConverter(adapter).input_names(rows.columns) if adapter else ["input"]
        # A study's output is its answer, and not the adapter's outputs.
        is_study = not isinstance(request := compiled.definition, Plan) and request.task_type in STUDY_FORMATS
        table = CsvResults(inputs, adapter.outputs if adapter and not is_study else ())
        return table.header, table.row
    return None, as_kerf_line if options.format == "lines" and is_kerf(compiled.definition) else as_json_line


async def _print_results(
    batch: BatchRunner,
    rows: BatchInput,
    runs: LineRuns,
    progress: "BatchProgress",
    formatter: _Formatter,
    options: BatchOptions,
) -> None:
    header, format_line = formatter
    # Check this now, because the progress bar replaces sys.stdout on a terminal.
    escape = escape_controls if sys.stdout.isatty() else str
    async with progress.show_totals(batch.totals), aclosing(batch.results(rows.rows)) as results:
        async for result in results:
            if header:
                # JSON Lines have no header, so the first line's keys decide the columns.
                show(escape(header(rows.other_columns or result.others)))
                header = None
            needs_record = options.debug or options.format == "records"
            record = await runs.record(result.run) if result.run and needs_record else None
            if record and options.debug:
                progress.show_steps(result.line, record)
            if record and options.format == "records":
                extra = {"error": result.error, "model": result.model}
                fields = {"line": result.line, **record.model_dump(mode="json"), **extra}
                line = json.dumps(with_others(fields, result.others), ensure_ascii=False)
            else:
                line = format_line(result)
            show(escape(line))
            progress.show_problems(result)
    if header:
        show(header(rows.other_columns))


def _print_summary(batch: BatchRunner, how_to_rerun: str, quiet: bool) -> int:
    """Print the totals and what to do next, and return the exit code."""
    totals = batch.totals
    is_complete = totals.completed == totals.ended
    if totals.fell_back or not is_complete or not quiet:
        say(_summary_line(totals))
    if (totals.failed or totals.fell_back) and totals.any_started:
        fix = "fix those that were refused and " if totals.refused else ""
        say(f"to retry only the lines that {'failed' if totals.failed else 'have an error'}, {fix}{how_to_rerun}")
    if totals.blocked:
        say("a blocked line stays blocked when the batch is run again; `chainwright status RUN` says more")
    if limit := batch.budget.reached:
        fix = f"raise {flag_of(limit)} or add --per-line"
        say(f"the budget is for the whole batch; to continue, {fix}, and {how_to_rerun}")
    return 0 if is_complete else FAILED


class BatchProgress:
    """Prints progress, asks, warnings and errors. Use `all_warnings` if the output format has no field for them."""

    def __init__(self, total: int | None, *, quiet: bool, all_warnings: bool) -> None:
        self._total, self._quiet, self._all_warnings = total, quiet, all_warnings
        self._warnings = 0
        self._shown: LRUCache[str, bool] = LRUCache(4 * limits.BATCH_LINES_AHEAD)
        self._failures = 0

    @asynccontextmanager
    async def show_totals(self, totals: BatchTotals) -> AsyncIterator[None]:
        """Keep the counts up to date while the block runs."""
        task = asyncio.create_task(self._draw_bar(totals) if sys.stderr.isatty() else self._print_counts(totals))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])  # The bar must be erased before anything else is printed.

    def show_waits(self, line: str, record: RunRecord) -> None:
        """Show what a line's run is waiting for."""
        for ask in record.approvals:
            if ask.outcome is None:
                self._say_once(ask.id, f"{line} is waiting for {asks.describe(ask)}\n{asks.how_to_answer(ask)}")
        for wait in record.waits[:1]:
            # Every line may sleep, or wait for an event with its own key, so only the first of each task is shown.
            self._say_once(f"wait {wait.task}", f"  … {line}: {wait_line(wait, record.id)}")
        # What delays one line usually delays many, so each notice is shown once.
        if record.notice:
            self._say_once(record.notice, f"  … {line}: {record.notice}")

    def show_steps(self, line: int, record: RunRecord) -> None:
        say("\n".join([f"line {line}: run {record.id}", *history_lines(record.steps, (), debug=True)]))

    def show_problems(self, result: LineResult) -> None:
        """Show a result's warnings. Also show its error if stdout is redirected, where it would be noticed late."""
        for warning in result.warnings:
            self._warn(result.line, warning)
        if result.error is None or self._quiet or sys.__stdout__ is None or sys.__stdout__.isatty():
            return
        self._failures += 1
        if self._failures <= _FAILURES_SHOWN:
            say(f"  ✗ line {result.line}: {one_line(result.error, 300)}")
        elif self._failures == _FAILURES_SHOWN + 1:
            say("  … further errors are only in the results")

    def _warn(self, line: int, warning: str) -> None:
        if self._all_warnings:
            say(f"warning: line {line}: {one_line(warning, 1_000)}")
        elif not self._shown.get(warning):
            self._warnings += 1
            if self._warnings <= _WARNINGS_SHOWN:
                self._say_once(warning, f"warning: line {line}: {one_line(warning, 300)}")
            elif self._warnings == _WARNINGS_SHOWN + 1:
                say("  … further warnings are only in the results")

    def _say_once(self, key: str, text: str) -> None:
        if not self._shown.get(key):
            self._shown[key] = True
            say(text)

    def _counts(self, totals: BatchTotals) -> str:
        parts = [plural(totals.ended, "line") if self._total is None else f"{totals.ended:,} of {self._total:,}"]
        parts += _unsuccessful(totals)
        parts += [f"{len(totals.waiting):,} waiting"] if totals.waiting else []
        return ", ".join(parts)

    async def _print_counts(self, totals: BatchTotals) -> None:
        while not self._quiet:
            await asyncio.sleep(_LINE_SECONDS)
            self._say_once(counts := self._counts(totals), f"  … {counts}")

    async def _draw_bar(self, totals: BatchTotals) -> None:
        # rich is slow to import, and only a terminal needs it.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        clock = TimeElapsedColumn() if self._total is None else TimeRemainingColumn()
        columns = (BarColumn(30), TextColumn("{task.description}"), clock)
        with Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            task = bar.add_task(self._counts(totals), total=self._total)
            while True:
                await asyncio.sleep(_BAR_SECONDS)
                bar.update(task, completed=totals.ended, description=self._counts(totals), refresh=True)


def _unsuccessful(totals: BatchTotals) -> list[str]:
    counts = {"failed": totals.failed, "blocked": totals.blocked, "stopped by the budget": totals.over_budget}
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def _summary_line(totals: BatchTotals) -> str:
    """Return the line that is printed when a batch ends."""
    earlier = f" ({totals.completed_earlier:,} of them before)" if totals.completed_earlier else ""
    failed = "".join(f", {part}" for part in _unsuccessful(totals))
    fell_back = f", {totals.fell_back:,} of them with a fallback's error" if totals.fell_back else ""
    used = ", ".join(describe_usage(totals.usage))
    counts = f"{totals.completed:,} completed{earlier}{fell_back}{failed}"
    return f"{plural(totals.ended, 'line')}: {counts}{used and f'; {used}'}"
