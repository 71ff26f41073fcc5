import asyncio
import contextvars
import errno
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from chainwright.runtime.store import DamagedValueError, Store, StoreUnavailableError
from chainwright.schemas import UnavailableError
from support.project import until
from support.stored import stored_files, write_stored

HOLDER = """
import asyncio, sys
from pathlib import Path
from chainwright.runtime.store import Store

async def hold():
    async with Store(Path(sys.argv[1])).claim("run", "call") as claim:
        await claim.start()
        print("started", flush=True)
        await asyncio.sleep(600)

asyncio.run(hold())
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def syncs(store, monkeypatch):
    """For each sync of the store's log, the files that had been committed by then."""
    found = []

    def record(descriptor):
        assert os.path.samestat(os.fstat(descriptor), (store.folder / "store.db-wal").stat())
        found.append(stored_files(store.folder))

    monkeypatch.setattr(os, "fdatasync", record, raising=False)
    return found


async def test_a_damaged_blob_is_refused_and_fixed_by_storing_it_again(store):
    digest = await store.put(b"value")
    write_stored(store.folder, f"values/{digest[:2]}/{digest}", b"valve")

    with pytest.raises(DamagedValueError, match="damaged"):
        await store.get(digest)
    await store.put(b"value")
    assert await store.get(digest) == b"value"


async def test_a_store_that_is_gone_is_unavailable_rather_than_damaged(store, tmp_path):
    digest = await store.put(b"value")
    store.folder.rename(tmp_path / "unmounted")

    with pytest.raises(StoreUnavailableError):
        await store.get(digest)


@pytest.mark.parametrize("name", ["../store.json", "/etc", "", "A" * 300])
async def test_no_name_leads_out_of_the_folder(store, name):
    with pytest.raises(DamagedValueError, match="not the name"):
        await store.get(name)


def test_a_store_of_a_later_format_is_refused(store):
    (store.folder / "store.json").write_text(json.dumps({"version": 3, "id": store.id}))

    with pytest.raises(UnavailableError, match="newer Chainwright"):
        Store(store.folder)


async def test_a_claim_is_held_until_its_process_dies_and_then_shows_the_start(store):
    holder = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", HOLDER, store.folder, stdout=asyncio.subprocess.PIPE
    )
    try:
        await holder.stdout.readline()

        async def take():
            async with store.claim("run", "call") as claim:
                return claim.starts, await claim.result()

        taking = asyncio.create_task(take())
        assert not (await asyncio.wait([taking], timeout=0.3))[0]
    finally:
        holder.kill()
        await holder.wait()

    assert await taking == (1, None)


async def test_a_damaged_result_is_never_mistaken_for_no_result(store):
    async with store.claim("run", "call") as claim:
        await claim.finish(b'{"paid":100}')
    write_stored(store.folder, "calls/run/call", stored_files(store.folder)["calls/run/call"].replace(b"100", b"900"))

    async with store.claim("run", "call") as claim:
        with pytest.raises(DamagedValueError):
            await claim.result()


async def tool_step(store, name, *, repeatable, during_call=lambda: None):
    """Write what a tool step does: it holds the claim of its checkpoint, and that of its call."""
    async with store.batch(), store.claim("run", f"step-{name}") as step:
        await step.result()
        await step.start(repeatable=True)
        async with store.claim("run", f"call-{name}") as call:
            await call.result()
            await call.start(repeatable=repeatable)
            during_call()
            await call.finish((await store.put(name.encode() + os.urandom(4096))).encode())
        await step.finish((await store.put(f"entry {name}".encode())).encode())


@pytest.mark.parametrize(("repeatable", "before_call", "in_all"), [(True, 0, 1), (False, 1, 2)])
async def test_a_step_syncs_once_at_its_end_and_before_a_side_effect(store, syncs, repeatable, before_call, in_all):
    during_call = []

    await tool_step(store, "a", repeatable=repeatable, during_call=lambda: during_call.append(len(syncs)))

    assert (during_call, len(syncs)) == ([before_call], in_all)
    assert syncs[-1] == stored_files(store.folder)
    assert len(syncs[-1]) == 4


async def test_concurrent_steps_share_their_syncs(store, monkeypatch):
    count, all_written = [], threading.Event()
    monkeypatch.setattr(os, "fdatasync", lambda _: count.append(all_written.wait(30)), raising=False)
    steps = asyncio.gather(*(tool_step(store, str(number), repeatable=True) for number in range(20)))
    await until(lambda: len(stored_files(store.folder, "calls/*")) == 40)
    all_written.set()
    await steps

    assert len(count) <= 2


async def test_a_result_that_its_writer_has_not_synced_is_synced_by_its_reader(store, syncs):
    async def read():
        other = Store(store.folder)
        async with other.batch(), other.claim("run", "call") as claim:
            return await claim.result()

    async with store.batch():
        async with store.claim("run", "call") as claim:
            await claim.finish(b"paid")
        assert syncs == []

        assert await asyncio.create_task(read(), context=contextvars.Context()) == b"paid"
        assert [list(each) for each in syncs] == [["calls/run/call"]]


async def test_a_write_outside_a_batch_is_synced_at_once(store, syncs):
    await store.put(b"value")
    await store.index_ask("ask", "run")
    async with store.claim("run", "call") as claim:
        await claim.finish(b"paid")

    assert [len(each) for each in syncs] == [1, 2, 3]


