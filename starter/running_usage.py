"""Counting what a run's children have used while they are still running."""

import asyncio

from temporalio.client import WorkflowExecutionDescription

from ..schemas.budget import Usage
from ..schemas.errors import RunNotFoundError
from ..schemas.record import RunRecord
from .runs.reader import RunReader
from .runs.record import RecordBuilder
from .runs.snapshot import take_snapshot


async def with_running_children(lookout: RunReader, record: RunRecord) -> RunRecord:
    """Return the record with the usage of its running children, at any depth. It has that of the others already."""
    if record.status.finished:
        return record
    usage, level = record.usage, _children(await lookout.describe(record.id))
    while level:
        found = await asyncio.gather(*(_unreported(lookout, run_id) for run_id in level))
        usage = sum((used for used, _ in found), usage)
        level = [run_id for _, children in found for run_id in children]
    return record.model_copy(update={"usage": usage})


async def _unreported(lookout: RunReader, run_id: str) -> tuple[Usage, list[str]]:
    """Return the usage that a child's parent has yet to count, and the child's own running children."""
    try:
        description = await lookout.describe(run_id)
    except RunNotFoundError:
        return Usage(), []
    sighting = await take_snapshot(await lookout.link.client(), description, description.raw_description)
    summary = sighting.summary
    # A resumed child that has not begun has used nothing new, and a simulation calls no model or tool.
    if summary.resume or summary.simulation:
        return Usage(), []
    record = await RecordBuilder().record(lookout.values, sighting, None, None)
    return record.usage - summary.reported, _children(description)


def _children(description: WorkflowExecutionDescription) -> list[str]:
    return [child.workflow_id for child in description.raw_description.pending_children if child.run_id]
