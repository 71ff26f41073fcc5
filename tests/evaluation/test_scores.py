"""`chainwright eval`: scores, comparisons, the judge, the budget and resuming."""

import asyncio
import json
import threading

import pytest

from support.batches import asked, prompt, shout
from support.builders import chain, chat, down
from support.command import Command
from support.evaluations import evaluate, outcomes, reasons, workflow, write_cases
from support.files import image
from support.project import until

ASK = {"id": "ask", "llm": "{{.input}}"}
GRADE = {"id": "grade", "llm": "grade {{.input.output}}", "schema": {"type": "boolean"}}


@pytest.fixture(autouse=True)
def _loud(project):
    workflow(project, "loud", ASK)
    project.model.respond = shout


async def test_only_a_right_output_passes_and_the_rate_decides_the_exit_code(cli, project):
    project.model.respond = lambda request: down() if prompt(request) == "down" else shout(request)
    wrong = {"id": "t-3", "input": "c", "expect": "c"}
    write_cases(project, ("a", "A"), ("bob", {"contains": "O"}), wrong, ("down", {"excludes": "x"}))

    ended = await cli("eval", "loud", "cases.jsonl", "--id", project.queue, code=1)
    report = await evaluate(cli, "loud", "--id", project.queue, "--min-pass", "0.5")

    assert 'Failed (1)\n  line 3 (t-3): "c"\n    loud: failed: expected "c", got "C"\n' in ended.out
    assert 'Not scored (1)\n  line 4: "down"\n    loud: in error: ' in ended.out
    assert "2 of 4  50.0%  15% to 85%" in ended.out
    assert "the pass rate of loud is below 0.9" in ended.err
    (variant,) = report["variants"]
    assert (outcomes(report), report["cases"][2]["id"]) == (["passed", "passed", "failed", "error"], "t-3")
    assert variant["interval"] == pytest.approx([0.15004, 0.84996], abs=1e-5)
    assert variant["median_seconds"] > 0


async def test_against_shows_the_cases_that_differ_and_the_other_does_not_decide_the_exit_code(cli, project):
    workflow(project, "old", {"id": "ask", "llm": "a"})
    project.write("cases.csv", "input,expect\na,A\nb,B\n")

    ended = await cli("eval", "loud", "cases.csv", "--against", "old")

    differing = 'Cases that differ (1)\n  line 3: "b"\n    loud: passed\n    old: failed: expected "B", got "A"\n'
    assert ended.out.startswith(differing)


async def test_model_replaces_every_task_s_model_but_not_the_judge_s(cli, project):
    fallback = {"fallback_model_id": "spare", "fallback_after": 1, "max_attempts": 2, "initial_backoff": "1ms"}
    project.write("workflows/child.json", chain(chat(config={"model": "own", "retry_policy": fallback})))
    branches = {"one": {"llm": "x", "model": "scripted/own"}, "two": {"call": "child"}}
    workflow(project, "tree", ASK, {"id": "both", "parallel": branches}, {"id": "out", "set": "same"})
    workflow(project, "grade", GRADE)
    failures = [down(500)]
    project.model.respond = lambda request: (
        failures.pop() if failures and prompt(request) == "true" else {"content": "true"}
    )
    write_cases(project, {"input": "a"})

    report = await evaluate(cli, "tree", "--model", "scripted/a", "--model", "scripted/org/b", "--judge", "grade")

    assert [each.body["model"] for each in project.model.requests] == [*["a"] * 4, "main", *["org/b"] * 3]
    assert [each["models"] for each in report["variants"]] == [["scripted/a"], ["scripted/org/b"]]


