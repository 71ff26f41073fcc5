"""What the file tools can and cannot get at."""

import json
import os

import pytest

from chainwright.activities.tools.builtin.file_access import FileRoot
from chainwright.activities.tools.builtin.options import ToolOptions
from chainwright.activities.tools.builtin.protected_paths import ProtectedPaths
from chainwright.activities.tools.errors import ToolError

READ, WRITE = "local_fs.read_file", "local_fs.write_file"
LIST, GREP, FIND = (f"native-fs-browse.{name}" for name in ("list_dir", "grep", "find_files"))


async def test_no_path_leaves_the_root(yard):
    outside = yard.root.parent / "my prøject 2"
    outside.mkdir()
    (outside / "a").write_text("outside")
    (yard.root / "folder").symlink_to(outside)
    (yard.root / "file").symlink_to("../my prøject 2/a")
    (yard.root / "dangling").symlink_to(outside / "new")
    (yard.root / "loop").symlink_to("loop")
    paths = ["../my prøject 2/a", "x/../../my prøject 2/a", str(outside / "a"), "folder/a", "folder/b/c", "file"]
    for path in [*paths, "dangling"]:
        assert "the root folder" in await yard.error(READ, path=path)
        assert "the root folder" in await yard.error(WRITE, path=path, content="changed")
    assert "cannot be followed" in await yard.error(READ, path="loop")
    assert "is not a path" in await yard.error(READ, path="a\0b")
    assert await yard.call(GREP, pattern="outside") == ""
    assert await yard.call(LIST, recursive=True) == "data/"
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"a": "outside"}


@pytest.mark.parametrize("swapped", ["a", "a/b"])
def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path, swapped):
    for side in ("in", "out"):
        (tmp_path / side / "a").mkdir(parents=True)
        (tmp_path / side / "a/b").write_text(side)
    root = FileRoot(ProtectedPaths(tmp_path / "in", None, ()), ToolOptions({}))
    place = root.place("a/b")
    (tmp_path / "in" / swapped).rename(tmp_path / "away")
    (tmp_path / "in" / swapped).symlink_to(tmp_path / "out" / swapped)
    with pytest.raises(ToolError), root.opened(place):
        pass


async def test_a_link_within_the_root_is_followed_and_kept(yard):
    target = yard.write("docs/a")
    (yard.root / "link").symlink_to("docs/a")
    assert await yard.call(READ, path="link") == "text\n"
    await yard.call(WRITE, path="link", content="new")
    assert (target.read_text(), (yard.root / "link").is_symlink()) == ("new", True)


async def test_only_the_author_may_give_an_absolute_path(yard):
    path = str(yard.write("docs/a"))
    assert await yard.error(READ, path=path) == 'give the path from the root folder: "docs/a"'
    assert await yard.call(READ, {}, {"path": path}) == "text\n"


async def test_allowed_dir_moves_the_root_but_opens_nothing_reserved(yard):
    yard.write("docs/a")
    yard.write("b")
    yard.write(".chainwright/log")
    yard.write("tools/a.txt")
    assert await yard.call(READ, path="a", keys={"_allowed_dir": "docs"}) == "text\n"
    assert "leads out" in await yard.error(READ, path="../b", keys={"_allowed_dir": "docs"})
    assert "secrets" in await yard.error(READ, path="log", keys={"_allowed_dir": ".chainwright"})
    assert "cannot be changed" in await yard.error(WRITE, path="b.txt", content="", keys={"_allowed_dir": "tools"})
    above = {"_allowed_dir": ".."}
    assert "cannot be changed" in await yard.error(WRITE, path="my prøject/policy.json", content="", keys=above)


async def test_secrets_and_state_are_neither_read_nor_listed_nor_searched(yard):
    names = [".env", ".ENV", ".env.local", "app/.Env", "prod.env", ".envrc", ".env~", ".env.", ".e\u200dnv", ".ｅnv"]
    names += [".chainwright/log", "app/.CHAINWRIGHT/log", ".git/config", "mcp.json", "data/kept/a", "data/KEPT/b"]
    for name in names:
        yard.write(name, "hunter2")
    (yard.root / "soft").symlink_to(".env")
    (yard.root / "hard").hardlink_to(yard.root / ".env")
    (yard.root / "state").symlink_to(".chainwright")
    yard.write("app/values", "hunter2")
    (yard.root / ".env.production").symlink_to("app/values")
    yard.write(".env.example", "PASSWORD=")
    for name in [*names, "soft", "hard", "state/log", "app/values", "app/../.env", ".env/"]:
        for tool in (READ, "native-fs-browse.stat_file", "native-fs-browse.count_stats"):
            assert "secrets" in await yard.error(tool, path=name), name
        assert "secrets" in await yard.error(GREP, path=name, pattern="hunter")
        assert "secrets" in await yard.error(WRITE, path=name, content="")
    everything = {"_skip_dir_names": "", "_use_gitignore": "false"}
    assert await yard.call(GREP, pattern="hunter", keys=everything) == ""
    assert await yard.call(LIST, recursive=True, keys=everything) == ".env.example\napp/\ndata/"
    assert (await yard.call(FIND, pattern="*", keys=everything))["matches"] == [".env.example"]


