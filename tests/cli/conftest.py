import pytest

from support.builders import chain, task
from support.command import Command


@pytest.fixture
async def cli(project):
    """The command in a project on the shared server, with a worker. The chain `echo` returns its input."""
    project.write("workflows/echo.json", chain(task("echo")))
    await project.work()
    return Command(project.root)


@pytest.fixture
def alone(tmp_path):
    """The command in an empty folder, with no cluster."""
    folder = tmp_path / "my prøject 项目"
    folder.mkdir()
    return Command(folder)
