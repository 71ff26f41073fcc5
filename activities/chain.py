"""The activities of a chain."""

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import activity

from ..runtime.project import Project
from ..runtime.settings import Settings
from ..schemas import contracts
from ..schemas.contracts import Attempt, Beginning, Begun, Outcome
from .boundary import Boundary, failure
from .steps import flow, handlers
from .steps.begin import begin
from .steps.errors import AttemptError, MustAskError, MustCallError, MustSimulateError, StarvedError
from .steps.scene import Done, Partial, Scene, Services, Work

Handler = Callable[[Work], Awaitable[Done | Partial]]


class ChainActivities:
    def __init__(self, services: Services, project: Project, settings: Settings, boundary: Boundary) -> None:
        self._services = services
        self._project = project
        self._settings = settings
        self._boundary = boundary

    def all(self) -> list[Callable[..., Any]]:
        return [self.begin_run, self.run_step, self.call_model, self.call_tool, self.report_losses, self.report_cancel]

    @activity.defn(name=contracts.BEGIN_RUN)
    async def begin_run(self, beginning: Beginning) -> Begun:
        async def work() -> Begun:
            async with self._services.values.store.batch():
                begun = await begin(self._services, self._project, self._settings, beginning)
            known = {"searchable": await self._boundary.searchable(), "published": beginning.request.published}
            return begun.model_copy(update=known)

        return await self._boundary.guard(work, beginning.request.store, None)

    @activity.defn(name=contracts.RUN_STEP)
    async def run_step(self, attempt: Attempt) -> Outcome:
        return await self._guarded(attempt, handlers.without_call)

    @activity.defn(name=contracts.CALL_MODEL)
    async def call_model(self, attempt: Attempt) -> Outcome:
        return await self._guarded(attempt, handlers.with_model)

    @activity.defn(name=contracts.CALL_TOOL)
    async def call_tool(self, attempt: Attempt) -> Outcome:
        return await self._guarded(attempt, handlers.with_tool)

    @activity.defn(name=contracts.REPORT_LOSSES)
    async def report_losses(self, attempt: Attempt) -> Outcome:
        return await self._guarded(attempt, handlers.after_losses)

    @activity.defn(name=contracts.REPORT_CANCEL)
    async def report_cancel(self, attempt: Attempt) -> Outcome:
        async def look() -> Outcome:
            work = await self._work(attempt)
            interrupted = await handlers.after_cancel(work)
            return flow.outcome(work, then="fail", failure=interrupted)

        return await self._boundary.guard(look, attempt.run.store, attempt.task)

    async def _guarded(self, attempt: Attempt, handler: Handler) -> Outcome:
        async def work() -> Outcome:
            async with self._services.values.store.batch():
                return await self._advance(attempt, handler)

        return await self._boundary.guard(work, attempt.run.store, attempt.task)

    async def _work(self, attempt: Attempt) -> Work:
        pinned = await self._services.pinned(attempt.run)
        state = await self._services.journal.state(attempt.journal)
        return Work(Scene(self._services, attempt.run, pinned, pinned.tasks[attempt.task], state), attempt)

    async def _advance(self, attempt: Attempt, handler: Handler) -> Outcome:
        work = await self._work(attempt)
        try:
            result = await handler(work)
            if isinstance(result, Partial):
                return flow.outcome(work, then="continue", value=result.conversation)
            return await flow.succeed(work, result)
        except MustAskError as error:
            return flow.outcome(work, then="ask", ask=error.request)
        except MustSimulateError as error:
            return flow.outcome(work, then="simulate", child=error.start)
        except MustCallError as error:
            return flow.outcome(work, then="call", orders=error.orders, failure=error.failure)
        except StarvedError as error:
            return flow.outcome(work, then="fail", failure=error.failure)
        except AttemptError as error:
            outcome, text = await flow.fail(work, error)
        raise failure(contracts.ATTEMPT_FAILED, text, outcome)
