"""A script that runs one shell command, then kills every process that the command started, daemons included.

It does so when the command exits, or when the worker closes its socket or dies. It runs in its own session with the
command's environment, and imports nothing from this package, so that it starts quickly.

Usage: `watchdog.py SOCKET_FD PROGRAM ARGV...`. It writes one line to the socket: the command's exit code, or the reason
why the command did not start.
"""

import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    worker_fd, program, argv = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    try:
        os.set_inheritable(worker_fd, False)
        _adopt_orphans()
        outcome = _run(worker_fd, program, argv)
        _kill_descendants()
        os.write(worker_fd, f"{outcome}\n".encode())
    finally:
        os.killpg(0, signal.SIGKILL)


def _run(worker_fd: int, program: str, argv: list[str]) -> int | str:
    """Run the command until it exits or the worker disconnects. Return its exit code, or why it did not start."""
    wakeup_read, wakeup_write = os.pipe()
    os.set_blocking(wakeup_write, False)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    # Scripts clean up with `kill 0`, which reaches this process too.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        command = os.posix_spawn(program, argv, os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        return str(error.strerror)
    events = select.poll()
    for descriptor in (worker_fd, wakeup_read):
        events.register(descriptor, select.POLLIN)
    while True:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == command:
                return os.waitstatus_to_exitcode(reaped[1])
        if worker_fd in dict(events.poll()):
            return -signal.SIGKILL.value
        os.read(wakeup_read, 4096)


def _adopt_orphans() -> None:
    """Become the parent of orphaned descendants (Linux only), so that we can find those that left the process group."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _kill_descendants() -> None:
    while killed := [child for child in _children() if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    try:
        # This raises if we have no children, which saves scanning /proc.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and _parent(name) == os.getpid()]  # noqa: PTH208
    except OSError:
        return []


def _parent(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123 - importing pathlib would slow every command
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def _kill(child: int) -> bool:
    try:
        os.kill(child, signal.SIGKILL)
    except OSError:
        # The process now belongs to another user, as under sudo.
        return False
    return True


if __name__ == "__main__":
    main()
