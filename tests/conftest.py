"""Fixtures for all tests. Most use `project`: a real Temporal server and worker, with a scripted model."""

import gc
import os
import signal
import tempfile
from contextlib import closing

import pytest

from chainwright.runtime import secrets
from chainwright.runtime.processes import pool
from chainwright.runtime.processes.pool import start_child
from support.fork_server import SHARED_FOLDER_VARIABLE, ForkServer
from support.forked_children import ForkedChildren
from support.model_server import ModelServer
from support.project import ProjectHarness
from support.renderer import SharedRenderer
from support.temporal_server import TemporalServer

# Each test creates a store and syncs it, which is slow on a disk. A killed process loses the same in memory.
_MEMORY_FOLDER = "/dev/shm"
_CLEARED_VARIABLES = (
    "CHAINWRIGHT_",
    "TEMPORAL_",
    "OTEL_",
    "OPENAI_",
    "OLLAMA_",
    "VLLM_",
    "ANTHROPIC_",
    "GEMINI_",
    "GOOGLE_",
    "AWS_",
    "AZURE_",
    "OPENROUTER_",
)


def pytest_configure(config):
    # xdist's processes inherit the variable.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="forks-")
        config.add_cleanup(folder.cleanup)
        os.environ[SHARED_FOLDER_VARIABLE] = folder.name
    if "TMPDIR" not in os.environ and _can_hold_test_files(_MEMORY_FOLDER):
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _MEMORY_FOLDER)
    # OpenBLAS's threads would spin on the cores that the other test processes need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting tests makes almost no garbage, and searching for it is slow with this many objects.
    gc.disable()


def _can_hold_test_files(folder):
    """Return whether the folder has room, and lets programs run. In a container it often has neither."""
    if not os.access(folder, os.W_OK):
        return False
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize > 4 * 2**30 and not status.f_flag & os.ST_NOEXEC


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def pytest_sessionfinish():
    # pytest and Python search for garbage several times as they exit.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test may reach the developer's cluster, model or collector."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.startswith(_CLEARED_VARIABLES) and name != "CHAINWRIGHT_TEMPORAL_BINARY":
                patch.delenv(name)
        patch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path_factory.mktemp("profile") / "none.toml"))
        # The tests' servers count as clusters, where a killed worker would go unnoticed for longer.
        patch.setenv("CHAINWRIGHT_HEARTBEAT_TIMEOUT_SECONDS", "3")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A test run in a shell's background ignores SIGINT, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _own_secrets(monkeypatch):
    """A process never forgets a declared secret, and one test's secret could be an ordinary word in another."""
    monkeypatch.setattr(secrets, "declared_secrets", set(secrets.declared_secrets))


@pytest.fixture(scope="session", autouse=True)
def _forked_children(_own_environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "start_child", ForkedChildren().start_child)
        yield


@pytest.fixture
def real_children(monkeypatch):
    """Process pools start new interpreters, as they do outside the tests."""
    monkeypatch.setattr(pool, "start_child", start_child)


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    with TemporalServer(tmp_path_factory.mktemp("temporal"), disposable=True) as server:
        yield server


@pytest.fixture(scope="session")
def shared_renderer():
    with closing(SharedRenderer()) as renderer:
        yield renderer


@pytest.fixture(scope="session")
def forks():
    return ForkServer(shared=True)


@pytest.fixture
async def project(temporal, shared_renderer, forks, tmp_path, monkeypatch):
    """A project on the shared server, with a scripted model."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    with ModelServer() as model:
        async with ProjectHarness(tmp_path / "project", model, renderer=shared_renderer, forks=forks) as project:
            yield project


@pytest.fixture
def own_temporal(tmp_path):
    """A server that the test may kill."""
    with TemporalServer(tmp_path / "temporal", long_retention=False) as server:
        yield server


@pytest.fixture
async def project_on_own_server(own_temporal, shared_renderer, forks, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", own_temporal.address)
    with ModelServer() as model:
        async with ProjectHarness(tmp_path / "project", model, renderer=shared_renderer, forks=forks) as project:
            yield project
