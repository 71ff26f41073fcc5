"""`run --batch`, through the real command."""

import asyncio
import csv
import json
import signal
import threading
from contextlib import aclosing
from subprocess import PIPE

import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.schemas import limits
from chainwright.schemas.budget import Budget
from chainwright.starter.batch.rows import InputLine
from chainwright.starter.batch.runner import BatchBudget, BatchRunner
from chainwright.starter.batch.runs import LineConfig, LineIds, LineRuns
from chainwright.starter.runs.start import open_runs
from support.batches import asked, jsonl, prompt, results, shout
from support.builders import chain, chat, gated, probe, task, when
from support.command import Command
from support.project import TEST_WAIT_SECONDS, until
from support.screen import Screen
from support.simulations import COOLING, add_rig, request, stages

pytestmark = pytest.mark.long


async def test_results_keep_the_input_s_order_and_a_bad_line_loses_no_other(cli, project):
    project.write("workflows/shout.json", chain(chat()))
    last_was_asked = threading.Event()

    def respond(request):
        if prompt(request) == "last":
            last_was_asked.set()
        if prompt(request) == "refused":
            return {"error": {"status": 400, "message": "no such thing"}}
        return shout(request) | {"hold": last_was_asked}

    project.model.respond = respond

    given = jsonl("first") + b"{broken\n\n" + jsonl("refused", "first", "last")
    ran = await cli("run", "shout", "--batch", "--concurrency", "3", stdin=given, code=1)

    assert [(each["line"], each["status"], each["output"]) for each in results(ran)] == [
        (1, "COMPLETED", "FIRST"),
        (2, "REFUSED", None),
        (4, "FAILED", None),
        (5, "COMPLETED", "FIRST"),
        (6, "COMPLETED", "LAST"),
    ]
    assert "not valid JSON" in results(ran)[1]["error"]
    assert "no such thing" in results(ran)[2]["error"]
    assert sorted(asked(project)) == ["first", "first", "last", "refused"]
    assert "5 lines: 3 completed, 2 failed" in ran.err
    assert "fix those that were refused and run the same command with --id" in ran.err


async def test_a_rerun_repeats_nothing_that_succeeded_and_gives_an_edited_line_its_own_result(cli, project):
    project.write("workflows/shout.json", chain(probe(goto="chat"), chat(input_var="input")))
    project.model.respond = lambda r: {"error": {"status": 400, "message": "down"}} if prompt(r) == "b" else shout(r)
    await cli("run", "shout", "--batch", "--id", project.queue, stdin=jsonl("a", "b", "c", "d"), code=1)
    project.model.respond = shout
    project.model.requests.clear()
    project.write("workflows/shout.json", chain(probe(goto="chat"), chat(input_var="input"), description="Edited."))

    again = await cli("run", "shout", "--batch", "--id", project.queue, stdin=jsonl("edited", "b", "d"))

    assert [each["output"] for each in results(again)] == ["EDITED", "B", "D"]
    assert sorted(asked(project)) == ["b", "edited"]
    assert sorted(call["input"] for call in project.calls) == ["a", "b", "c", "d", "edited"]
    assert "3 completed (1 of them before)" in again.err
    assert "the workflow has been edited" in again.err


