import pytest

from support.command import Command
from support.studies import bowl_source, optimization

pytestmark = pytest.mark.long


async def test_a_chain_test_scripts_a_study_s_proposer_and_approvals_and_runs_nothing_physical(project):
    project.write("adapters/bowl.py", bowl_source())
    project.write("adapters/rig.py", bowl_source('domain, modes = "RIG", ("PHYSICAL", "SIMULATION")'))
    project.write("workflows/suggest.json", {"id": "suggest", "tasks": [{"id": "think", "llm": "{{.input}}"}]})
    request = optimization(proposer="suggest", max_evaluations=2, approve_every=1) | {"domain": "{{.input}}"}
    tasks = [{"id": "search", "simulate": request}, {"id": "pick", "set": "{{.search.best.inputs}}"}]
    project.write("workflows/design.json", {"id": "design", "tasks": tasks})
    script = {"replies": [{"content": '[{"x": 0, "y": 0}, {"x": 1, "y": -2}]'}], "verdicts": [{"action": "approve"}]}
    expect = {"output": {"x": 1, "y": -2}}
    cases = [{"name": domain, "input": domain, **script, "expect": expect} for domain in ("BOWL", "RIG")]
    project.write("tests/design.json", {"chain": "design", "tests": cases})

    simulated, physical = (await Command(project.root)("test", "--json", code=1)).json["tests"]

    assert simulated["differences"] == []
    assert "acts on the world, so no test runs it" in physical["differences"][0]["message"]
    assert len(project.calls) == 2 + 1
