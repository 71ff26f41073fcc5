"""Reads and validates `mcp.json`, which lists a project's MCP servers and how to reach them."""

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
_KEY_FOR_TYPE = {"stdio": "command", "http": "url", "streamable-http": "url", "streamableHttp": "url"}


@dataclass(frozen=True)
class McpServerConfig:
    """One entry of `mcp.json`. A stdio server has a `command`, and an HTTP server has a `url`."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str = ""
    url: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def resolved(self, root: Path, environ: Mapping[str, str]) -> "McpServerConfig":
        """Return a copy with variables expanded and credentials declared for masking. Raises `UnsetVariableError`."""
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
    """The contents of `mcp.json`."""

    servers: Mapping[str, McpServerConfig | Finding] = field(default_factory=dict)
    """An invalid entry is held as its finding, so that it affects no other server."""
    error: Finding | None = None
    """Why the file as a whole cannot be read."""

    @property
    def findings(self) -> list[Finding]:
        return [each for each in (self.error, *self.servers.values()) if isinstance(each, Finding)]


class _ConfigError(Exception):
    """The value at `path` is invalid. With `key`, the finding points at its key instead."""

    def __init__(self, message: str, *path: str | int, key: bool = False) -> None:
        super().__init__(message)
        self.path, self.key = path, key


def with_editor_variables(root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment plus the variables that VS Code and Cursor define for `mcp.json`."""
    folder = root.absolute()
    return {
        "workspaceFolder": str(folder),
        "workspaceRoot": str(folder),
        "workspaceFolderBasename": folder.name,
        "userHome": os.path.expanduser("~"),  # noqa: PTH111 - unlike Path.expanduser, never raises
        "pathSeparator": os.sep,
        **environ,
    }


def read_mcp_config(root: Path) -> McpConfig:
    """Read the project's `mcp.json`, if it has one. Errors are returned as findings."""
    file = root / MCP_FILE
    if not os.path.lexists(file):
        return McpConfig()
    try:
        document = read_document(file)
    except InvalidChainError as error:
        return McpConfig(error=error.findings[0].replace(file=MCP_FILE))
    for duplicate in document.source_map.duplicates if document.source_map else ():
        message = f'"{duplicate.key[:80]}" is given twice, and only one could count; rename or remove the other'
        return McpConfig(error=_finding_at(duplicate.again, message))
    try:
        entries = _server_entries(document.data)
    except _ConfigError as error:
        return McpConfig(error=_finding(document, error))
    servers: dict[str, McpServerConfig | Finding] = {}
    for name, fields in entries.items():
        try:
            if (server := _parse_server(name, fields)) is not None:
                servers[name] = server
        except _ConfigError as error:
            servers[name] = _finding(document, error, _SERVERS, name)
    return McpConfig(servers)


def _finding(document: Document, error: _ConfigError, *within: str) -> Finding:
    message = f'server "{within[-1][:80]}": {error}' if within else str(error)
    return _finding_at(document.locate((*within, *error.path), key=error.key), message)


def _finding_at(position: SourcePosition | None, message: str) -> Finding:
    line, column = position or (None, None)
    return Finding(severity="error", kind="mcp", message=message, file=MCP_FILE, line=line, column=column)


def _server_entries(data: Any) -> dict[str, Any]:
    fix = f'write {{"{_SERVERS}": {{"NAME": {{"command": …}}}}}}'
    if not isinstance(data, dict):
        raise _ConfigError(f"this is not an object; {fix}")
    if _SERVERS not in data and (others := [key for key in data if not key.startswith(("$", "_"))]):
        raise _ConfigError(f'there is no "{_SERVERS}"; {fix}', others[0], key=True)
    if not isinstance(servers := data.get(_SERVERS) or {}, dict):
        raise _ConfigError(f'"{_SERVERS}" is not an object; {fix}', _SERVERS)
    if len(servers) > limits.MCP_SERVERS:
        raise _ConfigError(f"there are more than {limits.MCP_SERVERS} servers; remove some", _SERVERS)
    return servers


