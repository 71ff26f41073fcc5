"""Starts and cancels the child workflows of a task. The step decides which, and reads how they ended.

Temporal reports a child's end only to the execution that started it. The items of a long map are therefore *detached*:
they go on when their parent continues as new, and the next execution *adopts* them and polls for their end.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import FailureError

from ..schemas.contracts import CHAIN_WORKFLOW, WATCH_CHILDREN, ChildCommands, ChildStart
from ..schemas.record import Status
from ..schemas.run_state import RunRequest
from ..schemas.summary import LABELS_ATTRIBUTE, MEMO_CURRENT, MEMO_LABELS, MEMO_SCOPE, MEMO_SUMMARY, RunSummary
from ..schemas.text import as_markdown
from ..schemas.wait_contracts import ChildIds
from .scheduling import stop_if_cancelled

_PUBLISH_EVERY = timedelta(seconds=2)
# With many children, their workflow tasks queue at the worker and time out repeatedly, so the timeout is scaled.
_CHILDREN_PER_TIMEOUT = 20
_LONGEST_TASK_TIMEOUT = timedelta(seconds=60)
# An activity's retries add nothing to the history, and hold nothing on a worker in between.
_POLLING = RetryPolicy(timedelta(seconds=0.25), backoff_coefficient=1.5, maximum_interval=timedelta(seconds=10))


def inherited_memo() -> dict[str, object]:
    """Return the part of the memo that a child workflow gets from its parent."""
    return {name: value for name, value in workflow.memo().items() if name in (MEMO_SCOPE, MEMO_LABELS, MEMO_CURRENT)}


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
        self._detached: set[str] = set()
        self._starting: set[str] = set()
        self.adopted: tuple[str, ...] = ()
        """The running children that an earlier execution started."""
        self._cancelling = False
        self._published: datetime | None = None
        self._publishing: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None

    @property
    def running(self) -> tuple[str, ...]:
        return tuple(name for name, task in self._tasks.items() if not task.done())

    @property
    def hold_execution(self) -> bool:
        """Whether a child is running that would be cancelled if the workflow continued as new."""
        return not self._detached.issuperset(self.running)

    async def wait_until_started(self) -> None:
        if self._starting:
            await workflow.wait_condition(lambda: not self._starting)

    def adopt(self, ids: tuple[str, ...]) -> None:
        """Take over the detached children of the previous execution."""
        self.adopted, self._detached = ids, set(ids)
        self._tasks = {name: asyncio.create_task(self._run_adopted(name)) for name in ids}
        self._watching = asyncio.create_task(self._watch_adopted())

    async def _run_adopted(self, name: str) -> None:
        await workflow.wait_condition(lambda: self._cancelling or name not in self.adopted)
        if name in self.adopted:
            with suppress(FailureError):
                await workflow.get_external_workflow_handle(name).cancel()
        await workflow.wait_condition(lambda: name not in self.adopted)

    async def _watch_adopted(self) -> None:
        while self.adopted:
            ended = await workflow.execute_activity(
                WATCH_CHILDREN,
                ChildIds(ids=self.adopted),
                result_type=ChildIds,
                summary="wait for the items of an earlier execution",
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=_POLLING,
            )
            self.adopted = tuple(name for name in self.adopted if name not in ended.ids)

    def running_at_step(self) -> tuple[str, ...]:
        """Return the running children for a step's input. That step records all the others as ended."""
        self._unrecorded = self.running
        return self._unrecorded

    async def apply(self, commands: ChildCommands, store: str) -> None:
        """Start or cancel children, then wait until one ends."""
        stop_if_cancelled()
        self._tasks = {name: self._tasks[name] for name in self._unrecorded}
        self._detached = {
            *self._detached.intersection(self._tasks),
            *(each.id for each in commands.starts if each.detached),
        }
        for start in commands.starts:
            self._starting.add(start.id)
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
            try:
                child = await _start(start, store, len(self._tasks))
            finally:
                self._starting.discard(start.id)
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
    info, policies = workflow.info(), workflow.ParentClosePolicy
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
        parent_close_policy=policies.ABANDON if start.detached else policies.REQUEST_CANCEL,
        memo={MEMO_SUMMARY: summary, **inherited_memo()},
        search_attributes=inherited_attributes(),
        static_summary=as_markdown(start.label),
    )
