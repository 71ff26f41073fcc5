"""Prepares the child workflows of a `call`, a `map` or a `parallel`, and reads how each one ended."""

import asyncio
import re
import secrets
from collections.abc import Sequence

from ..runtime.store.map_state import MapState
from ..schemas import limits
from ..schemas.budget import MODEL_LIMITS, TOOL_LIMITS, Budget, Usage, limits_of
from ..schemas.contracts import ChildStart, Failure
from ..schemas.plan import CallSite, ChildSpec, Plan, Task, path_in_branch
from ..schemas.record import Status
from ..schemas.run_state import ResumePoint
from ..schemas.stored import ChildConfig, MapItem, ParentLink, StartRequest
from ..schemas.summary import RunSummary
from ..schemas.values import Value
from .calls.simulation import SIMULATION_PROVIDER
from .context import StepContext
from .errors import WorkerNotReadyError
from .map_scheduling import ItemStart
from .once import stable_id
from .repeats import lasting_visit
from .resume import ResumeRules, pending_undos

_ERROR_CHARS = 2_000
# An item adds up to twice this many events to its parent's history, which may grow by twice `history_events` in a map.
_EVENTS_PER_ITEM = 8


async def prepare_starts(
    ctx: StepContext, state: MapState, spec: ChildSpec, due: Sequence[ItemStart]
) -> tuple[ChildStart, ...]:
    """Mark these items as running, and return what the workflow needs to start them."""
    shared = await ctx.services.child_config(ctx.pin.library or "")
    starts = []
    for index, share, has_all in due:
        item = _same_or_new_child(ctx, state, index).replace(
            state="running",
            attempt=ctx.step.number,
            share=share,
            has_all=has_all,
            error=None,
            prospect=None,
            blocked=False,
        )
        state.update(item)
        starts.append(_child_start(ctx, state, spec, shared, item))
    return tuple(await asyncio.gather(*starts))


async def unlimited_branches(ctx: StepContext, spec: ChildSpec) -> set[int]:
    """Return the indexes of the branches that cannot make any call which the run's budget limits."""
    limited = limits_of(ctx.step.allowance).keys()
    if not (limited and spec.branches):
        return set()
    shared = await ctx.services.child_config(ctx.pin.library or "")

    def can_spend(task: Task) -> bool:
        handler = ctx.services.handlers[task.handler]
        # A simulation may ask a model for proposals.
        if task.handler == "simulate" or (task.tool and task.tool.provider == SIMULATION_PROVIDER):
            return True
        calls_tools = handler.activity in ("tool", "tool_calls", "chat")
        return bool((handler.uses_model and limited & MODEL_LIMITS) or (calls_tools and limited & TOOL_LIMITS))

    async def spends(key: str, seen: set[str]) -> bool:
        plan = await ctx.values.load_record(Plan, shared.plans[key])
        called = plan.workflows - seen
        seen |= called
        return any(map(can_spend, plan.tasks)) or any([await spends(each, seen) for each in called])

    return {index for index, key in enumerate(spec.workflows) if not await spends(key, {key})}


def _same_or_new_child(ctx: StepContext, state: MapState, index: int) -> MapItem:
    """Return the item to run. `retry_on_failure` starts a failed child anew, unless it has made a side effect."""
    number, earlier = ctx.step.number, state.items.get(index)
    is_retry = earlier and earlier.state == "failed" and not earlier.has_effects and number <= ctx.task.retries
    if earlier and not is_retry and earlier.prospect != "anew":
        return earlier
    # The id is random, so that after a Reset it cannot collide with the child of the abandoned execution.
    parent = ctx.services.activity.workflow_id
    stem = parent.encode()[: limits.RUN_ID_BYTES - 32].decode(errors="ignore")
    # Deep in a tree the parent's id is cut, and many children then have the same stem.
    unique = secrets.token_hex(8) if stem != parent else ""
    suffix = f".{secrets.token_hex(4)}" if state.inputs is None else f".{index}-{secrets.token_hex(3)}"
    key, lineage = stable_id(ctx.run.key, *ctx.visit, number, index), None
    if state.given.branches:
        # Only an item of a map has a number here.
        name = re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_]", "_", state.given.branches[index])[: 8 if unique else 24]
        suffix, lineage = f".{name}-{secrets.token_hex(3)}", earlier.lineage if earlier else _lineage(ctx, index)
    return MapItem(index=index, state="running", run=stem + suffix + unique, key=key, lineage=lineage)


def _lineage(ctx: StepContext, index: int) -> str:
    return stable_id(ctx.run.lineage or ctx.run.key, *ctx.visit, index)


