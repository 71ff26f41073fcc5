"""Sending an event. It goes straight into the store, so it needs no worker, and no run has to wait for it yet."""

import asyncio
import secrets
import time
from datetime import UTC, datetime
from functools import partial

from temporalio.client import WorkflowExecutionDescription

from ...activities.events import wake, why_never_taken
from ...runtime.store.events import KEPT_FOR, MailboxFullError, Topic, to_run, to_scope
from ...runtime.temporal.client import summary_of
from ...schemas.events import Event, EventReceipt, describe_wait
from .reader import RunReader
from .record import check_store
from .snapshot import take_snapshot

_RECEIPT_SECONDS = 3
_POLL_SECONDS = 0.05
_SEEN = EventReceipt(state="duplicate", message="an event with this id was sent before, so nothing has changed")


async def send_event(reader: RunReader, event: Event, run_id: str | None = None) -> EventReceipt:
    """Send an event to one run, or else to whichever run of the reader's scope waits for its name and key."""
    connection, identity = reader.connection, event.id or secrets.token_hex(16)
    with connection.translate_errors():
        run = None if run_id is None else await reader.describe(run_id)
        client = await connection.writable_client()
        topic = Topic(reader.values.store, await connection.namespace_id(), event.name, event.key)
        to = to_run(run.id) if run else to_scope(*reader.address)
        if run and (why := await _why_not_for(reader, run, event)):
            return _SEEN if await topic.has_seen(to, identity) else EventReceipt(state="refused", message=why)
        try:
            waiting = await topic.post(to, event, identity, partial(wake, client))
        except MailboxFullError as error:
            return EventReceipt(state="refused", message=str(error))
        if waiting is None:
            return _SEEN
        if waiting:
            return await _outcome(topic, to, identity)
        others = (await reader.read(run.id))[1].waits if run else ()
    kept = f"it is kept until {datetime.now(UTC) + KEPT_FOR:%Y-%m-%d %H:%M} UTC, and dropped if no wait has taken it"
    hint = f'. Task "{others[0].task}" {describe_wait(others[0])}' if others else ""
    return EventReceipt(state="kept", message=f"nothing waits for this name and key yet; {kept}{hint}")


async def _why_not_for(reader: RunReader, run: WorkflowExecutionDescription, event: Event) -> str | None:
    """Return the reason why this run could never take the event, if there is one."""
    summary = summary_of(run)
    check_store(reader.values, run.id, summary)
    if summary.status.finished:
        return f'the run "{run.id}" has ended as {summary.status}'
    if summary.simulation:
        return f'"{run.id}" is a simulation task, which takes no events'
    pin = summary.pin or (await take_snapshot(await reader.connection.client(), run)).summary.pin
    return pin and await why_never_taken(reader.values, pin, event.name)


async def _outcome(topic: Topic, to: str, identity: str) -> EventReceipt:
    """Give a woken run a moment to take the event, so that its sender learns of a value that does not fit."""
    deadline = time.monotonic() + _RECEIPT_SECONDS
    while (taking := await topic.taking(to, identity)) is None and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    if taking is None:
        return EventReceipt(state="kept", message="it is stored and a run is waiting, which has not taken it yet")
    if taking.refusal:
        return EventReceipt(state="refused", message=taking.refusal, run_id=taking.run)
    return EventReceipt(state="taken", message=f'the run "{taking.run}" has it', run_id=taking.run)
