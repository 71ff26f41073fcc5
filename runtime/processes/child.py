"""The entry point of a `ProcessPool`'s child process. Every child pays for this module's imports, so keep them few.

Each message is a length followed by a pickle, and an empty message is a ping. The child answers `(True, reply)`, or
`(False, reason)` when it cannot continue. It sends its first message unprompted, to report whether it has started.
"""

import contextlib
import faulthandler
import importlib
import io
import os
import pickle
import resource
import signal
import struct
import sys
from typing import NoReturn

LENGTH = struct.Struct("!Q")


class ProcessStartError(Exception):
    """A child process could not start. An entry function may raise this to report its own message."""


def main() -> NoReturn:
    """Call the entry function to get a handler, then serve requests with it until the pool disconnects."""
    entry, channel_fd, watchdog_fd, memory_limit, *arguments = sys.argv[1:]
    del sys.argv[1:]
    _start_watchdog(int(watchdog_fd), int(channel_fd))
    _configure_process(int(memory_limit))
    channel = _Channel(int(channel_fd))
    try:
        module, _, function = entry.partition(":")
        handler = getattr(importlib.import_module(module), function)(*arguments)
        channel.send(pickle.dumps((True, None)))
        while (request := channel.receive()) is not None:
            channel.send(request and pickle.dumps((True, handler(pickle.loads(request))), pickle.HIGHEST_PROTOCOL))
    except ProcessStartError as error:
        channel.send_failure(str(error))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        channel.send_failure(f"the process raised {type(error).__name__}: {error}".removesuffix(": "))
    # Threads that the handler left running must not keep the process alive.
    os._exit(0)


class _Channel:
    """The child's end of the socket to the pool."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._pid = os.getpid()
        self._reader = io.BufferedReader(io.FileIO(descriptor, "r", closefd=False))
        self._writer = io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False))

    def receive(self) -> bytes | None:
        """Return the next message, or `None` once the pool has disconnected."""
        with contextlib.suppress(OSError, struct.error):
            return self._reader.read(*LENGTH.unpack(self._reader.read(LENGTH.size)))
        return None

    def send(self, message: bytes) -> None:
        self._exit_if_forked(0)
        try:
            self._writer.write(LENGTH.pack(len(message)))
            self._writer.write(message)
            self._writer.flush()
        except OSError:
            os._exit(1)

    def send_failure(self, reason: str) -> None:
        self._exit_if_forked(1)
        self.send(pickle.dumps((False, reason)))
        # Wait to be killed. If we exited now, the pool might see the exit before it reads the reason.
        self.receive()

    def _exit_if_forked(self, code: int) -> None:
        # A handler that forks returns twice, and only the original process may answer.
        if os.getpid() != self._pid:
            os._exit(code)


def _start_watchdog(watchdog_fd: int, channel_fd: int) -> None:
    """Fork a process that kills this process group when the pool's end of `watchdog_fd` closes.

    A thread could not do this while C code holds the GIL. The watchdog is a grandchild, so that `os.wait()` in a
    handler does not wait for it.
    """
    if intermediate := os.fork():
        os.close(watchdog_fd)
        if os.waitpid(intermediate, 0)[1]:
            os._exit(1)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if os.fork():
        os._exit(0)
    try:
        os.close(channel_fd)
        os.read(watchdog_fd, 1)
    finally:
        os.killpg(0, signal.SIGKILL)


def _configure_process(memory_limit: int) -> None:
    # A core file would contain the environment's secrets. Log the Python stack of a crash instead.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    if memory_limit:
        # macOS rejects this limit, and so does a system that already has a lower one.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
