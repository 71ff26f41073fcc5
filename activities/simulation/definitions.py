"""The activities of a simulation task."""

from collections.abc import Callable
from typing import Any

from temporalio import activity

from ...runtime.settings import Settings
from ...schemas import limits
from ...schemas.asks import AskDetail
from ...schemas.contracts import ATTEMPT_FAILED
from ...schemas.simulation_contracts import (
    BEGIN_TASK,
    REPORT_TASK_LOSSES,
    STAGE_ACTIVITIES,
    SimulationStartInput,
    SimulationStartResult,
    StageInput,
    StageResult,
)
from ..asks.create import NEVER_EXPIRES, new_ask
from ..once import stable_id
from ..services import Services
from ..wrapper import ActivityWrapper, application_error
from . import stages, start


class SimulationActivities:
    def __init__(self, services: Services, settings: Settings, boundary: ActivityWrapper) -> None:
        self._services = services
        self._settings = settings
        self._boundary = boundary

    def all(self) -> list[Callable[..., Any]]:
        return [self.begin_task, self.report_losses, *map(self._stage_activity, STAGE_ACTIVITIES.values())]

    @activity.defn(name=BEGIN_TASK)
    async def begin_task(self, beginning: SimulationStartInput) -> SimulationStartResult:
        async def work() -> SimulationStartResult:
            begun = await start.begin(self._services, self._settings, beginning)
            return begun.model_copy(update={"searchable": await self._boundary.searchable()})

        return await self._boundary.run(work, beginning.start.store, None)

    @activity.defn(name=REPORT_TASK_LOSSES)
    async def report_losses(self, stage: StageInput) -> StageResult:
        async def work() -> StageResult:
            detail = AskDetail(question=f"This stage lost its worker {limits.LOSSES} times. Try again, or fail it?")
            seed = stable_id(stage.run.key, stage.label, stage.asks)
            ask = await new_ask(self._services, seed, "lost_worker", stage.label, NEVER_EXPIRES, detail)
            return StageResult(journal=stage.journal, ask=ask.model_copy(update={"takes_value": False}))

        return await self._boundary.run(work, stage.run.store, stage.label)

    def _stage_activity(self, name: str) -> Callable[..., Any]:
        """One code under four names, so that a history reads as what happened."""

        @activity.defn(name=name)
        async def advance(stage: StageInput) -> StageResult:
            outcome = await self._boundary.run(
                lambda: stages.advance(self._services, stage), stage.run.store, stage.label
            )
            if outcome.failure:
                raise application_error(ATTEMPT_FAILED, outcome.failure.message, outcome)
            return outcome

        return advance
