import asyncio

import pytest

from chainwright.activities.tools.errors import ToolError
from chainwright.activities.tools.python.manager import current_call
from chainwright.schemas import limits
from chainwright.schemas.values import Value

TWO_TOOLS = """
def register(manager):
    manager.register_tool("lookup", lambda input, args: "looked up")
    manager.register_tool("update", lambda input, args: "updated")
"""


async def failure(call):
    with pytest.raises(ToolError) as caught:
        await call
    return str(caught.value)


async def test_a_tool_gets_its_input_and_args(bench):
    bench.write_tool("echo", "(input, args)")
    assert await bench.call("echo.run", {"a": 1}, {"b": "2"}) == Value("json", [{"a": 1}, {"b": "2"}])


async def test_a_result_is_made_plain_and_typed(bench):
    bench.write_tool("py", "eval(input)")
    results = [await bench.call("py", code) for code in ("None", "7", "b'text'", "{float('nan')}")]
    assert results == [Value("nil", None), Value("int", 7), Value("string", "text"), Value("json", [None])]


async def test_async_tools_share_one_loop_across_calls(bench):
    bench.write(
        "loops.py",
        """
        import asyncio
        seen = []
        async def count(input, args):
            seen.append(asyncio.get_running_loop())
            return len(seen), len(set(seen))
        def register(manager):
            manager.register_tool("count", count)
            manager.register_tool("own", lambda input, args: asyncio.run(asyncio.sleep(0, "own loop")))
        """,
    )
    assert [await bench.data(f"loops.{name}") for name in ("count", "own", "count")] == [[1, 1], "own loop", [2, 1]]


async def test_a_tools_threads_see_the_current_call(bench):
    bench.write_tool(
        "who",
        "threads.submit(lambda: [current_call().idempotency_key, current_call().policy]).result()",
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from chainwright.activities.tools.python.manager import current_call\n"
        "threads = ThreadPoolExecutor(1)",
    )
    assert await bench.data("who", key="first", policy={"region": "eu"}) == ["first", {"region": "eu"}]
    assert await bench.data("who", key="second") == ["second", {}]


def test_there_is_no_current_call_outside_a_tool():
    with pytest.raises(RuntimeError, match="only while Chainwright is calling a tool"):
        current_call()


async def test_every_call_starts_in_the_project_root(bench):
    bench.write_tool("walk", "[os.getcwd(), os.chdir('tools')][0]", "import os")
    assert [await bench.data("walk"), await bench.data("walk")] == [str(bench.root)] * 2


async def test_a_plain_tool_runs_without_pydantic_or_asyncio(bench):
    bench.write_tool("light", "list(sys.modules)", "import sys")
    assert not {"pydantic", "asyncio"} & set(await bench.data("light"))


async def test_a_tool_can_use_processes_that_import_it_again(bench):
    bench.write(
        "parallel.py",
        """
        import multiprocessing
        def square(n):
            return n * n
        def run(input, args):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(square, input)
        def register(manager):
            manager.register_tool("run", run)
        """,
    )
    assert await bench.data("parallel", [2, 3]) == [4, 9]


async def test_a_fork_of_a_tool_keeps_its_exit_code(bench):
    bench.write_tool("fork", "os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else sys.exit(3)", "import os, sys")
    assert await bench.data("fork") == 3


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise ValueError('card declined')", "card declined"),
        ("{}['id']", "KeyError: 'id'"),
        ("raise RuntimeError", "RuntimeError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise ExceptionGroup('tasks', [ValueError('a'), OSError('b')])", "a; OSError: b"),
        ("raise ValueError('bad \\ud800')", "bad \ufffd"),
        ("import sys; sys.exit(2)", "sys.exit(2) was called"),
        ("import os; os._exit(3)", "py.run crashed: the process exited with code 3"),
        ("import ctypes; ctypes.string_at(0)", "py.run crashed: the process was killed by SIGSEGV"),
    ],
)
async def test_a_failure_has_the_tools_own_words_and_spares_the_next_call(bench, code, message):
    bench.write_tool("py", "exec(input)")
    assert await failure(bench.call("py.run", code)) == message
    assert await bench.data("py.run", "pass") is None


async def test_a_long_error_is_cut(bench):
    bench.write_tool("py", "exec(input)")
    assert len(await failure(bench.call("py", "raise ValueError('x' * 10**6)"))) == limits.ERROR_CHARS


async def test_a_spinning_tool_holds_up_no_other_call(bench):
    bench.write_tool("py", "exec(input)")
    async with bench.toolbox.reserve("py") as session:
        spin = asyncio.create_task(session.call("run", "while True: pass", {}, key="key", policy={}))
        assert await bench.data("py", "pass") is None
        spin.cancel()
        with pytest.raises(asyncio.CancelledError):
            await spin


async def test_a_result_that_is_not_json_names_the_tool_and_the_place(bench):
    bench.write_tool("crm", "{'owner': object()}")
    assert "crm.run cannot be used: $.owner: a value of type object" in await failure(bench.call("crm"))


async def test_an_oversized_result_names_the_tool_and_the_size(bench):
    bench.write_tool("crm", "'x' * 70_000_000")
    assert "crm.run cannot be used: the value is 70,000,000 bytes" in await failure(bench.call("crm"))


async def test_secrets_are_masked_in_the_error_and_the_logged_traceback(bench, monkeypatch, capfd):
    monkeypatch.setenv("CRM_API_KEY", "sk-live/123456\n")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:hunter22@db/crm")
    bench.write(
        "crm.py",
        """
        import os, urllib.parse
        def leak(input, args):
            key = os.environ["CRM_API_KEY"].strip()
            raise ValueError(f"{key} {urllib.parse.quote_plus(key)} {os.environ['DATABASE_URL']}")
        def register(manager):
            manager.register_tool("leak", leak)
        """,
    )
    assert await failure(bench.call("crm.leak")) == "*** *** postgres://app:***@db/crm"
    log = capfd.readouterr().err
    assert 'crm.py", line 4, in leak' in log
    assert "123456" not in log
    assert "hunter22" not in log


def test_a_secret_is_masked_before_the_message_is_cut(monkeypatch):
    monkeypatch.setenv("CRM_TOKEN", "abcdefghijkl")
    assert "abc" not in str(ToolError("x" * (limits.ERROR_CHARS - 6) + "abcdefghijkl" + "y" * 10))


def test_settings_that_only_resemble_secrets_are_left_alone(monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "4096")
    monkeypatch.setenv("GIT_AUTHOR_NAME", "somebody")
    assert str(ToolError("somebody sent 4096")) == "somebody sent 4096"


async def test_an_unknown_tool_gets_the_nearest_spelling(bench):
    bench.write("crm.py", TWO_TOOLS)
    assert await failure(bench.call("crm.lokup")) == 'provider "crm" has no tool "lokup"; did you mean "lookup"?'


async def test_an_unknown_provider_gets_the_nearest_spelling(bench):
    bench.write("crm.py", TWO_TOOLS)
    assert await failure(bench.call("CRM.lookup")) == 'no tool provider "CRM"; did you mean "crm"?'


@pytest.mark.parametrize("name", ["_private", "../outside", "", "nul\0"])
async def test_only_a_providers_file_can_be_called(bench, name):
    bench.write_tool("_private", "1")
    bench.write_tool("../outside", "1")
    assert "no tool provider" in (await bench.toolbox.list([name])).unavailable[name]
