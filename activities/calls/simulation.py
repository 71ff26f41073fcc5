"""Runs a simulation task from a chain, for the `simulate` handler and for the `simulation` tool provider.

The step runs twice: to give the workflow a simulation to run as its child, and to read how that child ended.
"""

import uuid
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from ...compiler.simulation import compile_simulation
from ...compiler.source.document import document_of
from ...runtime.telemetry.spans import trace_id
from ...schemas.budget import remaining
from ...schemas.contracts import RunSimulation, SimulationStart
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.plan import ToolName, ToolSpec
from ...schemas.simulation import Result
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.study import Conclusion, ProposerConfig
from ...schemas.values import Value
from .. import evaluation
from ..context import StepContext
from ..errors import StopError, WorkerNotReadyError
from ..once import stable_id
from ..simulation.request import accept_request
from ..tools.errors import ToolError

if TYPE_CHECKING:
    from ..simulation.registry import AdapterListing

SIMULATION_PROVIDER = "simulation"


def simulation_tools(listing: "AdapterListing") -> list[ToolSpec]:
    """Return one tool for each adapter."""
    return [
        ToolSpec(
            provider=SIMULATION_PROVIDER,
            name=adapter.domain.lower(),
            description=f"{adapter.description} Gives a status and outputs: {', '.join(adapter.outputs)}.".strip(),
            parameters=adapter.input_schema,
            # The task itself keeps an adapter that acts on the world from running twice.
            repeatable=True,
            read_only=not adapter.has_side_effects,
        )
        for adapter in sorted(listing.adapters, key=lambda adapter: adapter.domain)
    ]


async def call_simulation(ctx: StepContext, tool: ToolName, inputs: Any, key: str) -> Value | ToolError | RunSimulation:
    """Run a simulation as a tool call."""
    request = {"objective": f"A call of {tool} in {ctx.step.task}", "domain": tool.name.upper(), "inputs": inputs}
    try:
        result = await run_simulation(ctx, request, stable_id(key, ctx.step.number))
    except RefusedError as error:
        return ToolError(str(error))
    return result if isinstance(result, RunSimulation) else Value("json", result)


async def run_simulation(ctx: StepContext, request: Any, key: str) -> dict[str, Any] | RunSimulation:
    """Return the simulation's result, once it has run. Raises `RefusedError` if the request is not valid."""
    values = ctx.values
    if ctx.step.child is None:
        order = await _accept(ctx, request, key)
        start = SimulationStart(
            name=order.request.domain, order=await values.save_record(order), store=values.store.id, key=key
        )
        return RunSimulation(start)
    if (described := await ctx.services.activity.describe(ctx.step.child)) is None:
        raise WorkerNotReadyError(f"cannot read how the task {ctx.step.child} ended: Temporal does not have it")
    _, summary = described
    progress = summary.simulation
    results, notes, warnings = [], [], []
    if progress:
        ctx.seconds += progress.seconds
        ctx.usage += summary.usage
        results = [await values.load_record(Result, each) for each in progress.results]
        notes = [] if progress.reported is None else list(results[progress.reported].notes)
        if progress.study and progress.study.conclusion:
            notes += (await values.load_record(Conclusion, progress.study.conclusion)).notes
        warnings = (await values.load_record(AcceptedRequest, progress.order)).warnings
    for text in (*warnings, *notes):
        ctx.warn(f'the simulation of "{ctx.step.task}": {text}')
    # The status would be `FAILED`, and a branch, an `on_failure` or a model would act on that guess.
    if summary.failure and summary.failure.kind == "outcome_unknown":
        raise StopError(summary.failure.message, "outcome_unknown")
    return {
        "status": summary.status.value,
        "outputs": (await values.load(summary.output)).data if summary.output else {},
        "reason": summary.failure.message if summary.failure else progress.timeline[-1].reason if progress else "",
        "notes": notes,
        "warnings": warnings,
        "result_references": [result.id for result in results],
    }


async def _accept(ctx: StepContext, data: Any, key: str) -> AcceptedRequest:
    try:
        compiled = compile_simulation(document_of(data, "request"))
        request = compiled.require()
    except InvalidChainError as error:
        raise RefusedError("; ".join(each.message for each in error.findings if each.severity == "error")) from None
    task_id = str(uuid.UUID(key, version=4))
    draft = AcceptedRequest(
        request=request,
        caller=ctx.pin.caller,
        task_id=task_id,
        trace_id=trace_id(),
        created_at=datetime.now(UTC),
        in_evaluation=ctx.pin.evaluation is not None,
        format_warnings=tuple(each.message for each in compiled.findings),
    )
    order = await accept_request(ctx.services.adapters, draft)
    if order.has_side_effects or request.approval_requirements or request.resource_budget.max_external_usd > 0:
        evaluation.refuse(ctx, "run a simulation that needs approval")
    if request.proposer:
        # The worker compiles a proposer as the study starts, so neither `--model` nor a case's run id would cover it.
        evaluation.refuse(ctx, "run a study with a proposer")
    if order.study:
        budget, pin = remaining(ctx.step.allowance, ctx.usage), ctx.pin
        proposer = ProposerConfig(vars=pin.vars, policy=pin.policy, budget=budget, depth=pin.depth, origin=ctx.origin)
        # An adapter that acts on the world is approved anew in each attempt, and then runs anew.
        trials_key = None if order.has_side_effects else stable_id(ctx.run.key, *ctx.visit)
        order = order.replace(proposer=proposer, timeout=ctx.time_left, trials_key=trials_key)
    if ctx.time_left is None or ctx.time_left * 1000 >= order.runtime_ms:
        return order
    # The chain's timeout is working time too, so it can only shorten the task's budget.
    budget = request.resource_budget.model_copy(update={"max_runtime_ms": max(round(ctx.time_left * 1000), 50)})
    return order.replace(request=order.request.model_copy(update={"resource_budget": budget}))
