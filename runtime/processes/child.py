"""The child's side of a `ChildPool`. Every child pays for this module's imports, so it has few.

A message is its length, then a pickle; an empty one is a ping. The child answers with `(True, reply)`, or with
`(False, why)` when it can go on no longer. Its first message, unasked, says whether it has started.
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
from collections.abc import Callable
from typing import Any, NoReturn

LENGTH = struct.Struct("!Q")


class ProcessStartError(Exception):
    """A child could not start. An entry function may raise it to give the reason in its own words."""


def main() -> NoReturn:
    entry, channel, lifeline, memory_limit, *arguments = sys.argv[1:]
    del sys.argv[1:]
    _start_watchdog(int(lifeline), int(channel))
    _prepare(int(memory_limit))
    pool = _Channel(int(channel))
    try:
        module, _, function = entry.partition(":")
        _serve(getattr(importlib.import_module(module), function)(*arguments), pool)
    except ProcessStartError as error:
        pool.give_up(str(error))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        pool.give_up(f"the process raised {type(error).__name__}: {error}".removesuffix(": "))
    # Threads that the handler left running must not keep the process alive.
    os._exit(0)


def _serve(handler: Callable[[Any], Any], pool: "_Channel") -> None:
    pool.send(pickle.dumps((True, None)))
    while (request := pool.receive()) is not None:
        pool.send(request and pickle.dumps((True, handler(pickle.loads(request))), pickle.HIGHEST_PROTOCOL))


class _Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._owner = os.getpid()
        self._reader = io.BufferedReader(io.FileIO(descriptor, "r", closefd=False))
        self._writer = io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False))

    def receive(self) -> bytes | None:
        with contextlib.suppress(OSError, struct.error):
            return self._reader.read(*LENGTH.unpack(self._reader.read(LENGTH.size)))
        return None

    def send(self, message: bytes) -> None:
        self._end_if_forked(0)
        try:
            self._writer.write(LENGTH.pack(len(message)))
            self._writer.write(message)
            self._writer.flush()
        except OSError:
            os._exit(1)

    def give_up(self, why: str) -> None:
        self._end_if_forked(1)
        self.send(pickle.dumps((False, why)))
        # Wait to be killed: the pool might otherwise see the exit before the reason.
        self.receive()

    def _end_if_forked(self, code: int) -> None:
        """A handler that forks returns twice, and only the original may answer."""
        if os.getpid() != self._owner:
            os._exit(code)


def _start_watchdog(lifeline: int, channel: int) -> None:
    """Leave a process behind that kills this process group when the pool's end of the lifeline closes.

    A thread could not do so while C code holds the GIL. It is a grandchild, so that a handler's `os.wait()` does not
    wait for it.
    """
    if between := os.fork():
        os.close(lifeline)
        if os.waitpid(between, 0)[1]:
            os._exit(1)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if os.fork():
        os._exit(0)
    try:
        os.close(channel)
        os.read(lifeline, 1)
    finally:
        os.killpg(0, signal.SIGKILL)


def _prepare(memory_limit: int) -> None:
    # A core file would hold the environment's secrets. The Python stack of a crash goes to the log instead.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    if memory_limit:
        # macOS refuses this limit, and so does a system that already has a lower one.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
