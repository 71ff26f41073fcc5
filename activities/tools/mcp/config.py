"""`mcp.json`: which servers a project has, and how to reach each."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ....compiler.source.document import Document, read_document
from ....compiler.source.positions import SourcePosition
from ....runtime.variables import expand_variables, invalid_reference
from ....schemas import limits
from ....schemas.errors import Finding, InvalidChainError

MCP_FILE = "mcp.json"
_SERVERS = "mcpServers"
_STDIO_KEYS = ("command", "args", "env", "cwd")
_HTTP_KEYS = ("url", "headers")
_KEYS = (*_STDIO_KEYS, *_HTTP_KEYS, "type", "disabled")
_NEEDED_BY_TYPE = {"stdio": "command", "http": "url", "streamable-http": "url", "streamableHttp": "url"}


@dataclass(frozen=True)
class McpServerConfig:
    """One server: a program if it has a `command`, else an address."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str = ""
    url: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def resolved(self, root: Path, environ: Mapping[str, str]) -> "McpServerConfig":
        """With the values of its variables. Raises `UnsetVariableError`."""
        environ = with_editor_variables(root, environ)
        return replace(
            self,
            command=expand_variables(self.command, environ),
            args=tuple(expand_variables(each, environ) for each in self.args),
            env={name: expand_variables(value, environ, under=name) for name, value in self.env.items()},
            cwd=expand_variables(self.cwd, environ),
            url=expand_variables(self.url, environ).strip(),
            headers={
                name: expand_variables(value, environ, under=name).strip() for name, value in self.headers.items()
            },
        )


@dataclass(frozen=True)
class McpConfig:
    servers: Mapping[str, McpServerConfig | Finding] = field(default_factory=dict)
    """A mistake in one entry costs only that server."""
    fault: Finding | None = None
    """What keeps the whole file from being read."""

    @property
    def findings(self) -> list[Finding]:
        return [each for each in (self.fault, *self.servers.values()) if isinstance(each, Finding)]


class _MistakeError(Exception):
    def __init__(self, message: str, *path: str | int, key: bool = False) -> None:
        super().__init__(message)
        self.path, self.key = path, key


