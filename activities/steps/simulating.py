"""Simulation tasks from a chain: the `simulate` handler and the `simulation` tool provider.

Each runs twice: to hand the workflow a task to run as its child, and to read how that child ended.
"""

import uuid
from datetime import UTC, datetime
from typing import Any

from temporalio import activity
from temporalio.service import RPCError

from ...compiler.documents import document_of, parse_json
from ...compiler.tasks import compile_task
from ...runtime.summaries import summary_of
from ...runtime.telemetry import trace_id
from ...runtime.temporal import RPC_TIMEOUT
from ...schemas.contracts import TaskStart
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.order import Order
from ...schemas.plan import ToolName
from ...schemas.simulation import Result
from ...schemas.tools import ToolSpec
from ...schemas.values import Value
from ..calls import name_of
from ..simulation.laboratory import AdapterListing
from ..tasks.orders import accepted
from ..tools.toolbox import ToolError
from .errors import AttemptError, MustSimulateError, StopError, UnfitError
from .scene import Done, Work

PROVIDER = "simulation"


def simulation_tools(listing: AdapterListing) -> list[ToolSpec]:
    return [
        ToolSpec(
            provider=PROVIDER,
            name=adapter.domain.lower(),
            description=f"{adapter.description} Gives a status and outputs: {', '.join(adapter.outputs)}.".strip(),
            parameters=adapter.input_schema,
            # The task itself keeps an adapter that acts on the world from running twice.
            repeatable=True,
        )
        for adapter in sorted(listing.adapters, key=lambda adapter: adapter.domain)
    ]


async def simulate(work: Work) -> Done:
    fixed = work.scene.task.request
    request = (await (work.load() if fixed else work.load("json", "any"))).data
    try:
        request = _with_inputs(fixed, request) if fixed else request
        ending = await _ending(work, request, name_of(work.scene.run.key, *work.place, work.attempt.number))
    except RefusedError as error:
        raise AttemptError(f"its input is not a task that can be run: {error}") from None
    status, error = ending["status"].lower(), None
    if status != "completed":
        why = f"its simulation ended as {ending['status']}: {ending['reason']}"
        error = StopError(why, "blocked") if status == "blocked" else AttemptError(why, final=True)
    return Done(await work.scene.values.save(Value("json", ending)), status, unless_routed=error)


def _with_inputs(request: dict[str, Any], given: Any) -> dict[str, Any]:
    if given is None or isinstance(given, str):
        given = parse_json(given, "the input") if given and given.strip() else {}
    if not isinstance(given, dict):
        raise RefusedError('the input of a simulation task is a JSON object that overrides its "inputs"')
    return {**request, "inputs": {**request.get("inputs", {}), **given}}


async def call_simulation(work: Work, tool: ToolName, inputs: Any, key: str) -> Value | ToolError:
    request = {"objective": f"A call of {tool} in {work.attempt.task}", "domain": tool.name.upper(), "inputs": inputs}
    try:
        return Value("json", await _ending(work, request, name_of(key, work.attempt.number)))
    except RefusedError as error:
        return ToolError(str(error))


async def _ending(work: Work, request: Any, key: str) -> dict[str, Any]:
    values = work.scene.values
    if work.attempt.child is None:
        order = await _order(work, request, key)
        start = TaskStart(
            name=order.request.domain, order=await values.save_record(order), store=values.store.id, key=key
        )
        raise MustSimulateError(start)
    try:
        summary = summary_of(
            await activity.client().get_workflow_handle(work.attempt.child).describe(rpc_timeout=RPC_TIMEOUT)
        )
    except RPCError as error:
        raise UnfitError(f"cannot read how the task {work.attempt.child} ended: {error}") from None
    progress = summary.simulation
    results, notes, warnings = [], [], []
    if progress:
        work.seconds += progress.seconds
        results = [await values.load_record(Result, each) for each in progress.results]
        notes = [] if progress.reported is None else list(results[progress.reported].notes)
        warnings = (await values.load_record(Order, progress.order)).warnings
    for text in (*warnings, *notes):
        work.warn(f'the simulation of "{work.attempt.task}": {text}')
    return {
        "status": summary.status.value,
        "outputs": (await values.load(summary.output)).data if summary.output else {},
        "reason": summary.failure.message if summary.failure else progress.timeline[-1].reason if progress else "",
        "notes": notes,
        "warnings": warnings,
        "result_references": [result.id for result in results],
    }


async def _order(work: Work, data: Any, key: str) -> Order:
    try:
        compiled = compile_task(document_of(data, "request"))
        request = compiled.require()
    except InvalidChainError as error:
        raise RefusedError("; ".join(each.message for each in error.findings if each.severity == "error")) from None
    task_id = str(uuid.UUID(key, version=4))
    draft = Order(
        request=request,
        caller=work.scene.pinned.pin.caller,
        task_id=task_id,
        trace_id=trace_id(),
        created_at=datetime.now(UTC),
        format_warnings=tuple(each.message for each in compiled.findings),
    )
    order = await accepted(work.scene.services.laboratory, draft)
    if work.time_left is None or work.time_left * 1000 >= order.runtime_ms:
        return order
    # The chain's timeout is working time too, so it can only shorten the task's budget.
    budget = request.resource_budget.model_copy(update={"max_runtime_ms": max(round(work.time_left * 1000), 50)})
    return order.model_copy(update={"request": order.request.model_copy(update={"resource_budget": budget})})
