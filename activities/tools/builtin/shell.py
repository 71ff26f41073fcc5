"""The one tool of `local_shell`. Its docstring is what a model reads."""

import os
import shlex
import shutil
import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....compiler.durations import parse_duration
from ....compiler.policy.patterns import CommandLine, is_launcher, program_name
from ....schemas import limits
from ....schemas.text import clip
from ..errors import NoAnswerError, ToolError, mask_secrets
from .options import ToolOptions
from .process import Ended, run_command
from .protected_paths import real

_PASSED_ON = frozenset(
    """
    HOME USER LOGNAME SHELL TMPDIR TZ LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_NUMERIC LC_TIME
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME SSL_CERT_FILE SSL_CERT_DIR LD_LIBRARY_PATH
    VIRTUAL_ENV CONDA_PREFIX GOPATH GOROOT CARGO_HOME RUSTUP_HOME JAVA_HOME
    """.split()  # noqa: SIM905
)
_RESTRICTIONS = ("_allowed_commands", "_denied_commands", "_allowed_dir")
_OPERATORS = frozenset({"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"})
_SHELL = "/bin/sh"
_LAST_OUTPUT_CHARS = 800


@dataclass(frozen=True)
class Shell:
    """What one call runs under."""

    project: Path
    environ: Mapping[str, str]
    keys: ToolOptions
    fixed: Collection[str]
    """The arguments that the chain's author wrote."""

    @property
    def search_path(self) -> str:
        # A relative entry would let a file in the working folder pass for an allowed program.
        folders = self.environ.get("PATH", os.defpath).split(os.pathsep)
        return os.pathsep.join(folder for folder in folders if folder.startswith("/")) or os.defpath


async def local_shell(
    setting: Shell,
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
    folder, seconds = _folder(setting, cwd), _seconds(timeout)
    if len(command) + sum(map(len, args if isinstance(args, list) else [args])) > limits.COMMAND_CHARS:
        raise ToolError(f"the command is longer than {limits.COMMAND_CHARS:,} characters; pass long text as stdin")
    if shell:
        program, words = _SHELL, ["sh", "-c", _script(setting, command, args)]
    else:
        words = _words(setting, command, folder) + (args if isinstance(args, list) else _split("args", args))
        program = _program(setting, words, folder, stdin)
    environment = {name: value for name, value in setting.environ.items() if name in _PASSED_ON}
    ended = await run_command(
        program,
        words,
        cwd=folder,
        env=environment | {"PATH": setting.search_path, "TERM": "dumb"},
        stdin=stdin.encode(),
        seconds=seconds,
        most=setting.keys.limit("_max_output_bytes", limits.COMMAND_OUTPUT_BYTES, limits.VALUE_BYTES // 16),
    )
    if ended.code is None or ended.code < 0:
        raise NoAnswerError(_why_no_exit_code(ended, timeout))
    return {
        "exit_code": ended.code,
        "stdout": ended.stdout.text(),
        "stderr": ended.stderr.text(),
        "success": ended.code == 0,
        "error": f"the command exited with code {ended.code}" if ended.code else "",
        "duration_seconds": round(ended.seconds, 3),
    }


def _folder(setting: Shell, cwd: str) -> Path:
    folder = real(setting.project / cwd.replace("\0", "\ufffd"))
    if "cwd" not in setting.fixed and not folder.is_relative_to(real(setting.project)):
        raise ToolError(f'cwd "{clip(cwd, 200)}" is outside the project')
    if not os.path.isdir(folder):  # noqa: PTH112 - unlike `is_dir`, never raises
        raise ToolError(f'cwd "{clip(cwd, 200)}" is not a folder')
    return folder


def _seconds(timeout: str) -> float:
    text = timeout.strip() or "10m"
    try:
        seconds = parse_duration(f"{text}s" if text[-1].isdigit() else text) / 1e9
    except ValueError as error:
        raise ToolError(f"timeout: {error}") from None
    if seconds <= 0:
        raise ToolError("timeout must be above 0, such as 30s")
    return seconds


def _script(setting: Shell, command: str, args: list[str] | str) -> str:
    if key := next((key for key in _RESTRICTIONS if setting.keys.text(key)), None):
        raise ToolError(f"shell is forbidden, since {key} is set; run one program, with its arguments in args")
    if isinstance(args, str) and "command" in setting.fixed and "args" not in setting.fixed:
        # The author chose the command, and the input's words must not add another.
        args = _split("args", args)
    return f"{command} {args if isinstance(args, str) else shlex.join(args)}".rstrip(" ")


def _words(setting: Shell, command: str, folder: Path) -> list[str]:
    if "command" in setting.fixed and "/" in command and os.path.isfile(folder / command):  # noqa: PTH113
        return [command]
    # Models often put the whole line here, and a policy reads it so.
    words = _split("command", command)
    if not words:
        raise ToolError("command is empty; give a program")
    if operator := next((word for word in words if word in _OPERATORS), None):
        raise ToolError(f'"{operator}" needs a shell; run one program at a time, or set shell')
    return words


def _split(name: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ToolError(f"{name} cannot be split into words ({str(error).lower()}); give args as a list") from None


def _program(setting: Shell, words: list[str], folder: Path, stdin: str) -> str:
    """The file to run, if the task's policy keys allow it."""
    keys, name = setting.keys, clip(words[0], 200)
    found = _find(setting, words[0], folder)
    names = {program_name(words[0]), program_name(str(real(found)) if found else "")}
    line = CommandLine("", tuple(words), stdin[: limits.COMMAND_CHARS])
    for denied in keys.words("_denied_commands"):
        if program_name(denied) in names or (is_launcher(words[0]) and line.may_run([denied])):
            raise ToolError(f'"{denied}" is denied by _denied_commands')
    allowed = keys.words("_allowed_commands")
    # By the file, not the name: `./git` is not git.
    listed = {_find(setting, each, setting.project) for each in allowed}
    if keys.text("_allowed_commands") and (found not in listed if found else words[0] not in allowed):
        raise ToolError(f'"{name}" is not allowed by _allowed_commands; use one of: {", ".join(allowed)}')
    if found is None:
        raise ToolError(f'there is no program "{name}"' + (" that may be executed" if "/" in name else " on the PATH"))
    home = keys.text("_allowed_dir")
    if home and not real(found).is_relative_to(real(setting.project / os.path.expanduser(home))):  # noqa: PTH111
        raise ToolError(f'"{name}" is not in {home}, which _allowed_dir requires')
    return str(found)


def _find(setting: Shell, name: str, folder: Path) -> Path | None:
    """A link keeps its own name, since a program such as busybox goes by it."""
    if "\0" in name:
        return None
    found = shutil.which(str(folder.absolute() / name) if "/" in name else name, path=setting.search_path)
    return real(Path(found).parent) / Path(found).name if found else None


def _why_no_exit_code(ended: Ended, timeout: str) -> str:
    """With the end of the output, from which an operator can tell how far the command came."""
    if ended.code is None:
        lines = [f"the command was stopped at its timeout of {timeout}"]
    else:
        names = {known.value: known.name for known in signal.Signals}
        lines = [f"the command was killed by {names.get(-ended.code, f'signal {-ended.code}')}"]
    for name, output in (("stdout", ended.stdout), ("stderr", ended.stderr)):
        # Masked before it is cut, since part of a secret would not be found.
        if text := mask_secrets(output.text()):
            lines.append(f"The end of its {name}:\n{text[-_LAST_OUTPUT_CHARS:]}")
    return "\n".join(lines)
