"""A project stored by an earlier release opens with no loss, and its unfinished runs resume and repeat no call."""

import asyncio
import hashlib
import json
import re
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from upgrades.archive import unpack
from upgrades.scenarios import KEY, calls_made, reply_to, scenarios_of
from upgrades.version_1 import STAGES, kill_migration

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.temporal.client import TemporalTarget, connect
from chainwright.schemas import Budget, RefusedError
from chainwright.starter import Client
from chainwright.starter.embedded import EmbeddedServer
from support.command import Command
from support.model_server import ModelServer
from support.project import TEST_WAIT_SECONDS, until
from support.stored import set_modified, stored_files, write_stored

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.tar.xz"))
# These fields of an unfinished run change once it resumes.
CHANGING_FIELDS = (
    *("status", "ended_at", "task", "notice", "progress", "usage", "approvals"),
    *("output", "output_type", "reply", "prints", "envelope"),
)


class UpgradedProject:
    def __init__(self, sample, root, model):
        self.number = int(sample.name.partition(".")[0])
        self.scenarios = scenarios_of(self.number)
        self.root, self.model = root, model
        unpack(sample, root)
        (root / "upgraded").touch()
        settings = root / "chainwright.toml"
        settings.write_text(re.sub(r"http://127\.0\.0\.1:\d+", model.origin, settings.read_text()))
        # While a sample is made, its tools log which code runs them. Sample 2 looks up a private module for that.
        tools = root / "tools" / "shop.py"
        tools.write_text(re.sub(r".*code\.txt.*\n", "", tools.read_text("utf-8")), "utf-8")
        self.client, self.command = Client(root), Command(root)
        self.embedded = EmbeddedServer(Project(root), Settings())

    def shown(self, name):
        return json.loads((self.root / "shown" / f"{name}.json").read_bytes())

    @property
    def calls(self):
        return calls_made(self.root, self.model)

    async def result(self, run):
        async with asyncio.timeout(TEST_WAIT_SECONDS):
            return await self.client.result(run)

    async def output(self, run):
        record = await self.result(run)
        assert record.status == "COMPLETED", (run, record.error)
        return record.output["messages"][-1]["content"] if record.output_type == "chat_history" else record.output

    async def open_ask(self, run):
        async def opened():
            return next((ask for ask in (await self.client.status(run)).approvals if not ask.outcome), None)

        return await until(opened, f"the ask of {run}")


@asynccontextmanager
async def upgrading(sample, root):
    with ModelServer() as model:
        model.respond = reply_to
        project = UpgradedProject(sample, root, model)
        try:
            yield project
        finally:
            await asyncio.to_thread(project.embedded.stop, 1)


def losses(old, new, place=""):
    """Return the places where `new` no longer has what `old` had. An object may have gained keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}.{key} is gone" for key in old if key not in new]
        return gone + [loss for key in old if key in new for loss in losses(old[key], new[key], f"{place}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for n, pair in enumerate(zip(old, new, strict=True)) for loss in losses(*pair, f"{place}[{n}]")]
    return [] if old == new else [f"{place} was {old!r}, and is {new!r}"]


async def collect_garbage(project):
    """Run `gc` with every value made far older than any run, so that only the runs' references keep one."""
    await project.command("runs")
    store, name = project.root / ".chainwright" / "store", hashlib.sha256(b"stray").hexdigest()
    write_stored(store, stray := f"values/{name[:2]}/{name}", b"stray")
    set_modified(store, "values/*", 0)

    assert (await project.command("gc", "--older-than", "2000w", "--json")).json["runs"] == []
    assert stray not in stored_files(store)


async def check_records(project):
    for scenario in project.scenarios:
        old = project.shown(scenario.id)
        new = (await project.client.status(scenario.id)).model_dump(mode="json")
        if scenario.state == "COMPLETED" and scenario.output:
            assert await project.output(scenario.id) == scenario.output
        del old["url"]
        if scenario.id == "call" and project.number == 2:
            # The release left out the call that the waiting child workflow has made.
            old["usage"]["tool_calls"] += 1
        if scenario.state == "calling" or scenario.id == "queued_answer":
            old = {key: value for key, value in old.items() if key not in CHANGING_FIELDS}
            new["steps"] = new["steps"][: len(old["steps"])]
        assert losses(old, new, scenario.id) == []

    listed = {run["id"] for run in (await project.command("runs", "--limit", "100", "--json")).json}
    assert listed >= {scenario.id for scenario in project.scenarios}
    logged = {entry["id"]: entry for entry in (await project.command("logs", "--last", "100", "--json")).json}
    assert logged.keys() >= {each.id for each in project.scenarios if each.state.isupper()}
    assert logged["finished"]["result"] == project.shown("finished")["output"]
    waiting = [each.id for each in project.scenarios if each.answers and each.state != "calling"]
    asks = {ask["id"] for run in waiting for ask in project.shown(run)["approvals"] if not ask["outcome"]}
    assert len(asks) == len(waiting)
    assert {ask["id"] for ask in (await project.command("approvals", "--json")).json} >= asks


