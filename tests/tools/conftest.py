import textwrap

import pytest
import pytest_asyncio

from chainwright.activities.tools.registry import ToolRegistry
from chainwright.runtime.project import Project


class ToolHarness:
    """A project folder with a tool registry, for calling tools without a worker."""

    def __init__(self, root):
        self.root = root
        self.registry = ToolRegistry(Project(root))

    def write(self, name, source):
        file = self.root / "tools" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).lstrip("\n").encode())

    def write_tool(self, provider, expression, top=""):
        """Write a provider whose one tool, `run`, returns the expression."""
        self.write(
            f"{provider}.py",
            f"{top}\ndef register(manager):\n  manager.register_tool('run', lambda input, args: {expression})",
        )

    async def call(self, name, value=None, args=None, key="key", policy=None):
        provider, _, tool = name.partition(".")
        async with self.registry.reserve(provider) as session:
            return await session.call(tool or "run", value, args or {}, key=key, policy=policy or {})

    async def data(self, *arguments, **options):
        return (await self.call(*arguments, **options)).data


@pytest.fixture
async def harness(tmp_path):
    harness = ToolHarness(tmp_path / "my prøject")
    yield harness
    await harness.registry.aclose()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tmp_path_factory):
    """A harness whose warm process serves a whole module. `py.eval` and `py.exec` run their input as code."""
    harness = ToolHarness(tmp_path_factory.mktemp("shared") / "my prøject")
    harness.write(
        "py.py",
        """
        import os, sys
        from chainwright.starter import NoAnswerError, current_call
        def register(manager):
            manager.register_tool("eval", lambda input, args: eval(input, globals() | {"args": args}))
            manager.register_tool("exec", lambda input, args: exec(input, globals() | {"args": args}))
            manager.register_tool("echo", lambda input, args: (input, args))
        """,
    )
    yield harness
    await harness.registry.aclose()
