import pytest

from support.command import Command
from support.lab import chain, task


@pytest.fixture
async def cli(lab):
    """The command in a project on the shared server, with a worker. The chain `echo` returns its input."""
    lab.write("workflows/echo.json", chain(task("echo")))
    await lab.work()
    return Command(lab.root)


@pytest.fixture
def alone(tmp_path):
    """The command in an empty folder, with no cluster."""
    folder = tmp_path / "my prøject 项目"
    folder.mkdir()
    return Command(folder)
