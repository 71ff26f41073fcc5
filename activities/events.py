"""Moves events into and out of the store's mailboxes: from a run's signals, and to its `wait` task."""

import asyncio
import json
from collections.abc import Sequence
from datetime import UTC
from functools import partial
from typing import TYPE_CHECKING, Any

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.service import RPCError

from ..runtime.encryption import key_id_of
from ..runtime.inputs import checked_event
from ..runtime.store import digest_of
from ..runtime.store.events import KeptEvent, Taking, Topic, to_run, to_scope
from ..runtime.store.metadata import is_first_use
from ..runtime.store.values import Values
from ..runtime.temporal.client import RPC_TIMEOUT, is_not_found, namespace_id
from ..runtime.temporal.converter import owner_data, seal_of
from ..schemas.errors import RefusedError
from ..schemas.events import EVENT_SIGNAL, WAKE_SIGNAL, Event, WaitState, describe_event
from ..schemas.plan import Plan
from ..schemas.stored import ChildConfig, RunConfig
from ..schemas.text import clip, valid_unicode
from ..schemas.wait_contracts import KeepEventsResult
from .errors import WorkerNotReadyError
from .once import stable_id

if TYPE_CHECKING:
    from .context import StepContext

_WAKES_AT_ONCE = 16
_REFUSAL_CHARS = 500
_KEPT_REFUSALS = 10


class EventDelivery:
    """A worker's access to events."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._namespace_id: str | None = None

    async def keep_signals(self, pin: str, after: int) -> KeepEventsResult:
        """Store the `event` signals of the current execution that follow the history event with this id."""
        info = activity.info()
        return await self._keep_signals(info.workflow_id or "", info.workflow_run_id, pin, after)

    async def take(
        self, ctx: "StepContext", wait: WaitState, schema: dict[str, Any] | None
    ) -> tuple[Event | None, WaitState]:
        """Return the oldest event that fits, if there is one, and the wait's new state. If not, subscribe the run."""
        run_id, topic = ctx.services.activity.workflow_id, await self._topic(wait.event or "", wait.key)
        scope = to_scope(activity.info().task_queue, ctx.pin.caller.scope)
        addresses, wait_id = [scope, *map(to_run, (run_id, *wait.ancestors))], stable_id(ctx.run.key, *ctx.visit)
        # After downtime this step may come before an ancestor has stored a signal that it got in time.
        for ancestor in wait.ancestors if wait.is_due else ():
            await self._keep_signals(ancestor, None, None, 0)
        async with topic.locked():
            while kept := await _choose(ctx, topic, addresses, wait):
                wait = wait.replace(examined=wait.examined + 1)
                refusal = await _why_refused(ctx, kept, schema)
                taking = await topic.take(kept, Taking(wait=wait_id, run=run_id, refusal=refusal))
                if taking.wait == wait_id and taking.refusal is None:
                    break
                if taking.wait == wait_id and taking.refusal:
                    ctx.warn(taking.refusal)
                    wait = wait.replace(refusals=(*wait.refusals, taking.refusal)[-_KEPT_REFUSALS:])
            if kept or wait.is_due:
                await topic.unsubscribe(addresses, wait_id)
            else:
                await topic.subscribe(addresses, wait_id, run_id)
        return kept and kept.event, wait

    async def _keep_signals(self, run_id: str, execution: str | None, pin: str | None, after: int) -> KeepEventsResult:
        """Store a run's signals. Storing one again changes nothing, so this may be repeated, and by any run."""
        client, refusals, origin, ordinal, last = activity.client(), [], "", 0, after
        try:
            async for entry in client.get_workflow_handle(run_id, run_id=execution).fetch_history_events():
                origin = origin or entry.workflow_execution_started_event_attributes.original_execution_run_id
                signal, last = entry.workflow_execution_signaled_event_attributes, entry.event_id
                ordinal += signal.signal_name == EVENT_SIGNAL
                if signal.signal_name != EVENT_SIGNAL or entry.event_id <= after:
                    continue
                try:
                    event = _parse(client, run_id, signal.input.payloads)
                    # The web UI seals a signal for any run, so anyone could copy it to another.
                    sealed = seal_of(client.data_converter) and signal.input.payloads[0].data
                    if sealed and not await is_first_use(self._values.store, sealed, run_id.encode()):
                        raise RefusedError("it is a copy of one that another run has had")
                    if pin and (problem := await why_never_taken(self._values, pin, event.name)):
                        raise RefusedError(problem)
                    # A Reset copies signals to a new execution, where they have other event ids but the same order.
                    identity = event.id or _identity(signal.input.payloads[0], f"{origin} {ordinal}")
                    topic, at = await self._topic(event.name, event.key), entry.event_time.ToDatetime(UTC)
                    await topic.post(to_run(run_id), event, identity, partial(wake, client), at)
                except RefusedError as error:
                    refusals.append(_shortened(f"an event was refused: {error}"))
        except RPCError as error:
            if not is_not_found(error):
                raise WorkerNotReadyError(f"cannot pass on the events of the run {run_id}: {error}") from None
        return KeepEventsResult(last=last, refusals=tuple(refusals[-_KEPT_REFUSALS:]))

    async def _topic(self, name: str, key: str) -> Topic:
        try:
            self._namespace_id = self._namespace_id or await namespace_id(activity.client())
        except RPCError as error:
            raise WorkerNotReadyError(f"cannot read the namespace's id: {error}") from None
        return Topic(self._values.store, self._namespace_id, name, key)