def _parse_server(name: str, fields: Any) -> McpServerConfig | None:
    """Validate one entry. Return `None` if it is disabled."""
    if not isinstance(fields, dict):
        raise _ConfigError('this is not an object; write {"command": …} or {"url": …}')
    fields = {key: value for key, value in fields.items() if value not in (None, "", [], {})}
    if not isinstance(disabled := fields.get("disabled", False), bool):
        raise _ConfigError('"disabled" is true or false, without quotes', "disabled")
    if disabled or fields.get("enabled") is False:
        return None
    if not name.strip() or name.startswith(("!", "*")) or not name.isprintable():
        raise _ConfigError("a chain could not select this name; use letters, digits, - and _", key=True)
    _check_keys(fields)
    if not isinstance(args := fields.get("args", []), list):
        raise _ConfigError('"args" is a list with one item for each argument, as in ["--port", "80"]', "args")
    return McpServerConfig(
        command=_string(fields.get("command", ""), "command").strip(),
        args=tuple(_string(each, "args", number) for number, each in enumerate(args)),
        env=_string_map(fields, "env"),
        cwd=_string(fields.get("cwd", ""), "cwd"),
        url=_string(fields.get("url", ""), "url"),
        headers=_string_map(fields, "headers"),
    )


def _check_keys(fields: dict[str, Any]) -> None:
    # Other programs share the file and have their own keys, so only a likely typo of one of ours is an error.
    for key in fields:
        if key not in _KEYS and (closest := difflib.get_close_matches(key.lower(), _KEYS, 1, 0.8)):
            raise _ConfigError(f'there is no key "{key}"; did you mean "{closest[0]}"?', key, key=True)
    if ("command" in fields) == ("url" in fields):
        raise _ConfigError('give either a "command" that starts it or the "url" at which it runs', key=True)
    main_key, other_keys = ("command", _HTTP_KEYS) if "command" in fields else ("url", _STDIO_KEYS)
    if unexpected := next((key for key in other_keys if key in fields), None):
        fix = '; put credentials in "headers"' if unexpected == "env" else "; remove it"
        raise _ConfigError(f'"{unexpected}" does not go with a "{main_key}"{fix}', unexpected, key=True)
    if (kind := fields.get("type")) == "sse":
        problem = "the older SSE transport is not supported; use the server's streamable HTTP address, often /mcp"
        raise _ConfigError(f'{problem}, with "type": "http"', "type")
    if kind is not None and _KEY_FOR_TYPE.get(str(kind)) != main_key:
        raise _ConfigError(f'with a "{main_key}", "type" is "{"stdio" if main_key == "command" else "http"}"', "type")


def _string_map(fields: dict[str, Any], key: str) -> dict[str, str]:
    if not isinstance(pairs := fields.get(key, {}), dict):
        raise _ConfigError(f'"{key}" is an object, as in {{"NAME": "${{VARIABLE}}"}}', key)
    if invalid := [name for name in pairs if not name or "=" in name or not name.isprintable()]:
        raise _ConfigError("this cannot be a name", key, invalid[0], key=True)
    return {name: _string(value, key, name) for name, value in pairs.items()}


def _string(value: Any, key: str, *within: str | int) -> str:
    path = (key, *within)
    if isinstance(value, int) and within:
        return str(value).lower()
    if not isinstance(value, str) or "\0" in value:
        raise _ConfigError(f'this part of "{key}" must be text, in quotes', *path)
    if unexpected := invalid_reference(value):
        raise _ConfigError(f"{unexpected} names no environment variable; write ${{NAME}} or ${{NAME:-default}}", *path)
    return value


def mcp_file_for_model(root: Path) -> Path | None:
    """Return the path of `mcp.json` to pass to the `claude` program, or `None` if it has no valid server yet.

    Right after `chainwright add mcp`, the file holds only a placeholder.
    """
    servers = read_mcp_config(root).servers.values()
    return root / MCP_FILE if any(isinstance(each, McpServerConfig) for each in servers) else None


def mcp_file_warnings(root: Path) -> list[str]:
    """Return the warnings that explain why `mcp_file_for_model` found no valid server."""
    findings = () if mcp_file_for_model(root) else read_mcp_config(root).findings
    return [f"the model is given no {MCP_FILE}: {each.message}" for each in findings]
