"""The discovery loop, and simulation tasks inside chains."""

import asyncio
import json
import math
import os
import random
import signal

import pytest

from support.lab import agent, calls, chain, gated, is_running, kill, path_of, reply_of, task, until, when
from support.tasks import COOLING, add_rig, request, stages

LOOP = "ADAPTIVE_DISCOVERY_LOOP"
ROUND = ["run_experiment", "verify_result", "reproduce_result", "give_feedback"]


def activities(history):
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events)
    return [name for name in names if name]


async def test_the_defaults_reach_a_millionth_of_a_degree_in_four_activities_a_round(lab):
    constraints = {"endpoint_error_tolerance_c": 1e-6, "max_iterations": 6}
    record = await lab.run(request(COOLING, task_type=LOOP, constraints=constraints), "")
    results = (await lab.client.evidence(record.id)).results

    assert record.status == "COMPLETED"
    assert abs(record.output["final_temperature_c"] - (20 + 80 * math.exp(-7))) <= 1e-6
    assert (results[0].inputs["method"], results[0].inputs["time_step_s"]) == ("euler", 10)
    assert 1 < len(results) <= 6
    assert all(result.feedback.why for result in results)
    assert activities((await lab.histories(record.id))[0]) == ROUND * len(results)


async def test_no_task_completes_with_a_true_error_above_its_tolerance(lab):
    draw, cases = random.Random(4), []
    for _ in range(14):
        rate, duration = 10 ** draw.uniform(-3, 0), 10 ** draw.uniform(0, 2.5)
        inputs = {
            "initial_temperature_c": draw.uniform(-50, 900),
            "ambient_temperature_c": draw.uniform(-20, 40),
            "cooling_rate_per_s": rate,
            "duration_s": duration,
            "time_step_s": duration * 10 ** draw.uniform(-2, 0),
            "method": draw.choice(["euler", "heun", "rk4"]),
        }
        constraints = {"endpoint_error_tolerance_c": 10 ** draw.uniform(-6, 1), "max_iterations": draw.randint(1, 3)}
        cases.append(request(COOLING, task_type=LOOP, inputs=inputs, constraints=constraints))
    await lab.work()
    records = await asyncio.gather(*(lab.run(case, "") for case in cases))

    assert {record.status for record in records} == {"COMPLETED", "FAILED"}
    for case, record in zip(cases, records, strict=True):
        given = case["inputs"]
        gap = given["initial_temperature_c"] - given["ambient_temperature_c"]
        exact = given["ambient_temperature_c"] + gap * math.exp(-given["cooling_rate_per_s"] * given["duration_s"])
        if record.status == "COMPLETED":
            assert (
                abs(record.output["final_temperature_c"] - exact) <= case["constraints"]["endpoint_error_tolerance_c"]
            )


async def test_an_unstable_round_is_a_finding_that_feedback_reacts_to(lab):
    record = await lab.run(request(COOLING, task_type=LOOP), {"time_step_s": 50})
    first, *_ = (await lab.client.evidence(record.id)).results

    assert (record.status, first.verification.unstable, first.level) == ("COMPLETED", True, None)


async def test_a_loop_that_runs_out_of_rounds_fails_and_reports_its_best(lab):
    add_rig(lab)
    record = await lab.run(request(task_type="REFINE", constraints={"max_iterations": 2}), "")
    evidence = await lab.client.evidence(record.id)

    assert (record.status, record.error_kind, record.output) == ("FAILED", "unreachable", {"answer": 42.05})
    assert evidence.reported == evidence.results[1].id
    assert "0.1 in round 2" in record.error


async def test_a_worker_killed_in_round_three_repeats_neither_rounds_one_and_two_nor_spends_an_attempt(lab):
    add_rig(lab)
    worker = await lab.spawn()
    budget = {"max_attempts": 1, "max_runtime_ms": 2500}
    run = await lab.start(request(task_type="REFINE", inputs={"hold_at": 0.01}, resource_budget=budget), "")
    held = await lab.call(9)

    kill(worker)
    await until(lambda: not is_running(held["pid"]), "the adapter to die with its worker")
    lab.write("go", "")
    await lab.work()
    record = await lab.result(run)

    whole = [(stage, step) for step in (1, 0.1) for stage in ("run", "verify", "run", "feedback")]
    assert stages(lab) == [*whole, ("run", 0.01), ("run", 0.01), ("verify", 0.01), ("run", 0.01)]
    assert (record.status, record.usage.repeated_calls) == ("COMPLETED", 1)


