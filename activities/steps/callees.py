"""Preparing the callees of a `call` or a `map`, and reading how each one ended."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from temporalio import activity
from temporalio.service import RPCError, RPCStatusCode

from ...runtime.ledgers import Ledger
from ...runtime.resumption import has_effects, prospect_of, way_on
from ...runtime.summaries import summary_of
from ...runtime.temporal import RPC_TIMEOUT
from ...schemas import limits
from ...schemas.budget import Budget, limits_of
from ...schemas.contracts import CalleeStart, Failure
from ...schemas.ledger import Item
from ...schemas.pin import Kin, Launch, Library
from ...schemas.plan import Callee, CallSite
from ...schemas.record import Status
from ...schemas.usage import Usage
from ...schemas.values import Value
from ..calls import name_of
from .errors import UnfitError
from .scene import Work

_ERROR_CHARS = 2_000


async def start(
    work: Work, ledger: Ledger, callee: Callee, due: Sequence[tuple[int, Budget, bool]]
) -> tuple[CalleeStart, ...]:
    library = await work.scene.services.library(work.scene.pinned.pin.library or "")
    starts = []
    for index, share, has_all in due:
        item = _next_life(work, ledger.items.get(index), index)
        running = {"state": "running", "attempt": work.attempt.number, "share": share, "has_all": has_all}
        ledger.note(item.model_copy(update=running | {"error": None, "prospect": None, "blocked": False}))
        starts.append(_start_of(work, ledger, callee, library, ledger.items[index]))
    return tuple(await asyncio.gather(*starts))


def _next_life(work: Work, earlier: Item | None, index: int) -> Item:
    """`retry_on_failure` starts a failed callee again, unless it has made a side effect. Any other goes on."""
    number = work.attempt.number
    ordered = earlier and earlier.state == "failed" and not earlier.has_effects and number <= work.scene.task.retries
    if earlier and not ordered and earlier.prospect != "anew":
        return earlier
    # Random, so that after a Reset it cannot collide with the child of the abandoned execution.
    suffix = f".{index}-{secrets.token_hex(3)}" if work.scene.task.handler == "map" else f".{secrets.token_hex(4)}"
    stem = (activity.info().workflow_id or "").encode()[: limits.RUN_ID_BYTES - 32].decode(errors="ignore")
    key = name_of(work.scene.run.key, *work.place, number, index)
    # Deep in a tree the stem is cut, and many callees have the same one.
    unique = secrets.token_hex(8) if stem != activity.info().workflow_id else ""
    return Item(index=index, state="running", run=stem + suffix + unique, key=key)


async def _start_of(work: Work, ledger: Ledger, callee: Callee, library: Library, item: Item) -> CalleeStart:
    scene, pin = work.scene, work.scene.pinned.pin
    label = scene.task.id if ledger.inputs is None else f"{scene.task.id}: item {item.index}"
    named = CalleeStart(id=item.run, label=label, chain=callee.workflow[: limits.CHAIN_NAME_CHARS])
    # A callee counts from its own first call, and the share is for what it does from here on.
    budget = Budget.model_validate(
        {name: share + getattr(item.usage, name) for name, share in limits_of(item.share).items()}
    )
    if item.resume:
        return named.model_copy(update={"resume": item.resume, "budget": budget})
    given = (
        ledger.terms.input if ledger.inputs is None else await scene.values.save(Value.of(ledger.inputs[item.index]))
    )
    kin = Kin(
        key=item.key,
        lineage=name_of(scene.run.lineage or scene.run.key, *work.place, item.index),
        started=scene.run.started,
        library=pin.library or "",
        depth=pin.depth + 1,
        site=CallSite(plan=pin.plan, task=scene.task.id),
    )
    launch = Launch(
        plan=library.plans[callee.workflow],
        input=given,
        caller=pin.caller,
        vars=ledger.terms.vars,
        model=library.model,
        max_steps=library.max_steps,
        policy=pin.policy,
        budget=budget,
        kin=kin,
    )
    return named.model_copy(update={"launch": await scene.values.save_record(launch)})


async def ending(work: Work, item: Item, we_cancelled: bool) -> tuple[Item, Failure | None]:
    try:
        description = await activity.client().get_workflow_handle(item.run).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise UnfitError(f"cannot read how the run {item.run} ended: {error}") from None
        description = None
    if description is None or description.run_id == item.execution:
        # It was never started, or ended so long ago that Temporal has dropped it.
        gone = {"state": "failed", "error": "Temporal does not have the run"}
        return item.model_copy(update={"state": "cancelled"} if we_cancelled else gone), None
    summary = summary_of(description)
    if not summary.status.finished:
        raise UnfitError(f"the run {item.run} has been started again, and has yet to end")
    # One that began again under its key has read its earlier calls from the store, and counted them once more.
    usage = Usage(**{name: max(used, getattr(item.usage, name)) for name, used in summary.usage})
    failure, values = summary.failure, work.scene.values
    unknown = _both_ends(failure.message) if failure and failure.kind == "outcome_unknown" else None
    item = item.model_copy(update={"usage": usage, "execution": description.run_id, "unknown": unknown})
    for warning in summary.warnings:
        work.warn(f'in "{summary.chain}": {warning}')
    if summary.status is Status.COMPLETED:
        return item.model_copy(update={"state": "done", "output": summary.output, "resume": None}), None
    resume = await way_on(values, summary)
    ended: dict[str, Any] = {"resume": resume, "prospect": None if resume else await prospect_of(values, summary)}
    if failure and failure.limit:
        ended |= {"state": "starved", "limit": failure.limit}
    elif we_cancelled and summary.status is Status.CANCELLED and (failure is None or unknown):
        ended |= {"state": "cancelled"}
    else:
        ended |= {
            "state": "failed",
            "error": _both_ends(failure.message) if failure else "it was cancelled",
            "blocked": summary.status is Status.BLOCKED,
            "has_effects": bool(unknown) or await has_effects(values, summary),
        }
    return item.model_copy(update=ended), failure


def _both_ends(error: str) -> str:
    """Each caller puts its own words first, so the cause is at the end."""
    half = _ERROR_CHARS // 2
    return error if len(error) <= _ERROR_CHARS else f"{error[:half]} … {error[-half:]}"
