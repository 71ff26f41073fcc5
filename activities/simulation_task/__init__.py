"""The activities of the simulation workflow.

`start` accepts a request, `stages` runs each stage of a round, and `study` runs each step of a study.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio import activity

from ...runtime.store.trials import TrialPages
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
from .study import run_study_step


def simulation_activities(services: Services, wrapper: ActivityWrapper) -> list[Callable[..., Any]]:
    """Return every activity of a simulation, bound to one worker's services."""
    pages = TrialPages(services.values)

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
            work = partial(run_study_step, pages) if stage.kind == "trials" else run_stage
            result = await wrapper.run(partial(work, services, stage), stage.run.store, stage.label)
            if result.failure:
                raise application_error(ATTEMPT_FAILED, result.failure.message, result)
            return result

        return run

    # One function has a name for each stage, so that a history shows which stage each activity was.
    return [start_activity, losses_activity, *map(stage_activity, STAGE_ACTIVITIES.values())]
