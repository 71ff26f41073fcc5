import asyncio
import os
import time
from datetime import UTC, datetime

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from chainwright.runtime.attestations import attest, is_attested
from chainwright.runtime.conversations import Conversations
from chainwright.runtime.store import DamagedValueError, digest_of
from chainwright.runtime.temporal import Target, connect
from chainwright.runtime.tenants import move_in
from chainwright.schemas import RefusedError, RunNotFoundError, UnavailableError
from chainwright.schemas.asks import ATTESTED_NONCE, Signal
from chainwright.schemas.conversation import Message
from chainwright.starter.cleaning.sweep import GRACE_SECONDS, collect
from support.command import Command
from support.lab import Lab, agent, calls, chain, chat, gated, probe, reply_of, task, until
from support.tasks import add_rig, request
from support.trees import down, each, outputs, said

long = pytest.mark.long


def big(word):
    """Too large for a history."""
    return f"{word} " * 500


async def listed(lab, *runs):
    """Until Temporal's index has caught up with their ending."""

    async def closed():
        found = [each async for each in (await lab.temporal()).list_workflows(f"TaskQueue = '{lab.queue}'")]
        return set(runs) <= {each.id for each in found} - {each.id for each in found if not each.close_time}

    await until(closed, "the listing")


@pytest.fixture
def gc(lab, open_store):
    async def gc(*ended, age=0, store=None, **options):
        await listed(lab, *ended)
        return await collect(store or open_store(), await lab.temporal(), lab.queue, age, **options)

    return gc


async def names(store):
    files = [file for folder in ("values", "calls", "asks", "aside") for file in await store.medium.files(folder)]
    return {file.name for file in files if not file.name.startswith("calls/gc/")}


def backdate(lab):
    """So that nothing is kept merely for being new."""
    long_ago = time.time() - 2 * GRACE_SECONDS
    for file in lab.store.rglob("*"):
        os.utime(file, (long_ago, long_ago))


async def is_gone(lab, run):
    try:
        await lab.client.status(run)
    except RunNotFoundError:
        return True
    return False


async def test_an_old_run_goes_with_its_executions_its_callees_and_all_that_it_stored(either, lab, gc, open_store):
    lab.configure(history_events=20)
    lab.write("policy.json", gated())
    lab.write("workflows/item.json", chain(probe(tool="read", args={"bytes": "3000"})))
    lab.model.script(calls({"bytes": 3000}), {"content": big("reply")})
    talk = await lab.start(agent(), big("question"))
    await lab.signal(talk, {"ask": (await lab.ask(talk)).id, "action": "approve", "by": "ana"})
    tree = await lab.run(chain(each("item")), [big("one"), big("two")])
    assert (reply_of(await lab.result(talk)), len(outputs(tree))) == (big("reply"), 2)
    assert len(await lab.histories(talk)) > 1
    before = await names(open_store())

    young, rehearsal = await gc(talk, tree.id, age=3000), await gc(dry_run=True)
    assert (young.runs, young.bytes, await names(open_store())) == ([], 0, before)
    swept = await gc()

    assert (swept, len(swept.runs), swept.calls) == (rehearsal, 4, 5)
    assert await names(open_store()) == set()
    assert [await is_gone(lab, run) for run in swept.runs] == [True] * 4
    assert not [each async for each in (await lab.temporal()).list_workflows(f"TaskQueue = '{lab.queue}'")]


@long
async def test_a_waiting_caller_keeps_its_ended_callees_its_ask_and_its_proofs(lab, gc, open_store):
    lab.write("policy.json", gated())
    lab.write("workflows/item.json", chain(probe(tool="read", args={"bytes": "3000"})))
    old = await lab.run(chain(task("only")), big("old"))
    run = await lab.start(chain(each("item", goto="pay"), probe("pay")), [big("one")])
    ask, signal = await lab.ask(run), Signal(ask="a", action="approve", by="ana", nonce=f"{ATTESTED_NONCE}0")
    await attest(open_store(), run, opened := datetime.now(UTC), signal)

    swept = await gc(old.id)
    assert (swept.runs, await is_attested(open_store(), run, opened, signal)) == ([old.id], True)
    backdate(lab)
    await gc()

    assert (await open_store().run_of_ask(ask.id), await is_attested(open_store(), run, opened, signal)) == (run, False)
    await lab.signal(run, {"ask": ask.id, "action": "approve", "by": "ana"})
    assert (await lab.result(run)).status == "COMPLETED"
    assert len(lab.calls[-1]["input"][0]["output"]) == 3000


