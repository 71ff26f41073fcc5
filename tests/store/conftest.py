import os

import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.store import Store
from support.bucket_front import BucketFront
from support.bucket_server import BucketServer, forget_aws


@pytest.fixture(autouse=True)
def _no_aws(monkeypatch):
    forget_aws(monkeypatch)


@pytest.fixture(scope="session")
def weed(tmp_path_factory):
    with BucketServer(tmp_path_factory.mktemp("weed")) as server:
        yield server


@pytest.fixture
def bucket(weed, monkeypatch):
    """A new store on the shared S3 server, selected through the environment. The value is a client for it."""
    for name, value in weed.environment().items():
        monkeypatch.setenv(name, value)
    return weed.objects(os.environ["CHAINWRIGHT_STORE"])


@pytest.fixture
def front(weed, bucket, monkeypatch):
    with BucketFront(weed.endpoint) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.endpoint)
        yield front


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.long)])
def backend(request):
    """Runs a test once with each backend."""
    if request.param == "bucket":
        request.getfixturevalue("bucket")
    return request.param


@pytest.fixture
def open_store(tmp_path):
    """A function that opens the store of `project` afresh, as another process would."""

    def open_store():
        (tmp_path / "project").mkdir(exist_ok=True)
        return Store.of(Project(tmp_path / "project"), Settings())

    return open_store
