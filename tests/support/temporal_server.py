"""A real Temporal server with the embedded server's tuning and no supervisor. It dies with the test process."""

from contextlib import ExitStack
from pathlib import Path

from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import server
from chainwright.starter.embedded.binary import temporal_binary


class TemporalServer:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.log = self.folder / "server.log"
        self.binary = temporal_binary(Settings(), print)
        self.ports = server.Ports.choose()
        self.address = self.ports.address
        self.ui_url = self.ports.ui_url
        self._running = ExitStack()

    def start(self):
        """Returns once the server answers. After `kill` or `stop`, it has the same database and ports."""
        self.kill()
        self.folder.mkdir(parents=True, exist_ok=True)
        server.create_database(self.binary, self.folder, self.log)
        process = self._running.enter_context(server.temporary_server(self.binary, self.ports, self.folder, self.log))
        self._running.callback(process.kill)
        return self

    def kill(self):
        """SIGKILL. Returns once the process is gone."""
        self._running.close()

    # The database survives a kill, and a polite stop would cost every test more than a second.
    stop = kill

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