async def _child_start(
    ctx: StepContext, state: MapState, spec: ChildSpec, shared: ChildConfig, item: MapItem
) -> ChildStart:
    # Detaching costs Temporal's link between parent and child, so only a map that may continue as new does it.
    total = len(state.inputs or ())
    detached = total > spec.concurrency and total * _EVENTS_PER_ITEM > ctx.services.settings.history_events
    start = ChildStart(
        id=item.run,
        label=": ".join(filter(None, (ctx.task.id, state.name_of(item.index)))),
        chain=(spec.workflow or ctx.plan.branch_of or ctx.plan.id)[: limits.CHAIN_NAME_CHARS],
        detached=detached,
    )
    # A child counts its usage from its first call, and the share is for what it does from now on.
    budget = Budget.model_validate(
        {name: share + getattr(item.usage, name) for name, share in limits_of(item.share).items()}
    )
    if item.resume:
        return start.replace(resume=item.resume, budget=budget)
    given = state.given.input if state.inputs is None else await ctx.values.save(Value.of(state.inputs[item.index]))
    earlier = await lasting_visit(ctx) if spec.branches else None
    link = ParentLink(
        key=item.key,
        lineage=item.lineage or _lineage(ctx, item.index),
        started=ctx.run.started,
        library=ctx.pin.library or "",
        depth=ctx.pin.depth + 1,
        site=CallSite(plan=ctx.pin.plan, task=ctx.task.id),
        settles=ctx.run.settles or bool(spec.branches),
        owner=ctx.services.activity.workflow_id if detached else ctx.run.owner,
        variables=state.given.variables,
        lasting=earlier and earlier.branches.get(state.given.branches[item.index]),
    )
    request = StartRequest(
        plan=shared.plans[spec.workflows[item.index if spec.branches else 0]],
        input=given,
        caller=ctx.pin.caller,
        inherited_scopes=ctx.pin.inherited_scopes,
        vars=state.given.vars,
        model=shared.model,
        max_steps=shared.max_steps,
        policy=ctx.pin.policy,
        budget=budget,
        kin=link,
        origin=ctx.origin,
        evaluation=ctx.pin.evaluation,
    )
    return start.replace(launch=await ctx.values.save_record(request))


async def read_ending(ctx: StepContext, item: MapItem, we_cancelled: bool) -> tuple[MapItem, Failure | None]:
    """Return the item as its child ended, and the child's failure.

    This reads the child's memo, which has a summary however the child ended, and keeps it out of the parent's history.
    """
    execution, summary = await ctx.services.activity.describe(item.run) or (None, None)
    if summary is None or execution == item.execution:
        # The child was never started, or it ended so long ago that Temporal has dropped it.
        if we_cancelled:
            return item.replace(state="cancelled"), None
        return item.replace(state="failed", error="Temporal does not have the run"), None
    if not summary.status.finished:
        raise WorkerNotReadyError(f"the run {item.run} has been started again, and has yet to end")
    # A child that started again under its key has read its earlier calls from the store, and counted them again.
    usage = Usage(**{name: max(used, getattr(item.usage, name)) for name, used in summary.usage})
    failure, rules = summary.failure, ResumeRules(ctx.values, ctx.services.handlers)
    unknown = _shortened(failure.message) if failure and failure.kind == "outcome_unknown" else None
    item = item.replace(usage=usage, execution=execution, unknown=unknown)
    if ctx.task.callee and ctx.task.callee.branches and ctx.run.settles:
        item = await _with_undos(ctx, item, [*ctx.task.callee.branches][item.index], summary)
    for warning in summary.warnings:
        ctx.warn(f'in "{summary.chain}": {warning}')
    if summary.status is Status.COMPLETED:
        item = item.replace(pin=summary.pin, journal=summary.journal)
        return item.replace(state="done", output=summary.output, resume=None, repeats=None), None
    resume = await rules.resume_point(summary)
    item = item.replace(resume=resume, prospect=None if resume else await rules.restart_policy(summary))
    if resume and summary.position and summary.position.rules.undoes:
        item = item.replace(repeats=(await ctx.values.load_record(ResumePoint, resume)).repeats)
    if failure and failure.limit:
        return item.replace(state="starved", limit=failure.limit), failure
    if we_cancelled and summary.status is Status.CANCELLED and (failure is None or unknown):
        return item.replace(state="cancelled"), failure
    failed = item.replace(
        state="failed",
        error=_shortened(failure.message) if failure else "it was cancelled",
        blocked=summary.status is Status.BLOCKED,
        error_kind=failure and failure.kind,
        has_effects=bool(unknown or item.undos) or await rules.has_side_effects(summary),
    )
    return failed, failure


async def _with_undos(ctx: StepContext, item: MapItem, branch: str, summary: RunSummary) -> MapItem:
    """Return a branch's item with the undos of the visits that succeeded in it."""
    if summary.position is None:
        terminated = summary.failure is not None and summary.failure.kind == "stopped"
        return item.replace(unknown="it was terminated, so what it has done is not known") if terminated else item
    undos = tuple(
        undo.replace(task=path_in_branch(ctx.task.id, branch, undo.task))
        for undo in await pending_undos(ctx.values, summary.position.attempt)
    )
    lasting = await ResumeRules(ctx.values, ctx.services.handlers).lasting_effects(summary.position)
    is_needed = undos or lasting or summary.position.attempt.run.lasting
    position = await ctx.values.save_record(summary.position) if is_needed else None
    return item.replace(undos=undos, lasting=lasting, position=position)


def _shortened(error: str) -> str:
    """Cut the middle out of a long error. Each parent puts its own words first, so the cause is at the end."""
    half = _ERROR_CHARS // 2
    return error if len(error) <= _ERROR_CHARS else f"{error[:half]} … {error[-half:]}"
