"""A store of format version 1 moves into SQLite with no loss, whatever is killed and whatever still runs."""

import asyncio
import fcntl
import json
import subprocess
import sys
from pathlib import Path

import pytest
from upgrades.archive import unpack
from upgrades.version_1 import STAGES, STORE_ID, kill_migration, read_store, write_store

from chainwright.runtime.encryption import KEYS_VARIABLE
from chainwright.runtime.errors import MissingKeyError, OldWorkerError, StoreUnavailableError
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.store import Store, disk, migration
from chainwright.starter.embedded import EmbeddedServer
from support.command import Command
from support.project import until
from support.stored import query, stored_files

RELEASE = "b3fd434"
KEY = "ab" * 32
TOOL = """
import time
from pathlib import Path

def pay(given, args):
    with open("paid", "a") as log:
        print(args["what"], file=log)
    while not Path("go").exists():
        time.sleep(0.05)
    return args["what"] * 2000

def register(manager):
    manager.register_tool("pay", pay)
"""


async def check_content(store, digests):
    assert store.id == STORE_ID
    assert await store.get_all(digests) == [b"value", b"in the trash"]
    assert await store.run_of_ask("ask") == "run"
    async with store.claim("run", "finished") as claim:
        assert await claim.result() == b"paid"
    for name, expected in {"interrupted": (3, None), "new": (0, None)}.items():
        async with store.claim("run", name) as claim:
            assert (claim.starts, await claim.result()) == expected


