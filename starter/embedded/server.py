"""The Temporal dev server: its database, its command line, and the requests that set it up."""

import http.client
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ...runtime.processes.group import kill_group, process_group
from ...schemas.errors import UnavailableError
from ...schemas.summary import SEARCH_ATTRIBUTES
from .ports import HOST, Ports
from .process import error_with_log, file_size

NAMESPACE = "default"
RETENTION_SECONDS = 10 * 365 * 24 * 3600
START_SECONDS = 90
POLL_SECONDS = 0.02

_NO_USER_CONFIG = ("--disable-config-env", "--disable-config-file", "--env-file=/dev/null")
_SQLITE_HEADER = b"SQLite format 3\0"
_PAGE_BYTES = 4096
_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL")
# Any web page could POST to the HTTP port, so the port accepts only this Host, which no URL can have.
_HTTP_HOST = "[chainwright]"

DYNAMIC_CONFIG = {
    "frontend.httpAllowedHosts": [_HTTP_HOST],
    # With one shard, the default poll rates limit the whole server to a few steps a second.
    "history.transferProcessorMaxPollRPS": 1000,
    "history.timerProcessorMaxPollRPS": 1000,
    # By default no timer, retry or timeout fires in under a second.
    "history.timerProcessorMaxTimeShift": "50ms",
    # A workflow task's timeout doubles each time that it is lost again, by default up to ten minutes.
    "history.workflowTaskRetryMaxInterval": "30s",
    # By default `gc` would wait half a minute for the deletion of a run that has just ended.
    "history.transferProcessorUpdateAckInterval": "2s",
    "system.enableActivityEagerExecution": True,
    # By default the dev server reads the list of search attributes from its database for every request that has one.
    "system.forceSearchAttributesCacheRefreshOnRead": False,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    "frontend.enableServerVersionCheck": False,
}


class Database:
    """A server's SQLite files. We check them, because the server would start on damaged ones and show no runs."""

    def __init__(self, server_folder: Path) -> None:
        self.folder = server_folder / "database"
        self.file = self.folder / "temporal.db"
        self._wal = self.folder / "temporal.db-wal"
        self._wal_index = self.folder / "temporal.db-shm"

    def describe_loss(self, *, left_open: bool) -> str | None:
        """Return what has happened to a database that once existed, as in "is gone", or `None` if it is intact.

        `left_open` says that no `checkpoint` has followed the server's last run.
        """
        if damage := self._describe_damage():
            return damage
        # The server never closes the database, and a program that does close it removes the index before the log.
        if (self._wal_index.exists() and not self._wal.exists()) or (left_open and not file_size(self._wal)):
            return f"has lost its write-ahead log {self._wal.name}, and with it the latest steps of its runs"
        return None

    def accept_loss(self) -> None:
        """Keep the database if it can still be opened. Otherwise rename its folder, so that a new one is created."""
        if not self._describe_damage():
            self._wal_index.unlink(missing_ok=True)
        else:
            self.set_aside()

    def set_aside(self) -> None:
        if self.folder.exists():
            self.folder.rename(self.folder.with_name(f"database-damaged-{time.time_ns()}"))

    def checkpoint(self) -> None:
        """Move the log into `temporal.db`, which is the one file that people back up. No server may be running."""
        # If this fails, as on a full disk, the log stays and nothing is lost.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self.file)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _describe_damage(self) -> str | None:
        if not self.file.exists():
            return "is gone"
        if not file_size(self.file) or (file_size(self.file) <= _PAGE_BYTES and not file_size(self._wal)):
            return "has been emptied"
        with self.file.open("rb") as file:
            return None if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER else "is damaged"


def command(binary: Path, ports: Ports, *, schedules: bool = True, ui: tuple[str, int] | None = None) -> list[str]:
    """Return the server's command line. Run it with `environment()`, in the folder given to `create_database`."""
    ui_host, ui_port = ui or (HOST, ports.ui)
    return [
        str(binary),
        "server",
        "start-dev",
        *_NO_USER_CONFIG,
        *_news_flags(binary),
        f"--ip={HOST}",
        f"--port={ports.grpc}",
        f"--ui-ip={ui_host}",
        f"--ui-port={ui_port}",
        f"--http-port={ports.http}",
        f"--metrics-port={ports.metrics}",
        # The path is relative, because the server puts it into a URL without escaping `?`, `#` or `%`.
        f"--db-filename={Database(Path()).file}",
        *(f"--sqlite-pragma={pragma}" for pragma in _PRAGMAS),
        *(f"--dynamic-config-value={key}={json.dumps(value)}" for key, value in _dynamic_config(schedules).items()),
        *(f"--search-attribute={name}={kind}" for name, kind in SEARCH_ATTRIBUTES.items()),
    ]


def guarded_command(binary: Path, ports: Ports, *, schedules: bool) -> list[str]:
    """Return the command line of a project's server, whose web UI is behind `ui_guard`."""
    guard = (sys.executable, "-I", "-S", Path(__file__).with_name("ui_guard.py"), ports.ui, *ports.inner_ui)
    server = command(binary, ports, schedules=schedules, ui=ports.inner_ui)
    return [*map(str, guard), *server, f"--ui-codec-endpoint={ports.pages_url}"]


