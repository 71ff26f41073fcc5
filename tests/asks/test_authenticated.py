"""An `authenticated` gate counts only what a process with the store has vouched for."""

import json

import pytest

from chainwright.runtime.attestations import attest
from chainwright.runtime.store import Store
from chainwright.schemas.asks import ATTESTED_NONCE, Signal
from support.lab import chain, gated, kill, probe, until
from support.vouching import vouch


async def refusals(lab, run, count):
    async def enough():
        found = (await lab.client.status(run)).refusals
        return len(found) >= count and found

    return await until(enough, f"{count} refusals")


async def signals(lab, run):
    events = (event.workflow_execution_signaled_event_attributes for event in (await lab.histories(run))[-1].events)
    return [json.loads(event.input.payloads[0].data) for event in events if event.signal_name]


async def test_a_vouched_answer_counts_and_is_recorded_as_authenticated(lab):
    lab.write("policy.json", gated(authenticated=True))
    run = await lab.start(chain(probe()), {"amount": 9})
    edit = {"amount": 1.0, "big": 2**70, "none": None, "text": "é\u2028"}

    receipt = await vouch(lab, await lab.ask(run), "Ana", value=edit)
    (closed,) = (await lab.result(run)).approvals

    assert receipt.state == "applied"
    assert [(answer.by, answer.authenticated) for answer in closed.answers] == [("Ana", True)]
    assert [call["input"] for call in lab.calls] == [edit]


async def test_a_copy_of_a_vouched_signal_counts_for_no_other_name_action_or_value(lab):
    lab.write("policy.json", gated(authenticated=True, quorum=2))
    run = await lab.start(chain(probe()))
    ask = await lab.ask(run)
    assert (await vouch(lab, ask, "Ana")).state == "counted"
    (seen,) = await signals(lab, run)

    for change in ({"by": "Bo"}, {"action": "reject"}, {"value": "other"}, {"nonce": f"{ATTESTED_NONCE}0"}, {}):
        await lab.signal(run, {**seen, **change})
    *forged, repeated = await refusals(lab, run, 5)

    assert ["only authenticated answers" in why for why in forged] == [True] * 4
    assert "already" in repeated
    assert (len((await lab.ask(run)).answers), lab.calls) == (1, [])
    assert (await vouch(lab, ask, "Bo")).state == "applied"


async def test_proof_for_another_run_or_another_opening_of_the_ask_is_no_proof(lab):
    lab.write("policy.json", gated(authenticated=True))
    run = await lab.start(chain(probe()))
    ask = await lab.ask(run)
    signal = Signal(ask=ask.id, action="approve", by="Ana", nonce=f"{ATTESTED_NONCE}1")
    await attest(Store(lab.store), "another", ask.opened_at, signal)
    await attest(Store(lab.store), run, ask.opened_at.replace(year=2001), signal)

    await lab.signal(run, signal)

    assert "only authenticated answers" in (await refusals(lab, run, 1))[0]
    assert lab.calls == []


async def test_at_an_ordinary_gate_a_signal_that_imitates_one_stays_a_claim(lab):
    lab.write("policy.json", gated(quorum=2))
    run = await lab.start(chain(probe()))
    ask = await lab.ask(run)

    await lab.signal(run, {"ask": ask.id, "action": "approve", "by": "Ana", "nonce": f"{ATTESTED_NONCE}1"})
    await vouch(lab, ask, "Bo")
    (closed,) = (await lab.result(run)).approvals

    assert [(answer.by, answer.authenticated) for answer in closed.answers] == [("Ana", False), ("Bo", True)]


@pytest.mark.long
async def test_a_vouched_answer_waits_for_a_worker(lab):
    lab.write("policy.json", gated(authenticated=True))
    worker = await lab.spawn()
    run = await lab.start(chain(probe()))
    ask = await lab.ask(run)
    kill(worker)

    receipt = await vouch(lab, ask, "Ana")
    await lab.work()

    assert receipt.state == "queued"
    assert (await lab.result(run)).output == "done"
