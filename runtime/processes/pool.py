"""Warm child processes, for work that may block, spin or crash: a thread can be neither stopped nor contained.

A child serves one caller at a time, leads a session of its own, and takes its process group with it when it ends.
A pool belongs to one event loop.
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
from collections.abc import AsyncIterator, Coroutine, Sequence
from pathlib import Path
from typing import Any

from ...schemas.errors import UnavailableError
from ..encryption import without_keys
from .child import LENGTH, ProcessStartError, main
from .log_relay import LogRelay

_BOOT = f"from {main.__module__} import main; main()"
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_STARTS_AT_ONCE = 2
_FRESH_TRIES = 3
_PING_SECONDS = 10
_EXIT_SECONDS = 5
_SMALL_BYTES = 256 * 1024
"""A larger message is pickled and unpickled in a thread."""


class ProcessDiedError(Exception):
    """A child ended before it replied. The message says how, as in "the process exited with code 3"."""


class ProcessKilledError(UnavailableError):
    """A child was ended from outside, as by `kill` or a shutdown. That is no fault of its work, like a lost worker."""


class PooledProcess:
    """One process. `ChildPool.reserve` hands it out."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._turn = asyncio.Lock()
        self.alive = True

    async def request(self, request: Any) -> Any:
        """The handler's reply. Cancelling this kills the child and its subprocesses."""
        frames = await _pickle(request)
        async with self._turn:
            reply = await self._exchange(frames)
        return await self._open(reply)

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            # macOS answers EPERM for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._writer.transport.abort()

    async def _started(self) -> None:
        await self._open(await self._exchange(None))

    async def _responds(self) -> bool:
        try:
            async with asyncio.timeout(_PING_SECONDS):
                await self._exchange([])
        except (ProcessDiedError, ProcessKilledError, TimeoutError):
            return False
        return True

    async def _exchange(self, frames: Sequence[bytes] | None) -> bytes:
        try:
            try:
                if frames is not None:
                    await self._send(frames)
                return await self._reader.readexactly(*LENGTH.unpack(await self._reader.readexactly(LENGTH.size)))
            except (EOFError, OSError):
                raise await self._death() from None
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

    async def _open(self, reply: bytes) -> Any:
        if len(reply) <= _SMALL_BYTES:
            succeeded, content = pickle.loads(reply)
        else:
            succeeded, content = await asyncio.to_thread(pickle.load, _FrameSource(reply))
        if not succeeded:
            self.kill()
            raise ProcessDiedError(content)
        return content

    async def _death(self) -> ProcessDiedError | ProcessKilledError:
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                code = await self._process.wait()
        except TimeoutError:
            return ProcessDiedError("the process closed its connection to the worker")
        if code >= 0:
            return ProcessDiedError(f"the process exited with code {code}")
        names = {known.value: known.name for known in signal.Signals}
        how = f"the process was killed by {names.get(-code, f'signal {-code}')}"
        return ProcessKilledError(how) if -code in _FROM_OUTSIDE else ProcessDiedError(how)


