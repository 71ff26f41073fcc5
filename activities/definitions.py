"""The activities of a chain, as the worker registers them with Temporal."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import activity

from ..schemas import contracts
from ..schemas.contracts import (
    AnswerCheck,
    AnswerCheckResult,
    RecordAskInput,
    StartInput,
    StartResult,
    StepInput,
    StepResult,
    WebhookInput,
)
from ..schemas.stored import JournalEntry
from .asks.answer import check_answer
from .asks.webhook import WebhookError, announce
from .context import StepContext
from .services import Services
from .simulation.definitions import simulation_activities
from .start import start_run
from .step import FailedStep, report_cancel, report_losses, run_step
from .wrapper import ActivityWrapper, application_error

_log = logging.getLogger(__name__)


class Activities:
    """Binds every activity to one worker's services."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self.wrapper = ActivityWrapper(services.values.store)
        self.all = [
            self.begin_run,
            # One function has three names, so that a history shows which steps called a model or a tool.
            self._step_activity(contracts.RUN_STEP, run_step),
            self._step_activity(contracts.CALL_MODEL, run_step),
            self._step_activity(contracts.CALL_TOOL, run_step),
            self._step_activity(contracts.REPORT_LOSSES, report_losses),
            self._step_activity(contracts.REPORT_CANCEL, report_cancel),
            self.judge_answer,
            self.record_ask,
            self.announce_ask,
            *simulation_activities(services, self.wrapper),
        ]

    @activity.defn(name=contracts.BEGIN_RUN)
    async def begin_run(self, start: StartInput) -> StartResult:
        async def work() -> StartResult:
            async with self.services.values.store.batch():
                result = await start_run(self.services, start)
            return result.replace(searchable=await self.wrapper.searchable(), published=start.request.published)

        return await self.wrapper.run(work, start.request.store, None)

    def _step_activity(
        self, name: str, body: Callable[[StepContext], Awaitable[StepResult | FailedStep]]
    ) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def step_activity(step: StepInput) -> StepResult:
            async def work() -> StepResult | FailedStep:
                async with self.services.values.store.batch():
                    return await body(await StepContext.load(self.services, step))

            result = await self.wrapper.run(work, step.run.store, step.task)
            if isinstance(result, FailedStep):
                raise application_error(contracts.ATTEMPT_FAILED, result.error, result.result)
            return result

        return step_activity

    @activity.defn(name=contracts.JUDGE_ANSWER)
    async def judge_answer(self, check: AnswerCheck) -> AnswerCheckResult:
        return await self.wrapper.run(
            lambda: check_answer(self.services, check), check.run.store, check.ask.request.task
        )

    @activity.defn(name=contracts.RECORD_ASK)
    async def record_ask(self, given: RecordAskInput) -> StepResult:
        async def work() -> StepResult:
            entry = JournalEntry(parent=given.journal, ask=given.ask, at=given.ask.at)
            return StepResult(then="continue", journal=(await self.services.journal.append(entry))[0])

        return await self.wrapper.run(work, given.run.store, given.ask.ask.request.task)

    @activity.defn(name=contracts.ANNOUNCE_ASK)
    async def announce_ask(self, given: WebhookInput) -> None:
        services = self.services
        try:
            await announce(services.settings.webhook_url, services.environ, services.activity.workflow_id, given)
        except WebhookError as error:
            _log.warning("%s", error)
            raise application_error("WebhookFailed", str(error), final=not error.retryable) from None
