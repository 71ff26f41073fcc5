"""The signal's contract: the first outcome wins, and an answer that cannot count changes nothing."""

import asyncio
from datetime import UTC, datetime

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from chainwright.schemas import RunNotFoundError
from support.builders import after, chain, gated, probe, task
from support.project import kill, until
from support.simulations import published


async def wait_until_after(moment):
    await until(lambda: datetime.now(UTC) > moment, "the deadline")


async def timer_fired(project, run):
    return any(event.HasField("timer_fired_event_attributes") for event in (await project.histories(run))[-1].events)


def raw(data, encoding=b"json/plain"):
    return RawValue(Payload(metadata={"encoding": encoding}, data=data))


async def test_malformed_answers_are_refused_with_a_reason_and_never_harm_the_run(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    good = {"ask": ask.id, "action": "approve"}
    cases = [
        ((42,), "JSON object"),
        ((), "not 0 arguments"),
        ((good, good), "not 2 arguments"),
        ((raw(b"\xff\xfe", b"binary/unknown"),), "JSON object"),
        ((raw(b"[" * 100_000),), "JSON object"),
        ((raw(b'{"ask": "\\ud800", "action": "approve"}'),), "JSON object"),
        (({**good, "value": "x" * 300_000},), "256 KiB"),
        ((raw(b'{"ask": "%b", "action": "approve", "value": {"n": 1e999}}' % ask.id.encode()),), "not finite"),
        (
            (raw(b'{"ask": "%b", "action": "approve", "value": %b}' % (ask.id.encode(), b"[" * 150 + b"]" * 150)),),
            "nested",
        ),
        (({**good, "edit": {}},), 'no field "edit"'),
        (({**good, "action": "yes"},), '"action" is wrong'),
        (({**good, "action": "retry"},), "approve or reject"),
        (({**good, "action": "reject", "value": 1},), "takes no value"),
        (({**good, "by": 7},), '"by" is wrong'),
        (({**good, "authenticated": True},), 'no field "authenticated"'),
        (({**good, "ask": "nosuchask"},), "over or unknown"),
        (({**good, "digest": "0123456789abcdef"},), "digest"),
    ]

    async def refused(reason, count):
        refusals = (await project.client.status(run)).refusals
        return refusals != count and reason in refusals[-1] and refusals

    seen = ()
    for arguments, reason in cases:
        await project.signal(run, *arguments)
        seen = await until(lambda reason=reason, seen=seen: refused(reason, seen), f"a refusal saying {reason}")
    await project.signal(run, good, name="approve")
    await until(lambda: refused('called "answer"', seen))

    assert (await project.ask(run), project.calls) == (ask, [])
    await project.signal(run, good)
    assert (await project.result(run)).output == "done"
    events = (await project.histories(run))[0].events
    assert not [event for event in events if event.HasField("workflow_task_failed_event_attributes")]


async def test_of_two_verdicts_sent_with_no_worker_up_the_first_wins(project):
    project.write("policy.json", gated())
    worker = await project.spawn()
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    kill(worker)

    assert [each.id for each in await project.client.approvals() if each.run_id == run] == [ask.id]
    first = await project.client.answer(ask.id, "reject", by="Ana")
    second = await project.client.answer(ask.id, "approve", by="Bo")
    doomed = await project.client.answer(ask.id, "approve", digest="stale")
    sent = datetime.now(UTC)
    await project.spawn()
    (closed,) = (await project.result(run)).approvals

    assert (first.state, second.state, doomed.state) == ("queued", "queued", "refused")
    assert (closed.outcome, [answer.by for answer in closed.answers], project.calls) == ("rejected", ["Ana"], [])
    assert closed.answers[0].at < sent


async def test_of_answers_that_race_exactly_one_is_reported_as_applied(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()))
    ask = await project.ask(run)

    receipts = await asyncio.gather(*(project.client.answer(ask.id, "approve", by=f"P{number}") for number in range(6)))
    (closed,) = (await project.result(run)).approvals

    assert sorted(receipt.state for receipt in receipts) == ["applied", *["refused"] * 5]
    assert [f"P{number}" for number, receipt in enumerate(receipts) if receipt.state == "applied"] == [
        closed.answers[0].by
    ]
    assert len(project.calls) == 1


async def test_a_late_answer_reports_who_was_first_and_an_unknown_ask_is_an_error(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "approve", by="Ana")
    await project.result(run)

    late = await project.client.answer(ask.id, "reject", by="Bo")

    assert late.state == "refused"
    assert "approved by Ana" in late.message
    for unknown in ("nosuchask1", "../store.json", ""):
        with pytest.raises(RunNotFoundError):
            await project.client.answer(unknown, "approve")


