import pytest

from support.own_app import App


@pytest.fixture
async def idle_app(project, temporal):
    app = App(project, temporal.address)
    async with app.stack:
        await app.connect()
        yield app
        (project.root / "go").touch()


@pytest.fixture
async def app(idle_app):
    await idle_app.work()
    return idle_app
