"""A pool of warm child processes, for work that may block, spin or crash. A thread could not be stopped or isolated.

Each child serves one caller at a time and runs in its own session. When it ends, its whole process group is killed.
A pool belongs to one event loop. `child.py` is the other side of the protocol.
"""

import asyncio
import contextlib
import io
import os
import pickle
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...schemas.errors import UnavailableError
from ..encryption import without_keys
from .child import LENGTH, ProcessStartError, main
from .group import kill_group, signal_name
from .log_relay import LogRelay

_CHILD_CODE = f"from {main.__module__} import main; main()"
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_CONCURRENT_STARTS = 2
_START_TRIES = 3
_PING_SECONDS = 10
_EXIT_SECONDS = 5
_SMALL_BYTES = 256 * 1024
"""Larger messages are pickled in a thread and sent in pieces, so that they do not block the event loop."""


class ProcessDiedError(Exception):
    """A child ended before it replied. The message says how, as in "the process exited with code 3"."""


class ProcessKilledError(UnavailableError):
    """A child was killed from outside, as by `kill` or a shutdown. This counts as a lost worker, not as failed work."""


class PooledProcess:
    """One child process, as returned by `ProcessPool.reserve`."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._lock = asyncio.Lock()
        self.alive = True

    async def request(self, request: Any) -> Any:
        """Send a request and return the handler's reply. Cancelling this kills the child and its subprocesses."""
        frames = await _pickle(request)
        async with self._lock:
            reply = await self._exchange(frames)
        return await self._decode(reply)

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            kill_group(self._process.pid)
            self._writer.transport.abort()

    async def wait_until_started(self) -> None:
        await self._decode(await self._exchange(None))

    async def ping(self) -> bool:
        """Return whether the child still answers. One that does not is killed."""
        try:
            async with asyncio.timeout(_PING_SECONDS):
                await self._exchange([])
        except (ProcessDiedError, ProcessKilledError, TimeoutError):
            return False
        return True

    async def _exchange(self, frames: Sequence[bytes] | None) -> bytes:
        """Send the frames, if given, and read one message. Any failure kills the child, whose state is now unknown."""
        try:
            try:
                if frames is not None:
                    await self._send(frames)
                return await self._reader.readexactly(*LENGTH.unpack(await self._reader.readexactly(LENGTH.size)))
            except (EOFError, OSError):
                raise await self._exit_error() from None
        except BaseException:
            self.kill()
            raise

    async def _send(self, frames: Sequence[bytes]) -> None:
        if not self.alive:
            raise EOFError
        size = sum(map(len, frames))
        if size <= _SMALL_BYTES:
            self._writer.write(b"".join((LENGTH.pack(size), *frames)))
            return
        self._writer.write(LENGTH.pack(size))
        for frame in map(memoryview, frames):
            for start in range(0, len(frame), _SMALL_BYTES):
                self._writer.write(frame[start : start + _SMALL_BYTES])
                await self._writer.drain()
                await asyncio.sleep(0)

    async def _decode(self, reply: bytes) -> Any:
        if len(reply) <= _SMALL_BYTES:
            succeeded, content = pickle.loads(reply)
        else:
            succeeded, content = await asyncio.to_thread(pickle.load, _FrameSource(reply))
        if not succeeded:
            self.kill()
            raise ProcessDiedError(content)
        return content

    async def _exit_error(self) -> ProcessDiedError | ProcessKilledError:
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                code = await self._process.wait()
        except TimeoutError:
            return ProcessDiedError("the process closed its connection to the worker")
        if code >= 0:
            return ProcessDiedError(f"the process exited with code {code}")
        message = f"the process was killed by {signal_name(-code)}"
        return ProcessKilledError(message) if -code in _EXTERNAL_SIGNALS else ProcessDiedError(message)


