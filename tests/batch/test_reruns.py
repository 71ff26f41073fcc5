"""What a batch reports about its lines, and what it does with them when it is run again."""

import csv
import math
import re

import pytest
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from chainwright.schemas import RunNotFoundError
from support.batches import asked, jsonl, results, shout
from support.builders import chain, chat, gated, probe, task
from support.command import Command
from support.project import until
from support.simulations import COOLING, PHYSICAL, add_rig, request, stages

pytestmark = pytest.mark.long


async def test_each_line_names_its_model_and_a_change_of_model_is_announced(cli, project):
    project.write("workflows/shout.json", chain(chat()))
    project.model.respond = shout
    arguments = ("run", "shout", "--batch", "--id", project.queue)
    first = await cli(*arguments, stdin=jsonl("a"))

    again = await cli(*arguments, "--csv", stdin=jsonl("a", "b"), CHAINWRIGHT_MODEL="scripted/other")

    assert [each["model"] for each in results(first)] == ["scripted/main"]
    assert [row["model"] for row in csv.DictReader(again.out.splitlines())] == ["scripted/main", "scripted/other"]
    assert "the model has changed from scripted/main to scripted/other" in again.err
    assert asked(project) == ["a", "b"]


async def test_a_line_names_its_child_workflow_s_model(cli, project):
    project.write("workflows/shout.json", chain(chat(config={"model": "inner"})))
    project.write("workflows/outer.json", chain(task("call", "call", call={"workflow": "shout"})))
    project.model.respond = shout
    arguments = ("run", "outer", "--batch", "--id", project.queue)
    await cli(*arguments, stdin=jsonl("a"))

    again = await cli(*arguments, stdin=jsonl("a"), CHAINWRIGHT_MODEL="scripted/unused")

    assert [each["model"] for each in results(again)] == ["scripted/inner"]
    assert "has changed" not in again.err


async def test_a_run_s_warnings_are_in_its_line_and_on_stderr(cli, project):
    project.write("workflows/fails.json", chain(probe(args={"fail": "jammed"})))
    project.write(
        "workflows/all.json", chain(task("all", "map", map={"workflow": "fails", "on_item_error": "collect"}))
    )

    ran = await cli("run", "all", "--batch", stdin=jsonl(["a"], []))

    first, second = results(ran)
    assert first["warnings"][0].startswith('item 0 of "all" failed')
    assert second["warnings"] == []
    assert f"warning: line 1: {first['warnings'][0]}" in ran.err


async def test_a_sweep_s_rows_are_computed_again_once_after_its_adapter_s_file_changed(cli, project):
    add_rig(project, "")
    project.write("task.json", request())
    arguments, rows = ("run", "task.json", "--batch", "--id", project.queue), b"step\n1\n"
    first = await cli(*arguments, stdin=rows)
    rig = project.root / "adapters" / "rig.py"
    rig.write_text(rig.read_text().replace("inputs.step / 2", "inputs.step / 4"))

    again = await cli(*arguments, stdin=rows)
    computed = stages(project)
    last = await cli(*arguments, stdin=rows)

    assert [results(each)[0]["output"] for each in (first, again)] == [{"answer": 42.5}, {"answer": 42.25}]
    assert "the adapter has changed" in again.err
    assert (last.out, stages(project)) == (again.out, computed)
    assert "has changed" not in last.err


async def answered(cli, project, arguments, action, code):
    async def own_asks():
        return [ask for ask in await project.client.approvals() if ask.run_id.startswith(project.queue)]

    async with cli.start(*arguments) as attached:
        (ask,) = await until(own_asks)
        await project.client.answer(ask.id, action, by="ada", reason="too dear")
        return (await attached.end()).exits(code)


async def test_a_row_that_acted_on_the_world_is_not_run_again_for_a_changed_adapter(cli, project):
    add_rig(project, PHYSICAL)
    project.write("task.json", request(execution_policy={"mode": "PHYSICAL"}))
    project.write("in.csv", "step\n1\n")
    arguments = ("run", "task.json", "--batch", "--id", project.queue, "--input-file", "in.csv")
    first = await answered(cli, project, arguments, "approve", 0)
    add_rig(project, f"{PHYSICAL}  # edited")

    again = await cli(*arguments)

    assert again.out == first.out
    assert "the adapter has changed, and lines that have completed" in again.err


@pytest.mark.parametrize("definition", [chain(probe()), request(approval_requirements=["a review"])])
async def test_a_rejected_line_is_blocked_and_nobody_is_asked_again(cli, project, definition):
    add_rig(project)
    project.write("policy.json", gated())
    project.write("work.json", definition)
    project.write("in.jsonl", jsonl({"step": 1}).decode())
    arguments = ("run", "work.json", "--batch", "--id", project.queue, "--input-file", "in.jsonl")
    first = await answered(cli, project, arguments, "reject", 1)
    project.write("policy.json", {"default_action": "allow", "rules": []})

    again = await cli(*arguments, code=1)

    (line,) = results(first)
    assert line["status"] == "BLOCKED"
    assert "too dear" in line["error"]
    assert "0 completed, 1 blocked" in first.err
    assert (again.out, project.calls) == (first.out, [])


