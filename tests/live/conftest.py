import pytest
from live.real_model import SERVERS, serve, set_up


@pytest.fixture(scope="session", params=SERVERS)
def real_model(request):
    """A running server, with `.server`, `.base_url` and `.model`."""
    set_up()
    with serve(request.param) as model:
        yield model


def pytest_collection_modifyitems(items):
    # The first test would otherwise spend its time limit on the downloads.
    for item in items:
        if "real_model" in item.fixturenames and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(300, func_only=True))
