"""Process groups that end with this process, even when it is killed.

Start any other program in a `process_group`. Two kinds of child need a session of their own, so they cannot join one
and have their own watchdog: pooled Python processes (`child.py`) and shell commands (`watchdog.py`).
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def process_group(*, grace_seconds: int = 0) -> Iterator[int]:
    """Yield the id of a new process group, to pass as `process_group=` when starting a program.

    Leaving the block kills every process in the group. If this process dies first, a watchdog kills them. With
    `grace_seconds`, the watchdog first waits that long, sends SIGTERM, and waits again.
    """
    warn = f"sleep {grace_seconds}; kill -s TERM 0; sleep {grace_seconds}; " if grace_seconds else ""
    # The watchdog leads the group and reads from a pipe that only this process holds, so `read` returns when we die.
    with subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {warn}kill -s KILL 0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        process_group=0,
    ) as watchdog:
        try:
            yield watchdog.pid
        finally:
            kill_group(watchdog.pid)


def kill_group(group: int, number: int = signal.SIGKILL) -> None:
    """Send a signal to a process group, unless it is already gone."""
    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def signal_name(number: int) -> str:
    """Return a name such as "SIGKILL", or "signal 40" for a signal that has none."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