async def test_a_failed_line_with_no_side_effect_gets_the_fixed_workflow_once(cli, project):
    broken = chain(chat(config={"model": "misspelt"}))
    project.model.respond = lambda r: shout(r) if r.body["model"] == "main" else {"error": {"status": 400}}
    arguments, outputs = ("run", "shout", "--batch", "--id", project.queue), []

    for definition, code in ((broken, 1), (chain(chat()), 0), (broken, 0)):
        project.write("workflows/shout.json", definition)
        outputs += [each["output"] for each in results(await cli(*arguments, stdin=jsonl("a"), code=code))]

    assert outputs == [None, "A", "A"]
    assert [each.body["model"] for each in project.model.requests] == ["misspelt", "main"]


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
async def test_a_batch_that_was_stopped_resumes_with_the_id_that_it_showed(cli, project, stop):
    project.write("workflows/shout.json", chain(chat()))
    release = threading.Event()
    project.model.respond = lambda r: shout(r) | ({} if prompt(r) == "a" else {"hold": release})

    async with cli.start("run", "shout", "--batch", "--concurrency", "2", stdin=PIPE) as attached:
        # The pipe stays open, as a slow producer's would.
        attached.process.stdin.write(jsonl(*"abcde"))
        assert json.loads(await attached.process.stdout.readline())["output"] == "A"
        await project.requests(3)
        attached.process.send_signal(stop)
        await asyncio.wait_for(attached.process.wait(), TEST_WAIT_SECONDS)
        left = (await attached.end()).exits(130 if stop == signal.SIGINT else -stop)
    assert sorted(asked(project)) == ["a", "b", "c"]
    release.set()

    batch = left.err.split()[1]
    again = await cli("run", "shout", "--batch", "--id", batch, stdin=jsonl(*"abcde"))

    assert stop == signal.SIGKILL or f"with --id {batch}" in left.err
    assert [each["output"] for each in results(again)] == list("ABCDE")
    assert sorted(asked(project)) == list("abcde")


async def test_a_batch_survives_a_killed_server(project_on_own_server, own_temporal):
    project, release = project_on_own_server, threading.Event()
    await project.work()
    project.write("workflows/shout.json", chain(chat()))
    project.write("in.jsonl", jsonl(*"abcd").decode())
    project.model.respond = lambda r: shout(r) | {"hold": release}

    async with Command(project.root).start(
        "run", "shout", "--batch", "--concurrency=2", "--input-file=in.jsonl"
    ) as batch:
        await project.requests(2)
        own_temporal.kill()
        release.set()
        await asyncio.to_thread(own_temporal.start)
        ended = (await batch.end()).exits(0)

    assert [each["output"] for each in results(ended)] == list("ABCD")
    assert sorted(asked(project)) == list("abcd")