def simulating(**fields):
    branches = [when("equals", status, "end") for status in ("completed", "failed", "blocked", "cancelled")]
    return chain(task("sim", "simulate", branches=branches, **fields))


@pytest.mark.parametrize(
    ("given", "status"),
    [(request(), "COMPLETED"), (request(inputs={"fault": "wrong"}), "FAILED"), (request("NOWHERE"), "BLOCKED")],
    ids=["completed", "failed", "blocked"],
)
async def test_simulate_runs_a_child_and_its_eval_is_how_that_ended(lab, given, status):
    add_rig(lab)
    record = await lab.run(simulating(), given)
    child = await lab.client.status(record.steps[0].child)

    assert path_of(record) == [("sim", 0, status.lower())]
    assert record.output == {
        "status": status,
        "outputs": child.output or {},
        "reason": child.envelope["reason"],
        "notes": [],
        "warnings": [],
        "result_references": child.envelope["result_references"],
    }
    assert (await lab.client.evidence(record.id)).run_id == child.id


async def test_a_request_that_would_be_refused_is_a_failed_attempt(lab):
    record = await lab.run(simulating(), request(COOLING, inputs={"duration_s": -1}))

    assert (record.error_kind, record.steps[0].child) == ("task", None)
    assert "duration_s" in record.error


async def test_a_childs_ask_shows_on_its_chain_and_a_cancel_reaches_the_child(lab):
    run = await lab.start(simulating(), request(COOLING, approval_requirements=["safety"]))
    ask = await lab.ask(run)

    assert ask.run_id != run
    assert (await lab.client.status(run)).status == "WAITING_APPROVAL"
    await lab.client.cancel(run)
    assert ((await lab.result(run)).status, (await lab.result(ask.run_id)).status) == ("CANCELLED", "CANCELLED")


async def test_a_child_that_is_cancelled_alone_lets_its_chain_go_on(lab):
    run = await lab.start(simulating(), request(COOLING, approval_requirements=["safety"]))
    await lab.client.cancel((await lab.ask(run)).run_id)

    assert path_of(await lab.result(run)) == [("sim", 0, "cancelled")]


async def test_a_model_calls_the_adapters_as_tools_under_the_policy(lab):
    add_rig(lab, "")
    lab.write("policy.json", gated(tools="simulation", tool="rig"))
    batch = calls({"step": 0.5}, {"mass_kg": -1}, tool="simulation.rig")
    batch["tool_calls"][1]["name"] = "simulation.aeronautics"
    lab.model.script(batch, {"content": "Done."})
    run = await lab.start(agent({"tools": ["simulation"]}))
    await lab.client.answer((await lab.ask(run)).id, "approve")
    record = await lab.result(run)

    assert reply_of(record) == "Done."
    offered = {tool["function"]["name"]: tool["function"] for tool in lab.model.requests[0].body["tools"]}
    assert len(offered) == 4
    assert "mass_kg" in offered["simulation__aeronautics"]["parameters"]["properties"]
    good, bad = (message["content"] for message in record.output["messages"][2:4])
    assert (json.loads(good)["status"], json.loads(good)["outputs"]) == ("COMPLETED", {"answer": 42.25})
    assert "mass_kg" in bad
    assert stages(lab) == [("run", 0.5), ("verify", 0.5), ("run", 0.5)]


async def test_a_stage_that_is_lost_five_times_asks_an_operator_who_cannot_invent_its_result(lab):
    add_rig(lab)
    run = await lab.start(request(inputs={"hold_at": 1}), "")
    for count in range(1, 6):
        os.kill((await lab.call(count))["pid"], signal.SIGKILL)
    ask = await lab.ask(run)

    assert (ask.kind, (await lab.client.answer(ask.id, "done")).state) == ("lost_worker", "refused")
    lab.write("go", "")
    await lab.client.answer(ask.id, "retry")
    assert (await lab.result(run)).status == "COMPLETED"