def with_editor_variables(root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The environment, and the variables that VS Code and Cursor define for this file."""
    folder = root.absolute()
    return {
        "workspaceFolder": str(folder),
        "workspaceRoot": str(folder),
        "workspaceFolderBasename": folder.name,
        "userHome": os.path.expanduser("~"),  # noqa: PTH111 - unlike Path's, never raises
        "pathSeparator": os.sep,
        **environ,
    }


def read_mcp_config(root: Path) -> McpConfig:
    file = root / MCP_FILE
    if not os.path.lexists(file):
        return McpConfig()
    try:
        document = read_document(file)
    except InvalidChainError as error:
        return McpConfig(fault=error.findings[0].model_copy(update={"file": MCP_FILE}))
    for twice in document.source_map.duplicates if document.source_map else ():
        message = f'"{twice.key[:80]}" is given twice, and only one could count; rename or remove the other'
        return McpConfig(fault=_at(twice.again, message))
    try:
        written = _servers(document.data)
    except _MistakeError as mistake:
        return McpConfig(fault=_finding(document, mistake))
    servers: dict[str, McpServerConfig | Finding] = {}
    for name, fields in written.items():
        try:
            if (entry := _entry(name, fields)) is not None:
                servers[name] = entry
        except _MistakeError as mistake:
            servers[name] = _finding(document, mistake, _SERVERS, name)
    return McpConfig(servers)


def _finding(document: Document, mistake: _MistakeError, *within: str) -> Finding:
    message = f'server "{within[-1][:80]}": {mistake}' if within else str(mistake)
    return _at(document.locate((*within, *mistake.path), key=mistake.key), message)


def _at(position: SourcePosition | None, message: str) -> Finding:
    line, column = position or (None, None)
    return Finding(severity="error", kind="mcp", message=message, file=MCP_FILE, line=line, column=column)


def _servers(data: Any) -> dict[str, Any]:
    shape = f'write {{"{_SERVERS}": {{"NAME": {{"command": …}}}}}}'
    if not isinstance(data, dict):
        raise _MistakeError(f"this is not an object; {shape}")
    if _SERVERS not in data and (others := [key for key in data if not key.startswith(("$", "_"))]):
        raise _MistakeError(f'there is no "{_SERVERS}"; {shape}', others[0], key=True)
    if not isinstance(servers := data.get(_SERVERS) or {}, dict):
        raise _MistakeError(f'"{_SERVERS}" is not an object; {shape}', _SERVERS)
    if len(servers) > limits.MCP_SERVERS:
        raise _MistakeError(f"there are more than {limits.MCP_SERVERS} servers; remove some", _SERVERS)
    return servers


def _entry(name: str, fields: Any) -> McpServerConfig | None:
    if not isinstance(fields, dict):
        raise _MistakeError('this is not an object; write {"command": …} or {"url": …}')
    fields = {key: value for key, value in fields.items() if value not in (None, "", [], {})}
    if not isinstance(disabled := fields.get("disabled", False), bool):
        raise _MistakeError('"disabled" is true or false, without quotes', "disabled")
    if disabled or fields.get("enabled") is False:
        return None
    if not name.strip() or name.startswith(("!", "*")) or not name.isprintable():
        raise _MistakeError("a chain could not select this name; use letters, digits, - and _", key=True)
    _check_keys(fields)
    if not isinstance(args := fields.get("args", []), list):
        raise _MistakeError('"args" is a list with one item for each argument, as in ["--port", "80"]', "args")
    return McpServerConfig(
        command=_text(fields.get("command", ""), "command").strip(),
        args=tuple(_text(each, "args", number) for number, each in enumerate(args)),
        env=_texts(fields, "env"),
        cwd=_text(fields.get("cwd", ""), "cwd"),
        url=_text(fields.get("url", ""), "url"),
        headers=_texts(fields, "headers"),
    )


def _check_keys(fields: dict[str, Any]) -> None:
    # The file is shared with other programs, which have keys of their own. Only a near miss is taken for a mistake.
    for key in fields:
        if key not in _KEYS and (near := difflib.get_close_matches(key.lower(), _KEYS, 1, 0.8)):
            raise _MistakeError(f'there is no key "{key}"; did you mean "{near[0]}"?', key, key=True)
    if ("command" in fields) == ("url" in fields):
        raise _MistakeError('give either a "command" that starts it or the "url" at which it runs', key=True)
    has, foreign = ("command", _HTTP_KEYS) if "command" in fields else ("url", _STDIO_KEYS)
    if stray := next((key for key in foreign if key in fields), None):
        instead = '; put credentials in "headers"' if stray == "env" else "; remove it"
        raise _MistakeError(f'"{stray}" does not go with a "{has}"{instead}', stray, key=True)
    if (kind := fields.get("type")) == "sse":
        problem = "the older SSE transport is not supported; use the server's streamable HTTP address, often /mcp"
        raise _MistakeError(f'{problem}, with "type": "http"', "type")
    if kind is not None and _NEEDED_BY_TYPE.get(str(kind)) != has:
        raise _MistakeError(f'with a "{has}", "type" is "{"stdio" if has == "command" else "http"}"', "type")


def _texts(fields: dict[str, Any], key: str) -> dict[str, str]:
    if not isinstance(pairs := fields.get(key, {}), dict):
        raise _MistakeError(f'"{key}" is an object, as in {{"NAME": "${{VARIABLE}}"}}', key)
    if odd := [name for name in pairs if not name or "=" in name or not name.isprintable()]:
        raise _MistakeError("this cannot be a name", key, odd[0], key=True)
    return {name: _text(value, key, name) for name, value in pairs.items()}


def _text(value: Any, key: str, *within: str | int) -> str:
    path = (key, *within)
    if isinstance(value, int) and within:
        return str(value).lower()
    if not isinstance(value, str) or "\0" in value:
        raise _MistakeError(f'this part of "{key}" must be text, in quotes', *path)
    if stray := invalid_reference(value):
        raise _MistakeError(f"{stray} names no environment variable; write ${{NAME}} or ${{NAME:-default}}", *path)
    return value


def mcp_file_for_model(root: Path) -> Path | None:
    """The whole file, once a server in it is filled in. Until then it holds only what `add mcp` wrote."""
    return (
        root / MCP_FILE
        if any(isinstance(each, McpServerConfig) for each in read_mcp_config(root).servers.values())
        else None
    )


def mcp_file_warnings(root: Path) -> list[str]:
    findings = () if mcp_file_for_model(root) else read_mcp_config(root).findings
    return [f"the model is given no {MCP_FILE}: {each.message}" for each in findings]