async def test_a_line_whose_booking_was_undone_is_not_retried_and_says_why(cli, project):
    steps = (
        probe("book", goto="pay"),
        probe("pay", tool="read", args={"fail": "declined"}, on_failure="unbook", goto="end"),
        probe("unbook", goto="stop"),
        task("stop", "raise_error"),
    )
    project.write("workflows/trip.json", chain(*steps))
    arguments = ("run", "trip", "--batch", "--id", project.queue)
    await cli(*arguments, stdin=jsonl("a"), code=1)

    (line,) = results(await cli(*arguments, stdin=jsonl("a"), code=1))

    assert line["error"].startswith("not retried: ")
    assert "unbook" in line["error"]
    assert len(project.calls) == 3


async def test_a_kerf_line_that_fell_back_after_a_side_effect_is_not_run_again(cli, project):
    project.write(
        "workflows/sum.json", {"tool_chain": [{"tool": "work"}], "task_type": "summarization", "fallback": "flag"}
    )
    project.model.respond = lambda _: {"content": "no"}
    arguments = ("run", "sum", "--batch", "--id", project.queue)
    first = await cli(*arguments, stdin=jsonl("a"))

    again = await cli(*arguments, stdin=jsonl("a"))

    assert (again.out, len(project.calls)) == (first.out, 1)
    assert "that would repeat work" in again.err


async def test_run_reports_a_denied_call_as_blocked(cli, project):
    project.write("policy.json", {"default_action": "deny", "rules": []})
    project.write("workflows/pay.json", chain(probe()))

    ran = await cli("run", "pay", "a", code=1)

    assert (ran.out, project.calls) == ("", [])
    assert re.search(r"^blocked: .*probe\.work.*policy\.json", ran.err, re.MULTILINE)


async def test_a_line_whose_run_temporal_has_forgotten_is_refused_and_new_lines_run(cli, project):
    project.write("workflows/pay.json", chain(probe()))
    arguments = ("run", "pay", "--batch", "--id", project.queue)
    (paid,) = results(await cli(*arguments, stdin=jsonl("a")))
    temporal = await project.temporal()
    deletion = DeleteWorkflowExecutionRequest(namespace="default", workflow_execution={"workflow_id": paid["run"]})
    await temporal.workflow_service.delete_workflow_execution(deletion)

    async def is_gone():
        try:
            return not await project.client.status(paid["run"])
        except RunNotFoundError:
            return True

    await until(is_gone, "the deletion")
    again = await cli(*arguments, stdin=jsonl("a", "b"), code=1)

    assert [each["status"] for each in results(again)] == ["REFUSED", "COMPLETED"]
    assert [call["input"] for call in project.calls] == ["a", "b"]


async def test_masking_shows_in_a_batch_s_table(project):
    await project.spawn(SHOP_API_KEY="sk-planted-4f1d9a")
    project.write(
        "tools/leak.py", "import os\ndef register(m): m.register_tool('leak', lambda *_: os.environ['SHOP_API_KEY'])"
    )
    project.write("workflows/leak.json", chain(task("leak", "tools", tools={"name": "leak"})))

    ran = await Command(project.root)("run", "leak", "--batch", "--csv", stdin=jsonl("a"))

    (row,) = csv.DictReader(ran.out.splitlines())
    assert row["output"] == "***"
    assert "secret" in row["warnings"]


async def test_a_sweep_reads_measurements_by_the_flags_and_its_table_has_the_notes(cli, project):
    project.write("task.json", request(COOLING))
    project.write("log.csv", "t,T\n" + "".join(f"{t},{300 + 60 * math.exp(-0.02 * 60 * t):.3f}\n" for t in range(9)))
    arguments = ("run", "task.json", "--batch", "--csv", "--measurements", "log.csv")
    flags = ("--time-unit", "min", "--temperature-unit", "K", "--from", "1", "--to", "6m")

    refused = await cli(*arguments, stdin=b"cooling_rate_per_s\n0.5\n", code=2)
    (row,) = csv.DictReader((await cli(*arguments, *flags, stdin=b"cooling_rate_per_s\n0.5\n")).out.splitlines())

    assert "add --time-unit s|ms|min|h|d --temperature-unit C|F|K" in refused.err
    assert float(row["output.cooling_rate_per_s"]) == pytest.approx(0.02, rel=1e-3)
    assert float(row["final_temperature_c"]) == pytest.approx(26.85 + 60 * math.exp(-0.02 * 360), abs=0.02)
    assert "in place of the given 0.5/s" in row["warnings"]