async def check_show(project):
    for scenario in project.scenarios:
        view, old = await project.client.show(scenario.id, limit=100), project.shown(scenario.id)["steps"]
        assert [(step.task, step.eval) for step in view.steps[: len(old)]] == [(s["task"], s["eval"]) for s in old]
    view = await project.client.show("finished")
    assert (view.input.data, view.steps[-1].output.data) == ("«finished»", project.shown("finished")["output"])
    shown = (await project.command("show", "chatted", "--step", "1")).out
    if project.number == 2:
        assert all(step.missing and not step.calls for step in view.steps)
        assert "an earlier release ran this step" in shown
    else:
        assert all(step.calls and not step.missing for step in view.steps)
        assert "«chatted»" in shown


async def check_evidence(project):
    evidence = (await project.command("report", "simulated", "--json")).json
    assert losses(project.shown("evidence"), evidence) == []
    await project.command("report", "simulated", "--output", "today.html")
    for exported in ("shown/evidence.json", "shown/report.html", "today.html"):
        await project.command("report", "--check", exported)


async def finish_runs(project):
    for scenario in project.scenarios:
        if scenario.state == "waiting":
            await project.client.send_event("paid", scenario.output, key=scenario.id)
        for answer in scenario.answers:
            receipt = await project.client.answer((await project.open_ask(scenario.id)).id, **answer)
            assert receipt.state == "applied", (scenario.id, receipt.message)
    expected = {each.id: each.output for each in project.scenarios if not each.state.isupper()}
    if project.number >= 3:
        del expected["undo"], expected["study"]
        assert (await project.result("undo")).status == "FAILED"
        assert (await project.output("study"))["evaluations"] == 6
    outputs = {run: await project.output(run) for run in expected}

    cooled = pytest.approx(project.shown("simulated")["output"])
    assert outputs.pop("simulation_child")["outputs"] == cooled
    del expected["simulation_child"]
    assert outputs == expected | {"simulation": cooled}
    assert project.calls == {each.id: sorted(each.later.split()) for each in project.scenarios if each.later}
    (quorum,) = (await project.client.status("half_quorum")).approvals
    assert [answer.by for answer in quorum.answers] == ["first", "operator"]
    assert (await project.client.status("model_call")).usage.repeated_calls == 1


async def retry_and_fork_ended_runs(project):
    client = project.client
    assert await project.output(await client.fork("finished", "last")) == "note(look(note(«finished»)))"
    assert project.calls["finished"] == ["note"]
    assert (await project.output(await client.fork("continued", "look"))).count("note") == 12
    assert project.calls["continued"] == ["look", "look"]
    assert await project.output(await client.start("chatted", "«more»", continues="chatted")) == "model(note(«more»))"
    assert await client.start("finished", "«finished»", id="finished") == "finished"
    assert await client.start("simulated", "", id="simulated") == "simulated"

    await client.retry("failed")
    assert await project.output("failed") == "note(flaky(note(«failed»)))"
    assert project.calls["failed"] == ["flaky", "note"]


async def check_budget_and_schedule(project):
    with pytest.raises(RefusedError, match="--max-tool-calls"):
        await project.client.retry("budget")
    await project.client.retry("budget", budget=Budget(tool_calls=3))
    assert await project.output("budget") == "note(look(note(«budget»)))"
    assert project.calls["budget"] == ["note"]

    assert losses(project.shown("schedules"), (await project.command("schedule", "list", "--json")).json) == []
    schedule = (await connect(TemporalTarget(project.embedded.status().endpoint.address))).get_schedule_handle(
        "scheduled"
    )
    await schedule.trigger()

    async def started():
        return (await schedule.describe()).info.recent_actions

    (action,) = await until(started, "the schedule's run")
    assert await project.output(action.action.workflow_id) == "note(«scheduled»)"


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("sample", "kills"),
    [
        *(pytest.param(file, (), id=file.name.partition(".")[0]) for file in SAMPLES),
        pytest.param(SAMPLES[0], STAGES, id="migration-killed-at-each-stage"),
    ],
)
async def test_a_stored_project_opens_whole_and_its_runs_finish(sample, kills, tmp_path, monkeypatch):
    for name, value in KEY.items():
        monkeypatch.setenv(name, value)
    async with upgrading(sample, tmp_path / "my project") as project:
        for stage in kills:
            kill_migration(project.root / ".chainwright" / "store", stage)
        await collect_garbage(project)
        await check_records(project)
        await check_show(project)
        await check_evidence(project)
        await finish_runs(project)
        await retry_and_fork_ended_runs(project)
        await check_budget_and_schedule(project)


def test_the_comparison_notices_each_kind_of_loss():
    old = {"a": 1, "b": [{"c": 2}], "d": [3], "e": 4}

    assert losses(old, old | {"b": [{"c": 2, "new": 0}], "new": 0}) == []
    assert losses(old, {"b": [{"c": 0}], "d": [], "e": 4}) == [
        ".a is gone",
        ".b[0].c was 2, and is 0",
        ".d was [3], and is []",
    ]
