"""Claims in a bucket, which are leases."""

import asyncio
import signal
import sys
from subprocess import PIPE

import obstore
import pytest

from chainwright.activities.once import claimed
from chainwright.runtime.errors import ClaimLostError
from chainwright.runtime.store import DamagedValueError, StoreUnavailableError, s3
from chainwright.schemas.contracts import Failure

pytestmark = pytest.mark.long

LEASE = 1.5
# Holds a claim, and runs one command for each line of its input: "start", or a result to store.
OWNER = f"""
import asyncio, sys
from pathlib import Path
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.store import Store, s3
s3.LEASE_SECONDS = {LEASE}

async def own():
    async with Store.of(Project(Path.cwd()), Settings()).claim("run", "call") as claim:
        print("held", flush=True)
        while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
            try:
                output = await claim.start() if command == "start" else (await claim.finish(command.encode())).decode()
            except Exception as error:
                output = type(error).__name__
            print(output or "started", flush=True)

asyncio.run(own())
"""


class Owner:
    def __init__(self, process):
        self.process = process

    async def read_line(self):
        return (await self.process.stdout.readline()).decode().strip()

    async def send(self, command):
        self.process.stdin.write(f"{command}\n".encode())
        return await self.read_line()


@pytest.fixture
def store(bucket, open_store, monkeypatch):
    monkeypatch.setattr(s3, "LEASE_SECONDS", LEASE)
    return open_store()


@pytest.fixture
async def owner(store, tmp_path):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", OWNER, stdin=PIPE, stdout=PIPE, cwd=tmp_path
    )
    try:
        owner = Owner(process)
        assert await owner.read_line() == "held"
        yield owner
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def read_claim(store):
    async with store.claim("run", "call") as claim:
        return claim.starts, await claim.result()


async def test_a_live_owner_is_waited_for_through_many_leases_and_its_result_is_taken(store, owner):
    await owner.send("start")
    waiter = asyncio.create_task(read_claim(store))

    assert not (await asyncio.wait([waiter], timeout=3 * LEASE))[0]
    await owner.send("paid")
    assert (await waiter)[1] == b"paid"


async def test_a_dead_owners_start_is_seen(store, owner):
    await owner.send("start")
    owner.process.kill()

    assert await read_claim(store) == (1, None)


async def test_a_suspended_owner_that_lost_its_claim_can_neither_start_nor_finish_the_call(store, owner):
    owner.process.send_signal(signal.SIGSTOP)
    async with store.claim("run", "call") as claim:
        owner.process.send_signal(signal.SIGCONT)

        assert await owner.send("start") == "ClaimLostError"
        assert await owner.send("never made") == "ClaimLostError"
        assert claim.starts == 0
        await claim.start()
    assert await read_claim(store) == (1, None)


async def test_a_late_result_counts_and_keeps_the_new_owner_from_starting(store, owner):
    await owner.send("start")
    owner.process.send_signal(signal.SIGSTOP)
    async with store.claim("run", "call") as claim:
        assert (claim.starts, await claim.result()) == (1, None)
        owner.process.send_signal(signal.SIGCONT)
        assert await owner.send("late") == "late"

        with pytest.raises(ClaimLostError):
            await claim.start()
    assert (await read_claim(store))[1] == b"late"


async def test_of_two_results_both_owners_use_the_first(store, owner):
    first, second = (Failure(kind="task", message=text) for text in ("first", "second"))

    async def result():
        return second

    await owner.send("start")
    owner.process.send_signal(signal.SIGSTOP)
    async with claimed(store, "run", "call", Failure) as call:
        await call.start()
        owner.process.send_signal(signal.SIGCONT)
        await owner.send(first.encode().decode())

        assert await call.finish(result) == first
    assert (await read_claim(store))[1] == first.encode()


async def test_of_workers_that_race_for_a_call_one_makes_it(store, open_store, monkeypatch):
    # SeaweedFS makes the losers of a race queue for a second each.
    monkeypatch.setattr(s3, "LEASE_SECONDS", 30)
    made = []

    async def attempt(store, name):
        async with store.claim("run", name) as claim:
            if (result := await claim.result()) is None:
                await claim.start()
                made.append(name)
                result = await claim.finish(str(id(store)).encode())
            return name, result

    stores, names = [open_store() for _ in range(3)], [f"call-{number}" for number in range(8)]
    results = await asyncio.gather(*(attempt(each, name) for name in names for each in stores))

    assert (sorted(made), len(set(results))) == (names, len(names))


async def test_writes_that_arrive_but_are_never_answered_count_once(front, open_store):
    store, answered = open_store(), set()

    def first_time(method, path, body):
        lost = method == "PUT" and (path, body) not in answered
        answered.add((path, body))
        return lost

    front.lose_answer = first_time
    async with store.claim("run", "call") as claim:
        await claim.start()
        assert await claim.finish(b"paid") == b"paid"

    assert (claim.starts, (await read_claim(store))[1]) == (1, b"paid")


async def test_a_start_that_was_never_confirmed_is_undone(front, open_store):
    store = open_store()
    async with store.claim("run", "call") as claim:
        front.lose_answer = lambda *_: True
        with pytest.raises(StoreUnavailableError):
            await claim.start()
        front.lose_answer = lambda *_: False

    assert await read_claim(store) == (0, None)


async def test_a_damaged_claim_is_never_mistaken_for_a_new_one(store, bucket):
    obstore.put(bucket, "calls/run/call.claim", b"\xff")

    with pytest.raises(DamagedValueError, match="damaged"):
        await read_claim(store)
