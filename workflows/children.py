"""Starts and cancels the child workflows of a `call` or a `map`. The step decides which, and reads how they ended."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import FailureError

from ..schemas.contracts import (
    CHAIN_WORKFLOW,
    LABELS_ATTRIBUTE,
    MEMO_LABELS,
    MEMO_SCOPE,
    MEMO_SUMMARY,
    ChildCommands,
    ChildStart,
    RunRequest,
    RunSummary,
)
from ..schemas.record import Status
from ..schemas.text import as_markdown
from .scheduling import stop_if_cancelled

_PUBLISH_EVERY = timedelta(seconds=2)
# With many children, their workflow tasks queue at the worker and time out repeatedly, so the timeout is scaled.
_CHILDREN_PER_TIMEOUT = 20
_LONGEST_TASK_TIMEOUT = timedelta(seconds=60)


def inherited_memo() -> dict[str, object]:
    """Return the part of the memo that a child workflow gets from its parent."""
    return {name: value for name, value in workflow.memo().items() if name in (MEMO_SCOPE, MEMO_LABELS)}


def inherited_attributes() -> TypedSearchAttributes | None:
    """Return the search attribute of the run's labels, if it has any."""
    labels = [each for each in workflow.info().typed_search_attributes if each.key.name == LABELS_ATTRIBUTE]
    return TypedSearchAttributes(labels) if labels else None


class Children:
    """The child workflows of the current task."""

    def __init__(self, publish: Callable[[], object]) -> None:
        self.progress: str | None = None
        self._publish = publish
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._unrecorded: tuple[str, ...] = ()
        self._cancelling = False
        self._published: datetime | None = None
        self._publishing: asyncio.Task[None] | None = None

    @property
    def running(self) -> tuple[str, ...]:
        return tuple(name for name, task in self._tasks.items() if not task.done())

    def running_at_step(self) -> tuple[str, ...]:
        """Return the running children for a step's input. That step records all the others as ended."""
        self._unrecorded = self.running
        return self._unrecorded

    async def apply(self, commands: ChildCommands, store: str) -> None:
        """Start or cancel children, then wait until one ends."""
        stop_if_cancelled()
        self._tasks = {name: self._tasks[name] for name in self._unrecorded}
        for start in commands.starts:
            self._tasks[start.id] = asyncio.create_task(self._run_child(start, store))
        self._cancelling |= commands.cancels
        if self._tasks:
            self._report_progress(commands.progress)
            await workflow.wait_condition(lambda: any(task.done() for task in self._tasks.values()))

    async def stop(self) -> bool:
        """Cancel the running children and wait until they have ended. Return whether the task had any."""
        had_any, self._cancelling = bool(self._tasks), True
        while self.running:
            # The run's own cancellation is looked up afterwards.
            with suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: not self.running)
        if self._publishing is not None:
            self._publishing.cancel()
        self._tasks, self._published, self._publishing, self.progress = {}, None, None, None
        self._cancelling = False
        return had_any

    async def _run_child(self, start: ChildStart, store: str) -> None:
        # The next step reads the child's result or failure from its memo.
        with suppress(FailureError):
            # A cancel that interrupted the start could miss the child, or leave it running with nobody waiting.
            child = await _start(start, store, len(self._tasks))
            await workflow.wait_condition(lambda: self._cancelling or child.done())
            child.cancel()
            await child

    def _report_progress(self, progress: str | None) -> None:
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


async def _start(start: ChildStart, store: str, siblings: int) -> workflow.ChildWorkflowHandle[Any, Any]:
    info = workflow.info()
    request = RunRequest(chain=start.chain, launch=start.launch, resume=start.resume, budget=start.budget, store=store)
    summary = RunSummary(
        chain=start.chain, store=store, status=Status.EXECUTING, parent=info.workflow_id, resume=start.resume
    )
    return await workflow.start_child_workflow(
        CHAIN_WORKFLOW,
        request,
        id=start.id,
        id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
        task_timeout=min(info.task_timeout * max(siblings / _CHILDREN_PER_TIMEOUT, 1), _LONGEST_TASK_TIMEOUT),
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        memo={MEMO_SUMMARY: summary, **inherited_memo()},
        search_attributes=inherited_attributes(),
        static_summary=as_markdown(start.label),
    )