@long
async def test_a_fork_outlives_its_origin_and_a_failed_run_can_be_retried_after_gc(lab, gc):
    lab.write("workflows/report.json", chain(probe("pay", args={"bytes": "3000"}, goto="sum"), chat("sum")))
    lab.model.script({"content": "First."}, down(), {"content": "Again."}, {"content": "Forked twice."})
    origin = await lab.run("report", big("books"))
    await asyncio.sleep(1)
    between = time.time()
    await asyncio.sleep(5)
    fork = await lab.result(await lab.client.fork(origin.id, "sum"))
    await listed(lab, origin.id, fork.id)
    backdate(lab)

    assert (fork.status, (await gc(age=time.time() - between)).runs) == ("FAILED", [origin.id])
    # Neither the first worker's caches nor the client's may stand in for the store.
    await lab._stack.aclose()
    lab.configure()
    await lab.work()
    await lab.client.retry(fork.id)

    assert reply_of(await lab.result(fork.id)) == "Again."
    assert reply_of(await lab.result(await lab.client.fork(fork.id, "sum"))) == "Forked twice."
    assert (len(lab.calls), len({said(each) for each in lab.model.requests})) == (1, 1)


@long
async def test_a_run_that_is_reset_after_gc_finds_its_calls_and_its_simulations_made(lab, gc, open_store):
    add_rig(lab, "")
    run = await lab.run(chain(task("sim", "simulate", goto="pay"), probe("pay", args={"bytes": "3000"})), request())
    made, temporal = list(lab.calls), await lab.temporal()
    await open_store().put(b"forgotten")
    await listed(lab, run.id)
    backdate(lab)

    assert ((swept := await gc(age=3000)).runs, swept.values, swept.calls) == ([], 1, 0)
    (history,) = await lab.histories(run.id)
    started = next(event for event in history.events if event.HasField("workflow_task_completed_event_attributes"))
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=run.id),
            workflow_task_finish_event_id=started.event_id,
            request_id=run.id,
        )
    )
    again = await lab.result(run.id)

    assert (again.status, again.output, lab.calls) == ("COMPLETED", run.output, made)
    children = [record.steps[0].child for record in (run, again)]
    assert (await gc(run.id, *children)).runs == sorted({run.id, *children})
    assert len(set(children)) == 2


@long
async def test_a_run_that_reuses_values_during_the_sweep_keeps_them(either, lab, gc, open_store, monkeypatch):
    lab.model.respond = lambda _: {"content": big("reply")}
    definition, store, new = chain(chat(system_instruction=big("rules"))), open_store(), []
    old = await lab.run(definition, big("question"))
    discard = store.medium.discard_values

    async def after_another_run(digests, since):
        new.append(await lab.run(definition, big("question")))
        assert digest_of(f'"{big("question")}"'.encode()) in digests
        return await discard(digests, since)

    monkeypatch.setattr(store.medium, "discard_values", after_another_run)
    swept = await gc(old.id, store=store)

    lab.configure()
    assert (swept.runs, swept.values > 0) == ([old.id], True)
    assert (await lab.client.status(new[0].id)).output == new[0].output
    lab.write("workflows/test.json", definition)
    assert reply_of(await lab.result(await lab.client.fork(new[0].id, "chat"))) == big("reply")


async def test_values_that_are_stored_again_at_any_point_of_a_sweep_survive_it(either, open_store):
    sweeper, writer = open_store(), open_store()
    blobs = [str(number).encode() for number in range(120)]
    digests = await writer.put_all(blobs)
    await asyncio.sleep(1.1)
    since = max(file.modified for file in await sweeper.medium.files("values")) + 0.5

    async def reuse():
        for blob in blobs[::-2]:
            assert await writer.get(await writer.put(blob)) == blob

    await writer.put(blobs[0])
    deleted, _ = await asyncio.gather(sweeper.medium.discard_values(digests, since), reuse())

    assert await writer.get_all([digests[0], *digests[::-2]]) == [blobs[0], *blobs[::-2]]
    assert deleted >= set(digests[2::2])
    with pytest.raises(DamagedValueError, match="missing"):
        await writer.get(digests[2])


