"""Records the histories that `test_replay.py` replays: `python tests/replay/record.py`.

It only adds those that are missing. A recorded history represents runs that users have in flight, so it is never
recorded again to make a change pass. Those named `sample*`, of unfinished runs, come from `upgrades/make_sample.py`.
"""

import asyncio
import os
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from temporalio.client import WorkflowFailureError
from upgrades.archive import MachineDetails, history_text

from chainwright.schemas import Budget
from support import own_worker
from support.builders import after, agent, call, calls, chain, chat, each, gated, probe, task, when, work
from support.model_server import ModelServer
from support.own_app import App
from support.project import ProjectHarness, answer_authenticated, kill, until
from support.simulations import COOLING, request
from support.studies import bowl_source, optimization
from support.temporal_server import TemporalServer
from support.waits import steps, wait, waiting

FOLDER = Path(__file__).parent / "histories"
DOWN = {"error": {"status": 503, "message": "down"}}


async def tool_loop(project):
    project.model.script(DOWN, calls({}, {"fail": "no"}), {"content": "Done."})
    return await project.start(agent({"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}}))


async def failures(project):
    project.model.script({"content": "stop"})
    first = probe(args={"fail": "no"}, retry_on_failure=1, on_failure="pick")
    return await project.start(
        chain(first, task("pick", "route", branches=[when("equals", "stop", "stop")]), task("stop", "raise_error"))
    )


async def continued(project):
    project.configure(history_events=20)
    return await project.start(chain(probe(branches=[after("probe->probe", 3, "end")], goto="probe")))


async def quick_and_slow_calls(project):
    quick, slow = probe("quick", goto="fails"), probe("slow", args={"until": "go"})
    run = await project.start(chain(quick, probe("fails", args={"fail": "no"}, on_failure="slow"), slow))
    await project.slow_call(run, 3)
    project.write("go", "")
    return run


async def cancelled_quick_call(project):
    return await cancelled_side_effect(project)


async def cancelled_before_the_start(project):
    run = await project.client.start(chain(probe()), "hello")
    await project.client.cancel(run)
    await project.work()
    return run


async def cancelled(project):
    project.model.script({"hold": threading.Event()})
    run = await project.start(chain(chat()))
    await project.requests(1)
    await project.client.cancel(run)
    return run


async def lost_worker(project):
    worker = await project.spawn()
    run = await project.start(chain(probe(args={"until": "go"})))
    await project.call(1)
    kill(worker)
    await project.spawn()
    await project.client.answer((await project.ask(run)).id, "done", value="paid")
    return run


async def missing_key(project):
    project.configure(key="LAB_KEY")
    project.model.script({"hold": threading.Event()}, {"content": "Back."})
    worker = await project.spawn(LAB_KEY="first-key")
    run = await project.start(chain(chat()))
    await project.requests(1)
    kill(worker)
    keyless = await project.spawn()
    await project.notice(run, "LAB_KEY")
    keyless.terminate()
    await project.spawn(LAB_KEY="second-key")
    return run


async def approvals(project):
    project.configure(webhook_url=f"{project.model.origin}/no-webhook-here")
    project.write("policy.json", gated(quorum=2))
    run = await project.start(chain(probe(goto="wait"), task("wait", "ask", ask={"expires": "100ms"})))
    ask = await project.ask(run)
    await project.signal(run, 42)
    edited = (await project.client.answer(ask.id, "approve", by="a", value="edited")).ask
    await project.client.answer(edited.id, "approve", by="b")
    return run


async def escalated(project):
    escalate = {"after": "200ms", "add": ["b"]}
    project.write("policy.json", gated(approvers=["a"], timeout_s=-1, remind=["100ms"], escalate=escalate))
    run = await project.start(chain(task("first", goto="probe"), probe()))

    async def undelivered():
        return "escalated" in (ask := await project.ask(run)).undelivered and ask

    await project.client.answer((await until(undelivered)).id, "approve", by="b")
    return run


async def authenticated(project):
    project.write("policy.json", gated(authenticated=True))
    run = await project.start(chain(probe()))
    ask = await project.ask(run)
    for nonce in ("", "attested-forged"):
        await project.signal(run, {"ask": ask.id, "action": "approve", "nonce": nonce})
    await answer_authenticated(project, ask, "a")
    return run


async def paused(project):
    run = await project.start(chain(probe(args={"fail": "no"}), on_error="pause"))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "retry")
    await project.client.answer((await project.ask(run, after=ask)).id, "fail")
    return run


async def simulation(project):
    given = request(COOLING, task_type="ADAPTIVE_DISCOVERY_LOOP", approval_requirements=["one", "two"])
    run, ask = await project.start(given, ""), None
    for _ in range(2):
        ask = await project.ask(run, after=ask)
        await project.client.answer(ask.id, "approve")
    return run


async def child(project):
    return await project.start(chain(task("sim", "simulate")), request(COOLING))


async def mapped(project):
    project.configure(history_events=20)
    project.write("workflows/leaf.json", chain(probe()))
    items = [{"fail": "no"} if number == 1 else {} for number in range(8)]
    return await project.start(chain(each("leaf", concurrency=2, errors="collect", goto="sub"), call("leaf")), items)


async def failed_fast(project):
    project.write("workflows/leaf.json", chain(probe()))
    return await project.start(chain(each("leaf")), [{"until": "go"}, {"fail": "no"}])


async def cancelled_callee(project):
    project.write("workflows/leaf.json", chain(probe(args={"until": "go"})))
    run = await project.start(chain(call("leaf")))
    await project.call(1)
    await project.client.cancel(run)
    return run


async def cancelled_side_effect(project):
    run = await project.start(chain(probe(args={"until": "go"})))
    await project.call(1)
    await project.client.cancel(run)
    return run


async def blocked(project):
    run = await project.start(chain(task("review", "approval")))
    await project.client.answer((await project.ask(run)).id, "reject")
    return run


async def over_budget(project):
    project.model.script({"content": "{}"})
    extract = task("read", "extract", extract={"schema": {"type": "object"}}, goto="read")
    return await project.start(chain(extract), budget=Budget(model_calls=1))


async def retried(project):
    project.model.script(DOWN, {"content": "Back."})
    run = (await project.run(chain(chat()))).id
    await project.client.retry(run)
    return run


def undoable(name, **given):
    return {"id": name, **work(**given), "undo": work()}


async def branches_undone(project):
    branches = {"done": undoable("done"), "asks": [undoable("first"), {"id": "ask", "approval": "Go on?"}]}
    run = await project.start(chain(undoable("before"), {"id": "all", "parallel": branches}))
    await project.client.answer((await project.ask(run)).id, "reject")
    return run


async def settled_and_undone(project):
    project.configure(history_events=20)
    run = await project.start(chain(*map(undoable, "abcdef"), undoable("slow", until="go"), undoable("never")))
    await project.slow_call(run, 7)
    await project.client.cancel(run)
    project.write("go", "")
    return run


async def cancelled_at_an_unknown_outcome(project):
    run = await project.start(chain({**undoable("slow", until="go"), "timeout": "200ms"}, undoable("never")))
    ask = await project.ask(run)
    await project.client.cancel(run)
    await project.client.answer(ask.id, "done")
    return run


async def retried_after_undos(project):
    run = (await project.run(chain(undoable("book"), {"id": "stop", "fail": "no"}))).id
    await project.client.retry(run)
    return run


async def adopted_item(project):
    project.configure(history_events=20)
    project.write("workflows/item.json", chain({"id": "ask", "if": "{{eq .input 0}}", "approval": "Go on?"}))
    run = await project.start(chain(each("item", concurrency=2)), list(range(7)))

    async def others_done():
        return (await project.client.status(run)).progress == "6 of 7 items"

    await until(others_done)
    await project.client.cancel(run)
    return run


async def slept_and_waited(project):
    project.configure(history_events=40)
    expires = wait("expires", event="never", expires="1ms") | {"on_expired": "last"}
    tasks = wait("first", schema={"type": "integer"}), {"id": "nap", "sleep": "100ms"}, expires, wait("last")
    run = await project.start(steps(*tasks))
    await waiting(project, run)
    await project.signal(run, 42, name="event")
    for value in ("unfit", 1):
        await project.client.send_event("paid", value)
    await waiting(project, run, "last")
    await project.signal(run, {"name": "paid"}, name="event")
    return run


async def cancelled_wait(project):
    run = await project.start(steps(wait()))
    await waiting(project, run)
    await project.signal(run, {"name": "paid", "key": "another"}, name="event")
    await project.client.cancel(run)
    return run


async def study(project):
    project.configure(history_events=20)
    project.write("adapters/bowl.py", bowl_source())
    project.write("workflows/suggest.json", chain({"id": "all", "set": [{"x": x, "y": 0} for x in range(3)]}))
    run = await project.start(optimization(proposer="suggest", max_evaluations=3, approve_every=2), "")
    await project.client.answer((await project.ask(run)).id, "approve")
    return run


async def cancelled_study(project):
    project.write("adapters/bowl.py", bowl_source())
    run = await project.start(optimization({"tag": "held", "hold_after": 2}, parallel=1), "")
    await project.call(3)
    await project.client.cancel(run)
    return run


SCENARIOS = (
    study,
    cancelled_study,
    slept_and_waited,
    cancelled_wait,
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
    quick_and_slow_calls,
    cancelled_before_the_start,
    cancelled_quick_call,
    branches_undone,
    settled_and_undone,
    cancelled_at_an_unknown_outcome,
    retried_after_undos,
    adopted_item,
    escalated,
)


async def record(scenario, folder):
    with ModelServer() as model:
        async with ProjectHarness(folder / scenario.__name__, model) as project:
            run = await scenario(project)
            await project.result(run)
            for number, history in enumerate(await project.histories(run), 1):
                (FOLDER / f"{scenario.__name__}-{number}.json").write_text(
                    history_text(history, MachineDetails(folder))
                )


async def record_plugin(folder, address):
    """Record a user's workflow and the plugin's two, for a run that completes and for one that its caller cancels."""
    with ModelServer() as model:
        async with ProjectHarness(folder / "plugin", model) as project, (app := App(project, address)).stack:
            await app.connect()
            await app.work()
            for name, then in (("cancelled", "hang"), ("completed", "")):
                arguments = {"parcel": {"kilograms": 2}, "then": then}
                app.chain({"id": "ship", "tool": "activities.ship", "with": arguments})
                caller = await app.call()
                if then:
                    await until(lambda: own_worker.calls)
                    await caller.cancel()
                with suppress(WorkflowFailureError):
                    await caller.result()
                history = await caller.fetch_history()
                started = (each.child_workflow_execution_started_event_attributes for each in history.events)
                child = next(each.workflow_execution.workflow_id for each in started if each.initiated_event_id)
                tool = [each for each in own_worker.calls if each != "cancelled"][-1][2].workflow_id
                for part, workflow_id in (("caller", caller.id), ("run", child), ("tool", tool)):
                    history = await app.client.get_workflow_handle(workflow_id).fetch_history()
                    (FOLDER / "plugin" / f"{name}-{part}.json").write_text(
                        history_text(history, MachineDetails(folder))
                    )


async def main():
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, TemporalServer(Path(folder) / "temporal") as server:
        os.environ["TEMPORAL_ADDRESS"] = server.address
        for scenario in SCENARIOS:
            if not any(FOLDER.glob(f"{scenario.__name__}-*.json")):
                await record(scenario, Path(folder))
        if not (FOLDER / "plugin").exists():
            (FOLDER / "plugin").mkdir()
            await record_plugin(Path(folder), server.address)


if __name__ == "__main__":
    asyncio.run(main())
