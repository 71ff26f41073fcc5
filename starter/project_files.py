"""The files that `add` writes. None replaces what is there."""

import json
import keyword
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from ..runtime.project import Project
from ..schemas.errors import ChainwrightError, RefusedError
from ..schemas.text import decode_text

_NAME = re.compile(r"[^\W_][\w.-]{0,59}")
_WORKFLOW = {"task_type": None, "schema_path": None, "tool_chain": [], "fallback": "retry"}
_SERVER = {"command": "", "args": [], "env": {}}
_CHAIN = """\
id: {name}
tasks:
  - id: first
    handler: noop
    prompt_template: "You said: {{{{.input}}}}"
"""
_TOOL = '''\
"""The tool `{name}`."""


def {function}(value, params):
    """Gets the output of the step before, and returns the input of the next."""
    return value


def register(manager):
    manager.register_tool("{name}", {function})
'''


def add_workflow(project: Project, name: str) -> Path:
    """A kerf workflow, or a chain if the name ends as a YAML file's does."""
    stem, suffix = re.fullmatch(r"(.*?)(\.json|\.ya?ml|)", name, re.DOTALL).groups()  # pyright: ignore[reportOptionalMemberAccess]
    if unicodedata.normalize("NFC", _checked(stem)) in project.names():
        raise ChainwrightError(f'the workflow "{stem}" exists already')
    if suffix in (".yaml", ".yml"):
        return _create(project.workflows / name, _CHAIN.format(name=json.dumps(stem, ensure_ascii=False)))
    return _create(project.workflows / f"{stem}.json", f"{json.dumps(_WORKFLOW, indent=2)}\n")


def add_tool(project: Project, name: str) -> Path:
    name = _checked(name.removesuffix(".py"))
    function = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not function[0].isalpha() or keyword.iskeyword(function) or function == "register":
        function = f"tool_{function}"
    return _create(project.tools / f"{name}.py", _TOOL.format(name=name, function=function))


def add_mcp_server(project: Project, name: str) -> None:
    file = (project.root / "mcp.json").resolve()
    try:
        config: Any = json.loads(decode_text(file.read_bytes()).strip() or "{}") if file.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        # Comments count too, since writing the file anew would lose them.
        raise RefusedError(f"mcp.json is not plain JSON ({error}); mend it, or add the server by hand") from None
    if not isinstance(config, dict) or not isinstance(config.setdefault("mcpServers", {}), dict):
        raise RefusedError('mcp.json must be an object like {"mcpServers": {"NAME": {"command": "…"}}}')
    if _checked(name) in config["mcpServers"]:
        raise ChainwrightError(f'mcp.json has a server "{name}" already')
    config["mcpServers"][name] = _SERVER
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        # The file may hold secrets, so the new one is no more readable than the old.
        draft.touch(mode=file.stat().st_mode & 0o777 if file.exists() else 0o666)
        draft.write_text(f"{json.dumps(config, indent=2, ensure_ascii=False)}\n", "utf-8", "backslashreplace")
        draft.replace(file)
    except OSError as error:
        raise RefusedError(f"cannot write {file}: {error.strerror}") from None


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise RefusedError("a name is up to 60 letters, digits, dots, - and _, and begins with a letter or a digit")
    return name


def _create(file: Path, text: str) -> Path:
    try:
        file.parent.mkdir(exist_ok=True)
        if os.path.lexists(file):
            raise ChainwrightError(f"{file.parent.name}/{file.name} exists already")
        with file.open("x", encoding="utf-8") as new:
            new.write(text)
    except OSError as error:
        raise RefusedError(f"cannot write {error.filename}: {error.strerror}") from None
    return file
