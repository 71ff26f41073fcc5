"""`chainwright test --record`: a real run is written as a test, which then passes."""

import pytest

from chainwright.compiler.source.document import read_document
from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.temporal.client import TemporalTarget
from chainwright.schemas import Budget, RefusedError
from chainwright.starter.testing.environment import open_environment
from chainwright.starter.testing.record import record_test
from chainwright.starter.testing.runner import check_expectations, load_suites
from support.builders import agent, call, calls, chain, chat, costing, down, each, gated, probe, said, task, when, work
from support.command import Command

AWKWARD = " yes\r\n\ttab \x1b \u2028 é 😀\n"


async def recorded(project, run_id):
    """Record a run, check that its test passes without calling the real model or tools, and return the test."""
    found = Project(project.root)
    settings, made = load_settings(found), (len(project.model.requests), len(project.calls))
    file = await record_test(found, settings, run_id, None)
    (loaded,) = load_suites(found, settings, [file])
    async with open_environment(found, settings, target=TemporalTarget.configured()) as environment:
        assert check_expectations(await environment.run_case(loaded.compiled, loaded.suite.tests[0])) == [], (
            file.read_text()
        )
    assert (len(project.model.requests), len(project.calls)) == made
    return read_document(file).data["tests"][0]


async def test_an_agent_is_recorded_with_its_retries_edits_rejections_and_errors(project):
    project.configure(history_events=20)
    project.write("policy.json", gated())
    project.write("workflows/agent.json", agent({"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}}))
    project.model.script(down(503), calls({"n": 1}, {"n": 2}), calls({"fail": "broken"}, tool="probe.read"))
    project.model.script({"content": AWKWARD})
    run = await project.start("agent", "no", vars={"team": "007"})
    first = await project.ask(run)
    await project.client.answer(first.id, "approve", by="ana", value={"give": {"contains": "data"}})
    await project.client.answer((await project.ask(run, first)).id, "reject", reason="Too much.")
    await project.result(run)

    test = await recorded(project, run)

    assert len(await project.histories(run)) > 1
    assert (test["input"], test["vars"], len(test["replies"])) == ("no", {"team": "007"}, 4)
    assert test["tools"] == {
        "probe.read": [{"task": "act", "error": "broken"}],
        "probe.work": [{"task": "act", "result": {"contains": "data"}}],
    }
    assert [verdict["action"] for verdict in test["verdicts"]] == ["approve", "reject"]
    assert test["expect"]["reply"] == AWKWARD
    assert test["expect"]["tool_calls"][0]["input"] == {"give": {"equals": {"contains": "data"}}}


async def test_a_map_is_recorded_item_by_item_with_the_errors_that_it_collected(project):
    project.write("workflows/top.json", chain(call("all", goto="tell"), probe("tell", output_template="told")))
    project.write("workflows/all.json", chain(each("one", errors="collect")))
    project.write("workflows/one.json", chain(task("note", "extract", "keep", extract={"schema": {}}), probe("keep")))
    project.model.respond = lambda request: (
        down() if said(request) == "b" else {"content": f'{{"give": "{said(request)}"}}'}
    )
    record = await project.run("top", ["a", "b", "c"])

    test = await recorded(project, record.id)

    assert sorted((each["chain"], each["item"], "error" in each) for each in test["replies"]) == [
        ("one", 0, False),
        ("one", 1, True),
        ("one", 2, False),
    ]
    assert test["tools"]["probe.work"][-1] == {"task": "tell", "result": "done"}


async def test_a_run_that_reached_its_budget_is_recorded_with_its_usage(project):
    project.write("workflows/talk.json", chain(chat(goto="chat")))
    project.model.script(costing(60), costing(60))
    record = await project.run("talk", budget=Budget(tokens=100))

    test = await recorded(project, record.id)

    assert test["budget"] == {"tokens": 100}
    assert test["expect"] == {"path": ["chat", "chat"], "status": "failed", "error_kind": "budget"}


async def test_a_side_effect_that_the_handler_of_a_failed_chat_makes_is_recorded(project):
    # The handler reuses the failed chat's call ids, so its result is stored under a claim of the other task.
    failing = chat("two", {"hide_tools": ["work"]}, on_failure="spare")
    project.write("workflows/pay.json", chain(chat("one", {"tools": ["probe"]}, goto="two"), failing, chat("spare")))
    project.model.script(calls({"give": "paid"}), down(), {"content": "Done."})
    record = await project.run("pay")

    test = await recorded(project, record.id)

    assert test["tools"] == {"probe.work": [{"task": "spare", "result": "paid"}]}


async def test_a_kerf_workflows_own_tools_are_scripted(project):
    project.write(
        "tools/own.py",
        """
        def shout(text, params):
            open("calls.jsonl", "a").write("{}\\n")
            return text + "!"

        def register(manager):
            manager.register_tool("shout", shout)
        """,
    )
    project.write("workflows/loud.json", {"tool_chain": [{"tool": "normalize_text"}, {"tool": "shout"}]})
    record = await project.run("loud", " hey ")

    test = await recorded(project, record.id)

    assert test["expect"]["output"] == record.output == {"output": "hey!"}
    assert list(test["tools"]) == ["tool_chain"]


async def test_a_failed_branch_is_recorded_with_those_that_it_stopped_and_their_undos(project):
    def booking(name):
        return {"id": "book", **work(give=name), "undo": work(give=f"-{name}")}

    branches = {
        "asks": [booking("a"), {"id": "ask", "approval": "Go?"}],
        "done": [booking("b")],
        "fails": work(until="go", fail="sold out"),
    }
    project.write("workflows/trip.json", chain({"id": "all", "parallel": branches}))
    run = await project.start("trip")
    await project.call(3)
    await project.ask(run)
    project.write("go", "")
    await project.result(run)

    test = await recorded(project, run)

    assert sorted(test["expect"]["path"]) == ["(undo)", "all", "undo all/asks/book", "undo all/done/book"]
    assert {each.get("item") for each in test["tools"]["probe.work"]} == {None, *branches}


async def test_entries_name_a_branch_as_its_author_does(project):
    names = ["fraud-check", "é", "ü", "007"]
    branches = {name: [{"id": "check", **work(give=name)}] for name in names}
    project.write("workflows/checks.json", chain({"id": "all", "parallel": branches}))

    test = await recorded(project, (await project.run("checks")).id)

    assert {each["item"] for each in test["tools"]["probe.work"]} == set(names)


@pytest.mark.parametrize("is_called", [False, True])
async def test_a_stopped_branch_is_recorded_through_a_further_attempt_and_the_undos_of_its_child(project, is_called):
    asks = [{"id": "book", **work(), "undo": work()}, {"id": "ask", "approval": "Go?"}]
    branches = {"asks": {"call": "asks"} if is_called else asks, "fails": work(until="go", fail="sold out")}
    project.write("workflows/asks.json", chain(*asks))
    trip = {"id": "all", "parallel": branches, "retry_on_failure": 0 if is_called else 1}
    project.write("workflows/trip.json", chain(trip))
    run = await project.start("trip")
    await project.ask(run)
    project.write("go", "")
    await project.result(run)

    test = await recorded(project, run)

    assert test["expect"]["error_kind"] == "task"
    assert [each["task"] for each in test["tools"]["probe.work"] if each["task"].startswith("undo")] == [
        "undo book" if is_called else "undo all/asks/book"
    ]


async def test_a_branch_without_an_entry_fails_its_test_if_no_other_has_failed(project):
    branches = {"one": work(), "two": {"approval": "Go?"}}
    project.write("workflows/trip.json", chain({"id": "all", "parallel": branches, "on_failure": "hide"}, task("hide")))
    file = project.write(
        "tests/trip.json", {"chain": "trip", "tests": [{"name": "a", "tools": {"probe.work": [{"result": 1}]}}]}
    )
    settings = load_settings(found := Project(project.root))
    (loaded,) = load_suites(found, settings, [file])

    async with open_environment(found, settings, target=TemporalTarget.configured()) as environment:
        ((path, why),) = check_expectations(await environment.run_case(loaded.compiled, loaded.suite.tests[0]))

    assert (path, 'no entry is left for an ask (approval) in task "two"' in why) == (("verdicts",), True)


async def test_only_a_whole_run_that_has_ended_is_recorded(project):
    found = Project(project.root)
    waiting = await project.start(chain(task("sign", "approval", approval={"question": "Go?"})))
    project.model.script(down(), {"content": "Hi"})
    retried = (await project.run(chain(chat()))).id
    await project.client.retry(retried)
    await project.result(retried)

    for run, why in ((waiting, "has completed, failed or been blocked"), (retried, "a retry or a fork")):
        with pytest.raises(RefusedError, match=why):
            await record_test(found, load_settings(found), run, None)
    assert not (project.root / "tests").exists()


@pytest.mark.long
async def test_the_command_writes_a_test_once_and_an_edit_of_the_chain_breaks_it(project):
    def sorting(goto):
        return chain(task("sort", "route", "end", [when("equals", "bug", goto)]), task("fix"), task("drop"))

    project.write("workflows/sort.json", sorting("fix"))
    project.model.script({"content": "bug"})
    await project.run("sort", id=(run := f"{project.queue}/1"))
    cli, before = Command(project.root), {each.id for each in await project.client.runs(limit=1_000)}

    assert f"ok      tests/{project.queue}-1.yaml" in (await cli("test", "--record", run)).out
    assert "is there already" in (await cli("test", "--record", run, code=2)).err
    project.write("workflows/sort.json", sorting("drop"))
    assert "got       sort → drop" in (await cli("test", code=1)).out
    assert {each.id for each in await project.client.runs(limit=1_000)} - before <= {run}


async def test_short_tasks_are_recorded_under_their_own_ids(project):
    work = {"id": "work", "agent": "{{.input}}", "tools": ["probe"], "schema": {"type": "boolean"}}
    project.write("workflows/short.json", chain(work, {"id": "refuse", "if": "{{not .work}}", "fail": "No."}))
    project.model.script(calls({"give": "one"}), calls({"give": "two"}), {"content": "Yes."}, {"content": "true"})

    test = await recorded(project, (await project.run("short")).id)

    assert test["tools"] == {"probe.work": [{"task": "work", "result": "one"}, {"task": "work", "result": "two"}]}
    assert (len(test["replies"]), test["expect"]["path"]) == (4, ["work"])
