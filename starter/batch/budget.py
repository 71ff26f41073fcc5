"""One budget for a whole batch, divided among its lines as a `map` divides one among its items."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...activities.map_scheduling import split_budget
from ...schemas.budget import Budget, Limit, Usage, flag_of, format_amount, limits_of, remaining
from ...schemas.contracts import RunSummary
from ...schemas.errors import RefusedError
from ...schemas.record import Status

# What a line is taken to need until one has completed. It is generous, so that a small budget finishes a few lines
# instead of beginning many.
_ASSUMED = Usage(input_tokens=16_000, cost=0.25, model_calls=10, tool_calls=10)


class BudgetSpentError(RefusedError):
    """The batch has nothing left for a line."""


class Spending:
    """Reserves a share for each running line, so that together they pass a limit by at most the calls in flight."""

    def __init__(self, budget: Budget, concurrency: int) -> None:
        self.budget = budget
        self.reached: Limit | None = None
        """The limit that has kept a line from running."""
        self._concurrency = concurrency
        self._used = Usage()
        self._counted: dict[str, Usage] = {}
        self._largest: Usage | None = None
        self._reserved: dict[int, Budget] = {}
        self._waiting: set[int] = set()
        self._changed = asyncio.Event()

    def count(self, run_id: str, summary: RunSummary) -> None:
        """Takes note of all that a run has used so far. Counting a run again adds only what is new."""
        if not limits_of(self.budget):
            return
        self._used += summary.usage - self._counted.get(run_id, Usage())
        self._counted[run_id] = summary.usage
        if summary.status is Status.COMPLETED:
            self._largest = _larger(summary.usage, self._largest or Usage())

    def forget(self, run_id: str) -> None:
        """Frees the memory for a run that will not be counted again."""
        self._counted.pop(run_id, None)

    def limit_that_stopped(self, summary: RunSummary | None) -> Limit | None:
        """Which of the batch's limits ended the run, if one did."""
        limit = summary.failure.limit if summary and summary.failure else None
        return limit if limit in limits_of(self.budget) else None

    @asynccontextmanager
    async def share(self, line: int, summary: RunSummary | None) -> AsyncIterator[Budget]:
        """Waits for a share, earlier lines first, and gives the limits for the line's run. Raises `BudgetSpentError`.

        `summary` is of the run that is to go on, if there is one. Its limits count what it has used already.
        """
        used = summary.usage if summary else Usage()
        self._waiting.add(line)
        try:
            while (share := self._offer(line, used, self.limit_that_stopped(summary))) is None:
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._waiting.remove(line)
            self._changed.set()
        self._reserved[line] = share
        try:
            yield Budget.model_validate({name: part + getattr(used, name) for name, part in limits_of(share).items()})
        finally:
            del self._reserved[line]
            self._changed.set()

    def _offer(self, line: int, used: Usage, stopped_by: Limit | None) -> Budget | None:
        left, given = remaining(self.budget, self._used), limits_of(self.budget)
        # A limit of 0 is reached from the start, and stops only the lines that try such a call.
        needed: list[Limit] = [stopped_by] if stopped_by else [name for name in given if given[name]]
        for limit in needed:
            if not getattr(left, limit):
                self.reached = limit
                raise BudgetSpentError(
                    f"the batch reached its budget of {format_amount(limit, given[limit])} ({flag_of(limit)})"
                )
        if line != min(self._waiting):
            return None
        # One share more than there are lines at once, so that a line which waits for a person does not hold it all.
        need = _larger(used, self._largest or _ASSUMED)
        offered = split_budget(left, self._reserved.values(), self._concurrency + 1, need)
        if offered and (stopped_by is None or getattr(offered[0], stopped_by)):
            return offered[0]
        return None if self._reserved else left


def _larger(one: Usage, other: Usage) -> Usage:
    return Usage(**{name: max(value, getattr(other, name)) for name, value in one})