def stamp(*, schedules: bool) -> str:
    """Return a text that is equal for two servers if they were started with the same settings."""
    return json.dumps(_dynamic_config(schedules) | {"codec": True})


def environment() -> dict[str, str]:
    """Return only what a version manager's shim needs. No secret reaches the server, and no variable redirects it."""
    inherited = {name: os.environ[name] for name in ("HOME", "PATH", "TMPDIR") if name in os.environ}
    return inherited | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}


@contextmanager
def temporary_server(binary: Path, ports: Ports, folder: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server and wait until it answers. It is killed when the block or this process ends."""
    log_start = file_size(log)
    with process_group() as group, log.open("ab") as output:
        try:
            process = subprocess.Popen(
                command(binary, ports),
                cwd=folder,
                env=environment(),
                process_group=group,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            raise UnavailableError(f"The Temporal server {binary} could not be started: {error.strerror}") from None
        try:
            deadline = time.monotonic() + START_SECONDS
            while describe_namespace(ports) is None:
                if process.poll() is not None:
                    raise error_with_log("The Temporal server exited while starting", log, log_start)
                if time.monotonic() > deadline:
                    raise error_with_log(f"The Temporal server did not answer in {START_SECONDS} s", log, log_start)
                time.sleep(POLL_SECONDS)
            yield process
        finally:
            kill_group(group)
            process.wait()


def create_database(binary: Path, folder: Path, log: Path) -> None:
    """Create the database in `folder` unless it exists. The caller must keep others from doing so at the same time.

    A temporary server builds it in another folder, for two reasons. A server that is killed while it creates its tables
    leaves a file that it can never open again. And a running server takes seconds to notice a new retention, during
    which the runs that end are kept for only a day.
    """
    database = Database(folder)
    if database.file.exists():
        return
    for abandoned in folder.glob("unfinished-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
        new, ports = Database(Path(scratch)), Ports.choose()
        new.folder.mkdir()
        with temporary_server(binary, ports, Path(scratch), log):
            update = {"config": {"workflowExecutionRetentionTtl": f"{RETENTION_SECONDS}s"}}
            if _namespace_request(ports, "POST", "/update", update) is None:
                raise error_with_log("The Temporal server did not accept a longer retention", log)
        shutil.rmtree(database.folder, ignore_errors=True)
        new.folder.rename(database.folder)


def describe_namespace(ports: Ports) -> dict[str, Any] | None:
    """Return the namespace's description, or `None` while the server does not answer."""
    return _namespace_request(ports, "GET")


def missing_attributes(namespace: dict[str, Any]) -> list[str]:
    """Return the search attributes that the namespace lacks. `command` registers them only in a new database."""
    registered = namespace.get("config", {}).get("customSearchAttributeAliases", {}).values()
    return [name for name in SEARCH_ATTRIBUTES if name not in registered]


def register_attributes(binary: Path, ports: Ports, names: list[str]) -> None:
    arguments = [binary, "operator", "search-attribute", "create", *_NO_USER_CONFIG]
    arguments += [f"--address={ports.address}", f"--namespace={NAMESPACE}", f"--command-timeout={START_SECONDS}s"]
    for name in names:
        arguments += [f"--name={name}", f"--type={SEARCH_ATTRIBUTES[name]}"]
    done = subprocess.run(arguments, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"The search attributes {', '.join(names)} were not registered: {done.stderr.strip()}")


def _dynamic_config(schedules: bool) -> dict[str, Any]:
    # The server's internal worker runs the schedules. Turning `worker.enableScheduler` off would fail their tasks.
    return DYNAMIC_CONFIG if schedules else DYNAMIC_CONFIG | {"worker.perNamespaceWorkerCount": 0}


@cache
def _news_flags(binary: Path) -> tuple[str, ...]:
    """Return the flag that keeps the web UI from fetching news. Releases without that feature reject the flag."""
    flag = "--ui-disable-news-fetch"
    # A program that cannot run is reported later, when it is started, with its log.
    with suppress(OSError, subprocess.TimeoutExpired):
        arguments = [binary, "server", "start-dev", "--help"]
        usage = subprocess.run(arguments, env=environment(), input=b"", capture_output=True, timeout=START_SECONDS)
        if flag.encode() in usage.stdout:
            return (flag,)
    return ()


def _namespace_request(ports: Ports, method: str, action: str = "", body: Any = None) -> dict[str, Any] | None:
    # The HTTP API shares its front end with gRPC. `http.client` avoids importing the SDK, and ignores proxy settings.
    try:
        with closing(http.client.HTTPConnection(HOST, ports.http, timeout=10)) as connection:
            path = f"/api/v1/namespaces/{NAMESPACE}{action}"
            connection.request(method, path, json.dumps(body) if body else None, {"Host": _HTTP_HOST})
            response = connection.getresponse()
            return json.load(response) if response.status == http.client.OK else None
    except (OSError, ValueError, http.client.HTTPException):
        return None
