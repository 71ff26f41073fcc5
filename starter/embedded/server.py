"""The Temporal dev server: its command line, its ports, its database and how to tell that it answers."""

import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...schemas.contracts import SEARCH_ATTRIBUTES
from ...schemas.errors import UnavailableError
from .database import Database
from .process import error_with_log, file_size

HOST = "127.0.0.1"
NAMESPACE = "default"
RETENTION_SECONDS = 10 * 365 * 24 * 3600
START_SECONDS = 90
POLL_SECONDS = 0.02

# Below the ports that Linux and macOS give to outgoing connections, which could take one during a restart.
_PORT_RANGE = range(20_000, 30_000)
# Among the Fetch standard's "bad ports", to which no browser connects.
_PORTS_CLOSED_TO_BROWSERS = (1719, 1720, 1723, 3659, 4045, 5060, 5061, 6566, 6665, 6666, 6667, 6668, 6669, 6697, 10080)
_NO_USER_CONFIG = ("--disable-config-env", "--disable-config-file", "--env-file=/dev/null")
_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL")
# The HTTP port takes a plain POST from any web page. It answers only to this Host, which no URL can have.
_HTTP_HOST = "[chainwright]"
_TUNING = {
    "frontend.httpAllowedHosts": [_HTTP_HOST],
    # With one shard, the stock poll rates cap the whole server at a few steps a second.
    "history.transferProcessorMaxPollRPS": 1000,
    "history.timerProcessorMaxPollRPS": 1000,
    # Otherwise no timer, retry or timeout fires in under a second.
    "history.timerProcessorMaxTimeShift": "50ms",
    # Otherwise `gc` waits half a minute for the deletion of a run that has just ended.
    "history.transferProcessorUpdateAckInterval": "2s",
    "system.enableActivityEagerExecution": True,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    "frontend.enableServerVersionCheck": False,
}
# The pipe on standard input closes when its owner dies, however that happens; then the whole group is killed.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@"'


class Ports(NamedTuple):
    grpc: int
    ui: int
    http: int
    metrics: int

    @classmethod
    def choose(cls) -> "Ports":
        # Not the shared generator: processes that seed it alike would all choose alike.
        for first in random.SystemRandom().sample(_PORT_RANGE[::4], 200):
            ports = cls(*range(first, first + 4))
            if ports.are_free():
                return ports
        raise UnavailableError(
            f"The Temporal server needs four ports on {HOST} between {_PORT_RANGE.start} and {_PORT_RANGE.stop}, "
            "and none could be opened. Allow local servers, or set TEMPORAL_ADDRESS."
        )

    @property
    def address(self) -> str:
        return f"{HOST}:{self.grpc}"

    @property
    def ui_url(self) -> str:
        return f"http://{HOST}:{self.ui}"

    @property
    def inner_ui(self) -> tuple[str, int]:
        """Where the web UI listens behind its guard. Linux has loopback addresses enough to give each project one."""
        host = "127.1.{}.{}".format(*divmod(self.ui, 256)) if sys.platform == "linux" else HOST
        return host, _PORTS_CLOSED_TO_BROWSERS[self.ui % len(_PORTS_CLOSED_TO_BROWSERS)]

    def are_free(self) -> bool:
        return all(_is_free((HOST, port)) for port in self) and _is_free(self.inner_ui)


def _is_free(address: tuple[str, int]) -> bool:
    try:
        socket.create_server(address).close()
    except OSError:
        return False
    return True


def guarded_command(binary: Path, ports: Ports, *, schedules: bool) -> list[str]:
    """For a project's server: `command`, with the web UI behind `ui_guard`."""
    guard = [
        sys.executable,
        "-I",
        "-S",
        str(Path(__file__).with_name("ui_guard.py")),
        *map(str, (ports.ui, *ports.inner_ui)),
    ]
    return [*guard, *command(binary, ports, schedules=schedules, ui=ports.inner_ui)]


