"""Calls to Python tools in real child processes."""

import asyncio

import pytest

from chainwright.activities.tools.errors import ToolError
from chainwright.schemas import limits
from chainwright.schemas.values import Value

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("real_children")]


async def failure(call):
    with pytest.raises(ToolError) as caught:
        await call
    return str(caught.value)


async def test_a_tool_gets_its_input_and_args(shared):
    assert await shared.call("py.echo", {"a": 1}, {"b": "2"}) == Value("json", [{"a": 1}, {"b": "2"}])


async def test_a_result_is_converted_to_typed_json(shared):
    results = [await shared.call("py.eval", code) for code in ("None", "7", "b'text'", "{float('nan')}")]
    assert results == [Value("nil", None), Value("int", 7), Value("string", "text"), Value("json", [None])]


async def test_a_tools_threads_see_the_current_call(shared):
    pool = "__import__('concurrent.futures').futures.ThreadPoolExecutor(1)"
    code = f"{pool}.submit(lambda: [current_call().idempotency_key, current_call().policy]).result()"
    assert await shared.data("py.eval", code, key="first", policy={"region": "eu"}) == ["first", {"region": "eu"}]
    assert await shared.data("py.eval", code, key="second") == ["second", {}]


async def test_every_call_starts_in_the_project_root(shared):
    code = "[os.getcwd(), os.chdir('tools')][0]"
    assert [await shared.data("py.eval", code) for _ in range(2)] == [str(shared.root)] * 2


async def test_a_fork_of_a_tool_keeps_its_exit_code(shared):
    assert await shared.data("py.eval", "os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else sys.exit(3)") == 3


async def test_a_long_error_is_truncated(shared):
    assert len(await failure(shared.call("py.exec", "raise ValueError('x' * 10**6)"))) == limits.ERROR_CHARS


async def test_a_result_that_is_not_json_names_the_tool_and_the_location(shared):
    error = await failure(shared.call("py.eval", "{'owner': object()}"))
    assert "py.eval cannot be used: $.owner: a value of type object" in error


async def test_an_oversized_result_names_the_tool_and_the_size(shared):
    error = await failure(shared.call("py.eval", "'x' * 70_000_000"))
    assert "py.eval cannot be used: the value is 70,000,000 bytes" in error


async def test_an_unknown_tool_gets_the_closest_name(shared):
    assert await failure(shared.call("py.eho")) == 'provider "py" has no tool "eho"; did you mean "echo"?'


async def test_async_tools_share_one_loop_across_calls(shared):
    shared.write(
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
    assert [await shared.data(f"loops.{name}") for name in ("count", "own", "count")] == [[1, 1], "own loop", [2, 1]]


async def test_a_plain_tool_runs_without_pydantic_or_asyncio(shared):
    shared.write_tool("light", "list(sys.modules)", "import sys")
    assert not {"pydantic", "asyncio"} & set(await shared.data("light"))


async def test_a_tool_can_use_processes_that_import_it_again(shared):
    shared.write(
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
    assert await shared.data("parallel", [2, 3]) == [4, 9]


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
        ("import os; os._exit(3)", "py.exec crashed: the process exited with code 3"),
        ("import ctypes; ctypes.string_at(0)", "py.exec crashed: the process was killed by SIGSEGV"),
    ],
)
async def test_a_failure_has_the_tools_message_and_does_not_affect_the_next_call(shared, code, message):
    assert await failure(shared.call("py.exec", code)) == message
    assert await shared.data("py.exec", "pass") is None


async def test_a_spinning_tool_does_not_block_other_calls(shared):
    async with shared.registry.reserve("py") as session:
        spin = asyncio.create_task(session.call("exec", "while True: pass", {}, key="key", policy={}))
        assert await shared.data("py.exec", "pass") is None
        spin.cancel()
        with pytest.raises(asyncio.CancelledError):
            await spin


async def test_secrets_are_masked_in_the_error_and_the_logged_traceback(shared, monkeypatch, capfd):
    monkeypatch.setenv("CRM_API_KEY", "sk-live/123456\n")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:hunter22@db/crm")
    shared.write(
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
    assert await failure(shared.call("crm.leak")) == "*** *** postgres://app:***@db/crm"
    log = capfd.readouterr().err
    assert 'crm.py", line 4, in leak' in log
    assert "123456" not in log
    assert "hunter22" not in log
