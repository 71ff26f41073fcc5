"""Keep one service running. This file runs as a script on the standard library alone, and reads its job from stdin.

A service has a folder, and the files named below are its whole state. Who is alive is told only by POSIX record locks:
the kernel drops one when its holder dies, names the holder's pid, keeps it across exec, and gives it to no child and to
no copy of the folder. So no pid is ever stored, and none can be stale.
"""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

SUPERVISOR_LOCK = "supervisor.lock"
SERVICE_LOCK = "service.lock"
READY = "ready"
"""Made and removed by the service, if it reports readiness that way."""
PROVEN = "proven"
"""The service has worked once. Until then its exit is final, so a failed start leaves no crash loop."""
FAILING = "failing"
"""The supervisor is waiting out a crash loop."""
RETIRED = "retired"
"""The service is to finish its work and not come back."""
TOLD = "told"
"""The service has had its SIGTERM. A second one, from a later supervisor, would cut its work short."""
STAMP = "stamp"
"""The stamp of the job that started the present process."""

LOG_LIMIT_BYTES = 5_000_000
_TICK_SECONDS = 1.0
# The exit of a process that another supervisor started sends this one no signal.
_ADOPTED_TICK_SECONDS = 0.25
_STEADY_SECONDS = 10
_RESTART_DELAYS = (0, 0, 0, 1, 2, 4, 8, 15, 30)


class SupervisorJob(TypedDict):
    command: list[str]
    cwd: str
    log: str
    stamp: str
    guard: str | None
    """A file that stays locked while the service or any child of it lives, for a command that may be a wrapper."""
    control: int
    """The starter's lock. Holding it until this process can be seen keeps a killed starter from causing a twin."""


def holder(descriptor: int) -> int | None:
    """The pid that has locked the file; 0 or less if it is in another container or on another host."""
    if sys.platform == "linux":
        layout = "hhqqi4x"
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        kind, _, _, _, pid = struct.unpack(layout, answer)
    else:
        layout = "qqihh8x"
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack(layout, 0, 0, 0, fcntl.F_WRLCK, os.SEEK_SET))
        _, _, pid, kind, _ = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else pid


def send(pid: int | None, number: signal.Signals, *, group: bool = False) -> None:
    if pid is not None and pid > 0:
        # macOS refuses with EPERM when only zombies are left.
        with suppress(ProcessLookupError, PermissionError):
            os.kill(-pid if group else pid, number)


class Supervisor:
    def __init__(self, folder: Path, job: SupervisorJob) -> None:
        self._folder = folder
        self._job = job
        self._own_lock = _open(folder / SUPERVISOR_LOCK)
        self._service_lock = _open(folder / SERVICE_LOCK)
        self._terminated = False
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        fcntl.lockf(self._own_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def run(self) -> None:
        if adopted := holder(self._service_lock):
            self._watch(adopted, None)
        elif not self._must_end():
            self._run_service()
        crashes = 0
        while not self._must_end() and (self._folder / PROVEN).exists():
            self._back_off(_RESTART_DELAYS[min(crashes, len(_RESTART_DELAYS) - 1)])
            if self._must_end():
                return
            started = time.monotonic()
            self._run_service()
            crashes = crashes + 1 if time.monotonic() - started < _STEADY_SECONDS else 0

    def _run_service(self) -> None:
        try:
            process = self._spawn()
        except (OSError, subprocess.SubprocessError) as error:
            _note(f"could not start {self._job['command'][0]}: {error}")
            return
        self._watch(process.pid, process)
        code = process.wait()
        _note(f"process {process.pid} " + (f"ended on signal {-code}" if code < 0 else f"exited with status {code}"))

    def _spawn(self) -> subprocess.Popen[bytes]:
        for mark in (READY, TOLD):
            (self._folder / mark).unlink(missing_ok=True)
        if self._job["stamp"] != _read(self._folder / STAMP):
            (self._folder / STAMP).write_text(self._job["stamp"])
        supervisor = os.getpid()

        def claim() -> None:
            fcntl.lockf(self._service_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # If the supervisor died before this lock was taken, the folder looked free and may be in other use.
            if os.getppid() != supervisor:
                os._exit(1)

        guards = [_take_guard(Path(self._job["guard"]))] if self._job["guard"] else []
        try:
            return subprocess.Popen(
                self._job["command"],
                cwd=self._job["cwd"],
                pass_fds=[self._service_lock, *guards],
                process_group=0,
                preexec_fn=claim,
            )
        finally:
            for guard in guards:
                os.close(guard)

    def _watch(self, pid: int, child: subprocess.Popen[bytes] | None) -> None:
        told = (self._folder / TOLD).exists()
        while child.poll() is None if child else holder(self._service_lock) == pid:
            if self._is_abandoned():
                # Not SIGTERM: on its way out, a service could write into a new folder at the same path.
                send(pid, signal.SIGKILL, group=True)
            elif self._must_end() and not told:
                send(pid, signal.SIGTERM)
                told = True
                self._mark(TOLD)
            self._pause(_TICK_SECONDS if child else _ADOPTED_TICK_SECONDS)
        send(pid, signal.SIGKILL, group=True)

    def _back_off(self, seconds: float) -> None:
        if not seconds:
            return
        _note(f"it keeps exiting; the next start is in {seconds} s")
        self._mark(FAILING)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._must_end():
            self._pause(_TICK_SECONDS)
        (self._folder / FAILING).unlink(missing_ok=True)

    def _mark(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).touch()

    def _pause(self, seconds: float) -> None:
        with suppress(OSError):
            _trim(Path(self._job["log"]))
        if select.select([self._wakeup], [], [], seconds)[0]:
            os.read(self._wakeup, 256)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def _must_end(self) -> bool:
        return self._terminated or self._is_abandoned() or (self._folder / RETIRED).exists()

    def _is_abandoned(self) -> bool:
        try:
            return not os.path.samestat((self._folder / SUPERVISOR_LOCK).stat(), os.fstat(self._own_lock))
        except OSError:
            return True


def _open(file: Path) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT, 0o600)


def _read(file: Path) -> str | None:
    return file.read_text() if file.exists() else None


def _take_guard(file: Path) -> int:
    guard = _open(file)
    # The children of a process that was just killed take a moment to go.
    for _ in range(150):
        with suppress(BlockingIOError):
            fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return guard
        time.sleep(0.02)
    os.close(guard)
    raise OSError(f"a process left by an earlier start still has {file} open; end it and try again")


def _trim(log: Path) -> None:
    """Cut the log in place. The service writes to it directly, since a pipe would break when this process is killed."""
    if os.fstat(1).st_size <= LOG_LIMIT_BYTES:
        return
    try:
        with log.open("rb") as file:
            file.seek(-LOG_LIMIT_BYTES, os.SEEK_END)
            Path(f"{log}.1").write_bytes(file.read(LOG_LIMIT_BYTES))
    finally:
        os.ftruncate(1, 0)


def _note(message: str) -> None:
    # A full disk must not end supervision.
    with suppress(OSError):
        os.write(1, os.fsencode(f"{time.strftime('%Y-%m-%dT%H:%M:%S')} supervisor: {message}\n"))


def main() -> None:
    job: SupervisorJob = json.load(sys.stdin)
    # The starter reaps this process at once, and reads the pipe until the child below has let go of it.
    if os.fork():
        os._exit(0)
    supervisor = Supervisor(Path(sys.argv[1]), job)
    log = os.open(job["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.close(job["control"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    supervisor.run()


if __name__ == "__main__":
    main()
