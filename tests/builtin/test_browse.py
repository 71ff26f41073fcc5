"""The tools of `native-fs-browse`."""

import os

LIST, GREP, FIND = (f"native-fs-browse.{name}" for name in ("list_dir", "grep", "find_files"))


async def test_a_listing_marks_kinds_and_keeps_to_its_depth(workspace):
    workspace.write("s/a/b/c.py")
    workspace.write("s/run").chmod(0o755)
    workspace.write("s/big.md", "x" * 2**21)
    workspace.write("s/node_modules/a.js")
    (workspace.root / "s/again").symlink_to(".")
    assert await workspace.call(LIST, path="s") == "a/\nagain/\nbig.md (2 MiB)\nrun*"
    only_python = {"_list_extensions": ".py"}
    assert await workspace.call(LIST, path="s", recursive=True, keys=only_python) == "a/\na/b/\na/b/c.py\nagain/"
    assert await workspace.call(LIST, path="s/a", recursive=True, max_depth=9, keys={"_max_list_depth": "1"}) == "b/"
    assert "not a folder" in await workspace.error(LIST, path="s/run")


async def test_a_long_listing_continues_from_an_offset(workspace):
    for name in "abcde":
        workspace.write(f"s/{name}")
    keys = {"_max_output_bytes": "6"}
    assert await workspace.call(LIST, path="s", keys=keys) == "a\nb\nc\n[There is more; continue with offset 3.]"
    assert await workspace.call(LIST, path="s", offset=3, keys=keys) == "d\ne"
    assert "Stopped after 2 entries" in await workspace.call(LIST, path="s", keys={"_max_list_scan": "2"})


async def test_what_git_ignores_is_left_out_unless_it_is_asked_for(workspace):
    workspace.write(".gitignore", "\ufeff*.log\r\n!\r\n[z-a]\r\nbuild/\r\n# comment\r\n")
    workspace.write("s/.gitignore", "!keep.log\n/top\n")
    for name in ("s/a.log", "s/keep.log", "s/top", "s/in/top", "s/build/a"):
        workspace.write(name, "word")
    assert await workspace.call(GREP, path="s", pattern="word") == "s/in/top:1: word\ns/keep.log:1: word"
    assert await workspace.call(LIST, path="s/build") == "a"
    assert (await workspace.call(GREP, pattern="word", keys={"_use_gitignore": "false"})).count("word") == 5


async def test_grep_is_literal_unless_told_otherwise(workspace):
    workspace.write("a", "a.c\r\nabc\r\n\x0ca.c é\n")
    workspace.write("wide", "x" * 5000 + "needle" + "x" * 5000)
    workspace.write("binary", b"abc\0\0\0\xff")
    workspace.write("windows", "abc\r\n".encode("utf-16"))
    assert await workspace.call(GREP, path="a", pattern="a.c") == "1: a.c\n3: \x0ca.c é"
    assert await workspace.call(GREP, path="a", pattern="a.c", regex=True, start_line=2, end_line=2) == "2: abc"
    assert await workspace.call(GREP, pattern="(?i)^AB.$", regex=True) == "a:2: abc\nwindows:1: abc"
    assert await workspace.call(GREP, path="a", pattern=r"\Aabc\z", regex=True) == "2: abc"
    assert await workspace.call(GREP, pattern="needle") == f"wide:1: …{'x' * 100}needle{'x' * 394}…"
    assert "missing )" in await workspace.error(GREP, pattern="(", regex=True)


async def test_grep_says_what_it_left_out(workspace):
    workspace.write("a", "x\n" * 10)
    workspace.write("s/deep/b", "y")
    more = "[There are more matches; narrow the pattern or the path.]"
    assert await workspace.call(GREP, path="a", pattern="x", keys={"_max_grep_matches": "2"}) == f"1: x\n2: x\n{more}"
    assert more not in await workspace.call(GREP, path="a", pattern="x", keys={"_max_grep_matches": "10"})
    assert 'such as "a"' in await workspace.call(GREP, pattern="x", keys={"_max_read_bytes": "5"})
    assert "Deeper folders" in await workspace.call(GREP, pattern="y", keys={"_max_find_depth": "2"})


async def test_patterns_that_would_backtrack_for_ever_end(workspace):
    workspace.write("a" * 200, "a" * 5000 + "!")
    workspace.write(".gitignore", "*a" * 30 + "b")
    assert await workspace.call(GREP, pattern="^(a+)+$", regex=True) == ""
    assert (await workspace.call(FIND, pattern="*a" * 30 + "c"))["count"] == 0


async def test_find_matches_names_or_paths(workspace):
    for name in ("a.py", "src/b.py", "src/in/c.py", "src/d.md"):
        workspace.write(name)
    everything = {"matches": ["a.py", "src/b.py", "src/in/c.py"], "count": 3, "truncated": False}
    assert await workspace.call(FIND, pattern="*.py") == everything
    assert (await workspace.call(FIND, pattern="src/**/*.py"))["matches"] == ["src/b.py", "src/in/c.py"]
    assert (await workspace.call(FIND, pattern="in/*", path="src"))["matches"] == ["src/in/c.py"]
    cut = await workspace.call(FIND, pattern="*.py", keys={"_max_find_results": "1"})
    assert (cut["matches"], cut["truncated"]) == (["a.py"], True)
    assert "never closed" in await workspace.error(FIND, pattern="[a")


async def test_a_name_that_is_not_text_is_still_listed(workspace):
    workspace.write(".gitignore", "*.log")
    workspace.write(os.fsdecode(b"s/caf\xe9"), "word")
    assert await workspace.call(GREP, pattern="word") == "s/caf\ufffd:1: word"


async def test_stat_and_count_describe_a_file(workspace):
    file = workspace.write("s/a", "one two\nthree")
    file.chmod(0o644)
    os.utime(file, (0, 86400))
    assert await workspace.call("native-fs-browse.count_stats", path="s/a") == "Lines: 2, Words: 3, Bytes: 13"
    assert await workspace.call("native-fs-browse.stat_file", path="s/a") == {
        "name": "a",
        "size": 13,
        "sizeHuman": "13 B",
        "modTime": "1970-01-02T00:00:00Z",
        "isDir": False,
        "mode": "-rw-r--r--",
        "executable": False,
        "binary": False,
    }