async def test_only_a_clear_verdict_counts_and_a_matcher_must_hold_as_well(cli, project):
    workflow(project, "grade", {"id": "grade", "llm": "grade {{.input.output}} by {{.input.expect}}", "schema": {}})
    verdicts = {"A": True, "B": {"pass": False, "reason": "rude"}, "C": {"pass": "yes"}, "D": 1, "F": True}

    def respond(request):
        if not prompt(request).startswith("grade"):
            return shout(request)
        output = prompt(request).split()[1]
        return {"content": json.dumps(verdicts[output])} if output in verdicts else down()

    project.model.respond = respond
    write_cases(project, *((each, "be kind") for each in "abcde"), ("f", {"contains": "x"}))

    report = await evaluate(cli, "loud", "--judge", "grade", code=1)

    assert outcomes(report) == ["passed", "failed", "unjudged", "unjudged", "unjudged", "failed"]
    assert reasons(report)[1] == "the judge says: rude"
    assert "grade A by be kind" in asked(project)
    assert report["judge"]["usage"]["model_calls"] == 5


async def test_one_budget_covers_all_variants_the_judge_and_earlier_invocations(cli, project):
    workflow(project, "other", {"id": "ask", "llm": "{{.input}}!"})
    workflow(project, "grade", GRADE)
    project.model.respond = lambda request: {"content": "true"} if "grade" in prompt(request) else shout(request)
    write_cases(project, *({"input": each} for each in "abc"))
    flags = ("--against", "other", "--judge", "grade", "--id", project.queue, "--concurrency", "1", "--max-model-calls")

    first = await evaluate(cli, "loud", *flags, "5", code=1)
    await evaluate(cli, "loud", *flags, "5", code=1)
    spent = len(project.model.requests)
    raised = await evaluate(cli, "loud", *flags, "12")

    assert outcomes(first) == outcomes(first, 1) == ["passed", "over_budget", "over_budget"]
    assert (spent, len(project.model.requests), outcomes(raised, 1)) == (5, 12, ["passed"] * 3)


async def test_the_budget_holds_while_cases_run_at_once(cli, project):
    write_cases(project, *((f"case {number}", "x") for number in range(8)))

    await evaluate(cli, "loud", "--model", "scripted/a", "--model", "scripted/b", "--max-model-calls", "11", code=1)

    assert len(project.model.requests) == 11


@pytest.mark.long
async def test_the_same_id_runs_only_what_has_changed(cli, project):
    workflow(project, "parent", {"id": "sub", "call": "loud"})

    async def calls_and_outcomes(*flags):
        before = len(project.model.requests)
        report = await evaluate(cli, "parent", "--id", project.queue, "--min-pass", "0", *flags)
        return len(project.model.requests) - before, outcomes(report)

    write_cases(project, ("a", "A"))
    assert await calls_and_outcomes() == (1, ["passed"])
    write_cases(project, ("b", "B"), ("a", "changed"))
    assert await calls_and_outcomes() == (1, ["passed", "failed"])
    workflow(project, "loud", {"id": "ask", "llm": "nonsense"})
    assert await calls_and_outcomes() == (2, ["failed", "failed"])
    project.configure(model="scripted/new")
    assert (await calls_and_outcomes())[0] == 2
    assert project.model.requests[-1].body["model"] == "new"
    project.write("tools/more.py", "def register(manager): ...")
    assert (await calls_and_outcomes())[0] == 2
    assert (await calls_and_outcomes("--var", "a=b"))[0] == 2
    assert (await calls_and_outcomes())[0] == 0


@pytest.mark.parametrize("path", ["{{.input.file}}", "scans/{{.input.number}}.png"])
async def test_a_case_runs_again_when_its_attached_file_has_changed(cli, project, path):
    workflow(project, "read", {"id": "ask", "llm": "Read it.", "attach": path})
    project.model.respond = lambda _: {"content": "ok"}
    inputs = [{"number": each, "note": "x" * 5000} for each in (1, 2)]
    write_cases(
        project,
        *((each | {"file": f"scans/{each['number']}.png"} if "file" in path else each, "ok") for each in inputs),
    )
    project.write("scans/1.png", "").write_bytes(image())

    for colour in ("green", "blue"):
        (project.root / "scans/2.png").write_bytes(image(colour=colour))
        await evaluate(cli, "read", "--id", project.queue)

    assert len(project.model.requests) == 3


