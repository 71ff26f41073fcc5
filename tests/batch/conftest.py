import signal

import pytest

from support.command import Command


@pytest.fixture
async def cli(lab):
    await lab.work()
    return Command(lab.root)


@pytest.fixture
def _interruptible():
    """A test run in a shell's background ignores SIGINT, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
