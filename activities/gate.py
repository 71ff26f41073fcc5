"""The activities of the approval gate."""

import logging
from collections.abc import Callable
from typing import Any

from temporalio import activity

from ..runtime.settings import Settings
from ..schemas import contracts
from ..schemas.contracts import Announcement, Closing, Judgement, Judging, Outcome
from ..schemas.journal import Entry
from .boundary import Boundary, failure
from .steps.judging import judge
from .steps.scene import Services
from .webhook import WebhookError, announce

_log = logging.getLogger(__name__)


class GateActivities:
    def __init__(self, services: Services, settings: Settings, boundary: Boundary) -> None:
        self._services = services
        self._settings = settings
        self._boundary = boundary

    def all(self) -> list[Callable[..., Any]]:
        return [self.judge_answer, self.record_ask, self.announce_ask]

    @activity.defn(name=contracts.JUDGE_ANSWER)
    async def judge_answer(self, judging: Judging) -> Judgement:
        return await self._boundary.guard(
            lambda: judge(self._services, judging), judging.run.store, judging.ask.request.task
        )

    @activity.defn(name=contracts.RECORD_ASK)
    async def record_ask(self, closing: Closing) -> Outcome:
        async def work() -> Outcome:
            entry = Entry(parent=closing.journal, ask=closing.ask, at=closing.ask.at)
            return Outcome(then="continue", journal=(await self._services.journal.append(entry))[0])

        return await self._boundary.guard(work, closing.run.store, closing.ask.ask.request.task)

    @activity.defn(name=contracts.ANNOUNCE_ASK)
    async def announce_ask(self, announcement: Announcement) -> None:
        run_id = activity.info().workflow_id or ""
        try:
            await announce(self._settings.webhook_url, self._services.environ, run_id, announcement)
        except WebhookError as error:
            _log.warning("%s", error)
            raise failure("WebhookFailed", str(error), final=not error.retryable) from None
