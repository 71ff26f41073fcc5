"""Runs the lines of a batch concurrently within a shared budget, and yields their results in input order."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ...activities.map_scheduling import split_budget
from ...runtime.inputs import typed_input
from ...runtime.store.metadata import ForgottenRunError
from ...schemas import limits
from ...schemas.budget import Budget, Limit, Usage, flag_of, format_amount, limits_of, remaining
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ...schemas.summary import RunSummary
from ..runs.history import gave_up
from ..runs.record import load_envelope
from ..runs.waits import waits_long
from .results import REFUSED, LineResult, displayed_output
from .rows import InputLine
from .runs import LineIds, LineRuns

_ASSUMED_USAGE = Usage(input_tokens=16_000, cost=0.25, model_calls=10, tool_calls=10)
"""A line's need until one has completed. It is high, so that a small budget goes to finishing a few lines."""

_log = logging.getLogger("chainwright")


@dataclass
class BatchTotals:
    """Counts of a batch's lines. Each line that has ended is completed, failed, blocked or over budget."""

    completed: int = 0
    completed_earlier: int = 0
    """Completed lines whose result comes from an earlier invocation of the batch."""
    fell_back: int = 0
    """Completed lines whose result is the error of a kerf fallback."""
    failed: int = 0
    refused: int = 0
    """Failed lines for which no run was started."""
    blocked: int = 0
    over_budget: int = 0
    any_started: bool = False
    waiting: set[int] = field(default_factory=set)
    """The numbers of the lines that are waiting for approval."""
    usage: Usage = field(default_factory=Usage)

    @property
    def ended(self) -> int:
        return self.completed + self.failed + self.blocked + self.over_budget


class _EndedLine(NamedTuple):
    """A line that has ended. Its output stays in the store until all earlier lines have been printed."""

    row: InputLine
    run_id: str | None = None
    summary: RunSummary | None = None
    over_budget: bool = False


