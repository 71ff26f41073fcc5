"""The routes for simulation tasks."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Response

from ...compiler.simulation import CompiledSimulation, compile_simulation
from ...compiler.source.document import document_of
from ...schemas.errors import RefusedError
from ...schemas.evidence import Evidence
from ...schemas.record import RunRecord
from ..runs.start import CompiledDefinition
from .desk import Submitter
from .requests import IdempotencyKey, RunId
from .runs import STARTING, location

router = APIRouter(tags=["simulation tasks"])


@router.post("/tasks", status_code=201, responses=STARTING)
async def submit_task(
    desk: Submitter, body: Annotated[dict[str, Any], Body()], response: Response, key: IdempotencyKey = None
) -> RunRecord:
    """Submit a `uim-task/1.0` request. It is a run like any other, and the record has its envelope."""
    compiled = await asyncio.to_thread(_compile, body)
    run_id = await desk.submit(CompiledDefinition(compiled.require(), None), key)
    response.headers.update(location(run_id))
    record = desk.shown(await desk.status(run_id))
    return record.model_copy(update={"warnings": (*(each.message for each in compiled.findings), *record.warnings)})


def _compile(body: dict[str, Any]) -> CompiledSimulation:
    # Never by detecting its format, which would take a chain for what it is.
    return compile_simulation(document_of(body, "the request"))


@router.get("/tasks/{run_id}")
async def read_envelope(desk: Submitter, run_id: RunId) -> dict[str, Any]:
    """The task's envelope, at any status."""
    if (envelope := desk.shown(await desk.status(run_id)).envelope) is None:
        raise HTTPException(404, f'the run "{run_id}" is not a simulation task')
    return envelope


@router.get("/tasks/{run_id}/evidence")
async def read_evidence(desk: Submitter, run_id: RunId) -> Evidence:
    """The rounds, checks and approvals so far. For a chain, those of the last task that it ran."""
    try:
        return desk.office.redact.evidence(await desk.evidence(run_id))
    except RefusedError:
        raise HTTPException(404, f'the run "{run_id}" is not a simulation task, and has run none') from None
