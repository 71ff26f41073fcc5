"""Reading mcp.json."""

import json
from pathlib import Path

import pytest

from chainwright.activities.tools.mcp.config import McpServerConfig, read_mcp_config
from support.builders import task
from support.command import Command

FILE = '{\n  // The files\n  "mcpServers": {"fichiers-é": {"command": "npx", "args": ["-y", "files"],},},\n}\n'


def read(tmp_path, text):
    (tmp_path / "mcp.json").write_text(text if isinstance(text, str) else json.dumps(text))
    return read_mcp_config(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "mcp.json").write_text(FILE, encoding=encoding, newline="\r\n")
    assert read_mcp_config(tmp_path).servers == {"fichiers-é": McpServerConfig(command="npx", args=("-y", "files"))}


def test_an_editors_variables_need_no_environment(tmp_path):
    written = {"command": "${workspaceFolder}/run", "args": ["${workspaceFolderBasename}"], "cwd": "${userHome}"}
    resolved = read(tmp_path, {"mcpServers": {"a": written}}).servers["a"].resolved(tmp_path, {})
    assert resolved == McpServerConfig(command=f"{tmp_path}/run", args=(tmp_path.name,), cwd=str(Path.home()))


def test_keys_of_other_programs_and_disabled_servers_are_ignored(tmp_path):
    shared = {"command": "a", "type": "stdio", "autoApprove": ["x"], "timeout": 60, "description": "A", "env": None}
    config = read(tmp_path, {"theme": "dark", "mcpServers": {"a": shared, "b": {"disabled": True, "command": ""}}})
    assert (config.servers, config.findings) == ({"a": McpServerConfig(command="a")}, [])


@pytest.mark.parametrize("text", ["{}", '{"mcpServers": {}}', '{"$schema": "x"}'])
def test_a_file_may_have_no_servers(tmp_path, text):
    assert (read(tmp_path, text).servers, read_mcp_config(tmp_path).findings) == ({}, [])


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ('{"mcpServers":\n {"a": }}', 2, "value"),
        ("[]", 1, "this is not an object"),
        ('{\n"servers": {}}', 2, 'there is no "mcpServers"'),
        ('{"mcpServers":\n[1]}', 2, '"mcpServers" is not an object'),
        ('{"mcpServers": {"a": {"command": "x"},\n"a": {"command": "y"}}}', 2, "twice"),
    ],
)
def test_an_error_in_the_file_has_its_position(tmp_path, text, line, message):
    error = read(tmp_path, text).error
    assert (error.file, error.line) == ("mcp.json", line)
    assert message in error.message


@pytest.mark.parametrize(
    ("server", "at", "message"),
    [
        ("npx files", '"npx', "this is not an object"),
        ({"command": ""}, '"bad"', 'give either a "command"'),
        ({"command": "a", "url": "b"}, '"bad"', 'give either a "command"'),
        ({"comand": "a"}, '"comand"', 'did you mean "command"?'),
        ({"command": "a", "arg": ["b"]}, '"arg"', 'did you mean "args"?'),
        ({"command": ["a"]}, '["a"]', "must be text"),
        ({"command": "a", "args": "-y b"}, '"-y b"', '"args" is a list'),
        ({"command": "a", "args": ["b", {"c": 1}]}, '{"c"', "must be text"),
        ({"command": "a", "env": ["A=1"]}, '["A=1"]', '"env" is an object'),
        ({"command": "a", "env": {"A": "${input:key}"}}, '"${input', "names no environment variable"),
        ({"command": "a", "disabled": "true"}, '"true"', "without quotes"),
        ({"url": "a", "env": {"A": "b"}}, '"env"', 'put credentials in "headers"'),
        ({"url": "a", "type": "sse"}, '"sse"', "streamable HTTP"),
        ({"url": "a", "type": "stdio"}, '"stdio"', '"type" is "http"'),
    ],
)
def test_an_invalid_entry_has_its_position_and_affects_no_other(tmp_path, server, at, message):
    text = json.dumps({"mcpServers": {"good": {"command": "x"}, "bad": server}})
    config = read(tmp_path, text)
    (finding,) = config.findings
    assert config.servers == {"good": McpServerConfig(command="x"), "bad": finding}
    assert text[finding.column - 1 :].startswith(at)
    assert message in finding.message


async def test_validate_warns_of_an_invalid_entry_and_rejects_it_when_strict(project):
    project.write("workflows/empty.json", {"id": "empty", "tasks": [task("nothing", goto="end")]})
    project.write("mcp.json", {"mcpServers": {"a": {"comand": "x"}}})
    assert 'mcp.json:1:23: warning: server "a"' in (await Command(project.root)("validate")).out
    assert 'mcp.json:1:23: error: server "a"' in (await Command(project.root)("validate", "--strict", code=2)).out
