"""The `simulate` handler: runs its input as a simulation task, in a child workflow."""

from typing import Any

from pydantic import Field

from ...compiler.handlers import JSON
from ...compiler.source.document import parse_json
from ...compiler.verbs import Expansion, Verb
from ...schemas.contracts import RunSimulation
from ...schemas.errors import RefusedError
from ...schemas.formats.short_task import CanBeDenied
from ...schemas.values import Handle, Value
from ..calls.simulation import run_simulation
from ..context import Done, StepContext
from ..errors import AttemptError, StopError
from ..once import stable_id
from .base import Handler


class SimulateTask(CanBeDenied):
    """Runs a simulation task."""

    simulate: Any = Field(
        None,
        description="Runs this request as a simulation task. The output is its outputs, if it completes.",
        json_schema_extra={"type": ["object", "string"]},
    )


async def simulate(ctx: StepContext) -> Done | RunSimulation:
    fixed = ctx.task.request
    request = (await (ctx.input() if fixed else ctx.input("json", "any"))).data
    try:
        request = _with_inputs(fixed, request) if fixed else request
        result = await run_simulation(ctx, request, stable_id(ctx.run.key, *ctx.visit, ctx.step.number))
    except RefusedError as error:
        raise AttemptError(f"its input is not a task that can be run: {error}") from None
    if isinstance(result, RunSimulation):
        return result
    status, error = result["status"].lower(), None
    if status != "completed":
        why = f"its simulation ended as {result['status']}: {result['reason']}"
        # Neither a short task nor a task file has a branch that its author wrote for a refusal.
        if status == "blocked" and (ctx.task.short or fixed):
            return await ctx.denied(why)
        error = StopError(why, "blocked") if status == "blocked" else AttemptError(why, final=True)
        if ctx.task.short:
            raise AttemptError(why, final=True)
    if ctx.task.short:
        return Done(await ctx.values.save(Value("json", result["outputs"])), status)
    return Done(await ctx.values.save(Value("json", result)), status, unless_routed=error)


def _with_inputs(request: dict[str, Any], given: Any) -> dict[str, Any]:
    if given is None or isinstance(given, str):
        given = parse_json(given, "the input") if given and given.strip() else {}
    if not isinstance(given, dict):
        raise RefusedError('the input of a simulation task is a JSON object that overrides its "inputs"')
    return {**request, "inputs": {**request.get("inputs", {}), **given}}


async def _use_result(ctx: StepContext, result: Handle) -> Done:
    return Done(result, "completed")


def _expand(task: SimulateTask, full: Expansion) -> None:
    if not (isinstance(request := task.simulate, dict) or (isinstance(request, str) and "{{" in request)):
        message = "simulate takes a request, as an object or a template; to run a task file, use call: NAME"
        full.error("malformed", ("simulate",), message)
    full.give("with", request, "simulate")


SIMULATE = Handler(
    name="simulate",
    run=simulate,
    accepts=JSON,
    output=JSON,
    evals=("completed", "failed", "blocked", "cancelled"),
    success_eval="completed",
    eval_field="status",
    side_effect="whatever the simulation's adapter does",
    use_result=_use_result,
    verb=Verb("simulate", SimulateTask, _expand),
)
