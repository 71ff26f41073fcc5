"""Loading and reloading the files in `tools/`."""

import asyncio
import os

import psutil
import pytest

from chainwright.activities.tools.errors import ToolError
from chainwright.activities.tools.registry import ToolRegistry
from chainwright.runtime.project import Project
from chainwright.schemas.plan import ToolSpec

GREETER = "def register(manager):\n    manager.register_tool('run', lambda input, args: '''grüß\ndich''')\n"


async def test_providers_are_the_visible_python_files(harness):
    assert harness.registry.providers() == []
    for name in ("mail-out.py", "crm.py", "_shared.py", "._crm.py", "notes.txt", "folder.py/inner.py"):
        harness.write(name, "")
    assert harness.registry.providers() == ["crm", "mail-out"]


async def test_a_listing_is_sorted_and_a_broken_file_affects_no_other(harness):
    harness.write(
        "crm.py",
        """
        def register(manager):
            manager.register_tool("update", print)
            manager.register_tool("find", print, description="Find.", parameters={"type": "object"}, idempotent=True)
        """,
    )
    harness.write("broken.py", "import os\nos.abort()")
    listing = await harness.registry.list(["crm", "broken", "crm"])
    assert listing.tools == (
        ToolSpec(provider="crm", name="find", description="Find.", parameters={"type": "object"}, repeatable=True),
        ToolSpec(provider="crm", name="update"),
    )
    assert listing.unavailable == {"broken": "tools/broken.py: while loading, the process was killed by SIGABRT"}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("\nx = 1\nimport absent", "tools/bad.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("x = 1\ndef register(:", "tools/bad.py:2: SyntaxError: "),
        ("x = 1", "tools/bad.py: it has no register function"),
        ("import sys\nsys.exit('no')", "tools/bad.py:2: sys.exit('no') was called"),
        (b"x = 1\ny = '\x81'", "tools/bad.py:2: SyntaxError: byte 0x81 is not text; save the file as UTF-8"),
        ("import _broken", "tools/bad.py: while loading, tools/_broken.py:1: ZeroDivisionError"),
        ("from . import bad, other", "tools/bad.py:1: ImportError: only files in tools/ whose names start with _"),
        (
            "def register(manager):\n    manager.register_tool('one', lambda input: 1)",
            'tools/bad.py:2: the function of tool "one" must take two parameters',
        ),
    ],
)
async def test_a_file_that_cannot_load_is_reported_with_its_line(harness, source, reason):
    harness.write("bad.py", source)
    harness.write("_broken.py", "1 / 0")
    assert (await harness.registry.list(["bad"])).unavailable["bad"].startswith(reason)


async def test_calling_a_file_that_cannot_load_says_why(harness):
    harness.write("bad.py", "import absent")
    with pytest.raises(ToolError, match=r"^tools/bad\.py:1: ModuleNotFoundError"):
        await harness.call("bad.run")


async def test_a_hang_on_import_is_reported_with_its_line(harness):
    harness.write("slow.py", "import time; time.sleep(600)")
    harness.registry = ToolRegistry(Project(harness.root), load_seconds=0.5)
    assert (
        (await harness.registry.list(["slow"]))
        .unavailable["slow"]
        .startswith("tools/slow.py:1: still loading after 0.5 s")
    )


async def test_a_listing_is_kept_until_the_file_changes(harness):
    harness.write("crm.py", "open('loads', 'a').write('.')")
    await asyncio.gather(*(harness.registry.list(["crm"]) for _ in range(3)))
    assert (harness.root / "loads").read_text() == "."
    harness.write_tool("crm", "1")
    assert [tool.qualified for tool in (await harness.registry.list(["crm"])).tools] == ["crm.run"]


async def test_a_repeated_name_replaces_the_earlier_tool_with_a_warning(harness, capfd):
    harness.write("crm.py", GREETER + "    manager.register_tool('run', lambda input, args: 'later')")
    assert await harness.data("crm.run") == "later"
    assert 'crm.py:4: warning: tool "run" replaces an earlier one' in capfd.readouterr().err


@pytest.mark.parametrize(
    "saved",
    [
        GREETER.encode("utf-8-sig"),
        GREETER.replace("\n", "\r\n").encode(),
        GREETER.replace("\n", "\r\n").encode("utf-16"),
        GREETER.encode("cp1252"),
        f"# coding: cp850\n{GREETER}".encode("cp850"),
    ],
    ids=["bom", "crlf", "utf-16", "windows-1252", "declared"],
)
async def test_a_file_loads_however_it_was_saved(harness, saved):
    harness.write("greeter.py", saved)
    assert await harness.data("greeter") == "grüß\ndich"


async def test_shared_files_can_be_imported_in_the_usual_ways(harness):
    harness.write("_a.py", "a = 1".encode("utf-16"))
    harness.write("_lib/__init__.py", "from .inner import b")
    harness.write("_lib/inner.py", "b = 2")
    harness.write_tool("crm", "[_a.a, a, b]", "import _a\nfrom ._a import a\nfrom tools._lib import b")
    assert await harness.data("crm") == [1, 1, 2]


@pytest.mark.usefixtures("real_children")
async def test_a_tools_file_shadows_no_module(harness):
    harness.write("json.py", "raise SystemExit")
    harness.write("_csv.py", "raise SystemExit")
    harness.write_tool("email", "email.utils.quote(json.dumps(csv.excel.delimiter))", "import csv, email.utils, json")
    assert await harness.data("email") == '\\",\\"'


@pytest.mark.parametrize("edited", ["crm.py", "_shared.py"])
@pytest.mark.usefixtures("real_children")
async def test_an_edit_that_keeps_size_and_time_reaches_the_next_call(harness, monkeypatch, edited):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    harness.write("_shared.py", "n = 1")
    harness.write_tool("crm", "n + 1", "from _shared import n")
    assert await harness.data("crm") == 2
    file = harness.root / "tools" / edited
    before = file.stat()
    file.write_text(file.read_text().replace("1", "5"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert await harness.data("crm") == 6


async def test_an_edit_lets_a_call_in_flight_finish_and_then_ends_its_process(harness):
    harness.write(
        "crm.py",
        """
        import os, time
        def wait(input, args):
            while not os.path.exists("go"):
                time.sleep(0.01)
            return os.getpid()
        def register(manager):
            manager.register_tool("run", wait)
        """,
    )
    async with harness.registry.reserve("crm") as session:
        old = asyncio.create_task(session.call("run", None, {}, key="key", policy={}))
        harness.write_tool("crm", "'new'")
        assert await harness.data("crm") == "new"
        (harness.root / "go").touch()
        pid = (await old).data
    async with asyncio.timeout(60):
        while psutil.pid_exists(pid):
            await asyncio.sleep(0.01)


async def test_editing_one_provider_leaves_another_warm(harness):
    harness.write_tool("crm", "os.getpid()", "import os")
    pid = await harness.data("crm")
    harness.write_tool("mail", "1")
    assert await harness.data("crm") == pid


async def test_a_deleted_provider_is_unknown(harness):
    harness.write_tool("crm", "1")
    await harness.call("crm")
    (harness.root / "tools" / "crm.py").unlink()
    with pytest.raises(ToolError, match=r'no tool provider "crm"; add tools/crm\.py'):
        await harness.call("crm")
