"""The files that the file tools must not read or change."""

import json
import os
from pathlib import Path

import pytest

from chainwright import worker
from chainwright.activities.tools.builtin.protected_paths import ProtectedPaths

READ, WRITE = "local_fs.read_file", "local_fs.write_file"
LIST, GREP, FIND = (f"native-fs-browse.{name}" for name in ("list_dir", "grep", "find_files"))


async def test_secrets_and_state_are_neither_read_nor_listed_nor_searched(workspace):
    names = [".env", ".ENV", ".env.local", "app/.Env", "prod.env", ".envrc", ".env~", ".env.", ".e\u200dnv", ".ｅnv"]
    names += [".chainwright/log", "app/.CHAINWRIGHT/log", ".git/config", "mcp.json", "data/kept/a", "data/KEPT/b"]
    for name in names:
        workspace.write(name, "hunter2")
    (workspace.root / "soft").symlink_to(".env")
    (workspace.root / "hard").hardlink_to(workspace.root / ".env")
    (workspace.root / "state").symlink_to(".chainwright")
    workspace.write("app/values", "hunter2")
    (workspace.root / ".env.production").symlink_to("app/values")
    workspace.write(".env.example", "PASSWORD=")
    for name in [*names, "soft", "hard", "state/log", "app/values", "app/../.env", ".env/"]:
        for tool in (READ, "native-fs-browse.stat_file", "native-fs-browse.count_stats"):
            assert "secrets" in await workspace.error(tool, path=name), name
        assert "secrets" in await workspace.error(GREP, path=name, pattern="hunter")
        assert "secrets" in await workspace.error(WRITE, path=name, content="")
    everything = {"_skip_dir_names": "", "_use_gitignore": "false"}
    assert await workspace.call(GREP, pattern="hunter", keys=everything) == ""
    assert await workspace.call(LIST, recursive=True, keys=everything) == ".env.example\napp/\ndata/"
    assert (await workspace.call(FIND, pattern="*", keys=everything))["matches"] == [".env.example"]


async def test_policy_settings_and_tools_cannot_be_changed_or_created(workspace):
    workspace.write("tools/crm.py", "import json, billing\nfrom shop.orders import find")
    workspace.write("billing.py", "import rates")
    workspace.write("mcp.json", '{"mcpServers": {"a": {"command": "node", "args": ["servers/a.js"]}}}')
    workspace.write("servers/a.js")
    workspace.write("inner/chainwright.toml")
    (workspace.root / "tools/linked.py").symlink_to("../lib/linked.py")
    (workspace.root / "adapters").symlink_to("src/sim")
    (workspace.root / "alias").symlink_to("tools")
    names = ["policy.json", "POLICY.JSON", "policy.jſon", "policy.json.", "policy.json/a", "chainwright.toml"]
    names += ["\u212aerf.toml", "docs/chainwright.toml", ".kerf", "Tools/new.py", "ｔools/a", "alias/new.py"]
    names += ["workflows/a.yaml", "schemas/a.json", "src/sim/a.py", "lib/linked.py", "apis/crm.yaml", "servers/a.js"]
    names += [".github/workflows/ci.yml", ".claude/settings.json", "venv/lib/site-packages/a.pth", "inner/tools/a.py"]
    names += ["billing.py", "rates.py", "shop/orders.py", "simplejson.py", "brotli/__init__.py"]
    before = sorted(workspace.root.rglob("*"))
    for name in names:
        assert "cannot be changed" in await workspace.error(WRITE, path=name, content=""), name
    assert sorted(workspace.root.rglob("*")) == before
    assert "billing" in await workspace.call(READ, path="tools/crm.py")


async def test_the_code_of_an_mcp_server_cannot_be_changed_however_it_is_started(workspace):
    servers = {
        "a": {"command": "node", "args": ["a.js", "notes"], "cwd": "servers/a"},
        "b": {"command": "uv", "args": ["--directory", "${workspaceFolder}/servers/b", "run", "b.py"]},
        "c": {"command": "python", "args": ["-m", "desk"]},
        "d": {"command": "python", "args": ["-m", "servers.d"]},
    }
    workspace.write("mcp.json", json.dumps({"mcpServers": servers}))
    workspace.write("servers/b/b.py", "import ledger")
    for name in ("servers/a/a.js", "desk/__main__.py", "servers/d.py", "notes/a.md"):
        workspace.write(name)
    imported = ("servers/b/ledger/rows.py", "servers/b/anyio.py", "desk/new.py")
    for name in ("servers/a/a.js", "servers/b/b.py", "servers/d.py", *imported):
        assert "cannot be changed" in await workspace.error(WRITE, path=name, content=""), name
    for name in ("notes/b.md", "servers/b/notes.md", "src/hi.py"):
        assert (await workspace.call(WRITE, path=name, content=""))["written"]


@pytest.mark.usefixtures("child_processes")
@pytest.mark.usefixtures("real_children")
async def test_a_package_that_tools_import_from_a_source_folder_cannot_be_changed(workspace, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(workspace.root / "src"), prepend=os.pathsep)
    workspace.write("tools/crm.py", "from shop import orders")
    workspace.write("src/shop/__init__.py")
    assert "cannot be changed" in await workspace.error(WRITE, path="src/shop/orders.py", content="")
    assert (await workspace.call(WRITE, path="src/hi.py", content=""))["written"]


async def test_a_file_of_credentials_that_a_variable_names_is_not_read(workspace, monkeypatch):
    files = {"TEMPORAL_TLS_CLIENT_KEY_PATH": "certs/client.key", "GOOGLE_APPLICATION_CREDENTIALS": "account.json"}
    for variable, name in files.items():
        monkeypatch.setenv(variable, str(workspace.write(name)))
    for name in files.values():
        assert "secrets" in await workspace.error(READ, path=name)


async def test_names_that_only_resemble_protected_ones_are_free(workspace):
    workspace.write("tools/crm.py", "import json")
    for name in ["docs/tools/a.md", "docs/policy.json", "toolset/a", "environment.md", ".gitignore", "src/hi.py"]:
        assert (await workspace.call(WRITE, path=name, content=""))["written"]
    workspace.write("app.py")
    await workspace.call(READ, path="app.py")
    assert (await workspace.call(WRITE, path="app.py", content=""))["written"]


def test_our_own_source_is_read_only_but_not_the_files_beside_it(tmp_path):
    protected, package = ProtectedPaths(tmp_path, None, ()), Path(worker.__file__).parent
    for name in ("worker.py", "activities/tools/builtin/files.py", "compiler/new.py", "schemas/limits.py"):
        assert protected.is_read_only(package / name, package), name
    assert not protected.is_read_only(package / "notes.md", package)
