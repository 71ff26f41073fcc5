import asyncio
import base64
import time
from datetime import UTC, datetime

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from chainwright.runtime.encryption import KEYS_VARIABLE
from chainwright.runtime.store import DamagedValueError, digest_of
from chainwright.runtime.store.metadata import attest, is_attested
from chainwright.runtime.store.values import Conversations
from chainwright.runtime.temporal.client import TemporalTarget, connect, register_tenant
from chainwright.schemas import RefusedError, Result, RunNotFoundError, UnavailableError
from chainwright.schemas.asks import ATTESTED_NONCE, AnswerSignal
from chainwright.schemas.values import Message
from chainwright.starter.gc.collect import GRACE_SECONDS, collect_garbage
from support.builders import agent, calls, chain, chat, down, each, gated, outputs, probe, reply_of, said, task
from support.command import Command
from support.files import pdf
from support.project import ProjectHarness, until
from support.simulations import add_rig, request
from support.stored import set_modified, write_stored
from support.studies import bowl_source, optimization, trials_of

long = pytest.mark.long


def big(word):
    """Return a text that is too large to be inline in a history."""
    return f"{word} " * 500


async def wait_until_listed(project, *runs):
    """Wait until Temporal's listing shows that the runs have ended."""

    async def closed():
        found = [each async for each in (await project.temporal()).list_workflows(f"TaskQueue = '{project.queue}'")]
        return set(runs) <= {each.id for each in found} - {each.id for each in found if not each.close_time}

    await until(closed, "the listing")


@pytest.fixture
def gc(project, open_store):
    async def gc(*ended, age=0, store=None, **options):
        await wait_until_listed(project, *ended)
        return await collect_garbage(store or open_store(), await project.temporal(), project.queue, age, **options)

    return gc


async def names(store):
    files = [file for folder in ("values", "calls", "asks", "aside") for file in await store.backend.list_files(folder)]
    return {file.name for file in files if not file.name.startswith("calls/gc/")}


def backdate(project):
    """Make the store's files old, so that nothing is kept merely for being new."""
    if project.store.exists():
        set_modified(project.store, "*", time.time() - 2 * GRACE_SECONDS)


async def is_gone(project, run):
    try:
        await project.client.status(run)
    except RunNotFoundError:
        return True
    return False


async def test_an_old_run_is_deleted_with_its_executions_its_children_and_all_that_it_stored(
    backend, project, gc, open_store
):
    project.configure(history_events=20)
    project.write("policy.json", gated())
    project.write("workflows/item.json", chain(probe(tool="read", args={"bytes": "3000"})))
    project.model.script(calls({"bytes": 3000}), {"content": big("reply")})
    talk = await project.start(agent(), big("question"))
    await project.signal(talk, {"ask": (await project.ask(talk)).id, "action": "approve", "by": "ana"})
    tree = await project.run(chain(each("item")), [big("one"), big("two")])
    assert (reply_of(await project.result(talk)), len(outputs(tree))) == (big("reply"), 2)
    assert len(await project.histories(talk)) > 1
    before = await names(open_store())

    young, dry_run_result = await gc(talk, tree.id, age=3000), await gc(dry_run=True)
    assert (young.runs, young.bytes, await names(open_store())) == ([], 0, before)
    swept = await gc()

    assert (swept, len(swept.runs), swept.calls) == (dry_run_result, 4, 5)
    assert await names(open_store()) == set()
    assert [await is_gone(project, run) for run in swept.runs] == [True] * 4
    assert not [each async for each in (await project.temporal()).list_workflows(f"TaskQueue = '{project.queue}'")]


@long
async def test_a_waiting_parent_keeps_its_ended_children_its_ask_and_its_attestations(project, gc, open_store):
    project.write("policy.json", gated())
    project.write("workflows/item.json", chain(probe(tool="read", args={"bytes": "3000"})))
    old = await project.run(chain(task("only")), big("old"))
    run = await project.start(chain(each("item", goto="pay"), probe("pay")), [big("one")])
    ask, signal = await project.ask(run), AnswerSignal(ask="a", action="approve", by="ana", nonce=f"{ATTESTED_NONCE}0")
    await attest(open_store(), run, opened := datetime.now(UTC), signal)

    swept = await gc(old.id)
    assert (swept.runs, await is_attested(open_store(), run, opened, signal)) == ([old.id], True)
    backdate(project)
    await gc()

    assert (await open_store().run_of_ask(ask.id), await is_attested(open_store(), run, opened, signal)) == (run, False)
    await project.signal(run, {"ask": ask.id, "action": "approve", "by": "ana"})
    assert (await project.result(run)).status == "COMPLETED"
    assert len(project.calls[-1]["input"][0]["output"]) == 3000


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
async def test_an_attachment_stays_as_long_as_a_run_that_has_it(
    backend, encrypted, monkeypatch, project, gc, open_store
):
    if encrypted:
        monkeypatch.setenv(KEYS_VARIABLE, base64.b64encode(bytes(range(32))).decode())
    project.model.script({"content": "Read."})
    definition = chain({"id": "go", "approval": "Go?"}, {"id": "ask", "llm": "Read.", "attach": "{{.attachments}}"})
    run = await project.start(definition, attach=[("a.txt", big("clause").encode()), ("b.pdf", pdf("Total 42"))])
    ask = await project.ask(run)
    backdate(project)

    await gc()
    await project.client.answer(ask.id, "approve")

    assert (await project.result(run)).output == "Read."
    assert all(text in said(project.model.requests[0]) for text in (big("clause"), "Total 42"))
    await gc(run)
    assert await names(open_store()) == set()


