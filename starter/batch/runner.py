"""Many lines at once, and their results in the order of the lines."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ...runtime.inputs import typed_input
from ...runtime.store.metadata import ForgottenRunError
from ...schemas import limits
from ...schemas.budget import Budget, Usage, limits_of
from ...schemas.contracts import RunSummary
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ..evidence import load_envelope
from ..runs.history import gave_up
from .budget import BudgetSpentError, Spending
from .results import REFUSED, Result, displayed_output
from .rows import Row
from .runs import LineRuns, RunNames

_log = logging.getLogger("chainwright")


@dataclass
class Tally:
    completed: int = 0
    earlier: int = 0
    """Of the completed, those that an earlier try of the batch had finished."""
    gave_up: int = 0
    """Of the completed, those whose result is the error of a kerf fallback."""
    failed: int = 0
    refused: int = 0
    """Of the failed, those that have no run."""
    blocked: int = 0
    """Lines that a person or the policy has stopped. They are not among the failed."""
    over_budget: int = 0
    """Lines for which the batch's budget was not enough. They are not among the failed either."""
    started: bool = False
    waiting: set[int] = field(default_factory=set)
    """The lines that wait for people."""
    usage: Usage = Usage()  # noqa: RUF009 - immutable

    @property
    def ended(self) -> int:
        return self.completed + self.failed + self.blocked + self.over_budget


class _Ending(NamedTuple):
    """A line that waits for its turn to be printed. Its output stays in the store until then."""

    row: Row
    run: str | None = None
    summary: RunSummary | None = None
    over_budget: bool = False


