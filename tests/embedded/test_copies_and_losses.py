"""Commands in a copied project, and in one whose storage is lost or full."""

import json
import shutil

import pytest
from temporalio.client import Client

from chainwright.schemas.errors import UnavailableError
from support.builders import chain, probe, task
from support.command import EXECUTABLE, Command
from support.project import PROBE, until

pytestmark = pytest.mark.long

PAY = chain(
    task("review", "approval", branches=[{"operator": "equals", "when": "approved", "goto": "pay"}]), probe("pay")
)


@pytest.fixture
async def waiting(make_site):
    """A project whose run "order" waits for approval to pay. Returned with its command and the ask's id."""
    site = make_site(real_worker=True)
    for name, text in {"chainwright.toml": "", "tools/probe.py": PROBE, "workflows/pay.json": json.dumps(PAY)}.items():
        (site.root / name).parent.mkdir(exist_ok=True)
        (site.root / name).write_text(text)
    command = Command(site.root)
    await command("run", "pay", "x", "--id", "order", "--detach")

    async def asks():
        return (await command("approvals", "--json")).json

    return site, command, (await until(asks, "the ask"))[0]["id"]


def with_full_disk(folder):
    """Return the command, in a process that can write no file of any size, as on a full disk."""
    return Command(folder, ("/bin/sh", "-c", 'ulimit -f 0; exec "$@"', "sh", EXECUTABLE))


async def test_a_copy_can_be_looked_at_and_runs_nothing_until_it_is_adopted(waiting, make_site):
    site, command, ask = waiting
    await command("schedule", "add", "pay", "x", "--every", "1s", "--overlap", "--id", "often")
    await command("down")
    copy = make_site("copy", real_worker=True)
    shutil.copytree(site.root, copy.root, dirs_exist_ok=True)
    in_copy = Command(copy.root)

    async def scheduled_since(earlier):
        return len((await in_copy("runs", "--json", "--limit", "100")).json) > len(earlier)

    listed = await in_copy("runs", "--json", "--limit", "100")
    assert f"is a copy of {site.root}" in listed.err
    assert "up --adopt" in (await in_copy("status", "order", "--json")).json["notice"]
    assert ask in (await in_copy("approvals")).out
    assert "on hold" in (await in_copy("schedule", "list")).out
    assert "up --adopt" in (await in_copy("doctor", code=1)).out
    changes = (["up"], ["approve", ask], ["result", "order"], ["run", "pay", "x"], ["gc", "--older-than", "0s"])
    for change in changes:
        assert "error: this project is a copy" in (await in_copy(*change, code=2)).err
    assert (await in_copy("runs", "--json", "--limit", "100")).json == listed.json
    assert copy.status().worker_pid is None

    await in_copy("up", "--adopt")
    await until(lambda: scheduled_since(listed.json), "a run of the schedule")
    await in_copy("schedule", "remove", "often")
    await in_copy("approve", ask)
    await in_copy("result", "order")

    assert len((copy.root / "calls.jsonl").read_text().splitlines()) == 1
    assert f"replaced by its copy in {copy.root}" in (await command("approve", ask, code=2)).err


async def test_a_moved_project_continues_without_a_warning(waiting, make_site):
    site, command, ask = waiting
    await command("down")
    moved = make_site("moved", real_worker=True)
    site.root.rename(moved.root)

    await Command(moved.root)("approve", ask)
    await Command(moved.root)("result", "order")


async def test_a_deleted_store_is_reported_and_not_recreated(waiting):
    site, command, ask = waiting
    store, kept = site.state / "store", site.root / "kept"
    store.rename(kept)

    for words in (["approvals"], ["approve", ask], ["runs"], ["up"], ["run", "pay", "x"], ["gc", "--older-than", "9d"]):
        assert f"the value store {store} is gone" in (await command(*words, code=1)).err
    assert f"the value store {store} is gone" in (await command("doctor", code=1)).out

    kept.rename(store)
    await command("approve", ask)


async def test_a_run_that_started_with_another_store_is_reported(waiting):
    site, command, ask = waiting
    shutil.rmtree(site.state / "store")
    (site.state / "last-store").unlink()

    for words in (["approvals"], ["approve", ask]):
        assert 'the unfinished run "order" cannot continue' in (await command(*words, code=1)).err
    assert 'the unfinished run "order" cannot continue' in (await command("doctor", code=1)).out


async def test_a_full_disk_is_reported(waiting):
    site, command, _ = waiting
    await command("down")
    full = with_full_disk(site.root)

    for words in (["runs"], ["run", "pay", "x"], ["gc", "--older-than", "9d"]):
        assert "is full" in (await full(*words, code=1)).err
    assert "is full" in (await full("doctor", code=1)).out
    assert (await command("status", "order", "--json")).json["status"] == "WAITING_APPROVAL"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder.parent), "is gone"),
        (lambda folder: (folder / "temporal.db").write_bytes(b""), "has been emptied"),
        (lambda folder: (folder / "temporal.db").write_bytes(b"x" * 9000), "is damaged"),
        (lambda folder: [file.unlink() for file in folder.glob("temporal.db-*")], "has lost its write-ahead log"),
    ],
    ids=["deleted", "emptied", "overwritten", "log deleted"],
)
async def test_a_lost_database_is_reported_until_the_loss_is_accepted(site, damage, message):
    site.ensure(fresh_worker=True)
    site.stop()
    site.ensure(fresh_worker=True)
    site.reboot()
    damage(site.state / "server" / "database")

    site.stop()
    with pytest.raises(UnavailableError, match=message):
        site.ensure(fresh_worker=False)
    assert message in (await Command(site.root)("doctor", code=1)).out

    site.adopt()
    assert site.ensure(fresh_worker=True).on_hold is None


async def test_after_down_the_database_file_alone_has_every_run(site):
    client = await Client.connect(site.ensure(fresh_worker=True).address)
    await client.start_workflow("Anything", id="kept", task_queue="nobody")
    site.stop()
    for file in (site.state / "server" / "database").glob("temporal.db-*"):
        file.unlink()

    client = await Client.connect(site.ensure(fresh_worker=True).address)

    assert (await client.get_workflow_handle("kept").describe()).id == "kept"


async def test_a_batch_that_loses_its_server_prints_nothing_but_results(waiting):
    site, command, _ = waiting
    (site.root / "lines.jsonl").write_text('{"input": "x"}\n')

    async with command.start("run", "pay", "--batch", "--input-file", "lines.jsonl") as batch:
        await batch.says("approve")
        await command("down")
        ended = (await batch.end()).exits(1)

    assert (ended.out, "the embedded server was stopped" in ended.err) == ("", True)
