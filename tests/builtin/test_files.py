"""The tools of `local_fs`."""

import asyncio
import codecs
import hashlib
import os

import pytest

READ, RANGE, WRITE, EDIT = (f"local_fs.{name}" for name in ("read_file", "read_file_range", "write_file", "edit_file"))


async def test_only_changes_are_gated_and_only_reads_repeat(workspace):
    names = sorted(set(workspace.tools.names()) - {"webtools"})
    tools = [tool for name in names for tool in (await workspace.tools.list_tools(name)).tools]
    changes = {"write_file", "edit_file", "sed", "local_shell", "web_post", "web_put", "web_patch", "web_delete"}
    assert {tool.name for tool in tools if tool.gated} == changes
    assert {tool.name for tool in tools if not tool.repeatable} == changes
    assert len(tools) == 17
    assert all(tool.description and tool.parameters["required"] for tool in tools if tool.name != "list_dir")


async def test_a_new_file_is_written_with_its_folders_and_read_back(workspace):
    assert await workspace.call(WRITE, path="a/./b/é.txt", content="hé\n") == {
        "path": "a/b/é.txt",
        "written": True,
        "old_bytes": 0,
        "new_bytes": 4,
        "old_sha256": hashlib.sha256(b"").hexdigest(),
        "new_sha256": hashlib.sha256("hé\n".encode()).hexdigest(),
    }
    assert await workspace.call(READ, path="a/b/é.txt") == "hé\n"
    assert os.listdir(workspace.root / "a/b") == ["é.txt"]  # noqa: PTH208


async def test_a_text_input_is_the_content_and_fixed_arguments_win(workspace):
    await workspace.call(WRITE, "report", {"path": "out.md", "meant_for": "another tool"})
    assert await workspace.call(READ, {"path": "other.md"}, {"path": "out.md"}) == "report"
    assert await workspace.call(READ, "ignored", {"path": "out.md"}) == "report"


async def test_a_bad_call_gets_an_error_that_says_why(workspace):
    workspace.write("a/image", b"\x89PNG\0\0\0\xff")
    os.mkfifo(workspace.root / "pipe")
    assert 'pth is not a parameter (did you mean "path"?)' in await workspace.error(READ, pth="a")
    assert 'did you mean "read_file"?' in await workspace.error("local_fs.readfile")
    assert await workspace.error(READ, path="b") == '"b" does not exist'
    assert await workspace.error(READ, path="a") == '"a" is a folder'
    assert await workspace.error(WRITE, path=".", content="") == '"." is a folder'
    assert "is a binary file" in await workspace.error(READ, path="a/image")
    assert await workspace.error(READ, path="pipe") == '"pipe" is neither a file nor a folder'
    assert "too long" in await workspace.error(WRITE, path="x" * 300, content="")
    assert "_max_read_bytes in tools_policies" in await workspace.error(
        READ, path="a", keys={"_max_read_bytes": "1 MB"}
    )
    assert "no such folder" in await workspace.error(READ, path="a", keys={"_allowed_dir": "nowhere"})
    await workspace.error(EDIT, path="new/b", old_string="a", new_string="b")
    assert not (workspace.root / "new").exists()


async def test_a_long_file_is_cut_with_a_note_of_where_to_continue(workspace):
    workspace.write("long", "".join(f"line {number}\n" for number in range(1, 10)))
    small = {"_max_output_bytes": "15"}
    assert await workspace.call(READ, path="long", keys=small) == (
        "line 1\nline 2\n[Cut at 15 bytes, after line 2 of 9. Continue with read_file_range and start_line 3.]"
    )
    assert await workspace.call(RANGE, path="long", start_line=3, end_line=4, keys=small) == "line 3\nline 4"
    assert await workspace.call(RANGE, path="long", start_line=9, end_line=None) == "line 9"
    assert await workspace.call(RANGE, path="long", start_line=10) == ""
    assert "use read_file_range" in await workspace.error(READ, path="long", keys={"_max_read_bytes": "20"})
    workspace.write("wide", "é" * 20_000)
    assert await workspace.call(READ, path="wide", keys=small) == "é" * 7 + "\n[Cut at 15 bytes, inside line 1 of 1.]"
    assert await workspace.call(READ, path="wide", keys={"_max_output_bytes": "0"}) == "é" * 20_000