async def test_a_quorum_counts_people_and_only_approvers(project):
    project.write("policy.json", gated(approvers=["Ana", "Bo", "Cy"], quorum=2))
    run = await project.start(chain(probe()))
    ask = await project.ask(run)

    answers = [("Ana", "approve"), (" ANA ", "approve"), ("Mallory", "approve"), ("Mallory", "reject"), ("", "approve")]
    states = [(await project.client.answer(ask.id, action, by=name)).state for name, action in answers]
    # An edit that changes nothing is no way to be counted twice.
    states.append((await project.client.answer(ask.id, "approve", by="Ana", value="hello")).state)

    assert (states, project.calls) == (["counted", *["refused"] * 5], [])
    assert (await project.client.answer(ask.id, "approve", by="Bo")).state == "applied"
    assert [answer.by for answer in (await project.result(run)).approvals[0].answers] == ["Ana", "Bo"]
    assert len(project.calls) == 1


async def test_a_signal_never_passes_for_an_authenticated_verdict(project):
    project.write("policy.json", gated(authenticated=True))
    run = await project.start(chain(probe()))

    receipt = await project.client.answer((await project.ask(run)).id, "approve", by="Ana")

    assert (receipt.state, project.calls) == ("refused", [])
    assert "authenticated" in receipt.message


async def test_an_ask_that_nobody_answers_expires_and_the_tool_never_runs(project):
    project.write("policy.json", gated(timeout_s=1))
    record = await project.run(chain(probe()))
    (ask,) = record.approvals

    assert (ask.outcome, ask.answers, ask.closed_at, project.calls) == ("expired", (), ask.expires_at, [])
    assert (record.status, "in time" in record.error) == ("BLOCKED", True)
    assert "expired" in (await project.client.answer(ask.id, "approve")).message


@pytest.mark.parametrize("in_time", [True, False], ids=["answered before the deadline", "answered after it"])
async def test_with_no_worker_up_the_servers_time_decides_whether_an_answer_counts(project, in_time):
    project.write("policy.json", gated(timeout_s=4))
    worker = await project.spawn()
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    kill(worker)

    if not in_time:
        await wait_until_after(ask.expires_at)
    await project.signal(run, {"ask": ask.id, "action": "approve"})
    # The next worker gets the answer and the timer together, long after both.
    await until(lambda: timer_fired(project, run), "the timer")
    await project.spawn()
    record = await project.result(run)

    assert (record.approvals[0].outcome, len(project.calls)) == (("approved", 1) if in_time else ("expired", 0))


async def test_an_open_ask_and_its_votes_outlive_continue_as_new(project):
    project.configure(history_events=30)
    project.write("policy.json", gated(quorum=2))
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "approve", by="Ana")

    while len(await project.histories(run)) < 3:
        assert (await project.client.answer(ask.id, "approve", by="Ana")).state == "refused"

    # Before any worker has touched an execution, its memo has the ask.
    assert published((await project.histories(run))[-1])[0]["waiting"][0]["request"]["id"] == ask.id
    again = await project.ask(run)
    assert (again.id, again.expires_at, len(again.answers)) == (ask.id, ask.expires_at, 1)
    assert (await project.client.answer(ask.id, "approve", by="Bo")).state == "applied"
    assert (await project.result(run)).output == "done"


async def test_no_verdict_is_lost_at_the_boundary_of_continue_as_new(project):
    project.configure(history_events=20)
    project.write("policy.json", gated())
    # These make each round's history long enough to continue as new.
    padding = [task(f"pad{number}", goto=f"pad{number + 1}" if number < 5 else "probe") for number in range(6)]
    run = await project.start(chain(probe(branches=[after("probe->pad0", 11, "end")], goto="pad0"), *padding))
    ask = None
    for _ in range(12):
        ask = await project.ask(run, after=ask)
        await asyncio.gather(project.signal(run, "noise"), project.signal(run, {"ask": ask.id, "action": "approve"}))
    record = await project.result(run)

    assert [ask.outcome for ask in record.approvals] == ["approved"] * 12
    assert len(project.calls) == 12
    assert len(await project.histories(run)) >= 12


async def test_cancelling_a_waiting_run_closes_its_ask(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()))
    ask = await project.ask(run)

    await project.client.cancel(run)
    record = await project.result(run)

    assert (record.status, record.approvals[0].outcome, project.calls) == ("CANCELLED", "cancelled", [])
    assert (await project.client.answer(ask.id, "approve")).state == "refused"


async def test_search_attributes_tell_which_runs_wait_and_for_what(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()))
    temporal = await project.temporal()

    async def matches(condition):
        return (await temporal.count_workflows(f"WorkflowId = '{run}' AND {condition}")).count == 1

    await until(lambda: matches("ChainwrightStatus = 'WAITING_APPROVAL' AND ChainwrightWaitingFor = 'approval'"))
    await project.client.answer((await project.ask(run)).id, "approve")
    await until(lambda: matches("ChainwrightStatus = 'COMPLETED' AND ChainwrightWaitingFor IS NULL"))
    assert run not in [ask.run_id for ask in await project.client.approvals()]
