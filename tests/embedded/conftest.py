import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import EmbeddedServer

FAKE_WORKER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("fake_worker.py"))]
_ENSURE = """
import sys
from pathlib import Path
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import EmbeddedServer
embedded = EmbeddedServer(Project(Path(sys.argv[1])), Settings(), worker_command=sys.argv[2:])
print("imported", flush=True)
sys.stdin.readline()
print(embedded.ensure(fresh_worker=True).address)
"""


class EmbeddedProject(EmbeddedServer):
    """A project's embedded server, with an independent view of its processes from `psutil`."""

    def __init__(self, root, real_worker=False, **settings):
        root.mkdir(exist_ok=True)
        self.root = root
        self.state = root / ".chainwright"
        self.announced = []
        command = {} if real_worker else {"worker_command": FAKE_WORKER}
        super().__init__(Project(root), Settings(**settings), self.announced.append, **command)

    @property
    def ensure_command(self):
        """A command that prints a line, waits for one, calls `ensure` and prints the address."""
        return [sys.executable, "-P", "-c", _ENSURE, str(self.root), *FAKE_WORKER]

    def processes(self, marker=""):
        """Return the project's processes and supervisors, or only those that have `marker` as an argument."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                arguments = process.cmdline()
                if any(word.startswith(f"{self.state}/") for word in arguments) or self._works_here(process):
                    found += [process] if not marker or marker in arguments[:4] else []
        return found

    def _works_here(self, process):
        return process.pid != os.getpid() and Path(process.cwd().removesuffix(" (deleted)")).is_relative_to(self.root)

    def servers(self):
        return [process.pid for process in self.processes("start-dev")]

    def workers(self):
        return [process.pid for process in self.processes(FAKE_WORKER[-1])]

    def kill(self, *pids):
        """Kill the processes. All are suspended first, so that none can react to the death of another."""
        victims = [psutil.Process(pid) for pid in pids]
        for victim in victims:
            victim.suspend()
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        self.wait_for(lambda: not any(map(_is_running, victims)))

    def reboot(self):
        status = self.status()
        services = [status.server_pid, status.worker_pid, *status.draining_pids, *status.pages_pids]
        self.kill(*filter(None, [*status.supervisor_pids, *services]))

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.02)
        return result


def _is_running(process):
    try:
        # The first thread of a process is a zombie while the others still hold its files.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _sites(folder):
    made = []

    def make(name="project", **options):
        made.append(EmbeddedProject(folder.resolve() / name, **options))
        return made[-1]

    yield make
    for site in made:
        site.reboot()


@pytest.fixture
def make_site(tmp_path):
    yield from _sites(tmp_path)


@pytest.fixture
def site(make_site):
    """A project in which nothing has run."""
    return make_site()


@pytest.fixture(scope="module")
def _make_shared_site(tmp_path_factory):
    yield from _sites(tmp_path_factory.mktemp("embedded"))


@pytest.fixture(scope="module")
def _shared_site(_make_shared_site):
    return _make_shared_site("my prøject 项目 #1?100%")


@pytest.fixture
def running(_shared_site):
    """A project that is up. The tests of a module share it, to save starting a server for each."""
    site = _shared_site
    for flag in ("crash", "busy", "chatty"):
        (site.root / flag).unlink(missing_ok=True)
    site.ensure(fresh_worker=True)
    site.wait_for(lambda: len(site.status().supervisor_pids) == 2)
    site.announced.clear()
    return site
