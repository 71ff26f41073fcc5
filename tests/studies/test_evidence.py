"""The evidence of real runs: every simulation below a chain, and every row of a sweep."""

from contextlib import aclosing

import pytest

from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
from chainwright.schemas import limits
from chainwright.schemas.errors import RefusedError, RunNotFoundError
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export, ParsedPage
from support.command import Command
from support.evidence import render
from support.project import until
from support.studies import bowl_source, optimization

pytestmark = pytest.mark.long

FLIGHT = {"objective": "Fly", "domain": "AERONAUTICS"}


async def checked_text(project, evidence):
    page = ParsedPage(render(evidence))
    async with aclosing(AdapterRegistry(Project(project.root))) as adapters:
        outcomes = await check_export(Export(evidence, page), adapters)
    assert [outcome for outcome in outcomes if not outcome.holds] == []
    return " ".join(page.words)


async def test_a_chains_report_has_its_study_the_simulations_of_its_children_and_their_approvals(project, monkeypatch):
    project.write("adapters/bowl.py", bowl_source())
    fly = {"id": "fly", "tasks": [{"id": "fly", "simulate": FLIGHT | {"inputs": {"mass_kg": "{{.input}}"}}}]}
    project.write("workflows/fly.json", fly)
    project.write("workflows/sign.json", {"id": "sign", "tasks": [{"id": "sign", "approval": {"question": "Build?"}}]})
    tasks = [
        {"id": "search", "simulate": optimization(max_evaluations=6)},
        {"id": "masses", "set": [900, 1000, 1100, 1200]},
        {"id": "flights", "map": "fly"},
        {"id": "signed", "call": "sign"},
    ]
    await project.work()
    await project.client.start({"id": "design", "tasks": tasks}, "", id="design")
    await project.client.answer((await project.ask("design")).id, "approve", by="ana")
    assert (await project.client.result("design")).status == "COMPLETED"

    evidence = await project.client.evidence("design")
    study, *flights = evidence.tasks
    assert len(study.study.trials) == 6
    assert sorted(each.envelope["inputs"]["mass_kg"] for each in flights) == [900, 1000, 1100, 1200]
    assert {tuple(chain.chain for chain in each.chains) for each in flights} == {("design", "fly")}
    text = await checked_text(project, evidence)
    expected = ("The best of 6 trials", "4 COMPLETED", "drag_n against mass_kg", "Build? approve by ana")
    assert [each for each in (*expected, study.adapter.source_digest) if each not in text] == []
    monkeypatch.setattr(limits, "REPORTED_TASKS", 4)
    with pytest.raises(RefusedError, match="more than 4 simulations"):
        await project.client.evidence("design")


async def test_a_sweeps_report_has_the_latest_run_of_each_row(project):
    project.write("flight.json", FLIGHT)
    project.write("rows.csv", "wing_area_m2\n20\n3\n12\n")
    await project.work()
    for _ in range(2):
        await Command(project.root)(
            "run", "flight.json", "--batch", "--id", "wings", "--input-file", "rows.csv", code=1
        )

    async def with_the_second_try():
        evidence = await project.client.evidence("wings")
        return ".try" in evidence.run_id and evidence

    evidence = await until(with_the_second_try)
    assert (evidence.sweep, len(evidence.tasks)) == ("wings", 3)
    text = await checked_text(project, evidence)
    assert "1 FAILED, 2 COMPLETED" in text
    assert "Row 1 is FAILED: round 1 failed verification: above the stall" in text
    with pytest.raises(RunNotFoundError):
        await project.client.evidence("wing")
