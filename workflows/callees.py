"""The child workflows of a `call` or a `map`. Which to start, and what their endings mean, is an activity's to say."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import FailureError

from ..schemas.contracts import CalleeStart, Orders, RunRequest, Summary
from ..schemas.record import Status
from ..schemas.text import as_markdown
from ..schemas.visibility import CHAIN_WORKFLOW, MEMO_SCOPE, MEMO_SUMMARY
from .scheduling import stop_if_cancelled

_PUBLISH_EVERY = timedelta(seconds=2)
# A worker takes a crowd's workflow tasks all at once. If they time out together they are all made again, and again.
_CROWD = 20
_LONGEST_TASK = timedelta(seconds=60)


def inherited_memo() -> dict[str, object]:
    return {name: value for name, value in workflow.memo().items() if name == MEMO_SCOPE}


class Callees:
    def __init__(self, publish: Callable[[], object]) -> None:
        self.progress: str | None = None
        self._publish = publish
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._cancelling = False
        self._published: datetime | None = None
        self._publishing: asyncio.Task[None] | None = None

    @property
    def running(self) -> tuple[str, ...]:
        return tuple(name for name, life in self._lives.items() if not life.done())

    async def follow(self, orders: Orders, known: tuple[str, ...], store: str) -> None:
        """Carry out orders that were given while `known` were running, and wait until there is news."""
        stop_if_cancelled()
        self._lives = {name: self._lives[name] for name in known}
        for start in orders.starts:
            self._lives[start.id] = asyncio.create_task(self._live(start, store))
        self._cancelling |= orders.cancels
        if self._lives:
            self._tell(orders.progress)
            await workflow.wait_condition(lambda: any(life.done() for life in self._lives.values()))

    async def stop(self) -> bool:
        """Cancel those that are running, and wait until they have ended. Whether the task had started any."""
        had_any, self._cancelling = bool(self._lives), True
        while self.running:
            # The run's own cancellation is looked up afterwards.
            with suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: not self.running)
        if self._publishing is not None:
            self._publishing.cancel()
        self._lives, self._published, self._publishing, self.progress = {}, None, None, None
        self._cancelling = False
        return had_any

    async def _live(self, start: CalleeStart, store: str) -> None:
        # However the child ends, the next activity reads that from its memo.
        with suppress(FailureError):
            # A cancel that interrupted the start could miss the child, or leave it running with nobody waiting.
            child = await _start(start, store, len(self._lives))
            await workflow.wait_condition(lambda: self._cancelling or child.done())
            child.cancel()
            await child

    def _tell(self, progress: str | None) -> None:
        changed, self.progress = progress != self.progress, progress
        if self._published is None:
            self._publish_now()
        elif changed and self._publishing is None:
            self._publishing = asyncio.create_task(self._publish_soon(self._published + _PUBLISH_EVERY))

    async def _publish_soon(self, due: datetime) -> None:
        if due > workflow.now():
            await workflow.sleep(due - workflow.now(), summary="progress")
        self._publish_now()

    def _publish_now(self) -> None:
        self._published, self._publishing = workflow.now(), None
        self._publish()


async def _start(start: CalleeStart, store: str, among: int) -> workflow.ChildWorkflowHandle[Any, Any]:
    info = workflow.info()
    request = RunRequest(chain=start.chain, launch=start.launch, resume=start.resume, budget=start.budget, store=store)
    summary = Summary(
        chain=start.chain, store=store, status=Status.EXECUTING, parent=info.workflow_id, resume=start.resume
    )
    return await workflow.start_child_workflow(
        CHAIN_WORKFLOW,
        request,
        id=start.id,
        id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
        task_timeout=min(info.task_timeout * max(among / _CROWD, 1), _LONGEST_TASK),
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        memo={MEMO_SUMMARY: summary, **inherited_memo()},
        static_summary=as_markdown(start.label),
    )
