"""An id has one run, also after Temporal has forgotten it. Deleting the workflow stands in for the retention."""

import time

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from chainwright.runtime.store import Store
from chainwright.runtime.store.metadata import is_run_id_used, record_run_id
from chainwright.runtime.temporal.client import namespace_id
from chainwright.schemas import RefusedError, RunNotFoundError
from chainwright.starter.gc.collect import collect_garbage
from support.api import serving
from support.builders import chain, probe
from support.project import until
from support.simulations import add_rig, request
from support.stored import delete_stored, set_modified, stored_files

DAY = 86_400
PAY = chain(probe())


async def forget(project, *runs):
    temporal = await project.temporal()
    for run in runs:
        deletion = DeleteWorkflowExecutionRequest(
            namespace="default", workflow_execution=WorkflowExecution(workflow_id=run)
        )
        await temporal.workflow_service.delete_workflow_execution(deletion)

    async def gone():
        for run in runs:
            try:
                await project.client.status(run)
                return False
            except RunNotFoundError:
                pass
        return not {each.id async for each in temporal.list_workflows(f"TaskQueue = '{project.queue}'")} & set(runs)

    await until(gone, "the deletion")


def backdate(project, days):
    set_modified(project.store, "ids/*", time.time() - days * DAY)


@pytest.mark.long
async def test_the_id_of_a_forgotten_chain_or_simulation_task_is_refused(backend, project):
    add_rig(project, "")
    starts = {f"{project.queue}-pay": (PAY, "hello"), f"{project.queue}-task": (request(), "")}
    for run, (definition, given) in starts.items():
        assert (await project.run(definition, given, id=run)).status == "COMPLETED"
    made = project.calls
    await forget(project, *starts)

    for run, (definition, given) in starts.items():
        with pytest.raises(RefusedError, match="has had its run, which Temporal no longer has"):
            await project.start(definition, given, id=run)
    assert project.calls == made


@pytest.mark.long
async def test_the_idempotency_key_of_a_forgotten_run_is_a_conflict(project):
    project.write("workflows/pay.json", PAY)
    await project.work()
    key = {"Idempotency-Key": project.queue}
    async with serving(project) as api:
        await api.result(run := await api.start("pay", key))
        await forget(project, run)

        assert "no longer kept" in await api.post("/runs", {"workflow": "pay"}, key, 409)
    assert len(project.calls) == 1


@pytest.mark.long
async def test_an_id_whose_run_no_worker_started_can_still_have_its_run(project):
    await forget(project, await project.client.start(PAY, "hello", id=project.queue))

    assert (await project.run(PAY, id=project.queue)).status == "COMPLETED"
    assert len(project.calls) == 1


@pytest.mark.long
async def test_gc_frees_a_forgotten_id_only_once_it_has_missed_the_run_for_the_given_age(project, open_store):
    async def gc(**options):
        await collect_garbage(open_store(), await project.temporal(), project.queue, 30 * DAY, **options)

    await forget(project, (await project.run(PAY, id=project.queue)).id)
    # It may have waited for most of that time, and ended only yesterday.
    for days in (90, 29):
        backdate(project, days)
        await gc()
        with pytest.raises(RefusedError, match="has had its run"):
            await project.start(PAY, id=project.queue)
    backdate(project, 31)
    await gc()

    assert (await project.run(PAY, id=project.queue)).status == "COMPLETED"
    assert len(project.calls) == 2


@pytest.mark.long
async def test_the_id_of_a_run_that_gc_deletes_is_free(project, open_store):
    await project.run(PAY, id=project.queue)

    async def deleted():
        return (await collect_garbage(open_store(), await project.temporal(), project.queue, 0)).runs

    await until(deleted, "the run's deletion")

    assert (await project.run(PAY, id=project.queue)).status == "COMPLETED"
    assert len(project.calls) == 2


async def test_projects_that_share_a_store_but_no_namespace_have_their_own_ids(open_store):
    await record_run_id(open_store(), "one", "order-17")

    assert [await is_run_id_used(open_store(), [each], "order-17") for each in ("one", "other")] == [True, False]


async def test_the_ids_of_runs_from_before_ids_were_recorded_are_added_by_the_next_worker(project):
    run = (await project.run(PAY)).id
    temporal = await project.temporal()

    async def is_listed():
        return [each async for each in temporal.list_workflows(f"WorkflowId = '{run}'")]

    await until(is_listed)
    await until(lambda: stored_files(project.store, "ids-listed/*"))
    delete_stored(project.store, "ids*")

    await project.work()

    await until(lambda: stored_files(project.store, "ids-listed/*"))
    assert await is_run_id_used(Store(project.store), [await namespace_id(temporal)], run)
