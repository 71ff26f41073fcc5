"""Builders for chains that sleep or wait, and a way to wait until their runs do."""

from chainwright.schemas import Status
from support.project import until


def steps(*tasks):
    return {"id": "waits", "tasks": list(tasks)}


def wait(name="wait", **fields):
    return {"id": name, "wait": {"event": "paid", **fields}}


async def waiting(project, run, task=None):
    """Return the run's record once it, or a child workflow, waits in this task or in any."""

    async def found():
        record = await project.client.status(run)
        assert not record.status.finished, record.error or record.output
        return record.status is Status.WAITING and task in (None, *(each.task for each in record.waits)) and record

    return await until(found, "a wait")