@pytest.mark.usefixtures("child_processes")
async def test_a_change_needs_a_read_of_the_current_version_by_the_same_run(workspace):
    file = workspace.write("a", "one\ntwo\n")
    assert "has not read it" in await workspace.error(WRITE, path="a", content="")
    assert "has not read it" in await workspace.error(EDIT, path="a", old_string="one", new_string="1")
    await workspace.call(RANGE, path="a", end_line=1)
    await workspace.call(EDIT, path="a", old_string="one", new_string="1")
    assert "all of it" in await workspace.error(WRITE, path="a", content="")
    await workspace.call(READ, path="a")
    assert "has not read it" in await workspace.error(WRITE, path="a", content="", run="other")
    await workspace.call(EDIT, path="a", old_string="two", new_string="2")
    await workspace.call(WRITE, path="a", content="mine")
    file.write_text("theirs")
    assert "as it is now" in await workspace.error(WRITE, path="a", content="mine again")
    assert file.read_text() == "theirs"


async def test_a_read_counts_on_another_worker(workspace):
    workspace.write("a")
    await workspace.call(READ, path="a")
    await workspace.tools.aclose()
    workspace.tools = workspace.start()
    assert (await workspace.call(WRITE, path="a", content="new"))["written"]


@pytest.mark.usefixtures("child_processes")
async def test_of_two_runs_that_read_one_version_only_one_replaces_it(workspace):
    file = workspace.write("a")
    runs = ["one", "two", "three"]
    await asyncio.gather(*(workspace.call(READ, path="a", run=run) for run in runs))
    writes = (workspace.call(WRITE, path="a", content=run, run=run) for run in runs)
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert [run for run, result in zip(runs, results, strict=True) if isinstance(result, dict)] == [file.read_text()]


async def test_an_edit_needs_one_match_unless_it_is_for_all(workspace):
    file = workspace.write("a", "a.c a.c abc")
    file.chmod(0o750)
    await workspace.call(READ, path="a")
    assert "2 times" in await workspace.error(EDIT, path="a", old_string="a.c", new_string="x")
    assert "is not in" in await workspace.error(EDIT, path="a", old_string="A", new_string="x")
    assert "is empty" in await workspace.error(EDIT, path="a", old_string="", new_string="x")
    result = await workspace.call("local_fs.sed", path="a", pattern="a.c", replacement=r"\1", all=True)
    assert (result["replacements"], file.read_text(), file.stat().st_mode & 0o777) == (2, r"\1 \1 abc", 0o750)


async def test_an_edit_keeps_the_encoding_and_the_line_endings(workspace):
    forms = [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "cp1252")]
    for mark, encoding in forms:
        file = workspace.write("a", mark + "one\r\ntwö\r\nthree\r\n".encode(encoding))
        assert await workspace.call(RANGE, path="a", end_line=2) == "one\r\ntwö"
        await workspace.call(EDIT, path="a", old_string="one\ntwö", new_string="1\n2")
        assert file.read_bytes() == mark + "1\r\n2\r\nthree\r\n".encode(encoding)


async def test_an_edit_that_the_files_encoding_cannot_hold_changes_nothing(workspace):
    file = workspace.write("a", "café".encode("cp1252"))
    await workspace.call(READ, path="a")
    assert "convert it to UTF-8" in await workspace.error(EDIT, path="a", old_string="café", new_string="茶")
    assert file.read_bytes() == "café".encode("cp1252")


async def test_a_misspelt_restriction_fails_the_call_and_an_unknown_key_does_not(workspace):
    workspace.write("a")
    assert 'did you mean "_allowed_dir"' in await workspace.error(READ, path="a", keys={"allowed_dirs": "docs"})
    assert await workspace.call(READ, path="a", keys={"_verbose_tool_descriptions": "true"}) == "text\n"