@long
async def test_a_fork_outlives_its_origin_and_a_failed_run_can_be_retried_after_gc(project, gc):
    project.write("workflows/report.json", chain(probe("pay", args={"bytes": "3000"}, goto="sum"), chat("sum")))
    project.model.script({"content": "First."}, down(), {"content": "Again."}, {"content": "Forked twice."})
    origin = await project.run("report", big("books"))
    await asyncio.sleep(1)
    between = time.time()
    await asyncio.sleep(5)
    fork = await project.result(await project.client.fork(origin.id, "sum"))
    await wait_until_listed(project, origin.id, fork.id)
    backdate(project)

    assert (fork.status, (await gc(age=time.time() - between)).runs) == ("FAILED", [origin.id])
    # Neither the first worker's caches nor the client's may hide a loss in the store.
    await project._stack.aclose()
    project.configure()
    await project.work()
    await project.client.retry(fork.id)

    assert reply_of(await project.result(fork.id)) == "Again."
    assert reply_of(await project.result(await project.client.fork(fork.id, "sum"))) == "Forked twice."
    assert (len(project.calls), len({said(each) for each in project.model.requests})) == (1, 1)


@long
async def test_a_run_that_is_reset_after_gc_finds_its_calls_and_its_simulations_made(project, gc, open_store):
    add_rig(project, "")
    run = await project.run(chain(task("sim", "simulate", goto="pay"), probe("pay", args={"bytes": "3000"})), request())
    made, temporal = list(project.calls), await project.temporal()
    await open_store().put(b"forgotten")
    await wait_until_listed(project, run.id)
    backdate(project)

    assert ((swept := await gc(age=3000)).runs, swept.values, swept.calls) == ([], 1, 0)
    (history,) = await project.histories(run.id)
    started = next(event for event in history.events if event.HasField("workflow_task_completed_event_attributes"))
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=run.id),
            workflow_task_finish_event_id=started.event_id,
            request_id=run.id,
        )
    )
    again = await project.result(run.id)

    assert (again.status, again.output, project.calls) == ("COMPLETED", run.output, made)
    children = [record.steps[0].child for record in (run, again)]
    assert (await gc(run.id, *children)).runs == sorted({run.id, *children})
    assert len(set(children)) == 2


@long
async def test_a_run_that_reuses_values_during_the_sweep_keeps_them(backend, project, gc, open_store, monkeypatch):
    project.model.respond = lambda _: {"content": big("reply")}
    definition, store, new = chain(chat(system_instruction=big("rules"))), open_store(), []
    old = await project.run(definition, big("question"))
    discard = store.backend.discard_values

    async def after_another_run(digests, since):
        new.append(await project.run(definition, big("question")))
        assert digest_of(f'"{big("question")}"'.encode()) in digests
        return await discard(digests, since)

    monkeypatch.setattr(store.backend, "discard_values", after_another_run)
    swept = await gc(old.id, store=store)

    project.configure()
    assert (swept.runs, swept.values > 0) == ([old.id], True)
    assert (await project.client.status(new[0].id)).output == new[0].output
    project.write("workflows/test.json", definition)
    assert reply_of(await project.result(await project.client.fork(new[0].id, "chat"))) == big("reply")


async def test_values_that_are_stored_again_at_any_point_of_a_sweep_survive_it(backend, open_store):
    sweeper, writer = open_store(), open_store()
    blobs = [str(number).encode() for number in range(120)]
    digests = await writer.put_all(blobs)
    await asyncio.sleep(1.1)
    since = max(file.modified for file in await sweeper.backend.list_files("values")) + 0.5

    async def reuse():
        for blob in blobs[::-2]:
            assert await writer.get(await writer.put(blob)) == blob

    await writer.put(blobs[0])
    deleted, _ = await asyncio.gather(sweeper.backend.discard_values(digests, since), reuse())

    assert await writer.get_all([digests[0], *digests[::-2]]) == [blobs[0], *blobs[::-2]]
    assert deleted >= set(digests[2::2])
    with pytest.raises(DamagedValueError, match="missing"):
        await writer.get(digests[2])


@long
async def test_a_value_that_an_interrupted_sweep_left_in_the_trash_is_read_and_restored(bucket, open_store):
    store = open_store()
    digest = await store.put(b"value")
    await store.backend.write(f"aside/{digest}", b"value")
    await store.backend.delete([name := f"values/{digest[:2]}/{digest}"])

    assert await store.get(digest) == b"value"
    await store.backend.restore_trash()
    assert await names(store) == {name}


