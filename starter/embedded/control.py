"""Starts, inspects and stops a project's server, its worker, and the process that serves its pages.

Every change is made under one lock, and each step leaves a state from which the next command can finish the job. So a
command may be killed at any point.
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
from ...runtime.store import migrate_store, needs_migration
from ...runtime.store.disk import DISK_FULL_ERRNOS, check_disk_space
from ...runtime.temporal.seal import Seal, create_seal, key_id_file, read_seal, seal_file
from ...schemas.errors import RefusedError, UnavailableError
from . import identity, server
from .binary import find_binary, temporal_binary
from .fingerprint import Fingerprint, reads_current_store
from .ports import Ports, load_ports, save_ports
from .process import ProcessSpec, SupervisedProcess, error_with_log, file_size, wait_until
from .server import Database

_WORKER_COMMAND = (sys.executable, "-P", "-m", "chainwright.worker")
_PAGES_COMMAND = (sys.executable, "-P", "-m", "chainwright.starter.api.embedded")
_PORT_RELEASE_SECONDS = 0.5
_STOP_POLLING_SECONDS = 30
_SERVER_STOP_SECONDS = 10


@dataclass(frozen=True)
class EmbeddedEndpoint:
    """Where a running embedded server listens."""

    address: str
    ui_url: str
    pages_url: str
    on_hold: str | None = None
    """Why the server is up only for reading, with no worker and no schedules."""


@dataclass(frozen=True)
class EmbeddedStatus:
    """A project's background processes at one moment."""

    endpoint: EmbeddedEndpoint | None
    server_pid: int | None
    worker_pid: int | None
    supervisor_pids: tuple[int, ...]
    draining_pids: tuple[int, ...]
    """Workers that no longer poll, and are finishing their calls."""
    pages_pids: tuple[int, ...]
    """The supervisor that listens for the inbox and the codec endpoint, and their process once they have been used."""
    worker_is_current: bool
    stopped: bool
    """True from a deliberate `stop` until the next `ensure`."""
    server_log: Path
    worker_log: Path


class _ProcessDiedError(UnavailableError):
    """A process that was found running has died since, so starting a new one may help."""


