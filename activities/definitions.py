"""The activities of a chain, as the worker registers them with Temporal."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.service import RPCError

from ..runtime.temporal.converter import activity_argument
from ..schemas import contracts
from ..schemas.contracts import StepInput, StepResult
from ..schemas.run_state import StartInput, StartResult
from ..schemas.stored import JournalEntry
from ..schemas.wait_contracts import (
    AnswerCheck,
    AnswerCheckResult,
    ChildIds,
    KeepEventsInput,
    KeepEventsResult,
    RecordAskInput,
    WebhookInput,
)
from .answer import check_answer
from .asks.announce import announce
from .asks.notify import DeliveryError
from .checkpoints import checkpoint_name, checkpointed
from .context import StepContext
from .errors import CallNeededError, FatalError, WorkerNotReadyError
from .services import Services
from .simulation_task import simulation_activities
from .start import start_run
from .step import StepOutcome, report_cancel, report_losses, run_step
from .wrapper import ActivityWrapper, T, Work, application_error

# A lost workflow task may have begun the call, and waiting for that is left to `call_tool`.
_CHECK_SECONDS = 5
# A receiver that hangs must not take all of the worker's activity slots. Any more are tried again later.
_MAX_ANNOUNCEMENTS = 64

_log = logging.getLogger(__name__)

_StepBody = Callable[[StepContext], Awaitable[StepOutcome]]


class Activities:
    """Binds every activity to one worker's services."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self.wrapper = ActivityWrapper(services.values.store)
        self._announcing = asyncio.Semaphore(_MAX_ANNOUNCEMENTS)
        self.all = [
            self.begin_run,
            self.run_step,
            self.call_model,
            self.call_tool,
            self.labelled,
            self.report_losses,
            self.report_cancel,
            self.watch_children,
            self.renew_cancel,
            self.judge_answer,
            self.record_ask,
            self.announce_ask,
            self.keep_events,
            *simulation_activities(services, self.wrapper),
        ]

    @activity.defn(name=contracts.BEGIN_RUN)
    async def begin_run(self, start: StartInput) -> StartResult | None:
        async def work() -> StartResult:
            result = await start_run(self.services, start)
            return result.replace(searchable=await self.wrapper.searchable(), published=start.request.published)

        stored = partial(checkpointed, self.services.values.store, start, checkpoint_name(start), StartResult, work)
        return await self.wrapper.run(self._batched(stored), start.request.store, None)

    # The next four all run `run_step`. They have different names, so that a history shows what each step called.

    @activity.defn(name=contracts.RUN_STEP)
    async def run_step(self, step: StepInput) -> StepResult | None:
        return await self._step(step)

    @activity.defn(name=contracts.CALL_MODEL)
    async def call_model(self, step: StepInput) -> StepResult | None:
        return await self._step(step)

    @activity.defn(name=contracts.CALL_TOOL)
    async def call_tool(self, step: StepInput) -> StepResult | None:
        return await self._step(step)

    @activity.defn(dynamic=True)
    async def labelled(self, arguments: Sequence[RawValue]) -> Any:
        """Run a local activity whose type has a label after its name."""
        given = activity_argument([arguments])
        activities = {
            contracts.RUN_STEP: self.run_step,
            contracts.CALL_TOOL: self._call_tool_locally,
            contracts.CHECK_CALL: self._check_call,
            contracts.JUDGE_ANSWER: self.judge_answer,
            contracts.RECORD_ASK: self.record_ask,
        }
        return await activities[activity.info().activity_type.partition(" ")[0]](given)

    async def _check_call(self, step: StepInput) -> StepResult | None:
        """Run a step that ends without calling its tool. `None` tells the workflow to continue with `call_tool`."""

        async def without_call(ctx: StepContext) -> StepOutcome:
            ctx.may_call = False
            return await run_step(ctx)

        async def check() -> StepOutcome | None:
            with suppress(CallNeededError, TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    return await self._checkpointed(step, checkpoint_name(step), without_call)()
            return None

        outcome = await self.wrapper.run(check, step.run.store, step.task)
        # After a lost workflow task, the stored result may be that of a call.
        if outcome is None or (outcome.result.usage.tool_calls and step.resolution is None):
            return None
        return _result_of(outcome, step)

    async def _call_tool_locally(self, step: StepInput) -> StepResult | None:
        """Start a tool call in a local activity. `None` tells the workflow to continue with `call_tool`."""
        if self.wrapper.is_busy:
            return None
        work = self._checkpointed(step, name := checkpoint_name(step), calls_tool=True)
        outcome = await self.wrapper.run_if_quick(work, step.run.store, step.task, name)
        return outcome and _result_of(outcome, step)

    @activity.defn(name=contracts.REPORT_LOSSES)
    async def report_losses(self, step: StepInput) -> StepResult:
        async def unless_finished(ctx: StepContext) -> StepOutcome:
            # On an overloaded worker every try can time out although the step has finished.
            stored = await ctx.values.store.result(step.run.key, checkpoint_name(step))
            return StepOutcome.model_validate_json(stored) if stored else await report_losses(ctx)

        return await self._report(unless_finished, step)

    @activity.defn(name=contracts.REPORT_CANCEL)
    async def report_cancel(self, step: StepInput) -> StepResult:
        return await self._report(report_cancel, step)

    @activity.defn(name=contracts.WATCH_CHILDREN)
    async def watch_children(self, children: ChildIds) -> ChildIds:
        """Return the children that have ended. Until one has, this fails, and Temporal's retries do the polling."""
        with suppress(RPCError, WorkerNotReadyError):
            if ended := await self.services.activity.ended_children(children.ids):
                return ChildIds(ids=ended)
        raise application_error("StillRunning", f"waiting for {len(children.ids):,} child workflows", final=False)

    @activity.defn(name=contracts.RENEW_CANCEL)
    async def renew_cancel(self, execution: str) -> str:
        await activity.client().get_workflow_handle(activity.info().workflow_id or "", run_id=execution).cancel()
        return execution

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
        try:
            if self._announcing.locked():
                raise DeliveryError("the worker is busy with other notifications")
            async with self._announcing:
                await announce(self.services, given)
        except DeliveryError as error:
            _log.warning("cannot announce an ask of run %s: %s", self.services.activity.workflow_id, error)
            raise application_error("WebhookFailed", str(error), final=not error.retryable) from None

    @activity.defn(name=contracts.KEEP_EVENTS)
    async def keep_events(self, given: KeepEventsInput) -> KeepEventsResult:
        work = partial(self.services.events.keep_signals, given.run.pin, given.after)
        return await self.wrapper.run(work, given.run.store, None)

    async def _step(self, step: StepInput) -> StepResult | None:
        name = checkpoint_name(step)
        if step.stored_only:
            await self.wrapper.cancel(name)
        outcome = await self.wrapper.run(self._checkpointed(step, name), step.run.store, step.task, name)
        return outcome and _result_of(outcome)

    async def _report(self, body: _StepBody, step: StepInput) -> StepResult:
        work = self._batched(partial(self._in_context, body, step))
        return _result_of(await self.wrapper.run(work, step.run.store, step.task))

    async def _in_context(self, body: _StepBody, step: StepInput) -> StepOutcome:
        # Temporal does not cancel a detached child when its parent is terminated.
        owner = None if step.settling or step.stopping else step.run.owner
        if owner and await self.services.activity.has_ended(owner):
            raise FatalError(step.task, f"the run {owner}, which this one works for, has ended", "stopped")
        return await body(await StepContext.load(self.services, step))

    def _checkpointed(
        self, step: StepInput, name: str, body: _StepBody | None = None, *, calls_tool: bool = False
    ) -> Work[StepOutcome | None]:
        store, work = self.services.values.store, partial(self._in_context, body or run_step, step)
        return self._batched(partial(checkpointed, store, step, name, StepOutcome, work, calls_tool=calls_tool))

    def _batched(self, work: Work[T]) -> Work[T]:
        async def in_batch() -> T:
            async with self.services.values.store.batch():
                return await work()

        return in_batch


def _result_of(outcome: StepOutcome, step: StepInput | None = None) -> StepResult:
    """Return a step's result, or for a failed attempt or an unknown outcome raise it, so that it is shown in red."""
    result, info = outcome.result, activity.info()
    if info.is_local:
        seconds = (datetime.now(UTC) - info.scheduled_time).total_seconds()
        result = result.replace(step=step, local_seconds=max(round(seconds, 3), 0.001))
    unknown = result.ask and result.ask.kind == "unknown_outcome" and result.ask.question
    if error := outcome.error or unknown:
        raise application_error(contracts.ATTEMPT_FAILED, error, result)
    return result