async def test_a_workers_cache_does_not_keep_a_swept_message_from_being_stored_again(open_store):
    store, message = open_store(), Message(role="system", content="Be brief.")
    conversations = Conversations(store)
    for _ in range(3):
        digests = await conversations.save_messages([message])

        assert await Conversations(store).load_messages(digests) == [message]
        assert await store.backend.discard_values(digests, time.time() + 5) == set(digests)


@long
async def test_what_a_busy_run_may_have_stored_stays_however_long_its_call_takes(project, gc, open_store, monkeypatch):
    monkeypatch.setattr("chainwright.starter.gc.collect.GRACE_SECONDS", 0)
    await open_store().put(b"from before")
    await asyncio.sleep(1.1)
    run = await project.start(chain(probe(args={"until": "go"})))
    await project.call(1)
    unpublished = await open_store().put(b"only in the worker's memory")

    assert (await gc()).values == 1
    assert await open_store().get(unpublished)
    project.write("go", "")
    assert (await project.result(run)).status == "COMPLETED"


async def test_a_new_value_that_no_run_accounts_for_stays_for_an_hour_with_all_that_it_reaches(project, gc, open_store):
    await project.client.start(chain(task("waits")))
    store = open_store()
    older, _ = await store.put_all([b"older", b"forgotten"])
    backdate(project)
    await store.put(f'{{"a field of a later release": "{older}"}}'.encode())

    assert (await gc(age=1)).values == 1
    assert await store.get(older) == b"older"


@long
async def test_another_projects_runs_are_left_alone(project, gc, tmp_path):
    async with ProjectHarness(tmp_path / "other", project.model) as other:
        theirs, ours = await other.run(chain(task("only")), big("a")), await project.run(chain(task("only")), big("a"))
        await wait_until_listed(other, theirs.id)

        assert (await gc(ours.id)).runs == [ours.id]
        assert (await other.client.status(theirs.id)).output == big("a")


@long
async def test_a_store_that_serves_another_server_too_is_refused(project, gc, open_store, own_temporal):
    run = await project.run(chain(task("only")), big("a"))
    await register_tenant(open_store(), await connect(TemporalTarget(own_temporal.address)), "chainwright")

    with pytest.raises(RefusedError, match=f"{own_temporal.address}.*add --forget-tenant ") as refusal:
        await gc(run.id)
    assert not await is_gone(project, run.id)
    forget = ("gc", "--older-than", "0s", "--json", "--forget-tenant")
    assert 'no tenant "../x"' in (await Command(project.root)(*forget, "../x", code=2)).err
    assert (await Command(project.root)(*forget, str(refusal.value).split()[-1])).json["runs"] == [run.id]


async def test_nothing_is_deleted_if_something_that_stays_cannot_be_read(project, gc, open_store):
    project.write("policy.json", gated())
    old = await project.run(chain(task("only")), big("old"))
    await project.ask(await project.start(chain(probe()), big("waits")))
    digest = digest_of(f'"{big("waits")}"'.encode())
    write_stored(project.store, f"values/{digest[:2]}/{digest}", b"rot")
    before = await names(open_store())

    with pytest.raises(UnavailableError, match=f"nothing was swept.*{digest} is damaged"):
        await gc(old.id)
    assert (await names(open_store()), await is_gone(project, old.id)) == (before, False)


@long
async def test_the_command_reports_what_it_deletes_and_a_schedule_keeps_working(project):
    command = Command(project.root)
    project.write("workflows/only.json", chain(task("only")))
    run = await project.run("only", big("a"))
    await command("schedule", "add", "only", big("a"), "--every", "24h", "--id", project.queue)
    await wait_until_listed(project, run.id)

    assert "as in 30d" in (await command("gc", "--older-than", "30", code=2)).err
    assert (await command("gc", "--older-than", "0s", "--dry-run")).out.startswith("Would delete 1 run, ")
    assert (await command("gc", "--older-than", "0s", "--json")).json["runs"] == [run.id]
    schedule = (await project.temporal()).get_schedule_handle(project.queue)
    await schedule.trigger()

    async def triggered():
        return (await schedule.describe()).info.recent_actions

    assert (await project.result((await until(triggered))[0].action.workflow_id)).output == big("a")
    await schedule.delete()


@long
async def test_a_study_keeps_every_trial_until_it_is_deleted_with_all_of_them(project, gc, open_store):
    project.write("adapters/bowl.py", bowl_source())
    run = await project.start(optimization(vary={"x": [-3, 3]}, max_evaluations=6, approve_every=3), "")
    ask = await project.ask(run)
    backdate(project)

    assert (await gc()).calls == 0
    await project.client.answer(ask.id, "approve")
    assert (await project.result(run)).status == "COMPLETED"
    results = [trial.result for trial in await trials_of(project, run)]
    assert len(await project.client._reader.values.load_records(Result, results)) == 6
    backdate(project)
    assert ((await gc(run)).runs, await names(open_store())) == ([run], set())
