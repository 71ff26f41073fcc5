"""The file tools stay inside their root folder."""

import pytest

from chainwright.activities.tools.builtin.file_access import FileRoot
from chainwright.activities.tools.builtin.options import ToolOptions
from chainwright.activities.tools.builtin.protected_paths import ProtectedPaths
from chainwright.activities.tools.errors import ToolError

READ, WRITE = "local_fs.read_file", "local_fs.write_file"
LIST, GREP = "native-fs-browse.list_dir", "native-fs-browse.grep"


async def test_no_path_leaves_the_root(workspace):
    outside = workspace.root.parent / "my prøject 2"
    outside.mkdir()
    (outside / "a").write_text("outside")
    (workspace.root / "folder").symlink_to(outside)
    (workspace.root / "file").symlink_to("../my prøject 2/a")
    (workspace.root / "dangling").symlink_to(outside / "new")
    (workspace.root / "loop").symlink_to("loop")
    paths = ["../my prøject 2/a", "x/../../my prøject 2/a", str(outside / "a"), "folder/a", "folder/b/c", "file"]
    for path in [*paths, "dangling"]:
        assert "the root folder" in await workspace.error(READ, path=path)
        assert "the root folder" in await workspace.error(WRITE, path=path, content="changed")
    assert "cannot be followed" in await workspace.error(READ, path="loop")
    assert "is not a path" in await workspace.error(READ, path="a\0b")
    assert await workspace.call(GREP, pattern="outside") == ""
    assert await workspace.call(LIST, recursive=True) == "data/"
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"a": "outside"}


@pytest.mark.parametrize("swapped", ["a", "a/b"])
def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path, swapped):
    for side in ("in", "out"):
        (tmp_path / side / "a").mkdir(parents=True)
        (tmp_path / side / "a/b").write_text(side)
    root = FileRoot(ProtectedPaths(tmp_path / "in", None, ()), ToolOptions({}))
    checked = root.check_path("a/b")
    (tmp_path / "in" / swapped).rename(tmp_path / "away")
    (tmp_path / "in" / swapped).symlink_to(tmp_path / "out" / swapped)
    with pytest.raises(ToolError), root.open_path(checked):
        pass


async def test_a_link_within_the_root_is_followed_and_kept(workspace):
    target = workspace.write("docs/a")
    (workspace.root / "link").symlink_to("docs/a")
    assert await workspace.call(READ, path="link") == "text\n"
    await workspace.call(WRITE, path="link", content="new")
    assert (target.read_text(), (workspace.root / "link").is_symlink()) == ("new", True)


async def test_only_the_author_may_give_an_absolute_path(workspace):
    path = str(workspace.write("docs/a"))
    assert await workspace.error(READ, path=path) == 'give the path from the root folder: "docs/a"'
    assert await workspace.call(READ, {}, {"path": path}) == "text\n"


async def test_allowed_dir_moves_the_root_but_opens_nothing_protected(workspace):
    workspace.write("docs/a")
    workspace.write("b")
    workspace.write(".chainwright/log")
    workspace.write("tools/a.txt")
    assert await workspace.call(READ, path="a", keys={"_allowed_dir": "docs"}) == "text\n"
    assert "leads out" in await workspace.error(READ, path="../b", keys={"_allowed_dir": "docs"})
    assert "secrets" in await workspace.error(READ, path="log", keys={"_allowed_dir": ".chainwright"})
    assert "cannot be changed" in await workspace.error(WRITE, path="b.txt", content="", keys={"_allowed_dir": "tools"})
    above = {"_allowed_dir": ".."}
    assert "cannot be changed" in await workspace.error(WRITE, path="my prøject/policy.json", content="", keys=above)


async def test_denied_substrings_hold_for_every_tool_and_through_links(workspace):
    keys = {"_denied_path_substrings": "/out/, package-lock.json"}
    for name in ("out/a", "app/OUT/a", "package-lock.json", "about/a"):
        workspace.write(name)
    (workspace.root / "link").symlink_to("out/a")
    for name in ("out/a", "app/OUT/a", "package-lock.json", "link"):
        assert "_denied_path_substrings" in await workspace.error(READ, path=name, keys=keys)
    assert await workspace.call(GREP, pattern="text", keys=keys) == "about/a:1: text"
