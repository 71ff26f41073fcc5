"""Workers on one store, while they stop and it fails."""

import errno
import os
import signal

import psutil
import pytest

from chainwright.runtime import store_leases
from chainwright.schemas import UnavailableError
from support.bucket_server import BucketServer
from support.lab import agent, calls, chain, chat, path_of, probe, reply_of, until
from support.machines import elsewhere

pytestmark = pytest.mark.long


def pays_twice(lab):
    return chain(probe("pay", args={"until": str(lab.root / "go"), "bytes": "5000"}, goto="send"), probe("send"))


async def has_logged(lab, text):
    await until(lambda: text in (lab.root.parent / "worker.log").read_text(), text)


async def test_three_workers_with_separate_disks_take_turns_at_one_run_and_sigterm_loses_no_call(bucket, lab):
    gates = [lab.root / f"gate-{number}" for number in range(3)]
    lab.model.script(*(calls({"until": str(gate), "bytes": 5000}) for gate in gates), {"content": "Done."})
    run = await lab.client.start(agent(), "Go.")

    for number, gate in enumerate(gates):
        machine = elsewhere(lab, f"machine-{number}")
        worker = await machine.spawn()
        await machine.call(1)
        if gate != gates[-1]:
            worker.terminate()
            await until(lambda: not list(lab.root.parent.glob("ready-*")), "the drain")
        gate.touch()
        if gate != gates[-1]:
            await until(lambda worker=worker: worker.poll() is not None, "the worker's exit")
            assert worker.returncode == 0

    record = await lab.result(run)
    assert (reply_of(record), record.usage.tool_calls, record.usage.repeated_calls) == ("Done.", 3, 0)
    results = [each["content"] for each in lab.model.requests[-1].body["messages"] if each["role"] == "tool"]
    assert (len(lab.model.requests), list(map(len, results))) == (4, [5000] * 3)
    assert not list(lab.root.parent.glob("*/.chainwright/store"))


async def test_a_suspended_workers_late_result_is_used_and_its_call_not_made_again(bucket, lab, monkeypatch):
    monkeypatch.setattr(store_leases, "LEASE_SECONDS", 2)
    slow = await lab.spawn()
    run = await lab.start(pays_twice(lab))
    await lab.call(1)
    slow.send_signal(signal.SIGSTOP)
    await lab.work()
    ask = await lab.ask(run)
    lab.write("go", "")
    slow.send_signal(signal.SIGCONT)
    await until(lambda: any("." not in each["path"] for each in bucket.list("calls").collect()), "the late result")

    await lab.signal(run, {"ask": ask.id, "action": "retry", "by": "ana"})

    assert (ask.kind, (await lab.result(run)).status) == ("unknown_outcome", "COMPLETED")
    assert [each["args"].get("bytes") for each in lab.calls] == ["5000", None]


async def test_a_finished_call_outlives_the_buckets_server_being_killed(lab, tmp_path, monkeypatch):
    with BucketServer(tmp_path / "weed") as weed:
        for name, value in weed.environment().items():
            monkeypatch.setenv(name, value)
        await lab.spawn()
        run = await lab.start(pays_twice(lab))
        await lab.call(1)
        weed.kill()
        lab.write("go", "")
        await has_logged(lab, "holding a finished call's result: cannot use the value store")
        with pytest.raises(UnavailableError, match="connection refused"):
            await lab.client.start(chain(chat()), "Meanwhile.")
        weed.start()

        record = await lab.result(run)
        assert (record.status, len(record.steps), len(lab.calls)) == ("COMPLETED", 2, 2)


async def test_a_full_bucket_makes_a_run_wait_and_say_why(front, lab):
    run = await lab.client.start(chain(probe()))
    await lab.work()
    await lab.result(run)
    run = await lab.client.start(chain(probe("pay", args={"until": "go"}, goto="send"), probe("send")))
    await lab.call(2)
    front.full = True
    with pytest.raises(UnavailableError, match="StorageFull"):
        await lab.client.start(chain(probe()), "Meanwhile.")
    lab.write("workflows/named.json", chain(probe()))
    temporal = await lab.temporal()
    await temporal.start_workflow("ChainWorkflow", {"chain": "named"}, id=f"{run}-new", task_queue=lab.queue)
    lab.write("go", "")

    await lab.notice(f"{run}-new", "StorageFull")
    assert len(lab.calls) == 2
    front.full = False
    assert [(await lab.result(each)).status for each in (run, f"{run}-new")] == ["COMPLETED"] * 2
    assert len(lab.calls) == 4


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="only Linux limits another process's files")
async def test_a_full_disk_makes_runs_wait_and_say_why(lab):
    worker = psutil.Process((await lab.spawn()).pid)
    first = await lab.start(pays_twice(lab))
    await lab.call(1)
    room = worker.rlimit(psutil.RLIMIT_FSIZE)
    # Writes are cut short, as on a disk that fills up.
    worker.rlimit(psutil.RLIMIT_FSIZE, (10, room[1]))
    lab.write("go", "")
    second = await lab.start(chain(probe()))

    await lab.notice(second, f"cannot use the value store {lab.store}: {os.strerror(errno.EFBIG)}")
    assert (len(lab.calls), (await lab.client.status(first)).steps) == (1, ())
    worker.rlimit(psutil.RLIMIT_FSIZE, room)
    assert [step[0] for step in path_of(await lab.result(first))] == ["pay", "send"]
    assert ((await lab.result(second)).status, len(lab.calls)) == ("COMPLETED", 3)
    assert not list(lab.store.rglob("*.tmp"))


async def test_an_unmounted_folder_makes_a_run_wait_until_it_is_back(lab):
    await lab.run(chain(probe()))
    lab.write("workflows/named.json", chain(probe()))
    away = lab.store.rename(lab.store.with_name("away"))
    lab.store.mkdir()
    temporal, run = await lab.temporal(), f"{lab.queue}-named"
    await temporal.start_workflow("ChainWorkflow", {"chain": "named"}, id=run, task_queue=lab.queue)

    await lab.notice(run, "is its disk mounted?")
    away.replace(lab.store)
    assert ((await lab.result(run)).status, len(lab.calls)) == ("COMPLETED", 2)
