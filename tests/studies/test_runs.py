"""Studies on the real workflow. Each test tags its inputs, since they share one project and one worker."""

import csv
import hashlib
import json
import math
from functools import partial

import pytest
import pytest_asyncio
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from chainwright.activities.simulation_task import study as study_step
from chainwright.runtime.temporal.client import summary_of
from chainwright.runtime.temporal.converter import DATA_CONVERTER
from chainwright.schemas import Budget
from chainwright.schemas.errors import RefusedError
from chainwright.schemas.simulation_contracts import AcceptedRequest
from chainwright.starter.cli.progress import ending
from chainwright.worker import WORKFLOWS
from support.api import serving
from support.builders import said
from support.command import Command
from support.model_server import ModelServer
from support.project import ProjectHarness, until
from support.simulations import ENVELOPE
from support.studies import bowl_source, optimization, runs_of, study, trials_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

ASKS_A_MODEL = {"id": "suggest", "tasks": [{"id": "think", "llm": "{{.input}}", "schema": {"type": "array"}}]}
NEVER_STOPS = {"id": "forever", "tasks": [{"id": "think", "llm": "More.", "next": "think"}]}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def project(temporal, shared_renderer, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, ModelServer() as model:
        patch.setenv("TEMPORAL_ADDRESS", temporal.address)
        root = tmp_path_factory.mktemp("studies") / "project"
        async with ProjectHarness(root, model, renderer=shared_renderer) as project:
            project.configure(history_events=60)
            project.write("adapters/bowl.py", bowl_source())
            project.write("adapters/rig.py", bowl_source('domain, modes = "RIG", ("PHYSICAL",)'))
            project.write("workflows/suggest.json", ASKS_A_MODEL)
            project.write("workflows/forever.json", NEVER_STOPS)
            await project.work()
            yield project


def proposing(project, propose):
    """Make the model answer with `propose(what it was told)`, and return the list of what it was told."""
    told = []

    def respond(request):
        told.append(json.JSONDecoder().raw_decode(said(request))[0])
        return {"content": json.dumps(propose(told[-1]))}

    project.model.respond = respond
    return told


async def replayed(project, run_id):
    """Return the run's histories, after replaying them in the sandbox, which refuses clocks and random numbers."""
    sandbox = SandboxedWorkflowRunner(
        restrictions=SandboxRestrictions.default.with_passthrough_modules("chainwright.schemas")
    )
    replayer = Replayer(workflows=WORKFLOWS, workflow_runner=sandbox, data_converter=DATA_CONVERTER)
    for history in (histories := await project.histories(run_id)):
        await replayer.replay_workflow(history)
    return histories


async def answer(project, run_id, action="approve", after=None):
    ask = await project.ask(run_id, after)
    await project.client.answer(ask.id, action, by="ana")
    return ask


async def test_an_optimization_reports_a_verified_feasible_trial_that_a_new_process_reproduced(project):
    record = await project.run(optimization({"tag": "plain"}, require={"reach": {"max": 0.5}}, parallel=1), "")

    trials, best = await trials_of(project, record.id), record.output["best"]
    assert (record.status, record.output["evaluations"], len(trials)) == ("COMPLETED", 40, 40)
    assert 0.25 <= best["outputs"]["cost"] < 0.26
    assert best["outputs"]["pair"] == [1, 2]
    errors = {trial.error.rpartition(": ")[2] for trial in trials if trial.outputs is None}
    assert errors == {"off the table", "within range"}
    *computed, reproduced = runs_of(project, "plain")
    assert len(computed) == 40 + sum("off the table" in trial.error for trial in trials)
    assert len({call["pid"] for call in computed}) == 1
    assert (reproduced["pid"] != computed[0]["pid"], reproduced["at"]) == (True, list(best["inputs"].values()))
    assert (await project.client.evidence(record.id)).results[0].level == "REPRODUCED_NUMERICAL_RESULT"
    assert (record.envelope["inputs"], list(ENVELOPE.iter_errors(record.envelope))) == ({"tag": "plain"}, [])


async def test_a_study_without_a_feasible_trial_fails_with_the_nearest_miss_until_a_retry_finds_one(project):
    request = optimization({"tag": "miss"}, require={"cost": {"max": 0.001}}, max_evaluations=4)
    missed = await project.run(request, "")
    first = await trials_of(project, missed.id)

    assert (missed.status, missed.error_kind, [*missed.output]) == ("FAILED", "unreachable", ["nearest", "evaluations"])
    assert ending(missed).endswith(f"its evidence: chainwright report {missed.id}")
    for count in (None, 4, 10_001):
        with pytest.raises(RefusedError, match="--max-evaluations"):
            await project.client.retry(missed.id, max_evaluations=count)
    await project.client.retry(missed.id, max_evaluations=40)
    found = await project.result(missed.id)

    assert (found.status, found.envelope["constraints"]["max_evaluations"]) == ("COMPLETED", 40)
    assert (await trials_of(project, found.id))[:4] == first
    assert all(
        sum(call["at"] == [*each.inputs.values()] for call in runs_of(project, "miss")) == 1
        for each in first
        if each.outputs
    )


@pytest.mark.long
async def test_an_adapter_that_remembers_earlier_trials_is_found_out(project):
    record = await project.run(optimization({"remembers": True}, max_evaluations=12, parallel=1), "")

    assert (record.error_kind, "could not be reproduced" in record.error) == ("verification", True)


@pytest.mark.long
async def test_a_trial_that_runs_out_of_time_is_on_record_and_the_others_go_on(project):
    vary = {"seconds": {"choices": [0, 60, 0.001]}}
    request = optimization({"x": 1}, vary=vary) | {"resource_budget": {"max_runtime_ms": 3000}}

    record = await project.run(request, "")

    assert record.status == "COMPLETED"
    assert [trial.error for trial in await trials_of(project, record.id)] == [
        "",
        "max_runtime_ms (3,000) was used up",
        "",
    ]


@pytest.mark.long
async def test_a_calibration_matches_a_series_to_a_file_and_keeps_the_file_s_digest(project):
    rows = "".join(f"{step * 0.7:.1f},{80 * math.exp(-0.21 * step) + (-1) ** step / 100:.4f}\n" for step in range(14))
    file = project.write("log.csv", f"time (s),temperature (C)\n{rows}")

    record = await project.run(study("CALIBRATION", fit={"x": [0.01, 1]}, match="decay"), "", measurements=file)

    assert record.output["estimates"]["x"]["value"] == pytest.approx(0.3, rel=1e-3)
    reader = project.client._reader
    order = summary_of(await reader.describe(record.id)).simulation.order
    data_file = (await reader.values.load_record(AcceptedRequest, order)).data_file
    assert (data_file.name, data_file.digest) == ("log.csv", hashlib.sha256(file.read_bytes()).hexdigest())


@pytest.mark.long
async def test_each_built_in_adapter_works_as_it_is(project):
    readings = [[time, 20 + 80 * math.exp(-0.05 * time) + (-1) ** time / 100] for time in range(0, 100, 7)]
    cooling = {"fit": {"cooling_rate_per_s": [0.01, 0.2]}, "match": "reference", "measurements": readings}
    lengths = {"link_lengths_m[0]": {"normal": [0.5, 0.01]}}
    wing = {"vary": {"wing_area_m2": [14, 40]}, "minimize": "drag_n", "require": {"stall_speed_m_s": {"max": 25}}}
    hottest = {"vary": {"duration_s": [20, 50]}, "maximize": "final_temperature_c", "max_evaluations": 15}

    fitted = await project.run(study("CALIBRATION", domain="SCIENTIFIC_DISCOVERY", **cooling), "")
    hot = await project.run(study("OPTIMIZATION", domain="SCIENTIFIC_DISCOVERY", **hottest), "")
    arm = await project.run(study("UNCERTAINTY", domain="ROBOTICS", distributions=lengths, samples=4), "")
    sized = await project.run(study("OPTIMIZATION", domain="AERONAUTICS", **wing, max_evaluations=20), "")

    assert fitted.output["estimates"]["cooling_rate_per_s"]["value"] == pytest.approx(0.05, rel=1e-3)
    # The default step would give 27.2 °C, so each trial has to choose its own.
    assert hot.output["best"]["outputs"]["final_temperature_c"] == pytest.approx(20 + 80 * math.exp(-1.4), abs=0.01)
    assert arm.output["outputs"]["joint_angles_rad[0]"]["std"] > 0
    assert 24.9 < sized.output["best"]["outputs"]["stall_speed_m_s"] <= 25
    assert {each.status for each in (fitted, hot, arm, sized)} == {"COMPLETED"}


async def test_a_single_run_has_to_meet_its_requirements(project):
    def single(most):
        return study("SIMULATION", domain="AERONAUTICS", require={"stall_speed_m_s": {"max": most}})

    met, unmet = await project.run(single(30), ""), await project.run(single(25), "")

    assert (met.status, unmet.status, unmet.output) == ("COMPLETED", "FAILED", met.output)
    assert "above the required maximum of 25" in unmet.error


@pytest.mark.long
async def test_a_person_is_asked_after_each_few_trials_and_a_rejection_keeps_the_findings(project):
    request = study(
        "UNCERTAINTY", {"tag": "asked"}, distributions={"x": {"uniform": [0, 2]}}, samples=9, approve_every=3
    )
    run = await project.start(request, "")
    first = await project.ask(run)
    waiting = await project.client.status(run)

    assert len(runs_of(project, "asked")) == 3
    assert waiting.progress.startswith("3 of 9 trials. The mean")
    assert waiting.progress in first.question
    assert waiting.output["outputs"]["reach"]["mean"] > 0
    await answer(project, run)
    second = await answer(project, run, "reject", first)
    blocked = await project.result(run)

    assert (blocked.status, len(runs_of(project, "asked")), [*blocked.output]) == ("BLOCKED", 6, ["outputs"])
    assert "was rejected by ana; 6 of 9 trials" in blocked.error
    await project.client.retry(run)
    await answer(project, run, after=second)
    record = await project.result(run)

    assert (record.status, len(runs_of(project, "asked"))) == ("COMPLETED", 9 + 1)
    assert [ask.outcome for ask in record.approvals] == ["approved", "rejected", "approved"]


@pytest.mark.long
async def test_an_adapter_that_acts_on_the_world_is_approved_for_each_trial_and_never_repeats_one(project):
    vary = {"x": {"choices": [0, 5, 1]}}
    run = await project.start(
        optimization({"tag": "rig"}, vary=vary, parallel=3)
        | {"domain": "RIG", "execution_policy": {"mode": "PHYSICAL"}},
        "",
    )
    first = await project.ask(run)

    assert (first.arguments, runs_of(project, "rig")) == ({"tag": "rig", "x": 0}, [])
    await answer(project, run)
    second = await answer(project, run, after=first)
    assert (await project.result(run)).error_kind == "outcome_unknown"
    await project.client.retry(run)
    await answer(project, run, after=second)

    assert (await project.result(run)).output["best"]["inputs"] == {"x": 1}
    assert [call["at"][0] for call in runs_of(project, "rig")] == [0, 5, 1]


@pytest.mark.long
async def test_a_cancel_keeps_the_finished_trials_and_a_retry_goes_on_from_them(project):
    vary = {"x": [-3, 3], "y": [-3, 3]}
    run = await project.start(
        optimization({"tag": "held", "hold_after": 5}, vary=vary, parallel=1, max_evaluations=12), ""
    )
    await until(lambda: len(runs_of(project, "held")) == 6)
    await project.client.cancel(run)
    cancelled = await project.result(run)

    assert (cancelled.status, cancelled.output["evaluations"]) == ("CANCELLED", 5)
    assert "5 of 12 trials. The best of 5" in cancelled.envelope["reason"]
    assert cancelled.envelope["reason"] in (await Command(project.root)("status", run)).out
    await replayed(project, run)
    project.write("go-held", "")
    await project.client.retry(run)
    record = await project.result(run)

    assert (record.status, record.usage.repeated_calls, len(runs_of(project, "held"))) == ("COMPLETED", 1, 12 + 1 + 1)


@pytest.mark.long
async def test_a_study_stops_when_its_adapter_is_edited_and_goes_on_once_that_is_undone(project):
    source = bowl_source('domain = "EDITED"')
    project.write("adapters/edited.py", source)
    run = await project.start(optimization(approve_every=3, max_evaluations=6) | {"domain": "EDITED"}, "")
    await project.ask(run)
    project.write("adapters/edited.py", source.replace("x - 1", "x - 2"))
    await answer(project, run)

    assert "has changed since the study began" in (await project.result(run)).error
    project.write("adapters/edited.py", source)
    await project.client.retry(run)
    assert (await project.result(run)).status == "COMPLETED"

    project.write("adapters/edited.py", source.replace("x - 1", "x - 2"))
    with pytest.raises(RefusedError, match="has changed since the study began"):
        await project.client.retry(run, max_evaluations=9)
    assert (await project.result(run)).status == "COMPLETED"


@pytest.mark.long
async def test_a_long_study_continues_as_new_and_gives_the_same_trials_whatever_runs_at_once(project, monkeypatch):
    whole = await project.run(optimization(max_evaluations=16, parallel=3), "")
    monkeypatch.setattr(study_step, "STEP_SECONDS", 0)
    monkeypatch.setattr(study_step, "_WORK_PER_RESUME", 0)

    record = await project.run(optimization(max_evaluations=16, parallel=1), "")

    assert (record.output, len(record.steps)) == (whole.output, 16 + 1)
    one, other = [[(t.inputs, t.outputs) for t in await trials_of(project, each.id)] for each in (whole, record)]
    assert one == other
    assert len(await replayed(project, record.id)) > 1


@pytest.mark.long
async def test_a_proposer_that_lies_and_repeats_itself_cannot_change_the_winner(project):
    honest = [{"x": 0, "y": 0}, {"x": 1, "y": -1}, {"x": 1, "y": 5}]
    lies = [{"x": 1, "y": -2, "cost": -9}, {"best": {"x": 1, "y": -2}}, {"x": 50, "y": 0}]
    told = proposing(project, lambda _: [*honest, *lies])

    record = await project.run(optimization({"tag": "lies"}, proposer="suggest"), "")

    assert (record.output["best"]["inputs"], record.output["evaluations"]) == ({"x": 1, "y": -1}, 3)
    assert (len(told), record.usage.model_calls, len(runs_of(project, "lies"))) == (4, 4, 3 + 1)
    assert told[0].keys() >= {"objective", "vary", "require", "trials"}
    assert [each.get("outputs", {}).get("cost") for each in told[1]["trials"]] == [5, 1, None]
    assert [each["why"] for each in told[2]["refused"]][::5] == [
        "it is the same as trial 1",
        "x must be a number from -5 to 5",
    ]


@pytest.mark.long
async def test_a_proposer_that_always_has_more_cannot_pass_the_bound_or_its_budget(project):
    told = proposing(project, lambda given: [{"x": len(given["trials"]) / 10, "y": y} for y in (0, 1, 2)])
    request = optimization({"tag": "more"}, proposer="suggest", max_evaluations=7)

    stopped = await project.run(request, "", budget=Budget(model_calls=2))

    assert (stopped.error_kind, stopped.output["evaluations"], len(told)) == ("budget", 6, 2)
    with pytest.raises(RefusedError, match="give a higher --max-model-calls"):
        await project.client.retry(stopped.id)
    await project.client.retry(stopped.id, budget=Budget(model_calls=50))
    record = await project.result(stopped.id)

    assert (record.output["evaluations"], record.usage.model_calls, len(runs_of(project, "more"))) == (7, 3, 7 + 1)


@pytest.mark.long
async def test_a_proposer_that_never_returns_is_stopped_by_the_default_budget(project, monkeypatch):
    monkeypatch.setattr("chainwright.schemas.limits.UNBOUNDED_MODEL_CALLS", 3)
    project.model.respond = lambda _: {"content": "And another thing."}

    record = await project.run(optimization(proposer="forever"), "")

    assert (record.status, record.usage.model_calls, record.output) == ("FAILED", 3, None)
    assert "the proposer has reached its budget of 3 model calls" in record.error


@pytest.mark.long
async def test_a_chain_runs_a_study_counts_its_proposer_s_calls_and_keeps_its_trials_over_a_retry(project):
    proposing(project, lambda given: [{"x": len(given["trials"]), "y": -2}])
    request = optimization({"tag": "chained"}, proposer="suggest", max_evaluations=2, approve_every=1)
    tasks = [{"id": "search", "simulate": request}, {"id": "pick", "set": "{{.search.best.inputs}}"}]
    run = await project.start({"id": "design", "tasks": tasks}, "")
    first = await answer(project, run, "reject")

    assert "was rejected by ana" in (await project.result(run)).error
    with pytest.raises(RefusedError, match="retry its parent"):
        await project.client.retry(first.run_id)
    await project.client.retry(run)
    await answer(project, run, after=first)
    record = await project.result(run)

    assert (record.output, record.usage.model_calls) == ({"x": 1, "y": -2}, 4)
    assert len(runs_of(project, "chained")) == 2 + 1


@pytest.mark.long
async def test_a_study_is_submitted_and_read_over_http(project):
    async with serving(project) as api:
        refused = await api.post("/tasks", optimization(minimize="costs"), None, 422)
        started = await api.post("/tasks", optimization(max_evaluations=5), None, 201)
        record = await api.get(f"/runs/{started['id']}?wait=60")
        *_, last = (await api.get(f"/runs/{started['id']}/steps"))["steps"]
        page = await api.http.get(f"/inbox/runs/{started['id']}/steps/{last['number']}")

    assert (last["task"], last["eval"], "reproduced" in page.text) == ("reproduction", "reproduced", True)
    assert 'did you mean "cost"?' in refused
    assert (record["status"], record["output"]["evaluations"]) == ("COMPLETED", 5)


@pytest.mark.long
async def test_a_sweep_enforces_requirements_and_gives_each_study_s_whole_output(project):
    project.write("single.json", study("SIMULATION", require={"reach": {"max": 1}}))
    project.write("search.json", optimization(vary={"y": {"choices": [0, -2]}}))
    sweep = partial(Command(project.root), "run", "--batch", "--csv", stdin=b"x\n1\n2\n")

    single = csv.DictReader((await sweep("single.json", code=1)).out.splitlines())
    searched = csv.DictReader((await sweep("search.json")).out.splitlines())

    assert [row["status"] for row in single] == ["COMPLETED", "FAILED"]
    assert [json.loads(row["output"])["best"]["outputs"]["cost"] for row in searched] == [0, 1]


@pytest.mark.long
async def test_a_chain_s_timeout_bounds_the_whole_of_its_study(project):
    task = {"id": "search", "simulate": optimization({"seconds": 0.05}, max_evaluations=10_000), "timeout": "1s"}

    record = await project.run({"id": "hurried", "tasks": [task]}, "")

    assert "the task's timeout left the study only" in record.error
