"""The client as the commands use it, with what they need beyond its public methods."""

from dataclasses import replace

from ...runtime.store import Store
from ...runtime.summaries import summary_of
from ...schemas.budget import flag_of
from ...schemas.plan import Plan
from ...schemas.record import RunRecord
from ..client import Client
from ..launcher import Launcher, Prepared
from ..redoing import can_retry
from . import terminal


class Attendant(Client):
    @property
    def store(self) -> Store:
        return self._lookout.values.store

    @property
    def launcher(self) -> Launcher:
        return self._launcher

    async def prepare(self, chain: str, *, strict: bool, debug: bool) -> Prepared:
        prepared = await self._launcher.prepare(chain, strict=strict)
        if debug and isinstance(plan := prepared.definition, Plan):
            return replace(prepared, definition=plan.model_copy(update={"debug": True}))
        return prepared

    async def way_on(self, record: RunRecord) -> str | None:
        """How a run that has ended early can go on."""
        if not can_retry(record):
            return None
        flag = ""
        if record.error_kind == "budget":
            with self._link.reporting():
                failure = summary_of(await self._lookout.describe(record.id)).failure
            if failure and failure.limit:
                flag = f"{flag_of(failure.limit)} {'USD' if failure.limit == 'cost' else 'N'}"
        return f"to go on, keeping all that succeeded: {terminal.command('retry', record.id, flag)}"
