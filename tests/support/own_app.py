"""A user's program with the plugin, in the test's own process."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from chainwright.starter import ChainwrightPlugin
from support import own_worker


class App:
    """A user's program, whose worker has the plugin."""

    def __init__(self, project, address):
        self.project, self.address, self.queue = project, address, f"{project.queue}-own"
        self.stack = AsyncExitStack()
        own_worker.calls.clear()
        own_worker.resumed.clear()

    async def connect(self, tools=(own_worker.ship, own_worker.whoami), allow_unencrypted=False, **options):
        plugin = ChainwrightPlugin(self.project.root, tools=tools, allow_unencrypted=allow_unencrypted)
        self.client = await Client.connect(self.address, plugins=[plugin], **options)

    def worker(self, **options):
        defaults = {
            "task_queue": self.queue,
            "build_id": "test",
            "workflows": own_worker.WORKFLOWS,
            "activities": [own_worker.ship, own_worker.whoami, own_worker.own],
            "activity_executor": self.stack.enter_context(ThreadPoolExecutor(100)),
            "max_heartbeat_throttle_interval": timedelta(milliseconds=100),
            "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
        }
        return Worker(self.client, **defaults | options)

    async def work(self, **options):
        await self.stack.enter_async_context(self.worker(**options))

    def chain(self, *tasks, **fields):
        self.project.write("workflows/flow.json", {"id": "flow", "tasks": list(tasks), **fields})

    async def start(self, workflow, *arguments):
        return await self.client.start_workflow(workflow, args=arguments, id=uuid.uuid4().hex, task_queue=self.queue)

    async def call(self, given="", **arguments):
        """Start a workflow that runs the chain `flow`."""
        return await self.start("Caller", {"chain": "flow", "input": given, **arguments})

    async def run(self, given="", **arguments):
        return await (await self.call(given, **arguments)).result()