class ProcessPool:
    """A pool whose children each call `entry`, a "module:function" that takes `arguments` and returns a handler.

    The pool grows while callers wait, so one blocked call never starves another. A handler that raises ends its child.
    `memory_limit` is in bytes of address space, and macOS does not enforce it.
    """

    def __init__(
        self,
        entry: str,
        *arguments: str,
        cwd: Path | None = None,
        memory_limit: int | None = None,
        start_seconds: float = 60,
        idle_seconds: float = 60,
    ) -> None:
        self._entry = entry
        self._arguments = arguments
        self._cwd = cwd
        self._memory_limit = memory_limit
        self._start_seconds = start_seconds
        self._idle_seconds = idle_seconds
        self._children: set[PooledProcess] = set()
        self._ready: set[PooledProcess] = set()
        """The children that have finished starting."""
        self._idle: deque[tuple[PooledProcess, float]] = deque()
        self._waiters: deque[asyncio.Future[PooledProcess]] = deque()
        self._starting = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._closed = False

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[PooledProcess]:
        """Yield a child that has started and has just answered a ping, or raise `ProcessStartError`."""
        for _ in range(len(self._idle) + _START_TRIES):
            child = await self._acquire()
            if await child.ping():
                break
        else:
            raise ProcessStartError("the process keeps dying right after it starts")
        try:
            yield child
        finally:
            self._release(child)

    async def aclose(self) -> None:
        """Kill every child, busy or not, and wait until they are gone."""
        self._closed = True
        if self._idle_timer:
            self._idle_timer.cancel()
        self._fail_waiters(len(self._waiters), "the worker is shutting down")
        for child in self._children:
            child.kill()
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _acquire(self) -> PooledProcess:
        if self._closed:
            raise ProcessStartError("the worker is shutting down")
        if self._idle:
            # Take the most recently used child, so that surplus ones stay idle and time out.
            return self._idle.pop()[0]
        waiter: asyncio.Future[PooledProcess] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._grow()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                self._release(waiter.result())
            raise

    def _release(self, child: PooledProcess) -> None:
        """Give the child to the first waiter, or else mark it idle."""
        if not child.alive:
            return
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(child)
                return
        self._idle.append((child, time.monotonic()))
        if not self._idle_timer:
            self._kill_idle()

    def _kill_idle(self) -> None:
        """Kill the children that have been idle for too long, but always keep one."""
        self._idle_timer = None
        while len(self._idle) > 1:
            child, since = self._idle[0]
            if (left := since + self._idle_seconds - time.monotonic()) > 0:
                self._idle_timer = asyncio.get_running_loop().call_later(left, self._kill_idle)
                return
            self._idle.popleft()
            child.kill()

    def _fail_waiters(self, count: int, message: str, kind: type[Exception] = ProcessStartError) -> None:
        for _ in range(min(count, len(self._waiters))):
            if not (waiter := self._waiters.pop()).done():
                waiter.set_exception(kind(message))

    def _grow(self) -> None:
        while self._starting < min(len(self._waiters), _CONCURRENT_STARTS):
            self._starting += 1
            self._in_background(self._start())

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _start(self) -> None:
        try:
            child = await self._spawn()
            async with asyncio.timeout(self._start_seconds):
                await child.wait_until_started()
        except TimeoutError:
            self._start_failed(f"the process did not start within {self._start_seconds:g} s")
        except ProcessKilledError as error:
            self._fail_waiters(1, str(error), ProcessKilledError)
        except Exception as error:
            self._start_failed(str(error))
        else:
            self._ready.add(child)
            self._release(child)
        finally:
            self._starting -= 1
        self._grow()

    def _start_failed(self, message: str) -> None:
        # If some child is working, it can still serve the other waiters, so fail only one.
        self._fail_waiters(1 if any(child.alive for child in self._ready) else len(self._waiters), message)

    async def _spawn(self) -> PooledProcess:
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as on_failure:
            channel, child_channel = socket.socketpair()
            on_failure.enter_context(channel)
            child_ends.enter_context(child_channel)
            # The child's watchdog kills its process group when our end of this socket closes.
            watchdog, child_watchdog = socket.socketpair()
            on_failure.enter_context(watchdog)
            child_ends.enter_context(child_watchdog)
            reader, writer = await asyncio.open_unix_connection(sock=channel, limit=_SMALL_BYTES)
            on_failure.callback(writer.transport.abort)
            log = LogRelay()
            on_failure.callback(log.close)
            process = await start_child(
                self._entry,
                (child_channel.fileno(), child_watchdog.fileno()),
                (str(self._memory_limit or 0), *self._arguments),
                cwd=self._cwd,
                env=without_keys(os.environ),
                output=log.descriptor,
            )
            on_failure.pop_all()
        child = PooledProcess(process, reader, writer)
        self._children.add(child)
        self._in_background(self._reap(child, process, watchdog, log))
        if self._closed:
            child.kill()
        return child

    async def _reap(
        self, child: PooledProcess, process: asyncio.subprocess.Process, watchdog: socket.socket, log: LogRelay
    ) -> None:
        """Clean up when the child exits. Waiting for the channel to close is not enough: a fork could keep it open."""
        try:
            await process.wait()
        finally:
            child.kill()
            watchdog.close()
            log.close()
            self._children.discard(child)
            self._ready.discard(child)


async def start_child(
    entry: str,
    sockets: Sequence[int],
    arguments: Sequence[str],
    *,
    cwd: Path | None,
    env: Mapping[str, str],
    output: int,
) -> asyncio.subprocess.Process:
    """Start `child.py` in a new interpreter and a new session. Most tests replace this with a quicker fork."""
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-u", "-c", _CHILD_CODE, entry, *map(str, sockets), *arguments),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd=cwd,
        env=env,
        pass_fds=sockets,
        start_new_session=True,
    )


async def _pickle(request: Any) -> list[bytes]:
    try:
        return _pickle_frames(request, _SMALL_BYTES)
    except _TooLargeError:
        return await asyncio.to_thread(_pickle_frames, request, sys.maxsize)


def _pickle_frames(request: Any, limit: int) -> list[bytes]:
    sink = _FrameSink(limit)
    pickle.dump(request, sink, pickle.HIGHEST_PROTOCOL)
    return sink.frames


class _TooLargeError(Exception):
    """A message is too large to pickle on the event loop."""


class _FrameSink:
    """A file for `pickle.dump` that collects up to `limit` bytes of frames.

    `pickle.dumps` holds the GIL until it is done. Calling Python code for each frame lets the event loop run meanwhile.
    """

    def __init__(self, limit: int) -> None:
        self.frames: list[bytes] = []
        self._bytes_left = limit

    def write(self, frame: Any) -> None:
        self._bytes_left -= len(frame)
        if self._bytes_left < 0:
            raise _TooLargeError
        self.frames.append(bytes(frame))


class _FrameSource(io.BytesIO):
    """A file for `pickle.load` that runs Python code for each frame, for the same reason as `_FrameSink`."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size)
