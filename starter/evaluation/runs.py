"""Decides which failed runs a resumed evaluation tries again."""

from ...runtime.store.map_state import MapStates
from ...schemas.call_log import ModelCallRecord
from ...schemas.record import Status
from ...schemas.summary import RunSummary
from ..batch.runs import LineRuns
from ..runs.contents import logged_calls

_INTERRUPTIONS = ("budget", "setup", "store", "stopped", "internal")


class CaseRuns(LineRuns):
    """The runs of an evaluation's cases. If all failed ones ran again, repeating the command would raise the rate."""

    async def may_run_again(self, summary: RunSummary) -> bool:
        """Return whether the run was stopped from outside or by an outage, and not by what a model answered."""
        kind, values = summary.failure and summary.failure.kind, self.reader.values
        if summary.status is Status.CANCELLED or kind in _INTERRUPTIONS:
            return True
        failed = [entry for entry in await self.journal(summary) if entry.error]
        # A kerf workflow that has given up is completed, and has no kind.
        if kind not in ("task", None) or not failed:
            return False
        if (last := failed[-1]).ledger:
            items = (await MapStates(values).take(last.ledger)).having("failed").values()
            children = [await self.find(item.run) for item in items]
            return bool(children) and all([each and await self.may_run_again(each) for each in children])
        if not (calls := await logged_calls(values, last.calls)):
            return False
        if isinstance(calls[-1], ModelCallRecord):
            return calls[-1].outage
        # A task's own tool call is repeated with the same arguments, so it succeeds only if its service is back.
        return calls[-1].error is not None and not last.usage.model_calls
