"""Bring a project's server and worker up, look at them, and take them down.

Changes are made under one lock, and each step leaves a state that the next command can finish from, so a command may
be killed anywhere.
"""

import fcntl
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store.folder import DISK_FULL_ERRNOS, check_disk_space
from ...schemas.errors import RefusedError, UnavailableError
from . import identity, server
from .binary import find_binary, temporal_binary
from .database import Database
from .fingerprint import Fingerprint
from .ports import load_ports, save_ports
from .process import ProcessSpec, SupervisedProcess, error_with_log, file_size, wait_until
from .server import START_SECONDS, Ports

_WORKER_COMMAND = (sys.executable, "-P", "-m", "chainwright.worker")
_PORT_RELEASE_SECONDS = 0.5
_STOP_POLLING_SECONDS = 30
_SERVER_STOP_SECONDS = 10


@dataclass(frozen=True)
class EmbeddedEndpoint:
    address: str
    ui_url: str
    on_hold: str | None = None
    """Why the server is up only for looking, with no worker and no schedules."""


@dataclass(frozen=True)
class EmbeddedStatus:
    endpoint: EmbeddedEndpoint | None
    server_pid: int | None
    worker_pid: int | None
    supervisor_pids: tuple[int, ...]
    draining_pids: tuple[int, ...]
    worker_is_current: bool
    stopped: bool
    """True from a deliberate `stop` until the next `ensure`."""
    server_log: Path
    worker_log: Path


class _LostError(UnavailableError):
    """A service that was found running has died since, so starting it afresh may help."""