async def test_a_value_that_an_interrupted_sweep_set_aside_is_read_and_put_back(either, open_store):
    store = open_store()
    digest = await store.put(b"value")
    await store.medium.write(f"aside/{digest}", b"value")
    await store.medium.delete([name := f"values/{digest[:2]}/{digest}"])

    assert await store.get(digest) == b"value"
    await store.medium.put_back()
    assert await names(store) == {name}


async def test_a_workers_cache_does_not_stand_in_for_a_swept_message(open_store):
    store, message = open_store(), Message(role="system", content="Be brief.")
    conversations = Conversations(store)
    for _ in range(3):
        digests = await conversations.save_messages([message])

        assert await Conversations(store).load_messages(digests) == [message]
        assert await store.medium.discard_values(digests, time.time() + 5) == set(digests)


@long
async def test_what_a_busy_run_may_have_stored_stays_however_long_its_call_takes(lab, gc, open_store, monkeypatch):
    monkeypatch.setattr("chainwright.starter.cleaning.sweep.GRACE_SECONDS", 0)
    await open_store().put(b"from before")
    await asyncio.sleep(1.1)
    run = await lab.start(chain(probe(args={"until": "go"})))
    await lab.call(1)
    unpublished = await open_store().put(b"only in the worker's memory")

    assert (await gc()).values == 1
    assert await open_store().get(unpublished)
    lab.write("go", "")
    assert (await lab.result(run)).status == "COMPLETED"


async def test_a_new_value_that_no_run_accounts_for_stays_for_an_hour_with_all_that_it_reaches(lab, gc, open_store):
    await lab.client.start(chain(task("waits")))
    store = open_store()
    older, _ = await store.put_all([b"older", b"forgotten"])
    backdate(lab)
    await store.put(f'{{"a field of a later release": "{older}"}}'.encode())

    assert (await gc(age=1)).values == 1
    assert await store.get(older) == b"older"


@long
async def test_another_projects_runs_are_left_alone(lab, gc, tmp_path):
    async with Lab(tmp_path / "other", lab.model) as other:
        theirs, ours = await other.run(chain(task("only")), big("a")), await lab.run(chain(task("only")), big("a"))
        await listed(other, theirs.id)

        assert (await gc(ours.id)).runs == [ours.id]
        assert (await other.client.status(theirs.id)).output == big("a")


@long
async def test_a_store_that_serves_another_server_too_is_refused(lab, gc, open_store, own_temporal):
    run = await lab.run(chain(task("only")), big("a"))
    await move_in(open_store(), await connect(Target(own_temporal.address)), "chainwright")

    with pytest.raises(RefusedError, match=f"{own_temporal.address}.*delete {lab.store}/tenants/") as refusal:
        await gc(run.id)
    assert not await is_gone(lab, run.id)
    os.remove(str(refusal.value).rpartition("delete ")[2])  # noqa: PTH107
    assert (await gc()).runs == [run.id]


async def test_nothing_is_deleted_if_something_that_stays_cannot_be_read(lab, gc, open_store):
    lab.write("policy.json", gated())
    old = await lab.run(chain(task("only")), big("old"))
    await lab.ask(await lab.start(chain(probe()), big("waits")))
    digest = digest_of(f'"{big("waits")}"'.encode())
    (lab.store / "values" / digest[:2] / digest).write_text("rot")
    before = await names(open_store())

    with pytest.raises(UnavailableError, match=f"nothing was swept.*{digest} is damaged"):
        await gc(old.id)
    assert (await names(open_store()), await is_gone(lab, old.id)) == (before, False)


@long
async def test_the_command_says_what_goes_and_a_schedule_goes_on(lab):
    command = Command(lab.root)
    lab.write("workflows/only.json", chain(task("only")))
    run = await lab.run("only", big("a"))
    await command("schedule", "add", "only", big("a"), "--every", "24h", "--id", lab.queue)
    await listed(lab, run.id)

    assert "as in 30d" in (await command("gc", "--older-than", "30", code=2)).err
    assert (await command("gc", "--older-than", "0s", "--dry-run")).out.startswith("Would delete 1 run, ")
    assert (await command("gc", "--older-than", "0s", "--json")).json["runs"] == [run.id]
    schedule = (await lab.temporal()).get_schedule_handle(lab.queue)
    await schedule.trigger()

    async def triggered():
        return (await schedule.describe()).info.recent_actions

    assert (await lab.result((await until(triggered))[0].action.workflow_id)).output == big("a")
    await schedule.delete()
