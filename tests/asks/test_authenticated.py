"""An `authenticated` ask counts only answers that have an attestation in the store."""

import json

import pytest

from chainwright.runtime.store import Store
from chainwright.runtime.store.metadata import attest
from chainwright.schemas.asks import ATTESTED_NONCE, AnswerSignal
from support.builders import chain, gated, probe
from support.project import answer_authenticated, kill, until


async def refusals(project, run, count):
    async def enough():
        found = (await project.client.status(run)).refusals
        return len(found) >= count and found

    return await until(enough, f"{count} refusals")


async def signals(project, run):
    events = (event.workflow_execution_signaled_event_attributes for event in (await project.histories(run))[-1].events)
    return [json.loads(event.input.payloads[0].data) for event in events if event.signal_name]


async def test_an_attested_answer_counts_and_is_recorded_as_authenticated(project):
    project.write("policy.json", gated(authenticated=True))
    run = await project.start(chain(probe()), {"amount": 9})
    edit = {"amount": 1.0, "big": 2**70, "none": None, "text": "é\u2028"}

    receipt = await answer_authenticated(project, await project.ask(run), "Ana", value=edit)
    (closed,) = (await project.result(run)).approvals

    assert receipt.state == "applied"
    assert [(answer.by, answer.authenticated) for answer in closed.answers] == [("Ana", True)]
    assert [call["input"] for call in project.calls] == [edit]


async def test_a_copy_of_an_attested_signal_counts_for_no_other_name_action_or_value(project):
    project.write("policy.json", gated(authenticated=True, quorum=2))
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    assert (await answer_authenticated(project, ask, "Ana")).state == "counted"
    (seen,) = await signals(project, run)

    for change in ({"by": "Bo"}, {"action": "reject"}, {"value": "other"}, {"nonce": f"{ATTESTED_NONCE}0"}, {}):
        await project.signal(run, {**seen, **change})
    *forged, repeated = await refusals(project, run, 5)

    assert ["only authenticated answers" in why for why in forged] == [True] * 4
    assert "already" in repeated
    assert (len((await project.ask(run)).answers), project.calls) == (1, [])
    assert (await answer_authenticated(project, ask, "Bo")).state == "applied"


async def test_an_attestation_for_another_run_or_another_opening_of_the_ask_does_not_count(project):
    project.write("policy.json", gated(authenticated=True))
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    signal = AnswerSignal(ask=ask.id, action="approve", by="Ana", nonce=f"{ATTESTED_NONCE}1")
    await attest(Store(project.store), "another", ask.opened_at, signal)
    await attest(Store(project.store), run, ask.opened_at.replace(year=2001), signal)

    await project.signal(run, signal)

    assert "only authenticated answers" in (await refusals(project, run, 1))[0]
    assert project.calls == []


async def test_at_an_ordinary_gate_a_signal_that_imitates_one_stays_unauthenticated(project):
    project.write("policy.json", gated(quorum=2))
    run = await project.start(chain(probe()))
    ask = await project.ask(run)

    await project.signal(run, {"ask": ask.id, "action": "approve", "by": "Ana", "nonce": f"{ATTESTED_NONCE}1"})
    await answer_authenticated(project, ask, "Bo")
    (closed,) = (await project.result(run)).approvals

    assert [(answer.by, answer.authenticated) for answer in closed.answers] == [("Ana", False), ("Bo", True)]


@pytest.mark.long
async def test_an_attested_answer_waits_for_a_worker(project):
    project.write("policy.json", gated(authenticated=True))
    worker = await project.spawn()
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    kill(worker)

    receipt = await answer_authenticated(project, ask, "Ana")
    await project.work()

    assert receipt.state == "queued"
    assert (await project.result(run)).output == "done"
