import base64
import hashlib
import os
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from chainwright.activities.definitions import Activities
from chainwright.activities.services import Services
from chainwright.runtime.encryption import KEYS_VARIABLE, Keyring, encrypted_parts, keyring
from chainwright.runtime.errors import MissingKeyError
from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.store import DamagedValueError
from chainwright.schemas import RefusedError, UnavailableError
from chainwright.starter.gc.collect import collect_garbage
from chainwright.worker import WORKFLOWS
from support.builders import agent, calls, chain, chat, each, gated, probe, reply_of, task
from support.command import Command
from support.project import ProjectHarness, kill, until
from support.stored import set_modified

OLD, NEW, WRONG = (base64.b64encode(hashlib.sha256(name).digest()).decode() for name in (b"old", b"new", b"wrong"))
long = pytest.mark.long


@pytest.fixture
def use_keys(monkeypatch):
    def use_keys(*keys):
        monkeypatch.setenv(KEYS_VARIABLE, ",".join(keys))
        return keyring().current

    return use_keys


async def all_stored_bytes(project, store, temporal):
    """Return all that Temporal and the store hold, and the worker's log."""
    client, found = await Client.connect(temporal.address), []
    async for execution in client.list_workflows(f"TaskQueue = '{project.queue}'"):
        history = await client.get_workflow_handle(execution.id, run_id=execution.run_id).fetch_history()
        found += [execution.raw_info.SerializeToString(), *(event.SerializeToString() for event in history.events)]
    for folder in ("values", "calls", "asks", "live", "tenants"):
        found += [await store.backend.read(file.name) or b"" for file in await store.backend.list_files(folder)]
    return b"".join(found + [file.read_bytes() for file in temporal.folder.rglob("*") if file.is_file()])


@pytest.mark.parametrize(
    ("backend", "encrypted"),
    [("folder", True), pytest.param("bucket", True, marks=long), pytest.param("folder", False, marks=long)],
    indirect=["backend"],
)
async def test_planted_text_is_in_no_history_database_or_stored_file(
    backend, encrypted, use_keys, project, temporal, open_store
):
    use_keys(*[NEW] * encrypted)
    words = {
        name: f"{name}{uuid.uuid4().hex[:9]}"
        for name in ("input", "var", "args", "why", "reply", "error", "item", "file", "name")
    }
    project.configure(history_events=20)
    project.write("policy.json", gated())
    project.write("workflows/item.json", chain(probe(tool="read", args={"fail": words["error"]})))
    project.model.script(calls({"give": words["args"] * 200}), {"content": words["reply"]})

    talk = await project.start(
        agent(), words["input"], vars={"who": words["var"]}, attach=[(words["name"], words["file"].encode())]
    )
    await project.ask(talk)
    ask = await until(lambda: _open_ask(project, talk))
    assert (await project.client.answer(ask.id, "approve", by="ana", reason=words["why"])).state == "applied"
    failed = await project.run(chain(each("item")), [words["item"]])
    await project.client.retry(failed.id)

    assert reply_of(await project.result(talk)) == words["reply"]
    assert words["error"] in (await project.result(failed.id)).error
    held = await all_stored_bytes(project, open_store(), temporal)
    assert [name for name, word in words.items() if word.encode() in held] == ([] if encrypted else list(words))
    assert (keyring().current or "").encode() in held


async def _open_ask(project, run):
    return next((ask for ask in await project.client.approvals() if ask.run_id == run), None)


async def test_a_plain_signal_counts_a_damaged_one_is_refused_and_tools_do_not_see_the_key(use_keys, project, temporal):
    use_keys(NEW)
    project.write("tools/probe.py", "import os\nregister = lambda m: m.register_tool('work', lambda *_: [*os.environ])")
    project.write("policy.json", gated())
    run = await project.start(chain(probe()))
    ask, web_ui = await project.ask(run), (await Client.connect(temporal.address)).get_workflow_handle(run)

    damaged = Payload(metadata={"encoding": b"binary/encrypted"}, data=keyring().encrypt(b"{}")[:-1])
    await web_ui.signal("answer", RawValue(damaged))
    await web_ui.signal("answer", {"ask": ask.id, "action": "approve", "by": "ana"})

    variables = (await project.result(run)).output
    assert ("PATH" in variables, KEYS_VARIABLE in variables) == (True, False)


@long
async def test_a_run_continues_from_plain_text_through_two_keys_and_gc_reads_them_all(use_keys, project, open_store):
    project.write("policy.json", gated())
    project.model.script(*[calls({"bytes": 3000})] * 3, {"content": "Done."})
    run, ask = await project.client.start(agent(), "Go. " * 500), None
    for keys in ([], [OLD], [NEW, OLD]):
        await project._stack.aclose()
        use_keys(*keys)
        project.configure()
        await project.work()
        if ask:
            await project.signal(run, {"ask": ask.id, "action": "approve", "by": "ana"})
        ask = await project.ask(run, after=ask)
    set_modified(project.store, "*", 0)
    await collect_garbage(open_store(), await project.temporal(), project.queue, 0)
    await project.signal(run, {"ask": ask.id, "action": "approve", "by": "ana"})
    project.configure()

    assert (reply_of(await project.result(run)), len(project.calls)) == ("Done.", 3)
    use_keys(NEW)
    with pytest.raises(UnavailableError, match=r"nothing was swept.*encrypted with the key"):
        await collect_garbage(open_store(), await project.temporal(), project.queue, 3000)