async def test_policy_settings_and_tools_cannot_be_changed_or_created(yard):
    yard.write("tools/crm.py", "import json, billing\nfrom shop.orders import find")
    yard.write("billing.py", "import rates")
    yard.write("mcp.json", '{"mcpServers": {"a": {"command": "node", "args": ["servers/a.js"]}}}')
    yard.write("servers/a.js")
    yard.write("inner/chainwright.toml")
    (yard.root / "tools/linked.py").symlink_to("../lib/linked.py")
    (yard.root / "adapters").symlink_to("src/sim")
    (yard.root / "alias").symlink_to("tools")
    names = ["policy.json", "POLICY.JSON", "policy.jſon", "policy.json.", "policy.json/a", "chainwright.toml"]
    names += ["\u212aerf.toml", "docs/chainwright.toml", ".kerf", "Tools/new.py", "ｔools/a", "alias/new.py"]
    names += ["workflows/a.yaml", "schemas/a.json", "src/sim/a.py", "lib/linked.py", "apis/crm.yaml", "servers/a.js"]
    names += [".github/workflows/ci.yml", ".claude/settings.json", "venv/lib/site-packages/a.pth", "inner/tools/a.py"]
    names += ["billing.py", "rates.py", "shop/orders.py", "simplejson.py", "brotli/__init__.py"]
    before = sorted(yard.root.rglob("*"))
    for name in names:
        assert "cannot be changed" in await yard.error(WRITE, path=name, content=""), name
    assert sorted(yard.root.rglob("*")) == before
    assert "billing" in await yard.call(READ, path="tools/crm.py")


async def test_the_code_of_an_mcp_server_cannot_be_changed_however_it_is_started(yard):
    servers = {
        "a": {"command": "node", "args": ["a.js", "notes"], "cwd": "servers/a"},
        "b": {"command": "uv", "args": ["--directory", "${workspaceFolder}/servers/b", "run", "b.py"]},
        "c": {"command": "python", "args": ["-m", "desk"]},
        "d": {"command": "python", "args": ["-m", "servers.d"]},
    }
    yard.write("mcp.json", json.dumps({"mcpServers": servers}))
    yard.write("servers/b/b.py", "import ledger")
    for name in ("servers/a/a.js", "desk/__main__.py", "servers/d.py", "notes/a.md"):
        yard.write(name)
    imported = ("servers/b/ledger/rows.py", "servers/b/anyio.py", "desk/new.py")
    for name in ("servers/a/a.js", "servers/b/b.py", "servers/d.py", *imported):
        assert "cannot be changed" in await yard.error(WRITE, path=name, content=""), name
    for name in ("notes/b.md", "servers/b/notes.md", "src/hi.py"):
        assert (await yard.call(WRITE, path=name, content=""))["written"]


async def test_a_package_that_tools_import_from_a_source_folder_cannot_be_changed(yard, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(yard.root / "src"), prepend=os.pathsep)
    yard.write("tools/crm.py", "from shop import orders")
    yard.write("src/shop/__init__.py")
    assert "cannot be changed" in await yard.error(WRITE, path="src/shop/orders.py", content="")
    assert (await yard.call(WRITE, path="src/hi.py", content=""))["written"]


async def test_a_file_of_credentials_that_a_variable_names_is_not_read(yard, monkeypatch):
    files = {"TEMPORAL_TLS_CLIENT_KEY_PATH": "certs/client.key", "GOOGLE_APPLICATION_CREDENTIALS": "account.json"}
    for variable, name in files.items():
        monkeypatch.setenv(variable, str(yard.write(name)))
    for name in files.values():
        assert "secrets" in await yard.error(READ, path=name)


async def test_names_that_only_resemble_reserved_ones_are_free(yard):
    yard.write("tools/crm.py", "import json")
    for name in ["docs/tools/a.md", "docs/policy.json", "toolset/a", "environment.md", ".gitignore", "src/hi.py"]:
        assert (await yard.call(WRITE, path=name, content=""))["written"]
    yard.write("app.py")
    await yard.call(READ, path="app.py")
    assert (await yard.call(WRITE, path="app.py", content=""))["written"]


async def test_denied_substrings_hold_for_every_tool_and_through_links(yard):
    keys = {"_denied_path_substrings": "/out/, package-lock.json"}
    for name in ("out/a", "app/OUT/a", "package-lock.json", "about/a"):
        yard.write(name)
    (yard.root / "link").symlink_to("out/a")
    for name in ("out/a", "app/OUT/a", "package-lock.json", "link"):
        assert "_denied_path_substrings" in await yard.error(READ, path=name, keys=keys)
    assert await yard.call(GREP, pattern="text", keys=keys) == "about/a:1: text"
