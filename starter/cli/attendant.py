"""The client as the commands use it, with what they need beyond its public methods."""

from dataclasses import replace

from ...runtime.store import Store
from ...runtime.temporal.client import summary_of
from ...schemas.budget import flag_of
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ..client import Client
from ..runs.retry import can_retry
from ..runs.start import CompiledDefinition, RunStarter
from . import terminal


class Attendant(Client):
    @property
    def store(self) -> Store:
        return self._lookout.values.store

    @property
    def launcher(self) -> RunStarter:
        return self._launcher

    async def prepare(self, chain: str, *, strict: bool, debug: bool) -> CompiledDefinition:
        prepared = await self._launcher.prepare(chain, strict=strict)
        if debug and isinstance(plan := prepared.definition, Plan):
            return replace(prepared, definition=plan.model_copy(update={"debug": True}))
        return prepared

    async def way_on(self, record: RunRecord) -> str | None:
        """How a run that has ended early can go on."""
        if not record.status.finished or record.status is Status.COMPLETED:
            return None
        with self._link.reporting():
            summary = summary_of(await self._lookout.describe(record.id))
            if not await can_retry(self._lookout.values, summary):
                return None
        if record.status is Status.BLOCKED:
            return f"to ask again, keeping all that succeeded: {terminal.command('retry', record.id)}"
        limit = summary.failure and summary.failure.limit
        flag = f"{flag_of(limit)} {'USD' if limit == 'cost' else 'N'}" if limit else ""
        return f"to go on, keeping all that succeeded: {terminal.command('retry', record.id, flag)}"
