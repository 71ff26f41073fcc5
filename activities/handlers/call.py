"""The `call` and `map` handlers, which run other workflows as children. A `call` is a map of one item.

`parallel.py` runs its branches with the same functions.

The step runs again whenever a child has ended. Each time it records the ended children in the `MapState`, and then
either tells the workflow which to start next or ends the attempt.
"""

import asyncio
import json
import shlex

from pydantic import Field

from ...compiler.handlers import JSON, UNKNOWN, ConfigChecker, TaskFields
from ...compiler.templates import TemplateError
from ...compiler.verbs import Verb
from ...runtime.store.map_state import MapState
from ...schemas import limits
from ...schemas.base import Section
from ...schemas.budget import limits_of, remaining
from ...schemas.contracts import ChildCommands, Fail, Failure, RunChildren
from ...schemas.formats.short_task import CanBeDenied, TakesInput
from ...schemas.plan import ChildSpec, Task
from ...schemas.stored import MapInput, MapItem
from ...schemas.values import Value
from .. import children
from ..context import Done, StepContext
from ..errors import AttemptError, FatalError, StopError
from ..map_scheduling import items_to_start
from .base import Handler

_ON_ITEM_ERROR = ("fail", "collect")
_WORKFLOW = "A name in the project's workflows/: a chain, a kerf workflow or a simulation task."
_VARS = "Data templates for the child workflow's vars. It has its parent's as well."
_LISTED_FAILURES = 3


class Call(Section):
    """The workflow that a `call` task runs. Not in contenox."""

    workflow: str = Field("", description=_WORKFLOW)
    vars: dict[str, str] = Field({}, description=_VARS)


class Map(Section):
    """The workflow that a `map` task runs for each item of a list. Not in contenox."""

    workflow: str = Field("", description=_WORKFLOW)
    vars: dict[str, str] = Field({}, description=_VARS)
    concurrency: int = Field(
        8,
        description="How many items run at once; eight unless given.",
        json_schema_extra={"minimum": 1, "maximum": limits.MAP_CONCURRENCY},
    )
    on_item_error: str = Field(
        "",
        description="`fail`, the default, cancels the other items and fails the attempt; `collect` continues.",
        json_schema_extra={"enum": [*_ON_ITEM_ERROR, "", None]},
    )


class CallTask(TakesInput, CanBeDenied):
    """Runs another workflow."""

    call: Call | str = Field("", description="Runs another workflow on the task's input: its name, or a block.")


class MapTask(TakesInput, CanBeDenied):
    """Runs another workflow for each item of a list."""

    map: Map | str = Field("", description="Runs another workflow on each item of the input: its name, or a block.")


async def call(ctx: StepContext) -> Done | RunChildren | Fail:
    state = await load_state(ctx)
    if unfinished := await advance(ctx, state, 1):
        return unfinished
    item = state.items[0]
    ctx.child = item.run
    if denied := await check_failures(ctx, state):
        return denied
    assert item.output is not None, "the child has neither failed nor been stopped"
    return Done(item.output, "completed")


async def map_items(ctx: StepContext) -> Done | RunChildren | Fail:
    state = await load_state(ctx)
    inputs = await _load_inputs(ctx, state)
    return (
        await advance(ctx, state, len(inputs))
        or await check_failures(ctx, state)
        or await _collect_results(ctx, state, inputs)
    )


def _spec(task: Task) -> ChildSpec:
    assert task.callee is not None, "validation requires a workflow"
    return task.callee


async def load_state(ctx: StepContext) -> MapState:
    """Return the state of this visit's children, which is empty in its first step."""
    if ctx.step.ledger:
        return await ctx.services.map_states.take(ctx.step.ledger)
    if ctx.pin.depth >= limits.CALL_DEPTH:
        problem = f"calls may nest {limits.CALL_DEPTH} deep, and this would be one more; does the recursion end?"
        raise FatalError(ctx.task.id, problem)
    if branches := tuple(_spec(ctx.task).branches):
        return MapState(
            MapInput(input=ctx.step.input, vars=ctx.pin.vars, branches=branches, variables=ctx.step.journal)
        )
    try:
        own = {name: await ctx.render_data_text(template) for name, template in _spec(ctx.task).vars.items()}
    except TemplateError as error:
        raise FatalError(ctx.task.id, f"{ctx.task.handler}.vars: {error}") from None
    return MapState(MapInput(input=ctx.step.input, vars={**ctx.pin.vars, **own}))


