"""The `local_shell` tool. A model reads its docstring as the tool's description.

Each command runs under `runtime.processes.watchdog`, which kills everything that the command started when the command
exits or the worker dies.
"""

import asyncio
import os
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....compiler.durations import parse_duration
from ....compiler.policy.patterns import CommandLine, is_launcher, program_name
from ....runtime.processes import watchdog
from ....runtime.processes.group import kill_group, signal_name
from ....runtime.processes.pool import ProcessKilledError
from ....runtime.secrets import mask_secrets
from ....schemas import limits
from ....schemas.text import clip
from ..errors import NoAnswerError, ToolError
from .options import ToolOptions
from .protected_paths import expand_home, real_path

_INHERITED_VARIABLES = frozenset(
    """
    HOME USER LOGNAME SHELL TMPDIR TZ LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_NUMERIC LC_TIME
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME SSL_CERT_FILE SSL_CERT_DIR LD_LIBRARY_PATH
    VIRTUAL_ENV CONDA_PREFIX GOPATH GOROOT CARGO_HOME RUSTUP_HOME JAVA_HOME
    """.split()  # noqa: SIM905
)
_RESTRICTIONS = ("_allowed_commands", "_denied_commands", "_allowed_dir")
_SHELL_OPERATORS = frozenset({"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"})
_SHELL = "/bin/sh"
_LAST_OUTPUT_CHARS = 800
_WATCHDOG_COMMAND = (sys.executable, "-I", "-S", watchdog.__file__)
_EXIT_SECONDS = 5


@dataclass(frozen=True)
class ShellContext:
    """The project, environment and options of one call."""

    project: Path
    environ: Mapping[str, str]
    options: ToolOptions
    fixed_args: Collection[str]
    """The arguments that the chain's author wrote."""

    @property
    def search_path(self) -> str:
        # A relative entry would let a file in the working folder impersonate an allowed program.
        folders = self.environ.get("PATH", os.defpath).split(os.pathsep)
        return os.pathsep.join(folder for folder in folders if folder.startswith("/")) or os.defpath


class _StreamBuffer:
    """Keeps the start and the end of a stream. The end gets more room, since that is where errors are."""

    def __init__(self, max_bytes: int) -> None:
        self._head_size, self._tail_size = max_bytes // 4, max_bytes - max_bytes // 4
        self._head, self._tail = bytearray(), bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_size) > 0:
            del self._tail[:excess]
            self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes are left out.]\n" if self.dropped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace").rstrip("\r\n")


@dataclass(frozen=True)
class _CommandResult:
    """How a command ended, and what it printed."""

    code: int | None
    """The exit code: negative for a signal, and None after a timeout."""
    stdout: _StreamBuffer
    stderr: _StreamBuffer
    seconds: float


