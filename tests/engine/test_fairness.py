"""An ordinary activity gets its turn on a worker that always has a local one waiting."""

import asyncio
import time
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from chainwright.activities.fairness import FairnessInterceptor
from support.project import until

RUNS, MOST_STEPS = 30, 1_500
TIMEOUT = timedelta(minutes=2)


@workflow.defn
class LocalSteps:
    @workflow.run
    async def run(self) -> None:
        while await workflow.execute_local_activity("step", start_to_close_timeout=TIMEOUT):
            pass


@workflow.defn
class OneCall:
    @workflow.run
    async def run(self) -> int:
        return await workflow.execute_activity("call", start_to_close_timeout=TIMEOUT)


async def test_an_ordinary_activity_starts_before_the_local_ones_run_out(temporal):
    client, queue, steps, calls = await Client.connect(temporal.address), uuid.uuid4().hex, [], []

    @activity.defn
    async def step() -> bool:
        time.sleep(0.005)  # Work on the event loop is what makes the activities queue.
        steps.append(activity.info().workflow_id)
        return not calls and len(steps) < MOST_STEPS

    @activity.defn
    async def call() -> int:
        calls.append(len(steps))
        return len(steps)

    async with Worker(
        client,
        task_queue=queue,
        workflows=[LocalSteps, OneCall],
        activities=[step, call],
        interceptors=[FairnessInterceptor()],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        starts = (client.start_workflow(LocalSteps.run, id=f"{queue}-{n}", task_queue=queue) for n in range(RUNS))
        runs = await asyncio.gather(*starts)
        await until(lambda: len(set(steps)) >= RUNS // 2, "the local activities")
        steps_before_call = await client.execute_workflow(OneCall.run, id=queue, task_queue=queue)
        await asyncio.gather(*(run.result() for run in runs))

    assert steps_before_call < MOST_STEPS
