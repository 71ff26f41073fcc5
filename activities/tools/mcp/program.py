"""The stdio transport: a server as a child process that cannot outlive the worker.

The SDK's own transport leaves a server running when its client is killed, and reads a line of any length.
"""

import asyncio
import contextlib
import json
import logging
import math
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import anyio
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from ....runtime.json_data import to_jsonable
from ....runtime.processes.log_relay import LogRelay
from ....runtime.secrets import mask_secrets
from ....schemas import limits
from ....schemas.text import clip
from ..errors import ToolError
from .config import MCP_FILE, McpServerConfig

_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_GRACE_SECONDS = 1
_EXIT_SECONDS = 5
# The keeper leads the server's process group and waits for the end of a pipe that only the worker holds.
_KEEPER = (
    f"trap '' HUP INT TERM; read _; sleep {_GRACE_SECONDS}; kill -s TERM 0; sleep {_GRACE_SECONDS}; kill -s KILL 0"
)
_STDOUT = 1

_log = logging.getLogger(__name__)


class Program(asyncio.SubprocessProtocol):
    def __init__(self, name: str, entry: McpServerConfig, root: Path, environ: Mapping[str, str]) -> None:
        self._name, self._entry = name, entry
        self._folder = root / os.path.expanduser(entry.cwd)  # noqa: PTH111 - unlike Path's, never raises
        self._environment = {**{name: environ[name] for name in _INHERITED if name in environ}, **entry.env}
        self._incoming, self._messages = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
        self._line = bytearray()
        self._exited = asyncio.Event()
        self._fault = ""
        self._process: asyncio.SubprocessTransport | None = None
        self._log: LogRelay | None = None
        self.ended = False
        self.keeps_state = True

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        outgoing, requests = anyio.create_memory_object_stream[SessionMessage](0)
        async with contextlib.AsyncExitStack() as stack:
            for stream in (self._incoming, self._messages, outgoing, requests):
                stack.enter_context(stream)
            self._log = LogRelay(f"[mcp {self._name}] ")
            stack.callback(self._log.close)
            # The keeper comes first, so that there is no moment at which the server has none.
            keeper = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _KEEPER),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": self._environment.get("PATH", os.defpath)},
                process_group=0,
            )
            stack.push_async_callback(self._stop, keeper)
            self._process = await self._start(keeper.pid, self._log)
            stack.callback(asyncio.create_task(self._write(self._process, requests)).cancel)
            yield self._messages, outgoing

    async def why_ended(self) -> str:
        if not self._fault:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), _GRACE_SECONDS)
        code = self._process and self._process.get_returncode()
        if self._fault or code is None:
            how = self._fault or "it closed its output"
        else:
            names = {known.value: known.name for known in signal.Signals}
            how = f"it exited with code {code}" if code >= 0 else f"it was killed by {names.get(-code, -code)}"
        return how + self.recent_output()

    def recent_output(self) -> str:
        return f"\nIts last output:\n{words}" if (words := self._log and self._log.recent_output()) else ""

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._extend(end)
            line, self._line = self._line, bytearray()
            if line.strip() and not self.ended and (message := self._parse(line)):
                with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    self._incoming.send_nowait(message)
        self._extend(rest)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._end()

    def process_exited(self) -> None:
        self._exited.set()
        # Its last answer may still be in the pipe, which a process that it started may keep open for ever.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end)

    @property
    def lost(self) -> bool:
        return self.ended or self._exited.is_set()

    def _end(self) -> None:
        self.ended = True
        self._incoming.close()

    def _extend(self, piece: bytes) -> None:
        if self.ended:
            return
        self._line += piece
        if len(self._line) > limits.VALUE_BYTES:
            self._fault = f"it sent a message of more than {limits.VALUE_BYTES // limits.MIB} MiB, and was stopped"
            self._line = bytearray()
            self._end()

    def _parse(self, line: bytearray) -> SessionMessage | None:
        with contextlib.suppress(ValueError):
            return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
        # JavaScript writes half of a surrogate pair when it cuts a text. To drop that line would leave a call waiting.
        text = line.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            return SessionMessage(jsonrpc_message_adapter.validate_python(to_jsonable(json.loads(text)), by_name=False))
        _log.warning('MCP server "%s" wrote what is no message: %r', self._name, clip(mask_secrets(text), 200))
        return None

    async def _start(self, group: int, log: LogRelay) -> asyncio.SubprocessTransport:
        command = self._entry.command
        if not self._folder.is_dir():
            raise ToolError(f'there is no folder {self._folder}; correct its "cwd" in {MCP_FILE}')
        try:
            process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                os.path.expanduser(command),  # noqa: PTH111, ASYNC240 - Path would drop a leading ./
                *self._entry.args,
                stderr=log.descriptor,
                cwd=self._folder,
                env=self._environment,
                process_group=group,
            )
        except FileNotFoundError:
            fix = 'put its arguments in "args"' if " " in command else 'install it, or give its path as "command"'
            raise ToolError(f'there is no program "{command}"; {fix} in {MCP_FILE}') from None
        except OSError as error:
            raise ToolError(f'"{command}" cannot be run: {error.strerror}') from None
        return process

    async def _write(self, process: asyncio.SubprocessTransport, requests: Any) -> None:
        stdin: Any = process.get_pipe_transport(0)
        with contextlib.suppress(anyio.ClosedResourceError):
            async for request in requests:
                if stdin.is_closing():
                    self._end()
                else:
                    stdin.write(request.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def _stop(self, keeper: asyncio.subprocess.Process) -> None:
        """Close its input, then terminate, then kill, as the protocol asks. The whole group goes, whatever happens."""
        self._end()
        try:
            if self._process and (stdin := self._process.get_pipe_transport(0)):
                stdin.close()
                if not await self._exits_within(_GRACE_SECONDS):
                    _signal_group(keeper, signal.SIGTERM)
                    await self._exits_within(_GRACE_SECONDS)
        finally:
            _signal_group(keeper, signal.SIGKILL)
            if keeper.stdin:
                keeper.stdin.close()
        await keeper.wait()
        if self._process:
            await self._exits_within(_EXIT_SECONDS)
            self._process.close()

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
        return self._exited.is_set()


def _signal_group(keeper: asyncio.subprocess.Process, number: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper.pid, number)
