"""The activities of a chain, and the one place where their errors become Temporal's."""

import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from cachetools import LRUCache
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ..runtime.children import ChildStartError
from ..runtime.journal import Journal
from ..runtime.plain_json import plain_text
from ..runtime.project import Project
from ..runtime.settings import Settings
from ..runtime.store import DamagedValueError, Store, StoreUnavailableError
from ..runtime.temporal import has_search_attributes
from ..runtime.values import Values
from ..schemas import contracts
from ..schemas.contracts import (
    Announcement,
    Attempt,
    Beginning,
    Begun,
    Closing,
    Failure,
    Judgement,
    Judging,
    Outcome,
    RunRef,
)
from ..schemas.journal import Entry
from ..schemas.pin import Pin
from ..schemas.plan import Plan
from ..schemas.text import clip
from .lifeline import Lifeline
from .models.backends import Backends
from .rendering import Renderer
from .steps import flow, handlers
from .steps.begin import begin
from .steps.errors import AttemptError, BackOffError, FatalError, MustAskError, UnfitError
from .steps.judging import judge
from .steps.scene import Done, Partial, Pinned, Scene, Services, Work
from .tools.toolbox import Toolbox
from .webhook import WebhookError, announce

_CACHED_PINS = 256
_MESSAGE_CHARS = 600
_SHORTEST_DELAY_SECONDS = 0.001

_log = logging.getLogger(__name__)

T = TypeVar("T")