def command(binary: Path, ports: Ports, *, schedules: bool = True, ui: tuple[str, int] | None = None) -> list[str]:
    """To be run in the folder given to `create_database`, with `environment()`."""
    ui_host, ui_port = ui or (HOST, ports.ui)
    return [
        str(binary),
        "server",
        "start-dev",
        *_NO_USER_CONFIG,
        *_without_news(binary),
        f"--ip={HOST}",
        f"--port={ports.grpc}",
        f"--ui-ip={ui_host}",
        f"--ui-port={ui_port}",
        f"--http-port={ports.http}",
        f"--metrics-port={ports.metrics}",
        # Relative, because the server puts it into a URL without escaping `?`, `#` or `%`.
        f"--db-filename={Database(Path()).file}",
        *(f"--sqlite-pragma={pragma}" for pragma in _PRAGMAS),
        *(f"--dynamic-config-value={key}={json.dumps(value)}" for key, value in _settings(schedules).items()),
        *(f"--search-attribute={name}={kind}" for name, kind in SEARCH_ATTRIBUTES.items()),
    ]


def stamp(*, schedules: bool) -> str:
    """Equal for two servers that were started with the same settings."""
    return json.dumps(_settings(schedules))


def _settings(schedules: bool) -> dict[str, Any]:
    # The server's own worker runs the schedules. With `worker.enableScheduler` off it would fail their tasks instead.
    return _TUNING if schedules else _TUNING | {"worker.perNamespaceWorkerCount": 0}


@cache
def _without_news(binary: Path) -> tuple[str, ...]:
    """The web UI of later releases fetches news. Earlier ones do not, and refuse the flag."""
    flag = "--ui-disable-news-fetch"
    # A program that cannot run is reported when it is started, with its log.
    with suppress(OSError, subprocess.TimeoutExpired):
        asking = [binary, "server", "start-dev", "--help"]
        usage = subprocess.run(asking, env=environment(), input=b"", capture_output=True, timeout=START_SECONDS)
        if flag.encode() in usage.stdout:
            return (flag,)
    return ()


def environment() -> dict[str, str]:
    """Only what a version manager's shim needs: no secret reaches the server, and no variable redirects it."""
    inherited = {name: os.environ[name] for name in ("HOME", "PATH", "TMPDIR") if name in os.environ}
    return inherited | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}


@contextmanager
def temporary_server(binary: Path, ports: Ports, folder: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A server that answers, and is killed when the block or this process ends."""
    log_start = file_size(log)
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *command(binary, ports)],
            cwd=folder,
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with process:
        deadline = time.monotonic() + START_SECONDS
        while describe_namespace(ports) is None:
            if process.poll() is not None:
                raise error_with_log("The Temporal server exited while starting", log, log_start)
            if time.monotonic() > deadline:
                raise error_with_log(f"The Temporal server did not answer in {START_SECONDS} s", log, log_start)
            time.sleep(POLL_SECONDS)
        yield process


def create_database(binary: Path, folder: Path, log: Path) -> None:
    """Give `folder` a database unless it has one. Only one caller at a time may do so.

    A throwaway server builds it aside, for two reasons. A server killed while it writes its tables leaves a file that
    it can never open again. And a running server takes seconds to notice a new retention, during which the runs that
    end are given one day.
    """
    database = Database(folder).file.parent
    if Database(folder).file.exists():
        return
    for abandoned in folder.glob("unfinished-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
        built = Database(Path(scratch)).file.parent
        built.mkdir()
        ports = Ports.choose()
        with temporary_server(binary, ports, Path(scratch), log):
            change = {"config": {"workflowExecutionRetentionTtl": f"{RETENTION_SECONDS}s"}}
            if _call(ports, "POST", "/update", change) is None:
                raise error_with_log("The Temporal server did not accept a longer retention", log)
        shutil.rmtree(database, ignore_errors=True)
        built.rename(database)


def describe_namespace(ports: Ports) -> dict[str, Any] | None:
    """None until the server answers."""
    return _call(ports, "GET")


def missing_attributes(namespace: dict[str, Any]) -> list[str]:
    """The command line registers search attributes only in a new database, so an older one can lack some."""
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


def _call(ports: Ports, method: str, action: str = "", body: dict[str, Any] | None = None) -> dict[str, Any] | None:
    # The HTTP API goes through the same front end as gRPC, and this client needs no SDK import and obeys no proxy.
    try:
        with closing(http.client.HTTPConnection(HOST, ports.http, timeout=10)) as connection:
            path = f"/api/v1/namespaces/{NAMESPACE}{action}"
            connection.request(method, path, json.dumps(body) if body else None, {"Host": _HTTP_HOST})
            response = connection.getresponse()
            return json.load(response) if response.status == http.client.OK else None
    except (OSError, ValueError, http.client.HTTPException):
        return None
