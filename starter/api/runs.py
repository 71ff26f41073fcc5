"""The routes that start, read, follow and cancel runs."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ...schemas import limits
from ...schemas.errors import ChainwrightError
from ...schemas.plan import Plan
from ...schemas.record import RunListing, RunRecord, Status
from ..runs.start import CompiledDefinition
from .desk import Submitter
from .problems import documented, explain
from .requests import Execute, IdempotencyKey, RunId, Start

router = APIRouter(tags=["runs"])

STARTING = documented(400, 409, 413, 415)


def location(run_id: str) -> dict[str, str]:
    return {"Location": f"/runs/{quote(run_id, safe='')}"}


@router.post("/execute", responses=STARTING, response_model=dict[str, Any])
async def execute(desk: Submitter, body: Execute, key: IdempotencyKey = None) -> Response:
    """Run a workflow and wait for its result, as kerf does. That of a chain or a simulation task is in `output`."""
    prepared = await desk.workflow(body.workflow_name)
    is_kerf = isinstance(prepared.definition, Plan) and prepared.definition.origin == "kerf"
    run_id = await desk.submit(
        _unchecked(prepared) if is_kerf and not body.fallback_enabled else prepared, key, body.input_data
    )
    if (record := await desk.patiently(desk.result(run_id))) is None:
        raise HTTPException(503, f'the server is stopping, and the run "{run_id}" goes on', location(run_id))
    if record.status is Status.CANCELLED:
        raise HTTPException(409, f'the run "{run_id}" was cancelled', location(run_id))
    if record.status is Status.BLOCKED:
        raise HTTPException(422, f'the run "{run_id}" is BLOCKED: {record.error}', location(run_id))
    if record.status is not Status.COMPLETED:
        status = 500 if record.error_kind in ("internal", "store") else 422
        raise HTTPException(status, record.error, location(run_id))
    return JSONResponse(record.output if is_kerf else {"output": record.output}, headers=location(run_id))


def _unchecked(prepared: CompiledDefinition) -> CompiledDefinition:
    plan = prepared.definition
    assert isinstance(plan, Plan)
    tasks = tuple(
        task.model_copy(update={"extraction": task.extraction.model_copy(update={"json_schema": None})})
        for task in plan.tasks
    )
    return replace(prepared, definition=plan.model_copy(update={"tasks": tasks}))


@router.post("/runs", status_code=201, responses=STARTING)
async def start_run(desk: Submitter, body: Start, response: Response, key: IdempotencyKey = None) -> RunRecord:
    """Start one of the project's workflows, of any format, without waiting for it."""
    prepared = await desk.workflow(body.workflow)
    run_id = await desk.submit(
        prepared, key, body.input, input_type=body.input_type, variables=body.vars, budget=body.budget
    )
    response.headers.update(location(run_id))
    return desk.shown(await desk.status(run_id))


@router.get("/runs")
async def list_runs(desk: Submitter, limit: Annotated[int, Query(ge=1, le=1_000)] = 20) -> list[RunListing]:
    """The scope's unfinished runs, then those that ended most recently."""
    return await desk.runs(limit=limit)


@router.get("/runs/{run_id}")
async def read_run(
    desk: Submitter,
    run_id: RunId,
    wait: Annotated[
        float, Query(ge=0, le=limits.LONG_POLL_SECONDS, description="Wait this many seconds for it to end.")
    ] = 0,
) -> RunRecord:
    """The run's record. This needs no worker."""
    record = await desk.status(run_id)
    if wait and not record.status.finished:
        record = await desk.patiently(desk.result(run_id), wait) or await desk.status(run_id)
    return desk.shown(record)


async def _existing(desk: Submitter, run_id: RunId) -> str:
    """A stream's status is sent before its first event is made."""
    return (await desk.status(run_id)).id


@router.get("/runs/{run_id}/events", response_class=EventSourceResponse)
async def follow_run(desk: Submitter, found: Annotated[str, Depends(_existing)]) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events until the run ends: `step` for each step, and `run` for the rest of the record."""
    records, sent = desk.watch(found), 0
    try:
        while record := await desk.patiently(anext(records)):
            record = desk.shown(record)
            for step in record.steps[sent:]:
                yield ServerSentEvent(event="step", raw_data=step.model_dump_json())
            sent = len(record.steps)
            yield ServerSentEvent(event="run", raw_data=record.model_dump_json(exclude={"steps", "prints"}))
            if record.status.finished:
                return
    except (ChainwrightError, HTTPException) as error:
        yield ServerSentEvent(event="error", data={"detail": desk.office.redact(explain(error).detail)})


@router.post("/runs/{run_id}/cancel", status_code=202, responses=documented(409))
async def cancel_run(desk: Submitter, run_id: RunId) -> RunRecord:
    """Ask the run to stop, and to kill its call in flight. It is `CANCELLED` once a worker has done so."""
    await desk.cancel(run_id)
    record = await desk.status(run_id)
    if record.status.finished and record.status is not Status.CANCELLED:
        raise HTTPException(409, f'the run "{run_id}" had already ended as {record.status}')
    return desk.shown(record)
