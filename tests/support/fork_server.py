"""Starts Python programs by forking a process that has already imported Chainwright, which takes over a second.

Each program is still a process of its own, with its own folder, environment, streams, signals and exit code.
`multiprocessing`'s fork server does not fit, because its children skip the exit handlers that flush traces.
"""

import atexit
import gc
import hashlib
import io
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

BUILD_MODELS = "__main__:build_models"
SHARED_FOLDER_VARIABLE = "TESTS_FORK_SERVERS"


class ForkServer:
    """The tests' side. The server starts on first use, and ends when this is closed or its process dies.

    It first imports each module in `preloaded`, and calls each "module:function". `prefix` is a command, such as
    `nsenter`, that runs the server.

    A `shared` server serves all processes of one pytest run. The first that needs it starts it, and closes it on exit.
    """

    def __init__(
        self, preloaded=("chainwright.worker", "httpcore", BUILD_MODELS), *, prefix=(), environment=None, shared=False
    ):
        self._command = [*prefix, sys.executable, "-P", __file__, *preloaded]
        self._environment = environment
        self._stack = ExitStack()
        folder = os.environ.get(SHARED_FOLDER_VARIABLE) if shared else None
        folder = folder or self._stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))
        self._address = Path(folder, hashlib.sha256(repr(preloaded).encode()).hexdigest()[:12])
        if shared:
            atexit.register(self.close)

    def start(self, program, *arguments, cwd, env, streams):
        """Run a module, a "module:function" or a script. `streams` become its descriptors 0, 1, 2 and so on."""
        return ForkedProcess(self.request(program, arguments, cwd, env, streams))

    def request(self, program, arguments, cwd, env, streams, *, new_session=False):
        """Ask for a fork, and return the socket on which its id and then its exit code will arrive."""
        channel = self._connect()
        socket.send_fds(channel, [b"!"], streams)
        cores = list(os.sched_getaffinity(0)) if sys.platform == "linux" else None
        request = [program, list(map(str, arguments)), str(cwd), env, new_session, cores]
        channel.sendall(json.dumps(request).encode())
        channel.shutdown(socket.SHUT_WR)
        return channel

    def close(self):
        self._stack.close()

    def _connect(self):
        channel = socket.socket(socket.AF_UNIX)
        try:
            channel.connect(str(self._address))
        except (FileNotFoundError, ConnectionRefusedError):
            self._launch()
            channel.connect(str(self._address))
        return channel

    def _launch(self):
        """Start the server. If two processes do so at once, the later one gets the address, and both servers work."""
        own_address = self._address.with_suffix(f".{os.getpid()}")
        with socket.create_server(str(own_address), family=socket.AF_UNIX) as listener:
            command, passed = [*self._command, str(listener.fileno())], [listener.fileno()]
            self._stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=passed, env=self._environment)
            )
        own_address.replace(self._address)


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, channel):
        self._channel = channel
        self.pid = self._read_number()
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            exited = select.poll()
            exited.register(self._channel, select.POLLIN)
            if exited.poll(0):
                self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._channel:
                self.returncode = self._read_number()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read_number(self):
        return int(self._channel.recv(10, socket.MSG_WAITALL))


def _serve():
    """Fork for each request, until standard input closes. This returns only in a program's process."""
    gc.disable()
    listener = socket.socket(fileno=int(sys.argv.pop()))
    for name in sys.argv[1:]:
        if callable(found := pkgutil.resolve_name(name)):
            found()
    # Otherwise each program's garbage collector would touch, and so copy, all of the server's memory.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, _reap)
    events = select.poll()
    for source in (listener, sys.stdin):
        events.register(source, select.POLLIN)
    while listener.fileno() in dict(events.poll()):
        channel, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_program(channel, socket.recv_fds(channel, 1, 8)[1])
        channel.close()
    os._exit(0)


def _reap(*_):
    """Wait for the forks that have ended. Ignoring the signal would hide their processor time from `time`."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_program(channel, streams):
    """Fork the program, and stay behind to report its exit code. Returns the request in the program."""
    with channel.makefile("rb") as request:
        *program, new_session, cores = json.load(request)
    # A shared server may have been started by a process that is pinned to other cores.
    if cores:
        os.sched_setaffinity(0, cores)
    pid = os.fork()
    if pid == 0:
        if new_session:
            os.setsid()
        with channel:
            channel.sendall(b"%10d" % os.getpid())
    for number, descriptor in enumerate(streams):
        if pid == 0:
            os.dup2(descriptor, number)
        os.close(descriptor)
    if pid == 0:
        return program
    with suppress(OSError):
        channel.sendall(b"%10d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(module, arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    if ":" in module and os.sep not in module:
        # As with `python -u`, which is how a pool starts its children.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = _unbuffered(1), _unbuffered(2)
        pkgutil.resolve_name(module)()
        return
    # The server's stream objects were set up for other files, with their buffering and position.
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    if os.sep in module:
        runpy.run_path(module, run_name="__main__")
        return
    # runpy warns about a module that has been imported before.
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _unbuffered(descriptor):
    return io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), errors="backslashreplace", write_through=True)


def build_models():
    """Build the validators of all loaded records, which each program would otherwise do on first use."""
    models = [pkgutil.resolve_name("chainwright.schemas.base:Frozen")]
    for model in models:
        model.model_rebuild(raise_errors=False)
        models += model.__subclasses__()


if __name__ == "__main__":
    _run(*_serve())
