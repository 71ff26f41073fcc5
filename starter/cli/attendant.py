"""The client as the commands use it, with what they need beyond its public methods."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...runtime.inputs import typed_input
from ...runtime.store import Store
from ...runtime.summaries import summary_of
from ...schemas.budget import Budget, flag_of
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan
from ...schemas.record import RunRecord
from ...schemas.values import ValueType
from .. import launching
from ..client import Client
from ..launcher import Prepared
from ..redoing import can_retry
from . import terminal


class Attendant(Client):
    @property
    def store(self) -> Store:
        return self._lookout.values.store

    async def prepare(self, chain: str, *, strict: bool, debug: bool) -> Prepared:
        prepared = await self._launcher.prepare(chain, strict=strict)
        if debug and isinstance(plan := prepared.definition, Plan):
            return replace(prepared, definition=plan.model_copy(update={"debug": True}))
        return prepared

    async def launch(
        self,
        prepared: Prepared,
        data: Any,
        kind: ValueType,
        given: dict[str, str],
        run_id: str | None,
        continues: str | None,
        measurements: Path | None,
        budget: Budget,
    ) -> str:
        """`start`, for a definition that is prepared already."""
        if continues is not None:
            if not isinstance(prepared.definition, Plan):
                raise RefusedError("a simulation task takes no vars, and continues no conversation")
            turn = launching.next_turn(await self.status(continues), typed_input(data, kind))
            data, kind = turn.as_json(), turn.type
        refuse_task_budget(prepared, budget)
        return await self._launcher.start(
            prepared, data, input_type=kind, vars=given, id=run_id, budget=budget, measurements=measurements
        )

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


def refuse_task_budget(prepared: Prepared, budget: Budget) -> None:
    if budget != Budget() and not isinstance(prepared.definition, Plan):
        raise RefusedError("a simulation task calls no model and no tool; its own limits are in its resource_budget")