class BatchRunner:
    """Runs up to `concurrency` lines at once, within a `budget` that other runners may share.

    With `resume`, it reuses the runs of earlier invocations of the batch. With `keep_inputs`, results include their
    line's input. `on_poll` is called with a label and the record of each line that takes long enough to be polled.
    """

    def __init__(
        self,
        runs: LineRuns,
        ids: LineIds,
        *,
        budget: "BatchBudget",
        concurrency: int,
        resume: bool,
        keep_inputs: bool,
        on_poll: Callable[[str, RunRecord], None],
    ) -> None:
        self.totals = BatchTotals()
        self.budget = budget
        self._runs, self._ids = runs, ids
        self._resume, self._keep_inputs = resume, keep_inputs
        self._on_poll = on_poll
        self._is_chain = isinstance(runs.config.compiled.definition, Plan)
        self._slots = asyncio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[_EndedLine]] = set()
        self._aborted = False

    async def results(self, rows: Iterator[InputLine]) -> AsyncGenerator[LineResult, None]:
        """Yield each line's result, in order. Closing the generator does not cancel the runs that have started."""
        await self.count_earlier_usage()
        pending: asyncio.Queue[asyncio.Task[_EndedLine] | None] = asyncio.Queue(limits.BATCH_LINES_AHEAD)
        producer = asyncio.create_task(self._start_lines(rows, pending))
        try:
            while task := await pending.get():
                yield await self._load_result(await task)
                self._tasks.discard(task)
            if error := await producer:
                raise error
        finally:
            for task in (producer, *self._tasks):
                task.cancel()
            await asyncio.gather(producer, *self._tasks, return_exceptions=True)

    async def result(self, row: InputLine, line_id: str | None) -> LineResult:
        """Run one line, as `assign_id` returned it. This is for a caller that decides itself when each line runs."""
        await self._slots.acquire()
        return await self._load_result(await self._run_line(row, line_id))

    async def count_earlier_usage(self) -> None:
        """Charge the budget for earlier invocations. Wait for their open runs, which still hold a share of it."""
        if not (self._resume and limits_of(self.budget.total)):
            return

        async def count_at_end(run_id: str) -> None:
            self.budget.count(run_id, await self._runs.wait(run_id, partial(self._on_poll, f"run {run_id}")))

        running = []
        async for run_id, summary in self._runs.list_earlier(self._ids.batch_id):
            self.budget.count(run_id, summary)
            if not summary.status.finished:
                running.append(run_id)
        if running:
            _log.warning("what is left of the budget is known once the lines that are under way have ended")
            await asyncio.gather(*map(count_at_end, running))

    async def _start_lines(
        self, rows: Iterator[InputLine], pending: "asyncio.Queue[asyncio.Task[_EndedLine] | None]"
    ) -> Exception | None:
        """Queue a task for each line, and then `None`. An error is returned, so that earlier lines print first."""
        failure = None
        try:
            while row := await _next_in_thread(rows):
                await self._slots.acquire()
                if self._aborted:
                    break
                self._tasks.add(task := asyncio.create_task(self._run_line(*self.assign_id(row))))
                await pending.put(task)
        except Exception as error:
            failure = error
        await pending.put(None)
        return failure

    def assign_id(self, row: InputLine, *more: str) -> tuple[InputLine, str | None]:
        """Return the line with a run id from its input and `more`, or with an error and no id if it is invalid."""
        if row.error:
            return row, None
        try:
            value = typed_input(row.input, self._runs.config.input_type)
            self._runs.config.compiled.check_input(value)
        except RefusedError as error:
            return row._replace(error=str(error)), None
        return row, self._ids.next([value.type, value.as_json(), *more])

    async def _run_line(self, row: InputLine, line_id: str | None) -> _EndedLine:
        """Run a line in the slot that was acquired for it. The slot is released early if the line has a long wait."""
        holds_slot, waiting = True, self.totals.waiting

        def on_poll(record: RunRecord) -> None:
            nonlocal holds_slot
            (waiting.add if waits_long(record) else waiting.discard)(row.line)
            if holds_slot and row.line in waiting and len(waiting) <= limits.BATCH_LINES_WAITING:
                holds_slot = False
                self._slots.release()
            self._on_poll(f"line {row.line}", record)

        try:
            ended = _EndedLine(row) if line_id is None else await self._run_to_end(row, line_id, on_poll)
        except Exception as error:
            # A chain's input is already validated, so any other refusal would apply to every line.
            if not isinstance(error, ForgottenRunError if self._is_chain else RefusedError):
                self._aborted = True
                raise
            ended = _EndedLine(row._replace(error=str(error)))
        finally:
            waiting.discard(row.line)
            if holds_slot:
                self._slots.release()
        self._add_to_totals(ended)
        return ended if self._keep_inputs else ended._replace(row=ended.row._replace(input=None))

    async def _run_to_end(self, row: InputLine, line_id: str, on_poll: Callable[[RunRecord], None]) -> _EndedLine:
        """Start, wait for or retry the line's run, depending on where an earlier invocation left it."""
        runs, budget = self._runs, self.budget
        with budget.queued(row.line):  # Lookups end in any order.
            run_id, summary = await runs.find_current(line_id, budget.count) if self._resume else (line_id, None)
        self.totals.any_started |= summary is not None
        self.totals.completed_earlier += summary is not None and summary.status is Status.COMPLETED
        # A blocked run stays blocked until someone retries it by its id.
        must_run = summary is None or (
            summary.status in (Status.FAILED, Status.CANCELLED) and await runs.may_run_again(summary)
        )
        if summary and not summary.status.finished:
            budget.count(run_id, summary := await runs.wait(run_id, on_poll))
        try:
            while must_run or budget.limit_that_stopped(summary):
                async with budget.reserve(row.line, summary) as share:
                    await (runs.retry(run_id, share) if summary else runs.start(run_id, row.input, share))
                    self.totals.any_started, must_run = True, False
                    budget.count(run_id, summary := await runs.wait(run_id, on_poll))
        except BudgetSpentError as error:
            return _EndedLine(row._replace(error=str(error)), summary and run_id, summary, over_budget=True)
        except RefusedError as error:
            if summary is None:
                raise
            row = row._replace(error=f"not retried: {error}. It had ended so: {_error_of(summary)}")
        finally:
            budget.forget(run_id)
        return _EndedLine(row, run_id, summary)

    def _add_to_totals(self, ended: _EndedLine) -> None:
        summary, totals = ended.summary, self.totals
        if ended.over_budget:
            totals.over_budget += 1
        elif summary and summary.status is Status.COMPLETED:
            totals.completed += 1
        elif summary and summary.status is Status.BLOCKED:
            totals.blocked += 1
        else:
            totals.failed += 1
            totals.refused += summary is None
        if summary:
            totals.usage += summary.usage

    async def _load_result(self, ended: _EndedLine) -> LineResult:
        row, run_id, summary, over_budget = ended
        inputs: Any = {"input": row.input} if self._is_chain else row.input or {}
        if summary is None:
            return LineResult(
                row.line, REFUSED, inputs=inputs, error=row.error, others=row.others, over_budget=over_budget
            )
        values, output, model, seconds = self._runs.reader.values, None, None, None
        if summary.simulation:
            envelope = await load_envelope(values, summary, summary.simulation)
            inputs, warnings = envelope["inputs"], [*envelope.get("warnings", ()), *envelope.get("notes", ())]
        else:
            entries = await self._runs.journal(summary)
            warnings = [warning for entry in entries for warning in entry.warnings]
            model = await self._runs.versions.models_used(summary, entries)
            seconds = (entries[-1].at - entries[0].at).total_seconds() if entries else None
        if summary.output:
            output = displayed_output((await values.load(summary.output)).as_json(), summary.output.type)
            self.totals.fell_back += self._runs.is_kerf and gave_up(output)
        error, warnings = row.error or _error_of(summary), tuple(dict.fromkeys(warnings))
        return LineResult(
            row.line,
            summary.status.value,
            run=run_id,
            inputs=inputs,
            output=output,
            error=error,
            model=model,
            warnings=warnings,
            others=row.others,
            over_budget=over_budget,
            seconds=seconds,
        )


