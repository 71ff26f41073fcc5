"""Real runs, written down as tests, which then pass."""

import pytest

from chainwright.compiler.documents import read_document
from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.temporal import Target
from chainwright.schemas import Budget, RefusedError
from chainwright.starter.testing.judging import judge
from chainwright.starter.testing.recording import record_test
from chainwright.starter.testing.runner import load
from chainwright.starter.testing.stage import open_stage
from support.command import Command
from support.lab import agent, calls, chain, chat, gated, probe, task, when
from support.trees import call, costing, down, each, said

AWKWARD = " yes\r\n\ttab \x1b \u2028 é 😀\n"


async def recorded(lab, run_id):
    """The test, once it has passed with no further call of the real model or tools."""
    project = Project(lab.root)
    settings, made = load_settings(project), (len(lab.model.requests), len(lab.calls))
    file = await record_test(project, settings, run_id, None)
    (loaded,) = load(project, settings, [file])
    async with open_stage(project, settings, target=Target.configured()) as stage:
        assert judge(await stage.perform(loaded.prepared, loaded.suite.tests[0])) == [], file.read_text()
    assert (len(lab.model.requests), len(lab.calls)) == made
    return read_document(file).data["tests"][0]


async def test_an_agent_is_recorded_with_its_retries_edits_rejections_and_errors(lab):
    lab.configure(history_events=20)
    lab.write("policy.json", gated())
    lab.write("workflows/agent.json", agent({"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}}))
    lab.model.script(down(503), calls({"n": 1}, {"n": 2}), calls({"fail": "broken"}, tool="probe.read"))
    lab.model.script({"content": AWKWARD})
    run = await lab.start("agent", "no", vars={"team": "007"})
    first = await lab.ask(run)
    await lab.client.answer(first.id, "approve", by="ana", value={"give": {"contains": "data"}})
    await lab.client.answer((await lab.ask(run, first)).id, "reject", reason="Too much.")
    await lab.result(run)

    test = await recorded(lab, run)

    assert len(await lab.histories(run)) > 1
    assert (test["input"], test["vars"], len(test["replies"])) == ("no", {"team": "007"}, 4)
    assert test["tools"] == {
        "probe.read": [{"task": "act", "error": "broken"}],
        "probe.work": [{"task": "act", "result": {"contains": "data"}}],
    }
    assert [verdict["action"] for verdict in test["verdicts"]] == ["approve", "reject"]
    assert test["expect"]["reply"] == AWKWARD
    assert test["expect"]["tool_calls"][0]["input"] == {"give": {"equals": {"contains": "data"}}}


async def test_a_tree_is_recorded_item_by_item_with_the_errors_that_it_collected(lab):
    lab.write("workflows/top.json", chain(call("all", goto="tell"), probe("tell", output_template="told")))
    lab.write("workflows/all.json", chain(each("one", errors="collect")))
    lab.write("workflows/one.json", chain(task("note", "extract", "keep", extract={"schema": {}}), probe("keep")))
    lab.model.respond = lambda request: (
        down() if said(request) == "b" else {"content": f'{{"give": "{said(request)}"}}'}
    )
    record = await lab.run("top", ["a", "b", "c"])

    test = await recorded(lab, record.id)

    assert sorted((each["chain"], each["item"], "error" in each) for each in test["replies"]) == [
        ("one", 0, False),
        ("one", 1, True),
        ("one", 2, False),
    ]
    assert test["tools"]["probe.work"][-1] == {"task": "tell", "result": "done"}


async def test_a_run_that_reached_its_budget_is_recorded_with_its_usage(lab):
    lab.write("workflows/talk.json", chain(chat(goto="chat")))
    lab.model.script(costing(60), costing(60))
    record = await lab.run("talk", budget=Budget(tokens=100))

    test = await recorded(lab, record.id)

    assert test["budget"] == {"tokens": 100}
    assert test["expect"] == {"path": ["chat", "chat"], "status": "failed", "error_kind": "budget"}


async def test_a_kerf_workflow_s_own_tools_are_scripted(lab):
    lab.write(
        "tools/own.py",
        """
        def shout(text, params):
            open("calls.jsonl", "a").write("{}\\n")
            return text + "!"

        def register(manager):
            manager.register_tool("shout", shout)
        """,
    )
    lab.write("workflows/loud.json", {"tool_chain": [{"tool": "normalize_text"}, {"tool": "shout"}]})
    record = await lab.run("loud", " hey ")

    test = await recorded(lab, record.id)

    assert test["expect"]["output"] == record.output == {"output": "hey!"}
    assert list(test["tools"]) == ["tool_chain"]


async def test_only_a_whole_run_that_has_ended_is_recorded(lab):
    project = Project(lab.root)
    waiting = await lab.start(chain(task("sign", "approval", approval={"question": "Go?"})))
    lab.model.script(down(), {"content": "Hi"})
    retried = (await lab.run(chain(chat()))).id
    await lab.client.retry(retried)
    await lab.result(retried)

    for run, why in ((waiting, "has completed, failed or been blocked"), (retried, "a retry or a fork")):
        with pytest.raises(RefusedError, match=why):
            await record_test(project, load_settings(project), run, None)
    assert not (lab.root / "tests").exists()


@pytest.mark.long
async def test_the_command_writes_a_test_once_and_an_edit_of_the_chain_breaks_it(lab):
    def sorting(goto):
        return chain(task("sort", "route", "end", [when("equals", "bug", goto)]), task("fix"), task("drop"))

    lab.write("workflows/sort.json", sorting("fix"))
    lab.model.script({"content": "bug"})
    await lab.run("sort", id=(run := f"{lab.queue}/1"))
    cli, before = Command(lab.root), {each.id for each in await lab.client.runs(limit=1_000)}

    assert f"ok      tests/{lab.queue}-1.yaml" in (await cli("test", "--record", run)).out
    assert "is there already" in (await cli("test", "--record", run, code=2)).err
    lab.write("workflows/sort.json", sorting("drop"))
    assert "got       sort → drop" in (await cli("test", code=1)).out
    assert {each.id for each in await lab.client.runs(limit=1_000)} - before <= {run}
