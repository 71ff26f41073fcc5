import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from chainwright.runtime.store import DamagedValueError, Store, StoreUnavailableError
from chainwright.schemas import UnavailableError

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


async def test_a_damaged_blob_is_refused_and_fixed_by_storing_it_again(store):
    digest = await store.put(b"value")
    next(store.folder.glob("values/*/*")).write_bytes(b"valve")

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
    (store.folder / "store.json").write_text(json.dumps({"version": 2, "id": store.id}))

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
        file = store.folder / "calls" / "run" / "call"
        file.write_bytes(file.read_bytes().replace(b"100", b"900"))

        with pytest.raises(DamagedValueError):
            await claim.result()


@pytest.mark.skipif(sys.platform != "linux", reason="it names descriptors through /proc")
async def test_a_result_appears_only_once_it_and_its_values_would_outlast_a_power_cut(store, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def syncing(descriptor):
        fsync(descriptor)
        events.append(("sync", Path(f"/proc/self/fd/{descriptor}").resolve()))

    def renaming(temporary, path):
        assert ("sync", Path(temporary).resolve()) in events
        replace(temporary, path)
        events.append(("appear", Path(path).resolve()))

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    async with store.batch(), store.claim("run", "call") as claim:
        await store.put_all([b"reply", b"list"])
        await claim.finish(b"result")

    *values, result = [index for index, (what, _) in enumerate(events) if what == "appear"]
    assert len(values) == 2
    assert events[result][1].name == "call"
    for index in values:
        assert ("sync", events[index][1].parent) in events[index:result]
    assert ("sync", events[result][1].parent) in events[result:]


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
