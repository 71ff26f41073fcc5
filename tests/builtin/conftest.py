import os
from contextlib import asynccontextmanager

import pytest

from chainwright.activities.tools.builtin import file_child, provider
from chainwright.activities.tools.builtin.provider import BuiltInTools
from chainwright.activities.tools.errors import ToolError
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.store import Store


class Workspace:
    """A project folder with the built-in tools. Every host name resolves to this machine."""

    def __init__(self, root):
        self.root = root
        root.mkdir()
        self.environ = {"PATH": os.environ["PATH"]}
        self.looked_up = []
        self.dns_answers = []
        self.tools = self.start()

    def start(self):
        settings = Settings(store="data/kept", openapi={"crm": {"spec": "apis/crm.yaml"}})
        project = Project(self.root)
        return BuiltInTools(project, settings, self.environ, Store.of(project, settings), resolver=self._resolve)

    async def _resolve(self, host):
        self.looked_up.append(host)
        return self.dns_answers.pop(0) if self.dns_answers else ["127.0.0.1"]

    def write(self, name, content="text\n"):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    async def call(self, name, given=None, fixed=None, /, *, keys=None, run="run", **arguments):
        provider, _, tool = name.partition(".")
        async with self.tools.reserve(provider) as session:
            given = arguments if given is None else given
            return (await session.call(tool, given, fixed or {}, key="key", policy=keys or {}, run=run)).data

    async def error(self, *arguments, **options):
        with pytest.raises(ToolError) as caught:
            await self.call(*arguments, **options)
        return str(caught.value)


class InProcessPool:
    """Runs the file tools' request handler in the test's process. Starting a child costs far more than most tests."""

    def __init__(self, entry, *arguments, memory_limit):
        self._handle = file_child.serve(*arguments)

    @asynccontextmanager
    async def reserve(self):
        yield self

    async def request(self, request):
        return self._handle(request)

    async def aclose(self):
        pass


@pytest.fixture
def child_processes():
    """Request this to run the file tools in real child processes."""


@pytest.fixture(autouse=True)
def file_tool_pool(monkeypatch, request):
    if "child_processes" not in request.fixturenames:
        monkeypatch.setattr(provider, "ProcessPool", InProcessPool)


@pytest.fixture
async def workspace(tmp_path):
    workspace = Workspace(tmp_path / "my prøject")
    yield workspace
    await workspace.tools.aclose()