class _OutputProtocol(asyncio.SubprocessProtocol):
    """Collects stdout and stderr by descriptor number, and signals when the process and its pipes have closed."""

    def __init__(self, max_bytes: int) -> None:
        self.outputs = {1: _StreamBuffer(max_bytes), 2: _StreamBuffer(max_bytes)}
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.outputs[fd].add(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def local_shell(
    ctx: ShellContext,
    command: str,
    args: list[str] | str = "",
    cwd: str = ".",
    timeout: str = "10m",  # noqa: ASYNC109 - the tool's parameter
    shell: bool = False,
    stdin: str = "",
) -> dict[str, Any]:
    """Run a program, and get its exit_code, stdout and stderr. Give the program as command and its arguments as args.

    Pipes, redirections, globs and variables work only with shell, which may be forbidden. Nothing that the program
    starts outlives it.
    """
    folder, seconds = _working_folder(ctx, cwd), _timeout_seconds(timeout)
    if len(command) + sum(map(len, args if isinstance(args, list) else [args])) > limits.COMMAND_CHARS:
        raise ToolError(f"the command is longer than {limits.COMMAND_CHARS:,} characters; pass long text as stdin")
    if shell:
        program, words = _SHELL, ["sh", "-c", _shell_script(ctx, command, args)]
    else:
        words = _command_words(ctx, command, folder) + (args if isinstance(args, list) else _split("args", args))
        program = _allowed_program(ctx, words, folder, stdin)
    environment = {name: value for name, value in ctx.environ.items() if name in _INHERITED_VARIABLES}
    result = await _run_command(
        program,
        words,
        cwd=folder,
        env=environment | {"PATH": ctx.search_path, "TERM": "dumb"},
        stdin=stdin.encode(),
        seconds=seconds,
        max_bytes=ctx.options.limit("_max_output_bytes", limits.COMMAND_OUTPUT_BYTES, limits.VALUE_BYTES // 16),
    )
    if result.code is None or result.code < 0:
        raise NoAnswerError(_describe_interruption(result, timeout))
    return {
        "exit_code": result.code,
        "stdout": result.stdout.text(),
        "stderr": result.stderr.text(),
        "success": result.code == 0,
        "error": f"the command exited with code {result.code}" if result.code else "",
        "duration_seconds": round(result.seconds, 3),
    }


def _working_folder(ctx: ShellContext, cwd: str) -> Path:
    folder = real_path(ctx.project / cwd.replace("\0", "\ufffd"))
    if "cwd" not in ctx.fixed_args and not folder.is_relative_to(real_path(ctx.project)):
        raise ToolError(f'cwd "{clip(cwd, 200)}" is outside the project')
    if not os.path.isdir(folder):  # noqa: PTH112 - unlike `is_dir`, never raises
        raise ToolError(f'cwd "{clip(cwd, 200)}" is not a folder')
    return folder


def _timeout_seconds(timeout: str) -> float:
    text = timeout.strip() or "10m"
    try:
        seconds = parse_duration(f"{text}s" if text[-1].isdigit() else text) / 1e9
    except ValueError as error:
        raise ToolError(f"timeout: {error}") from None
    if seconds <= 0:
        raise ToolError("timeout must be above 0, such as 30s")
    return seconds


def _shell_script(ctx: ShellContext, command: str, args: list[str] | str) -> str:
    """Return the script for `sh -c`. A script could evade any restriction, so it is refused if there is one."""
    if key := next((key for key in _RESTRICTIONS if ctx.options.text(key)), None):
        raise ToolError(f"shell is forbidden, since {key} is set; run one program, with its arguments in args")
    if isinstance(args, str) and "command" in ctx.fixed_args and "args" not in ctx.fixed_args:
        # The author chose the command, so quote the input's words to stop them from adding another.
        args = _split("args", args)
    return f"{command} {args if isinstance(args, str) else shlex.join(args)}".rstrip(" ")


def _command_words(ctx: ShellContext, command: str, folder: Path) -> list[str]:
    if "command" in ctx.fixed_args and "/" in command and os.path.isfile(folder / command):  # noqa: PTH113
        return [command]
    # Models often put the whole command line here, and the policy splits it in the same way.
    words = _split("command", command)
    if not words:
        raise ToolError("command is empty; give a program")
    if operator := next((word for word in words if word in _SHELL_OPERATORS), None):
        raise ToolError(f'"{operator}" needs a shell; run one program at a time, or set shell')
    return words


def _split(name: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ToolError(f"{name} cannot be split into words ({str(error).lower()}); give args as a list") from None


def _allowed_program(ctx: ShellContext, words: list[str], folder: Path, stdin: str) -> str:
    """Return the file to execute. Raise if there is none, or if the options forbid it."""
    options, name = ctx.options, clip(words[0], 200)
    found = _find_program(ctx, words[0], folder)
    names = {program_name(words[0]), program_name(str(real_path(found)) if found else "")}
    line = CommandLine("", tuple(words), stdin[: limits.COMMAND_CHARS])
    for denied in options.values("_denied_commands"):
        if program_name(denied) in names or (is_launcher(words[0]) and line.may_run([denied])):
            raise ToolError(f'"{denied}" is denied by _denied_commands')
    allowed = options.values("_allowed_commands")
    # Compare files rather than names, because `./git` is not git.
    listed = {_find_program(ctx, each, ctx.project) for each in allowed}
    if options.text("_allowed_commands") and (found not in listed if found else words[0] not in allowed):
        raise ToolError(f'"{name}" is not allowed by _allowed_commands; use one of: {", ".join(allowed)}')
    if found is None:
        raise ToolError(f'there is no program "{name}"' + (" that may be executed" if "/" in name else " on the PATH"))
    allowed_dir = options.text("_allowed_dir")
    if allowed_dir and not real_path(found).is_relative_to(real_path(ctx.project / expand_home(allowed_dir))):
        raise ToolError(f'"{name}" is not in {allowed_dir}, which _allowed_dir requires')
    return str(found)


def _find_program(ctx: ShellContext, name: str, folder: Path) -> Path | None:
    """Return a program's path. Its own name is not resolved if it is a link, since busybox dispatches on that."""
    if "\0" in name:
        return None
    found = shutil.which(str(folder.absolute() / name) if "/" in name else name, path=ctx.search_path)
    return real_path(Path(found).parent) / Path(found).name if found else None


def _describe_interruption(result: _CommandResult, timeout: str) -> str:
    """Explain why there is no exit code, with the end of the output to show an operator how far the command got."""
    if result.code is None:
        lines = [f"the command was stopped at its timeout of {timeout}"]
    else:
        lines = [f"the command was killed by {signal_name(-result.code)}"]
    for name, output in (("stdout", result.stdout), ("stderr", result.stderr)):
        # Mask before cutting, because part of a secret would not be recognised.
        if text := mask_secrets(output.text()):
            lines.append(f"The end of its {name}:\n{text[-_LAST_OUTPUT_CHARS:]}")
    return "\n".join(lines)


async def _run_command(
    program: str,
    words: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes,
    seconds: float,
    max_bytes: int,
) -> _CommandResult:
    """Run a program under the watchdog. Nothing that it started is left when this returns or is cancelled.

    The watchdog reports one line on a socket: the exit code, or why the program did not start. An empty report means
    that the watchdog died. Closing our end tells it to kill the command.
    """
    loop, output, started = asyncio.get_running_loop(), _OutputProtocol(max_bytes), time.monotonic()
    channel, watchdog_end = socket.socketpair()
    with channel:
        with watchdog_end:
            options: dict[str, Any] = {
                "cwd": cwd,
                "env": env,
                "pass_fds": [watchdog_end.fileno()],
                "start_new_session": True,
            }
            try:
                transport, _ = await loop.subprocess_exec(
                    lambda: output, *_WATCHDOG_COMMAND, str(watchdog_end.fileno()), program, *words, **options
                )
            except (OSError, ValueError) as error:
                raise ToolError(f"cannot run {words[0]}: {getattr(error, 'strerror', None) or error}") from None
        report = None
        try:
            stdin_pipe: Any = transport.get_pipe_transport(0)
            if not stdin_pipe.is_closing():
                stdin_pipe.write(stdin)
                stdin_pipe.write_eof()
            channel.setblocking(False)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    report = (await loop.sock_recv(channel, 1024)).decode().strip()
        finally:
            channel.close()
            await _reap(transport, output, watchdog_died=report == "")
    if report == "" and (transport.get_returncode() or 0) > 0:
        raise ToolError(f"cannot run {words[0]}, since Python did not start: {output.outputs[2].text()}")
    if report == "":
        raise ProcessKilledError("the command was killed from outside")
    if report is not None and not report.removeprefix("-").isdigit():
        raise ToolError(f"cannot run {words[0]}: {report}")
    code = None if report is None else int(report)
    return _CommandResult(code, output.outputs[1], output.outputs[2], time.monotonic() - started)


async def _reap(transport: asyncio.SubprocessTransport, output: _OutputProtocol, *, watchdog_died: bool) -> None:
    """Wait for the watchdog to clean up and exit, and kill its process group if it cannot."""
    if watchdog_died:
        kill_group(transport.get_pid())
    try:
        async with asyncio.timeout(_EXIT_SECONDS):
            await output.closed.wait()
    except TimeoutError:
        # The watchdog was suspended, or a process that it cannot kill holds the pipes open.
        kill_group(transport.get_pid())
    # Closing kills the watchdog. It is not in a `finally`, so that a second cancellation lets the watchdog finish.
    transport.close()