async def test_no_more_is_read_than_fits_behind_a_slow_line(project, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_LINES_AHEAD", 3)
    await project.work()
    project.write("workflows/work.json", chain(probe()))
    folder = Project(project.root)
    _, starter = open_runs(folder, load_settings(folder))
    compiled = await starter.compile("work")
    runs, read = LineRuns(folder, LineConfig(compiled)), []
    batch = BatchRunner(
        runs,
        LineIds(project.queue, ""),
        concurrency=4,
        budget=BatchBudget(Budget(), 4),
        resume=False,
        keep_inputs=False,
        on_poll=lambda *_: None,
    )

    def rows():
        yield InputLine(1, {"until": "go"})
        for line in range(2, 1_000):
            read.append(line)
            yield InputLine(line, error="costs no time")

    async with aclosing(batch.results(rows())) as ordered:
        first = asyncio.create_task(anext(ordered))
        await project.call(1)
        await until(lambda: batch.totals.failed >= 3)
        assert len(read) < 10
        project.write("go", "")
        assert [(await first).line, *[each.line async for each in ordered]] == list(range(1, 1_000))


async def test_a_line_that_waits_for_approval_says_so_and_holds_up_no_other(cli, project):
    project.write("policy.json", gated())
    sort = task("sort", eval="{{.input}}", branches=[when("equals", "refund", "pay")], goto="note")
    project.write("workflows/sort.json", chain(sort, probe("pay", goto="end"), probe("note", tool="read", goto="end")))
    project.write("in.jsonl", jsonl("refund", "hello").decode())

    async with cli.start("run", "sort", "--batch", "--concurrency", "1", "--input-file", "in.jsonl") as attached:
        await attached.says("line 1 is waiting for approval")
        assert (await project.call(1))["input"] == "hello"
        (ask,) = [each for each in await project.client.approvals() if each.task == "pay"]
        await project.client.answer(ask.id, "approve")
        ended = (await attached.end()).exits(0)

    assert f"chainwright approve {ask.id}" in ended.err
    assert [(each["line"], each["status"]) for each in results(ended)] == [(1, "COMPLETED"), (2, "COMPLETED")]


async def test_per_line_makes_the_budget_each_line_s_own_and_a_rerun_can_raise_it(cli, project):
    project.write("workflows/twice.json", chain(chat("one", goto="two"), chat("two", input_var="input")))
    project.model.respond = shout
    arguments = ("run", "twice", "--batch", "--id", project.queue, "--json", "--per-line", "--max-model-calls")

    ran = await cli(*arguments, "1", stdin=jsonl("a", "b"), code=1)
    again = await cli(*arguments, "2", stdin=jsonl("a", "b"))

    assert "each line has its own budget of 1 model call" in ran.err
    assert [(each["line"], each["error_kind"]) for each in results(ran)] == [(1, "budget"), (2, "budget")]
    assert [each["usage"]["model_calls"] for each in results(again)] == [2, 2]
    assert sorted(asked(project)) == ["a", "a", "b", "b"]


async def test_a_sweep_gives_a_table_of_inputs_outputs_and_status(cli, project):
    project.write("task.json", request(COOLING, inputs={"method": "rk4", "time_step_s": 1}))
    table = "time_step_s;cooling_rate_per_s\r\n0,5;0,01\r\n;0,02\r\n-1;0,02\r\n".encode("utf-8-sig")

    ran = await cli("run", "task.json", "--batch", "--csv", stdin=table, code=1)

    rows = list(csv.DictReader(ran.out.splitlines()))
    assert [(row["line"], float(row["time_step_s"]), row["status"]) for row in rows] == [
        ("2", 0.5, "COMPLETED"),
        ("3", 1, "COMPLETED"),
        ("4", -1, "REFUSED"),
    ]
    assert float(rows[0]["final_temperature_c"]) > float(rows[1]["final_temperature_c"])
    assert "time_step_s" in rows[2]["error"]


async def test_a_failed_task_of_a_sweep_gets_exactly_one_new_run(cli, project):
    add_rig(project, "")
    project.write("task.json", request(resource_budget={"max_attempts": 1}))
    arguments = ("run", "task.json", "--batch", "--id", project.queue, "--concurrency", "1")
    rows = b'{"step": 1, "defect": "raise once"}\n{"input": {"step": 2}}\n'

    await cli(*arguments, stdin=rows, code=1)
    before = len(project.calls)
    again = await cli(*arguments, stdin=rows)
    after = stages(project)
    last = await cli(*arguments, stdin=rows)

    assert [each["output"] for each in results(again)] == [{"answer": 42.5}, {"answer": 43}]
    assert {step for _, step in after[before:]} == {1}
    assert (last.out, stages(project)) == (again.out, after)


@pytest.mark.parametrize("fallback", [pytest.param("retry", marks=pytest.mark.long), "flag"])
async def test_a_rerun_asks_again_for_the_lines_that_ended_in_a_kerf_fallback(cli, project, fallback):
    project.write("workflows/sum.json", {"task_type": "summarization", "fallback": fallback})
    down = {"b"}

    def respond(request):
        line = next(each["content"] for each in request.body["messages"] if each["role"] == "user")
        return {"content": "no" if line in down else json.dumps({"summary": line})}

    project.model.respond = respond
    arguments, lines = ("run", "sum", "--batch", "--id", project.queue), jsonl("a", "b")
    first = await cli(*arguments, stdin=lines)
    down.clear()
    project.model.requests.clear()

    again, last = await cli(*arguments, stdin=lines), await cli(*arguments, stdin=lines)

    assert "1 of them with a fallback's error" in first.err
    assert results(again) == results(last) == [{"summary": "a"}, {"summary": "b"}]
    assert (asked(project), last.err) == (["b"], "")
    assert json.loads((await cli("flagged", "--json")).out) == []


async def test_a_line_that_the_policy_refused_gets_the_edited_policy(cli, project):
    project.write(
        "tools/own.py", "def register(manager):\n    manager.register_tool('sign', lambda text, _: f'{text}!')"
    )
    project.write("workflows/sign.json", {"tool_chain": [{"tool": "sign"}]})
    arguments = ("run", "sign", "--batch", "--id", project.queue)
    project.write("policy.json", {"default_action": "deny", "rules": []})
    assert "own.sign is denied" in (await cli(*arguments, stdin=jsonl("a"), code=1)).out

    project.write("policy.json", {"default_action": "allow", "rules": []})

    assert results(await cli(*arguments, stdin=jsonl("a"))) == [{"output": "a!"}]


async def test_a_kerf_workflow_prints_kerf_s_lines(cli, project):
    project.write("workflows/loud.json", {"tool_chain": [{"tool": "uppercase"}]})

    ran = await cli("run", "loud", "--batch", stdin=jsonl("é", "") + b'\n{"id": 1}\n', code=1)

    assert ran.out.splitlines()[:2] == ['{"output": "\\u00c9"}', '{"output": ""}']
    assert results(ran)[2:] == [{"error": results(ran)[2]["error"], "line": 4}]


async def test_a_terminal_has_a_bar_and_whole_results_with_no_escape_sequence(cli, project):
    project.write("workflows/shout.json", chain(chat()))
    project.write("in.csv", "input\nquick\nslow\n")
    release = threading.Event()
    project.model.respond = lambda r: {"content": "a\x9b2Jb"} | ({"hold": release} if prompt(r) == "slow" else {})

    async with Screen(cli, "run", "shout", "--batch", "--input-file", "in.csv") as screen:
        await screen.shows("1 of 2")
        release.set()

    assert screen.text.count('"output": "a\\u009b2Jb"') == 2
    assert "1 of 2" not in screen.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", "in.jsonl"], "--input-file"),
        (["--batch", "--detach"], "--detach cannot be used with --batch"),
        (["--csv"], "--csv cannot be used without --batch"),
        (["--batch", "--input-file", "absent.csv"], "absent.csv: cannot read"),
    ],
)
async def test_flags_that_do_not_go_together_are_refused(cli, project, arguments, message):
    project.write("workflows/shout.json", chain(chat()))

    assert message in (await cli("run", "shout", *arguments, code=2)).err


