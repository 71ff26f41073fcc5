"""The discovery loop, and simulation tasks inside chains."""

import asyncio
import json
import math
import os
import random
import signal

import pytest

from support.builders import agent, calls, chain, gated, path_of, reply_of, task, when
from support.project import is_running, kill, until
from support.simulations import COOLING, add_rig, request, stages

LOOP = "ADAPTIVE_DISCOVERY_LOOP"
ROUND = ["run_experiment", "verify_result", "reproduce_result", "give_feedback"]


def activities(history):
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events)
    return [name for name in names if name]


async def test_the_defaults_reach_a_millionth_of_a_degree_in_four_activities_a_round(project):
    constraints = {"endpoint_error_tolerance_c": 1e-6, "max_iterations": 6}
    record = await project.run(request(COOLING, task_type=LOOP, constraints=constraints), "")
    results = (await project.client.evidence(record.id)).results

    assert record.status == "COMPLETED"
    assert abs(record.output["final_temperature_c"] - (20 + 80 * math.exp(-7))) <= 1e-6
    assert (results[0].inputs["method"], results[0].inputs["time_step_s"]) == ("euler", 10)
    assert 1 < len(results) <= 6
    assert all(result.feedback.why for result in results)
    assert activities((await project.histories(record.id))[0]) == ROUND * len(results)


async def test_no_task_completes_with_a_true_error_above_its_tolerance(project):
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
    await project.work()
    records = await asyncio.gather(*(project.run(case, "") for case in cases))

    assert {record.status for record in records} == {"COMPLETED", "FAILED"}
    for case, record in zip(cases, records, strict=True):
        given = case["inputs"]
        gap = given["initial_temperature_c"] - given["ambient_temperature_c"]
        exact = given["ambient_temperature_c"] + gap * math.exp(-given["cooling_rate_per_s"] * given["duration_s"])
        if record.status == "COMPLETED":
            assert (
                abs(record.output["final_temperature_c"] - exact) <= case["constraints"]["endpoint_error_tolerance_c"]
            )


async def test_an_unstable_round_is_a_finding_that_feedback_reacts_to(project):
    record = await project.run(request(COOLING, task_type=LOOP), {"time_step_s": 50})
    first, *_ = (await project.client.evidence(record.id)).results

    assert (record.status, first.verification.unstable, first.level) == ("COMPLETED", True, None)


async def test_a_loop_that_runs_out_of_rounds_fails_and_reports_its_best(project):
    add_rig(project)
    record = await project.run(request(task_type="REFINE", constraints={"max_iterations": 2}), "")
    evidence = await project.client.evidence(record.id)

    assert (record.status, record.error_kind, record.output) == ("FAILED", "unreachable", {"answer": 42.05})
    assert evidence.reported == evidence.results[1].id
    assert "0.1 in round 2" in record.error


async def test_a_worker_killed_in_round_three_repeats_neither_rounds_one_and_two_nor_spends_an_attempt(project):
    add_rig(project)
    worker = await project.spawn()
    budget = {"max_attempts": 1, "max_runtime_ms": 2500}
    run = await project.start(request(task_type="REFINE", inputs={"hold_at": 0.01}, resource_budget=budget), "")
    held = await project.call(9)

    kill(worker)
    await until(lambda: not is_running(held["pid"]), "the adapter to die with its worker")
    project.write("go", "")
    await project.work()
    record = await project.result(run)

    whole = [(stage, step) for step in (1, 0.1) for stage in ("run", "verify", "run", "feedback")]
    assert stages(project) == [*whole, ("run", 0.01), ("run", 0.01), ("verify", 0.01), ("run", 0.01)]
    assert (record.status, record.usage.repeated_calls) == ("COMPLETED", 1)


def simulating(**fields):
    branches = [when("equals", status, "end") for status in ("completed", "failed", "blocked", "cancelled")]
    return chain(task("sim", "simulate", branches=branches, **fields))


@pytest.mark.parametrize(
    ("given", "status"),
    [(request(), "COMPLETED"), (request(inputs={"fault": "wrong"}), "FAILED"), (request("NOWHERE"), "BLOCKED")],
    ids=["completed", "failed", "blocked"],
)
async def test_simulate_runs_a_child_and_its_eval_is_how_that_ended(project, given, status):
    add_rig(project)
    record = await project.run(simulating(), given)
    child = await project.client.status(record.steps[0].child)

    assert path_of(record) == [("sim", 0, status.lower())]
    assert record.output == {
        "status": status,
        "outputs": child.output or {},
        "reason": child.envelope["reason"],
        "notes": [],
        "warnings": [],
        "result_references": child.envelope["result_references"],
    }
    assert (await project.client.evidence(record.id)).run_id == child.id


async def test_a_request_that_would_be_refused_is_a_failed_attempt(project):
    record = await project.run(simulating(), request(COOLING, inputs={"duration_s": -1}))

    assert (record.error_kind, record.steps[0].child) == ("task", None)
    assert "duration_s" in record.error


async def test_a_childs_ask_shows_on_its_chain_and_a_cancel_reaches_the_child(project):
    run = await project.start(simulating(), request(COOLING, approval_requirements=["safety"]))
    ask = await project.ask(run)

    assert ask.run_id != run
    assert (await project.client.status(run)).status == "WAITING_APPROVAL"
    await project.client.cancel(run)
    assert ((await project.result(run)).status, (await project.result(ask.run_id)).status) == ("CANCELLED", "CANCELLED")


async def test_a_child_that_is_cancelled_alone_lets_its_chain_go_on(project):
    run = await project.start(simulating(), request(COOLING, approval_requirements=["safety"]))
    await project.client.cancel((await project.ask(run)).run_id)

    assert path_of(await project.result(run)) == [("sim", 0, "cancelled")]


async def test_a_model_calls_the_adapters_as_tools_under_the_policy(project):
    add_rig(project, "")
    project.write("policy.json", gated(tools="simulation", tool="rig"))
    batch = calls({"step": 0.5}, {"mass_kg": -1}, tool="simulation.rig")
    batch["tool_calls"][1]["name"] = "simulation.aeronautics"
    project.model.script(batch, {"content": "Done."})
    run = await project.start(agent({"tools": ["simulation"]}))
    await project.client.answer((await project.ask(run)).id, "approve")
    record = await project.result(run)

    assert reply_of(record) == "Done."
    offered = {tool["function"]["name"]: tool["function"] for tool in project.model.requests[0].body["tools"]}
    assert len(offered) == 4
    assert "mass_kg" in offered["simulation__aeronautics"]["parameters"]["properties"]
    good, bad = (message["content"] for message in record.output["messages"][2:4])
    assert (json.loads(good)["status"], json.loads(good)["outputs"]) == ("COMPLETED", {"answer": 42.25})
    assert "mass_kg" in bad
    assert stages(project) == [("run", 0.5), ("verify", 0.5), ("run", 0.5)]


async def test_a_stage_that_is_lost_five_times_asks_an_operator_who_cannot_invent_its_result(project):
    add_rig(project)
    run = await project.start(request(inputs={"hold_at": 1}), "")
    for count in range(1, 6):
        os.kill((await project.call(count))["pid"], signal.SIGKILL)
    ask = await project.ask(run)

    assert (ask.kind, (await project.client.answer(ask.id, "done")).state) == ("lost_worker", "refused")
    project.write("go", "")
    await project.client.answer(ask.id, "retry")
    assert (await project.result(run)).status == "COMPLETED"
