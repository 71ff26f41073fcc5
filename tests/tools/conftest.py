import textwrap

import pytest

from chainwright.activities.tools.registry import ToolRegistry
from chainwright.runtime.project import Project


class Bench:
    """A project with a toolbox."""

    def __init__(self, root):
        self.root = root
        self.toolbox = ToolRegistry(Project(root))

    def write(self, name, source):
        file = self.root / "tools" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).lstrip("\n").encode())

    def write_tool(self, provider, expression, top=""):
        self.write(
            f"{provider}.py",
            f"{top}\ndef register(manager):\n  manager.register_tool('run', lambda input, args: {expression})",
        )

    async def call(self, name, given=None, args=None, key="key", policy=None):
        provider, _, tool = name.partition(".")
        async with self.toolbox.reserve(provider) as session:
            return await session.call(tool or "run", given, args or {}, key=key, policy=policy or {})

    async def data(self, *arguments, **options):
        return (await self.call(*arguments, **options)).data


@pytest.fixture
async def bench(tmp_path):
    bench = Bench(tmp_path / "my prøject")
    yield bench
    await bench.toolbox.aclose()