@pytest.mark.long
async def test_a_killed_evaluation_resumes_and_repeats_no_call(cli, project):
    hold = threading.Event()
    project.model.respond = lambda request: shout(request) | ({"hold": hold} if prompt(request) == "b" else {})
    write_cases(project, *((each, each.upper()) for each in "abc"))

    async with cli.start("eval", "loud", "cases.jsonl", "--id", project.queue, "--concurrency", "1"):
        await project.requests(2)
    hold.set()

    assert outcomes(await evaluate(cli, "loud", "--id", project.queue)) == ["passed"] * 3
    assert asked(project) == list("abc")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("plain", "--model", "scripted/a"), "--model would change nothing, since no task of plain calls a model"),
        (("loud", "--model", "gpt"), "write it as provider/model"),
        (("loud", "--against", "plain"), "cases.jsonl:2: "),
        (("loud", "--judge", "missing"), "missing"),
        (("loud", "--min-pass", "90"), "a rate from 0 to 1"),
    ],
)
async def test_a_mistake_is_refused_before_any_call(cli, project, arguments, message):
    workflow(project, "plain", {"id": "out", "set": "x"}, input={"type": "string"})
    write_cases(project, ("a", "A"), ([1], "B"))

    ended = await cli("eval", arguments[0], "cases.jsonl", *arguments[1:], code=2)

    assert (message in ended.err, project.model.requests) == (True, []), ended.err


async def test_a_default_model_that_only_the_worker_knows_is_refused(cli, project):
    workflow(project, "parent", {"id": "sub", "call": "loud"})
    project.configure(model=None)
    write_cases(project, ("a", "A"))

    assert "no model is set" in (await cli("eval", "parent", "cases.jsonl", code=2)).err


@pytest.mark.parametrize("name", ["strict", "parent", "kerf"])
async def test_resuming_gives_another_go_after_an_outage_but_not_after_a_bad_reply(cli, project, name):
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write('\n[retry]\nmax_attempts = 2\ninitial_backoff = "1ms"\n')
    workflow(project, "strict", {**ASK, "schema": {"type": "object"}})
    workflow(project, "parent", {"id": "sub", "call": "strict"})
    project.write("workflows/kerf.json", {"task_type": "summarization", "fallback": "flag"})
    replies = {"CASE-1": {"content": "no JSON"}, "CASE-2": down(503), "CASE-3": down(401), "CASE-4": down(400)}
    project.model.respond = lambda request: next(each for key, each in replies.items() if key in str(request.body))
    write_cases(project, *((key, {"has": {"summary": "ok"}}) for key in replies))
    assert outcomes(await evaluate(cli, name, "--id", project.queue, code=1)) == ["error"] * 4

    project.model.respond = lambda _: {"content": '{"summary": "ok"}'}
    resumed = await evaluate(cli, name, "--id", project.queue, code=1)

    assert outcomes(resumed) == ["error", "passed", "passed", "error"], reasons(resumed)


async def test_resuming_calls_a_tool_again_that_had_failed(project):
    source = "from pathlib import Path\ndef register(manager):\n"
    project.write(
        "tools/db.py", source + "    manager.tool(lambda: Path('up').read_text(), name='get', read_only=True)"
    )
    workflow(project, "main", {"id": "get", "tool": "db.get", "with": {}})
    write_cases(project, ("a", "yes"))
    await project.work()

    await evaluate(cli := Command(project.root), "main", "--id", project.queue, code=1)
    project.write("up", "yes")

    assert outcomes(await evaluate(cli, "main", "--id", project.queue)) == ["passed"]


async def test_resuming_runs_a_cancelled_case_again(cli, project):
    project.model.respond = lambda _: {"sleep": 100}
    write_cases(project, ("a", "A"))
    first = asyncio.create_task(evaluate(cli, "loud", "--id", project.queue, code=1))
    await project.requests(1)

    async def running():
        return [each.id for each in await project.client.runs() if each.id.startswith(project.queue)]

    await project.client.cancel(*await until(running))
    assert outcomes(await first) == ["error"]
    project.model.respond = shout

    assert outcomes(await evaluate(cli, "loud", "--id", project.queue)) == ["passed"]
