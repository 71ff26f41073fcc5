"""Records the histories that `test_replay.py` replays: `python tests/replay/record.py`.

It only adds those that are missing. A recorded history stands for runs that users have in flight, so it is never
recorded again to make a change pass. Those named `sample*`, of unfinished runs, come from `upgrades/make_sample.py`.
"""

import asyncio
import os
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from upgrades.packing import Traces, history_text

from chainwright.schemas import Budget
from support.lab import Lab, after, agent, calls, chain, chat, gated, kill, probe, task, when
from support.model_server import ModelServer
from support.tasks import COOLING, request
from support.temporal_server import TemporalServer
from support.trees import call, each
from support.vouching import vouch

FOLDER = Path(__file__).parent / "histories"
DOWN = {"error": {"status": 503, "message": "down"}}


async def tool_loop(lab):
    lab.model.script(DOWN, calls({}, {"fail": "no"}), {"content": "Done."})
    return await lab.start(agent({"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}}))


async def failures(lab):
    lab.model.script({"content": "stop"})
    first = probe(args={"fail": "no"}, retry_on_failure=1, on_failure="pick")
    return await lab.start(
        chain(first, task("pick", "route", branches=[when("equals", "stop", "stop")]), task("stop", "raise_error"))
    )


async def continued(lab):
    lab.configure(history_events=20)
    return await lab.start(chain(probe(branches=[after("probe->probe", 3, "end")], goto="probe")))


async def cancelled(lab):
    lab.model.script({"hold": threading.Event()})
    run = await lab.start(chain(chat()))
    await lab.requests(1)
    await lab.client.cancel(run)
    return run


async def lost_worker(lab):
    worker = await lab.spawn()
    run = await lab.start(chain(probe(args={"until": "go"})))
    await lab.call(1)
    kill(worker)
    await lab.spawn()
    await lab.client.answer((await lab.ask(run)).id, "done", value="paid")
    return run


async def missing_key(lab):
    lab.configure(key="LAB_KEY")
    lab.model.script({"hold": threading.Event()}, {"content": "Back."})
    worker = await lab.spawn(LAB_KEY="first-key")
    run = await lab.start(chain(chat()))
    await lab.requests(1)
    kill(worker)
    keyless = await lab.spawn()
    await lab.notice(run, "LAB_KEY")
    keyless.terminate()
    await lab.spawn(LAB_KEY="second-key")
    return run


async def approvals(lab):
    lab.configure(webhook_url=f"{lab.model.origin}/no-webhook-here")
    lab.write("policy.json", gated(quorum=2))
    run = await lab.start(chain(probe(goto="wait"), task("wait", "ask", ask={"expires": "100ms"})))
    ask = await lab.ask(run)
    await lab.signal(run, 42)
    edited = (await lab.client.answer(ask.id, "approve", by="a", value="edited")).ask
    await lab.client.answer(edited.id, "approve", by="b")
    return run


async def authenticated(lab):
    lab.write("policy.json", gated(authenticated=True))
    run = await lab.start(chain(probe()))
    ask = await lab.ask(run)
    for nonce in ("", "attested-forged"):
        await lab.signal(run, {"ask": ask.id, "action": "approve", "nonce": nonce})
    await vouch(lab, ask, "a")
    return run


async def paused(lab):
    run = await lab.start(chain(probe(args={"fail": "no"}), on_error="pause"))
    ask = await lab.ask(run)
    await lab.client.answer(ask.id, "retry")
    await lab.client.answer((await lab.ask(run, after=ask)).id, "fail")
    return run


async def simulation(lab):
    given = request(COOLING, task_type="ADAPTIVE_DISCOVERY_LOOP", approval_requirements=["one", "two"])
    run, ask = await lab.start(given, ""), None
    for _ in range(2):
        ask = await lab.ask(run, after=ask)
        await lab.client.answer(ask.id, "approve")
    return run


async def child(lab):
    return await lab.start(chain(task("sim", "simulate")), request(COOLING))


async def mapped(lab):
    lab.configure(history_events=20)
    lab.write("workflows/leaf.json", chain(probe()))
    items = [{"fail": "no"} if number == 1 else {} for number in range(8)]
    return await lab.start(chain(each("leaf", concurrency=2, errors="collect", goto="sub"), call("leaf")), items)


async def failed_fast(lab):
    lab.write("workflows/leaf.json", chain(probe()))
    return await lab.start(chain(each("leaf")), [{"until": "go"}, {"fail": "no"}])


async def cancelled_callee(lab):
    lab.write("workflows/leaf.json", chain(probe(args={"until": "go"})))
    run = await lab.start(chain(call("leaf")))
    await lab.call(1)
    await lab.client.cancel(run)
    return run


async def cancelled_side_effect(lab):
    run = await lab.start(chain(probe(args={"until": "go"})))
    await lab.call(1)
    await lab.client.cancel(run)
    return run


async def blocked(lab):
    run = await lab.start(chain(task("review", "approval")))
    await lab.client.answer((await lab.ask(run)).id, "reject")
    return run


async def over_budget(lab):
    lab.model.script({"content": "{}"})
    extract = task("read", "extract", extract={"schema": {"type": "object"}}, goto="read")
    return await lab.start(chain(extract), budget=Budget(model_calls=1))


async def retried(lab):
    lab.model.script(DOWN, {"content": "Back."})
    run = (await lab.run(chain(chat()))).id
    await lab.client.retry(run)
    return run


SCENARIOS = (
    tool_loop,
    failures,
    continued,
    cancelled,
    lost_worker,
    missing_key,
    approvals,
    authenticated,
    paused,
    simulation,
    child,
    mapped,
    failed_fast,
    cancelled_callee,
    cancelled_side_effect,
    blocked,
    over_budget,
    retried,
)


async def record(scenario, folder):
    with ModelServer() as model:
        async with Lab(folder / scenario.__name__, model) as lab:
            run = await scenario(lab)
            await lab.result(run)
            for number, history in enumerate(await lab.histories(run), 1):
                (FOLDER / f"{scenario.__name__}-{number}.json").write_text(history_text(history, Traces(folder)))


async def main():
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, TemporalServer(Path(folder) / "temporal") as server:
        os.environ["TEMPORAL_ADDRESS"] = server.address
        for scenario in SCENARIOS:
            if not any(FOLDER.glob(f"{scenario.__name__}-*.json")):
                await record(scenario, Path(folder))


if __name__ == "__main__":
    asyncio.run(main())
