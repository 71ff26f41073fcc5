"""An id has one run, also after Temporal has forgotten it. Deleting the workflow stands in for the retention."""

import os
import shutil
import time

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from chainwright.runtime.run_ids import is_used, remember_id
from chainwright.runtime.store import Store
from chainwright.runtime.tenants import namespace_id
from chainwright.schemas import RefusedError, RunNotFoundError
from chainwright.starter.cleaning.sweep import collect
from support.api import serving
from support.lab import chain, probe, until
from support.tasks import add_rig, request

DAY = 86_400
PAY = chain(probe())


async def forget(lab, *runs):
    temporal = await lab.temporal()
    for run in runs:
        deletion = DeleteWorkflowExecutionRequest(
            namespace="default", workflow_execution=WorkflowExecution(workflow_id=run)
        )
        await temporal.workflow_service.delete_workflow_execution(deletion)

    async def gone():
        for run in runs:
            try:
                await lab.client.status(run)
                return False
            except RunNotFoundError:
                pass
        return not {each.id async for each in temporal.list_workflows(f"TaskQueue = '{lab.queue}'")} & set(runs)

    await until(gone, "the deletion")


def backdate(lab, days):
    for file in (lab.store / "ids").rglob("*"):
        os.utime(file, (time.time() - days * DAY,) * 2)


@pytest.mark.long
async def test_the_id_of_a_forgotten_chain_or_simulation_task_is_refused(either, lab):
    add_rig(lab, "")
    starts = {f"{lab.queue}-pay": (PAY, "hello"), f"{lab.queue}-task": (request(), "")}
    for run, (definition, given) in starts.items():
        assert (await lab.run(definition, given, id=run)).status == "COMPLETED"
    made = lab.calls
    await forget(lab, *starts)

    for run, (definition, given) in starts.items():
        with pytest.raises(RefusedError, match="has had its run, which Temporal no longer has"):
            await lab.start(definition, given, id=run)
    assert lab.calls == made


@pytest.mark.long
async def test_the_idempotency_key_of_a_forgotten_run_is_a_conflict(lab):
    lab.write("workflows/pay.json", PAY)
    await lab.work()
    key = {"Idempotency-Key": lab.queue}
    async with serving(lab) as api:
        await api.result(run := await api.start("pay", key))
        await forget(lab, run)

        assert "no longer kept" in await api.post("/runs", {"workflow": "pay"}, key, 409)
    assert len(lab.calls) == 1


@pytest.mark.long
async def test_an_id_whose_run_no_worker_began_can_still_have_its_run(lab):
    await forget(lab, await lab.client.start(PAY, "hello", id=lab.queue))

    assert (await lab.run(PAY, id=lab.queue)).status == "COMPLETED"
    assert len(lab.calls) == 1


@pytest.mark.long
async def test_gc_frees_a_forgotten_id_only_once_it_has_missed_the_run_for_the_given_age(lab, open_store):
    async def gc(**options):
        await collect(open_store(), await lab.temporal(), lab.queue, 30 * DAY, **options)

    await forget(lab, (await lab.run(PAY, id=lab.queue)).id)
    # It may have waited for most of that time, and ended only yesterday.
    for days in (90, 29):
        backdate(lab, days)
        await gc()
        with pytest.raises(RefusedError, match="has had its run"):
            await lab.start(PAY, id=lab.queue)
    backdate(lab, 31)
    await gc()

    assert (await lab.run(PAY, id=lab.queue)).status == "COMPLETED"
    assert len(lab.calls) == 2


@pytest.mark.long
async def test_the_id_of_a_run_that_gc_deletes_is_free(lab, open_store):
    await lab.run(PAY, id=lab.queue)

    async def deleted():
        return (await collect(open_store(), await lab.temporal(), lab.queue, 0)).runs

    await until(deleted, "the run's deletion")

    assert (await lab.run(PAY, id=lab.queue)).status == "COMPLETED"
    assert len(lab.calls) == 2


async def test_projects_that_share_a_store_but_no_namespace_have_their_own_ids(open_store):
    await remember_id(open_store(), "one", "order-17")

    assert [await is_used(open_store(), [each], "order-17") for each in ("one", "other")] == [True, False]


async def test_the_ids_of_runs_from_before_ids_were_recorded_are_added_by_the_next_worker(lab):
    run = (await lab.run(PAY)).id
    temporal = await lab.temporal()

    async def is_listed():
        return [each async for each in temporal.list_workflows(f"WorkflowId = '{run}'")]

    await until(is_listed)
    await until((lab.store / "ids-listed").exists)
    for folder in ("ids", "ids-listed"):
        shutil.rmtree(lab.store / folder)

    await lab.work()

    await until(lambda: list(lab.store.glob("ids-listed/[0-9a-f]*")))
    assert await is_used(Store(lab.store), [await namespace_id(temporal)], run)
