"""The worker's side of one command: its keeper, its input, and as much of its output as is kept."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....runtime.processes import watchdog
from ....runtime.processes.pool import ProcessKilledError
from ..errors import ToolError

_KEEPER = (sys.executable, "-I", "-S", watchdog.__file__)
_PATIENCE_SECONDS = 5


class Output:
    """The start and the end of a stream. The end is the larger part, since that is where errors are."""

    def __init__(self, most: int) -> None:
        self._head_room, self._tail_room = most // 4, most - most // 4
        self._head, self._tail = bytearray(), bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._head_room - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_room) > 0:
            del self._tail[:excess]
            self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes are left out.]\n" if self.dropped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace").rstrip("\r\n")


@dataclass(frozen=True)
class Ended:
    code: int | None
    """Negative for a signal. None if it ran out of time."""
    stdout: Output
    stderr: Output
    seconds: float


class _Pipes(asyncio.SubprocessProtocol):
    def __init__(self, most: int) -> None:
        self.outputs = {1: Output(most), 2: Output(most)}
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.outputs[fd].add(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def run_command(
    program: str, words: Sequence[str], *, cwd: Path, env: Mapping[str, str], stdin: bytes, seconds: float, most: int
) -> Ended:
    """Nothing that the command started is left when this returns or is cancelled."""
    loop, pipes, began = asyncio.get_running_loop(), _Pipes(most), time.monotonic()
    lifeline, theirs = socket.socketpair()
    with lifeline:
        with theirs:
            options: dict[str, Any] = {"cwd": cwd, "env": env, "pass_fds": [theirs.fileno()], "start_new_session": True}
            try:
                keeper, _ = await loop.subprocess_exec(
                    lambda: pipes, *_KEEPER, str(theirs.fileno()), program, *words, **options
                )
            except (OSError, ValueError) as error:
                raise ToolError(f"cannot run {words[0]}: {getattr(error, 'strerror', None) or error}") from None
        answer = None
        try:
            feed: Any = keeper.get_pipe_transport(0)
            if not feed.is_closing():
                feed.write(stdin)
                feed.write_eof()
            lifeline.setblocking(False)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    answer = (await loop.sock_recv(lifeline, 1024)).decode().strip()
        finally:
            lifeline.close()
            await _bury(keeper, pipes, lost=answer == "")
    if answer == "" and (keeper.get_returncode() or 0) > 0:
        raise ToolError(f"cannot run {words[0]}, since Python did not start: {pipes.outputs[2].text()}")
    if answer == "":
        raise ProcessKilledError("the command was killed from outside")
    if answer is not None and not answer.removeprefix("-").isdigit():
        raise ToolError(f"cannot run {words[0]}: {answer}")
    code = None if answer is None else int(answer)
    return Ended(code, pipes.outputs[1], pipes.outputs[2], time.monotonic() - began)


async def _bury(keeper: asyncio.SubprocessTransport, pipes: _Pipes, *, lost: bool) -> None:
    def kill_group() -> None:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(keeper.get_pid(), signal.SIGKILL)

    if lost:
        kill_group()
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await pipes.closed.wait()
    except TimeoutError:
        # The keeper was stopped, or a process out of its reach holds the pipes.
        kill_group()
    # Closing kills the keeper, so a second cancel, which skips this, leaves it to finish its work.
    keeper.close()
