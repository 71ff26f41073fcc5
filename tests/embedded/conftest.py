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

STAND_IN = [sys.executable, "-I", "-S", str(Path(__file__).with_name("stand_in_worker.py"))]
_ENSURE = """
import sys
from pathlib import Path
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import Embedded
embedded = Embedded(Project(Path(sys.argv[1])), Settings(), worker_command=sys.argv[2:])
print("imported", flush=True)
sys.stdin.readline()
print(embedded.ensure(fresh_worker=True).address)
"""


class Site(EmbeddedServer):
    """A project's embedded server, with a view of its processes that does not rest on Embedded's own."""

    def __init__(self, root, real_worker=False, **settings):
        root.mkdir(exist_ok=True)
        self.root = root
        self.state = root / ".chainwright"
        self.announced = []
        command = {} if real_worker else {"worker_command": STAND_IN}
        super().__init__(Project(root), Settings(**settings), self.announced.append, **command)

    @property
    def ensure_command(self):
        """Prints a line, waits for one, then ensures and prints the address."""
        return [sys.executable, "-P", "-c", _ENSURE, str(self.root), *STAND_IN]

    def processes(self, marker=""):
        """Those with the marker as an argument that work in this project, or supervise for it."""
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
        return [process.pid for process in self.processes(STAND_IN[-1])]

    def kill(self, *pids):
        """All at one moment, as far as they can tell."""
        victims = [psutil.Process(pid) for pid in pids]
        for victim in victims:
            victim.suspend()
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        self.wait_for(lambda: not any(map(_runs, victims)))

    def reboot(self):
        status = self.status()
        self.kill(*filter(None, [*status.supervisor_pids, status.server_pid, status.worker_pid, *status.draining_pids]))

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.02)
        return result


def _runs(process):
    try:
        # The first thread of a process is a zombie while the others still hold its files.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _sites(folder):
    made = []

    def make(name="project", **options):
        made.append(Site(folder.resolve() / name, **options))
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
    for steering in ("crash", "busy", "chatty"):
        (site.root / steering).unlink(missing_ok=True)
    site.ensure(fresh_worker=True)
    site.wait_for(lambda: len(site.status().supervisor_pids) == 2)
    site.announced.clear()
    return site
