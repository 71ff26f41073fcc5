"""A real Temporal server with the embedded server's tuning and no supervisor. It dies with the test process."""

import shlex
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import server
from chainwright.starter.embedded.binary import temporal_binary
from chainwright.starter.embedded.ports import Ports

# Go's garbage collector and its spinning threads take much of a small server's processor time.
_GO_SETTINGS = "GOGC=800 GOMAXPROCS=1 GODEBUG=gcshrinkstackoff=1,madvdontneed=0"
_DISPOSABLE_OPTIONS = (
    "--sqlite-pragma=synchronous=OFF",
    "--sqlite-pragma=temp_store=MEMORY",
    "--sqlite-pragma=cache_size=-64000",
    # By default an execution that continues as new within a second of its start delays the next one.
    '--dynamic-config-value=history.workflowIdReuseMinimalInterval="100ms"',
    # Every test has new task queues, and for each the server would look for tasks in the format of older releases.
    "--dynamic-config-value=matching.enableMigration=false",
    # It would also create hundreds of metrics for each queue, and report them all every second.
    "--dynamic-config-value=metrics.breakdownByTaskQueue=false",
    "--dynamic-config-value=metrics.breakdownByPartition=false",
    "--dynamic-config-value=metrics.breakdownByBuildID=false",
)


class TemporalServer:
    """A `disposable` server is cheaper, and is never restarted.

    Without `long_retention` a server keeps runs for a day only, which saves starting another to create its database.
    """

    def __init__(self, folder, *, disposable=False, long_retention=True):
        self._disposable = disposable
        self._long_retention = long_retention and not disposable
        self.folder = Path(folder)
        self.log = self.folder / "server.log"
        self.binary = temporal_binary(Settings(), print)
        self.ports = Ports.choose()
        self.address = self.ports.address
        self.ui_url = self.ports.ui_url
        self._running = ExitStack()

    def start(self):
        """Start the server and wait until it answers. After `kill` or `stop`, it has the same database and ports."""
        self.kill()
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._long_retention:
            server.create_database(self.binary, self.folder, self.log)
        else:
            server.Database(self.folder).folder.mkdir(exist_ok=True)
        program = self._write_launcher() if self._disposable else self.binary
        process = self._running.enter_context(server.temporary_server(program, self.ports, self.folder, self.log))
        self._running.callback(process.kill)
        if self._disposable:
            self._drop_search_indexes()
        return self

    def kill(self):
        """Send SIGKILL and wait until the process is gone."""
        self._running.close()

    # The database survives a kill, and a graceful stop would cost every test more than a second.
    stop = kill

    def _drop_search_indexes(self):
        """Drop the 57 indexes that speed up searches among millions of runs. They slow down each change to a run."""
        with closing(sqlite3.connect(server.Database(self.folder).file, timeout=60)) as database:
            query = "SELECT name FROM sqlite_master WHERE tbl_name = 'executions_visibility' AND name GLOB 'by_*'"
            drops = "".join(f"DROP INDEX {name};" for (name,) in database.execute(query).fetchall())
            database.executescript(f"PRAGMA synchronous = OFF; BEGIN IMMEDIATE; {drops} COMMIT;")

    def _write_launcher(self):
        launcher = self.folder / "temporal.sh"
        command = f'{_GO_SETTINGS} exec {shlex.quote(str(self.binary))} "$@" {shlex.join(_DISPOSABLE_OPTIONS)}'
        launcher.write_text(f"#!/bin/sh\n{command}\n")
        launcher.chmod(0o755)
        return launcher

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
