import pytest

from support.command import Command


@pytest.fixture
async def cli(lab):
    await lab.work()
    return Command(lab.root)