@long
@pytest.mark.parametrize("lacking", ["", OLD], ids=["no key", "an old key"])
async def test_a_worker_that_lacks_the_key_leaves_the_run_to_one_that_has_it(use_keys, project, lacking):
    use_keys(lacking)
    outdated = await project.spawn()
    use_keys(NEW, OLD)
    project.model.script({"content": "Read."})
    run = await project.start(chain(chat()))

    async def task_failures():
        (history,) = await project.histories(run)
        return "".join(event.workflow_task_failed_event_attributes.failure.message for event in history.events)

    assert f"encrypted with the key {keyring().current}, and {KEYS_VARIABLE}" in await until(task_failures)
    assert (await project.client.status(run)).status == "EXECUTING"
    kill(outdated)
    await project.work()

    async def finished():
        # `result` would give up while Temporal still backs off from the failed workflow tasks.
        record = await project.client.status(run)
        return record.status.finished and record

    assert reply_of(await until(finished, "the run's end")) == "Read."


@pytest.mark.parametrize("lacking", ["", OLD], ids=["no key", "an old key"])
async def test_a_call_that_reaches_a_worker_without_the_key_is_not_the_runs_failure(use_keys, project, lacking):
    found = Project(project.root)
    use_keys(lacking)
    outdated, keyless = await project.temporal(), Activities(Services(found, load_settings(found), os.environ))
    use_keys(NEW, OLD)
    keyed = Activities(Services(found, load_settings(found), os.environ))
    for activities in (keyless, keyed):
        project._stack.push_async_callback(activities.services.aclose)
    project.model.script({"content": "Read."})
    workflows_only = {
        "workflows": WORKFLOWS,
        "workflow_runner": UnsandboxedWorkflowRunner(),
        "no_remote_activities": True,
    }

    async with Worker(await project.temporal(), task_queue=project.queue, activities=keyed.all, **workflows_only):
        async with Worker(outdated, task_queue=project.queue, activities=keyless.all):
            run = await project.client.start(chain(chat()), "Go.")
            await project.notice(run, "waiting: the run's data is encrypted with the key")
        async with Worker(await project.temporal(), task_queue=project.queue, activities=keyed.all):
            assert reply_of(await project.result(run)) == "Read."


@long
async def test_commands_without_the_key_name_it_and_another_projects_key_is_not_needed(use_keys, project, tmp_path):
    key = use_keys(NEW)
    project.write("workflows/only.json", chain(task("only")))
    run, command = await project.run("only"), Command(project.root)
    await command("schedule", "add", "only", "Daily.", "--every", "24h", "--id", project.queue)
    assert (await command("schedule", "list", "--json")).json[0]["input"] == "Daily."
    assert "only" in (await command("graph", "--run", run.id)).out

    for words, keys in {("status", run.id): "", ("runs",): WRONG, ("run", "only", "a"): "", ("worker",): WRONG}.items():
        refusal = (await command(*words, code=1, **{KEYS_VARIABLE: keys})).err
        assert f"encrypted with the key {key}, and {KEYS_VARIABLE}" in refusal
        assert WRONG not in refusal
    use_keys()
    async with ProjectHarness(tmp_path / "other", project.model) as other:
        assert run.id not in [each.id for each in await other.client.runs()]
        assert (await Command(other.root)("schedule", "list", "--json")).json == []
    await (await project.temporal()).get_schedule_handle(project.queue).delete()


async def test_a_value_moves_to_the_newest_key_when_it_is_stored_again(backend, use_keys, open_store):
    plain = await open_store().put(b"plain")
    old = use_keys(OLD)
    moved, left = await open_store().put_all([b"moved", b"left"])
    use_keys(NEW, OLD)
    await open_store().put(b"moved")
    use_keys(NEW)

    assert await open_store().get_all([plain, moved]) == [b"plain", b"moved"]
    with pytest.raises(MissingKeyError, match=old):
        await open_store().get(left)


async def test_one_calls_result_cannot_be_swapped_for_anothers(use_keys, open_store):
    use_keys(NEW)
    store = open_store()
    async with store.claim("run", "approved") as claim:
        await claim.finish(b"yes")
    await store.backend.write("calls/run/other", await store.backend.read("calls/run/approved"))

    async with store.claim("run", "other") as claim:
        with pytest.raises(DamagedValueError, match="damaged"):
            await claim.result()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("ab{}"), st.binary())))
def test_encrypted_parts_are_found_in_any_surroundings(pieces):
    keys = Keyring([bytes(32)])
    message = b"".join(around.encode() + keys.encrypt(data) for around, data in pieces)

    assert [keys.decrypt(part) for part in encrypted_parts(message)] == [data for _, data in pieces]


def test_a_key_may_be_base64_or_hex_and_a_bad_one_is_refused_without_being_shown(use_keys):
    key = bytes(range(224, 256))
    encodings = (key.hex(), f" {base64.b64encode(key).decode()}\r\n", base64.urlsafe_b64encode(key).decode()[:-1])

    assert len({use_keys(each) for each in encodings}) == 1
    with pytest.raises(RefusedError, match="key 2 is not 32 bytes") as refusal:
        use_keys(NEW, "hunter2hunter2")
    assert "hunter2" not in str(refusal.value)
