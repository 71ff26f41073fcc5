"""The `parallel` handler. Each branch is a child workflow, run like an item of a `map`, with a plan of its own."""

import json
from typing import Any

from pydantic import Field

from ...compiler.findings import quoted
from ...compiler.handlers import JSON
from ...compiler.verbs import Expansion, Verb
from ...schemas import limits
from ...schemas.contracts import Fail, RunChildren
from ...schemas.formats.chain import SHORT_TASK
from ...schemas.formats.short_task import CanBeDenied, TakesInput
from ...schemas.plan import ChildSpec
from ...schemas.values import Value
from ..context import Done, StepContext
from ..errors import AttemptError
from .base import Handler
from .call import advance, check_failures, load_state


class ParallelTask(TakesInput, CanBeDenied):
    """Runs branches at once."""

    parallel: dict[str, Any] = Field(
        {},
        description="Runs these branches at once. Each is one short task or a list of them, and its output is under "
        "its name in the task's output.",
        json_schema_extra={
            "minProperties": 1,
            "maxProperties": limits.MAP_CONCURRENCY,
            "additionalProperties": {"anyOf": [{**SHORT_TASK}, {"type": "array", "items": {**SHORT_TASK}}]},
        },
    )


async def parallel(ctx: StepContext) -> Done | RunChildren | Fail:
    state = await load_state(ctx)
    if unfinished := await advance(ctx, state, len(state.given.branches)):
        return unfinished
    ctx.undos = state.undos()
    if denied := await check_failures(ctx, state):
        return denied
    outputs, size = {}, 0
    for index, name in enumerate(state.given.branches):
        output = state.items[index].output
        outputs[name] = output and (await ctx.values.load(output)).as_json()
        if (size := size + len(json.dumps(outputs[name], ensure_ascii=False).encode())) > limits.VALUE_BYTES:
            raise AttemptError(f"the outputs are above {limits.VALUE_BYTES // limits.MIB} MiB; have branches give less")
    return Done(await ctx.values.save(Value("json", outputs)), "completed")


def _expand(task: ParallelTask, full: Expansion) -> None:
    if not 1 <= len(task.parallel) <= limits.MAP_CONCURRENCY:
        message = f"parallel takes 1 to {limits.MAP_CONCURRENCY} branches, each as NAME: TASK, not {len(task.parallel)}"
        return full.error("bad_branches", ("parallel",), message)
    plans, schemas = {}, {}
    for name, written in task.parallel.items():
        if not 1 <= len(name) <= limits.TASK_ID_CHARS:
            message = f"a branch's name has 1 to {limits.TASK_ID_CHARS} characters; rename {quoted(name)}"
            full.error("bad_branches", ("parallel", name), message)
            continue
        plan, schema = full.branch(name, written, ("parallel", name))
        plans |= {name: plan} if plan else {}
        schemas[name] = schema or {}
    full.fields["callee"] = ChildSpec(workflow="", concurrency=len(plans), unlinked=plans)
    full.output = {"type": "object", "properties": schemas, "required": [*schemas], "additionalProperties": False}
    return None


PARALLEL = Handler(
    name="parallel",
    run=parallel,
    reads=("transition.on_denied",),
    output=JSON,
    evals=("completed",),
    in_chains=False,
    verb=Verb("parallel", ParallelTask, _expand),
)