async def test_a_line_s_other_keys_are_kept_in_each_format_and_never_replace_a_result_s_own(cli, project):
    project.write("workflows/same.json", {"id": "same", "tasks": [{"id": "out", "set": "{{.input}}"}]})
    lines = b'{"id": 7, "input": "a", "status": "new", "input.status": 1}\n{"id": 8, "late": true}\n'

    first, refused = results(await cli("run", "same", "--batch", stdin=lines, code=1))
    record, _ = results(await cli("run", "same", "--batch", "--json", stdin=lines, code=1))
    from_json = await cli("run", "same", "--batch", "--csv", stdin=lines, code=1)
    from_csv = await cli("run", "same", "--batch", "--csv", stdin=b"id,input,run\n=1,a\n")

    assert [first[key] for key in ("id", "status", "input.status", "input.input.status")] == [7, "COMPLETED", 1, "new"]
    assert (refused["status"], refused["id"], refused["late"]) == ("REFUSED", 8, True)
    assert (record["id"].startswith("same-"), record["input.id"]) == (True, 7)
    assert from_json.out.endswith('"the key ""late"" has no column",8,,\n')
    header, row = from_csv.out.splitlines()
    assert (header, row[-5:]) == ("line,input,output,status,error,run,model,warnings,id,input.run", ",'=1,")