async def test_a_side_effect_whose_start_cannot_be_synced_does_not_look_started(store, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fdatasync", fail, raising=False)
    async with store.claim("run", "call") as claim:
        with pytest.raises(StoreUnavailableError, match="disk is full"):
            await claim.start()

    async with store.claim("run", "call") as claim:
        assert claim.starts == 0


async def test_a_claim_has_one_holder_among_the_stores_and_event_loops_of_a_process(store):
    async def count():
        own = Store(store.folder)
        for _ in range(15):
            async with own.claim("run", "call") as claim:
                await asyncio.sleep(0.001)
                await claim.start(repeatable=True)

    await asyncio.gather(count(), count(), *(asyncio.to_thread(asyncio.run, count()) for _ in range(2)))

    async with store.claim("run", "call") as claim:
        assert claim.starts == 60


async def test_a_claim_outlasts_the_release_of_another_and_a_cancelled_waiter(store):
    async def take(name):
        async with Store(store.folder).claim("run", name):
            pass

    async with store.claim("run", "call"):
        await take("other")
        cancelled, patient = asyncio.create_task(take("call")), asyncio.create_task(take("call"))
        await asyncio.sleep(0.01)
        cancelled.cancel()
        probe = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        refusal = subprocess.run([sys.executable, "-c", probe, store.folder / "claims.lock"], capture_output=True)

        assert b"BlockingIOError" in refusal.stderr
        assert not patient.done()
    await patient


async def test_the_event_loop_runs_while_another_process_has_the_database_locked(store):
    digest = await store.put(b"earlier")
    with closing(sqlite3.connect(store.folder / "store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        putting = asyncio.create_task(store.put(b"value"))

        assert not (await asyncio.wait([putting], timeout=0.1))[0]
        assert await store.get(digest) == b"earlier"

    assert await store.get(await putting) == b"value"


async def test_values_take_little_more_room_than_their_bytes_and_a_sweep_gives_it_back(store):
    def size():
        return sum(file.stat().st_size for file in store.folder.iterdir())

    blobs = [os.urandom(4200) for _ in range(3000)] + [large := os.urandom(5_000_000)]
    digests = await store.put_all(blobs)
    assert await store.get_prefix(digests[-1], 100) == large[:100]
    assert await store.get(digests[-1]) == large
    await store.backend.discard_values([], 0)
    assert size() < 1.15 * sum(map(len, blobs))

    assert await store.backend.discard_values(digests, time.time() + 1) == set(digests)
    assert size() < 200_000


async def test_the_log_does_not_grow_with_the_store(store):
    for _ in range(200):
        await store.put(os.urandom(100_000))

    assert (store.folder / "store.db-wal").stat().st_size < 6_000_000


async def test_nothing_is_written_to_a_deleted_store_and_a_restored_one_is_used(store, tmp_path):
    digest = await store.put(b"value")
    subprocess.run(["cp", "-a", store.folder, tmp_path / "backup"], check=True)
    shutil.rmtree(store.folder)
    with pytest.raises(StoreUnavailableError, match="is gone"):
        await store.put(b"lost")
    Store(store.folder)
    with pytest.raises(StoreUnavailableError, match="replaced by another"):
        await store.put(b"lost")
    shutil.rmtree(store.folder)
    (tmp_path / "backup").rename(store.folder)

    await store.put(b"later")

    assert await store.get(digest) == b"value"
    assert set(stored_files(store.folder).values()) == {b"value", b"later"}


@pytest.mark.parametrize(("content", "problem"), [(None, "is gone"), (b"", "damaged"), (b"rot" * 999, "damaged")])
def test_a_lost_database_is_reported_and_not_made_anew(tmp_path, content, problem):
    (tmp_path / "store.json").write_text('{"version": 2, "id": "a"}')
    if content is not None:
        (tmp_path / "store.db").write_bytes(content)

    with pytest.raises(StoreUnavailableError, match=problem):
        Store(tmp_path)


async def test_the_umask_decides_who_may_use_the_files(tmp_path):
    previous = os.umask(0o007)
    try:
        await tool_step(store := Store(tmp_path / "store"), "a", repeatable=True)
    finally:
        os.umask(previous)

    assert {file.stat().st_mode & 0o777 for file in store.folder.iterdir()} == {0o660}


async def test_a_batch_is_written_before_a_calls_result_and_at_its_end_however_it_ends(store):
    other = Store(store.folder)

    async def fail_with_a_digest():
        async with store.batch():
            first = await store.put(b"reply")
            assert await store.get(first) == b"reply"
            with pytest.raises(DamagedValueError):
                await other.get(first)
            async with store.claim("run", "call") as claim:
                await claim.finish(first.encode())
            assert await other.get(first) == b"reply"
            raise LookupError(await store.put(b"entry"))

    with pytest.raises(LookupError) as raised:
        await fail_with_a_digest()
    assert await other.get(raised.value.args[0]) == b"entry"


async def test_a_task_that_outlives_its_batch_writes_at_once(store):
    async with store.batch():
        late = asyncio.create_task(store.put(b"late"))

    assert await Store(store.folder).get(await late) == b"late"
