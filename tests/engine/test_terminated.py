"""A run that is terminated in a workflow task keeps that task's steps, which its history lacks."""

import time

import pytest

from chainwright.activities import wrapper
from chainwright.schemas import Budget, RefusedError
from chainwright.starter.gc.collect import GRACE_SECONDS, collect_garbage
from chainwright.workflows import chain as chain_workflow
from support.builders import after, chain, chat, probe, task
from support.stored import set_modified

PAYMENTS = (probe("pay", goto="note"), task("note", goto="mail"), probe("mail", goto="last"))
LAST = probe("last", args={"until": "go"})


@pytest.fixture(autouse=True)
def _calls_stay_local(monkeypatch):
    monkeypatch.setattr(wrapper, "QUICK_SECONDS", 60)
    monkeypatch.setattr(chain_workflow, "_MAX_LOCAL_SECONDS", 60)


async def terminate_in_call(project, run, number):
    await project.call(number)
    await (await project.temporal()).get_workflow_handle(run).terminate()
    return await project.result(run)


@pytest.mark.parametrize(
    ("first", "before"),
    [
        pytest.param(task("first", goto="pay"), 1, id="first workflow task"),
        pytest.param(chat("first", goto="pay"), 1, id="after an ordinary activity"),
        pytest.param(task("first", branches=[after("first->first", 19, "pay")], goto="first"), 20, id="continued"),
    ],
)
async def test_the_record_and_show_have_every_finished_step(project, first, before):
    project.configure(history_events=20)
    project.model.script({"content": "Pay."})
    run = await project.start(chain(first, *PAYMENTS, LAST), budget=Budget(tool_calls=10, tokens=1_000))

    record = await terminate_in_call(project, run, 3)
    *_, mail, last = (await project.client.show(run)).steps

    assert [step.task for step in record.steps] == ["first"] * before + ["pay", "note", "mail"]
    assert (record.status, record.usage.tool_calls) == ("CANCELLED", 2)
    assert record.error.endswith('during a tool call of task "last", which may have taken effect')
    assert (mail.calls[0].idempotency_key, last.task, last.state) == (project.calls[1]["key"], "last", "unfinished")


async def test_gc_keeps_the_steps_and_a_fork_continues_after_them(project):
    big = probe("pay", goto="last", args={"bytes": "4000"})
    project.write("workflows/pay.json", chain(big, LAST))
    await terminate_in_call(project, run := await project.start("pay"), 2)

    set_modified(project.store, "*", time.time() - 2 * GRACE_SECONDS)
    store = project.client._reader.values.store
    await collect_garbage(store, await project.temporal(), project.queue, GRACE_SECONDS)
    project.write("go", "")
    fork = await project.result(await project.client.fork(run, "last"))

    assert [step.task for step in fork.steps] == ["last"]
    assert (len(project.calls), project.calls[2]["input"]) == (3, (await project.client.step(run, 1)).output.data)


async def test_a_retry_that_was_terminated_does_not_resume_from_before_its_steps(project):
    run = (await project.run(chain(*PAYMENTS, LAST), budget=Budget(tool_calls=1))).id
    await project.client.retry(run, budget=Budget(tool_calls=10))

    record = await terminate_in_call(project, run, 3)

    assert [step.task for step in record.steps] == ["pay", "note", "mail"]
    with pytest.raises(RefusedError, match="chainwright fork"):
        await project.client.retry(run)