class EmbeddedServer:
    """Controls the Temporal server and the workers of one project. Its methods block."""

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
        self._pages = SupervisedProcess(state / "pages", state / "pages.log")
        self._workers_folder = state / "workers"
        self._worker_log = state / "worker.log"
        self._stopped_flag = state / "stopped"

    def ensure(self, *, fresh_worker: bool) -> EmbeddedEndpoint:
        """Start whatever is down, and return once the server answers and a worker polls.

        With `fresh_worker`, a worker is replaced if its files or variables have changed since it started. A copied or
        restored project refuses `fresh_worker`, and without it gets only a server for reading its runs.
        """
        self._migrate_store()
        with self._control_lock() as lock:
            self._require_database()
            if (on_hold := self.hold_reason()) and fresh_worker:
                raise RefusedError(on_hold)
            self._stopped_flag.unlink(missing_ok=True)
            try:
                # Allow one retry for the server and one for the worker.
                for _ in range(2):
                    with suppress(_ProcessDiedError):
                        return self._bring_up(lock, fresh_worker, on_hold)
                return self._bring_up(lock, fresh_worker, on_hold)
            except UnavailableError:
                # On a full disk a process cannot even log why it failed.
                check_disk_space(self._project.state)
                raise

    def replace_outdated_worker(self) -> None:
        """If a worker of an earlier release is running, which a migration would lock out, migrate and replace it."""
        with self._translate_errors():
            is_running = not all(worker.is_gone() for worker in self._outdated_workers())
        if is_running:
            self.ensure(fresh_worker=False)

    def stop(self, drain_seconds: float = 30) -> bool:
        """Give the workers time to finish their calls, then stop everything. Return whether anything was running."""
        if not self._project.state.is_dir():
            return False
        with self._control_lock() as lock:
            self._stopped_flag.touch()
            self._pages.kill()
            workers = self._workers()
            was_running = not all(process.is_gone() for process in (self._server, *workers))
            _stop_all(workers, drain_seconds, lock)
            _stop_all([self._server], _SERVER_STOP_SECONDS, lock)
            # A full disk must not make stopping fail.
            with suppress(OSError):
                if self._server.is_proven() and not (self._database_loss() or self.hold_reason()):
                    self._server.clear_proven()
                    self._database.checkpoint()
                    identity.next_generation(self._project, stopped=True)
            return was_running

    def adopt(self) -> None:
        """Accept the project as it is now, although it is a copy or its database has lost data."""
        with self._control_lock() as lock:
            loss, copied = self._database_loss(), identity.copy_reason(self._project)
            if not (loss or copied):
                return
            _stop_all([self._pages, *self._workers(), self._server], 0, lock)
            if loss:
                if self._key_is_lost():
                    self._database.set_aside()
                self._database.accept_loss()
                self._server.clear_proven()
                self._create_database(self._binary())
            original = identity.original_of(self._project)
            identity.adopt(self._project)
            if original and EmbeddedServer(original, self._settings).status().worker_pid:
                self._announce(f"warning: the original is still running; run `chainwright down` in {original.root}")

    def status(self) -> EmbeddedStatus:
        """Return what is running. This starts nothing and creates nothing."""
        with self._translate_errors():
            workers = self._workers()
            worker = next((worker for worker in workers if worker.pid and not worker.is_retired()), None)
            server_pid = self._server.pid
            ports = load_ports(self._project) if server_pid else None
            return EmbeddedStatus(
                endpoint=EmbeddedEndpoint(ports.address, ports.ui_url, ports.pages_url) if ports else None,
                server_pid=server_pid,
                worker_pid=worker.pid if worker else None,
                supervisor_pids=tuple(pid for each in (self._server, *workers) if (pid := each.supervisor_pid)),
                draining_pids=tuple(pid for each in workers if each != worker and (pid := each.pid)),
                pages_pids=tuple(filter(None, (self._pages.supervisor_pid, self._pages.pid))),
                worker_is_current=worker is not None and Fingerprint(self._project).matches(worker.stamp),
                stopped=self._stopped_flag.exists(),
                server_log=self._server.log,
                worker_log=self._worker_log,
            )

    def hold_reason(self) -> str | None:
        """Return why nothing may run here, or `None`. A copy would repeat the side effects of its original's runs."""
        # If these are running, the check passed when they were started.
        if self._server_is_up(schedules=True) and any(worker.is_viable() for worker in self._workers()):
            return None
        if (reason := identity.copy_reason(self._project)) is None:
            return None
        return (
            f"this project {reason}. Its runs may have continued since, so nothing runs here and you can only look. "
            "If this is the copy to continue with, run `chainwright up --adopt`"
        )

    def check_storage(self) -> None:
        """Raise `UnavailableError` if the database is lost or its disk is full. This starts nothing."""
        if self._project.state.is_dir():
            with self._translate_errors():
                self._require_database()
                check_disk_space(self._project.state)

    def installed_binary(self) -> Path | None:
        """Return the `temporal` program, or `None` if it would have to be downloaded."""
        return find_binary(self._settings)

    def _migrate_store(self) -> None:
        if not needs_migration(self._project, self._settings):
            return
        with self._control_lock() as lock:
            # They would keep starting calls, and the migration waits until there is none.
            for worker in self._outdated_workers():
                worker.retire(lock)
        # The lock is not held meanwhile, so that `chainwright down` can end a call that takes too long.
        migrate_store(self._project, self._settings, self._announce)

    def _outdated_workers(self) -> list[SupervisedProcess]:
        return [worker for worker in self._workers() if not reads_current_store(worker.stamp)]

    def _bring_up(self, lock: int, fresh_worker: bool, on_hold: str | None) -> EmbeddedEndpoint:
        active = on_hold is None
        if on_hold:
            identity.record_origin(self._project)
            _stop_all(self._workers(), 0, lock)
        seal = read_seal(self._project) or self._create_seal(lock)
        saved = load_ports(self._project)
        server_is_up = saved is not None and self._server_is_up(schedules=active) and self._has_pages_port(saved)
        ports = saved if saved and server_is_up else self._reserve_ports(saved, lock)
        # Any download comes before the worker starts, because the worker waits only so long for its server.
        binary = None if server_is_up else self._binary()
        log_offsets = {log: file_size(log) for log in (self._server.log, self._worker_log)}

        worker = self._find_worker(fresh_worker)
        started = []
        if worker is None and active:
            worker = self._start_worker(ports, lock, quietly=not server_is_up)
            started.append(worker)
        try:
            if binary:
                self._start_server(binary, ports, lock, active=active)
                started.append(self._server)
            if not file_size(key_id_file(self._project)):
                key_id_file(self._project).write_text(seal.id)
            self._replace_dead_supervisors(worker, ports, lock)
            self._listen_for_pages(worker, ports, lock)
            self._wait_until_ready(worker, ports, started, log_offsets)
        except (UnavailableError, OSError):
            for process in started:
                if not process.is_proven():
                    process.kill()
            if self._server.is_gone():
                self._pages.kill()
            raise
        self._retire_other_workers(worker, lock)
        return EmbeddedEndpoint(ports.address, ports.ui_url, ports.pages_url, on_hold)

    def _create_seal(self, lock: int) -> Seal:
        # A worker without the seal would write payloads that the next one takes for a stranger's.
        self._retire_other_workers(None, lock)
        return create_seal(self._project, has_runs=self._database.file.exists())

    def _reserve_ports(self, saved: Ports | None, lock: int) -> Ports:
        """Kill the server, and return the saved ports if they are free, or else new ones."""
        self._server.kill()
        # A killed server releases its lock a moment before its ports.
        if saved and wait_until(saved.are_free, _PORT_RELEASE_SECONDS) and self._has_pages_port(saved):
            return saved
        for worker in self._workers():
            worker.retire(lock)
        ports = Ports.choose()
        save_ports(self._project, ports)
        if saved:
            self._announce(f"Another program has a port of this project's Temporal server; it moves to {ports.address}")
        return ports

    def _has_pages_port(self, ports: Ports) -> bool:
        """Return whether the port is ours or free. The web UI would send another program what is typed into it."""
        return not self._pages.is_gone() or wait_until(ports.pages_are_free, _PORT_RELEASE_SECONDS)

    def _listen_for_pages(self, worker: SupervisedProcess | None, ports: Ports, lock: int) -> None:
        """Start the supervisor of the pages. They are replaced with the worker, so that both have the same keys."""
        stamp = f"{ports.pages} {worker and worker.stamp}"
        is_current = self._pages.supervisor_pid and self._pages.is_viable() and self._pages.stamp == stamp
        # A request to the pages can get here too, and must not end its own process.
        if not is_current and self._pages.pid != os.getpid():
            root = self._project.root
            spec = ProcessSpec(_PAGES_COMMAND, root, os.environ | {"PWD": str(root)}, stamp, port=ports.pages)
            self._pages.start(spec, lock)
        if not self._pages.is_proven():
            self._pages.mark_proven()

    def _find_worker(self, fresh: bool) -> SupervisedProcess | None:
        workers = [worker for worker in self._workers() if worker.is_viable() and reads_current_store(worker.stamp)]
        if fresh and workers:
            fingerprint = Fingerprint(self._project)
            workers = [worker for worker in workers if fingerprint.matches(worker.stamp)]
        return workers[0] if workers else None

    def _start_worker(self, ports: Ports, lock: int, *, quietly: bool) -> SupervisedProcess:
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
        worker.start(self._worker_spec(worker, ports), lock)
        return worker

    def _start_server(self, binary: Path, ports: Ports, lock: int, *, active: bool) -> None:
        self._announce("Starting this project's Temporal server in the background; `chainwright down` stops it")
        self._create_database(binary)
        if active:
            identity.next_generation(self._project, stopped=False)
        self._server.start(self._server_spec(binary, ports, schedules=active), lock)

    def _replace_dead_supervisors(self, worker: SupervisedProcess | None, ports: Ports, lock: int) -> None:
        if self._server.supervisor_pid is None and self._server.pid:
            self._server.supervise(self._server_spec(self._binary(), ports, schedules=worker is not None), lock)
        if worker and worker.supervisor_pid is None and worker.pid:
            worker.supervise(self._worker_spec(worker, ports), lock)

    def _wait_until_ready(
        self, worker: SupervisedProcess | None, ports: Ports, started: list[SupervisedProcess], offsets: dict[Path, int]
    ) -> None:
        """Wait for the server and then the worker. If either exits, raise with what it has logged since `offsets`."""
        names = {self._server: "The Temporal server"} | ({worker: "The worker"} if worker else {})

        def wait_for(awaited: SupervisedProcess, is_ready: Callable[[], bool]) -> None:
            deadline = time.monotonic() + server.START_SECONDS
            while not is_ready():
                for process, name in names.items():
                    if not process.is_viable():
                        error = error_with_log(f"{name} exited while starting", process.log, offsets[process.log])
                        raise error if process in started else _ProcessDiedError(str(error))
                if time.monotonic() > deadline:
                    message = f"{names[awaited]} was not ready in {server.START_SECONDS} s"
                    raise error_with_log(f"{message}; try again after `chainwright down`", awaited.log)
                time.sleep(server.POLL_SECONDS)
            awaited.mark_proven()

        wait_for(self._server, lambda: self._probe_server(ports))
        if worker:
            wait_for(worker, worker.is_ready)

    def _probe_server(self, ports: Ports) -> bool:
        """Return whether the server answers. If it does, register the search attributes that it lacks."""
        namespace = server.describe_namespace(ports) if self._server.pid else None
        if namespace and (missing := server.missing_attributes(namespace)):
            server.register_attributes(self._binary(), ports, missing)
        return namespace is not None

    def _retire_other_workers(self, current: SupervisedProcess | None, lock: int) -> None:
        others = [worker for worker in self._workers() if worker != current]
        for worker in others:
            if not worker.is_retired() or worker.supervisor_pid is None:
                worker.retire(lock)
        for worker in others:
            # A worker that keeps polling could take a new run and give it outdated tools.
            if not wait_until(lambda worker=worker: not worker.is_ready(), _STOP_POLLING_SECONDS):
                worker.kill()
            if worker.is_gone():
                shutil.rmtree(worker.folder, ignore_errors=True)

    def _workers(self) -> list[SupervisedProcess]:
        """Return the workers that have a folder, newest first."""
        folders = [folder for folder in self._workers_folder.glob("*") if folder.name.isdecimal()]
        folders.sort(key=lambda folder: -int(folder.name))
        return [SupervisedProcess(folder, self._worker_log) for folder in folders]

    def _server_is_up(self, *, schedules: bool) -> bool:
        return self._server.is_viable() and self._server.stamp == server.stamp(schedules=schedules)

    def _server_spec(self, binary: Path, ports: Ports, *, schedules: bool) -> ProcessSpec:
        command, stamp = server.guarded_command(binary, ports, schedules=schedules), server.stamp(schedules=schedules)
        folder = self._server.folder
        return ProcessSpec(command, folder, server.environment(), stamp, guard=folder / "database.lock")

    def _worker_spec(self, worker: SupervisedProcess, ports: Ports) -> ProcessSpec:
        root = self._project.root
        variables = {
            "CHAINWRIGHT_EMBEDDED_ADDRESS": ports.address,
            "CHAINWRIGHT_READY_FILE": str(worker.ready_file),
            "CHAINWRIGHT_EMBEDDED_PAGES": ports.pages_url,
            "PWD": str(root),
        }
        return ProcessSpec(self._worker_command, root, os.environ | variables, Fingerprint(self._project).stamp())

    def _binary(self) -> Path:
        return temporal_binary(self._settings, self._announce)

    def _create_database(self, binary: Path) -> None:
        self._server.folder.mkdir(exist_ok=True)
        server.create_database(binary, self._server.folder, self._server.log)

    def _database_loss(self) -> str | None:
        if self._key_is_lost():
            return f"cannot be read, since its key {seal_file(self._project)} is gone, damaged or another project's"
        known, proven = identity.has_identity(self._project), self._server.is_proven()
        return self._database.describe_loss(left_open=known and proven) if known or proven else None

    def _key_is_lost(self) -> bool:
        if not file_size(key_id_file(self._project)):
            return False
        return (seal := read_seal(self._project)) is None or seal.id != key_id_file(self._project).read_text()

    def _require_database(self) -> None:
        if loss := self._database_loss():
            raise UnavailableError(
                f"the database of this project's runs, {self._database.file}, {loss}. Run `chainwright down` and "
                "restore .chainwright/ from a backup, or continue with what is left: `chainwright up --adopt`"
            )

    @contextmanager
    def _control_lock(self) -> Iterator[int]:
        """Hold the project's lock, and yield its file descriptor."""
        # The lock is released by closing and never by unlocking, because a supervisor that is starting shares it.
        with self._translate_errors(), (self._project.create_state_folder() / "control.lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file.fileno()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:
                raise UnavailableError(
                    f"the disk of {self._project.state} is full ({error.strerror}). Free some space, and unfinished "
                    "runs continue; `chainwright gc` needs a little too"
                ) from None
            raise UnavailableError(
                f"The embedded server cannot use {self._project.state}: {error}. "
                "It needs a writable folder on a local disk; or set TEMPORAL_ADDRESS to use a cluster."
            ) from None


def _stop_all(processes: Sequence[SupervisedProcess], seconds: float, lock: int) -> None:
    """Ask the processes to end, and kill those that are still there after `seconds`."""
    for process in processes:
        process.retire(lock)
    wait_until(lambda: all(process.is_gone() for process in processes), seconds)
    for process in processes:
        process.kill()