def _error_of(summary: RunSummary) -> str | None:
    if summary.status is Status.COMPLETED:
        return None
    return summary.failure.message if summary.failure else f"the run was {summary.status.lower()}"


async def _next_in_thread(rows: Iterator[InputLine]) -> InputLine | None:
    """Read a line in a daemon thread. `asyncio.to_thread` would keep the process alive while a pipe stays open."""
    future: Future[InputLine | None] = Future()
    future.set_running_or_notify_cancel()

    def read() -> None:
        try:
            future.set_result(next(rows, None))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(future)


class BudgetSpentError(RefusedError):
    """The batch's budget has nothing left for a line."""


class BatchBudget:
    """Divides one budget among a batch's lines, as a `map` does among its items.

    Each running line has a reserved share, so together they exceed a limit by at most the calls in flight.
    """

    def __init__(self, total: Budget, concurrency: int) -> None:
        self.total = total
        self.reached: Limit | None = None
        """The limit that has kept a line from running."""
        self._concurrency = concurrency
        self._used = Usage()
        self._used_by_run: dict[str, Usage] = {}
        self._largest_line: Usage | None = None
        self._reserved: dict[int, Budget] = {}
        self._waiting: set[int] = set()
        self._changed = asyncio.Event()

    def count(self, run_id: str, summary: RunSummary) -> None:
        """Record all that a run has used so far. Counting a run again adds only what is new."""
        if not limits_of(self.total):
            return
        self._used += summary.usage - self._used_by_run.get(run_id, Usage())
        self._used_by_run[run_id] = summary.usage
        if summary.status is Status.COMPLETED:
            self._largest_line = _max_usage(summary.usage, self._largest_line or Usage())

    def forget(self, run_id: str) -> None:
        """Free the memory for a run that will not be counted again."""
        self._used_by_run.pop(run_id, None)

    def limit_that_stopped(self, summary: RunSummary | None) -> Limit | None:
        """Return the batch's limit that ended this run, if one did."""
        limit = summary.failure.limit if summary and summary.failure else None
        return limit if limit in limits_of(self.total) else None

    @contextmanager
    def queued(self, line: int) -> Iterator[None]:
        """Keep later lines from getting a share until the block ends."""
        self._waiting.add(line)
        try:
            yield
        finally:
            self._waiting.remove(line)
            self._changed.set()

    @asynccontextmanager
    async def reserve(self, line: int, summary: RunSummary | None) -> AsyncIterator[Budget]:
        """Wait for a share, earlier lines first, and yield the budget for the line's run. Raises `BudgetSpentError`.

        `summary` is that of the run to retry, if there is one. Its budget includes what it has already used.
        """
        used = summary.usage if summary else Usage()
        with self.queued(line):
            while (share := self._available_share(line, used, self.limit_that_stopped(summary))) is None:
                self._changed.clear()
                await self._changed.wait()
        self._reserved[line] = share
        try:
            yield Budget.model_validate({name: part + getattr(used, name) for name, part in limits_of(share).items()})
        finally:
            del self._reserved[line]
            self._changed.set()

    def _available_share(self, line: int, used: Usage, stopped_by: Limit | None) -> Budget | None:
        """Return the share that this line can have now, or `None` if it has to wait."""
        left, given = remaining(self.total, self._used), limits_of(self.total)
        # A limit of 0 is reached from the start, so it stops only the lines that try such a call.
        needed: list[Limit] = [stopped_by] if stopped_by else [name for name in given if given[name]]
        for limit in needed:
            if not getattr(left, limit):
                self.reached = limit
                amount = format_amount(limit, given[limit])
                raise BudgetSpentError(f"the batch reached its budget of {amount} ({flag_of(limit)})")
        if line != min(self._waiting):
            return None
        # Split into one more share than there are slots, so that a line waiting for approval does not hold it all.
        need = _max_usage(used, self._largest_line or _ASSUMED_USAGE)
        shares = split_budget(left, self._reserved.values(), self._concurrency + 1, need)
        if shares and (stopped_by is None or getattr(shares[0], stopped_by)):
            return shares[0]
        return None if self._reserved else left


def _max_usage(one: Usage, other: Usage) -> Usage:
    return Usage(**{name: max(value, getattr(other, name)) for name, value in one})
