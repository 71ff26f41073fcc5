"""Keeps one service, such as a server or a worker, running. It is a script that uses only the standard library.

    supervisor.py FOLDER < JOB.json

The files named below, in the service's folder, are its whole state. POSIX record locks alone say which processes are
alive. The kernel drops such a lock when its holder dies, reports the holder's pid, keeps the lock across exec, and
gives it to no child and to no copy of the folder. So no pid is ever stored, and none can be stale.
"""

import fcntl
import json
import os
import select
import signal
import socket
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
"""The service creates and removes this file, if it reports its readiness that way."""
PROVEN = "proven"
"""The service has worked once. Until then it is not restarted, so a failed start leaves no crash loop."""
FAILING = "failing"
"""The service keeps crashing, and the supervisor is waiting before the next start."""
RETIRED = "retired"
"""The service must finish its work, and is not restarted."""
SIGNALLED = "told"
"""The service has been sent SIGTERM. A second one, from a later supervisor, would cut its work short."""
STAMP = "stamp"
"""This file holds the stamp of the job that started the current process."""

LOG_LIMIT_BYTES = 5_000_000
_TICK_SECONDS = 1.0
# A process that another supervisor started sends this one no SIGCHLD, so it is polled more often.
_ADOPTED_TICK_SECONDS = 0.25
_STABLE_SECONDS = 10
_RESTART_DELAYS = (0, 0, 0, 1, 2, 4, 8, 15, 30)


class SupervisorJob(TypedDict):
    """What a supervisor reads from its standard input."""

    command: list[str]
    cwd: str
    log: str
    stamp: str
    """Identifies the configuration, so that a later command can tell whether the process is outdated."""
    guard: str | None
    """A file to keep locked while the service or any child of it lives, since the command may be a wrapper script."""
    port: int | None
    """A loopback port to listen on. The service starts at the first connection, and its last argument is the socket."""
    control: int
    """The descriptor of the control lock. It is held until our own lock is taken, so no second supervisor starts."""


def lock_holder(descriptor: int) -> int | None:
    """Return the pid that has locked the file. It is 0 or less for a process in another container or host."""
    if sys.platform == "linux":
        layout = "hhqqi4x"
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        kind, _, _, _, pid = struct.unpack(layout, answer)
    else:
        layout = "qqihh8x"
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack(layout, 0, 0, 0, fcntl.F_WRLCK, os.SEEK_SET))
        _, _, pid, kind, _ = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else pid


def send_signal(pid: int | None, number: signal.Signals, *, group: bool = False) -> None:
    if pid is not None and pid > 0:
        # macOS refuses with EPERM when only zombies are left.
        with suppress(ProcessLookupError, PermissionError):
            os.kill(-pid if group else pid, number)


