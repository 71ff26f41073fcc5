"""Runs one command, and ends all that the command started: when it exits, or when the worker's lifeline closes.

This is a script, started in a session of its own and with the command's environment, not the worker's. It imports
nothing of ours. Its arguments are the lifeline's descriptor, the program's file, and the command's words. It answers on
the lifeline with one line: the exit code, or why the command did not start.
"""

import os
import select
import signal
import sys

_SET_CHILD_SUBREAPER = 36


def main() -> None:
    lifeline, program, words = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    try:
        os.set_inheritable(lifeline, False)
        _adopt_orphans()
        outcome = _run(lifeline, program, words)
        _end_descendants()
        os.write(lifeline, f"{outcome}\n".encode())
    finally:
        os.killpg(0, signal.SIGKILL)


def _run(lifeline: int, program: str, words: list[str]) -> int | str:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # Scripts clean up with `kill 0`, which reaches this process too.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        command = os.posix_spawn(program, words, os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        return str(error.strerror)
    events = select.poll()
    for descriptor in (lifeline, woken):
        events.register(descriptor, select.POLLIN)
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                return os.waitstatus_to_exitcode(ended[1])
        if lifeline in dict(events.poll()):
            return -signal.SIGKILL.value
        os.read(woken, 4096)


def _adopt_orphans() -> None:
    """On Linux, a process that leaves the group, as a daemon does, still becomes our child once its parent is gone."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _end_descendants() -> None:
    while killed := [child for child in _children() if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and _parent(name) == os.getpid()]  # noqa: PTH208
    except OSError:
        return []


def _parent(process: str) -> int | None:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:  # noqa: PTH123 - importing pathlib would slow every command
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def _kill(child: int) -> bool:
    try:
        os.kill(child, signal.SIGKILL)
    except OSError:
        # It has become another user's, as under sudo.
        return False
    return True


if __name__ == "__main__":
    main()
