import pytest

from support.api import serving


@pytest.fixture
async def idle_api(lab):
    """With no worker."""
    async with serving(lab) as api:
        yield api


@pytest.fixture
async def api(idle_api):
    await idle_api.lab.work()
    return idle_api