async def _load_inputs(ctx: StepContext, state: MapState) -> list[object]:
    if state.inputs is None:
        value = await ctx.values.load(state.given.input)
        if not isinstance(value.data, list):
            kind = "an object" if isinstance(value.data, dict) else value.type
            raise AttemptError(f'map takes a list, not {kind}; pick one with "with", as in "{{{{ .input.items }}}}"')
        if len(value.data) > limits.MAP_ITEMS:
            raise AttemptError(f"map takes up to {limits.MAP_ITEMS:,} items, and has {len(value.data):,}; split them")
        state.inputs = value.data
    return state.inputs


async def advance(ctx: StepContext, state: MapState, total: int) -> RunChildren | Fail | None:
    """Record the children that have ended, and choose those to start. Return `None` once none is left to run."""
    step, spec = ctx.step, _spec(ctx.task)
    over_budget = await _record_endings(ctx, state)
    running, has_failed = len(state.having("running")), _has_failed(ctx, state)
    starts = ()
    if not (step.draining or step.stopping or has_failed or over_budget):
        unlimited = await children.unlimited_branches(ctx, spec)
        due = items_to_start(state, spec, total, step.number, remaining(step.allowance, ctx.usage), unlimited)
        starts = await children.prepare_starts(ctx, state, spec, due) if due else ()
    # If the children have completed in spite of a cancel, the visit must succeed for its undo to run.
    is_done = ctx.task.undo is not None and len(state.having("done")) == total
    continues = bool(starts or running or (step.stopping and not is_done))
    ctx.ledger = await ctx.services.map_states.save(state, cache=continues)
    if not continues:
        return Fail(over_budget) if over_budget else None
    commands = ChildCommands(starts=starts, cancels=has_failed, progress=_progress(ctx, state, total))
    unknown = _unknown_outcomes(state) if step.stopping else None
    return RunChildren(commands, Failure(kind="outcome_unknown", task=step.task, message=unknown) if unknown else None)


async def _record_endings(ctx: StepContext, state: MapState) -> Failure | None:
    """Update the items whose children have ended. Return the failure of one that used up the whole budget."""
    running = set(ctx.step.running)
    ended = [item for item in state.having("running").values() if item.run not in running]
    we_cancelled = ctx.step.stopping or _has_failed(ctx, state)
    over_budget = None
    for item, failure in await asyncio.gather(*(children.read_ending(ctx, item, we_cancelled) for item in ended)):
        ctx.usage += item.usage - state.items[item.index].usage
        state.update(item)
        if failure and failure.limit and (item.has_all or (failure.limit not in limits_of(item.share) and not running)):
            over_budget = failure
    return over_budget


def _has_failed(ctx: StepContext, state: MapState) -> bool:
    """Return whether an item's failure fails this attempt."""
    failed = () if _spec(ctx.task).collects else state.having("failed").values()
    return any(item.failed_in(ctx.step.number) for item in failed)


def _progress(ctx: StepContext, state: MapState, total: int) -> str | None:
    if state.inputs is None and not state.given.branches:
        return None
    done, failed, running = (len(state.having(each)) for each in ("done", "failed", "running"))
    text = f"{done + failed:,} of {total:,} {'branches' if state.given.branches else 'items'}" + (
        f", {failed:,} failed" if failed else ""
    )
    if (ctx.step.draining or state.having("starved")) and len(state.items) < total:
        text += f"; the next start when the {running:,} running {'has' if running == 1 else 'have'} ended"
    elif state.given.branches and (starved := len(state.having("starved"))):
        text += f"; {starved:,} paused at the budget"
    return text


async def check_failures(ctx: StepContext, state: MapState) -> Done | None:
    """Fail the attempt if an item has failed. If one was refused, return the result that leads to `on_denied`."""
    task, number, collects = ctx.task, ctx.step.number, _spec(ctx.task).collects
    if stopped := [item for item in state.having("failed").values() if item.error_kind == "evaluation"]:
        raise StopError(_errors(state, stopped), "evaluation")
    failed = [] if collects else [item for item in state.having("failed").values() if item.attempt == number]
    if state.given.branches:
        # A branch that was stopped from outside says less about the cause than one that failed by itself.
        failed = [item for item in failed if item.error_kind != "stopped"] or failed
    blocked = any(item.blocked for item in failed)
    # Another attempt resumes those children, which then ask an operator. Nothing else may act on a guess.
    if (unknown := _unknown_outcomes(state)) and (blocked or not failed or number >= task.retries):
        others = _errors(state, [item for item in failed if not item.unknown])
        raise StopError("\n".join(filter(None, (others, unknown))), "outcome_unknown")
    refused = [item for item in state.having("failed").values() if item.blocked]
    if collects and refused and task.on_denied:
        return await ctx.denied(_errors(state, refused))
    if blocked:
        return await ctx.denied(_errors(state, failed))
    # The step limit undoes nothing, whichever run of the tree reaches it.
    stops_at_limit = state.given.branches or (ctx.run.settles and not task.on_failure)
    if stops_at_limit and any(item.error_kind == "step_limit" for item in failed):
        raise StopError(_errors(state, failed), "step_limit")
    if failed and (repeats := next((item.repeats for item in state.items.values() if item.repeats), None)):
        why = f"\nIt is not tried again by itself, since that would repeat {repeats}" if number < task.retries else ""
        raise AttemptError(_errors(state, failed) + why, final=True)
    if failed:
        raise AttemptError(_errors(state, failed))
    return None