async def wake(client: Client, run_ids: Sequence[str]) -> set[str]:
    """Signal these runs to look for events, and return those that have not ended."""
    slots, woken = asyncio.Semaphore(_WAKES_AT_ONCE), set[str]()

    async def wake_one(run_id: str) -> None:
        try:
            async with slots:
                await client.get_workflow_handle(run_id).signal(WAKE_SIGNAL, "an event", rpc_timeout=RPC_TIMEOUT)
            woken.add(run_id)
        except RPCError as error:
            if not is_not_found(error):
                raise

    await asyncio.gather(*map(wake_one, set(run_ids)))
    return woken


async def why_never_taken(values: Values, pin: str, name: str) -> str | None:
    """Return an explanation if neither the run with this pin nor any child workflow can wait for this name."""
    config = await values.load_record(RunConfig, pin)
    children = (await values.load_record(ChildConfig, config.library)).plans if config.library else {}
    plans = await values.load_records(Plan, [config.plan, *children.values()])
    names = {(task.config or {})["event"].strip() for plan in plans for task in plan.tasks if task.handler == "wait"}
    if name in names or any("{{" in each for each in names):
        return None
    known = ", ".join(f'"{each}"' for each in sorted(names))
    return clip(f'the run never waits for "{name}"' + (f", only for {known}" if known else ""), _REFUSAL_CHARS)


async def _choose(ctx: "StepContext", topic: Topic, addresses: Sequence[str], wait: WaitState) -> KeptEvent | None:
    """Return the next event to examine.

    The choice is stored before the event is taken, so a step that is killed, reset or retried finds its event again.
    """
    name = f"event-{stable_id(*ctx.visit, topic.name, topic.key, wait.examined)}"
    async with ctx.values.store.claim(ctx.run.key, name) as claim:
        stored = await claim.result()
        if stored is None and (oldest := await topic.oldest(addresses, wait.since, wait.until)):
            stored = await claim.finish(oldest.encode())
    return None if stored is None else KeptEvent.model_validate_json(stored)


async def _why_refused(ctx: "StepContext", kept: KeptEvent, schema: dict[str, Any] | None) -> str | None:
    event = kept.event
    problem = schema and await ctx.services.renderer.schema_problem(event.value, schema)
    if event.id and not problem:
        # A mailbox knows only its own ids, and only for a week.
        name = f"event-{stable_id(event.name, event.key, event.id)}"
        async with ctx.values.store.claim(ctx.run.key, name) as claim:
            if await claim.finish(kept.file.encode()) != kept.file.encode():
                problem = f'the run has had its id "{event.id}" before'
    which = describe_event(event.name, event.key)
    return _shortened(f'task "{ctx.task.id}" refused an {which}: {problem}') if problem else None


def _parse(client: Client, run_id: str, payloads: Sequence[Payload]) -> Event:
    if len(payloads) != 1:
        raise RefusedError(f"the signal takes one JSON object, not {len(payloads)} arguments")
    if (data := owner_data(client.data_converter, payloads[0], run_id)) is None:
        raise RefusedError(
            "on the embedded server only its owner can send one: use `chainwright send`, the web UI, or `temporal` "
            "with `--codec-endpoint`"
        )
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    return checked_event(fields)


def _identity(payload: Payload, place: str) -> str:
    """Return the identity of a signal without an id. `place` is its position among the run's signals."""
    # Each encryption gives other bytes, so the same ones are a copy, which anyone who reads the history can send.
    return digest_of(payload.data) + ("" if key_id_of(payload.data) else place)


def _shortened(text: str) -> str:
    return valid_unicode(clip(text, _REFUSAL_CHARS))
