"""A project with a scripted model that runs on its own embedded server."""

import asyncio
from contextlib import asynccontextmanager

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.temporal.client import TemporalTarget, connect
from chainwright.starter.embedded import EmbeddedServer
from support.model_server import ModelServer
from support.project import ProjectHarness


class EmbeddedHarness(ProjectHarness):
    def __init__(self, root, model):
        super().__init__(root, model)
        self.embedded = EmbeddedServer(Project(root), Settings())

    async def work(self):
        """Do nothing, since the client starts the worker."""

    async def temporal(self):
        return await connect(TemporalTarget(self.embedded.status().endpoint.address), project=Project(self.root))


@asynccontextmanager
async def embedded_project(root):
    with ModelServer() as model:
        project = EmbeddedHarness(root, model)
        try:
            yield project
        finally:
            await asyncio.to_thread(project.embedded.stop, 0)