class Batch:
    def __init__(
        self,
        runs: LineRuns,
        names: RunNames,
        *,
        concurrency: int,
        resumes: bool,
        keeps_inputs: bool,
        on_look: Callable[[str, RunRecord], None],
        budget: Budget | None = None,
    ) -> None:
        """`on_look` is given the name and record of each line that takes a while. `budget` is for all the lines."""
        self.tally = Tally()
        self.spending = Spending(budget or Budget(), concurrency)
        self._runs, self._names = runs, names
        self._resumes, self._keeps_inputs = resumes, keeps_inputs
        self._on_look = on_look
        self._is_chain = isinstance(runs.terms.prepared.definition, Plan)
        self._slots = asyncio.Semaphore(concurrency)
        self._lines: set[asyncio.Task[_Ending]] = set()
        self._broken = False

    async def results(self, rows: Iterator[Row]) -> AsyncGenerator[Result, None]:
        """Closing this stops the waiting, but not the runs that have started."""
        if self._resumes and limits_of(self.spending.budget):
            await self._count_earlier()
        ahead: asyncio.Queue[asyncio.Task[_Ending] | None] = asyncio.Queue(limits.BATCH_LINES_AHEAD)
        feeder = asyncio.create_task(self._feed(rows, ahead))
        try:
            while line := await ahead.get():
                yield await self._result(await line)
                self._lines.discard(line)
            await feeder
        finally:
            for task in (feeder, *self._lines):
                task.cancel()
            await asyncio.gather(feeder, *self._lines, return_exceptions=True)

    async def _count_earlier(self) -> None:
        """What earlier tries spent counts too. Their running lines still hold shares, so those are waited for."""

        async def count_at_end(run_id: str) -> None:
            self.spending.count(run_id, await self._runs.ending(run_id, partial(self._on_look, f"run {run_id}")))

        running = []
        async for run_id, summary in self._runs.earlier(self._names.batch_id):
            self.spending.count(run_id, summary)
            running += [] if summary.status.finished else [run_id]
        if running:
            _log.warning("what is left of the budget is known once the lines that are under way have ended")
            await asyncio.gather(*map(count_at_end, running))

    async def _feed(self, rows: Iterator[Row], ahead: "asyncio.Queue[asyncio.Task[_Ending] | None]") -> None:
        arrivals = _read_aside(rows)
        try:
            while isinstance(row := await arrivals.get(), Row):
                await self._slots.acquire()
                if self._broken:
                    break
                row, name = self._named(row)
                self._lines.add(line := asyncio.create_task(self._run(row, name)))
                await ahead.put(line)
        except Exception as error:
            row = error
        # The lines before a fault are still printed.
        await ahead.put(None)
        if isinstance(row, Exception):
            raise row

    def _named(self, row: Row) -> tuple[Row, str | None]:
        if row.fault:
            return row, None
        try:
            value = typed_input(row.input, self._runs.terms.input_type)
        except RefusedError as error:
            return row._replace(fault=str(error)), None
        return row, self._names.next([value.type, value.as_json()])

    async def _run(self, row: Row, run_id: str | None) -> _Ending:
        holds_slot, ending = True, _Ending(row)

        def on_look(record: RunRecord) -> None:
            nonlocal holds_slot
            waiting = self.tally.waiting
            (waiting.add if record.status is Status.WAITING_APPROVAL else waiting.discard)(row.line)
            if holds_slot and row.line in waiting and len(waiting) <= limits.BATCH_LINES_WAITING:
                holds_slot = False
                self._slots.release()
            self._on_look(f"line {row.line}", record)

        try:
            if run_id is not None:
                ending = await self._finish(row, run_id, on_look)
        except Exception as error:
            # A chain's input has been checked, so what else is refused of one line would be refused of all.
            if not isinstance(error, ForgottenRunError if self._is_chain else RefusedError):
                self._broken = True
                raise
            ending = _Ending(row._replace(fault=str(error)))
        finally:
            self.tally.waiting.discard(row.line)
            if holds_slot:
                self._slots.release()
        self._count(ending)
        return ending if self._keeps_inputs else ending._replace(row=ending.row._replace(input=None))

    async def _finish(self, row: Row, name: str, on_look: Callable[[RunRecord], None]) -> _Ending:
        """Takes a line from wherever an earlier try left it to its end."""
        runs, spending = self._runs, self.spending
        run_id, summary = await runs.latest(name, spending.count) if self._resumes else (name, None)
        self.tally.started |= summary is not None
        self.tally.earlier += summary is not None and summary.status is Status.COMPLETED
        # A refusal stands until someone retries that run by name.
        is_due = summary is None or summary.status in (Status.FAILED, Status.CANCELLED)
        if summary and not summary.status.finished:
            spending.count(run_id, summary := await runs.ending(run_id, on_look))
        try:
            while is_due or spending.limit_that_stopped(summary):
                async with spending.share(row.line, summary) as share:
                    await (runs.retry(run_id, share) if summary else runs.start(run_id, row.input, share))
                    self.tally.started, is_due = True, False
                    spending.count(run_id, summary := await runs.ending(run_id, on_look))
        except BudgetSpentError as error:
            return _Ending(row._replace(fault=str(error)), summary and run_id, summary, over_budget=True)
        except RefusedError as error:
            if summary is None:
                raise
            row = row._replace(fault=f"not retried: {error}. It had ended so: {_error_of(summary)}")
        finally:
            spending.forget(run_id)
        return _Ending(row, run_id, summary)

    def _count(self, ending: _Ending) -> None:
        summary = ending.summary
        if ending.over_budget:
            self.tally.over_budget += 1
        elif summary and summary.status is Status.COMPLETED:
            self.tally.completed += 1
        elif summary and summary.status is Status.BLOCKED:
            self.tally.blocked += 1
        else:
            self.tally.failed += 1
            self.tally.refused += summary is None
        if summary:
            self.tally.usage += summary.usage

    async def _result(self, ending: _Ending) -> Result:
        row, run_id, summary, _ = ending
        inputs: Any = {"input": row.input} if self._is_chain else row.input or {}
        if summary is None:
            return Result(row.line, REFUSED, inputs=inputs, error=row.fault)
        values, output, model = self._runs.lookout.values, None, None
        if summary.simulation:
            envelope = await load_envelope(values, summary, summary.simulation)
            inputs, warnings = envelope["inputs"], [*envelope.get("warnings", ()), *envelope.get("notes", ())]
        else:
            entries = await self._runs.entries(summary)
            warnings = [warning for entry in entries for warning in entry.warnings]
            model = await self._runs.versions.models(summary, entries)
        if summary.output:
            output = displayed_output((await values.load(summary.output)).as_json(), summary.output.type)
            self.tally.gave_up += self._runs.is_kerf and gave_up(output)
        error = row.fault or _error_of(summary)
        return Result(row.line, summary.status.value, run_id, inputs, output, error, model, (*dict.fromkeys(warnings),))


def _error_of(summary: RunSummary) -> str | None:
    if summary.status is Status.COMPLETED:
        return None
    return summary.failure.message if summary.failure else f"the run was {summary.status.lower()}"


def _read_aside(rows: Iterator[Row]) -> "asyncio.Queue[Row | Exception | None]":
    """In a thread that the process need not wait for, since a pipe may stay open for ever."""
    arrivals: asyncio.Queue[Row | Exception | None] = asyncio.Queue(1)
    loop = asyncio.get_running_loop()

    def all_rows() -> Iterator[Row | Exception | None]:
        try:
            yield from rows
        except Exception as error:
            yield error
        yield None

    def read() -> None:
        for each in all_rows():
            taken = threading.Event()
            # The loop may have ended.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(hand_over, each, taken)
            taken.wait()

    def hand_over(each: Row | Exception | None, taken: threading.Event) -> None:
        loop.create_task(arrivals.put(each)).add_done_callback(lambda put: put.cancelled() or taken.set())

    threading.Thread(target=read, daemon=True).start()
    return arrivals
