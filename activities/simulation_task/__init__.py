"""The activities of the simulation workflow: `start` accepts a request, and `stages` runs each stage of a round."""

from collections.abc import Callable
from typing import Any

from temporalio import activity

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
from ..services import Services
from ..wrapper import ActivityWrapper, application_error
from .stages import report_losses, run_stage
from .start import start_simulation


def simulation_activities(services: Services, wrapper: ActivityWrapper) -> list[Callable[..., Any]]:
    """Return every activity of a simulation, bound to one worker's services."""

    @activity.defn(name=BEGIN_TASK)
    async def start_activity(start: SimulationStartInput) -> SimulationStartResult:
        async def work() -> SimulationStartResult:
            started = await start_simulation(services, start)
            return started.replace(searchable=await wrapper.searchable())

        return await wrapper.run(work, start.start.store, None)

    @activity.defn(name=REPORT_TASK_LOSSES)
    async def losses_activity(stage: StageInput) -> StageResult:
        return await wrapper.run(lambda: report_losses(services, stage), stage.run.store, stage.label)

    def stage_activity(name: str) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def run(stage: StageInput) -> StageResult:
            result = await wrapper.run(lambda: run_stage(services, stage), stage.run.store, stage.label)
            if result.failure:
                raise application_error(ATTEMPT_FAILED, result.failure.message, result)
            return result

        return run

    # One function has four names, so that a history shows which stage each activity was.
    return [start_activity, losses_activity, *map(stage_activity, STAGE_ACTIVITIES.values())]
