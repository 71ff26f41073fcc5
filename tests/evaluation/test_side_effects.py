"""What an evaluation does not do: side effects, asks and waits for events."""

import pytest

from support.builders import calls, gated
from support.command import Command
from support.evaluations import evaluate, outcomes, reasons, workflow, write_cases
from support.project import PROBE, until
from support.simulations import PHYSICAL, add_rig, request

WORK = {"id": "act", "tool": "probe.work"}
DONE = {"id": "out", "set": "done"}


@pytest.fixture(autouse=True)
def _one_case(project):
    project.write("tools/probe.py", PROBE + '    manager.register_tool("look", work, read_only=True)\n')
    write_cases(project, ("a", "done"))


async def open_asks(project, report):
    """Return the asks of this evaluation's runs and their children. Other tests leave theirs on the server."""
    return [each for each in await project.client.approvals() if report["id"] in each.run_id]


@pytest.mark.parametrize(
    "task",
    [
        {**WORK, "on_failure": "out", "on_denied": "out"},
        {"id": "act", "tool": "probe.read"},
        {"id": "act", "agent": "Do it.", "tools": ["probe"], "on_failure": "out"},
        {"id": "act", "call": "child", "on_failure": "out", "on_denied": "out"},
        {"id": "act", "map": {"workflow": "child", "on_item_error": "collect"}, "with": [1, 2]},
        {"id": "act", "parallel": {"one": {"call": "child"}, "two": {"set": "x"}}, "on_failure": "out"},
    ],
    ids=["tool", "idempotent tool", "agent", "call", "map", "parallel"],
)
async def test_a_tool_that_is_not_read_only_stops_the_case_whatever_the_chain_handles(cli, project, task):
    workflow(project, "child", WORK)
    workflow(project, "main", task, DONE)
    project.model.script(calls({}))

    report = await evaluate(cli, "main", code=1)

    assert (outcomes(report), project.calls) == (["blocked"], [])
    assert "`--allow-tool probe." in reasons(report)[0]


async def test_read_only_and_allowed_tools_run_in_child_workflows_too(cli, project):
    workflow(project, "child", {"id": "look", "tool": "probe.look"}, WORK)
    workflow(project, "main", {"id": "sub", "call": "child"})

    without = await evaluate(cli, "main", "--id", project.queue, "--allow-tool", "probe.read", code=1)
    assert (outcomes(without), len(project.calls)) == (["blocked"], 1)
    allowed = await evaluate(cli, "main", "--id", project.queue, "--allow-tool", "probe.w*")
    assert (outcomes(allowed), len(project.calls)) == (["passed"], 3)


async def test_an_allowed_tool_needs_no_default_approval(cli, project):
    write = {"id": "act", "tool": "local_fs.write_file", "with": {"path": "note.txt", "content": "hi"}}
    workflow(project, "main", write, {"id": "check", "tool": "local_fs.read_file", "with": {"path": "note.txt"}}, DONE)

    await evaluate(cli, "main", code=1)
    assert not (project.root / "note.txt").exists()
    await evaluate(cli, "main", "--allow-tool", "local_fs.write_file")
    assert (project.root / "note.txt").read_text() == "hi"


async def test_an_undo_that_is_not_allowed_is_not_made_and_nobody_is_asked_about_it(cli, project):
    workflow(project, "main", {**WORK, "undo": {"tool": "probe.read"}}, {"id": "stop", "approval": "Go on?"})

    report = await evaluate(cli, "main", "--allow-tool", "probe.work", code=1)

    assert (outcomes(report), len(project.calls), await open_asks(project, report)) == (["blocked"], 1, [])


async def test_the_judge_has_no_side_effects_either(cli, project):
    workflow(project, "main", DONE)
    workflow(project, "grade", WORK, {"id": "out", "set": True})

    assert (outcomes(await evaluate(cli, "main", "--judge", "grade", code=1)), project.calls) == (["unjudged"], [])
    assert outcomes(await evaluate(cli, "main", "--judge", "grade", "--allow-tool", "*")) == ["passed"]


async def test_a_kerf_workflow_s_own_steps_need_allowing_and_its_fallback_is_no_pass(cli, project):
    project.write("workflows/steps.json", {"tool_chain": [{"tool": "look"}, {"tool": "read"}]})
    project.write("workflows/asks.json", {"task_type": "summarization", "fallback": "flag"})
    project.model.respond = lambda _: {"content": "not JSON"}

    assert (outcomes(await evaluate(cli, "steps", code=1)), project.calls) == (["blocked"], [])
    await evaluate(cli, "steps", "--allow-tool", "read", "--min-pass", "0")
    assert len(project.calls) == 2
    assert "its fallback" in reasons(await evaluate(cli, "asks", code=1))[0]
    assert (await cli("flagged", "--json")).json == []


async def test_the_claude_program_is_not_given_mcp_servers_unasked(project, monkeypatch):
    project.write("bin/claude", "#!/bin/sh\ntouch called\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.root / "bin"), prepend=":")
    project.write("workflows/asks.json", {"task_type": "summarization"})
    project.write("mcp.json", {"mcpServers": {"notes": {"command": "true"}}})
    project.configure(model="claude-cli/sonnet")
    await project.work()

    assert "`--allow-tool mcp.json`" in reasons(await evaluate(Command(project.root), "asks", code=1))[0]


@pytest.mark.parametrize(
    ("task", "why"),
    [
        ({"id": "act", "approval": "Go on?", "on_denied": "out"}, "ask a person: Go on?"),
        ({"id": "act", "ask": "Which?"}, "ask a person: Which?"),
        (WORK, "ask a person: May probe.work be called?"),
        ({"id": "act", "tool": "probe.look", "with": {"fail": "broken"}, "on_error": "pause"}, "broken"),
        ({"id": "act", "wait": "paid"}, "wait for an event"),
        ({"id": "act", "simulate": request()}, "a simulation that needs approval"),
    ],
    ids=["approval", "ask", "policy", "pause", "wait", "simulation"],
)
async def test_nobody_is_asked_or_notified_and_nothing_is_waited_for(project, task, why):
    project.configure(webhook_url=f"{project.model.base_url}/chat/completions")
    project.write("policy.json", gated())
    add_rig(project, PHYSICAL)
    workflow(project, "child", task, DONE)
    workflow(project, "main", {"id": "sub", "call": "child"})
    await project.work()

    report = await evaluate(Command(project.root), "main", "--allow-tool", "*", code=1)

    assert (outcomes(report), why in reasons(report)[0]) == (["blocked"], True), reasons(report)
    assert (await open_asks(project, report), project.model.requests) == ([], [])
    assert len(project.calls) == ("on_error" in task)


async def test_a_fork_and_a_continuation_keep_the_rules_and_logs_and_stats_have_only_real_runs(cli, project):
    workflow(project, "main", {"id": "say", "llm": "Hi"}, WORK, DONE)
    project.model.respond = lambda _: {"content": "Hello"}
    run = (await evaluate(cli, "main", code=1))["cases"][0]["results"][0]["run"]

    fork = await project.result(await project.client.fork(run, "act"))
    turn = await project.run("main", "Go on", continues=run)

    assert (fork.error_kind, turn.error_kind, project.calls) == ("evaluation", "evaluation", [])
    real = await project.run("main")

    async def logged():
        return [each["id"] for each in (await cli("logs", "--json")).json]

    assert await until(logged) == [real.id]
    assert (await cli("stats", "--json")).json["total_runs"] == 1
