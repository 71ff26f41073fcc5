"""Writing the files of `init` and `add`. Neither overwrites a user's file."""

import json
import keyword
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runtime.project import DEFINITION_SUFFIXES, SETTINGS_FILE, Project
from ..schemas.errors import ChainwrightError, RefusedError
from ..schemas.text import SUGGESTED_MODEL, decode_text

_SCAFFOLD = Path(__file__).with_name("scaffold")
_NAME = re.compile(r"[^\W_][\w.-]{0,59}")
_WORKFLOW = {"task_type": None, "schema_path": None, "tool_chain": [], "fallback": "retry"}
_SERVER = {"command": "", "args": [], "env": {}}
_EDITOR_SCHEMA = Path("schemas/chain.schema.json")
_EDITOR_COMMENT = f"# yaml-language-server: $schema=../{_EDITOR_SCHEMA}\n"
_CHAIN = """\
id: {name}
tasks:
  - id: first
    set: "You said: {{{{.input}}}}"
"""
_TOOL = '''\
"""The tool `{name}`."""


def {function}(value, params):
    """Take the previous step's output, and return the next step's input."""
    return value


def register(manager):
    manager.register_tool("{name}", {function})
'''


def init_project(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Copy the scaffold into `folder`. Yield each file, and whether it was created or an existing one was kept."""
    if (folder / SETTINGS_FILE).exists():
        raise ChainwrightError(f"{folder.resolve()} is a project already: it has {SETTINGS_FILE}")
    from ..activities.handlers import HANDLERS
    from ..compiler.compile import chain_schema

    sources = [path for path in _SCAFFOLD.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    files = {path.relative_to(_SCAFFOLD): path.read_bytes() for path in sources}
    files[_EDITOR_SCHEMA] = f"{json.dumps(chain_schema(HANDLERS), indent=2)}\n".encode()
    try:
        # The settings file marks the project, so it comes last and an interrupted `init` can be repeated.
        for name in sorted(files, key=lambda path: (path.name == SETTINGS_FILE, path)):
            target = folder / name
            # A second file for one name would make that name ambiguous.
            suffixes = DEFINITION_SUFFIXES if target.suffix in DEFINITION_SUFFIXES else (target.suffix,)
            if kept := next((file for file in map(target.with_suffix, suffixes) if file.exists()), None):
                yield kept, False
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(files[name].replace(b"SUGGESTED_MODEL", SUGGESTED_MODEL.encode()))
            yield target, True
    except OSError as error:
        raise RefusedError(f"cannot write {error.filename}: {error.strerror}") from None


def add_workflow(project: Project, name: str) -> Path:
    """Write an empty kerf workflow, or a chain if the name has a YAML suffix. Return its path."""
    stem, suffix = re.fullmatch(r"(.*?)(\.json|\.ya?ml|)", name, re.DOTALL).groups()  # pyright: ignore[reportOptionalMemberAccess]
    if unicodedata.normalize("NFC", _checked_name(stem)) in project.names():
        raise ChainwrightError(f'the workflow "{stem}" exists already')
    if suffix in (".yaml", ".yml"):
        comment = _EDITOR_COMMENT if (project.root / _EDITOR_SCHEMA).is_file() else ""
        return _create(project.workflows / name, comment + _CHAIN.format(name=json.dumps(stem, ensure_ascii=False)))
    return _create(project.workflows / f"{stem}.json", f"{json.dumps(_WORKFLOW, indent=2)}\n")


def add_tool(project: Project, name: str) -> Path:
    name = _checked_name(name.removesuffix(".py"))
    function = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not function[0].isalpha() or keyword.iskeyword(function) or function == "register":
        function = f"tool_{function}"
    return _create(project.tools / f"{name}.py", _TOOL.format(name=name, function=function))


def add_mcp_server(project: Project, name: str) -> None:
    """Add an empty server entry to `mcp.json`, keeping the others."""
    file = (project.root / "mcp.json").resolve()
    try:
        config: Any = json.loads(decode_text(file.read_bytes()).strip() or "{}") if file.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        # A file with comments is refused too, because rewriting it would lose them.
        raise RefusedError(f"mcp.json is not plain JSON ({error}); fix it, or add the server by hand") from None
    if not isinstance(config, dict) or not isinstance(config.setdefault("mcpServers", {}), dict):
        raise RefusedError('mcp.json must be an object like {"mcpServers": {"NAME": {"command": "…"}}}')
    if _checked_name(name) in config["mcpServers"]:
        raise ChainwrightError(f'mcp.json has a server "{name}" already')
    config["mcpServers"][name] = _SERVER
    temporary = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        # The file may hold secrets, so the new one is no more readable than the old.
        temporary.touch(mode=file.stat().st_mode & 0o777 if file.exists() else 0o666)
        temporary.write_text(f"{json.dumps(config, indent=2, ensure_ascii=False)}\n", "utf-8", "backslashreplace")
        temporary.replace(file)
    except OSError as error:
        raise RefusedError(f"cannot write {file}: {error.strerror}") from None


def _checked_name(name: str) -> str:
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
