"""Showing a batch on stderr: a bar on a terminal, and elsewhere a line now and then."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from cachetools import LRUCache

from ...schemas import limits
from ...schemas.record import RunRecord
from ..batch.results import Result
from ..batch.runner import Tally
from . import asks
from .progress import describe_usage, history_lines
from .terminal import one_line, plural, say

_BAR_SECONDS = 0.25
_LINE_SECONDS = 15
_FAILURES_SHOWN = 10
_WARNINGS_SHOWN = 10


class BatchProgress:
    def __init__(self, total: int | None, *, quiet: bool, all_warnings: bool) -> None:
        """`all_warnings` is for results that have no place for them."""
        self._total, self._quiet, self._all_warnings = total, quiet, all_warnings
        self._warnings = 0
        self._said: LRUCache[str, bool] = LRUCache(4 * limits.BATCH_LINES_AHEAD)
        self._failures = 0

    @asynccontextmanager
    async def showing(self, tally: Tally) -> AsyncIterator[None]:
        async def keep_up(show: Callable[[], None], seconds: float) -> None:
            while True:
                await asyncio.sleep(seconds)
                show()

        with self._bar(tally) if sys.stderr.isatty() else self._lines(tally) as (show, seconds):
            ticker = asyncio.create_task(keep_up(show, seconds))
            try:
                yield
            finally:
                ticker.cancel()

    def notice(self, line: str, record: RunRecord) -> None:
        for ask in record.approvals:
            if ask.outcome is None:
                self._say_once(ask.id, f"{line} is waiting for {asks.describe(ask)}\n{asks.how_to_answer(ask)}")
        # What holds up one line mostly holds up many.
        if record.notice:
            self._say_once(record.notice, f"  … {line}: {record.notice}")

    def trace(self, line: int, record: RunRecord) -> None:
        say("\n".join([f"line {line}: run {record.id}", *history_lines(record.steps, (), debug=True)]))

    def printed(self, result: Result) -> None:
        """So that someone who sends the results to a file sees early that they are errors."""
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
        elif not self._said.get(warning):
            self._warnings += 1
            if self._warnings <= _WARNINGS_SHOWN:
                self._say_once(warning, f"warning: line {line}: {one_line(warning, 300)}")
            elif self._warnings == _WARNINGS_SHOWN + 1:
                say("  … further warnings are only in the results")

    def _say_once(self, key: str, text: str) -> None:
        if not self._said.get(key):
            self._said[key] = True
            say(text)

    def _counts(self, tally: Tally) -> str:
        parts = [plural(tally.ended, "line") if self._total is None else f"{tally.ended:,} of {self._total:,}"]
        parts += _shortfalls(tally)
        parts += [f"{len(tally.waiting):,} waiting for approval"] if tally.waiting else []
        return ", ".join(parts)

    @contextmanager
    def _lines(self, tally: Tally) -> Iterator[tuple[Callable[[], None], float]]:
        def show() -> None:
            if not self._quiet:
                self._say_once(counts := self._counts(tally), f"  … {counts}")

        yield show, _LINE_SECONDS

    @contextmanager
    def _bar(self, tally: Tally) -> Iterator[tuple[Callable[[], None], float]]:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        clock = TimeElapsedColumn() if self._total is None else TimeRemainingColumn()
        columns = (BarColumn(30), TextColumn("{task.description}"), clock)
        with Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            task = bar.add_task(self._counts(tally), total=self._total)
            yield (
                lambda: bar.update(task, completed=tally.ended, description=self._counts(tally), refresh=True),
                _BAR_SECONDS,
            )


def _shortfalls(tally: Tally) -> list[str]:
    counts = {"failed": tally.failed, "blocked": tally.blocked, "stopped by the budget": tally.over_budget}
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def summary_of(tally: Tally) -> str:
    earlier = f" ({tally.earlier:,} of them before)" if tally.earlier else ""
    failed = "".join(f", {part}" for part in _shortfalls(tally))
    gave_up = f", {tally.gave_up:,} of them with a fallback's error" if tally.gave_up else ""
    used = ", ".join(describe_usage(tally.usage))
    counts = f"{tally.completed:,} completed{earlier}{gave_up}{failed}"
    return f"{plural(tally.ended, 'line')}: {counts}{used and f'; {used}'}"