@pytest.mark.parametrize("can_exchange", [True, False])
async def test_a_migration_keeps_all_and_leaves_no_path_for_an_old_process(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(migration, "_exchange", lambda *_: False)
    digests = write_store(tmp_path)

    await check_content(store := Store(tmp_path), digests)

    assert [file.modified for file in await store.backend.list_files("values")] == [1000, 1000]
    async with store.claim("run", "finished") as claim:
        assert claim.starts == 2
    assert json.loads((tmp_path / "store.json").read_bytes()) == {"version": 2, "id": STORE_ID}
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    for folder in ("values", "calls", "asks", "aside", "live", "tenants"):
        with pytest.raises(NotADirectoryError):
            (tmp_path / folder / "any").stat()


async def test_an_encrypted_store_migrates_without_its_key_and_still_needs_it(tmp_path, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, KEY)
    digests = write_store(tmp_path)
    monkeypatch.delenv(KEYS_VARIABLE)

    with pytest.raises(MissingKeyError):
        Store(tmp_path).check()

    assert b"paid" not in b"".join(stored_files(tmp_path).values())
    monkeypatch.setenv(KEYS_VARIABLE, KEY)
    await check_content(Store(tmp_path), digests)


@pytest.mark.parametrize("begins_late", [False, True])
async def test_a_call_in_flight_puts_the_migration_off_and_can_store_its_result(tmp_path, monkeypatch, begins_late):
    digests, exchange = write_store(tmp_path), migration._exchange
    with (tmp_path / "calls/run/slow.claim").open("wb") as claim:

        def lock_and_exchange(*paths):
            fcntl.flock(claim, fcntl.LOCK_EX)
            return exchange(*paths)

        if begins_late:
            monkeypatch.setattr(migration, "_exchange", lock_and_exchange)
        else:
            fcntl.flock(claim, fcntl.LOCK_EX)
        with pytest.raises(OldWorkerError, match="Stop that worker"):
            Store(tmp_path)
        (tmp_path / "calls/run/slow").write_bytes(b"late")
    monkeypatch.setattr(migration, "_exchange", exchange)

    await check_content(Store(tmp_path), digests)
    assert stored_files(tmp_path)["calls/run/slow"] == b"late"


@pytest.mark.parametrize("is_new", [False, True])
async def test_processes_that_open_a_store_at_once_agree_on_it(tmp_path, is_new):
    if not is_new:
        write_store(tmp_path)

    stores = await asyncio.gather(*(asyncio.to_thread(Store, tmp_path) for _ in range(5)))

    digests = [await store.put(str(number).encode()) for number, store in enumerate(stores)]
    assert len({store.id for store in stores}) == 1
    assert await stores[0].get_all(digests) == [b"0", b"1", b"2", b"3", b"4"]


@pytest.mark.skipif(sys.platform != "linux", reason="it replaces Linux's table of mounts")
def test_a_store_on_a_network_file_system_is_refused_and_left_as_it_is(tmp_path, monkeypatch):
    write_store(folder := tmp_path / "my share" / "store")
    before = sorted(folder.rglob("*"))
    (tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nhost:/ {tmp_path}/my\\040share nfs4 rw 0 0\n")
    monkeypatch.setattr(disk, "_MOUNTS_FILE", tmp_path / "mounts")

    with pytest.raises(StoreUnavailableError, match=r"network file system \(nfs4\).*copy-store"):
        Store(folder)

    assert sorted(folder.rglob("*")) == before
    assert Store(tmp_path / "my share 2").id


@pytest.mark.long
@pytest.mark.parametrize("stage", STAGES)
def test_a_migration_that_is_killed_loses_nothing(tmp_path, stage):
    unpack(Path(__file__).parent / "samples" / "2.tar.xz", tmp_path)
    expected = read_store(folder := tmp_path / ".chainwright" / "store")

    kill_migration(folder, stage)
    Store(folder)

    assert len(expected) > 100
    assert set(query(folder, "SELECT * FROM files")) == expected
    assert not [path for path in folder.iterdir() if path.is_dir() or path.suffix == ".tmp"]


@pytest.fixture
def old_release(tmp_path):
    """The environment in which Python imports the release that wrote version 1."""
    tree = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if tree.returncode:
        pytest.skip(f"this checkout lacks {RELEASE}; the test of a call in flight takes the same locks")
    (code := tmp_path / "old" / "chainwright").mkdir(parents=True)
    subprocess.run(["tar", "-x"], cwd=code, input=tree.stdout, check=True)
    return {"PYTHONPATH": str(code.parent)}


@pytest.fixture
async def shop(tmp_path, monkeypatch):
    """An encrypted project on the embedded server, whose chain pays twice. A payment lasts until `go` exists."""
    monkeypatch.setenv(KEYS_VARIABLE, KEY)
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    root = tmp_path / "shop"
    tasks = [
        {
            "id": name,
            "handler": "tools",
            "tools": {"name": "shop", "tool_name": "pay", "args": {"what": name}},
            "transition": {"branches": [{"operator": "default", "goto": after}]},
        }
        for name, after in (("a", "b"), ("b", "end"))
    ]
    for name, text in {"tools/shop.py": TOOL, "workflows/pay.json": json.dumps({"id": "pay", "tasks": tasks})}.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    yield root
    await asyncio.to_thread(EmbeddedServer(Project(root), Settings()).stop, 1)


def old_command(root):
    return Command(root, (sys.executable, "-P", "-c", "from chainwright.starter.cli import main; main()"))


@pytest.mark.long
async def test_any_command_replaces_an_old_embedded_worker_once_its_call_has_finished(shop, old_release):
    old, new = old_command(shop), Command(shop)
    await old("run", "pay", "x", "--id", "order", "--detach", **old_release)
    await until((shop / "paid").exists, "the old worker's call")

    async with new.start("status", "order") as status:
        await status.says("Waiting for the workers of the earlier release")
        (shop / "go").touch()
        (await status.end()).exits(0)

    assert (await new("result", "order", "--json")).json["output"] == "b" * 2000
    assert (shop / "paid").read_text().split() == ["a", "b"]
    assert "newer Chainwright" in (await old("run", "pay", "x", code=1, **old_release)).err


@pytest.mark.long
async def test_an_idle_old_worker_is_locked_out_and_its_runs_wait_for_a_new_one(shop, old_release):
    old, new = old_command(shop), Command(shop)
    (shop / "go").touch()
    await old("run", "pay", "x", **old_release)
    # On a cluster nothing stops the old worker, so the store is opened here without the embedded server's help.
    Store.of(Project(shop), Settings())
    address = EmbeddedServer(Project(shop), Settings()).status().endpoint.address
    await new("run", "pay", "y", "--id", "later", "--detach", TEMPORAL_ADDRESS=address)
    log = shop / ".chainwright" / "worker.log"
    await until(lambda: "a run is waiting" in log.read_text(), "the old worker's refusal")
    assert (shop / "paid").read_text().split() == ["a", "b"]

    assert (await new("result", "later", "--json")).json["output"] == "b" * 2000
    assert (shop / "paid").read_text().split() == ["a", "b", "a", "b"]