def _errors(state: MapState, failed: list[MapItem]) -> str:
    return _first_few(
        [
            ": ".join(filter(None, (state.name_of(item.index), f"in the run {item.run}, {item.error}")))
            for item in sorted(failed, key=lambda item: item.index)
        ]
    )


def _unknown_outcomes(state: MapState) -> str:
    return _first_few([f"in the run {item.run}, {item.unknown}" for item in state.interrupted()])


def _first_few(lines: list[str]) -> str:
    more = [f"and {len(lines) - _LISTED_FAILURES:,} more items"] if len(lines) > _LISTED_FAILURES else []
    return "\n".join([*lines[:_LISTED_FAILURES], *more])


async def _collect_results(ctx: StepContext, state: MapState, inputs: list[object]) -> Done:
    results, size = [], 0
    for index, given in enumerate(inputs):
        item = state.items[index]
        output = None if item.output is None else (await ctx.values.load(item.output)).as_json()
        results.append(
            {"index": index, "input": given, "ok": item.error is None, "output": output, "error": item.error}
        )
        if (size := size + len(json.dumps(results[-1], ensure_ascii=False).encode())) > limits.VALUE_BYTES:
            most = limits.VALUE_BYTES // limits.MIB
            raise AttemptError(f"the results are above {most} MiB by item {index}; have the child workflow return less")
    failed = sorted(state.having("failed"))
    ctx.failed_items = len(failed)
    # The children's ids are random. In the output they would change later prompts after a Reset, so they are warnings.
    for item in (state.items[index] for index in failed[:_LISTED_FAILURES]):
        among = f" ({len(failed):,} did in all)" if len(failed) > 1 and item.index == failed[0] else ""
        why = f" ({item.error})" if item.blocked else ""
        ctx.warn(
            f'item {item.index} of "{ctx.task.id}" failed{among}; see `chainwright status {shlex.quote(item.run)}`{why}'
        )
    return Done(await ctx.values.save(Value("json", results)), "partial" if failed else "ok")


def _check_call(config: Call, checker: ConfigChecker) -> TaskFields:
    _require_workflow("call", config.workflow, checker)
    return {"callee": ChildSpec(workflow=config.workflow, vars=config.vars)}


def _check_map(config: Map, checker: ConfigChecker) -> TaskFields:
    _require_workflow("map", config.workflow, checker)
    if not 1 <= config.concurrency <= limits.MAP_CONCURRENCY:
        message = f"concurrency must be from 1 to {limits.MAP_CONCURRENCY}, not {config.concurrency}"
        checker.error("bad_concurrency", ("concurrency",), message)
    if config.on_item_error:
        checker.choice("unknown_on_item_error", ("on_item_error",), config.on_item_error, _ON_ITEM_ERROR)
    collects = config.on_item_error == "collect"
    spec = ChildSpec(workflow=config.workflow, vars=config.vars, concurrency=config.concurrency, collects=collects)
    return {"callee": spec}


def _require_workflow(key: str, workflow: str, checker: ConfigChecker) -> None:
    if checker.in_use and not workflow.strip():
        message = f'it names no workflow; add "{key}": {{"workflow": "<a name in workflows/>"}}'
        checker.error("missing_workflow", ("workflow",), message)


CALL = Handler(
    name="call",
    run=call,
    config=Call,
    check=_check_call,
    reads=("transition.on_denied",),
    output=UNKNOWN,
    evals=("completed",),
    verb=Verb("call", CallTask, shorthand="workflow"),
    label=lambda task: f"call {_spec(task).workflow}",
)
MAP = Handler(
    name="map",
    run=map_items,
    config=Map,
    check=_check_map,
    reads=("transition.on_denied",),
    accepts=JSON,
    output=JSON,
    evals=("ok", "partial"),
    verb=Verb("map", MapTask, shorthand="workflow"),
    label=lambda task: f"map {_spec(task).workflow} ×{_spec(task).concurrency}",  # noqa: RUF001 - a times sign
)
