"""Keeping an activity's work alive: heartbeats while Temporal listens, and carrying on when it has given up."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from ..runtime.temporal import RPC_TIMEOUT

HEARTBEAT_SECONDS = 0.75
_ALIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

_log = logging.getLogger(__name__)

T = TypeVar("T")


class Lifeline:
    def __init__(self) -> None:
        self._orphans: set[asyncio.Task[None]] = set()

    async def sustain(self, work: Coroutine[Any, Any, T]) -> T:
        if activity.info().is_local:
            return await work
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why is None or why.cancel_requested or why.worker_shutdown:
                await _end(task)
            else:
                # Temporal took this try for lost. The call may be paid for already, so it goes on and stores its
                # result, and the next try waits for that.
                orphan = asyncio.create_task(_outlive(task, activity.client(), activity.info().workflow_id or ""))
                self._orphans.add(orphan)
                orphan.add_done_callback(self._orphans.discard)
            raise
        return task.result()

    async def drain(self) -> None:
        while self._orphans:
            await asyncio.wait(self._orphans)


async def _outlive(task: asyncio.Task[Any], client: Client, workflow_id: str) -> None:
    """Let the work finish unless its run ends first. No heartbeat can bring that news any more, so ask for it."""
    try:
        while not task.done() and await _is_open(client, workflow_id):
            await asyncio.wait([task], timeout=HEARTBEAT_SECONDS)
    finally:
        await _end(task)


async def _is_open(client: Client, workflow_id: str) -> bool:
    try:
        return (await client.get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)).status in _ALIVE
    except RPCError as error:
        return error.status != RPCStatusCode.NOT_FOUND


async def _end(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled() and (error := task.exception()):
        _log.debug("work that nobody waits for ended with: %s", error)
