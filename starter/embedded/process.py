"""A supervised process, as the commands that start, inspect and stop it see it."""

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
from .supervisor import (
    FAILING,
    PROVEN,
    READY,
    RETIRED,
    SERVICE_LOCK,
    STAMP,
    SUPERVISOR_LOCK,
    SupervisorJob,
    holder,
    send,
)

_POLL_SECONDS = 0.01
_KILL_SECONDS = 30


@dataclass(frozen=True)
class ProcessSpec:
    command: Sequence[str]
    cwd: Path
    environment: Mapping[str, str]
    stamp: str = ""
    guard: Path | None = None


@dataclass(frozen=True)
class SupervisedProcess:
    """Anyone may look. The methods that change something need the project's control lock."""

    folder: Path
    log: Path

    @property
    def pid(self) -> int | None:
        return self._holder(SERVICE_LOCK)

    @property
    def supervisor_pid(self) -> int | None:
        return self._holder(SUPERVISOR_LOCK)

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
        # In this order: a supervisor can start a process, but not the other way round.
        return self.supervisor_pid is None and self.pid is None

    def is_retired(self) -> bool:
        return (self.folder / RETIRED).exists()

    def is_proven(self) -> bool:
        return (self.folder / PROVEN).exists()

    def is_failing(self) -> bool:
        return (self.folder / FAILING).exists()

    def is_viable(self) -> bool:
        """Running or about to, and meant to go on."""
        return not (self.is_gone() or self.is_retired() or self.is_failing())

    def is_ready(self) -> bool:
        # In this order: a killed process leaves its file behind, and it is removed before the next one starts.
        return self.pid is not None and self.ready_file.exists()

    def start(self, launch: ProcessSpec, control: int) -> None:
        self.kill()
        self.folder.mkdir(parents=True, exist_ok=True)
        for mark in (PROVEN, FAILING, RETIRED):
            (self.folder / mark).unlink(missing_ok=True)
        # The supervisor writes it too, but only a moment after the service can be seen.
        (self.folder / STAMP).write_text(launch.stamp)
        self.supervise(launch, control)

    def supervise(self, launch: ProcessSpec, control: int) -> None:
        """Start a supervisor. It takes over the running process if there is one."""
        job = SupervisorJob(
            command=list(launch.command),
            cwd=str(launch.cwd),
            log=str(self.log),
            stamp=launch.stamp,
            guard=str(launch.guard) if launch.guard else None,
            control=control,
        )
        complaint = subprocess.run(
            [sys.executable, "-I", "-S", supervisor.__file__, self.folder],
            input=json.dumps(job).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=launch.environment,
            pass_fds=[control],
            start_new_session=True,
        ).stdout
        if complaint and self.supervisor_pid is None:
            raise UnavailableError(f"No supervisor could be started in {self.folder}:\n{os.fsdecode(complaint)}")

    def prove(self) -> None:
        """From now on, the supervisor restarts it."""
        (self.folder / PROVEN).touch()

    def disprove(self) -> None:
        (self.folder / PROVEN).unlink(missing_ok=True)

    def retire(self, control: int) -> None:
        """Have it sent SIGTERM, once, and never restarted. The mark outlasts a caller that is killed here."""
        if self.is_gone():
            return
        (self.folder / RETIRED).touch()
        if (pid := self.supervisor_pid) is not None:
            send(pid, signal.SIGTERM)
        else:
            self.supervise(ProcessSpec(command=(), cwd=self.folder, environment={}), control)

    def kill(self) -> None:
        def killed() -> bool:
            send(self.supervisor_pid, signal.SIGKILL)
            send(self.pid, signal.SIGKILL, group=True)
            return self.is_gone()

        if not wait_until(killed, _KILL_SECONDS):
            raise UnavailableError(
                f"{self.folder} is in use by a process that cannot be ended from here. "
                "Run `chainwright down` as the user, and on the host or in the container, that started it."
            )

    def _holder(self, lock: str) -> int | None:
        try:
            with (self.folder / lock).open("rb") as file:
                return holder(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return None


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


_QUOTED_BYTES = 4_000
_QUOTED_LINES = 20


def file_size(log: Path) -> int:
    try:
        return log.stat().st_size
    except FileNotFoundError:
        return 0


def error_with_log(what: str, log: Path, start: int = 0) -> UnavailableError:
    """An error that ends with the last lines written to the log after the offset `start`."""
    size = file_size(log)
    if size == start or size == 0:
        return UnavailableError(f"{what}, and wrote nothing to {log}.")
    with log.open("rb") as file:
        file.seek(max(start if start < size else 0, size - _QUOTED_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
    quoted = ("  " + "".join(c if c.isprintable() else " " for c in line) for line in lines)
    return UnavailableError("\n".join([f"{what}. The end of {log}:", *quoted]))