class Supervisor:
    """Starts a service, or takes over one that is running, and restarts it whenever it exits."""

    def __init__(self, folder: Path, job: SupervisorJob) -> None:
        self._folder = folder
        self._job = job
        self._own_lock = _open(folder / SUPERVISOR_LOCK)
        self._service_lock = _open(folder / SERVICE_LOCK)
        self._listeners = [socket.create_server(("127.0.0.1", job["port"])).detach()] if job["port"] else []
        self._terminated = False
        self._wakeup, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        fcntl.lockf(self._own_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def run(self) -> None:
        if adopted := lock_holder(self._service_lock):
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
            crashes = crashes + 1 if time.monotonic() - started < _STABLE_SECONDS else 0

    def _run_service(self) -> None:
        while self._listeners and not self._pause(_TICK_SECONDS, *self._listeners):
            if self._must_end():
                return
        try:
            process = self._spawn()
        except (OSError, subprocess.SubprocessError) as error:
            _log(f"could not start {self._job['command'][0]}: {error}")
            return
        self._watch(process.pid, process)
        code = process.wait()
        _log(f"process {process.pid} " + (f"ended on signal {-code}" if code < 0 else f"exited with status {code}"))

    def _spawn(self) -> subprocess.Popen[bytes]:
        for flag in (READY, SIGNALLED):
            (self._folder / flag).unlink(missing_ok=True)
        if self._job["stamp"] != _read(self._folder / STAMP):
            (self._folder / STAMP).write_text(self._job["stamp"])
        supervisor = os.getpid()

        def take_lock() -> None:
            fcntl.lockf(self._service_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # If the supervisor died before this lock was taken, the folder looked free and may be in use again.
            if os.getppid() != supervisor:
                os._exit(1)

        guards = [_take_guard(Path(self._job["guard"]))] if self._job["guard"] else []
        try:
            return subprocess.Popen(
                [*self._job["command"], *map(str, self._listeners)],
                cwd=self._job["cwd"],
                pass_fds=[self._service_lock, *guards, *self._listeners],
                process_group=0,
                preexec_fn=take_lock,
            )
        finally:
            for guard in guards:
                os.close(guard)

    def _watch(self, pid: int, child: subprocess.Popen[bytes] | None) -> None:
        """Wait for the process to exit, and signal it when it must end. Then kill what is left of its group."""
        signalled = (self._folder / SIGNALLED).exists()
        while child.poll() is None if child else lock_holder(self._service_lock) == pid:
            if self._is_abandoned():
                # After SIGTERM, a service that is shutting down could write into a new folder at the same path.
                send_signal(pid, signal.SIGKILL, group=True)
            elif self._must_end() and not signalled:
                send_signal(pid, signal.SIGTERM)
                signalled = True
                self._set_flag(SIGNALLED)
            self._pause(_TICK_SECONDS if child else _ADOPTED_TICK_SECONDS)
        send_signal(pid, signal.SIGKILL, group=True)

    def _back_off(self, seconds: float) -> None:
        if not seconds:
            return
        _log(f"it keeps exiting; the next start is in {seconds} s")
        self._set_flag(FAILING)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._must_end():
            self._pause(_TICK_SECONDS)
        (self._folder / FAILING).unlink(missing_ok=True)

    def _set_flag(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).touch()

    def _pause(self, seconds: float, *listeners: int) -> bool:
        """Sleep until the time has passed, or a signal or a connection arrives. Return whether a connection has."""
        with suppress(OSError):
            _rotate(Path(self._job["log"]))
        ready = select.select([self._wakeup, *listeners], [], [], seconds)[0]
        if self._wakeup in ready:
            os.read(self._wakeup, 256)
        return any(listener in ready for listener in listeners)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def _must_end(self) -> bool:
        return self._terminated or self._is_abandoned() or (self._folder / RETIRED).exists()

    def _is_abandoned(self) -> bool:
        """Return whether the service's folder has been deleted, moved or replaced."""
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
    # The children of a process that was just killed take a moment to exit.
    for _ in range(150):
        with suppress(BlockingIOError):
            fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return guard
        time.sleep(0.02)
    os.close(guard)
    raise OSError(f"a process left by an earlier start still has {file} open; end it and try again")


def _rotate(log: Path) -> None:
    """Truncate the log in place. The service writes to it directly, as a pipe would break if this process died."""
    if os.fstat(1).st_size <= LOG_LIMIT_BYTES:
        return
    try:
        with log.open("rb") as file:
            file.seek(-LOG_LIMIT_BYTES, os.SEEK_END)
            Path(f"{log}.1").write_bytes(file.read(LOG_LIMIT_BYTES))
    finally:
        os.ftruncate(1, 0)


def _log(message: str) -> None:
    # A full disk must not end supervision.
    with suppress(OSError):
        os.write(1, os.fsencode(f"{time.strftime('%Y-%m-%dT%H:%M:%S')} supervisor: {message}\n"))


def main() -> None:
    job: SupervisorJob = json.load(sys.stdin)
    # The command reaps this process at once, and reads our output until the forked child has redirected it.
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
