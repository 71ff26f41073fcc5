"""Another user of the machine, who has only the ports of a server that a test has started.

It reads one request a line, `[METHOD, ARGUMENT...]`, and prints each result as a line of JSON.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401 - the other user may not be able to import these two later
import encodings.idna  # noqa: F401
import http.client
import json
import os
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.query.v1 import WorkflowQuery
from temporalio.api.workflowservice.v1 import QueryWorkflowRequest
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

NOBODY = 65534


@workflow.defn
class CallActivity:
    @workflow.run
    async def run(self, queue: str, name: str, given: RawValue) -> str:
        once = {"start_to_close_timeout": timedelta(seconds=60), "retry_policy": RetryPolicy(maximum_attempts=1)}
        try:
            await workflow.execute_activity(name, given, task_queue=queue, result_type=RawValue, **once)
        except ActivityError as error:
            return error.cause.type
        return "it ran"


class Stranger:
    def __init__(self, client, queue):
        self.client, self.queue = client, queue

    async def read_file(self, path):
        try:
            return Path(path).read_text()
        except PermissionError:
            return None

    async def http(self, url, body=None):
        parts = urlsplit(url)
        with closing(http.client.HTTPConnection(parts.netloc)) as connection:
            method, headers = "GET" if body is None else "POST", {"Content-Type": "application/json"}
            connection.request(method, parts.path, (body is not None and json.dumps(body)) or None, headers)
            return connection.getresponse().status

    async def everything(self):
        """Return all that Temporal tells about its runs and schedules, as text."""
        messages = []
        async for run in self.client.list_workflows():
            handle = self.client.get_workflow_handle(run.id, run_id=run.run_id)
            messages += [run.raw_info, (await handle.describe()).raw_description]
            messages += (await handle.fetch_history()).events
            for query in ("__temporal_workflow_metadata", "__stack_trace") if run.close_time is None else ():
                request = QueryWorkflowRequest(
                    namespace="default",
                    execution=WorkflowExecution(workflow_id=run.id),
                    query=WorkflowQuery(query_type=query),
                )
                messages.append(await self.client.workflow_service.query_workflow(request))
        async for listed in await self.client.list_schedules():
            messages += [
                listed.raw_entry,
                (await self.client.get_schedule_handle(listed.id).describe()).raw_description,
            ]
        return b"".join(each.SerializeToString() for each in messages).decode("latin-1")

    async def start(self, run, given, options=None):
        await self.client.start_workflow(
            "ChainWorkflow", await self._payload(given), id=run, task_queue=self.queue, **options or {}
        )

    async def schedule(self, name, given):
        action = ScheduleActionStartWorkflow(
            "ChainWorkflow", await self._payload(given), id=name, task_queue=self.queue
        )
        handle = await self.client.create_schedule(name, Schedule(action, ScheduleSpec()), trigger_immediately=True)
        while not (started := (await handle.describe()).info.recent_actions):
            await asyncio.sleep(0.05)
        return started[0].action.workflow_id

    async def signal(self, run, name, given):
        await self.client.get_workflow_handle(run).signal(name, await self._payload(given))

    async def complete_activity(self, run, given):
        """Report a result for the run's next activity that a worker has started."""
        handle = self.client.get_workflow_handle(run)
        while not (pending := (await handle.describe()).raw_description.pending_activities):
            await asyncio.sleep(0.05)
        activity = self.client.get_async_activity_handle(
            workflow_id=run, run_id=None, activity_id=pending[0].activity_id
        )
        await activity.complete(await self._payload(given))

    async def call_activity(self, name, given):
        runner = UnsandboxedWorkflowRunner()
        async with Worker(self.client, task_queue="stranger", workflows=[CallActivity], workflow_runner=runner):
            arguments = [self.queue, name, await self._payload(given)]
            return await self.client.execute_workflow(CallActivity, args=arguments, id="caller", task_queue="stranger")

    async def _payload(self, given):
        """Return JSON as it is. For `[RUN, EVENT, FIELD]`, copy that payload from the first such event of the run."""
        if not isinstance(given, list):
            return given
        run, kind, field = given
        events = (await self.client.get_workflow_handle(run).fetch_history()).events
        event = next(each for each in events if each.HasField(f"{kind}_event_attributes"))
        return RawValue(getattr(getattr(event, f"{kind}_event_attributes"), field).payloads[0])


async def main(address, queue):
    # This user keeps the modules that are loaded by now, since the interpreter may be in root's home.
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    stranger = Stranger(await Client.connect(address), queue)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(await getattr(stranger, method)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