class ProcessPool:
    """Children that each run `entry`, a "module:function" that takes `arguments` and returns a request handler.

    The pool grows while callers wait, so a blocked call starves no other. A handler that raises ends its child.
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
        """Those that have finished starting."""
        self._idle: deque[tuple[PooledProcess, float]] = deque()
        self._waiters: deque[asyncio.Future[PooledProcess]] = deque()
        self._starting = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._reaper: asyncio.TimerHandle | None = None
        self._closed = False

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[PooledProcess]:
        """A child that has finished starting and has just proved to be alive. Raises `ChildStartError`."""
        for _ in range(len(self._idle) + _FRESH_TRIES):
            child = await self._take()
            if await child._responds():
                break
        else:
            raise ProcessStartError("the process keeps dying right after it starts")
        try:
            yield child
        finally:
            self._offer(child)

    async def aclose(self) -> None:
        """Kill every child, busy or not, and wait until they are gone."""
        self._closed = True
        if self._reaper:
            self._reaper.cancel()
        self._refuse(len(self._waiters), "the worker is shutting down")
        for child in self._children:
            child.kill()
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _take(self) -> PooledProcess:
        if self._closed:
            raise ProcessStartError("the worker is shutting down")
        if self._idle:
            # The most recently used, so that the extras age.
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
                self._offer(waiter.result())
            raise

    def _offer(self, child: PooledProcess) -> None:
        if not child.alive:
            return
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(child)
                return
        self._idle.append((child, time.monotonic()))
        if not self._reaper:
            self._reap()

    def _reap(self) -> None:
        self._reaper = None
        while len(self._idle) > 1:
            child, since = self._idle[0]
            if (left := since + self._idle_seconds - time.monotonic()) > 0:
                self._reaper = asyncio.get_running_loop().call_later(left, self._reap)
                return
            self._idle.popleft()
            child.kill()

    def _refuse(self, count: int, why: str, kind: type[Exception] = ProcessStartError) -> None:
        for _ in range(min(count, len(self._waiters))):
            if not (waiter := self._waiters.pop()).done():
                waiter.set_exception(kind(why))

    def _grow(self) -> None:
        while self._starting < min(len(self._waiters), _STARTS_AT_ONCE):
            self._starting += 1
            self._run(self._start())

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _start(self) -> None:
        try:
            child = await self._spawn()
            async with asyncio.timeout(self._start_seconds):
                await child._started()
        except TimeoutError:
            self._start_failed(f"the process did not start within {self._start_seconds:g} s")
        except ProcessKilledError as error:
            self._refuse(1, str(error), ProcessKilledError)
        except Exception as error:
            self._start_failed(str(error))
        else:
            self._ready.add(child)
            self._offer(child)
        finally:
            self._starting -= 1
        self._grow()

    def _start_failed(self, why: str) -> None:
        # While some child works, the others who wait may yet be served by it.
        self._refuse(1 if any(child.alive for child in self._ready) else len(self._waiters), why)

    async def _spawn(self) -> PooledProcess:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            channel, their_channel = socket.socketpair()
            ours.enter_context(channel)
            theirs.enter_context(their_channel)
            lifeline, their_lifeline = socket.socketpair()
            ours.enter_context(lifeline)
            theirs.enter_context(their_lifeline)
            reader, writer = await asyncio.open_unix_connection(sock=channel, limit=_SMALL_BYTES)
            ours.callback(writer.transport.abort)
            log = LogRelay()
            ours.callback(log.close)
            descriptors = (their_channel.fileno(), their_lifeline.fileno())
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-c", _BOOT, self._entry),
                *map(str, (*descriptors, self._memory_limit or 0, *self._arguments)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log.descriptor,
                stderr=log.descriptor,
                cwd=self._cwd,
                env=without_keys(os.environ),
                pass_fds=descriptors,
                start_new_session=True,
            )
            ours.pop_all()
        child = PooledProcess(process, reader, writer)
        self._children.add(child)
        self._run(self._bury(child, process, lifeline, log))
        if self._closed:
            child.kill()
        return child

    async def _bury(
        self, child: PooledProcess, process: asyncio.subprocess.Process, lifeline: socket.socket, log: LogRelay
    ) -> None:
        """Wait for the exit itself: a process that the child forked could keep the channel open for ever."""
        try:
            await process.wait()
        finally:
            child.kill()
            lifeline.close()
            log.close()
            self._children.discard(child)
            self._ready.discard(child)


async def _pickle(request: Any) -> list[bytes]:
    try:
        return _frames(request, _SMALL_BYTES)
    except _NotSmallError:
        return await asyncio.to_thread(_frames, request, sys.maxsize)


def _frames(request: Any, limit: int) -> list[bytes]:
    sink = _FrameSink(limit)
    pickle.dump(request, sink, pickle.HIGHEST_PROTOCOL)
    return sink.frames


class _NotSmallError(Exception):
    pass


class _FrameSink:
    """`pickle.dumps` holds the GIL throughout. Calling Python code for each frame lets the event loop run between."""

    def __init__(self, limit: int) -> None:
        self.frames: list[bytes] = []
        self._room = limit

    def write(self, frame: Any) -> None:
        self._room -= len(frame)
        if self._room < 0:
            raise _NotSmallError
        self.frames.append(bytes(frame))


class _FrameSource(io.BytesIO):
    """As `_FrameSink`, for unpickling."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size)
