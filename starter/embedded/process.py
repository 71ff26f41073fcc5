"""Starts, inspects and stops a supervised process from a command. `supervisor.py` is the other side."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...schemas.errors import UnavailableError
from . import supervisor
from .supervisor import FAILING, PROVEN, READY, RETIRED, SERVICE_LOCK, STAMP, SUPERVISOR_LOCK, SupervisorJob

_POLL_SECONDS = 0.01
_KILL_SECONDS = 30
_QUOTED_BYTES = 4_000
_QUOTED_LINES = 20


@dataclass(frozen=True)
class ProcessSpec:
    """What a supervisor runs. `SupervisorJob` explains `stamp`, `guard` and `port`."""

    command: Sequence[str]
    cwd: Path
    environment: Mapping[str, str]
    stamp: str = ""
    guard: Path | None = None
    port: int | None = None


@dataclass(frozen=True)
class SupervisedProcess:
    """A service, such as a server or a worker, whose whole state is in its folder.

    Any process may read that state. The caller of a method that changes it must hold the project's control lock.
    """

    folder: Path
    log: Path

    @property
    def pid(self) -> int | None:
        return self._lock_holder(SERVICE_LOCK)

    @property
    def supervisor_pid(self) -> int | None:
        return self._lock_holder(SUPERVISOR_LOCK)

    @property
    def ready_file(self) -> Path:
        return self.folder / READY

    @property
    def stamp(self) -> str:
        try:
            return (self.folder / STAMP).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def is_gone(self) -> bool:
        # The order matters: a supervisor can start a process, but a process cannot start a supervisor.
        return self.supervisor_pid is None and self.pid is None

    def is_retired(self) -> bool:
        return (self.folder / RETIRED).exists()

    def is_proven(self) -> bool:
        return (self.folder / PROVEN).exists()

    def is_failing(self) -> bool:
        return (self.folder / FAILING).exists()

    def is_viable(self) -> bool:
        """Return whether it is running or about to start, and is meant to keep running."""
        return not (self.is_gone() or self.is_retired() or self.is_failing())

    def is_ready(self) -> bool:
        # The order matters: a killed process leaves its file behind, which is removed before the next one starts.
        return self.pid is not None and self.ready_file.exists()

    def start(self, spec: ProcessSpec, control_lock: int) -> None:
        """Kill whatever runs in the folder, and start afresh."""
        self.kill()
        self.folder.mkdir(parents=True, exist_ok=True)
        for flag in (PROVEN, FAILING, RETIRED):
            (self.folder / flag).unlink(missing_ok=True)
        # The supervisor writes the stamp too, but only a moment after its lock can be seen.
        (self.folder / STAMP).write_text(spec.stamp)
        self.supervise(spec, control_lock)

    def supervise(self, spec: ProcessSpec, control_lock: int) -> None:
        """Start a supervisor. It takes over the running process if there is one."""
        job = SupervisorJob(
            command=list(spec.command),
            cwd=str(spec.cwd),
            log=str(self.log),
            stamp=spec.stamp,
            guard=str(spec.guard) if spec.guard else None,
            port=spec.port,
            control=control_lock,
        )
        output = subprocess.run(
            [sys.executable, "-I", "-S", supervisor.__file__, self.folder],
            input=json.dumps(job).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=spec.environment,
            pass_fds=[control_lock],
            start_new_session=True,
        ).stdout
        if output and self.supervisor_pid is None:
            raise UnavailableError(f"No supervisor could be started in {self.folder}:\n{os.fsdecode(output)}")

    def mark_proven(self) -> None:
        """Record that it has worked, so that the supervisor restarts it from now on."""
        (self.folder / PROVEN).touch()

    def clear_proven(self) -> None:
        (self.folder / PROVEN).unlink(missing_ok=True)

    def retire(self, control_lock: int) -> None:
        """Have the supervisor send one SIGTERM and never restart it. The flag survives if the caller is killed here."""
        if self.is_gone():
            return
        (self.folder / RETIRED).touch()
        if (pid := self.supervisor_pid) is not None:
            supervisor.send_signal(pid, signal.SIGTERM)
        else:
            self.supervise(ProcessSpec(command=(), cwd=self.folder, environment={}), control_lock)

    def kill(self) -> None:
        """Kill the process and its supervisor, and wait until both are gone."""

        def try_to_kill() -> bool:
            supervisor.send_signal(self.supervisor_pid, signal.SIGKILL)
            supervisor.send_signal(self.pid, signal.SIGKILL, group=True)
            return self.is_gone()

        if not wait_until(try_to_kill, _KILL_SECONDS):
            raise UnavailableError(
                f"{self.folder} is in use by a process that cannot be ended from here. "
                "Run `chainwright down` as the user, and on the host or in the container, that started it."
            )

    def _lock_holder(self, lock: str) -> int | None:
        try:
            with (self.folder / lock).open("rb") as file:
                return supervisor.lock_holder(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return None


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Poll the condition, and return whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def file_size(file: Path) -> int:
    """Return a file's size, or 0 if it does not exist."""
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def error_with_log(message: str, log: Path, start: int = 0) -> UnavailableError:
    """Return an error that quotes the last lines written to the log after the offset `start`."""
    size = file_size(log)
    if size in (0, start):
        return UnavailableError(f"{message}, and wrote nothing to {log}.")
    with log.open("rb") as file:
        file.seek(max(start if start < size else 0, size - _QUOTED_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
    quoted = ("  " + "".join(char if char.isprintable() else " " for char in line) for line in lines)
    return UnavailableError("\n".join([f"{message}. The end of {log}:", *quoted]))
