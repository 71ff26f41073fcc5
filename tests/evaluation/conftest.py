import pytest

from support.command import Command


@pytest.fixture
async def cli(project):
    await project.work()
    return Command(project.root)
