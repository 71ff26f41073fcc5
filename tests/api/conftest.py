import pytest

from support.api import serving


@pytest.fixture
async def idle_api(project):
    """The API of a project that has no worker."""
    async with serving(project) as api:
        yield api


@pytest.fixture
async def api(idle_api):
    await idle_api.project.work()
    return idle_api
