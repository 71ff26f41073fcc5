"""Several workers share one store, while workers stop and the store fails."""

import errno
import os
import signal

import psutil
import pytest

from chainwright.runtime.store import s3
from chainwright.schemas import UnavailableError
from support.bucket_server import BucketServer
from support.builders import agent, calls, chain, chat, path_of, probe, reply_of
from support.machines import elsewhere
from support.project import until

pytestmark = pytest.mark.long


def pays_twice(project):
    return chain(probe("pay", args={"until": str(project.root / "go"), "bytes": "5000"}, goto="send"), probe("send"))


async def has_logged(project, text):
    await until(lambda: text in (project.root.parent / "worker.log").read_text(), text)


async def test_three_workers_with_separate_disks_take_turns_at_one_run_and_sigterm_loses_no_call(bucket, project):
    gates = [project.root / f"gate-{number}" for number in range(3)]
    project.model.script(*(calls({"until": str(gate), "bytes": 5000}) for gate in gates), {"content": "Done."})
    run = await project.client.start(agent(), "Go.")

    for number, gate in enumerate(gates):
        machine = elsewhere(project, f"machine-{number}")
        worker = await machine.spawn()
        await machine.call(1)
        if gate != gates[-1]:
            worker.terminate()
            await until(lambda: not list(project.root.parent.glob("ready-*")), "the drain")
        gate.touch()
        if gate != gates[-1]:
            await until(lambda worker=worker: worker.poll() is not None, "the worker's exit")
            assert worker.returncode == 0

    record = await project.result(run)
    assert (reply_of(record), record.usage.tool_calls, record.usage.repeated_calls) == ("Done.", 3, 0)
    results = [each["content"] for each in project.model.requests[-1].body["messages"] if each["role"] == "tool"]
    assert (len(project.model.requests), list(map(len, results))) == (4, [5000] * 3)
    assert not list(project.root.parent.glob("*/.chainwright/store"))


async def test_a_suspended_workers_late_result_is_used_and_its_call_not_made_again(bucket, project, monkeypatch):
    monkeypatch.setattr(s3, "LEASE_SECONDS", 2)
    slow = await project.spawn()
    run = await project.start(pays_twice(project))
    await project.call(1)
    slow.send_signal(signal.SIGSTOP)
    await project.work()
    ask = await project.ask(run)
    project.write("go", "")
    slow.send_signal(signal.SIGCONT)
    await until(lambda: any("." not in each["path"] for each in bucket.list("calls").collect()), "the late result")

    await project.signal(run, {"ask": ask.id, "action": "retry", "by": "ana"})

    assert (ask.kind, (await project.result(run)).status) == ("unknown_outcome", "COMPLETED")
    assert [each["args"].get("bytes") for each in project.calls] == ["5000", None]


async def test_a_finished_call_outlives_the_buckets_server_being_killed(project, tmp_path, monkeypatch):
    with BucketServer(tmp_path / "weed") as weed:
        for name, value in weed.environment().items():
            monkeypatch.setenv(name, value)
        await project.spawn()
        run = await project.start(pays_twice(project))
        await project.call(1)
        weed.kill()
        project.write("go", "")
        await has_logged(project, "holding a finished call's result: cannot use the value store")
        with pytest.raises(UnavailableError, match="connection refused"):
            await project.client.start(chain(chat()), "Meanwhile.")
        weed.start()

        record = await project.result(run)
        assert (record.status, len(record.steps), len(project.calls)) == ("COMPLETED", 2, 2)


async def test_a_full_bucket_makes_a_run_wait_and_say_why(front, project):
    run = await project.client.start(chain(probe()))
    await project.work()
    await project.result(run)
    run = await project.client.start(chain(probe("pay", args={"until": "go"}, goto="send"), probe("send")))
    await project.call(2)
    front.full = True
    with pytest.raises(UnavailableError, match="StorageFull"):
        await project.client.start(chain(probe()), "Meanwhile.")
    project.write("workflows/named.json", chain(probe()))
    temporal = await project.temporal()
    await temporal.start_workflow("ChainWorkflow", {"chain": "named"}, id=f"{run}-new", task_queue=project.queue)
    project.write("go", "")

    await project.notice(f"{run}-new", "StorageFull")
    assert len(project.calls) == 2
    front.full = False
    assert [(await project.result(each)).status for each in (run, f"{run}-new")] == ["COMPLETED"] * 2
    assert len(project.calls) == 4


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="only Linux limits another process's files")
async def test_a_full_disk_makes_runs_wait_and_say_why(project):
    worker = psutil.Process((await project.spawn()).pid)
    first = await project.start(pays_twice(project))
    await project.call(1)
    room = worker.rlimit(psutil.RLIMIT_FSIZE)
    # Writes are cut short, as on a disk that fills up.
    worker.rlimit(psutil.RLIMIT_FSIZE, (10, room[1]))
    project.write("go", "")
    second = await project.start(chain(probe()))

    await project.notice(second, f"cannot use the value store {project.store}: {os.strerror(errno.EFBIG)}")
    assert (len(project.calls), (await project.client.status(first)).steps) == (1, ())
    worker.rlimit(psutil.RLIMIT_FSIZE, room)
    assert [step[0] for step in path_of(await project.result(first))] == ["pay", "send"]
    assert ((await project.result(second)).status, len(project.calls)) == ("COMPLETED", 3)


async def test_an_unmounted_folder_makes_a_run_wait_until_it_is_back(project):
    await project.run(chain(probe()))
    project.write("workflows/named.json", chain(probe()))
    away = project.store.rename(project.store.with_name("away"))
    project.store.mkdir()
    temporal, run = await project.temporal(), f"{project.queue}-named"
    await temporal.start_workflow("ChainWorkflow", {"chain": "named"}, id=run, task_queue=project.queue)

    await project.notice(run, "is its disk mounted?")
    away.replace(project.store)
    assert ((await project.result(run)).status, len(project.calls)) == ("COMPLETED", 2)
