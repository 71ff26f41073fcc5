"""Many lines at once, and their results in the order of the lines."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...runtime.inputs import typed_input
from ...schemas import limits
from ...schemas.contracts import Summary
from ...schemas.errors import RefusedError
from ...schemas.order import Order
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ...schemas.usage import Usage
from ..past_runs import gave_up
from .names import RunNames
from .results import REFUSED, Result, result_of
from .rows import Row
from .runs import LineRuns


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
    started: bool = False
    waiting: set[int] = field(default_factory=set)
    """The lines that wait for people."""
    usage: Usage = Usage()  # noqa: RUF009 - immutable

    @property
    def ended(self) -> int:
        return self.completed + self.failed


class _Ending(NamedTuple):
    """A line that waits for its turn to be printed. Its output stays in the store until then."""

    row: Row
    run: str | None = None
    summary: Summary | None = None


class Batch:
    def __init__(
        self,
        runs: LineRuns,
        names: RunNames,
        *,
        concurrency: int,
        resumes: bool,
        keeps_inputs: bool,
        on_look: Callable[[int, RunRecord], None],
    ) -> None:
        """`on_look` is given the record of each line that takes a while, again and again."""
        self.tally = Tally()
        self._runs, self._names = runs, names
        self._resumes, self._keeps_inputs = resumes, keeps_inputs
        self._on_look = on_look
        self._is_chain = isinstance(runs.terms.prepared.definition, Plan)
        self._slots = asyncio.Semaphore(concurrency)
        self._lines: set[asyncio.Task[_Ending]] = set()
        self._broken = False

    async def results(self, rows: Iterator[Row]) -> AsyncGenerator[Result, None]:
        """Closing this stops the waiting, but not the runs that have started."""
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
        holds_slot, summary = True, None

        def on_look(record: RunRecord) -> None:
            nonlocal holds_slot
            waiting = self.tally.waiting
            (waiting.add if record.status is Status.WAITING_APPROVAL else waiting.discard)(row.line)
            if holds_slot and row.line in waiting and len(waiting) <= limits.BATCH_LINES_WAITING:
                holds_slot = False
                self._slots.release()
            self._on_look(row.line, record)

        try:
            if run_id is not None:
                run_id, summary = await self._begin(row, run_id)
                summary = summary or await self._runs.ending(run_id, on_look)
        except Exception as error:
            # A chain's input has been checked, so what is refused of one line would be refused of all.
            if self._is_chain or not isinstance(error, RefusedError):
                self._broken = True
                raise
            row, run_id = row._replace(fault=str(error)), None
        finally:
            self.tally.waiting.discard(row.line)
            if holds_slot:
                self._slots.release()
        self._count(summary)
        return _Ending(row if self._keeps_inputs else row._replace(input=None), run_id, summary)

    async def _begin(self, row: Row, run_id: str) -> tuple[str, Summary | None]:
        summary = None
        if self._resumes:
            run_id, summary = await self._runs.take_up(run_id, row.input)
        else:
            await self._runs.start(run_id, row.input)
        self.tally.started = True
        self.tally.earlier += summary is not None and summary.status is Status.COMPLETED
        return run_id, summary

    def _count(self, summary: Summary | None) -> None:
        if summary and summary.status is Status.COMPLETED:
            self.tally.completed += 1
        else:
            self.tally.failed += 1
            self.tally.refused += summary is None
        if summary:
            self.tally.usage += summary.usage

    async def _result(self, ending: _Ending) -> Result:
        row, run_id, summary = ending
        inputs: Any = {"input": row.input} if self._is_chain else row.input or {}
        if summary is None:
            return Result(row.line, REFUSED, inputs=inputs, error=row.fault)
        values, output, error = self._runs.lookout.values, None, None
        if self._keeps_inputs and summary.simulation:
            inputs = (await values.load_record(Order, summary.simulation.order)).request.inputs
        if summary.output:
            output = result_of((await values.load(summary.output)).as_json(), summary.output.type)
            self.tally.gave_up += self._runs.is_kerf and gave_up(output)
        if summary.status is not Status.COMPLETED:
            error = summary.failure.message if summary.failure else f"the run was {summary.status.lower()}"
        return Result(row.line, summary.status.value, run_id, inputs, output, error)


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