class ChainActivities:
    def __init__(self, project: Project, settings: Settings, environ: Mapping[str, str]) -> None:
        values = Values(Store.of(project, settings))
        self._project, self._settings = project, settings
        self._services = Services(
            values, Journal(values), Renderer(), Backends(settings, environ), Toolbox(project), environ
        )
        self._lifeline = Lifeline()
        self._pins: LRUCache[str, Pinned] = LRUCache(_CACHED_PINS)
        self._searchable: bool | None = None

    def all(self) -> list[Callable[..., Any]]:
        return [
            *(self.begin_run, self.run_step, self.call_model, self.call_tool),
            *(self.report_losses, self.judge_answer, self.record_ask, self.announce_ask),
        ]

    async def drain(self) -> None:
        await self._lifeline.drain()

    async def aclose(self) -> None:
        for service in (self._services.toolbox, self._services.renderer, self._services.backends):
            await service.aclose()

    @activity.defn(name=contracts.BEGIN_RUN)
    async def begin_run(self, beginning: Beginning) -> Begun:
        return await self._guarded(self._begin(beginning), None)

    @activity.defn(name=contracts.RUN_STEP)
    async def run_step(self, attempt: Attempt) -> Outcome:
        return await self._guarded(self._advance(attempt, handlers.without_call), attempt.task)

    @activity.defn(name=contracts.CALL_MODEL)
    async def call_model(self, attempt: Attempt) -> Outcome:
        return await self._guarded(self._advance(attempt, handlers.with_model), attempt.task)

    @activity.defn(name=contracts.CALL_TOOL)
    async def call_tool(self, attempt: Attempt) -> Outcome:
        return await self._guarded(self._advance(attempt, handlers.with_tool), attempt.task)

    @activity.defn(name=contracts.REPORT_LOSSES)
    async def report_losses(self, attempt: Attempt) -> Outcome:
        return await self._guarded(self._advance(attempt, handlers.after_losses), attempt.task)

    @activity.defn(name=contracts.JUDGE_ANSWER)
    async def judge_answer(self, judging: Judging) -> Judgement:
        async def work() -> Judgement:
            return await judge(self._services, await self._pinned(judging.run), judging)

        return await self._guarded(work(), judging.ask.request.task)

    @activity.defn(name=contracts.RECORD_ASK)
    async def record_ask(self, closing: Closing) -> Outcome:
        async def work() -> Outcome:
            self._check_store(closing.run.store)
            head, _ = await self._services.journal.append(
                Entry(parent=closing.journal, ask=closing.ask, at=closing.ask.at)
            )
            return Outcome(then="continue", journal=head)

        return await self._guarded(work(), closing.ask.ask.request.task)

    @activity.defn(name=contracts.ANNOUNCE_ASK)
    async def announce_ask(self, announcement: Announcement) -> None:
        run_id = activity.info().workflow_id or ""
        try:
            await announce(self._settings.webhook_url, self._services.environ, run_id, announcement)
        except WebhookError as error:
            _log.warning("%s", error)
            raise _failure("WebhookFailed", str(error), final=not error.retryable) from None

    async def _begin(self, beginning: Beginning) -> Begun:
        if beginning.request.store is not None:
            self._check_store(beginning.request.store)
        if self._searchable is None:
            self._searchable = await has_search_attributes(activity.client())
        begun = await begin(self._services, self._project, self._settings, beginning)
        return begun.model_copy(update={"searchable": self._searchable})

    async def _advance(self, attempt: Attempt, handler: Callable[[Work], Awaitable[Done | Partial]]) -> Outcome:
        pinned = await self._pinned(attempt.run)
        state = await self._services.journal.state(attempt.journal)
        work = Work(Scene(self._services, attempt.run, pinned, pinned.tasks[attempt.task], state), attempt)
        try:
            result = await handler(work)
        except MustAskError as error:
            return flow.ask(work, error.request)
        except AttemptError as error:
            outcome, text = await flow.fail(work, error)
        else:
            return (
                flow.proceed(work, result.conversation)
                if isinstance(result, Partial)
                else await flow.succeed(work, result)
            )
        raise _failure(contracts.ATTEMPT_FAILED, text, outcome)

    async def _pinned(self, run: RunRef) -> Pinned:
        self._check_store(run.store)
        if (pinned := self._pins.get(digest := run.pin)) is None:
            values = self._services.values
            pin = await values.load_record(Pin, digest)
            pinned = self._pins[digest] = Pinned(pin, await values.load_record(Plan, pin.plan))
        return pinned

    def _check_store(self, wanted: str) -> None:
        store = self._services.values.store
        if store.id != wanted:
            raise UnfitError(
                f"this worker sees another value store ({store.folder}, id {store.id}) than the run (id {wanted}); "
                "give workers and clients one folder with CHAINWRIGHT_STORE, or each project its own task_queue"
            )

    async def _guarded(self, work: Coroutine[Any, Any, T], task: str | None) -> T:
        """Every error gets a type that the workflow knows, so none is retried by accident."""
        try:
            return await self._lifeline.sustain(work)
        except ApplicationError:
            raise
        except BackOffError as error:
            delay = timedelta(seconds=max(error.seconds, _SHORTEST_DELAY_SECONDS))
            translated = _failure("ModelRequestFailed", str(error), final=False, delay=delay)
        except (UnfitError, StoreUnavailableError, ChildStartError) as error:
            _log.warning("a run is waiting: %s", error)
            translated = _failure(contracts.WORKER_UNFIT, str(error), final=False)
        except FatalError as error:
            translated = _failure(contracts.RUN_FAILED, str(error), error.failure)
        except DamagedValueError as error:
            translated = _failure(
                contracts.RUN_FAILED, str(error), Failure(kind="store", task=task, message=str(error))
            )
        except Exception as error:
            _log.exception("unexpected error in %s", activity.info().activity_type)
            message = _short(f"unexpected {type(error).__name__} in Chainwright (see the worker's log): {error}")
            translated = _failure(contracts.RUN_FAILED, message, Failure(kind="internal", task=task, message=message))
        raise translated


def _failure(
    kind: str, message: str, *details: Any, final: bool = True, delay: timedelta | None = None
) -> ApplicationError:
    # Benign, or the SDK logs a traceback for what is an ordinary event in a chain.
    return ApplicationError(
        _short(message),
        *details,
        type=kind,
        non_retryable=final,
        next_retry_delay=delay,
        category=ApplicationErrorCategory.BENIGN,
    )


def _short(message: str) -> str:
    return plain_text(clip(message, _MESSAGE_CHARS))