class EmbeddedServer:
    def __init__(
        self,
        project: Project,
        settings: Settings,
        announce: Callable[[str], None] = lambda _: None,
        *,
        worker_command: Sequence[str] = _WORKER_COMMAND,
    ) -> None:
        self._project = Project(project.root.resolve())
        if configured := settings.temporal_binary:
            settings = settings.model_copy(update={"temporal_binary": self._project.root / configured.expanduser()})
        self._settings = settings
        self._announce = announce
        self._worker_command = worker_command
        state = self._project.state
        self._server = SupervisedProcess(state / "server", state / "server.log")
        self._database = Database(self._server.folder)
        self._workers_folder = state / "workers"
        self._worker_log = state / "worker.log"
        self._stopped = state / "stopped"

    def ensure(self, *, fresh_worker: bool) -> EmbeddedEndpoint:
        """Start whatever is down, and return once the server answers and a worker polls.

        With `fresh_worker`, a worker started from other files or variables than the present ones is replaced. A copied
        or restored project refuses that, and otherwise gets only a server to look at its runs with.
        """
        with self._control() as control:
            self._require_database()
            if (on_hold := self.hold_reason()) and fresh_worker:
                raise RefusedError(on_hold)
            self._stopped.unlink(missing_ok=True)
            try:
                # Once for the server and once for the worker.
                for _ in range(2):
                    with suppress(_LostError):
                        return self._bring_up(control, fresh_worker, on_hold)
                return self._bring_up(control, fresh_worker, on_hold)
            except UnavailableError:
                # On a full disk a service cannot even log why it failed.
                check_disk_space(self._project.state)
                raise

    def adopt(self) -> None:
        """Let the project go on as it is now, although it is a copy or its database has suffered a loss."""
        with self._control() as control:
            loss, copied = self._database_loss(), identity.copy_reason(self._project)
            if not (loss or copied):
                return
            _end([*self._workers(), self._server], 0, control)
            if loss:
                self._database.accept_loss()
                self._server.disprove()
                self._create_database(self._binary())
            original = identity.original_of(self._project)
            identity.adopt(self._project)
            if original and EmbeddedServer(original, self._settings).status().worker_pid:
                self._announce(f"warning: the original is still running; run `chainwright down` in {original.root}")

    def hold_reason(self) -> str | None:
        """A copy has the same unfinished runs and schedules as its original, and would repeat their side effects."""
        # The question was settled when these started.
        if self._server_is_up(schedules=True) and any(worker.is_viable() for worker in self._workers()):
            return None
        if (how := identity.copy_reason(self._project)) is None:
            return None
        return (
            f"this project {how}. Its runs may have gone on since, so nothing runs here and you can only look. "
            "If this is the copy to go on with, run `chainwright up --adopt`"
        )

    def check_storage(self) -> None:
        """Raises `UnavailableError` if the database is lost or its disk is full. Starts nothing."""
        if self._project.state.is_dir():
            with self._reporting_file_errors():
                self._require_database()
                check_disk_space(self._project.state)

    def status(self) -> EmbeddedStatus:
        """Starts nothing and creates nothing."""
        with self._reporting_file_errors():
            workers = self._workers()
            worker = next((worker for worker in workers if worker.pid and not worker.is_retired()), None)
            server_pid = self._server.pid
            ports = load_ports(self._project) if server_pid else None
            return EmbeddedStatus(
                endpoint=EmbeddedEndpoint(ports.address, ports.ui_url) if ports else None,
                server_pid=server_pid,
                worker_pid=worker.pid if worker else None,
                supervisor_pids=tuple(pid for each in (self._server, *workers) if (pid := each.supervisor_pid)),
                draining_pids=tuple(pid for each in workers if each != worker and (pid := each.pid)),
                worker_is_current=worker is not None and Fingerprint(self._project).matches(worker.stamp),
                stopped=self._stopped.exists(),
                server_log=self._server.log,
                worker_log=self._worker_log,
            )

    def installed_binary(self) -> Path | None:
        """The server's program, if starting it would need no download."""
        return find_binary(self._settings)

    def stop(self, drain_seconds: float = 30) -> bool:
        """Let the workers finish their calls, kill them at the limit, then stop the server. Was anything running?"""
        if not self._project.state.is_dir():
            return False
        with self._control() as control:
            self._stopped.touch()
            workers = self._workers()
            ran = not all(service.is_gone() for service in (self._server, *workers))
            _end(workers, drain_seconds, control)
            _end([self._server], _SERVER_STOP_SECONDS, control)
            # A full disk must not keep anyone from stopping.
            with suppress(OSError):
                if self._server.is_proven() and not (self._database_loss() or self.hold_reason()):
                    self._server.disprove()
                    self._database.checkpoint()
                    identity.next_generation(self._project, stopped=True)
            return ran

    def _database_loss(self) -> str | None:
        known, proven = identity.has_identity(self._project), self._server.is_proven()
        return self._database.loss(left_open=known and proven) if known or proven else None

    def _require_database(self) -> None:
        if loss := self._database_loss():
            raise UnavailableError(
                f"the database of this project's runs, {self._database.file}, {loss}. Run `chainwright down` and "
                "restore .chainwright/ from a backup, or go on with what is left: `chainwright up --adopt`"
            )

    def _server_is_up(self, *, schedules: bool) -> bool:
        return self._server.is_viable() and self._server.stamp == server.stamp(schedules=schedules)

    def _bring_up(self, control: int, fresh_worker: bool, on_hold: str | None) -> EmbeddedEndpoint:
        active = on_hold is None
        if on_hold:
            identity.keep_evidence(self._project)
            _end(self._workers(), 0, control)
        kept = load_ports(self._project)
        server_is_up = kept is not None and self._server_is_up(schedules=active)
        ports = kept if kept and server_is_up else self._free_ports(kept, control)
        # Before the worker starts, since a download can outlast its patience.
        binary = None if server_is_up else self._binary()
        log_starts = {log: file_size(log) for log in (self._server.log, self._worker_log)}

        worker = self._find_worker(fresh_worker)
        started = []
        if worker is None and active:
            worker = self._start_worker(ports, control, quietly=not server_is_up)
            started.append(worker)
        try:
            if binary:
                self._start_server(binary, ports, control, active=active)
                started.append(self._server)
            self._replace_lost_supervisors(worker, ports, control)
            self._await_both(worker, ports, started, log_starts)
        except (UnavailableError, OSError):
            for service in started:
                if not service.is_proven():
                    service.kill()
            raise
        self._retire_others(worker, control)
        return EmbeddedEndpoint(ports.address, ports.ui_url, on_hold)

    def _free_ports(self, kept: Ports | None, control: int) -> Ports:
        self._server.kill()
        # A killed server gives up its lock a moment before its ports.
        if kept and wait_until(kept.are_free, _PORT_RELEASE_SECONDS):
            return kept
        for worker in self._workers():
            worker.retire(control)
        ports = Ports.choose()
        save_ports(self._project, ports)
        if kept:
            self._announce(f"Another program has a port of this project's Temporal server; it moves to {ports.address}")
        return ports

    def _find_worker(self, fresh: bool) -> SupervisedProcess | None:
        workers = [worker for worker in self._workers() if worker.is_viable()]
        if fresh and workers:
            fingerprint = Fingerprint(self._project)
            workers = [worker for worker in workers if fingerprint.matches(worker.stamp)]
        return workers[0] if workers else None

    def _start_worker(self, ports: Ports, control: int, *, quietly: bool) -> SupervisedProcess:
        others = self._workers()
        for other in others:
            if other.is_failing():
                other.kill()
        if any(other.is_viable() for other in others):
            self._announce("Tools, settings or the environment have changed: starting a new worker")
        elif not quietly:
            self._announce("Starting a worker in the background")
        number = int(others[0].folder.name) + 1 if others else 1
        worker = SupervisedProcess(self._workers_folder / str(number), self._worker_log)
        worker.start(self._worker_launch(worker, ports), control)
        return worker

    def _start_server(self, binary: Path, ports: Ports, control: int, *, active: bool) -> None:
        self._announce("Starting this project's Temporal server in the background; `chainwright down` stops it")
        self._create_database(binary)
        if active:
            identity.next_generation(self._project, stopped=False)
        self._server.start(self._server_launch(binary, ports, schedules=active), control)

    def _create_database(self, binary: Path) -> None:
        self._server.folder.mkdir(exist_ok=True)
        server.create_database(binary, self._server.folder, self._server.log)

    def _replace_lost_supervisors(self, worker: SupervisedProcess | None, ports: Ports, control: int) -> None:
        if self._server.supervisor_pid is None and self._server.pid:
            self._server.supervise(self._server_launch(self._binary(), ports, schedules=worker is not None), control)
        if worker and worker.supervisor_pid is None and worker.pid:
            worker.supervise(self._worker_launch(worker, ports), control)

    def _await_both(
        self,
        worker: SupervisedProcess | None,
        ports: Ports,
        started: list[SupervisedProcess],
        log_starts: dict[Path, int],
    ) -> None:
        names = {self._server: "The Temporal server"} | ({worker: "The worker"} if worker else {})

        def wait_for(awaited: SupervisedProcess, is_ready: Callable[[], bool]) -> None:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready():
                for service, name in names.items():
                    if not service.is_viable():
                        error = error_with_log(f"{name} exited while starting", service.log, log_starts[service.log])
                        raise error if service in started else _LostError(str(error))
                if time.monotonic() > deadline:
                    what = f"{names[awaited]} was not ready in {START_SECONDS} s; try again after `chainwright down`"
                    raise error_with_log(what, awaited.log)
                time.sleep(server.POLL_SECONDS)
            awaited.prove()

        wait_for(self._server, lambda: self._server_is_ready(ports))
        if worker:
            wait_for(worker, worker.is_ready)

    def _server_is_ready(self, ports: Ports) -> bool:
        namespace = server.describe_namespace(ports) if self._server.pid else None
        if namespace and (missing := server.missing_attributes(namespace)):
            server.register_attributes(self._binary(), ports, missing)
        return namespace is not None

    def _retire_others(self, current: SupervisedProcess | None, control: int) -> None:
        others = [worker for worker in self._workers() if worker != current]
        for worker in others:
            if not worker.is_retired() or worker.supervisor_pid is None:
                worker.retire(control)
        for worker in others:
            # One that goes on polling could take a new run and give it old tools.
            if not wait_until(lambda worker=worker: not worker.is_ready(), _STOP_POLLING_SECONDS):
                worker.kill()
            if worker.is_gone():
                shutil.rmtree(worker.folder, ignore_errors=True)

    def _workers(self) -> list[SupervisedProcess]:
        """The newest first."""
        folders = [folder for folder in self._workers_folder.glob("*") if folder.name.isdecimal()]
        folders.sort(key=lambda folder: -int(folder.name))
        return [SupervisedProcess(folder, self._worker_log) for folder in folders]

    def _server_launch(self, binary: Path, ports: Ports, *, schedules: bool) -> ProcessSpec:
        folder, command = self._server.folder, server.guarded_command(binary, ports, schedules=schedules)
        return ProcessSpec(
            command, folder, server.environment(), server.stamp(schedules=schedules), folder / "database.lock"
        )

    def _worker_launch(self, worker: SupervisedProcess, ports: Ports) -> ProcessSpec:
        root = self._project.root
        added = {
            "CHAINWRIGHT_EMBEDDED_ADDRESS": ports.address,
            "CHAINWRIGHT_READY_FILE": str(worker.ready_file),
            "PWD": str(root),
        }
        return ProcessSpec(self._worker_command, root, os.environ | added, stamp=Fingerprint(self._project).stamp())

    def _binary(self) -> Path:
        return temporal_binary(self._settings, self._announce)

    @contextmanager
    def _control(self) -> Iterator[int]:
        # Released by closing, never by unlocking: a supervisor that is starting shares it.
        with self._reporting_file_errors(), (self._project.create_state_folder() / "control.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    @contextmanager
    def _reporting_file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:
                raise UnavailableError(
                    f"the disk of {self._project.state} is full ({error.strerror}). Free some space, and unfinished "
                    "runs go on; `chainwright gc` needs a little too"
                ) from None
            raise UnavailableError(
                f"The embedded server cannot use {self._project.state}: {error}. "
                "It needs a writable folder on a local disk; or set TEMPORAL_ADDRESS to use a cluster."
            ) from None


def _end(services: Sequence[SupervisedProcess], seconds: float, control: int) -> None:
    for service in services:
        service.retire(control)
    wait_until(lambda: all(service.is_gone() for service in services), seconds)
    for service in services:
        service.kill()
