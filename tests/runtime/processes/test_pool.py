"""The process pool, with real child processes."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from chainwright.runtime.processes.child import ProcessStartError
from chainwright.runtime.processes.pool import ProcessDiedError, ProcessKilledError, ProcessPool

pytestmark = pytest.mark.usefixtures("real_children")

HANDLERS = """
import ctypes, os, pathlib, signal, subprocess, sys, time

def start(setup="", *arguments):
    exec(setup)
    return lambda request: eval(request) if isinstance(request, str) else request

def hang(report):
    sleeper = subprocess.Popen(["sleep", "600"])
    pathlib.Path("partial").write_text(f"{os.getpid()} {sleeper.pid}")
    os.rename("partial", report)
    ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL.

def meet(count):
    pathlib.Path(f"arrived-{os.getpid()}").touch()
    while len(list(pathlib.Path().glob("arrived-*"))) < count:
        time.sleep(0.01)
    return os.getpid()
"""


@pytest.fixture(autouse=True)
def handlers(tmp_path, monkeypatch):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.fixture
async def make_pool(tmp_path):
    pools = []

    def make(*arguments, **options):
        pools.append(ProcessPool("handlers:start", *arguments, **{"cwd": tmp_path} | options))
        return pools[-1]

    yield make
    for pool in pools:
        await pool.aclose()


@pytest.fixture
def pool(make_pool):
    return make_pool()


async def call_pool(pool, request):
    async with pool.reserve() as child:
        return await child.request(request)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def group(leader):
    members = []
    for pid in psutil.pids():
        try:
            if os.getpgid(pid) == leader and running(pid):
                members.append(pid)
        except OSError:
            continue
    return members


async def hanging(folder):
    await until((folder / "pids").exists)
    child, sleeper = map(int, (folder / "pids").read_text().split())
    assert {child, sleeper} <= set(group(child))
    return child


async def test_a_warm_child_serves_one_call_after_another(pool):
    assert await call_pool(pool, "os.getpid()") == await call_pool(pool, "os.getpid()") != os.getpid()


@pytest.mark.parametrize("message", [lambda: ["é" * 20_000_000], lambda: [{"n": n} for n in range(200_000)]])
async def test_a_large_message_travels_both_ways(pool, message):
    sent = message()
    same = await call_pool(pool, sent) == sent
    assert same


async def test_printing_goes_to_stderr_and_stdin_is_empty(make_pool, capfd):
    assert await call_pool(make_pool(), "print('noise') or sys.stdin.read()") == ""
    assert capfd.readouterr() == ("", "noise\n")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("ctypes.string_at(0)", "killed by SIGSEGV"),
        ("os._exit(3)", "exited with code 3"),
        ("sys.exit(4)", "exited with code 4"),
        ("1 / 0", "raised ZeroDivisionError"),
        ("os._exit(5) if os.fork() else time.sleep(600)", "exited with code 5"),
    ],
)
async def test_a_crash_is_described_and_the_next_call_works(pool, code, message):
    with pytest.raises(ProcessDiedError, match=message):
        await call_pool(pool, code)
    assert await call_pool(pool, "1 + 1") == 2


async def test_a_fork_does_not_answer_twice(pool):
    assert await call_pool(pool, "'fork' if not os.fork() else os.wait() and 'original'") == "original"
    assert await call_pool(pool, "'next'") == "next"


async def test_a_handler_has_no_children_that_it_did_not_start(pool):
    with pytest.raises(ProcessDiedError, match="ChildProcessError"):
        await call_pool(pool, "os.waitpid(-1, os.WNOHANG)")


async def test_an_idle_child_that_was_just_killed_is_replaced_unnoticed(pool):
    first = await call_pool(pool, "os.getpid()")
    os.kill(first, signal.SIGKILL)
    assert await call_pool(pool, "os.getpid()") != first


async def test_cancelling_a_call_kills_the_process_group(pool, tmp_path):
    call = asyncio.create_task(call_pool(pool, "hang('pids')"))
    child = await hanging(tmp_path)
    call.cancel()
    await until(lambda: not group(child))
    assert await call_pool(pool, "1") == 1


async def test_closing_ends_a_call_in_flight_and_refuses_new_ones(pool, tmp_path):
    call = asyncio.create_task(call_pool(pool, "hang('pids')"))
    child = await hanging(tmp_path)
    await pool.aclose()
    assert not running(child)
    with pytest.raises(ProcessKilledError):
        await call
    with pytest.raises(ProcessStartError, match="shutting down"):
        await call_pool(pool, "1")


async def test_closing_fails_callers_that_are_waiting_for_a_start(make_pool):
    pool = make_pool("time.sleep(600)")
    call = asyncio.create_task(call_pool(pool, "1"))
    await asyncio.sleep(0)
    await pool.aclose()
    with pytest.raises(ProcessStartError, match="shutting down"):
        await call


async def test_a_caller_that_stops_waiting_loses_no_child(pool):
    async with pool.reserve() as child:
        waiter = asyncio.create_task(call_pool(pool, "1"))
        pid = await child.request("os.getpid()")
    waiter.cancel()
    await asyncio.wait([waiter])
    assert running(pid)
    assert await call_pool(pool, "2") == 2


async def test_blocked_calls_starve_no_other(pool):
    assert len(set(await asyncio.gather(*(call_pool(pool, "meet(5)") for _ in range(5))))) == 5


async def test_a_burst_starts_two_children_at_a_time_and_uses_whichever_is_free(make_pool, tmp_path):
    pool = make_pool("open('starts', 'a').write('.')\nif os.path.exists('stall'): time.sleep(600)")
    warm = await call_pool(pool, "os.getpid()")
    (tmp_path / "stall").touch()
    assert await asyncio.gather(*(call_pool(pool, "os.getpid()") for _ in range(200))) == [warm] * 200
    await until(lambda: len((tmp_path / "starts").read_text()) >= 3)
    assert (tmp_path / "starts").read_text() == "..."


async def test_surplus_idle_children_are_killed_and_one_stays(make_pool):
    pool = make_pool(idle_seconds=0.05)
    pids = await asyncio.gather(*(call_pool(pool, "meet(2)") for _ in range(2)))
    await until(lambda: sum(map(running, pids)) == 1)
    assert await call_pool(pool, "os.getpid()") in pids


@pytest.mark.parametrize(
    ("setup", "reason"), [("import absent", "No module named 'absent'"), ("os.abort()", "killed by SIGABRT")]
)
async def test_a_failed_start_is_reported_to_every_waiter(make_pool, setup, reason):
    pool = make_pool(setup)
    for error in await asyncio.gather(*(call_pool(pool, "1") for _ in range(50)), return_exceptions=True):
        assert isinstance(error, ProcessStartError)
        assert reason in str(error)


async def test_a_start_has_a_time_limit(make_pool):
    with pytest.raises(ProcessStartError, match=r"did not start within 0\.2 s"):
        await call_pool(make_pool("time.sleep(600)", start_seconds=0.2), "1")


async def test_a_missing_working_folder_is_a_failed_start(make_pool, tmp_path):
    with pytest.raises(ProcessStartError, match="absent"):
        await call_pool(make_pool(cwd=tmp_path / "absent"), "1")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
async def test_a_child_cannot_pass_its_memory_limit(make_pool):
    with pytest.raises(ProcessDiedError, match="MemoryError"):
        await call_pool(make_pool(memory_limit=256 << 20), "len(bytes(512 << 20))")


WORKER = """
import asyncio, signal, sys
from chainwright.runtime.processes.pool import ProcessPool

async def main():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    pool = ProcessPool("handlers:start")
    async with pool.reserve() as child:
        await child.request(sys.argv[1])
    await pool.aclose()

asyncio.run(main())
"""


@pytest.fixture
def start_worker(tmp_path):
    workers = []

    def start(request):
        workers.append(subprocess.Popen([sys.executable, "-c", WORKER, request], cwd=tmp_path, start_new_session=True))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
        worker.wait()


async def test_a_child_holding_the_gil_and_its_subprocess_die_with_a_killed_worker(start_worker, tmp_path):
    worker = start_worker("hang('pids')")
    child = await hanging(tmp_path)
    worker.kill()
    await until(lambda: not group(child))


async def test_signals_to_the_workers_group_let_a_call_finish(start_worker, tmp_path):
    worker = start_worker("meet(2)")
    await until(lambda: any(tmp_path.glob("arrived-*")))
    os.killpg(worker.pid, signal.SIGINT)
    os.killpg(worker.pid, signal.SIGTERM)
    (tmp_path / "arrived-test").touch()
    assert worker.wait(60) == 0
